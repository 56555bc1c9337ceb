"""Grid variables: each row's coordinate on the `Axis` of a column.

A function of a variable is stored as its values at the axis's nodes and is linear between knots.
So its values at the rows are B f, where B, of shape (row_count, node_count), holds the hat
functions (degree-1 B-splines) of the knots and the indicators of all other nodes. B is never
formed: an `InterpolationIndex` holds its one or two nonzero entries per row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.design.block import BlockInputs, RowIndexer
from logitlab.design.knots import select_knots
from logitlab.metrics import to_frequency_weights
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.feature import Feature, NumericEncoding
from logitlab.runtime.grids import Axis, InterpolationIndex, interpolate_grid

# With more levels than this, a categorical variable's terms are sparse and never made dense.
HIGH_CARDINALITY_THRESHOLD = 64
# Phases within a cycle are rounded, so that floating-point error does not split equal ones.
PHASE_DECIMALS = 7


@dataclass(frozen=True, eq=False)
class GridVariable:
    """A categorical or numeric column, a date's trend, or one cycle of a date or a time.

    Attributes:
        coordinates: Each row's node index plus its fraction of the way to the next node,
            (row_count,). Integers for a categorical variable.
        node_mass: Each node's fraction of the total sample weight, (node_count,).
        monotonic_direction: 1 or -1 if the last class's probability must be nondecreasing or
            nonincreasing in the variable, else 0.
    """

    feature: Feature
    axis: Axis
    coordinates: np.ndarray
    node_mass: np.ndarray
    monotonic_direction: int

    @property
    def is_high_cardinality(self) -> bool:
        return len(self.axis.level_codes) > HIGH_CARDINALITY_THRESHOLD

    @cached_property
    def _node_coordinate_cache(self) -> dict[Axis, np.ndarray]:
        return {}

    def project_nodes(self, axis: Axis) -> np.ndarray:
        """Return the coordinate of each node on `axis`, which has a subset of the nodes."""
        coordinates = self._node_coordinate_cache.get(axis)
        if coordinates is None:
            if axis.knots:
                knot_count = len(axis.knots)
                knot_coordinates = np.interp(self.axis.knots, axis.knots, np.arange(knot_count))
                coordinates = np.r_[knot_coordinates, np.arange(knot_count, axis.node_count)]
            else:
                coordinates = axis.locate_rows(np.arange(self.axis.node_count)).node_indices
            self._node_coordinate_cache[axis] = coordinates
        return coordinates

    def locate_nodes(self, axis: Axis) -> InterpolationIndex:
        """Return `project_nodes(axis)` as an interpolation index."""
        coordinates = self.project_nodes(axis)
        return InterpolationIndex(coordinates.astype(np.intp), coordinates % 1)

    def locate_rows(self, row_indices: RowIndexer, axis: Axis | None = None) -> InterpolationIndex:
        """Return the interpolation index of the rows at `row_indices`.

        Args:
            row_indices: Rows of the design.
            axis: An axis with a subset of the variable's nodes. Defaults to the variable's axis.
        """
        coordinates = self.coordinates[row_indices]
        if not self.axis.knots:
            node_indices = coordinates if axis is None else self.project_nodes(axis)[coordinates]
            return InterpolationIndex(node_indices, None)

        dtype = coordinates.dtype
        node_indices = coordinates.astype(np.intp)
        fractions = coordinates - node_indices.astype(dtype)
        if axis is None or len(axis.knots) == len(self.axis.knots):
            return InterpolationIndex(node_indices, fractions)

        # Each segment of the variable's axis lies within one segment of the coarser `axis`.
        coarse_coordinates = self.project_nodes(axis)
        coarse_indices = coarse_coordinates.astype(np.intp)
        segment_starts = (coarse_coordinates - coarse_indices).astype(dtype)
        segment_widths = np.diff(coarse_coordinates, append=0).astype(dtype)
        coarse_fractions = segment_starts[node_indices] + segment_widths[node_indices] * fractions
        return InterpolationIndex(coarse_indices[node_indices], coarse_fractions)

    def project_node_mass(self, axis: Axis) -> np.ndarray:
        """Return the node mass of `axis`, which has a subset of the variable's nodes."""
        return scatter_to_nodes(self.locate_nodes(axis), self.node_mass, axis.node_count)


def get_interpolation_weights(
    index: InterpolationIndex,
) -> list[tuple[np.ndarray, np.ndarray | float]]:
    """Return the nonzero entries of B as (node indices, weights): one pair per adjacent node."""
    node_indices, fractions = index
    if fractions is None:
        return [(node_indices, 1.0)]
    return [(node_indices, 1 - fractions), (node_indices + 1, fractions)]


