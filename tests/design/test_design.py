"""The shared design gives each fit the results of preprocessing its own rows alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    fit_prepared_data,
    make_config,
    make_customers,
    prepare_trial_data,
    train_model,
)

from logitlab.design.builder import build_design
from logitlab.solver.result import FoldPredictor


def make_mixed_data(class_count):
    """Add missing values, an outlier, a high-cardinality column and a binary one to customers."""
    frame = make_customers(900, class_count=class_count)
    rng = np.random.default_rng(1)
    frame.loc[rng.random(900) < 0.15, "age"] = np.nan
    frame.loc[5, "income"] = 4e5
    return frame.assign(
        town=[f"t{code}" for code in rng.permutation(900) % 70], owns=rng.integers(0, 2, 900)
    )


def fit_reference_pipeline(frame, alpha, standardize):
    """Fit the scikit-learn equivalent of a linear model on rows of `make_mixed_data`."""
    scaler = StandardScaler() if standardize else "passthrough"
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), scaler), ["age", "income", "owns"]),
        (MissingIndicator(), ["age"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["plan", "town"]),
    )
    classifier = LogisticRegression(alpha=alpha * len(frame), solver="newton-cholesky", tol=1e-10)
    return make_pipeline(encoder, classifier).fit(frame, frame.y)


@pytest.mark.slow
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("class_count", [2, 3])
def test_fold_losses_match_a_pipeline_fitted_per_fold(class_count, standardize):
    frame = make_mixed_data(class_count)
    if not standardize:
        frame["income"] /= 1e5  # the reference needs moderate units to converge
    settings = {"model.alpha": 0.01, "features.scale": standardize, "split.test": 0.1}
    best_model = train_model(frame, NEWTON_SETTINGS | settings)
    design = best_model.trial.data.design
    assert len(design.blocks[-1].codes) == 1  # `town` is stored sparsely

    predictor = FoldPredictor(design, best_model.fit_result.link, 1)
    predictions = predictor.predict_out_of_fold(best_model.fit_result.coefficients, 0.5)
    fold_losses = predictor.compute_metric_by_fold(predictions, "loss")
    non_test_rows = frame.iloc[best_model.trial.data.split.non_test_indices]
    for fit_index, validation_slice in predictor.validation_folds:
        training_rows = non_test_rows[design.training_row_mask[fit_index]]
        validation_rows = non_test_rows.iloc[validation_slice]
        pipeline = fit_reference_pipeline(training_rows, 0.01, standardize)
        expected = log_loss(validation_rows.y, pipeline.predict_proba(validation_rows))
        assert fold_losses[fit_index - 1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "newton"])
def test_served_model_has_the_reported_training_loss(optimizer):
    dates = pd.date_range("2022-01-01", periods=900, freq="29h").where(np.arange(900) % 9 > 0)
    frame = make_mixed_data(3).assign(when=dates)
    best_model = train_model(
        frame, NO_HOLDOUT_SETTINGS | {"optimizer.name": optimizer, "optimizer.steps": 50}
    )
    probabilities = best_model.model.predict(frame).iloc[:, 1:]
    assert log_loss(frame.y, probabilities) == pytest.approx(best_model.metrics["loss"], abs=1e-9)


def test_test_rows_do_not_affect_the_model():
    frame = make_mixed_data(2)
    settings = NEWTON_SETTINGS | {"model.alpha": "auto", "model.threshold": "f1"}
    data = prepare_trial_data(frame, settings)
    replacements = {"age": 1e6, "income": np.nan, "plan": "new", "town": "t1", "owns": 9}
    changed_frame = frame.copy()
    changed_frame.loc[data.split.test_indices, list(replacements)] = list(replacements.values())
    changed_table = replace(data.table, frame=changed_frame.set_axis(data.table.frame.index))
    changed_design = build_design(changed_table, data.split, data.encoding)
    changed_data = replace(data, table=changed_table, design=changed_design)

    original = fit_prepared_data(data, make_config(settings))
    changed = fit_prepared_data(changed_data, make_config(settings))
    assert changed.model.features == original.model.features
    assert changed.model.threshold == original.model.threshold
    assert changed.metrics["alpha"] == original.metrics["alpha"]
    for effect, expected in zip(changed.model.effects, original.model.effects, strict=True):
        np.testing.assert_array_equal(effect.coefficients, expected.coefficients)
        np.testing.assert_array_equal(effect.term_means, expected.term_means)
    assert changed.metrics["test_loss"] != original.metrics["test_loss"]


def test_sample_weights_equal_repeated_rows():
    frame = make_mixed_data(3).drop(columns="town").assign(w=np.arange(900) % 4)
    repeated_frame = frame.loc[frame.index.repeat(frame.w)].drop(columns="w")
    settings = NO_HOLDOUT_SETTINGS | NEWTON_SETTINGS
    weighted = train_model(frame, settings | {"dataset.weight": "w"})
    repeated = train_model(repeated_frame, settings)
    pd.testing.assert_frame_equal(
        weighted.model.predict(frame), repeated.model.predict(frame), atol=1e-6
    )
    for metric in ("loss", "accuracy"):
        assert weighted.metrics[metric] == pytest.approx(repeated.metrics[metric], abs=1e-7)


def test_unregularized_probabilities_are_invariant_to_units():
    frame = make_customers()
    rescaled_frame = frame.assign(income=frame.income / 1000)
    settings = NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | {"model.alpha": 0.0, "features.scale": False}
    original = train_model(frame, settings).model.predict(frame)
    rescaled = train_model(rescaled_frame, settings).model.predict(rescaled_frame)
    np.testing.assert_allclose(original.p_yes, rescaled.p_yes, atol=1e-7)
