"""Promotion against a champion whose artifacts are on a tracking server."""

import shutil
import sys
from pathlib import Path

import pytest
from support import find_free_port, make_subprocess_environment, run_server

pytestmark = pytest.mark.services


def test_champion_is_replaced_if_its_files_are_missing_but_not_if_unreadable(
    cli_runner, monkeypatch
):
    port = find_free_port()
    artifact_directory = Path("served").absolute()
    command = [sys.executable, "-m", "mlflow", "server"]
    options = ["--backend-store-uri", "sqlite:///server.db", "--host", "127.0.0.1", "--port", port]
    options += ["--artifacts-destination", artifact_directory, "--workers", 1]
    environment = make_subprocess_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    with run_server(port, *options, command=command, env=environment):
        cli_runner.train_model("dataset=iris")
        (model_directory,) = artifact_directory.glob("*/models/m-*")

        shutil.rmtree(model_directory)
        model_directory.symlink_to(model_directory)  # a symlink loop is unreadable even for root
        result = cli_runner.train_model("dataset=iris", "model.alpha=1")
        assert "cannot be compared" in result.stdout
        assert cli_runner.get_champion_number("iris") == 1

        model_directory.unlink()
        result = cli_runner.train_model("dataset=iris", "model.alpha=1")
        assert "champion's files" in result.stdout
        assert cli_runner.get_champion_number("iris") == 3
