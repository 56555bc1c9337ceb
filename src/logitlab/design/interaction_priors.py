"""Gaussian priors on pairwise interactions, in the notation of `priors`.

As in smoothing-spline ANOVA, an interaction's covariance is the product of the covariances of its
two margins. So its terms are the products f_i g_j of their principal functions, with the relative
variances rho_i rho_j.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.design.priors import (
    MONOTONE_VARIANCE_SCALE,
    BasisFunctions,
    ComponentKind,
    VarianceComponent,
    build_hinge_functions,
    compute_knot_positions,
    compute_principal_functions,
    compute_random_walk_covariance,
    is_numeric,
)
from logitlab.design.variables import GridVariable
from logitlab.runtime.grids import Axis

# The resolution of one margin of an interaction.
MAX_MARGIN_SEGMENTS = 16
MAX_MARGIN_FUNCTIONS = 10  # of a variable with knots
MAX_MARGIN_LEVELS = 32  # less frequent levels share the last node
MAX_MONOTONE_SEGMENTS = 8  # coarser, since a sign-constrained basis is never truncated

MAX_TENSOR_PRODUCT_TERMS = 48
FUNCTIONS_PER_LEVEL = 2  # of the other variable, for each level of a high-cardinality variable
FUNCTIONS_PER_CYCLE = 2  # that stand in for a cycle's linear term in a linear interaction
# The prior variance of a margin's sentinel and missing-value nodes, before normalization.
MISSING_NODE_VARIANCE = 0.25


@dataclass(frozen=True, eq=False)
class MarginalBasis:
    """The bases that one variable contributes to its interactions.

    Attributes:
        knot_positions: u, (knot_count,). Empty for a categorical variable.
    """

    variable: GridVariable
    knot_positions: np.ndarray

    @classmethod
    def from_variable(
        cls, variable: GridVariable, main_effect: np.ndarray | None = None, warp_fraction: float = 0
    ) -> MarginalBasis:
        """Build the margin of `variable`. The arguments are those of `compute_knot_positions`."""
        if not variable.axis.knots:
            return cls(variable, np.empty(0))
        return cls(variable, compute_knot_positions(variable, main_effect, warp_fraction))

    @cached_property
    def principal_functions(self) -> BasisFunctions:
        """The principal functions of the margin's prior, on a coarsened axis.

        Levels are independent. Knots follow a random walk, plus a linear term if the variable is
        numeric, and are independent of the sentinel and missing-value nodes.
        """
        variable = self.variable
        axis, u = self._coarsen_axis(MAX_MARGIN_SEGMENTS)
        covariance = np.eye(axis.node_count)
        if not axis.knots:
            return compute_principal_functions(variable, axis, covariance).normalize_variances()

        knot_count = len(u)
        knot_covariance = compute_random_walk_covariance(variable, u)
        if is_numeric(variable):
            knot_covariance += np.outer(u, u)
        knot_mass = variable.project_node_mass(axis)[:knot_count]
        centering = np.eye(knot_count) - knot_mass / (knot_mass.sum() or 1)
        covariance *= MISSING_NODE_VARIANCE
        covariance[:knot_count, :knot_count] = centering @ knot_covariance @ centering.T
        basis = compute_principal_functions(variable, axis, covariance, MAX_MARGIN_FUNCTIONS)
        return basis.normalize_variances()

    @cached_property
    def nonnegative_functions(self) -> BasisFunctions:
        """Functions with values in [0, 1], for interactions under a monotonicity constraint.

        A monotone variable has hinges that are monotone in its direction. Any other has the hat
        function or indicator of each node that has rows.
        """
        variable = self.variable
        axis, u = self._coarsen_axis(MAX_MONOTONE_SEGMENTS)
        if variable.monotonic_direction:
            hinges = build_hinge_functions(variable, axis, u)
            if variable.monotonic_direction > 0:
                return hinges
            return replace(hinges, node_values=1 - hinges.node_values)

        node_values = np.eye(axis.node_count)
        mass = variable.project_node_mass(axis)
        if axis.cycle:  # the first and last knots are the same phase, so they share a function
            last_knot_index = len(u) - 1
            node_values[0, last_knot_index] = 1
            mass[last_knot_index] = 0
        return BasisFunctions(
            variable, axis, node_values[mass > 0], np.ones(np.count_nonzero(mass))
        )

    def _coarsen_axis(self, max_segment_count: int) -> tuple[Axis, np.ndarray]:
        """Return an axis with fewer nodes, and the positions u of its knots.

        It keeps the most frequent levels, or the knots nearest to evenly spaced positions.
        """
        axis = self.variable.axis
        u = self.knot_positions
        if axis.level_codes:
            return _select_frequent_levels(self.variable), u
        if len(u) <= max_segment_count + 1:
            return axis, u
        even_positions = np.linspace(0, 1, max_segment_count + 1)
        nearest_indices = np.abs(u - even_positions[:, None]).argmin(axis=1)
        knot_indices = np.unique(np.r_[0, nearest_indices, len(u) - 1])
        knots = np.array(axis.knots)[knot_indices]
        return replace(axis, knots=tuple(knots.tolist())), u[knot_indices]


def _select_frequent_levels(variable: GridVariable) -> Axis:
    """Return the axis of the `MAX_MARGIN_LEVELS` most frequent levels of `variable`."""
    codes_by_frequency = np.argsort(-variable.node_mass[:-1], kind="stable")
    level_codes = np.sort(codes_by_frequency[:MAX_MARGIN_LEVELS])
    return replace(variable.axis, level_codes=tuple(level_codes.tolist()))


def build_tensor_product(
    first: BasisFunctions, second: BasisFunctions, max_term_count: int | None, sign: int = 0
) -> VarianceComponent:
    """Build the `max_term_count` products f_i g_j with the largest rho_i rho_j, or all if None.

    `sign` is the sign constraint on every coefficient.
    """
    relative_variances = np.outer(first.relative_variances, second.relative_variances).ravel()
    flat_indices = np.argsort(-relative_variances, kind="stable")[:max_term_count]
    return VarianceComponent(
        ComponentKind.TENSOR_PRODUCT,
        factors=[first, second],
        function_indices=np.array(np.divmod(flat_indices, second.function_count)),
        relative_variances=relative_variances[flat_indices],
        sign_constraints=np.full(len(flat_indices), sign),
    )


def build_interaction_component(first: MarginalBasis, second: MarginalBasis) -> VarianceComponent:
    """Build the nonlinear interaction of two variables."""
    if first.variable.monotonic_direction or second.variable.monotonic_direction:
        return _build_monotone_interaction(first, second)
    if level_variable := get_level_variable(first.variable, second.variable):
        other_margin = second if level_variable is first.variable else first
        basis = other_margin.principal_functions.truncate(FUNCTIONS_PER_LEVEL)
        component = VarianceComponent.from_basis(ComponentKind.RANDOM_SLOPE, basis)
        return replace(component, level_variable=level_variable)
    return build_tensor_product(
        first.principal_functions, second.principal_functions, MAX_TENSOR_PRODUCT_TERMS
    )


def _build_monotone_interaction(first: MarginalBasis, second: MarginalBasis) -> VarianceComponent:
    """Build an interaction that is monotone in each of its variables that is constrained.

    The terms are products f g of nonnegative functions, with nonnegative coefficients. If both
    variables are monotone, -(1 - f)(1 - g) has the same directions as f g. So the terms
    (1 - f)(1 - g) are added, with nonpositive coefficients.
    """
    bases = [first.nonnegative_functions, second.nonnegative_functions]
    products = build_tensor_product(bases[0], bases[1], max_term_count=None, sign=1)
    component = replace(
        products,
        kind=ComponentKind.MONOTONE_TENSOR_PRODUCT,
        relative_variances=products.relative_variances * MONOTONE_VARIANCE_SCALE,
    )
    if not (first.variable.monotonic_direction and second.variable.monotonic_direction):
        return component

    complement_indices = component.function_indices + [[basis.function_count] for basis in bases]
    return replace(
        component,
        factors=[_append_complements(basis) for basis in bases],
        function_indices=np.c_[component.function_indices, complement_indices],
        relative_variances=np.tile(component.relative_variances, 2),
        sign_constraints=np.r_[component.sign_constraints, -component.sign_constraints],
    )


def _append_complements(basis: BasisFunctions) -> BasisFunctions:
    """Return the functions f of `basis`, followed by the functions 1 - f."""
    return replace(
        basis,
        node_values=np.r_[basis.node_values, 1 - basis.node_values],
        relative_variances=np.tile(basis.relative_variances, 2),
    )


def get_level_variable(first: GridVariable, second: GridVariable) -> GridVariable | None:
    """Return the variable whose levels get random slopes in this interaction, or None.

    That is the one with more levels, if it is high-cardinality and neither is monotone.
    """
    if first.monotonic_direction or second.monotonic_direction:
        return None
    larger = max(first, second, key=lambda variable: len(variable.axis.level_codes))
    return larger if larger.is_high_cardinality else None


def build_linear_interaction(first: GridVariable, second: GridVariable) -> VarianceComponent:
    """Build all products of the linear terms of two variables, as R's `a:b` does."""
    products = build_tensor_product(
        _build_linear_basis(first), _build_linear_basis(second), max_term_count=None
    )
    return replace(products, kind=ComponentKind.PRODUCT)


def _build_linear_basis(variable: GridVariable) -> BasisFunctions:
    """Build a variable's factor of a linear interaction, with relative variances of 1.

    A number is its value, or its mean where it is missing. A categorical variable has an indicator
    for each level but the first. A cycle, or a constant that can be missing, has its leading
    principal functions.
    """
    axis = variable.axis
    knot_count = len(axis.knots)
    if axis.cycle or knot_count == 1:
        basis = MarginalBasis.from_variable(variable).principal_functions
        axis = basis.axis
        node_values = basis.node_values[:FUNCTIONS_PER_CYCLE]
    elif knot_count:
        mean = np.average(axis.knots, weights=variable.node_mass[:knot_count])
        axis = replace(axis, knots=(axis.knots[0], axis.knots[-1]), is_linear=True)
        node_values = np.r_[axis.knots, [mean] * (axis.node_count - 2)][None]
    else:
        if variable.is_high_cardinality:
            axis = _select_frequent_levels(variable)
        has_rows = variable.project_node_mass(axis) > 0
        node_values = np.eye(axis.node_count)[has_rows][1:]
    return BasisFunctions(variable, axis, node_values, np.ones(len(node_values)))
