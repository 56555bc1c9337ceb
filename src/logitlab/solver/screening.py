"""Score tests for candidate terms: how much each would add to a fit's log marginal likelihood.

Notation: r is the negative gradient of the loss in a row's logit, and c its second derivative. A
term x has the score g = sum(r x) and the information h = sum(c x^2). Under the Laplace
approximation, with the other coefficients fixed, adding it with the prior variance v = tau rho
raises the log marginal likelihood by the gain

    (g^2 v / (1 + v h) - log(1 + v h)) / 2.

A component's gain is the sum over its terms and outputs, maximized over a grid of tau. Under a
dispersion phi, both g and h are divided by phi.

If the rows of F are the functions of all variables, the g and h of all their pairwise products are
F diag(r) F' and F^2 diag(c) (F^2)'. So all interactions are screened with two matrix products.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from logitlab.design.interaction_priors import (
    FUNCTIONS_PER_LEVEL,
    MarginalBasis,
    get_level_variable,
)
from logitlab.design.priors import BasisFunctions, VarianceComponent
from logitlab.design.variables import GridVariable, scatter_to_nodes
from logitlab.solver.loss_evaluation import allocate_aligned, as_shared_tensor
from logitlab.solver.sampling import sample_by_importance
from logitlab.solver.tf_runtime import tf

# The values of tau that are tried.
COARSE_VARIANCE_GRID = np.array([0.002, 0.01, 0.05, 0.25, 1.25, 6], np.float32)

# The limits on the number of functions in F: see `_compute_function_budget`.
MAX_SCREENED_FUNCTIONS = 6  # for a variable with knots
MAX_SCREENED_LEVELS = 16  # for a categorical variable
MAX_SCREENING_OPERATIONS = 2e10  # multiplications in F diag(r) F'
MAX_FUNCTION_COUNT = 2000  # with one output; it bounds the memory for g and h
MAX_FUNCTIONS_PER_ROW = 2
MAX_GUARANTEED_VARIABLES = 3000  # with one output, so many get a function despite those limits
FIRST_FUNCTION_PRIORITY = 2  # a bonus that ranks all first functions above all later ones

# g and h are estimated from samples, whose sizes follow the effective row count.
EFFECTIVE_ROW_SCALE = 3  # a row counts fully from 1/3 of the mean absolute residual
SCORE_ROWS_PER_EFFECTIVE_ROW = 1.5
EFFECTIVE_ROWS_PER_INFORMATION_ROW = 3
MIN_SAMPLE_ROW_COUNT = 2000
ZERO_GUARD = 1e-30  # keeps importances and denominators positive

# The calibration of h: see `_estimate_unexplained_fraction`.
CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom
MIN_UNEXPLAINED_FRACTION = 0.02
CALIBRATION_FUNCTION_THRESHOLD = 10  # the median needs more functions than this
MAX_CALIBRATION_FUNCTIONS = 500  # the number of rows of g that the median is taken over

# Chunks are sized to stay in the CPU cache.
CHUNK_ROW_COUNT = 2048
CHUNK_ELEMENT_COUNT = 2**15


class Residuals(NamedTuple):
    """r and c at the design's rows `row_indices`, each (output_count, row_count)."""

    row_indices: np.ndarray
    negative_gradient: np.ndarray
    hessian_diagonal: np.ndarray


class LikelihoodGain(NamedTuple):
    """A component's gain in log marginal likelihood, and the tau that maximizes it."""

    log_bayes_factor: float
    prior_variance: float


class _ScreenedFunctions(NamedTuple):
    """F: the leading principal functions of the screened variables, in consecutive rows.

    Attributes:
        variable_indices: The variables that have at least one function, (screened_count,).
        starts: The first row of each of those variables, (screened_count,).
        counts: The number of rows of each of those variables, (screened_count,).
        values: F, (function_count, row_count).
        relative_variances: Each function's rho, (function_count,).
    """

    variable_indices: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    values: np.ndarray
    relative_variances: np.ndarray


