import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score, log_loss
from support import make_customers, save_csv

import logitlab
from logitlab.io import delimited, typed_formats

CUSTOMERS = make_customers(300)


@pytest.fixture(scope="module")
def store_template(create_store_template):
    return create_store_template(CUSTOMERS, "table.csv")


@pytest.fixture
def trained_store(cli_runner, store_template, tmp_path):
    """Put table.csv, and a store with the model `m` trained on it, in the working directory."""
    shutil.copytree(store_template, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def expected_predictions(cli_runner, trained_store):
    return cli_runner("predict", "m", "table.csv").stdout_frame


def capture_predict_error(cli_runner, *arguments):
    return cli_runner("predict", *arguments, expected_exit_code=2).stderr


def test_all_model_references_give_the_same_predictions(cli_runner, expected_predictions):
    assert list(expected_predictions) == ["prediction", "p_no", "p_yes"]
    model_directory = cli_runner.client.get_model_version_download_uri("m", "1")
    uris = ["models:/m/1", "models:/m@champion", "models:/m/latest"]
    for reference in ["m/1", "m@champion", *uris, model_directory]:
        predictions = cli_runner("predict", reference, "table.csv").stdout_frame
        pd.testing.assert_frame_equal(predictions, expected_predictions)


def test_predictions_do_not_depend_on_the_file_format(
    cli_runner, expected_predictions, monkeypatch
):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 1000)
    reordered_frame = CUSTOMERS[["plan", "income", "age"]].rename(columns=str.upper)
    save_csv(reordered_frame, "a.csv", sep=";", decimal=",")
    save_csv(CUSTOMERS.drop(columns="y"), "b.csv", header=False)
    CUSTOMERS.to_parquet("c.parquet")
    CUSTOMERS.to_excel("d.xlsx", index=False)
    save_csv(CUSTOMERS, "e.csv", encoding="utf-16")
    for arguments in (
        ["a.csv"],
        ["b.csv"],
        ["c.parquet"],
        ["d.xlsx"],
        ["e.csv", "dataset.encoding=utf-16"],
    ):
        predictions = cli_runner("predict", "m", *arguments).stdout_frame
        pd.testing.assert_frame_equal(predictions, expected_predictions)
    single_prediction = cli_runner("predict", "m", save_csv(CUSTOMERS[:1])).stdout_frame
    pd.testing.assert_frame_equal(single_prediction, expected_predictions[:1])


def test_headerless_file_gets_one_note_without_the_default_column_names(cli_runner, trained_store):
    result = cli_runner("predict", "m/1", save_csv(CUSTOMERS.drop(columns="y"), header=False))
    (note,) = result.stderr.splitlines()
    assert "header" in note
    assert "c1" not in note


def test_output_files_and_passthrough_columns(cli_runner, expected_predictions):
    cli_runner("predict", "m", "table.csv", "-o", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected_predictions)
    path = save_csv(CUSTOMERS.assign(who="007"))
    cli_runner("predict", "m", path, "-o", "out.csv", "--keep", "who")
    assert Path("out.csv").read_text().splitlines()[1].startswith("007,")


def test_user_errors_name_their_cause_and_leave_files_unchanged(cli_runner, trained_store):
    Path("out.csv").write_text("existing output")
    original_table = Path("table.csv").read_bytes()
    save_csv(CUSTOMERS.drop(columns="age"), "short.csv")
    for expected_text, arguments in [
        ("'age'", ["m", "short.csv", "-o", "out.csv"]),
        ("table.csv", ["m", "table.csv", "-o", "./table.csv"]),
        (": m.", ["other", "table.csv"]),  # the list of registered models
        ("version 9", ["m/9", "table.csv"]),
        ("such.csv cannot be written", ["m", "table.csv", "-o", "no/such.csv"]),
    ]:
        assert expected_text in capture_predict_error(cli_runner, *arguments)
    assert "version 9" in cli_runner("promote", "m", "9", expected_exit_code=2).stderr
    assert Path("out.csv").read_text() == "existing output"
    assert Path("table.csv").read_bytes() == original_table
    assert not list(Path().glob(".*"))


def test_mostly_unparsable_column_is_rejected(cli_runner, trained_store):
    error = capture_predict_error(cli_runner, "m", save_csv(CUSTOMERS.assign(age="old")))
    assert "'age' has no readable number" in error


