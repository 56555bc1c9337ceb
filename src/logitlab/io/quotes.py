"""Distinguish a quoted multiline field from rows that a pair of stray quotes has merged."""

from collections.abc import Callable, Sequence
from functools import cached_property

from logitlab.errors import UserError
from logitlab.io.layout import TableLayout, is_numeric_or_temporal
from logitlab.io.records import WHITESPACE_DELIMITER, NumberedRecord
from logitlab.runtime.normalization import normalize_text

MAX_REFERENCE_ROWS = 200  # bounds the sample from which the column checks are derived
# A record is merged rows if this fraction of its lines have the table's field count, and it has
# this many lines. Prose of that length does not reach the fraction by chance.
MIN_UNIFORM_FRACTION = 0.9
MIN_UNIFORM_LINES = 10
# Without column checks the field count is the only evidence, so fewer lines suffice in a table
# that is wide enough.
MIN_UNCHECKED_UNIFORM_LINES = 3
MIN_UNCHECKED_FIELD_COUNT = 4


class StrayQuoteChecker:
    """Compares the lines of a multiline record with the single-line rows in `records`.

    Attributes:
        records: The first records of the file.
    """

    def __init__(self, records: Sequence[NumberedRecord], layout: TableLayout) -> None:
        self.records = records
        self.layout = layout

    @cached_property
    def _column_checks(self) -> dict[int, Callable[[str], bool]]:
        """A predicate for typical values, by the index of each numeric or categorical column."""
        rows = [
            fields
            for line_number, fields in self.records
            if line_number >= self.layout.first_data_line
            and len(fields) == len(self.layout.field_names)
            and "\n" not in "".join(fields)
        ]
        stride = 1 + len(rows) // MAX_REFERENCE_ROWS
        columns = zip(*rows[::stride], strict=True)
        checks: dict[int, Callable[[str], bool]] = {}
        for index, column in enumerate(columns):
            distinct_values = {field.strip() for field in column}
            nonmissing_values = list(filter(normalize_text, distinct_values))
            if nonmissing_values and all(map(is_numeric_or_temporal, nonmissing_values)):
                checks[index] = is_numeric_or_temporal
            elif len(distinct_values) <= len(column) / 2:
                checks[index] = distinct_values.__contains__
        return checks

    def check_record(self, line_number: int, fields: list[str], delimiter: str) -> None:
        """Raise UserError if two or more lines of the record `fields` are themselves data rows.

        One line of a valid record may look like a row: the line with the record's other fields.
        """
        separator = None if delimiter == WHITESPACE_DELIMITER else delimiter
        lines = [line for line in delimiter.join(fields).split("\n") if line.strip()]
        split_lines = [line.split(separator) for line in lines]
        field_count = len(self.layout.field_names)
        required_count = self.layout.required_field_count
        candidate_rows = [row for row in split_lines if required_count <= len(row) <= field_count]
        if len(candidate_rows) < 2:
            return

        min_line_count = MIN_UNIFORM_LINES
        if not self._column_checks and field_count >= MIN_UNCHECKED_FIELD_COUNT:
            min_line_count = MIN_UNCHECKED_UNIFORM_LINES
        is_long = len(lines) >= min_line_count
        is_uniform = len(candidate_rows) >= MIN_UNIFORM_FRACTION * len(lines)
        if (is_long and is_uniform) or sum(map(self._matches_column_checks, candidate_rows)) > 1:
            raise UserError(
                f"A quote on line {line_number} is never closed. Close it or delete it."
            )

    def _matches_column_checks(self, row: list[str]) -> bool:
        """Return whether more than half of the checked, nonmissing fields of `row` are typical."""
        results = []
        for index, is_typical in self._column_checks.items():
            if index < len(row):
                field = row[index].strip()
                if normalize_text(field):
                    results.append(is_typical(field))
        return sum(results) > len(results) / 2
