"""Fit one trial, as a pure function of a design and settings.

A trial selects its text features, runs the solver that its settings call for on the full fit and
all folds, and evaluates the solution.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from logitlab.config.schema import METRIC_NAMES, FitSettings, SelectedHyperparameters
from logitlab.design.design import Design
from logitlab.design.interactions import add_interaction_block, remove_interaction_block
from logitlab.environment import count_cores
from logitlab.solver.convergence import (
    build_convergence_notes,
    build_divergence_error,
    build_search_budget_note,
)
from logitlab.solver.empirical_bayes import PosteriorEstimate
from logitlab.solver.gradient_descent import run_gradient_descent
from logitlab.solver.interaction_search import (
    InteractionSearch,
    build_hyperparameters,
    get_configured_interactions,
)
from logitlab.solver.model_selection import SelectionStats, select_by_one_se_rule
from logitlab.solver.newton import NewtonSolver
from logitlab.solver.objective import FinalState, Problem, SolverState
from logitlab.solver.regularization_path import PathPoint, find_best_index, search_path
from logitlab.solver.result import FitResult, GridsByFit
from logitlab.solver.text_selection import TextSelection, select_text_features
from logitlab.solver.trial_metrics import LEARNING_CURVE_METRICS, TrialEvaluator

# An empirical Bayes fit has converged if its optimality gap is below either tolerance.
MEAN_GAP_TOLERANCE = 1e-4  # in the mean loss
TOTAL_GAP_TOLERANCE = 1  # in the loss summed over the rows
DIVERGENCE_LOSS_THRESHOLD = 1000  # no model that has learned anything has this training loss

StepCallback = Callable[[int, dict[str, float]], None]


def fit_trial(
    design: Design,
    positive_index: int,
    settings: FitSettings,
    on_step: StepCallback,
    thread_count: int | None = None,
) -> FitResult:
    """Optimize and evaluate all the fits of `design`.

    Args:
        design: The encoded rows and their folds.
        positive_index: The index of the positive class.
        settings: The model, optimizer and selection settings.
        on_step: Called with the step and the metrics as soon as each logged step is reached.
        thread_count: By default, one thread per core.

    Raises:
        DivergenceError: The optimizer diverged.
    """
    thread_count = thread_count or count_cores()
    executor = ThreadPoolExecutor(thread_count) if thread_count > 1 else _InlineExecutor()
    with np.errstate(all="ignore"), executor:
        return _TrialFitter(design, positive_index, settings, on_step, executor).run_trial()


class _InlineExecutor(Executor):
    """Runs each call synchronously, for when other trials occupy the other cores."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class _Solution(NamedTuple):
    """The output of a solver. After a path search, `one_se_limit` is that of its best point."""

    alpha: float
    state: FinalState
    one_se_limit: float | None = None


