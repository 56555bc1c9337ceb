"""The Newton solver's optima, compared with scikit-learn, statsmodels and the KKT conditions."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    make_correlated_data,
    make_customers,
    prepare_trial_data,
    train_model,
)
from threadpoolctl import threadpool_limits

from logitlab.solver import newton
from logitlab.solver.objective import LARGE_PROBLEM_THRESHOLD, Problem
from logitlab.solver.quadratic import ActiveSetSolver

FULL_FIT_SETTINGS = NO_HOLDOUT_SETTINGS | NEWTON_SETTINGS


def encode_terms(frame, should_standardize):
    """Encode `frame` with pandas, independently of the design.

    Returns:
        The terms, (row_count, term_count), and the scale by which each one was divided.
    """
    columns = []
    scales = []
    for name in frame.columns.drop("y"):
        column = frame[name]
        if column.dtype.kind == "f":
            scale = column.std(ddof=0) if should_standardize else 1
            columns.append((column - column.mean()) / scale)
            scales.append(scale)
        else:
            columns.append(pd.get_dummies(column, dtype=float))
            scales += [1] * column.nunique()
    return pd.concat(columns, axis=1).to_numpy(), np.array(scales)


def compute_objective(terms, labels, sample_weight, coefficients, intercept, alpha, l1_ratio):
    """Compute the elastic-net objective. `coefficients` is (term_count, output_count)."""
    logits = terms @ coefficients + intercept
    if logits.shape[1] == 1:
        logits = np.c_[np.zeros_like(logits), logits]
    row_losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    loss = row_losses @ sample_weight / sample_weight.sum()
    l1_norm = np.abs(coefficients).sum()
    squared_norm = (coefficients**2).sum()
    return loss + alpha * (l1_ratio * l1_norm + (1 - l1_ratio) / 2 * squared_norm)


def fit_reference(terms, labels, sample_weight, l1, l2, coefficient_count):
    """Fit scikit-learn's model with the penalty l1 * |W|_1 + l2 / 2 * |W|_2^2.

    The solver and the matrix format are chosen for speed.
    """
    if l1:
        solver = "saga" if len(labels) > 10_000 else "newton-cd"
    elif coefficient_count < 1500:
        solver = "newton-cholesky"
    else:
        solver = "lbfgs"
        if np.mean(terms == 0) > 0.9:
            terms = sparse.csr_array(terms)
    reference = LogisticRegression(
        alpha=(l1 + l2) * len(labels),
        l1_ratio=l1 / (l1 + l2) if l1 else 0,
        solver=solver,
        tol=1e-9,
        max_iter=3000,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        return reference.fit(terms, labels, sample_weight)


def assert_matches_scikit_learn(
    frame, alpha, l1_ratio, model_name="auto", should_standardize=True, is_balanced=False
):
    """Assert that the solver converges, to an objective as low as scikit-learn's.

    Returns:
        The solver's coefficients, (term_count, output_count), and the last reference model.
    """
    settings = {
        "model.alpha": alpha,
        "model.l1_ratio": l1_ratio,
        "model.name": model_name,
        "model.class_weight": "balanced" if is_balanced else None,
        "features.scale": should_standardize,
        "features.min_level_count": 1,
    }
    best_model = train_model(frame, FULL_FIT_SETTINGS | settings)
    assert best_model.metrics["converged"]

    terms, scales = encode_terms(frame, should_standardize)
    effect_coefficients = [effect.coefficients for effect in best_model.fitted_model.effects]
    coefficients = np.concatenate(effect_coefficients) * scales[:, None]
    labels, classes = pd.factorize(frame.y, sort=True)
    sample_weight = np.ones(len(labels))
    if is_balanced:
        sample_weight = len(labels) / np.bincount(labels)[labels] / len(classes)

    l1 = alpha * l1_ratio
    l2 = alpha * (1 - l1_ratio)
    if model_name == "softmax" and len(classes) == 2:
        l2 /= 2  # the softmax vectors -w / 2 and w / 2 equal a sigmoid with half the L2 penalty

    subproblems = [(labels, slice(None))]
    if best_model.model.link == "one-vs-rest":
        subproblems = [
            ((labels == output).astype(int), slice(output, output + 1))
            for output in range(len(classes))
        ]
    for subproblem_labels, outputs in subproblems:
        data = (terms, subproblem_labels, sample_weight)
        intercept = best_model.model.intercept[outputs]
        actual = compute_objective(*data, coefficients[:, outputs], intercept, alpha, l1_ratio)
        reference = fit_reference(*data, l1, l2, coefficients.size)
        expected = compute_objective(
            *data, reference.coef_.T, reference.intercept_, l1 + l2, reference.l1_ratio
        )
        assert actual - expected <= 1e-6 * max(expected, 0.01)
        assert expected - actual < 1e-3, "the reference did not converge"
    return coefficients, reference


@pytest.mark.parametrize(
    ("alpha", "l1_ratio"), [(0.0, 0.0), (0.01, 0.0), (0.01, 1.0), (0.02, 0.5), (1e-5, 1.0)]
)
@pytest.mark.parametrize(
    ("model_name", "class_count"),
    [("logistic", 2), ("softmax", 2), ("softmax", 4), ("logistic", 4)],
)
def test_every_penalty_and_link_reaches_the_optimum(model_name, class_count, alpha, l1_ratio):
    frame = make_correlated_data(300, 8, class_count)
    assert_matches_scikit_learn(frame, alpha, l1_ratio, model_name)


def test_lasso_support_matches_scikit_learn():
    frame = make_correlated_data(300, 20, 3)
    coefficients, reference = assert_matches_scikit_learn(frame, alpha=0.02, l1_ratio=1.0)
    np.testing.assert_array_equal(coefficients == 0, reference.coef_.T == 0)
    assert (coefficients == 0).sum() > 20


@pytest.mark.parametrize("class_count", [4, 6])
def test_tied_lasso_optimum_does_not_depend_on_the_warm_start(class_count):
    frame = make_correlated_data(600, 8, class_count)
    cold_start = train_model(frame, NEWTON_SETTINGS | {"model.l1_ratio": 1.0, "model.alpha": 1e-3})
    design = cold_start.trial.data.design
    problem = Problem(design, "softmax", l1_ratio=1.0, should_standardize=True, is_balanced=False)
    with ThreadPoolExecutor(1) as executor:
        solver = newton.NewtonSolver(problem, executor)
        for alpha in (0.1, 1e-5, 1e-3):
            state = solver.solve_at_alpha(alpha, is_coarse=False)
    np.testing.assert_allclose(state.coefficients, cold_start.fit_result.coefficients, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["newton", "sgd"])
def test_missing_indicators_that_the_lasso_drops_are_exact_zeros(optimizer):
    frame = make_correlated_data(300, 20, 3)
    frame.iloc[:2, :-1] = np.nan
    settings = {"optimizer.name": optimizer, "model.alpha": 0.01, "model.l1_ratio": 1.0}
    best_model = train_model(frame, NO_HOLDOUT_SETTINGS | settings)
    coefficients = np.concatenate([effect.coefficients for effect in best_model.model.effects])
    assert np.count_nonzero(coefficients) == best_model.metrics["nonzero"] > 10


def make_collinear_data():
    frame = make_correlated_data(400, 6, 3)
    return frame.assign(
        duplicate=frame.x0,
        total=frame.x1 + frame.x2,
        near_duplicate=frame.x3 + 1e-4 * np.sin(frame.x4 * 99),
    )


def make_rare_level_data(row_count, level_count, class_count):
    """Return a table whose column `town` has 9 frequent levels, and 5 rows for each other one."""
    frame = make_correlated_data(row_count, 3, class_count)
    rare_codes = np.arange(5 * level_count) % level_count
    frequent_codes = np.arange(row_count - len(rare_codes)) % 9
    codes = np.random.default_rng(0).permutation(np.r_[rare_codes, frequent_codes])
    return frame.assign(
        town=[f"t{code:04}" for code in codes],
        y=np.where(codes % 4 == 0, codes % class_count, frame.y),
    )


ILL_CONDITIONED_TABLES = {
    "collinear": make_collinear_data,
    "rare levels": lambda: make_rare_level_data(700, 80, 3),
    "wide binary": lambda: make_correlated_data(60, 600, 2),
    "wide multiclass": lambda: make_correlated_data(60, 400, 3),
    "separable": lambda: make_correlated_data(150, 5, 3, signal_scale=1e3),
}


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1e-4, 0.0), (0.02, 1.0)])
@pytest.mark.parametrize("table_name", ILL_CONDITIONED_TABLES)
def test_ill_conditioned_tables_reach_the_optimum(table_name, alpha, l1_ratio):
    assert_matches_scikit_learn(ILL_CONDITIONED_TABLES[table_name](), alpha, l1_ratio)


def test_100_classes_reach_the_optimum():
    assert_matches_scikit_learn(make_correlated_data(2500, 16, 100), alpha=1e-3, l1_ratio=0.0)


def test_1500_levels_reach_the_optimum_without_dense_indicators():
    frame = make_rare_level_data(8000, 1500, 2)
    assert_matches_scikit_learn(frame, alpha=1e-4, l1_ratio=0.0)
    design = prepare_trial_data(frame, FULL_FIT_SETTINGS).design
    assert design.dense_block_values.shape == (4, 8000)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_large_problems_reach_the_optimum_in_float32(l1_ratio):
    frame = make_correlated_data(20_000, 15, 4)
    assert LARGE_PROBLEM_THRESHOLD < 20_000 * 15 * 4
    assert_matches_scikit_learn(frame, 1e-3, l1_ratio)


def test_unscaled_columns_and_class_weights_reach_the_optimum():
    frame = make_customers(class_count=3)
    assert_matches_scikit_learn(frame, alpha=0.01, l1_ratio=0.0, should_standardize=False)
    assert_matches_scikit_learn(frame, alpha=0.01, l1_ratio=0.5, is_balanced=True)


@pytest.mark.parametrize("class_count", [2, 3])
def test_unpenalized_probabilities_match_statsmodels(class_count):
    frame = make_customers(class_count=class_count)
    best_model = train_model(frame, FULL_FIT_SETTINGS | {"model.alpha": 0.0})
    terms = sm.add_constant(pd.get_dummies(frame.drop(columns="y"), drop_first=True, dtype=float))
    expected = sm.MNLogit(frame.y, terms).fit(disp=False).predict(terms)
    np.testing.assert_allclose(best_model.model.predict(frame).iloc[:, 1:], expected, atol=1e-5)
    assert not best_model.fit_result.notes


@pytest.mark.parametrize("separation", ["complete", "quasi-complete"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_separation_is_reported_and_predictions_stay_finite(class_count, separation):
    if separation == "complete":
        frame = make_customers(class_count=class_count, noise_scale=0.0)
    else:  # one level occurs in a single class
        frame = make_customers(class_count=class_count)
        same_class_indices = frame.index[frame.y == frame.y[0]]
        frame.loc[same_class_indices[:10], "plan"] = "gold"
    best_model = train_model(frame, FULL_FIT_SETTINGS | {"model.alpha": 0.0})
    assert np.isfinite(best_model.model.predict(frame).iloc[:, 1:]).all(axis=None)
    assert "separa" in best_model.fit_result.notes[0]  # "separable" or "separation"
    assert not best_model.metrics["converged"]


def test_exhausted_pass_budget_is_reported(monkeypatch):
    monkeypatch.setattr(newton, "MAX_SOLVE_PASSES", 2)
    best_model = train_model(make_customers(), NEWTON_SETTINGS)
    assert not best_model.metrics["converged"]
    assert best_model.metrics["kkt"] > 1e-6
    assert f"{best_model.metrics['kkt']:.2g}" in best_model.fit_result.notes[0]


@given(seed=st.integers(0, 10**6), size=st.integers(1, 30), l1_strength=st.floats(0.01, 2))
def test_active_set_solution_meets_the_kkt_conditions(seed, size, l1_strength):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, max(1, size - 3))) + rng.normal(size=(size, 1))
    matrix = factor @ factor.T + 1e-4 * np.eye(size)
    start_gradient = rng.normal(size=size)
    start = rng.normal(size=size) * rng.integers(0, 2, size)
    l1 = np.full(size, l1_strength)
    l1[0] = 0

    solution = ActiveSetSolver(matrix).minimize_quadratic_model(start, start_gradient, l1)

    gradient = start_gradient + matrix @ (solution - start)
    violation_at_zero = np.maximum(np.abs(gradient) - l1, 0)
    violation = np.where(solution == 0, violation_at_zero, gradient + l1 * np.sign(solution))
    assert np.abs(violation).max() < 1e-6
