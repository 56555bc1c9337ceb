"""Purify a fit's interactions, and convert its grids to the effects and grids of a `Model`.

The weighted least-squares fit of an interaction by f(a) + g(b), over the training rows, is moved
into the main effects of a and b, which changes no logit. The remainder has a mean of 0 at every
node of either axis (Lengerich and others, arXiv 1911.04974), except for a roughness penalty: knots
with few rows follow their neighbors, so that sampling noise does not make a main effect jagged.

Notation: B is the interpolation matrix of an axis (see `variables`), and W the diagonal matrix of
the sample weights, which sum to 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.linalg import solveh_banded

from logitlab.design.design import Design
from logitlab.design.variables import GridVariable, get_interpolation_weights, scatter_to_nodes
from logitlab.runtime.effects import Effect
from logitlab.runtime.grids import Axis, Grid, InterpolationIndex, interpolate_grid

MAX_PURIFICATION_ROW_COUNT = 50_000  # more training rows are subsampled at a fixed stride
# The penalty on a squared second difference at a knot, in units of one row's squared error.
ROUGHNESS_PENALTY = 10
# A ridge penalty relative to node mass, so that collinear columns get no large, opposite effects.
RIDGE_PENALTY = 1e-4
DIAGONAL_JITTER = 1e-9  # keeps the Gram matrix positive definite where a node has no rows


def build_purified_effects(
    design: Design,
    coefficients: np.ndarray,
    grids: Sequence[Grid],
    fit_index: int = 0,
    max_row_count: int = MAX_PURIFICATION_ROW_COUNT,
) -> tuple[np.ndarray, list[Effect], list[Grid]]:
    """Return the intercept, effects and grids of a `Model`. Linear interactions are not purified.

    Args:
        design: The design of the fit.
        coefficients: The fit's coefficients on the design's terms, (output_count, term_count).
        grids: The fit's main effects (one axis) and interactions (two axes).
        fit_index: The fit whose training rows define the means.
        max_row_count: The maximum number of those rows to use.

    Returns:
        The intercept, (output_count,); one effect for each feature; and the grids of the temporal
        main effects, followed by those of the interactions.
    """
    intercept, effects = design.build_effects(coefficients, fit_index)
    if not grids:
        return intercept, effects, []
    row_indices = np.flatnonzero(design.training_row_mask[fit_index])
    stride = 1 + (len(row_indices) - 1) // max_row_count
    purifier = _Purifier(design, row_indices[::stride])
    for grid in grids:
        purifier.add_grid(grid)

    effects_by_name = {effect.feature.name: effect for effect in effects}
    temporal_grids = []
    for variable in purifier.main_effects:
        mean, centered_grid = purifier.center_main_effect(variable)
        intercept = intercept + mean
        if variable.feature.kind.is_temporal:
            temporal_grids.append(centered_grid)
        else:
            name = variable.feature.name
            effect = effects_by_name[name]
            increments = centered_grid.node_values.T[: len(effect.coefficients)]
            effects_by_name[name] = replace(effect, coefficients=effect.coefficients + increments)
    return intercept, list(effects_by_name.values()), [*temporal_grids, *purifier.interactions]


class _Purifier:
    """Accumulates grids as main effects and purified interactions.

    Attributes:
        main_effects: The node values on each variable's full axis, (output_count, node_count).
        interactions: The purified grids.
    """

    def __init__(self, design: Design, row_indices: np.ndarray) -> None:
        self.design = design
        sample_weight = design.sample_weight[row_indices]
        self.sample_weight = sample_weight / sample_weight.sum()
        self.locate_rows = cache(
            lambda axis: design.get_variable(axis).locate_rows(row_indices, axis)
        )
        self.main_effects: dict[GridVariable, np.ndarray] = {}
        self.interactions: list[Grid] = []

    def add_grid(self, grid: Grid) -> None:
        if len(grid.axes) == 1:
            self._add_main_effect(grid.axes[0], grid.node_values)
        else:
            self._add_interaction(grid.axes, grid.node_values)

    def _add_main_effect(self, axis: Axis, node_values: np.ndarray) -> None:
        variable = self.design.get_variable(axis)
        full_node_values = interpolate_grid(node_values, variable.locate_nodes(axis))
        self.main_effects[variable] = self.main_effects.get(variable, 0) + full_node_values

    def _add_interaction(self, axes: Sequence[Axis], node_values: np.ndarray) -> None:
        indices = [self.locate_rows(axis) for axis in axes]
        weighted_values = interpolate_grid(node_values, *indices) * self.sample_weight
        mean_logits = weighted_values.sum(axis=1)
        if self.design.uses_splines:
            first, second = _fit_additive_model(indices, axes, self.sample_weight, weighted_values)
            self._add_main_effect(axes[0], first)
            self._add_main_effect(axes[1], second)
            node_values = node_values - first[:, :, None] - second[:, None]
            self._fill_unobserved_nodes(axes, node_values)
            mean_logits *= 0  # the mean has moved into the main effects
        self.interactions.append(Grid(axes, node_values, mean_logits))

    def _fill_unobserved_nodes(self, axes: Sequence[Axis], node_values: np.ndarray) -> None:
        """Set an axis's last node, if it has no rows, to the mean along that axis, in place.

        That node takes missing values and unseen levels. The mean preserves monotonicity.
        """
        for dimension, axis in enumerate(axes, start=1):
            mass = self.design.get_variable(axis).project_node_mass(axis)
            if not mass[-1] > 0:
                view = np.moveaxis(node_values, dimension, -1)
                view[..., -1] = view @ mass

    def center_main_effect(self, variable: GridVariable) -> tuple[np.ndarray, Grid]:
        """Return the mean of a main effect, (output_count,), and its grid with that mean removed.

        If the variable has knots, the mean excludes sentinel and missing values.
        """
        axis = variable.axis
        node_values = self.main_effects[variable]
        mass = scatter_to_nodes(self.locate_rows(axis), self.sample_weight, axis.node_count)
        averaged = slice(len(axis.knots) or axis.node_count)
        mean = node_values[:, averaged] @ mass[averaged] / (mass[averaged].sum() or 1)
        node_values = node_values - mean[:, None]
        if not variable.node_mass[-1] > 0:  # a value never seen in training has no effect
            node_values[:, -1] *= 0
        return mean, Grid([axis], node_values, node_values @ mass)


def _fit_additive_model(
    indices: Sequence[InterpolationIndex],
    axes: Sequence[Axis],
    sample_weight: np.ndarray,
    weighted_values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit values y by B1 f + B2 g with penalized, weighted least squares.

    With G1 and G2 the penalized Gram matrices and C = B1' W B2, the normal equations are

        G1 f + C g = B1' W y,    C' f + G2 g = B2' W y.

    The first axis may have thousands of levels, but G1 is banded. So f is eliminated, and g is
    solved from the Schur complement G2 - C' G1^-1 C.

    Args:
        indices: The rows' interpolation index on each of the two `axes`.
        axes: The axes of f and of g.
        sample_weight: The diagonal of W, (row_count,).
        weighted_values: W y, (output_count, row_count).

    Returns:
        The node values f and g, each (output_count, node_count).
    """
    first_index, second_index = indices
    first_axis, second_axis = axes
    cross_gram = _compute_cross_gram(indices, axes, sample_weight)
    first_bands = _compute_penalized_gram(first_index, first_axis, sample_weight)
    second_bands = _compute_penalized_gram(second_index, second_axis, sample_weight)
    first_rhs = _scatter_outputs(first_index, first_axis, weighted_values)
    second_rhs = _scatter_outputs(second_index, second_axis, weighted_values)

    solution = solveh_banded(first_bands, np.c_[cross_gram, first_rhs], lower=True)
    solved_cross_gram, solved_rhs = np.hsplit(solution, [second_axis.node_count])
    lower_triangle = np.diag(second_bands[1, :-1], -1) + np.diag(second_bands[2, :-2], -2)
    second_gram = np.diag(second_bands[0]) + lower_triangle + lower_triangle.T
    schur_complement = second_gram - cross_gram.T @ solved_cross_gram
    second = np.linalg.solve(schur_complement, second_rhs - cross_gram.T @ solved_rhs)
    first = solved_rhs - solved_cross_gram @ second
    return first.T, second.T


