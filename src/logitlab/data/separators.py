"""Detect a column of multiple-choice answers, such as Bus;Car, and its separator."""

from collections import Counter
from collections.abc import Collection

import pandas as pd

from logitlab.runtime.normalization import (
    factorize_strings,
    normalize_level,
    normalize_text,
    split_options,
)

SEPARATORS = ("[", ";", "|", ",", "+", "/")  # arguments of `split_options`, in order of priority
MAX_SAMPLE_ROW_COUNT = 2000  # the rows from which the separator is inferred
MIN_OPTION_COUNT = 3  # the combinations of two options are just a small category
MIN_COMBINATION_RATIO = 1.25  # distinct lists per distinct option
MIN_REUSE_FRACTION = 0.8  # of the list items, whose option must occur more than once
MAX_REPEATING_LIST_FRACTION = 0.05  # of the lists, which may contain an option twice


def infer_separator(raw_values: pd.Series) -> str | None:
    """Return the separator if `raw_values` are lists over a shared set of options, else None."""
    texts = _sample_distinct_texts(raw_values)
    joined_text = "".join(texts)
    for separator in SEPARATORS:
        if separator in joined_text and _are_option_lists(texts, separator):
            return separator
    return None


def select_separator(raw_values: pd.Series) -> str:
    """Return the separator of a declared list: the inferred one, the most frequent, or a space."""
    if separator := infer_separator(raw_values):
        return separator
    texts = _sample_distinct_texts(raw_values)

    def count_texts(separator: str) -> int:
        return sum(separator in text for text in texts)

    separator = max(SEPARATORS, key=count_texts)
    return separator if count_texts(separator) else " "


def _sample_distinct_texts(raw_values: pd.Series) -> list[str]:
    stride = 1 + len(raw_values) // MAX_SAMPLE_ROW_COUNT
    _, texts = factorize_strings(raw_values.iloc[::stride])
    return [text for text in texts if normalize_text(text)]


def _are_option_lists(texts: Collection[str], separator: str) -> bool:
    """Return whether `texts` vary in length, repeat no option, and have any option at any position.

    This rejects `City, State` and the path `a/b/c`, which have different values at each position;
    the route `JFK/LAX`, which has a fixed length; and sentences, whose clauses do not recur.
    """
    lists = {_parse_options(text, separator) for text in texts} - {()}
    option_counts = Counter(option for options in lists for option in options)
    lengths = set(map(len, lists))
    if len(option_counts) < MIN_OPTION_COUNT or len(lengths) < 2:
        return False
    if len(lists) < MIN_COMBINATION_RATIO * len(option_counts):
        return False

    reused_item_count = sum(count for count in option_counts.values() if count > 1)
    if reused_item_count < MIN_REUSE_FRACTION * option_counts.total():
        return False
    repeating_list_count = sum(len(set(options)) < len(options) for options in lists)
    if repeating_list_count > MAX_REPEATING_LIST_FRACTION * len(lists):
        return False

    first_options = {options[0] for options in lists}
    later_options = [option for options in lists for option in options[1:]]
    return sum(option in first_options for option in later_options) >= len(later_options) / 2


def _parse_options(text: str, separator: str) -> tuple[str, ...]:
    """Return the normalized, nonempty options in `text`."""
    return tuple(filter(None, map(normalize_level, split_options(text, separator))))
