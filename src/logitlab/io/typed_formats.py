"""Read the formats that store typed values: Parquet, Arrow, SQLite, JSON, LIBSVM and ARFF."""

import itertools
import json
import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from typing import IO, Any, TextIO

import numpy as np
import pandas as pd

from logitlab.errors import UserError, format_list
from logitlab.io.files import InputFile, check_cell_count
from logitlab.runtime.frames import convert_arrow_table
from logitlab.runtime.normalization import find_columns

# Chunk sizes, which bound the memory of a streaming read.
PARQUET_CHUNK_CELL_COUNT = 2**22  # Parquet cells of 8 bytes
MIN_PARQUET_CHUNK_ROW_COUNT = 1000
JSON_CHUNK_LINE_COUNT = 50_000  # JSON lines

MAX_EXACT_FLOAT_INTEGER = 2**53  # float64 represents every integer up to this magnitude

# The dtype for each result of `pd.api.types.infer_dtype`.
_DTYPES_BY_INFERRED_TYPE = {
    "integer": "Int64",
    "boolean": "boolean",
    "string": "str",
    "floating": "float64",
    "mixed-integer-float": "float64",
}
_SQLITE_TABLE_NAMES_QUERY = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
)
# The ARFF parser has no date type, and truncates the 1.7 that Weka allows in an integer attribute.
_ARFF_TYPE_REPLACEMENTS = {"date": "string", "integer": "numeric"}
_ARFF_ATTRIBUTE_PATTERN = re.compile(
    r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+))\s+(date|integer)\b.*"""
)


def convert_object_dtype(values: pd.Series) -> pd.Series:
    """Convert Python objects to their common dtype, if they have one and it loses no precision."""
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type == "mixed-integer-float":
        if (values.dropna().abs() > MAX_EXACT_FLOAT_INTEGER).any():
            return values
    with suppress(OverflowError, TypeError, ValueError):
        # The type "date" is not converted, since a timestamp would be formatted with 00:00:00.
        if inferred_type == "datetime":
            return pd.to_datetime(values)
        if inferred_type == "timedelta":
            return pd.to_timedelta(values)
        if inferred_type in _DTYPES_BY_INFERRED_TYPE:
            return values.astype(_DTYPES_BY_INFERRED_TYPE[inferred_type])
    return values


def iter_parquet_frames(stream: IO[bytes], reads_whole_file: bool) -> Iterator[pd.DataFrame]:
    """Yield one frame if `reads_whole_file`, or else chunks of bounded size."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        # In nanoseconds, Spark's INT96 timestamps would overflow outside the years 1677 to 2262.
        file = ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit="us")
        if reads_whole_file:
            check_cell_count(file.metadata.num_rows * max(1, file.metadata.num_columns))
            batches = [file.read()]
        else:
            batches = file.iter_batches(_compute_chunk_row_count(file.metadata))
        for batch in batches:
            yield convert_arrow_table(batch)
    except pa.ArrowException as error:
        raise UserError(f"It cannot be read as Parquet: {error}") from error


