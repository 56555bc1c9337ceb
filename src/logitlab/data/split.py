"""Split a table into a test set and cross-validation folds that are stable as the table grows.

Each row gets a position in [0, 1) from a seeded hash of its content, or of its id or group. The
test rows are those below their class's cutoff. A model stores the split recipe, which holds the
cutoffs, and can then identify the rows of a later export that it was not trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.config.schema import SplitSettings
from logitlab.data.dependence import hash_linked_rows
from logitlab.data.fingerprint import compute_fingerprints, compute_table_digest
from logitlab.data.labels import match_classes
from logitlab.data.partitioning import (
    EXCLUDED_PARTITION,
    Fold,
    Partitioning,
    compute_holdout_mask,
    partition_by_position,
    partition_by_time,
)
from logitlab.data.split_positions import (
    SplitRecipe,
    compute_group_positions,
    compute_id_positions,
    compute_row_positions,
    parse_ordinal_values,
)
from logitlab.data.table import Dependence, Table
from logitlab.errors import format_list
from logitlab.runtime.normalization import find_columns, normalize_column_name

MIN_CLASS_SIZE = 3  # a class with fewer rows, or with fewer rows than folds, gets a note
MAX_LISTED_COLUMN_COUNT = 6  # in the note about dependent rows


@dataclass(frozen=True, eq=False)
class Folds:
    """The cross-validation fits over rows that are sorted by partition.

    Attributes:
        partition_offsets: Partition p is the rows partition_offsets[p]:partition_offsets[p + 1].
        fits: The partitions of each fit. The first fit gives the model that is tested.
        group_ids: Equal for the rows of one id or group, or None if the rows are not grouped.
    """

    partition_offsets: np.ndarray
    fits: Sequence[Fold]
    group_ids: np.ndarray | None

    def get_group_ids(self, row_indices: np.ndarray | slice) -> np.ndarray | None:
        return None if self.group_ids is None else self.group_ids[row_indices]

    def get_partition_slice(self, partition: int) -> slice:
        return slice(self.partition_offsets[partition], self.partition_offsets[partition + 1])

    @cached_property
    def training_row_count(self) -> int:
        """The number of leading rows that the first fit trains on."""
        last_partition = self.fits[0].training_partitions[-1]
        return int(self.partition_offsets[last_partition + 1])

    @cached_property
    def training_partition_mask(self) -> np.ndarray:
        """Whether each fit trains on each partition, of shape (fit_count, partition_count)."""
        mask = np.zeros((len(self.fits), len(self.partition_offsets) - 1), bool)
        for fit_index, fit in enumerate(self.fits):
            mask[fit_index, list(fit.training_partitions)] = True
        return mask

    @cached_property
    def training_row_mask(self) -> np.ndarray:
        """Whether each fit trains on each row, of shape (fit_count, row_count)."""
        return np.repeat(self.training_partition_mask, np.diff(self.partition_offsets), axis=1)

    def sum_per_fit(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over each fit's training rows: (row_count, ...) to (fit_count, ...)."""
        return self.training_partition_mask @ np.add.reduceat(values, self.partition_offsets[:-1])

    def compute_code_proportions(
        self, codes: np.ndarray, sample_weight: np.ndarray, code_count: int
    ) -> np.ndarray:
        """Return the weighted proportion of each code among each fit's training rows.

        `codes` and `sample_weight` have shape (row_count,), and the result (fit_count, code_count).
        """
        row_slices = map(self.get_partition_slice, range(len(self.partition_offsets) - 1))
        partition_totals = np.array(
            [np.bincount(codes[rows], sample_weight[rows], code_count) for rows in row_slices]
        )
        fit_totals = self.training_partition_mask @ partition_totals
        return fit_totals / fit_totals.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Split(Folds):
    """A table's test rows, and the folds over its other rows.

    `partition_offsets` index `non_test_indices`, whereas `group_ids` covers all rows of the table.

    Attributes:
        test_indices: The test rows, in table order.
        non_test_indices: The training and validation rows, sorted by partition, then by position.
        recipe: What a model stores to repeat the split.
        table_digest: A hash of the table's content.
        notes: Messages for the user.
        hash_order: All row indices, sorted by each row's own position.
    """

    test_indices: np.ndarray
    non_test_indices: np.ndarray
    recipe: SplitRecipe
    table_digest: str
    notes: list[str]
    hash_order: np.ndarray

    @property
    def has_validation(self) -> bool:
        return any(fit.validation_partition is not None for fit in self.fits)

    def build_refit_split(self) -> Split:
        """Return a split with one fit, on all rows but those of `split.validation`."""
        validation_indices = self.non_test_indices[self.training_row_count :]
        is_validation = np.isin(self.hash_order, validation_indices)
        return self.with_training_indices(self.hash_order[~is_validation])

    def with_training_indices(self, row_indices: np.ndarray) -> Split:
        """Return a split with one fit on `row_indices`, and no held-out rows."""
        return replace(
            self,
            test_indices=self.test_indices[:0],
            non_test_indices=row_indices,
            partition_offsets=np.array([0, len(row_indices)]),
            fits=(Fold((0,), None),),
        )


