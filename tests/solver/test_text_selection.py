"""Token terms reach the optimum, combine with other effects, and are selected only if useful."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    get_interaction_names,
    make_text_data,
    prepare_trial_data,
    refit_locally,
    train_model,
    tune_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.explain.contributions import compute_reason_codes, explain_predictions
from logitlab.runtime.kinds import TEXT
from logitlab.training.best_model import TrainingFit
from logitlab.workflows.unpack import compute_coefficients, verify_against_fit

PATH_SETTINGS = NEWTON_SETTINGS | {"model.alpha": "auto"}


def get_text_feature_names(model):
    return [feature.name for feature in model.features if feature.kind is TEXT]


def get_finding_messages(best_model, kind):
    return [finding.message for finding in best_model.findings if finding.kind is kind]


def refit_and_verify(best_model):
    """Refit, and verify the saved form of both the evaluated and the final model."""
    best_model = refit_locally(best_model)
    evaluated_fit = TrainingFit(best_model.trial.data, best_model.fit_result)
    verify_against_fit(best_model.evaluated_model, evaluated_fit)
    verify_against_fit(best_model.model, best_model.final_fit)
    return best_model


@pytest.mark.parametrize(
    ("class_count", "settings", "tolerance"),
    [
        (2, NEWTON_SETTINGS, 1e-4),
        (3, NEWTON_SETTINGS, 1e-4),
        (3, NEWTON_SETTINGS | {"model.l1_ratio": 0.5}, 1e-4),
        (2, {"optimizer.batch_size": None}, 2e-3),
        (2, {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.batch_size": None}, 2e-3),
        (3, {"optimizer.batch_size": 128, "optimizer.lr": 0.001}, 0.03),
    ],
)
def test_every_optimizer_reaches_the_scikit_learn_optimum(class_count, settings, tolerance):
    row_count = 300
    alpha = 0.05
    frame = make_text_data(row_count, class_count=class_count)[0]
    best_model = train_model(frame, NO_HOLDOUT_SETTINGS | {"model.alpha": alpha} | settings)

    data = best_model.trial.data
    design = data.design
    terms = design.to_scaled_dense(
        design.compute_scaling(True), 0, np.arange(design.term_count), np.arange(row_count)
    )
    features = terms[1:].T  # without the intercept
    l1_ratio = settings.get("model.l1_ratio", 0)
    reference = LogisticRegression(
        alpha=alpha * row_count,
        l1_ratio=l1_ratio,
        solver="saga" if l1_ratio else "newton-cg",
        tol=1e-7,
        max_iter=5000,
    ).fit(features, design.labels)

    probabilities = best_model.model.predict(frame.iloc[data.split.non_test_indices]).iloc[:, 1:]
    assert np.abs(probabilities - reference.predict_proba(features)).mean(axis=None) < tolerance


def test_token_scaling_of_a_fold_ignores_its_validation_labels():
    frame = make_text_data(400)[0].assign(case=np.arange(400), day=np.arange(400))
    settings = {"split.time": "day", "dataset.drop": "case"}
    data = prepare_trial_data(frame, settings)
    gain = data.design.text_blocks[0].gain

    is_late = frame.index >= data.split.partition_offsets[2]
    flipped_frame = frame.assign(y=frame.y.mask(is_late, 1 - frame.y))
    flipped_gain = prepare_trial_data(flipped_frame, settings).design.text_blocks[0].gain
    np.testing.assert_allclose(gain[1:3], flipped_gain[1:3], atol=1e-9)
    assert np.abs(gain[3] - flipped_gain[3]).max() > 0.1  # fit 3 trains on flipped labels


@pytest.mark.slow
@pytest.mark.parametrize(("script", "class_count"), [("latin", 4), ("korean", 2), ("chinese", 2)])
def test_text_only_model_beats_tfidf_and_recovers_the_signal_words(script, class_count):
    options = {
        "class_count": class_count,
        "script": script,
        "numeric_effect": lambda frame: 0,
        "token_effect": 2.5,
    }
    train, _, signal_words_by_class = make_text_data(2000, **options)
    test = make_text_data(4000, 1, **options)[0]
    best_model = refit_and_verify(tune_model(train[["note", "y"]]))

    analyzer = "word" if script == "latin" else "char"
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), analyzer=analyzer)
    train_matrix = vectorizer.fit_transform(train.note)
    test_matrix = vectorizer.transform(test.note)
    loss = compute_log_loss(best_model.model, test)
    for alpha in 1, 0.3, 0.1, 0.03:
        reference = LogisticRegression(alpha=alpha, max_iter=500).fit(train_matrix, train.y)
        assert loss < log_loss(test.y, reference.predict_proba(test_matrix))

    evaluated_loss = compute_log_loss(best_model.evaluated_model, test)
    assert best_model.metrics["val_loss"] == pytest.approx(evaluated_loss, abs=0.05)

    top_tokens_by_class = best_model.compute_importance().top_tokens
    for top_tokens, signal_words in zip(top_tokens_by_class, signal_words_by_class, strict=True):
        assert len(top_tokens.tokens) >= 4
        for token in top_tokens.tokens[:4]:
            assert any(token in word or word in token for word in signal_words)


@pytest.mark.slow
def test_tokens_splines_and_interactions_are_learned_jointly():
    def compute_numeric_effect(frame):
        return 2 * np.abs(frame.age) - 1.6 + 1.5 * frame.age * frame.spend

    train = make_text_data(4000, numeric_effect=compute_numeric_effect)[0]
    test, oracle_loss, _ = make_text_data(10_000, 1, numeric_effect=compute_numeric_effect)
    model = refit_and_verify(tune_model(train)).model
    assert get_text_feature_names(model) == ["note"]
    assert get_interaction_names(model) == {"age:spend"}

    loss = compute_log_loss(model, test)
    numeric_model = refit_locally(train_model(train.drop(columns="note"), INTERACTION_SETTINGS))
    excess_loss_without_text = compute_log_loss(numeric_model.model, test) - oracle_loss
    assert loss < oracle_loss + excess_loss_without_text / 3
    all_rows_model = train_model(train, INTERACTION_SETTINGS | {"split.test": 0.0}).model
    assert loss < 1.01 * compute_log_loss(all_rows_model, test)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [PATH_SETTINGS, SPLINE_SETTINGS, {"optimizer.steps": 300}],
    ids=["path", "splines", "adam"],
)
def test_uninformative_text_is_excluded(settings):
    frame = make_text_data(1500, token_effect=2.5)[0]
    frame = frame.assign(chatter=make_text_data(1500, 7)[0].note)
    best_model = refit_and_verify(train_model(frame, settings))
    assert get_text_feature_names(best_model.model) == ["note"]
    assert get_text_feature_names(best_model.evaluated_model) == ["note"]
    assert "chatter" in get_finding_messages(best_model, FindingKind.DROPPED_TEXT)[0]
    assert len(best_model.model.predict(frame.drop(columns="chatter"))) == 1500
    assert not compute_coefficients(best_model).table.term.str.contains("chatter").any()


def test_uninformative_text_is_selected_if_it_is_configured_or_the_only_feature():
    frame = make_text_data(400, token_effect=0)[0]
    default_model = refit_and_verify(train_model(frame, SPLINE_SETTINGS)).model
    assert get_text_feature_names(default_model) == []
    configured_model = train_model(frame, PATH_SETTINGS | {"dataset.text": "note"}).model
    assert get_text_feature_names(configured_model) == ["note"]
    text_only = train_model(frame[["note", "y"]], PATH_SETTINGS)
    assert get_text_feature_names(text_only.model) == ["note"]
    assert get_finding_messages(text_only, FindingKind.NO_BETTER_THAN_BASELINE)


def test_personal_names_are_selected_only_for_a_large_improvement():
    def select_texts(frame):
        return get_text_feature_names(train_model(frame, PATH_SETTINGS).model)

    def convert_to_names(frame):
        return frame.drop(columns="note").assign(Name=frame.note.str.title())

    weak_signal = make_text_data(2500, token_effect=1)[0]
    strong_signal = make_text_data(2500, token_effect=4)[0]
    assert select_texts(weak_signal) == ["note"]
    assert select_texts(convert_to_names(weak_signal)) == []
    assert select_texts(convert_to_names(strong_signal)) == ["Name"]


def make_mixed_data(row_count, seed):
    """Return text data with missing values, weights (`n`), groups (`shop`) and times (`day`)."""
    frame = make_text_data(row_count, seed, token_effect=2.5)[0]
    row_indices = np.arange(row_count)
    return frame.assign(
        note=frame.note.mask(row_indices % 9 == 0),
        spend=frame.spend.mask(row_indices % 7 == 0),
        n=1 + row_indices % 3,
        shop=[f"s{index % 90}" for index in row_indices],
        day=row_indices * 150 // row_count,
    )


@cache
def prepare_mixed_problem():
    """Return training rows, test rows, and the test loss of a model without the text."""
    train = make_mixed_data(1500, seed=0)
    test = make_mixed_data(4000, seed=1)
    model_without_text = train_model(train.drop(columns="note"), NEWTON_SETTINGS).model
    return train, test, compute_log_loss(model_without_text, test)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        SPLINE_SETTINGS | {"dataset.weight": "n", "model.class_weight": "balanced"},
        SPLINE_SETTINGS | {"split.group": "shop", "features.monotone": {"age": "up"}},
        SPLINE_SETTINGS | {"split.time": "day", "model.name": "softmax"},
        PATH_SETTINGS
        | {"model.l1_ratio": 1.0, "features.pairs": [["age", "spend"]], "select.rule": "one_se"},
        PATH_SETTINGS | {"split.folds": 0, "split.validation": 0.2, "model.threshold": "f1"},
        {"features.basis": "spline", "optimizer.steps": 300, "model.alpha": 0.01},
    ],
    ids=["weights", "groups", "time", "lasso", "holdout", "adam"],
)
def test_text_reduces_the_loss_in_combination_with_other_settings(settings):
    train, test, loss_without_text = prepare_mixed_problem()
    best_model = refit_and_verify(train_model(train, settings))
    assert compute_log_loss(best_model.model, test) < 0.85 * loss_without_text
    assert "note has" in " ".join(compute_coefficients(best_model).table.term)


@pytest.mark.slow
def test_tokens_are_fitted_on_all_rows_when_the_search_subsamples(monkeypatch):
    train = make_text_data(3000, class_count=3)[0]
    test = make_text_data(5000, 1, class_count=3)[0]
    expected_loss = compute_log_loss(train_model(train, SPLINE_SETTINGS).model, test)
    monkeypatch.setattr("logitlab.solver.empirical_bayes.MAX_SEARCH_ROW_COUNT", 800)
    model = refit_and_verify(train_model(train, SPLINE_SETTINGS)).evaluated_model
    assert compute_log_loss(model, test) == pytest.approx(expected_loss, rel=0.01)


def test_reason_codes_name_the_contributing_tokens():
    frame, _, (negative_words, positive_words) = make_text_data(1500, token_effect=2.5)
    model = train_model(frame, PATH_SETTINGS).model
    other_word = frame.note[0].split()[0]
    notes = [
        f"{positive_words[0].upper()}S {other_word}",
        f"{other_word}, {negative_words[0]} {negative_words[1]}",
        None,
    ]
    rows = pd.DataFrame({"age": [0, 0, 5], "spend": 0, "note": notes})
    predicted_labels = model.select_class_indices(model.predict_log_probabilities(rows, {}))
    reasons = compute_reason_codes(model, rows, rows, predicted_labels, 2, False)
    assert reasons.reason_1.tolist() == ["note", "note", "age"]
    assert reasons.words_1[0].startswith(f"{positive_words[0]}s")
    assert negative_words[0] in reasons.words_1[1]
    assert negative_words[1] in reasons.words_1[1]
    assert reasons.words_1[2] == reasons.words_2[2] == ""

    probabilities = model.predict(rows).iloc[:, 1:].max(axis=1)
    log_odds = np.log(probabilities / (1 - probabilities))
    np.testing.assert_allclose(explain_predictions(model, rows).sum(axis=1), log_odds)
