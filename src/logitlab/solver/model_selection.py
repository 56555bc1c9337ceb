"""The one-standard-error rule, for the points of a regularization path and for trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from logitlab.metrics import Z_THRESHOLD, to_signed_metric

# The fraction of the best model's improvement over the baseline that a simpler model must retain.
MIN_RETAINED_IMPROVEMENT = 0.5


@dataclass(frozen=True)
class SelectionStats:
    """The statistics that model selection needs besides the metrics. None means not measured.

    Attributes:
        alpha: The regularization strength.
        nonzero_count: The number of nonzero coefficients, without the intercept.
        loss_improvement: The baseline's validation loss minus the model's.
        improvement_z_score: `loss_improvement` divided by its standard error.
        one_se_limit: The selection metric, made worse by one standard error over the folds.
    """

    alpha: float
    nonzero_count: int
    loss_improvement: float | None = None
    improvement_z_score: float | None = None
    one_se_limit: float | None = None
    interaction_count: int = 0

    def to_metrics(self) -> dict[str, float]:
        """Return the measured values under their stored metric names."""
        metrics = {
            "alpha": self.alpha,
            "nonzero": self.nonzero_count,
            "lead": self.loss_improvement,
            "lead_z": self.improvement_z_score,
            "one_se_limit": self.one_se_limit,
            "pairs": self.interaction_count,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def can_replace_best(self, best: SelectionStats) -> bool:
        """Return whether this model retains enough of any significant improvement of `best`."""
        if (best.improvement_z_score or 0) <= Z_THRESHOLD:
            return True
        min_improvement = MIN_RETAINED_IMPROVEMENT * (best.loss_improvement or 0)
        return (self.loss_improvement or 0) >= min_improvement


def select_by_one_se_rule(
    candidates: Sequence[tuple[float, SelectionStats]],
    metric_name: str,
    reference_index: int,
    best_stats: SelectionStats,
    complexity_key: Callable[[SelectionStats], Any],
) -> int:
    """Return the index of the simplest candidate within one standard error of the reference.

    Args:
        candidates: Each model's validation value of `metric_name`, and its statistics.
        metric_name: The selection metric.
        reference_index: The candidate whose `one_se_limit` applies. If it has none, it is selected.
        best_stats: The statistics of the best model, which the selected one must be able to
            replace. That model need not be a candidate.
        complexity_key: A sort key that puts simpler models first.
    """
    _, reference_stats = candidates[reference_index]
    if reference_stats.one_se_limit is None:
        return reference_index
    signed_limit = to_signed_metric(metric_name, reference_stats.one_se_limit)
    eligible_stats = {}
    for index, (value, stats) in enumerate(candidates):
        is_within_limit = to_signed_metric(metric_name, value) >= signed_limit
        if is_within_limit and stats.can_replace_best(best_stats):
            eligible_stats[index] = stats
    return min(eligible_stats, key=lambda index: complexity_key(eligible_stats[index]))
