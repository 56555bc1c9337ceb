"""`features.log`, combined with splines, interactions, constraints and sentinel values."""

import numpy as np
import pandas as pd
import pytest
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    make_interaction_data,
    refit_locally,
    render_best_model_report,
    train_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.monitoring.drift import detect_breaking_changes
from logitlab.runtime.feature import DataWarningKind
from logitlab.runtime.serialization import load_model, save_model
from logitlab.workflows.unpack import verify_against_fit

LOG_SETTINGS = {"features.log": ["a"], "split.folds": 2}


def make_lognormal_data(row_count, seed=0):
    """Return rows with a lognormal, partly missing column `a`, and the true model's loss."""
    frame, true_loss = make_interaction_data(row_count, seed)
    return frame.assign(a=np.exp(3 * frame.a).mask(frame.index % 20 == 0)), true_loss


def apply_log(frame):
    return frame.assign(a=np.log(frame.a))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        NEWTON_SETTINGS,
        NEWTON_SETTINGS | {"features.pairs": [["a", "b"]], "model.alpha": 0.0},
        NEWTON_SETTINGS | {"features.basis": "spline"},
        SPLINE_SETTINGS | {"features.monotone": {"a": "up"}},
        INTERACTION_SETTINGS,
    ],
)
def test_log_transform_equals_training_on_the_logarithm(settings, tmp_path):
    frame, _ = make_lognormal_data(800)
    test_frame, _ = make_lognormal_data(500, seed=1)
    best_model = refit_locally(train_model(frame, settings | LOG_SETTINGS))
    reference = refit_locally(train_model(apply_log(frame), settings | {"split.folds": 2})).model
    verify_against_fit(best_model.model, best_model.final_fit)
    save_model(best_model.model, tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")
    if best_model.trial.config.learns_smoothness:
        # The fit depends on the folds, and the fold assignment depends on the raw values.
        expected_loss = compute_log_loss(reference, apply_log(test_frame))
        assert compute_log_loss(model, test_frame) == pytest.approx(expected_loss, rel=0.02)
    else:
        expected = reference.predict(apply_log(test_frame), {})
        pd.testing.assert_frame_equal(model.predict(test_frame, {}), expected, atol=1e-5, rtol=0)
    assert FindingKind.OUTLIERS not in [finding.kind for finding in best_model.findings]
    assert not list(detect_breaking_changes(best_model.model, test_frame))
    assert 0.5 < best_model.model.make_example_row()["a"] < 2


def test_shape_function_uses_the_original_units():
    frame, _ = make_lognormal_data(1500)
    test_frame, true_loss = make_lognormal_data(3000, seed=1)
    best_model = train_model(frame, INTERACTION_SETTINGS | LOG_SETTINGS)
    assert compute_log_loss(best_model.model, test_frame) < 1.1 * true_loss
    shape = best_model.compute_importance().shape_functions["a"]
    assert min(shape.curves[0].axis.knots) > 0
    assert float(shape.contrast.higher_odds_value) > 5
    assert "a:b" in render_best_model_report(best_model)


@pytest.mark.parametrize("alpha", [0.0, 0.01])
def test_nonpositive_value_is_clipped_or_imputed_unless_it_is_a_sentinel(alpha):
    frame, _ = make_lognormal_data(800)
    frame.loc[frame.index[frame.y == 1][:60], "a"] = 0
    frame.loc[frame.index[frame.y == 0][:3], "a"] = 0
    settings = NEWTON_SETTINGS | LOG_SETTINGS | {"dataset.missing": ["0"], "model.alpha": alpha}
    rows = frame.iloc[[0] * 3].assign(a=[-1, np.nan, 0])
    warning_counts = {}
    predictions = train_model(frame, settings).model.predict(rows, warning_counts)
    negative_probability, missing_probability, sentinel_probability = predictions.p_1
    assert missing_probability < sentinel_probability - 0.1
    if alpha:
        assert negative_probability < missing_probability
        expected_kind = DataWarningKind.OUTLIER_CLIPPED
    else:  # an unregularized model clips nothing
        assert negative_probability == missing_probability
        expected_kind = DataWarningKind.OUTLIER_IMPUTED
    warnings = [(warning.kind, count) for warning, count in warning_counts.items()]
    assert warnings == [(expected_kind, 1)]