class _TrialFitter:
    """The state of one trial.

    Attributes:
        problem: Replaced when text features are excluded or interactions are added.
        token_coefficients: The warm start from text selection, (fit_count, output_count,
            token_count).
        search_notes: Warnings from the regularization path.
    """

    def __init__(
        self,
        design: Design,
        positive_index: int,
        settings: FitSettings,
        on_step: StepCallback,
        executor: Executor,
    ) -> None:
        self.start_time = time.perf_counter()
        self.positive_index = positive_index
        self.settings = settings
        self.on_step = on_step
        self.executor = executor
        model = settings.model
        link = _select_link(model.name, design.class_count)
        is_balanced = model.class_weight == "balanced"
        self.problem = Problem(design, link, model.l1_ratio, settings.scale, is_balanced)
        self.history: list[tuple[int, dict[str, float]]] = []
        self.selected_hyperparameters: SelectedHyperparameters | None = None
        self.token_coefficients: np.ndarray | None = None
        self.search_notes: list[str] = []

    @property
    def evaluator(self) -> TrialEvaluator:
        """The evaluator of the current `problem`."""
        return TrialEvaluator(self.problem, self.positive_index, self.settings, self.executor)

    def run_trial(self) -> FitResult:
        original_design = self.problem.design
        text_selection = self._select_text_features()
        selected_design = self.problem.design

        if text_selection and selected_design.first_token_index == 1:
            linear_design = original_design.linear_design or original_design
            solution = self._finalize_text_only_fit(text_selection, linear_design)
        elif self.settings.learns_smoothness:
            solution = self._fit_empirical_bayes()
        else:
            if self.settings.pairs:
                self._add_interactions()
            solution = self._fit_with_single_alpha()

        result = self._build_result(solution)
        if selected_design is original_design:
            return result
        coefficients = original_design.align_coefficients(selected_design, result.coefficients)
        return replace(result, coefficients=coefficients)

    def _select_text_features(self) -> TextSelection | None:
        """Remove the uninformative text features from `problem`, and set the others' alphas."""
        design = self.problem.design
        if recipe := self.settings.recipe:
            alphas = {name: alpha for name, alpha in recipe.texts if name in design.feature_slices}
            self.problem = replace(self.problem, text_alphas=alphas)
        selection = select_text_features(self.problem, self.settings, self.executor)
        if selection is None:
            return None
        selected_design = design.with_text_features(selection.text_alphas)
        self.problem = replace(self.problem, design=selected_design)
        if selection.text_alphas:
            self.problem = replace(self.problem, text_alphas=selection.text_alphas)
            self.token_coefficients = selection.stack_token_coefficients(selected_design)
        return selection

    def _finalize_text_only_fit(self, selection: TextSelection, linear_design: Design) -> _Solution:
        """Reuse the fits of text selection, which are final if there are no other features."""
        for metrics in selection.path_metrics:
            self._log_next_step(metrics)
        state = selection.final_state
        coefficients = self.problem.design.align_coefficients(linear_design, state.coefficients)
        alpha = statistics.geometric_mean(selection.text_alphas.values())
        return _Solution(alpha, replace(state, step=len(self.history), coefficients=coefficients))

    def _fit_empirical_bayes(self) -> _Solution:
        """Fit with a learned prior variance for each effect.

        The solution has coefficients for the intercept and the tokens, and grids for all other
        effects. Its `kkt_violation` is the optimality gap of the mean loss.
        """
        search = self._create_interaction_search(self._log_next_step)
        final_round = search.finalize_round(search.select_interactions())
        self.selected_hyperparameters = search.get_hyperparameters(final_round)
        coefficients = _collect_coefficients(self.problem, search, final_round.estimates)
        grids = [estimate.build_grids() for estimate in final_round.estimates]

        full_fit = final_round.estimates[0]
        nonzero_count = int(np.count_nonzero(full_fit.coefficients[:, 1:]))
        total_gap = full_fit.optimality_gap
        mean_gap = max(total_gap, 0) / search.selectors[0].fitter.training_rows.total_weight
        has_converged = total_gap < TOTAL_GAP_TOLERANCE or mean_gap < MEAN_GAP_TOLERANCE
        state = FinalState(
            len(self.history), coefficients, nonzero_count, mean_gap, has_converged, grids=grids
        )
        return _Solution(search.compute_effective_alpha(final_round), state)

    def _add_interactions(self) -> None:
        """Add each fit's interactions to the design of a trial with a single alpha.

        Unless they are configured, they come from the same search as with learned smoothness.
        """
        problem = self.problem
        if self.settings.searches_interactions:
            search = self._create_interaction_search(lambda metrics: None)
            estimates = search.select_interactions().estimates
            interactions_by_fit = [
                selector.get_interaction_variances(estimate)
                for selector, estimate in zip(search.selectors, estimates, strict=True)
            ]
        else:
            interactions = get_configured_interactions(problem, self.settings)
            interactions_by_fit = [interactions] * len(problem.design.fits)
        self.selected_hyperparameters = build_hyperparameters(problem, interactions_by_fit[0])
        design = add_interaction_block(problem.design, interactions_by_fit)
        self.problem = replace(problem, design=design)

    def _create_interaction_search(
        self, on_metrics: Callable[[dict[str, float]], None]
    ) -> InteractionSearch:
        return InteractionSearch(
            self.problem,
            self.positive_index,
            self.settings,
            self.executor,
            on_metrics,
            self.token_coefficients,
        )

    def _fit_with_single_alpha(self) -> _Solution:
        """Fit with one alpha for all effects, which is either `model.alpha` or searched for."""
        settings = self.settings
        alpha = settings.model.alpha
        if alpha == "auto":
            return self._search_alpha()
        if settings.optimizer.name == "newton":
            # A refit with text features uses the tolerance at which its path was solved.
            is_coarse = bool(settings.recipe and self.problem.text_alphas)
            solver = NewtonSolver(self.problem, self.executor, self.token_coefficients)
            states = solver.iter_states(alpha, is_coarse)
        else:
            init = settings.model.init
            states = run_gradient_descent(
                self.problem, alpha, settings.optimizer, init, settings.seed, self.executor
            )
        return _Solution(alpha, self._log_until_final_state(states))

    def _log_until_final_state(self, states: Iterator[SolverState]) -> FinalState:
        """Log the learning curve metrics of each intermediate state, and return the final state."""
        while True:
            state = next(states)
            if isinstance(state, FinalState):
                return state
            metrics = self.evaluator.compute_metrics(state, LEARNING_CURVE_METRICS)[0]
            self._log_step(state.step, metrics)

    def _search_alpha(self) -> _Solution:
        """Search the regularization path, and select a point by `select.rule`."""
        solver = NewtonSolver(self.problem, self.executor, self.token_coefficients)
        metric_name = self.settings.select.metric_name
        alphas = self.settings.model.alphas
        points = search_path(
            solver, alphas, lambda alpha: self._evaluate_alpha(solver, alpha), metric_name
        )
        best_index = find_best_index(points, metric_name)
        best_stats = points[best_index].selection_stats
        if solver.is_search_budget_spent and best_index == len(points) - 1 and not alphas:
            self.search_notes.append(build_search_budget_note(best_stats.alpha))

        candidates = [
            (point.metrics.get(f"val_{metric_name}", np.nan), point.selection_stats)
            for point in points
        ]
        selected_index = select_by_one_se_rule(
            candidates, metric_name, best_index, best_stats, lambda stats: -stats.alpha
        )
        alpha = points[selected_index].alpha
        state = points[selected_index].final_state
        # A large problem's path is solved coarsely. With text features, that solution is final.
        if self.problem.is_large and not self.problem.text_alphas:
            state = solver.solve_at_alpha(alpha, is_coarse=False)
        return _Solution(alpha, replace(state, step=len(self.history)), best_stats.one_se_limit)

    def _evaluate_alpha(self, solver: NewtonSolver, alpha: float) -> PathPoint:
        """Solve, evaluate and log one point of the regularization path."""
        is_coarse = self.problem.is_large or bool(self.problem.text_alphas)
        state = solver.solve_at_alpha(alpha, is_coarse)

        evaluator = self.evaluator
        metric_names = dict.fromkeys([*LEARNING_CURVE_METRICS, self.settings.select.metric_name])
        metrics, out_of_fold = evaluator.compute_metrics(state, metric_names)
        one_se_limit = evaluator.compute_one_se_limit(metrics, out_of_fold)
        if one_se_limit is None:  # only the one-standard-error rule needs the other statistics
            stats = SelectionStats(alpha, state.nonzero_count)
        else:
            improvement, z_score = evaluator.compute_loss_improvement(out_of_fold)
            stats = SelectionStats(alpha, state.nonzero_count, improvement, z_score, one_se_limit)
        self._log_next_step(metrics | stats.to_metrics())

        penalty = out_of_fold.compute_overconfidence_penalty() if out_of_fold else 0.0
        return PathPoint(state, metrics, stats, penalty)

    def _build_result(self, solution: _Solution) -> FitResult:
        """Evaluate `solution` on all metrics, log it as the last step, and build the result."""
        alpha, state, one_se_limit = solution
        design = self.problem.design
        evaluator = self.evaluator
        metrics, out_of_fold = evaluator.compute_metrics(state, METRIC_NAMES)
        self._check_divergence(metrics["loss"], state.step)
        coefficients, grids = remove_interaction_block(design, state.coefficients, state.grids)
        threshold = out_of_fold.threshold if out_of_fold else self.settings.model.initial_threshold

        if one_se_limit is None:
            one_se_limit = evaluator.compute_one_se_limit(metrics, out_of_fold)
        improvement, z_score = evaluator.compute_loss_improvement(out_of_fold)
        interaction_count = _count_interactions(grids)
        stats = SelectionStats(
            alpha, state.nonzero_count, improvement, z_score, one_se_limit, interaction_count
        )

        metrics |= stats.to_metrics()
        metrics["converged"] = float(state.has_converged)
        metrics["kkt"] = state.kkt_violation
        metrics["fit_seconds"] = time.perf_counter() - self.start_time
        if design.class_count == 2:
            metrics["threshold"] = threshold
        self._log_step(state.step, metrics)

        return FitResult(
            link=self.problem.link,
            coefficients=coefficients,
            threshold=threshold,
            fold_metric_values=evaluator.compute_fold_metric_values(out_of_fold),
            history=self.history,
            notes=[*build_convergence_notes(state, self.settings), *self.search_notes],
            selection_stats=stats,
            grids=grids,
            selected_hyperparameters=self._build_final_hyperparameters(),
        )

    def _check_divergence(self, loss: float, step: int) -> None:
        """Raise if the training `loss` exceeds both the threshold and the first logged loss."""
        initial_loss = self.history[0][1]["loss"] if self.history else 0
        if loss > max(DIVERGENCE_LOSS_THRESHOLD, initial_loss):
            raise build_divergence_error(f"rose to {loss:.3g}", step, self.settings)

    def _build_final_hyperparameters(self) -> SelectedHyperparameters | None:
        """Return `selected_hyperparameters` with the alphas of any text features."""
        if not self.problem.text_alphas:
            return self.selected_hyperparameters
        hyperparameters = self.selected_hyperparameters or SelectedHyperparameters()
        return hyperparameters.model_copy(update={"texts": tuple(self.problem.text_alphas.items())})

    def _log_step(self, step: int, metrics: dict[str, float]) -> None:
        self.history.append((step, metrics))
        self.on_step(step, metrics)

    def _log_next_step(self, metrics: dict[str, float]) -> None:
        self._log_step(len(self.history), metrics)


