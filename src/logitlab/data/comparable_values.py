"""Encode columns of any kind as floats ("comparable values"), to test rows for equality."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from logitlab.data.hashing import hash_texts, mix_bits
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import MISSING_MARKERS, normalize_column_name

MISSING_VALUE = -np.inf  # unlike NaN, it equals itself

# A row recurs in the population if its count is at least FACTOR x the median count + MARGIN.
# Resampling with a median count of 1 reaches 8 in fewer than 1 of 100,000 rows.
RECURRENCE_FACTOR = 5
RECURRENCE_MARGIN = 3

# A key is a placeholder if its fraction of the rows and the number of distinct keys exceed these.
PLACEHOLDER_FRACTION_THRESHOLD = 0.1
PLACEHOLDER_KEY_COUNT_THRESHOLD = 100


def compute_comparable_values(feature: Feature, raw_values: pd.Series) -> np.ndarray:
    """Return a float for each of `raw_values`: its parsed value if continuous, else a text hash.

    Non-integer numbers are rounded to float32, so that a Parquet file and its CSV agree. A missing
    value becomes MISSING_VALUE.
    """
    if not feature.is_continuous:
        return _hash_texts_to_floats(raw_values)
    values = feature.parse_values(raw_values)
    if feature.kind is NUMERIC and raw_values.dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            values = np.where(values == np.floor(values), values, values.astype(np.float32))
    return np.where(np.isnan(values), MISSING_VALUE, values + 0.0)  # -0.0 + 0.0 is 0.0


def _hash_texts_to_floats(raw_values: pd.Series) -> np.ndarray:
    """Return a 53-bit hash of each normalized text, which a float64 represents exactly."""
    codes, unique_values = pd.factorize(raw_values)
    texts = pd.Series(unique_values).astype("str").str.strip()
    texts = texts.str.lower().str.removesuffix(".0")
    hashes = pd.util.hash_array(texts.to_numpy(object), categorize=False)
    values = np.where(texts.isin(MISSING_MARKERS), MISSING_VALUE, hashes >> np.uint64(11))
    return np.append(values, MISSING_VALUE)[codes]  # the code of a null is -1


def hash_values(values: np.ndarray, column_name: str) -> np.ndarray:
    """Hash comparable `values`, salted with `column_name`."""
    salt = hash_texts([normalize_column_name(column_name)])
    return mix_bits(values.view(np.uint64) ^ salt)


def hash_rows(columns: Iterable[tuple[str, np.ndarray]], row_count: int) -> np.ndarray:
    """Hash each row of `columns`, which are (name, comparable values) pairs in any order."""
    hashes = np.zeros(row_count, np.uint64)
    for name, values in columns:
        hashes += hash_values(values, name)
    return hashes


def count_equal_rows(keys: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows that have its key, itself included."""
    codes = pd.factorize(keys)[0]
    return np.bincount(codes)[codes]


def compute_recurrence_threshold(counts: np.ndarray) -> float:
    """Return the lowest count that resampling cannot explain, given each distinct row's count."""
    return float(RECURRENCE_FACTOR * np.median(counts) + RECURRENCE_MARGIN)


def find_recurring_rows(row_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that repeat far more often than the median distinct row."""
    codes = pd.factorize(row_hashes)[0]
    counts = np.bincount(codes)
    is_recurring = counts >= compute_recurrence_threshold(counts)
    return is_recurring[codes]


def find_placeholder_rows(keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose key, such as `guest` or 0, is too frequent for one entity."""
    codes, unique_keys = pd.factorize(keys)
    is_frequent = np.bincount(codes)[codes] > PLACEHOLDER_FRACTION_THRESHOLD * len(codes)
    return is_frequent & (len(unique_keys) > PLACEHOLDER_KEY_COUNT_THRESHOLD)
