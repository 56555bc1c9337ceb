"""95% confidence intervals of classification metrics, by the infinitesimal jackknife.

A metric's sampling error is approximately the sum over rows of w * d, where w is the row's sample
weight and d is the metric's derivative with respect to w. For ROC AUC this is DeLong's method. The
terms are summed within each group of dependent rows, such as a customer's, and the groups are
treated as independent. For a paired difference between two models, d is the difference of their
derivatives.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from logitlab.analysis.linearization import LinearizedMetric, linearize_mean, linearize_metrics
from logitlab.config.schema import METRIC_NAMES
from logitlab.metrics import Predictions, compute_effective_sample_size, compute_standard_error

UPPER_QUANTILE_LEVEL = 0.975  # of a two-sided 95% interval
Z_CRITICAL_95 = float(ndtri(UPPER_QUANTILE_LEVEL))
MAX_LOG_HALF_WIDTH = 10  # keeps an interval on the log scale finite
ZERO_TOLERANCE = 1e-12  # a smaller proportion or standard error is rounding error

PERFORMANCE_METRIC_NAMES = (*METRIC_NAMES, "brier", "ks", "gini")
CALIBRATION_METRIC_NAMES = ("expected", "observed", "observed_to_expected", "calibration_slope")


class Estimate(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_metrics(predictions: Predictions, group_ids: np.ndarray | None) -> dict[str, Estimate]:
    """Estimate each metric that is defined on these rows, in display order."""
    estimator = IntervalEstimator(predictions.sample_weight, group_ids)
    estimates = {}
    for name, metric in linearize_metrics(predictions):
        if name == "calibration_slope":
            estimates[name] = estimator.compute_wald_interval(metric.value, metric.derivatives)
        elif metric.upper_bound:
            estimates[name] = estimator.compute_wilson_interval(metric)
        else:
            estimates[name] = estimator.compute_log_interval(metric)
    if "roc_auc" in estimates:
        estimates["gini"] = Estimate(*(2 * auc - 1 for auc in estimates["roc_auc"]))
    return _sort_for_display(estimates)


def estimate_metric_differences(
    first: Predictions, second: Predictions, group_ids: np.ndarray | None
) -> dict[str, Estimate]:
    """Estimate the paired difference `second` - `first` in each performance metric.

    Both must predict the same rows, with the same sample weights.
    """
    estimator = IntervalEstimator(first.sample_weight, group_ids)
    first_metrics = dict(linearize_metrics(first))
    differences = {}
    for name, second_metric in linearize_metrics(second):
        if name in first_metrics and name in PERFORMANCE_METRIC_NAMES:
            differences[name] = estimator.compute_wald_interval(
                second_metric.value - first_metrics[name].value,
                second_metric.derivatives - first_metrics[name].derivatives,
            )
    if "roc_auc" in differences:
        differences["gini"] = Estimate(*(2 * difference for difference in differences["roc_auc"]))
    return _sort_for_display(differences)


def _sort_for_display(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    names = (*PERFORMANCE_METRIC_NAMES, *CALIBRATION_METRIC_NAMES)
    return {name: estimates[name] for name in names if name in estimates}


@dataclass(frozen=True)
class IntervalEstimator:
    """Computes cluster-robust confidence intervals for metrics of one set of rows.

    Attributes:
        sample_weight: Shape `(row_count,)`.
        group_ids: Each row's group of dependent rows, or None if all rows are independent.
    """

    sample_weight: np.ndarray
    group_ids: np.ndarray | None

    @cached_property
    def _group_codes(self) -> np.ndarray | None:
        return None if self.group_ids is None else pd.factorize(self.group_ids)[0]

    @cached_property
    def effective_sample_size(self) -> float:
        """The number of independent, equally weighted rows that would be as precise."""
        if self._group_codes is None:
            return compute_effective_sample_size(self.sample_weight)
        return compute_effective_sample_size(np.bincount(self._group_codes, self.sample_weight))

    @cached_property
    def _t_critical(self) -> float:
        degrees_of_freedom = max(self.effective_sample_size - 1, 1)
        return float(stdtrit(degrees_of_freedom, UPPER_QUANTILE_LEVEL))

    def _compute_standard_error(self, derivatives: np.ndarray) -> float:
        return compute_standard_error(derivatives * self.sample_weight, self._group_codes)

    def estimate_mean(self, values: np.ndarray) -> Estimate:
        """Return the weighted mean of `values`, with a Wald interval."""
        mean = linearize_mean(values, self.sample_weight)
        return self.compute_wald_interval(mean.value, mean.derivatives)

    def compute_wald_interval(self, value: float, derivatives: np.ndarray) -> Estimate:
        """Return `value` +- t * standard error."""
        half_width = self._t_critical * self._compute_standard_error(derivatives)
        return Estimate(value, value - half_width, value + half_width)

    def compute_log_interval(self, metric: LinearizedMetric) -> Estimate:
        """Return a Wald interval on the log scale, which suits a mean of right-skewed losses."""
        value = metric.value
        if not value:
            return Estimate(value, value, value)
        log_half_width = self._t_critical * self._compute_standard_error(metric.derivatives) / value
        factor = float(np.exp(min(log_half_width, MAX_LOG_HALF_WIDTH)))
        return Estimate(value, value / factor, value * factor)

    def compute_wilson_interval(self, metric: LinearizedMetric) -> Estimate:
        """Return a Wilson score interval, treating value / upper_bound as a binomial proportion."""
        assert metric.upper_bound
        proportion = metric.value / metric.upper_bound
        variance = self._compute_standard_error(metric.derivatives) ** 2 + metric.extra_variance
        standard_error = np.sqrt(variance) / metric.upper_bound
        sample_size = self._compute_binomial_sample_size(
            proportion, standard_error, metric.effective_row_count
        )
        low, high = compute_wilson_bounds(proportion, sample_size)
        if metric.debiased_value is not None:
            debiased_low = float(metric.debiased_value - self._t_critical * standard_error)
            low = min(low, max(0.0, debiased_low))
        return Estimate(metric.value, low * metric.upper_bound, high * metric.upper_bound)

    def _compute_binomial_sample_size(
        self, proportion: float, standard_error: float, effective_row_count: float
    ) -> float:
        """Return the n at which a binomial `proportion` p has this error: p (1 - p) / error^2.

        Where that is degenerate, use `effective_row_count`, reduced for the dependence in groups.
        """
        if self.effective_sample_size < 2:
            sample_size = 1.0
        elif min(standard_error, proportion, 1 - proportion) > ZERO_TOLERANCE:
            sample_size = max(1, proportion * (1 - proportion) / standard_error**2)
        else:
            ungrouped_size = compute_effective_sample_size(self.sample_weight)
            sample_size = max(1, effective_row_count * self.effective_sample_size / ungrouped_size)

        if self.effective_sample_size < len(self.sample_weight) - 0.5:
            # With groups or unequal weights the standard error is itself uncertain, so widen the
            # interval from the normal quantile to Student's.
            sample_size *= (Z_CRITICAL_95 / self._t_critical) ** 2
        return sample_size


def compute_wilson_bounds(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `proportion` p among `sample_size` n trials.

    The bounds are (p + z^2 / 2n +- z sqrt(p (1 - p) / n + z^2 / 4n^2)) / (1 + z^2 / n). They are
    clipped so that, despite rounding, they contain p and lie in [0, 1].
    """
    z_squared = Z_CRITICAL_95**2
    variance = max(0, proportion * (1 - proportion)) / sample_size
    half_width = Z_CRITICAL_95 * np.sqrt(variance + z_squared / (4 * sample_size**2))
    center = proportion + z_squared / (2 * sample_size)
    bounds = np.array([center - half_width, center + half_width]) / (1 + z_squared / sample_size)
    low, high = np.clip(bounds, [0, proportion], [proportion, 1])
    return float(low), float(high)
