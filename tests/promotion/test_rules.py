"""The promotion rules of docs/models.md, on models with given coefficients: no fit and no store.

test_rules_on_fits.py has the cases that depend on a fit, and test_champion.py those that depend on
the store.
"""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from support import NO_HOLDOUT_SETTINGS, make_config, make_customers, prepare_trial_data

from logitlab.metadata import BaselineComparison, ModelMetadata
from logitlab.metrics import compute_z_score
from logitlab.monitoring.drift import build_drift_profile
from logitlab.promotion.comparison import Candidate
from logitlab.promotion.rules import decide_promotion
from logitlab.runtime.effects import CategoricalEffect, LinearEffect
from logitlab.runtime.model import Model
from logitlab.training.best_model import predict_rows

CUSTOMERS = make_customers(1500)
IS_POSITIVE = CUSTOMERS.y == "yes"
UNIFORM_DRAWS = np.random.default_rng(9).random(1500)
LEAKY_CUSTOMERS = CUSTOMERS.assign(
    letter=np.where(IS_POSITIVE ^ (UNIFORM_DRAWS < 0.005), "sent", "none")
)
# Log odds per standard deviation or per level: those of `make_customers`, and those of two leaks.
LOG_ODDS = {"age": 1.2, "income": -0.65, "pro": 1.0, "sent": 6.0, "none": -6.0, "refund": 6.0}


def build_effect(feature, raw_values, scale):
    """Return the effect with `scale` times LOG_ODDS, centered on `raw_values`."""
    if feature.levels:
        coefficients = np.array([[scale * LOG_ODDS.get(level, 0.0)] for level in feature.levels])
        frequencies = np.array([(raw_values == level).mean() for level in feature.levels])
        return CategoricalEffect(feature, coefficients - frequencies @ coefficients, frequencies)
    term_values = feature.encode_numeric(raw_values).term_values
    coefficients = np.zeros((len(term_values), 1))
    coefficients[0] = scale * LOG_ODDS.get(feature.name, 0.0) / term_values[0].std()
    return LinearEffect(feature, coefficients, term_values.mean(axis=1))


def build_model(data, threshold, scale):
    table = data.table
    return Model(
        target=table.target,
        classes=table.classes,
        link="sigmoid",
        positive_index=table.positive_index,
        threshold=threshold,
        training_columns=list(table.frame),
        intercept=np.diff(np.log(np.bincount(table.labels))),
        effects=[
            build_effect(feature, table.frame[feature.name], scale)
            for feature in data.design.features
        ],
    )


def build_metadata(data, config, metrics, baseline_comparison):
    table = data.table
    row_count = len(table.labels)
    return ModelMetadata(
        table_name=table.name,
        metrics=metrics,
        baseline_comparison=baseline_comparison,
        suspected_leaks=list(data.suspected_leaks),
        comparison_key={"digest": data.split.table_digest, **config.split.model_dump()},
        split_recipe=data.split.recipe,
        is_headerless=False,
        config=config.model_dump(mode="json"),
        row_count=row_count,
        drift_profile=build_drift_profile(data.design.features, table.frame, np.arange(row_count)),
        population_profile=None,
        class_sizes=list(table.class_counts.values()),
        row_sketch=None,
        input_formats={},
    )


def compare_with_baseline(predictions):
    class_counts = np.bincount(predictions.labels)
    baseline_losses, losses = predictions.compute_baseline_and_model_loss(class_counts)
    z_score = compute_z_score(baseline_losses - losses, predictions.sample_weight, None)
    return BaselineComparison(len(losses), losses.mean(), baseline_losses.mean(), z_score)


