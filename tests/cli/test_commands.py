"""End-to-end tests of the `logitlab` command and of `mlflow run`, in subprocesses."""

import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
from support import (
    REPOSITORY_ROOT,
    make_customers,
    make_subprocess_environment,
    run_process,
    save_csv,
    start_process,
    wait_until,
)

from logitlab.analysis.findings import FindingKind


def test_first_training_prints_no_library_logs():
    result = run_process("train", "experiment=zoo", "model.init=zeros")
    assert result.returncode == 0
    assert "0.248456" in result.stdout
    expected_prefixes = [
        "zoo.csv:",
        "Dropped",
        "Rows:",
        FindingKind.RARE_CLASSES.title,
        FindingKind.NO_CONVERGENCE.title,
    ]
    for line, prefix in zip(result.stderr.splitlines(), expected_prefixes, strict=True):
        assert line.startswith(prefix), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_text"),
    [
        ("train --help", 0, "optimizer: adam, newton, sgd"),
        ("train --cfg job dataset=iris", 0, "target: species"),
        ("train optimizer.lr=-1", 2, "greater than 0"),
        ("train missing.csv dataset.target=y", 2, "missing.csv"),
        ("tune table.csv dataset.target=constant", 2, "one class"),
        ("inspect table.csv dataset.target=y", 0, "categorical"),
    ],
)
def test_help_and_user_errors_precede_slow_imports(arguments, expected_exit_code, expected_text):
    save_csv(make_customers(30).assign(constant=1))
    command = [sys.executable, "-X", "importtime", "-m", "logitlab"]
    result = run_process(*arguments.split(), command=command)
    assert result.returncode == expected_exit_code
    assert expected_text in result.stdout + result.stderr
    for forbidden_text in ("Traceback", " tensorflow", " mlflow"):
        assert forbidden_text not in result.stderr
    assert list(Path().iterdir()) == [Path("table.csv")]


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_metrics_are_logged_during_a_run_and_a_signal_marks_it_killed(cli_runner, stop_signal):
    def has_logged_loss():
        runs = cli_runner.list_runs()
        return len(runs) == 2 and "loss" in runs[1].data.metrics

    cli_runner.train_model("dataset=iris", "model.alpha=1")
    overrides = ["dataset=iris", "optimizer.steps=1000000000", "optimizer.log_every=50000"]
    with start_process("train", *overrides) as process:
        try:
            wait_until(has_logged_loss)
        finally:
            process.send_signal(stop_signal)
        output, _ = process.communicate(timeout=30)
    assert "Traceback" not in output
    assert process.returncode == 128 + stop_signal
    assert cli_runner.list_runs()[1].info.status == "KILLED"
    assert cli_runner.get_champion_number("iris") == 1


@pytest.mark.slow
def test_concurrent_commands_in_an_empty_directory_record_every_run_and_version(cli_runner):
    Path("mlflow.db").unlink()
    overrides = ["dataset=iris", "optimizer=newton", "report=false"]
    processes = [
        start_process("train", *overrides, f"model.alpha={alpha}") for alpha in (1, 0.001, 0.1, 3)
    ]
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, outputs
    assert [run.info.status for run in cli_runner.list_runs()] == ["FINISHED"] * 4
    assert len(cli_runner.client.search_model_versions()) == 4
    champion = cli_runner.client.get_model_version_by_alias("iris", "champion")
    assert cli_runner.client.get_run(champion.run_id).data.params["model.alpha"] == "0.001"


@pytest.mark.slow
def test_wheel_runs_a_sweep_outside_the_checkout(cli_runner, tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build"]
    run_process("-t", "wheel", "-d", tmp_path, command=build_command, cwd=REPOSITORY_ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("site")
    environment = make_subprocess_environment(PYTHONPATH=str(tmp_path / "site"))
    result = run_process(
        "train", "-m", "dataset=exam", "optimizer=newton", "model.alpha=0.1,1", env=environment
    )
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "site/logitlab/bundled/data/exam.csv") in result.stdout
    assert "Report:" in result.stdout  # the wheel has the templates


def run_mlflow_project(project_directory, parameters, *options):
    """Run `mlflow run` with a `-P` option for each of `parameters`, and require success."""
    arguments = ["run", project_directory, "--env-manager", "local", *options]
    for name, value in parameters.items():
        arguments += ["-P", f"{name}={value}"]
    result = run_process(*arguments, command=[sys.executable, "-m", "mlflow"])
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_mlflow_run_logs_a_single_trial_into_its_run_using_the_projects_code(cli_runner):
    for name in ("src", "conf", "data"):
        shutil.copytree(REPOSITORY_ROOT / name, f"other checkout/{name}")
    for name in ("MLproject", "conda.yaml"):
        shutil.copy(REPOSITORY_ROOT / name, "other checkout")
    result = run_mlflow_project(
        "other checkout", {"optimizer.lr": "0.10"}, "--experiment-name", "custom"
    )
    (run,) = cli_runner.list_runs()
    assert run.info.status == "FINISHED"
    assert run.data.params["optimizer.steps"] == "3000"
    assert "other checkout/data/zoo.csv" in result.stdout
    assert f"experiment custom in {Path('mlflow.db').absolute()}" in result.stdout
    assert cli_runner.client.get_model_version("zoo", "1").run_id == run.info.run_id


@pytest.mark.slow
def test_mlflow_run_sweeps_and_predicts_with_paths_relative_to_the_caller(cli_runner):
    path = save_csv(make_customers(), "my data/t.csv")
    sweep_parameters = {
        "file": path,
        "target": "y",
        "overrides": "optimizer=newton report=false model.alpha=1,0.1,0.01",
    }
    run_mlflow_project(REPOSITORY_ROOT, sweep_parameters, "-e", "sweep")
    parent, *children = cli_runner.list_runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 3
    assert {run.info.experiment_id for run in cli_runner.list_runs()} == {"0"}

    predict_parameters = {
        "file": path,
        "model": "t-y",
        "output": "out.csv",
        "overrides": "--explain --strict",
    }
    run_mlflow_project(REPOSITORY_ROOT, predict_parameters, "-e", "predict")
    expected_csv = cli_runner("predict", "t-y", path, "--explain").stdout
    assert Path("out.csv").read_text() == expected_csv
