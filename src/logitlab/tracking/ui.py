"""Serve the MLflow UI on the loopback interface, configured for a single user."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from logitlab.errors import UserError
from logitlab.tracking.links import UI_HOST, build_runs_url
from logitlab.tracking.store import Store, open_store

DEFAULT_EXPERIMENT_ID = "0"  # MLflow creates this experiment in every store
POLL_INTERVAL_SECONDS = 0.1  # between checks of whether the server has started


def serve_ui(port: int, on_ready: Callable[[str], None]) -> int:
    """Serve the UI until interrupted, and return an exit code.

    `on_ready` is called with the URL of the latest experiment's runs once the server accepts
    connections. A tracking server already serves a UI, so none is started for it.
    """
    store = open_store(writable=True)  # repairs the artifact paths, which the UI uses as stored
    url = build_runs_url(store.uri, _find_latest_experiment_id(store), port)
    if store.uri.startswith("http"):
        on_ready(url)
        return 0
    if _is_listening(port):
        raise UserError(f"Port {port} is in use. Choose another with --port.")

    server = _start_server(store.uri, port)
    try:
        while server.poll() is None and not _is_listening(port):
            time.sleep(POLL_INTERVAL_SECONDS)
        if server.poll() is None:
            on_ready(url)
        return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        server.terminate()
        server.wait()


def _find_latest_experiment_id(store: Store) -> str:
    """Return the experiment of the latest run, or the default experiment if there is no run."""
    client = store.client
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    latest_runs = client.search_runs(experiment_ids, max_results=1) if experiment_ids else []
    return latest_runs[0].info.experiment_id if latest_runs else DEFAULT_EXPERIMENT_ID


def _start_server(store_uri: str, port: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "mlflow", "ui", "--host", UI_HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    environment = os.environ | {
        # Not an argument, since other users could read its password in the process list.
        "MLFLOW_BACKEND_STORE_URI": store_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "PYTHONWARNINGS": "ignore",
    }
    return subprocess.Popen(command, env=environment, stdout=sys.stderr)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((UI_HOST, port)) == 0