def build_candidate(frame, settings=None, scale=1.0, metric_overrides=None):
    """Return a candidate whose coefficients are `scale` times LOG_ODDS. The best `scale` is 1."""
    data = prepare_trial_data(frame, settings)
    config = make_config(settings)
    split = data.split
    model = build_model(data, config.model.threshold, scale)
    predict = partial(predict_rows, model, data.table)
    all_indices = np.arange(len(data.table.labels))
    has_test_rows = len(split.test_indices) > 0
    row_indices = split.test_indices if has_test_rows else all_indices
    predictions = predict(row_indices)

    metrics = predict(split.non_test_indices).compute_metrics()
    baseline_comparison = None
    if split.has_validation:
        metrics["val_loss"] = metrics["loss"]
    if has_test_rows:
        metrics["test_loss"] = predictions.compute_metrics()["loss"]
        held_out_indices = all_indices if split.has_validation else split.test_indices
        baseline_comparison = compare_with_baseline(predict(held_out_indices))
    metrics |= metric_overrides or {}

    metadata = build_metadata(data, config, metrics, baseline_comparison)
    return Candidate(
        model=replace(model, metadata=metadata.as_json()),
        table=data.table,
        split=split,
        training_row_count=metadata.row_count,
        metrics=metrics,
        baseline_comparison=baseline_comparison,
        suspected_leaks=metadata.suspected_leaks,
        partition="test" if has_test_rows else "training",
        row_indices=row_indices,
        predictions=predictions,
        predict_rows=predict,
        selection_metric=config.select.metric_name,
        monotonic_directions=dict(config.features.monotone or ()),
    )


def assert_promoted(candidate, champion, reason_pattern=""):
    decision = decide_promotion(candidate, champion.model, champion.model)
    assert decision.should_promote, decision.reason
    assert re.search(reason_pattern, decision.reason)


def assert_rejected(candidate, champion, reason_pattern=""):
    decision = decide_promotion(candidate, champion.model, champion.model)
    assert not decision.should_promote, decision.reason
    assert re.search(reason_pattern, decision.reason)


def test_validated_model_beats_unvalidated_model():
    validated = build_candidate(CUSTOMERS, scale=0.1)
    unvalidated = build_candidate(CUSTOMERS, NO_HOLDOUT_SETTINGS)
    assert_promoted(validated, unvalidated, "not validated")
    assert_rejected(unvalidated, validated, "not validated")


def test_candidate_with_a_new_suspected_leak_is_rejected():
    champion = build_candidate(CUSTOMERS)
    assert_rejected(build_candidate(LEAKY_CUSTOMERS), champion, "suspected leak.*letter")
    with_refund = CUSTOMERS.assign(refund=IS_POSITIVE * CUSTOMERS.income)
    candidate = build_candidate(with_refund, {"dataset.keep": ["refund"]})
    assert_rejected(candidate, champion, "suspected leak.*refund")


@pytest.mark.parametrize("settings", [{}, {"dataset.id": "customer"}, {"split.folds": 0}])
def test_intercept_only_candidate_is_rejected(settings):
    frame = CUSTOMERS.assign(customer=[f"C{index}" for index in range(1500)])
    candidate = build_candidate(frame, settings, scale=0.0)
    assert_rejected(candidate, build_candidate(frame, settings), "baseline")


def test_champion_that_satisfies_a_new_constraint_is_compared_by_metric():
    candidate = build_candidate(CUSTOMERS, {"features.monotone": {"age": "up"}}, scale=0.5)
    assert_rejected(candidate, build_candidate(CUSTOMERS), "same data")


@pytest.mark.parametrize(
    ("frame", "settings"),
    [
        (LEAKY_CUSTOMERS, {"dataset.drop": ["letter"]}),
        (LEAKY_CUSTOMERS, {"dataset.features": ["age", "income", "plan"]}),
        (CUSTOMERS, {}),
    ],
)
def test_champion_is_evaluated_without_a_removed_leak(frame, settings):
    champion = build_candidate(LEAKY_CUSTOMERS, scale=0.6)
    assert_rejected(build_candidate(frame, settings, scale=0.1), champion, "without letter")
    assert_promoted(build_candidate(frame, settings), champion, "without letter")


def test_feature_subset_is_compared_with_the_complete_champion():
    candidate = build_candidate(CUSTOMERS, {"dataset.features": ["income", "plan"]})
    assert_rejected(candidate, build_candidate(CUSTOMERS), "left out: age")


