"""Select the knots of a spline. They depend on the training values only, never on the labels."""

import numpy as np

KNOT_SAMPLE_SIZE = 20_000  # a longer column is subsampled to at least this many values
MIN_ROWS_PER_SEGMENT = 10

# Under a single penalty, the numeric columns share SEGMENT_BUDGET, which bounds the fit's time.
# Each column's share is clipped to the range below it.
SEGMENT_BUDGET = 240
MIN_SEGMENT_SHARE = 6
MAX_SEGMENT_SHARE = 32
WIDE_TABLE_SEGMENT_SHARE = 3  # with fewer than two rows per column

# With learned smoothness, extra knots cost almost nothing, so a spline gets this many times more.
FINE_SEGMENT_FACTOR = 3
MIN_FINE_SEGMENT_COUNT = 6
MAX_FINE_SEGMENT_COUNT = 64

# A cap on the values' weights lowers their total and so the cap itself: a fixed-point iteration.
WEIGHT_CAP_ITERATION_COUNT = 20
# Knots at these quantiles keep a long tail from stretching a segment.
TAIL_QUANTILES = (0.01, 0.99)
MIN_TAIL_KNOT_ROW_COUNT = 100 * MIN_ROWS_PER_SEGMENT  # so that each tail fills a segment


def choose_segment_count(row_count: float, column_count: int) -> int:
    """Return the cube root of `row_count`, limited to one column's share of SEGMENT_BUDGET."""
    if column_count > row_count / 2:
        max_count = WIDE_TABLE_SEGMENT_SHARE
    else:
        max_count = min(MAX_SEGMENT_SHARE, max(MIN_SEGMENT_SHARE, SEGMENT_BUDGET // column_count))
    return max(2, min(round(row_count ** (1 / 3)), max_count))


def choose_fine_segment_count(row_count: float) -> int:
    """Return the segment count of a spline whose smoothness is learned."""
    segment_count = FINE_SEGMENT_FACTOR * row_count ** (1 / 3)
    return int(np.clip(segment_count, MIN_FINE_SEGMENT_COUNT, MAX_FINE_SEGMENT_COUNT))


def select_knots(values: np.ndarray, sample_weight: np.ndarray, segment_count: int) -> np.ndarray:
    """Select weighted quantiles of `values` as knots.

    Args:
        values: (row_count,), with no missing values.
        sample_weight: (row_count,). Frequency weights.
        segment_count: The maximum number of segments, apart from those of TAIL_QUANTILES.

    Returns:
        The distinct knots in ascending order, from the minimum to the maximum of `values`.
    """
    sample = slice(None, None, max(1, len(values) // KNOT_SAMPLE_SIZE))
    knots, value_indices = np.unique(values[sample], return_inverse=True)
    if len(knots) > segment_count + 1:
        value_weights = np.bincount(value_indices, sample_weight[sample])
        knots = knots[_find_quantile_indices(value_weights, segment_count)]
    return np.unique(np.r_[values.min(), knots, values.max()])


def _find_quantile_indices(value_weights: np.ndarray, segment_count: int) -> np.ndarray:
    """Return the indices of the interior knots among sorted distinct values.

    Each value's weight is capped at that of one segment, so that a mostly-zero column gets its
    knots among the nonzero values.
    """
    for _ in range(WEIGHT_CAP_ITERATION_COUNT):
        value_weights = np.minimum(value_weights, max(1, value_weights.sum() / segment_count))
    total_weight = value_weights.sum()
    segment_count = max(1, min(segment_count, int(total_weight / MIN_ROWS_PER_SEGMENT)))
    quantiles = np.linspace(0, 1, 1 + segment_count)[1:-1]
    if total_weight >= MIN_TAIL_KNOT_ROW_COUNT:
        quantiles = np.append(quantiles, TAIL_QUANTILES)
    return np.searchsorted(np.cumsum(value_weights), quantiles * total_weight)
