"""Assign rows to the test set and to cross-validation partitions, by position or by time.

`positions` are the values in [0, 1) from `split_positions`, of shape (row_count,).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.config.schema import SplitSettings
from logitlab.data.split_positions import SplitRecipe, parse_ordinal_values
from logitlab.data.table import Table
from logitlab.errors import UserError

EXCLUDED_PARTITION = -1  # the partition of a row that is neither trained nor evaluated on


@dataclass(frozen=True)
class Fold:
    """The partitions that one fit trains on, and the one that validates it, if any."""

    training_partitions: tuple[int, ...]
    validation_partition: int | None


class Partitioning(NamedTuple):
    """An assignment of a table's rows.

    Attributes:
        is_test: A mask of the test rows, of shape (row_count,).
        row_partitions: Each row's partition, or EXCLUDED_PARTITION. It is 0 for test rows.
        fits: The fits to run. The first gives the model that is evaluated on the test rows.
        recipe_entries: The entries of the split recipe that define the test set.
        notes: Messages for the user.
    """

    is_test: np.ndarray
    row_partitions: np.ndarray
    fits: tuple[Fold, ...]
    recipe_entries: SplitRecipe
    notes: list[str]


def partition_by_position(
    table: Table,
    settings: SplitSettings,
    row_positions: np.ndarray,
    group_positions: np.ndarray | None,
    uses_fixed_cutoff: bool,
) -> Partitioning:
    """Hold out the rows with the lowest positions, stratified by class unless rows are grouped.

    Args:
        table: The table.
        settings: The test fraction, and the fold count or validation fraction.
        row_positions: Each row's own position.
        group_positions: The position of each row's id or group, which replaces `row_positions`.
        uses_fixed_cutoff: Whether the test cutoff for `group_positions` is `settings.test` itself,
            so that an id's side does not depend on the other rows.
    """
    labels = table.labels
    class_count = len(table.classes)
    positions = row_positions if group_positions is None else group_positions
    _reject_missing_groups(table, positions)

    def compute_cutoffs(row_indices: np.ndarray, fraction: float, is_fixed: bool) -> np.ndarray:
        subset_positions = positions[row_indices]
        subset_labels = labels[row_indices]
        if group_positions is None:
            return _compute_class_cutoffs(subset_positions, subset_labels, fraction, class_count)
        cutoff = fraction if is_fixed else _compute_group_cutoff(subset_positions, fraction)
        # A class that would have no training rows gets a cutoff of 0.
        training_labels = subset_labels[subset_positions >= cutoff]
        return np.where(np.bincount(training_labels, minlength=class_count) > 0, cutoff, 0.0)

    test_cutoffs = compute_cutoffs(np.arange(len(labels)), settings.test, uses_fixed_cutoff)
    is_test = compute_holdout_mask(positions, test_cutoffs[labels])
    non_test_indices = np.flatnonzero(~is_test)
    non_test_positions = positions[non_test_indices]
    non_test_labels = labels[non_test_indices]

    row_partitions = np.zeros(len(labels), int)
    fits: tuple[Fold, ...]
    if settings.validation:
        fraction = settings.validation / (1 - settings.test)
        cutoffs = compute_cutoffs(non_test_indices, fraction, is_fixed=False)
        is_validation = compute_holdout_mask(non_test_positions, cutoffs[non_test_labels])
        row_partitions[non_test_indices[is_validation]] = 1
        fits = (Fold((0,), 1 if is_validation.any() else None),)
    else:
        fold_indices, fold_count = _assign_folds(
            non_test_positions, non_test_labels, settings.folds
        )
        row_partitions[non_test_indices] = fold_indices
        fits = _build_k_fold_fits(row_partitions.max() + 1, fold_count)
    cutoffs_by_class = dict(zip(map(str, table.classes), test_cutoffs.tolist(), strict=True))
    return Partitioning(is_test, row_partitions, fits, {"cuts": cutoffs_by_class}, notes=[])


def compute_holdout_mask(positions: np.ndarray, row_cutoffs: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose position is below their cutoff.

    A cutoff of 0 keeps a row in training, and with it all rows that share its position.
    """
    is_below = positions < row_cutoffs
    training_positions = positions[~is_below & (row_cutoffs == 0)]
    return is_below & ~pd.Series(positions).isin(training_positions).to_numpy()


def _reject_missing_groups(table: Table, group_positions: np.ndarray) -> None:
    is_missing = np.isnan(group_positions)
    if is_missing.any():
        key = "split.group" if "split.group" in table.roles else "dataset.id"
        row_number = table.frame.index[is_missing][0]
        raise UserError(
            f"{key}={table.roles[key]} has a missing value in data row {row_number}. "
            "Fill it in, or delete the row."
        )


def _compute_class_cutoffs(
    positions: np.ndarray, labels: np.ndarray, fraction: float, class_count: int
) -> np.ndarray:
    """Return each class's cutoff, which holds out `fraction` of its rows but never all of them."""
    cutoffs = np.zeros(class_count)
    for label, class_positions in pd.Series(positions).groupby(labels):
        class_size = len(class_positions)
        holdout_count = min(int(fraction * class_size + 0.5), class_size - 1)
        if holdout_count:
            cutoffs[label] = np.partition(class_positions.to_numpy(), holdout_count)[holdout_count]
    return cutoffs


def _compute_group_cutoff(positions: np.ndarray, fraction: float) -> float:
    """Return the cutoff between two groups that holds out closest to `fraction` of the rows."""
    group_positions, group_sizes = np.unique(positions, return_counts=True)
    if not fraction or len(group_positions) < 2:
        return 0.0
    holdout_counts = np.cumsum(group_sizes)[:-1]
    last_holdout_index = np.abs(holdout_counts - fraction * len(positions)).argmin()
    return float(group_positions[last_holdout_index + 1])


