"""Estimate how much of a recent change in the class rates lasts, by rolling-origin validation.

At each origin, let r be the mean residual of the latest rows and f that of the rows that follow,
both minus the mean of all earlier rows. The persistence is the slope of f on r over the origins: 1
for a step or a steady drift, and near 0 for mean-reverting noise.
"""

from typing import NamedTuple

import numpy as np

from logitlab.metrics import Z_THRESHOLD

MAX_PERIOD_COUNT = 40  # periods of equal weight; there are fewer if many rows share a time
# These are fractions of the number of periods.
WINDOW_FRACTIONS = (0.05, 0.1, 0.2)  # the candidate lengths of the window that r averages
HORIZON_FRACTION = 0.2  # the length of the window that f averages
FIRST_ORIGIN_FRACTION = 0.2  # the minimum history before an origin
# A change is kept only if its persistence is significantly above this. Keeping a change that
# reverts costs much more than dropping the small part of it that would have lasted.
MIN_PERSISTENCE = 0.4
MEDIAN_OF_CHI_SQUARED = 0.455  # with one degree of freedom
SAMPLING_VARIANCE_FACTOR = 3  # a median of so few independent errors can be this many times too big
MIN_SUM_OF_SQUARES = 1e-300  # prevents division by zero


class Persistence(NamedTuple):
    """Future rows keep this `fraction` of the change that is seen from `start_time` on."""

    fraction: float
    start_time: float


class _Periods(NamedTuple):
    """Residuals aggregated into consecutive periods of about equal weight.

    Attributes:
        start_times: Shape `(period_count,)`.
        cumulative_sums: Shape `(1 + output_count, period_count + 1)`, starting at 0. The first row
            accumulates the sample weights, and the others the weighted residuals.
        sampling_variance: Shape `(output_count,)`: the variance of one period's mean residual.
    """

    start_times: np.ndarray
    cumulative_sums: np.ndarray
    sampling_variance: np.ndarray

    def compute_means(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the mean residual in each [start, stop), as `(output_count, range_count)`."""
        sums = self.cumulative_sums[:, stops] - self.cumulative_sums[:, starts]
        return sums[1:] / sums[0]


def estimate_persistence(
    times: np.ndarray, residuals: np.ndarray, sample_weight: np.ndarray
) -> Persistence:
    """Return the significant persistence that reduces the forecast error most, or a fraction of 0.

    Args:
        times: Shape `(row_count,)`.
        residuals: Shape `(output_count, row_count)`: the one-hot labels minus the probabilities
            that the model predicts without its trend.
        sample_weight: Shape `(row_count,)`.
    """
    periods = _aggregate_periods(times, residuals, sample_weight)
    period_count = len(periods.start_times)
    window_lengths = {max(1, round(fraction * period_count)) for fraction in WINDOW_FRACTIONS}

    best_persistence = Persistence(0.0, float(times.max()))
    max_gain = 0.0
    for window_length in sorted(window_lengths):
        slope, standard_error, gain = _regress_future_on_recent(periods, window_length)
        is_significant = slope - Z_THRESHOLD * standard_error > MIN_PERSISTENCE
        if is_significant and gain > max_gain:
            start_time = float(periods.start_times[-window_length])
            best_persistence = Persistence(min(slope, 1.0), start_time)
            max_gain = gain
    return best_persistence


def _aggregate_periods(
    times: np.ndarray, residuals: np.ndarray, sample_weight: np.ndarray
) -> _Periods:
    """Bin the rows by weighted quantiles of `times`. Rows with equal times share a period."""
    total_weight = sample_weight.sum()
    unique_times, time_indices = np.unique(times, return_inverse=True)
    time_weights = np.bincount(time_indices, sample_weight)
    earlier_fractions = (np.cumsum(time_weights) - time_weights) / total_weight
    time_bins = (earlier_fractions * MAX_PERIOD_COUNT).astype(int)
    _, start_indices, period_by_time = np.unique(time_bins, return_index=True, return_inverse=True)
    period_indices = period_by_time[time_indices]
    period_count = len(start_indices)

    period_weights = np.bincount(period_indices, sample_weight)
    residual_sums = np.array(
        [np.bincount(period_indices, values) for values in residuals * sample_weight]
    )
    cumulative_sums = np.cumsum(np.vstack([period_weights, residual_sums]), axis=1)
    deviations = residuals - (residual_sums / period_weights)[:, period_indices]
    return _Periods(
        start_times=unique_times[start_indices],
        cumulative_sums=np.pad(cumulative_sums, [(0, 0), (1, 0)]),
        sampling_variance=period_count * deviations**2 @ sample_weight**2 / total_weight**2,
    )


def _regress_future_on_recent(periods: _Periods, window_length: int) -> tuple[float, float, float]:
    """Regress f on r with no intercept, where r averages the last `window_length` periods.

    Returns:
        The slope, its standard error, and the reduction in squared error from forecasting f as
        min(slope, 1) * r instead of 0.
    """
    period_count = len(periods.start_times)
    horizon = max(1, round(HORIZON_FRACTION * period_count))
    first_origin = max(window_length + 1, round(FIRST_ORIGIN_FRACTION * period_count))
    origins = np.arange(first_origin, period_count)
    if not len(origins):
        return 0.0, np.inf, 0.0

    past_means = periods.compute_means(np.zeros_like(origins), origins)
    recent_changes = periods.compute_means(origins - window_length, origins) - past_means
    horizon_ends = np.minimum(origins + horizon, period_count)
    future_changes = periods.compute_means(origins, horizon_ends) - past_means
    sum_of_squares = max(np.sum(recent_changes**2), MIN_SUM_OF_SQUARES)
    slope = np.sum(recent_changes * future_changes) / sum_of_squares

    # The median ignores the few origins just before a step, which no forecast could anticipate.
    errors = future_changes - slope * recent_changes
    error_variance = np.median(errors**2, axis=1) / MEDIAN_OF_CHI_SQUARED
    # Only variation in the true rate counts, because following sampling noise costs very little.
    sampling_variance = periods.sampling_variance * (1 / horizon + slope**2 / window_length)
    rate_variance = np.maximum(error_variance - SAMPLING_VARIANCE_FACTOR * sampling_variance, 0)
    overlap_length = (horizon + window_length) / 2  # consecutive origins that count as one
    numerator_variance = overlap_length * rate_variance @ np.sum(recent_changes**2, axis=1)
    standard_error = np.sqrt(numerator_variance) / sum_of_squares

    clipped_slope = min(slope, 1.0)
    gain = (2 * slope - clipped_slope) * clipped_slope * sum_of_squares
    return float(slope), float(standard_error), float(gain)
