"""SGD and Adam against reference implementations, and their compilation, batches and failures."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    REPOSITORY_ROOT,
    fit_prepared_data,
    make_config,
    make_customers,
    make_text_data,
    prepare_trial_data,
    train_model,
)

from logitlab.config.compose import compose_command_line
from logitlab.solver import loss_evaluation, tf_runtime
from logitlab.solver.gradient_descent import PADDING_INDEX, BatchSampler, initialize_coefficients
from logitlab.solver.result import DivergenceError
from logitlab.solver.tf_runtime import tf
from logitlab.training.plan import plan_trials

UNLIMITED_TRACES = 10**6


def train_from_arguments(*arguments):
    """Train the single trial of a command line, without a tracking store."""
    (trial,) = plan_trials(compose_command_line(arguments).trials)[0].trials
    return fit_prepared_data(trial.data, trial.config)


def test_zoo_matches_a_numpy_reference_at_every_logged_step():
    zoo = pd.read_csv(REPOSITORY_ROOT / "data/zoo.csv")
    row_count = 101
    terms = np.c_[np.ones(row_count), zoo.iloc[:, 1:-1]]
    one_hot_labels = pd.get_dummies(zoo.type).to_numpy(float)
    coefficients = np.zeros((17, 7))
    expected_losses = []
    for _ in range(3001):
        log_probabilities = log_softmax(terms @ coefficients, axis=1)
        expected_losses.append(-(one_hot_labels * log_probabilities).sum() / row_count)
        coefficients -= 0.01 * terms.T @ (np.exp(log_probabilities) - one_hot_labels) / row_count

    history = dict(train_from_arguments("experiment=zoo", "model.init=zeros").fit_result.history)
    assert list(history) == list(range(0, 3001, 300))
    losses = [metrics["loss"] for metrics in history.values()]
    np.testing.assert_allclose(losses, expected_losses[::300], atol=1e-9)
    assert round(history[300]["loss"], 6) == 0.845745
    assert round(history[3000]["loss"], 6) == 0.248456
    assert round(history[3000]["accuracy"], 4) == 0.9505


def test_adam_matches_keras_given_the_same_initialization_and_batch_order():
    best_model = train_from_arguments("experiment=iris", "optimizer.epochs=20")
    data = best_model.trial.data
    batches = BatchSampler(np.arange(120), batch_size=1, seed=0).draw_batches(2400)
    row_indices = data.split.non_test_indices[batches[:, 0]]
    features = data.table.frame.iloc[row_indices, :4].to_numpy("float32")
    labels = data.table.labels[row_indices]

    initial_coefficients = initialize_coefficients("glorot", output_count=3, term_count=5, seed=0)
    keras_model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(3)])
    keras_model.set_weights([initial_coefficients[:, 1:].T, initial_coefficients[:, 0]])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    keras_model.compile(tf.keras.optimizers.Adam(0.001), loss, steps_per_execution=120)
    keras_model.fit(features, labels, batch_size=1, shuffle=False, verbose=0)

    coefficients = np.concatenate([effect.coefficients for effect in best_model.model.effects])
    np.testing.assert_allclose(coefficients, keras_model.get_weights()[0], atol=1e-4)
    assert [step for step, _ in best_model.fit_result.history] == list(range(0, 2401, 120))


def test_exam_preset_reaches_full_accuracy_scaled_and_stays_finite_unscaled():
    assert train_from_arguments("experiment=exam").metrics["accuracy"] == 1
    history = train_from_arguments("experiment=exam", "features.scale=false").fit_result.history
    assert len(history) == 51
    assert np.isfinite([metrics["loss"] for _, metrics in history]).all()


def test_textbook_example_reaches_its_quoted_loss():
    points = pd.DataFrame(
        {"a": [1, 2, 3, 4, 5, 6], "b": [2, 3, 1, 3, 3, 2], "result": [0, 0, 0, 1, 1, 1]}
    )
    points.to_csv("points.csv", index=False)
    best_model = train_from_arguments(
        "experiment=exam", "points.csv", "dataset.target=result", "features.scale=false"
    )
    assert best_model.metrics["loss"] == pytest.approx(0.148, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "newton"])
def test_fit_is_the_same_without_xla_once_the_trace_limit_is_reached(monkeypatch, optimizer):
    monkeypatch.setattr(loss_evaluation, "MIN_XLA_OPERATIONS", 1000)
    monkeypatch.setattr(tf_runtime, "MAX_XLA_TRACES", UNLIMITED_TRACES)
    frame = make_text_data(300)[0].assign(shop=[f"s{index % 70}" for index in range(300)])
    settings = {
        "optimizer.name": optimizer,
        "optimizer.steps": 20,
        "optimizer.batch_size": 64,
        "split.folds": 0,
        "split.group": False,
        "dataset.text": ["note"],
        "features.min_level_count": 1,
    }
    expected = train_model(frame, settings).fit_result.coefficients

    monkeypatch.setattr(tf_runtime, "MAX_XLA_TRACES", 0)
    trace_count = tf_runtime.xla_trace_count
    actual = train_model(frame, settings).fit_result.coefficients
    np.testing.assert_allclose(actual, expected, atol=1e-8)
    train_model(frame[:250], settings)  # a new shape is not compiled either
    assert tf_runtime.xla_trace_count == trace_count


def test_one_compilation_serves_every_fold_and_trial(monkeypatch):
    monkeypatch.setattr(tf_runtime, "MAX_XLA_TRACES", UNLIMITED_TRACES)
    monkeypatch.setattr(tf_runtime, "MAX_TRACES", UNLIMITED_TRACES)
    data = prepare_trial_data(make_customers(173))
    trace_counts = []
    for learning_rate, alpha, step_count in [(0.1, 0.0, 30), (0.01, 0.5, 700), (0.3, 0.001, 10)]:
        settings = {
            "optimizer.lr": learning_rate,
            "optimizer.steps": step_count,
            "optimizer.batch_size": 16,
            "model.alpha": alpha,
            "model.l1_ratio": alpha,
        }
        fit_prepared_data(data, make_config(settings))
        trace_counts.append(tf_runtime.xla_trace_count)
    assert len(set(trace_counts)) == 1


def test_each_epoch_is_a_new_permutation_of_the_training_rows():
    sampler = BatchSampler(np.arange(10, 20), batch_size=4, seed=0)
    batches = [sampler.draw_batches(batch_count) for batch_count in (1, 4, 0, 4)]
    epochs = np.concatenate(batches).reshape(3, 12)
    for epoch in epochs:
        assert sorted(epoch) == [PADDING_INDEX, PADDING_INDEX, *range(10, 20)]
    assert len(set(map(tuple, epochs))) == 3


def test_fold_equals_a_separate_fit_on_its_training_rows():
    frame = make_customers(200)
    frame.loc[::7, "age"] = np.nan
    settings = {"optimizer.steps": 200, "optimizer.batch_size": None}
    best_model = train_model(frame, settings)
    data = best_model.trial.data
    fit_index = 2
    fold_coefficients = best_model.fit_result.coefficients[fit_index]
    intercept, effects = data.design.build_effects(fold_coefficients, fit_index)

    training_indices = data.split.non_test_indices[data.design.training_row_mask[fit_index]]
    expected = train_model(frame.iloc[training_indices], settings | NO_HOLDOUT_SETTINGS).model
    np.testing.assert_allclose(intercept, expected.intercept, atol=1e-9)
    np.testing.assert_allclose(effects[0].coefficients, expected.effects[0].coefficients, atol=1e-9)


@pytest.mark.parametrize(("optimizer", "learning_rate"), [("sgd", 0.5), ("adam", 0.01)])
def test_elastic_net_reaches_the_newton_optimum_with_exact_zeros(optimizer, learning_rate):
    frame = make_customers()
    settings = NO_HOLDOUT_SETTINGS | {"model.alpha": 0.05, "model.l1_ratio": 0.9}
    expected = train_model(frame, settings | NEWTON_SETTINGS).metrics
    optimizer_settings = {"optimizer.name": optimizer, "optimizer.lr": learning_rate}
    actual = train_model(frame, settings | optimizer_settings).metrics
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert actual["nonzero"] == expected["nonzero"] < 5
    assert actual["converged"]


def test_seed_determines_the_result():
    def compute_validation_loss(seed):
        settings = {"seed": seed, "optimizer.batch_size": 16, "optimizer.steps": 50}
        return train_model(make_customers(173), settings).metrics["val_loss"]

    loss = compute_validation_loss(seed=1)
    assert compute_validation_loss(seed=1) == loss
    assert compute_validation_loss(seed=2) != loss


def test_nonconvergence_is_reported():
    best_model = train_model(make_customers(), {"optimizer.steps": 3})
    assert not best_model.metrics["converged"]
    assert "not converge" in best_model.fit_result.notes[0]


@pytest.mark.parametrize("alpha", [0.0, 0.1])
def test_divergence_raises_an_error_that_names_the_learning_rate(alpha):
    settings = {"optimizer.name": "sgd", "optimizer.lr": 1e9, "model.alpha": alpha}
    with pytest.raises(DivergenceError, match=r"optimizer\.lr"):
        train_model(make_customers(), settings)