def _assign_folds(
    positions: np.ndarray, labels: np.ndarray, max_fold_count: int
) -> tuple[np.ndarray, int]:
    """Assign groups of rows with equal `positions` to folds, round-robin and class by class.

    A group that contains all rows of a class goes to an extra partition, which every fit trains on.

    Returns:
        Each row's partition, and the fold count, which is 0 if there are too few groups for two.
    """
    _, group_ids, group_sizes = np.unique(positions, return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    class_group_counts = pd.Series(group_ids).groupby(labels).transform("nunique").to_numpy()
    has_whole_class = np.bincount(group_ids[class_group_counts == 1], minlength=group_count) > 0
    fold_count = min(max_fold_count, int(np.count_nonzero(~has_whole_class)))
    if fold_count < 2:
        return np.zeros(len(labels), int), 0

    # Each group is stratified by its rarest class, whose assignment comes last.
    rarest_last = np.argsort(-np.bincount(labels)[labels], kind="stable")
    group_labels = np.zeros(group_count, int)
    group_labels[group_ids[rarest_last]] = labels[rarest_last]
    group_order = np.lexsort((-group_sizes, group_labels))
    group_order = group_order[~has_whole_class[group_order]]
    group_partitions = np.full(group_count, fold_count)
    group_partitions[group_order] = np.arange(len(group_order)) % fold_count
    return group_partitions[group_ids], fold_count


def _build_k_fold_fits(partition_count: int, fold_count: int) -> tuple[Fold, ...]:
    """Return a fit on all partitions, then one that holds out each of the first `fold_count`."""
    partitions = tuple(range(partition_count))
    fits = [Fold(partitions, None)]
    for held_out in range(fold_count):
        fits.append(Fold(partitions[:held_out] + partitions[held_out + 1 :], held_out))
    return tuple(fits)


def partition_by_time(
    table: Table, settings: SplitSettings, group_positions: np.ndarray | None
) -> Partitioning:
    """Hold out the latest rows, and validate on the others with an expanding window.

    `group_positions` identify the groups. They are used only if split.group is set.
    """
    time_column = table.roles["split.time"]
    times = _parse_times(table, time_column)
    # Every class must occur in the first period.
    min_cutoff = pd.Series(times).groupby(table.labels).min().max()
    notes = []

    test_cutoffs = _compute_time_cutoffs(times, np.array([1 - settings.test]), min_cutoff)
    test_cutoff = float(test_cutoffs[0] if len(test_cutoffs) else times.max())
    is_test = times > test_cutoff
    if is_test.mean() < settings.test / 2 and min_cutoff >= test_cutoff:
        notes.append("A class first appears late, so the test set is smaller than split.test.")

    if settings.validation:
        quantiles = np.array([1 - settings.validation / (1 - settings.test)])
    else:
        quantiles = np.arange(1, settings.folds + 1) / (settings.folds + 1)
    cutoffs = _compute_time_cutoffs(times[~is_test], quantiles, min_cutoff)
    row_partitions = np.searchsorted(cutoffs, times)

    if group_positions is not None and "split.group" in table.roles:
        _reject_missing_groups(table, group_positions)
        is_excluded = _find_later_group_rows(row_partitions, is_test, group_positions)
        is_test &= ~is_excluded
        row_partitions = _exclude_rows(table, row_partitions, is_excluded)
        if is_excluded.any():
            notes.append(
                f"Later rows of groups that span two periods, excluded: {is_excluded.sum():,}."
            )
    row_partitions[is_test] = 0

    partition_count = row_partitions.max() + 1
    fits = tuple(Fold(tuple(range(index)), index) for index in range(1, partition_count))
    if not (settings.validation and fits):
        fits = (Fold(tuple(range(partition_count)), None), *fits)
    recipe_entries = {"time": time_column, "after": test_cutoff}
    return Partitioning(is_test, row_partitions, fits, recipe_entries, notes)


def _parse_times(table: Table, time_column: str) -> np.ndarray:
    times = parse_ordinal_values(table, time_column)
    is_missing = np.isnan(times)
    if is_missing.any():
        raise UserError(
            f"split.time={time_column} needs a date or a number in every row, and data row "
            f"{table.frame.index[is_missing][0]} has none. Fix the row, or choose another column."
        )
    return times


def _compute_time_cutoffs(
    times: np.ndarray, quantiles: np.ndarray, min_cutoff: float
) -> np.ndarray:
    """Return the distinct `quantiles` of `times`, raised to `min_cutoff`, that have later rows."""
    cutoffs = np.maximum(np.quantile(times, quantiles, method="inverted_cdf"), min_cutoff)
    return np.unique(cutoffs[cutoffs < times.max()])


def _find_later_group_rows(
    row_partitions: np.ndarray, is_test: np.ndarray, group_positions: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows in a later period than the first row of their group."""
    periods = pd.Series(np.where(is_test, row_partitions + 1, row_partitions))
    first_periods = periods.groupby(group_positions).transform("min")
    return (periods > first_periods).to_numpy()


def _exclude_rows(table: Table, row_partitions: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """Move the `is_excluded` rows to EXCLUDED_PARTITION, and renumber the nonempty partitions."""
    is_included = ~is_excluded
    first_period_labels = table.labels[is_included & (row_partitions == 0)]
    if len(np.unique(first_period_labels)) < len(table.classes):
        raise UserError("The groups span the periods. Use split.group or split.time, not both.")
    renumbered = np.full(len(row_partitions), EXCLUDED_PARTITION)
    renumbered[is_included] = np.unique_inverse(row_partitions[is_included]).inverse_indices
    return renumbered
