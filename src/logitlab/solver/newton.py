"""A proximal Newton solver with a subsampled Hessian and an L-BFGS correction.

It minimizes the objective in `objective.py`. One iteration of a fit:

1. Estimate the Hessian again if it is stale (`hessian_estimator.py`).
2. Minimize the quadratic model plus the L1 penalty (`hessian_approximations.py`, `quadratic.py`).
3. Correct that step with L-BFGS (`newton_steps.py`).
4. Stop if the predicted decrease and the KKT violation are within the tolerance.
5. Run a backtracking line search, with one pass over the rows per trial point
   (`loss_evaluation.py`).

Each fit is a generator that yields the coefficients to evaluate and receives their loss and
gradient. It therefore reads as a sequential loop, although all fits share each pass.

The solver standardizes and centers the terms regardless of `features.scale`, and rescales the
penalty to match, so the units of the columns do not affect the conditioning of the loss.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from logitlab.solver.hessian_approximations import BlockHessian, LowRankHessian
from logitlab.solver.hessian_estimator import HessianEstimator
from logitlab.solver.loss_evaluation import LossEvaluator
from logitlab.solver.loss_hessian import SEPARATION_STEP_THRESHOLD
from logitlab.solver.newton_steps import (
    apply_lbfgs_correction,
    backtrack_step,
    center_coefficients,
    compute_predicted_decrease,
)
from logitlab.solver.objective import FinalState, Penalty, Problem, SolverState, TextAlphas
from logitlab.solver.sampling import RowSampleCache

# Budgets in passes over the rows, including line searches. A well-conditioned path of 15 alphas
# takes under 250 in total. Separable, nested categories can take that many for each alpha.
MAX_SOLVE_PASSES = 1000  # for one alpha
MAX_SEARCH_PASSES = 600  # after this many in total, a path search tries no further alpha

MIN_CLASS_PRIOR = 1e-12  # keeps the initial intercept finite if a fit has no row of a class

# Stopping
MIN_GAP_SCALE = 0.01  # `relative_gap` is relative to the objective or this, whichever is larger
MIN_NOISE_SCALE = 0.1  # likewise for `relative_noise`: the 1 in log(1 + odds) limits the precision
STALL_NOISE_DIVISOR = 10  # an iteration stalls unless it gains the noise divided by this
MAX_STALLED_ITERATIONS = 20  # consecutive ones, after which a fit stops without converging

# L-BFGS
LBFGS_HISTORY_SIZE = 12
TEXT_LBFGS_HISTORY_SIZE = 6  # with token terms, the products with the history take most of the time
MIN_LBFGS_DECREASE_RATIO = 0.1  # its step must predict this fraction of the Newton step's decrease

# The line search
MAX_LINE_SEARCH_PASSES = 20
ARMIJO_FRACTION = 1e-4  # a step must achieve this fraction of its predicted decrease
DAMPING_STEP_SIZE = 0.1  # an accepted step size below this raises the damping
DAMPING_GROWTH_FACTOR = 10
MIN_DAMPING = 1e-5  # this and the next are fractions of the Hessian's diagonal
MAX_DAMPING = 1e-3

# Estimating the Hessian again
STALE_DRIFT_THRESHOLD = 0.02  # the `drift_since_refresh` above which an estimate is stale
CHEAP_HESSIAN_PASSES = 0.5  # an estimate that costs at most this is stale after any drift
SLOW_ITERATION_COUNT = 8  # a solve that needs this many iterations on one estimate is slow
MAX_SAMPLE_SIZE_FACTOR = 16  # bounds the doubling of the sample in slow solves
MIN_DRIFT_SCALE = 1e-300  # avoids division by a loss of 0


class Tolerance(NamedTuple):
    """A floating-point precision and its stopping rule. A fit must meet both bounds to converge.

    Attributes:
        dtype: The type of the rows in a pass.
        relative_gap: The bound on the predicted decrease, as a fraction of the objective.
        kkt_violation: The bound on the largest violation of the optimality conditions.
        relative_noise: The rounding error of the objective, as a fraction of it.
    """

    dtype: type
    relative_gap: float
    kkt_violation: float
    relative_noise: float


FLOAT64_TOLERANCE = Tolerance(
    np.float64, relative_gap=1e-10, kkt_violation=1e-7, relative_noise=1e-14
)
FLOAT32_TOLERANCE = Tolerance(
    np.float32, relative_gap=2e-8, kkt_violation=1e-4, relative_noise=2e-7
)
# Sufficient to compare the alphas on a path.
COARSE_TOLERANCE = Tolerance(np.float32, relative_gap=2e-6, kkt_violation=1e-3, relative_noise=2e-7)
# The same with token terms, which converge slowly and are noisier than this tolerance.
TEXT_TOLERANCE = Tolerance(np.float32, relative_gap=1e-3, kkt_violation=1e-2, relative_noise=2e-7)


class NewtonIterate(NamedTuple):
    """One fit's coefficients W, with the results of `LossEvaluator` for them."""

    coefficients: np.ndarray
    loss: float
    gradient: np.ndarray
    stored_coefficients: np.ndarray