def split_table(table: Table, settings: SplitSettings) -> Split:
    """Assign the rows of `table` to the test set and to folds."""
    dependence = select_dependence(table)
    recipe = _build_recipe(table, dependence, settings.seed)
    fingerprints = compute_fingerprints(table, recipe["columns"])
    row_positions = compute_row_positions(table, fingerprints, recipe)
    group_positions = None
    if dependence:
        group_positions = compute_group_positions(dependence.group_hashes, recipe, row_positions)
    elif recipe["unit"]:
        group_positions = compute_id_positions(table, recipe["unit"], recipe, np.nan)

    notes = []
    if "split.time" in table.roles:
        partitioning = partition_by_time(table, settings, group_positions)
    else:
        has_groups = dependence is not None or "split.group" in table.roles
        partitioning = partition_by_position(
            table, settings, row_positions, group_positions, uses_fixed_cutoff=not has_groups
        )
        has_holdout = settings.test or settings.folds or settings.validation
        if dependence and has_holdout:
            notes.append(_describe_dependence(dependence))
    notes += partitioning.notes
    notes += _describe_size_limits(table, settings, partitioning)

    hash_order = np.argsort(row_positions)
    row_partitions = partitioning.row_partitions
    is_partitioned = ~partitioning.is_test & (row_partitions != EXCLUDED_PARTITION)
    row_indices = hash_order[is_partitioned[hash_order]]
    row_indices = row_indices[np.argsort(row_partitions[row_indices], kind="stable")]
    partition_count = row_partitions.max() + 1
    offsets = np.searchsorted(row_partitions[row_indices], np.arange(partition_count + 1))
    return Split(
        partition_offsets=offsets,
        fits=partitioning.fits,
        group_ids=group_positions,
        test_indices=np.flatnonzero(partitioning.is_test),
        non_test_indices=row_indices,
        recipe=recipe | partitioning.recipe_entries,
        table_digest=compute_table_digest(fingerprints.name_value_hashes),
        notes=notes,
        hash_order=hash_order,
    )


def is_grouped(recipe: SplitRecipe) -> bool:
    """Return whether the split kept the rows of an id, a group or a detected entity together."""
    return bool(recipe["unit"] or "links" in recipe)


def select_dependence(table: Table) -> Dependence | None:
    """Return the detected dependence, unless split.group or as coarse a dataset.id overrides it."""
    dependence = table.dependence
    if dependence is None or "split.group" in table.roles:
        return None
    id_column = table.roles.get("dataset.id")
    if id_column and table.frame[id_column].nunique() <= dependence.group_count:
        return None
    return dependence


def compute_test_mask(table: Table, recipe: SplitRecipe) -> np.ndarray:
    """Return a mask of the rows of `table` that the `recipe` of an earlier split holds out.

    The mask is all false if `table` lacks the columns that the recipe needs.
    """
    if "time" in recipe:
        time_column = find_columns([recipe["time"]], table.columns).get(recipe["time"])
        if time_column is not None:
            return parse_ordinal_values(table, time_column) > recipe["after"]
    positions = compute_split_positions(table, recipe)
    if positions is None:
        return np.zeros(len(table.labels), bool)
    # All rows of a new class are held out. The extra entry absorbs classes that `table` lacks.
    cutoffs = np.ones(len(table.classes) + 1)
    cutoffs[match_classes(list(recipe["cuts"]), table.classes)] = list(recipe["cuts"].values())
    return compute_holdout_mask(positions, cutoffs[table.labels])


