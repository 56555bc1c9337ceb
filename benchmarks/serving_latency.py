"""Measure the prediction latency of an exported model, in process and under `mlflow models serve`.

    python benchmarks/serving_latency.py MODEL_DIRECTORY CSV_FILE

The target column of CSV_FILE is `y`. `commands.py entry_points` runs this script.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pandas as pd
import requests

import logitlab

HOST = "127.0.0.1"
MAX_ROW_COUNT = 1000
REQUEST_COUNT = 3  # the fastest is reported
STARTUP_TIMEOUT_SECONDS = 60


def measure_milliseconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def measure_http_latency(url: str, frame: pd.DataFrame) -> float:
    """Return the milliseconds that the server at `url` takes to predict the rows of `frame`."""
    body = f'{{"dataframe_split": {frame.to_json(orient="split", index=False)}}}'

    def post_request() -> None:
        requests.post(url, body, headers={"Content-Type": "application/json"}).raise_for_status()

    return min(measure_milliseconds(post_request) for _ in range(REQUEST_COUNT))


def wait_until_listening(port: int) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"The model server did not listen on port {port}.")


@contextmanager
def serve_model(model_directory: str) -> Iterator[str]:
    """Serve the model on a free port, and yield the URL of its prediction endpoint."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", model_directory, "--env-manager", "local"]
    command += ["--host", HOST, "--port", str(port)]
    server = subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until_listening(port)
        yield f"http://{HOST}:{port}/invocations"
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def main() -> None:
    model_directory, table_path = sys.argv[1:]
    frame = pd.read_csv(table_path, nrows=MAX_ROW_COUNT).drop(columns="y")
    with serve_model(model_directory) as url:
        model = logitlab.load(model_directory)
        in_process_latency = measure_milliseconds(lambda: model.predict(frame))
        batch_latency = measure_http_latency(url, frame)
        single_row_latency = measure_http_latency(url, frame[:1])
    print(
        f"  {len(frame)} rows from Python {in_process_latency:.0f} ms, "
        f"over HTTP {batch_latency:.0f} ms; 1 row over HTTP {single_row_latency:.0f} ms"
    )


if __name__ == "__main__":
    main()
