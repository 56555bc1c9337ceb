"""Run forward selection in all fits in lockstep, and use cross-validation to decide when to stop.

Each round adds the interactions whose gain in log marginal likelihood exceeds a threshold, which
decreases from round to round. Each fit selects its own interactions and variances from its training
rows, so the validation loss covers the whole search. The validation rows select only two numbers:
the round, and one factor on all variances, which corrects the error of the Laplace approximation.

Fit 0 is the full fit, from which the model is built.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.config.schema import FitSettings, SelectedHyperparameters
from logitlab.design.priors import build_base_components, build_spline_components
from logitlab.metrics import Z_THRESHOLD, Predictions, compute_z_score
from logitlab.runtime.model import compute_log_probabilities
from logitlab.solver.basis_matrix import BasisMatrix
from logitlab.solver.empirical_bayes import EmpiricalBayesFitter
from logitlab.solver.forward_selection import ForwardSelector, VariablePair
from logitlab.solver.objective import Problem
from logitlab.solver.posterior_estimate import PosteriorEstimate

# Each round's threshold, as a fraction of the strict threshold 1 + log(candidate pair count).
MIN_GAIN_FRACTIONS = (1, 1, 0.4, 0.15, 0.06, 0.02)
MIN_CANDIDATE_COUNT = 10  # a floor on the count in the strict threshold
MIN_ADDED_COUNT_TO_REPEAT = 4  # a threshold is repeated only if the median fit added this many
MAX_INTERACTION_COUNT = 200  # for `features.pairs=auto`
INITIAL_INTERACTION_VARIANCE = 0.1  # for interactions that the user lists
MIN_IMPROVEMENT_Z_SCORE = 1.0  # standard errors by which a later round must beat an earlier one
# The fraction of the validation loss that a lower threshold must save for the next to be tried.
MIN_RELATIVE_IMPROVEMENT = 0.002

# Changes in the log of the variance factor, evaluated along the tangent. They must include 0.
LOG_FACTOR_SHIFTS = np.linspace(-1.5, 1.5, 13)
LOG_FACTOR_TOLERANCE = 0.3  # a smaller shift is not worth a refit
MAX_FACTOR_STEPS = 4
MAX_VALIDATION_ROW_COUNT = 20_000  # a larger fold is subsampled at a fixed stride
LOGGED_METRICS = ("loss", "accuracy")
NULL_MODEL_DOF = 1e-12  # keeps the mean in `compute_effective_alpha` defined with no components


@dataclass(frozen=True)
class SearchRound:
    """The state of all fits after one round.

    Attributes:
        estimates: One for each fit.
        variance_factor: The factor that has been applied to the empirical Bayes variances.
        out_of_fold_predictions: The pooled validation predictions, or None if there are none.
        shifted_predictions: Their first-order approximation after `log_factor_shift`.
        log_factor_shift: The change in log(`variance_factor`) with the lowest validation loss.
        is_strict: Whether the round used the strict threshold.
    """

    estimates: Sequence[PosteriorEstimate]
    variance_factor: float
    out_of_fold_predictions: Predictions | None = None
    shifted_predictions: Predictions | None = None
    log_factor_shift: float = 0
    is_strict: bool = False

    @property
    def shifted_loss(self) -> float:
        """The loss by which rounds are compared."""
        return _compute_selection_loss(self.shifted_predictions)


def _compute_selection_loss(predictions: Predictions | None) -> float:
    """Return the log loss plus the overconfidence penalty, or 0 if there are no `predictions`."""
    if predictions is None:
        return 0
    loss = predictions.compute_metrics(["loss"]).get("loss", 0)
    return loss + predictions.compute_overconfidence_penalty()


class InteractionSearch:
    """Fits a problem by empirical Bayes. The constructor fits the main effects.

    Args:
        problem: The design and the link function.
        positive_index: The index of the positive class, for metrics.
        settings: The trial's settings.
        executor: Runs the fits in parallel.
        on_metrics: Called with the metrics of each evaluated round.
        token_coefficients: The initial coefficients of the text columns, (fit_count, output_count,
            token_count), or None if there are none.

    Attributes:
        selectors: One for each fit. Trials on the same design share them.
        validation_indices_by_fit: The validation rows of each fit that has any, by fit index.
        validation_indices: Those rows, concatenated.
    """

    def __init__(
        self,
        problem: Problem,
        positive_index: int,
        settings: FitSettings,
        executor: Executor,
        on_metrics: Callable[[dict[str, float]], None],
        token_coefficients: np.ndarray | None,
    ) -> None:
        self.problem = problem
        self.positive_index = positive_index
        self.settings = settings
        self.executor = executor
        self.on_metrics = on_metrics

        design = problem.design
        cache_key = (problem.link, problem.is_balanced, token_coefficients is None)
        self.selectors = design.memo.get_or_compute(
            cache_key, lambda: self._fit_main_effects(token_coefficients)
        )
        self.validation_indices_by_fit: dict[int, np.ndarray] = {}
        for fit_index, fit in enumerate(design.fits):
            if fit.validation_partition is not None:
                fold = design.get_partition_slice(fit.validation_partition)
                stride = 1 + (fold.stop - fold.start) // MAX_VALIDATION_ROW_COUNT
                self.validation_indices_by_fit[fit_index] = np.arange(fold.start, fold.stop, stride)
        self.validation_indices = np.concatenate(
            [np.empty(0, int), *self.validation_indices_by_fit.values()]
        )

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_indices_by_fit)

    def _map_parallel(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> list[Any]:
        """Map on the executor, with NumPy's floating-point warnings off in its threads."""
        return list(self.executor.map(np.errstate(all="ignore")(function), *iterables))

    def _fit_main_effects(self, token_coefficients: np.ndarray | None) -> list[ForwardSelector]:
        base_components = []
        spline_components = []
        for variable in self.problem.design.variables:
            base_components += build_base_components(variable)
            spline_components += build_spline_components(variable)

        def build_selector(fit_index: int) -> ForwardSelector:
            fitter = EmpiricalBayesFitter(self.problem, fit_index, token_coefficients)
            return ForwardSelector(fitter, base_components, spline_components)

        return self._map_parallel(build_selector, range(len(self.problem.design.fits)))

    def select_interactions(self) -> SearchRound:
        """Fit the configured interactions, or search for interactions and return the best round."""
        settings = self.settings
        main_effects = [selector.main_effects_estimate for selector in self.selectors]
        rounds = [self._evaluate_round(main_effects)]
        if pair_variances := get_configured_interactions(self.problem, settings):
            estimates = self._map_parallel(
                lambda selector: selector.fit_interactions(pair_variances), self.selectors
            )
            return self._evaluate_round(estimates)
        if settings.searches_interactions:
            max_count = settings.pairs if isinstance(settings.pairs, int) else MAX_INTERACTION_COUNT
            rounds += self._iter_rounds(rounds[0], max_count)
        return self._select_round(rounds) if self.has_validation else rounds[-1]

    def _select_round(self, rounds: Sequence[SearchRound]) -> SearchRound:
        """Return the first round within `MIN_IMPROVEMENT_Z_SCORE` standard errors of the best.

        Unless the full fit has an interaction that passed the strict threshold, that round must
        also beat `rounds[0]`, the main effects, by `Z_THRESHOLD` standard errors.
        """
        best_round = min(rounds, key=lambda search_round: search_round.shifted_loss)
        selected_round = next(
            search_round
            for search_round in rounds
            if search_round is best_round
            or self._compute_improvement_z_score(best_round, search_round) < MIN_IMPROVEMENT_Z_SCORE
        )
        has_strict_interaction = any(
            search_round.is_strict and search_round.estimates[0].interactions
            for search_round in rounds
        )
        if has_strict_interaction:
            return selected_round
        z_score = self._compute_improvement_z_score(selected_round, rounds[0])
        return selected_round if z_score > Z_THRESHOLD else rounds[0]

    def _iter_rounds(
        self, previous_round: SearchRound, max_interaction_count: int
    ) -> Iterator[SearchRound]:
        """Yield each round that adds an interaction, until the validation loss stops improving.

        Without validation rows, only the strict threshold is used.
        """
        variable_count = len(self.problem.design.variables)
        if variable_count < 2:
            return
        candidate_count = variable_count * (variable_count - 1) / 2
        strict_min_gain = 1 + np.log(max(candidate_count, MIN_CANDIDATE_COUNT))
        exhausted_fraction = None
        for fraction in MIN_GAIN_FRACTIONS:
            is_strict = fraction == 1
            if fraction == exhausted_fraction or not (is_strict or self.has_validation):
                continue
            estimates = self._map_parallel(
                ForwardSelector.add_interactions,
                self.selectors,
                previous_round.estimates,
                itertools.repeat(fraction * strict_min_gain),
                itertools.repeat(max_interaction_count),
            )
            if is_strict:
                estimates = self._map_parallel(
                    ForwardSelector.prune_interactions, self.selectors, estimates
                )
            added_counts = [
                len(set(estimate.interactions) - set(previous.interactions))
                for estimate, previous in zip(estimates, previous_round.estimates, strict=True)
            ]
            median_added_count = np.median(added_counts)
            if median_added_count < MIN_ADDED_COUNT_TO_REPEAT:
                exhausted_fraction = fraction
            if not any(added_counts):
                continue

            search_round = replace(self._evaluate_round(estimates), is_strict=is_strict)
            yield search_round
            min_improvement = 0 if is_strict else MIN_RELATIVE_IMPROVEMENT
            required_loss = previous_round.shifted_loss * (1 - min_improvement)
            if median_added_count > 0 and search_round.shifted_loss > required_loss:
                return
            previous_round = search_round

    def _compute_improvement_z_score(self, candidate: SearchRound, baseline: SearchRound) -> float:
        """Return the paired improvement of `candidate` over `baseline`, in standard errors."""
        predictions = candidate.shifted_predictions
        assert predictions
        assert baseline.shifted_predictions
        improvements = baseline.shifted_predictions.row_losses - predictions.row_losses
        group_ids = self.problem.design.get_group_ids(self.validation_indices)
        return compute_z_score(improvements, predictions.sample_weight, group_ids)

    def finalize_round(self, search_round: SearchRound) -> SearchRound:
        """Tune the variance factor, then refit on all training rows and with the tokens."""
        search_round = self._tune_variance_factor(search_round)
        if any(selector.fitter.is_subsampled for selector in self.selectors):
            estimates = self._map_parallel(
                self._refit_on_all_rows, self.selectors, search_round.estimates
            )
            search_round = SearchRound(estimates, search_round.variance_factor)
        if self.selectors[0].fitter.token_terms:
            estimates = self._map_parallel(
                _refit_with_tokens, self.selectors, search_round.estimates
            )
            search_round = SearchRound(estimates, search_round.variance_factor)
        return search_round

    def _tune_variance_factor(self, search_round: SearchRound) -> SearchRound:
        """Apply the recipe's factor, if any, then each shift that lowers the validation loss."""
        recipe = self.settings.recipe
        if recipe and recipe.factor != 1:
            search_round = self._scale_variances(search_round, recipe.factor)
        for _ in range(MAX_FACTOR_STEPS):
            if abs(search_round.log_factor_shift) < LOG_FACTOR_TOLERANCE:
                break
            candidate = self._scale_variances(search_round, np.exp(search_round.log_factor_shift))
            candidate_loss = _compute_selection_loss(candidate.out_of_fold_predictions)
            if candidate_loss >= _compute_selection_loss(search_round.out_of_fold_predictions):
                break
            search_round = candidate
        return search_round

    def _scale_variances(self, search_round: SearchRound, factor: float) -> SearchRound:
        """Multiply all variances by `factor`, refit the coefficients, and evaluate the result."""

        def refit(selector: ForwardSelector, start: PosteriorEstimate) -> PosteriorEstimate:
            variances = {
                component: variance * factor
                for component, variance in start.prior_variances.items()
            }
            return selector.fitter.refine_estimate(start, variances, update_counts=(0,))

        estimates = self._map_parallel(refit, self.selectors, search_round.estimates)
        return self._evaluate_round(estimates, search_round.variance_factor * factor)

    def _refit_on_all_rows(
        self, selector: ForwardSelector, start: PosteriorEstimate
    ) -> PosteriorEstimate:
        """Refit the coefficients, and prune searched interactions that add nothing on all rows."""
        is_subsampled = selector.fitter.is_subsampled
        estimate = selector.fitter.refine_estimate(
            start, start.prior_variances, update_counts=(0,), uses_all_rows=is_subsampled
        )
        if is_subsampled and self.settings.searches_interactions:
            return selector.prune_interactions(estimate, uses_all_rows=True)
        return estimate

    def _evaluate_round(
        self, estimates: Sequence[PosteriorEstimate], variance_factor: float = 1
    ) -> SearchRound:
        """Build the round of `estimates`, and pass its metrics to `on_metrics`."""
        search_round = SearchRound(estimates, variance_factor)
        metrics: dict[str, float] = {}
        if self.has_validation:
            predictions_by_shift = self._predict_out_of_fold(estimates)
            # Ties go to the smallest shift.
            best_shift = min(
                sorted(predictions_by_shift, key=abs),
                key=lambda shift: _compute_selection_loss(predictions_by_shift[shift]),
            )
            search_round = replace(
                search_round,
                out_of_fold_predictions=predictions_by_shift[0],
                shifted_predictions=predictions_by_shift[best_shift],
                log_factor_shift=best_shift,
            )
            validation_metrics = predictions_by_shift[0].compute_metrics(LOGGED_METRICS)
            metrics = {f"val_{name}": value for name, value in validation_metrics.items()}

        rows = self.selectors[0].fitter.search_rows
        training_predictions = self._build_predictions(
            estimates[0].logits, rows.row_indices, rows.sample_weight
        )
        metrics |= training_predictions.compute_metrics(LOGGED_METRICS)
        metrics["alpha"] = self.compute_effective_alpha(search_round)
        metrics["pairs"] = len(self.get_interaction_columns(search_round))
        self.on_metrics(metrics)
        return search_round

    def _predict_out_of_fold(
        self, estimates: Sequence[PosteriorEstimate]
    ) -> dict[float, Predictions]:
        """Predict the validation rows at each of `LOG_FACTOR_SHIFTS`, to first order."""

        def compute_fold_logits(fit_index: int) -> np.ndarray:
            """Return the logits stacked on their tangent, (2 * output_count, row_count)."""
            estimate = estimates[fit_index]
            row_indices = self.validation_indices_by_fit[fit_index]
            stacked = np.concatenate([estimate.coefficients, estimate.coefficient_tangent])
            chunks = BasisMatrix.iter_chunks(estimate.layout, row_indices)
            logits = np.hstack([basis_matrix.matvec(stacked) for _, basis_matrix in chunks])
            if token_terms := self.selectors[fit_index].fitter.token_terms:
                logits[: len(estimate.coefficients)] += token_terms.initial_logits[:, row_indices]
            return logits

        fit_indices = self.validation_indices_by_fit.keys()
        stacked_logits = np.hstack(self._map_parallel(compute_fold_logits, fit_indices))
        logits, tangent = np.split(stacked_logits, 2)
        row_indices = self.validation_indices
        sample_weight = self.problem.design.validation_sample_weight[row_indices]
        return {
            shift: self._build_predictions(logits + shift * tangent, row_indices, sample_weight)
            for shift in LOG_FACTOR_SHIFTS.tolist()
        }

    def _build_predictions(
        self, logits: np.ndarray, row_indices: np.ndarray, sample_weight: np.ndarray
    ) -> Predictions:
        return Predictions(
            compute_log_probabilities(logits.astype(float), self.problem.link),
            self.problem.design.labels[row_indices],
            sample_weight,
            self.positive_index,
            self.settings.model.initial_threshold,
        )

    def compute_effective_alpha(self, search_round: SearchRound) -> float:
        """Summarize the full fit's penalties as one `model.alpha`, a strength on the mean loss.

        It is the geometric mean of the components' inverse variances, weighted by their effective
        degrees of freedom, divided by the total sample weight.
        """
        estimate = search_round.estimates[0]
        log_variances = np.log([1, *estimate.prior_variances.values()])
        effective_dof = [NULL_MODEL_DOF, *estimate.effective_dof.values()]
        mean_precision = np.exp(-np.average(log_variances, weights=effective_dof))
        return float(mean_precision / self.selectors[0].fitter.training_rows.total_weight)

    def get_interaction_columns(self, search_round: SearchRound) -> set[tuple[str, ...]]:
        """Return the pairs of distinct columns that interact in the full fit."""
        column_pairs = set()
        for component in search_round.estimates[0].interactions:
            columns = {axis.column for axis in component.axes}
            if len(columns) > 1:  # a date's trend and cycles can interact with each other
                column_pairs.add(tuple(sorted(columns)))
        return column_pairs

    def get_hyperparameters(self, search_round: SearchRound) -> SelectedHyperparameters:
        """Return the variance factor, and the full fit's interaction variances without it."""
        factor = search_round.variance_factor
        scaled_variances = self.selectors[0].get_interaction_variances(search_round.estimates[0])
        pair_variances = {pair: variance / factor for pair, variance in scaled_variances.items()}
        return build_hyperparameters(self.problem, pair_variances, factor)


