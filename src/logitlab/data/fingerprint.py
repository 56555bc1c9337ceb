"""Hash rows and tables by content, independently of file format, row order and column order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.data.hashing import hash_column, hash_numbers, hash_texts, mix_bits
from logitlab.data.table import Table
from logitlab.runtime.normalization import normalize_column_name, normalize_text

# Values that many columns of one table share: small integers, missing values and booleans.
_COMMON_VALUE_HASHES = np.concatenate(
    [
        hash_numbers(np.append(np.arange(-99.0, 100), np.nan)),
        hash_texts(["yes", "no", "y", "n", "true", "false", "t", "f"]),
    ]
)
# With fewer columns, `has_only_common_values` is false. Stored split recipes depend on this.
MIN_COMMON_VALUE_COLUMN_COUNT = 3


@dataclass(frozen=True)
class RowFingerprints:
    """Two hashes of each row. Both include its label.

    Attributes:
        value_hashes: Hashes of the multiset of a row's values, without the column names.
        name_value_hashes: Hashes of a row's (column name, value) pairs.
        has_only_common_values: Whether all of a row's values are in `_COMMON_VALUE_HASHES`, so
            that its value hash is likely to collide with that of a different row.
    """

    value_hashes: np.ndarray
    name_value_hashes: np.ndarray
    has_only_common_values: np.ndarray


def compute_fingerprints(table: Table, columns: Sequence[str]) -> RowFingerprints:
    """Hash the label and the `columns` of each row of `table`."""
    class_hashes = hash_texts(normalize_text(str(label)) for label in table.classes)
    value_sums = class_hashes[table.labels]
    name_value_sums = value_sums.copy()
    has_only_common_values = np.full(len(value_sums), len(columns) >= MIN_COMMON_VALUE_COLUMN_COUNT)
    name_hashes = hash_texts(map(normalize_column_name, columns))
    for name, name_hash in zip(columns, name_hashes, strict=True):
        hashes = hash_column(table.frame[name], table.columns[name].feature)
        value_sums += hashes
        name_value_sums += hashes * (name_hash | np.uint64(1))  # an odd factor is a bijection
        if has_only_common_values.any():
            has_only_common_values &= pd.Series(hashes).isin(_COMMON_VALUE_HASHES).to_numpy()
    return RowFingerprints(mix_bits(value_sums), mix_bits(name_value_sums), has_only_common_values)


def compute_table_digest(name_value_hashes: np.ndarray) -> str:
    """Return a hexadecimal digest of a table's row hashes, independent of their order."""
    return hashlib.blake2b(np.sort(name_value_hashes).tobytes(), digest_size=8).hexdigest()
