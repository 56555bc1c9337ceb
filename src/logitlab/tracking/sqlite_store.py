"""Query and repair a SQLite store directly, without importing MLflow.

A location is a path or URI as MLflow stores it. An artifact root is a directory named `mlruns`,
and a store's current root is the one next to its database file. Local locations are absolute, so
they become stale when a store is moved or copied.
"""

import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from logitlab.tracking import sql

ARTIFACT_DIRECTORY_NAME = "mlruns"
BUSY_TIMEOUT_SECONDS = 60  # how long a connection waits for another process's database lock
SQLITE_HEADER = b"SQLite format 3\0"


class _StoredPath(NamedTuple):
    """The database field that holds a location, and that location relative to its artifact root."""

    table: str
    column: str
    row_id: int
    relative_path: Path


def encode_location(path: Path) -> str:
    """Return `path` as a location. MLflow percent-decodes locations, so % must be escaped."""
    return str(path).replace("%", "%25")


def decode_location(location: str) -> Path:
    return Path(unquote(location))


def parse_database_path(uri: str) -> Path | None:
    """Return the file of a SQLite URI, with its directory resolved, or None for any other URI."""
    if not uri.startswith("sqlite:///") or ":memory:" in uri:
        return None
    encoded_path = uri.removeprefix("sqlite:///").partition("?")[0]
    path = Path(unquote(encoded_path))
    return path.parent.resolve() / path.name


def get_registry_database_path() -> Path | None:
    """Return the registry's SQLite file, which may not exist, or None if it is not SQLite."""
    uri = os.environ.get("MLFLOW_REGISTRY_URI") or os.environ.get("MLFLOW_TRACKING_URI")
    return parse_database_path(uri or "sqlite:///mlflow.db")


def _split_location(location: str | None) -> tuple[Path, Path] | None:
    """Return (artifact root, relative path), or None unless `location` has an absolute root."""
    prefix, separator, suffix = (location or "").rpartition(f"/{ARTIFACT_DIRECTORY_NAME}/")
    root = decode_location(prefix + separator)
    return (root, decode_location(suffix)) if root.is_absolute() else None


def is_absent(path: Path) -> bool:
    """Return whether `path` does not exist.

    Unlike `not path.exists()`, raise OSError if that is unknown, as when access is denied.
    """
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return True
    return False


def _is_known_absent(path: Path) -> bool:
    """Return `is_absent(path)`, or False if that is unknown."""
    with suppress(OSError):
        return is_absent(path)
    return False


def resolve_artifact_path(location: str, database_path: Path | None) -> Path:
    """Return the path of `location`, preferring the current root of a moved or copied store."""
    if database_path and (components := _split_location(location)):
        _, relative_path = components
        current_path = database_path.parent / ARTIFACT_DIRECTORY_NAME / relative_path
        # An unreadable path is returned too, so that the caller gets its error.
        if not _is_known_absent(current_path):
            return current_path
    return decode_location(location)


def repair_artifact_paths(database_path: Path) -> None:
    """Update logitlab's locations in a moved or copied store. The caller must hold its lock."""
    current_root = database_path.parent / ARTIFACT_DIRECTORY_NAME
    with closing(connect_database(database_path)) as connection, connection:
        for stored_root, stored_paths in _read_managed_paths(connection).items():
            if not _has_root_moved(stored_root, current_root, stored_paths):
                continue
            for table, column, row_id, relative_path in stored_paths:
                current_path = current_root / relative_path
                if current_path.exists() or _is_known_absent(stored_root / relative_path):
                    statement = sql.UPDATE_PATH.format(table=table, column=column)
                    connection.execute(statement, (encode_location(current_path), row_id))


def _read_managed_paths(connection: sqlite3.Connection) -> dict[Path, list[_StoredPath]]:
    """Return the local locations that logitlab manages, grouped by their artifact root."""
    paths_by_root = defaultdict(list)
    for table, column, row_id, location in connection.execute(sql.SELECT_MANAGED_PATHS).fetchall():
        if components := _split_location(location):
            root, relative_path = components
            paths_by_root[root].append(_StoredPath(table, column, row_id, relative_path))
    return paths_by_root


def _has_root_moved(stored_root: Path, current_root: Path, stored_paths: list[_StoredPath]) -> bool:
    """Return whether `stored_paths` under `stored_root` now belong under `current_root`."""
    # A root with ".." depends on another directory, so it is stale even if it still resolves.
    if ".." not in stored_root.parts and stored_root.resolve() == current_root.resolve():
        return False

    # Directories of runs and models have unique names, so finding one is conclusive.
    unique_paths = [path.relative_path for path in stored_paths if path.table != "experiments"]
    if any((current_root / path).exists() for path in unique_paths):
        return True

    # A store with no model may have no files yet. It has moved if its old directory is gone.
    was_next_to_database = any(path.relative_path.match("files-*") for path in stored_paths)
    has_models = any(path.table == "logged_models" for path in stored_paths)
    return was_next_to_database and not has_models and _is_known_absent(stored_root.parent)


def connect_database(database_path: Path) -> sqlite3.Connection:
    return sqlite3.connect(database_path, timeout=BUSY_TIMEOUT_SECONDS)


def _fetch_rows(database_path: Path, query: str, *parameters: object) -> list[tuple]:
    """Return the rows of `query`, or none if the store is missing or corrupt.

    Opening such a store with `open_store` reports the cause.
    """
    if not database_path.is_file():
        return []
    try:
        with closing(connect_database(database_path)) as connection:
            return connection.execute(query, parameters).fetchall()
    except sqlite3.Error:
        return []


def has_registered_model(database_path: Path, name: str) -> bool:
    return bool(_fetch_rows(database_path, sql.SELECT_MODEL_BY_NAME, name))


def find_version_directory(
    database_path: Path, name: str, version_or_alias: int | str
) -> tuple[Path, int] | None:
    """Return a version's (directory, number), or None if it is unknown or has no local files."""
    is_alias = isinstance(version_or_alias, str)
    query = sql.SELECT_VERSION_BY_ALIAS if is_alias else sql.SELECT_VERSION_BY_NUMBER
    rows = _fetch_rows(database_path, query, name, str(version_or_alias))
    if len(rows) != 1:
        return None
    location, version_number = rows[0]
    directory = resolve_artifact_path(location or "", database_path)
    return (directory, version_number) if (directory / "MLmodel").is_file() else None


def is_store_file(path: Path) -> bool:
    """Return whether `path` is any SQLite database or its journal, or an artifact of this store."""
    path = path.resolve()
    database_path = Path(re.sub("-(wal|shm|journal)$", "", str(path)))
    if registry_path := get_registry_database_path():
        if database_path == registry_path:
            return True
        artifact_root = registry_path.parent / ARTIFACT_DIRECTORY_NAME
        if path.exists() and artifact_root.resolve() in path.parents:
            return True
    return _has_sqlite_header(database_path)


def _has_sqlite_header(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
