"""Structured approximations H to the Hessian of one fit's loss plus L2 penalty.

Gradients are always exact, so a poor approximation costs passes, but never accuracy. Call
`set_penalty` before any other method. Vectors and masks have the shape of W in `objective.py`,
(output_count, term_count).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from logitlab.solver.objective import Penalty
from logitlab.solver.quadratic import ActiveSetSolver

# A one-hot group's block is almost singular in the direction that shifts all its levels equally.
# This is the lower bound on that eigenvalue, relative to the diagonal.
MIN_RELATIVE_EIGENVALUE = 0.02
# This fraction of l1 is added to the diagonal, to bound the step in a term that the sample lacks.
L1_DAMPING_FRACTION = 1e-4
MIN_DIAGONAL = 1e-20  # also added, so that the diagonal is never 0


class CategoricalHessian(NamedTuple):
    """The blocks of one-hot groups, each a diagonal matrix minus a matrix of rank one.

    The levels of a group share no rows, so their block is a diagonal diag(d). Centering the
    indicators makes it diag(d) - u u', with u = d / sqrt(sum(d)).

    Attributes:
        term_slices: The terms of each group.
        rank_one_factor: u, (output_count, term_count). Only `term_slices` are read.
    """

    term_slices: Sequence[slice]
    rank_one_factor: np.ndarray


class BlockHessian:
    """A Hessian with dense blocks for some terms, and a diagonal for all others.

    Attributes:
        block_term_indices: The terms in the dense blocks, in ascending order.
        dense_blocks: One matrix for all outputs jointly, or one per output. `set_penalty`
            overwrites their diagonals.
        diagonal: The diagonal of the loss's Hessian, for all terms.
        categorical_hessian: The rank-one corrections for one-hot groups outside the dense blocks.
        is_working_set_only: Whether `minimize_quadratic_model` holds the other terms constant.
        damping: The fraction of `diagonal` that `set_penalty` adds to it.
        term_means: If not None, `diagonal` is that of the terms minus these means. Solves then work
            in those centered terms, and the intercept compensates.
    """

    def __init__(
        self,
        block_term_indices: np.ndarray,
        dense_blocks: Sequence[np.ndarray],
        diagonal: np.ndarray,
        categorical_hessian: CategoricalHessian,
        is_working_set_only: bool,
        damping: float,
        term_means: np.ndarray | None,
    ) -> None:
        self.block_term_indices = block_term_indices
        self.dense_blocks = [np.asarray(block, np.float64) for block in dense_blocks]
        self.diagonal = diagonal
        self.categorical_hessian = categorical_hessian
        self.is_working_set_only = is_working_set_only
        self.damping = damping
        self.term_means = term_means
        self.has_diagonal_terms = len(block_term_indices) < diagonal.shape[1]
        self.unpenalized_block_diagonals = np.array(
            [block.diagonal() for block in self.dense_blocks]
        )

    def set_penalty(self, penalty: Penalty) -> None:
        """Add the L2 penalty and the damping to the diagonal, replacing any earlier ones."""
        increment = (
            penalty.l2
            + L1_DAMPING_FRACTION * penalty.l1
            + self.damping * self.diagonal
            + MIN_DIAGONAL
        )
        self.penalized_diagonal = self.diagonal + increment
        self.l1 = np.broadcast_to(penalty.l1, increment.shape)
        block_diagonals = self.unpenalized_block_diagonals + self._split_by_block(increment)
        for block, block_diagonal in zip(self.dense_blocks, block_diagonals, strict=True):
            np.fill_diagonal(block, block_diagonal)
        self.block_solvers = [ActiveSetSolver(block) for block in self.dense_blocks]

    def minimize_quadratic_model(
        self, coefficients: np.ndarray, smooth_gradient: np.ndarray
    ) -> np.ndarray:
        """Return the V that minimizes g'(V - W) + (V - W)' H (V - W) / 2 + sum(l1 * |V|).

        W is `coefficients` and g is `smooth_gradient`. Outside the dense blocks, this uses only the
        diagonal d of H, so that V = soft_threshold(W - g / d, l1 / d).
        """
        gradient = self._center_gradient(smooth_gradient)
        target = coefficients.copy()
        if self.has_diagonal_terms and not self.is_working_set_only:
            target -= gradient / self.penalized_diagonal
            if self.l1[0].any():
                threshold = self.l1 / self.penalized_diagonal
                target -= np.clip(target, -threshold, threshold)
        target[:, self.block_term_indices] = self._apply_by_block(
            ActiveSetSolver.minimize_quadratic_model, coefficients, gradient, self.l1
        )
        self._adjust_intercept(target, start=coefficients)
        return target

    def apply_inverse(self, is_free: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve H x = vector, restricted to the coefficients `is_free`.

        One-hot groups use the Sherman-Morrison formula, with D their diagonal:

            (D - u u')^-1 v = D^-1 v + D^-1 u * (u' D^-1 v) / (1 - u' D^-1 u)
        """
        vector = self._center_gradient(vector)
        inverse_diagonal = is_free / self.penalized_diagonal
        solution = inverse_diagonal * vector
        for term_slice in self.categorical_hessian.term_slices:
            u = self.categorical_hessian.rank_one_factor[:, term_slice]
            scaled_u = inverse_diagonal[:, term_slice] * u
            numerator = np.vecdot(u, solution[:, term_slice])
            denominator = np.maximum(1 - np.vecdot(u, scaled_u), MIN_RELATIVE_EIGENVALUE)
            solution[:, term_slice] += scaled_u * (numerator / denominator)[:, None]
        solution[:, self.block_term_indices] = self._apply_by_block(
            ActiveSetSolver.apply_inverse, is_free, vector
        )
        self._adjust_intercept(solution)
        return solution

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        """Compute H vector, without the correction for `term_means`."""
        product = vector * self.penalized_diagonal
        for term_slice in self.categorical_hessian.term_slices:
            u = self.categorical_hessian.rank_one_factor[:, term_slice]
            product[:, term_slice] -= u * np.vecdot(u, vector[:, term_slice])[:, None]
        product[:, self.block_term_indices] = self._apply_by_block(
            lambda solver, block_vector: solver.matrix @ block_vector, vector
        )
        return product

    def project_onto_orthant(self, start: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Project `target` so that no L1-penalized coefficient has the opposite sign to `start`."""
        signs = np.sign(start) * (self.l1 > 0)
        is_free = (start != 0) | (self.l1 == 0)
        projection = target * (target * signs >= 0)
        projection[:, self.block_term_indices] = self._apply_by_block(
            ActiveSetSolver.project_onto_orthant, is_free, start, target, signs
        )
        return projection

    def _split_by_block(self, vector: np.ndarray) -> np.ndarray:
        """Return the elements of `vector` for each dense block, (block_count, block_size)."""
        if self.has_diagonal_terms:
            vector = vector[:, self.block_term_indices]
        return vector.reshape(len(self.dense_blocks), -1)

    def _apply_by_block(
        self, function: Callable[..., np.ndarray], *vectors: np.ndarray
    ) -> np.ndarray:
        """Call `function` with each dense block's solver and its elements of `vectors`.

        Returns:
            The results, (output_count, len(block_term_indices)).
        """
        block_vectors = [self._split_by_block(vector) for vector in vectors]
        results = list(map(function, self.block_solvers, *block_vectors, strict=True))
        return np.reshape(results, (len(self.diagonal), -1))

    def _center_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Convert `gradient` to the gradient for the terms minus `term_means`."""
        if self.term_means is None:
            return gradient
        return gradient - self.term_means * gradient[:, :1]

    def _adjust_intercept(self, target: np.ndarray, start: np.ndarray | float = 0) -> None:
        """Convert the step from `start` to `target` back from the centered terms, in place."""
        if self.term_means is not None:
            target[:, 0] -= np.vecdot(self.term_means, target - start)


class LowRankHessian:
    """Each output's exact Hessian block, for a ridge penalty on more terms than rows.

    Let T be the terms without the intercept, scaled so that each has the L2 strength alpha, and D
    the diagonal matrix of one output's `logit_hessian`. By the Woodbury identity,

        (alpha I + T D T')^-1 = (I - T K^-1 T') / alpha,   where K = alpha D^-1 + T'T,

    so only K, which is (row_count, row_count), is factorized.

    Attributes:
        scaled_terms: T, (term_count - 1, row_count).
        gram: T'T.
        term_scale: The factors from X to T, (term_count - 1,).
        logit_hessian: s * p * (1 - p), (output_count, row_count).
        block_solvers: Each output's K. Empty until the first solve, which may never be needed.
        inverse_row_sums: Each output's K^-1 1, (output_count, row_count).
    """

    is_working_set_only = False

    def __init__(
        self,
        scaled_terms: np.ndarray,
        gram: np.ndarray,
        term_scale: np.ndarray,
        logit_hessian: np.ndarray,
    ) -> None:
        self.scaled_terms = scaled_terms
        self.gram = gram
        self.term_scale = term_scale
        self.logit_hessian = logit_hessian

    def set_penalty(self, penalty: Penalty) -> None:
        # All terms of T have the same strength, so the first one after the intercept gives it.
        self.alpha = penalty.l2[1] * self.term_scale[0] ** 2
        self.block_solvers: list[ActiveSetSolver] = []

    def minimize_quadratic_model(
        self, coefficients: np.ndarray, smooth_gradient: np.ndarray
    ) -> np.ndarray:
        """Return the Newton iterate W - H^-1 smooth_gradient."""
        return coefficients - self.apply_inverse(np.empty(0), smooth_gradient)

    def apply_inverse(self, is_free: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve H x = vector. `is_free` is ignored, because a ridge penalty fixes no coefficient.

        The unpenalized intercept adds one equation. With `vector` = (v_0, v) and x = (b, w) / alpha
        in the coordinates of T, and r a dual variable for each row:

            r = K^-1 T'v + b * K^-1 1,   sum(r) = v_0,   w = v - T r
        """
        if not self.block_solvers:
            self._factorize_blocks()
        dtype = self.scaled_terms.dtype
        scaled_vector = vector[:, 1:] * self.term_scale
        row_products = (scaled_vector.astype(dtype) @ self.scaled_terms).astype(float)
        dual = self._solve_row_systems(row_products)

        intercept_residual = vector[:, :1] - dual.sum(axis=1, keepdims=True)
        intercept = intercept_residual / self.inverse_row_sums.sum(axis=1, keepdims=True)
        dual = dual + intercept * self.inverse_row_sums

        term_solution = (scaled_vector - dual.astype(dtype) @ self.scaled_terms.T) * self.term_scale
        return np.concatenate([intercept, term_solution], axis=1) / self.alpha

    def _factorize_blocks(self) -> None:
        for output_hessian in self.logit_hessian:
            kernel = self.gram.copy()
            kernel.flat[:: len(kernel) + 1] += self.alpha / output_hessian
            self.block_solvers.append(ActiveSetSolver(kernel))
        self.inverse_row_sums = self._solve_row_systems(np.ones(self.logit_hessian.shape))

    def _solve_row_systems(self, vectors: np.ndarray) -> np.ndarray:
        """Apply each output's K^-1 to its row of `vectors`, (output_count, row_count)."""
        is_free = np.ones(len(self.gram), bool)
        solutions = [
            solver.apply_inverse(is_free, vector)
            for solver, vector in zip(self.block_solvers, vectors, strict=True)
        ]
        return np.array(solutions)
