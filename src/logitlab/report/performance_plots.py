"""Plot the ROC, precision-recall, calibration and cumulative gains curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from logitlab.metrics import Predictions
from logitlab.report.plotting import GRAY, create_axes, render_svg

MAX_POINT_COUNT = 150  # of a curve; bounds the size of the SVG
MAX_MULTICLASS_ROW_COUNT = 50_000  # each class sorts the rows, so more rows are subsampled
AXIS_MARGIN = 0.02  # as a fraction of the axis's range

POSITIVES_PER_CALIBRATION_BIN = 20  # sets the bin count, within the two limits below
MIN_CALIBRATION_BIN_COUNT = 2
MAX_CALIBRATION_BIN_COUNT = 10
MIN_CALIBRATION_BIN_ROW_COUNT = 3  # a smaller bin is not plotted


class PlotSeries(NamedTuple):
    """One class of some predictions, plotted one-vs-rest."""

    predictions: Predictions
    class_index: int
    color: str


class _Curves(NamedTuple):
    """The plotted points and the summary metrics of one series.

    Attributes:
        recalls: Starts at the origin, as `false_positive_rates` and `flagged_fractions` do.
        precisions: Has no value at the origin, so it aligns with `recalls[1:]`.
        predicted_rates: The mean predicted probability of each calibration bin.
        observed_rates: The class's rate in each calibration bin.
        top_decile_recall: The recall when 10% of the rows are flagged.
    """

    color: str
    recalls: np.ndarray
    false_positive_rates: np.ndarray
    flagged_fractions: np.ndarray
    precisions: np.ndarray
    predicted_rates: np.ndarray
    observed_rates: np.ndarray
    roc_auc: float
    average_precision: float
    top_decile_recall: float


def plot_performance_curves(series: Sequence[PlotSeries]) -> list[Markup]:
    """Return the four plots, or none if no series has both positive and negative rows."""
    all_curves = []
    for predictions, class_index, color in series:
        if len(series) > 2:
            stride = 1 + len(predictions.labels) // MAX_MULTICLASS_ROW_COUNT
            predictions = predictions[::stride]
        if curves := _compute_curves(predictions, class_index, color):
            all_curves.append(curves)
    if not all_curves:
        return []
    return [
        _plot_roc(all_curves),
        _plot_precision_recall(all_curves),
        _plot_calibration(all_curves),
        _plot_gains(all_curves),
    ]


def _compute_curves(predictions: Predictions, class_index: int, color: str) -> _Curves | None:
    curve = predictions.compute_threshold_curve(class_index)
    if not curve.has_both_classes:
        return None
    recalls = np.r_[0, curve.recall]
    false_positive_rates = np.r_[0, curve.false_positive_rate]
    flagged_fractions = np.r_[0, curve.flagged_fractions]
    # Space the points evenly in L1 arc length along the ROC curve, so a steep start keeps its own.
    arc_lengths = recalls + false_positive_rates
    target_lengths = np.linspace(0, arc_lengths[-1], MAX_POINT_COUNT)
    point_indices = np.unique(np.searchsorted(arc_lengths, target_lengths))
    predicted_rates, observed_rates = _compute_calibration_curve(predictions, class_index)
    return _Curves(
        color=color,
        recalls=recalls[point_indices],
        false_positive_rates=false_positive_rates[point_indices],
        flagged_fractions=flagged_fractions[point_indices],
        precisions=curve.precision[point_indices[1:] - 1],
        predicted_rates=predicted_rates,
        observed_rates=observed_rates,
        roc_auc=curve.roc_auc,
        average_precision=curve.average_precision,
        top_decile_recall=np.interp(0.1, flagged_fractions, recalls),
    )


def _compute_calibration_curve(
    predictions: Predictions, class_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's weighted mean predicted probability and weighted observed rate.

    The bins have equal sums of predicted probability, so each expects equally many positive rows.
    """
    probabilities = np.exp(predictions.log_probabilities[class_index])
    is_positive = predictions.labels == class_index
    bin_count = int(is_positive.sum()) // POSITIVES_PER_CALIBRATION_BIN
    bin_count = min(max(bin_count, MIN_CALIBRATION_BIN_COUNT), MAX_CALIBRATION_BIN_COUNT)

    sorted_probabilities = np.sort(probabilities)
    target_sums = np.arange(1, bin_count) / bin_count * sorted_probabilities.sum()
    edge_indices = np.searchsorted(np.cumsum(sorted_probabilities), target_sums)
    bin_indices = np.searchsorted(sorted_probabilities[edge_indices], probabilities)

    sample_weight = predictions.sample_weight
    is_plotted = np.bincount(bin_indices) >= MIN_CALIBRATION_BIN_ROW_COUNT
    bin_weights = np.bincount(bin_indices, sample_weight)[is_plotted]
    predicted_sums = np.bincount(bin_indices, sample_weight * probabilities)[is_plotted]
    observed_sums = np.bincount(bin_indices, sample_weight * is_positive)[is_plotted]
    return predicted_sums / bin_weights, observed_sums / bin_weights


