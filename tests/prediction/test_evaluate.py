import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import (
    FILE_WRITERS,
    REPOSITORY_ROOT,
    make_customers,
    make_subprocess_environment,
    make_text_data,
    run_process,
    save_csv,
)

import logitlab
from logitlab.io import delimited

TRAINING_ROWS = make_customers(600)
NEW_ROWS = make_customers(900, seed=1)


@pytest.fixture(scope="module")
def store_template(create_store_template):
    directory = create_store_template(TRAINING_ROWS, "old.csv")
    save_csv(NEW_ROWS, directory / "new.csv")
    return directory


@pytest.fixture
def trained_store(cli_runner, store_template, tmp_path):
    """Put old.csv, new.csv and a store with `m`, trained on old.csv, in the working directory."""
    shutil.copytree(store_template, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run_evaluate(cli_runner, trained_store):
    """A function that runs `logitlab evaluate --json` and parses its output."""
    return lambda *arguments: json.loads(cli_runner("evaluate", *arguments, "--json").stdout)


def capture_evaluate_error(cli_runner, *arguments):
    return cli_runner("evaluate", *arguments, expected_exit_code=2).stderr


def get_model_result(evaluation):
    (model_result,) = evaluation["models"]
    return model_result


def compute_loss_interval_width(evaluation):
    """Return the width of the confidence interval of the first model's loss."""
    loss = evaluation["models"][0]["scores"]["loss"]
    return loss["high"] - loss["low"]


def test_metrics_match_predict_in_every_entry_point_and_format(
    cli_runner, run_evaluate, monkeypatch
):
    evaluation = run_evaluate("m", "new.csv")
    model_result = get_model_result(evaluation)
    metrics = model_result["scores"]
    probabilities = cli_runner("predict", "m", "new.csv").stdout_frame.p_yes
    assert evaluation["rows"] == 900
    assert (model_result["model"], model_result["trained_on_file"]) == ("m/1", False)
    assert metrics["loss"]["value"] == pytest.approx(log_loss(NEW_ROWS.y, probabilities))
    assert metrics["roc_auc"]["value"] == pytest.approx(roc_auc_score(NEW_ROWS.y, probabilities))
    assert model_result["cutoffs"][0]["share"] == 0.1
    assert model_result["stability"].keys() == {"(score)", "age", "income", "plan"}
    assert "difference" not in evaluation

    assert logitlab.evaluate(logitlab.load("m"), NEW_ROWS) == evaluation
    for file_name in ("t.parquet", "t.xlsx", "t.sav"):
        FILE_WRITERS[file_name](NEW_ROWS, file_name)
        assert get_model_result(run_evaluate("m", file_name))["scores"] == metrics

    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 2000)
    respelled_rows = NEW_ROWS[::-1].rename(columns=str.upper).assign(Y=NEW_ROWS.y.str.title())
    respelled_path = save_csv(respelled_rows, sep=";", decimal=",")
    respelled_result = get_model_result(run_evaluate("m", respelled_path))
    assert respelled_result["scores"]["roc_auc"] == pytest.approx(metrics["roc_auc"])
    assert respelled_result["stability"] == pytest.approx(model_result["stability"])

    terminal_output = cli_runner("evaluate", "m", "new.csv").stdout
    assert f"{metrics['ks']['value']:.3f}" in terminal_output
    assert len(terminal_output.splitlines()) < 40


def test_run_is_linked_to_the_model_version_and_stores_the_report(cli_runner, run_evaluate):
    evaluation = run_evaluate("m", "new.csv", "-o", "report.html")
    client = cli_runner.client
    _, run = cli_runner.list_runs()
    assert (run.info.run_name, run.info.status) == ("m/1 on new.csv", "FINISHED")
    assert run.data.metrics["eval_psi"] == get_model_result(evaluation)["stability"]["(score)"]

    model_id = client.get_model_version("m", "1").source.removeprefix("models:/")
    model_inputs = client.get_run(run.info.run_id).inputs.model_inputs
    assert [model_input.model_id for model_input in model_inputs] == [model_id]
    logged_model = client.get_logged_model(model_id)
    assert json.loads(logged_model.tags["mlflow.modelVersions"]) == [{"name": "m", "version": 1}]
    logged_metrics = [(metric.key, metric.dataset_name) for metric in logged_model.metrics]
    assert ("eval_loss", "new.csv") in logged_metrics

    stored_json = Path(cli_runner.download_artifact(run, "evaluation.json")).read_text()
    assert json.loads(stored_json) == evaluation
    report = Path("report.html").read_text()
    assert Path(cli_runner.download_artifact(run, "report.html")).read_text() == report
    assert f"/runs/{run.info.run_id}" in report


