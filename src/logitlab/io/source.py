"""Read a table of any supported format, either whole or as a stream of chunks."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import pandas as pd

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError
from logitlab.io import files, typed_formats
from logitlab.io.delimited import (
    SKIPPED_COMMENT_LINES,
    SKIPPED_EMPTY_ROWS,
    DelimitedReader,
    detect_numeric_fields,
)
from logitlab.io.layout import TableLayout, deduplicate_names, detect_layout
from logitlab.io.quotes import StrayQuoteChecker
from logitlab.io.records import (
    NumberedRecord,
    detect_delimiter,
    parse_head_records,
    read_head_lines,
)
from logitlab.io.row_checks import check_data_rows
from logitlab.io.statistical_formats import read_statistical_file
from logitlab.io.workbook import Worksheet
from logitlab.runtime.normalization import find_columns, to_clean_string

UNNAMED_INDEX_PREFIX = "(index level"  # an unnamed index level is named as in "(index level 0)"
HEAD_LINE_COUNT = 1000  # the lines from which a file's layout is detected

_FILE_ERRORS = (
    UserError,
    OSError,
    EOFError,
    csv.Error,
    *files.DECOMPRESSION_ERRORS,
    NotImplementedError,  # zipfile raises it for an unsupported compression method
)


@dataclass(frozen=True)
class RawTable:
    """A table before type inference.

    Attributes:
        frame: The raw values, indexed by line number.
        notes: Messages for the user about how the file was read.
        duplicate_names: The original name of each column whose name is not unique in the file.
        has_decimal_point: Whether the file's first rows prove that it uses a decimal point. Columns
            that are already parsed as floats no longer carry this evidence.
        index_columns: The levels of a DataFrame's index that have duplicate values.
    """

    name: str
    frame: pd.DataFrame
    has_header: bool
    notes: list[str]
    duplicate_names: dict[str, str]
    has_decimal_point: bool = False
    index_columns: dict[str, pd.Series] = field(default_factory=dict)


def read_raw_table(
    path: Path,
    read_options: ReadOptions,
    expected_names: Collection[str],
    text_columns: Collection[str],
) -> RawTable:
    """Read a whole file. The parameters are those of `TableReader`."""
    reader = TableReader(path, read_options, expected_names, text_columns)
    frame = reader.read_all()
    return RawTable(
        path.name,
        frame,
        reader.has_header,
        reader.notes,
        reader.duplicate_names,
        reader.has_decimal_point,
    )


def get_table_reader(frame: pd.DataFrame | None) -> Callable[..., RawTable]:
    """Return `read_raw_table`, or a substitute that ignores its arguments and converts `frame`."""
    if frame is None:
        return read_raw_table
    return lambda *_: convert_to_raw_table(frame)


def convert_to_raw_table(frame: pd.DataFrame) -> RawTable:
    if frame.empty:
        raise UserError("The DataFrame has no rows or no columns.")
    original_index = frame.index
    frame, duplicate_names = _normalize_frame(frame)
    index_columns = {}
    for level, level_name in enumerate(original_index.names):
        name = to_clean_string(level_name or f"{UNNAMED_INDEX_PREFIX} {level})")
        values = original_index.get_level_values(level).to_flat_index()
        if not values.is_unique and not find_columns([name], frame.columns):
            index_columns[name] = pd.Series(values, frame.index, name=name)
    return RawTable("table", frame, True, [], duplicate_names, index_columns=index_columns)


@dataclass
class TableReader:
    """Reads one file into frames that are indexed by line number.

    Attributes:
        expected_names: Column names that are expected in the header.
        text_columns: The columns whose raw strings must be preserved.
        decimal_comma_by_column: For each numeric column of a model, whether it may use a decimal
            comma. None if the file is not read for a model.

    The remaining attributes are set while the file is read, and are described in `RawTable`.
    """

    path: Path
    read_options: ReadOptions
    expected_names: Collection[str] = ()
    text_columns: Collection[str] = ()
    decimal_comma_by_column: dict[str, bool] | None = None
    has_header: bool = True
    notes: list[str] = field(default_factory=list)
    duplicate_names: dict[str, str] = field(default_factory=dict)
    has_decimal_point: bool = False
    index_columns: dict[str, pd.Series] = field(default_factory=dict)

    def read_all(self) -> pd.DataFrame:
        with self._translate_errors():
            frames = list(self._iter_frames(reads_whole_file=True))
            frame = pd.concat(frames) if len(frames) > 1 else frames[0]
            check_data_rows(frame, self.has_header, is_first_chunk=True, is_last_chunk=True)
            return frame

    def iter_chunks(self) -> Iterator[pd.DataFrame]:
        """Yield the table in chunks, so that memory does not grow with the file size."""
        with self._translate_errors():
            frames = _iter_with_prefetch(self._iter_frames(reads_whole_file=False))
            frame_pairs = itertools.pairwise(itertools.chain(frames, [None]))
            for index, (frame, next_frame) in enumerate(frame_pairs):
                check_data_rows(
                    frame,
                    self.has_header,
                    is_first_chunk=index == 0,
                    is_last_chunk=next_frame is None,
                )
                yield frame

    def iter_dataframe_chunks(self, frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yield `frame` as the only chunk, as a substitute for `iter_chunks`."""
        raw_table = convert_to_raw_table(frame)
        self.duplicate_names = raw_table.duplicate_names
        self.index_columns = raw_table.index_columns
        yield raw_table.frame

    def _iter_frames(self, reads_whole_file: bool) -> Iterator[pd.DataFrame]:
        """Yield the nonempty frames of the file, of which there must be at least one."""
        has_rows = False
        with files.open_input_file(self.path, self.read_options.sheet) as file:
            for frame in self._read_by_format(file, reads_whole_file):
                if len(frame):
                    has_rows = True
                    yield frame
        if not has_rows:
            raise UserError("The file has no rows of data.")

    def _read_by_format(
        self, file: files.InputFile, reads_whole_file: bool
    ) -> Iterable[pd.DataFrame]:
        encoding = self.read_options.encoding
        frames: Iterable[pd.DataFrame]
        if file.suffix in files.WORKBOOK_SUFFIXES:
            return [self._read_worksheet(file)]
        if file.suffix in files.PARQUET_SUFFIXES:
            frames = typed_formats.iter_parquet_frames(file.get_seekable_stream(), reads_whole_file)
        elif file.suffix in files.PYREADSTAT_READERS:
            frames = [read_statistical_file(file, encoding, self._should_use_value_labels)]
        elif file.suffix in files.ARROW_SUFFIXES:
            frames = [typed_formats.read_arrow(file)]
        elif file.suffix in files.SQLITE_SUFFIXES:
            frames = [typed_formats.read_sqlite(file, self.read_options.sheet)]
        elif file.suffix in files.LIBSVM_SUFFIXES:
            frames = [typed_formats.read_libsvm(file, self.expected_names)]
        else:
            return self._read_text(file, reads_whole_file)
        return self._assign_line_numbers(frames)

    def _read_text(self, file: files.InputFile, reads_whole_file: bool) -> Iterator[pd.DataFrame]:
        """Read JSON or ARFF, or delimited text for any other suffix."""
        if reads_whole_file:
            files.check_text_cell_count(file)
        with file.open_text(self.read_options.encoding) as text:
            if file.suffix in files.JSON_SUFFIXES:
                frames = typed_formats.iter_json_frames(text, reads_whole_file)
                yield from self._assign_line_numbers(frames)
            elif file.suffix == ".arff":
                yield from self._assign_line_numbers([typed_formats.read_arff(text)])
            else:
                yield from self._read_delimited(file, text, reads_whole_file)

    def _assign_line_numbers(self, frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Normalize the `frames` of a typed format, and number their rows consecutively from 1."""
        first_line = 1
        for raw_frame in frames:
            frame, self.duplicate_names = _normalize_frame(raw_frame, first_line)
            first_line += len(frame)
            yield frame

    def _should_use_value_labels(self, name: str) -> bool | None:
        """Return whether the column `name` needs its value labels, or None if that is unknown."""
        if find_columns(self.decimal_comma_by_column or (), [name]):
            return False  # the model expects numbers
        return True if find_columns(self.text_columns, [name]) else None

    def _read_worksheet(self, file: files.InputFile) -> pd.DataFrame:
        sheet_name = self.read_options.sheet
        if file.path is None and (sheet_name or "").lower().endswith(file.suffix):
            sheet_name = None  # dataset.sheet named the workbook in a zip archive
        supports_merged_cells = file.suffix != ".ods"
        worksheet = Worksheet(file.get_seekable_stream(), sheet_name, supports_merged_cells)
        layout = self._detect_layout(worksheet.get_head_records(HEAD_LINE_COUNT))
        frame, blank_count, comment_count = worksheet.build_frame(layout)
        self._record_skipped_rows(
            Counter({SKIPPED_EMPTY_ROWS: blank_count, SKIPPED_COMMENT_LINES: comment_count})
        )
        return frame

    def _read_delimited(
        self, file: files.InputFile, text: TextIO, reads_whole_file: bool
    ) -> Iterator[pd.DataFrame]:
        has_unknown_suffix = file.suffix not in files.TEXT_SUFFIXES
        head_lines = read_head_lines(text, HEAD_LINE_COUNT, rejects_any_nul=has_unknown_suffix)
        delimiter = detect_delimiter(head_lines)
        reader = self._create_delimited_reader(parse_head_records(head_lines, delimiter), delimiter)

        frame = None
        # Polars reads a file directly if it is uncompressed UTF-8 with uniform LF or CRLF endings.
        is_standard_text = self.read_options.encoding is None and text.newlines in ("\n", "\r\n")
        if reads_whole_file and is_standard_text and file.path:
            frame = reader.read_all(file.path)

        if frame is not None:
            yield frame
        elif not reads_whole_file:
            yield from _iter_delimited_chunks(reader, text)
        else:
            chunks = list(_iter_delimited_chunks(reader, text))
            if not all(chunk.dtypes.equals(chunks[0].dtypes) for chunk in chunks):
                # Text in one chunk can change how the numbers in the other chunks must be parsed,
                # so read every field again as a string.
                reader = replace(reader, numeric_null_markers={}, skipped_counts=Counter())
                chunks = list(_iter_delimited_chunks(reader, text))
            yield from chunks
        self._record_skipped_rows(reader.skipped_counts)

    def _detect_layout(self, records: list[NumberedRecord]) -> TableLayout:
        layout = detect_layout(records, self.read_options.header, self.expected_names)
        self.has_header = layout.has_header
        self.duplicate_names = layout.duplicate_names
        self.notes += layout.notes
        return layout

    def _create_delimited_reader(
        self, records: list[NumberedRecord], delimiter: str
    ) -> DelimitedReader:
        layout = self._detect_layout(records)
        text_columns = self._resolve_text_columns(layout)
        null_markers, self.has_decimal_point = detect_numeric_fields(records, layout, text_columns)
        quote_checker = StrayQuoteChecker(records, layout)
        return DelimitedReader(layout, delimiter, null_markers, Counter(), quote_checker)

    def _resolve_text_columns(self, layout: TableLayout) -> set[str]:
        """Return the names in `layout` of the columns that must not be parsed as floats."""
        names = [name for name in layout.field_names if name is not None]
        aliases = {"first": names[0], "last": names[-1]}
        if self.read_options.decimal == "comma":
            return set(names)

        model_columns = self.decimal_comma_by_column
        comma_columns = [name for name, has_comma in (model_columns or {}).items() if has_comma]
        if model_columns is not None and not layout.has_header:
            if comma_columns or self.expected_names:
                return set(names)  # the fields are not yet matched to the model's columns

        resolved_names = aliases | find_columns(self.text_columns, names)
        text_columns = {resolved_names.get(name, name) for name in self.text_columns}
        if comma_columns:
            text_columns.update(find_columns(comma_columns, names).values())
        return text_columns

    def _record_skipped_rows(self, skipped_counts: Counter[str]) -> None:
        for description, count in skipped_counts.items():
            if count:
                self.notes.append(f"Skipped {description}: {count:,}.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert I/O, decoding and parsing errors to a UserError that names the file."""
        encoding = self.read_options.encoding or "UTF-8"
        try:
            yield
        except UnicodeError as error:
            raise _make_decoding_error(self.path, encoding) from error
        except _FILE_ERRORS as error:
            raise UserError(f"{self.path.name}: {error}") from error
        except LookupError as error:
            if type(error) is not LookupError:  # a KeyError or an IndexError is a bug
                raise
            raise UserError(
                f"dataset.encoding={encoding} is not an encoding. Try cp949, cp1252 or utf-16."
            ) from error


def _make_decoding_error(path: Path, encoding: str) -> UserError:
    remedy = (
        "dataset.encoding to the encoding it was saved in, such as cp949 (Korean Windows), "
        "cp1252 (Western Windows) or utf-16."
    )
    known_suffixes = {*files.SUPPORTED_SUFFIXES, ".zip"}
    if any(suffix.lower() in known_suffixes for suffix in path.suffixes):
        return UserError(f"{path.name} is not {encoding} text. Set {remedy}")
    return UserError(
        f"The format of {path.name} is unknown. logitlab reads delimited text, workbooks, "
        "Parquet, Arrow, SQLite, JSON, SPSS, Stata, SAS, LIBSVM and ARFF, each with its "
        f"standard file extension. If the file is text, set {remedy}"
    )


def _iter_delimited_chunks(reader: DelimitedReader, text: TextIO) -> Iterator[pd.DataFrame]:
    """Rewind `text` to its first data line, and return an iterator over its chunks."""
    text.seek(0)
    for _ in range(reader.layout.first_data_line - 1):
        text.readline()
    return reader.iter_chunks(text)


def _iter_with_prefetch(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield `frames`, reading the next one in a thread while the caller processes the current."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, frames, None)
        while (frame := future.result()) is not None:
            future = executor.submit(next, frames, None)
            yield frame


def _normalize_frame(
    frame: pd.DataFrame, first_line: int = 1
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Give `frame` clean, unique column names, hashable values and an index from `first_line`.

    Returns:
        The normalized frame and its `RawTable.duplicate_names`.
    """
    names = [to_clean_string(name) or f"c{index + 1}" for index, name in enumerate(frame.columns)]
    unique_names, duplicate_names = deduplicate_names(names)
    line_numbers = pd.RangeIndex(first_line, first_line + len(frame))
    frame = frame.set_axis(unique_names, axis=1).set_axis(line_numbers)
    for name in frame.columns[frame.dtypes == "object"]:
        if not frame[name].map(pd.api.types.is_hashable).all():
            frame[name] = frame[name].map(str)
    return frame, duplicate_names
