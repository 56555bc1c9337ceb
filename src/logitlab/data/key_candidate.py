"""Group a sample of rows by a candidate key, and measure how the other columns agree in groups.

`pairs` are row indices of shape (2, pair_count). Agreement is measured by Cohen's kappa,
(observed rate - chance rate) / (1 - chance rate).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from logitlab.data.comparable_values import MISSING_VALUE, hash_values
from logitlab.data.link_columns import LinkColumns

# Fewer linked rows, or fewer linked pairs, cannot bias a metric much.
MIN_LINKED_FRACTION = 0.15
MIN_LINK_COUNT = 20
# A value that covers a larger fraction of the rows is a category, not an entity. A small table
# allows a larger fraction, up to a fixed group size.
MAX_GROUP_FRACTION = 0.02
SMALL_TABLE_MAX_GROUP_FRACTION = 0.05
SMALL_TABLE_MAX_GROUP_SIZE = 25
# Standard errors above which an agreement rate or a residual correlation is significant.
MIN_Z_SCORE = 5


def compute_max_group_size(row_count: int) -> float:
    """Return the most rows that one entity can have in a table of `row_count` rows."""
    small_table_size = min(SMALL_TABLE_MAX_GROUP_FRACTION * row_count, SMALL_TABLE_MAX_GROUP_SIZE)
    return max(MAX_GROUP_FRACTION * row_count, small_table_size)


@dataclass(frozen=True)
class KeyCandidate:
    """A candidate key, and the groups of sampled rows that are equal in its columns.

    Attributes:
        sample: The sampled rows.
        values: `sample.values` as one array, of shape (column_count, row_count).
        key_indices: The key's columns in `sample`, in the order in which they were added.
        table_row_count: The row count of the table from which `sample` was drawn.
    """

    sample: LinkColumns
    values: np.ndarray
    key_indices: tuple[int, ...]
    table_row_count: int

    @property
    def row_count(self) -> int:
        return int(self.values.shape[1])

    @property
    def is_single_column(self) -> bool:
        return len(self.key_indices) == 1

    @property
    def max_group_size(self) -> float:
        return compute_max_group_size(self.table_row_count)

    def with_column(self, column_index: int) -> KeyCandidate:
        return replace(self, key_indices=(*self.key_indices, column_index))

    @cached_property
    def is_unlinkable(self) -> np.ndarray:
        """Whether each row recurs in the population, or is missing the first key column."""
        return self.sample.is_recurring | (self.values[self.key_indices[0]] == MISSING_VALUE)

    @cached_property
    def group_ids(self) -> np.ndarray:
        """Each row's group of equal keys. An unlinkable row is a singleton."""
        hashes = np.zeros(self.row_count, np.uint64)
        for index in self.key_indices:
            hashes += hash_values(self.values[index], self.sample.features[index].name)
        return _assign_singletons(pd.factorize(hashes)[0], self.is_unlinkable)

    @cached_property
    def entity_ids(self) -> np.ndarray:
        """`group_ids`, with the groups above `max_group_size` split into singletons."""
        is_oversized = np.bincount(self.group_ids)[self.group_ids] > self.max_group_size
        return _assign_singletons(self.group_ids, is_oversized)

    @cached_property
    def entity_first_indices(self) -> np.ndarray:
        """The index of each entity's first row."""
        return np.unique_all(self.entity_ids).indices

    @cached_property
    def group_pairs(self) -> np.ndarray:
        return _pair_consecutive_rows(self.group_ids)

    @cached_property
    def entity_pairs(self) -> np.ndarray:
        return _pair_consecutive_rows(self.entity_ids)

    @cached_property
    def adjacent_pairs(self) -> np.ndarray:
        """Pairs of a row of each group and a row of the next group in the key's sort order."""
        order = np.lexsort(self.values[list(reversed(self.key_indices))])
        boundaries = np.flatnonzero(np.diff(self.group_ids[order]))
        return np.array([order[boundaries], order[boundaries + 1]])

    def has_enough_links(self, pairs: np.ndarray) -> bool:
        linked_row_count = np.count_nonzero(np.bincount(pairs.ravel()))
        has_enough_rows = linked_row_count >= MIN_LINKED_FRACTION * self.row_count
        return bool(has_enough_rows and pairs.shape[1] >= MIN_LINK_COUNT)

    def compute_kappas(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's kappa within entities, and its information in bits.

        The information is -log2(chance rate). The kappa is 0 for a column that is too nearly
        constant to estimate it.
        """
        observed_rates, chance_rates = self._measure_agreement(self.entity_pairs)
        expected_disagreements = (1 - chance_rates) * self.entity_pairs.shape[1]
        is_estimable = expected_disagreements >= MIN_LINK_COUNT / 2
        kappas = np.where(is_estimable, (observed_rates - chance_rates) / (1 - chance_rates), 0.0)
        return kappas, -np.log2(chance_rates)

    def select_next_column(self) -> int | None:
        """Return the column to add to the key, or None if none qualifies.

        A column qualifies if it agrees within groups significantly more often than by chance, but
        not always. The best one maximizes observed rate x log(observed rate / chance rate).
        """
        observed_rates, chance_rates = self._measure_agreement(self.group_pairs)
        standard_errors = np.sqrt(2 * chance_rates * (1 - chance_rates) / self.group_pairs.shape[1])
        is_significant = observed_rates - chance_rates > MIN_Z_SCORE * standard_errors
        log_ratios = np.log(np.maximum(observed_rates, chance_rates) / chance_rates)
        gains = np.where(is_significant & (observed_rates < 1), observed_rates * log_ratios, 0.0)
        return int(gains.argmax()) if gains.any() else None

    def _measure_agreement(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's rate of equal values within `pairs`, and its rate by chance."""
        pair_count = pairs.shape[1]
        first_values = self.values[:, pairs[0]]
        second_values = self.values[:, pairs[1]]
        control_values = np.roll(second_values, pair_count // 2, axis=1)  # rows of other groups
        chance_counts = np.sum(first_values == control_values, axis=1)
        chance_rates = (chance_counts + 0.5) / (pair_count + 1)
        return np.mean(first_values == second_values, axis=1), chance_rates


def _assign_singletons(group_ids: np.ndarray, is_singleton: np.ndarray) -> np.ndarray:
    """Renumber `group_ids` from 0, with a group of its own for each row that `is_singleton`."""
    singleton_ids = -1 - np.arange(len(group_ids))
    return pd.factorize(np.where(is_singleton, singleton_ids, group_ids))[0]


def _pair_consecutive_rows(group_ids: np.ndarray) -> np.ndarray:
    """Return the pairs of each row and the next row of its group."""
    order = np.argsort(group_ids, kind="stable")
    is_same_group = np.diff(group_ids[order]) == 0
    return np.array([order[:-1][is_same_group], order[1:][is_same_group]])
