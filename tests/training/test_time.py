"""Extrapolation of a date's trend, forward validation, and intervals between two dates."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generators import START_DATE, make_appointments, make_dated_rows, make_panel, split_at_day
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    prepare_trial_data,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.analysis.findings import FindingKind
from logitlab.promotion.constraints import find_monotonic_violations
from logitlab.workflows.unpack import verify_against_fit

DAYS = np.arange(420)
STEP_LOG_ODDS = np.where(DAYS >= 270, 0.5, -1.0)


def make_mean_reverting_rows(seed):
    """Return the rows of 360 days and of the next 60, whose daily log odds are an AR(1) process."""
    shocks = np.random.default_rng(seed).normal(0, 0.5, len(DAYS))
    daily_log_odds = lfilter([1], [1, -0.95], shocks)
    return split_at_day(make_dated_rows(daily_log_odds, 5000, seed), 360)


def train_and_refit(frame, settings):
    return refit_locally(train_model(frame, settings))


def split_at_cutoff(frame, best_model):
    """Return the non-test rows up to the cutoff of forward validation, and the rows after it."""
    is_later = frame.sold > best_model.forward_validation.cutoff_date
    test_indices = best_model.trial.data.split.test_indices
    return frame[~is_later].drop(test_indices, errors="ignore"), frame[is_later]


def list_interval_columns(frame, settings=None):
    features = prepare_trial_data(frame, settings).table.features
    return [tuple(feature.interval_columns) for feature in features if feature.interval_columns]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [NEWTON_SETTINGS, SPLINE_SETTINGS])
def test_transient_trend_barely_increases_the_loss_on_later_rows(settings):
    for seed in range(4):
        frame, later_rows = make_mean_reverting_rows(seed)
        with_date = train_and_refit(frame, settings).model
        without_date = train_and_refit(frame.drop(columns="sold"), settings).model
        loss = compute_log_loss(with_date, later_rows)
        assert loss < 1.03 * compute_log_loss(without_date, later_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        NEWTON_SETTINGS,
        SPLINE_SETTINGS,
        SPLINE_SETTINGS | {"model.name": "softmax"},
        NEWTON_SETTINGS | {"dataset.weight": "n"},
    ],
)
def test_persistent_step_is_extrapolated(settings):
    for seed in range(3):
        all_rows = make_dated_rows(STEP_LOG_ODDS, 6000, seed).assign(n=2)
        frame, later_rows = split_at_day(all_rows, 360)
        model = train_and_refit(frame, settings).model
        predicted_rate = model.predict(later_rows, {}).p_1.mean()
        assert predicted_rate == pytest.approx(later_rows.y.mean(), abs=0.06)


@pytest.mark.parametrize("model_name", ["softmax", "logistic"])
def test_persistent_step_is_extrapolated_with_three_classes(model_name):
    all_rows = make_dated_rows(STEP_LOG_ODDS, 6000, 0)
    all_rows["y"] = all_rows.y.where(all_rows.index % 4 > 0, 2)
    frame, later_rows = split_at_day(all_rows, 360)
    model = train_and_refit(frame, SPLINE_SETTINGS | {"model.name": model_name}).model
    predicted_rates = model.predict(later_rows, {}).iloc[:, 1:].mean()
    observed_rates = np.bincount(later_rows.y) / len(later_rows)
    np.testing.assert_allclose(predicted_rates, observed_rates, atol=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        NEWTON_SETTINGS | {"features.pairs": [["sold", "x"]]},
        SPLINE_SETTINGS | {"features.pairs": [["sold", "x"]], "features.monotone": {"x": "up"}},
        SPLINE_SETTINGS
        | {"model.class_weight": "balanced", "split.folds": 0, "split.validation": 0.2},
    ],
)
def test_extrapolation_changes_no_prediction_within_the_training_dates(settings):
    frame, _ = make_mean_reverting_rows(0)
    frame = frame.assign(sold=frame.sold.where(frame.index % 10 > 0))
    frame.loc[frame.index[1], "sold"] = pd.Timestamp("2203-01-01")  # an outlier
    best_model = train_and_refit(frame, settings)
    verify_against_fit(best_model.model, best_model.final_fit)

    is_late = frame.sold > START_DATE + pd.Timedelta(days=355)
    rows = frame[~is_late]
    expected = best_model.fitted_model.predict(rows, {})
    pd.testing.assert_frame_equal(best_model.model.predict(rows, {}), expected, atol=1e-9)
    directions = settings.get("features.monotone", {})
    assert not find_monotonic_violations(best_model.model, directions, 1)


def test_repeated_yearly_cycle_is_extrapolated():
    daily_log_odds = 1.5 * np.sin(np.arange(1000) * 2 * np.pi / 365)
    frame, later_rows = split_at_day(make_dated_rows(daily_log_odds, 6000, 0), 800)
    with_date = train_model(frame, SPLINE_SETTINGS).model
    without_date = train_model(frame.drop(columns="sold"), SPLINE_SETTINGS).model
    loss = compute_log_loss(with_date, later_rows)
    assert loss < 0.95 * compute_log_loss(without_date, later_rows)


def test_forward_loss_equals_that_of_a_fit_on_the_earlier_rows():
    frame = make_dated_rows(DAYS / 100 - 2, 3000, 0)
    best_model = train_and_refit(frame, NEWTON_SETTINGS)
    earlier_rows, later_rows = split_at_cutoff(frame, best_model)
    assert len(later_rows) / len(frame) == pytest.approx(0.2, abs=0.01)
    earlier_model = train_model(earlier_rows, NEWTON_SETTINGS | {"split.test": 0.0}).model
    expected_loss = compute_log_loss(earlier_model, later_rows)
    assert best_model.metrics["forward_loss"] == pytest.approx(expected_loss, rel=1e-4)


def test_forward_validation_excludes_the_entities_of_earlier_rows():
    frame = make_panel(500, 6, 0)
    days = np.random.default_rng(0).integers(0, 300, 3000)
    is_late_odd_day = (days > 200) & (days % 2 == 1)
    frame = frame.assign(
        sold=START_DATE + pd.to_timedelta(days, "D"), y=frame.y | is_late_odd_day.astype(int)
    )
    best_model = train_and_refit(frame, NEWTON_SETTINGS)
    earlier_rows, later_rows = split_at_cutoff(frame, best_model)
    is_new_entity = ~later_rows.wearer.isin(earlier_rows.wearer)
    assert best_model.forward_validation.row_count == is_new_entity.sum()


def test_forward_validation_is_skipped_without_a_trend():
    frame = make_dated_rows(np.zeros(len(DAYS)), 2000, 0)
    assert train_and_refit(frame, SPLINE_SETTINGS).forward_validation is None


def test_forward_validation_is_skipped_with_a_time_split():
    frame = make_dated_rows(STEP_LOG_ODDS, 2000, 0).assign(day=lambda rows: rows.sold)
    best_model = train_and_refit(frame, NEWTON_SETTINGS | {"split.time": "day"})
    assert best_model.forward_validation is None


def test_class_that_appears_only_after_the_cutoff_gives_a_finding():
    frame = make_dated_rows(STEP_LOG_ODDS, 2000, 0)
    frame.loc[frame.sold > START_DATE + pd.Timedelta(days=390), "y"] = 2
    findings = train_and_refit(frame, NEWTON_SETTINGS).findings
    assert FindingKind.NO_FORWARD_VALIDATION in [finding.kind for finding in findings]


def test_forward_loss_is_in_the_terminal_the_run_and_the_report(cli_runner):
    path = save_csv(make_dated_rows(STEP_LOG_ODDS, 2000, 0))
    stdout = cli_runner("train", path, "dataset.target=y", "optimizer=newton").stdout
    (run,) = cli_runner.list_runs()
    report_html = Path(cli_runner.download_artifact(run, "report.html")).read_text()
    pattern = rf"later rows.* {run.data.metrics['forward_loss']:.3f}\b"
    assert re.search(pattern, stdout)
    assert re.search(pattern, report_html)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, INTERACTION_SETTINGS])
def test_interval_effect_generalizes_to_later_dates(settings):
    for seed in range(3):
        model = train_and_refit(make_appointments(1000, seed), settings).model
        later_rows = make_appointments(2000, seed + 100, first_day=220, day_count=30)
        oracle_auc = roc_auc_score(later_rows.y, (later_rows.due - later_rows.booked).dt.days)
        assert roc_auc_score(later_rows.y, model.predict(later_rows, {}).p_1) > oracle_auc - 0.02


def test_interval_is_added_only_if_it_is_informative():
    frame = make_appointments(300, 0)
    assert list_interval_columns(frame) == [("booked", "due")]
    assert list_interval_columns(frame[frame.columns[::-1]]) == [("booked", "due")]
    assert not list_interval_columns(frame, {"model.alpha": 0.0})
    assert not list_interval_columns(frame, {"dataset.drop": ["due"]})
    assert not list_interval_columns(frame.assign(due=frame.booked + pd.Timedelta(days=7)))
    assert not list_interval_columns(frame.assign(wait=(frame.due - frame.booked).dt.days))


@pytest.mark.slow
def test_every_entry_point_computes_the_interval_from_the_dates(cli_runner):
    import mlflow

    frame = make_appointments(2000, 0)
    frame.loc[::7, "due"] = pd.NaT
    path = save_csv(frame, date_format="%d.%m.%Y")
    train_arguments = (path, "dataset.target=y", "registry.name=m")
    cli_runner("train", *train_arguments, "optimizer=newton")
    expected = logitlab.load("m").predict(frame).p_1

    explained = cli_runner("predict", "m", path, "--explain", "--strict").stdout_frame
    np.testing.assert_allclose(explained.p_1, expected)
    assert explained.reason_1.mode()[0] == "days from booked to due"
    headerless_path = save_csv(frame, "headerless.csv", header=False)
    headerless = cli_runner("predict", "m", headerless_path).stdout_frame
    np.testing.assert_allclose(headerless.p_1, expected)

    cli_runner("export", "m", "exported")
    inputs = json.loads(Path("exported/schema.json").read_text())["inputs"]
    assert [column["name"] for column in inputs] == ["booked", "due", "x"]
    served = mlflow.pyfunc.load_model("exported").predict(pd.read_csv(path).drop(columns="y"))
    np.testing.assert_allclose(served.p_1, expected)

    later_rows = make_appointments(300, 1, first_day=200)
    evaluation = logitlab.evaluate("m", later_rows, by="due", output="report.html")
    assert evaluation["models"][0]["scores"]
    assert "without due" in cli_runner.train_model(*train_arguments, "dataset.drop=[due]").stdout
