"""Resuming an interrupted sweep. LOGITLAB_KILLS=20 runs the long version of the kill test."""

import itertools
import os
import random
import resource
import shutil
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from support import (
    REPOSITORY_ROOT,
    make_customers,
    make_text_data,
    run_process,
    save_csv,
    start_process,
    wait_until,
)

from logitlab.promotion import champion
from logitlab.tracking import package, recorder, resume
from logitlab.tracking.runs import PARENT_RUN_TAG

# Eight trials, of which the second diverges.
LEARNING_RATES = "optimizer.lr=0.3,1e9,0.001,1,0.01,0.1,0.03,0.003"
SWEEP_COMMAND = ("train", "-m", "dataset=iris", "optimizer=sgd", "report=false", LEARNING_RATES)
IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"
KILL_COUNT = int(os.environ.get("LOGITLAB_KILLS", 3))

# Each is (glob, maximum delay in seconds): a kill follows the glob's first match by a random delay.
KILL_WINDOWS = [
    ("mlflow.db.locks", 1.0),  # while the store is created
    ("mlruns/*/*/artifacts", 0.4),  # during the trials
    ("mlruns/*/models", 0.1),  # while the model is logged
]


class SweepOutcome(NamedTuple):
    """What must be equal for an uninterrupted sweep and a resumed one."""

    completed_run_names: Counter
    registered_run_name: str


def verify_sweep(cli_runner):
    """Assert that the sweep ended with exactly one usable version, and return its outcome."""
    runs = cli_runner.list_runs()
    assert "RUNNING" not in {run.info.status for run in runs}
    assert len(cli_runner("predict", "iris", IRIS_PATH).stdout_frame) == 150
    (version,) = cli_runner.client.search_model_versions()
    (tested_run,) = (run for run in runs if "test_loss" in run.data.metrics)
    assert tested_run.info.run_id == version.run_id
    completed_run_names = Counter(
        run.info.run_name
        for run in runs
        if run.info.status == "FINISHED" or recorder.DIVERGED_TAG in run.data.tags
    )
    return SweepOutcome(completed_run_names, tested_run.info.run_name)


@pytest.fixture(scope="session")
def outcome_cache():
    return {}


@pytest.fixture
def expected_outcome(cli_runner, empty_store_path, monkeypatch, outcome_cache):
    """The outcome of an uninterrupted sweep, which runs once, in a store of its own."""
    if SWEEP_COMMAND not in outcome_cache:
        Path("uninterrupted").mkdir()
        shutil.copy(empty_store_path, "uninterrupted/mlflow.db")
        with monkeypatch.context() as patch:
            patch.chdir("uninterrupted")
            cli_runner(*SWEEP_COMMAND)
            outcome_cache[SWEEP_COMMAND] = verify_sweep(cli_runner)
    return outcome_cache[SWEEP_COMMAND]


def raise_interrupt_on_call(monkeypatch, target, function_name, call_number):
    """Patch a function so that call `call_number`, counted from 1, raises KeyboardInterrupt."""
    original_function = getattr(target, function_name)
    call_numbers = itertools.count(1)

    def call_or_interrupt(*args, **kwargs):
        if next(call_numbers) == call_number:
            raise KeyboardInterrupt
        return original_function(*args, **kwargs)

    monkeypatch.setattr(target, function_name, call_or_interrupt)


def is_resumed(result):
    return "Resumed" in result.stderr


def list_run_statuses(cli_runner):
    """Return the status of each run, starting with the earliest, which is the first parent run."""
    return [run.info.status for run in cli_runner.list_runs()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "function_name", "call_number"),
    [
        (recorder.Recorder, "finish_trial", 4),
        (package, "ensure_logged_model", 1),
        (champion, "apply_promotion_rules", 1),
        (recorder.Recorder, "close", 1),
    ],
)
def test_same_command_resumes_from_any_stage(
    cli_runner, expected_outcome, monkeypatch, target, function_name, call_number
):
    raise_interrupt_on_call(monkeypatch, target, function_name, call_number)
    with pytest.raises(KeyboardInterrupt):
        cli_runner(*SWEEP_COMMAND)
    assert list_run_statuses(cli_runner)[0] == "KILLED"
    assert is_resumed(cli_runner(*SWEEP_COMMAND, "sweep.workers=1"))
    assert verify_sweep(cli_runner) == expected_outcome


@pytest.mark.slow
def test_sweep_is_not_resumed_after_data_or_config_changes_or_completion(cli_runner, monkeypatch):
    arguments = ("-m", save_csv(make_customers()), "dataset.target=y", "model.alpha=1,0.1,0.01")
    raise_interrupt_on_call(monkeypatch, recorder.Recorder, "finish_trial", 2)
    with pytest.raises(KeyboardInterrupt):
        cli_runner.train_model(*arguments)

    assert not is_resumed(cli_runner.train_model(*arguments, "features.scale=false"))
    save_csv(make_customers(seed=1))
    assert not is_resumed(cli_runner.train_model(*arguments))
    save_csv(make_customers())
    assert is_resumed(cli_runner.train_model(*arguments))
    assert not is_resumed(cli_runner.train_model(*arguments))


