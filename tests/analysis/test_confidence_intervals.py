"""Test the metrics, their derivatives and intervals, and operating points, on simulated data."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp, ttest_rel
from sklearn import metrics

from logitlab.analysis.confidence_intervals import estimate_metric_differences, estimate_metrics
from logitlab.analysis.linearization import linearize_metrics
from logitlab.analysis.operating_points import compute_operating_points
from logitlab.metrics import Predictions
from logitlab.runtime.model import compute_log_probabilities

SEEDS = st.integers(0, 10**6)
LOGIT_DECIMALS = st.sampled_from([0, 9])  # 0 gives many ties


def simulate_predictions(
    seed,
    row_count,
    class_count=2,
    rarity=0.0,
    logit_scale=1.0,
    group_size=1,
    is_weighted=False,
    decimals=9,
):
    """Return the predictions of a model, those of a noisier model, and the group ids or None.

    `rarity` is subtracted from the logit of class 1. The rows of a group share most of their noise.
    """
    rng = np.random.default_rng(seed)
    group_ids = np.arange(row_count) // group_size

    def draw_noise():
        group_noise = rng.normal(size=(class_count, group_ids[-1] + 1))[:, group_ids]
        return 0.8 * group_noise + 0.6 * rng.normal(size=(class_count, row_count))

    logits = (logit_scale * draw_noise()).round(decimals)
    logits[1] -= rarity
    unobserved_effects = draw_noise()
    true_logits = logits + unobserved_effects if group_size > 1 else logits
    labels = (true_logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    sample_weight = rng.lognormal(0, 0.8, row_count) if is_weighted else np.ones(row_count)
    threshold = 0.1 if rarity else 0.5

    def make_predictions(model_logits):
        log_probabilities = compute_log_probabilities(model_logits, "softmax")
        return Predictions(log_probabilities, labels, sample_weight, 1, threshold)

    noisy_predictions = make_predictions(logits + 0.4 * draw_noise())
    return make_predictions(logits), noisy_predictions, group_ids if group_size > 1 else None


def round_log_probabilities(predictions):
    """Remove rounding noise, so that logitlab and the reference see the same ties."""
    return replace(predictions, log_probabilities=predictions.log_probabilities.round(13))


def compute_sklearn_metrics(predictions):
    labels = predictions.labels
    predicted_labels = predictions.predicted_labels
    probabilities = np.exp(predictions.log_probabilities).T
    class_count = probabilities.shape[1]
    is_binary = class_count == 2
    weighting = {"sample_weight": predictions.sample_weight}
    averaging = weighting | {"average": "binary" if is_binary else "macro"}

    def average_one_vs_rest(metric):
        class_indices = [1] if is_binary else range(class_count)
        return np.mean(
            [
                metric(labels == index, probabilities[:, index], **weighting)
                for index in class_indices
            ]
        )

    def compute_ks_statistic(*arguments, **options):
        false_positive_rate, recall, _ = metrics.roc_curve(*arguments, **options)
        return np.abs(recall - false_positive_rate).max()

    brier_probabilities = probabilities[:, 1] if is_binary else probabilities
    roc_auc = average_one_vs_rest(metrics.roc_auc_score)
    return {
        "loss": metrics.log_loss(labels, probabilities, **weighting),
        "brier": metrics.brier_score_loss(labels, brier_probabilities, **weighting),
        "accuracy": metrics.accuracy_score(labels, predicted_labels, **weighting),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted_labels, **weighting),
        "precision": metrics.precision_score(labels, predicted_labels, **averaging),
        "recall": metrics.recall_score(labels, predicted_labels, **averaging),
        "f1": metrics.f1_score(labels, predicted_labels, average="macro", **weighting),
        "ks": average_one_vs_rest(compute_ks_statistic),
        "roc_auc": roc_auc,
        "average_precision": average_one_vs_rest(metrics.average_precision_score),
        "gini": 2 * roc_auc - 1,
    }


@given(SEEDS, st.sampled_from([2, 4]), st.booleans(), LOGIT_DECIMALS)
def test_point_estimates_match_sklearn(seed, class_count, is_weighted, decimals):
    predictions, *_ = simulate_predictions(
        seed, 200, class_count, is_weighted=is_weighted, decimals=decimals
    )
    predictions = round_log_probabilities(predictions)
    expected = compute_sklearn_metrics(predictions)
    estimates = estimate_metrics(predictions, None)
    assert {name: estimates[name].value for name in expected} == pytest.approx(expected)
    assert all(low <= value <= high for value, low, high in estimates.values())


def test_calibration_ks_and_paired_difference_match_statsmodels_and_scipy():
    predictions, noisy_predictions, group_ids = simulate_predictions(0, 900, group_size=9)
    estimates = estimate_metrics(predictions, group_ids)
    labels = predictions.labels
    log_odds = predictions.log_probabilities[1] - predictions.log_probabilities[0]

    regression = sm.Logit(labels, sm.add_constant(log_odds)).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": group_ids}, use_t=True
    )
    expected_slope = [regression.params[1], *regression.conf_int()[1]]
    np.testing.assert_allclose(estimates["calibration_slope"], expected_slope, rtol=1e-3)
    expected_ratio = labels.sum() / np.exp(predictions.log_probabilities[1]).sum()
    assert estimates["observed_to_expected"].value == pytest.approx(expected_ratio)
    expected_ks = ks_2samp(log_odds[labels == 0], log_odds[labels == 1]).statistic
    assert estimates["ks"].value == pytest.approx(expected_ks)

    t_test = ttest_rel(noisy_predictions.row_losses, predictions.row_losses)
    difference = estimate_metric_differences(predictions, noisy_predictions, None)["loss"]
    np.testing.assert_allclose([difference.low, difference.high], t_test.confidence_interval())


@given(SEEDS, st.sampled_from([2, 3]), LOGIT_DECIMALS)
def test_derivatives_match_finite_differences_in_the_sample_weight(seed, class_count, decimals):
    predictions, *_ = simulate_predictions(
        seed, 80, class_count, is_weighted=True, decimals=decimals
    )
    sample_weight = predictions.sample_weight
    step = 1e-6 * np.random.default_rng(seed).normal(size=80)
    forward = dict(linearize_metrics(replace(predictions, sample_weight=sample_weight + step)))
    backward = dict(linearize_metrics(replace(predictions, sample_weight=sample_weight - step)))
    for name, metric in linearize_metrics(predictions):
        change = (forward[name].value - backward[name].value) / 2
        assert change == pytest.approx(metric.derivatives @ step, rel=1e-3, abs=1e-10), name


def estimate_metrics_and_differences(first, second, group_ids):
    estimates = estimate_metrics(first, group_ids)
    for name, difference in estimate_metric_differences(first, second, group_ids).items():
        estimates[f"difference in {name}"] = difference
    return estimates


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        {"row_count": 300},
        {"row_count": 1200, "rarity": 3.5},
        {"row_count": 400, "is_weighted": True},
        {"row_count": 600, "group_size": 10},
        {"row_count": 400, "class_count": 3},
        {"row_count": 300, "logit_scale": 0.01},
    ],
    ids=str,
)
def test_intervals_have_95_percent_coverage(scenario):
    """In 300 replications, chance gives a coverage outside 89% to 99.5% once in 10,000 times."""
    replication_count = 300
    population = simulate_predictions(0, **scenario | {"row_count": 200_000})
    population_estimates = estimate_metrics_and_differences(*population)
    covered_counts = Counter()
    for seed in range(1, replication_count + 1):
        estimates = estimate_metrics_and_differences(*simulate_predictions(seed, **scenario))
        for name, estimate in estimates.items():
            is_covered = estimate.low <= population_estimates[name].value <= estimate.high
            covered_counts[name] += int(is_covered)

    coverage = {name: count / replication_count for name, count in covered_counts.items()}
    assert coverage.keys() == population_estimates.keys()
    assert min(coverage.values()) > 0.89, coverage
    assert max(rate for name, rate in coverage.items() if not name.endswith("ks")) < 0.995, coverage
    assert np.median(list(coverage.values())) == pytest.approx(0.95, abs=0.02)


@given(SEEDS, st.integers(1, 8), st.sampled_from([2, 3]), st.sampled_from([0, 1e3]))
def test_tiny_samples_give_finite_intervals(seed, row_count, class_count, logit_scale):
    simulation = simulate_predictions(
        seed, row_count, class_count, logit_scale=logit_scale, group_size=1 + seed % 3
    )
    for estimate in estimate_metrics_and_differences(*simulation).values():
        assert np.isfinite(estimate).all()
        assert estimate.low <= estimate.value <= estimate.high


@given(SEEDS, st.booleans(), LOGIT_DECIMALS, st.sampled_from([0, 3.5]))
def test_operating_points_match_their_thresholds(seed, is_weighted, decimals, rarity):
    predictions, *_ = simulate_predictions(
        seed, 500, rarity=rarity, is_weighted=is_weighted, decimals=decimals
    )
    predictions = round_log_probabilities(predictions)
    labels = predictions.labels
    sample_weight = predictions.sample_weight
    positive_rate = np.average(labels, weights=sample_weight)

    points = compute_operating_points(predictions)
    for point in points[::3]:
        is_flagged = np.exp(predictions.log_probabilities[1]) > point.threshold
        expected_fraction = np.average(is_flagged, weights=sample_weight)
        expected_recall = metrics.recall_score(labels, is_flagged, sample_weight=sample_weight)
        expected_precision = np.average(labels, weights=sample_weight * is_flagged)
        assert point.flagged_fraction == pytest.approx(expected_fraction, rel=0.021)
        assert point.recall == pytest.approx(expected_recall)
        assert point.precision == pytest.approx(expected_precision)
        assert point.lift == pytest.approx(point.precision / positive_rate)
    if decimals and not is_weighted:
        expected_fractions = [0.01, 0.02] if rarity else [0.1, 0.2]
        assert [point.flagged_fraction for point in points[:2]] == expected_fractions
