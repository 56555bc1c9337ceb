"""Weighted classification metrics, threshold curves and cluster-robust standard errors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.config.schema import METRIC_NAMES
from logitlab.runtime.model import compute_log_probabilities, select_class_indices

RANKING_METRICS = ("roc_auc", "average_precision")
# The loss of a held-out row is clipped to this, as in scikit-learn. A linear model's loss is
# unbounded, so otherwise one mistyped value could determine the regularization strength.
MAX_ROW_LOSS = float(-np.log(np.finfo(float).eps))
Z_THRESHOLD = 2  # a difference of more than this many standard errors is significant
METRIC_TOLERANCE = 1e-6  # metrics that are this close are a tie

_MIN_STANDARD_ERROR = 1e-6  # keeps the z-score of a mere rounding error near 0
_MIN_CLASS_PRIOR = 1e-15  # keeps the log prior of an absent class finite
_OVERCONFIDENCE_WEIGHT = 3  # the factor in `Predictions.compute_overconfidence_penalty`
_METRIC_TIE_TOLERANCE = 1e-12  # thresholds whose metrics differ by no more than this are tied


def to_signed_metric(metric_name: str, value: float) -> float:
    """Return `value` with the sign for which higher is better."""
    return -value if metric_name == "loss" else value


def to_frequency_weights(sample_weight: np.ndarray) -> np.ndarray:
    """Return the number of observations that each row represents.

    Integer weights are counts already. Other weights are relative, and are rescaled to sum to the
    number of rows with nonzero weight.
    """
    if (sample_weight == np.round(sample_weight)).all():
        return sample_weight
    return sample_weight * (np.count_nonzero(sample_weight) / sample_weight.sum())


def compute_effective_sample_size(sample_weight: np.ndarray) -> float:
    """Compute sum(w)^2 / sum(w^2), the number of equally weighted rows that are as precise."""
    return float(sample_weight.sum() ** 2 / (sample_weight @ sample_weight))


def compute_mean_and_standard_error(
    values: np.ndarray, sample_weight: np.ndarray, group_ids: np.ndarray | None
) -> tuple[float, float]:
    """Compute the weighted mean of `values` and its cluster-robust standard error.

    Args:
        values: Shape `(row_count,)`.
        sample_weight: Shape `(row_count,)`.
        group_ids: Shape `(row_count,)`. Only rows with different ids are treated as independent.
            None if all rows are independent.
    """
    total_weight = sample_weight.sum()
    mean = values @ sample_weight / total_weight
    group_codes = None if group_ids is None else np.unique(group_ids, return_inverse=True)[1]
    sum_standard_error = compute_standard_error((values - mean) * sample_weight, group_codes)
    return float(mean), sum_standard_error / float(total_weight)


def compute_standard_error(centered_values: np.ndarray, group_codes: np.ndarray | None) -> float:
    """Compute the cluster-robust standard error of the sum of `centered_values`.

    With G groups whose sums are s_g, it is sqrt(G / (G - 1) * sum(s_g^2)).

    Args:
        centered_values: Shape `(row_count,)`, with mean 0.
        group_codes: Each row's group, from 0 to G - 1. None if each row is a separate group.
    """
    if group_codes is None:
        group_sums = centered_values
    else:
        group_sums = np.bincount(group_codes, centered_values)
    group_count = len(group_sums)
    return float(np.sqrt(group_sums @ group_sums * group_count / max(1, group_count - 1)))


def compute_z_score(
    values: np.ndarray, sample_weight: np.ndarray, group_ids: np.ndarray | None
) -> float:
    """Compute the weighted mean of `values`, divided by its cluster-robust standard error."""
    mean, standard_error = compute_mean_and_standard_error(values, sample_weight, group_ids)
    return mean / max(standard_error, _MIN_STANDARD_ERROR)


class ThresholdCurve(NamedTuple):
    """The points of one class's ROC and precision-recall curves, one per distinct probability.

    Attributes:
        probabilities: The distinct predicted probabilities of the class, in descending order.
        true_positives: For each, the weight of the class's rows with at least that probability.
        false_positives: For each, the weight of the other rows with at least that probability.
        sort_indices: Shape `(row_count,)`: the row indices in descending order of probability.
        is_last_tie: Shape `(row_count,)`, in that order: whether a row is the last with its
            probability.
    """

    probabilities: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    sort_indices: np.ndarray
    is_last_tie: np.ndarray

    @property
    def has_both_classes(self) -> bool:
        return bool(self.true_positives[-1] > 0 and self.false_positives[-1] > 0)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def false_positive_rate(self) -> np.ndarray:
        return self.false_positives / self.false_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return compute_safe_ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def flagged_fractions(self) -> np.ndarray:
        """The fraction of the total sample weight that is predicted positive at each point."""
        total_weight = self.true_positives[-1] + self.false_positives[-1]
        return (self.true_positives + self.false_positives) / total_weight

    @property
    def thresholds(self) -> np.ndarray:
        """The midpoint between each probability and the next lower one, and 0 for the lowest."""
        midpoints = (self.probabilities[:-1].astype(float) + self.probabilities[1:]) / 2
        return np.append(midpoints, 0)

    @property
    def roc_auc(self) -> float:
        area = np.trapezoid(np.r_[0, self.true_positives], np.r_[0, self.false_positives])
        return float(area / (self.true_positives[-1] * self.false_positives[-1]))

    @property
    def average_precision(self) -> float:
        true_positive_increments = np.diff(self.true_positives, prepend=0)
        return float(true_positive_increments @ self.precision / self.true_positives[-1])


@dataclass(frozen=True)
class Predictions:
    """Predicted log probabilities, with the labels and weights to evaluate them against.

    With two classes, precision, recall, ROC AUC and average precision are those of the positive
    class. With more classes they are macro averages. F1 is always the macro average.

    Attributes:
        log_probabilities: Shape `(class_count, row_count)`.
        labels: The index of each row's true class, of shape `(row_count,)`.
        threshold: With two classes, the probability above which the positive class is predicted.
        max_row_loss: The value to which the loss of each row is clipped.
    """

    log_probabilities: np.ndarray
    labels: np.ndarray
    sample_weight: np.ndarray
    positive_index: int
    threshold: float
    max_row_loss: float = MAX_ROW_LOSS

    def __getitem__(self, row_selection: slice | np.ndarray) -> Predictions:
        return replace(
            self,
            log_probabilities=self.log_probabilities[:, row_selection],
            labels=self.labels[row_selection],
            sample_weight=self.sample_weight[row_selection],
        )

    @property
    def class_count(self) -> int:
        return len(self.log_probabilities)

    @cached_property
    def predicted_labels(self) -> np.ndarray:
        return select_class_indices(self.log_probabilities, self.positive_index, self.threshold)

    @property
    def row_losses(self) -> np.ndarray:
        """The log loss of each row, clipped to `max_row_loss`."""
        losses = -self.log_probabilities[self.labels, np.arange(len(self.labels))]
        return np.minimum(losses, self.max_row_loss)

    def compute_baseline_and_model_loss(
        self, class_priors: np.ndarray, is_balanced: bool = False
    ) -> np.ndarray:
        """Compute each row's loss under a baseline that predicts the priors, and under the model.

        Args:
            class_priors: Shape `(class_count,)`. They are normalized here.
            is_balanced: Whether the model was fitted with balanced class weights. Such a model
                ignores the priors, so their logarithms are first added to its logits.

        Returns:
            An array of shape `(2, row_count)`: the baseline's losses, and then the model's.
        """
        log_priors = np.log(np.maximum(class_priors, _MIN_CLASS_PRIOR) / class_priors.sum())
        predictions = self._add_log_priors(log_priors) if is_balanced else self
        return np.array([-log_priors[self.labels], predictions.row_losses])

    def _add_log_priors(self, log_priors: np.ndarray) -> Predictions:
        logits = self.log_probabilities + log_priors[:, None]
        return replace(self, log_probabilities=compute_log_probabilities(logits, "softmax"))

    def compute_overconfidence_penalty(self) -> float:
        """Estimate the additional loss from misclassifications too rare to occur in these rows.

        n rows cannot support odds beyond n to 1. The penalty is 3 log(1 + e) / n, where e is the
        mean amount by which the predicted log odds exceed log n. It is 0 on most tables. On a small
        table whose folds are separable by chance, it stops cross-validation from rewarding ever
        larger coefficients.
        """
        observation_count = float(to_frequency_weights(self.sample_weight).sum())
        # The log odds are approximated by -log(probability of the second most likely class).
        if self.class_count == 2:
            second_largest = self.log_probabilities.min(axis=0)
        else:
            second_largest = np.partition(self.log_probabilities, -2, axis=0)[-2]
        excess_log_odds = np.maximum(-second_largest - np.log(observation_count), 0)
        mean_excess = np.average(excess_log_odds, weights=self.sample_weight)
        return float(_OVERCONFIDENCE_WEIGHT * np.log1p(mean_excess) / observation_count)

    def compute_confusion_matrix(self) -> np.ndarray:
        """Compute the weighted counts, indexed by true class and then by predicted class."""
        class_count = self.class_count
        flat_indices = self.labels * class_count + self.predicted_labels
        counts = np.bincount(flat_indices, self.sample_weight, minlength=class_count**2)
        return counts.reshape(class_count, class_count)

    def compute_metrics(self, names: Iterable[str] = METRIC_NAMES) -> dict[str, float]:
        """Compute the metrics in `names`, and omit any that are undefined on these rows."""
        names = list(names)
        if not self.sample_weight.any():
            return {}
        metrics = {"loss": float(self.row_losses @ self.sample_weight / self.sample_weight.sum())}
        if set(names) - {"loss", *RANKING_METRICS}:
            confusion_matrix = self.compute_confusion_matrix()
            confusion_metrics = compute_confusion_metrics(confusion_matrix, self.positive_index)
            metrics |= {name: float(value) for name, value in confusion_metrics.items()}
        if set(names) & set(RANKING_METRICS):
            metrics |= self._compute_ranking_metrics()
        return {name: metrics[name] for name in names if name in metrics}

    @property
    def curve_class_indices(self) -> list[int]:
        """The classes that ranking metrics cover: the positive class of two, and otherwise all."""
        return [self.positive_index] if self.class_count == 2 else list(range(self.class_count))

    def compute_threshold_curve(self, class_index: int) -> ThresholdCurve:
        """Compute the one-vs-rest curve of the class `class_index`."""
        class_log_probabilities = self.log_probabilities[class_index]
        if self.class_count == 2:
            # The log odds distinguish rows whose probabilities all round to 1.
            sort_keys = class_log_probabilities - self.log_probabilities[1 - class_index]
        else:
            sort_keys = class_log_probabilities
        sort_indices = np.argsort(-sort_keys)
        is_last_tie = np.append(np.diff(sort_keys[sort_indices]) != 0, True)
        sorted_weights = self.sample_weight[sort_indices]
        is_positive = self.labels[sort_indices] == class_index
        true_positives = np.cumsum(sorted_weights * is_positive)[is_last_tie]
        false_positives = np.cumsum(sorted_weights * ~is_positive)[is_last_tie]
        probabilities = np.exp(class_log_probabilities[sort_indices[is_last_tie]])
        return ThresholdCurve(
            probabilities, true_positives, false_positives, sort_indices, is_last_tie
        )

    def _compute_ranking_metrics(self) -> dict[str, float]:
        # Both metrics share one sort. scikit-learn's functions take several times as long.
        curves = map(self.compute_threshold_curve, self.curve_class_indices)
        class_metrics = [
            (curve.roc_auc, curve.average_precision) for curve in curves if curve.has_both_classes
        ]
        if not class_metrics:
            return {}
        macro_averages = np.mean(class_metrics, axis=0).tolist()
        return dict(zip(RANKING_METRICS, macro_averages, strict=True))

    def find_best_threshold(self, metric_name: str) -> float:
        """Return the threshold that maximizes `metric_name`. A tie goes to the closest to 0.5."""
        curve = self.compute_threshold_curve(self.positive_index)
        if len(curve.probabilities) < 2:
            return self.threshold
        # The last point, at which every row is predicted positive, is not a candidate.
        confusion_matrices = _compute_curve_confusion_matrices(curve)[:-1]
        values = compute_confusion_metrics(confusion_matrices, positive_index=1)[metric_name]
        best_thresholds = curve.thresholds[:-1][values >= values.max() - _METRIC_TIE_TOLERANCE]
        return float(best_thresholds[np.abs(best_thresholds - 0.5).argmin()])


def _compute_curve_confusion_matrices(curve: ThresholdCurve) -> np.ndarray:
    """Compute the confusion matrix at each point of `curve`, as shape `(point_count, 2, 2)`."""
    true_negatives = curve.false_positives[-1] - curve.false_positives
    false_negatives = curve.true_positives[-1] - curve.true_positives
    counts = [[true_negatives, curve.false_positives], [false_negatives, curve.true_positives]]
    return np.moveaxis(np.array(counts), -1, 0)


def compute_safe_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with 1 in place of each denominator that is not positive."""
    return numerator / np.where(denominator > 0, denominator, 1)


