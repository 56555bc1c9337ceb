"""The Laplace approximation to the posterior of one fit's coefficients.

Notation: the coefficients beta are (output_count, term_count), L(beta) is the weighted sum of the
cross-entropy, H is its Hessian, and Lambda is the diagonal prior precision. The posterior mode
minimizes the objective

    L(beta) + beta' Lambda beta / 2,

and the posterior is approximated by a Gaussian there, with covariance Sigma = (H + Lambda)^-1.

H is approximated as block diagonal: one full block for each output's dense terms, and a diagonal
for the sparse terms.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import nnls

from logitlab.solver.basis_matrix import BasisMatrix
from logitlab.solver.newton_steps import apply_lbfgs_correction, backtrack_step
from logitlab.solver.objective import Penalty
from logitlab.solver.sampling import sample_by_importance

# The dense blocks of H are estimated from a sample of rows: see `_select_sample_size`.
SAMPLE_ROWS_PER_TERM = 3.0
SAMPLE_ROWS_PER_EFFECTIVE_ROW = 1.5
MIN_SAMPLE_ROW_COUNT = 500
MIN_SAMPLE_ROW_LIMIT = 1500  # the limit on the sample size, if there are few terms
MAX_SAMPLE_GROWTH = 4  # bounds the larger sample for an H that is scaled up to all rows
FULL_ROW_IMPORTANCE = 2  # the multiple of the mean importance at which a row counts fully
CHUNK_ROW_COUNT = 2048

# Multiples of H's diagonal, tried in turn until the float32 Cholesky factorization succeeds.
RELATIVE_JITTERS = 1e-5 * 10.0 ** np.arange(8)
MAX_LAPACK_BLOCK_SIZE = 96  # see `_invert_cholesky_in_place`
MIN_VARIANCE_RATIO = 1e-12  # of posterior to prior variance, against rounding error
DUAL_JITTER = 1e-9  # keeps the correlation matrix of the constrained terms positive definite
NNLS_ITERATIONS_PER_CONSTRAINT = 30
LBFGS_HISTORY_SIZE = 10
MAX_LINE_SEARCH_STEPS = 12

# Recent steps in beta, each with the change that it made in the gradient of L.
LbfgsHistory = deque[tuple[np.ndarray, np.ndarray]]


class LaplaceIterate(NamedTuple):
    """beta, with L, its gradient and the logits there. None of them includes the prior."""

    coefficients: np.ndarray
    loss: float
    gradient: np.ndarray
    logits: np.ndarray


class StoppingRule(NamedTuple):
    """When `find_posterior_mode` stops.

    Attributes:
        tolerance: Stop when a step is predicted to lower the objective by less than this.
        max_evaluation_count: Start no further step after this many evaluations of L.
    """

    tolerance: float
    max_evaluation_count: int


class InformationMatrix(NamedTuple):
    """The block-diagonal approximation of H.

    Attributes:
        dense_blocks: For each output, a float32 (dense_term_count, dense_term_count) matrix.
        sparse_diagonal: (output_count, sparse_term_count).
    """

    dense_blocks: list[np.ndarray]
    sparse_diagonal: np.ndarray

    @classmethod
    def from_basis_matrix(
        cls,
        basis_matrix: BasisMatrix,
        logit_hessian: np.ndarray,
        term_count: int,
        weight_ratio: float = 1,
    ) -> InformationMatrix:
        """Estimate X diag(h_k) X' for each output k.

        A dense block is estimated from rows sampled in proportion to their share of its trace.

        Args:
            basis_matrix: X.
            logit_hessian: h, the second derivative of L in each logit, (output_count, row_count).
            term_count: The number of dense and sparse terms.
            weight_ratio: A factor on H, if X is a sample that represents so many times its weight.
        """
        logit_hessian = logit_hessian * np.float32(weight_ratio)
        dense_blocks = [
            _estimate_dense_block(basis_matrix, output_hessian, weight_ratio)
            for output_hessian in logit_hessian
        ]
        sparse_count = term_count - basis_matrix.dense_term_count
        sparse_diagonal = np.zeros((len(logit_hessian), sparse_count))
        for indices, values in zip(
            basis_matrix.sparse_indices, basis_matrix.sparse_values, strict=True
        ):
            sparse_diagonal += [
                np.bincount(indices, output_hessian * values**2, sparse_count)
                for output_hessian in logit_hessian
            ]
        return cls(dense_blocks, sparse_diagonal)


def _estimate_dense_block(
    basis_matrix: BasisMatrix, logit_hessian: np.ndarray, weight_ratio: float
) -> np.ndarray:
    """Estimate X diag(`logit_hessian`) X' for one output's dense terms by importance sampling."""
    importance = logit_hessian * basis_matrix.leverage
    sample_size = _select_sample_size(importance, basis_matrix.dense_term_count, weight_ratio)
    row_indices, inverse_probabilities = sample_by_importance(importance, sample_size)
    row_scales = np.sqrt(logit_hessian[row_indices] * inverse_probabilities).astype(np.float32)

    def compute_chunk_gram(start: int) -> np.ndarray:
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        scaled_values = basis_matrix.dense_values.take(row_indices[chunk], axis=1)
        scaled_values *= row_scales[chunk]
        return scaled_values @ scaled_values.T

    block = compute_chunk_gram(0)
    for start in range(CHUNK_ROW_COUNT, len(row_indices), CHUNK_ROW_COUNT):
        block += compute_chunk_gram(start)
    return block


def _select_sample_size(importance: np.ndarray, term_count: int, weight_ratio: float) -> int:
    """Return a sample size proportional to the effective row count, limited by `term_count`."""
    growth = min(weight_ratio, MAX_SAMPLE_GROWTH)
    row_fractions = np.minimum(importance / (FULL_ROW_IMPORTANCE * importance.mean()), 1)
    sample_size = SAMPLE_ROWS_PER_EFFECTIVE_ROW * row_fractions.sum() * growth
    max_sample_size = max(MIN_SAMPLE_ROW_LIMIT, SAMPLE_ROWS_PER_TERM * term_count) * growth
    return int(min(max(sample_size, MIN_SAMPLE_ROW_COUNT), max_sample_size))


def _invert_cholesky_in_place(matrix: np.ndarray) -> np.ndarray:
    """Overwrite a float32 `matrix` A with the inverse R of its lower Cholesky factor: R' R = A^-1.

    LAPACK does this in two calls, but SciPy holds the GIL during them. So they get only small
    blocks, and the rest is matrix products. With C = A21 R11', the recursion is

        R11 = R(A11),    R22 = R(A22 - C C'),    R21 = -R22 C R11.

    Raises:
        LinAlgError: If A is not positive definite.
    """
    if len(matrix) <= MAX_LAPACK_BLOCK_SIZE:
        cholesky_factor, error_code = lapack.spotrf(matrix, lower=True)
        if error_code:
            raise np.linalg.LinAlgError
        matrix[:] = lapack.strtri(cholesky_factor, lower=True)[0]
        return matrix
    first = slice(len(matrix) // 2)
    second = slice(first.stop, None)
    first_inverse = _invert_cholesky_in_place(matrix[first, first])
    cross_factor = matrix[second, first] @ first_inverse.T
    matrix[second, second] -= cross_factor @ cross_factor.T
    second_inverse = _invert_cholesky_in_place(matrix[second, second])
    np.matmul(second_inverse, -cross_factor @ first_inverse, out=matrix[second, first])
    matrix[first, second] = 0
    return matrix


def _factorize_with_jitter(
    block: np.ndarray, prior_precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return R with R' R = (`block` + diag(p))^-1, and p: `prior_precision` plus jitter."""
    for jitter in RELATIVE_JITTERS:
        jittered_precision = prior_precision + jitter * block.diagonal()
        matrix = block.copy()
        matrix.flat[:: len(block) + 1] += jittered_precision
        try:
            return _invert_cholesky_in_place(matrix), jittered_precision
        except np.linalg.LinAlgError:
            continue
    raise FloatingPointError("the Hessian is not finite")


class LaplacePosterior:
    """The posterior covariance Sigma = (H + Lambda)^-1, in factored form.

    Attributes:
        prior_precision: The diagonal of Lambda, (term_count,). All outputs share it.
        inverse_cholesky_factors: For each output, the lower triangular R such that R' R is the
            dense block of Sigma.
        variances: The diagonal of Sigma, (output_count, term_count).
        effective_dof: Each term's effective degrees of freedom, (term_count,). It is the diagonal
            of Sigma H, which is 1 - Lambda_tt Sigma_tt, summed over the outputs.
    """

    def __init__(
        self, information: InformationMatrix, prior_precision: np.ndarray, is_softmax: bool
    ) -> None:
        output_count = len(information.dense_blocks)
        dense_count = len(information.dense_blocks[0])
        self.prior_precision = prior_precision
        self.is_softmax = is_softmax
        self.dense_term_count = dense_count

        self.inverse_cholesky_factors = []
        jittered_precision = np.tile(prior_precision, (output_count, 1))
        for output_index, block in enumerate(information.dense_blocks):
            factor, dense_precision = _factorize_with_jitter(block, prior_precision[:dense_count])
            self.inverse_cholesky_factors.append(factor)
            jittered_precision[output_index, :dense_count] = dense_precision

        dense_variances = np.array(
            [np.einsum("ij,ij->j", factor, factor) for factor in self.inverse_cholesky_factors]
        )
        sparse_variances = 1 / (information.sparse_diagonal + prior_precision[dense_count:])
        self.variances = np.c_[dense_variances, sparse_variances]
        self.effective_dof = np.maximum(1 - jittered_precision * self.variances, 0).sum(axis=0)
        if is_softmax:  # K logits have only K - 1 identifiable differences
            self.effective_dof *= 1 - 1 / output_count

    def apply_inverse(self, free: np.ndarray | None, vector: np.ndarray) -> np.ndarray:
        """Compute `multiply_covariance(vector)`, as a `Preconditioner` with no fixed terms."""
        return self.multiply_covariance(vector)

    def multiply_covariance(self, vector: np.ndarray) -> np.ndarray:
        """Compute Sigma `vector`, (output_count, term_count).

        For a softmax the result is centered over the outputs, so that beta stays centered.
        """
        dense = slice(self.dense_term_count)
        product = vector * self.variances
        dense_vector = vector[:, dense].astype(np.float32)
        for output_index, factor in enumerate(self.inverse_cholesky_factors):
            product[output_index, dense] = factor @ dense_vector[output_index] @ factor
        return product - product.mean(axis=0) if self.is_softmax else product

    def compute_objective_gradient(self, iterate: LaplaceIterate) -> np.ndarray:
        """Compute g, the gradient of L plus Lambda beta."""
        return iterate.gradient + self.prior_precision * iterate.coefficients

    def compute_optimality_gap(self, iterate: LaplaceIterate) -> float:
        """Compute g' Sigma g / 2, the decrease in the objective that a Newton step predicts."""
        gradient = self.compute_objective_gradient(iterate)
        return float(np.vdot(gradient, self.multiply_covariance(gradient))) / 2

    def compute_log_bayes_factor(
        self, coefficients: np.ndarray, term_slice: slice, dispersion: float
    ) -> float:
        """Compute what the terms in `term_slice` add to the log marginal likelihood.

        This is the Savage-Dickey ratio: their prior density at 0 over their posterior density at
        0, with all other terms integrated out. Let b and S be their posterior mean and covariance
        after scaling by Lambda^1/2, which makes the prior covariance the identity. The result is

            (b' S^-1 b / dispersion + log det S) / 2,

        summed over the outputs. For sparse terms, S is diagonal.
        """
        scales = np.sqrt(self.prior_precision[term_slice])
        means = coefficients[:, term_slice] * scales
        if term_slice.start < self.dense_term_count:
            # R is lower triangular, so these columns are 0 above row `term_slice.start`.
            columns = np.array(
                [factor[term_slice.start :, term_slice] for factor in self.inverse_cholesky_factors]
            )
            columns = columns * scales
            eigenvalues, eigenvectors = np.linalg.eigh(columns.mT @ columns)
            means = (means[:, None] @ eigenvectors)[:, 0]
            variances = eigenvalues.clip(MIN_VARIANCE_RATIO)
        else:
            variances = self.variances[:, term_slice] * scales**2
        return float(np.sum(means**2 / variances / dispersion + np.log(variances))) / 2

    def find_active_constraints(self, iterate: LaplaceIterate, signs: np.ndarray) -> np.ndarray:
        """Return the indices of the terms that a sign-constrained Newton step leaves at 0.

        The constraints apply to the last output. Let t be the unconstrained step's coefficients on
        the constrained terms and D = diag(signs). Projecting t onto D beta >= 0, in the metric
        Sigma^-1, has the dual problem

            minimize mu' D Sigma D mu / 2 + mu' D t    subject to mu >= 0.

        It is scaled to a unit diagonal and solved as nonnegative least squares. The active
        constraints are those with mu > 0.

        Args:
            iterate: The point from which the step starts.
            signs: The required sign of each coefficient, or 0, (term_count,). Only dense terms can
                be constrained.
        """
        newton_step = self.multiply_covariance(self.compute_objective_gradient(iterate))
        target = (iterate.coefficients - newton_step)[-1]
        constrained_indices = np.flatnonzero(signs)
        constrained_signs = signs[constrained_indices]
        slacks = target[constrained_indices] * constrained_signs
        if (slacks >= 0).all():
            return constrained_indices[:0]

        constraint_count = len(constrained_indices)
        columns = self.inverse_cholesky_factors[-1][:, constrained_indices] * constrained_signs
        posterior_std = np.linalg.norm(columns, axis=0)
        unit_columns = columns / posterior_std
        correlation = unit_columns.T @ unit_columns + DUAL_JITTER * np.eye(constraint_count)
        cholesky_factor = np.linalg.cholesky(correlation)
        rhs = np.linalg.solve(cholesky_factor, -slacks / posterior_std)
        max_iterations = NNLS_ITERATIONS_PER_CONSTRAINT * constraint_count
        multipliers, _ = nnls(cholesky_factor.T, rhs, maxiter=max_iterations)
        return constrained_indices[multipliers > 0]


def find_posterior_mode(
    evaluate: Callable[[np.ndarray], LaplaceIterate],
    iterate: LaplaceIterate,
    posterior: LaplacePosterior,
    history: LbfgsHistory,
    stopping_rule: StoppingRule,
) -> LaplaceIterate:
    """Minimize the objective by L-BFGS, with Sigma as the initial inverse Hessian.

    Args:
        evaluate: Evaluates L at given coefficients.
        iterate: The starting point.
        posterior: Supplies Sigma and Lambda.
        history: The L-BFGS history, to which accepted steps are appended. It does not depend on
            Lambda, so it stays valid when the prior changes.
        stopping_rule: When to stop. A failed line search also stops the iteration.

    Returns:
        The last accepted iterate.
    """
    penalty = Penalty(np.zeros_like(posterior.prior_precision), posterior.prior_precision)
    evaluation_count = 0
    while evaluation_count < stopping_rule.max_evaluation_count:
        coefficients = iterate.coefficients
        objective = iterate.loss + penalty.compute_value(coefficients)
        gradient = posterior.compute_objective_gradient(iterate)
        target = apply_lbfgs_correction(
            coefficients, coefficients, gradient, penalty, posterior, history
        )
        linear_decrease = np.vdot(gradient, coefficients - target)
        if linear_decrease <= 0:  # no usable history, or not a descent direction
            target = coefficients - posterior.multiply_covariance(gradient)
            linear_decrease = np.vdot(gradient, coefficients - target)
        # The quadratic model predicts half of the first-order decrease.
        if linear_decrease < 2 * stopping_rule.tolerance:
            break

        step_size = 1.0
        for _ in range(MAX_LINE_SEARCH_STEPS):
            candidate = evaluate(coefficients + step_size * (target - coefficients))
            evaluation_count += 1
            increase = candidate.loss + penalty.compute_value(candidate.coefficients) - objective
            if increase <= 0:
                break
            step_size = backtrack_step(step_size, linear_decrease, increase)
        else:
            return iterate
        step = candidate.coefficients - coefficients
        history.append((step, candidate.gradient - iterate.gradient))
        iterate = candidate
    return iterate
