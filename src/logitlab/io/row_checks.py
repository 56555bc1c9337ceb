"""Reject rows that have the right field count but are not data: headers, units and totals."""

import re

import numpy as np
import pandas as pd

from logitlab.errors import UserError
from logitlab.io.layout import is_numeric_or_temporal
from logitlab.runtime.column import Column
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import normalize_column_name, normalize_text, to_clean_string

MIN_CHECKED_ROW_COUNT = 4  # a shorter frame is not checked for units or totals

# The search for a repeated header orders the columns by their cardinality in this many rows.
CARDINALITY_SAMPLE_ROW_COUNT = 20

# The first row is compared with this many rows of numbers, and with this many rows and columns of
# categories. A categorical column has at least this many rows per level.
UNITS_SAMPLE_ROW_COUNT = 30
LEVELS_SAMPLE_ROW_COUNT = 1000
LEVELS_SAMPLE_COLUMN_COUNT = 50
MIN_ROWS_PER_LEVEL = 10

# At most this many columns are tested for a total: a sum of at least this many nonzero values, to
# this relative tolerance.
MAX_SUMMED_COLUMN_COUNT = 4
MIN_SUMMAND_COUNT = 4
TOTAL_RELATIVE_TOLERANCE = 1e-4
# A column of strings is parsed in full only if its last value exceeds this multiple of the median
# magnitude in this many final rows.
TOTAL_TO_MEDIAN_THRESHOLD = 2
TOTAL_SAMPLE_ROW_COUNT = 200

_TOTAL_LABEL_PATTERN = re.compile(
    r"(grand |sub)?totals?|sum|summe|gesamt(summe)?|average|mean|합계|총계|계|合計|合计|итого"
)


def check_data_rows(
    frame: pd.DataFrame, has_header: bool, is_first_chunk: bool, is_last_chunk: bool
) -> None:
    """Raise UserError for a repeated header, a first row of units, or a last row of totals.

    Args:
        frame: A chunk of the table, indexed by line number.
        has_header: Whether the column names come from the file.
        is_first_chunk: Whether `frame` starts with the first row of the table.
        is_last_chunk: Whether `frame` ends with the last row of the table.
    """
    string_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind in "OU"]
    # A repeated header would have made every column a column of strings.
    if has_header and len(string_columns) == frame.shape[1] > 1:
        _reject_repeated_header(frame)
    if len(frame) < MIN_CHECKED_ROW_COUNT:
        return
    if is_first_chunk:
        _reject_second_header(frame, string_columns)
    if is_last_chunk:
        _reject_totals_row(frame, string_columns)


def _to_string(raw_value: object) -> str:
    return "" if pd.isna(raw_value) else to_clean_string(raw_value)


def _reject_repeated_header(frame: pd.DataFrame) -> None:
    """Raise UserError if every field of a row equals its column's name."""

    def estimate_cardinality(name: str) -> int:
        return int(frame[name].head(CARDINALITY_SAMPLE_ROW_COUNT).nunique())

    candidate_lines = frame.index
    # A column with few distinct values is the cheapest to search, and usually ends the search.
    for name in sorted(frame.columns, key=estimate_cardinality):
        raw_values = frame[name]
        if len(candidate_lines) < len(frame):
            raw_values = raw_values.loc[candidate_lines]
        normalized_name = normalize_column_name(name)
        matching_values = [
            raw_value
            for raw_value in raw_values.dropna().unique()
            if normalize_column_name(raw_value) == normalized_name
        ]
        if not matching_values:
            return
        candidate_lines = candidate_lines[raw_values.isin(matching_values)]
    raise UserError(f"Line {candidate_lines[0]} repeats the header. Delete that line.")


def _reject_second_header(frame: pd.DataFrame, string_columns: list[str]) -> None:
    """Raise UserError if the first row has text above numbers or categories, and no data value."""
    sample = frame.head(UNITS_SAMPLE_ROW_COUNT)
    if any(is_numeric_or_temporal(_to_string(raw_value)) for raw_value in sample.iloc[0]):
        return
    has_text_above_numbers = False
    for name in string_columns:
        first_value, *later_values = map(_to_string, sample[name])
        if not normalize_text(first_value):
            continue
        later_values = list(filter(normalize_text, later_values))
        if first_value in later_values:
            return
        if later_values and all(map(is_numeric_or_temporal, later_values)):
            has_text_above_numbers = True
    if has_text_above_numbers or _has_text_above_categories(frame, string_columns):
        raise UserError(
            f"Line {frame.index[0]} looks like a second header or a row of units. "
            "Delete that line, or merge it into the header."
        )


def _has_text_above_categories(frame: pd.DataFrame, string_columns: list[str]) -> bool:
    """Return whether there are several categorical columns, and each starts with a unique value."""
    sample = frame.head(LEVELS_SAMPLE_ROW_COUNT)
    categorical_count = 0
    for name in string_columns[:LEVELS_SAMPLE_COLUMN_COUNT]:
        column = sample[name]
        first_value = column.iloc[0]
        if not normalize_text(_to_string(first_value)):
            continue
        if column.nunique() <= len(sample) / MIN_ROWS_PER_LEVEL:
            if (column.iloc[1:] == first_value).any():
                return False
            categorical_count += 1
    return categorical_count > 1


def _reject_totals_row(frame: pd.DataFrame, string_columns: list[str]) -> None:
    """Raise UserError if the last row is labeled as a total, or holds the sums of its columns."""
    last_row = {name: _to_string(raw_value) for name, raw_value in frame.iloc[-1].items()}
    numeric_columns = [name for name, text in last_row.items() if is_numeric_or_temporal(text)]
    label_columns = [
        name
        for name in string_columns
        if normalize_text(last_row[name]) and name not in numeric_columns
    ]
    is_labeled = len(label_columns) == 1 and _has_total_label(frame[label_columns[0]])
    if is_labeled or _has_column_sums(frame, numeric_columns[:MAX_SUMMED_COLUMN_COUNT]):
        raise UserError(f"Line {frame.index[-1]} looks like a row of totals. Delete that line.")


def _has_total_label(column: pd.Series) -> bool:
    """Return whether `column` ends in a label such as "Total" that occurs nowhere else in it."""
    last_value = column.iloc[-1]
    label = normalize_text(_to_string(last_value)).rstrip(":")
    return bool(_TOTAL_LABEL_PATTERN.fullmatch(label) and (column == last_value).sum() == 1)


def _has_column_sums(frame: pd.DataFrame, names: list[str]) -> bool:
    """Return whether at least two, and more than half, of the columns `names` end in their sum."""
    if len(names) < 2:
        return False
    match_count = sum(_is_last_value_sum(name, frame[name]) for name in names)
    return match_count > len(names) / 2


def _is_last_value_sum(name: str, raw_values: pd.Series) -> bool:
    parse_values = Column(name, NUMERIC, decimal=".").parse_values
    if raw_values.dtype.kind in "OU":
        magnitudes = np.abs(parse_values(raw_values.tail(TOTAL_SAMPLE_ROW_COUNT)))
        median_magnitude = np.median(np.nan_to_num(magnitudes[:-1]))
        if not magnitudes[-1] > median_magnitude * TOTAL_TO_MEDIAN_THRESHOLD:  # true for NaN too
            return False
    values = parse_values(raw_values)
    summands = values[:-1]
    if np.count_nonzero(summands) < MIN_SUMMAND_COUNT:
        return False
    return bool(np.isclose(np.nansum(summands), values[-1], rtol=TOTAL_RELATIVE_TOLERANCE, atol=0))
