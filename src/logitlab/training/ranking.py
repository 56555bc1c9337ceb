"""Rank the trials of a group, and select the best one with a preference for simpler models."""

from collections.abc import Sequence

import numpy as np

from logitlab.config.schema import Config
from logitlab.metrics import METRIC_TOLERANCE, Z_THRESHOLD, to_signed_metric
from logitlab.solver.model_selection import SelectionStats, select_by_one_se_rule
from logitlab.training.plan import TrialResult

# A linear model has complexity tier 0. Splines and interactions each add their value.
SPLINE_TIER = 1
INTERACTION_TIER = 2


def select_ranking_metric(config: Config, *trial_metrics: dict[str, float]) -> str:
    """Return the first of `select.metric`, `val_loss` and `loss` that all `trial_metrics` have."""
    names = (f"val_{config.select.metric_name}", "val_loss", "loss")
    return next(name for name in names if all(name in metrics for metrics in trial_metrics))


def compute_sort_key(result: TrialResult) -> tuple[float, float, int]:
    """Return a key that sorts by the ranking metric, best first, then `val_loss`, then number."""
    metrics = result.metrics
    metric = select_ranking_metric(result.trial.config, metrics)
    signed_value = to_signed_metric(metric.removeprefix("val_"), metrics[metric])
    return -signed_value, metrics.get("val_loss", 0), result.trial.number


def get_complexity_tier(result: TrialResult) -> int:
    """Return 0 for a linear model, 1 with splines, 2 with interactions and 3 with both."""
    tier = 0
    if result.trial.config.features.basis == "spline":
        tier += SPLINE_TIER
    if result.metrics.get("pairs"):
        tier += INTERACTION_TIER
    return tier


def find_dominated_trials(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Return the finished trials that cannot be selected, whatever results are still to come."""
    return [
        result for result in results if any(_is_dominated_by(result, other) for other in results)
    ]


def rank_trials(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Return the finished trials: the selected one first, and the rest by their ranking metric.

    With `select.prefer_linear` or the one-standard-error rule, a simpler trial may be selected over
    the one with the top metric.
    """
    finished_results = (result for result in results if result.failure_reason is None)
    sorted_results = sorted(finished_results, key=compute_sort_key)
    if not sorted_results:
        return []
    top_result = sorted_results[0]
    select_settings = top_result.trial.config.select
    metric_name = select_settings.metric_name

    candidates = [result for result in sorted_results if result.fit_result]  # not dominated
    if select_settings.prefer_linear:
        candidates = _select_simplest_tier(candidates, top_result)
    values_and_stats = [
        (result.metrics.get(f"val_{metric_name}", np.nan), _get_selection_stats(result))
        for result in candidates
    ]
    best_index = select_by_one_se_rule(
        values_and_stats, metric_name, 0, _get_selection_stats(top_result), _get_complexity_key
    )
    best_result = candidates[best_index]
    return [best_result, *(result for result in sorted_results if result is not best_result)]


def _get_selection_stats(result: TrialResult) -> SelectionStats:
    assert result.fit_result, "a trial that is not dominated keeps its fit_result"
    return result.fit_result.selection_stats


def _get_complexity_key(stats: SelectionStats) -> tuple[float, float]:
    """Return a key that sorts by fewer nonzero coefficients, then by stronger regularization."""
    return stats.nonzero_count, -stats.alpha


def _is_dominated_by(result: TrialResult, other: TrialResult) -> bool:
    """Return whether `other` is in the same tier, and preferred by every selection criterion."""
    if get_complexity_tier(other) != get_complexity_tier(result):
        return False
    if not compute_sort_key(other) < compute_sort_key(result):
        return False
    stats = _get_selection_stats(result)
    other_stats = _get_selection_stats(other)
    if other_stats.one_se_limit is None:  # the one-standard-error rule is off
        return True
    is_as_simple = _get_complexity_key(other_stats) <= _get_complexity_key(stats)
    return is_as_simple and (other_stats.loss_improvement or 0) >= (stats.loss_improvement or 0)


def _select_simplest_tier(
    candidates: list[TrialResult], top_result: TrialResult
) -> list[TrialResult]:
    """Return the `candidates` of the lowest tier whose best trial can replace `top_result`.

    `candidates` is sorted best first. All of them are returned if no lower tier qualifies.
    """
    top_stats = _get_selection_stats(top_result)
    for tier in range(get_complexity_tier(top_result)):
        tier_results = [result for result in candidates if get_complexity_tier(result) == tier]
        if not tier_results:
            continue
        # An interaction search has already compared its interactions with the splines alone.
        if tier == SPLINE_TIER and _has_searched_interactions(top_result):
            continue
        if _is_significantly_better(top_result, tier_results[0]):
            continue
        if _get_selection_stats(tier_results[0]).can_replace_best(top_stats):
            return tier_results
    return candidates


def _has_searched_interactions(result: TrialResult) -> bool:
    settings = result.trial.fit_settings
    return settings.learns_smoothness and settings.searches_interactions


def _is_significantly_better(result: TrialResult, other: TrialResult) -> bool:
    """Return whether `result` beats `other` by Z_THRESHOLD standard errors over paired folds."""
    if not (result.fit_result and other.fit_result):
        return False
    fold_values = result.fit_result.fold_metric_values
    if len(fold_values) < 2:
        return False
    differences = np.subtract(fold_values, other.fit_result.fold_metric_values)
    margin = Z_THRESHOLD * differences.std(ddof=1) / np.sqrt(len(differences))
    improvement = compute_sort_key(other)[0] - compute_sort_key(result)[0]
    return bool(improvement > max(margin, METRIC_TOLERANCE))