def _create_rate_axes(title: str, x_label: str, y_label: str, max_rate: float = 1) -> Any:
    limits = (-AXIS_MARGIN * max_rate, (1 + AXIS_MARGIN) * max_rate)
    return create_axes(title=title, xlabel=x_label, ylabel=y_label, xlim=limits, ylim=limits)


def _plot_diagonal(axes: Any) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GRAY)


def _plot_roc(all_curves: Sequence[_Curves]) -> Markup:
    axes = _create_rate_axes("ROC curve", "false positive rate", "true positive rate (recall)")
    for curves in all_curves:
        axes.plot(curves.false_positive_rates, curves.recalls, color=curves.color)
    _plot_diagonal(axes)
    auc_range = _format_range([curves.roc_auc for curves in all_curves])
    return render_svg(axes, f"ROC curve. The ROC AUC is {auc_range}.")


def _plot_precision_recall(all_curves: Sequence[_Curves]) -> Markup:
    axes = _create_rate_axes("Precision-recall curve", "recall", "precision")
    for curves in all_curves:
        axes.plot(curves.recalls[1:], curves.precisions, color=curves.color)
    precision_range = _format_range([curves.average_precision for curves in all_curves])
    return render_svg(axes, f"Precision-recall curve. The average precision is {precision_range}.")


def _plot_calibration(all_curves: Sequence[_Curves]) -> Markup:
    predicted_rates = np.concatenate([curves.predicted_rates for curves in all_curves])
    observed_rates = np.concatenate([curves.observed_rates for curves in all_curves])
    # End the axes just above the highest rate, so that a rare class fills the plot too.
    highest_rate = np.maximum(predicted_rates, observed_rates).max(initial=0)
    max_rate = min(1, 1.1 * highest_rate) or 1
    axes = _create_rate_axes(
        "Calibration curve", "mean predicted probability", "observed rate", max_rate
    )
    for curves in all_curves:
        axes.plot(curves.predicted_rates, curves.observed_rates, ".-", color=curves.color)
    _plot_diagonal(axes)
    max_error = np.abs(predicted_rates - observed_rates).max(initial=0)
    return render_svg(axes, f"Calibration curve. The maximum calibration error is {max_error:.2f}.")


def _plot_gains(all_curves: Sequence[_Curves]) -> Markup:
    axes = _create_rate_axes("Cumulative gains", "fraction of rows flagged", "recall")
    for curves in all_curves:
        axes.plot(curves.flagged_fractions, curves.recalls, color=curves.color)
    _plot_diagonal(axes)
    recall_range = _format_range([curves.top_decile_recall for curves in all_curves])
    return render_svg(axes, f"Cumulative gains. The recall in the top decile is {recall_range}.")


def _format_range(values: Sequence[float]) -> str:
    low = f"{min(values):.2f}"
    high = f"{max(values):.2f}"
    return low if low == high else f"{low} to {high}"
