import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import NEWTON_SETTINGS, make_correlated_data, make_customers, save_csv, train_model

import logitlab
from logitlab.analysis.findings import FindingKind

CUSTOMERS = make_customers(600)
SHUFFLED_LABEL_CUSTOMERS = CUSTOMERS.assign(y=np.random.default_rng(5).permutation(CUSTOMERS.y))
OUTLIER_CUSTOMERS = CUSTOMERS.assign(age=[999, *CUSTOMERS.age[1:]])
IS_POSITIVE = CUSTOMERS.y == "yes"


def list_finding_kinds(best_model):
    return [finding.kind for finding in best_model.findings]


def read_report(training_result):
    """Return the HTML of the report whose path `logitlab train` printed."""
    return Path(re.search("Report: +(.*)", training_result.stdout)[1]).read_text()


@pytest.mark.parametrize(
    ("frame", "settings", "expected_kinds"),
    [
        (CUSTOMERS, {}, []),
        (SHUFFLED_LABEL_CUSTOMERS, {}, [FindingKind.NO_BETTER_THAN_BASELINE]),
        (CUSTOMERS.assign(refund=CUSTOMERS.age.where(IS_POSITIVE, 0)), {}, [FindingKind.LEAK]),
        (pd.concat([CUSTOMERS, CUSTOMERS[:200]]), {}, [FindingKind.DUPLICATE_ROWS]),
        (OUTLIER_CUSTOMERS, {}, [FindingKind.OUTLIERS]),
        (
            CUSTOMERS.assign(born=2024 - CUSTOMERS.age + np.arange(600) % 2),
            {},
            [FindingKind.COLLINEARITY],
        ),
        (
            CUSTOMERS.assign(y=["odd"] * 6 + CUSTOMERS.y[6:].tolist()),
            {},
            [FindingKind.RARE_CLASSES],
        ),
        (CUSTOMERS, {"optimizer.name": "sgd", "optimizer.steps": 50}, [FindingKind.NO_CONVERGENCE]),
    ],
)
def test_findings_appear_only_when_they_apply(frame, settings, expected_kinds):
    assert list_finding_kinds(train_model(frame, NEWTON_SETTINGS | settings)) == expected_kinds


def test_cross_validation_of_a_small_table_is_unstable():
    best_model = train_model(CUSTOMERS[:50], NEWTON_SETTINGS | {"model.alpha": 1e-6})
    assert FindingKind.UNSTABLE_FOLDS in list_finding_kinds(best_model)


def test_baseline_comparison_corrects_for_class_weights():
    frame = make_correlated_data(3000, 6, 2, signal_scale=2)
    imbalanced_frame = pd.concat([frame[frame.y == 0], frame[frame.y == 1][:60]])
    best_model = train_model(imbalanced_frame, NEWTON_SETTINGS | {"model.class_weight": "balanced"})
    assert best_model.metrics["val_loss"] > best_model.baseline_comparison.baseline_loss
    assert list_finding_kinds(best_model) == [FindingKind.CLASS_WEIGHTS]


@pytest.mark.slow
@pytest.mark.parametrize("has_report", [False, True])
def test_findings_reach_the_terminal_notes_run_version_and_report(cli_runner, has_report):
    path = save_csv(pd.concat([SHUFFLED_LABEL_CUSTOMERS, SHUFFLED_LABEL_CUSTOMERS[:200]]))
    result = cli_runner.train_model(path, "dataset.target=y", f"report={has_report}")
    trained = logitlab.train(path, "y", {"optimizer": "newton", "report": has_report})
    tags = cli_runner.client.get_run(trained.run_id).data.tags
    outputs = {
        "terminal": result.stderr,
        "notes": " ".join(trained.notes),
        "run": tags["mlflow.note.content"],
        "version": cli_runner.client.get_model_version("table-y", "1").description,
    }
    if has_report:
        outputs["report"] = read_report(result)
    for name, output in outputs.items():
        assert FindingKind.NO_BETTER_THAN_BASELINE.title in output, name
        assert "200 of the 800 rows are duplicates" in output, name
    assert "logitlab.finding.copies_of_rows" in tags


def test_inspect_shows_the_findings_that_need_no_fit(cli_runner):
    frame = OUTLIER_CUSTOMERS.assign(refund=CUSTOMERS.income.where(IS_POSITIVE, 0))
    path = save_csv(pd.concat([frame] * 2))
    summary = json.loads(cli_runner("inspect", path, "dataset.target=y", "--json").stdout)
    assert summary["rows"] == 1200
    assert summary["columns"]["refund"] == "ignored"
    terminal_output = cli_runner("inspect", path, "dataset.target=y").stdout
    for kind in FindingKind.LEAK, FindingKind.DUPLICATE_ROWS, FindingKind.OUTLIERS:
        assert kind.title in " ".join(summary["notes"])
        assert kind.title in terminal_output


def test_positive_class_is_named_beside_each_metric(cli_runner):
    is_fraud = CUSTOMERS.age + np.where(CUSTOMERS.index % 17 == 0, 40, 0) > 62
    path = save_csv(CUSTOMERS.assign(y=np.where(is_fraud, "fraud", "legit")))
    result = cli_runner("train", path, "dataset.target=y", "optimizer=newton")
    (run,) = cli_runner.list_runs()
    predictions = pd.read_csv(cli_runner.download_artifact(run, "predictions.csv"))
    fraud_recall = predictions.query("truth == 'fraud'").correct.mean()
    assert run.data.metrics["test_recall"] == pytest.approx(fraud_recall)
    report = read_report(result)
    for output in result.stdout, report, run.data.tags["mlflow.note.content"]:
        assert "recall (fraud)" in output
    assert "F1 (mean of classes)" in report
    assert run.data.tags["logitlab.positive"] == "fraud"


@pytest.mark.slow
def test_remedy_for_nonconvergence_on_iris_works(cli_runner):
    result = cli_runner("train", "experiment=iris")
    assert "optimizer=newton" not in result.stderr + read_report(result)
    assert "model.alpha" in result.stderr
    regularized_result = cli_runner.train_model("experiment=iris", "model.alpha=0.001")
    assert "convergence" not in regularized_result.stderr
