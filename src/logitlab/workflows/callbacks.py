"""The callback interface through which training reports its progress."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from logitlab.training.plan import TrialCallback, TrialGroup, TrialResult

if TYPE_CHECKING:
    from logitlab.workflows.publish import PublishedModel


class TrainingCallback(TrialCallback, Protocol):
    """Hooks that are called in this order, in the launching thread. The defaults do nothing.

    The hooks of `TrialCallback` are called between `on_plan` and `on_ranking`.
    """

    def on_plan(self, trial_groups: Sequence[TrialGroup], sweep_name: str | None) -> None:
        """Report that the tables are read and split. `sweep_name` is None for a single run."""
        return None

    def on_ranking(
        self,
        trial_group: TrialGroup,
        trial_results: Sequence[TrialResult],
        ranked_results: Sequence[TrialResult],
        compare_url: str,
    ) -> None:
        """Report a group's results. `ranked_results` has the finished trials, the best first."""
        return None

    def on_publish(self, trial_group: TrialGroup, published_model: PublishedModel) -> None:
        """Report that the group's best model is logged and, unless that is disabled, registered."""
        return None

    def on_finish(self, experiment_name: str, store_location: str, runs_url: str) -> None:
        """Report that every run has ended. `runs_url` lists the experiment's runs."""
        return None


class SilentCallback(TrainingCallback):
    """A callback that reports nothing."""
