"""Shape functions, their odds contrasts, and feature importance."""

import re

import numpy as np
import pandas as pd
import pytest
from support import NEWTON_SETTINGS, SPLINE_SETTINGS, make_customers, train_model

from logitlab.explain.contributions import explain_predictions
from logitlab.report.verdict import describe_effect


@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (2, NEWTON_SETTINGS),
        (2, SPLINE_SETTINGS),
        (2, NEWTON_SETTINGS | {"dataset.positive": "no"}),
        (3, NEWTON_SETTINGS),
        (3, SPLINE_SETTINGS),
    ],
)
def test_contrast_equals_the_predicted_odds_ratio(class_count, settings):
    frame = make_customers(800, class_count=class_count)
    frame["flag"] = (frame.age > 50).astype(int)
    frame.loc[(frame.index % 6 == 0) & (frame.y == frame.y[0]), "income"] = np.nan
    importance = train_model(frame, settings).compute_importance()
    assert {"age", "income", "plan"} <= importance.shape_functions.keys()
    for name, shape in importance.shape_functions.items():
        contrast = shape.contrast
        if not contrast:
            continue
        value_names = [contrast.higher_odds_value, contrast.lower_odds_value]
        raw_values = [None if value == "(missing)" else value for value in value_names]
        rows = frame.iloc[[1, 1]].assign(**{name: raw_values})
        probabilities = importance.model.predict(rows, {}).iloc[:, 1:].to_numpy()
        reference_index = contrast.reference_class_index
        if reference_index is None:
            reference_index = 1 - contrast.class_index
        odds = probabilities[:, contrast.class_index] / probabilities[:, reference_index]
        assert odds[0] / odds[1] == pytest.approx(contrast.odds_ratio)


def test_importance_and_contrasts_describe_typical_rows_despite_outliers():
    frame = make_customers(3000, noise_scale=0.5)
    frame.loc[:2, "income"] *= 30
    importance = train_model(frame, SPLINE_SETTINGS | {"split.test": 0.0}).compute_importance()
    names = [name for (name,) in importance.effect_keys]
    contributions = explain_predictions(importance.model, frame, "yes")[names]
    mean_deviations = (contributions - contributions.mean()).abs().mean()
    np.testing.assert_allclose(importance.importances, mean_deviations)
    assert importance.importances == sorted(importance.importances, reverse=True)

    income_shape = importance.shape_functions["income"]
    assert max(income_shape.curves[0].axis.knots) < frame.income[3:].max()
    lower_odds_income = float(income_shape.contrast.lower_odds_value)
    assert lower_odds_income == pytest.approx(frame.income.quantile(0.9), rel=0.01)

    description = describe_effect(importance.model, importance.shape_functions["plan"])
    assert description.startswith("plan=pro ")
    odds_ratio = float(re.search(r"\d+(\.\d+)?", description).group())
    assert odds_ratio == pytest.approx(np.exp(2), rel=0.3)


@pytest.mark.parametrize("settings", [NEWTON_SETTINGS, SPLINE_SETTINGS])
def test_date_has_separate_curves_for_its_trend_and_its_weekly_cycle(settings):
    rng = np.random.default_rng(0)
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 4000), "D"))
    logits = 2 * (days.dt.day_of_week == 5) + days.dt.day_of_year / 300 - 1
    frame = pd.DataFrame({"day": days, "y": logits + rng.logistic(size=4000) > 0})
    shape = train_model(frame, settings).compute_importance().shape_functions["day"]
    trend, week = shape.curves
    assert trend.contributions[1, -1] - trend.contributions[1, 0] == pytest.approx(1, abs=0.35)
    assert week.axis.cycle == "week"
    assert week.contributions[1].argmax() == 5
    assert shape.contrast.higher_odds_value == "Sat"


@pytest.mark.parametrize("class_count", [2, 3])
def test_main_effect_in_a_linear_interaction_is_taken_at_the_other_columns_mean(class_count):
    frame = make_customers(3000, class_count=class_count)
    frame["age"] += 1000
    settings = NEWTON_SETTINGS | {"model.alpha": 0.0, "split.folds": 0}
    additive = train_model(frame, settings).compute_importance()
    interactions = {"features.pairs": [["age", "plan"], ["age", "income"]]}
    best_model = train_model(frame, settings | interactions)
    importance = best_model.compute_importance()
    pd.testing.assert_frame_equal(importance.model.predict(frame), best_model.model.predict(frame))
    assert importance.effect_keys[:3] == additive.effect_keys
    for name, additive_shape in additive.shape_functions.items():
        odds_ratio = importance.shape_functions[name].contrast.odds_ratio
        assert odds_ratio == pytest.approx(additive_shape.contrast.odds_ratio, rel=0.2)
