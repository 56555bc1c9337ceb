"""Sample, count and select a column's raw values for type inference.

The shape of a value is its text with every digit replaced by 1, as in `runtime.parsing`.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from logitlab.runtime.normalization import normalize_text, to_clean_string
from logitlab.runtime.numbers import match_number
from logitlab.runtime.parsing import ParseCandidates, compute_shape

# The sample consists of evenly spaced blocks of consecutive rows.
SAMPLE_ROW_COUNT = 5000
SAMPLE_BLOCK_COUNT = 20
MIN_NON_MISSING_COUNT = 500  # with fewer, the sample is redrawn from the non-missing rows
# Of the distinct values, the most frequent and an evenly spaced subsample of the rest are parsed.
FREQUENT_VALUE_COUNT = 50
VALUE_SUBSAMPLE_SIZE = 500
# These are no evidence for or against any column kind.
_PLACEHOLDERS = frozenset(
    {"", "-", ".", "--", "none", "missing", "unknown", "inf", "-inf", "infinity", "-infinity"}
)


def sample_raw_values(raw_values: pd.Series) -> pd.Series:
    """Return at most `SAMPLE_ROW_COUNT` values, in blocks from the whole length of the column."""
    if len(raw_values) <= SAMPLE_ROW_COUNT:
        return raw_values
    block_size = SAMPLE_ROW_COUNT // SAMPLE_BLOCK_COUNT
    starts = np.linspace(0, len(raw_values) - block_size, SAMPLE_BLOCK_COUNT, dtype=int)
    sample = pd.concat([raw_values.iloc[start : start + block_size] for start in starts])
    if sample.count() < MIN_NON_MISSING_COUNT:
        return sample_raw_values(raw_values.dropna())
    return sample


def count_raw_values(raw_values: pd.Series, sentinels: Collection[str]) -> Counter[str]:
    """Return the row count of each cleaned value, without placeholders and non-numeric `sentinels`.

    If the infrequent values are subsampled, their counts are scaled to preserve the total.
    """
    codes, unique_values = pd.factorize(raw_values)
    row_counts = np.bincount(codes[codes >= 0], minlength=len(unique_values))
    order = np.argsort(-row_counts, kind="stable")
    stride = max(1, len(unique_values) // VALUE_SUBSAMPLE_SIZE)
    row_counts[order[FREQUENT_VALUE_COUNT:]] *= stride
    indices = np.append(order[:FREQUENT_VALUE_COUNT], order[FREQUENT_VALUE_COUNT::stride])

    placeholders = _PLACEHOLDERS.union(
        normalize_text(text) for text in sentinels if not match_number(compute_shape(text))
    )
    value_counts: Counter[str] = Counter()
    selected_values = unique_values[indices].tolist()
    for value, row_count in zip(selected_values, row_counts[indices].tolist(), strict=True):
        text = to_clean_string(value)
        if normalize_text(text) not in placeholders:
            value_counts[text] += row_count
    return value_counts


def find_shape_indices(candidates: ParseCandidates, shapes: Collection[str]) -> np.ndarray:
    """Return the sorted indices of the values that have one of `shapes`."""
    index_arrays = [candidates.indices_by_shape[shape] for shape in shapes]
    return np.sort(np.concatenate([np.empty(0, int), *index_arrays]))


def find_censored_indices(candidates: ParseCandidates) -> np.ndarray:
    """Return the sorted indices of censored values, such as <0.5."""
    shapes = [shape for shape in candidates.indices_by_shape if shape[0] in "<>≤≥"]
    return find_shape_indices(candidates, shapes)