def _compute_chunk_row_count(metadata: Any) -> int:
    """Return the rows per chunk for Parquet `metadata`. Long strings count as several cells."""
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    bytes_per_row = max(
        (group.total_byte_size // max(1, group.num_rows) for group in row_groups), default=0
    )
    cells_per_row: int = max(1, metadata.num_columns, bytes_per_row // 8)
    return max(MIN_PARQUET_CHUNK_ROW_COUNT, PARQUET_CHUNK_CELL_COUNT // cells_per_row)


def iter_json_frames(text: TextIO, reads_whole_file: bool) -> Iterator[pd.DataFrame]:
    """Yield frames from JSON Lines, an array of objects, or the output of `DataFrame.to_json`.

    The key `b` inside the object `a` becomes the column `a.b`. JSON Lines is read in chunks
    unless `reads_whole_file`.
    """
    numbered_lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    column_names: dict[str, None] = {}  # an ordered set
    for first_number, first_line in numbered_lines:
        if first_line.lstrip().startswith("["):
            rows = _parse_json(first_line + text.read(), first_number)
        else:
            max_line_count = None if reads_whole_file else JSON_CHUNK_LINE_COUNT
            later_lines = itertools.islice(numbered_lines, max_line_count)
            rows = [
                _parse_json(line, number)
                for number, line in [(first_number, first_line), *later_lines]
            ]
        pandas_frame = _parse_pandas_json(rows[0]) if len(rows) == 1 else None
        if pandas_frame is not None:
            rows = pandas_frame.to_dict("records")
        if not all(isinstance(row, dict) for row in rows):
            raise UserError('Each row must be a JSON object, such as {"age": 41, "plan": "pro"}.')
        columns = dict(_flatten_objects(rows, prefix=""))
        column_names |= dict.fromkeys(columns)  # a chunk may lack a key of an earlier chunk
        yield pd.DataFrame(columns).reindex(columns=list(column_names))


def _parse_json(text: str, first_line: int) -> Any:
    """Parse `text`, which starts at line number `first_line` of its file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        # An error at the end of `text` is reported on its last nonblank line.
        line_count = text.strip().count("\n") + 1
        line_number = first_line + min(error.lineno, line_count) - 1
        raise UserError(
            f"Line {line_number} is not JSON ({error.msg}). "
            "Use one object per line, or one array of objects."
        ) from error


def _parse_pandas_json(document: Any) -> pd.DataFrame | None:
    """Return the frame that `to_json` wrote with orient="split" or "columns", or else None."""
    if not isinstance(document, dict) or not document:
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return pd.DataFrame(document["data"], columns=document["columns"], dtype=object)
    is_keyed_by_row_index = all(
        isinstance(column, dict) and all(map(str.isdecimal, column)) for column in document.values()
    )
    return pd.DataFrame(document, dtype=object) if is_keyed_by_row_index else None


def _flatten_objects(rows: list[dict[str, Any]], prefix: str) -> Iterator[tuple[str, pd.Series]]:
    """Yield the dotted name and the values of each leaf key in `rows`."""
    for key, values in pd.DataFrame(rows, dtype=object).items():
        first_value = next(iter(values.dropna()), None)
        if isinstance(first_value, dict):
            nested_rows = [value if isinstance(value, dict) else {} for value in values]
            yield from _flatten_objects(nested_rows, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", convert_object_dtype(values)


def read_arrow(file: InputFile) -> pd.DataFrame:
    """Read ORC, or Arrow IPC in its file or stream format."""
    import pyarrow as pa
    from pyarrow import ipc, orc

    stream = file.get_seekable_stream()
    try:
        if file.suffix == ".orc":
            table = orc.read_table(stream)
        else:
            is_file_format = stream.read(6) == b"ARROW1"  # the stream format has no magic number
            stream.seek(0)
            reader = ipc.open_file(stream) if is_file_format else ipc.open_stream(stream)
            table = reader.read_all()
    except pa.ArrowException as error:
        raise UserError(f"It cannot be read as a {file.suffix} file: {error}") from error
    check_cell_count(table.num_rows * table.num_columns)
    return convert_arrow_table(table)


def read_sqlite(file: InputFile, table_name: str | None) -> pd.DataFrame:
    """Read the table or view `table_name`, or else the only one. The file is opened read-only."""
    if file.path is None:
        raise UserError("A SQLite database must be decompressed first.")
    uri = f"{file.path.resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            escaped_name = _select_sqlite_table(connection, table_name).replace('"', '""')
            (row_count,) = connection.execute(f'SELECT COUNT(*) FROM "{escaped_name}"').fetchone()
            cursor = connection.execute(f'SELECT * FROM "{escaped_name}"')
            column_names = [description[0] for description in cursor.description]
            check_cell_count(row_count * len(column_names))
            frame = pd.DataFrame(cursor.fetchall(), columns=column_names, dtype=object)
    except sqlite3.Error as error:
        raise UserError(f"It cannot be read as a SQLite database: {error}.") from error
    return frame.apply(convert_object_dtype)


def _select_sqlite_table(connection: sqlite3.Connection, table_name: str | None) -> str:
    names: list[str] = [name for (name,) in connection.execute(_SQLITE_TABLE_NAMES_QUERY)]
    matches = list(find_columns([table_name], names).values()) if table_name else names
    if len(matches) != 1:
        raise UserError(
            f"Its tables are: {format_list(names) or 'none'}. Choose one with dataset.sheet=NAME."
        )
    return matches[0]


def read_libsvm(file: InputFile, expected_names: Collection[str]) -> pd.DataFrame:
    """Read LIBSVM as a dense frame, with the label as column y and feature index 3 as column x3.

    An absent entry is 0, so a feature in `expected_names` gets a column even if no row lists it.
    """
    from sklearn.datasets import load_svmlight_file

    try:
        matrix, labels = load_svmlight_file(file.binary_stream, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise UserError(f"It cannot be read as LIBSVM: {error}") from error
    expected_indices = [
        int(name.removeprefix("x")) for name in expected_names if re.fullmatch("x[0-9]{1,9}", name)
    ]
    feature_indices = np.union1d(matrix.indices, np.array(expected_indices, int))
    check_cell_count(len(labels) * len(feature_indices))
    matrix.resize(len(labels), feature_indices.max(initial=0) + 1)
    frame = pd.DataFrame(matrix[:, feature_indices].toarray(), columns=feature_indices)
    return frame.add_prefix("x").assign(y=labels)


def read_arff(text: TextIO) -> pd.DataFrame:
    """Read ARFF with scikit-learn's vendored parser. SciPy's fails on strings and on quotes."""
    from sklearn.externals import _arff

    def replace_type(match: re.Match[str]) -> str:
        declaration, type_name = match.groups()
        return f"{declaration} {_ARFF_TYPE_REPLACEMENTS[type_name.lower()]}"

    try:
        document = _arff.loads(_ARFF_ATTRIBUTE_PATTERN.sub(replace_type, text.read()))
    except _arff.ArffException as error:
        raise UserError(f"It cannot be read as ARFF: {error}") from error
    column_names = [name for name, _ in document["attributes"]]
    frame = pd.DataFrame(document["data"], columns=column_names, dtype=object)
    for name, attribute_type in document["attributes"]:
        if isinstance(attribute_type, list):  # the levels of a nominal attribute
            frame[name] = frame[name].astype("category")
        else:
            frame[name] = convert_object_dtype(frame[name])
    return frame