def _refit_with_tokens(selector: ForwardSelector, start: PosteriorEstimate) -> PosteriorEstimate:
    """Refit the coefficients jointly with those of the tokens, on all training rows."""
    return selector.fitter.refine_estimate(
        start,
        start.prior_variances,
        update_counts=(0,),
        uses_all_rows=selector.fitter.is_subsampled,
        should_fit_tokens=True,
    )


def _list_variable_keys(problem: Problem) -> list[tuple[str, str | None]]:
    """Return each variable's (column, cycle), which identifies it across designs."""
    return [(variable.axis.column, variable.axis.cycle) for variable in problem.design.variables]


def build_hyperparameters(
    problem: Problem, pair_variances: Mapping[VariablePair, float], variance_factor: float = 1
) -> SelectedHyperparameters:
    """Build the recipe from which a refit repeats these interactions and this factor."""
    keys = _list_variable_keys(problem)
    pairs = tuple(
        (keys[first], keys[second], variance)
        for (first, second), variance in pair_variances.items()
    )
    return SelectedHyperparameters(pairs=pairs, factor=variance_factor)


def get_configured_interactions(
    problem: Problem, settings: FitSettings
) -> dict[VariablePair, float]:
    """Return the interactions of the recipe, or those that the user listed, with initial variances.

    A listed pair of columns stands for all pairs of their variables.
    """
    keys = _list_variable_keys(problem)
    if settings.recipe:
        indices_by_key = {key: index for index, key in enumerate(keys)}
        return {
            (indices_by_key[first_key], indices_by_key[second_key]): variance
            for first_key, second_key, variance in settings.recipe.pairs
            if first_key in indices_by_key and second_key in indices_by_key
        }
    if not isinstance(settings.pairs, tuple):
        return {}

    def find_variable_indices(column_name: str) -> list[int]:
        return [index for index, (column, _) in enumerate(keys) if column == column_name]

    # A pair that is listed in both orders counts once.
    distinct_pairs = {frozenset(column_pair): column_pair for column_pair in settings.pairs}
    pair_variances = {}
    for first_column, second_column in distinct_pairs.values():
        first_indices = find_variable_indices(first_column)
        second_indices = find_variable_indices(second_column)
        for pair in itertools.product(first_indices, second_indices):
            pair_variances[pair] = INITIAL_INTERACTION_VARIANCE
    return pair_variances
