"""Build the model of the best trial, and evaluate it on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.analysis import findings
from logitlab.analysis.assessment import Assessment
from logitlab.analysis.findings import Finding
from logitlab.analysis.joint_leakage import JointLeak, find_joint_leak
from logitlab.analysis.monotonicity import find_opposed_constraints
from logitlab.config.schema import Config
from logitlab.data.table import Table
from logitlab.design.purification import build_purified_effects
from logitlab.explain.importance import FeatureImportance, compute_feature_importance
from logitlab.explain.sampling import WeightedSample, sample_row_indices
from logitlab.metadata import BaselineComparison
from logitlab.metrics import Predictions, compute_z_score, to_frequency_weights
from logitlab.runtime.grids import Grid
from logitlab.runtime.kinds import DATE
from logitlab.runtime.model import Model
from logitlab.solver.result import FitResult, FoldPredictor
from logitlab.training.extrapolation import LabeledRows, extrapolate_trends
from logitlab.training.plan import PreparedData, PreparedTrial, TrialResult
from logitlab.training.pruning import prune_levels

MAX_TREND_ROW_COUNT = 100_000  # training rows on which trends are measured


class ForwardValidation(NamedTuple):
    """The metrics, on `row_count` later rows, of a fit on the rows up to `cutoff_date`.

    `column` is the date column that orders the rows.
    """

    column: str
    cutoff_date: str
    row_count: int
    metrics: dict[str, float]
    baseline_loss: float


class TrainingFit(NamedTuple):
    """A fit result with its data. `is_balanced` means that it used balanced class weights."""

    data: PreparedData
    fit_result: FitResult
    is_balanced: bool = False

    @property
    def training_indices(self) -> np.ndarray:
        """The indices of the training rows in the table, in the row order of the design."""
        split = self.data.split
        return split.non_test_indices[: split.training_row_count]

    @property
    def grids(self) -> Sequence[Grid]:
        return self.fit_result.grids[0] if self.fit_result.grids else ()

    @property
    def unused_text_columns(self) -> list[str]:
        """The text columns that the fit left out. Empty if the model would have no other term."""
        design = self.data.design
        coefficients = self.fit_result.coefficients[0]
        used_names = {
            block.feature.name
            for block in design.text_blocks
            if block.min_relative_improvement is None or coefficients[:, block.term_slice].any()
        }
        has_non_text_terms = design.first_token_index > 1  # term 0 is the intercept
        if not (used_names or has_non_text_terms):
            return []
        return [
            feature.name
            for feature in self.data.table.features
            if feature.kind.is_tokenized and feature.name not in used_names
        ]

    def sample_training_rows(self, model: Model) -> WeightedSample:
        table = self.data.table
        row_indices = sample_row_indices(model, self.training_indices)
        return WeightedSample(table.frame.iloc[row_indices], table.sample_weight[row_indices])

    def select_trend_rows(self) -> LabeledRows:
        """Return up to MAX_TREND_ROW_COUNT training rows, weighted as they were in the fit."""
        design = self.data.design
        row_count = design.training_row_count
        stride = 1 + len(self.training_indices) // MAX_TREND_ROW_COUNT
        sample_weight = to_frequency_weights(design.sample_weight[:row_count])[::stride]
        labels = design.labels[:row_count:stride]
        if self.is_balanced:
            class_totals = np.bincount(labels, sample_weight)
            total_weight = sample_weight.sum()
            sample_weight = sample_weight * total_weight / design.class_count / class_totals[labels]
        frame = self.data.table.frame.iloc[self.training_indices[::stride]]
        return LabeledRows(frame, labels, sample_weight)

    def build_model(self) -> Model:
        """Return the model to evaluate and save. It equals the fit within the training dates."""
        model = self.build_fitted_model()
        if any(feature.kind is DATE for feature in model.features):
            model = extrapolate_trends(model, self.select_trend_rows())
        return prune_levels(model)

    def build_fitted_model(self) -> Model:
        """Return the model with the terms of the design, before extrapolation and pruning."""
        table = self.data.table
        input_columns = table.input_columns
        unused_columns = self.unused_text_columns
        intercept, effects, grids = build_purified_effects(
            self.data.design, self.fit_result.coefficients[0], self.grids
        )
        return Model(
            target=table.target,
            classes=table.classes,
            link=self.fit_result.link,
            positive_index=table.positive_index,
            threshold=self.fit_result.threshold,
            training_columns=[
                name for name in table.frame if name == table.target or name in input_columns
            ],
            intercept=intercept,
            effects=[effect for effect in effects if effect.feature.name not in unused_columns],
            grids=grids,
        )


@dataclass(frozen=True)
class BestModel:
    """The best trial with its evaluation, and the model to register.

    Attributes:
        fit_result: The trial's fit, which excluded the test rows.
        evaluated_model: The model of `fit_result`, which `metrics` and `predictions` describe.
        baseline_comparison: Its loss against the baseline on all held-out rows, if there are any.
        partition: `test`, `validation` or `training`: the first of these that has rows.
        row_indices: The table's rows in `partition`, in ascending order.
        predictions: The predictions for `row_indices`.
        final_fit: The refit with the test rows if there is one, and otherwise the trial's fit.
        model: The model of `final_fit`, which is the one to register.
        suspected_leaks: The columns that look like target leakage, alone or jointly.
    """

    trial: PreparedTrial
    fit_result: FitResult
    evaluated_model: Model
    metrics: dict[str, float]
    baseline_comparison: BaselineComparison | None
    partition: str
    row_indices: np.ndarray
    predictions: Predictions
    findings: list[Finding]
    final_fit: TrainingFit
    model: Model
    suspected_leaks: Sequence[str] = ()
    forward_validation: ForwardValidation | None = None

    @property
    def alpha(self) -> float:
        return self.fit_result.selection_stats.alpha

    @property
    def is_refitted(self) -> bool:
        return self.final_fit.fit_result is not self.fit_result

    @cached_property
    def fitted_model(self) -> Model:
        """`model` with the terms of its design, for the coefficient table."""
        return self.final_fit.build_fitted_model()

    @cached_property
    def assessment(self) -> Assessment:
        group_ids = self.trial.data.split.get_group_ids(self.row_indices)
        miss_cost = self.trial.config.model.miss_cost
        return Assessment(list(self.model.classes), self.predictions, group_ids, miss_cost)

    def compute_importance(self) -> FeatureImportance:
        """Compute the feature importance of `model` over its training rows."""
        design = self.final_fit.data.design
        token_occurrences = {}
        for block in design.text_blocks:
            matrix = block.select_rows(slice(design.training_row_count)).matrix
            token_occurrences[block.feature.name] = (matrix.indices, matrix.data)
        sample = self.final_fit.sample_training_rows(self.model)
        return compute_feature_importance(self.model, sample, token_occurrences)

    def build_row_predictions(self) -> pd.DataFrame:
        """Return `predictions` as the columns `row`, `truth`, `prediction`, `correct` and `p_*`."""
        labels = self.predictions.labels
        frame = self.evaluated_model.build_prediction_frame(
            self.predictions.log_probabilities, pd.RangeIndex(len(self.row_indices))
        )
        frame.insert(0, "row", self.trial.data.table.frame.index[self.row_indices])
        frame.insert(1, "truth", pd.Series(self.model.classes).array.take(labels))
        frame.insert(3, "correct", labels == self.predictions.predicted_labels)
        return frame

    def build_file_predictions(self) -> pd.DataFrame:
        """Return `build_row_predictions()` plus a row for each duplicate, in file order."""
        frame = self.build_row_predictions()
        duplicates = self.trial.data.table.duplicates
        is_evaluated = np.isin(duplicates.original_indices, self.row_indices)
        frame_indices = np.searchsorted(self.row_indices, duplicates.original_indices[is_evaluated])
        duplicate_rows = frame.iloc[frame_indices].assign(row=duplicates.row_numbers[is_evaluated])
        return pd.concat([frame, duplicate_rows]).sort_values("row")


class _PartitionPredictions(NamedTuple):
    """The predictions for one partition of a table, whose `row_indices` are ascending."""

    partition: str
    row_indices: np.ndarray
    predictions: Predictions


def predict_rows(model: Model, table: Table, row_indices: np.ndarray) -> Predictions:
    """Return the predictions from the values in `table`, whose classes must be those of `model`."""
    log_probabilities = model.predict_log_probabilities(table.frame.iloc[row_indices], {})
    return Predictions(
        log_probabilities,
        table.labels[row_indices],
        table.sample_weight[row_indices],
        model.positive_index,
        model.threshold,
    )


def finalize_best_trial(
    best_result: TrialResult, all_results: Sequence[TrialResult] = ()
) -> BestModel:
    """Build and evaluate the best trial's model. Failures in `all_results` become a finding."""
    trial = best_result.trial
    fit_result = best_result.fit_result
    assert fit_result, "a trial that is not dominated keeps its fit_result"
    data = trial.data
    fit = TrainingFit(data, fit_result, trial.config.model.class_weight == "balanced")
    model = fit.build_model()

    held_out_partitions, baseline_comparison = _evaluate_held_out_rows(model, fit)
    if held_out_partitions:
        joint_leak = _find_new_leak(model, fit, held_out_partitions[0].predictions)
        partition, row_indices, predictions = held_out_partitions[-1]
    else:
        joint_leak = None
        partition = "training"
        row_indices = np.sort(data.split.non_test_indices)
        predictions = predict_rows(model, data.table, row_indices)

    metrics = dict(fit_result.metrics)
    if partition == "test":
        metrics |= {f"test_{name}": value for name, value in predictions.compute_metrics().items()}
    joint_leak_columns = joint_leak.columns if joint_leak else ()
    return BestModel(
        trial=trial,
        fit_result=fit_result,
        evaluated_model=model,
        metrics=metrics,
        baseline_comparison=baseline_comparison,
        partition=partition,
        row_indices=row_indices,
        predictions=predictions,
        findings=_collect_findings(
            model, fit, trial.config, baseline_comparison, joint_leak, all_results
        ),
        final_fit=fit,
        model=model,
        suspected_leaks=list(dict.fromkeys([*data.suspected_leaks, *joint_leak_columns])),
    )


