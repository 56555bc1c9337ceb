"""Run the trials of a group, and record each as an MLflow run."""

from dataclasses import replace

from logitlab.solver.result import FitResult
from logitlab.tracking.recorder import Recorder
from logitlab.tracking.runs import BufferedRun
from logitlab.training.executor import Executor, StepReached, TrialEnded, TrialFailure, TrialStarted
from logitlab.training.plan import TrialCallback, TrialGroup, TrialResult
from logitlab.training.ranking import find_dominated_trials
from logitlab.training.run_records import load_previous_result, start_trial_run


def run_trials(
    trial_group: TrialGroup, execute: Executor, recorder: Recorder, callback: TrialCallback
) -> list[TrialResult]:
    """Return the result of every trial, running those that no earlier attempt completed.

    Only the trials that are not dominated keep their `fit_result`, and save it for a resume.
    """
    results: dict[int, TrialResult] = {}  # by trial number
    for trial in trial_group.trials:
        if previous_result := load_previous_result(recorder, trial):
            results[trial.number] = previous_result
    for result in results.values():
        callback.on_trial_end(result, is_resumed=True)

    candidates = [result for result in results.values() if result.fit_result]
    pending_trials = [trial for trial in trial_group.trials if trial.number not in results]
    active_runs: dict[int, BufferedRun] = {}
    # The generator stays unnamed, so that an exception closes it and stops the workers at once.
    for event in execute(pending_trials) if pending_trials else ():
        match event:
            case TrialStarted(trial):
                active_runs[trial.number] = start_trial_run(recorder, trial)
            case StepReached(trial, step, metrics):
                active_runs[trial.number].log_metrics(metrics, step)
                callback.on_step(trial, step, metrics)
            case TrialEnded(trial, TrialFailure(reason, is_permanent, traceback)):
                run = active_runs.pop(trial.number)
                recorder.fail_trial(run, reason, is_permanent, traceback)
                results[trial.number] = TrialResult(
                    trial, run.run_id, {}, failure_reason=reason, traceback=traceback
                )
            case TrialEnded(trial, FitResult() as fit_result):
                run = active_runs.pop(trial.number)
                result = TrialResult(trial, run.run_id, fit_result.metrics, fit_result)
                results[trial.number] = result
                candidates.append(result)
                for dominated in find_dominated_trials(candidates):
                    candidates.remove(dominated)
                    results[dominated.trial.number] = replace(dominated, fit_result=None)
                save_fit = fit_result.save_npz if result in candidates else None
                recorder.finish_trial(run, save_fit)
        if isinstance(event, TrialEnded):
            callback.on_trial_end(results[event.trial.number])
        recorder.flush_if_due()
    return [results[trial.number] for trial in trial_group.trials]