def compute_split_positions(table: Table, recipe: SplitRecipe) -> np.ndarray | None:
    """Return each row's position under the `recipe` of an earlier split.

    The rows of a group share a position. A row that cannot be hashed gets 1, which is never held
    out. Return None if the split was by time, or if `table` lacks the columns of its groups.
    """
    id_column = recipe["unit"]
    id_columns = [id_column] if id_column else []
    resolved_names = find_columns([*id_columns, *recipe["columns"]], table.columns)
    resolved_names |= find_columns(id_columns, table.index_columns)
    if "time" in recipe or (id_column and id_column not in resolved_names):
        return None

    row_positions = np.ones(len(table.labels))
    needs_row_positions = not id_column or recipe.get("owner")
    if needs_row_positions and resolved_names.keys() >= set(recipe["columns"]):
        hashed_columns = [resolved_names[name] for name in recipe["columns"]]
        fingerprints = compute_fingerprints(table, hashed_columns)
        row_positions = compute_row_positions(table, fingerprints, recipe)
    if id_column:
        return compute_id_positions(table, resolved_names[id_column], recipe, row_positions)
    if "links" not in recipe:
        return row_positions
    group_hashes = hash_linked_rows(table, recipe["links"])
    if group_hashes is None:
        return None
    return compute_group_positions(group_hashes, recipe, row_positions)


def _build_recipe(table: Table, dependence: Dependence | None, seed: int) -> SplitRecipe:
    """Return the entries of the split recipe that define the positions."""
    hashed_columns = [name for name, column in table.columns.items() if not column.is_row_counter]
    counter_columns = table.columns.keys() - set(hashed_columns)
    id_column = table.roles.get("split.group") or table.roles.get("dataset.id")
    if dependence:
        id_column = dependence.columns[0] if dependence.kind == "id" else None
    recipe: SplitRecipe = {
        "seed": seed,
        "columns": hashed_columns,
        "counters": sorted(counter_columns, key=normalize_column_name),
        "named": None,
        "unit": id_column,
        "owner": bool(dependence and id_column),
    }
    if dependence and not id_column:
        recipe["links"] = {"columns": list(dependence.columns), "radius": dependence.radius}
    return recipe


def _describe_dependence(dependence: Dependence) -> str:
    columns = format_list(dependence.columns, MAX_LISTED_COLUMN_COUNT)
    subject = {
        "id": f"The rows of each {columns}",
        "attributes": f"Rows that are equal in {columns} are dependent. The rows of each group",
        "near duplicates": f"Many rows are near-duplicates in {columns}. The rows of each group",
    }[dependence.kind]
    return (
        f"{subject} ({dependence.group_count:,} of them) stay together in the split, so the "
        "metrics are those of unseen groups. split.group=false treats the rows as independent."
    )


def _describe_size_limits(
    table: Table, settings: SplitSettings, partitioning: Partitioning
) -> list[str]:
    """Return notes on the `settings` for which `table` or one of its classes is too small."""
    notes = []
    if settings.test and not partitioning.is_test.any():
        notes.append("The table is too small for a test set.")
    fold_count = sum(fit.validation_partition is not None for fit in partitioning.fits)
    if 0 < fold_count < settings.folds:
        notes.append(f"The table has enough rows for only {fold_count} cross-validation folds.")
    elif not fold_count and (settings.folds or settings.validation):
        notes.append("The table is too small for a validation set.")

    min_class_size = max(MIN_CLASS_SIZE, settings.folds)
    class_sizes = zip(table.classes, np.bincount(table.labels), strict=True)
    rare_classes = [f"{name} ({size})" for name, size in class_sizes if size < min_class_size]
    if rare_classes and (fold_count or settings.test):
        notes.append(
            "Rare classes are trained on, but have too few rows to evaluate: "
            f"{format_list(rare_classes)}."
        )
    return notes
