"""Distinguish a column's outliers, such as an age of 99999, from its tails. No label is used.

All statistics are computed on the distinct values, so a sentinel value in many rows counts once.
`center` is their median and `spread` their median absolute deviation. For a value x in a tail,

    distance(x) = max(|x - center|, spread)
    limit(x) = distance(x) * clip(GAP_RATIO_SLOPE * distance(x) / spread, min_ratio, MAX_GAP_RATIO)

There is a gap after x if the distance of the next value outward exceeds limit(x). At least
`MIN_CLUSTER_SIZE` distinct values beyond a gap are valid data, and fewer are outliers.
"""

from dataclasses import dataclass

import numpy as np

MAX_FLOAT = float(np.finfo(float).max)

# The ratio of consecutive distances that makes a gap. It grows in a long tail.
MIN_GAP_RATIO = 4
MAX_GAP_RATIO = 10
GAP_RATIO_SLOPE = 0.75
# With fewer distinct values, the ratio is always MAX_GAP_RATIO and a majority value is an inlier.
LOW_CARDINALITY_THRESHOLD = 10
MIN_CLUSTER_SIZE = 10  # this many distinct values beyond a gap are not typing errors
# Each tail that is searched for gaps has one in TAIL_DIVISOR of the distinct values.
TAIL_DIVISOR = 20
MIN_TAIL_SIZE = 3
MAX_SPREAD_SAMPLE_SIZE = 1000  # the distinct values from which the spread is estimated
# The clip bound, as a fraction of the last inlier's limit. For normally distributed values, the
# bound is then 1.5 times as far from the median as the outermost value.
CLIP_RATIO = 0.375

MAX_SENTINEL_COUNT = 5  # per column
MIN_SENTINEL_ROW_COUNT = 5  # the rows that must have a value for it to be a sentinel value
# The gap to a sentinel value is at least MIN_SPACING_RATIO times the widest of the next
# SPACING_COUNT spacings inward.
MIN_SPACING_RATIO = 3
SPACING_COUNT = 10


@dataclass(frozen=True)
class OutlierProfile:
    """The range and gaps of one column.

    Attributes:
        inlier_range: The [minimum, maximum] of the values that are not outliers.
        clip_bounds: The [low, high] to which values are clipped, somewhat outside `inlier_range`.
        gap_edges: The values on both sides of each gap that has valid data beyond it, sorted.
        sentinel_candidates: The inliers that may be sentinel values.
    """

    inlier_range: list[float]
    clip_bounds: list[float]
    gap_edges: list[float]
    sentinel_candidates: list[float]

    def is_outlier(self, values: np.ndarray) -> np.ndarray:
        return (values < self.inlier_range[0]) | (values > self.inlier_range[1])


@dataclass(frozen=True)
class _TailProfile:
    """One side of an `OutlierProfile`."""

    last_inlier: float
    clip_bound: float
    gap_edges: list[float]


