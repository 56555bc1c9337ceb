"""Parse the data rows of delimited text into frames that are indexed by line number.

Polars is the fast path, for well-formed text. It pads short rows and reports no line numbers, so a
chunk whose result cannot be verified is parsed again by the csv module, which can name the
malformed line.

Fields remain strings, for `Column.parse_candidates`. The one exception is a column of plain numbers
in a file with no evidence of a decimal comma: it is unambiguous, so Polars parses it as Float64.
"""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import polars as pl

from logitlab.io.layout import TableLayout, is_blank_row, is_comment_row, make_field_count_error
from logitlab.io.quotes import StrayQuoteChecker
from logitlab.io.records import WHITESPACE_DELIMITER, NumberedRecord, iter_records
from logitlab.runtime.column import Column
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import PLAIN_NUMBER_PATTERN, normalize_text

CHUNK_CHARACTER_COUNT = 2**23  # characters per chunk, which bounds the memory of a streaming read
# A chunk that ends inside a quoted field is extended by at most this many lines.
MAX_QUOTE_LOOKAHEAD_LINES = 1000
# Numeric fields are detected in a sample of this many cells, but of at least this many rows.
SAMPLE_CELL_COUNT = 20_000
MIN_SAMPLE_ROW_COUNT = 20
# The null marker of numeric fields, if the sample has none.
DEFAULT_NULL_MARKER = "NA"

# The keys of `DelimitedReader.skipped_counts`, worded for the note that reports them.
SKIPPED_EMPTY_ROWS = "rows with no values"
SKIPPED_COMMENT_LINES = "comment lines among the rows"

# A float would lose the leading zeros or the last digits of these integers.
_LOSSY_INTEGER_PATTERN = re.compile(r"0[0-9]+|[+-]?[0-9]{16,}")
_DIGIT_SEPARATOR_PATTERN = re.compile(r"[0-9][.,][0-9]")


