"""Convert trials to the values that the recorder takes, and its completed runs to results."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from logitlab.config.schema import Config
from logitlab.solver.result import FitResult
from logitlab.tracking.recorder import FIT_FILE, CommandSpec, Recorder
from logitlab.tracking.runs import BufferedRun, DatasetInfo
from logitlab.training.plan import PreparedData, PreparedTrial, TrialGroup, TrialResult

MAX_PARAM_LENGTH = 6000  # MLflow's limit on a param's value
# Prefixes of the config keys that cannot change the model: ever, with Newton's method, and when
# `optimizer.epochs` is set.
_NON_MODEL_KEYS = ("sweep.", "show_rows", "report")
_GRADIENT_DESCENT_KEYS = ("optimizer.", "model.init", "seed")
_STEP_SCHEDULE_KEYS = ("optimizer.steps", "optimizer.log_every")


def build_command(trial_groups: Sequence[TrialGroup], sweep_name: str | None) -> CommandSpec:
    """Describe the command's top-level run, which has the params that all its trials share."""
    trials = [trial for trial_group in trial_groups for trial in trial_group.trials]
    trials.sort(key=lambda trial: trial.number)
    first_trial = trials[0]
    shared_params = set(_build_params(first_trial.config).items())
    for trial in trials[1:]:
        shared_params.intersection_update(_build_params(trial.config).items())
    data_by_table = {id(trial.data.table): trial.data for trial in trials}
    return CommandSpec(
        experiment_name=first_trial.config.tracking.experiment,
        run_name=sweep_name or first_trial.name,
        params=dict(shared_params),
        datasets=[_build_dataset_info(data) for data in data_by_table.values()],
        trial_keys=[_build_trial_key(trial) for trial in trials],
        is_sweep=bool(sweep_name),
        has_single_best_model=len(trial_groups) == 1,
    )


def start_trial_run(recorder: Recorder, trial: PreparedTrial) -> BufferedRun:
    table = trial.data.table
    params = _build_params(trial.config)
    dataset = _build_dataset_info(trial.data)
    positive_class = str(table.classes[table.positive_index]) if len(table.classes) == 2 else None
    return recorder.start_trial(trial.number, trial.run_name, params, dataset, positive_class)


def load_previous_result(recorder: Recorder, trial: PreparedTrial) -> TrialResult | None:
    """Return the result of `trial` from an earlier attempt at this sweep.

    Return None if the trial must run: it has not ended, or its saved fit is missing.
    """
    run = recorder.completed_runs.get(trial.number)
    if run is None:
        return None
    if run.failure_message is not None:
        return TrialResult(trial, run.run_id, {}, failure_reason=run.failure_message)
    if not run.has_saved_fit:
        return TrialResult(trial, run.run_id, run.metrics)
    with tempfile.TemporaryDirectory() as temp_directory:
        recorder.store.fetch_artifacts(run.run_id, [FIT_FILE], Path(temp_directory))
        fit_path = Path(temp_directory, FIT_FILE)
        if not fit_path.exists():
            return None
        fit_result = FitResult.from_npz(fit_path)
    return TrialResult(trial, run.run_id, fit_result.metrics, fit_result)


def _build_params(config: Config) -> dict[str, str]:
    """Return the flattened config as MLflow params, without unset or irrelevant keys."""
    ignored_prefixes: tuple[str, ...] = _NON_MODEL_KEYS
    if config.optimizer.name == "newton":
        ignored_prefixes += _GRADIENT_DESCENT_KEYS
    if config.optimizer.epochs:
        ignored_prefixes += _STEP_SCHEDULE_KEYS
    return {
        key: _format_param(value)
        for key, value in config.to_flat_dict().items()
        if value is not None and not key.startswith(ignored_prefixes)
    }


def _format_param(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    return text[:MAX_PARAM_LENGTH]


def _build_dataset_info(data: PreparedData) -> DatasetInfo:
    table = data.table
    return DatasetInfo(table.name, data.split.table_digest, len(table.labels), table.frame.size)


def _build_trial_key(trial: PreparedTrial) -> str:
    """Return a key for resuming: equal for the same settings and data, whatever `sweep.*` is."""
    settings = trial.config.model_dump_json(exclude={"sweep": True, "dataset": {"path"}})
    table = trial.data.table
    duplicate_count = len(table.duplicates.row_numbers)
    return f"{settings} {table.name} {trial.data.split.table_digest} {duplicate_count}"