RECODED_CUSTOMERS = CUSTOMERS.assign(plan=CUSTOMERS.plan.map({"basic": 1, "plus": 2, "pro": 3}))
CORRUPTED_FRAMES = {  # by the pattern that the reason must match
    "'income'.* scale": CUSTOMERS.assign(income=CUSTOMERS.income * 1000),
    "'age'.* scale": CUSTOMERS.assign(age=(CUSTOMERS.age - 40) / 1000),
    "'income'.* scale or .*coding": CUSTOMERS.assign(
        income=CUSTOMERS.income * np.where(CUSTOMERS.index > 1300, 1000, 1)
    ),
    "'plan'.*coding": RECODED_CUSTOMERS,
    "'age'.* missing": CUSTOMERS.assign(age=np.nan),
    "other classes": CUSTOMERS.assign(y=IS_POSITIVE),
    "recorded loss": CUSTOMERS.assign(
        y=np.where(IS_POSITIVE ^ (UNIFORM_DRAWS < 0.25), "yes", "no")
    ),
}


@pytest.mark.parametrize("cause_pattern", CORRUPTED_FRAMES)
def test_corrupted_table_is_rejected_with_its_cause(cause_pattern):
    candidate = build_candidate(CORRUPTED_FRAMES[cause_pattern], scale=0.5)
    assert_rejected(candidate, build_candidate(CUSTOMERS), cause_pattern)


def test_recoded_value_is_located_by_its_data_row():
    plans = RECODED_CUSTOMERS.plan
    data_row = 1 + (plans == plans.mode()[0]).argmax()
    candidate = build_candidate(RECODED_CUSTOMERS)
    assert_rejected(candidate, build_candidate(CUSTOMERS), rf"data row {data_row}\b")


def test_later_dates_new_levels_and_new_class_rates_are_not_corruption():
    frame = make_customers(4000).assign(week=np.arange(4000) // 100)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.week, "W")
    frame.loc[2000::4, "plan"] = "family"
    later_rows = frame[2000:].query("y == 'no' or index % 3 == 0")
    champion = build_candidate(frame[:2000], scale=0.3)
    assert_promoted(build_candidate(later_rows), champion, "new to both")


@pytest.mark.parametrize(
    ("settings", "metric"), [({}, "val_loss"), ({"split.folds": 0}, "test_loss")]
)
def test_better_held_out_metric_wins_on_the_same_data(settings, metric):
    def build_with_losses(held_out_loss, training_loss):
        overrides = {metric: held_out_loss, "loss": training_loss}
        return build_candidate(CUSTOMERS, settings, metric_overrides=overrides)

    underfitted = build_with_losses(0.6, 0.6)
    best = build_with_losses(0.5, 0.45)
    overfitted = build_with_losses(0.55, 0.3)
    assert_promoted(best, underfitted, metric)
    assert_rejected(best, best, metric)
    assert_rejected(overfitted, best, metric)


@pytest.mark.parametrize("settings", [{}, NO_HOLDOUT_SETTINGS])
def test_tie_is_won_by_a_different_threshold_or_positive_class(settings):
    lower_threshold = build_candidate(CUSTOMERS, settings | {"model.threshold": 0.3})
    other_positive_class = build_candidate(
        CUSTOMERS, settings | {"model.threshold": 0.3, "dataset.positive": "no"}
    )
    underfitted = build_candidate(CUSTOMERS, settings | {"model.threshold": 0.4}, scale=0.3)
    assert_promoted(lower_threshold, build_candidate(CUSTOMERS, settings))
    assert_rejected(lower_threshold, lower_threshold)
    assert_promoted(other_positive_class, lower_threshold)
    assert_rejected(underfitted, other_positive_class)


def test_training_metrics_are_not_compared():
    champion = build_candidate(CUSTOMERS, NO_HOLDOUT_SETTINGS, scale=0.3)
    assert_rejected(build_candidate(CUSTOMERS, NO_HOLDOUT_SETTINGS), champion, "training metrics")


def test_significant_improvement_wins_with_far_fewer_rows():
    champion = build_candidate(CUSTOMERS, scale=0.2)
    assert_promoted(build_candidate(CUSTOMERS[:950]), champion, "new to both")


def test_candidate_with_too_few_unseen_rows_is_rejected():
    frame = make_customers(150)
    champion = build_candidate(frame, scale=0.5)
    assert_rejected(build_candidate(frame, {"split.seed": 1}), champion, "needs 20")


def test_candidate_with_another_target_is_rejected():
    frame = make_customers(150)
    other_frame = frame.assign(is_pro=frame.plan == "pro").drop(columns="plan")
    candidate = build_candidate(other_frame, {"dataset.target": "is_pro"})
    assert_rejected(candidate, build_candidate(frame, scale=0.5), "another column, 'y'")
