"""Select the text features, and the ridge alpha of each, by cross-validation.

The selection runs once for all the trials on a table. The other features enter it as linear terms
with a weak ridge penalty.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from logitlab.config.schema import DEFAULT_THRESHOLD, FitSettings
from logitlab.design.design import Design
from logitlab.design.text import TextBlock
from logitlab.metrics import Z_THRESHOLD, Predictions, compute_z_score
from logitlab.solver.model_selection import SelectionStats
from logitlab.solver.newton import NewtonSolver
from logitlab.solver.objective import FinalState, Problem, TextAlphas
from logitlab.solver.regularization_path import PathPoint, search_near_alpha
from logitlab.solver.result import FoldPredictor
from logitlab.solver.trial_metrics import LEARNING_CURVE_METRICS, compute_validation_metrics

# The search starts at INITIAL_TEXT_ALPHA * min(1, REFERENCE_ROW_COUNT / row_count).
INITIAL_TEXT_ALPHA = 1e-3
REFERENCE_ROW_COUNT = 30_000
EXCLUDED_TEXT_ALPHA = 1e6  # shrinks a text feature's coefficients to practically zero
LINEAR_PRIOR_VARIANCE = 0.3  # of the Gaussian prior on the coefficients of the other features


@dataclass(frozen=True)
class TextSelection:
    """The selected text features and the fits that use them.

    Attributes:
        text_alphas: The alpha of each selected text feature.
        final_state: The solution at those alphas, on the linear design with all text features.
        token_coefficients: For each selected feature, (fit_count, output_count, token_count), on
            each fit's scaled terms.
        path_metrics: The metrics at each alpha that was evaluated for all text features together.
    """

    text_alphas: TextAlphas
    final_state: FinalState
    token_coefficients: Mapping[str, np.ndarray]
    path_metrics: list[dict[str, float]]

    def stack_token_coefficients(self, design: Design) -> np.ndarray:
        """Concatenate the token coefficients in the order of the text blocks of `design`."""
        names = [block.feature.name for block in design.text_blocks]
        return np.concatenate([self.token_coefficients[name] for name in names], axis=2)


def select_text_features(
    problem: Problem, settings: FitSettings, executor: Executor
) -> TextSelection | None:
    """Return the memoized selection, or None if the trial needs none."""
    design = problem.design
    if not _needs_selection(design, settings):
        return None
    linear_problem = replace(
        problem, design=design.linear_design or design, l1_ratio=0, should_standardize=True
    )
    cache_key = (TextSelection, problem.link, problem.is_balanced, settings.recipe)
    return linear_problem.design.memo.get_or_compute(
        cache_key, lambda: _TextAlphaSearch(linear_problem, executor).run_search()
    )


def _needs_selection(design: Design, settings: FitSettings) -> bool:
    """Return False if there is nothing to select, or if `model.alpha` applies to the tokens."""
    if not design.text_blocks:
        return False
    if settings.recipe:
        # A refit has its alphas. Only learned smoothness needs the initial token coefficients.
        return bool(settings.recipe.texts) and settings.learns_smoothness
    model = settings.model
    has_validation = any(fit.validation_partition is not None for fit in design.fits)
    if model.alpha == 0 or not has_validation:
        return False
    has_other_terms = design.first_token_index > 1
    return has_other_terms or (model.alpha == "auto" and not model.alphas)


class _TextAlphaSearch:
    """A coordinate search over the alphas of the text features, with one warm-started solver.

    Attributes:
        linear_alpha: The ridge alpha of all other terms.
        point_cache: The evaluated points, by their alphas in the order of the text blocks.
    """

    def __init__(self, problem: Problem, executor: Executor) -> None:
        self.problem = problem
        self.design = problem.design
        self.solver = NewtonSolver(problem, executor)
        self.predictor = FoldPredictor(self.design, problem.link, positive_index=0)
        self.linear_alpha = 1 / LINEAR_PRIOR_VARIANCE / self.design.training_row_count
        self.point_cache: dict[tuple[float, ...], PathPoint] = {}

    def run_search(self) -> TextSelection:
        """Search for one shared alpha and then for each feature's, unless the problem has them."""
        names = [block.feature.name for block in self.design.text_blocks]
        row_count = self.design.training_row_count
        initial_alpha = INITIAL_TEXT_ALPHA * min(1, REFERENCE_ROW_COUNT / row_count)
        alphas = {name: self.problem.text_alphas.get(name, initial_alpha) for name in names}
        if self.problem.text_alphas:
            return self._build_selection(alphas, shared_path=[])

        shared_path = self._search_alpha(alphas, names, initial_alpha)
        alphas = dict.fromkeys(names, _find_best_alpha(shared_path))
        blocks_by_size = sorted(
            self.design.text_blocks, key=lambda block: (block.matrix.nnz, block.feature.name)
        )
        for block in blocks_by_size:
            name = block.feature.name
            if len(names) > 1:
                alphas[name] = _find_best_alpha(self._search_alpha(alphas, [name], alphas[name]))
            if self._should_exclude(block, alphas):
                alphas[name] = EXCLUDED_TEXT_ALPHA
        return self._build_selection(alphas, shared_path)

    def _search_alpha(
        self, alphas: dict[str, float], names: Sequence[str], initial_alpha: float
    ) -> list[PathPoint]:
        """Search for one alpha for the features `names`, while the others keep their `alphas`."""

        def evaluate_alpha(alpha: float) -> PathPoint:
            point = self._evaluate_alphas(alphas | dict.fromkeys(names, alpha))
            stats = replace(point.selection_stats, alpha=alpha)
            return replace(point, metrics=point.metrics | stats.to_metrics(), selection_stats=stats)

        return search_near_alpha(evaluate_alpha, initial_alpha)

    def _should_exclude(self, block: TextBlock, alphas: dict[str, float]) -> bool:
        """Return whether the feature of `block` reduces the validation loss too little.

        The reduction must be significant, and exceed the block's `min_relative_improvement`. The
        last remaining feature, and one that the user forces, are never excluded.
        """
        excluded_count = list(alphas.values()).count(EXCLUDED_TEXT_ALPHA)
        is_last_feature = len(self.design.features) - excluded_count == 1
        if is_last_feature or block.min_relative_improvement is None:
            return False

        reduced_alphas = alphas | {block.feature.name: EXCLUDED_TEXT_ALPHA}
        with_text = self._predict_out_of_fold(self._evaluate_alphas(alphas).final_state)
        without_text = self._predict_out_of_fold(self._evaluate_alphas(reduced_alphas).final_state)
        assert with_text
        assert without_text
        sample_weight = with_text.sample_weight
        improvements = without_text.row_losses - with_text.row_losses
        min_improvements = block.min_relative_improvement * without_text.row_losses
        if sample_weight @ (improvements - min_improvements) <= 0:
            return True
        group_ids = self.design.get_group_ids(self.predictor.validation_slice)
        is_significant = compute_z_score(improvements, sample_weight, group_ids) > Z_THRESHOLD
        return not is_significant

    def _build_selection(self, alphas: TextAlphas, shared_path: list[PathPoint]) -> TextSelection:
        state = self._evaluate_alphas(alphas).final_state
        selected_alphas = {}
        token_coefficients = {}
        for block in self.design.text_blocks:
            name = block.feature.name
            if alphas[name] == EXCLUDED_TEXT_ALPHA:
                continue
            selected_alphas[name] = alphas[name]
            gain = np.where(block.gain > 0, block.gain, np.inf)  # a token without gain gets 0
            token_coefficients[name] = state.coefficients[..., block.term_slice] / gain[:, None]
        path_metrics = [point.metrics for point in shared_path]
        return TextSelection(selected_alphas, state, token_coefficients, path_metrics)

    def _evaluate_alphas(self, alphas: TextAlphas) -> PathPoint:
        """Return the cached point at `alphas`. Its `alpha` is a placeholder of 0."""
        cache_key = tuple(alphas.values())
        if cache_key not in self.point_cache:
            self.point_cache[cache_key] = self._solve_at_alphas(alphas)
        return self.point_cache[cache_key]

    def _solve_at_alphas(self, alphas: TextAlphas) -> PathPoint:
        is_coarse = True
        state = self.solver.solve_at_alpha(self.linear_alpha, is_coarse, alphas)
        stats = SelectionStats(alpha=0, nonzero_count=state.nonzero_count)
        out_of_fold = self._predict_out_of_fold(state)
        if out_of_fold is None:
            return PathPoint(state, {}, stats, overconfidence_penalty=0)
        metrics = compute_validation_metrics(out_of_fold, LEARNING_CURVE_METRICS)
        training = self.predictor.predict_training_rows(state.coefficients, DEFAULT_THRESHOLD)
        metrics |= training.compute_metrics(LEARNING_CURVE_METRICS)
        return PathPoint(state, metrics, stats, out_of_fold.compute_overconfidence_penalty())

    def _predict_out_of_fold(self, state: FinalState) -> Predictions | None:
        return self.predictor.predict_out_of_fold(state.coefficients, DEFAULT_THRESHOLD)


def _find_best_alpha(points: list[PathPoint]) -> float:
    return min(points, key=lambda point: point.adjusted_loss).alpha
