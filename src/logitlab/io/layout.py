"""Detect a table's layout in a file's first records: its preamble, header and field count.

The preamble is the titles and comments above the table. A "value" in this module is a number, a
date or a time, as opposed to text, which could be a column name.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from logitlab.errors import UserError
from logitlab.io.records import NumberedRecord
from logitlab.runtime.dates import has_day, match_date, match_time
from logitlab.runtime.normalization import (
    PLAIN_NUMBER_PATTERN,
    normalize_column_name,
    normalize_text,
    to_clean_string,
)
from logitlab.runtime.numbers import match_number
from logitlab.runtime.parsing import compute_shape

MAX_COLUMN_COUNT = 100_000
# A column is a value column if this fraction of its nonmissing fields are values, in a sample of
# this many rows.
MIN_VALUE_FRACTION = 0.8
PROFILE_ROW_COUNT = 50
# Unnamed integers are a DataFrame's index if more than this many, or more than half, are distinct.
INDEX_CARDINALITY_THRESHOLD = 20
DEFAULT_NAMES_NOTE = "There is no header, so the columns are named c1, c2, ..."

# These mark the additional header rows that survey tools write.
_SURVEYMONKEY_SUBHEADINGS = {"Response", "Open-Ended Response"}
_QUALTRICS_ID_PREFIX = '{"ImportId"'


@dataclass(frozen=True)
class TableLayout:
    """The position and the fields of a table in a file.

    Attributes:
        field_names: The column name of each field of a data row. None marks a field that is not a
            column: a row name, or the empty field after a trailing delimiter.
        first_data_line: The 1-based line number at which the data rows start.
        notes: Messages for the user about what was detected.
        duplicate_names: The mapping that `deduplicate_names` returns.
    """

    field_names: tuple[str | None, ...]
    has_header: bool
    first_data_line: int
    notes: tuple[str, ...]
    duplicate_names: dict[str, str]

    @property
    def required_field_count(self) -> int:
        """The fields that a data row must have: a trailing delimiter is optional."""
        field_count = len(self.field_names)
        return field_count - 1 if self.field_names[-1] is None else field_count


@dataclass(frozen=True)
class _RowProfile:
    """The structure of a typical data row.

    Attributes:
        field_count: The most frequent number of fields.
        nonblank_count: The number of columns that are not entirely blank.
        value_indices: The indices of the columns that mostly hold numbers, dates or times.
    """

    field_count: int
    nonblank_count: int
    value_indices: list[int]


def is_numeric_or_temporal(field: str) -> bool:
    """Return whether `field` is a number, a date or a time, and so unlikely to be a column name."""
    shape = compute_shape(field)
    if number_match := match_number(shape):
        return not number_match["limit"]
    if date_match := match_date(shape):
        return has_day(date_match)  # a month without a day is a common column name
    return bool(match_time(shape))


def is_blank_row(fields: Sequence[str]) -> bool:
    return not "".join(fields).strip()


def is_comment_row(fields: Sequence[str]) -> bool:
    """Return whether the row starts like a comment or a Markdown code fence. So can a data row."""
    return fields[0].lstrip().startswith(("#", "```"))


def detect_layout(
    records: list[NumberedRecord], has_header: bool | None, expected_names: Collection[str]
) -> TableLayout:
    """Detect the layout of the table in `records`.

    Args:
        records: The first records of the file.
        has_header: The setting dataset.header, or None to detect it.
        expected_names: Column names from the settings or from a model. A row that contains one is
            the header.

    Raises:
        UserError: The file is empty or too wide, or its layout is inconsistent or ambiguous.
    """
    line_numbers = []
    rows = []
    for line_number, fields in records:
        if not is_blank_row(fields):
            line_numbers.append(line_number)
            rows.append([field.strip() for field in fields])
    if not rows:
        raise UserError("The file is empty.")
    profile = _build_row_profile(rows)
    expected_keys = {
        normalize_column_name(name) for name in expected_names if not is_numeric_or_temporal(name)
    }

    start_index = _find_first_table_row(rows, profile, expected_keys)
    start_line = line_numbers[start_index]
    first_row = rows[start_index]
    if first_row[0].startswith("# "):  # a header that is written as a comment
        first_row = [first_row[0].removeprefix("# ").strip(), *first_row[1:]]
    later_rows = rows[start_index + 1 :]
    data_rows = [row for row in later_rows if len(row) == profile.field_count]
    if has_header is None:
        has_header = (
            _has_expected_name(first_row, expected_keys)
            or len(first_row) != profile.field_count
            or _is_header(start_line, first_row, data_rows, profile.value_indices)
        )

    notes = []
    if start_index > 0:
        for line_number, row in zip(line_numbers, rows[:start_index], strict=False):
            _check_preamble_row(line_number, row, start_line, profile)
        notes.append(f"The table starts at line {start_line}; the lines above it were skipped.")
    if not has_header:
        default_names = _make_default_names([first_row, *data_rows], profile.field_count)
        notes.append(DEFAULT_NAMES_NOTE)
        return TableLayout(default_names, False, start_line, tuple(notes), {})

    survey_row_count = _count_survey_header_rows(later_rows)
    header_lines = line_numbers[start_index : start_index + 1 + survey_row_count]
    if survey_row_count:
        data_rows = data_rows[survey_row_count:]
        notes.append(_format_survey_note(header_lines[1:]))
    names = _align_header(start_line, first_row, data_rows, profile.field_count)
    field_names = _assign_field_names(names, data_rows)
    if not names[0] and _has_row_names(data_rows, expected_keys):
        field_names[0] = None
        notes.append("The first field of each row is a row name, and was skipped.")
    unique_names, duplicate_names = deduplicate_names(field_names)
    first_data_line = _find_line_after(records, header_lines[-1])
    return TableLayout(tuple(unique_names), True, first_data_line, tuple(notes), duplicate_names)


def make_field_count_error(line_number: int, actual_count: int, expected_count: int) -> UserError:
    return UserError(
        f"Line {line_number} has {actual_count} fields where the table has {expected_count}. "
        "Fix or delete that line; a value that contains the delimiter needs quotes."
    )


def deduplicate_names(names: Sequence[str | None]) -> tuple[list[str | None], dict[str, str]]:
    """Make `names` unique by numbering the later occurrences of each, as in `age`, `age (2)`.

    Returns:
        The unique names, and a mapping from unique to original name for every column whose
        original name occurs more than once.
    """
    name_counts = Counter(names)
    last_numbers: dict[str, int] = {}
    unique_names: list[str | None] = []
    duplicate_names = {}
    for name in names:
        if name is None or name_counts[name] == 1:
            unique_names.append(name)
            continue
        number = last_numbers.get(name, 0) + 1
        unique_name = name
        if number > 1:
            while f"{name} ({number})" in name_counts:
                number += 1
            unique_name = f"{name} ({number})"
        last_numbers[name] = number
        duplicate_names[unique_name] = name
        unique_names.append(unique_name)
    return unique_names, duplicate_names


def reject_duplicate_names(used_names: Collection[str], duplicate_names: dict[str, str]) -> None:
    """Raise UserError if a column in `used_names` has a duplicate name. Unused columns may."""
    for unique_name, original_name in duplicate_names.items():
        if unique_name in used_names:
            raise UserError(f"Two columns are both named {original_name!r}. Rename one of them.")


def _build_row_profile(rows: list[list[str]]) -> _RowProfile:
    """Profile the second half of `rows`, which is past the preamble and the header."""
    uncommented_rows = [row for row in rows if not is_comment_row(row)] or rows
    body_rows = uncommented_rows[len(uncommented_rows) // 2 :]
    field_count = Counter(map(len, body_rows)).most_common(1)[0][0]
    if field_count > MAX_COLUMN_COUNT:
        raise UserError(
            f"The table has {field_count:,} columns. The limit is {MAX_COLUMN_COUNT:,}."
        )
    sample_rows = [row for row in body_rows[:PROFILE_ROW_COUNT] if len(row) == field_count]
    columns = list(zip(*sample_rows, strict=True))
    nonblank_count = sum(not is_blank_row(column) for column in columns)
    value_indices = [index for index, column in enumerate(columns) if _is_value_column(column)]
    return _RowProfile(field_count, nonblank_count, value_indices)


def _is_value_column(fields: Sequence[str]) -> bool:
    if all(map(PLAIN_NUMBER_PATTERN.fullmatch, fields)):
        return bool(fields)
    nonmissing_fields = [field for field in fields if normalize_text(field)]
    if not nonmissing_fields:
        return False
    value_count = sum(map(is_numeric_or_temporal, nonmissing_fields))
    return value_count >= MIN_VALUE_FRACTION * len(nonmissing_fields)


def _has_expected_name(row: Sequence[str], expected_keys: set[str]) -> bool:
    """Return whether a field of `row` is among the normalized column names `expected_keys`."""
    return any(normalize_column_name(field) in expected_keys for field in row)


def _count_text_fields(row: Sequence[str], value_indices: list[int]) -> int:
    """Count the value columns in which `row` has text."""
    fields = (row[index] for index in value_indices if index < len(row))
    return sum(1 for field in fields if normalize_text(field) and not is_numeric_or_temporal(field))


def _count_nonempty_fields(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _is_header_candidate(row: list[str], profile: _RowProfile, expected_keys: set[str]) -> bool:
    """Return whether `row` has text in most value columns, or has an expected name."""
    text_count = _count_text_fields(row, profile.value_indices)
    return text_count > len(profile.value_indices) / 2 or _has_expected_name(row, expected_keys)


def _find_first_table_row(
    rows: list[list[str]], profile: _RowProfile, expected_keys: set[str]
) -> int:
    """Return the index of the header or the first data row, which follows the preamble."""
    for index, (row, next_row) in enumerate(itertools.pairwise([*rows, []])):
        if not _is_preamble_row(row, next_row, profile, expected_keys):
            return index
    return 0


def _is_preamble_row(
    row: list[str], next_row: list[str], profile: _RowProfile, expected_keys: set[str]
) -> bool:
    """Return whether `row` is a title or a comment, given that all rows above it are."""
    has_expected_name = _has_expected_name(row, expected_keys)
    is_comment = is_comment_row(row)
    if has_expected_name and not is_comment:
        if not _is_header_candidate(next_row, profile, expected_keys):
            return False
    if len(row) < profile.field_count - 1:  # a header may lack the field for the row names
        return True
    nonempty_count = _count_nonempty_fields(row)
    if nonempty_count < 2 <= profile.nonblank_count and not is_numeric_or_temporal("".join(row)):
        return True  # a title, padded with delimiters

    precedes_header = _is_header_candidate(next_row, profile, expected_keys)
    if not is_comment:
        is_sparser = nonempty_count < _count_nonempty_fields(next_row) and not has_expected_name
        return precedes_header and (is_sparser or nonempty_count > profile.field_count)
    if precedes_header:
        return True
    if not row[0].startswith("# "):
        return False  # data or a name that starts with "#", such as a color code
    # A comment belongs to the table only if it is a complete header.
    is_complete = len(row) == profile.field_count and nonempty_count >= profile.nonblank_count
    return not (is_complete and _is_header_candidate(row, profile, expected_keys))


def _check_preamble_row(
    line_number: int, row: list[str], start_line: int, profile: _RowProfile
) -> None:
    """Raise UserError if `row`, which would be skipped as preamble, looks like data."""
    if is_comment_row(row):
        return
    value_count = sum(map(is_numeric_or_temporal, row))
    if value_count <= max(1, len(profile.value_indices) // 2):
        return
    if len(row) != profile.field_count:
        raise make_field_count_error(line_number, len(row), profile.field_count)
    raise UserError(
        f"Line {line_number} contains numbers, but precedes the header on line {start_line}. "
        "Delete that line."
    )


def _is_header(
    line_number: int, first_row: list[str], data_rows: list[list[str]], value_indices: list[int]
) -> bool:
    """Return whether `first_row` is a header, by comparing it with `data_rows` in each column.

    Text in a value column is evidence for a header. A level of a categorical column is evidence
    against one.

    Raises:
        UserError: The evidence is inconclusive.
    """
    text_count = _count_text_fields(first_row, value_indices)
    if not data_rows or text_count > len(value_indices) / 2:
        return True
    pandas_default_names = [str(index) for index in range(len(first_row))]
    if len(first_row) > 2 and first_row == pandas_default_names:
        return True

    categorical_count = 0
    level_match_count = 0
    for index in set(range(len(first_row))) - set(value_indices):
        levels = {normalize_text(to_clean_string(row[index])) for row in data_rows}
        is_categorical = len(levels) <= max(2, len(data_rows) / 2)
        if is_categorical and normalize_text(first_row[index]):
            categorical_count += 1
            if normalize_text(to_clean_string(first_row[index])) in levels:
                level_match_count += 1
    if not value_indices:
        return level_match_count <= categorical_count / 2
    if level_match_count or not (text_count or categorical_count):
        return False
    if text_count and categorical_count:
        return True
    raise UserError(
        f"Line {line_number} could be the header or the first data row. "
        "Set dataset.header=true or dataset.header=false."
    )


def _make_default_names(rows: list[list[str]], field_count: int) -> tuple[str | None, ...]:
    """Return the field names c1, c2, ... of a table without a header."""
    names: list[str | None] = [f"c{index + 1}" for index in range(field_count)]
    has_trailing_delimiter = all(is_blank_row(row[field_count - 1 :]) for row in rows)
    if has_trailing_delimiter:
        names[-1] = None
    return tuple(names)


def _count_survey_header_rows(rows: list[list[str]]) -> int:
    """Count the additional Qualtrics or SurveyMonkey headers in `rows`, which follow the header."""
    if not rows:
        return 0
    for index, row in enumerate(rows[:2]):
        if row[0].startswith(_QUALTRICS_ID_PREFIX):
            return index + 1
    first_row, *later_rows = rows
    subheadings = {
        index: field for index, field in enumerate(first_row) if field in _SURVEYMONKEY_SUBHEADINGS
    }
    if not subheadings or first_row[0]:
        return 0
    for index, subheading in subheadings.items():
        if any(index < len(row) and row[index] == subheading for row in later_rows):
            return 0  # it occurs again in its column, so it is data
    return 1


def _format_survey_note(line_numbers: list[int]) -> str:
    if len(line_numbers) == 1:
        return f"Line {line_numbers[0]} is a survey's second header, and was skipped."
    first_line, last_line = line_numbers
    return f"Lines {first_line} and {last_line} are a survey's second header, and were skipped."


def _find_line_after(records: list[NumberedRecord], line_number: int) -> int:
    """Return the line number after the record at `line_number`, which may span several lines."""
    fields = dict(records)[line_number]
    return line_number + 1 + sum(field.count("\n") for field in fields)


def _align_header(
    line_number: int, header: list[str], data_rows: list[list[str]], field_count: int
) -> list[str]:
    """Return one name from `header` for each of `field_count` fields, with "" for a missing name.

    Raises:
        UserError: Neither a trailing delimiter nor row names explain a difference in length.
    """
    names = [to_clean_string(field) for field in header]
    while len(names) > field_count and not names[-1]:
        names.pop()
    if len(names) == field_count - 1:
        if _is_last_field_empty(data_rows):
            names.append("")
        elif len(names) > 1 and _has_unique_row_names(data_rows):
            names.insert(0, "")
    if len(names) != field_count:
        raise UserError(
            f"The header on line {line_number} has {len(names)} names, but the rows have "
            f"{field_count} fields. Give each field a name."
        )
    return names


def _assign_field_names(names: list[str], data_rows: list[list[str]]) -> list[str | None]:
    """Replace each empty name by its default, or by None after a trailing delimiter."""
    field_names: list[str | None] = [name or f"c{index + 1}" for index, name in enumerate(names)]
    if not names[-1] and _is_last_field_empty(data_rows):
        field_names[-1] = None
    return field_names


def _is_last_field_empty(rows: list[list[str]]) -> bool:
    return not any(row[-1] for row in rows)


def _has_unique_row_names(rows: list[list[str]]) -> bool:
    """Return whether the first fields of `rows` are distinct, and are all digits or text."""
    first_fields = [row[0] for row in rows]
    if len(set(first_fields)) != len(first_fields):
        return False
    return all(
        re.fullmatch("[0-9]+", field) or not is_numeric_or_temporal(field) for field in first_fields
    )


def _has_row_names(rows: list[list[str]], expected_keys: set[str]) -> bool:
    """Return whether the unnamed first fields of `rows` are R's row names or pandas' index."""
    if _has_unique_row_names(rows):
        return True
    if "c1" in expected_keys:
        return False
    # The index of a resampled or concatenated DataFrame has duplicates.
    first_fields = [row[0] for row in rows]
    cardinality_threshold = min(INDEX_CARDINALITY_THRESHOLD, len(first_fields) / 2)
    return all(map(str.isdecimal, first_fields)) and len(set(first_fields)) > cardinality_threshold
