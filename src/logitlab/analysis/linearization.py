"""Classification metrics with their derivatives with respect to each row's sample weight.

These derivatives are the empirical influence function, from which `confidence_intervals` computes
standard errors. In the ranking metrics, which are one-vs-rest, "positive" means the class whose
curve is evaluated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from logitlab.metrics import (
    MAX_ROW_LOSS,
    Predictions,
    ThresholdCurve,
    compute_effective_sample_size,
    compute_per_class_metrics,
    compute_safe_ratio,
)

# The KS statistic is a maximum, so it is biased upward, and its location is known only to about
# n^(-1/3) for n rows in the smaller class. The mean over such a window is nearly unbiased.
KS_WINDOW_SCALE = 0.7  # the window's half-width, in units of (1 - KS) * n^(-1/3)
KS_WINDOW_POINT_COUNT = 21  # the points at which the difference is averaged
KS_BIAS_CORRECTION = 0.25  # subtracted from the mean difference, in units of 1 / n

MIN_EXPECTED_RATE = 1e-12  # at or below this, observed / expected is undefined

# Newton's method for the calibration slope. Step sizes are in the maximum norm.
MAX_NEWTON_ITERATIONS = 100  # including step halvings
MAX_NEWTON_STEP_SIZE = 10  # a nearly singular Hessian gives arbitrarily long steps
NEWTON_STEP_TOLERANCE = 1e-5  # a shorter step means convergence
RELATIVE_LOSS_TOLERANCE = 1e-12  # a smaller increase in the loss is rounding error


@dataclass(frozen=True)
class LinearizedMetric:
    """A metric's value and its first-order dependence on the sample weights.

    Attributes:
        derivatives: Shape `(row_count,)`: d value / d sample_weight.
        upper_bound: If set, the metric lies in [0, upper_bound].
        effective_row_count: The number of rows that a bounded metric is based on.
        debiased_value: For a metric that is a maximum, an estimate without the selection bias.
        extra_variance: Sampling variance that `derivatives` do not capture.
    """

    value: float
    derivatives: np.ndarray
    upper_bound: float | None = None
    effective_row_count: float = 0
    debiased_value: float | None = None
    extra_variance: float = 0


type NamedMetrics = Iterator[tuple[str, LinearizedMetric]]


def linearize_metrics(predictions: Predictions) -> NamedMetrics:
    """Yield the name and the linearization of each metric that is defined on these rows."""
    yield "loss", linearize_mean(predictions.row_losses, predictions.sample_weight)
    yield "brier", _linearize_brier_score(predictions)
    yield from _linearize_confusion_metrics(predictions)
    yield from _linearize_ranking_metrics(predictions)
    yield from _linearize_calibration_metrics(predictions)


def linearize_mean(
    values: np.ndarray, sample_weight: np.ndarray, upper_bound: float | None = None
) -> LinearizedMetric:
    """Linearize the weighted mean of `values`. Its derivatives are (values - mean) / sum(w)."""
    total_weight = sample_weight.sum()
    mean = values @ sample_weight / total_weight
    derivatives = (values - mean) / total_weight
    effective_row_count = compute_effective_sample_size(sample_weight)
    return LinearizedMetric(float(mean), derivatives, upper_bound, effective_row_count)


def _linearize_brier_score(predictions: Predictions) -> LinearizedMetric:
    """Linearize the mean of |p - onehot(label)|^2.

    For two classes it is halved, which gives the squared error of the positive class's probability.
    """
    probabilities = np.exp(predictions.log_probabilities)
    class_count, row_count = probabilities.shape
    true_class_probabilities = probabilities[predictions.labels, np.arange(row_count)]
    squared_norms = np.einsum("kr,kr->r", probabilities, probabilities)
    squared_errors = np.maximum(squared_norms - 2 * true_class_probabilities + 1, 0)
    if class_count == 2:
        squared_errors /= 2
    return linearize_mean(squared_errors, predictions.sample_weight)


def _linearize_confusion_metrics(predictions: Predictions) -> NamedMetrics:
    """Yield accuracy, balanced accuracy, precision, recall and F1.

    For a class with weight C of correct, A of actual and P of predicted rows, precision is C / P,
    recall is C / A, and F1 is 2C / (A + P).
    """
    labels = predictions.labels
    predicted_labels = predictions.predicted_labels
    is_correct = labels == predicted_labels
    confusion = predictions.compute_confusion_matrix()
    per_class_metrics = compute_per_class_metrics(confusion)
    actual_totals = confusion.sum(axis=1)
    predicted_totals = confusion.sum(axis=0)
    rows_per_weight = compute_effective_sample_size(predictions.sample_weight) / actual_totals.sum()

    def linearize_macro_average(
        name: str, is_averaged: np.ndarray, denominators: np.ndarray, *label_arrays: np.ndarray
    ) -> LinearizedMetric:
        """Linearize the mean of the per-class metric `name` over the classes in `is_averaged`.

        Each of `label_arrays` assigns every row to a class whose denominator counts that row.
        """
        class_values = per_class_metrics[name]
        class_scales = compute_safe_ratio(is_averaged / is_averaged.sum(), denominators)
        derivatives = sum(
            class_scales[class_indices] * (is_correct - class_values[class_indices])
            for class_indices in label_arrays
        )
        row_counts = denominators[is_averaged] * rows_per_weight / len(label_arrays)
        extra_variance = 0.0
        if len(row_counts) > 1:
            # A small class that is all correct or all wrong has zero derivatives, but is uncertain.
            extra_variance = float(np.mean(1 / (2 * row_counts + 2) ** 2) / len(row_counts))
        return LinearizedMetric(
            value=float(class_values[is_averaged].mean()),
            derivatives=np.asarray(derivatives),
            upper_bound=1,
            effective_row_count=row_counts.sum(),
            extra_variance=extra_variance,
        )

    combined_totals = actual_totals + predicted_totals
    is_present = combined_totals > 0
    # Precision and recall are those of the positive class, or macro averages for more classes.
    is_reported = np.arange(2) == predictions.positive_index if len(confusion) == 2 else is_present

    yield "accuracy", linearize_mean(is_correct, predictions.sample_weight, upper_bound=1)
    yield (
        "balanced_accuracy",
        linearize_macro_average("recall", actual_totals > 0, actual_totals, labels),
    )
    if predicted_totals[is_reported].any():
        yield (
            "precision",
            linearize_macro_average("precision", is_reported, predicted_totals, predicted_labels),
        )
    if actual_totals[is_reported].any():
        yield "recall", linearize_macro_average("recall", is_reported, actual_totals, labels)
    yield "f1", linearize_macro_average("f1", is_present, combined_totals, labels, predicted_labels)


def _linearize_ranking_metrics(predictions: Predictions) -> NamedMetrics:
    """Yield ROC AUC, average precision and KS, averaged over the classes that have a curve."""
    means: dict[str, LinearizedMetric] = {}
    curve_count = 0
    for class_index in predictions.curve_class_indices:
        curve = predictions.compute_threshold_curve(class_index)
        if not curve.has_both_classes:
            continue
        curve_count += 1
        curve_metrics = _linearize_curve_metrics(curve, predictions.labels == class_index)
        for name, metric in curve_metrics.items():
            if name in means:
                means[name] = _update_running_mean(means[name], metric, curve_count)
            else:
                means[name] = metric
    yield from means.items()


def _update_running_mean(
    mean: LinearizedMetric, metric: LinearizedMetric, count: int
) -> LinearizedMetric:
    """Return the mean of `count` metrics in [0, 1], from the last and the `mean` of the others."""
    fraction = 1 / count

    def interpolate[T: (float, np.ndarray)](start: T, end: T) -> T:
        return start + fraction * (end - start)

    debiased_value = None
    if mean.debiased_value is not None and metric.debiased_value is not None:
        debiased_value = interpolate(mean.debiased_value, metric.debiased_value)
    return LinearizedMetric(
        value=interpolate(mean.value, metric.value),
        derivatives=interpolate(mean.derivatives, metric.derivatives),
        upper_bound=1,
        effective_row_count=mean.effective_row_count + metric.effective_row_count,
        debiased_value=debiased_value,
    )


class _CurveMetric(NamedTuple):
    """A ranking metric, with the derivative of a negative and of a positive row at each point."""

    value: float
    negative_derivatives: np.ndarray
    positive_derivatives: np.ndarray


def _linearize_curve_metrics(
    curve: ThresholdCurve, is_positive: np.ndarray
) -> dict[str, LinearizedMetric]:
    """Linearize the metrics of one curve. `is_positive` has shape `(row_count,)`."""
    positive_count = int(is_positive.sum())
    minority_count = min(positive_count, len(is_positive) - positive_count)
    # Each row's point on the curve, as an index into [negative_derivatives, positive_derivatives].
    lookup_indices = np.empty(len(is_positive), np.intp)
    lookup_indices[curve.sort_indices] = np.cumsum(curve.is_last_tie) - curve.is_last_tie
    lookup_indices[is_positive] += len(curve.true_positives)

    def expand_to_rows(metric: _CurveMetric) -> LinearizedMetric:
        derivatives = np.append(metric.negative_derivatives, metric.positive_derivatives)
        return LinearizedMetric(metric.value, derivatives[lookup_indices], 1, minority_count)

    ks_statistic, debiased_ks = _differentiate_ks_statistic(curve, minority_count)
    return {
        "roc_auc": expand_to_rows(_differentiate_roc_auc(curve)),
        "average_precision": expand_to_rows(_differentiate_average_precision(curve)),
        "ks": replace(expand_to_rows(ks_statistic), debiased_value=debiased_ks),
    }


def _differentiate_roc_auc(curve: ThresholdCurve) -> _CurveMetric:
    """Return ROC AUC. A row's derivative is (placement - AUC) / (the weight of its class).

    A row's placement is the fraction of the other class that it is ordered correctly against, where
    a tie counts half.
    """
    recall = curve.recall
    false_positive_rate = curve.false_positive_rate
    negative_placements = recall - np.diff(recall, prepend=0) / 2
    positive_placements = 1 - false_positive_rate + np.diff(false_positive_rate, prepend=0) / 2
    auc = curve.roc_auc
    return _CurveMetric(
        auc,
        (negative_placements - auc) / curve.false_positives[-1],
        (positive_placements - auc) / curve.true_positives[-1],
    )


def _differentiate_average_precision(curve: ThresholdCurve) -> _CurveMetric:
    """Return the sum over points of (increase in recall) * precision, with its derivatives.

    A row counts in the denominator of the precision at its own point and at every later one. A
    positive row also counts in those numerators, and in the recall.
    """
    precision = curve.precision
    average_precision = curve.average_precision
    recall_per_flagged_weight = compute_safe_ratio(
        np.diff(curve.recall, prepend=0), curve.true_positives + curve.false_positives
    )
    numerator_terms = _compute_suffix_sums(recall_per_flagged_weight)
    denominator_terms = _compute_suffix_sums(recall_per_flagged_weight * precision)
    recall_terms = (precision - average_precision) / curve.true_positives[-1]
    return _CurveMetric(
        average_precision, -denominator_terms, recall_terms + numerator_terms - denominator_terms
    )


def _compute_suffix_sums(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]


def _differentiate_ks_statistic(
    curve: ThresholdCurve, minority_count: int
) -> tuple[_CurveMetric, float]:
    """Return the KS statistic, max |recall - false positive rate|, and its debiased value."""
    recall = curve.recall
    false_positive_rate = curve.false_positive_rate
    rate_differences = recall - false_positive_rate
    peak_index = np.abs(rate_differences).argmax()
    sign = -1 if rate_differences[peak_index] < 0 else 1
    is_flagged = np.arange(len(rate_differences)) <= peak_index
    statistic = _CurveMetric(
        float(abs(rate_differences[peak_index])),
        sign * (false_positive_rate[peak_index] - is_flagged) / curve.false_positives[-1],
        sign * (is_flagged - recall[peak_index]) / curve.true_positives[-1],
    )

    positions = (recall + false_positive_rate) / 2  # along the diagonal of the ROC plot
    half_width = KS_WINDOW_SCALE * (1 - statistic.value) / np.cbrt(minority_count)
    window = positions[peak_index] + np.linspace(-half_width, half_width, KS_WINDOW_POINT_COUNT)
    mean_difference = float(np.interp(window, positions, sign * rate_differences).mean())
    return statistic, max(0.0, mean_difference - KS_BIAS_CORRECTION / minority_count)


def _linearize_calibration_metrics(predictions: Predictions) -> NamedMetrics:
    """Yield the expected and observed rates of the event, their ratio and the calibration slope.

    The event is that a row has the positive class or, for more than two classes, its predicted one.
    """
    log_probabilities = predictions.log_probabilities
    sample_weight = predictions.sample_weight
    class_count, row_count = log_probabilities.shape
    if class_count == 2:
        event_classes = np.full(row_count, predictions.positive_index)
    else:
        event_classes = predictions.predicted_labels
    event_log_probabilities = log_probabilities[event_classes, np.arange(row_count)]
    is_event = predictions.labels == event_classes

    expected = linearize_mean(np.exp(event_log_probabilities), sample_weight, upper_bound=1)
    observed = linearize_mean(is_event, sample_weight, upper_bound=1)
    yield "expected", expected
    yield "observed", observed
    if expected.value > MIN_EXPECTED_RATE:
        yield "observed_to_expected", _linearize_rate_ratio(observed, expected)

    if class_count == 2:
        complement_log_probabilities = log_probabilities[1 - predictions.positive_index]
    else:
        with np.errstate(divide="ignore"):
            complement_log_probabilities = np.log(-np.expm1(event_log_probabilities))
    log_odds = np.clip(
        event_log_probabilities - complement_log_probabilities, -MAX_ROW_LOSS, MAX_ROW_LOSS
    )
    slope = _fit_calibration_slope(log_odds, is_event, sample_weight)
    if slope is not None:
        yield "calibration_slope", slope


def _linearize_rate_ratio(
    observed: LinearizedMetric, expected: LinearizedMetric
) -> LinearizedMetric:
    """Apply the quotient rule. `observed` is at most 1, so the ratio is at most 1 / `expected`."""
    ratio = observed.value / expected.value
    inverse_expected = 1 / expected.value
    derivatives = (observed.derivatives - ratio * expected.derivatives) * inverse_expected
    return LinearizedMetric(ratio, derivatives, inverse_expected, observed.effective_row_count)


def _fit_calibration_slope(
    log_odds: np.ndarray, is_event: np.ndarray, sample_weight: np.ndarray
) -> LinearizedMetric | None:
    """Fit a logistic regression of `is_event` on `log_odds` by Newton's method with step halving.

    All arguments have shape `(row_count,)`.

    Returns:
        The slope, or None if the outcomes are separable or the fit does not converge. The
        derivative of the coefficients for a row with terms x is H^-1 x (y - p), for the Hessian H.
    """
    if not _has_overlap(log_odds[is_event], log_odds[~is_event]):
        return None
    design = np.array([np.ones(len(log_odds)), log_odds - log_odds.mean()])
    loss_signs = np.where(is_event, -1.0, 1.0)  # a row's loss is softplus(sign * logit)
    coefficients = np.array([log_odds.mean(), 1.0])  # those of a calibrated model
    step = np.zeros(2)
    max_accepted_loss = np.inf
    for _ in range(MAX_NEWTON_ITERATIONS):
        logits = (coefficients + step) @ design
        minority_odds = np.exp(-np.abs(logits))  # of the less likely outcome, so it cannot overflow
        loss = (np.maximum(loss_signs * logits, 0) + np.log1p(minority_odds)) @ sample_weight
        if not loss <= max_accepted_loss:  # also rejects NaN
            step /= 2
            continue
        coefficients = coefficients + step
        max_accepted_loss = loss * (1 + RELATIVE_LOSS_TOLERANCE)

        majority_probabilities = 1 / (1 + minority_odds)
        residuals = is_event - np.where(
            logits > 0, majority_probabilities, minority_odds * majority_probabilities
        )
        hessian_weights = sample_weight * minority_odds * majority_probabilities**2
        inverse_hessian = np.linalg.pinv((design * hessian_weights) @ design.T, rcond=0)
        step = inverse_hessian @ (design @ (sample_weight * residuals))
        step_size = np.abs(step).max()
        if step_size < NEWTON_STEP_TOLERANCE:
            slope = float(coefficients[1] + step[1])
            return LinearizedMetric(slope, inverse_hessian[1] @ design * residuals)
        step *= min(1, MAX_NEWTON_STEP_SIZE / step_size)
    return None


def _has_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether both arrays have values and no threshold separates them."""
    if not len(first) or not len(second):
        return False
    return bool(first.min() < second.max() and second.min() < first.max())
