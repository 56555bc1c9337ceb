"""Knot selection, and splines of hinge terms under a single penalty."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    fit_best_model,
    make_nonlinear_data,
    prepare_trials,
    train_model,
)

from logitlab.design.hinges import HINGE_VARIANCE
from logitlab.design.knots import select_knots

HINGE_SETTINGS = NEWTON_SETTINGS | {"features.basis": "spline"}
TOWNS = [f"t{index % 70}" for index in range(900)]  # enough levels for a `CategoricalBlock`


def test_knots_adapt_to_zero_inflated_heavy_tailed_and_discrete_columns():
    rng = np.random.default_rng(0)
    zero_inflated = rng.lognormal(8, 1, 5000) * (rng.random(5000) < 0.06)
    assert (select_knots(zero_inflated, np.ones(5000), 8) > 0).sum() >= 7

    heavy_tailed = rng.pareto(0.7, 5000)
    segment_sizes, _ = np.histogram(heavy_tailed, select_knots(heavy_tailed, np.ones(5000), 8))
    assert segment_sizes[-1] <= 60

    discrete = rng.integers(1, 4, 500).astype(float)
    assert select_knots(discrete, np.ones(500), 8).tolist() == [1, 2, 3]


def test_spline_matches_ridge_regression_on_its_explicit_basis():
    frame = make_nonlinear_data(600).drop(columns="plan")
    best_model = train_model(frame, HINGE_SETTINGS | NO_HOLDOUT_SETTINGS | {"model.alpha": 0.003})
    terms = []
    for feature in best_model.model.features:
        values = frame[feature.name].to_numpy()[:, None]
        knots = np.array(feature.knots)
        hinges = np.clip((values - knots[:-1]) / np.diff(knots), 0, 1)
        terms += [values / values.std(), hinges * np.sqrt(HINGE_VARIANCE / hinges.shape[1])]
    basis = np.hstack(terms)
    reference = LogisticRegression(alpha=0.003 * 600, solver="newton-cholesky", tol=1e-10)
    expected = reference.fit(basis, frame.y).predict_proba(basis)[:, 1]
    np.testing.assert_allclose(best_model.model.predict(frame).p_True, expected, atol=1e-5)
    assert len(best_model.trial.data.design.dense_block_values) == 3  # no hinge is stored


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer.name": "adam", "features.scale": False},
        {"model.l1_ratio": 1.0, "model.name": "softmax"},
    ],
)
def test_served_spline_has_the_reported_training_loss(settings):
    frame = make_nonlinear_data(900).assign(town=TOWNS, flag=np.arange(900) % 2)
    frame.loc[::9, "age"] = np.nan
    best_model = train_model(frame, HINGE_SETTINGS | NO_HOLDOUT_SETTINGS | settings)
    served_loss = log_loss(frame.y, best_model.model.predict(frame).p_True)
    assert served_loss == pytest.approx(best_model.metrics["loss"], abs=1e-9)


def test_spline_fits_a_nonlinearity_and_is_constant_beyond_the_training_range():
    frame = make_nonlinear_data(1500)
    linear = train_model(frame, NEWTON_SETTINGS)
    spline = train_model(frame, HINGE_SETTINGS)
    assert spline.metrics["test_loss"] < linear.metrics["test_loss"] - 0.1
    knots = spline.model.features[0].knots
    assert set(knots) <= set(frame.age.iloc[spline.trial.data.split.non_test_indices])
    pd.testing.assert_frame_equal(
        spline.model.predict(frame.assign(age=knots[-1])),
        spline.model.predict(frame.assign(age=1e9)),
    )


def test_spline_trial_is_unaffected_by_a_linear_trial_in_the_same_plan():
    """Hinges shift the terms of a `CategoricalBlock`, so the designs cannot share that block."""
    frame = make_nonlinear_data(900).assign(town=TOWNS)
    _, spline_trial = prepare_trials(frame, NEWTON_SETTINGS, HINGE_SETTINGS)
    metrics = fit_best_model([spline_trial]).metrics
    expected = train_model(frame, HINGE_SETTINGS).metrics
    assert metrics["val_loss"] == expected["val_loss"]
    assert metrics["test_loss"] == expected["test_loss"]


def test_sample_weights_give_the_same_knots_as_repeated_rows():
    frame = make_nonlinear_data(300)
    frame["n"] = np.where(frame.age > 50, 9, frame.index % 2)
    repeated_frame = frame.loc[frame.index.repeat(frame.n)].drop(columns="n")
    settings = HINGE_SETTINGS | NO_HOLDOUT_SETTINGS
    weighted = train_model(frame, settings | {"dataset.weight": "n"})
    repeated = train_model(repeated_frame, settings)
    assert weighted.model.features[0].knots == repeated.model.features[0].knots
    assert weighted.metrics["loss"] == pytest.approx(repeated.metrics["loss"])