@pytest.mark.slow
def test_sweep_is_not_resumed_after_version_or_source_changes(cli_runner, monkeypatch):
    arguments = ("-m", "dataset=iris", "model.alpha=1,0.1", "registry.enabled=false", "refit=false")
    source_directory = shutil.copytree(
        resume.SOURCE_DIRECTORY, Path("source"), ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(resume, "SOURCE_DIRECTORY", source_directory)
    raise_interrupt_on_call(monkeypatch, recorder.Recorder, "finish_trial", 2)
    with pytest.raises(KeyboardInterrupt):
        cli_runner.train_model(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(recorder, "get_package_version", lambda: "99")
        assert not is_resumed(cli_runner.train_model(*arguments))
    new_module = source_directory / "data/new_terms.py"
    new_module.write_text("terms = 2")
    assert not is_resumed(cli_runner.train_model(*arguments))
    new_module.unlink()
    assert is_resumed(cli_runner.train_model(*arguments))


@pytest.mark.slow
def test_new_launcher_run_adopts_the_completed_trials(cli_runner, expected_outcome, monkeypatch):
    def create_launcher_run():
        run_id = cli_runner.client.create_run("0").info.run_id
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        return run_id

    raise_interrupt_on_call(monkeypatch, recorder.Recorder, "finish_trial", 4)
    create_launcher_run()
    with pytest.raises(KeyboardInterrupt):
        cli_runner(*SWEEP_COMMAND)

    second_run_id = create_launcher_run()
    cli_runner(*SWEEP_COMMAND)
    assert verify_sweep(cli_runner) == expected_outcome
    parent_run_ids = [run.data.tags.get(PARENT_RUN_TAG) for run in cli_runner.list_runs()]
    assert parent_run_ids.count(second_run_id) == 8


def is_database_locked(database_path):
    try:
        with closing(sqlite3.connect(database_path, timeout=0)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        return True
    return False


def stop_between_transactions(process):
    """Suspend `process` at a moment when it holds no lock on mlflow.db."""
    while True:
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.02)  # signal delivery is asynchronous
        if not is_database_locked("mlflow.db"):
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(0.005)


@pytest.mark.slow
def test_sweep_is_resumed_only_after_its_process_is_killed(cli_runner):
    with start_process(*SWEEP_COMMAND) as process:
        try:
            wait_until(lambda: "FINISHED" in list_run_statuses(cli_runner))
            stop_between_transactions(process)
            assert not is_resumed(cli_runner(*SWEEP_COMMAND))
            assert list_run_statuses(cli_runner)[0] == "RUNNING"
        finally:
            process.kill()
    assert is_resumed(cli_runner(*SWEEP_COMMAND))
    assert "RUNNING" not in list_run_statuses(cli_runner)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_sweep_recovers_from_a_kill_at_a_random_time(cli_runner, expected_outcome, seed):
    database_path = Path("mlflow.db")
    database_path.unlink()
    trigger_glob, max_delay = KILL_WINDOWS[seed % len(KILL_WINDOWS)]
    with start_process(*SWEEP_COMMAND) as process:
        wait_until(lambda: list(Path().glob(trigger_glob)), poll_interval=0.005)
        time.sleep(random.Random(seed).uniform(0, max_delay))
        process.kill()

    run_statuses = []
    if database_path.exists():
        run_statuses = list_run_statuses(cli_runner)
        if any(model.aliases for model in cli_runner.client.search_registered_models()):
            cli_runner("predict", "iris", IRIS_PATH)  # a champion is never partially written
    finished_before_kill = run_statuses[:1] == ["FINISHED"]
    if not finished_before_kill:
        cli_runner(*SWEEP_COMMAND)
    assert verify_sweep(cli_runner) == expected_outcome


@pytest.mark.slow
def test_full_disk_is_reported_and_the_sweep_resumes(cli_runner, expected_outcome):
    max_file_size = Path("mlflow.db").stat().st_size + 90_000

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    process = run_process(*SWEEP_COMMAND, preexec_fn=set_file_size_limit)
    assert process.returncode == 1
    assert "free space" in process.stderr
    assert "Traceback" not in process.stderr
    assert is_resumed(cli_runner(*SWEEP_COMMAND))
    assert verify_sweep(cli_runner) == expected_outcome


@pytest.mark.slow
def test_resumed_tuning_with_interactions_and_text_gives_the_same_model(cli_runner, monkeypatch):
    frame, *_ = make_text_data(
        800, numeric_effect=lambda rows: 2 * rows.age * rows.spend, token_effect=3
    )
    command = ("tune", save_csv(frame), "dataset.target=y", "report=false")
    cli_runner(*command, "registry.name=uninterrupted")
    raise_interrupt_on_call(monkeypatch, package, "ensure_logged_model", 1)
    with pytest.raises(KeyboardInterrupt):
        cli_runner(*command, "registry.name=resumed")

    run_count = len(cli_runner.list_runs())
    cli_runner(*command, "registry.name=resumed")
    assert len(cli_runner.list_runs()) == run_count

    expected = cli_runner("predict", "uninterrupted", "table.csv", "--explain").stdout
    assert cli_runner("predict", "resumed", "table.csv", "--explain").stdout == expected
    assert "age:spend" in expected
    assert "words_1" in expected
