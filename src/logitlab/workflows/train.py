"""The training workflow: read, split, fit, track, select, test, refit and register."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from logitlab.config.schema import TrainingRequest
from logitlab.training.best_model import finalize_best_trial
from logitlab.training.cluster import open_executor
from logitlab.training.plan import TrialResult, plan_trials
from logitlab.training.ranking import rank_trials
from logitlab.training.refit import refit_best_model
from logitlab.workflows.callbacks import TrainingCallback

if TYPE_CHECKING:
    from logitlab.workflows.publish import PublishedModel


@dataclass(frozen=True)
class TrialGroupResult:
    """The outcome of a trial group. `published_model` is None if every trial failed."""

    trial_results: list[TrialResult]
    published_model: PublishedModel | None


def run_training(
    request: TrainingRequest, callback: TrainingCallback, frame: pd.DataFrame | None = None
) -> list[TrialGroupResult]:
    """Run the trials of `request`, on `frame` if it is given. A single run is a sweep of one."""
    # Read, split and encode each table. Invalid input is rejected here, before the slow imports.
    trial_groups = plan_trials(request.trials, frame)
    callback.on_plan(trial_groups, request.sweep_name)

    from logitlab.tracking.recorder import record_command
    from logitlab.training.run_records import build_command
    from logitlab.training.runner import run_trials
    from logitlab.workflows.publish import publish_model

    cluster_address = trial_groups[0].config.sweep.cluster
    command = build_command(trial_groups, request.sweep_name)
    group_results = []
    with open_executor(cluster_address) as execute, record_command(command) as recorder:
        for trial_group in trial_groups:
            # Fit every trial as an MLflow run, and rank the trials by cross-validation.
            trial_results = run_trials(trial_group, execute, recorder, callback)
            ranked_results = rank_trials(trial_results)
            compare_url = recorder.get_compare_url([result.run_id for result in ranked_results])
            callback.on_ranking(trial_group, trial_results, ranked_results, compare_url)

            published_model = None
            if ranked_results:
                # Evaluate only the best trial on the test rows. Then refit it with those rows.
                best_model = finalize_best_trial(ranked_results[0], trial_results)
                best_model = refit_best_model(best_model, execute, recorder.flush_if_due)
                # Log and register the model, apply the promotion rules, and write the report.
                published_model = publish_model(best_model, ranked_results, trial_group, recorder)
                callback.on_publish(trial_group, published_model)
            group_results.append(TrialGroupResult(trial_results, published_model))
        recorder.close(all(result.published_model for result in group_results))

    store_location = recorder.store.display_location
    callback.on_finish(recorder.experiment_name, store_location, recorder.get_runs_url())
    return group_results
