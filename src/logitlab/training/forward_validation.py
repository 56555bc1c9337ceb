"""Validate forward in time when a date has a trend, which makes a random split optimistic."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from logitlab.analysis.findings import Finding, FindingKind
from logitlab.data.split import Split
from logitlab.data.table import Table
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE
from logitlab.training.best_model import BestModel, ForwardValidation, TrainingFit, predict_rows
from logitlab.training.executor import TrialFailure
from logitlab.training.extrapolation import find_trends

MIN_LOSS_REDUCTION = 0.01  # the fraction of the training loss that a material trend saves
LATER_ROW_FRACTION = 0.2  # of the dated rows, which are held out after the cutoff
MIN_LATER_ROW_COUNT = 20  # with fewer, a finding replaces the forward metrics

# Fits the best trial's hyperparameters to the training rows of a split.
FitFunction = Callable[[Split], TrainingFit | TrialFailure]


def run_forward_validation(
    best_model: BestModel, table: Table, split: Split, fit_split: FitFunction
) -> BestModel:
    """Return `best_model` with `forward_*` metrics, from a fit on the earlier rows only.

    It is returned unchanged if no row is held out, the split is already by time, or no date has a
    material trend. It gets a finding if the forward fit is impossible or fails.
    """
    if best_model.partition == "training" or "split.time" in table.roles:
        return best_model
    date_feature = _find_trend_feature(best_model)
    if date_feature is None:
        return best_model

    cutoff_time, earlier_indices, later_indices = _split_by_date(table, split, date_feature)
    class_totals = np.bincount(table.labels[earlier_indices], table.sample_weight[earlier_indices])
    has_all_classes = np.count_nonzero(class_totals) >= len(table.classes)
    if len(later_indices) < MIN_LATER_ROW_COUNT or not has_all_classes:
        reason = "Too few rows are later, or a class appears only late."
        return _add_failure_finding(best_model, date_feature, reason)
    fit = fit_split(split.with_training_indices(earlier_indices))
    if isinstance(fit, TrialFailure):
        return _add_failure_finding(best_model, date_feature, fit.reason)

    predictions = predict_rows(fit.build_model(), table, later_indices)
    baseline_losses = predictions.compute_baseline_and_model_loss(class_totals)[0]
    metrics = predictions.compute_metrics()
    forward_validation = ForwardValidation(
        column=date_feature.name,
        cutoff_date=date_feature.format_value(cutoff_time),
        row_count=len(later_indices),
        metrics=metrics,
        baseline_loss=float(np.average(baseline_losses, weights=predictions.sample_weight)),
    )
    all_metrics = best_model.metrics | {f"forward_{name}": value for name, value in metrics.items()}
    return replace(best_model, metrics=all_metrics, forward_validation=forward_validation)


def _find_trend_feature(best_model: BestModel) -> Feature | None:
    """Return the date feature whose trend saves the most loss, if that is MIN_LOSS_REDUCTION."""
    if not any(feature.kind is DATE for feature in best_model.model.features):
        return None
    trends = find_trends(best_model.fitted_model, best_model.final_fit.select_trend_rows())
    loss_reductions = [trend.measure_loss_reduction() for trend in trends]
    if max(loss_reductions, default=0) < MIN_LOSS_REDUCTION:
        return None
    return trends[int(np.argmax(loss_reductions))].feature


def _split_by_date(
    table: Table, split: Split, date_feature: Feature
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the cutoff time, the non-test rows up to it, and the rows after it.

    The cutoff precedes the last date. Later rows from the group of an earlier row are excluded.
    """
    times = date_feature.encode_numeric(table.frame[date_feature.name]).unclipped_values
    quantile_time = float(np.nanquantile(times, 1 - LATER_ROW_FRACTION, method="lower"))
    penultimate_time = times[times < np.nanmax(times)].max()
    cutoff_time = min(quantile_time, penultimate_time)
    earlier_indices = split.non_test_indices[times[split.non_test_indices] <= cutoff_time]
    later_indices = np.flatnonzero(times > cutoff_time)
    if split.group_ids is not None:
        is_seen = np.isin(split.group_ids[later_indices], split.group_ids[earlier_indices])
        later_indices = later_indices[~is_seen]
    return cutoff_time, earlier_indices, later_indices


def _add_failure_finding(best_model: BestModel, date_feature: Feature, reason: str) -> BestModel:
    message = (
        f"The trend of {date_feature.name} matters, so the metrics may not hold on later rows, "
        f"and that could not be checked. {reason}"
    )
    finding = Finding(FindingKind.NO_FORWARD_VALIDATION, message)
    return replace(best_model, findings=[*best_model.findings, finding])
