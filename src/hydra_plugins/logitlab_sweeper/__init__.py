"""logitlab's Hydra sweeper. Every Hydra app imports this plugin, so its imports are minimal."""

from collections.abc import Callable
from typing import Any

from hydra.plugins.sweeper import Sweeper


class LogitlabSweeper(Sweeper):
    """Passes each trial's config to the task function instead of launching a job.

    The task function only collects the configs, which are trained afterwards as one sweep.

    Attributes:
        params: The sweep grid from hydra.sweeper.params.
    """

    def __init__(self, params: dict[str, str] | None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: Any, task_function: Callable[..., Any], config: Any) -> None:
        self.config_loader = hydra_context.config_loader
        self.task_function = task_function
        self.base_config = config

    def sweep(self, arguments: list[str]) -> None:
        from logitlab.config.sweep import expand_sweep

        grid_arguments = [f"{key}={value}" for key, value in self.params.items()]
        trials = expand_sweep(self.config_loader, self.base_config, [*grid_arguments, *arguments])
        for config, overrides in trials:
            self.task_function(config, overrides)
