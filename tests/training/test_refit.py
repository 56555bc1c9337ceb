import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    compute_log_loss,
    make_customers,
    make_nonlinear_data,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.analysis.findings import FindingKind
from logitlab.design.design import Design
from logitlab.errors import ServiceError
from logitlab.tracking.locate import load_evaluated_model, locate_model
from logitlab.training.executor import TrialEnded, TrialFailure
from logitlab.training.refit import refit_best_model
from logitlab.workflows.unpack import compute_coefficients, verify_against_fit


def make_mixed_data():
    """Return rows with missing values, a high-cardinality column, weights and groups."""
    frame = make_nonlinear_data(900).assign(
        town=[f"t{index % 170}" for index in range(900)], n=np.arange(900) % 3
    )
    frame.loc[::9, "age"] = np.nan
    return frame.assign(kind=pd.cut(frame.income, 3, labels=list("abc")), shop=frame.index // 30)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.batch_size": 64, "optimizer.steps": 200},
        NEWTON_SETTINGS | {"model.alpha": "auto", "model.l1_ratio": 1.0, "model.threshold": "f1"},
        NEWTON_SETTINGS
        | {"features.basis": "spline", "dataset.weight": "n", "split.group": "shop"},
        NEWTON_SETTINGS | {"dataset.target": "plan", "split.time": "shop"},
    ],
)
def test_refit_equals_a_fit_of_the_selected_hyperparameters_on_all_rows(settings):
    frame = make_mixed_data()
    refitted = refit_locally(train_model(frame, settings))
    hyperparameters = {
        "model.alpha": refitted.metrics["alpha"],
        "model.threshold": refitted.model.threshold,
    }
    expected = train_model(frame, settings | NO_HOLDOUT_SETTINGS | hyperparameters)

    predictions = refitted.model.predict(frame)
    pd.testing.assert_frame_equal(predictions, expected.model.predict(frame))
    assert not predictions.equals(refitted.evaluated_model.predict(frame))
    coefficients = compute_coefficients(refitted).table
    expected_coefficients = compute_coefficients(expected).table
    np.testing.assert_allclose(coefficients.coefficient, expected_coefficients.coefficient)
    assert (coefficients.fold_min <= coefficients.fold_max).all()
    verify_against_fit(refitted.model, refitted.final_fit)


def test_refit_keeps_the_coefficient_ranges_over_folds():
    best_model = train_model(make_customers(), NEWTON_SETTINGS)
    columns = ["fold_min", "fold_max"]
    expected_ranges = compute_coefficients(best_model).table[columns]
    refitted_ranges = compute_coefficients(refit_locally(best_model)).table[columns]
    np.testing.assert_allclose(refitted_ranges, expected_ranges)


def test_refit_after_a_time_split_includes_the_latest_rows():
    frame = make_customers(3000).assign(day=np.arange(3000) // 10)
    frame.loc[2400:, "plan"] = np.where(frame.y[2400:] == "yes", "new", "newer")
    refitted = refit_locally(train_model(frame, NEWTON_SETTINGS | {"split.time": "day"}))
    refitted_loss = compute_log_loss(refitted.model, frame[2400:])
    evaluated_loss = compute_log_loss(refitted.evaluated_model, frame[2400:])
    assert refitted_loss < evaluated_loss / 2


def test_refit_excludes_a_holdout_validation_set():
    settings = NEWTON_SETTINGS | {"split.folds": 0, "split.validation": 0.25}
    refitted = refit_locally(train_model(make_customers(), settings))
    split = refitted.trial.data.split
    expected_indices = {*split.non_test_indices[: split.training_row_count], *split.test_indices}
    assert set(refitted.final_fit.training_indices) == expected_indices
    assert len(refitted.final_fit.training_indices) == 300

    without_test_rows = train_model(make_customers(), settings | {"split.test": 0.0})
    assert not refit_locally(without_test_rows).is_refitted


def test_failed_refit_keeps_the_evaluated_model_and_adds_a_finding():
    def fail_trials(trials):
        for trial in trials:
            yield TrialEnded(trial, TrialFailure("Diverged.", is_permanent=True))

    best_model = train_model(make_customers(), NEWTON_SETTINGS)
    result = refit_best_model(best_model, fail_trials, lambda: None)
    assert not result.is_refitted
    assert result.findings[-1].kind is FindingKind.FAILED_REFIT
    assert result.model.effects is best_model.evaluated_model.effects


def test_registered_version_has_the_evaluated_and_the_refitted_model(cli_runner):
    frame = make_customers()
    stdout = cli_runner("train", save_csv(frame), "dataset.target=y").stdout
    (run,) = cli_runner.list_runs()
    row_numbers = pd.read_csv(cli_runner.download_artifact(run, "predictions.csv")).row
    with locate_model("table-y", print) as location:
        evaluated_model = load_evaluated_model(location.directory)
    test_loss = compute_log_loss(evaluated_model, frame.iloc[row_numbers - 1])
    assert test_loss == pytest.approx(run.data.metrics["test_loss"])

    refitted_model = logitlab.load("table-y")
    assert compute_log_loss(refitted_model, frame) == pytest.approx(run.data.metrics["refit_loss"])
    assert list(cli_runner.get_metric_history(run, "refit_accuracy")) == list(range(0, 3001, 300))
    coefficients = pd.read_csv(cli_runner.download_artifact(run, "coefficients.csv")).coefficient
    assert coefficients[1] == pytest.approx(refitted_model.effects[0].coefficients[0, 0])

    report_html = Path(re.search("Report: +(.*)", stdout)[1]).read_text()
    for text in (stdout, report_html):
        assert "on 320 rows" in text
        assert "refitted on 400 rows" in text
    result = cli_runner.train_model("table.csv", "dataset.target=y", "refit=false")
    assert "refitted" not in result.stdout


def test_model_that_fails_verification_is_not_registered(cli_runner, monkeypatch):
    original_build_effects = Design.build_effects

    def build_corrupted_effects(self, *arguments):
        intercept, (*effects, last_effect) = original_build_effects(self, *arguments)
        corrupted_effect = replace(last_effect, coefficients=last_effect.coefficients[::-1])
        return intercept, [*effects, corrupted_effect]

    monkeypatch.setattr(Design, "build_effects", build_corrupted_effects)
    path = save_csv(make_customers())
    result = cli_runner.train_model(path, "dataset.target=y", expected_exit_code=1)
    assert "log probabilities differ" in result.stderr
    assert cli_runner.list_runs()[0].info.status == "FAILED"
    assert not cli_runner.client.search_registered_models()


def test_verification_tolerates_only_float32_rounding_error():
    frame = pd.concat([make_nonlinear_data(20_000, seed) for seed in range(3)], ignore_index=True)
    frame = frame.assign(town=[f"t{index % 60}" for index in range(60_000)], income=frame.income**3)
    settings = NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | {"features.basis": "spline"}
    best_model = train_model(frame, settings)
    assert best_model.trial.data.design.dense_block_values.dtype == np.float32
    verify_against_fit(best_model.model, best_model.final_fit)
    shifted_model = replace(best_model.model, intercept=best_model.model.intercept + 0.003)
    with pytest.raises(ServiceError):
        verify_against_fit(shifted_model, best_model.final_fit)