def interpolate_last_axis(node_values: np.ndarray, index: InterpolationIndex) -> np.ndarray:
    """Interpolate `node_values`, (..., node_count), at `index`. Return (..., row_count)."""
    flat_values = interpolate_grid(node_values.reshape(-1, node_values.shape[-1]), index)
    return flat_values.reshape(*node_values.shape[:-1], -1)


def scatter_to_nodes(index: InterpolationIndex, values: np.ndarray, node_count: int) -> np.ndarray:
    """Compute B' `values`, the transpose of interpolation: (row_count,) to (node_count,)."""
    node_sums = np.bincount(index.node_indices, values, node_count)
    if index.fractions is not None:
        moved_to_next_node = np.bincount(index.node_indices, values * index.fractions, node_count)
        node_sums -= np.diff(moved_to_next_node, prepend=0)
    return node_sums


def build_variables(inputs: BlockInputs, segment_count: int) -> list[GridVariable]:
    """Build the variables of all features, omitting constant ones.

    Args:
        inputs: The features and their training rows.
        segment_count: The maximum number of segments on an axis whose knots are chosen here.
    """
    frequency_weights = to_frequency_weights(inputs.sample_weight)

    def build_feature_variables(feature: Feature) -> list[GridVariable]:
        return list(_iter_feature_variables(feature, inputs, frequency_weights, segment_count))

    variables = []
    for feature_variables in inputs.parallel_map(build_feature_variables, inputs.features):
        variables.extend(feature_variables)
    return variables


def _iter_feature_variables(
    feature: Feature, inputs: BlockInputs, frequency_weights: np.ndarray, segment_count: int
) -> Iterator[GridVariable]:
    """Yield a variable for each axis of `feature` that has mass at more than one node."""
    row_indices = inputs.row_indices
    encoded: Any = feature.encode(inputs.frame[feature.name], {})
    if isinstance(encoded, NumericEncoding):
        encoded = encoded._replace(
            term_values=encoded.term_values[:1, row_indices],
            sentinel_indices=encoded.sentinel_indices[row_indices],
            unclipped_values=encoded.unclipped_values[row_indices],
        )
        axes = list(_iter_numeric_axes(feature, encoded, frequency_weights, segment_count))
        direction = inputs.monotonic_directions.get(feature.name, 0)
    else:
        encoded = encoded[row_indices]
        axes = [Axis(feature.name, level_codes=tuple(range(len(feature.levels))))]
        direction = 0

    for axis in axes:
        node_indices, fractions = axis.locate_rows(encoded)
        if fractions is None:
            coordinates = node_indices.astype(np.int32)
        else:
            coordinates = (node_indices + fractions).astype(inputs.dtype)
        variable = GridVariable(feature, axis, coordinates, np.empty(0), direction)
        node_weights = scatter_to_nodes(
            variable.locate_rows(slice(None)), frequency_weights, axis.node_count
        ).clip(0)
        if np.count_nonzero(node_weights) > 1:
            yield replace(variable, node_mass=node_weights / node_weights.sum())


def _iter_numeric_axes(
    feature: Feature, encoded: NumericEncoding, frequency_weights: np.ndarray, segment_count: int
) -> Iterator[Axis]:
    """Yield the axis of a feature's value or trend, if it has one, then one for each cycle."""
    has_value = ~np.isnan(encoded.unclipped_values)
    base_axis = Axis(feature.name, sentinel_count=len(feature.sentinel_values))
    if feature.kind.has_trend:
        values = encoded.term_values[0, has_value]
        if not len(values):
            yield replace(base_axis, knots=(0.0,))
        elif not np.ptp(values):  # one knot still separates present from missing values
            yield replace(base_axis, knots=(float(values[0]),))
        elif feature.knots:
            yield replace(base_axis, knots=tuple(feature.knots))
        else:
            knots = select_knots(values, frequency_weights[has_value], segment_count)
            yield replace(base_axis, knots=tuple(knots.tolist()))
    if not has_value.any():
        return
    for cycle in feature.cycles:
        period = CYCLE_PERIODS[cycle]
        phases = np.round(encoded.unclipped_values[has_value] % period, PHASE_DECIMALS) % period
        phase_knots = select_knots(phases, frequency_weights[has_value], segment_count)
        knots = np.unique(np.r_[0, phase_knots, period])
        yield replace(base_axis, knots=tuple(knots.tolist()), cycle=cycle)