def test_empty_row_is_counted_and_single_column_is_never_split(cli_runner, trained_store):
    Path("new.csv").write_text("age,income,plan\n30,1000,pro\n,,\n50,2000,pro\n")
    result = cli_runner("predict", "m/1", "new.csv")
    assert len(result.stdout_frame) == 2
    (note,) = result.stderr.splitlines()
    assert note.endswith("no values: 1.")
    Path("new.csv").write_text("age\n30,5\n41,5\n52,5\n")
    assert "2 fields" in capture_predict_error(cli_runner, "m", "new.csv")


def test_unseen_level_gives_a_warning(cli_runner, expected_predictions):
    path = save_csv(CUSTOMERS.assign(plan=["new", *CUSTOMERS.plan[1:]]))
    result = cli_runner("predict", "m", path)
    assert "'plan'" in result.stderr
    pd.testing.assert_frame_equal(result.stdout_frame[1:], expected_predictions[1:])


def test_column_drift_is_reported_and_fails_in_strict_mode(cli_runner, trained_store):
    strict_arguments = ["m", "table.csv", "--strict", "-o", "out.csv"]
    assert "changed" not in cli_runner("predict", *strict_arguments).stderr
    original_output = Path("out.csv").read_bytes()

    save_csv(CUSTOMERS.assign(age=CUSTOMERS.age * 12))
    result = cli_runner("predict", "m", "table.csv")
    assert "'age' has changed" in result.stderr
    assert len(result.stdout_frame) == len(CUSTOMERS)
    assert "'age' has changed" in capture_predict_error(cli_runner, *strict_arguments)
    assert Path("out.csv").read_bytes() == original_output


@pytest.mark.slow
@pytest.mark.parametrize("weight_column", [None, "n"])
def test_metrics_of_a_labeled_file_match_sklearn(cli_runner, monkeypatch, weight_column):
    frame = CUSTOMERS.assign(n=np.resize([1, 2, 5], 300))
    settings = ["dataset.target=y", "registry.name=m", "model.threshold=0.3"]
    if weight_column:
        settings.append(f"dataset.weight={weight_column}")
    cli_runner.train_model(save_csv(frame), *settings)

    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 1000)
    respelled_labels = frame.y[2:].str.upper() + "."
    save_csv(frame.assign(y=[None, "maybe", *respelled_labels]))
    result = cli_runner("predict", "m", "table.csv", "-o", "out.csv")
    predictions = pd.read_csv("out.csv")[2:]
    labeled_rows = frame[2:]
    sample_weight = labeled_rows.get(weight_column)
    loss = log_loss(labeled_rows.y, predictions.p_yes, sample_weight=sample_weight)
    accuracy = accuracy_score(labeled_rows.y, predictions.prediction, sample_weight=sample_weight)
    assert result.stdout.startswith("On the 298 labeled rows")
    assert f"loss {loss:.4f}, accuracy {accuracy:.4f}" in result.stdout
    assert ": 1 (maybe)" in result.stdout

    piped_result = cli_runner("predict", "m/1", "table.csv")
    assert piped_result.stdout == Path("out.csv").read_text()
    assert piped_result.stderr == result.stdout
    assert not cli_runner("predict", "m/1", save_csv(frame.drop(columns="y"))).stderr


def test_headerless_model_reads_a_file_without_the_target(cli_runner):
    training_path = save_csv(CUSTOMERS[["y", "age", "plan"]], header=False)
    cli_runner.train_model(training_path, "dataset.target=first", "registry.name=m")
    unlabeled_path = save_csv(CUSTOMERS[["age", "plan"]], "new.csv", header=False)
    expected_output = cli_runner("predict", "m", training_path).stdout
    assert cli_runner("predict", "m", unlabeled_path).stdout == expected_output


@pytest.mark.slow
def test_training_date_order_applies_and_a_conflicting_file_is_rejected(cli_runner, monkeypatch):
    dates = pd.date_range("2023-02-01", periods=300, freq="2D")
    path = save_csv(CUSTOMERS.assign(when=dates.strftime("%d/%m/%Y")))
    cli_runner.train_model(path, "dataset.target=y", "registry.name=m")
    expected_output = cli_runner("predict", "m", path).stdout

    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 100)
    save_csv(CUSTOMERS.assign(when=dates.strftime("%m/%d/%Y")))
    error = capture_predict_error(cli_runner, "m", path)
    assert "02/01/2023 on line 2" in error
    assert "02/13/2023 on line 8" in error
    assert cli_runner("predict", "m", path, "dataset.dayfirst=false").stdout == expected_output

    save_csv(CUSTOMERS[:1].assign(when="01/02/2023"))
    assert expected_output.startswith(cli_runner("predict", "m", path).stdout)