def compute_term_gains(g: np.ndarray, h: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Compute the gain of each term, with broadcasting, summed over the outputs on axis 0."""
    signal_to_noise = v * h
    return (g * g * v / (1 + signal_to_noise) - np.log1p(signal_to_noise)).sum(axis=0) / 2


def iter_component_gains(
    components: Sequence[VarianceComponent], residuals: Residuals
) -> Iterator[float]:
    """Yield the gain of each main-effect component.

    r and c are summed at the nodes once for each run of components of one variable. So h uses the
    interpolation of a function's squared node values in place of its square.
    """
    for variable, variable_components in itertools.groupby(
        components, key=lambda component: component.variables[0]
    ):
        index = variable.locate_rows(residuals.row_indices)
        node_count = variable.axis.node_count
        node_g = np.array(
            [scatter_to_nodes(index, r, node_count) for r in residuals.negative_gradient]
        )
        node_h = np.array(
            [scatter_to_nodes(index, c, node_count) for c in residuals.hessian_diagonal]
        )
        for component in variable_components:
            if component.factors:
                node_values = component.factors[0].node_values
                g = node_g @ node_values.T
                h = node_h @ node_values.T**2
            else:  # a random intercept has one term for each node
                g = node_g
                h = node_h
            v = COARSE_VARIANCE_GRID[:, None] * component.relative_variances
            yield compute_term_gains(g[:, None], h[:, None], v).sum(axis=1).max()


def compute_interaction_gains(
    margins: Sequence[MarginalBasis],
    effect_sizes: np.ndarray,
    residuals: Residuals,
    dispersions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the gain of the interaction of every two variables, each considered alone.

    Args:
        margins: Each variable's marginal basis.
        effect_sizes: The size of each variable's fitted effects, (variable_count,). Variables with
            larger effects are screened with more functions.
        residuals: r and c of the current fit.
        dispersions: Each variable's phi, (variable_count,). An interaction takes the smaller one.

    Returns:
        The gains as a strictly upper triangular matrix, (variable_count, variable_count), and the
        tau that gives each. The gain is 0 if a variable was not screened.
    """
    absolute_residuals = np.abs(residuals.negative_gradient)
    relative_residuals = absolute_residuals / absolute_residuals.mean(axis=1, keepdims=True)
    effective_row_counts = np.minimum(relative_residuals * EFFECTIVE_ROW_SCALE, 1).sum(axis=1)
    budget = _compute_function_budget(
        effective_row_counts, len(residuals.row_indices), len(margins)
    )
    bases = [margin.principal_functions for margin in margins]
    function_counts = _allocate_functions(bases, effect_sizes, budget)
    functions = _evaluate_functions(bases, function_counts, residuals.row_indices)

    g, h = _estimate_product_statistics(functions, residuals, effective_row_counts, dispersions)
    gains, variances = _sum_gains_by_pair(functions, g, h, len(margins))
    variables = [margin.variable for margin in margins]
    for pair, gain_by_variance in _iter_random_slope_gains(
        variables, functions, residuals, dispersions
    ):
        gains[pair] = gain_by_variance.max()
        variances[pair] = COARSE_VARIANCE_GRID[gain_by_variance.argmax()]
    return np.triu(gains, 1), variances


def _compute_function_budget(
    effective_row_counts: np.ndarray, row_count: int, variable_count: int
) -> int:
    """Return the maximum number of functions in F, given each output's effective row count."""
    output_count = len(effective_row_counts)
    operation_limit = np.sqrt(MAX_SCREENING_OPERATIONS / effective_row_counts.sum())
    memory_limit = MAX_FUNCTION_COUNT / np.sqrt(output_count)
    limit = int(min(operation_limit, memory_limit, MAX_FUNCTIONS_PER_ROW * row_count))
    return max(limit, min(variable_count, MAX_GUARANTEED_VARIABLES // output_count))


def _allocate_functions(
    bases: Sequence[BasisFunctions], effect_sizes: np.ndarray, budget: int
) -> np.ndarray:
    """Return how many functions of each basis to screen, at most `budget` in total.

    First functions take precedence. Function j has the priority (rho_j / rho_0)(1 + e), with e its
    variable's effect size relative to the largest.
    """
    relative_sizes = effect_sizes / (effect_sizes.max() or 1)
    priorities = []
    for basis, relative_size in zip(bases, relative_sizes, strict=True):
        max_count = MAX_SCREENED_FUNCTIONS if basis.axis.knots else MAX_SCREENED_LEVELS
        variance_ratios = basis.relative_variances[:max_count] / basis.relative_variances[0]
        basis_priorities = variance_ratios * (1 + relative_size)
        basis_priorities[0] += FIRST_FUNCTION_PRIORITY
        priorities.append(basis_priorities)
    basis_indices = np.repeat(np.arange(len(bases)), list(map(len, priorities)))
    selected = np.argsort(-np.concatenate(priorities), kind="stable")[:budget]
    return np.bincount(basis_indices[selected], minlength=len(bases))


def _evaluate_functions(
    bases: Sequence[BasisFunctions], function_counts: np.ndarray, row_indices: np.ndarray
) -> _ScreenedFunctions:
    """Build F from the first `function_counts[i]` functions of `bases[i]`."""
    variable_indices = np.flatnonzero(function_counts)
    counts = function_counts[variable_indices]
    truncated_bases = [
        basis.truncate(count) for basis, count in zip(bases, function_counts, strict=True) if count
    ]
    relative_variances = np.concatenate([basis.relative_variances for basis in truncated_bases])
    return _ScreenedFunctions(
        variable_indices,
        starts=np.cumsum(counts) - counts,
        counts=counts,
        values=np.concatenate([basis.evaluate_rows(row_indices) for basis in truncated_bases]),
        relative_variances=relative_variances.astype(np.float32),
    )


def _estimate_product_statistics(
    functions: _ScreenedFunctions,
    residuals: Residuals,
    effective_row_counts: np.ndarray,
    dispersions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate g / phi and h / phi for all products of two functions, each centered under c.

    Returns:
        Two arrays of shape (output_count, function_count, function_count).
    """
    function_count = len(functions.values)
    phi = np.repeat(dispersions[functions.variable_indices], functions.counts).astype(np.float32)
    g, h = np.empty((2, len(effective_row_counts), function_count, function_count), np.float32)
    for output_index, row_count in enumerate(effective_row_counts):
        r = residuals.negative_gradient[output_index]
        c = residuals.hessian_diagonal[output_index]
        means = functions.values @ c / c.sum()
        centered = functions.values - means[:, None]
        g[output_index] = _estimate_sandwich(centered, r, SCORE_ROWS_PER_EFFECTIVE_ROW * row_count)
        h[output_index] = _estimate_sandwich(
            centered**2, c, row_count / EFFECTIVE_ROWS_PER_INFORMATION_ROW
        )
        g[output_index] /= np.minimum.outer(phi, phi)
        h[output_index] /= np.minimum.outer(phi, phi)
        if function_count > CALIBRATION_FUNCTION_THRESHOLD:
            h[output_index] *= _estimate_unexplained_fraction(g[output_index], h[output_index])
    return g, h


def _estimate_unexplained_fraction(g: np.ndarray, h: np.ndarray) -> float:
    """Estimate the fraction of h that the terms already in the model do not explain.

    For a product with no effect, g^2 over its remaining information is chi-squared with one degree
    of freedom. So the fraction is the median of g^2 / h over that distribution's median.
    """
    stride = 1 + len(g) // MAX_CALIBRATION_FUNCTIONS
    median_statistic = np.median(g[::stride] ** 2 / (h[::stride] + ZERO_GUARD))
    return np.clip(median_statistic / CHI_SQUARED_MEDIAN, MIN_UNEXPLAINED_FRACTION, 1)


@cache
def _trace_sandwich() -> Any:
    def sandwich(values: Any, row_weights: Any) -> Any:
        return tf.matmul(values * row_weights, values, transpose_b=True)

    return tf.function(sandwich, autograph=False).get_concrete_function(
        tf.TensorSpec([None, None]), tf.TensorSpec([None])
    )


def _estimate_sandwich(
    values: np.ndarray, row_weights: np.ndarray, sample_size: float
) -> np.ndarray:
    """Estimate `values` diag(`row_weights`) `values`' by sampling in proportion to |weight|.

    Args:
        values: (function_count, row_count).
        row_weights: (row_count,).
        sample_size: The approximate number of rows to use, raised to `MIN_SAMPLE_ROW_COUNT`.
    """
    row_indices, inverse_probabilities = sample_by_importance(
        np.abs(row_weights) + ZERO_GUARD, int(max(MIN_SAMPLE_ROW_COUNT, sample_size))
    )
    sampled_weights = (row_weights[row_indices] * inverse_probabilities).astype(np.float32)
    sandwich = _trace_sandwich()
    total = 0
    for start in range(0, len(row_indices), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        chunk_indices = row_indices[chunk]
        chunk_values = allocate_aligned((len(values), len(chunk_indices)), np.float32)
        values.take(chunk_indices, axis=1, out=chunk_values, mode="clip")
        chunk_weights = tf.constant(sampled_weights[chunk])
        total += sandwich(as_shared_tensor(chunk_values), chunk_weights).numpy()
    return np.asarray(total)


def _sum_gains_by_pair(
    functions: _ScreenedFunctions, g: np.ndarray, h: np.ndarray, variable_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the products' gains for each pair of variables, and maximize over tau.

    Returns:
        The gains and their tau, each (variable_count, variable_count). Only the strict upper
        triangles are meaningful.
    """
    variable_indices, starts, counts, values, rho = functions
    screened_count = len(variable_indices)
    stops = starts + counts
    gains, variances = np.zeros((2, variable_count, variable_count), np.float32)
    chunk_size = max(1, CHUNK_ELEMENT_COUNT * screened_count // g.size)
    for start in range(0, screened_count, chunk_size):
        # Pair a chunk of variables with themselves and with all later variables.
        first_variables = slice(start, start + chunk_size)
        second_variables = slice(start, None)
        offset = starts[start]
        first_functions = slice(offset, stops[first_variables][-1])
        second_functions = slice(offset, None)
        product_rho = np.outer(rho[first_functions], rho[second_functions])
        chunk_gains = compute_term_gains(
            g[:, None, first_functions, second_functions],
            h[:, None, first_functions, second_functions],
            COARSE_VARIANCE_GRID[:, None, None] * product_rho,
        )
        if len(values) > screened_count:  # some variable has several functions
            chunk_gains = np.add.reduceat(chunk_gains, starts[first_variables] - offset, axis=1)
            chunk_gains = np.add.reduceat(chunk_gains, starts[second_variables] - offset, axis=2)
        block = np.ix_(variable_indices[first_variables], variable_indices[second_variables])
        gains[block] = chunk_gains.max(axis=0)
        variances[block] = COARSE_VARIANCE_GRID[chunk_gains.argmax(axis=0)]
    return gains, variances


def _iter_random_slope_gains(
    variables: Sequence[GridVariable],
    functions: _ScreenedFunctions,
    residuals: Residuals,
    dispersions: np.ndarray,
) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each sorted pair that would be fitted as random slopes, and its gain at each tau."""
    for level_index in functions.variable_indices:
        level_variable = variables[level_index]
        if not level_variable.is_high_cardinality:
            continue
        for other_index, start, count in zip(
            functions.variable_indices, functions.starts, functions.counts, strict=True
        ):
            if other_index == level_index:
                continue
            first, second = sorted((level_index, other_index))
            if get_level_variable(variables[first], variables[second]) is not level_variable:
                continue
            function_slice = slice(start, start + min(count, FUNCTIONS_PER_LEVEL))
            gain_by_variance = _compute_random_slope_gains(
                level_variable,
                functions.values[function_slice],
                functions.relative_variances[function_slice],
                residuals,
                dispersion=min(dispersions[level_index], dispersions[other_index]),
            )
            yield (first, second), gain_by_variance


def _compute_random_slope_gains(
    level_variable: GridVariable,
    function_values: np.ndarray,
    relative_variances: np.ndarray,
    residuals: Residuals,
    dispersion: float,
) -> np.ndarray:
    """Compute the gain of giving each level its own coefficients for some functions.

    Args:
        level_variable: A high-cardinality variable.
        function_values: The other variable's functions, (function_count, row_count).
        relative_variances: Their rho, (function_count,).
        residuals: r and c of the current fit.
        dispersion: phi.

    Returns:
        The gain at each tau of `COARSE_VARIANCE_GRID`.
    """
    level_codes = level_variable.coordinates[residuals.row_indices]
    level_count = level_variable.axis.node_count

    def sum_by_level(row_weights: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        return [np.bincount(level_codes, row_weights * x, level_count) for x in values]

    squared_values = function_values**2
    g = np.array([sum_by_level(r, function_values) for r in residuals.negative_gradient])
    h = np.array([sum_by_level(c, squared_values) for c in residuals.hessian_diagonal])
    g /= dispersion
    h /= dispersion
    rho = relative_variances[:, None]
    return np.array([compute_term_gains(g, h, tau * rho).sum() for tau in COARSE_VARIANCE_GRID])
