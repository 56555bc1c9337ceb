"""Detect values that look like numbers but are not quantities: codes and numbered answers.

`value_counts` is the row count of each distinct string, from `raw_values.count_raw_values`.
"""

import re
from collections import Counter

import numpy as np
import pandas as pd

from logitlab.data.column_names import is_code_name
from logitlab.data.free_text import is_high_cardinality
from logitlab.data.identifiers import are_integers
from logitlab.data.numeric_dates import infer_numeric_date
from logitlab.runtime.normalization import PLAIN_NUMBER_REGEX
from logitlab.runtime.numbers import MAX_EXACT_DIGIT_COUNT

# Repeated codes such as V57 are not typing errors if they have this count and fraction of the rows.
MIN_CODE_ROW_COUNT = 5
MIN_CODE_ROW_FRACTION = 0.01
MAX_DISTINCT_CODE_FRACTION = 0.9  # distinct values per row; more are ids rather than categories
# If over this fraction of the distinct values have two or more commas, they are not decimals.
LONG_LIST_FRACTION_THRESHOLD = 0.05

_PREFIXED_CODE_REGEX = re.compile(r"[A-Za-z]{1,3}-?[0-9][0-9A-Za-z.]*")
_SUFFIXED_CODE_REGEX = re.compile("[0-9]+[A-Za-z]")
_NUMBERED_ANSWERS_REGEX = re.compile(r"(?:0|[1-9][0-9]?)(?:, ?(?:0|[1-9][0-9]?))*")


def are_digit_codes(name: str, value_counts: Counter[str]) -> bool:
    """Return whether the values are digit strings that are zero-padded or too long for a float."""
    if not value_counts or not all(text.isdigit() for text in value_counts):
        return False
    if min(map(len, value_counts)) > MAX_EXACT_DIGIT_COUNT:
        # A Unix time in microseconds is as long.
        return infer_numeric_date(name, np.array(list(value_counts), float)) is None
    return any(len(text) > 2 and text[0] == "0" for text in value_counts)


def are_alphanumeric_codes(value_counts: Counter[str]) -> bool:
    """Return whether repeating numbers occur with codes such as V57, or 0001F among five digits.

    A typing error does not repeat, and numbers with a unit do not have a fixed width.
    """
    row_count = value_counts.total()
    if is_high_cardinality(len(value_counts), row_count):
        return False
    has_fixed_width = len(set(map(len, value_counts))) == 1

    def is_code(text: str) -> bool:
        if _PREFIXED_CODE_REGEX.fullmatch(text):
            return True
        return has_fixed_width and bool(_SUFFIXED_CODE_REGEX.fullmatch(text))

    code_row_count = sum(
        count for text, count in value_counts.items() if count > 1 and is_code(text)
    )
    if code_row_count < max(MIN_CODE_ROW_COUNT, MIN_CODE_ROW_FRACTION * row_count):
        return False
    return any(re.fullmatch(PLAIN_NUMBER_REGEX, text) for text in value_counts)


def are_integer_codes(raw_values: pd.Series, values: np.ndarray) -> bool:
    """Return whether integers repeat under a name such as `zip`, or are too long for a float.

    `values` are the parsed `raw_values`.
    """
    is_number = ~np.isnan(values)
    numbers = values[is_number]
    has_integer_dtype = raw_values.dtype.kind in "iu"
    if has_integer_dtype and len(numbers) and numbers.min() >= 10.0**MAX_EXACT_DIGIT_COUNT:
        return True
    if not is_code_name(str(raw_values.name)) or not are_integers(numbers):
        return False
    distinct_count = raw_values[is_number].nunique()
    return bool(2 < distinct_count <= MAX_DISTINCT_CODE_FRACTION * len(numbers))


def are_numbered_answers(value_counts: Counter[str]) -> bool:
    """Return whether values such as 1,2 list selected options, rather than use a decimal comma.

    A decimal has at most two parts, in either order, and its fractional part seldom also occurs as
    an integer part.
    """
    if not all(map(_NUMBERED_ANSWERS_REGEX.fullmatch, value_counts)):
        return False
    lists = [list(map(int, text.split(","))) for text in value_counts]
    long_list_count = sum(len(options) > 2 for options in lists)
    if long_list_count > LONG_LIST_FRACTION_THRESHOLD * len(lists):
        return True

    pairs = [options for options in lists if len(options) == 2]
    if not all(first < second for first, second in pairs):
        return False
    first_options = {options[0] for options in lists}
    second_options = {second for _, second in pairs}
    shared_count = len(second_options & first_options)
    return len(second_options) > 1 and shared_count >= len(second_options) / 2
