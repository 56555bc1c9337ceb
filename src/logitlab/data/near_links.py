"""Detect and group near-duplicate rows, such as those from augmentation with noise.

The distance between two rows is the L1 distance between their normalized ranks in a few columns. A
table has near-duplicates if many rows have a gap in the sorted distances to their neighbors, and
their residuals correlate with the nearest neighbor but not with the first neighbor beyond the gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from logitlab.data.key_candidate import MIN_LINK_COUNT, MIN_Z_SCORE, compute_max_group_size
from logitlab.data.link_columns import LinkColumns, select_lowest_hashes
from logitlab.data.residuals import compute_pair_correlation

MAX_COLUMN_COUNT = 12  # enough to distinguish rows, and few enough for a k-d tree
QUANTILE_SAMPLE_SIZE = 5000  # rows from which ranks are interpolated

# Detection compares QUERY_COUNT rows with a sample of rows from one region of the feature space.
QUERY_COUNT = 600
SAMPLE_SIZE = 4000
MIN_SAMPLE_SIZE = 3 * MIN_LINK_COUNT
# The region results from splits at the median. Ties can leave few rows above the median, so the
# upper side is selected only if it has more than this fraction of the rows.
MIN_UPPER_FRACTION = 0.4
MAX_SPLITS_PER_COLUMN = 4

# A column is ignored if this quantile of its differences between nearest neighbors exceeds
# MAX_DIFFERENCE_RATIO times that of the median column, as for a regenerated timestamp.
DIFFERENCE_QUANTILE = 0.25
MAX_DIFFERENCE_RATIO = 5

# A gap is a ratio above MIN_GAP_RATIO between consecutive distances. The search for one covers at
# most MAX_NEIGHBOR_COUNT neighbors, and at most one in ROWS_PER_NEIGHBOR of the sampled rows.
MIN_GAP_RATIO = 2
MAX_NEIGHBOR_COUNT = 200
ROWS_PER_NEIGHBOR = 10
# Each (minimum fraction of rows with a gap, minimum correlation) suffices. Few rows have a gap by
# chance, so a weaker correlation suffices if most rows have one.
EVIDENCE_THRESHOLDS = ((0.2, 0.5), (0.75, 0.15))
# Beyond the gap, the correlation must be below this value, or this fraction of that within it.
MAX_DISTANT_CORRELATION = 0.1
MAX_DISTANT_CORRELATION_RATIO = 0.25

LINKS_PER_ROW = 6  # larger groups are connected transitively


class Neighborhood(NamedTuple):
    """Rows are near-duplicates within `radius`, in the `column_indices` of a `LinkColumns`."""

    column_indices: list[int]
    radius: float


def find_neighborhood(columns: LinkColumns) -> Neighborhood | None:
    """Return the columns and the radius that link near-duplicates, or None if there are none."""
    column_indices = np.flatnonzero(columns.is_input)[:MAX_COLUMN_COUNT]
    if not any(columns.features[index].is_continuous for index in column_indices):
        return None
    values = [columns.values[index] for index in column_indices]
    quantiles = _compute_quantiles(values, columns.row_hashes)
    sample = columns.select_rows(_sample_region(columns, column_indices))
    ranks = _compute_ranks([sample.values[index] for index in column_indices], quantiles)
    distinct_indices = np.flatnonzero(~pd.DataFrame(ranks).duplicated())
    if len(distinct_indices) < MIN_SAMPLE_SIZE:
        return None
    sample = sample.select_rows(distinct_indices)
    ranks = ranks[distinct_indices]

    distances = _compute_distances(ranks)
    is_preserved = _find_preserved_columns(ranks, distances.argmin(axis=1))
    if not is_preserved.all():
        column_indices = column_indices[is_preserved]
        distances = _compute_distances(ranks[:, is_preserved])
    radius = _find_radius(sample, distances)
    return Neighborhood(column_indices.tolist(), radius) if radius else None


def link_near_duplicates(
    values: Sequence[np.ndarray], radius: float, row_hashes: np.ndarray
) -> np.ndarray:
    """Group rows by the connected components of their neighbors within `radius`.

    A component that is too large for one entity is a dense region. Only its equal rows stay linked.

    Args:
        values: Each column's comparable values, of shape (row_count,).
        radius: The maximum distance between linked rows.
        row_hashes: Hashes of the rows, which make the result independent of the row order.

    Returns:
        Group ids, of shape (row_count,). They need not be consecutive.
    """
    ranks = _compute_ranks(values, _compute_quantiles(values, row_hashes))
    point_ids, first_indices = _find_distinct_points(ranks, row_hashes)
    point_count = len(first_indices)
    group_ids = _find_components(ranks[first_indices], radius)[point_ids]
    is_oversized = np.bincount(group_ids)[group_ids] > compute_max_group_size(len(ranks))
    return np.where(is_oversized, point_count + point_ids, group_ids)


def _find_components(points: np.ndarray, radius: float) -> np.ndarray:
    """Return each point's component in the graph of approximate neighbors within `radius`."""
    point_count = len(points)
    tree = KDTree(points, balanced_tree=False)
    queries = points[tree.indices]  # in tree order, for cache locality
    _, neighbor_indices = tree.query(
        queries, LINKS_PER_ROW + 1, eps=1, p=1, distance_upper_bound=radius, workers=-1
    )
    # The tree pads its results with the index `point_count`.
    query_indices, neighbor_ranks = np.nonzero(neighbor_indices < point_count)
    edges = (tree.indices[query_indices], neighbor_indices[query_indices, neighbor_ranks])
    graph = coo_array((np.ones(len(query_indices), bool), edges), (point_count, point_count))
    return connected_components(graph, directed=False)[1]


