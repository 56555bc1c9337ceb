"""The promotion rules whose outcome depends on a real fit. No store is used."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generators import add_jittered_rows, make_independent_rows, make_panel
from support import (
    NEWTON_SETTINGS,
    SPLINE_SETTINGS,
    make_correlated_data,
    make_customers,
    make_interaction_data,
    make_nonlinear_data,
    refit_locally,
    save_csv,
    train_model,
)

from logitlab.promotion.rules import decide_promotion
from logitlab.runtime.serialization import load_model, save_model
from logitlab.workflows.unpack import build_candidate

CUSTOMERS = make_customers(1500)


def train_version(frame, settings=None):
    """Return the refitted best model of a training on `frame` as a CSV file."""
    return refit_locally(train_model(save_csv(frame), NEWTON_SETTINGS | (settings or {})))


def save_and_load(model):
    path = Path("model.json")
    save_model(model, path)
    return load_model(path)


def compare_versions(candidate, champion):
    """Return the decision on `candidate`. The champion is serialized, as it is in a store."""
    return decide_promotion(
        build_candidate(candidate),
        save_and_load(champion.model),
        save_and_load(champion.evaluated_model),
    )


def assert_promoted(candidate, champion, reason):
    decision = compare_versions(candidate, champion)
    assert decision.should_promote, decision.reason
    assert reason in decision.reason


def assert_rejected(candidate, champion, reason):
    decision = compare_versions(candidate, champion)
    assert not decision.should_promote, decision.reason
    assert reason in decision.reason


def test_champion_that_violates_a_new_constraint_is_replaced():
    frame = make_nonlinear_data(1500)
    constraint = {"features.monotone": {"age": "up"}}
    unconstrained = train_version(frame, SPLINE_SETTINGS)
    intercept_only = train_version(frame, constraint | {"model.alpha": 1000, "model.l1_ratio": 1})
    constrained = train_version(frame, SPLINE_SETTINGS | constraint)
    assert_rejected(intercept_only, unconstrained, "baseline")
    assert_promoted(constrained, unconstrained, "not monotonic in age")
    assert_rejected(constrained, constrained, "same data")


@pytest.mark.parametrize("dependence", ["panel", "jittered"])
def test_model_that_memorized_entities_loses_as_champion_and_as_candidate(dependence):
    if dependence == "panel":
        frame = make_panel(300, 6, 0).drop(columns="wearer")
    else:
        frame = add_jittered_rows(make_independent_rows(300, 0), 0)
    ungrouped = train_version(frame, SPLINE_SETTINGS | {"split.group": False})
    grouped = train_version(frame)
    assert_promoted(grouped, ungrouped, "depend on its training rows")
    assert_rejected(ungrouped, grouped, "new to both")
    assert_rejected(train_version(frame, {"model.alpha": 3}), grouped, "same data")


def test_grown_panel_is_compared_on_unseen_entities():
    frame = make_panel(500, 6, 0).drop(columns="wearer")
    champion = train_version(frame[:2400], {"model.alpha": 3})
    assert_promoted(train_version(frame), champion, "test rows new to both")


@pytest.mark.parametrize("settings", [{}, {"dataset.id": "customer"}, {"split.folds": 0}])
def test_fit_on_shuffled_labels_is_rejected(settings):
    frame = CUSTOMERS.assign(customer=[f"C{index}" for index in range(1500)])
    shuffled_frame = frame.assign(y=np.random.default_rng(1).permutation(frame.y))
    champion = train_version(frame, settings)
    assert_rejected(train_version(shuffled_frame, settings), champion, "labels")


def test_fit_that_uses_a_new_leak_is_rejected():
    is_flipped = np.random.default_rng(9).random(1500) < 0.005
    letters = np.where((CUSTOMERS.y == "yes") ^ is_flipped, "sent", "none")
    candidate = train_version(CUSTOMERS.assign(letter=letters))
    assert_rejected(candidate, train_version(CUSTOMERS), "suspected leak")


def test_overfitted_champion_is_replaced_after_a_column_is_deleted():
    frame = make_correlated_data(500, 150, 2, signal_scale=3)
    candidate = train_version(frame.drop(columns="x1"), {"model.alpha": 0.03})
    assert_promoted(candidate, train_version(frame), "without x1")


def test_champion_is_evaluated_without_the_interactions_of_a_deleted_column():
    frame, _ = make_interaction_data(1500)
    champion = train_version(frame, {"features.pairs": [["a", "b"], ["c", "plan"]]})
    candidate = train_version(frame.drop(columns="b"), {"features.basis": "spline"})
    assert_promoted(candidate, champion, "without b")


def test_champion_is_evaluated_without_a_removed_class_and_with_an_added_class():
    frame = make_customers(2500, class_count=3)
    binary_frame = frame[frame.y != "k1"]
    champion = train_version(frame, {"model.alpha": 0.2})
    underfitted = train_version(binary_frame, {"model.alpha": 5})
    binary = train_version(binary_frame)
    assert_rejected(underfitted, champion, "without the class k1")
    assert_promoted(binary, champion, "without the class k1")
    assert_promoted(train_version(frame), binary, "new to both")


def test_duplicated_rows_do_not_count_as_more_data():
    champion = train_version(CUSTOMERS)
    assert_rejected(train_version(pd.concat([CUSTOMERS] * 5)), champion, "same data")
    reasons = []
    for start in range(0, 1500, 300):
        candidate = train_version(pd.concat([CUSTOMERS[start : start + 300]] * 5))
        decision = compare_versions(candidate, champion)
        assert not decision.should_promote, decision.reason
        reasons.append(decision.reason)
    assert any("300 distinct rows against 1,500" in reason for reason in reasons)
