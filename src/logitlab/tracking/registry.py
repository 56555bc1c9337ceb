"""Query the MLflow model registry, register versions and set the champion alias."""

import html
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from logitlab.errors import UserError, format_list, format_suggestion
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import normalize_column_name
from logitlab.runtime.serialization import MODEL_FILE, load_model
from logitlab.tracking.references import (
    CHAMPION_ALIAS,
    LOGGED_MODEL_URI_PATTERN,
    MODEL_URI_PREFIX,
    parse_version_or_alias,
)
from logitlab.tracking.sqlite_store import is_absent
from logitlab.tracking.store import STORE_ERRORS, Store

# How a version became champion: "automatically" or "by hand", and "formerly" once it is replaced.
PROMOTED_TAG = "logitlab.promoted"
# A logged model's registered versions. The UI displays a model without this tag as unregistered.
MODEL_VERSIONS_TAG = "mlflow.modelVersions"
# Marks a model registered by an earlier release, whose logged models lack MODEL_VERSIONS_TAG.
LEGACY_COLUMNS_TAG = "logitlab.columns"
# The metrics that are copied to a version's tags.
TAGGED_METRICS = (
    "val_loss",
    "val_accuracy",
    "val_roc_auc",
    "test_loss",
    "test_accuracy",
    "test_roc_auc",
    "loss",
    "accuracy",
    "threshold",
)

AUTO_PROMOTION = "auto"  # the argument of `logitlab promote` that re-enables the promotion rules
MODEL_FILE_DEPTH = 4  # below an experiment's models: <id>/artifacts/artifacts/model.json
MIN_SHARED_COLUMN_FRACTION = 0.7  # of the wider model's columns, for two models to be similar
SEARCH_PAGE_SIZE = 1000  # registered models per request
MAX_VERSION_NUMBER = 2**31 - 1  # MLflow stores it as a 32-bit integer

# Longer strings are truncated before they are stored.
MAX_VERSION_TAG_LENGTH = 250
MAX_DESCRIPTION_LENGTH = 4000

_VERSION_URI_PATTERN = re.compile(rf"{MODEL_URI_PREFIX}(?P<name>[^/]+)/(?P<version>[0-9]+)")


def find_registered_model(store: Store, name: str) -> Any:
    """Return the registered model `name`, or None if it does not exist or the name is invalid."""
    try:
        return store.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def list_registered_models(store: Store) -> list[Any]:
    registered_models = []
    page_token = None
    while True:
        page = store.client.search_registered_models(
            max_results=SEARCH_PAGE_SIZE, page_token=page_token
        )
        registered_models += page
        page_token = page.token
        if not page_token:
            return registered_models


def require_registered_model(store: Store, name: str) -> Any:
    """Return the registered model `name`, or raise a UserError that lists the existing names."""
    if registered_model := find_registered_model(store, name):
        return registered_model
    names = [model.name for model in list_registered_models(store)]
    suggestion = format_suggestion(name, names)
    listing = f"It has: {format_list(names)}." if names else "It has none yet; train one first."
    raise UserError(
        f"There is no model {name!r} in {store.display_location}.{suggestion} {listing}"
    )


def get_champion_number(registered_model: Any) -> int | None:
    aliases = registered_model.aliases
    return int(aliases[CHAMPION_ALIAS]) if CHAMPION_ALIAS in aliases else None


def list_versions(store: Store, name: str) -> list[ModelVersion]:
    """Return the versions of the model `name` in ascending order.

    They are fetched one by one, since a search would embed `name` in a filter string.
    """
    latest_versions = require_registered_model(store, name).latest_versions
    last_number = max((int(version.version) for version in latest_versions), default=0)
    versions = (_find_version(store, name, number) for number in range(1, last_number + 1))
    return [version for version in versions if version]


