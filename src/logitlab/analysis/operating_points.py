"""Recall, precision and lift of a binary classifier at a range of thresholds."""

from typing import NamedTuple

import numpy as np

from logitlab.metrics import Predictions

# The fractions of rows to flag. A positive class below RARE_CLASS_RATE also gets the finer ones.
DECILE_FRACTIONS = tuple(decile / 10 for decile in range(1, 11))
RARE_CLASS_FRACTIONS = (0.01, 0.02, 0.05)
RARE_CLASS_RATE = 0.1
# An attained fraction is reported as its target if it is within one row and this percentage of it.
MAX_ROUNDING_PERCENT = 2


class OperatingPoint(NamedTuple):
    """The result of flagging the rows whose predicted probability exceeds `threshold`.

    Attributes:
        flagged_fraction: The flagged rows' fraction of the total sample weight.
        lift: `precision` divided by the overall rate of the positive class.
    """

    flagged_fraction: float
    threshold: float
    recall: float
    precision: float
    lift: float


def compute_operating_points(predictions: Predictions) -> list[OperatingPoint]:
    """Return the operating point nearest to each target fraction, or [] if a class is absent.

    Rows with equal probabilities are flagged together, so a target may be unattainable, and several
    targets may share one point.
    """
    curve = predictions.compute_threshold_curve(predictions.positive_index)
    if not curve.has_both_classes:
        return []
    flagged_fractions = curve.flagged_fractions
    thresholds = curve.thresholds
    recall = curve.recall
    precision = curve.precision
    positive_rate = precision[-1]  # the last point flags every row
    max_row_fraction = predictions.sample_weight.max() / predictions.sample_weight.sum()

    target_fractions = DECILE_FRACTIONS
    if positive_rate < RARE_CLASS_RATE:
        target_fractions = RARE_CLASS_FRACTIONS + DECILE_FRACTIONS
    points_by_index = {}
    for target in target_fractions:
        position = np.interp(target, flagged_fractions, np.arange(len(flagged_fractions)))
        index = int(np.rint(position))
        tolerance = min(max_row_fraction, target * MAX_ROUNDING_PERCENT / 100)
        is_on_target = abs(flagged_fractions[index] - target) <= tolerance
        points_by_index[index] = OperatingPoint(
            flagged_fraction=target if is_on_target else float(flagged_fractions[index]),
            threshold=float(thresholds[index]),
            recall=float(recall[index]),
            precision=float(precision[index]),
            lift=float(precision[index] / positive_rate),
        )
    return list(points_by_index.values())


def compute_model_operating_point(predictions: Predictions) -> OperatingPoint | None:
    """Return the point at the model's threshold, or None if no row is flagged or none positive."""
    confusion = predictions.compute_confusion_matrix()
    positive_index = predictions.positive_index
    positive_weight = confusion[positive_index].sum()
    flagged_weight = confusion[:, positive_index].sum()
    if not positive_weight or not flagged_weight:
        return None
    true_positive_weight = confusion[positive_index, positive_index]
    total_weight = confusion.sum()
    precision = true_positive_weight / flagged_weight
    return OperatingPoint(
        flagged_fraction=float(flagged_weight / total_weight),
        threshold=float(predictions.threshold),
        recall=float(true_positive_weight / positive_weight),
        precision=float(precision),
        lift=float(precision * total_weight / positive_weight),
    )
