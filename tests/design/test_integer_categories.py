"""The detection of integer-coded categories, and the shrinkage of rare levels."""

import numpy as np
import pandas as pd
import pytest
from support import (
    NEWTON_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    prepare_trial_data,
    refit_locally,
    train_model,
    tune_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.metadata import ModelMetadata
from logitlab.monitoring.drift import detect_column_drift


def make_coded_data(row_count, level_count, seed=0, class_count=2):
    """Return rows where `desk` is an integer-coded category.

    `age`, `visits` and `floor` are quantities, and `floor` has no effect. The effects of the desks
    do not depend on `seed`.
    """
    rng = np.random.default_rng([seed, 3])
    frame = pd.DataFrame(
        {
            "desk": rng.integers(level_count, size=row_count),
            "age": rng.integers(18, 90, row_count),
            "visits": rng.poisson(4, row_count),
            "floor": rng.integers(300, size=row_count),
        }
    )
    desk_effects = np.random.default_rng(0).normal(size=(class_count, level_count))
    logits = desk_effects[:, frame.desk]
    logits[0] += ((frame.age - 50) / 25) ** 2 + (frame.age >= 65) - 0.3 * frame.visits
    return frame.assign(y=(logits + rng.gumbel(size=logits.shape)).argmax(axis=0))


def detect_integer_categories(frame, settings=None):
    columns = prepare_trial_data(frame, {"features.codes": True} | (settings or {})).table.columns
    return [name for name, column in columns.items() if column.is_integer_category]


def list_detection_findings(best_model):
    return [
        finding for finding in best_model.findings if finding.kind is FindingKind.INTEGER_CATEGORIES
    ]


def list_drifted_columns(model, frame):
    drift_profile = ModelMetadata.from_model(model).drift_profile
    return list(detect_column_drift(drift_profile, model.features, frame, False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "level_count", "class_count"),
    [(1500, 60, 2), (3000, 500, 2), (3000, 100, 5), (100_000, 3000, 2)],
)
def test_categories_are_distinguished_from_quantities(row_count, level_count, class_count):
    for seed in range(3):
        frame = make_coded_data(row_count, level_count, seed, class_count)
        assert detect_integer_categories(frame) == ["desk"]


@pytest.mark.slow
def test_tune_treats_a_detected_category_as_declared_and_reports_it():
    frame = make_coded_data(2500, 150)
    frame["desk"] = frame.desk.mask(frame.index % 50 == 0)
    test_frame = make_coded_data(10_000, 150, seed=1)
    detected = tune_model(frame)
    declared = tune_model(frame, {"dataset.categorical": "desk"})
    numeric = train_model(frame, SPLINE_SETTINGS)
    detected_loss = compute_log_loss(detected.model, test_frame)
    assert detected_loss == pytest.approx(compute_log_loss(declared.model, test_frame))
    assert detected_loss < 0.92 * compute_log_loss(numeric.model, test_frame)
    (finding,) = list_detection_findings(detected)
    assert "desk" in finding.message
    assert not list_detection_findings(declared)


def test_integer_that_only_identifies_the_group_stays_numeric():
    rng = np.random.default_rng(0)
    shop = np.arange(4000) % 200
    frame = pd.DataFrame(
        {"shop": shop, "area": rng.permutation(900)[shop], "x": rng.normal(size=4000)}
    )
    frame["y"] = rng.normal(size=200)[shop] * 2 > rng.logistic(size=4000)
    assert "area" in detect_integer_categories(frame, {"split.group": False})
    assert detect_integer_categories(frame, {"split.group": "shop"}) == []


def test_detection_needs_folds_and_unconstrained_integers():
    frame = make_coded_data(3000, 60).assign(case=np.arange(3000))
    assert detect_integer_categories(frame, {"features.monotone": {"desk": "up"}}) == []
    assert detect_integer_categories(frame, {"split.folds": 0}) == []
    assert detect_integer_categories(frame.assign(desk=frame.desk + 0.5)) == []


def test_detection_ignores_the_test_rows():
    frame = make_coded_data(3000, 60).assign(case=np.arange(3000))
    settings = {"dataset.id": "case", "split.test": 0.6}
    non_test_indices = prepare_trial_data(frame, settings).split.non_test_indices
    shuffled_desks = np.random.default_rng(0).permutation(frame.desk[non_test_indices])
    frame.loc[non_test_indices, "desk"] = shuffled_desks
    assert detect_integer_categories(frame, settings) == []


def test_rare_levels_are_shrunk_instead_of_pooled_if_min_level_count_allows():
    frame = make_coded_data(5000, 1500).astype({"desk": str})
    test_frame = make_coded_data(5000, 1500, seed=1).astype({"desk": str})
    declaration = {"dataset.categorical": "desk"}
    settings = SPLINE_SETTINGS | declaration

    unpooled = refit_locally(train_model(frame, settings | {"features.min_level_count": 1})).model
    assert len(unpooled.features[0].levels) == frame.desk.nunique()
    assert not list_drifted_columns(unpooled, test_frame)

    pooled = refit_locally(train_model(frame, settings)).model
    assert pooled.features[0].has_pooled_level
    assert not list_drifted_columns(pooled, test_frame)
    assert compute_log_loss(unpooled, test_frame) < 0.98 * compute_log_loss(pooled, test_frame)

    unregularized = prepare_trial_data(frame, NEWTON_SETTINGS | declaration | {"model.alpha": 0})
    assert unregularized.design.features[0].has_pooled_level
