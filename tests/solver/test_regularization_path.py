"""The search for model.alpha: its accuracy, selection rules, robustness and budget."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import (
    NEWTON_SETTINGS,
    compute_log_loss,
    make_correlated_data,
    make_customers,
    refit_locally,
    train_model,
    tune_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.solver import newton

PATH_SETTINGS = NEWTON_SETTINGS | {"model.alpha": "auto"}


def get_metrics_by_alpha(best_model):
    """Return the metrics of each point of the path, in the order of evaluation."""
    return {metrics["alpha"]: metrics for _, metrics in best_model.fit_result.history[:-1]}


def make_linear_data(row_count, column_count, signal_scale, seed):
    """Return `row_count` training rows and 1,000 test rows, labeled by the first three columns."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count + 1000, column_count))
    logits = signal_scale * features[:, :3].sum(axis=1) / np.sqrt(3)
    labels = logits + rng.logistic(size=len(features)) > 0
    frame = pd.DataFrame(features).add_prefix("x").assign(y=labels)
    return frame[:row_count], frame[row_count:]


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_configured_alphas_are_evaluated_in_descending_order_and_match_cold_starts(l1_ratio):
    frame = make_correlated_data(300, 12, 3)
    alphas = [0.001, 0.3, 0.02]
    settings = PATH_SETTINGS | {"model.l1_ratio": l1_ratio}
    best_model = train_model(frame, settings | {"model.alphas": alphas})
    path = get_metrics_by_alpha(best_model)
    assert list(path) == sorted(alphas, reverse=True)
    for alpha, metrics in path.items():
        cold_start_metrics = train_model(frame, settings | {"model.alpha": alpha}).metrics
        assert metrics["val_loss"] == pytest.approx(cold_start_metrics["val_loss"], abs=1e-5)
    best_metrics = min(path.values(), key=lambda metrics: metrics["val_loss"])
    assert {name: best_model.metrics[name] for name in best_metrics} == pytest.approx(best_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("signal_scale", [0.0, 1.0, 50.0])
def test_adaptive_search_matches_a_wide_grid_search(signal_scale, l1_ratio):
    frame = make_correlated_data(300, 10, 2, signal_scale=signal_scale)
    settings = PATH_SETTINGS | {"model.l1_ratio": l1_ratio}
    grid_settings = settings | {"model.alphas": np.logspace(4, -8, 25).tolist()}
    grid_loss = train_model(frame, grid_settings).metrics["val_loss"]
    assert train_model(frame, settings).metrics["val_loss"] <= grid_loss * 1.02


def test_one_se_rule_selects_the_largest_alpha_within_one_standard_error():
    frame = make_correlated_data(300, 20, 2)
    settings = PATH_SETTINGS | {"model.l1_ratio": 1.0}
    best_metrics = train_model(frame, settings).metrics
    one_se_model = train_model(frame, settings | {"select.rule": "one_se"})
    limit = one_se_model.metrics["one_se_limit"]
    assert best_metrics["val_loss"] < one_se_model.metrics["val_loss"] <= limit
    assert one_se_model.metrics["nonzero"] < best_metrics["nonzero"]
    for alpha, metrics in get_metrics_by_alpha(one_se_model).items():
        if alpha > one_se_model.metrics["alpha"]:
            assert metrics["val_loss"] > limit


def test_search_optimizes_the_selection_metric():
    best_model = train_model(make_customers(), PATH_SETTINGS | {"select.metric": "val_roc_auc"})
    path_aucs = [metrics["val_roc_auc"] for metrics in get_metrics_by_alpha(best_model).values()]
    assert best_model.metrics["val_roc_auc"] == max(path_aucs)


@pytest.mark.slow
def test_small_tables_are_never_much_worse_than_scikit_learn_or_the_baseline():
    # (row_count, column_count, signal_scale)
    narrow_cases = [(20, 3, 4), (30, 6, 0), (40, 10, 2), (60, 4, 9)]
    wide_cases = [(80, 1000, 3), (80, 1000, 0)]
    losses = []
    scikit_learn_losses = []
    baseline_losses = []
    for seed, case in enumerate(narrow_cases * 5 + wide_cases):
        train, test = make_linear_data(*case, seed)
        losses.append(compute_log_loss(refit_locally(tune_model(train)).model, test))
        pipeline = make_pipeline(StandardScaler(), LogisticRegression())
        pipeline.fit(train.drop(columns="y"), train.y)
        scikit_learn_losses.append(log_loss(test.y, pipeline.predict_proba(test.drop(columns="y"))))
        baseline_losses.append(log_loss(test.y, np.full(len(test), train.y.mean())))

    for reference_losses in scikit_learn_losses, baseline_losses:
        assert np.subtract(losses, reference_losses).max() < 0.2
        assert np.mean(losses) < np.mean(reference_losses)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_separable_folds_do_not_drive_alpha_to_zero(l1_ratio):
    train, test = make_linear_data(30, 3, signal_scale=1e3, seed=0)
    train = train.assign(x0=train.x0 + np.where(train.y, 1.5, -1.5))
    best_model = train_model(train, PATH_SETTINGS | {"model.l1_ratio": l1_ratio})
    assert best_model.metrics["val_accuracy"] == 1
    assert min(get_metrics_by_alpha(best_model)) > 1e-5
    assert compute_log_loss(best_model.model, test) < 0.69


@cache
def compute_path_loss(l1_ratio, column_scale, should_standardize):
    """Return the validation loss on a table whose first column is multiplied by `column_scale`."""
    frame, _ = make_linear_data(400, 3, signal_scale=2, seed=0)
    settings = PATH_SETTINGS | {"model.l1_ratio": l1_ratio, "features.scale": should_standardize}
    return train_model(frame.assign(x0=frame.x0 * column_scale), settings).metrics["val_loss"]


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("column_scale", [1e7, 1e-5])
def test_path_covers_unstandardized_columns_of_any_scale(column_scale, l1_ratio):
    standardized_loss = compute_path_loss(l1_ratio, column_scale=1, should_standardize=True)
    loss = compute_path_loss(l1_ratio, column_scale, should_standardize=False)
    assert loss < 1.03 * standardized_loss


def test_path_over_separable_nested_categories_ends_within_its_budget(monkeypatch):
    """Without the budget, this takes thousands of passes."""
    entity_ids = np.arange(1500) % 250
    labels = np.random.default_rng(0).integers(0, 3, 250)[entity_ids]
    columns = {"house": entity_ids, "street": entity_ids // 2, "district": entity_ids // 10}
    frame = pd.DataFrame(columns).add_prefix("of ").map("n{}".format)
    frame = frame.assign(x=np.random.default_rng(1).normal(size=1500), y=labels)

    pass_count = 0
    evaluate_coefficients = newton.NewtonSolver._evaluate_coefficients

    def count_pass(*arguments):
        nonlocal pass_count
        pass_count += 1
        return evaluate_coefficients(*arguments)

    monkeypatch.setattr(newton.NewtonSolver, "_evaluate_coefficients", count_pass)
    monkeypatch.setattr(newton, "MAX_SEARCH_PASSES", 100)
    monkeypatch.setattr(newton, "MAX_SOLVE_PASSES", 100)
    settings = {"model.l1_ratio": 1.0, "split.group": False, "dataset.keep": ["of house"]}
    best_model = train_model(frame, PATH_SETTINGS | settings)
    assert 100 <= pass_count <= 201
    assert any(
        finding.kind is FindingKind.NO_CONVERGENCE and "budget" in finding.message
        for finding in best_model.findings
    )
