"""The coefficient table, checked against statsmodels and against the model's predictions."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    make_customers,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.coefficients.table import FREQUENCY_WEIGHTS_NOTE, SEPARATION_NOTE
from logitlab.workflows.unpack import compute_coefficients

MLE_SETTINGS = NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | {"model.alpha": 0.0}
NO_FOLD_SETTINGS = NEWTON_SETTINGS | {"split.folds": 0}
WALD_COLUMNS = ["coefficient", "std_error", "ci_low", "ci_high"]
ODDS_RATIO_COLUMNS = ["odds_ratio", "odds_ratio_low", "odds_ratio_high"]


def fit_coefficients(frame, settings=MLE_SETTINGS):
    return compute_coefficients(train_model(frame, settings))


def build_design_matrix(frame):
    """Return the intercept, the numeric columns, and dummies for all levels but the first."""
    terms = pd.get_dummies(frame.drop(columns="y"), prefix_sep="=", drop_first=True, dtype=float)
    return sm.add_constant(terms).rename(columns={"const": "intercept"})


def fit_reference_glm(design_matrix, is_positive, **options):
    """Return the WALD_COLUMNS of a logistic regression in statsmodels."""
    glm = sm.GLM(is_positive.astype(float), design_matrix, sm.families.Binomial(), **options)
    fit = glm.fit(tol=1e-12)
    return np.c_[fit.params, fit.bse, fit.conf_int()]


def to_patsy_name(term):
    term = term.replace("intercept", "Intercept").replace("log(", "np.log(")
    return re.sub(r"plan=(\w+)", r"C(plan, Treatment('plus'))[T.\1]", term)


@pytest.mark.parametrize(
    "settings",
    [{}, {"model.name": "softmax"}, {"dataset.positive": "no"}, {"features.scale": False}],
)
def test_binary_fit_matches_statsmodels(settings):
    frame = make_customers()
    positive_class = settings.get("dataset.positive", "yes")
    table = fit_coefficients(frame, MLE_SETTINGS | settings).table
    assert table.term.tolist() == ["intercept", "age", "income", "plan=plus", "plan=pro"]
    assert set(table["class"]) == {positive_class}
    expected = fit_reference_glm(build_design_matrix(frame), frame.y == positive_class)
    np.testing.assert_allclose(table[WALD_COLUMNS], expected, rtol=1e-4)
    np.testing.assert_allclose(table.odds_ratio, np.exp(table.coefficient))


def test_multinomial_fit_matches_statsmodels():
    frame = make_customers(class_count=3)
    table = fit_coefficients(frame).table
    fit = sm.MNLogit(frame.y, build_design_matrix(frame)).fit(disp=False)
    assert table["class"].tolist() == ["k1"] * 5 + ["k2"] * 5
    np.testing.assert_allclose(table.coefficient, fit.params.T.to_numpy().ravel(), rtol=1e-4)
    np.testing.assert_allclose(table.std_error, fit.bse.T.to_numpy().ravel(), rtol=1e-4)


def test_one_vs_rest_fit_matches_statsmodels():
    frame = make_customers(class_count=3)
    table = fit_coefficients(frame, MLE_SETTINGS | {"model.name": "logistic"}).table
    expected = fit_reference_glm(build_design_matrix(frame), frame.y == "k1")
    np.testing.assert_allclose(table[WALD_COLUMNS][5:10], expected, rtol=1e-4)


def test_integer_weights_are_frequency_weights():
    frame = make_customers()
    counts = np.arange(400) % 3 + 1
    summary = fit_coefficients(frame.assign(w=counts), MLE_SETTINGS | {"dataset.weight": "w"})
    design_matrix = build_design_matrix(frame)
    is_positive = frame.y == "yes"
    expected = fit_reference_glm(design_matrix, is_positive, freq_weights=counts)
    np.testing.assert_allclose(summary.table[WALD_COLUMNS], expected, rtol=1e-4)

    repeated_index = frame.index.repeat(counts)
    fit = sm.Logit(is_positive.loc[repeated_index], design_matrix.loc[repeated_index]).fit(
        disp=False
    )
    assert summary.metrics == pytest.approx({"log_likelihood": fit.llf, "aic": fit.aic})
    assert "frequency weights" in summary.notes[-1]
    assert summary.table.note[0] == FREQUENCY_WEIGHTS_NOTE
    assert "weights" not in " ".join(fit_coefficients(frame).notes)


@pytest.mark.parametrize(
    ("class_count", "reference_class"), [(2, "no"), (2, "yes"), (3, "k0"), (3, "k2")]
)
def test_log_terms_interactions_and_references_match_statsmodels(class_count, reference_class):
    frame = make_customers(600, class_count=class_count)
    settings = NEWTON_SETTINGS | {
        "model.alpha": 0.0,
        "features.log": ["income"],
        "features.pairs": [["income", "plan"], ["age", "income"]],
        "features.reference": {"plan": "PLUS", "y": reference_class},
    }
    summary = compute_coefficients(refit_locally(train_model(frame, settings)))

    other_classes = sorted(set(frame.y) - {reference_class})
    formula = "y ~ np.log(income) * C(plan, Treatment('plus')) + age + age:np.log(income)"
    labels = frame.y.map([reference_class, *other_classes].index)
    fit = smf.mnlogit(formula, frame.assign(y=labels)).fit(disp=False)
    assert summary.metrics == pytest.approx({"log_likelihood": fit.llf, "aic": fit.aic}, rel=1e-9)
    assert len(summary.table) == fit.params.size
    for index, label in enumerate(other_classes):
        table = summary.table[summary.table["class"] == label]
        terms = list(map(to_patsy_name, table.term))
        intervals = fit.conf_int().loc[str(index + 1)].loc[terms]
        expected = np.c_[fit.params[index][terms], fit.bse[index][terms], intervals]
        np.testing.assert_allclose(table[WALD_COLUMNS], expected, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(
            np.log(table[ODDS_RATIO_COLUMNS]), expected[:, [0, 2, 3]], rtol=1e-4, atol=1e-6
        )
        np.testing.assert_allclose(table.p_value, fit.pvalues[index][terms], rtol=1e-3)


def test_ordered_categorical_sets_the_reference_level_and_the_term_order():
    frame = make_customers(class_count=3)
    ordered_frame = frame.assign(
        plan=pd.Categorical(frame.plan, ["unused", "pro", "plus", "basic"], ordered=True),
        y=pd.Categorical(frame.y, ["k1", "k2", "k0"], ordered=True),
    )
    table = fit_coefficients(ordered_frame).table
    assert table.term[3:5].tolist() == ["plan=plus", "plan=basic"]

    settings = MLE_SETTINGS | {"features.reference": {"plan": "pro", "y": "k1"}}
    expected = fit_coefficients(frame, settings).table.set_index(["class", "term"])
    actual = table.set_index(["class", "term"]).loc[expected.index]
    np.testing.assert_allclose(actual[WALD_COLUMNS], expected[WALD_COLUMNS], rtol=1e-5)


def test_configured_reference_applies_under_regularization_and_changes_no_prediction():
    frame = make_customers()
    default = train_model(frame, NEWTON_SETTINGS)
    releveled = train_model(frame, NEWTON_SETTINGS | {"features.reference": {"plan": "pro"}})
    pd.testing.assert_frame_equal(
        releveled.model.predict(frame), default.model.predict(frame), atol=1e-6
    )
    default_values = compute_coefficients(default).table.set_index("term").coefficient
    releveled_values = compute_coefficients(releveled).table.set_index("term").coefficient
    assert "plan=pro" not in releveled_values
    expected = default_values["plan=basic"] - default_values["plan=pro"]
    assert releveled_values["plan=basic"] == pytest.approx(expected, abs=1e-5)


def test_table_and_likelihood_reach_the_terminal_the_artifacts_and_the_api(cli_runner):
    frame = make_customers().rename(columns={"plan": "a: b"}).replace({"plus": "10:30, late"})
    stdout = cli_runner(
        *("train", save_csv(frame), "dataset.target=y", "optimizer=newton", "model.alpha=0"),
        *("features.log=income", "features.reference={'a: b': '10:30, late'}"),
    ).stdout
    (run,) = cli_runner.list_runs()
    aic = run.data.metrics["aic"]
    assert f"AIC {aic:.2f}" in stdout
    assert "reference levels are a: b=10:30, late." in stdout

    table = pd.read_csv(cli_runner.download_artifact(run, "coefficients.csv"))
    assert "log(income)" in table.term.tolist()
    report = Path(cli_runner.download_artifact(run, "report.html")).read_text()
    for fragment in ("p-value", "log-likelihood", "log(income)"):
        assert fragment in report

    settings = {"optimizer": "newton", "model.alpha": 0, "features.log": ["income"]}
    trained = logitlab.train(frame, "y", settings | {"split.folds": 0, "report": False})
    assert trained.scores["aic"] == pytest.approx(aic)


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"features.log": ["plan"]}, ["features.log", "'plan'", "num"]),
        ({"features.log": ["visits"]}, ["features.log", "'visits'", " 0 ", "row 1"]),
        ({"features.reference": {"age": "40"}}, ["dataset.categorical"]),
        ({"features.reference": {"plan": "gold"}}, ["'gold'", "basic, plus, pro"]),
        ({"features.reference": {"y": "maybe"}}, ["'maybe'", "no, yes"]),
        ({"features.reference": {"y": "no"}, "model.name": "logistic"}, ["logistic"]),
    ],
)
def test_invalid_log_column_or_reference_level_is_rejected(settings, fragments):
    frame = make_customers().assign(visits=np.arange(400) % 7)
    with pytest.raises(logitlab.UserError) as error:
        train_model(frame, MLE_SETTINGS | settings)
    for fragment in fragments:
        assert fragment in str(error.value)


def test_aliased_and_separated_terms_leave_the_other_estimates_valid():
    frame = make_customers(900)
    frame["extra"] = np.where(frame.plan == "pro", "included", np.resize(["off", "on"], 900))
    frame["months"] = frame.age * 12
    missing_index = frame.index[frame.y == "no"][:9]
    frame.loc[missing_index, "income"] = np.nan
    summary = fit_coefficients(frame)
    table = summary.table.set_index("term")
    (collinearity_note,) = (note for note in summary.notes if "collinear" in note)
    assert collinearity_note.endswith(": extra=on, months.")
    assert table.index[table.std_error.isna()].tolist() == ["income=(missing)"]
    assert table.note["income=(missing)"] == SEPARATION_NOTE

    other_terms = table.drop("income=(missing)")
    complete_rows = frame.drop(missing_index)
    design_matrix = build_design_matrix(complete_rows)[other_terms.index]
    expected = fit_reference_glm(design_matrix, complete_rows.y == "yes")
    np.testing.assert_allclose(other_terms[WALD_COLUMNS], expected, rtol=1e-4)


def test_complete_separation_gives_no_standard_errors():
    table = fit_coefficients(make_customers(noise_scale=0)).table
    assert table.std_error.isna().all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model.alpha": 0.01}, "regularization"),
        ({"optimizer.name": "adam", "optimizer.steps": 30}, "converge"),
        ({"model.class_weight": "balanced"}, "class weights"),
        ({"dataset.weight": "income"}, "fractional"),
        ({"split.group": "plan"}, "group"),
        ({"features.basis": "spline"}, "splines"),
    ],
)
def test_invalid_intervals_are_omitted_with_the_reason(settings, reason):
    summary = fit_coefficients(make_customers(), MLE_SETTINGS | settings)
    assert summary.table[["std_error", "ci_low", "ci_high"]].isna().all(axis=None)
    assert reason in summary.notes[-1]


def test_regularized_coefficients_reproduce_the_logit():
    frame = make_customers()
    best_model = train_model(frame, NO_FOLD_SETTINGS)
    table = compute_coefficients(best_model).table.set_index("term")
    terms = pd.get_dummies(frame.drop(columns="y"), prefix_sep="=", dtype=float).assign(intercept=1)
    predictions = best_model.model.predict(frame)
    expected = np.log(predictions.p_yes / predictions.p_no)
    np.testing.assert_allclose(terms @ table.coefficient, expected, atol=1e-9)


@pytest.mark.parametrize("settings", [{}, {"model.alpha": 0.0}, {"model.l1_ratio": 1.0}])
def test_fold_range_matches_separate_fits_on_each_fold(settings):
    frame = make_customers()
    frame.loc[::7, "age"] = np.nan
    best_model = train_model(frame, NEWTON_SETTINGS | settings)
    table = compute_coefficients(best_model).table
    assert "age=(missing)" in set(table.term)

    data = best_model.trial.data
    fold_coefficients = []
    for is_training in data.design.training_row_mask[1:]:
        fold_frame = frame.iloc[data.split.non_test_indices[is_training]]
        summary = fit_coefficients(fold_frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | settings)
        fold_coefficients.append(summary.table.coefficient)
    np.testing.assert_allclose(table.fold_min, np.min(fold_coefficients, axis=0), rtol=1e-3)
    np.testing.assert_allclose(table.fold_max, np.max(fold_coefficients, axis=0), rtol=1e-3)


@pytest.mark.parametrize("positive_class", ["yes", "no"])
def test_regularized_binary_softmax_reports_the_odds_ratio_between_its_classes(positive_class):
    frame = make_customers()
    settings = NO_FOLD_SETTINGS | {"model.name": "softmax", "dataset.positive": positive_class}
    best_model = train_model(frame, settings)
    table = compute_coefficients(best_model).table.set_index("term")
    predictions = best_model.model.predict(frame.loc[[0, 0]].assign(age=[40, 41]))
    probabilities = predictions[f"p_{positive_class}"].to_numpy()
    odds = probabilities / (1 - probabilities)
    assert table.odds_ratio["age"] == pytest.approx(odds[1] / odds[0])
    assert set(table["class"]) == {positive_class}
