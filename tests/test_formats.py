"""Backward compatibility with MLflow stores, each written by the release of its format."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import log_loss
from support import REPOSITORY_ROOT, make_table, save_csv

import logitlab
from logitlab.data.split import compute_test_mask
from logitlab.metadata import ModelMetadata
from logitlab.monitoring.overlap import estimate_overlap, hash_inputs
from logitlab.tracking.locate import load_model_directory

FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/formats"
# The training table of the format 1 store, with a leaked column and the expected predictions.
FORMAT_1_ROWS = pd.read_csv(FORMATS_DIRECTORY / "1/store/answers.csv")
FORMAT_1_TABLE = FORMAT_1_ROWS.drop(columns=["letter", "prediction", "p_fraud", "p_legit"])


def restore_store(format_version):
    """Copy the store of `format_version` into the working directory, and return its source."""
    store_directory = FORMATS_DIRECTORY / str(format_version) / "store"
    shutil.copytree(store_directory / "mlruns", "mlruns")
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript((store_directory / "rows.sql").read_text())
    return store_directory


@pytest.fixture
def format_1_store(cli_runner):
    """Three champions: `plain` of FORMAT_1_TABLE, `pasted` of that table repeated three times, and
    `leaky` of that table with the column `letter`.
    """
    restore_store(1)


def train_version(cli_runner, frame, model_name, *overrides):
    """Register a new version of `model_name`, and return the command's stdout."""
    arguments = ["dataset.target=y", f"registry.name={model_name}", *overrides]
    return cli_runner.train_model(save_csv(frame), *arguments).stdout


def assert_predictions_match(predictions, expected_rows):
    pd.testing.assert_frame_equal(predictions, expected_rows[list(predictions)], atol=1e-12, rtol=0)


def evaluate_model(reference, data):
    [evaluation] = logitlab.evaluate(reference, data)["models"]
    return evaluation


def test_format_1_store_reproduces_its_predictions(cli_runner, format_1_store):
    predictions = cli_runner("predict", "plain", save_csv(FORMAT_1_TABLE)).stdout_frame
    assert_predictions_match(predictions, FORMAT_1_ROWS)
    header, first_line, *_ = cli_runner("models", "plain").stdout.splitlines()
    assert first_line.split()[:6] == ["plain", "1", "champion", "plain.csv", "400", "0.5"]
    assert "test_roc_auc" in header.split()


def test_writing_to_a_format_1_store_repairs_its_artifact_paths(cli_runner, format_1_store):
    cli_runner("promote", "plain", "1")
    for run in cli_runner.list_runs():
        assert Path(run.info.artifact_uri).is_relative_to(Path.cwd())
    assert Path(cli_runner.client.get_model_version_download_uri("leaky", "1"), "MLmodel").is_file()


def test_promotion_rules_apply_to_a_format_1_champion(cli_runner, format_1_store):
    table = FORMAT_1_TABLE
    rescaled_table = table.assign(income=table.income * 1000)
    mislabeled_table = table.assign(y=table.y[::-1].to_numpy())
    assert "same data" in train_version(cli_runner, table, "plain", "model.alpha=0.2")
    assert "new to both" in train_version(cli_runner, table[:350], "plain", "model.alpha=0.2")
    assert "changed scale" in train_version(cli_runner, rescaled_table, "plain")
    assert "the champion was" in train_version(cli_runner, mislabeled_table, "plain")
    assert cli_runner.get_champion_number("plain") == 1
    output = train_version(cli_runner, table, "plain", "model.alpha=0.05")
    assert "threshold or positive class" in output
    assert cli_runner.get_champion_number("plain") == 6


def test_format_1_champions_with_inflated_metrics_are_replaced(cli_runner, format_1_store):
    repeated_table = pd.concat([FORMAT_1_TABLE] * 3)
    assert "of its training rows" in train_version(cli_runner, repeated_table, "pasted")
    assert cli_runner.get_champion_number("pasted") == 2
    leaky_table = FORMAT_1_TABLE.assign(letter=FORMAT_1_ROWS.letter)
    assert "without letter" in train_version(cli_runner, leaky_table, "leaky")
    assert cli_runner.get_champion_number("leaky") == 2


