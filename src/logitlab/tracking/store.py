"""Open the store that MLflow's settings select, and translate its failures into short errors.

Several commands can open or create the same store concurrently.
"""

import hashlib
import os
import re
import shlex
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mlflow
import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_ALLOW_FILE_STORE
from mlflow.exceptions import MlflowException

from logitlab.errors import ServiceError, UserError, redact_passwords
from logitlab.tracking import mlflow_private
from logitlab.tracking.sqlite_store import (
    ARTIFACT_DIRECTORY_NAME,
    connect_database,
    encode_location,
    parse_database_path,
    repair_artifact_paths,
    resolve_artifact_path,
)

STORE_ERRORS = (MlflowException, OSError, sqlite3.Error, sqlalchemy.exc.SQLAlchemyError)
STORE_LOCK_NAME = "store"
MAX_REASON_LENGTH = 300  # characters quoted from the underlying error


@dataclass(frozen=True)
class Store:
    """An open tracking store and model registry.

    Attributes:
        uri: The tracking URI. That of an HTTP server has its credentials removed.
        database_path: The file of a SQLite store, or None for any other backend.
    """

    uri: str
    database_path: Path | None
    client: MlflowClient

    @property
    def display_location(self) -> str:
        """The database path, or else the URI with any password redacted."""
        return str(self.database_path or redact_passwords(self.uri))

    def get_lock_path(self, name: str) -> Path:
        return _build_lock_path(self.uri, self.database_path, name)

    def create_lock(self) -> FileLock:
        """Return the lock that serializes changes to the store by commands on this machine."""
        return FileLock(self.get_lock_path(STORE_LOCK_NAME))

    def resolve_local_path(self, location: str) -> Path | None:
        """Return the directory of a run's or model's `location`, or None if it is not local."""
        if not Path(location).is_absolute():
            return None
        return resolve_artifact_path(location, self.database_path)

    def fetch_artifacts(self, run_id: str, names: Sequence[str], output_directory: Path) -> None:
        """Copy the run's artifacts `names` to `output_directory`, skipping any that are missing."""
        artifact_uri = self.client.get_run(run_id).info.artifact_uri
        if artifact_directory := self.resolve_local_path(artifact_uri):
            for name in names:
                if (artifact_directory / name).is_file():
                    shutil.copyfile(artifact_directory / name, output_directory / name)
            return
        for artifact in self.client.list_artifacts(run_id):
            if artifact.path in names:
                self.client.download_artifacts(run_id, artifact.path, str(output_directory))

    def get_or_create_experiment(self, name: str) -> str:
        """Return the id of the experiment `name`. Raise UserError if it was deleted."""
        with self.create_lock():
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    return self._create_experiment(name)
                except MlflowException:  # another machine may have created it concurrently
                    experiment = self.client.get_experiment_by_name(name)
                    if experiment is None:
                        raise
        if experiment.lifecycle_stage != "active":
            raise UserError(
                f"The experiment {name!r} was deleted. Choose another tracking.experiment, or run "
                f"`mlflow experiments restore -x {experiment.experiment_id}`."
            )
        return str(experiment.experiment_id)

    def _create_experiment(self, name: str) -> str:
        artifact_location = None
        if self.database_path:
            # Artifacts go next to the database, whatever the working directory, so that the two
            # can be moved together. sql.SELECT_MANAGED_PATHS matches this directory name.
            digest = hashlib.blake2b(name.encode(), digest_size=4).hexdigest()
            artifact_root = self.database_path.parent / ARTIFACT_DIRECTORY_NAME
            artifact_location = encode_location(artifact_root / f"files-{digest}")
        tags = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI view
        return str(self.client.create_experiment(name, artifact_location, tags))


def _build_lock_path(uri: str, database_path: Path | None, name: str) -> Path:
    """Return the lock file `name`: next to a SQLite store, or else in a temporary directory."""
    if database_path:
        return database_path.with_name(f"{database_path.name}.locks") / name
    user_and_store = f"{Path.home()} {redact_passwords(uri)}"
    digest = hashlib.blake2b(user_and_store.encode(), digest_size=8).hexdigest()
    return Path(tempfile.gettempdir(), f"logitlab-{digest}", name)


@contextmanager
def translate_store_errors(advice: str = "") -> Iterator[None]:
    """Convert a failure of the store or its disk to a ServiceError that ends with `advice`."""
    try:
        with mlflow_private.suppress_logged_tracebacks():
            yield
    except BrokenPipeError:  # an OSError, but from a closed standard output
        raise
    except STORE_ERRORS as error:
        uri = mlflow.get_tracking_uri()
        failure = _describe_failure(uri, error)
        raise ServiceError(f"The store {redact_passwords(uri)} {failure}.{advice}") from error