@pytest.mark.slow
def test_model_directory_needs_no_store_mlflow_or_tensorflow(cli_runner, trained_store):
    cli_runner("export", "m", "elsewhere/model")
    script = "import sys, logitlab.cli as cli; cli.main(sys.argv[1:]); print(sorted(sys.modules))"
    arguments = ["evaluate", "model", "../new.csv", "-o", "r.html"]
    process = run_process(*arguments, command=[sys.executable, "-c", script], cwd="elsewhere")
    assert "ROC AUC" in process.stdout
    assert not {"'tensorflow',", "'mlflow',"} & set(process.stdout.split())
    assert {path.name for path in Path("elsewhere").iterdir()} == {"model", "r.html"}


def test_results_are_returned_if_the_run_cannot_be_logged(cli_runner, run_evaluate):
    cli_runner.client.delete_experiment(cli_runner.list_runs()[0].info.experiment_id)
    evaluation = run_evaluate("m", "new.csv", "-o", "r.html")
    assert evaluation["notes"][0].startswith("No run was logged")
    assert "ROC AUC" in Path("r.html").read_text()


@pytest.mark.slow
def test_mlflow_run_logs_into_the_launchers_run(cli_runner, trained_store):
    parameters = {"model": "m", "file": "new.csv", "by": "plan,age", "output": "r.html"}
    options = [f"-P{name}={value}" for name, value in parameters.items()]
    command = [sys.executable, "-m", "mlflow", "run", REPOSITORY_ROOT]
    process = run_process("--env-manager=local", "-e", "evaluate", *options, command=command)
    assert process.returncode == 0, process.stderr
    _, run = cli_runner.list_runs()
    assert run.data.params["model"] == "m"
    assert run.data.metrics["eval_rows"] == 900
    assert "by subgroup" in Path("r.html").read_text()


@pytest.mark.slow
def test_two_models_get_a_paired_difference_and_a_verdict(cli_runner, run_evaluate):
    for setting in ("dataset.drop=[age]", "dataset.positive=no", "model.alpha=0.002"):
        cli_runner.train_model("old.csv", "dataset.target=y", "registry.name=m", setting)

    evaluation = run_evaluate("m/1", "m/2", "new.csv", "-o", "r.html", "--by", "plan")
    first_auc, second_auc = (model["scores"]["roc_auc"]["value"] for model in evaluation["models"])
    assert evaluation["difference"]["roc_auc"]["value"] == pytest.approx(second_auc - first_auc)
    assert evaluation["difference"]["loss"]["low"] > 0
    assert evaluation["verdict"].startswith("m/1 is clearly better than m/2.")
    assert "m/1 is clearly better" in cli_runner("evaluate", "m/2", "m/1", "new.csv").stdout
    assert "No verdict" in run_evaluate("m/1", "m/2", "old.csv")["verdict"]

    flipped_evaluation = run_evaluate("m/1", "m/3", "new.csv")
    assert flipped_evaluation["difference"]["recall"] == {"value": 0, "low": 0, "high": 0}
    assert "same probabilities" in flipped_evaluation["verdict"]

    tied_evaluation = run_evaluate("m/1", "m/4", save_csv(NEW_ROWS[:100]))
    assert tied_evaluation["verdict"].startswith("Neither")
    loss_difference = tied_evaluation["difference"]["loss"]
    paired_width = loss_difference["high"] - loss_difference["low"]
    assert paired_width < compute_loss_interval_width(tied_evaluation) / 10

    run_names = [run.info.run_name for run in cli_runner.list_runs()[4:6]]
    assert run_names == ["m/1 on new.csv", "m/2 on new.csv"]