@np.errstate(over="ignore", invalid="ignore")
def compute_outlier_profile(values: np.ndarray) -> OutlierProfile:
    """Compute the profile of `values`, shape `(row_count,)`. NaN is ignored."""
    values, row_counts = np.unique(values[~np.isnan(values)], return_counts=True)
    distinct_count = len(values)
    if distinct_count < 2:
        return OutlierProfile([-MAX_FLOAT, MAX_FLOAT], [-MAX_FLOAT, MAX_FLOAT], [], [])

    center, spread = _compute_center_and_spread(values)
    is_low_cardinality = distinct_count < LOW_CARDINALITY_THRESHOLD
    min_ratio = MAX_GAP_RATIO if is_low_cardinality else MIN_GAP_RATIO
    # A few rare values must not make an outlier of the value in most rows.
    protected_value = None
    if is_low_cardinality and row_counts.max() > row_counts.sum() / 2:
        protected_value = values[row_counts.argmax()]

    tail_size = max(MIN_TAIL_SIZE, distinct_count // TAIL_DIVISOR)
    tail_size = min(tail_size, (distinct_count - 1) // 2) + 1  # one more as the inner reference
    lower = _analyze_tail(values[:tail_size][::-1], -1, center, spread, min_ratio, protected_value)
    upper = _analyze_tail(values[-tail_size:], 1, center, spread, min_ratio, protected_value)
    is_inlier = (values >= lower.last_inlier) & (values <= upper.last_inlier)
    return OutlierProfile(
        inlier_range=[lower.last_inlier, upper.last_inlier],
        clip_bounds=np.clip([lower.clip_bound, upper.clip_bound], -MAX_FLOAT, MAX_FLOAT).tolist(),
        gap_edges=sorted(map(float, lower.gap_edges + upper.gap_edges)),
        sentinel_candidates=_find_isolated_values(values[is_inlier], row_counts[is_inlier]),
    )


def _compute_center_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Return the median and the median absolute deviation of the sorted `values`."""
    count = len(values)
    center = values[(count - 1) // 2] / 2 + values[count // 2] / 2  # halved first: no overflow
    deviations = np.abs(values[:: 1 + count // MAX_SPREAD_SAMPLE_SIZE] - center)
    middle_index = len(deviations) // 2
    return center, np.partition(deviations, middle_index)[middle_index]


def _analyze_tail(
    tail: np.ndarray,
    sign: int,
    center: float,
    spread: float,
    min_ratio: float,
    protected_value: float | None,
) -> _TailProfile:
    """Find the gaps in one tail. The module docstring defines `center`, `spread` and `min_ratio`.

    Args:
        tail: The outermost distinct values, ordered from the center outward.
        sign: -1 for the lower tail, and 1 for the upper tail.
        protected_value: A value that must be an inlier, if any.
    """
    distances = np.maximum(sign * (tail - center), spread)
    gap_ratios = np.clip(GAP_RATIO_SLOPE * distances / spread, min_ratio, MAX_GAP_RATIO)
    limits = distances * gap_ratios
    gap_indices = np.flatnonzero(distances[1:] > limits[:-1])  # of the value before each gap
    if protected_value is not None:
        gap_indices = gap_indices[sign * tail[gap_indices] >= sign * protected_value]

    last_index = len(tail) - 1
    has_cluster_beyond = last_index - gap_indices >= MIN_CLUSTER_SIZE
    cluster_gap_indices = gap_indices[has_cluster_beyond]
    last_inlier_index = gap_indices[~has_cluster_beyond].min(initial=last_index)
    return _TailProfile(
        last_inlier=float(tail[last_inlier_index]),
        clip_bound=center + sign * CLIP_RATIO * limits[last_inlier_index],
        gap_edges=[*tail[cluster_gap_indices], *tail[cluster_gap_indices + 1]],
    )


def _find_isolated_values(values: np.ndarray, row_counts: np.ndarray) -> list[float]:
    """Return the repeated extreme values that are separated from the rest, but are not outliers.

    Examples are a glucose level of 0, or 7 and 9 beside the answers 1 and 2. The density of a tail
    decays gradually, so a frequent value after a wide gap is not part of it.

    Args:
        values: The distinct inliers, sorted.
        row_counts: The number of rows that have each of `values`.
    """
    if row_counts.max(initial=0) < MIN_SENTINEL_ROW_COUNT:
        return []
    lowest_values = _find_isolated_prefix(values, row_counts)
    highest_values = _find_isolated_prefix(values[::-1], row_counts[::-1])
    return lowest_values + highest_values


def _find_isolated_prefix(values: np.ndarray, row_counts: np.ndarray) -> list[float]:
    """Return the longest prefix of `values` that is repeated, a minority, and followed by a gap."""
    spacings = np.abs(np.diff(values[: MAX_SENTINEL_COUNT + SPACING_COUNT + 1]))
    max_length = min(MAX_SENTINEL_COUNT, len(values) // 2, len(values) - 2)
    for length in range(max_length, 0, -1):
        prefix_counts = row_counts[:length]
        if prefix_counts.min() < MIN_SENTINEL_ROW_COUNT:
            continue
        is_minority = prefix_counts.sum() < row_counts.sum() / 2
        max_inner_spacing = spacings[length : length + SPACING_COUNT].max()
        if is_minority and spacings[length - 1] >= MIN_SPACING_RATIO * max_inner_spacing:
            return list(values[:length].tolist())
    return []