def _evaluate_held_out_rows(
    model: Model, fit: TrainingFit
) -> tuple[list[_PartitionPredictions], BaselineComparison | None]:
    """Predict the validation rows out of fold, and the test rows with `model`.

    Returns:
        Those of the two partitions that exist, in that order, and the comparison of the model
        with the baseline over the rows of both.
    """
    table = fit.data.table
    split = fit.data.split
    design = fit.data.design
    partitions = []
    loss_tables = []  # (row indices, baseline losses, model losses) of each partition

    predictor = FoldPredictor(design, model.link, table.positive_index)
    out_of_fold = predictor.predict_out_of_fold(
        fit.fit_result.coefficients, model.threshold, fit.fit_result.grids
    )
    if out_of_fold:
        row_indices = split.non_test_indices[predictor.validation_slice]
        table_order = np.argsort(row_indices)
        partitions.append(
            _PartitionPredictions("validation", row_indices[table_order], out_of_fold[table_order])
        )
        baseline_losses, losses = predictor.compare_with_baseline(out_of_fold, fit.is_balanced)
        loss_tables.append((row_indices, baseline_losses, losses))
    if len(split.test_indices):
        test_predictions = predict_rows(model, table, split.test_indices)
        partitions.append(_PartitionPredictions("test", split.test_indices, test_predictions))
        baseline_losses, losses = test_predictions.compute_baseline_and_model_loss(
            design.class_priors[0], fit.is_balanced
        )
        loss_tables.append((split.test_indices, baseline_losses, losses))
    if not partitions:
        return [], None

    row_indices, baseline_losses, losses = map(np.concatenate, zip(*loss_tables, strict=True))
    sample_weight = table.sample_weight[row_indices]
    mean_losses = np.average([losses, baseline_losses], axis=1, weights=sample_weight)
    loss, baseline_loss = mean_losses.tolist()
    group_ids = split.get_group_ids(row_indices)
    z_score = compute_z_score(baseline_losses - losses, sample_weight, group_ids)
    return partitions, BaselineComparison(len(row_indices), loss, baseline_loss, z_score)