# Yields the coefficients to evaluate, and receives their evaluation.
StepGenerator = Generator[np.ndarray, NewtonIterate]


class NewtonSolver:
    """Solves all fits of a problem for a sequence of alphas, with warm starts.

    Attributes:
        scaling: Standardizes and centers the terms. It defines X for the optimizers.
        tolerance: `FLOAT32_TOLERANCE` or `FLOAT64_TOLERANCE`, to match `loss_evaluator`.
        pass_count: The passes over the rows so far, for all alphas.
        optimizers: One per fit.
    """

    def __init__(
        self, problem: Problem, executor: Executor, token_coefficients: np.ndarray | None = None
    ) -> None:
        """Start from the intercept-only model, plus `token_coefficients` if given."""
        self.problem = problem
        self.executor = executor
        self.scaling = problem.design.compute_scaling(standardize=True, center_all=True)
        self.tolerance = FLOAT32_TOLERANCE if problem.is_large else FLOAT64_TOLERANCE
        self.loss_evaluator = LossEvaluator(problem, self.scaling, self.tolerance.dtype, executor)
        self.pass_count = 0

        # This runs while the first pass compiles.
        sample_cache_future = executor.submit(RowSampleCache, problem.design, problem.sample_weight)
        coefficients = np.array(
            [self._fit_null_model(sample_weight) for sample_weight in problem.sample_weight]
        )
        if token_coefficients is not None:
            coefficients[..., problem.design.first_token_index :] = token_coefficients
        iterates = self._evaluate_coefficients(coefficients)

        sample_cache = sample_cache_future.result()
        self.optimizers: list[FitOptimizer] = []
        for fit_index, iterate in enumerate(iterates):
            estimator = HessianEstimator(problem, self.scaling, sample_cache, fit_index)
            self.optimizers.append(FitOptimizer(estimator, iterate))

    @property
    def is_search_budget_spent(self) -> bool:
        return self.pass_count >= MAX_SEARCH_PASSES

    def get_initial_gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the full fit's gradient magnitudes. Call this before the first solve.

        The lasso keeps a term at 0 while its L1 strength exceeds the product of the two results.
        Both exclude the intercept and the token terms.

        Returns:
            The largest |gradient| over the outputs for each standardized term, and the scale of
            each term in the units in which it is penalized.
        """
        full_fit = self.optimizers[0]
        term_slice = slice(1, self.problem.design.first_token_index)
        max_gradients = np.abs(full_fit.current_iterate.gradient).max(axis=0)
        return max_gradients[term_slice], 1 / full_fit.hessian_estimator.penalty_scale[term_slice]

    def solve_at_alpha(
        self, alpha: float, is_coarse: bool, text_alphas: TextAlphas | None = None
    ) -> FinalState:
        """Run `iter_states` to its final state."""
        states = self.iter_states(alpha, is_coarse, text_alphas)
        return next(state for state in states if isinstance(state, FinalState))

    def iter_states(
        self, alpha: float, is_coarse: bool = False, text_alphas: TextAlphas | None = None
    ) -> Iterator[SolverState]:
        """Minimize the objective. Yield the state before each pass, and then a `FinalState`.

        The solver changes to float64 permanently if `alpha` is 0 or float32 does not converge.

        Args:
            is_coarse: Whether a tolerance that suffices to compare alphas may be used.
            text_alphas: Overrides those of the problem.
        """
        penalty = self.problem.build_penalty(alpha, text_alphas)
        max_pass_count = self.pass_count + MAX_SOLVE_PASSES
        if not alpha:
            self._convert_to_float64()
        yield from self._run_passes(penalty, is_coarse, max_pass_count)
        if self.tolerance is FLOAT32_TOLERANCE and not self._have_all_fits_converged:
            self._convert_to_float64()
            yield from self._run_passes(penalty, is_coarse, max_pass_count)

        full_fit = self.optimizers[0]
        state = self._get_state()
        yield FinalState(
            step=state.step,
            coefficients=state.coefficients,
            nonzero_count=state.nonzero_count,
            kkt_violation=full_fit.kkt_violation,
            has_converged=self._have_all_fits_converged and not full_fit.is_separable,
            is_separable=full_fit.is_separable,
        )

    @property
    def _have_all_fits_converged(self) -> bool:
        return all(optimizer.has_converged for optimizer in self.optimizers)

    def _fit_null_model(self, sample_weight: np.ndarray) -> np.ndarray:
        """Return the intercept-only coefficients that predict one fit's class priors."""
        design = self.problem.design
        output_count = self.problem.output_count
        priors = np.bincount(design.labels, sample_weight, design.class_count)
        priors = np.clip(priors, MIN_CLASS_PRIOR, 1 - MIN_CLASS_PRIOR)
        odds = priors if self.problem.link == "softmax" else priors / (1 - priors)
        coefficients = np.zeros((output_count, design.term_count))
        coefficients[:, 0] = np.log(odds)[-output_count:]
        # All later iterates are centered. If this one were not, the first L-BFGS step would have a
        # component that changes no probability.
        return center_coefficients(coefficients, self.problem.build_penalty(0), self.problem)

    def _evaluate_coefficients(self, coefficients: np.ndarray) -> list[NewtonIterate]:
        """Evaluate all fits' `coefficients` in one pass."""
        losses, gradients, stored_coefficients = self.loss_evaluator(coefficients)
        return list(
            map(NewtonIterate, coefficients, losses, gradients, stored_coefficients, strict=True)
        )

    def _convert_to_float64(self) -> None:
        """Evaluate the current iterates again in float64, and discard the Hessians."""
        if self.tolerance is not FLOAT32_TOLERANCE:
            return
        self.tolerance = FLOAT64_TOLERANCE
        del self.loss_evaluator  # frees the float32 rows before the float64 rows are allocated
        self.loss_evaluator = LossEvaluator(self.problem, self.scaling, np.float64, self.executor)
        coefficients = [optimizer.current_iterate.coefficients for optimizer in self.optimizers]
        iterates = self._evaluate_coefficients(np.array(coefficients))
        for optimizer, iterate in zip(self.optimizers, iterates, strict=True):
            optimizer.current_iterate = iterate
            optimizer.hessian = None

    def _select_tolerance(self, is_coarse: bool) -> Tolerance:
        if is_coarse and self.problem.design.text_blocks:
            return TEXT_TOLERANCE
        if is_coarse and self.tolerance is FLOAT32_TOLERANCE:
            return COARSE_TOLERANCE
        return self.tolerance

    def _run_passes(
        self, penalty: Penalty, is_coarse: bool, max_pass_count: int
    ) -> Iterator[SolverState]:
        """Advance all fits in lockstep, until all stop or `pass_count` is `max_pass_count`."""
        tolerance = self._select_tolerance(is_coarse)
        generators = [
            optimizer.minimize_objective(penalty, tolerance) for optimizer in self.optimizers
        ]
        map_function = self.executor.map if self.problem.is_large else map
        iterates: list[NewtonIterate | None] = [None] * len(generators)
        while True:
            requests = list(map_function(_resume_generator, generators, iterates))
            if all(request is None for request in requests) or self.pass_count >= max_pass_count:
                return
            yield self._get_state()
            self.pass_count += 1
            # A pass evaluates every fit, so one that has stopped repeats its coefficients.
            coefficients = [
                optimizer.current_iterate.coefficients if request is None else request
                for optimizer, request in zip(self.optimizers, requests, strict=True)
            ]
            iterates = list(self._evaluate_coefficients(np.array(coefficients)))

    def _get_state(self) -> SolverState:
        iterates = [optimizer.current_iterate for optimizer in self.optimizers]
        stored_coefficients = np.array([iterate.stored_coefficients for iterate in iterates])
        nonzero_count = int(np.count_nonzero(iterates[0].coefficients[:, 1:]))
        return SolverState(self.pass_count, stored_coefficients, nonzero_count)


