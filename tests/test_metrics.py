"""Classification metrics against scikit-learn, and threshold tuning against exhaustive search."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn import metrics

from logitlab.metrics import Predictions


def make_predictions(seed, class_count, positive_index=1):
    """Return weighted predictions in which every class occurs and the even rows are tied."""
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(class_count), rng.integers(0, class_count, 40)]
    row_count = len(labels)
    noise = rng.normal(size=(class_count, row_count))
    logits = (noise + np.eye(class_count)[labels].T).round(1)
    logits[:, ::2] = logits[:, :1]
    logits += 1e-3 * np.arange(class_count)[:, None]  # no ties between the classes of one row
    logits[:, 1::2] *= 1 + rng.random(row_count)[1::2]  # no ties between odd rows
    sample_weight = rng.random(row_count) + 0.1
    return Predictions(log_softmax(logits, axis=0), labels, sample_weight, positive_index, 0.4)


@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(0, 1))
def test_metrics_match_scikit_learn(seed, class_count, positive_index):
    predictions = make_predictions(seed, class_count, positive_index)
    labels = predictions.labels
    predicted_labels = predictions.predicted_labels
    probabilities = np.exp(predictions.log_probabilities).T
    weighting = {"sample_weight": predictions.sample_weight}
    if class_count == 2:
        averaging = {"pos_label": positive_index}
        indicators = labels == positive_index
        ranking_scores = probabilities[:, positive_index]
    else:
        averaging = {"average": "macro"}
        indicators = np.eye(class_count)[labels]
        ranking_scores = probabilities
    expected = {
        "loss": metrics.log_loss(labels, probabilities, **weighting),
        "accuracy": metrics.accuracy_score(labels, predicted_labels, **weighting),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted_labels, **weighting),
        "precision": metrics.precision_score(
            labels, predicted_labels, zero_division=0, **averaging, **weighting
        ),
        "recall": metrics.recall_score(labels, predicted_labels, **averaging, **weighting),
        "f1": metrics.f1_score(labels, predicted_labels, average="macro", **weighting),
        "roc_auc": metrics.roc_auc_score(indicators, ranking_scores, **weighting),
        "average_precision": metrics.average_precision_score(
            indicators, ranking_scores, **weighting
        ),
    }
    assert predictions.compute_metrics() == pytest.approx(expected)


@given(
    st.integers(0, 10**6),
    st.sampled_from(["f1", "accuracy", "balanced_accuracy"]),
    st.integers(0, 1),
)
def test_best_threshold_matches_exhaustive_search(seed, metric_name, positive_index):
    predictions = make_predictions(seed, 2, positive_index)

    def compute_metric(threshold):
        return replace(predictions, threshold=threshold).compute_metrics([metric_name])[metric_name]

    probabilities = np.unique(np.exp(predictions.log_probabilities[positive_index]))
    midpoints = (probabilities[1:] + probabilities[:-1]) / 2
    expected = max(map(compute_metric, midpoints))
    assert compute_metric(predictions.find_best_threshold(metric_name)) == pytest.approx(expected)


def test_roc_auc_is_omitted_for_a_single_class():
    predictions = make_predictions(0, 2)
    assert "roc_auc" not in predictions[predictions.labels == 0].compute_metrics()
