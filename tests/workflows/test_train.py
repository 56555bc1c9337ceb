import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, recall_score
from support import REPOSITORY_ROOT, make_customers, save_csv

from logitlab.analysis.findings import FindingKind
from logitlab.config.schema import METRIC_NAMES


def get_registered_run(cli_runner, model_name):
    """Return the run that produced version 1 of `model_name`."""
    client = cli_runner.client
    return client.get_run(client.get_model_version(model_name, "1").run_id)


@pytest.mark.slow
def test_default_training_is_tracked_and_registered(cli_runner):
    result = cli_runner("train")
    (run,) = cli_runner.list_runs()
    assert run.info.status == "FINISHED"
    expected = {"dataset": "zoo", "model": "auto", "optimizer": "adam", "optimizer.lr": "0.01"}
    assert expected.items() <= run.data.params.items()
    for metric in ("loss", "accuracy", "val_loss", "val_accuracy"):
        assert list(cli_runner.get_metric_history(run, metric)) == list(range(0, 3001, 300))
    for name in METRIC_NAMES:
        assert f"val_{name}" in run.data.metrics
        assert f"test_{name}" in run.data.metrics

    version = cli_runner.client.get_model_version_by_alias("zoo", "champion")
    assert version.run_id == run.info.run_id
    assert "logitlab predict zoo/1" in result.stdout
    (dataset_input,) = run.inputs.dataset_inputs
    assert dataset_input.dataset.name == "zoo.csv"
    assert len(dataset_input.dataset.digest) == 16


def test_logged_test_metrics_match_the_served_model(cli_runner):
    frame = make_customers()
    frame.loc[3, "y"] = None
    overrides = ("model.threshold=f1", "dataset.positive=no", "refit=false")
    result = cli_runner.train_model(save_csv(frame), "dataset.target=y", *overrides)
    (run,) = cli_runner.list_runs()
    logged = pd.read_csv(cli_runner.download_artifact(run, "predictions.csv"))
    served = cli_runner("predict", "table-y", "table.csv").stdout_frame.iloc[logged.row - 1]
    assert list(logged) == ["row", "truth", "prediction", "correct", "p_no", "p_yes"]
    assert logged.truth.tolist() == frame.y[logged.row - 1].tolist()
    assert logged.prediction.tolist() == served.prediction.tolist()
    np.testing.assert_allclose(logged.p_yes, served.p_yes)

    metrics = run.data.metrics
    assert metrics["threshold"] != 0.5
    assert ((served.p_no > metrics["threshold"]) == (served.prediction == "no")).all()
    assert metrics["test_loss"] == pytest.approx(log_loss(logged.truth, served.p_yes))
    assert metrics["test_recall"] == recall_score(logged.truth, logged.prediction, pos_label="no")
    assert "roc_auc" in result.stdout
    assert "recall" in result.stdout


@pytest.mark.parametrize(
    ("preset", "logged_step_count", "prediction_count", "expected_text"),
    [
        ("zoo", 11, 101, "training only"),
        ("zoo_fancy", 21, 101, "101  bird"),
        ("iris", 201, 30, "val_accuracy"),
        ("exam", 51, 6, "p_pass"),
    ],
)
def test_exercise_preset_runs(
    cli_runner, preset, logged_step_count, prediction_count, expected_text
):
    assert expected_text in cli_runner("train", f"experiment={preset}").stdout
    (run,) = cli_runner.list_runs()
    assert len(cli_runner.get_metric_history(run, "loss")) == logged_step_count
    predictions = pd.read_csv(cli_runner.download_artifact(run, "predictions.csv"))
    assert len(predictions) == prediction_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "trial_count"), [("sweep_optimizers", 8), ("sweep_penalties", 12)]
)
def test_sweep_preset_runs_on_another_dataset(cli_runner, preset, trial_count):
    result = cli_runner("train", f"experiment={preset}", "dataset=iris", "report=false")
    assert f"{trial_count} trials on iris" in result.stdout
    assert len({run.info.run_name for run in cli_runner.list_runs()}) == trial_count + 1
    assert cli_runner.get_champion_number("iris") == 1