def compute_per_class_metrics(confusion_matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the precision, recall and F1 of each class, or 0 where one is undefined.

    Args:
        confusion_matrix: Shape `(..., class_count, class_count)`, indexed by true class and then
            by predicted class.

    Returns:
        For each metric, an array of shape `(..., class_count)`.
    """
    correct_counts = np.diagonal(confusion_matrix, axis1=-2, axis2=-1)
    true_counts = confusion_matrix.sum(axis=-1)
    predicted_counts = confusion_matrix.sum(axis=-2)
    return {
        "precision": compute_safe_ratio(correct_counts, predicted_counts),
        "recall": compute_safe_ratio(correct_counts, true_counts),
        "f1": compute_safe_ratio(2 * correct_counts, true_counts + predicted_counts),
    }


def compute_confusion_metrics(
    confusion_matrix: np.ndarray, positive_index: int
) -> dict[str, np.ndarray]:
    """Compute precision, recall, F1, accuracy and balanced accuracy, as `Predictions` defines them.

    A macro average covers the classes that occur as a label or as a prediction. Balanced accuracy
    is the mean recall of the classes that occur as a label.

    Args:
        confusion_matrix: As for `compute_per_class_metrics`.
        positive_index: The positive class. It is ignored with more than two classes.

    Returns:
        For each metric, an array of shape `confusion_matrix.shape[:-2]`.
    """
    class_metrics = compute_per_class_metrics(confusion_matrix)
    true_counts = confusion_matrix.sum(axis=-1)
    is_present = true_counts + confusion_matrix.sum(axis=-2) > 0
    present_class_count = is_present.sum(axis=-1)
    metrics = {
        name: values.sum(axis=-1) / present_class_count for name, values in class_metrics.items()
    }
    if confusion_matrix.shape[-1] == 2:
        metrics["precision"] = class_metrics["precision"][..., positive_index]
        metrics["recall"] = class_metrics["recall"][..., positive_index]
    correct_count = np.trace(confusion_matrix, axis1=-2, axis2=-1)
    metrics["accuracy"] = correct_count / true_counts.sum(axis=-1)
    true_class_count = (true_counts > 0).sum(axis=-1)
    metrics["balanced_accuracy"] = class_metrics["recall"].sum(axis=-1) / true_class_count
    return metrics
