"""The threads, CPU quota and memory of the host process, and unusual sweeps and tracking stores."""

import gc
import threading
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import joblib
import pytest
from support import NEWTON_SETTINGS, make_customers, prepare_trials, save_csv
from threadpoolctl import threadpool_info, threadpool_limits

import logitlab
from logitlab.config.compose import compose_command_line
from logitlab.environment import count_cores
from logitlab.solver import tf_runtime
from logitlab.training import executor


def test_worker_thread_exception_propagates_to_the_caller(monkeypatch):
    def raise_error(*arguments):
        raise MemoryError("in the worker")

    monkeypatch.setattr(executor, "TrialStarted", raise_error)
    trials = prepare_trials(make_customers(), NEWTON_SETTINGS)
    with pytest.raises(MemoryError, match="in the worker"):
        list(executor.execute_locally(trials))


def test_blas_thread_limit_is_restored_after_the_last_overlapping_execution():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    trials = prepare_trials(make_customers(), NEWTON_SETTINGS)
    with threadpool_limits(2, "blas"):
        first_events = executor.execute_locally(trials)
        second_events = executor.execute_locally(trials)
        next(first_events)
        next(second_events)
        list(first_events)
        assert get_blas_thread_counts() == {1}
        list(second_events)
        assert get_blas_thread_counts() == {2}


def test_worker_count_follows_the_cpu_quota(monkeypatch):
    worker_ids = set()
    thread_counts = set()

    def record_worker(design, positive_index, settings, thread_count, on_step):
        worker_ids.add(threading.get_ident())
        thread_counts.add(thread_count)
        return executor.TrialFailure("skipped", is_permanent=True)

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib treats it like a cgroup quota
    monkeypatch.setattr(executor, "try_fit_trial", record_worker)
    count_cores.cache_clear()
    try:
        trials = prepare_trials(make_customers(), NEWTON_SETTINGS, NEWTON_SETTINGS, NEWTON_SETTINGS)
        list(executor.execute_locally(trials))
    finally:
        count_cores.cache_clear()
    assert joblib.cpu_count() == 1
    assert len(worker_ids) == 1
    assert thread_counts == {1}


def test_graphs_are_freed_after_the_trace_limit(monkeypatch):
    def double_values(tensor):
        return tensor * 2

    max_traces = 4
    monkeypatch.setattr(tf_runtime, "MAX_TRACES", max_traces)
    graph_references = []
    for size in range(1, 3 * max_traces):
        function = tf_runtime.get_tf_function(double_values, uses_xla=False)
        concrete_function = function.get_concrete_function(tf_runtime.tf.ones(size))
        graph_references.append(weakref.ref(concrete_function.graph))
    gc.collect()
    live_references = [reference for reference in graph_references if reference() is not None]
    assert 0 < len(live_references) <= max_traces


def test_swept_mapping_does_not_inherit_keys_from_the_previous_trial():
    directory = Path("custom/experiment")
    directory.mkdir(parents=True)
    (directory / "directions.yaml").write_text(
        "# @package _global_\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
        '      features.monotone: "{a:up,b:down},{a:up}"\n'
    )
    trials = compose_command_line(["--config-dir", "custom", "experiment=directions"]).trials
    actual = [dict(trial.config.features.monotone) for trial in trials]
    assert actual == [{"a": "up", "b": "down"}, {"a": "up"}]


def test_copied_and_imported_versions_are_evaluated_in_a_run(cli_runner):
    cli_runner.train_model(save_csv(make_customers()), "dataset.target=y", "registry.name=m")
    client = cli_runner.client
    client.copy_model_version("models:/m/1", "staging")
    client.copy_model_version("models:/staging/1", "production")
    cli_runner("export", "m", "exported")
    client.create_model_version("production", str(Path("exported").resolve()))
    for reference in "production/1", "production/2":
        assert "No run" not in str(logitlab.evaluate(reference, make_customers(seed=1))["notes"])

    _, copied_run, imported_run = cli_runner.list_runs()
    assert copied_run.data.metrics["eval_loss"] == imported_run.data.metrics["eval_loss"]
    logged_model_id = client.get_model_version("m", "1").source.removeprefix("models:/")
    model_inputs = client.get_run(copied_run.info.run_id).inputs.model_inputs
    assert model_inputs[0].model_id == logged_model_id


def test_server_without_logged_models_is_rejected_before_training(cli_runner, monkeypatch):
    request_paths = []

    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        try:
            result = cli_runner.train_model("dataset=iris", expected_exit_code=2)
        finally:
            server.shutdown()
    assert "MLflow 3" in result.stderr
    assert len(request_paths) == 1
    assert "logged-models" in request_paths[0]
