"""Train without a store: no run is recorded and no file is written."""

from collections.abc import Sequence

import pandas as pd

from logitlab.config.schema import Trial
from logitlab.errors import UserError
from logitlab.training.best_model import BestModel, finalize_best_trial
from logitlab.training.cluster import open_executor
from logitlab.training.executor import Executor, TrialEnded, TrialFailure
from logitlab.training.plan import PreparedTrial, TrialResult, plan_trials
from logitlab.training.ranking import rank_trials
from logitlab.training.refit import refit_best_model


def require_single_group[T](groups: Sequence[T]) -> T:
    """Return the only trial group, or raise UserError: a call from Python returns one model."""
    if len(groups) > 1:
        raise UserError("These settings give several models. Use `logitlab train -m` for that.")
    return groups[0]


def build_all_failed_error(results: Sequence[TrialResult]) -> ArithmeticError:
    """Return an error with every failure reason, and each distinct traceback as a note."""
    error = ArithmeticError(" ".join(str(result.failure_reason) for result in results))
    for traceback in dict.fromkeys(result.traceback for result in results if result.traceback):
        error.add_note(traceback)
    return error


def run_untracked_trials(trials: Sequence[PreparedTrial], execute: Executor) -> list[TrialResult]:
    """Return the results of `trials` in order of completion, each with an empty `run_id`."""
    return [_build_result(event) for event in execute(trials) if isinstance(event, TrialEnded)]


def _build_result(event: TrialEnded) -> TrialResult:
    result = event.result
    if isinstance(result, TrialFailure):
        return TrialResult(
            event.trial, "", {}, failure_reason=result.reason, traceback=result.traceback
        )
    return TrialResult(event.trial, "", result.metrics, result)


def train_untracked_model(trials: Sequence[Trial], frame: pd.DataFrame | None) -> BestModel:
    """Return the refitted best model of `trials`. Raise ArithmeticError if they all fail."""
    trial_group = require_single_group(plan_trials(trials, frame))
    with open_executor(trial_group.config.sweep.cluster) as execute:
        results = run_untracked_trials(trial_group.trials, execute)
        ranked_results = rank_trials(results)
        if not ranked_results:
            raise build_all_failed_error(results)
        best_model = finalize_best_trial(ranked_results[0], results)
        return refit_best_model(best_model, execute, on_event=lambda: None)
