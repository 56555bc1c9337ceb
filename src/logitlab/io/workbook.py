"""Read the table in a spreadsheet workbook, preserving the types of its cells."""

import itertools
import os
from typing import IO, Any, NamedTuple

import pandas as pd

from logitlab.errors import UserError, format_list
from logitlab.io.layout import TableLayout, is_blank_row, is_comment_row, is_numeric_or_temporal
from logitlab.io.records import NumberedRecord
from logitlab.io.typed_formats import MAX_EXACT_FLOAT_INTEGER, convert_object_dtype
from logitlab.runtime.normalization import to_clean_string

# No real table compresses to this many cells per byte of the file, but the empty range up to a
# stray cell does. Sheets of up to `MAX_UNCHECKED_CELL_COUNT` cells are exempt.
MAX_CELLS_PER_BYTE = 50
MAX_UNCHECKED_CELL_COUNT = 1_000_000
MAX_HEADER_ROW_COUNT = 20  # the first rows, in which merged cells may be part of the header


class _MergedRange(NamedTuple):
    """A range of merged cells, as indices into `Worksheet.rows`."""

    row_indices: range
    column_indices: range


class Worksheet:
    """The sheet `sheet_name` of a workbook, or else its only visible sheet with a table.

    Attributes:
        rows: The cell values of the sheet's used range, with merged cells expanded.
        first_line: The 1-based row number of `rows[0]` in the sheet.
    """

    def __init__(
        self, stream: IO[bytes], sheet_name: str | None, supports_merged_cells: bool
    ) -> None:
        sheet = _load_sheet(stream, sheet_name, supports_merged_cells)
        first_row_index, _ = sheet.start or (0, 0)
        self.first_line = first_row_index + 1
        self.rows = sheet.to_python()
        if supports_merged_cells:
            merged_ranges = _get_merged_ranges(sheet)
            self._fill_vertical_merges(merged_ranges)
            self._join_group_headers(merged_ranges)

    def _fill_vertical_merges(self, merged_ranges: list[_MergedRange]) -> None:
        """Copy the value of each merged range that is one column wide to all of its rows."""
        for row_indices, column_indices in merged_ranges:
            if len(column_indices) == 1:
                column_index = column_indices.start
                value = self.rows[row_indices.start][column_index]
                for row in self.rows[row_indices.start + 1 : row_indices.stop]:
                    row[column_index] = value

    def _join_group_headers(self, merged_ranges: list[_MergedRange]) -> None:
        """Prefix each heading that spans several columns to the names below, and clear its row."""
        row_pairs = itertools.pairwise(self.rows[:MAX_HEADER_ROW_COUNT])
        for row_index, (row, next_row) in enumerate(row_pairs):
            column_groups = [
                column_indices
                for row_indices, column_indices in merged_ranges
                if row_indices.stop == row_index + 1 and len(column_indices) > 1
            ]
            if not column_groups or not self._is_group_header(row_index, column_groups):
                continue
            for group in column_groups:
                row[group.start : group.stop] = [row[group.start]] * len(group)
            next_row[:] = [_join_names(*names) for names in zip(row, next_row, strict=True)]
            row[:] = [""] * len(row)

    def _is_group_header(self, row_index: int, column_groups: list[range]) -> bool:
        """Return whether the row at `row_index` names `column_groups` above a row of column names.

        A merged title is not a group header.
        """
        sample_rows = self.rows[row_index : row_index + MAX_HEADER_ROW_COUNT]
        row, next_row, *later_rows = map(_to_strings, sample_rows)
        if not any(row[1:]):
            return False
        grouped_indices = list(itertools.chain.from_iterable(column_groups))
        names = [next_row[index] for index in grouped_indices]
        if not all(names):
            return False
        for index in grouped_indices:
            if any(later_row[index] == next_row[index] for later_row in later_rows):
                return False  # it occurs again in its column, so it is data
        for index, (upper_name, lower_name) in enumerate(zip(row, next_row, strict=True)):
            has_two_names = upper_name and lower_name and upper_name != lower_name
            if has_two_names and index not in grouped_indices:
                return False
        # Numbers such as years are names only if they repeat, as they do from group to group.
        has_duplicates = len(set(names)) < len(names)
        return has_duplicates or not any(map(is_numeric_or_temporal, names))

    def get_head_records(self, row_count: int) -> list[NumberedRecord]:
        """Return the first `row_count` rows as records of strings."""
        return list(enumerate(map(_to_strings, self.rows[:row_count]), self.first_line))

    def build_frame(self, layout: TableLayout) -> tuple[pd.DataFrame, int, int]:
        """Return the data rows, and the numbers of blank rows and of comments that were skipped."""
        line_numbers = []
        data_rows = []
        blank_count = 0
        comment_count = 0
        start_index = layout.first_data_line - self.first_line
        for line_number, row in enumerate(self.rows[start_index:], layout.first_data_line):
            if all(isinstance(value, str) for value in row) and is_blank_row(row[1:]):
                if is_blank_row(row):
                    blank_count += 1
                    continue
                if is_comment_row(row) and len(row) > 2:
                    comment_count += 1
                    continue
            line_numbers.append(line_number)
            data_rows.append(row)
        raw_columns = zip(*data_rows, strict=True)
        columns = {
            name: _build_column(raw_values)
            for name, raw_values in zip(layout.field_names, raw_columns, strict=False)
            if name is not None
        }
        return pd.DataFrame(columns).set_axis(line_numbers), blank_count, comment_count