def _scatter_outputs(index: InterpolationIndex, axis: Axis, values: np.ndarray) -> np.ndarray:
    """Compute B' `values`': (output_count, row_count) to (node_count, output_count)."""
    return np.transpose([scatter_to_nodes(index, output, axis.node_count) for output in values])


def _compute_cross_gram(
    indices: Sequence[InterpolationIndex], axes: Sequence[Axis], sample_weight: np.ndarray
) -> np.ndarray:
    """Compute B1' W B2, (first node_count, second node_count)."""
    # Each axis is padded, because a row at the last node has a weight of 0 on the node after it.
    first_size = axes[0].node_count + 1
    second_size = axes[1].node_count + 1
    flat_gram = np.zeros(first_size * second_size)
    for first_nodes, first_weights in get_interpolation_weights(indices[0]):
        for second_nodes, second_weights in get_interpolation_weights(indices[1]):
            flat_indices = first_nodes * second_size + second_nodes
            products = sample_weight * first_weights * second_weights
            flat_gram += np.bincount(flat_indices, products, len(flat_gram))
    return flat_gram.reshape(first_size, second_size)[:-1, :-1]


def _compute_penalized_gram(
    index: InterpolationIndex, axis: Axis, sample_weight: np.ndarray
) -> np.ndarray:
    """Compute B' W B plus the ridge and roughness penalties.

    Returns:
        The diagonal and the two subdiagonals, (3, node_count), as `solveh_banded` takes them.
    """
    mass = scatter_to_nodes(index, sample_weight, axis.node_count)
    bands = np.zeros((3, axis.node_count))
    if index.fractions is not None:
        neighbor_products = sample_weight * index.fractions * (1 - index.fractions)
        bands[1] = np.bincount(index.node_indices, neighbor_products, axis.node_count)
    # Each row of B sums to 1, so each row of B' W B sums to its node's mass.
    diagonal = (mass - bands[1] - np.roll(bands[1], 1)).clip(0)
    bands[0] = diagonal + RIDGE_PENALTY * mass + DIAGONAL_JITTER

    roughness = _compute_roughness_matrix(axis.knots)
    for offset, band in enumerate(bands):
        roughness_band = np.diagonal(roughness, offset)
        band[: len(roughness_band)] += roughness_band * ROUGHNESS_PENALTY / len(sample_weight)
    return bands


def _compute_roughness_matrix(knots: Sequence[float]) -> np.ndarray:
    """Compute S, (knot_count, knot_count), such that f' S f sums the squared second differences.

    The second difference at a knot is the change of slope there, times the harmonic mean of the
    widths of the two adjacent segments.
    """
    widths = np.diff(knots)
    slopes = np.diff(np.eye(len(knots))) / widths
    second_differences = np.diff(slopes) * 2 / (1 / widths[1:] + 1 / widths[:-1])
    return second_differences @ second_differences.T
