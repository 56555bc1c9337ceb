"""Select and encode the columns in which to search for dependent rows.

Columns are ordered, and rows sampled, by content, so that the search does not depend on the order
of either in the file.
"""

from dataclasses import dataclass, replace

import numpy as np

from logitlab.data.column_summary import REASON_CONSTANT, REASON_EMPTY
from logitlab.data.comparable_values import (
    compute_comparable_values,
    find_recurring_rows,
    hash_rows,
)
from logitlab.data.hashing import mix_bits
from logitlab.data.residuals import compute_residuals
from logitlab.data.table import Table
from logitlab.runtime.feature import Feature
from logitlab.runtime.normalization import normalize_column_name

MAX_COLUMN_COUNT = 64  # bounds the cost on a wide table
MIN_KEY_CARDINALITY = 20  # with fewer distinct values, a column hardly identifies an entity
ENTROPY_SAMPLE_SIZE = 5000  # rows on which the columns are ranked
ENTROPY_DECIMAL_COUNT = 9  # so that rounding errors do not break ties between columns


@dataclass(frozen=True)
class LinkColumns:
    """The candidate columns for linking rows, in order of decreasing entropy.

    Attributes:
        features: How each column is parsed.
        values: Each column's comparable values, of shape (row_count,).
        is_input: Whether the model may use each column, of shape (column_count,).
        labels: Class indices, of shape (row_count,).
        row_hashes: Hashes of each row's input columns and label.
        is_recurring: Whether each row is frequent in the population. Such rows are never linked.
    """

    features: list[Feature]
    values: list[np.ndarray]
    is_input: np.ndarray
    labels: np.ndarray
    row_hashes: np.ndarray
    is_recurring: np.ndarray

    @classmethod
    def from_table(cls, table: Table) -> LinkColumns:
        """Encode `table`, with its dropped columns and its index, which can identify entities."""
        columns = {name: compute_column_values(table, name) for name in _select_columns(table)}
        input_names = {feature.name for feature in table.features}
        input_columns = [(name, values) for name, values in columns.items() if name in input_names]
        input_hashes = hash_rows(input_columns, len(table.labels))
        row_hashes = mix_bits(input_hashes + table.labels.astype(np.uint64))

        sample_indices = select_lowest_hashes(row_hashes, ENTROPY_SAMPLE_SIZE)
        entropies = {name: _compute_entropy(columns[name][sample_indices]) for name in columns}
        names = sorted(columns, key=lambda name: (-entropies[name], normalize_column_name(name)))
        return cls(
            features=[table.get_feature(name) for name in names],
            values=[columns[name] for name in names],
            is_input=np.array([name in input_names for name in names], bool),
            labels=table.labels,
            row_hashes=row_hashes,
            is_recurring=find_recurring_rows(input_hashes),
        )

    def select_rows(self, row_indices: np.ndarray) -> LinkColumns:
        """Return the rows at `row_indices`, sorted by their hashes."""
        row_indices = row_indices[np.argsort(self.row_hashes[row_indices])]
        return replace(
            self,
            values=[values[row_indices] for values in self.values],
            labels=self.labels[row_indices],
            row_hashes=self.row_hashes[row_indices],
            is_recurring=self.is_recurring[row_indices],
        )

    def compute_residuals(self, training_indices: np.ndarray) -> np.ndarray:
        """Fit an additive model of the input columns to the rows at `training_indices`.

        Returns:
            The residuals of all rows, of shape (output_count, row_count).
        """
        input_indices = np.flatnonzero(self.is_input)
        values = np.array([self.values[index] for index in input_indices])
        is_ordered = [self.features[index].is_continuous for index in input_indices]
        return compute_residuals(values, is_ordered, self.labels, training_indices)


def compute_column_values(table: Table, name: str) -> np.ndarray:
    """Return the comparable values of the column or index level `name`."""
    return compute_comparable_values(table.get_feature(name), table.get_column_values(name))


def select_lowest_hashes(hashes: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `hashes` up to that of 0-based rank `count`, with all its ties."""
    if len(hashes) <= count:
        return np.arange(len(hashes))
    max_hash = np.partition(hashes, count)[count]
    return np.flatnonzero(hashes <= max_hash)


def _compute_entropy(values: np.ndarray) -> float:
    """Return -sum(p log p) over the relative frequencies p of the distinct `values`."""
    frequencies = np.sort(np.unique_counts(values).counts) / len(values)
    return round(float(-frequencies @ np.log(frequencies)), ENTROPY_DECIMAL_COUNT)


def _select_columns(table: Table) -> list[str]:
    """Return the names of the index levels, and of at most MAX_COLUMN_COUNT columns."""
    names = [
        name
        for name, column in table.columns.items()
        if column.exclusion_reason not in (REASON_EMPTY, REASON_CONSTANT)
        and name != table.roles.get("dataset.weight")
    ]
    if len(names) > MAX_COLUMN_COUNT:
        names.sort(key=lambda name: _compute_priority(table, name))
    return [*table.index_columns, *names[:MAX_COLUMN_COUNT]]


def _compute_priority(table: Table, name: str) -> tuple[bool, bool, int, str]:
    """Return a sort key that puts the columns first that are most likely to identify entities.

    Discrete columns come first, by decreasing cardinality, then fractional ones, by increasing
    cardinality. Columns with few distinct values, or with no repeated value, come last.
    """
    values = compute_column_values(table, name)
    cardinality = len(np.unique_values(values))
    is_uninformative = not MIN_KEY_CARDINALITY <= cardinality < len(values)
    has_fractions = bool(np.modf(values)[0].any())
    return is_uninformative, has_fractions, cardinality if has_fractions else -cardinality, name