def _find_distinct_points(
    ranks: np.ndarray, row_hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index among the distinct rows of `ranks`, and the first row of each."""
    order = np.argsort(row_hashes)
    point_hashes = pd.util.hash_pandas_object(pd.DataFrame(ranks), index=False).to_numpy()
    point_ids = np.empty(len(ranks), np.intp)
    point_ids[order] = pd.factorize(point_hashes[order])[0]
    return point_ids, np.unique_all(point_ids).indices


def _compute_quantiles(values: Sequence[np.ndarray], row_hashes: np.ndarray) -> list[np.ndarray]:
    """Return each column's sorted values in a sample of the rows."""
    row_indices = select_lowest_hashes(row_hashes, QUANTILE_SAMPLE_SIZE)
    return [np.sort(column[row_indices]) for column in values]


def _compute_ranks(values: Sequence[np.ndarray], quantiles: Sequence[np.ndarray]) -> np.ndarray:
    """Return mid-ranks in [0, 1], interpolated in `quantiles`, as (row_count, column_count)."""
    ranks = []
    for column, sorted_values in zip(values, quantiles, strict=True):
        unique_values, counts = np.unique_counts(sorted_values[np.isfinite(sorted_values)])
        if len(unique_values):
            mid_ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
            ranks.append(np.interp(column, unique_values, mid_ranks))
        else:
            ranks.append(np.zeros(len(column)))
    return np.transpose(ranks)


def _sample_region(columns: LinkColumns, column_indices: np.ndarray) -> np.ndarray:
    """Return about SAMPLE_SIZE row indices from one axis-aligned box.

    Unlike a random sample, a box contains the neighbors of most of its rows.
    """
    row_indices = np.flatnonzero(~columns.is_recurring)
    for column_index in np.tile(column_indices, MAX_SPLITS_PER_COLUMN):
        if len(row_indices) <= SAMPLE_SIZE:
            break
        values = columns.values[column_index][row_indices]
        median_rank = len(values) // 2
        is_above = values > np.partition(values, median_rank)[median_rank]
        is_selected = is_above if is_above.mean() > MIN_UPPER_FRACTION else ~is_above
        row_indices = row_indices[is_selected]
    return row_indices[select_lowest_hashes(columns.row_hashes[row_indices], SAMPLE_SIZE)]


def _compute_distances(ranks: np.ndarray) -> np.ndarray:
    """Return the distances from the first QUERY_COUNT rows to all rows, with infinity to itself."""
    distances = cdist(ranks[:QUERY_COUNT], ranks, "cityblock")
    np.fill_diagonal(distances, np.inf)
    return distances


def _find_preserved_columns(ranks: np.ndarray, nearest_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the columns in which the query rows are close to their nearest neighbors."""
    differences = np.abs(ranks[:QUERY_COUNT] - ranks[nearest_indices])
    column_differences = np.quantile(differences, DIFFERENCE_QUANTILE, axis=0)
    positive_differences = column_differences[column_differences > 0]
    median_difference = np.median(positive_differences) if len(positive_differences) else 0.0
    return column_differences <= MAX_DIFFERENCE_RATIO * median_difference


def _find_radius(sample: LinkColumns, distances: np.ndarray) -> float | None:
    """Return the radius that contains near-duplicates, or None if `sample` has none.

    The radius is the median, over the query rows with a gap, of the geometric mean of the distances
    on both sides of their last gap. `distances` has shape (query_count, row_count).
    """
    query_count, row_count = distances.shape
    neighbor_count = min(MAX_NEIGHBOR_COUNT, row_count // ROWS_PER_NEIGHBOR)
    neighbor_indices = np.argsort(distances, axis=1)[:, :neighbor_count]
    sorted_distances = np.take_along_axis(distances, neighbor_indices, axis=1)
    is_gap = sorted_distances[:, 1:] > MIN_GAP_RATIO * sorted_distances[:, :-1]
    query_indices = np.flatnonzero(is_gap.any(axis=1))
    gap_fraction = len(query_indices) / query_count
    min_correlations = [
        min_correlation
        for min_fraction, min_correlation in EVIDENCE_THRESHOLDS
        if gap_fraction >= min_fraction
    ]
    if not min_correlations or len(query_indices) < MIN_LINK_COUNT:
        return None

    # The rank of the first neighbor after each query row's last gap.
    distant_ranks = neighbor_count - 1 - is_gap[query_indices, ::-1].argmax(axis=1)
    nearest_indices = neighbor_indices[query_indices, 0]
    distant_indices = neighbor_indices[query_indices, distant_ranks]
    residuals = sample.compute_residuals(np.arange(row_count))
    nearest = compute_pair_correlation(residuals, query_indices, nearest_indices)
    distant = compute_pair_correlation(residuals, query_indices, distant_indices)
    is_significant = nearest.z_score - max(distant.z_score, 0) > MIN_Z_SCORE
    max_distant_value = max(MAX_DISTANT_CORRELATION, MAX_DISTANT_CORRELATION_RATIO * nearest.value)
    is_local = distant.value < max_distant_value
    if not (is_significant and is_local and nearest.value > min(min_correlations)):
        return None

    inner_distances = sorted_distances[query_indices, distant_ranks - 1]
    outer_distances = sorted_distances[query_indices, distant_ranks]
    return float(np.median(np.sqrt(inner_distances * outer_distances)))
