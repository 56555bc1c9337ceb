"""Each way that MLflow passes input to a saved model, and the columns that a model requires."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from engines import collect_spark, start_spark
from mlflow.pyfunc import scoring_server
from support import make_correlated_data, make_customers, run_process, save_csv

import logitlab

PARSER_NAMES = ["parse_csv_input", "infer_and_parse_data"]


def make_string_data():
    """Return input rows whose values pandas' type inference would corrupt, and their labels."""
    rng = np.random.default_rng(0)
    amounts = rng.integers(1000, 30_000, 200)
    rows = pd.DataFrame(
        {
            "code": rng.choice(["007", "7", "012"], 200),
            "region": rng.choice(["NA", "EU", "None", ""], 200),
            "amount": [f"{amount:,}".replace(",", ".") for amount in amounts],
        }
    )
    logits = amounts / 8000 - 2 + (rows.code == "007") - (rows.region == "NA")
    return rows, logits + rng.logistic(size=200) > 0


STRING_ROWS, STRING_ROW_LABELS = make_string_data()


@pytest.fixture(autouse=True)
def restore_mlflow(monkeypatch):
    """Undo the patches that loading a model applies once the scoring server is imported."""
    for name in PARSER_NAMES:
        monkeypatch.setattr(scoring_server, name, getattr(scoring_server, name))
    monkeypatch.setattr(mlflow.pyfunc, "_enforce_schema", mlflow.pyfunc._enforce_schema)


@pytest.fixture(scope="module")
def model_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture
def model_directory(cli_runner, model_cache_directory):
    """The path of a saved model of STRING_ROWS, which the first test to request it trains."""
    directory = model_cache_directory / "model"
    if not directory.exists():
        path = save_csv(STRING_ROWS.assign(y=STRING_ROW_LABELS))
        cli_runner.train_model(path, "dataset.target=y", "dataset.decimal=comma", "registry.name=m")
        shutil.copytree(cli_runner.client.get_model_version_download_uri("m", "1"), directory)
    return str(directory)


def parse_response(text):
    return pd.DataFrame(json.loads(text)["predictions"])


def post_request(model, body, content_type="text/csv"):
    """Call the scoring server's request handler in this process."""
    schema = model.metadata.get_input_schema()
    return parse_response(scoring_server.invocations(body, content_type, model, schema).response)


def assert_output_equals_predict(cli_runner, model_directory, output_path):
    csv_path = save_csv(STRING_ROWS, "rows.csv", encoding="utf-8-sig")
    expected = cli_runner("predict", model_directory, csv_path).stdout_frame
    actual = parse_response(Path(output_path).read_text())
    pd.testing.assert_frame_equal(actual, expected, atol=1e-12)


@pytest.mark.slow
def test_mlflow_models_predict_on_csv_equals_predict(cli_runner, model_directory):
    save_csv(STRING_ROWS, "rows.csv", encoding="utf-8-sig")
    command = [sys.executable, "-m", "mlflow", "models", "predict", "--env-manager", "local"]
    arguments = ["-m", model_directory, "-i", "rows.csv", "-t", "csv", "-o", "out.json"]
    process = run_process(*arguments, command=command)
    assert process.returncode == 0, process.stderr
    assert_output_equals_predict(cli_runner, model_directory, "out.json")


def test_mlflow_models_predict_on_json_equals_predict(cli_runner, model_directory):
    """This calls the function behind the command, which the CSV test runs in a subprocess."""
    Path("rows.json").write_text(json.dumps({"inputs": STRING_ROWS.to_dict("list")}))
    mlflow.models.predict(
        model_directory,
        input_path="rows.json",
        content_type="json",
        output_path="out.json",
        env_manager="local",
    )
    assert_output_equals_predict(cli_runner, model_directory, "out.json")


def test_ragged_row_is_a_bad_request(model_directory):
    model = mlflow.pyfunc.load_model(model_directory)
    header = "code,region,amount\n"
    assert len(post_request(model, header + "007,NA,\n\n7,EU,1.500\n")) == 2
    split_body = {"columns": ["code", "region", "amount"], "data": [["7", "EU", 1], ["7", "EU"]]}
    for body, content_type in [
        (header + "007,NA,1.500\n7,EU\n", "text/csv"),
        (header + "007,NA,1,500\n", "text/csv"),
        (json.dumps({"dataframe_split": split_body}), "application/json"),
    ]:
        with pytest.raises(mlflow.MlflowException, match="fields") as error_info:
            post_request(model, body, content_type)
        assert error_info.value.get_http_status_code() == 400