def _resume_generator(generator: StepGenerator, iterate: NewtonIterate | None) -> np.ndarray | None:
    """Send `iterate`, or None to start. Return the next coefficients, or None at the end."""
    try:
        with np.errstate(all="ignore"):
            return generator.send(iterate)  # type: ignore[arg-type]
    except StopIteration:
        return None


class FitOptimizer:
    """The proximal Newton iteration of one fit. Its state carries over from one alpha to the next.

    Attributes:
        hessian: The current estimate, or None if a new one is needed.
        lbfgs_history: The latest steps, each with its change of the loss's gradient.
        passes_since_refresh: The passes since `hessian` was estimated.
        drift_since_refresh: The sum of the relative changes of the loss since then, plus 1 for each
            rejected trial point.
        damping: The lower bound on the damping of an inexact `BlockHessian`.
        kkt_violation, has_converged, is_separable: The result of the last `minimize_objective`.
    """

    def __init__(self, hessian_estimator: HessianEstimator, iterate: NewtonIterate) -> None:
        self.problem = hessian_estimator.problem
        self.hessian_estimator = hessian_estimator
        self.current_iterate = iterate
        self.hessian: BlockHessian | LowRankHessian | None = None

        has_tokens = bool(self.problem.design.text_blocks)
        history_size = TEXT_LBFGS_HISTORY_SIZE if has_tokens else LBFGS_HISTORY_SIZE
        self.lbfgs_history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=history_size)
        self.history_dtype = np.float32 if has_tokens else np.float64

        self.passes_since_refresh = 0
        self.drift_since_refresh = 0.0
        self.damping = 0.0
        self.kkt_violation = np.inf
        self.has_converged = False
        self.is_separable = False

    def minimize_objective(self, problem_penalty: Penalty, tolerance: Tolerance) -> StepGenerator:
        """Iterate until the fit converges or stalls. `problem_penalty` is from `build_penalty`."""
        is_unpenalized = not (problem_penalty.l1.any() or problem_penalty.l2.any())
        penalty = self._scale_penalty(problem_penalty)
        self.has_converged = False
        self.is_separable = False
        if self.hessian is not None:
            self.hessian.set_penalty(penalty)

        best_objective = np.inf
        stalled_count = 0
        for iteration in itertools.count():
            coefficients, loss, gradient, _ = self.current_iterate
            objective = loss + penalty.compute_value(coefficients)
            violations = np.abs(penalty.compute_kkt_violation(coefficients, gradient))
            self.kkt_violation = float(violations.max())

            hessian = self._refresh_hessian(penalty, violations, iteration, tolerance)
            target, predicted_decrease, gap = self._propose_step(hessian, penalty)
            max_gap = tolerance.relative_gap * max(objective, MIN_GAP_SCALE)
            if gap <= max_gap and self.kkt_violation <= tolerance.kkt_violation:
                self.has_converged = True
                if is_unpenalized:
                    step_length = np.abs(target - coefficients).max()
                    self.is_separable = bool(step_length > SEPARATION_STEP_THRESHOLD)
                return

            noise = tolerance.relative_noise * max(objective, MIN_NOISE_SCALE)
            if objective < best_objective - noise / STALL_NOISE_DIVISOR:
                best_objective = objective
                stalled_count = 0
            else:
                stalled_count += 1
            if stalled_count > MAX_STALLED_ITERATIONS:
                return
            yield from self._run_line_search(target, predicted_decrease, objective, noise, penalty)

    def _scale_penalty(self, problem_penalty: Penalty) -> Penalty:
        """Convert the penalty to the solver's standardized terms, and add the sign constraints."""
        scale = self.hessian_estimator.penalty_scale
        penalty = Penalty(problem_penalty.l1 * scale, problem_penalty.l2 * scale**2)
        return penalty.with_sign_constraints(self.problem.sign_constraints)

    def _propose_step(
        self, hessian: BlockHessian | LowRankHessian, penalty: Penalty
    ) -> tuple[np.ndarray, float, float]:
        """Compute the proximal Newton step, with its L-BFGS correction if that predicts enough.

        Returns:
            target: The coefficients after a full step.
            predicted_decrease: That of the step to `target`.
            gap: The larger predicted decrease of the two steps, which estimates how far the
                objective is above its minimum.
        """
        coefficients, _, gradient, _ = self.current_iterate
        smooth_gradient = penalty.compute_smooth_gradient(coefficients, gradient)
        newton_target = hessian.minimize_quadratic_model(coefficients, smooth_gradient)
        newton_decrease = compute_predicted_decrease(
            newton_target, coefficients, smooth_gradient, penalty
        )
        lbfgs_target = apply_lbfgs_correction(
            newton_target, coefficients, smooth_gradient, penalty, hessian, self.lbfgs_history
        )
        lbfgs_decrease = compute_predicted_decrease(
            lbfgs_target, coefficients, smooth_gradient, penalty
        )
        if lbfgs_decrease > MIN_LBFGS_DECREASE_RATIO * newton_decrease:
            return lbfgs_target, lbfgs_decrease, max(newton_decrease, lbfgs_decrease)
        return newton_target, newton_decrease, newton_decrease

    def _run_line_search(
        self,
        target: np.ndarray,
        predicted_decrease: float,
        objective: float,
        noise: float,
        penalty: Penalty,
    ) -> StepGenerator:
        """Backtrack from `target` until the Armijo condition holds, within the rounding `noise`.

        For the step size t, the condition is

            new objective - objective <= noise - ARMIJO_FRACTION * t * predicted_decrease

        If no trial point meets it, the Hessian and the L-BFGS history are discarded.
        """
        start = self.current_iterate.coefficients
        step_size = 1.0
        for _ in range(MAX_LINE_SEARCH_PASSES):
            coefficients = target if step_size == 1 else start + step_size * (target - start)
            iterate = yield center_coefficients(coefficients, penalty, self.problem)
            self.passes_since_refresh += 1
            increase = iterate.loss + penalty.compute_value(iterate.coefficients) - objective
            if increase <= noise - ARMIJO_FRACTION * step_size * predicted_decrease:
                self._accept_iterate(iterate)
                if step_size < DAMPING_STEP_SIZE:
                    self._adjust_damping(penalty)
                return
            step_size = backtrack_step(step_size, predicted_decrease, increase)
            self.drift_since_refresh += 1
        self.hessian = None
        self.lbfgs_history.clear()

    def _accept_iterate(self, iterate: NewtonIterate) -> None:
        """Move to `iterate`, and record the L-BFGS pair and the drift."""
        previous = self.current_iterate
        # Subtract in float64, and round only the difference to `history_dtype`.
        step = np.empty(iterate.coefficients.shape, self.history_dtype)
        gradient_change = np.empty_like(step)
        np.subtract(iterate.coefficients, previous.coefficients, out=step)
        np.subtract(iterate.gradient, previous.gradient, out=gradient_change)
        self.lbfgs_history.append((step, gradient_change))
        loss_change = abs(iterate.loss - previous.loss)
        self.drift_since_refresh += loss_change / max(iterate.loss, MIN_DRIFT_SCALE)
        self.current_iterate = iterate

    def _adjust_damping(self, penalty: Penalty) -> None:
        """Raise the damping of an inexact Hessian.

        A sample can miss the few rows in which two terms differ. The estimate then has almost no
        curvature in that direction, and its steps are far too long.
        """
        if isinstance(self.hessian, BlockHessian) and not self.hessian_estimator.is_exact:
            self.damping = min(max(DAMPING_GROWTH_FACTOR * self.damping, MIN_DAMPING), MAX_DAMPING)
            self.hessian.damping = self.damping
            self.hessian.set_penalty(penalty)

    def _refresh_hessian(
        self, penalty: Penalty, violations: np.ndarray, iteration: int, tolerance: Tolerance
    ) -> BlockHessian | LowRankHessian:
        """Return the Hessian, after a new estimate if it is stale, slow or lacks a needed term."""
        estimator = self.hessian_estimator
        if self.hessian is not None:
            is_stale = self._is_hessian_stale()
            is_slow = self._is_convergence_slow(iteration)
            if not (is_stale or is_slow or self._should_change_working_set(violations)):
                return self.hessian
            if is_slow and not is_stale:  # the estimate is current, so its sample is too small
                doubled_factor = 2 * estimator.sample_size_factor
                estimator.sample_size_factor = min(doubled_factor, MAX_SAMPLE_SIZE_FACTOR)

        coefficients, _, gradient, stored_coefficients = self.current_iterate
        requires_float64 = tolerance is FLOAT64_TOLERANCE
        self.hessian = estimator.estimate_hessian(
            coefficients, gradient, stored_coefficients, penalty, requires_float64
        )
        if isinstance(self.hessian, BlockHessian) and not estimator.is_exact:
            self.hessian.damping = max(self.hessian.damping, self.damping)
        self.hessian.set_penalty(penalty)
        self.passes_since_refresh = 0
        self.drift_since_refresh = 0.0
        if estimator.is_exact:
            self.lbfgs_history.clear()
        return self.hessian

    def _is_hessian_stale(self) -> bool:
        """Return whether the loss has drifted, and the estimate's cost has been amortized."""
        cost = self.hessian_estimator.cost_in_passes
        max_drift = STALE_DRIFT_THRESHOLD if cost > CHEAP_HESSIAN_PASSES else 0
        return self.passes_since_refresh >= cost and self.drift_since_refresh > max_drift

    def _is_convergence_slow(self, iteration: int) -> bool:
        """Return whether this solve has used one estimate for long, relative to its cost."""
        use_count = min(iteration, self.passes_since_refresh)
        return use_count >= max(SLOW_ITERATION_COUNT, self.hessian_estimator.cost_in_passes)

    def _should_change_working_set(self, violations: np.ndarray) -> bool:
        """Return whether the largest absolute KKT violation is outside the working set."""
        if not (isinstance(self.hessian, BlockHessian) and self.hessian.is_working_set_only):
            return False
        return violations.max() > violations[:, self.hessian.block_term_indices].max()