def _select_link(model_name: str, class_count: int) -> str:
    """Return the link function for `model.name`: `auto`, `softmax` or `logistic`."""
    if model_name == "softmax":
        return "softmax"
    if class_count == 2:
        return "sigmoid"
    return "softmax" if model_name == "auto" else "one-vs-rest"


def _collect_coefficients(
    problem: Problem, search: InteractionSearch, estimates: Sequence[PosteriorEstimate]
) -> np.ndarray:
    """Map the intercept and token coefficients of each fit's estimate to the stored terms.

    Returns:
        (fit_count, output_count, term_count), with zeros for all other terms.
    """
    design = problem.design
    coefficients = np.zeros((len(estimates), problem.output_count, design.term_count))
    for fit_index, estimate in enumerate(estimates):
        coefficients[fit_index, :, 0] = estimate.coefficients[:, 0]
        if token_terms := search.selectors[fit_index].fitter.token_terms:
            scaled_coefficients = estimate.coefficients[:, estimate.layout.term_count :]
            stored, intercept_shift = token_terms.to_stored_coefficients(scaled_coefficients)
            coefficients[fit_index, :, design.first_token_index :] = stored
            coefficients[fit_index, :, 0] += intercept_shift
    return coefficients


def _count_interactions(grids: GridsByFit) -> int:
    """Count the distinct column pairs among the grids of the full fit."""
    full_fit_grids = grids[0] if grids else ()
    return len({grid.columns for grid in full_fit_grids if len(grid.columns) > 1})