def _describe_failure(uri: str, error: BaseException) -> str:
    """Return the cause of `error` and its remedy, as text that follows "The store <uri>"."""
    exception_chain = _list_exception_chain(error)
    http_statuses = set(map(_get_http_status, exception_chain))
    if HTTPStatus.UNAUTHORIZED in http_statuses:
        return (
            "requires valid credentials (401). "
            "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        )
    if HTTPStatus.FORBIDDEN in http_statuses:
        return (
            "denied permission (403). Ask its administrator for permissions on the experiment and "
            "the registered model: READ to use them, and EDIT to train or promote"
        )

    root_cause = exception_chain[-1]
    message = str(root_cause).strip() or type(root_cause).__name__
    reason = message.splitlines()[0][:MAX_REASON_LENGTH].rstrip(".")
    if isinstance(root_cause, PermissionError) or re.search("read-?only", reason, re.IGNORECASE):
        remedy = "Check your permissions on its files"
    elif parse_database_path(uri):
        remedy = "Check that its disk has free space"
    else:
        remedy = "Check that its server is running and has free disk space"
    return f"failed: {reason}. {remedy}"


def _list_exception_chain(error: BaseException) -> list[BaseException]:
    """Return `error` and its chained exceptions, with the root cause last."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    return chain


def _get_http_status(error: BaseException) -> int | None:
    # For a failed artifact transfer, MLflow reports the status only in the error's text.
    if match := re.search(r"\b(4\d\d) Client Error", str(error)):
        return int(match[1])
    return error.get_http_status_code() if isinstance(error, MlflowException) else None


def open_store(writable: bool = False, create: bool = False) -> Store:
    """Open the store at MLflow's tracking URI.

    Args:
        writable: Whether the caller will write. If so, a SQLite store's artifact paths are repaired
            under its lock, and a server's version is checked. If not, opening changes nothing.
        create: Whether a missing SQLite store is created instead of raising UserError. It requires
            `writable`.
    """
    uri = _move_credentials_to_environment(mlflow.get_tracking_uri())
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    _check_backend_supported(uri)
    _check_backend_supported(registry_uri)
    database_path = parse_database_path(uri)
    if database_path:
        _prepare_database(uri, database_path, writable, create)
    client = MlflowClient(uri, registry_uri)
    if writable and urlsplit(uri).scheme in ("http", "https"):
        _check_server_version(uri, client)
    return Store(uri, database_path, client)


def _move_credentials_to_environment(uri: str) -> str:
    """Return an HTTP `uri` without its credentials, so that no printed or stored URL has them.

    They are set in the environment variables that MLflow also reads. Other URIs are unchanged.
    """
    components = urlsplit(uri)
    if components.scheme not in ("http", "https") or components.username is None:
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(components.username)
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(components.password or "")
    host_and_port = components.netloc.rpartition("@")[2]
    return components._replace(netloc=host_and_port).geturl()


def _check_backend_supported(uri: str) -> None:
    if re.match(r"databricks(-uc)?(:|$)", uri):
        raise UserError(
            f"Databricks is not supported, and the store is set to {uri}. Unset "
            "MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI, or point them to an MLflow server."
        )
    if urlsplit(uri).scheme in ("", "file") and not MLFLOW_ALLOW_FILE_STORE.get():
        raise UserError(
            f"{uri} is an old file store, which MLflow no longer opens. To use a database "
            "instead: export MLFLOW_TRACKING_URI=sqlite:///mlflow.db. To keep the old runs, "
            "first convert them with `mlflow migrate-filestore`."
        )


def _check_server_version(uri: str, client: MlflowClient) -> None:
    """Request a logged model that cannot exist. A server before MLflow 3 lacks the endpoint."""
    try:
        client.get_logged_model("m-" + "0" * 32)
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            raise UserError(
                f"The server {redact_passwords(uri)} has no endpoint for logged models, so it is "
                "not MLflow 3 or later. Upgrade it, or check MLFLOW_TRACKING_URI."
            ) from error
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
            raise


def _prepare_database(uri: str, database_path: Path, writable: bool, create: bool) -> None:
    """Create, repair or check a SQLite store, as `open_store` describes."""
    if not create and _is_missing_or_empty(database_path):
        raise UserError(
            f"There is no store at {database_path}. Run this where you trained, "
            "or set MLFLOW_TRACKING_URI."
        )
    try:
        if writable:
            _prepare_for_writing(uri, database_path)
        else:
            _check_schema(database_path)
    except (OSError, sqlite3.Error, sqlalchemy.exc.DBAPIError) as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's error
        raise UserError(
            f"The store {database_path} cannot be opened: {cause}. Check your permissions on its "
            "directory and the free space on its disk, or set MLFLOW_TRACKING_URI."
        ) from error


def _is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or path.stat().st_size == 0


def _prepare_for_writing(uri: str, database_path: Path) -> None:
    database_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_build_lock_path(uri, database_path, STORE_LOCK_NAME)):
        if _is_missing_or_empty(database_path):
            _create_database(database_path)
        repair_artifact_paths(database_path)


def _check_schema(database_path: Path) -> None:
    """Raise UserError if a table is missing, since MLflow would create it even for a reader."""
    with closing(connect_database(database_path)) as connection:
        if not mlflow_private.has_all_tables(connection):
            quoted_uri = shlex.quote(mlflow_private.build_sqlite_uri(database_path))
            raise UserError(
                f"{database_path} is not a store of this version of MLflow. If it is an older "
                f"one, `mlflow db upgrade {quoted_uri}` converts it."
            )


def _create_database(database_path: Path) -> None:
    """Create an empty store atomically, so that a killed process leaves no partial schema."""
    temp_path = Path(f"{database_path}.new")
    temp_path.unlink(missing_ok=True)
    with (
        closing(sqlite3.connect(":memory:")) as memory_connection,
        closing(sqlite3.connect(temp_path)) as file_connection,
    ):
        mlflow_private.create_tables(memory_connection)
        memory_connection.backup(file_connection)
    temp_path.replace(database_path)
