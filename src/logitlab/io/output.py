"""Write frames to standard output, or atomically to a CSV or Parquet file."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pandas as pd

from logitlab.errors import make_write_error
from logitlab.io.csv_writer import write_csv
from logitlab.io.files import PARQUET_SUFFIXES


def write_frames(frames: Iterator[pd.DataFrame], output_path: Path | None) -> None:
    """Write `frames` as one table: as Parquet if `output_path` has that suffix, or else as CSV.

    Without `output_path`, write to standard output. An existing file is replaced only on success.
    """
    if output_path is None:
        _write_csv_frames(frames, sys.stdout.buffer)
        return
    with open_output_file(output_path) as file:
        if output_path.suffix.lower() in PARQUET_SUFFIXES:
            _write_parquet_frames(frames, file, output_path.resolve().parent)
        else:
            _write_csv_frames(frames, file)


@contextmanager
def open_output_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for an atomic write. A device or a pipe is written directly."""
    is_special_file = path.exists() and not path.is_file() and not path.is_dir()
    if not is_special_file:
        path = path.resolve()
    try:
        with path.open("wb") if is_special_file else _open_atomically(path) as file:
            yield file
    except OSError as error:
        raise make_write_error(path, error) from error


@contextmanager
def _open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` on success.

    The temporary file never has wider permissions than an existing file at `path`.
    """
    original_stat = path.stat() if path.is_file() else None
    temp_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    mode = original_stat.st_mode & stat.S_IRWXU if original_stat else 0o666
    descriptor = os.open(temp_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if original_stat:
                _copy_permissions(original_stat, temp_path)
            yield file
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def _copy_permissions(original_stat: os.stat_result, path: Path) -> None:
    """Give `path` the group, owner and mode of `original_stat`, as far as this user is permitted.

    If the group cannot be copied, its permissions are cleared, so that no other group gets them.
    """
    for user_id, group_id in (-1, original_stat.st_gid), (original_stat.st_uid, -1):
        with suppress(OSError, AttributeError):  # Windows has no os.chown
            os.chown(path, user_id, group_id)
    mode = stat.S_IMODE(original_stat.st_mode)
    if path.stat().st_gid != original_stat.st_gid:
        mode &= ~stat.S_IRWXG
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def _write_csv_frames(frames: Iterator[pd.DataFrame], file: IO[bytes]) -> None:
    for index, frame in enumerate(frames):
        write_csv(frame, file, include_header=index == 0)


def _write_parquet_frames(
    frames: Iterator[pd.DataFrame], file: IO[bytes], temp_directory: Path
) -> None:
    """Spool `frames` to disk and then write them, since a column's type depends on all of them."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    with tempfile.TemporaryFile(dir=temp_directory) as spool_file:
        schemas = []
        for frame in frames:
            table = pa.table({name: _to_arrow_array(values) for name, values in frame.items()})
            schemas.append(table.schema)
            with pa.ipc.new_stream(spool_file, table.schema) as stream:
                stream.write_table(table)
        fields_by_column = zip(*schemas, strict=True)
        common_schema = pa.schema(map(_find_common_field, fields_by_column))
        spool_file.seek(0)
        with ParquetWriter(file, common_schema) as writer:
            for _ in schemas:
                writer.write_table(pa.ipc.open_stream(spool_file).read_all().cast(common_schema))


def _to_arrow_array(values: pd.Series) -> Any:
    """Convert `values` to an Arrow array, of strings if they have no common Arrow type."""
    import pyarrow as pa

    try:
        return pa.array(values)
    except pa.ArrowException, OverflowError:
        return pa.array(values.astype("str"))


def _find_common_field(fields: tuple[Any, ...]) -> Any:
    """Return the Arrow field to which all `fields` can be promoted, or else a string field."""
    import pyarrow as pa

    try:
        schemas = [pa.schema([field]) for field in fields]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return fields[0].with_type(pa.large_string())
