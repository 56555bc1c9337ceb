"""Interactions under a fixed penalty, and monotonicity constraints under any penalty."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    get_interaction_names,
    make_interaction_data,
    refit_locally,
    train_model,
)

from logitlab.errors import UserError
from logitlab.workflows.unpack import compute_coefficients

# For a fixed penalty and listed interactions, cross-validation has no effect on the model.
NO_FOLDS_SETTINGS = {"split.folds": 0}


def convert_term_name(statsmodels_name):
    """Return logitlab's name for a statsmodels term."""
    return statsmodels_name.replace("[T.", "=").replace("]", "").replace("Intercept", "intercept")


@pytest.mark.parametrize("should_scale", [True, False])
@pytest.mark.parametrize("class_count", [2, 3])
def test_listed_linear_interactions_match_statsmodels(class_count, should_scale):
    frame, _ = make_interaction_data(1500, 0, class_count)
    frame = frame.assign(a=40 + 10 * frame.a, b=frame.b + 3)
    settings = {
        "features.pairs": [["a", "b"], ["b", "plan"], ["plan", "region"]],
        "features.scale": should_scale,
        "model.alpha": 0,
    }
    best_model = train_model(frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | settings)
    formula = "y ~ a*b + b*plan + plan*region + c + d"
    expected = smf.mnlogit(formula, frame).fit(disp=False, tol=1e-12)

    table = compute_coefficients(best_model).table.dropna(subset="std_error")
    term_names = [convert_term_name(name) for name in expected.params.index]
    for output_index, (_, class_table) in enumerate(table.groupby("class")):
        actual = class_table.set_index("term").loc[term_names]
        np.testing.assert_allclose(
            actual.coefficient, expected.params[output_index], rtol=1e-4, atol=1e-6
        )
        np.testing.assert_allclose(actual.std_error, expected.bse[output_index], rtol=1e-4)
    assert len(table) == expected.params.size

    extrapolated_rows = frame.head(20).assign(a=90.0, b=-2.0)
    probabilities = best_model.model.predict(extrapolated_rows, {}).iloc[:, 1:]
    np.testing.assert_allclose(probabilities, expected.predict(extrapolated_rows), atol=1e-5)


def test_listed_interaction_is_named_in_the_listed_order():
    frame, _ = make_interaction_data(300)
    settings = NEWTON_SETTINGS | NO_FOLDS_SETTINGS | {"features.pairs": [["plan", "a"]]}
    best_model = refit_locally(train_model(frame, settings))
    assert best_model.is_refitted
    assert {"plan=plus:a", "plan=pro:a"} <= set(compute_coefficients(best_model).table.term)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"features.basis": "spline"},
        NEWTON_SETTINGS | {"features.basis": "spline", "model.l1_ratio": 1.0},
        NEWTON_SETTINGS | {"model.alpha": "auto"},
    ],
    ids=["adam", "lasso", "linear path"],
)
def test_interaction_search_works_under_a_single_penalty(settings):
    def add_high_cardinality_column(frame):
        return frame.assign(shop=[f"s{index % 70}" for index in frame.index])

    frame = add_high_cardinality_column(make_interaction_data(2000)[0])
    best_model = refit_locally(train_model(frame, settings | {"features.pairs": "auto"}))
    assert best_model.is_refitted
    assert get_interaction_names(best_model.model) == {"a:b"}

    test_rows, bayes_loss = make_interaction_data(20_000, 9)
    loss = compute_log_loss(best_model.model, add_high_cardinality_column(test_rows))
    assert loss < bayes_loss + 0.05  # the excess is 0.14 without the interaction


