"""An active-set method for the subproblem of a proximal Newton step:

    minimize over x:   g'(x - start) + (x - start)' M (x - start) / 2 + sum_j l1_j * |x_j|

M is positive definite, (size, size), and all vectors are (size,). The free coordinates are those
that may be nonzero. With them and their signs fixed, the objective is quadratic, and one Cholesky
solve minimizes it. An orthant is given by `signs`, in which 0 allows either sign.
"""

import numpy as np
from scipy.linalg import blas

MAX_ITERATIONS = 30  # bounds the time of one solve; no iteration increases the objective
# A zero coordinate is freed if |gradient| exceeds l1 by this fraction, which ignores rounding.
ENTRY_TOLERANCE = 1e-9
# Up to one in this many free coordinates may enter with the wrong sign, because fixing so few at 0
# is cheaper than a new factorization.
FREE_COORDINATES_PER_WRONG_SIGN = 50
# The successive relative increases of the diagonal when a Cholesky factorization fails.
CHOLESKY_JITTERS = 10.0 ** np.arange(-12, 3, 2)
INITIAL_UPDATE_CAPACITY = 8  # rank-one updates in a buffer that doubles when it is full


class ActiveSetSolver:
    """Solves with the principal submatrices of M, and caches the last one's factorization.

    Attributes:
        matrix: M.
        free_indices: The coordinates of the factorized submatrix.
        cholesky_factor: The upper triangular U for which U'U is that submatrix.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.free_indices = np.empty(0, int)
        self.cholesky_factor = np.empty((0, 0))

    def _factorize_submatrix(self, free_indices: np.ndarray) -> None:
        if np.array_equal(free_indices, self.free_indices):
            return
        if len(free_indices) == len(self.matrix):
            submatrix = self.matrix.copy()
        else:
            submatrix = self.matrix.take(free_indices, axis=0).take(free_indices, axis=1)
        for jitter in CHOLESKY_JITTERS:
            try:
                self.cholesky_factor = np.linalg.cholesky(submatrix).T
            except np.linalg.LinAlgError:  # rounding made an eigenvalue negative
                submatrix.flat[:: len(free_indices) + 1] *= 1 + jitter
            else:
                self.free_indices = free_indices
                return
        raise FloatingPointError("the Hessian is not finite")

    def _solve_cholesky(self, vector: np.ndarray) -> np.ndarray:
        """Solve U'U x = vector."""
        if not len(vector):
            return vector
        forward_solution = blas.dtrsv(self.cholesky_factor, vector, trans=1)
        return blas.dtrsv(self.cholesky_factor, forward_solution)

    def apply_inverse(self, is_free: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve M x = vector, restricted to the coordinates `is_free`. The others are 0 in x."""
        self._factorize_submatrix(np.flatnonzero(is_free))
        solution = np.zeros(len(vector))
        solution[self.free_indices] = self._solve_cholesky(vector[self.free_indices])
        return solution

    def minimize_quadratic_model(
        self, start: np.ndarray, start_gradient: np.ndarray, l1: np.ndarray
    ) -> np.ndarray:
        """Return the x that solves the subproblem with g = `start_gradient`.

        Each iteration frees the zeros that violate the KKT conditions. It then moves toward the
        minimum over the free coordinates, and fixes each one that reaches 0 on the way.
        """
        x = start.copy()
        gradient = start_gradient
        is_penalized = l1 > 0
        for iteration in range(MAX_ITERATIONS):
            is_violated = np.abs(gradient) > l1 * (1 + ENTRY_TOLERANCE)
            is_entering = (x == 0) & is_penalized & is_violated
            if iteration > 0 and not is_entering.any():
                break
            signs = np.where(is_entering, -np.sign(gradient), np.sign(x)) * is_penalized
            is_active = (x != 0) | (l1 == 0)
            target = self._compute_target(x, gradient + l1 * signs, signs, is_active, is_entering)
            free = self.free_indices
            x[free] = self._move_within_orthant(x[free], target[free], signs[free])
            if not l1.any():
                break
            gradient = start_gradient + self.matrix @ (x - start)
        return x

    def _compute_target(
        self,
        x: np.ndarray,
        orthant_gradient: np.ndarray,
        signs: np.ndarray,
        is_active: np.ndarray,
        is_entering: np.ndarray,
    ) -> np.ndarray:
        """Compute x - M^-1 orthant_gradient on the active and the entering coordinates.

        While too many entering coordinates get the wrong sign, solve again without those.
        Afterward, `free_indices` holds the coordinates that were used.
        """
        while True:
            target = x - self.apply_inverse(is_active | is_entering, orthant_gradient)
            has_wrong_sign = is_entering & (target * signs < 0)
            if has_wrong_sign.sum() <= len(self.free_indices) // FREE_COORDINATES_PER_WRONG_SIGN:
                return target
            is_entering = is_entering & ~has_wrong_sign

    def project_onto_orthant(
        self, is_free: np.ndarray, start: np.ndarray, target: np.ndarray, signs: np.ndarray
    ) -> np.ndarray:
        """Project `target` onto the orthant `signs`, in the norm of M, starting from `start`.

        Only the coordinates `is_free` may be nonzero. One that reaches 0 is not freed again.
        """
        if not (target * signs < 0).any():
            return target
        self._factorize_submatrix(np.flatnonzero(is_free))
        free = self.free_indices
        projection = np.zeros(len(target))
        projection[free] = self._move_within_orthant(start[free], target[free], signs[free])
        return projection

    def _move_within_orthant(
        self, x: np.ndarray, target: np.ndarray, signs: np.ndarray
    ) -> np.ndarray:
        """Move from `x` toward `target`, and fix at 0 each coordinate that would change its sign.

        All vectors cover `free_indices` only. With c column j of the submatrix's inverse, fixing
        coordinate j needs no new factorization:

            target  <- target - c * target_j / c_j
            inverse <- inverse - c c' / c_j

        The inverse is never formed. `update_buffer` holds c / sqrt(c_j) of each fixed coordinate.
        """
        update_buffer = np.empty((INITIAL_UPDATE_CAPACITY, len(x)))
        fixed_indices: list[int] = []
        while True:
            crossing_indices = np.flatnonzero(target * signs < 0)
            if not len(crossing_indices):
                return target
            steps_to_zero = x[crossing_indices] / (x[crossing_indices] - target[crossing_indices])
            j = crossing_indices[steps_to_zero.argmin()]
            x = x + max(steps_to_zero.min(), 0) * (target - x)

            unit_vector = np.zeros(len(x))
            unit_vector[j] = 1
            updates = update_buffer[: len(fixed_indices)]
            inverse_column = self._solve_cholesky(unit_vector) - updates[:, j] @ updates
            pivot = inverse_column[j]
            fixed_indices.append(j)
            x[fixed_indices] = 0
            if pivot <= 0:  # rounding error; the next iteration restarts from x
                return x

            target = target - inverse_column * (target[j] / pivot)
            target[fixed_indices] = 0
            if len(fixed_indices) > len(update_buffer):
                update_buffer = np.concatenate([update_buffer, np.empty_like(update_buffer)])
            update_buffer[len(fixed_indices) - 1] = inverse_column / np.sqrt(pivot)
