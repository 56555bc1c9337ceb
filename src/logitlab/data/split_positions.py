"""Map rows to pseudo-random positions in [0, 1) that depend only on their content and a seed.

A row's position hashes its values and its occurrence number among equal rows. The rows of a group
share the position of their group's hash. Stored split recipes depend on these positions, so they
must not change.
"""

from typing import Any

import numpy as np
import pandas as pd

from logitlab.data.comparable_values import find_placeholder_rows
from logitlab.data.fingerprint import RowFingerprints
from logitlab.data.hashing import hash_keys, mix_bits
from logitlab.data.table import Table
from logitlab.runtime.normalization import find_columns

# The JSON from which a split can be repeated on another table. Models store it, with these keys:
#   seed      split.seed
#   columns   the columns that are hashed
#   counters  the row-counter columns, which only order equal rows
#   named     whether row hashes include the column names; null decides for each row
#   unit      the id or group column, or null
#   owner     whether `unit` was detected, and not configured
#   links     the `columns` and `radius` that link dependent rows without an id
#   cuts      each class's cutoff, below which a position is a test row
#   time      the split.time column; rows later than `after` are test rows, and there are no `cuts`
SplitRecipe = dict[str, Any]


def compute_row_positions(
    table: Table, fingerprints: RowFingerprints, recipe: SplitRecipe
) -> np.ndarray:
    """Return each row's position. Equal rows are numbered in the order of the row counters."""
    hashes = _select_row_hashes(fingerprints, recipe["named"])
    occurrence_numbers = np.zeros(len(hashes), np.uint64)
    repeated_indices = np.flatnonzero(pd.Series(hashes).duplicated(keep=False))
    if len(repeated_indices):
        counter_columns = find_columns(recipe.get("counters", ()), table.columns).values()
        sort_keys = [
            parse_ordinal_values(table, name)[repeated_indices] for name in counter_columns
        ]
        sort_keys.append(fingerprints.name_value_hashes[repeated_indices])
        repeated_indices = repeated_indices[np.lexsort(sort_keys)]
        repeated_hashes = hashes[repeated_indices]
        equal_rows = pd.Series(repeated_hashes).groupby(repeated_hashes)
        occurrence_numbers[repeated_indices] = equal_rows.cumcount()
    return _map_to_unit_interval(hashes + mix_bits(occurrence_numbers), recipe["seed"])


def compute_id_positions(
    table: Table, id_column: str, recipe: SplitRecipe, fallback_positions: np.ndarray | float
) -> np.ndarray:
    """Return the position of each row's value in `id_column`.

    A missing id gets `fallback_positions`, as does a placeholder in a detected id column.
    """
    hashes = hash_keys(table.get_raw_values(id_column))
    if recipe.get("owner"):
        hashes = np.where(find_placeholder_rows(hashes), 0, hashes)
    return compute_group_positions(hashes, recipe, fallback_positions)


def compute_group_positions(
    group_hashes: np.ndarray, recipe: SplitRecipe, fallback_positions: np.ndarray | float
) -> np.ndarray:
    """Return the position of each row's group, or `fallback_positions` where its hash is 0."""
    positions = _map_to_unit_interval(group_hashes, recipe["seed"])
    return np.where(group_hashes == 0, fallback_positions, positions)


def parse_ordinal_values(table: Table, column: str) -> np.ndarray:
    """Return the numbers or dates in `column` as floats, or all NaN for any other column kind."""
    feature = table.columns[column].feature
    if not feature.kind.has_trend:
        return np.full(len(table.labels), np.nan)
    return feature.parse_values(table.frame[column])


def _map_to_unit_interval(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Rehash `hashes` with `seed`, and scale the top 53 bits to [0, 1)."""
    salt = mix_bits(np.array([seed + 1], np.uint64))
    return (mix_bits(hashes ^ salt) >> np.uint64(11)) / 2.0**53


def _select_row_hashes(fingerprints: RowFingerprints, uses_names: bool | None) -> np.ndarray:
    """Select each row's hash with or without the column names.

    If `uses_names` is None, a row uses the names only if its values may not identify it: it has
    only common values, or another row has the same values in other columns and a lower hash.
    Deciding for each row ensures that no table size changes all positions at once.
    """
    value_hashes = fingerprints.value_hashes
    name_value_hashes = fingerprints.name_value_hashes
    if uses_names is not None:
        return name_value_hashes if uses_names else value_hashes
    needs_names = fingerprints.has_only_common_values.copy()
    has_collision = pd.Series(value_hashes).duplicated(keep=False)
    colliding_indices = np.flatnonzero(has_collision & ~needs_names)
    if len(colliding_indices):
        colliding_hashes = pd.Series(name_value_hashes[colliding_indices])
        lowest_hashes = colliding_hashes.groupby(value_hashes[colliding_indices]).transform("min")
        needs_names[colliding_indices] = colliding_hashes != lowest_hashes
    return np.where(needs_names, name_value_hashes, value_hashes)
