"""Gaussian priors on main effects, reparameterized so that their coefficients are independent.

The prior of an effect f is a covariance K between its values at the nodes of an axis. With m the
node mass, K's principal functions f_j (its Karhunen-Loeve basis) are orthonormal under m, and

    f = sum_j beta_j f_j,    beta_j ~ N(0, tau rho_j) independently,

where tau is the variance of the component, which empirical Bayes estimates, and the relative
variances rho_j are K's eigenvalues. So a smoothness penalty becomes a ridge penalty, and because
the smoothest functions have the largest rho_j, the basis can be truncated after a few terms.

Covariances are functions of the knot positions u in [0, 1]: see `compute_knot_positions`.
`interaction_priors` builds the priors of pairwise interactions from the same parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property

import numpy as np

from logitlab.design.block import RowIndexer
from logitlab.design.variables import GridVariable
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.grids import Axis, Grid, interpolate_grid
from logitlab.runtime.kinds import NUMERIC

MAX_CUBIC_SPLINE_FUNCTIONS = 6  # finer detail is left to the random walk
# Principal functions are dropped unless their eigenvalue exceeds both tolerances.
EIGENVALUE_RELATIVE_TOLERANCE = 1e-7
EIGENVALUE_ABSOLUTE_TOLERANCE = 1e-14
WINSORIZING_QUANTILES = (0.002, 0.998)  # so that outliers do not dominate a variable's scale
MIN_INDICATOR_VARIANCE = 1e-12  # avoids dividing by 0 when an indicator is standardized
# A centered random walk on [0, 1] has the mean variance 1/6, so this scales it to about 1.
MONOTONE_VARIANCE_SCALE = 6


class ComponentKind(StrEnum):
    """The type of a variance component. The variances of one kind are shrunk toward each other."""

    LINEAR = auto()
    LEVELS = auto()  # the levels of a categorical variable, as dense terms
    RANDOM_INTERCEPT = auto()  # the levels of a high-cardinality variable, as sparse terms
    MISSING = auto()  # the indicators of sentinel values and of missing values
    CUBIC_SPLINE = auto()
    RANDOM_WALK = auto()
    TENSOR_PRODUCT = auto()
    MONOTONE_TENSOR_PRODUCT = auto()
    RANDOM_SLOPE = auto()  # functions of one variable for each level of a high-cardinality one
    PRODUCT = auto()  # the product of two linear terms, as R's `a:b`


@dataclass(frozen=True, eq=False)
class BasisFunctions:
    """Functions f_j of one variable.

    Attributes:
        axis: The variable's axis, or one with a subset of its nodes.
        node_values: f_j at each node of `axis`, (function_count, node_count).
        relative_variances: rho_j, (function_count,).
    """

    variable: GridVariable
    axis: Axis
    node_values: np.ndarray
    relative_variances: np.ndarray

    @property
    def function_count(self) -> int:
        return len(self.node_values)

    def evaluate_rows(
        self, row_indices: RowIndexer, function_count: int | None = None, dtype: type = np.float32
    ) -> np.ndarray:
        """Evaluate the first `function_count` functions. Return (function_count, row_count)."""
        index = self.variable.locate_rows(row_indices, self.axis)
        return interpolate_grid(self.node_values[:function_count].astype(dtype), index)

    def truncate(self, function_count: int) -> BasisFunctions:
        """Return the first `function_count` functions."""
        return replace(
            self,
            node_values=self.node_values[:function_count],
            relative_variances=self.relative_variances[:function_count],
        )

    def normalize_variances(self) -> BasisFunctions:
        """Return the same functions with relative variances that sum to 1."""
        total_variance = self.relative_variances.sum() or 1
        return replace(self, relative_variances=self.relative_variances / total_variance)


@dataclass(frozen=True, eq=False)
class VarianceComponent:
    """Basis terms that share one variance tau: the coefficient of term t is N(0, tau rho_t).

    Unless it `requires_all_terms`, a fit may use only the first few terms.

    Attributes:
        factors: Zero, one or two bases. Term t is the product over i of function
            `function_indices[i, t]` of `factors[i]`, which is 1 if there are no factors.
        function_indices: (factor_count, basis_size).
        relative_variances: rho_t, (basis_size,). Descending, unless it `requires_all_terms`.
        sign_constraints: The required sign of each coefficient, or 0 if it is free, (basis_size,).
        level_variable: A high-cardinality variable. If given, each term has one coefficient for
            each of its levels, and the level is the faster-varying index.
    """

    kind: ComponentKind
    factors: Sequence[BasisFunctions]
    function_indices: np.ndarray
    relative_variances: np.ndarray
    sign_constraints: np.ndarray
    level_variable: GridVariable | None = None

    @classmethod
    def from_basis(
        cls, kind: ComponentKind, basis: BasisFunctions, sign: int = 0
    ) -> VarianceComponent:
        """Build a component with one term for each function of `basis`."""
        return cls(
            kind,
            factors=[basis],
            function_indices=np.arange(basis.function_count)[None],
            relative_variances=basis.relative_variances,
            sign_constraints=np.full(basis.function_count, sign),
        )

    @cached_property
    def variables(self) -> tuple[GridVariable, ...]:
        factor_variables = tuple(factor.variable for factor in self.factors)
        if self.level_variable:
            return (self.level_variable, *factor_variables)
        return factor_variables

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        factor_axes = tuple(factor.axis for factor in self.factors)
        if self.level_variable:
            return (self.level_variable.axis, *factor_axes)
        return factor_axes

    @property
    def is_interaction(self) -> bool:
        return len(self.variables) > 1

    @property
    def max_basis_size(self) -> int:
        """The number of terms before truncation."""
        return len(self.relative_variances)

    @property
    def repeat_count(self) -> int:
        """The number of coefficients for each term and output."""
        return self.level_variable.axis.node_count if self.level_variable else 1

    @cached_property
    def requires_all_terms(self) -> bool:
        """Whether the basis must not be truncated."""
        return bool(self.level_variable or self.sign_constraints.any())

    def _select_node_values(self, basis_size: int) -> list[np.ndarray]:
        """Return each factor of the first `basis_size` terms, as (basis_size, node_count)."""
        return [
            factor.node_values[function_indices[:basis_size]]
            for factor, function_indices in zip(self.factors, self.function_indices, strict=True)
        ]

    def build_grid(self, coefficients: np.ndarray) -> Grid:
        """Evaluate the component's effect at the nodes of its `axes`.

        With factors f and g, the value at nodes (a, b) is sum_t beta_t f_t(a) g_t(b).

        Args:
            coefficients: Those of the first terms, (output_count, basis_size * repeat_count).
        """
        output_count = len(coefficients)
        coefficients = coefficients.reshape(output_count, -1, self.repeat_count)
        factor_values = self._select_node_values(coefficients.shape[1])
        # Expand along the first axis, to (output_count, node_count, basis_size).
        if self.level_variable:
            expanded = coefficients.transpose(0, 2, 1)
        else:
            expanded = coefficients[:, None, :, 0] * factor_values[0].T
        node_values = expanded @ factor_values[-1] if self.is_interaction else expanded.sum(axis=2)
        return Grid(list(self.axes), node_values, np.zeros(output_count))

    def compute_coefficient_gradient(
        self, node_gradient: np.ndarray, basis_size: int
    ) -> np.ndarray:
        """Backpropagate `node_gradient` through `build_grid`, to the first `basis_size` terms.

        Args:
            node_gradient: The gradient in the grid's flattened node values, (output_count, -1).
            basis_size: The number of terms in use.

        Returns:
            The gradient in the coefficients, (output_count, basis_size * repeat_count).
        """
        output_count = len(node_gradient)
        factor_values = self._select_node_values(basis_size)
        gradient = node_gradient.reshape(output_count, -1, self.axes[-1].node_count)
        if factor_values:
            gradient = gradient @ factor_values[-1].T
        if len(factor_values) == 2:
            return (gradient * factor_values[0].T).sum(axis=1)
        return gradient.mT.reshape(output_count, -1)


def build_base_components(variable: GridVariable) -> list[VarianceComponent]:
    """Build a variable's parametric components: its linear term or levels, and its indicators.

    A date gets no linear term, which would extrapolate. Its random walk stays constant beyond the
    training range.
    """
    knot_count = len(variable.axis.knots)
    if not knot_count:
        return [_build_categorical_component(variable)]

    components = []
    if knot_count > 1 and is_numeric(variable):
        components.append(_build_linear_component(variable))
    # A date's cycles have the same missing rows as its trend, which alone gets the indicators.
    is_cycle_with_trend = variable.axis.cycle and variable.feature.kind.has_trend
    if not is_cycle_with_trend and variable.node_mass[knot_count:].any():
        components.append(_build_missing_component(variable))
    return components


def build_spline_components(variable: GridVariable) -> list[VarianceComponent]:
    """Build a variable's nonlinear components: a random walk, and usually a cubic spline.

    A monotone variable and a date's trend get the random walk only.
    """
    min_knot_count = 3 if is_numeric(variable) else 2  # the linear term already spans two knots
    if len(variable.axis.knots) < min_knot_count:
        return []
    knot_positions = compute_knot_positions(variable)
    components = [build_random_walk_component(variable, knot_positions)]
    if not variable.monotonic_direction and (is_numeric(variable) or variable.axis.cycle):
        covariance = _compute_cubic_spline_covariance(variable, knot_positions)
        basis = compute_principal_functions(
            variable, variable.axis, covariance, MAX_CUBIC_SPLINE_FUNCTIONS
        )
        components.append(
            VarianceComponent.from_basis(ComponentKind.CUBIC_SPLINE, basis.normalize_variances())
        )
    return [component for component in components if component.max_basis_size]


def build_random_walk_component(
    variable: GridVariable, knot_positions: np.ndarray
) -> VarianceComponent:
    """Build a first-order random walk over `knot_positions`.

    For a monotone variable the terms are the walk's centered increments, so that monotonicity is a
    sign constraint on each coefficient. Otherwise they are its principal functions.
    """
    if variable.monotonic_direction:
        hinges = build_hinge_functions(variable, variable.axis, knot_positions)
        means = hinges.node_values @ variable.project_node_mass(variable.axis)
        basis = replace(
            hinges,
            node_values=hinges.node_values - means[:, None],
            relative_variances=MONOTONE_VARIANCE_SCALE * hinges.relative_variances,
        )
    else:
        covariance = compute_random_walk_covariance(variable, knot_positions)
        basis = compute_principal_functions(variable, variable.axis, covariance)
        basis = basis.normalize_variances()
    return VarianceComponent.from_basis(
        ComponentKind.RANDOM_WALK, basis, variable.monotonic_direction
    )


def _build_categorical_component(variable: GridVariable) -> VarianceComponent:
    """Build independent level effects of equal variance."""
    if variable.is_high_cardinality:
        return VarianceComponent(
            ComponentKind.RANDOM_INTERCEPT,
            factors=[],
            function_indices=np.empty((0, 1), int),
            relative_variances=np.ones(1),
            sign_constraints=np.zeros(1),
            level_variable=variable,
        )
    basis = compute_principal_functions(variable, variable.axis, np.eye(variable.axis.node_count))
    return VarianceComponent.from_basis(ComponentKind.LEVELS, basis)


def _build_linear_component(variable: GridVariable) -> VarianceComponent:
    """Build one term: the winsorized, standardized value, which is 0 where it is missing."""
    axis = variable.axis
    knot_count = len(axis.knots)
    knot_mass = variable.node_mass[:knot_count]
    knot_values = _scale_to_unit_interval(_winsorize_knots(variable))
    knot_values -= knot_values @ knot_mass / (knot_mass.sum() or 1)
    std = np.sqrt(knot_values**2 @ knot_mass)
    node_values = np.zeros((1, axis.node_count))
    node_values[0, :knot_count] = knot_values / (std or 1)
    basis = BasisFunctions(variable, axis, node_values, np.ones(1))
    return VarianceComponent.from_basis(ComponentKind.LINEAR, basis, variable.monotonic_direction)


def _build_missing_component(variable: GridVariable) -> VarianceComponent:
    """Build a standardized indicator for each sentinel or missing-value node that has rows.

    An indicator of mass m has rho = m (1 - m), so its unstandardized coefficient has variance tau.
    """
    axis = variable.axis
    knot_count = len(axis.knots)
    node_indices = knot_count + np.flatnonzero(variable.node_mass[knot_count:])
    mass = variable.node_mass[node_indices, None]
    variances = np.maximum(mass * (1 - mass), MIN_INDICATOR_VARIANCE)
    node_values = (np.eye(axis.node_count)[node_indices] - mass) / np.sqrt(variances)
    order = np.argsort(-variances[:, 0])
    basis = BasisFunctions(variable, axis, node_values[order], variances[order, 0])
    return VarianceComponent.from_basis(ComponentKind.MISSING, basis)


def is_numeric(variable: GridVariable) -> bool:
    """Return whether `variable` is numeric, as opposed to temporal or categorical."""
    return variable.feature.kind is NUMERIC


def compute_principal_functions(
    variable: GridVariable,
    axis: Axis,
    covariance: np.ndarray,
    max_function_count: int | None = None,
) -> BasisFunctions:
    """Compute the principal functions of a prior, after centering it under the node mass m.

    With K the centered covariance and M = diag(m), each eigenpair (rho, v) of M^1/2 K M^1/2 gives
    the function f = K M^1/2 v / rho. That equals M^-1/2 v, but is also defined where m is 0. It
    has mean 0 and variance 1 over the rows.

    Args:
        variable: The variable whose rows define m.
        axis: The variable's axis, or one with a subset of its nodes.
        covariance: The prior covariance of the first nodes of `axis`. At the remaining nodes,
            every function is 0, its mean.
        max_function_count: The maximum number of functions, or None for no limit.

    Returns:
        The functions in descending order of rho.
    """
    mass = variable.project_node_mass(axis)
    covered_count = len(covariance)
    covered_mass = mass[:covered_count]
    centering = np.eye(axis.node_count, covered_count)
    centering[:covered_count] -= covered_mass / (covered_mass.sum() or 1)
    covariance = centering @ covariance @ centering.T

    sqrt_mass = np.sqrt(mass)
    eigenvalues, eigenvectors = np.linalg.eigh(sqrt_mass[:, None] * covariance * sqrt_mass)
    tolerance = max(EIGENVALUE_RELATIVE_TOLERANCE * eigenvalues[-1], EIGENVALUE_ABSOLUTE_TOLERANCE)
    leading = np.flatnonzero(eigenvalues > tolerance)[::-1][:max_function_count]
    node_values = (eigenvectors[:, leading].T * sqrt_mass) @ covariance / eigenvalues[leading, None]
    return BasisFunctions(variable, axis, node_values, eigenvalues[leading])


def build_hinge_functions(
    variable: GridVariable, axis: Axis, knot_positions: np.ndarray
) -> BasisFunctions:
    """Build the increments of a random walk: function j rises from 0 at knot j to 1 at knot j + 1.

    Its relative variance is u_(j+1) - u_j. At sentinel and missing-value nodes it takes its mean.
    """
    knot_count = len(knot_positions)
    node_values = np.triu(np.ones((knot_count - 1, axis.node_count)), 1)
    knot_mass = variable.project_node_mass(axis)[:knot_count]
    means = node_values[:, :knot_count] @ knot_mass / knot_mass.sum()
    node_values[:, knot_count:] = means[:, None]
    return BasisFunctions(variable, axis, node_values, np.diff(knot_positions))


def compute_random_walk_covariance(variable: GridVariable, u: np.ndarray) -> np.ndarray:
    """Compute min(u, u') for Brownian motion, or min(u, u') - u u' for a bridge on a cycle."""
    covariance = np.minimum.outer(u, u)
    return covariance - np.outer(u, u) if variable.axis.cycle else covariance


