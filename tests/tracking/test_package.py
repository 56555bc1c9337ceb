"""The MLflow pyfunc package of a saved model, and the isolation of its copy of the runtime."""

import json
import shutil
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from support import make_customers, run_process, save_csv

import logitlab
from logitlab.tracking import package

# Predicts with each model directory in argv, in a process where the listed imports fail.
ISOLATED_PREDICTION_SCRIPT = """
import sys
for name in ("logitlab", "tensorflow", "sklearn", "polars"):
    sys.modules[name] = None
import mlflow, pandas
models = [mlflow.pyfunc.load_model(directory) for directory in sys.argv[1:]]
print([model.predict(pandas.read_csv("table.csv")).iloc[:, -1].tolist() for model in models])
"""


def test_pyfunc_accepts_any_dtypes_and_returns_the_original_labels(cli_runner):
    frame = make_customers(class_count=3)
    frame["y"] = frame.y.map({"k0": 10, "k1": 2, "k2": 7})
    frame["age"] = frame.age.round()
    cli_runner.train_model(save_csv(frame), "dataset.target=y", "registry.name=m")
    model = mlflow.pyfunc.load_model("models:/m@champion")
    expected = cli_runner("predict", "m", "table.csv").stdout_frame
    assert list(expected) == ["prediction", "p_2", "p_7", "p_10"]
    for rows in (
        frame,
        frame[frame.columns[::-1]],
        frame.astype({"age": "Int64", "plan": "category"}),
    ):
        pd.testing.assert_frame_equal(model.predict(rows), expected)
    for null in (None, np.nan, pd.NA):
        assert np.isfinite(model.predict(frame.assign(age=null, plan=null)).p_2).all()
    with pytest.raises(mlflow.MlflowException, match="income"):
        model.predict(frame.drop(columns="income"))


def test_two_models_load_in_one_process_without_logitlab(cli_runner):
    save_csv(make_customers(50))
    model_directories = []
    expected = []
    for name, target in ("a", "y"), ("b", "plan"):
        cli_runner.train_model("table.csv", f"dataset.target={target}", f"registry.name={name}")
        model_directories.append(Path(cli_runner.client.get_model_version_download_uri(name, "1")))
        expected.append(cli_runner("predict", name, "table.csv").stdout_frame.iloc[:, -1])

    script_arguments = ["-c", ISOLATED_PREDICTION_SCRIPT, *model_directories]
    process = run_process(*script_arguments, command=[sys.executable])
    np.testing.assert_allclose(json.loads(process.stdout), expected, atol=1e-12)
    assert not list(model_directories[0].rglob("*.pkl"))
    requirements = (model_directories[0] / "requirements.txt").read_text().split()
    package_names = [requirement.split("=")[0] for requirement in requirements]
    assert sorted(package_names) == ["mlflow", "numpy", "pandas"]


def test_each_saved_runtime_and_the_installed_one_run_their_own_code(cli_runner, monkeypatch):
    rows = make_customers(50)
    cli_runner.train_model(save_csv(rows), "dataset.target=y", "registry.name=m")
    # Version 2 is saved with a runtime that names its output columns differently.
    other_runtime = Path(shutil.copytree(package.RUNTIME_DIRECTORY, "other_runtime"))
    source = (other_runtime / "model.py").read_text()
    (other_runtime / "model.py").write_text(source.replace('f"p_{label}"', 'f"other_{label}"'))
    monkeypatch.setattr(package, "RUNTIME_DIRECTORY", other_runtime)
    cli_runner.train_model("table.csv", "dataset.target=y", "registry.name=m")

    original_sys_path = list(sys.path)
    models = [mlflow.pyfunc.load_model(f"models:/m/{version}") for version in (1, 2, 1)]
    models.append(logitlab.load("m/2"))
    last_columns = [model.predict(rows).columns[-1] for model in models]
    assert last_columns == ["p_yes", "other_yes", "p_yes", "p_yes"]
    assert sys.path == original_sys_path
