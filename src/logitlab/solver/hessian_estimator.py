"""Estimate one fit's Hessian, in as much detail as the cost of a pass over the rows justifies.

Costs are operation counts, never timings, so the same fit always takes the same steps.

`objective.py` defines X, W and s. In addition, with p the probabilities and x the stored terms:

    h             `logit_hessian`, s * p * (1 - p), (output_count, row_count)
    sums          sum_i h_ki * x_ji, (output_count, term_count). Column 0 is sum_i h_ki.
    square_sums   sum_i h_ki * x_ji^2, (output_count, term_count)

The block terms are those that get a dense block in the `BlockHessian`.
"""

from typing import NamedTuple

import numpy as np

from logitlab.design.block import Scaling
from logitlab.design.text import COOCCURRENCE_HESSIAN_FACTOR
from logitlab.solver.hessian_approximations import BlockHessian, CategoricalHessian, LowRankHessian
from logitlab.solver.loss_hessian import compute_loss_hessian, compute_pointwise_hessian
from logitlab.solver.objective import Penalty, Problem
from logitlab.solver.sampling import RowSample, RowSampleCache, sample_by_importance
from logitlab.solver.tf_runtime import tf

# The cost model
PASS_COST_FACTOR = 4  # the operations in a pass, per multiplication in its logits
PASS_OVERHEAD_OPERATIONS = 3e7  # the fixed cost of calling TensorFlow for a pass
TERM_VALUE_OPERATIONS = 300  # the cost of preparing one element of X for a dense block
LEVERAGE_COST_IN_PASSES = 12  # of the moments and leverages, if the sample had all rows
MIN_TF_MATMUL_OPERATIONS = 2e6  # a smaller product takes less time than a call to TensorFlow

# The budget for factorizing the dense blocks, output_count * block_term_count^3, is this multiple
# of `Problem.operation_count`, within the two bounds.
FACTORIZATION_BUDGET_FACTOR = 20
MIN_FACTORIZATION_BUDGET = 1e8
MAX_FACTORIZATION_BUDGET = 4e9
MAX_SPARSE_BLOCK_TERM_COUNT = 300  # with more sparse terms, they are left out of the dense blocks
SMALL_COUPLED_BLOCK_SIZE = 500  # up to this size, softmax outputs always share one block
MAX_LOW_RANK_ROW_COUNT = 2000  # `LowRankHessian` factorizes a square matrix of this size

# The lasso's working set is the nonzero terms, plus candidates that may become nonzero.
MAX_WORKING_SET_FACTOR = 1.5  # bounds the nonzero terms, relative to `max_block_term_count`
MAX_CANDIDATE_DIVISOR = 3  # the candidates are at most `max_block_term_count` divided by this
BASE_CANDIDATE_LIMIT = 50  # and at most this or the number of nonzero terms, whichever is larger
SPARE_CANDIDATE_COUNT = 20  # and at most this plus twice the number of KKT violations

# The number of rows for a dense block
BLOCK_BUDGET_OPERATIONS = 2e8  # the rows may cost one pass plus this
SUFFICIENT_ROWS_PER_TERM = 150  # the budget is not spent on more rows than this per block term
MIN_BLOCK_ROW_COUNT = 500  # this and the next two apply regardless of the budget
MIN_ROWS_PER_TERM = 8
MIN_ROWS_PER_COUPLED_COEFFICIENT = 4
# More rows cannot make up for the omitted blocks between softmax outputs.
MAX_INCOMPLETE_SAMPLE_FACTOR = 2

# The number of rows in the first-stage sample
OVERSAMPLING_FACTOR = 3  # per row that the dense blocks draw from it
MAX_SAMPLE_ELEMENT_COUNT = 6_000_000  # limits that oversampling, to bound the memory
MIN_ROWS_PER_SPARSE_TERM = 16
CHUNK_ELEMENT_COUNT = 1_000_000  # bounds the temporary arrays for a dense block

# Numerical safeguards
L1_LEVERAGE_DIVISOR = 10  # in the leverages, l1 divided by this counts as an L2 penalty
MAX_DIAGONAL_UNDERESTIMATE = 3  # the factor by which a block's diagonal may be below the sample's
MAX_FLOAT32_SAMPLE_FACTOR = 2  # if a complete Hessian needs a larger sample, it also gets float64
FLOAT32_DAMPING = 1e-6  # this and the next two are fractions of the diagonal, added for rounding
FLOAT64_L1_DAMPING = 1e-10
FLOAT64_RIDGE_DAMPING = 1e-13
MIN_DENOMINATOR = 1e-300  # avoids division by zero


