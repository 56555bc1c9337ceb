"""Outliers, sentinel values, and predictions outside the training range."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from generators import draw_labels, make_independent_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import log_loss
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    make_customers,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.analysis.findings import FindingKind
from logitlab.data.outliers import compute_outlier_profile
from logitlab.explain.contributions import explain_predictions
from logitlab.workflows.unpack import compute_coefficients, verify_against_fit

TRAINING_FRAME = make_customers(2000)
TEST_FRAME = make_customers(5000, seed=1)
FIXED_SPLINE_SETTINGS = NEWTON_SETTINGS | {"features.basis": "spline"}
UNPENALIZED_SETTINGS = NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | {"model.alpha": 0.0}
SETTINGS_BY_NAME = {"default": {}, "newton": NEWTON_SETTINGS, "spline": FIXED_SPLINE_SETTINGS}


def inject_age(age, row_indices):
    frame = TRAINING_FRAME.copy()
    frame.loc[row_indices, "age"] = age
    return frame


@cache
def compute_clean_losses(settings_name):
    """Return the test and validation loss of a model trained without outliers."""
    best_model = refit_locally(train_model(TRAINING_FRAME, SETTINGS_BY_NAME[settings_name]))
    return compute_log_loss(best_model.model, TEST_FRAME), best_model.metrics["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("settings_name", SETTINGS_BY_NAME)
@pytest.mark.parametrize(
    ("age", "row_indices"), [(99999, [11]), (-999, list(range(11, 2000, 20))), (420, [11, 12])]
)
def test_outliers_barely_increase_the_loss_and_are_reported(age, row_indices, settings_name):
    clean_test_loss, clean_validation_loss = compute_clean_losses(settings_name)
    frame = inject_age(age, row_indices)
    best_model = refit_locally(train_model(frame, SETTINGS_BY_NAME[settings_name]))
    assert compute_log_loss(best_model.model, TEST_FRAME) < 1.02 * clean_test_loss
    assert best_model.metrics["val_loss"] < 1.05 * clean_validation_loss

    finding = best_model.findings[0]
    assert finding.kind in (FindingKind.OUTLIERS, FindingKind.SENTINEL_VALUES)
    assert "age (" in finding.message
    assert " 12" in finding.message  # the first row number, counted from 1
    assert str(age) not in finding.message
    verify_against_fit(best_model.model, best_model.final_fit)


@given(st.integers(0, 10**6), st.sampled_from([200, 5000]))
def test_long_tails_counts_and_clusters_are_not_outliers(seed, row_count):
    rng = np.random.default_rng(seed)
    columns = (
        rng.normal(size=row_count),
        rng.lognormal(10, 1, row_count),
        rng.exponential(500, row_count) * (rng.random(row_count) < 0.2),
        rng.poisson(0.5, row_count).astype(float),
        rng.normal(size=row_count) + 1000 * (rng.random(row_count) < 0.3),
    )
    for values in columns:
        profile = compute_outlier_profile(values)
        assert not profile.is_outlier(values).any()
        assert profile.clip_bounds[0] <= values.min() <= values.max() <= profile.clip_bounds[1]


def make_payments(row_count, seed):
    """Return a frame and the log loss of its true probabilities.

    The logit is linear in typical amounts, and is 4 for very high, -4 for missing and 1 for very
    low ones.
    """
    rng = np.random.default_rng(seed)
    segments = rng.choice(4, row_count, p=[0.85, 0.03, 0.1, 0.02])
    typical = rng.normal(50, 15, row_count)
    high = rng.uniform(2000, 9000, row_count)
    low = -rng.uniform(900, 999, row_count)
    amounts = np.choose(segments, [typical, high, np.nan, low]).round(2)
    logits = np.choose(segments, [(typical - 65) / 10, 4, -4, 1])
    labels = draw_labels(rng, logits)
    frame = make_independent_rows(row_count, seed, 2).assign(amount=amounts, y=labels)
    return frame, log_loss(labels, expit(logits))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, NEWTON_SETTINGS, SPLINE_SETTINGS])
def test_high_low_and_missing_clusters_get_separate_effects(settings):
    test_frame, optimal_loss = make_payments(8000, 100)
    rows = test_frame[:3].assign(x0=0, x1=0, amount=[5000, -950, np.nan])
    for seed in range(3):
        frame, _ = make_payments(4000, seed)
        best_model = refit_locally(train_model(frame, settings))
        high, low, missing = best_model.model.predict(rows, {}).p_1
        assert high > 0.85 > low > 0.5 > 0.1 > missing
        assert compute_log_loss(best_model.model, test_frame) < 1.03 * optimal_loss
        assert FindingKind.OUTLIERS not in [finding.kind for finding in best_model.findings]
        verify_against_fit(best_model.model, best_model.final_fit)


@pytest.mark.parametrize("settings", [NEWTON_SETTINGS, SPLINE_SETTINGS])
def test_one_outlier_in_a_small_table_barely_increases_the_loss(settings):
    def compute_test_loss(frame):
        model = train_model(frame, settings | {"split.test": 0.0}).model
        return compute_log_loss(model, TEST_FRAME)

    clean_losses = []
    outlier_losses = []
    for seed in range(10, 15):
        frame = make_customers(300, seed)
        clean_losses.append(compute_test_loss(frame))
        ages = frame.age.mask(frame.index == frame.age.idxmin(), 99999)
        outlier_losses.append(compute_test_loss(frame.assign(age=ages)))
    assert np.mean(outlier_losses) < 1.02 * np.mean(clean_losses)


@pytest.mark.parametrize("settings", [NEWTON_SETTINGS, SPLINE_SETTINGS])
@pytest.mark.parametrize(
    "frame", [TRAINING_FRAME, inject_age(99999, [11])], ids=["clean", "with an outlier"]
)
def test_out_of_range_values_are_clipped_at_any_magnitude(frame, settings):
    ages = [-1e300, -999, 0, 70, 200, 1500, 99999, 1e300]
    rows = pd.DataFrame({"age": ages, "income": 25000, "plan": "basic"})
    probabilities = train_model(frame, settings).model.predict(rows, {}).p_yes
    assert probabilities[0] == probabilities[1] <= probabilities[2] < 0.1
    assert 0.8 < probabilities[4] < 0.9995
    assert (probabilities[5:] == probabilities[4]).all()


def test_outlier_does_not_extend_the_axis_of_the_shape_function():
    frame = inject_age(99999, [3])[:150]
    best_model = train_model(frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS)
    (curve,) = best_model.compute_importance().shape_functions["age"].curves
    assert max(curve.axis.knots) < 100


def test_out_of_range_value_logs_a_notice_and_fails_a_strict_prediction(cli_runner, caplog):
    trained = logitlab.train(TRAINING_FRAME, "y", {"optimizer": "newton", "report": False})
    rows = TEST_FRAME.assign(age=TEST_FRAME.age.mask(TEST_FRAME.index == 9, 1500))
    trained.predict(rows)
    assert "'age'" in caplog.text
    assert "range" in caplog.text
    assert "range" in cli_runner("predict", "table-y", save_csv(rows)).stderr
    strict_result = cli_runner("predict", "table-y", "table.csv", "--strict", expected_exit_code=2)
    assert "'age'" in strict_result.stderr

    cli_runner("predict", "table-y", save_csv(TEST_FRAME), "--strict")
    caplog.clear()
    trained.predict(TEST_FRAME)
    assert not caplog.text


def test_unpenalized_fit_does_not_clip_outliers():
    frame = inject_age(999, [11])[["age", "y"]]
    best_model = train_model(frame, UNPENALIZED_SETTINGS)
    reference = sm.Logit(frame.y == "yes", sm.add_constant(frame.age)).fit(disp=False)
    probabilities = best_model.model.predict(frame).p_yes
    np.testing.assert_allclose(probabilities, reference.predict(), atol=1e-6)
    assert best_model.findings[0].kind is FindingKind.OUTLIERS
    assert "dataset.missing" in best_model.findings[0].message  # the remedy when nothing is clipped


def make_sentinel_data():
    """Return rows where an age of -7 predicts yes and -8 no, which no linear term can fit."""
    frame = TRAINING_FRAME.copy()
    uniform = np.random.default_rng(3).random(2000)
    is_positive = frame.y == "yes"
    frame.loc[uniform < np.where(is_positive, 0.15, 0.02), "age"] = -7
    frame.loc[uniform > np.where(is_positive, 0.98, 0.85), "age"] = -8
    frame.loc[::19, "age"] = np.nan
    return frame


def test_sentinel_coefficients_match_indicator_terms_in_statsmodels():
    frame = make_sentinel_data()[["age", "y"]]
    best_model = train_model(frame, UNPENALIZED_SETTINGS | {"dataset.missing": [-7, -8, -9]})
    coefficients = compute_coefficients(best_model).table
    assert coefficients.term.tolist() == ["intercept", "age", "age=-7", "age=-8", "age=(missing)"]

    valid_ages = frame.age.where(frame.age > -7)
    imputed_ages = valid_ages.fillna(valid_ages.mean())
    terms = np.c_[imputed_ages, frame.age == -7, frame.age == -8, frame.age.isna()]
    reference = sm.Logit(frame.y == "yes", sm.add_constant(terms)).fit(disp=False)
    np.testing.assert_allclose(
        coefficients[["coefficient", "std_error"]].T, [reference.params, reference.bse], rtol=1e-4
    )


def predict_out_of_fold(best_model, frame):
    """Return each row's P(yes) from the runtime model of the fold that held it out."""
    design = best_model.trial.data.design
    non_test_indices = best_model.trial.data.split.non_test_indices
    predictions = []
    for fold_index in range(5):
        fit_index = fold_index + 1  # fit 0 is the full fit
        coefficients = best_model.fit_result.coefficients[fit_index]
        intercept, effects = design.build_effects(coefficients, fit_index)
        model = replace(best_model.model, intercept=intercept, effects=effects)
        validation_indices = non_test_indices[design.get_partition_slice(fold_index)]
        predictions.append(model.predict(frame.iloc[validation_indices], {}))
    return pd.concat(predictions).sort_index().p_yes


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"optimizer.steps": 50}, NEWTON_SETTINGS, FIXED_SPLINE_SETTINGS]
)
@pytest.mark.parametrize("weight_settings", [{}, {"dataset.weight": "n", "model.name": "softmax"}])
def test_runtime_reproduces_the_validation_loss_with_sentinel_values(settings, weight_settings):
    towns = [f"t{index % 70}" for index in range(2000)]
    frame = make_sentinel_data().assign(n=1 + np.arange(2000) % 3, town=towns)
    sentinel_settings = {"dataset.missing": [-7, -8, -9], "split.test": 0.0}
    best_model = train_model(frame, settings | weight_settings | sentinel_settings)
    sample_weight = frame.n if weight_settings else None
    loss = log_loss(frame.y, predict_out_of_fold(best_model, frame), sample_weight=sample_weight)
    assert loss == pytest.approx(best_model.metrics["val_loss"])

    # -9 does not occur in training, so it is a missing value.
    rows = frame.loc[[0, 0]].assign(age=[-9, np.nan])
    notices = {}
    assert best_model.model.predict(rows, notices).p_yes.nunique() == 1
    assert not notices

    contributions = explain_predictions(best_model.model, frame)
    probabilities = best_model.model.predict(frame).iloc[:, 1:].max(axis=1)
    log_odds = np.log(probabilities / (1 - probabilities))
    np.testing.assert_allclose(contributions.sum(axis=1), log_odds, atol=1e-8)


