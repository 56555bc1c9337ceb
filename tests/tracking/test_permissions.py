"""Authentication and permissions on `mlflow server --app-name basic-auth`."""

import secrets
import sys
from pathlib import Path

import pytest
import requests
from support import (
    REPOSITORY_ROOT,
    find_free_port,
    make_subprocess_environment,
    run_server,
    wait_until,
)

pytestmark = pytest.mark.services

PASSWORD = secrets.token_hex(12)
IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"


@pytest.fixture
def server_uri(cli_runner, monkeypatch):
    """The URI of a server that requires a login, and uses the empty store of `cli_runner`."""
    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server"]
    options = ["--app-name", "basic-auth", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    options += ["--backend-store-uri", f"sqlite:///{Path('mlflow.db').absolute()}"]
    environment = make_subprocess_environment(
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_AUTH_ADMIN_PASSWORD=PASSWORD,
        MLFLOW_FLASK_SERVER_SECRET_KEY=secrets.token_hex(),
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with run_server(port, *options, command=command, env=environment):
        wait_until(lambda: requests.get(f"{uri}/health", timeout=90).ok)
        yield uri


def test_edit_permission_suffices_to_train_and_promote_and_denials_are_reported(
    cli_runner, server_uri, monkeypatch
):
    from mlflow.server.auth.client import AuthServiceClient

    def set_credentials(user_name, password=PASSWORD):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user_name)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)

    set_credentials("admin")
    cli_runner.train_model("dataset=iris", "model.alpha=1")
    experiment_id = cli_runner.client.get_experiment_by_name("logitlab").experiment_id
    auth_client = AuthServiceClient(server_uri)
    for user_name in ("editor", "reader"):
        auth_client.create_user(user_name, PASSWORD)
    auth_client.grant_user_permission("editor", "experiment", experiment_id, "EDIT")
    auth_client.grant_user_permission("editor", "registered_model", "iris", "EDIT")

    set_credentials("editor")
    cli_runner.train_model("dataset=iris")
    assert cli_runner.get_champion_number("iris") == 2
    cli_runner("promote", "iris", "1")
    assert cli_runner.get_champion_number("iris") == 1
    # Setting the alias directly, as MLflow's UI does, counts as a manual promotion.
    cli_runner.client.set_registered_model_alias("iris", "champion", "2")
    result = cli_runner.train_model("dataset=iris", "model.alpha=0.0001")
    assert "logitlab promote iris auto" in result.stdout
    assert cli_runner.get_champion_number("iris") == 2

    set_credentials("reader")
    assert len(cli_runner("predict", "iris", IRIS_PATH).stdout_frame) == 150
    assert "(403)" in cli_runner("promote", "iris", "1", expected_exit_code=1).stderr
    assert "(403)" in cli_runner.train_model("dataset=iris", expected_exit_code=1).stderr

    set_credentials("reader", "a mistyped password")
    assert "(401)" in cli_runner("models", expected_exit_code=1).stderr