def test_sweep_has_one_parent_run_and_tests_only_the_best_trial(cli_runner):
    cli_runner.train_model("-m", "dataset=iris", "model.alpha=1,0.001,0.1")
    parent, *children = cli_runner.list_runs()
    expected_names = {"#1 alpha=1", "winner: #2 alpha=0.001", "#3 alpha=0.1"}
    assert {run.info.run_name for run in children} == expected_names
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    assert "model.alpha" not in parent.data.params

    best_run = min(children, key=lambda run: run.data.metrics["val_loss"])
    tested_run_ids = [run.info.run_id for run in children if "test_loss" in run.data.metrics]
    assert tested_run_ids == [best_run.info.run_id]
    assert get_registered_run(cli_runner, "iris").info.run_id == best_run.info.run_id
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}


def test_tune_compares_ridge_lasso_splines_and_interactions(cli_runner):
    cli_runner("tune", save_csv(make_customers()), "dataset.target=y")
    _, *children = cli_runner.list_runs()
    runs = {}
    for run in children:
        params = run.data.params
        runs[params["features.basis"], params["features.pairs"], params["model.l1_ratio"]] = run
    ridge_run = runs.pop(("linear", "0", "0.0"))
    lasso_run = runs.pop(("linear", "0", "1.0"))
    interaction_run = runs.pop(("spline", "auto", "0.0"))
    assert list(runs) == [("spline", "0", "0.0")]

    assert len(cli_runner.get_metric_history(interaction_run, "pairs")) > 1
    for run in (ridge_run, lasso_run):
        alphas = cli_runner.get_metric_history(run, "alpha")
        losses = cli_runner.get_metric_history(run, "val_loss")
        best_step = min(losses, key=losses.get)
        assert len(alphas) > 5
        assert run.data.metrics["val_loss"] == losses[best_step]
        assert run.data.metrics["alpha"] == alphas[best_step]
        assert run.data.metrics["fit_seconds"] > 0
    assert cli_runner.get_champion_number("table-y") == 1
    assert get_registered_run(cli_runner, "table-y").data.params["features.basis"] == "linear"


def test_select_metric_is_maximized_if_higher_is_better(cli_runner):
    cli_runner.train_model("-m", "dataset=iris", "model.alpha=100,0.01", "select.metric=val_f1")
    assert get_registered_run(cli_runner, "iris").info.run_name == "winner: #2 alpha=0.01"


def test_miss_cost_sets_the_threshold(cli_runner):
    arguments = (save_csv(make_customers(1000)), "dataset.target=y", "registry.name=m")
    cli_runner.train_model(*arguments)
    result = cli_runner.train_model(*arguments, "model.miss_cost=5")
    assert re.search(r" 0\.167\b.* 5 false", result.stdout)

    new_rows = make_customers(5000, seed=1)
    path = save_csv(new_rows)
    default = cli_runner("predict", "m/1", path).stdout_frame
    cost_sensitive = cli_runner("predict", "m", path).stdout_frame
    assert ((cost_sensitive.p_yes > 1 / 6) == (cost_sensitive.prediction == "yes")).all()
    error_costs = np.where(new_rows.y == "yes", 5, 1)
    default_cost = error_costs[default.prediction != new_rows.y].sum()
    assert error_costs[cost_sensitive.prediction != new_rows.y].sum() < 0.8 * default_cost


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        (["model.miss_cost=5", "model.threshold=0.3"], "model.threshold"),
        (["model.miss_cost=5", "model.class_weight=balanced"], "probabilities"),
        (["model.miss_cost=5", "dataset=iris"], "two classes"),
        (["model.miss_cost=0"], "valid"),
    ],
)
def test_invalid_miss_cost_is_rejected(cli_runner, overrides, expected_text):
    stderr = cli_runner.train_model(*overrides, expected_exit_code=2).stderr
    assert "model.miss_cost" in stderr
    assert expected_text in stderr


def test_failed_trials_are_listed_and_never_selected(cli_runner):
    learning_rates = "optimizer.lr=1e9,0.1,1e12,0.001"
    result = cli_runner("train", "-m", "dataset=iris", "optimizer=sgd", learning_rates)
    assert result.stderr.count("Diverged") == 2
    _, *children = cli_runner.list_runs()
    statuses = {float(run.data.params["optimizer.lr"]): run.info.status for run in children}
    assert statuses == {1e9: "FAILED", 0.1: "FINISHED", 1e12: "FAILED", 0.001: "FINISHED"}
    assert get_registered_run(cli_runner, "iris").data.params["optimizer.lr"] == "0.1"