class SamplingPlan(NamedTuple):
    """The structure of the dense blocks, and the number of rows to estimate them from.

    Attributes:
        is_coupled: Whether all softmax outputs share one block.
        is_complete: Whether the blocks omit no second derivative between outputs.
        block_row_count: The rows that each block draws from the first-stage sample.
        sample_row_count: The rows in the first-stage sample.
        operations_per_row: The cost of adding one row to every block.
    """

    is_coupled: bool
    is_complete: bool
    block_row_count: int
    sample_row_count: int
    operations_per_row: float


class HessianEstimator:
    """Builds approximations to the Hessian of one fit, for its terms under `scaling`.

    Attributes:
        penalty_scale: (term_count,). W * penalty_scale are the coefficients under
            `problem.scaling`, to which the penalty applies.
        sample_size_factor: Multiplies the sample sizes. The optimizer raises it if it is slow.
        cost_in_passes: The cost of the last estimate.
        is_exact: Whether the last estimate is the exact Hessian, on the working set if it has one.
        low_rank_cache: The `scaled_terms` and `gram` of a `LowRankHessian`, which are constant.
    """

    def __init__(
        self, problem: Problem, scaling: Scaling, sample_cache: RowSampleCache, fit_index: int
    ) -> None:
        self.problem = problem
        self.scaling = scaling
        self.sample_cache = sample_cache
        self.fit_index = fit_index
        self.gain = scaling.gain[fit_index]
        self.offset = scaling.offset[fit_index]
        self.imputed_value = scaling.imputed_value[fit_index]

        is_used = self.gain > 0  # an interaction that only other fits use has a gain of 0
        self.penalty_scale = np.divide(
            self.gain, problem.scaling.gain[fit_index], out=np.ones(len(self.gain)), where=is_used
        )
        self.operations_per_pass = (
            PASS_COST_FACTOR * problem.operation_count + PASS_OVERHEAD_OPERATIONS
        )
        self.sample_size_factor = 1
        self.cost_in_passes = 1.0
        self.is_exact = False
        self.low_rank_cache: tuple[np.ndarray, np.ndarray] | None = None

    def estimate_hessian(
        self,
        coefficients: np.ndarray,
        gradient: np.ndarray,
        stored_coefficients: np.ndarray,
        penalty: Penalty,
        requires_float64: bool,
    ) -> BlockHessian | LowRankHessian:
        """Estimate the loss's Hessian at `coefficients`, and set `cost_in_passes` and `is_exact`.

        `penalty` selects the structure. The caller adds it to the result with `set_penalty`.
        """
        design = self.problem.design
        row_count = len(design.labels)
        max_block_term_count = self._compute_max_block_term_count()
        is_ridge = penalty.l2.any() and not penalty.l1.any() and not design.text_blocks
        is_wide = design.term_count > max(max_block_term_count, row_count)
        if is_ridge and is_wide and row_count <= MAX_LOW_RANK_ROW_COUNT:
            dtype = np.float64 if requires_float64 else np.float32
            return self._build_low_rank_hessian(stored_coefficients, dtype)

        block_term_indices, is_working_set_only = self._select_block_terms(
            max_block_term_count, coefficients, gradient, penalty
        )
        return self._build_block_hessian(
            stored_coefficients, penalty, block_term_indices, is_working_set_only, requires_float64
        )

    def _compute_max_block_term_count(self) -> int:
        budget = FACTORIZATION_BUDGET_FACTOR * self.problem.operation_count
        budget_in_bounds = max(MIN_FACTORIZATION_BUDGET, min(budget, MAX_FACTORIZATION_BUDGET))
        return int((budget_in_bounds / self.problem.output_count) ** (1 / 3))

    def _select_block_terms(
        self,
        max_block_term_count: int,
        coefficients: np.ndarray,
        gradient: np.ndarray,
        penalty: Penalty,
    ) -> tuple[np.ndarray, bool]:
        """Return the indices of the block terms, and whether they are a working set.

        The terms outside a working set are 0, and stay so until the next estimate.
        """
        design = self.problem.design
        sparse_term_count = design.term_count - design.dense_term_count
        has_few_sparse_terms = sparse_term_count <= MAX_SPARSE_BLOCK_TERM_COUNT
        if design.term_count <= max_block_term_count and has_few_sparse_terms:
            return np.arange(design.term_count), False
        if design.dense_term_count <= max_block_term_count:
            # The levels of a column share no rows, so the diagonal suits the sparse terms.
            return np.arange(design.dense_term_count), False

        is_active = np.count_nonzero(coefficients, axis=0) > 0
        is_active[0] = True  # the intercept
        active_count = is_active.sum()
        if not penalty.l1.any() or active_count > MAX_WORKING_SET_FACTOR * max_block_term_count:
            return np.arange(1), False

        # A term at 0 violates the KKT conditions if this ratio exceeds 1.
        kkt_ratio = np.abs(gradient).max(axis=0) / np.maximum(penalty.l1, MIN_DENOMINATOR)
        violation_count = (kkt_ratio[~is_active] > 1).sum()
        candidate_count = min(
            max(BASE_CANDIDATE_LIMIT, active_count),
            max_block_term_count // MAX_CANDIDATE_DIVISOR,
            SPARE_CANDIDATE_COUNT + 2 * violation_count,
        )
        terms_by_priority = np.argsort(-np.where(is_active, np.inf, kkt_ratio))
        return np.sort(terms_by_priority[: active_count + candidate_count]), True

    def _plan_sampling(self, block_term_count: int) -> SamplingPlan:
        design = self.problem.design
        output_count = self.problem.output_count
        coefficient_count = output_count * block_term_count

        # One block for all outputs halves the number of passes, but costs its size cubed.
        can_afford_coupling = (
            coefficient_count <= SMALL_COUPLED_BLOCK_SIZE
            or coefficient_count**3 < self.operations_per_pass
        )
        is_softmax = self.problem.link == "softmax"
        is_coupled = is_softmax and can_afford_coupling
        is_complete = is_coupled or not is_softmax

        min_row_count = max(MIN_BLOCK_ROW_COUNT, MIN_ROWS_PER_TERM * block_term_count)
        if is_coupled:
            block_count = 1
            product_operations = 2 * block_term_count * (output_count + 1)
            operations_per_coefficient = product_operations + TERM_VALUE_OPERATIONS / output_count
            min_row_count = max(min_row_count, MIN_ROWS_PER_COUPLED_COEFFICIENT * coefficient_count)
        else:
            block_count = output_count
            operations_per_coefficient = 2 * block_term_count + TERM_VALUE_OPERATIONS
        operations_per_row = coefficient_count * operations_per_coefficient

        affordable_row_count = min(
            (self.operations_per_pass + BLOCK_BUDGET_OPERATIONS) / operations_per_row,
            SUFFICIENT_ROWS_PER_TERM * block_term_count,
        )
        size_factor = self.sample_size_factor
        if not is_complete:
            size_factor = min(size_factor, MAX_INCOMPLETE_SAMPLE_FACTOR)
        block_row_count = int(max(affordable_row_count, min_row_count)) * size_factor

        oversampled_row_count = min(
            OVERSAMPLING_FACTOR * block_row_count * block_count,
            MAX_SAMPLE_ELEMENT_COUNT // design.dense_term_count,
        )
        sparse_term_count = design.term_count - design.dense_term_count
        sample_row_count = max(
            oversampled_row_count,
            OVERSAMPLING_FACTOR * block_row_count // 2,  # even if that exceeds the memory bound
            MIN_ROWS_PER_SPARSE_TERM * self.sample_size_factor * sparse_term_count,
        )
        return SamplingPlan(
            is_coupled, is_complete, block_row_count, sample_row_count, operations_per_row
        )

    def _build_block_hessian(
        self,
        stored_coefficients: np.ndarray,
        penalty: Penalty,
        block_term_indices: np.ndarray,
        is_working_set_only: bool,
        requires_float64: bool,
    ) -> BlockHessian:
        """Estimate the diagonal from a row sample, and the dense blocks from subsamples of it."""
        design = self.problem.design
        row_count = len(design.labels)
        last_block_term = block_term_indices[-1]
        plan = self._plan_sampling(len(block_term_indices))
        is_subsampled = plan.block_row_count < row_count
        uses_diagonal = len(block_term_indices) < design.term_count and not is_working_set_only
        is_converging_slowly = self.sample_size_factor > MAX_FLOAT32_SAMPLE_FACTOR
        uses_float64 = requires_float64 or (plan.is_complete and is_converging_slowly)
        dtype = np.float64 if uses_float64 else np.float32

        sample = self.sample_cache.get_sample(plan.sample_row_count)
        sample_weight = sample.sample_weight[self.fit_index]
        probabilities, variances = compute_pointwise_hessian(
            self.problem.link, sample.matrix.matvec(stored_coefficients, slice(None)).astype(dtype)
        )

        diagonal = np.zeros(stored_coefficients.shape)
        importance = np.broadcast_to(sample_weight, variances.shape)
        categorical_hessian = CategoricalHessian([], diagonal)
        term_means = None
        if uses_diagonal or is_subsampled:
            logit_hessian = variances * sample_weight
            sums, square_sums = sample.compute_moments(logit_hessian)
            diagonal = self._compute_diagonal(sums, square_sums)
            stored_diagonal = square_sums + self._compute_stored_penalty(penalty)
            importance = sample.compute_leverage(logit_hessian, stored_diagonal, last_block_term)
        if uses_diagonal:
            categorical_hessian = self._separate_one_hot_groups(diagonal, sums, last_block_term)
            if design.text_blocks:
                term_means = self._center_token_terms(diagonal, sums, last_block_term)

        dense_blocks = []
        for outputs in self._list_output_slices(plan):
            row_indices, inverse_probabilities = sample_by_importance(
                importance[outputs].sum(axis=0), plan.block_row_count
            )
            block = self._compute_dense_block(
                sample,
                block_term_indices,
                row_indices,
                inverse_probabilities,
                probabilities[outputs],
                variances[outputs],
            )
            _reconcile_diagonals(block, diagonal[outputs], block_term_indices)
            if plan.is_coupled:
                _anchor_intercept(block, diagonal[:, 0], len(block_term_indices))
            dense_blocks.append(block)

        self.cost_in_passes = len(row_indices) * plan.operations_per_row / self.operations_per_pass
        if is_subsampled:
            self.cost_in_passes += LEVERAGE_COST_IN_PASSES * len(sample_weight) / row_count
        self.is_exact = plan.is_complete and not is_subsampled and not uses_diagonal
        return BlockHessian(
            block_term_indices,
            dense_blocks,
            diagonal,
            categorical_hessian,
            is_working_set_only,
            self._get_damping(uses_float64),
            term_means,
        )

    def _list_output_slices(self, plan: SamplingPlan) -> list[slice]:
        """List the outputs of each dense block."""
        if plan.is_coupled:
            return [slice(None)]
        return [slice(output, output + 1) for output in range(self.problem.output_count)]

    def _get_damping(self, uses_float64: bool) -> float:
        if not uses_float64:
            return FLOAT32_DAMPING
        return FLOAT64_L1_DAMPING if self.problem.l1_ratio else FLOAT64_RIDGE_DAMPING

    def _compute_stored_penalty(self, penalty: Penalty) -> np.ndarray:
        """Approximate `penalty` by an L2 strength for each stored term."""
        strength = penalty.l2 + penalty.l1 / L1_LEVERAGE_DIVISOR
        return strength / np.maximum(self.gain**2, MIN_DENOMINATOR)

    def _compute_diagonal(self, sums: np.ndarray, square_sums: np.ndarray) -> np.ndarray:
        """Compute the Hessian's diagonal sum_i h_ki * X_ji^2 from the stored terms' moments.

        This expands the square of X = gain * x + offset + imputed_value * m, where m is the term's
        missing-value indicator and x * m = 0. Rounding can make the sum negative.
        """
        missing_sums = sums[:, self.scaling.missing_indicator_index]
        return np.abs(
            square_sums * self.gain**2
            + 2 * sums * self.gain * self.offset
            + sums[:, :1] * self.offset**2
            + missing_sums * self.imputed_value * (self.imputed_value + 2 * self.offset)
        )

    def _separate_one_hot_groups(
        self, diagonal: np.ndarray, sums: np.ndarray, last_block_term: int
    ) -> CategoricalHessian:
        """Write each one-hot group after the block terms as diag(d) - u u', with d = `sums`.

        This stores d in `diagonal`, in place, and returns u.
        """
        term_slices = [
            term_slice
            for term_slice in self.problem.design.one_hot_slices
            if term_slice.start > last_block_term
        ]
        for term_slice in term_slices:
            diagonal[:, term_slice] = sums[:, term_slice]
        return CategoricalHessian(term_slices, sums / np.sqrt(sums[:, :1]))

    def _center_token_terms(
        self, diagonal: np.ndarray, sums: np.ndarray, last_block_term: int
    ) -> np.ndarray:
        """Center the token terms after the block terms at their h-weighted means.

        This updates their `diagonal` in place, to a multiple of sum_i h_ki * (X_ji - mean_kj)^2.

        Returns:
            The means, (output_count, term_count). They are 0 for all other terms.
        """
        tokens = slice(max(self.problem.design.first_token_index, last_block_term + 1), None)
        totals = sums[:, :1]
        means = np.zeros(diagonal.shape)
        means[:, tokens] = sums[:, tokens] * self.gain[tokens] / totals + self.offset[tokens]
        centered_diagonal = np.abs(diagonal[:, tokens] - totals * means[:, tokens] ** 2)
        diagonal[:, tokens] = COOCCURRENCE_HESSIAN_FACTOR * centered_diagonal
        return means

    def _compute_dense_block(
        self,
        sample: RowSample,
        block_term_indices: np.ndarray,
        row_indices: np.ndarray,
        inverse_probabilities: np.ndarray,
        probabilities: np.ndarray,
        variances: np.ndarray,
    ) -> np.ndarray:
        """Sum `compute_loss_hessian` over a subsample, in chunks that bound the memory.

        Args:
            row_indices, inverse_probabilities: The subsample of `sample`.
            probabilities, variances: For the block's outputs and all rows of `sample`.
        """
        dtype = variances.dtype
        block_size = len(variances) * len(block_term_indices)
        block = np.zeros((block_size, block_size), dtype)
        sample_weight = sample.sample_weight[self.fit_index, row_indices] * inverse_probabilities
        sqrt_weight = np.sqrt(sample_weight).astype(dtype)
        chunk_count = 1 + len(row_indices) * block_size // CHUNK_ELEMENT_COUNT
        for chunk in np.array_split(np.arange(len(row_indices)), chunk_count):
            chunk_rows = row_indices[chunk]
            terms = sample.matrix.to_scaled_dense(
                self.scaling, self.fit_index, block_term_indices, chunk_rows
            ).astype(dtype, copy=False)
            terms *= sqrt_weight[chunk]
            block += compute_loss_hessian(
                terms, probabilities[:, chunk_rows], variances[:, chunk_rows], _multiply_transposed
            )
        return block

    def _build_low_rank_hessian(
        self, stored_coefficients: np.ndarray, dtype: type
    ) -> LowRankHessian:
        """Build the Hessian of each output from all of the fit's training rows.

        The terms have `dtype`, as in the passes, because reading them takes most of the time.
        """
        design = self.problem.design
        sample_weight = self.problem.sample_weight[self.fit_index]
        row_indices = np.flatnonzero(sample_weight)
        if self.low_rank_cache is None or self.low_rank_cache[0].dtype != dtype:
            term_indices = np.arange(design.term_count)
            terms = design.to_scaled_dense(self.scaling, self.fit_index, term_indices, row_indices)
            terms = np.divide(terms[1:], self.penalty_scale[1:, None], dtype=dtype)
            self.low_rank_cache = terms, (terms.T @ terms).astype(float)
        terms, gram = self.low_rank_cache

        logits = design.matvec(stored_coefficients, slice(None))[:, row_indices].astype(np.float64)
        _, variances = compute_pointwise_hessian(self.problem.link, logits)
        logit_hessian = variances * sample_weight[row_indices]

        cholesky_operations = self.problem.output_count * len(row_indices) ** 3 / 3
        self.cost_in_passes = cholesky_operations / self.operations_per_pass
        self.is_exact = self.problem.link != "softmax"
        return LowRankHessian(terms, gram, 1 / self.penalty_scale[1:], logit_hessian)


