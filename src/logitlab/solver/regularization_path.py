"""Search for the regularization strength alpha along a warm-started path."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from logitlab.solver.model_selection import SelectionStats
from logitlab.solver.newton import NewtonSolver
from logitlab.solver.objective import FinalState

ALPHA_STEP_RATIO = 10 ** (1 / 3)  # three values per decade
LOG_ALPHA_STEP = math.log(ALPHA_STEP_RATIO)
MAX_ALPHA_RATIO = 1e12  # the factor by which a search may move from its starting alpha

# The best ridge alpha is about precision / row_count, where precision is 1 / the variance of the
# true coefficients. The path starts from the greater of these two precisions.
MIN_INITIAL_PRECISION = 1e3
INITIAL_PRECISION_PER_TERM = 3
MIN_LASSO_ALPHA = 1e-10  # keeps the starting alpha positive when all gradients are 0
MIN_ENTRY_ALPHA_RATIO = 1e-30  # the least ratio of the last entry alpha to the first

# Early stopping. A loss increase is relative to the least validation loss so far.
MAX_STEPS_PAST_BEST = 3
STEEP_LOSS_INCREASE = 0.1  # ends a search one step sooner
# Ends a search at once on a large problem, where each weaker alpha costs more than the last.
MAX_LARGE_PROBLEM_LOSS_INCREASE = 0.003
PLATEAU_POINT_COUNT = 3  # consecutive losses that end a search if they agree within the tolerances
PLATEAU_RELATIVE_TOLERANCE = 1e-5
PLATEAU_ABSOLUTE_TOLERANCE = 1e-6

# The local search of `search_near_alpha`.
MAX_LOCAL_EVALUATIONS = 8
MIN_RELATIVE_IMPROVEMENT = 0.002  # the predicted loss decrease that justifies another evaluation
MAX_EXTRAPOLATION_STEPS = 3  # how far a proposal may lie outside the evaluated alphas
PROPOSAL_GRID_SIZE = 200  # the points at which the parabola is evaluated


@dataclass(frozen=True)
class PathPoint:
    """The solution at one alpha.

    Attributes:
        metrics: They include the validation loss and, if it is defined, the selection metric.
        overconfidence_penalty: See `Predictions.compute_overconfidence_penalty`.
    """

    final_state: FinalState
    metrics: dict[str, float]
    selection_stats: SelectionStats
    overconfidence_penalty: float

    @property
    def alpha(self) -> float:
        return self.selection_stats.alpha

    @property
    def adjusted_loss(self) -> float:
        return self.metrics["val_loss"] + self.overconfidence_penalty


AlphaEvaluator = Callable[[float], PathPoint]


def find_best_index(points: Sequence[PathPoint], metric_name: str) -> int:
    """Return the index of the point with the best validation value of `metric_name`.

    The adjusted loss breaks ties, so it also decides where the metric is undefined.
    """

    def compute_ranking_key(index: int) -> tuple[float, float]:
        point = points[index]
        metric = 0 if metric_name == "loss" else point.metrics.get(f"val_{metric_name}", 0)
        return metric, -point.adjusted_loss

    return max(range(len(points)), key=compute_ranking_key)


def search_path(
    solver: NewtonSolver,
    alphas: Sequence[float] | None,
    evaluate_alpha: AlphaEvaluator,
    metric_name: str,
) -> list[PathPoint]:
    """Evaluate `alphas` in descending order or, without any, an adaptive geometric sequence.

    The adaptive search descends through the range in which terms enter the model, and then until
    early stopping. If its first point is the best and has nonzero coefficients, it also ascends
    from there. It ends as soon as the search budget of `solver` is spent.

    Returns:
        The points in the order of their evaluation.
    """
    if alphas:
        return [evaluate_alpha(alpha) for alpha in sorted(set(alphas), reverse=True)]

    def iter_points(start: float, end: float, ratio: float) -> Iterator[PathPoint]:
        alphas_within_budget = itertools.takewhile(
            lambda _: not solver.is_search_budget_spent, _iter_geometric(start, end, ratio)
        )
        return map(evaluate_alpha, alphas_within_budget)

    is_large = solver.problem.is_large
    descending_ratio = 1 / ALPHA_STEP_RATIO
    first_alpha, last_alpha = _compute_entry_alphas(solver)
    points = list(iter_points(first_alpha, last_alpha * ALPHA_STEP_RATIO, descending_ratio))

    next_alpha = points[-1].alpha / ALPHA_STEP_RATIO if points else first_alpha
    weaker_points = iter_points(next_alpha, next_alpha / MAX_ALPHA_RATIO, descending_ratio)
    points += _take_until_stopped(weaker_points, points[-1:], metric_name, is_large)

    strongest = points[0]
    if find_best_index(points, metric_name) == 0 and strongest.final_state.nonzero_count:
        stronger_points = iter_points(
            strongest.alpha * ALPHA_STEP_RATIO, strongest.alpha * MAX_ALPHA_RATIO, ALPHA_STEP_RATIO
        )
        points += _take_until_stopped(stronger_points, [strongest], metric_name, is_large)
    return points


def _compute_entry_alphas(solver: NewtonSolver) -> tuple[float, float]:
    """Estimate the alphas at which the first term, and a term of the smallest scale, can enter.

    Unscaled columns enter the model one scale after another, and the loss has plateaus between
    them, so early stopping must not apply in this range. A term enters at the lesser of

        lasso: |gradient| * scale / l1_ratio
        ridge: precision / row_count / (1 - l1_ratio) * scale^2

    The first alpha takes the ridge scale as 1.
    """
    design = solver.problem.design
    l1_ratio = solver.problem.l1_ratio
    gradients, scales = solver.get_initial_gradients()
    min_scale = min(1.0, scales[gradients > 0].min(initial=1.0))

    precision = max(MIN_INITIAL_PRECISION, INITIAL_PRECISION_PER_TERM * design.first_token_index)
    l2_ratio = max(1e-30, 1 - l1_ratio)  # avoids a division by zero
    first_alpha = precision / len(design.labels) / l2_ratio
    last_alpha = first_alpha * min_scale**2
    if l1_ratio:
        first_lasso_alpha = max((gradients * scales).max(), MIN_LASSO_ALPHA) / l1_ratio
        last_lasso_alpha = gradients.max() * min_scale / l1_ratio
        first_alpha = min(first_lasso_alpha, first_alpha)
        last_alpha = min(last_lasso_alpha, last_alpha)
    last_alpha = max(last_alpha, first_alpha * MIN_ENTRY_ALPHA_RATIO)
    return first_alpha, min(first_alpha, last_alpha)


def _iter_geometric(start: float, end: float, ratio: float) -> Iterator[float]:
    """Yield start, start * ratio, start * ratio^2 and so on, as far as `end` inclusive."""
    value = start
    while (value >= end) if ratio < 1 else (value <= end):
        yield value
        value *= ratio


def _take_until_stopped(
    new_points: Iterator[PathPoint],
    preceding_points: list[PathPoint],
    metric_name: str,
    is_large: bool,
) -> list[PathPoint]:
    """Take from `new_points` until early stopping, which also considers `preceding_points`."""
    points = list(preceding_points)
    for point in new_points:
        points.append(point)
        if _should_stop(points, metric_name, is_large):
            break
    return points[len(preceding_points) :]


def _should_stop(points: list[PathPoint], metric_name: str, is_large: bool) -> bool:
    """Return whether the search is well past its best metric and least loss, or on a plateau."""
    losses = [point.adjusted_loss for point in points]
    min_loss = min(losses)
    best_index = max(find_best_index(points, metric_name), losses.index(min_loss))
    steps_past_best = len(points) - 1 - best_index
    loss_increase = losses[-1] / max(min_loss, 1e-300) - 1  # avoids a division by zero

    if steps_past_best >= MAX_STEPS_PAST_BEST:
        return True
    if steps_past_best >= MAX_STEPS_PAST_BEST - 1 and loss_increase > STEEP_LOSS_INCREASE:
        return True
    if is_large and steps_past_best > 0 and loss_increase > MAX_LARGE_PROBLEM_LOSS_INCREASE:
        return True
    recent_losses = losses[-PLATEAU_POINT_COUNT:]
    return len(recent_losses) == PLATEAU_POINT_COUNT and math.isclose(
        min(recent_losses),
        max(recent_losses),
        rel_tol=PLATEAU_RELATIVE_TOLERANCE,
        abs_tol=PLATEAU_ABSOLUTE_TOLERANCE,
    )


def search_near_alpha(evaluate_alpha: AlphaEvaluator, initial_alpha: float) -> list[PathPoint]:
    """Minimize the adjusted loss by successive parabolic interpolation in log(alpha).

    This takes few evaluations if `initial_alpha` is near the minimum.

    Returns:
        The points in the order of their evaluation.
    """
    points = [evaluate_alpha(initial_alpha), evaluate_alpha(initial_alpha / ALPHA_STEP_RATIO)]
    while len(points) < MAX_LOCAL_EVALUATIONS:
        samples = sorted((math.log(point.alpha), point.adjusted_loss) for point in points)
        log_alphas, losses = np.array(samples).T
        next_log_alpha, predicted_decrease = _propose_log_alpha(log_alphas, losses)
        if predicted_decrease < MIN_RELATIVE_IMPROVEMENT * losses.min():
            break
        points.append(evaluate_alpha(math.exp(next_log_alpha)))
    return points


def _propose_log_alpha(log_alphas: np.ndarray, losses: np.ndarray) -> tuple[float, float]:
    """Return the next log(alpha) to evaluate, and the predicted decrease of the least loss.

    With two points, the proposal is one step beyond the better one. With more, it minimizes the
    parabola through the three points around the best, between the best point's neighbors.

    Args:
        log_alphas: (point_count,), ascending.
        losses: (point_count,).
    """
    point_count = len(losses)
    best_index = int(losses.argmin())
    if point_count == 2:
        step = LOG_ALPHA_STEP if best_index == 1 else -LOG_ALPHA_STEP
        return log_alphas[best_index] + step, np.ptp(losses)

    window_start = min(max(best_index - 1, 0), point_count - 3)
    window = slice(window_start, window_start + 3)
    parabola = np.poly1d(np.polyfit(log_alphas[window], losses[window], 2))

    margin = MAX_EXTRAPOLATION_STEPS * LOG_ALPHA_STEP
    candidates = np.linspace(log_alphas[0] - margin, log_alphas[-1] + margin, PROPOSAL_GRID_SIZE)
    if best_index > 0:
        candidates = candidates[candidates > log_alphas[best_index - 1]]
    if best_index < point_count - 1:
        candidates = candidates[candidates < log_alphas[best_index + 1]]
    predicted_losses = parabola(candidates)
    return candidates[predicted_losses.argmin()], losses[best_index] - predicted_losses.min()
