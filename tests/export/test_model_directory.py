"""An exported model directory works without the store that it came from."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import requests
from support import find_free_port, make_customers, run_server, save_csv


@pytest.mark.slow
def test_exported_directory_predicts_and_serves_without_the_store(cli_runner):
    table_path = save_csv(make_customers().assign(code=["007", "012"] * 200))
    cli_runner("train", table_path, "dataset.target=y", "optimizer=newton", "split.folds=0")
    expected = cli_runner("predict", "table-y", table_path)
    cli_runner("export", "table-y", "out")
    assert "not empty" in cli_runner("export", "table-y", "out", expected_exit_code=2).stderr

    shutil.rmtree("mlruns")
    Path("mlflow.db").unlink()
    model_directory = Path("out").rename("moved")
    expected_files = {"requirements.txt", "report.html", "config.yaml", "schema.json", "README.md"}
    assert expected_files <= {path.name for path in model_directory.iterdir()}
    assert cli_runner("predict", model_directory, table_path).stdout == expected.stdout

    port = find_free_port()
    url = f"http://127.0.0.1:{port}/invocations"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local"]
    server_arguments = ["-m", model_directory, "--host", "127.0.0.1", "--port", port]
    example_request = json.loads((model_directory / "request.json").read_text())
    with run_server(port, *server_arguments, command=command):
        json_response = requests.post(url, json=example_request, timeout=60)
        csv_response = requests.post(
            url, table_path.read_bytes(), headers={"Content-Type": "text/csv"}, timeout=60
        )

    example_response = json.loads((model_directory / "response.json").read_text())
    (example_prediction,) = example_response["predictions"]
    assert json_response.json()["predictions"] == [pytest.approx(example_prediction)]
    served_probabilities = [row["p_yes"] for row in csv_response.json()["predictions"]]
    assert served_probabilities == pytest.approx(expected.stdout_frame.p_yes.tolist())
