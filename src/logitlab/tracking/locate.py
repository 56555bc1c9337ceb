"""Resolve a model reference to a directory, and load the model in it.

MLflow is slow to import, and is not needed for a directory or for a version in a SQLite store.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from logitlab.errors import UserError, make_write_error
from logitlab.runtime.model import Model
from logitlab.runtime.serialization import EVALUATED_MODEL_FILE, MODEL_FILE, load_model
from logitlab.tracking.references import (
    CHAMPION_ALIAS,
    LOGGED_MODEL_URI_PATTERN,
    MODEL_URI_PREFIX,
    format_model_reference,
    parse_version_or_alias,
)
from logitlab.tracking.sqlite_store import (
    find_version_directory,
    get_registry_database_path,
    has_registered_model,
    is_absent,
    is_store_file,
)

# NAME, NAME/VERSION or NAME@ALIAS, with or without the URI prefix.
_REFERENCE_PATTERN = re.compile(
    rf"(?:{MODEL_URI_PREFIX})?(?P<name>[^/@]+)(?:(?P<separator>[/@])(?P<suffix>[^/]+))?/?"
)
# A relative path that can also be read as a registry reference.
_AMBIGUOUS_PATH_PATTERN = re.compile(r"(?P<name>[^./@][^/@]*)(?:@[^/]+|/\d+)?")

# The files at the top level of a saved or exported model.
_MODEL_FILE_NAMES = ("MLmodel", "requirements.txt", "coefficients.csv")
_MODEL_FILE_SUFFIXES = (".py", ".yaml", ".json", ".html", ".md")


def load_model_directory(directory: Path) -> Model:
    """Load a saved model from its JSON file. The code in `directory` is never run."""
    model = _load_if_present(directory / "artifacts" / MODEL_FILE)
    if model is None:
        raise UserError(f"{directory} is not a logitlab model: it has no artifacts/{MODEL_FILE}.")
    return model


def load_evaluated_model(directory: Path) -> Model:
    """Load the fit that excluded the test rows: the saved model itself, unless it was refitted."""
    evaluated_model = _load_if_present(directory / "artifacts" / EVALUATED_MODEL_FILE)
    return evaluated_model or load_model_directory(directory)


def _load_if_present(path: Path) -> Model | None:
    try:
        return None if is_absent(path) else load_model(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def validate_output_path(
    output_path: Path, input_path: Path | None, model_directory: Path | None
) -> None:
    """Raise UserError if `output_path` is the input file, a model's file or part of a store."""
    try:
        conflicts = {
            "the input": input_path and _is_same_file(output_path, input_path),
            "a file of the model": model_directory and _is_model_file(output_path, model_directory),
            "part of a store": is_store_file(output_path),
        }
    except OSError as error:
        raise make_write_error(output_path, error) from error
    for description, has_conflict in conflicts.items():
        if has_conflict:
            raise UserError(
                f"{output_path} is {description}, which would be lost. Choose another output."
            )


def _is_same_file(path: Path, other_path: Path) -> bool:
    return path.exists() and other_path.exists() and path.samefile(other_path)


def _is_model_file(path: Path, model_directory: Path) -> bool:
    """Return whether `path` is one of the model's files, as opposed to a user's file among them."""
    path = path.resolve()
    model_directory = model_directory.resolve()
    if not path.is_file():
        return False
    if path.is_relative_to(model_directory / "artifacts"):
        return True
    has_model_file_name = path.name in _MODEL_FILE_NAMES or path.suffix in _MODEL_FILE_SUFFIXES
    return path.parent == model_directory and has_model_file_name


class ModelLocation(NamedTuple):
    """A resolved model reference.

    Attributes:
        directory: The local directory with the model's files.
        name: The registered name, the id of a logged model, or None if a path was given.
        version_number: The registered version, or None for a logged model or a path.
        is_alias: Whether the version was selected by an alias or `latest`, and not by number.
    """

    directory: Path
    name: str | None = None
    version_number: int | None = None
    is_alias: bool = False

    @property
    def reference(self) -> str:
        """A reference that keeps resolving to this model when aliases are reassigned."""
        if self.name is None:
            return str(self.directory.absolute())
        if self.version_number:
            return format_model_reference(self.name, self.version_number)
        return MODEL_URI_PREFIX + self.name


@contextmanager
def locate_model(reference: str, notify: Callable[[str], None]) -> Iterator[ModelLocation]:
    """Yield the location of a model, without writing to the store.

    Args:
        reference: NAME, NAME/VERSION, NAME@ALIAS, a models:/ URI or the path of a directory.
        notify: Called with a message if a registered name shadows a directory.

    Yields:
        The location. A downloaded model's directory is deleted when the block exits.
    """
    if _is_directory_reference(reference, notify):
        yield ModelLocation(Path(reference))
        return

    name, version_or_alias = _parse_reference(reference)
    is_alias = isinstance(version_or_alias, str)
    database_path = get_registry_database_path()
    if database_path and (result := find_version_directory(database_path, name, version_or_alias)):
        directory, version_number = result
        yield ModelLocation(directory, name, version_number, is_alias)
        return

    from logitlab.tracking import registry
    from logitlab.tracking.store import open_store, translate_store_errors

    with translate_store_errors(), tempfile.TemporaryDirectory() as temp_directory:
        store = open_store()
        if LOGGED_MODEL_URI_PATTERN.fullmatch(reference):
            directory = registry.download_logged_model(store, name, Path(temp_directory))
            yield ModelLocation(directory, name)
        else:
            version = registry.resolve_version(store, name, version_or_alias)
            directory = registry.download_version(store, version, Path(temp_directory))
            yield ModelLocation(directory, name, int(version.version), is_alias)


def _parse_reference(reference: str) -> tuple[str, int | str]:
    """Return a reference's model name, and its version number or alias (by default `champion`)."""
    match = _REFERENCE_PATTERN.fullmatch(reference)
    if match is None or reference.startswith("."):
        raise UserError(
            f"{reference} is not a model. Give a registered NAME, NAME/VERSION, a models:/ URI, "
            "or a directory that contains an MLmodel file."
        )
    if match["separator"] == "/":
        return match["name"], parse_version_or_alias(match["suffix"])
    return match["name"], match["suffix"] or CHAMPION_ALIAS


def _is_directory_reference(reference: str, notify: Callable[[str], None]) -> bool:
    """Return whether `reference` is a model directory that no registered model shadows."""
    if not Path(reference, "MLmodel").is_file():
        return False
    match = _AMBIGUOUS_PATH_PATTERN.fullmatch(reference)
    if not match or not _is_registered(match["name"]):
        return True
    notify(f"{reference} is loaded from the registry. For the directory, write ./{reference}.")
    return False


def _is_registered(name: str) -> bool:
    if database_path := get_registry_database_path():
        return has_registered_model(database_path, name)

    from logitlab.tracking import registry
    from logitlab.tracking.store import open_store, translate_store_errors

    advice = " To use the directory without querying the store, put ./ before its name."
    with translate_store_errors(advice):
        try:
            return bool(registry.find_registered_model(open_store(), name))
        except UserError:  # the store is missing or unsupported, so logitlab registered nothing
            return False