def test_format_1_champion_is_compared_with_its_own_parsing(cli_runner, format_1_store):
    """Format 1 parsed 12% as 12, and hashed that value to assign the row to a partition."""
    percent_frame = FORMAT_1_TABLE.assign(age=FORMAT_1_TABLE.age.map("{}%".format))
    output = train_version(cli_runner, percent_frame, "plain", "model.alpha=0.2")
    assert "changed scale" not in output

    champion = logitlab.load("plain/1")
    recipe = champion.metadata["recipe"]
    percent_table = make_table("table.csv")
    assert percent_table.frame.age.max() < 1
    test_mask = compute_test_mask(percent_table.parse_with_features(champion.features), recipe)
    assert test_mask.tolist() == compute_test_mask(make_table(FORMAT_1_TABLE), recipe).tolist()
    assert test_mask.tolist() != compute_test_mask(percent_table, recipe).tolist()


def test_format_1_model_is_evaluated_with_the_metadata_it_has(cli_runner, format_1_store):
    evaluation = evaluate_model("plain", save_csv(FORMAT_1_TABLE))
    expected_loss = log_loss(FORMAT_1_TABLE.y, FORMAT_1_ROWS.p_legit)
    assert evaluation["scores"]["loss"]["value"] == pytest.approx(expected_loss)
    assert evaluation["trained_on_file"]
    assert evaluation["stability"] == {"plan": pytest.approx(0, abs=0.02)}

    shifted_table = FORMAT_1_TABLE[FORMAT_1_TABLE.plan == "pro"]
    comparison = logitlab.evaluate("plain", "pasted", shifted_table, output="report.html")
    assert not comparison["models"][0]["trained_on_file"]
    assert comparison["models"][0]["stability"]["plan"] > 1
    assert "no record" in Path("report.html").read_text()

    assert evaluate_model("pasted", pd.concat([FORMAT_1_TABLE] * 3))["trained_on_file"]
    evaluation_runs = [run for run in cli_runner.list_runs() if "eval_loss" in run.data.metrics]
    assert [run.info.status for run in evaluation_runs] == ["FINISHED"] * 4


def test_new_version_repairs_the_format_1_tags_that_mlflow_displays(cli_runner, format_1_store):
    assert "logitlab.columns" in cli_runner.client.get_registered_model("plain").tags
    train_version(cli_runner, FORMAT_1_TABLE, "plain")
    assert not cli_runner.client.get_registered_model("plain").tags
    model_id = cli_runner.client.get_model_version("plain", "1").source.removeprefix("models:/")
    versions_tag = cli_runner.client.get_logged_model(model_id).tags["mlflow.modelVersions"]
    assert versions_tag == '[{"name": "plain", "version": 1}]'


def test_format_2_store_reproduces_its_predictions_and_accepts_new_versions(cli_runner):
    """The last rows are out of range. Format 2 imputed such a number and clipped such a date."""
    store_directory = restore_store(2)
    rows = pd.read_csv(store_directory / "answers.csv")
    predictions = cli_runner("predict", "plain", store_directory / "answers.csv").stdout_frame
    assert_predictions_match(predictions, rows)
    table = rows[["sold", "x", "y"]][:300]
    assert evaluate_model("plain", save_csv(table))["training_overlap"] == 1
    assert evaluate_model("plain", rows[100:])["training_overlap"] is None

    assert "same data" in train_version(cli_runner, table, "plain", "model.alpha=0.2")
    assert cli_runner.get_champion_number("plain") == 1
    arguments = [store_directory / "waves.csv", "dataset.target=y", "registry.name=waves"]
    assert "depend on its training rows" in cli_runner.train_model(*arguments).stdout
    assert cli_runner.get_champion_number("waves") == 2


def test_format_3_store_keeps_its_column_kinds_and_accepts_new_versions(cli_runner):
    """Its model has a list as a categorical, a Unix time as a number, and no `has_offset` keys."""
    store_directory = restore_store(3)
    rows = pd.read_csv(store_directory / "answers.csv")
    predictions = cli_runner("predict", "plain", store_directory / "answers.csv").stdout_frame
    assert_predictions_match(predictions, rows)
    table = rows.drop(columns=list(predictions))
    assert evaluate_model("plain", save_csv(table))["training_overlap"] == 1
    cli_runner("export", "plain", "plain.sql")
    stored_types = "dataset.types={transport: categorical, seen_at: numeric}"
    assert "same data" in train_version(cli_runner, table, "plain", "model.alpha=0.1", stored_types)


def test_format_3_row_sketch_matches_its_training_rows():
    model_directory = FORMATS_DIRECTORY / "3"
    model = load_model_directory(model_directory)
    training_rows = pd.read_csv(model_directory / "answers.csv")[:300]
    row_sketch = ModelMetadata.from_model(model).row_sketch
    overlap = estimate_overlap(row_sketch, hash_inputs(model, training_rows))
    assert overlap == pytest.approx(1, abs=0.2)