@pytest.mark.slow
def test_models_with_different_classes_are_compared_on_shared_classes(cli_runner):
    training_rows = make_customers(600, class_count=3)
    for rows in training_rows, training_rows[training_rows.y != "k1"]:
        cli_runner.train_model(save_csv(rows), "dataset.target=y", "registry.name=m")
    new_rows = make_customers(600, seed=1, class_count=3)
    shared_rows = new_rows[new_rows.y != "k1"]

    evaluation = logitlab.evaluate("m/1", "m/2", new_rows, by="plan", output="r.html")
    assert [model["labelled"] for model in evaluation["models"]] == [600, len(shared_rows)]
    assert ["cutoffs" in model for model in evaluation["models"]] == [False, True]
    first_loss, second_loss = (
        get_model_result(logitlab.evaluate(reference, shared_rows))["scores"]["loss"]["value"]
        for reference in ("m/1", "m/2")
    )
    assert evaluation["difference"]["loss"]["value"] == pytest.approx(second_loss - first_loss)
    assert "rows whose class both models know" in " ".join(evaluation["notes"])


@pytest.mark.slow
def test_intervals_account_for_groups_and_sample_weights(cli_runner, run_evaluate):
    independent_width = compute_loss_interval_width(run_evaluate("m", "new.csv"))
    identified_rows = NEW_ROWS.assign(customer_id=np.arange(900), shop=np.arange(900))
    repeated_rows = pd.concat([identified_rows] * 4)
    evaluation = run_evaluate("m", save_csv(repeated_rows), "split.group=shop")
    assert compute_loss_interval_width(evaluation) == pytest.approx(independent_width)

    training_path = save_csv(TRAINING_ROWS.assign(customer_id=np.arange(600) * 7, n=1.5))
    cli_runner.train_model(training_path, "dataset.target=y", "dataset.weight=n")
    evaluation = run_evaluate("table-y", save_csv(repeated_rows.assign(n=3), "later.csv"))
    assert compute_loss_interval_width(evaluation) == pytest.approx(independent_width, rel=0.05)
    assert "customer_id (900 groups)" in evaluation["notes"][1]

    weighted_rows = NEW_ROWS.assign(n=np.resize([0, 0.5, 9], 900))
    evaluation = run_evaluate("table-y", save_csv(weighted_rows))
    probabilities = cli_runner("predict", "table-y", "new.csv").stdout_frame.p_yes
    expected_loss = log_loss(NEW_ROWS.y, probabilities, sample_weight=weighted_rows.n)
    assert get_model_result(evaluation)["scores"]["loss"]["value"] == pytest.approx(expected_loss)
    assert compute_loss_interval_width(evaluation) > 1.3 * independent_width

    assert "no n, so its rows are not weighted" in run_evaluate("table-y", "new.csv")["notes"][0]
    weighted_rows.loc[4, "n"] = np.nan
    assert "on line 6" in capture_evaluate_error(cli_runner, "table-y", save_csv(weighted_rows))


def test_subgroups_get_metrics_and_numbers_and_dates_are_binned(cli_runner, run_evaluate):
    frame = NEW_ROWS.assign(
        sex=np.resize(["female", "male", " Female", None], 900),
        day=pd.date_range("2025-01-01", periods=900, freq="3h").strftime("%d/%m/%Y"),
        rank=np.r_[np.ones(20), np.full(880, 2)],
    )
    frame.loc[:59, "age"] = np.nan
    path = save_csv(frame)
    options = ["--by", "Sex", "--by", "age", "--by", "day", "--by", "rank"]
    subgroups = get_model_result(run_evaluate("m", path, *options))["groups"]

    is_female = frame.index % 2 == 0
    predictions = cli_runner("predict", "m", path).stdout_frame[is_female]
    female = subgroups["Sex"]["Female"]
    assert female["rows"] == 450
    assert subgroups["Sex"]["(missing)"]["rows"] == 225
    expected_loss = log_loss(frame.y[is_female], predictions.p_yes)
    assert female["scores"]["loss"]["value"] == pytest.approx(expected_loss)
    assert female["scores"]["expected"]["value"] == pytest.approx(predictions.p_yes.mean())
    assert female["predicted_positive"] == pytest.approx((predictions.prediction == "yes").mean())

    assert subgroups["age"].pop("(missing)")["rows"] == 60
    assert len(subgroups["age"]) == 5
    for bin_name, subgroup in subgroups["age"].items():
        low, high = map(float, bin_name.split(" to "))
        assert subgroup["rows"] == frame.age.between(low, high).sum()
        assert subgroup["rows"] == pytest.approx(168, abs=5)

    assert list(subgroups["day"]) == ["2025-01", "2025-02", "2025-03", "2025-04"]
    is_small_by_rank = {name: subgroup["small"] for name, subgroup in subgroups["rank"].items()}
    assert is_small_by_rank == {"1": True, "2": False}
    assert "20  small" in cli_runner("evaluate", "m", path, "--by=rank").stdout