def test_training_decimal_mark_applies_to_strings_and_not_to_typed_numbers(cli_runner):
    incomes = CUSTOMERS.income.map("{:_.2f}".format).str.replace(".", ",").str.replace("_", ".")
    path = save_csv(CUSTOMERS.assign(income=incomes), sep=";")
    cli_runner.train_model(path, "dataset.target=y", "registry.name=m")
    model = logitlab.load("m")
    rows = CUSTOMERS[:2].assign(income=[8500.0, 2.125])

    Path("one.csv").write_text(f"age,income,plan\n{rows.age[0]:.0f},8.500,{rows.plan[0]}\n")
    predictions = cli_runner("predict", "m", "one.csv").stdout_frame
    np.testing.assert_allclose(predictions.p_yes, model.predict(rows[:1].round({"age": 0})).p_yes)

    expected_probabilities = model.predict(rows, {}).p_yes
    mixed_type_rows = pd.concat([rows, rows[:1].assign(income="n/a")])
    mixed_type_rows.to_excel("new.xlsx", index=False)
    mixed_type_rows.to_json("new.jsonl", orient="records", lines=True)
    for file_name in "new.xlsx", "new.jsonl":
        predictions = cli_runner("predict", "m", file_name, "--keep", "income").stdout_frame
        np.testing.assert_allclose(predictions.p_yes[:2], expected_probabilities)
        assert predictions.income.tolist() == ["8500", "2.125", "n/a"]

    conflicting_path = save_csv(CUSTOMERS[:2].assign(income=["8.500", "12.25"]))
    assert "dataset.decimal=point" in capture_predict_error(cli_runner, "m", conflicting_path)


def test_decimal_mark_is_inferred_if_training_had_no_separators(cli_runner, trained_store):
    rows = CUSTOMERS[:2].assign(income=[1.125, 2.5])
    expected_output = cli_runner("predict", "m", save_csv(rows)).stdout
    comma_path = save_csv(rows, sep=";", decimal=",")
    assert cli_runner("predict", "m", comma_path).stdout == expected_output
    ambiguous_path = save_csv(CUSTOMERS[:1].assign(age=30, income="1,125"))
    assert "dataset.decimal=comma" in capture_predict_error(cli_runner, "m", ambiguous_path)


def test_hidden_sheet_is_read_only_on_request(cli_runner, expected_predictions):
    with pd.ExcelWriter("book.xlsx") as workbook:
        CUSTOMERS[1:].to_excel(workbook, sheet_name="Old", index=False)
        CUSTOMERS[:1].to_excel(workbook, sheet_name="New", index=False)
        workbook.sheets["Old"].sheet_state = "hidden"
    predictions = cli_runner("predict", "m", "book.xlsx").stdout_frame
    pd.testing.assert_frame_equal(predictions, expected_predictions[:1])
    assert len(cli_runner("predict", "m", "book.xlsx", "dataset.sheet=Old").stdout_frame) == 299


def test_passthrough_columns_keep_their_types_across_chunks(cli_runner, trained_store, monkeypatch):
    monkeypatch.setattr(typed_formats, "PARQUET_CHUNK_CELL_COUNT", 1)
    table = pa.Table.from_pandas(pd.concat([CUSTOMERS] * 10), preserve_index=False)
    prices = [Decimal(index**2) / 100 for index in range(3000)]
    passthrough_columns = {
        "price": pa.array(prices, pa.decimal128(12, 2)),
        "code": pa.array([None] * 2999 + [2**53 + 1]),
        "day": pa.array([None] * 2999 + [date(9999, 12, 31)]),
        "note": pa.array([None] * 2999 + ["late"], pa.large_string()),
    }
    for name, values in passthrough_columns.items():
        table = table.append_column(name, values)
    pq.write_table(table, "in.pq")
    options = [f"--keep={name}" for name in passthrough_columns]
    cli_runner("predict", "m", "in.pq", "-o", "out.pq", *options)
    output_table = pq.read_table("out.pq", columns=list(passthrough_columns))
    assert output_table.equals(pa.table(passthrough_columns))


def test_labels_are_escaped_against_spreadsheet_formula_injection(cli_runner):
    path = save_csv(CUSTOMERS.assign(y=np.resize(["=1+1", "+", "-2", "<=50K"], 300)))
    cli_runner.train_model(path, "dataset.target=y")
    run = cli_runner.list_runs()[0]
    predictions = pd.read_csv(cli_runner.download_artifact(run, "predictions.csv"))
    assert set(predictions.truth) == {"'=1+1", "+", "-2", "<=50K"}