@dataclass(frozen=True)
class DelimitedReader:
    """The parser for the data rows of one file.

    Attributes:
        numeric_null_markers: For the index of each field that is parsed as Float64, the string
            that marks a missing value.
        skipped_counts: The number of skipped rows by reason. Parsing updates it.
    """

    layout: TableLayout
    delimiter: str
    numeric_null_markers: Mapping[int, str]
    skipped_counts: Counter[str]
    quote_checker: StrayQuoteChecker

    def read_all(self, path: Path) -> pd.DataFrame | None:
        """Parse a well-formed UTF-8 file in one call. Return None if it needs `iter_chunks`."""
        first_line = self.layout.first_data_line
        frame = self._parse_with_polars(path, skip_line_count=first_line - 1)
        # A null in the last column may be the padding of a short row.
        if frame is None or frame.to_series(-1).has_nulls():
            return None
        return self._finalize_frame(frame, np.arange(len(frame)) + first_line)

    def iter_chunks(self, text: TextIO) -> Iterator[pd.DataFrame]:
        """Yield frames of bounded size from `text`, which is positioned at the first data line."""
        first_line = self.layout.first_data_line
        while chunk := _read_chunk(text):
            encoded_chunk = chunk.encode()
            line_count = _count_lines(encoded_chunk)
            frame = self._parse_with_polars(encoded_chunk)
            if frame is not None and len(frame) == line_count and self._is_unpadded(frame, chunk):
                yield self._finalize_frame(frame, np.arange(line_count) + first_line)
            else:
                yield self.parse_records(
                    iter_records(io.StringIO(chunk).readlines(), self.delimiter, first_line)
                )
            first_line += line_count

    def parse_records(self, records: Iterable[NumberedRecord]) -> pd.DataFrame:
        """Build a frame of strings from `records`, skipping blank rows and comments.

        Raises:
            UserError: A record has the wrong number of fields, or a stray quote.
        """
        field_count = len(self.layout.field_names)
        required_count = self.layout.required_field_count
        line_numbers = []
        rows = []
        for line_number, fields in records:
            if is_blank_row(fields):
                # An empty line is a row only in a table of one column.
                is_row = len(fields) > 1 or field_count == 1
                self.skipped_counts[SKIPPED_EMPTY_ROWS] += 1 if is_row else 0
                continue
            fits_layout = len(fields) >= required_count and is_blank_row(fields[required_count:])
            if is_comment_row(fields):
                is_padded_comment = field_count > 2 and is_blank_row(fields[1:])
                if is_padded_comment or not fits_layout:
                    self.skipped_counts[SKIPPED_COMMENT_LINES] += 1
                    continue
            if "\n" in "".join(fields):
                self.quote_checker.check_record(line_number, fields, self.delimiter)
            if not fits_layout:
                raise make_field_count_error(line_number, len(fields), required_count)
            line_numbers.append(line_number)
            rows.append(fields[:required_count])
        columns = list(zip(*rows, strict=True)) or [()] * required_count
        frame = pl.DataFrame(
            [pl.Series(str(index), values, pl.String) for index, values in enumerate(columns)]
        )
        return self._finalize_frame(frame, np.array(line_numbers, np.int64))

    def _parse_with_polars(
        self, source: Path | bytes, skip_line_count: int = 0
    ) -> pl.DataFrame | None:
        """Parse `source` on the fast path. Return None if it needs the csv module."""
        if self.delimiter == WHITESPACE_DELIMITER or not self.delimiter.isascii():
            return None
        frame = self._try_read_csv(source, skip_line_count, self.numeric_null_markers)
        if frame is None and self.numeric_null_markers:
            # A numeric field may hold text that the sample did not, so retry with strings only.
            frame = self._try_read_csv(source, skip_line_count, {})
        if frame is None or self._needs_csv_module(frame):
            return None
        return frame

    def _try_read_csv(
        self, source: Path | bytes, skip_line_count: int, null_markers: Mapping[int, str]
    ) -> pl.DataFrame | None:
        """Read the fields in `null_markers` as Float64 and the rest as strings, or return None."""
        schema = {
            str(index): pl.Float64 if index in null_markers else pl.String
            for index in range(len(self.layout.field_names))
        }
        null_values = {str(index): marker for index, marker in null_markers.items()}
        try:
            return pl.read_csv(
                source,
                has_header=False,
                separator=self.delimiter,
                schema=schema,
                null_values=null_values or None,
                skip_lines=skip_line_count,
                glob=False,
            )
        except pl.exceptions.PolarsError, OSError:  # OSError: a leading "x^" is mistaken for zlib
            return None

    def _needs_csv_module(self, frame: pl.DataFrame) -> bool:
        """Return whether Polars' `frame` has irregular quoting, comments or surplus fields."""
        if any(map(_has_irregular_quoting, _get_string_columns(frame))):
            return True
        first_column = frame.to_series(0)
        if first_column.dtype == pl.String and first_column.str.starts_with("# ").any():
            return True
        last_column = frame.to_series(-1)
        has_trailing_delimiter = self.layout.field_names[-1] is None
        return has_trailing_delimiter and last_column.null_count() < len(last_column)

    def _is_unpadded(self, frame: pl.DataFrame, chunk: str) -> bool:
        """Return whether Polars padded no row of `frame`, by counting the delimiters in `chunk`."""
        if not frame.to_series(-1).has_nulls():
            return True
        quoted_delimiter_count = sum(
            int(column.str.count_matches(self.delimiter, literal=True).sum())
            for column in _get_string_columns(frame)
        )
        delimiter_count = chunk.count(self.delimiter) - quoted_delimiter_count
        return delimiter_count == len(frame) * (frame.width - 1)

    def _finalize_frame(self, frame: pl.DataFrame, line_numbers: np.ndarray) -> pd.DataFrame:
        """Drop the blank rows, name the columns, and convert to pandas without a copy."""
        blank_indices = _find_blank_rows(frame)
        if len(blank_indices):
            self.skipped_counts[SKIPPED_EMPTY_ROWS] += len(blank_indices)
            has_values = np.isin(np.arange(len(frame)), blank_indices, invert=True)
            frame = frame.filter(has_values)
            line_numbers = line_numbers[has_values]
        columns = {
            name: column
            for name, column in zip(self.layout.field_names, frame, strict=False)
            if name is not None
        }
        table = pl.DataFrame(columns).to_arrow(compat_level=pl.CompatLevel.oldest())
        arrays = {name: pd.arrays.ArrowExtensionArray(table[name]) for name in columns}
        return pd.DataFrame(arrays, index=line_numbers, copy=False)


