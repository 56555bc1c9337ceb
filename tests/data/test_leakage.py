"""A column that predicts the target perfectly is excluded. A merely strong one is reported."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support import (
    NEWTON_SETTINGS,
    make_correlated_data,
    make_customers,
    prepare_trial_data,
    train_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.data.leakage import REASON_PERFECT_PREDICTOR, screen_for_leakage
from logitlab.data.univariate_auc import compute_univariate_aucs

CUSTOMERS = make_customers(600)
IS_POSITIVE = (CUSTOMERS.y == "yes").to_numpy()
UNIFORM = np.random.default_rng(7).random(600)
LEAKING_COLUMNS = {
    "missing for one class": np.where(IS_POSITIVE, UNIFORM, np.nan),
    "category of one class": np.where(
        IS_POSITIVE, [f"reason {index % 70}" for index in range(600)], None
    ),
    "zero for one class": IS_POSITIVE * (1 + UNIFORM),
    "interval": np.where(IS_POSITIVE, UNIFORM, np.where(UNIFORM > 0.5, 5 + UNIFORM, -5 - UNIFORM)),
    "unordered codes": (UNIFORM * 5).astype(int) * 2 + IS_POSITIVE,
    "date of one class": pd.Series(pd.date_range("2020-01-01", periods=600)).where(IS_POSITIVE),
}


@pytest.mark.parametrize("kind", LEAKING_COLUMNS)
def test_a_perfect_predictor_is_excluded_unless_kept_or_the_only_feature(kind):
    frame = CUSTOMERS.assign(leaky=LEAKING_COLUMNS[kind])
    data = prepare_trial_data(frame)
    assert data.table.columns["leaky"].exclusion_reason == REASON_PERFECT_PREDICTOR
    assert "leaky" in data.findings[0].message

    forced_data = prepare_trial_data(frame, {"dataset.keep": ["leaky"]})
    assert forced_data.table.columns["leaky"].exclusion_reason is None
    assert list(forced_data.suspected_leaks) == ["leaky"]
    assert forced_data.split.test_indices.tolist() == data.split.test_indices.tolist()

    assert prepare_trial_data(frame[["leaky", "y"]]).table.features


def test_a_perfect_predictor_of_many_classes_is_excluded():
    frame = make_correlated_data(1500, 4, 12)
    data = prepare_trial_data(frame.assign(score=frame.y + np.random.default_rng(0).random(1500)))
    assert data.table.columns["score"].exclusion_reason == REASON_PERFECT_PREDICTOR


@pytest.mark.parametrize(
    ("row_count", "values", "other_findings"),
    [
        (600, np.where(IS_POSITIVE ^ (np.arange(600) % 100 == 0), UNIFORM, np.nan), []),
        (600, np.where(IS_POSITIVE & (UNIFORM < 0.5), UNIFORM, np.nan), []),
        (600, IS_POSITIVE * 4 + np.random.default_rng(1).normal(size=600), []),
        (240, LEAKING_COLUMNS["zero for one class"], [FindingKind.SENTINEL_VALUES]),
    ],
    ids=["a few errors", "half of one class", "overlapping classes", "too few rows"],
)
def test_a_suspicious_column_is_reported_and_stays_a_feature(row_count, values, other_findings):
    best_model = train_model(CUSTOMERS.assign(leaky=values)[:row_count], NEWTON_SETTINGS)
    assert "leaky" in [feature.name for feature in best_model.model.features]
    finding_kinds = [finding.kind for finding in best_model.findings]
    assert finding_kinds == [FindingKind.SUSPICIOUS_COLUMN, *other_findings]
    assert best_model.findings[0].message.startswith("leaky ")


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([60, 300, 1200]), st.sampled_from([0.02, 0.5]))
def test_noise_columns_are_never_suspected(seed, row_count, positive_rate):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 30))).add_prefix("x")
    frame["x0"] = frame.x0.where(rng.random(row_count) < 0.05)
    frame["town"] = [f"t{code}" for code in rng.integers(0, row_count // 3, row_count)]
    frame["y"] = np.arange(row_count) < max(2, positive_rate * row_count)
    data = prepare_trial_data(frame)
    assert not data.suspected_leaks
    exclusion_reasons = [column.exclusion_reason for column in data.table.columns.values()]
    assert REASON_PERFECT_PREDICTOR not in exclusion_reasons


@pytest.mark.parametrize("values", [LEAKING_COLUMNS["zero for one class"], IS_POSITIVE])
def test_screening_ignores_the_labels_of_test_rows(values):
    data = prepare_trial_data(CUSTOMERS.assign(leaky=values), {"dataset.keep": ["leaky"]})
    table = replace(data.table, force_included=())
    expected = screen_for_leakage(table, data.split)
    assert expected.table.columns["leaky"].exclusion_reason

    altered_labels = table.labels.copy()
    altered_labels[data.split.test_indices] = 0
    actual = screen_for_leakage(replace(table, labels=altered_labels), data.split)
    assert actual.table.columns == expected.table.columns
    assert actual.univariate_aucs == expected.univariate_aucs


@pytest.mark.parametrize("class_separation", [1, 2, 3, 4])
def test_univariate_auc_approximates_the_exact_roc_auc(class_separation):
    frame = make_customers(3000)
    frame["x"] = class_separation * (frame.y == "yes") + np.random.default_rng(1).normal(size=3000)
    data = prepare_trial_data(frame)
    aucs = compute_univariate_aucs(data.table, data.split.non_test_indices, None)
    assert aucs["x"] == pytest.approx(roc_auc_score(frame.y, frame.x), abs=0.025)