def get_version_summary(store: Store, version: ModelVersion) -> dict[str, str]:
    """Return a version's tags, including its table name, row count and metrics.

    A version of format 1 has only some of those as tags, so the others are read from its run.
    """
    if "rows" in version.tags or not version.run_id:
        return dict(version.tags)
    try:
        run = store.client.get_run(version.run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return dict(version.tags)
        raise
    summary = {key: str(value) for key, value in run.data.metrics.items() if key in TAGGED_METRICS}
    if run.inputs.dataset_inputs:
        dataset = run.inputs.dataset_inputs[0].dataset
        summary["table"] = dataset.name
        profile = json.loads(dataset.profile or "{}")
        if row_count := profile.get("num_rows"):
            summary["rows"] = str(row_count)
    return summary | version.tags


def _find_version(store: Store, name: str, version_number: int) -> ModelVersion | None:
    try:
        return store.client.get_model_version(name, str(version_number))
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def resolve_version(store: Store, name: str, version_or_alias: int | str) -> ModelVersion:
    """Return the version selected by a number, an alias or `latest`, or raise UserError."""
    aliases = require_registered_model(store, name).aliases
    if isinstance(version_or_alias, int):
        number = version_or_alias
        label = f"version {number}"
    else:
        alias = version_or_alias
        number = int(aliases.get(alias, 0))
        label = alias if alias == CHAMPION_ALIAS else f"alias {alias}"
    if 1 <= number <= MAX_VERSION_NUMBER and (version := _find_version(store, name, number)):
        return version

    versions = list_versions(store, name)
    if version_or_alias == "latest" and versions:
        return versions[-1]
    listing = format_list([version.version for version in reversed(versions)])
    raise UserError(f"The model {name!r} has no {label}. Its versions are: {listing}.")


def find_logged_model_id(store: Store, name: str, version_number: int) -> str | None:
    """Return the id of a version's logged model, or None if it was registered from a directory.

    The source of a version created by `copy_model_version` is the original version.
    """
    version = _find_version(store, name, version_number)
    if version is None:
        return None
    if match := LOGGED_MODEL_URI_PATTERN.fullmatch(version.source):
        return match["model_id"]
    if match := _VERSION_URI_PATTERN.fullmatch(version.source):
        return find_logged_model_id(store, match["name"], int(match["version"]))
    return None


def download_version(store: Store, version: ModelVersion, download_directory: Path) -> Path:
    """Return a version's local directory. Only remote files are copied to `download_directory`."""
    uri = store.client.get_model_version_download_uri(version.name, version.version)
    display_name = f"{version.name}/{version.version}"
    return _fetch_model_directory(store, display_name, uri, download_directory)


def download_logged_model(store: Store, model_id: str, download_directory: Path) -> Path:
    """Return a logged model's local directory, as `download_version` does for a version."""
    try:
        uri = store.client.get_logged_model(model_id).artifact_location
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        raise UserError(f"There is no model {model_id} in {store.display_location}.") from error
    return _fetch_model_directory(store, model_id, uri, download_directory)


def _fetch_model_directory(
    store: Store, display_name: str, uri: str, download_directory: Path
) -> Path:
    """Return the directory at `uri` if it is local, or else a copy in `download_directory`."""
    local_directory = store.resolve_local_path(uri)
    if local_directory is None:
        download_path = mlflow.artifacts.download_artifacts(
            uri, dst_path=str(download_directory), tracking_uri=store.uri
        )
        return Path(download_path)
    if not local_directory.is_dir():
        raise UserError(
            f"The files of {display_name} are not at {uri}. If they were moved, "
            f"put their mlruns directory next to the store, {store.display_location}."
        )
    return local_directory


def find_similar_model(store: Store, name: str, model: Model) -> str | None:
    """Return the name of a registered model with the target and most of the columns of `model`.

    Return None if there is none, or if `name` is already registered.
    """
    if find_registered_model(store, name):
        return None
    target = normalize_column_name(model.target)
    for candidate in list_registered_models(store):
        # The description names the target, which rules out most candidates without a download.
        description = normalize_column_name(html.unescape(candidate.description or ""))
        if not candidate.latest_versions or target not in description:
            continue
        with suppress(*STORE_ERRORS, UserError), tempfile.TemporaryDirectory() as temp_directory:
            directory = download_version(store, candidate.latest_versions[0], Path(temp_directory))
            if _is_similar(model, load_model(directory / "artifacts" / MODEL_FILE)):
                return str(candidate.name)
    return None


def _is_similar(model: Model, other_model: Model) -> bool:
    """Return whether the models share their target and MIN_SHARED_COLUMN_FRACTION of the rest."""
    if normalize_column_name(model.target) != normalize_column_name(other_model.target):
        return False
    columns = set(map(normalize_column_name, model.training_columns))
    other_columns = set(map(normalize_column_name, other_model.training_columns))
    # Both counts exclude the target column.
    shared_count = len(columns & other_columns) - 1
    max_count = max(len(columns), len(other_columns)) - 1
    return shared_count >= MIN_SHARED_COLUMN_FRACTION * max_count


def build_version_tags(
    model: Model, table_name: str, row_count: int, metrics: dict[str, float]
) -> dict[str, str]:
    """Return the tags of a new version, which `get_version_summary` reads."""
    tags = {key: f"{value:.6g}" for key, value in metrics.items() if key in TAGGED_METRICS}
    tags["table"] = table_name[:MAX_VERSION_TAG_LENGTH]
    tags["rows"] = str(row_count)
    if len(model.classes) == 2:
        tags["positive"] = str(model.classes[model.positive_index])[:MAX_VERSION_TAG_LENGTH]
    return tags


def ensure_registered_model(store: Store, name: str, description: str) -> None:
    """Create the registered model `name` if it does not exist, or migrate its legacy tags."""
    with store.create_lock():
        if registered_model := find_registered_model(store, name):
            if LEGACY_COLUMNS_TAG in registered_model.tags:
                _migrate_legacy_tags(store, name)
            return
        try:
            store.client.create_registered_model(
                name, description=description[:MAX_DESCRIPTION_LENGTH]
            )
        except MlflowException:  # another machine may have created it concurrently
            if not find_registered_model(store, name):
                raise


def _migrate_legacy_tags(store: Store, name: str) -> None:
    """Set MODEL_VERSIONS_TAG for every version of `name`, then delete LEGACY_COLUMNS_TAG."""
    with suppress(MlflowException):  # on a server, deleting a tag requires the MANAGE permission
        for version in list_versions(store, name):
            _mark_registered(store, version)
        store.client.delete_registered_model_tag(name, LEGACY_COLUMNS_TAG)


def add_version(
    store: Store, name: str, model_id: str, run_id: str, tags: dict[str, str], description: str
) -> int:
    """Register `model_id` under `name`, unless `run_id` has a version there. Return its number."""
    client = store.client
    with store.create_lock():
        run_versions = client.search_model_versions(f"run_id = '{run_id}'")
        version = next((version for version in run_versions if version.name == name), None)
        if version is None:
            source = MODEL_URI_PREFIX + model_id
            version = client.create_model_version(
                name, source, run_id, tags, description=description, model_id=model_id
            )
    _mark_registered(store, version)
    return int(version.version)


def _mark_registered(store: Store, version: ModelVersion) -> None:
    """Set MODEL_VERSIONS_TAG on the logged model of `version`."""
    model_id = version.source.removeprefix(MODEL_URI_PREFIX)
    versions_json = json.dumps([{"name": version.name, "version": int(version.version)}])
    store.client.set_logged_model_tags(model_id, {MODEL_VERSIONS_TAG: versions_json})


def is_manually_promoted(champion: ModelVersion) -> bool:
    """Return whether a user set the alias, with `logitlab promote` or directly in MLflow."""
    return bool(champion.tags.get(PROMOTED_TAG) != "automatically")


def is_model_file_missing(store: Store, version: ModelVersion) -> bool:
    """Return whether the version's model file is known not to exist.

    Raises:
        UserError: The path is unreadable or the server returns an error, so the file may exist.
    """
    uri = store.client.get_model_version_download_uri(version.name, version.version)
    local_directory = store.resolve_local_path(uri)
    if local_directory is None:
        return _is_remote_file_missing(store, f"{uri}/artifacts/{MODEL_FILE}")
    try:
        return is_absent(local_directory / "artifacts" / MODEL_FILE)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _is_remote_file_missing(store: Store, uri: str) -> bool:
    """Return whether the nearest ancestor of `uri` that lists any files lacks the next segment.

    An empty listing is inconclusive: a server returns one for an unreadable directory too.
    """
    for _ in range(MODEL_FILE_DEPTH):
        uri, child_name = uri.rsplit("/", 1)
        try:
            entries = mlflow.artifacts.list_artifacts(uri, tracking_uri=store.uri)
        except MlflowException as error:
            raise UserError(f"Its files cannot be read: {error.error_code}.") from error
        if entries:
            return child_name not in [Path(entry.path).name for entry in entries]
    return False


def set_champion(
    store: Store, name: str, version_number: int, previous_number: int | None, is_manual: bool
) -> None:
    """Move the champion alias from version `previous_number` to `version_number`.

    PROMOTED_TAG is written before the alias, so that the champion's tag is correct if the process
    is killed between two writes. The previous champion's tag is overwritten, since deleting a tag
    on a server requires the MANAGE permission.
    """
    client = store.client
    promotion_method = "by hand" if is_manual else "automatically"
    client.set_model_version_tag(name, str(version_number), PROMOTED_TAG, promotion_method)
    client.set_registered_model_alias(name, CHAMPION_ALIAS, str(version_number))
    if previous_number not in (None, version_number):
        client.set_model_version_tag(name, str(previous_number), PROMOTED_TAG, "formerly")


def promote_version(store: Store, name: str, requested_version: str) -> int:
    """Promote a version manually, and return the champion's version number.

    `requested_version` is a number, an alias or AUTO_PROMOTION. The last keeps the current
    champion, and lets the promotion rules replace it again.
    """
    is_manual = requested_version != AUTO_PROMOTION
    version_or_alias = parse_version_or_alias(requested_version) if is_manual else CHAMPION_ALIAS
    with store.create_lock():
        version_number = int(resolve_version(store, name, version_or_alias).version)
        previous_number = get_champion_number(find_registered_model(store, name))
        set_champion(store, name, version_number, previous_number, is_manual)
    return version_number
