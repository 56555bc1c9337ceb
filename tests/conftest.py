"""Pytest options, test isolation, and the `cli_runner` fixture."""

import io
import logging
import os
import shutil
from dataclasses import dataclass

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from logitlab.cli import main
from logitlab.environment import ENVIRONMENT_DEFAULTS
from logitlab.tracking.store import _create_database, open_store

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--services", action="store_true", help="also test with Dask, databases and Spark"
    )


def pytest_runtest_setup(item):
    if "services" in item.keywords and not item.config.getoption("--services"):
        pytest.skip("starts a cluster, a database or a tracking server; add --services")


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    """Run each test in an empty directory, with no variable that selects another MLflow store."""
    monkeypatch.chdir(tmp_path)
    for name in ("TRACKING_URI", "REGISTRY_URI", "RUN_ID", "EXPERIMENT_NAME", "ALLOW_FILE_STORE"):
        monkeypatch.delenv(f"MLFLOW_{name}", raising=False)


@pytest.fixture(scope="session", autouse=True)
def mlflow_environment():
    """Apply logitlab's MLflow defaults, such as no telemetry, to the tests' direct MLflow calls."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in ENVIRONMENT_DEFAULTS.items():
            monkeypatch.setenv(name, value)
        logging.getLogger("mlflow").setLevel(ENVIRONMENT_DEFAULTS["MLFLOW_LOGGING_LEVEL"])
        yield


@pytest.fixture(scope="session")
def empty_store_path(tmp_path_factory):
    """Create an empty SQLite store once per session, for tests to copy."""
    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    _create_database(path)
    return path


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def stdout_frame(self):
        """`stdout` parsed as CSV. An empty field stays an empty string."""
        return pd.read_csv(io.StringIO(self.stdout), keep_default_na=False)


class CliRunner:
    """Runs logitlab commands in this process, and queries the working directory's store."""

    def __init__(self, capfd):
        self.capfd = capfd

    def __call__(self, *arguments, expected_exit_code=0):
        """Run a command, assert its exit code, and return its CommandResult."""
        self.capfd.readouterr()  # discard earlier output
        exit_code = main([os.fspath(argument) for argument in arguments])
        stdout, stderr = self.capfd.readouterr()
        assert exit_code == expected_exit_code, stdout + stderr
        return CommandResult(exit_code, stdout, stderr)

    def train_model(self, *arguments, expected_exit_code=0):
        """Run `train` with fast defaults: the Newton solver, and no report."""
        defaults = ["optimizer=newton", "report=false"]
        return self("train", *defaults, *arguments, expected_exit_code=expected_exit_code)

    @property
    def client(self):
        return open_store().client

    def list_runs(self):
        """Return the runs of all experiments, oldest first."""
        experiments = self.client.search_experiments()
        experiment_ids = [experiment.experiment_id for experiment in experiments]
        return self.client.search_runs(experiment_ids, order_by=["start_time"])

    def get_metric_history(self, run, metric):
        """Return the values of `metric` by step, in ascending order of step."""
        points = self.client.get_metric_history(run.info.run_id, metric)
        return {point.step: point.value for point in sorted(points, key=lambda point: point.step)}

    def get_champion_number(self, name):
        return int(self.client.get_model_version_by_alias(name, "champion").version)

    def download_artifact(self, run, name):
        """Return the local path of the artifact `name` of `run`."""
        return self.client.download_artifacts(run.info.run_id, name)


@pytest.fixture
def cli_runner(capfd, empty_store_path, tmp_path):
    """Return a CliRunner, with an empty store in the working directory."""
    shutil.copy(empty_store_path, tmp_path / "mlflow.db")
    return CliRunner(capfd)