def test_unlabeled_file_gets_drift_but_no_metrics(run_evaluate):
    older_rows = NEW_ROWS.assign(age=NEW_ROWS.age + 12)
    for frame in (
        older_rows.drop(columns="y"),
        older_rows.assign(y=None),
        older_rows.assign(y="maybe"),
    ):
        evaluation = run_evaluate("m", save_csv(frame), "--by", "plan", "-o", "r.html")
        model_result = get_model_result(evaluation)
        assert {"scores", "cutoffs"}.isdisjoint(model_result)
        assert {"scores", "cutoffs"}.isdisjoint(model_result["groups"]["plan"]["pro"])
        psi = model_result["stability"]
        assert psi["age"] > psi["(score)"] > 0.25 > psi["plan"]
        assert "most by age" in evaluation["verdict"]
        assert evaluation["notes"]


def test_unknown_labels_are_counted_and_only_predict_quotes_them(cli_runner, trained_store):
    path = save_csv(NEW_ROWS.replace({"y": {"yes": "oui"}}))
    result = cli_runner("evaluate", "m", path)
    known_label_count = (NEW_ROWS.y == "no").sum()
    first_unknown_line = 2 + (NEW_ROWS.y == "yes").argmax()
    assert f"{known_label_count} of the 900 rows have a label that m/1" in result.stdout
    assert f"on line {first_unknown_line})" in result.stderr
    assert "(oui)" in cli_runner("predict", "m", path).stderr


def test_target_column_can_be_renamed(run_evaluate):
    path = save_csv(NEW_ROWS.rename(columns={"y": "z"}))
    assert get_model_result(run_evaluate("m", path, "dataset.target=z"))["labelled"] == 900


def test_single_class_and_single_row_files_get_a_report(run_evaluate):
    single_class_path = save_csv(NEW_ROWS[NEW_ROWS.y == "no"])
    assert "All of them are no" in run_evaluate("m", single_class_path, "-o", "r.html")["verdict"]
    assert run_evaluate("m", save_csv(NEW_ROWS[:1]), "-o", "r.html")["rows"] == 1


@pytest.mark.slow
def test_training_table_is_recognized_in_any_order_and_format(cli_runner, run_evaluate):
    def is_recognized(reference, path):
        return get_model_result(run_evaluate(reference, path))["trained_on_file"]

    assert "the table that m/1 was trained on" in cli_runner("evaluate", "m", "old.csv").stdout
    TRAINING_ROWS[::-1][["y", "plan", "age", "income"]].assign(added=1).to_parquet("same.parquet")
    assert is_recognized("m", "same.parquet")
    same_label_rows = TRAINING_ROWS.assign(age=NEW_ROWS.age)
    assert not is_recognized("m", save_csv(same_label_rows))

    duplicated_path = save_csv(pd.concat([TRAINING_ROWS, TRAINING_ROWS[:200]]).assign(n=2.5))
    settings = ["dataset.target=y", "dataset.weight=n", "split.folds=0", "split.validation=0.2"]
    cli_runner.train_model(duplicated_path, *settings)
    assert is_recognized("table-y", duplicated_path)


