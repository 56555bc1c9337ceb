"""Tabulate a sweep's ranked trials, for the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from logitlab.data.table import Table
from logitlab.report.training_summary import format_metric_name
from logitlab.training.plan import TrialResult
from logitlab.training.ranking import compute_sort_key, get_complexity_tier, select_ranking_metric

# Indexed by `get_complexity_tier`.
TIER_NAMES = (
    "linear terms",
    "splines",
    "linear terms with interactions",
    "splines with interactions",
)


@dataclass(frozen=True)
class Leaderboard:
    """A table of trials.

    Attributes:
        ranking_note: A sentence that says how the trials were ranked.
        complexity_summary: A sentence with the best metric of each complexity tier, or "".
    """

    header: list[str]
    rows: list[list[str]]
    ranking_note: str
    complexity_summary: str


def build_leaderboard(
    ranked_trials: Sequence[TrialResult], table: Table, max_row_count: int
) -> Leaderboard:
    """Tabulate the first `max_row_count` of `ranked_trials`, which start with the best trial."""
    best_trial = ranked_trials[0]
    metric_name = select_ranking_metric(best_trial.trial.config, best_trial.metrics)
    prefix = "val_" if metric_name.startswith("val_") else ""
    format_specs = _select_metric_formats(ranked_trials, metric_name, prefix)

    rows = []
    for rank, result in enumerate(ranked_trials[:max_row_count], 1):
        fields = [format(result.metrics.get(name, 0), spec) for name, spec in format_specs.items()]
        rows.append([str(rank), result.trial.name, *fields])
    metric_title = prefix + format_metric_name(metric_name.removeprefix("val_"), table)
    header = ["", "trial", metric_title, *list(format_specs)[1:]]

    ranking_note = f"Ranked by {metric_name if prefix else 'loss (training only)'}"
    if best_trial is not min(ranked_trials, key=compute_sort_key):
        ranking_note += "; a simpler trial is first, since it is within noise of the best value"
    complexity_summary = _describe_complexity_tiers(ranked_trials, metric_name)
    return Leaderboard(header, rows, f"{ranking_note}.", complexity_summary)


def _select_metric_formats(
    trial_results: Sequence[TrialResult], metric_name: str, prefix: str
) -> dict[str, str]:
    """Return the format spec of each metric to list, starting with the ranking metric."""
    configs = [result.trial.config for result in trial_results]
    format_specs = dict.fromkeys([metric_name, f"{prefix}loss"], ".6f")
    format_specs[f"{prefix}accuracy"] = ".4f"
    if any(config.model.alpha == "auto" for config in configs):
        format_specs |= {"alpha": ".3g", "nonzero": ",.0f"}
    if any(config.features.pairs for config in configs):
        format_specs["pairs"] = ",.0f"
    return format_specs


def _describe_complexity_tiers(trial_results: Sequence[TrialResult], metric_name: str) -> str:
    """Describe each tier's best metric and its change from the previous tier, if they differ."""
    best_values: dict[int, float] = {}
    for result in sorted(trial_results, key=compute_sort_key):
        best_values.setdefault(get_complexity_tier(result), result.metrics[metric_name])
    if len(set(best_values.values())) < 2:
        return ""
    tiers = sorted(best_values)
    clauses = [f"{TIER_NAMES[tiers[0]]} {best_values[tiers[0]]:.4f}"]
    for previous_tier, tier in pairwise(tiers):
        change = best_values[tier] - best_values[previous_tier]
        clauses.append(f"{TIER_NAMES[tier]} {best_values[tier]:.4f} ({change:+.4f})")
    return f"Best {metric_name}: {'; '.join(clauses)}."
