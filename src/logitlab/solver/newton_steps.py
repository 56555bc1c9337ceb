"""The parts of a proximal Newton step that need no pass over the rows.

`objective.py` defines the notation. Coefficients and gradients are (output_count, term_count).
A `target` is the point that a full step reaches. Its support is its nonzero coefficients, together
with those that have no L1 penalty.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import blas

from logitlab.solver.hessian_approximations import BlockHessian
from logitlab.solver.objective import Penalty, Problem

# Bounds on the factor by which one backtracking step shrinks the step size.
MIN_BACKTRACK_FACTOR = 0.05
MAX_BACKTRACK_FACTOR = 0.5
# An L-BFGS pair is used only if more than this fraction of its squared step is within the support.
MIN_SUPPORT_FRACTION = 0.9
MIN_L2_DENOMINATOR = 1e-200  # keeps l1 / l2 finite for the lasso


class Preconditioner(Protocol):
    def apply_inverse(self, is_free: np.ndarray, vector: np.ndarray, /) -> np.ndarray:
        """Solve H x = vector for an approximate Hessian H, on the coefficients `is_free`."""


class _LbfgsPairs(NamedTuple):
    """The curvature pairs of L-BFGS, oldest first.

    Attributes:
        steps: S, (pair_count, output_count * term_count).
        gradient_changes: Y, the change of the smooth gradient in each step, in the shape of S.
        is_usable: (pair_count,).
        products: S Y', for the usable pairs only.
    """

    steps: np.ndarray
    gradient_changes: np.ndarray
    is_usable: np.ndarray
    products: np.ndarray


def compute_predicted_decrease(
    target: np.ndarray, coefficients: np.ndarray, smooth_gradient: np.ndarray, penalty: Penalty
) -> float:
    """Compute the decrease of the objective from W to `target`, with its smooth part linearized.

    This is smooth_gradient'(W - target) + sum(l1 * (|W| - |target|)).
    """
    decrease = np.vdot(smooth_gradient, coefficients - target)
    if penalty.l1.any():
        decrease += np.sum((np.abs(coefficients) - np.abs(target)) @ penalty.l1)
    return float(decrease)


def backtrack_step(step_size: float, predicted_decrease: float, increase: float) -> float:
    """Return the step size to try after a rejected one, by safeguarded quadratic interpolation.

    It minimizes the parabola f with f(0) = 0, f'(0) = -predicted_decrease and
    f(step_size) = increase, where `increase` is the observed change of the objective.
    """
    if not np.isfinite(increase):
        return step_size * MIN_BACKTRACK_FACTOR
    linear_decrease = step_size * predicted_decrease
    factor = linear_decrease / (2 * (increase + linear_decrease))
    return step_size * min(max(factor, MIN_BACKTRACK_FACTOR), MAX_BACKTRACK_FACTOR)


def apply_lbfgs_correction(
    target: np.ndarray,
    coefficients: np.ndarray,
    smooth_gradient: np.ndarray,
    penalty: Penalty,
    hessian: Preconditioner,
    history: Collection[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Compute the L-BFGS iterate that has the support and signs of the Newton iterate `target`.

    Args:
        hessian: The initial matrix of the L-BFGS recursion.
        history: The earlier steps, oldest first, each with its change of the loss's gradient.

    Returns:
        The new iterate, or `target` if `history` has no usable pair.
    """
    if not history:
        return target
    is_free = (target != 0) | (penalty.l1 == 0)
    is_sparse = isinstance(hessian, BlockHessian) and penalty.l1.any()
    pairs = _build_lbfgs_pairs(history, penalty, is_free if is_sparse else None)
    if not pairs.is_usable.any():
        return target

    # The objective's gradient in the orthant of `target`, once the other coefficients are at 0.
    gradient = smooth_gradient + penalty.l1 * np.sign(target)
    if isinstance(hessian, BlockHessian):
        leaving_coefficients = coefficients * ~is_free
        if leaving_coefficients.any():
            gradient -= hessian.matvec(leaving_coefficients)
    gradient *= is_free

    lbfgs_target = _compute_lbfgs_iterate(coefficients, gradient, pairs, hessian, is_free)
    if isinstance(hessian, BlockHessian) and is_sparse:
        return hessian.project_onto_orthant(target, lbfgs_target)
    return lbfgs_target


