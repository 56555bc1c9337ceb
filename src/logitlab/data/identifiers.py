"""Detect numeric columns that only identify rows: row counters and ids."""

import re

import numpy as np
import pandas as pd

from logitlab.data.column_names import is_code_name, to_lowercase_words

REASON_ROW_COUNTER = "a row counter"
REASON_IDENTIFIER = "an identifier"

# The density of a counter is its number of values divided by its range.
MIN_COUNTER_DENSITY = 0.8
MIN_NAMED_COUNTER_DENSITY = 0.3  # applies if the column name also suggests a counter
MAX_SHORT_COLUMN_LENGTH = 50  # a counter this short must have no gaps
MIN_UNNAMED_COUNTER_LENGTH = 500  # a sequence this long is a counter under any name
MAX_COUNTER_START = 5  # of a counter with a generic name, such as `X`
INTEGER_PRECHECK_LENGTH = 100  # leading values that are checked before the column is sorted
# The fraction of distinct values above which a column is an id, or an exported row index.
ID_DISTINCT_THRESHOLD = 0.9
INDEX_DISTINCT_THRESHOLD = 0.5
# Under a name that only weakly suggests an id, these bound the row count and the largest value.
MIN_ID_ROW_COUNT = 21
MIN_FIXED_WIDTH_ID = 1000

# These patterns are matched against the output of `to_lowercase_words`.
_ENTITY_WORDS = (
    "customer|cust|client|patient|subject|passenger|student|employee|user|account|order|member"
)
_RECORD_WORDS = (
    "row|case|record|policy|invoice|ticket|claim|loan|card|contract|transaction|phone|sample"
)
_ID_NAME_REGEX = re.compile(
    r"(^| )(id|uid|uuid|pk|idx|serial"
    rf"|({_ENTITY_WORDS}|{_RECORD_WORDS}) ?(id|no|nr|num|nbr|number|key|ref))"
    r"($|[ \d])|번호$|순번|연번"
)
_KEY_SUFFIX_REGEX = re.compile(r"((?<!an)(?<!ti)num|number|nbr|nummer|\b(no|nr|key|ref))$")
_COUNTER_NAME_REGEX = re.compile(
    rf"(^| )({_ENTITY_WORDS}|no|nr|num|number|key|index|row|rownum|line|record|obs|observation"
    r"|case|sample|seq|instance|unnamed)($|[ \d])|^(i|column ?1)$"
)
_INDEX_NAME_REGEX = re.compile(r"row ?names?|unnamed 0( \d)?|level 0|index level 0|index|row")
_GENERIC_NAME_REGEX = re.compile(r"n|x|x1|c1|v1")  # R names its row names like this


def is_row_counter(values: np.ndarray, min_density: float = MIN_COUNTER_DENSITY) -> bool:
    """Return whether `values` are distinct integers that fill `min_density` of their range."""
    is_short = len(values) <= MAX_SHORT_COLUMN_LENGTH
    max_range = len(values) if is_short else len(values) / min_density
    if not are_integers(values[:INTEGER_PRECHECK_LENGTH]) or not np.ptp(values) < max_range:
        return False
    steps = np.diff(np.sort(values))
    return are_integers(steps) and bool(not len(steps) or steps.min() == 1)


def are_integers(values: np.ndarray) -> bool:
    """Return whether all `values` are whole numbers. NaN is not."""
    return bool((values == np.round(values)).all())


def classify_numeric_identifier(name: str, values: np.ndarray) -> str | None:
    """Return the exclusion reason if `values` only identify rows, and otherwise None.

    A measurement such as hours of study from 1 to 20 is indistinguishable from a counter, so `name`
    must agree, unless the sequence has at least `MIN_UNNAMED_COUNTER_LENGTH` values.
    """
    if _is_named_counter(name, values):
        return REASON_ROW_COUNTER
    if len(values) >= MIN_UNNAMED_COUNTER_LENGTH and is_row_counter(values):
        return REASON_ROW_COUNTER

    words = to_lowercase_words(name)
    has_id_name = _ID_NAME_REGEX.search(words)
    has_key_suffix = _KEY_SUFFIX_REGEX.search(words)
    has_index_name = _INDEX_NAME_REGEX.fullmatch(words)
    if not (has_id_name or has_key_suffix or has_index_name or is_code_name(name)):
        return None
    values = values[~np.isnan(values)]
    if not are_integers(values):
        return None
    distinct_fraction = len(pd.unique(values)) / len(values)

    if has_index_name:
        may_be_measurement = words in ("index", "row")
        if may_be_measurement and not _is_row_index(values, distinct_fraction):
            return None
        return REASON_ROW_COUNTER
    if not has_id_name and len(values) < MIN_ID_ROW_COUNT:
        return None
    if not has_id_name and has_key_suffix:
        # A count, such as `cell_number`, has no fixed number of digits.
        has_fixed_width = MIN_FIXED_WIDTH_ID <= values.max() < 10 * values.min()
        return REASON_IDENTIFIER if distinct_fraction == 1 and has_fixed_width else None
    return REASON_IDENTIFIER if distinct_fraction > ID_DISTINCT_THRESHOLD else None


def _is_named_counter(name: str, values: np.ndarray) -> bool:
    """Return whether both `name` and `values` suggest a row counter."""
    words = to_lowercase_words(name)
    if _GENERIC_NAME_REGEX.fullmatch(words):
        return (
            len(values) > MAX_SHORT_COLUMN_LENGTH
            and is_row_counter(values, MIN_NAMED_COUNTER_DENSITY)
            and 0 <= values.min() <= MAX_COUNTER_START
        )
    if _ID_NAME_REGEX.search(words) or _COUNTER_NAME_REGEX.search(words) or name in ("#", "...1"):
        return is_row_counter(values, MIN_NAMED_COUNTER_DENSITY)
    return False


def _is_row_index(values: np.ndarray, distinct_fraction: float) -> bool:
    """Return whether the integers `values` may be an exported row index, which can repeat."""
    return (
        distinct_fraction > INDEX_DISTINCT_THRESHOLD
        and (len(values) > MAX_SHORT_COLUMN_LENGTH or distinct_fraction == 1)
        and values.min() >= 0
    )