@pytest.mark.slow
def test_report_shows_tokens_and_interactions_and_output_is_escaped(cli_runner):
    frame, _, class_tokens = make_text_data(
        1200, numeric_effect=lambda rows: 2 * rows.age * rows.spend
    )
    cli_runner.train_model(save_csv(frame), "dataset.target=y", "features.pairs=[[age,spend]]")
    new_rows, *_ = make_text_data(600, seed=1)
    new_rows["<b>"] = np.resize(["<script>", "![a](b)"], 600)
    path = save_csv(new_rows, "![x](y).csv")
    cli_runner("evaluate", "table-y", path, "--by", "<b>", "-o", "r.html")
    report = Path("r.html").read_text()
    assert all(text in report for text in (class_tokens[1][0], "age:spend", "&lt;script&gt;"))
    assert "<script>" not in report

    cli_runner("export", "table-y", "model")
    arguments = ["evaluate", "model", save_csv(new_rows.assign(town="서울")), "--by", "town"]
    process = run_process(*arguments, env=make_subprocess_environment(PYTHONIOENCODING="ascii"))
    assert process.returncode == 0, process.stderr
    assert "\\uc11c\\uc6b8" in process.stdout


@pytest.mark.parametrize("name", ["employee_id", "Staff No.", "customer_code"])
def test_by_rejects_a_column_named_like_a_personal_id(cli_runner, trained_store, name):
    path = save_csv(NEW_ROWS.assign(**{name: np.arange(900) % 30}))
    assert "personal ids" in capture_evaluate_error(cli_runner, "m", path, "--by", name)


def test_by_accepts_a_categorical_column_named_subject(cli_runner, trained_store):
    path = save_csv(NEW_ROWS.assign(subject=np.resize(["algebra", "history"], 900)))
    assert "algebra" in cli_runner("evaluate", "m", path, "--by", "subject").stdout


def test_user_errors_name_their_cause_and_leave_files_unchanged(cli_runner, trained_store):
    Path("r.html").write_text("existing report")
    unique_codes = [f"c{index}" for index in range(900)]
    save_csv(NEW_ROWS.assign(code=unique_codes, patient_id=np.arange(900) % 70))
    save_csv(NEW_ROWS.drop(columns="age"), "short.csv")
    save_csv(TRAINING_ROWS.rename(columns={"y": "z"}), "z.csv")
    cli_runner.train_model("z.csv", "dataset.target=z", "registry.name=z")
    save_csv(TRAINING_ROWS.assign(code=np.arange(600) // 6), "z.csv")
    cli_runner.train_model("z.csv", "dataset.target=y", "dataset.id=code", "registry.name=keyed")

    arguments_by_expected_text = {
        "code would list personal ids": ["keyed", "z.csv", "--by", "code"],
        "one model or two": ["new.csv"],
        "Both models are m/1": ["m", "m/1", "new.csv"],
        "different targets": ["m", "z", "new.csv"],
        "no column 'plam'. Did you mean plan?": ["m", "new.csv", "--by", "plam"],
        "no column 'w'": ["m", "new.csv", "dataset.weight=w"],
        "no setting model.alpha": ["m", "new.csv", "model.alpha=1"],
        "900 groups": ["m", "table.csv", "--by", "code"],
        "patient_id would list personal ids": ["m", "table.csv", "--by", "patient_id"],
        "column 'age'": ["m", "short.csv"],
        "absent.csv": ["m", "absent.csv"],
    }
    for expected_text, arguments in arguments_by_expected_text.items():
        assert expected_text in capture_evaluate_error(cli_runner, *arguments, "-o", "r.html")
    for output in ("new.csv", "mlflow.db"):
        assert output in capture_evaluate_error(cli_runner, "m", "new.csv", "-o", output)
    error = capture_evaluate_error(cli_runner, "m", "new.csv", "-o", "no/r.html")
    assert "cannot be written" in error

    assert Path("r.html").read_text() == "existing report"
    assert Path("new.csv").read_text() == NEW_ROWS.to_csv(index=False)
    assert len(cli_runner.list_runs()) == 3
    assert not list(Path().glob(".*"))