def _to_strings(row: list[Any]) -> list[str]:
    return [to_clean_string(value) for value in row]


def _join_names(heading: Any, name: Any) -> str:
    """Join `heading` and `name` with a space, omitting an empty or repeated one."""
    nonempty_names = filter(None, _to_strings([heading, name]))
    return " ".join(dict.fromkeys(nonempty_names))


def _build_column(raw_values: tuple[Any, ...]) -> pd.Series:
    return convert_object_dtype(pd.Series(list(map(_normalize_cell, raw_values)), dtype=object))


def _normalize_cell(value: Any) -> Any:
    """Convert an integral float to int, and an empty cell to None."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= MAX_EXACT_FLOAT_INTEGER else value
    return None if value == "" else value


def _get_merged_ranges(sheet: Any) -> list[_MergedRange]:
    """Return the merged ranges that start in the used range of `sheet`, relative to its origin."""
    row_offset, column_offset = sheet.start or (0, 0)
    merged_ranges = []
    for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges:
        row_indices = range(first_row - row_offset, last_row - row_offset + 1)
        column_stop = min(last_column - column_offset + 1, sheet.width)
        column_indices = range(first_column - column_offset, column_stop)
        if 0 <= row_indices.start < sheet.height and 0 <= column_indices.start < sheet.width:
            merged_ranges.append(_MergedRange(row_indices, column_indices))
    return merged_ranges


def _load_sheet(stream: IO[bytes], sheet_name: str | None, supports_merged_cells: bool) -> Any:
    """Return the selected calamine sheet, unless a stray cell has inflated its used range."""
    from python_calamine import CalamineError

    try:
        sheet = _select_sheet(stream, sheet_name, supports_merged_cells)
    except CalamineError as error:
        hint = " Delete any stray cell far from the table." if "limit" in str(error) else ""
        raise UserError(f"It cannot be opened as a workbook: {error}.{hint}") from error
    byte_count = stream.seek(0, os.SEEK_END)
    if sheet.width * sheet.height > max(MAX_UNCHECKED_CELL_COUNT, MAX_CELLS_PER_BYTE * byte_count):
        last_row, last_column = sheet.end
        raise UserError(
            f"The sheet extends to row {last_row + 1:,} and column {last_column + 1:,}, but "
            "nearly all of its cells are empty. Delete the stray cell far from the table."
        )
    return sheet


def _select_sheet(stream: IO[bytes], sheet_name: str | None, supports_merged_cells: bool) -> Any:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    workbook = CalamineWorkbook.from_filelike(stream)
    if sheet_name is not None:
        if sheet_name not in workbook.sheet_names:
            raise UserError(
                f"The workbook has no sheet {sheet_name!r}, only: "
                f"{format_list(workbook.sheet_names)}."
            )
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=supports_merged_cells)

    sheets = {
        metadata.name: workbook.get_sheet_by_name(
            metadata.name, load_merged_cells=supports_merged_cells
        )
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
    }
    if not sheets:
        raise UserError("The workbook has no visible sheet. Choose one with dataset.sheet=NAME.")
    for min_row_count in 3, 2:  # a sheet of two rows is a table only if no sheet has more
        table_names = [
            name
            for name, sheet in sheets.items()
            if sheet.width > 1 and sheet.height >= min_row_count
        ]
        if len(table_names) > 1:
            raise UserError(
                f"The workbook has tables on several sheets: {format_list(table_names)}. "
                "Choose one with dataset.sheet=NAME."
            )
        if table_names:
            return sheets[table_names[0]]
    return max(sheets.values(), key=lambda sheet: sheet.height)
