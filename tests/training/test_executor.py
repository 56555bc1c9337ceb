import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    find_free_port,
    fit_best_model,
    make_customers,
    make_text_data,
    prepare_trials,
    run_server,
    save_csv,
    wait_until,
)

from logitlab.solver import trial as solver_trial
from logitlab.training import cluster, runner
from logitlab.training.executor import POLL_INTERVAL_SECONDS, TrialEnded, TrialFailure
from logitlab.training.refit import refit_best_model

TRAIN_ARGUMENTS = ("table.csv", "dataset.target=y", "report=false", "optimizer.batch_size=32")
DASK_COMMAND = [sys.executable, "-m", "dask"]
DASK_LOOPBACK_FLAGS = (
    "--host",
    "127.0.0.1",
    "--no-dashboard",
    "--dashboard-address",
    "127.0.0.1:0",
)
LOCAL_CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}


def list_trial_losses(cli_runner):
    """Return the sorted `(learning rate, validation loss)` of every trial in the store."""
    return sorted(
        (run.data.params["optimizer.lr"], run.data.metrics["val_loss"])
        for run in cli_runner.list_runs()
        if "loss" in run.data.metrics
    )


@pytest.mark.slow
def test_trial_metrics_do_not_depend_on_the_worker_count(cli_runner):
    save_csv(make_customers())
    cli_runner("train", *TRAIN_ARGUMENTS, "optimizer.lr=0.02")
    for worker_count in (1, 3):
        overrides = ("optimizer.lr=0.01,0.02,0.03", f"sweep.workers={worker_count}")
        cli_runner("train", "-m", *TRAIN_ARGUMENTS, *overrides)
    trial_losses = list_trial_losses(cli_runner)
    assert len(trial_losses) == 7
    assert len(set(trial_losses)) == 3


def test_exception_in_one_trial_is_reported_and_the_sweep_continues(cli_runner, monkeypatch):
    original_fit_trial = solver_trial.fit_trial

    def fail_on_seed_zero(design, positive_index, settings, *arguments):
        if settings.seed == 0:
            raise ZeroDivisionError
        return original_fit_trial(design, positive_index, settings, *arguments)

    monkeypatch.setattr(solver_trial, "fit_trial", fail_on_seed_zero)
    result = cli_runner.train_model("-m", "dataset=iris", "seed=0,1")
    assert "seed=0. ZeroDivisionError" in result.stderr
    assert cli_runner.get_champion_number("iris") == 1


def test_unreachable_scheduler_is_a_user_error(cli_runner, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    result = cli_runner.train_model(f"sweep.cluster={address}", expected_exit_code=2)
    assert "Dask scheduler" in result.stderr
    assert address in result.stderr
    assert not cli_runner.list_runs()


@pytest.mark.services
def test_launcher_does_not_busy_wait_for_the_cluster(monkeypatch):
    from distributed import LocalCluster

    # A lambda is pickled by value, so the worker need not import this module.
    monkeypatch.setattr(
        cluster, "try_fit_trial", lambda *_: time.sleep(1) or TrialFailure("slept", True)
    )
    trials = prepare_trials(make_customers(), {})
    with (
        LocalCluster(n_workers=1, processes=False, **LOCAL_CLUSTER_OPTIONS) as local_cluster,
        cluster.open_executor(local_cluster.scheduler_address) as execute,
    ):
        start_time = time.monotonic()
        events = list(execute(trials))
        elapsed_seconds = time.monotonic() - start_time
    assert events.count(None) <= 2 + elapsed_seconds / POLL_INTERVAL_SECONDS
    assert events[-1].result.reason == "slept"


@pytest.mark.services
def test_cluster_matches_local_metrics_after_losing_a_worker(cli_runner, monkeypatch):
    from distributed import Client

    save_csv(make_customers())
    learning_rates = ",".join(f"0.0{digits}" for digits in range(11, 23))
    sweep_arguments = ("train", "-m", *TRAIN_ARGUMENTS, f"optimizer.lr={learning_rates}")
    cli_runner(*sweep_arguments)
    local_losses = list_trial_losses(cli_runner)

    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    cluster_directory = Path("cluster")
    cluster_directory.mkdir()
    process_options = {"command": DASK_COMMAND, "cwd": cluster_directory}
    scheduler_arguments = ("scheduler", "--port", port, *DASK_LOOPBACK_FLAGS)
    worker_arguments = ("worker", address, "--nthreads", "1", "--no-nanny", *DASK_LOOPBACK_FLAGS)
    with ExitStack() as stack:
        stack.enter_context(run_server(port, *scheduler_arguments, **process_options))
        workers = [
            stack.enter_context(run_server(None, *worker_arguments, **process_options))
            for _ in range(2)
        ]
        with Client(address) as client:
            wait_until(lambda: len(client.nthreads()) == 2)
        original_find_dominated_trials = runner.find_dominated_trials

        def kill_worker_on_first_result(results):
            workers[0].kill()
            return original_find_dominated_trials(results)

        monkeypatch.setattr(runner, "find_dominated_trials", kill_worker_on_first_result)
        cli_runner(*sweep_arguments, f"sweep.cluster={address}")
        assert workers[0].poll() is not None

    assert {run.info.status for run in cli_runner.list_runs()} == {"FINISHED"}
    expected_losses = [loss for _, loss in sorted(local_losses * 2)]
    actual_losses = [loss for _, loss in list_trial_losses(cli_runner)]
    assert actual_losses == pytest.approx(expected_losses, abs=1e-5)
    assert not list(cluster_directory.iterdir())


@pytest.mark.services
def test_cluster_finds_the_same_interactions_and_tokens():
    from distributed import LocalCluster

    frame, *_ = make_text_data(
        1000, numeric_effect=lambda rows: 2 * rows.age * rows.spend, token_effect=3
    )
    trials = prepare_trials(
        frame, INTERACTION_SETTINGS, NEWTON_SETTINGS | {"features.pairs": [["age", "spend"]]}
    )
    with (
        LocalCluster(n_workers=1, **LOCAL_CLUSTER_OPTIONS) as local_cluster,
        cluster.open_executor(local_cluster.scheduler_address) as execute,
    ):
        for trial in trials:
            local_model = fit_best_model([trial])
            cluster_refit = refit_best_model(local_model, execute, lambda: None)
            (end_event,) = (event for event in execute([trial]) if isinstance(event, TrialEnded))
            expected_loss = local_model.metrics["val_loss"]
            assert end_event.result.metrics["val_loss"] == pytest.approx(expected_loss, rel=1e-4)
            assert cluster_refit.is_refitted
            assert cluster_refit.model.interactions == [("age", "spend")]
            assert cluster_refit.model.features[-1].tokens