@pytest.mark.parametrize("arguments", [["optimizer.lr=1e9"], ["-m", "optimizer.lr=1e9,1e12"]])
def test_nothing_is_registered_if_every_trial_fails(cli_runner, arguments):
    cli_runner("train", "dataset=iris", "optimizer=sgd", *arguments, expected_exit_code=1)
    assert {run.info.status for run in cli_runner.list_runs()} == {"FAILED"}
    assert not cli_runner.client.search_registered_models()


def test_each_dataset_in_a_sweep_registers_a_model(cli_runner):
    cli_runner.train_model("-m", "dataset=zoo,iris", "model.alpha=0.01,1")
    assert cli_runner.get_champion_number("zoo") == 1
    assert cli_runner.get_champion_number("iris") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_reason"),
    [
        (["-m", "dataset=iris", "split.seed=1,2"], "split.*"),
        (["-m", "dataset=zoo,iris", "registry.name=both"], "name 'both'"),
        (["dataset=iris", "registry.enabled=false"], "registry.enabled"),
    ],
)
def test_unregistered_model_has_a_reason_and_can_predict(cli_runner, arguments, expected_reason):
    stdout = cli_runner.train_model(*arguments).stdout
    assert expected_reason in stdout
    assert not cli_runner.client.search_registered_models()
    reference = re.findall(r"logitlab predict (\S+)", stdout)[-1]
    predictions = cli_runner("predict", reference, REPOSITORY_ROOT / "data/iris.csv").stdout_frame
    assert len(predictions) == 150


@pytest.mark.slow
def test_trials_without_validation_are_ranked_by_training_loss(cli_runner):
    result = cli_runner("train", "-m", "experiment=zoo", "optimizer.lr=0.01,0.1")
    assert "loss (training only)" in result.stdout


@pytest.mark.parametrize("chdir", ["true", "false"])
def test_special_characters_in_names_work_with_hydra_chdir(cli_runner, chdir):
    frame = make_customers().rename(columns={"y": "합격", "age": "a/b <i>"})
    path = save_csv(frame, "year=2024/données (1), final.csv")
    overrides = (f"hydra.job.chdir={chdir}", "hydra.run.dir=elsewhere")
    cli_runner.train_model(path, "dataset.target=합격", *overrides)
    assert list(Path().rglob("mlflow.db")) == [Path("mlflow.db")]
    assert len(cli_runner("predict", "données (1), final-합격", path).stdout_frame) == 400


def test_class_weights_finding_is_printed_and_stored(cli_runner):
    path = save_csv(make_customers())
    result = cli_runner.train_model(path, "dataset.target=y", "model.class_weight=balanced")
    assert "model.threshold" in result.stderr
    description = cli_runner.client.get_model_version("table-y", "1").description
    assert FindingKind.CLASS_WEIGHTS.title in description


def test_store_contains_no_ids_or_feature_values(cli_runner):
    frame = make_customers().assign(email=[f"person{index}@example.org" for index in range(400)])
    cli_runner("train", save_csv(frame), "dataset.target=y", "dataset.id=email")
    paths = [path for path in Path().rglob("*") if path.is_file() and path.name != "table.csv"]
    stored_bytes = b"".join(path.read_bytes() for path in paths)
    assert b"example.org" not in stored_bytes
    # A shorter number could occur by chance.
    incomes = [str(income) for income in frame.income if len(str(income)) == 8]
    assert not [income for income in incomes if income.encode() in stored_bytes]


def test_inspect_describes_the_table_and_writes_nothing(cli_runner):
    Path("mlflow.db").unlink()
    frame = make_customers(50).assign(Id=np.arange(50), note=["\x1b[31mred", "plain"] * 25)
    path = save_csv(frame)
    description = json.loads(cli_runner("inspect", path, "dataset.target=y", "--json").stdout)
    assert description["rows"] == 50
    assert description["target"] == "y"
    assert description["columns"] == {
        "age": "numeric",
        "income": "numeric",
        "plan": "categorical",
        "Id": "ignored",
        "note": "categorical",
    }
    assert description["classes"] == frame.y.value_counts().to_dict()

    stdout = cli_runner("inspect", path, "dataset.target=y").stdout
    assert "row counter" in stdout
    assert "\x1b" not in stdout
    assert list(Path().iterdir()) == [path]
