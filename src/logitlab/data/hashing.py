"""Compute 64-bit hashes of column values.

Stored split recipes depend on these hashes, so they must not change.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from logitlab.data.factorization import FactorizedColumn
from logitlab.runtime.column import Column
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import normalize_text

# `mix_bits` maps 0 to 0, the hash of a missing value, so the bits of a number are offset first.
NUMBER_HASH_OFFSET = np.uint64(1 << 40)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer, a bijection of uint64 with full avalanche."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Return the 64-bit BLAKE2b digest of each of `texts`."""
    digests = (
        hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts
    )
    return np.frombuffer(b"".join(digests), "<u8")


def hash_keys(raw_values: pd.Series) -> np.ndarray:
    """Hash ids or group names as normalized text. A missing value hashes to 0."""
    factorized = FactorizedColumn.from_series(raw_values)
    keys = [normalize_text(text) for text in factorized.unique_values]
    hashes = np.where([bool(key) for key in keys], hash_texts(keys), 0)
    return hashes[factorized.codes]


def hash_numbers(values: np.ndarray) -> np.ndarray:
    """Hash `values` at float32 precision, so that a Parquet file and its CSV agree.

    NaN hashes to 0.
    """
    with np.errstate(over="ignore"):
        rounded_values = values.astype(np.float32) + np.float32(0)  # -0.0 + 0.0 is 0.0
    hashes = mix_bits(rounded_values.view(np.uint32) + NUMBER_HASH_OFFSET)
    hashes[np.isnan(values)] = 0
    return hashes


def hash_column(raw_values: pd.Series, feature: Feature) -> np.ndarray:
    """Hash each of `raw_values`, as parsed by `feature`.

    A missing value hashes to 0. A number has the same hash in a numeric and a categorical column.
    """
    if feature.is_continuous:
        return hash_numbers(feature.parse_values(raw_values))
    factorized = FactorizedColumn.from_series(raw_values)
    keys = [normalize_text(text) for text in factorized.unique_values]
    numeric_keys = ["" if key[:1].isalpha() or key[-1:].isalpha() else key for key in keys]
    candidates = Column("", NUMERIC).parse_candidates(pd.Series(numeric_keys, dtype=object))
    numbers = candidates.primary_values
    is_text = np.isnan(numbers) & np.array([bool(key) for key in keys])
    hashes = np.where(is_text, hash_texts(keys), hash_numbers(numbers))
    return hashes[factorized.codes]