def _reconcile_diagonals(
    block: np.ndarray, diagonal: np.ndarray, block_term_indices: np.ndarray
) -> None:
    """Make the diagonal of `block` agree with the `diagonal` of its outputs, both in place.

    The block's value is used, unless it is far smaller. Then the subsample almost missed the term,
    and the value from the whole sample is used.
    """
    block_diagonal = block.diagonal()
    sample_diagonal = diagonal[:, block_term_indices].ravel()
    is_underestimated = block_diagonal < sample_diagonal / MAX_DIAGONAL_UNDERESTIMATE
    np.fill_diagonal(block, np.where(is_underestimated, sample_diagonal, block_diagonal))
    diagonal[:, block_term_indices] = block.diagonal().reshape(-1, len(block_term_indices))


def _anchor_intercept(
    block: np.ndarray, intercept_diagonal: np.ndarray, block_term_count: int
) -> None:
    """Double the largest of the intercepts' diagonal elements in a coupled `block`, in place.

    Adding a constant to all softmax intercepts changes no probability, so rounding alone would
    determine the step in that direction. Penalizing one intercept's step removes this null
    direction, and leaves the rest of the step unchanged.
    """
    index = block_term_count * intercept_diagonal.argmax()
    block[index, index] *= 2


def _multiply_transposed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute left @ right.T. The shapes change during a fit, so this is not compiled."""
    if left.size * len(right) < MIN_TF_MATMUL_OPERATIONS:
        return np.inner(left, right)
    left_tensor = tf.constant(left)
    right_tensor = left_tensor if right is left else tf.constant(right)
    return tf.raw_ops.MatMul(a=left_tensor, b=right_tensor, transpose_b=True).numpy()