MONOTONE_CASES = {
    "linear": NO_FOLDS_SETTINGS,
    "adam": {
        **NO_FOLDS_SETTINGS,
        "features.basis": "spline",
        "features.pairs": [["c", "plan"], ["a", "b"]],
    },
    "linear interactions": {
        **NEWTON_SETTINGS,
        **NO_FOLDS_SETTINGS,
        "features.pairs": [["a", "b"], ["a", "c"]],
    },
    "lasso": {
        **NEWTON_SETTINGS,
        **NO_FOLDS_SETTINGS,
        "features.basis": "spline",
        "model.l1_ratio": 1.0,
        "model.name": "softmax",
    },
    "splines": SPLINE_SETTINGS,
    "searched interactions": INTERACTION_SETTINGS | {"dataset.positive": "0"},
    "listed interactions": {
        **SPLINE_SETTINGS,
        "features.pairs": [["a", "c"], ["c", "plan"]],
        "model.name": "softmax",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MONOTONE_CASES)
def test_monotonicity_holds_for_every_row_and_beyond_the_training_range(case):
    """The true effects are not monotone, so the constraints are active."""

    def compute_interaction(rows):
        return 1.5 * rows.a * rows.b + rows.a * rows.c + rows.c * (rows.plan == "pro")

    frame, _ = make_interaction_data(1200, interaction=compute_interaction)
    frame = frame.assign(
        b=frame.b.mask(frame.index % 9 == 0), c=frame.c.mask(frame.index % 13 == 0)
    )
    settings = MONOTONE_CASES[case] | {"features.monotone": {"a": "up", "c": "down"}}
    model = refit_locally(train_model(frame, settings)).model

    values = np.r_[-1e9, -1e3, -30, np.linspace(-5, 5, 101), 30, 1e3, 1e9]
    base_rows = pd.concat([frame[:40], frame[:10].assign(plan="new"), frame[:10].assign(b=50.0)])
    row_count = len(base_rows)
    repeated_rows = base_rows.iloc[np.repeat(range(row_count), len(values))]
    for column, direction in [("a", 1), ("c", -1)]:
        varied_rows = repeated_rows.assign(**{column: np.tile(values, row_count)})
        log_probabilities = model.predict_log_probabilities(varied_rows, {})
        positive_index = model.positive_index
        log_odds = log_probabilities[positive_index] - log_probabilities[1 - positive_index]
        log_odds = log_odds.reshape(row_count, -1)
        tolerance = 1e-12 * (1 + np.abs(log_odds[:, 1:]))
        assert (direction * np.diff(log_odds) >= -tolerance).all()
    assert compute_log_loss(model, frame) < np.log(2)


def test_correct_monotonicity_constraint_keeps_the_interaction():
    def compute_interaction(rows):
        return 3 * (rows.a > 0) * (rows.b > 0) - 1

    frame, _ = make_interaction_data(2500, interaction=compute_interaction)
    test_rows, _ = make_interaction_data(20_000, 9, interaction=compute_interaction)
    unconstrained = train_model(frame, INTERACTION_SETTINGS | {"features.monotone": None}).model
    constrained = train_model(
        frame, INTERACTION_SETTINGS | {"features.monotone": {"a": "up"}}
    ).model
    assert get_interaction_names(constrained) == {"a:b"}
    unconstrained_loss = compute_log_loss(unconstrained, test_rows)
    assert compute_log_loss(constrained, test_rows) < unconstrained_loss + 0.005


@pytest.mark.parametrize(
    ("class_count", "settings", "pattern"),
    [
        (3, {"features.monotone": {"a": "up"}}, "features.monotone.*classes"),
        (2, {"features.monotone": {"plan": "up"}}, "features.monotone.*'plan'"),
        (2, {"features.monotone": {"a": "rising"}}, "features.monotone.*up.*down"),
        (2, {"features.pairs": [["a", "plam"]]}, "features.pairs.*'plam'.*plan"),
        (2, {"features.pairs": [["a", "y"]]}, "features.pairs.*'y'.*target"),
        (2, {"features.pairs": [["a", "A"]]}, "features.pairs.*'a'.*twice"),
        (2, {"features.pairs": [["a", "b"]], "dataset.drop": ["b"]}, "features.pairs.*'b'"),
        (2, {"features.pairs": [["a", "b", "c"]]}, "features.pairs.*list"),
        (2, {"features.pairs": -1}, "features.pairs.*auto"),
    ],
)
def test_invalid_setting_raises_an_error_that_names_it(class_count, settings, pattern):
    frame, _ = make_interaction_data(100, 0, class_count)
    with pytest.raises(UserError, match=pattern):
        train_model(frame, settings)
