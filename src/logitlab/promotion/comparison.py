"""Align the champion with a candidate's table: its columns, classes, unseen rows and predictions.

The promotion rules in `rules.py` read these values. The expensive ones are computed on first use.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.data.column_settings import REASON_NOT_IN_FEATURES
from logitlab.data.column_summary import REASON_CONSTANT, REASON_EMPTY
from logitlab.data.identifiers import REASON_ROW_COUNTER
from logitlab.data.labels import match_classes
from logitlab.data.split import Split, compute_split_positions, compute_test_mask, is_grouped
from logitlab.data.table import Table
from logitlab.metadata import BaselineComparison, ModelMetadata
from logitlab.metrics import Predictions
from logitlab.prediction.training_table import matches_training_digest, parse_table_for_model
from logitlab.runtime.model import Model, compute_log_probabilities
from logitlab.runtime.normalization import find_columns

MIN_COMPARISON_ROW_COUNT = 20  # unseen test rows that a comparison on changed data needs
MAX_SAMPLE_ROW_COUNT = 20_000  # rows that stand in for the whole table
DECISION_THRESHOLD_TOLERANCE = 1e-9  # closer decision thresholds are equal
ROW_LOSS_TOLERANCE = 1e-4  # models whose row losses are this close have the same probabilities
# These metrics are not comparable between models with different positive classes.
POSITIVE_CLASS_METRICS = ("precision", "recall", "average_precision")
# Exclusion reasons of a column that has lost its values, possibly by accident.
LOST_VALUES_REASONS = (REASON_EMPTY, REASON_CONSTANT, REASON_ROW_COUNTER)


@dataclass(frozen=True)
class Candidate:
    """A new version, as the promotion rules compare it with the champion.

    `metrics`, `baseline_comparison`, `predictions` and `predict_rows` come from the evaluated
    model, which was fitted without the test rows.

    Attributes:
        model: The model to register.
        training_row_count: The number of distinct rows of `table` that `model` was fitted on.
        partition: `test`, `validation` or `training`: the partition of `row_indices`.
        predictions: The predictions for `row_indices`.
        predict_rows: Returns the predictions for any row indices of `table`.
        selection_metric: The metric named by `select.metric`, without its prefix.
        monotonic_directions: `up` or `down` for each column in `features.monotone`.
    """

    model: Model
    table: Table
    split: Split
    training_row_count: int
    metrics: dict[str, float]
    baseline_comparison: BaselineComparison | None
    suspected_leaks: Sequence[str]
    partition: str
    row_indices: np.ndarray
    predictions: Predictions
    predict_rows: Callable[[np.ndarray], Predictions]
    selection_metric: str
    monotonic_directions: Mapping[str, str]


class ChampionComparison:
    """A candidate and the champion, on the candidate's table. Row indices refer to that table.

    Attributes:
        resolved_columns: The table's name for each input of the champion that the table has.
        unused_columns: The champion's inputs that the table lacks or the candidate excludes.
        removed_columns: The `unused_columns` that the champion is evaluated without.
        class_indices: The table's index of each class of the champion, or `len(table.classes)`.
        removed_classes: The champion's classes that the table lacks.
        has_added_classes: Whether the table has a class that the champion lacks.
        evaluated_champion: The champion's fit without its test rows, less `removed_columns`.
    """

    def __init__(self, candidate: Candidate, champion: Model, evaluated_champion: Model) -> None:
        self.candidate = candidate
        self.table = candidate.table
        self.split = candidate.split
        self.champion = champion
        self.champion_metadata = ModelMetadata.from_model(champion)

        input_names = [feature.name for feature in champion.input_features]
        self.resolved_columns = find_columns(input_names, self.table.columns)
        self.unused_columns = [name for name in input_names if self._get_exclusion_reason(name)]
        self.removed_columns = [name for name in self.unused_columns if self._is_removed(name)]
        self.evaluated_champion = _remove_columns(evaluated_champion, self.removed_columns)

        class_count = len(self.table.classes)
        self.class_indices = match_classes(champion.classes, self.table.classes)
        self.removed_classes = [
            label
            for label, class_index in zip(champion.classes, self.class_indices, strict=True)
            if class_index == class_count
        ]
        self.has_added_classes = not set(range(class_count)) <= set(self.class_indices.tolist())

    # Columns, classes and metrics

    def _get_exclusion_reason(self, name: str) -> str | None:
        if name not in self.resolved_columns:
            return "deleted"
        return self.table.columns[self.resolved_columns[name]].exclusion_reason

    def _is_removed(self, name: str) -> bool:
        """Return whether the unused column `name` was removed deliberately.

        A column that is only missing from `dataset.features` may be an experiment, so the champion
        keeps it unless it is a suspected leak. It also keeps a column that has lost its values.
        """
        exclusion_reason = self._get_exclusion_reason(name)
        if exclusion_reason == REASON_NOT_IN_FEATURES:
            return name in self.champion_metadata.suspected_leaks
        return exclusion_reason not in LOST_VALUES_REASONS

    @property
    def has_replaced_classes(self) -> bool:
        return bool(self.removed_classes) and self.has_added_classes

    @property
    def has_same_positive_class(self) -> bool:
        return bool(self.class_indices[self.champion.positive_index] == self.table.positive_index)

    @property
    def has_different_decision_rule(self) -> bool:
        """Whether two binary models differ in their positive class or threshold."""
        if len(self.table.classes) != 2:
            return False
        threshold_difference = abs(self.champion.threshold - self.candidate.model.threshold)
        has_same_threshold = threshold_difference < DECISION_THRESHOLD_TOLERANCE
        return not (self.has_same_positive_class and has_same_threshold)

    @property
    def metric_name(self) -> str:
        """The selection metric, or `loss` if that is not comparable between the two models."""
        name = self.candidate.selection_metric
        if name in POSITIVE_CLASS_METRICS and not self.has_same_positive_class:
            return "loss"
        return name

    # The champion's data and split

    @cached_property
    def champion_table(self) -> Table:
        """The candidate's table, parsed with the champion's column types."""
        return parse_table_for_model(self.table, self.champion)

    @property
    def is_champion_training_table(self) -> bool:
        return matches_training_digest(self.champion_table, self.champion_metadata)

    @cached_property
    def has_same_data_and_split(self) -> bool:
        candidate_metadata = ModelMetadata.from_model(self.candidate.model)
        if self.champion_metadata.comparison_key != candidate_metadata.comparison_key:
            return False
        recipe = self.champion_metadata.split_recipe
        if recipe == self.split.recipe:
            return True
        if recipe["unit"] != self.split.recipe["unit"]:
            return False
        return np.array_equal(np.flatnonzero(self._champion_test_mask), self.split.test_indices)

    @cached_property
    def _champion_test_mask(self) -> np.ndarray:
        return compute_test_mask(self.champion_table, self.champion_metadata.split_recipe)

    @cached_property
    def comparison_indices(self) -> np.ndarray:
        """The test rows to compare on: `unseen_group_row_indices`, if there are enough.

        Otherwise the champion may have been trained on other rows of their groups.
        """
        if len(self.unseen_group_row_indices) >= MIN_COMPARISON_ROW_COUNT:
            return self.unseen_group_row_indices
        return self._unseen_row_indices

    @cached_property
    def _unseen_row_indices(self) -> np.ndarray:
        """The test rows of both splits, except in champion groups that the candidate trained on."""
        test_indices = self.split.test_indices
        row_indices = test_indices[self._champion_test_mask[test_indices]]
        recipe = self.champion_metadata.split_recipe
        if not is_grouped(recipe):
            return row_indices
        # The rows of one group share a split position.
        positions = compute_split_positions(self.champion_table, recipe)
        if positions is None:
            return row_indices
        is_seen = np.isin(positions[row_indices], positions[self.split.non_test_indices])
        return row_indices[~is_seen]

    @cached_property
    def unseen_group_row_indices(self) -> np.ndarray:
        """The test rows from groups that neither model was trained on."""
        row_indices = self._unseen_row_indices
        group_ids = self.split.group_ids
        if group_ids is None or "time" in self.champion_metadata.split_recipe:
            return row_indices
        is_seen = np.isin(group_ids[row_indices], group_ids[~self._champion_test_mask])
        return row_indices[~is_seen]

    # The champion's predictions

    @cached_property
    def champion_baseline_comparison(self) -> BaselineComparison | None:
        """The champion's recorded loss against the baseline, on its own held-out rows."""
        class_priors = np.bincount(self.table.labels) / len(self.table.labels)
        return self.champion_metadata.get_baseline_comparison(class_priors)

    def predict_with_champion(self, row_indices: np.ndarray) -> Predictions:
        """Return the predictions of `evaluated_champion` over the table's classes.

        They are renormalized without `removed_classes`. A class that the champion lacks gets the
        probability `1 / (champion's row count + 1)`.
        """
        table = self.table
        model = self.evaluated_champion
        class_count = len(table.classes)
        log_probabilities = np.full(
            (class_count, len(row_indices)), -np.log(self.champion_metadata.row_count + 1)
        )
        is_in_table = self.class_indices < class_count
        if is_in_table.any():
            unnormalized = model.predict_log_probabilities(
                self.champion_table.frame.iloc[row_indices], {}
            )[is_in_table]
            table_indices = self.class_indices[is_in_table]
            log_probabilities[table_indices] = compute_log_probabilities(unnormalized, "softmax")
        threshold = model.threshold if self.has_same_positive_class else 1 - model.threshold
        return Predictions(
            log_probabilities,
            table.labels[row_indices],
            table.sample_weight[row_indices],
            table.positive_index,
            threshold,
        )

    @property
    def _sample_indices(self) -> np.ndarray:
        hash_order = self.split.hash_order
        return hash_order[:: 1 + len(hash_order) // MAX_SAMPLE_ROW_COUNT]

    @cached_property
    def champion_sample_losses(self) -> tuple[float, float]:
        """The champion's loss and the baseline loss, on a sample of the table."""
        predictions = self.predict_with_champion(self._sample_indices)
        is_balanced = self.champion_metadata.config["model"]["class_weight"] == "balanced"
        class_totals = np.bincount(self.table.labels, self.table.sample_weight)
        row_losses = predictions.compute_baseline_and_model_loss(class_totals, is_balanced)
        baseline_loss, loss = np.average(row_losses, axis=1, weights=predictions.sample_weight)
        return float(loss), float(baseline_loss)

    def has_same_probabilities(self) -> bool:
        """Return whether both evaluated models have the same row losses on a sample."""
        candidate_losses = self.candidate.predict_rows(self._sample_indices).row_losses
        champion_losses = self.predict_with_champion(self._sample_indices).row_losses
        return np.allclose(candidate_losses, champion_losses, atol=ROW_LOSS_TOLERANCE)


def _remove_columns(model: Model, column_names: Sequence[str]) -> Model:
    """Return `model` with every effect and grid that uses `column_names` fixed at its mean."""
    derived_names = [
        feature.name
        for feature in model.features
        if not set(feature.source_columns).isdisjoint(column_names)
    ]
    removed_names = {*column_names, *derived_names}
    effect_means = [
        effect.mean_logits for effect in model.effects if effect.feature.name in removed_names
    ]
    grid_means = [
        grid.mean_logits for grid in model.grids if not removed_names.isdisjoint(grid.columns)
    ]
    return replace(
        model,
        intercept=model.intercept + sum(effect_means) + sum(grid_means),
        grids=[grid for grid in model.grids if removed_names.isdisjoint(grid.columns)],
        effects=[effect for effect in model.effects if effect.feature.name not in removed_names],
    )