def _find_new_leak(
    model: Model, fit: TrainingFit, held_out_predictions: Predictions
) -> JointLeak | None:
    """Return a joint leak, unless each of its columns is already suspected individually."""
    table = fit.data.table
    leak = find_joint_leak(
        model, held_out_predictions, table.frame, table.labels, fit.training_indices
    )
    if not leak:
        return None
    suspected_columns = set(fit.data.suspected_leaks)
    for name in fit.data.suspected_leaks:
        suspected_columns.update(table.get_feature(name).source_columns)
    return None if suspected_columns.issuperset(leak.columns) else leak


def _collect_findings(
    model: Model,
    fit: TrainingFit,
    config: Config,
    baseline_comparison: BaselineComparison | None,
    joint_leak: JointLeak | None,
    all_results: Sequence[TrialResult],
) -> list[Finding]:
    """Return the findings about the table, the sweep and the fit, in display order."""
    data = fit.data
    all_findings: list[Finding] = []
    if baseline_comparison:
        all_findings += findings.report_no_improvement(
            baseline_comparison.loss,
            baseline_comparison.baseline_loss,
            baseline_comparison.improvement_z_score,
        )
    failure_reasons = {
        result.trial.run_name: result.failure_reason
        for result in all_results
        if result.failure_reason
    }
    all_findings += findings.report_failed_trials(failure_reasons, len(all_results))
    all_findings += data.findings
    all_findings += _check_monotonic_directions(model, fit, config)
    if joint_leak:
        leaked_class = data.table.classes[joint_leak.class_index]
        all_findings.append(findings.report_joint_leak(joint_leak, leaked_class))
    all_findings += findings.report_unused_text_columns(fit.unused_text_columns)
    has_several_folds = len(data.split.fits) > 2  # the first fit is on all the training rows
    fold_metric_values = fit.fit_result.fold_metric_values if has_several_folds else ()
    all_findings += findings.report_unstable_folds(fold_metric_values, config.select.metric_name)
    all_findings += findings.report_nonconvergence(fit.fit_result.notes)
    if config.model.class_weight:
        all_findings.append(findings.CLASS_WEIGHTS_FINDING)
    return all_findings


def _check_monotonic_directions(model: Model, fit: TrainingFit, config: Config) -> list[Finding]:
    """Return findings for the constraints in `features.monotone` that the data contradicts."""
    directions = dict(config.features.monotone or ())
    if not directions:
        return []
    opposed_names = find_opposed_constraints(model, directions, *fit.select_trend_rows())
    opposed_directions = {name: directions[name] for name in opposed_names}
    positive_class = model.classes[model.positive_index]
    return findings.report_opposed_constraints(opposed_directions, positive_class)
