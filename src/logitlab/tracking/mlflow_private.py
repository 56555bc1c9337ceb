"""Wrappers for the private MLflow APIs that logitlab uses. Any MLflow release may change them."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy
from mlflow.utils.file_utils import path_to_local_sqlite_uri


def build_sqlite_uri(database_path: Path) -> str:
    return str(path_to_local_sqlite_uri(database_path))


def has_all_tables(connection: sqlite3.Connection) -> bool:
    from mlflow.store.db.utils import _all_tables_exist

    return bool(_all_tables_exist(_create_engine(connection)))


def create_tables(connection: sqlite3.Connection) -> None:
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(_create_engine(connection))


def _create_engine(connection: sqlite3.Connection) -> sqlalchemy.Engine:
    """Return a SQLAlchemy engine that runs every statement on `connection`."""
    return sqlalchemy.create_engine(
        "sqlite://", creator=lambda: connection, poolclass=sqlalchemy.StaticPool
    )


@contextmanager
def suppress_logged_tracebacks() -> Iterator[None]:
    """Filter out the traceback that MLflow logs before it raises a database error."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("mlflow.store.db.utils")
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)
