"""The performance of a model on a set of labeled rows, computed lazily."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.analysis.confidence_intervals import Estimate, IntervalEstimator, estimate_metrics
from logitlab.analysis.operating_points import (
    OperatingPoint,
    compute_model_operating_point,
    compute_operating_points,
)
from logitlab.metrics import Predictions
from logitlab.runtime.model import Label


@dataclass(frozen=True)
class Assessment:
    """Metrics with confidence intervals, operating points and baselines for `predictions`.

    Attributes:
        group_ids: Each row's group of dependent rows, or None if all rows are independent.
        miss_cost: The model's `model.miss_cost`: the cost of a false negative, where a false
            positive costs 1.
    """

    classes: list[Label]
    predictions: Predictions
    group_ids: np.ndarray | None
    miss_cost: float | None = None

    @property
    def row_count(self) -> int:
        return len(self.predictions.labels)

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def positive_class(self) -> Label | None:
        return self.classes[self.predictions.positive_index] if self.is_binary else None

    @cached_property
    def class_priors(self) -> np.ndarray:
        """The weighted frequency of each class in these rows."""
        class_weights = np.bincount(
            self.predictions.labels, self.predictions.sample_weight, len(self.classes)
        )
        return class_weights / class_weights.sum()

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return estimate_metrics(self.predictions, self.group_ids)

    @cached_property
    def operating_points(self) -> list[OperatingPoint]:
        return compute_operating_points(self.predictions) if self.is_binary else []

    @cached_property
    def model_operating_point(self) -> OperatingPoint | None:
        return compute_model_operating_point(self.predictions) if self.is_binary else None

    @property
    def baseline_loss(self) -> float:
        """The log loss of always predicting `class_priors`, which is their entropy."""
        priors = self.class_priors[self.class_priors > 0]
        return float(priors @ np.log(1 / priors))

    @cached_property
    def accuracy_improvement(self) -> Estimate:
        """The model's accuracy minus that of always predicting the majority class."""
        labels = self.predictions.labels
        is_model_correct = self.predictions.predicted_labels == labels
        is_baseline_correct = labels == self.class_priors.argmax()
        improvements = np.subtract(is_model_correct, is_baseline_correct, dtype=float)
        estimator = IntervalEstimator(self.predictions.sample_weight, self.group_ids)
        return estimator.estimate_mean(improvements)

    def compute_expected_cost(self, point: OperatingPoint) -> float:
        """Return (false positives + `miss_cost` * false negatives) per row at `point`."""
        positive_rate = self.class_priors[self.predictions.positive_index]
        false_negative_fraction = positive_rate * (1 - point.recall)
        false_positive_fraction = point.flagged_fraction * (1 - point.precision)
        return float(false_positive_fraction + (self.miss_cost or 0) * false_negative_fraction)