def _build_lbfgs_pairs(
    history: Collection[tuple[np.ndarray, np.ndarray]],
    penalty: Penalty,
    support_mask: np.ndarray | None,
) -> _LbfgsPairs:
    """Stack `history`, add the L2 penalty to it, and restrict it to `support_mask` if given.

    A pair is usable if its curvature is positive and its step is mostly within the support.
    """
    steps = np.array([step for step, _ in history])
    gradient_changes = np.array([gradient_change for _, gradient_change in history])
    if penalty.l2.any():
        gradient_changes += penalty.l2.astype(steps.dtype) * steps
    steps = steps.reshape(len(history), -1)
    gradient_changes = gradient_changes.reshape(len(history), -1)

    is_within_support = np.ones(len(history), bool)
    if support_mask is not None:
        squared_norms = np.vecdot(steps, steps)
        steps *= support_mask.ravel()
        gradient_changes *= support_mask.ravel()
        is_within_support = np.vecdot(steps, steps) > MIN_SUPPORT_FRACTION * squared_norms

    products = steps @ gradient_changes.T
    is_usable = is_within_support & (products.diagonal() > 0)
    return _LbfgsPairs(steps, gradient_changes, is_usable, products[is_usable][:, is_usable])


def _compute_lbfgs_iterate(
    coefficients: np.ndarray,
    gradient: np.ndarray,
    pairs: _LbfgsPairs,
    hessian: Preconditioner,
    is_free: np.ndarray,
) -> np.ndarray:
    """Take one step of the L-BFGS two-loop recursion, with each loop as a triangular solve.

    With g the gradient, H the initial matrix, and R the upper triangle of S Y':

        a = R^-1 S g                  the first loop
        r = H^-1 (g - Y'a)
        b = R'^-1 (diag(R) a - Y r)   the second loop

    The result is W - r - S'b on the coefficients `is_free`, and 0 elsewhere.
    """
    steps, gradient_changes, is_usable, products = pairs
    dtype = steps.dtype

    a = np.zeros(len(steps))
    step_products = steps @ gradient.ravel().astype(dtype)
    a[is_usable] = blas.dtrsv(products, step_products[is_usable])

    gradient_correction = (a.astype(dtype) @ gradient_changes).reshape(gradient.shape)
    r = hessian.apply_inverse(is_free, gradient - gradient_correction)

    b = np.zeros(len(steps))
    change_products = gradient_changes @ r.ravel().astype(dtype)
    right_hand_side = products.diagonal() * a[is_usable] - change_products[is_usable]
    b[is_usable] = blas.dtrsv(products, right_hand_side, trans=1)

    step_correction = (b.astype(dtype) @ steps).reshape(gradient.shape)
    return (coefficients - r - step_correction) * is_free


def center_coefficients(coefficients: np.ndarray, penalty: Penalty, problem: Problem) -> np.ndarray:
    """Shift `coefficients` to lower the penalty, along directions that change no probability.

    With centered terms, these directions add a constant to all levels of a one-hot group, or to all
    classes of a softmax. Only a dense Hessian would find these flat directions by itself.
    """
    coefficients = coefficients.copy()
    for term_slice in problem.design.one_hot_slices:
        level_shift = _compute_optimal_shift(
            coefficients[:, term_slice].T,
            penalty.l1[term_slice.start],
            penalty.l2[term_slice.start],
        )
        coefficients[:, term_slice] -= level_shift[:, None]
    if problem.link != "softmax":
        return coefficients
    if problem.l1_ratio < 1:
        return coefficients - _compute_optimal_shift(coefficients, penalty.l1, penalty.l2)

    # Under the lasso, all shifts between the two middle classes are optimal. The median takes their
    # midpoint: at either end, a coefficient would be 0 but on the verge of becoming nonzero, and
    # would enter and leave the support in alternate steps.
    lasso_terms = slice(1, problem.design.first_token_index if problem.text_alphas else None)
    class_shift = coefficients.mean(axis=0)
    class_shift[lasso_terms] = np.median(coefficients[:, lasso_terms], axis=0)
    return coefficients - class_shift


def _compute_optimal_shift(values: np.ndarray, l1: np.ndarray, l2: np.ndarray) -> np.ndarray:
    """Compute the c that minimizes sum_i l1 * |v_i - c| + l2 / 2 * (v_i - c)^2 for each column v.

    With k of the n values below c, the derivative vanishes at

        c_k = mean(v) + l1 / l2 * (n - 2 k) / n

    It changes sign at the median of the n values and the n + 1 points c_k.

    Args:
        values: (n, column_count).
        l1, l2: Scalars, or (column_count,).
    """
    value_count = len(values)
    mean = values.mean(axis=0)
    if not np.any(l1):
        return mean
    # A pure L1 penalty can have an interval of minima. A center of 0 selects the smallest shift.
    center = np.where((l2 > 0) | (l1 == 0), mean, 0)
    penalty_ratio = l1 / np.maximum(l2, MIN_L2_DENOMINATOR)
    counts_below = np.arange(value_count + 1)[:, None]
    imbalance = (value_count - 2 * counts_below) / value_count
    stationary_points = center + penalty_ratio * imbalance
    candidates = np.concatenate([values, stationary_points])
    return np.partition(candidates, value_count, axis=0)[value_count]
