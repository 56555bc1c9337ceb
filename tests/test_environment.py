"""logitlab leaves the process-wide settings of a host program unchanged."""

import os
import sys

import pytest
from support import REPOSITORY_ROOT, run_process

import logitlab
from logitlab.environment import apply_environment_defaults

IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"
HOST_PROGRAM = """
import logging, os, socket, sys

def reject_connection(*arguments):
    raise OSError("this test has no network")

def get_process_settings():
    prefixes = ("MLFLOW_", "_MLFLOW_", "HYDRA_", "TF_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return variables, list(logging.getLogger("mlflow.store.db.utils").filters), list(sys.argv)

socket.socket.connect = socket.getaddrinfo = reject_connection
first_import, table_path = sys.argv[1:]
telemetry_records = []
expected_log_level = logging.INFO
if first_import == "mlflow":
    import mlflow
    client_class = mlflow.telemetry.client.TelemetryClient
    client_class.add_record = lambda _, record: telemetry_records.append(record)
    expected_log_level = logging.ERROR
    logging.getLogger("mlflow").setLevel(expected_log_level)
original_settings = get_process_settings()

import logitlab.api, logitlab.tracking
assert get_process_settings() == original_settings
if first_import == "mlflow":
    logitlab.train(table_path, "species", {"optimizer": "newton", "report": False})
    assert "sklearn.metrics" not in sys.modules
else:
    logitlab.load("iris")
    assert not {"mlflow", "sklearn"} & sys.modules.keys()
    logitlab.load("iris/latest")  # resolving this reference imports MLflow
assert get_process_settings() == original_settings, (get_process_settings(), original_settings)
assert logging.getLogger("mlflow").level == expected_log_level
assert not telemetry_records

import mlflow
if first_import == "mlflow":
    mlflow.MlflowClient().create_experiment("host experiment")
    assert telemetry_records
else:
    assert mlflow.telemetry.get_telemetry_client() is None
"""


@pytest.mark.slow
@pytest.mark.parametrize("first_import", ["mlflow", "logitlab"])
def test_api_call_sends_no_telemetry_and_restores_host_settings(cli_runner, tmp_path, first_import):
    if first_import == "logitlab":
        cli_runner.train_model("dataset=iris", "split.folds=0")
    # MLflow enables telemetry only if the environment has no CI or pytest variables.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "MLFLOW_HTTP_REQUEST_TIMEOUT": "7"}
    command = [sys.executable, "-c", HOST_PROGRAM]
    process = run_process(first_import, IRIS_PATH, command=command, env=environment)
    assert (process.returncode, process.stderr) == (0, "")


def test_defaults_apply_until_last_overlapping_call_exits(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "7")
    first_context = apply_environment_defaults()
    first_context.__enter__()
    with apply_environment_defaults():
        first_context.__exit__(None, None, None)
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "7"
    assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ


def test_only_first_training_uses_run_id_from_environment(cli_runner, monkeypatch):
    launcher_run_id = cli_runner.client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", launcher_run_id)
    settings = {"optimizer": "newton", "report": False, "split.folds": 0}
    first_result = logitlab.train(IRIS_PATH, "species", settings)
    second_result = logitlab.train(IRIS_PATH, "species", settings)
    assert first_result.run_id == launcher_run_id != second_result.run_id
    assert os.environ["MLFLOW_RUN_ID"] == launcher_run_id