def _compute_cubic_spline_covariance(variable: GridVariable, u: np.ndarray) -> np.ndarray:
    """Compute the covariance of a linear term plus a cubic spline, or of a periodic cubic spline.

    With s = min(u, u') and t = max(u, u'), integrated Brownian motion has the covariance
    s^2 (3 t - s) / 6. The result is u u' plus 6 times that, once from each end of the axis.

    On a cycle it is -(d (1 - d))^2 with d = t - s. That is the periodic cubic spline's kernel up to
    a scale and an additive constant, which centering removes.
    """
    s = np.minimum.outer(u, u)
    t = np.maximum.outer(u, u)
    if variable.axis.cycle:
        return -(((t - s) * (1 - t + s)) ** 2)
    from_left = s**2 * (3 * t - s)
    from_right = (1 - t) ** 2 * (2 - 3 * s + t)
    return np.outer(u, u) + from_left + from_right


def compute_knot_positions(
    variable: GridVariable, main_effect: np.ndarray | None = None, warp_fraction: float = 0
) -> np.ndarray:
    """Compute the knot positions u in [0, 1], (knot_count,).

    A knot's position is the mean of its mid-rank and its winsorized value, each scaled to [0, 1].
    On a cycle it is the phase. Warping adapts the smoothness: it stretches the axis, and so raises
    the prior variance, where `main_effect` changes.

    Args:
        variable: A variable with knots.
        main_effect: The node values of a fitted effect, (output_count, node_count), or None.
        warp_fraction: The weight in u of the cumulative total variation of `main_effect`.
    """
    knots = np.array(variable.axis.knots)
    if variable.axis.cycle:
        positions = knots / CYCLE_PERIODS[variable.axis.cycle]
    else:
        knot_mass = variable.node_mass[: len(knots)]
        rank_positions = _scale_to_unit_interval(np.cumsum(knot_mass) - knot_mass / 2)
        value_positions = _scale_to_unit_interval(_winsorize_knots(variable))
        positions = (rank_positions + value_positions) / 2
    if main_effect is None:
        return positions

    increments = np.diff(main_effect[:, : len(knots)])
    increment_norms = np.square(increments).sum(axis=0) ** 0.5
    if not increment_norms.any():
        return positions
    variation_positions = _scale_to_unit_interval(np.r_[0, np.cumsum(increment_norms)])
    return (1 - warp_fraction) * positions + warp_fraction * variation_positions


def _winsorize_knots(variable: GridVariable) -> np.ndarray:
    """Return the knots clipped to `WINSORIZING_QUANTILES`, unless those quantiles coincide."""
    knots = np.array(variable.axis.knots)
    cumulative_mass = np.cumsum(variable.node_mass[: len(knots)])
    quantile_mass = np.array(WINSORIZING_QUANTILES) * cumulative_mass[-1]
    lower, upper = knots[np.searchsorted(cumulative_mass, quantile_mass)]
    return knots.clip(lower, upper) if upper > lower else knots


def _scale_to_unit_interval(sorted_values: np.ndarray) -> np.ndarray:
    return (sorted_values - sorted_values[0]) / (np.ptp(sorted_values) or 1)