def detect_numeric_fields(
    records: list[NumberedRecord], layout: TableLayout, text_columns: Collection[str]
) -> tuple[dict[int, str], bool]:
    """Find the fields that Polars may parse as Float64.

    Args:
        records: The first records of the file.
        layout: The layout that was detected in `records`.
        text_columns: The names of the columns that must remain strings.

    Returns:
        `DelimitedReader.numeric_null_markers`, which is empty if the file may use a decimal comma,
        and whether `records` prove that it uses a decimal point.
    """
    columns = _sample_distinct_values(records, layout)
    values_with_separator: list[str] = []
    for values in columns:
        values_with_separator += filter(_DIGIT_SEPARATOR_PATTERN.search, values)
    candidates = Column("", NUMERIC).parse_candidates(
        pd.Series(values_with_separator, dtype=object)
    )
    proven_conventions = candidates.convention_examples  # True is a decimal comma, False a point
    if True in proven_conventions:
        return {}, False
    if not proven_conventions and len(candidates.ambiguous_indices):
        return {}, False

    markers_by_index: dict[int, list[str]] = {}
    for index, values in enumerate(columns):
        markers = _find_null_markers(values)
        if markers is not None and layout.field_names[index] not in text_columns:
            markers_by_index[index] = markers
    first_markers = (markers[0] for markers in markers_by_index.values() if markers)
    default_marker = next(first_markers, DEFAULT_NULL_MARKER)
    null_markers = {
        index: markers[0] if markers else default_marker
        for index, markers in markers_by_index.items()
        if len(markers) <= 1  # Polars takes one marker per column
    }
    return null_markers, bool(proven_conventions)


def _sample_distinct_values(records: list[NumberedRecord], layout: TableLayout) -> list[set[str]]:
    """Return each field's distinct stripped values in the first complete data rows."""
    field_count = len(layout.field_names)
    rows = [
        fields
        for line_number, fields in records
        if line_number >= layout.first_data_line and len(fields) == field_count
    ]
    row_count = max(MIN_SAMPLE_ROW_COUNT, SAMPLE_CELL_COUNT // field_count)
    return [set(map(str.strip, values)) for values in zip(*rows[:row_count], strict=True)]


def _find_null_markers(values: set[str]) -> list[str] | None:
    """Return the nonempty null markers in `values`, or None unless the rest are plain numbers."""
    non_numbers = [value for value in values if not PLAIN_NUMBER_PATTERN.fullmatch(value)]
    if len(non_numbers) == len(values) or any(map(normalize_text, non_numbers)):
        return None
    if any(map(_LOSSY_INTEGER_PATTERN.fullmatch, values)):
        return None
    return [marker for marker in non_numbers if marker]


def _get_string_columns(frame: pl.DataFrame) -> list[pl.Series]:
    return [column for column in frame if column.dtype == pl.String]


def _has_irregular_quoting(column: pl.Series) -> bool:
    """Return whether a value has a line break, or a quote after padding, which Polars ignores."""
    candidates = column.filter(column.str.contains_any(["\n", "\r", ' "']))
    return bool(candidates.str.contains(r'[\n\r]|^ +"').any())


def _find_blank_rows(frame: pl.DataFrame) -> np.ndarray:
    """Return the indices of the rows whose fields are all null or whitespace."""
    if any(column.dtype != pl.String and not column.has_nulls() for column in frame):
        return np.arange(0)
    blank_indices = np.arange(len(frame))
    # The cheapest columns go first, and leave few rows to check in the others.
    columns = sorted(frame, key=lambda column: (column.dtype == pl.String, column.estimated_size()))
    for column in columns:
        values = column if len(blank_indices) == len(frame) else column.gather(blank_indices)
        if values.dtype == pl.String:
            values = values.str.strip_chars().replace("", None)
        blank_indices = blank_indices[values.is_null().to_numpy()]
    return blank_indices


def _count_lines(encoded_chunk: bytes) -> int:
    newline_count = int(np.count_nonzero(np.frombuffer(encoded_chunk, np.uint8) == ord("\n")))
    return newline_count if encoded_chunk.endswith(b"\n") else newline_count + 1


def _read_chunk(text: TextIO) -> str:
    """Read `CHUNK_CHARACTER_COUNT` characters and the rest of the last record, or "" at the end."""
    chunk = text.read(CHUNK_CHARACTER_COUNT)
    chunk += text.readline()
    if '"' in chunk and chunk.count('"') % 2:  # `in` is faster than counting
        chunk += _read_until_closing_quote(text)
    return chunk


def _read_until_closing_quote(text: TextIO) -> str:
    lines: list[str] = []
    while len(lines) < MAX_QUOTE_LOOKAHEAD_LINES and (line := text.readline()):
        lines.append(line)
        if line.count('"') % 2:
            break
    return "".join(lines)