def test_strings_and_dates_can_be_sentinel_values(cli_runner):
    frame = make_sentinel_data().astype({"age": object})
    frame = frame.replace({"age": {-7: "Refused", -8: "n.d."}})
    dates = pd.date_range("2020-01-01", periods=2000).strftime("%Y-%m-%d")
    frame["ended"] = np.where(frame.index % 4, dates, "9999-12-31")
    override = "dataset.missing=[refused, n.d., 9999-12-31]"
    result = cli_runner.train_model(save_csv(frame), "dataset.target=y", override)
    assert "Column 'age'" not in result.stdout + result.stderr  # no note on unparsable values

    path = cli_runner.download_artifact(cli_runner.list_runs()[0], "coefficients.csv")
    coefficients = pd.read_csv(path, index_col="term").coefficient
    assert coefficients["age=refused"] > 1 > -1 > coefficients["age=n.d."]
    assert "ended=9999-12-31" in coefficients.index
    assert "Column" not in cli_runner("predict", "table-y", "table.csv", "--strict").stderr


def make_step_change_data(row_count=3000):
    """Return rows from 90 days, with a slightly higher positive rate in the last 30."""
    rng = np.random.default_rng(0)
    days = rng.integers(0, 90, row_count)
    covariate = rng.normal(size=row_count)
    labels = covariate - 0.8 + 0.5 * (days >= 60) + rng.logistic(size=row_count) > 0
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"when": dates, "x": covariate, "y": labels})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, NEWTON_SETTINGS | {"model.alpha": 0.0}, FIXED_SPLINE_SETTINGS]
)
def test_date_trend_is_constant_outside_the_training_range(settings):
    frame = make_step_change_data()
    model = refit_locally(train_model(frame, settings)).model
    notices = {}

    def predict_shifted(week_count):
        shifted_frame = frame.assign(when=frame.when + pd.Timedelta(weeks=week_count))
        return model.predict(shifted_frame, notices).p_True

    past = predict_shifted(-500)
    near_future = predict_shifted(13)
    far_future = predict_shifted(1560)
    np.testing.assert_allclose(near_future, far_future, atol=1e-9)
    final_rate = frame.y[frame.when >= "2024-03-01"].mean()
    assert far_future.mean() == pytest.approx(final_rate, abs=0.04)
    assert 0.25 < past.mean() < far_future.mean()
    assert not notices


def test_time_series_fold_matches_a_model_trained_on_its_rows_alone():
    frame = make_step_change_data()
    frame["when"] = frame.when.where(frame.index % 9 > 0)
    frame["t"] = frame.when.fillna(frame.when.shift(-1)).ffill()
    settings = NEWTON_SETTINGS | {"split.time": "t", "split.test": 0.0}
    best_model = train_model(frame, settings)

    design = best_model.trial.data.design
    non_test_indices = best_model.trial.data.split.non_test_indices
    training_rows = frame.iloc[non_test_indices[design.training_row_mask[2]]]
    validation_rows = frame.iloc[non_test_indices[design.get_partition_slice(2)]]
    reference_model = train_model(training_rows, settings | NO_HOLDOUT_SETTINGS).fitted_model
    expected = pytest.approx(best_model.fit_result.fold_metric_values[1], abs=1e-6)
    assert compute_log_loss(reference_model, validation_rows) == expected
