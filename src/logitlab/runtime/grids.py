"""Interpolate linearly on the grids that represent interactions and the splines of dates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .dates import CYCLE_PERIODS
from .feature import NumericEncoding


class InterpolationIndex(NamedTuple):
    """The position of each row on an `Axis`, as arrays of shape `(row_count,)`.

    Attributes:
        node_indices: The node at the start of the row's segment.
        fractions: The relative distance from that node to the next. None on a categorical axis.
    """

    node_indices: np.ndarray
    fractions: np.ndarray | None


@dataclass(frozen=True)
class Axis:
    """The nodes of a grid along one column.

    A continuous axis has a node for each of `knots`, and then one for each sentinel value. A
    categorical axis has a node for each of `level_codes`. Both end with one more node, for missing
    values and for all other levels respectively.

    Attributes:
        cycle: A key of `CYCLE_PERIODS`, if `knots` are days since the start of that cycle.
        is_linear: Whether the axis has one segment, which is extrapolated linearly. Otherwise the
            grid is constant beyond the outer knots.
        level_codes: Indices into the `levels` of the column's feature.
    """

    column: str
    knots: tuple[float, ...] = ()
    sentinel_count: int = 0
    cycle: str | None = None
    is_linear: bool = False
    level_codes: tuple[int, ...] = ()

    @property
    def node_count(self) -> int:
        return len(self.knots) + self.sentinel_count + len(self.level_codes) + 1

    def locate_rows(self, encoded: Any) -> InterpolationIndex:
        """Return the position of each row, from the result of `Feature.encode`."""
        if not isinstance(encoded, NumericEncoding):
            level_count = len(self.level_codes)
            # The last entry is the node for other levels, and all higher codes are clipped to it.
            nodes_by_code = np.full(max(self.level_codes, default=0) + 2, level_count)
            nodes_by_code[list(self.level_codes)] = np.arange(level_count)
            return InterpolationIndex(nodes_by_code.take(encoded, mode="clip"), None)

        if self.cycle:
            values = encoded.unclipped_values % CYCLE_PERIODS[self.cycle]
        else:
            values = encoded.term_values[0]
        if self.is_linear:
            positions = (values - self.knots[0]) / np.ptp(self.knots)
            node_indices = np.zeros(len(values))
        else:
            positions = np.interp(values, self.knots, np.arange(len(self.knots)))
            node_indices = np.floor(positions)
        is_missing = np.isnan(values)
        if is_missing.any():
            sentinel_indices = encoded.sentinel_indices[is_missing]
            node_offsets = np.where(sentinel_indices < 0, self.sentinel_count, sentinel_indices)
            positions[is_missing] = node_indices[is_missing] = len(self.knots) + node_offsets
        return InterpolationIndex(node_indices.astype(np.intp), positions - node_indices)


def interpolate_grid(
    node_values: np.ndarray, *indices: InterpolationIndex, out: np.ndarray | None = None
) -> np.ndarray:
    """Interpolate `node_values` linearly along one axis, or bilinearly along two.

    Args:
        node_values: Shape `(output_count, node_count)` or `(output_count, node_count, node_count)`.
        *indices: The positions of the rows, one argument per axis.
        out: An optional array to hold the result.

    Returns:
        An array of shape `(output_count, row_count)`.
    """
    flat_values = node_values.reshape(len(node_values), -1)
    strides = (*node_values.shape[2:], 1)
    flat_indices = indices[0].node_indices
    if len(indices) > 1:
        flat_indices = flat_indices * strides[0] + indices[1].node_indices
    axis_steps = [(index.fractions, stride) for index, stride in zip(indices, strides, strict=True)]
    return _interpolate_axes(flat_values, flat_indices, axis_steps, out)


def _interpolate_axes(
    flat_values: np.ndarray,
    flat_indices: np.ndarray,
    axis_steps: Sequence[tuple[np.ndarray | None, int]],
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Interpolate recursively, along one axis for each `(fractions, stride)` in `axis_steps`.

    Along an axis, the result is v(i) + fractions * (v(i + stride) - v(i)), where i is
    `flat_indices` and v is the interpolation along the remaining axes.
    """
    if not axis_steps:
        # The last node has no successor. Its fraction is 0, so a clipped index has no effect.
        return flat_values.take(flat_indices, axis=1, out=out, mode="clip")
    (fractions, stride), *remaining_steps = axis_steps
    values = _interpolate_axes(flat_values, flat_indices, remaining_steps, out)
    if fractions is not None:
        increments = _interpolate_axes(flat_values, flat_indices + stride, remaining_steps)
        increments -= values
        increments *= fractions
        values += increments
    return values


@dataclass(frozen=True)
class Grid:
    """The contribution to the logits of a pairwise interaction, or of a date's trend or cycle.

    Attributes:
        axes: One or two axes.
        node_values: The contribution at each node, in the shape that `interpolate_grid` takes.
        mean_logits: The mean contribution over the training rows, of shape `(output_count,)`.
    """

    axes: Sequence[Axis]
    node_values: np.ndarray
    mean_logits: np.ndarray

    @property
    def columns(self) -> tuple[str, ...]:
        """The distinct columns of `axes`, in order."""
        return tuple(dict.fromkeys(axis.column for axis in self.axes))
