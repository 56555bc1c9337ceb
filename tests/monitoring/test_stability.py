"""The population stability index (PSI), and the detection of shifted predictions."""

import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from support import (
    NEWTON_SETTINGS,
    make_correlated_data,
    make_customers,
    make_text_data,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.config.schema import ReadOptions
from logitlab.explain import sampling
from logitlab.monitoring.stability import compute_column_psis
from logitlab.prediction.predict import BatchPredictor
from logitlab.runtime import normalization


def fit_model(frame):
    return refit_locally(train_model(frame, NEWTON_SETTINGS | {"split.folds": 0})).model


def run_predictor(model, frame):
    """Return a `BatchPredictor` that has predicted all rows of `frame`."""
    predictor = BatchPredictor(model, frame, ReadOptions(), ())
    list(predictor.predict_batches())
    return predictor


def compute_sample_psis(predictor):
    return compute_column_psis(predictor.model, predictor.sampler.sample)


def compute_textbook_psi(reference, current):
    """Compute the PSI of two series, over their levels or the deciles of `reference`."""
    if reference.dtype.kind == "f":
        edges = [-np.inf, *reference.quantile(np.arange(1, 10) / 10), np.inf]
        reference = pd.cut(reference, edges)
        current = pd.cut(current, edges)
    reference = reference.value_counts(normalize=True)
    current = current.value_counts(normalize=True)
    return ((current - reference) * np.log(current / reference)).sum()


@pytest.fixture(scope="module")
def models():
    return {
        "small": fit_model(make_customers(60)),
        "binary": fit_model(make_customers(4000)),
        "multiclass": fit_model(make_customers(4000, class_count=4)),
    }


def test_psis_match_the_textbook_formula_and_contributions_sum_to_the_logit_shift(models):
    model = models["binary"]
    training_frame = make_customers(4000)
    new_frame = make_customers(3000, seed=1)
    is_selected = (new_frame.plan != "basic") | (new_frame.index % 2 == 0)
    new_frame = new_frame.assign(age=new_frame.age + 8)[is_selected]
    predictor = run_predictor(model, new_frame)

    psis = {name: index.psi for name, index in compute_sample_psis(predictor).items()}
    expected = {name: compute_textbook_psi(training_frame[name], new_frame[name]) for name in psis}
    assert psis == pytest.approx(expected, abs=0.01)
    assert list(psis) == ["age", "plan", "income"]

    training_probabilities = model.predict(training_frame, {}).p_yes
    new_probabilities = model.predict(new_frame, {}).p_yes
    shift = predictor.shift
    expected_psi = compute_textbook_psi(training_probabilities, new_probabilities)
    assert shift.stability_index.psi == pytest.approx(expected_psi, abs=0.005)
    assert shift.training_mean == pytest.approx(training_probabilities.mean())
    assert shift.current_mean == pytest.approx(new_probabilities.mean())
    logit_shift = logit(new_probabilities).mean() - logit(training_probabilities).mean()
    assert sum(shift.contribution_shifts.values()) == pytest.approx(logit_shift)
    assert shift.top_contributors[0] == "age"


@given(
    st.integers(1, 10**6),
    st.sampled_from(["small", "binary", "multiclass"]),
    st.sampled_from([1, 5, 30, 200, 5000]),
)
def test_rows_from_the_training_distribution_show_no_shift(models, seed, model_name, row_count):
    predictor = run_predictor(models[model_name], make_customers(row_count, seed))
    assert not predictor.shift_messages
    assert not any(index.has_major_shift for index in compute_sample_psis(predictor).values())


def test_a_multiclass_shift_is_attributed_to_its_column(models):
    new_frame = make_customers(500, seed=1)
    predictor = run_predictor(models["multiclass"], new_frame.assign(age=new_frame.age + 15))
    assert "by age" in predictor.shift_messages[0]


def test_a_shifted_mean_of_a_rare_class_is_detected_despite_a_low_psi():
    frame = make_customers(8000)
    frame["y"] = (frame.age - 40) / 12 + np.random.default_rng(3).logistic(size=8000) > 5
    new_frame = frame.assign(age=frame.age.mask(frame.index < 500, 85))
    predictor = run_predictor(fit_model(frame), new_frame)
    assert predictor.shift.stability_index.psi < 0.1
    assert predictor.shift_messages


def test_a_text_column_shifts_only_if_its_token_counts_change():
    model = refit_locally(train_model(make_text_data(1500)[0], NEWTON_SETTINGS)).model
    new_frame = make_text_data(800, seed=1)[0]
    assert not compute_sample_psis(run_predictor(model, new_frame))["note"].has_major_shift
    truncated_frame = new_frame.assign(note=new_frame.note.str[:20])
    assert compute_sample_psis(run_predictor(model, truncated_frame))["note"].has_major_shift


def test_every_entry_point_reports_a_shift_within_the_training_range(cli_runner, caplog):
    trained = logitlab.train(make_customers(1000), "y", {"optimizer": "newton", "report": False})
    new_frame = make_customers(2000, seed=1)
    shifted_frame = new_frame[new_frame.age > 45]
    stable_path = save_csv(new_frame.drop(columns="y"), "stable.csv")
    shifted_path = save_csv(shifted_frame.drop(columns="y"), "shifted.csv")

    assert not cli_runner("predict", "table-y/1", stable_path, "--strict").stderr
    message = cli_runner("predict", "table-y/1", shifted_path).stderr.strip()
    assert message.startswith("The predictions have shifted: the mean probability of yes is")
    assert message.endswith("by age.")
    strict_result = cli_runner(
        "predict", "table-y", shifted_path, "--strict", "-o", "out", expected_exit_code=2
    )
    assert message in strict_result.stderr

    with caplog.at_level(logging.WARNING, "logitlab"):
        for model in (trained, logitlab.load("table-y")):
            for frame in (new_frame, shifted_frame, new_frame[:0]):
                model.predict(frame)
    assert caplog.messages == [message, message]


def test_the_reservoir_sample_is_uniform_over_chunks_and_skips_zero_weights(models, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_SIZE", 3000)
    sampler = sampling.ReservoirSampler(models["small"])
    for row_indices in np.split(np.arange(50_000), [20_000, 21_000, 30_000]):
        sampler.add_chunk(pd.DataFrame({"row": row_indices}), row_indices % 2.0)
    sampled_indices = sampler.sample.frame.row
    assert sampled_indices.nunique() == 3000
    assert set(sampled_indices % 2) == {1}
    np.testing.assert_allclose(np.bincount(sampled_indices // 10_000), 600, atol=90)


def test_column_name_matching_is_linear_in_the_column_count(monkeypatch):
    frame = make_correlated_data(60, 300, 2)
    best_model = train_model(frame, NEWTON_SETTINGS | {"split.folds": 0})
    cleaned_names = []
    to_clean_string = normalization.to_clean_string

    def record_name(name):
        cleaned_names.append(name)
        return to_clean_string(name)

    monkeypatch.setattr(normalization, "to_clean_string", record_name)
    model = refit_locally(best_model).model
    renamed_sample = sampling.WeightedSample(frame.rename(columns=str.upper), np.ones(60))
    assert len(compute_column_psis(model, renamed_sample)) == 300
    assert 300 < len(cleaned_names) < 20 * 300
