"""A shared deployment: `mlflow server` with a PostgreSQL backend, serving the artifacts."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support import (
    CHROMIUM_PATH,
    REPOSITORY_ROOT,
    find_free_port,
    make_subprocess_environment,
    open_browser_page,
    run_process,
    run_server,
    wait_until,
)

from logitlab.tracking.recorder import Recorder
from logitlab.tracking.runs import DESCRIPTION_TAG

DATABASE_URI = os.environ.get("LOGITLAB_TEST_POSTGRES")
IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"
PASSWORD = "s3cret"

# Text on the page that each link opens, by the link's title.
EXPECTED_PAGE_TEXT = {
    "Best trial": "About this run",
    "Run": "About this run",
    "Compare": "Comparing 4 Runs",
    "Model version": "Source Run",
    "Report": "Written by logitlab",
}

pytestmark = [
    pytest.mark.services,
    pytest.mark.skipif(not DATABASE_URI, reason="LOGITLAB_TEST_POSTGRES is not set"),
]


def run_tracking_server(port, artifact_directory):
    command = [sys.executable, "-m", "mlflow", "server"]
    options = ["--backend-store-uri", DATABASE_URI, "--artifacts-destination", artifact_directory]
    options += ["--host", "127.0.0.1", "--port", port, "--workers", 1]
    environment = make_subprocess_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    return run_server(port, *options, command=command, env=environment)


def collect_links(cli_runner, base_url, stdout, report_paths):
    """Return (title, URL) for the links in the descriptions, in `stdout` and in the reports."""
    descriptions = [run.data.tags.get(DESCRIPTION_TAG, "") for run in cli_runner.list_runs()]
    descriptions.append(cli_runner.client.get_model_version("iris", "1").description)
    relative_links = re.findall(r"\[(.+?)\]\(\./(.+?)\)", " ".join(descriptions))
    assert dict(relative_links).keys() == {"Best trial", "Compare", "Model version", "Report"}
    links = {(title, base_url + relative_url) for title, relative_url in relative_links}

    printed_links = re.findall(r"(Compare|Report|Run): +(http\S+)", stdout)
    assert dict(printed_links).keys() == {"Compare", "Report", "Run"}
    links.update(printed_links)

    for report_path in report_paths:
        run_url = re.search('<a href="(.+?)"', report_path.read_text())[1]
        links.add(("Run", run_url))
    return links


def assert_links_open_in_browser(base_url, links):
    from playwright.sync_api import expect

    with open_browser_page(base_url) as page:
        for title, url in links:
            page.goto("about:blank")
            page.goto(url)
            container = page.frame_locator("iframe") if title == "Report" else page
            expect(container.get_by_text(EXPECTED_PAGE_TEXT[title])).to_be_visible()


def test_sweep_resumes_after_a_server_restart_and_never_leaks_the_password(cli_runner, monkeypatch):
    port = find_free_port()
    base_url = f"http://127.0.0.1:{port}/"
    tracking_uri = f"http://ann:{PASSWORD}@127.0.0.1:{port}"
    artifact_directory = Path("served").absolute()
    # open_store overwrites these two variables, and monkeypatch restores them after the test.
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    sweep_command = ("train", "-m", "dataset=iris", "optimizer=newton", "model.alpha=0.01,1,0.1,3")

    with run_tracking_server(port, artifact_directory) as server, monkeypatch.context() as patch:
        finish_trial = Recorder.finish_trial

        def finish_trial_and_kill_server(*args):
            finish_trial(*args)
            os.killpg(server.pid, signal.SIGKILL)
            wait_until(lambda: server.poll() is not None)

        patch.setattr(Recorder, "finish_trial", finish_trial_and_kill_server)
        failed_sweep = cli_runner(*sweep_command, expected_exit_code=1)
    assert "resume" in failed_sweep.stderr

    with run_tracking_server(port, artifact_directory):
        resumed_sweep = cli_runner(*sweep_command)
        assert "Resumed: 1 of" in resumed_sweep.stderr
        assert [run.info.status for run in cli_runner.list_runs()].count("FINISHED") == 5

        Path("elsewhere").mkdir()
        environment = make_subprocess_environment(MLFLOW_TRACKING_URI=tracking_uri)
        prediction = run_process("predict", "iris", IRIS_PATH, cwd="elsewhere", env=environment)
        assert len(prediction.stdout.splitlines()) == 151

        cli_runner("export", "iris", "exported")
        assert Path("exported/report.html").exists()
        evaluation = cli_runner("evaluate", "iris", IRIS_PATH, "-o", "evaluation.html")

        stdout = resumed_sweep.stdout + evaluation.stdout
        report_paths = [Path("exported/report.html"), Path("evaluation.html")]
        links = collect_links(cli_runner, base_url, stdout, report_paths)
        assert all(url.startswith(base_url) for _, url in links)
        if CHROMIUM_PATH:
            assert_links_open_in_browser(base_url, links)
        stored_records = [cli_runner.list_runs(), cli_runner.client.search_model_versions()]

    artifacts = [path.read_bytes() for path in artifact_directory.rglob("*") if path.is_file()]
    for output in (failed_sweep, resumed_sweep, prediction, evaluation, stored_records, artifacts):
        assert PASSWORD not in repr(output)
