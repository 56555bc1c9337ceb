from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_config, make_correlated_data, make_nonlinear_data, tune_model

from logitlab.solver.model_selection import SelectionStats
from logitlab.training.plan import PreparedTrial, TrialResult
from logitlab.training.ranking import find_dominated_trials, rank_trials


def make_trial_result(
    number, fold_losses, basis="linear", nonzero_count=5, uses_one_se_rule=False, baseline_loss=1.0
):
    config = make_config({"features.basis": basis, "select.prefer_linear": True})
    loss = np.mean(fold_losses)
    improvement = baseline_loss - loss
    stats = SelectionStats(
        alpha=0.1,
        nonzero_count=nonzero_count,
        loss_improvement=improvement,
        improvement_z_score=improvement / 0.03,
        one_se_limit=loss + 0.1 if uses_one_se_rule else None,
    )
    fit_result = SimpleNamespace(fold_metric_values=fold_losses, selection_stats=stats)
    return TrialResult(PreparedTrial(number, "", config, None), "", {"val_loss": loss}, fit_result)


def test_splines_must_be_significantly_better_over_paired_folds():
    linear = make_trial_result(0, [0.3, 0.5, 0.7, 0.4, 0.6])
    consistent_spline = make_trial_result(1, [0.29, 0.49, 0.691, 0.389, 0.59], "spline")
    noisy_spline = make_trial_result(2, [0.1, 0.6, 0.6, 0.5, 0.5], "spline")
    assert rank_trials([linear, consistent_spline])[0] is consistent_spline
    assert rank_trials([linear, noisy_spline])[0] is linear


@pytest.mark.parametrize("uses_one_se_rule", [False, True])
@pytest.mark.parametrize(("baseline_loss", "expected_number"), [(0.69, 1), (1.1, 0)])
def test_simpler_trial_is_not_selected_if_it_is_at_the_baseline(
    uses_one_se_rule, baseline_loss, expected_number
):
    linear = make_trial_result(0, [0.689] * 5, "linear", 1, uses_one_se_rule, baseline_loss)
    spline_losses = [0.45, 0.72, 0.5, 0.73, 0.64]
    spline = make_trial_result(1, spline_losses, "spline", 9, uses_one_se_rule, baseline_loss)
    assert rank_trials([linear, spline])[0].trial.number == expected_number


@given(st.integers(0, 10**6), st.booleans())
def test_removing_dominated_trials_does_not_change_the_best_trial(seed, uses_one_se_rule):
    rng = np.random.default_rng(seed)
    results = [
        make_trial_result(
            number,
            fold_losses=rng.random() / 2 + rng.random(5) / 20,
            basis=str(rng.choice(["linear", "spline"])),
            nonzero_count=rng.integers(4),
            uses_one_se_rule=uses_one_se_rule,
            baseline_loss=0.25,
        )
        for number in range(8)
    ]
    dominated_results = find_dominated_trials(results[:5])
    remaining_results = [result for result in results if result not in dominated_results]
    assert rank_trials(results)[0] is rank_trials(remaining_results)[0]


@pytest.mark.parametrize(
    ("frame", "expected_basis"),
    [(make_nonlinear_data(800), "spline"), (make_correlated_data(800, 4, 2), "linear")],
)
def test_tune_selects_splines_only_for_nonlinear_effects(frame, expected_basis):
    assert tune_model(frame).trial.config.features.basis == expected_basis