def test_saved_model_needs_no_private_mlflow_name_and_patches_once(model_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(mlflow.pyfunc, "_enforce_schema")
        model = mlflow.pyfunc.load_model(model_directory)
    actual = post_request(model, STRING_ROWS.to_csv(index=False))
    pd.testing.assert_frame_equal(actual, logitlab.load(model_directory).predict(STRING_ROWS))
    wrapper = scoring_server.parse_csv_input
    mlflow.pyfunc.load_model(model_directory)
    assert scoring_server.parse_csv_input is wrapper


@pytest.mark.parametrize("name", PARSER_NAMES)
def test_missing_parser_error_names_the_required_mlflow_version(model_directory, monkeypatch, name):
    monkeypatch.delattr(scoring_server, name)
    with pytest.raises(mlflow.MlflowException, match=rf"{name}.*mlflow=={mlflow.__version__}"):
        mlflow.pyfunc.load_model(model_directory)


@pytest.mark.services
@pytest.mark.parametrize("alpha", [0.0001, 0.05])
def test_spark_udf_equals_predict(cli_runner, alpha):
    from pyspark.sql.functions import struct

    frame = make_customers(200).assign(
        day=pd.date_range("2023-01-01", periods=200, freq="3D").date,
        paid_at=pd.date_range("2024-01-01", periods=200, freq="37h"),
        shop=pd.array([2**53 + 2, 2**53 + 8, None, 2**53 + 8] * 50, "Int64"),
        grade=np.float32([0.1, 0.2] * 100),
        unused=np.random.default_rng(0).normal(size=200),
        member=pd.array([True, False, None, True, False] * 40, "boolean"),
    )
    frame.to_parquet("table.parquet", coerce_timestamps="us")
    cli_runner.train_model(
        "table.parquet",
        "dataset.target=y",
        "registry.name=m",
        "dataset.categorical=[grade,shop]",
        "model.l1_ratio=1",
        f"model.alpha={alpha}",
    )
    expected = cli_runner("predict", "m", "table.parquet").stdout_frame
    model_uri = cli_runner.client.get_model_version_download_uri("m", "1")
    spark = start_spark()
    rows = spark.read.parquet(str(Path("table.parquet").resolve()))
    with warnings.catch_warnings(action="ignore"):
        udf = mlflow.pyfunc.spark_udf(spark, model_uri, env_manager="local")
        for arguments in frame.columns.drop("y"), [struct("*")]:
            actual = collect_spark(rows.select(udf(*arguments).alias("output")).select("output.*"))
            pd.testing.assert_frame_equal(actual, expected, atol=1e-12)


def test_model_requires_only_the_columns_with_nonzero_coefficients(cli_runner):
    frame = make_correlated_data(600, 23, 2)
    settings = {"optimizer": "newton", "model.l1_ratio": 1, "model.alpha": 0.03, "report": False}
    result = logitlab.train(frame, "y", settings)
    effects = result.model.effects
    used_columns = [effect.feature.name for effect in effects if effect.coefficients.any()]
    assert 2 < len(used_columns) < 20
    pyfunc = mlflow.pyfunc.load_model(f"models:/{result.reference}")
    assert pyfunc.metadata.get_input_schema().required_input_names() == used_columns

    rows = frame[used_columns]
    expected = result.predict(frame)
    cli_result = cli_runner("predict", result.reference, save_csv(rows), "--strict", "--explain")
    for actual in (
        result.predict(rows),
        pyfunc.predict(rows),
        post_request(pyfunc, rows.to_csv(index=False)),
        cli_result.stdout_frame[list(expected)],
    ):
        pd.testing.assert_frame_equal(actual, expected)
    pd.testing.assert_frame_equal(result.explain(rows), result.explain(frame))

    full_evaluation = logitlab.evaluate(result, frame[:400])["models"][0]
    minimal_evaluation = logitlab.evaluate(result, frame[[*used_columns, "y"]][:400])["models"][0]
    assert full_evaluation["scores"] == minimal_evaluation["scores"]
    assert full_evaluation["training_overlap"] > 0.7
    with pytest.raises(logitlab.UserError, match=used_columns[0]):
        result.predict(frame.drop(columns=used_columns[0]))


def test_predict_accepts_mostly_placeholders_but_rejects_an_unparsable_format(cli_runner):
    frame = make_customers().astype({"income": str})
    frame["income"] = frame.income.where(frame.index % 5 < 2, "unknown")
    cli_runner.train_model(save_csv(frame), "dataset.target=y", "registry.name=m")
    expected = logitlab.load("m").predict(frame, {})
    actual = cli_runner("predict", "m", "table.csv", "--strict").stdout_frame
    pd.testing.assert_frame_equal(actual, expected)

    placeholder_rows = frame[frame.income == "unknown"]
    assert len(cli_runner("predict", "m", save_csv(placeholder_rows)).stdout_frame) == 240

    unparsable_rows = frame.assign(income="x" + frame.age.astype(str))
    result = cli_runner("predict", "m", save_csv(unparsable_rows), expected_exit_code=2)
    assert "'income'" in result.stderr


def test_evaluate_groups_rows_by_an_entity_id_in_the_index(cli_runner):
    frame = make_customers().assign(customer_id=np.arange(400) // 8).set_index("customer_id")
    result = logitlab.train(frame, "y", {"optimizer": "newton", "report": False})
    index_evaluation = logitlab.evaluate(result, frame)
    column_evaluation = logitlab.evaluate(result, frame.reset_index())
    assert index_evaluation["models"][0]["scores"] == column_evaluation["models"][0]["scores"]
    assert any("customer_id (50 " in note for note in index_evaluation["notes"])
