"""Empirical Bayes smoothing and interaction search, evaluated on data from known generators."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import (
    INTERACTION_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    get_interaction_names,
    make_interaction_data,
    prepare_trials,
    refit_locally,
    train_model,
    tune_model,
)

from logitlab.explain.contributions import explain_predictions
from logitlab.solver.result import FitResult
from logitlab.solver.trial import fit_trial
from logitlab.training.executor import TrialEnded, execute_locally

# Each true interaction's contribution to the logit.
INTERACTIONS = {
    "a:b": lambda rows: 1.5 * rows.a * rows.b,
    "b:plan": lambda rows: 2 * rows.b * rows.plan.map({"basic": -1.0, "plus": 0.0, "pro": 1.0}),
    "plan:region": lambda rows: np.where(
        (rows.plan == "pro") == (rows.region == "north"), 1.5, -1.5
    ),
}


def compute_excess_loss(model, class_count=2, interaction=INTERACTIONS["a:b"]):
    """Return the model's log loss on new rows, minus that of the true probabilities."""
    test_rows, bayes_loss = make_interaction_data(20_000, 99, class_count, interaction)
    return compute_log_loss(model, test_rows) - bayes_loss


def compute_contributions(model, rows):
    """Return each effect's contribution to the logits, by its tuple of columns."""
    return dict(zip(model.effect_groups, model.iter_contributions(rows, {}), strict=True))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("name", INTERACTIONS)
def test_search_selects_exactly_the_true_interaction(name, class_count):
    frame, _ = make_interaction_data(2500, 0, class_count, INTERACTIONS[name])
    model = train_model(frame, INTERACTION_SETTINGS).model
    assert get_interaction_names(model) == {name}
    assert compute_excess_loss(model, class_count, INTERACTIONS[name]) < 0.02


@pytest.mark.parametrize(("model_name", "class_count"), [("softmax", 2), ("logistic", 3)])
def test_search_supports_every_link(model_name, class_count):
    frame, _ = make_interaction_data(2000, 0, class_count)
    model = train_model(frame, INTERACTION_SETTINGS | {"model.name": model_name}).model
    assert "a:b" in get_interaction_names(model)
    assert compute_excess_loss(model, class_count) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interaction", "expected_basis", "expected_names"),
    [
        (INTERACTIONS["a:b"], "spline", {"a:b"}),
        (lambda rows: np.abs(rows.c), "spline", set()),
        (lambda rows: rows.b - np.abs(rows.c), "linear", set()),
    ],
    ids=["interaction", "additive", "linear"],
)
def test_tune_selects_the_simplest_adequate_model(interaction, expected_basis, expected_names):
    frame, _ = make_interaction_data(2000, interaction=interaction)
    best_model = tune_model(frame)
    assert best_model.trial.config.features.basis == expected_basis
    assert get_interaction_names(best_model.model) == expected_names


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_labels_give_no_interactions_and_an_unbiased_validation_loss(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(600, 15))).add_prefix("x")
    best_model = train_model(frame.assign(y=rng.integers(2, size=600)), INTERACTION_SETTINGS)
    assert not best_model.model.interactions
    assert best_model.metrics["val_loss"] == pytest.approx(np.log(2), abs=0.015)


@pytest.mark.parametrize("repetition", ["duplicate rows", "grouped rows"])
def test_repeated_rows_do_not_count_as_independent(repetition):
    def compute_zero_interaction(rows):
        return 0

    frame, _ = make_interaction_data(400, interaction=compute_zero_interaction)
    repeated_frame = pd.concat([frame] * 5)
    settings = INTERACTION_SETTINGS
    if repetition == "grouped rows":
        noise = np.random.default_rng(1).normal(size=2000)
        repeated_frame = repeated_frame.assign(d=noise, who=repeated_frame.index)
        settings = INTERACTION_SETTINGS | {"split.group": "who"}
    model = train_model(repeated_frame, settings).model
    assert not model.interactions

    reference_model = train_model(frame, INTERACTION_SETTINGS).model
    reference_loss = compute_excess_loss(reference_model, interaction=compute_zero_interaction)
    assert compute_excess_loss(model, interaction=compute_zero_interaction) < reference_loss + 0.02


def test_fit_is_independent_of_its_validation_labels(monkeypatch):
    """Cross-validation's two choices are fixed here: one interaction, and no variance factor."""
    monkeypatch.setattr("logitlab.solver.interaction_search.MAX_FACTOR_STEPS", 0)
    frame, _ = make_interaction_data(1000)
    (trial,) = prepare_trials(frame, INTERACTION_SETTINGS | {"features.pairs": 1})
    design = trial.data.design
    validation_slice = design.get_partition_slice(design.fits[1].validation_partition)
    labels = design.labels.copy()
    labels[validation_slice] = np.random.default_rng(0).permutation(labels[validation_slice])

    def fit_grids(design):
        return fit_trial(design, 1, trial.fit_settings, lambda *_: None).grids

    original = fit_grids(design)
    permuted = fit_grids(replace(design, labels=labels))
    assert any(len(grid.axes) == 2 for grid in original[1])
    for original_grid, permuted_grid in zip(original[1], permuted[1], strict=True):
        np.testing.assert_array_equal(original_grid.node_values, permuted_grid.node_values)
    # Fit 2 trains on the permuted labels.
    assert not np.allclose(original[2][0].node_values, permuted[2][0].node_values)


def test_sharing_main_effects_between_trials_changes_no_result():
    frame, _ = make_interaction_data(600)
    trial_settings = [
        SPLINE_SETTINGS,
        INTERACTION_SETTINGS,
        INTERACTION_SETTINGS | {"model.class_weight": "balanced"},
    ]
    shared_losses = {
        event.trial.number: event.result.metrics["val_loss"]
        for event in execute_locally(prepare_trials(frame, *trial_settings))
        if isinstance(event, TrialEnded)
    }
    separate_losses = {
        number: train_model(frame, settings).metrics["val_loss"]
        for number, settings in enumerate(trial_settings)
    }
    assert shared_losses == separate_losses


def test_spline_fits_a_step_while_a_linear_effect_stays_linear():
    frame, _ = make_interaction_data(6000, interaction=lambda rows: np.where(rows.b > 0.3, 2, -2))
    model = train_model(frame, SPLINE_SETTINGS).model
    rows, _ = make_interaction_data(41)
    rows = rows.assign(a=np.linspace(-2, 2, 41), b=np.linspace(-1.7, 2.3, 41))
    contributions = compute_contributions(model, rows)

    (step_effect,) = contributions["b",]
    assert step_effect[22] - step_effect[18] > 3.2  # from b = 0.1 to b = 0.5
    (linear_effect,) = contributions["a",]
    best_line = np.polyval(np.polyfit(rows.a, linear_effect, 1), rows.a)
    assert np.abs(linear_effect - best_line).max() < 0.15


@pytest.mark.parametrize("scale", [1, 1000])
def test_sample_weights_apply_at_any_scale(scale):
    frame, _ = make_interaction_data(2000)
    opposite_frame, _ = make_interaction_data(
        2000, 1, interaction=lambda rows: -1.5 * rows.a * rows.b
    )
    frame = pd.concat([frame.assign(w=1.0 * scale), opposite_frame.assign(w=0.01 * scale)])
    model = train_model(frame, INTERACTION_SETTINGS | {"dataset.weight": "w"}).model
    assert get_interaction_names(model) == {"a:b"}
    assert compute_excess_loss(model) < 0.02


def test_interaction_distinguishes_missing_from_present_values():
    def make_data(row_count, seed):
        frame, bayes_loss = make_interaction_data(
            row_count, seed, interaction=lambda rows: np.where(rows.d > 0.5, 2, -1) * rows.b
        )
        # Only whether `d` is missing determines the slope of `b`.
        masked_values = frame.region.map(len).mask(frame.d > 0.5) + frame.a / 9
        return frame.assign(d=masked_values), bayes_loss

    model = train_model(make_data(2500, 0)[0], INTERACTION_SETTINGS).model
    test_rows, bayes_loss = make_data(20_000, 9)
    assert get_interaction_names(model) == {"b:d"}
    assert compute_log_loss(model, test_rows) < bayes_loss + 0.02


def test_date_interacts_through_its_cycles():
    def make_data(row_count, seed):
        days = np.random.default_rng([seed, 1]).integers(900, size=row_count)
        dates = pd.Timestamp("2022-01-03") + pd.to_timedelta(days, "D")
        slopes = np.where(days % 7 > 4, 2, -1)
        frame, bayes_loss = make_interaction_data(
            row_count, seed, interaction=lambda rows: slopes * rows.b
        )
        return frame.assign(when=dates.strftime("%Y-%m-%d")), bayes_loss

    model = train_model(make_data(3000, 0)[0], INTERACTION_SETTINGS).model
    test_rows, bayes_loss = make_data(20_000, 9)
    assert get_interaction_names(model) == {"b:when"}
    assert compute_log_loss(model, test_rows) < bayes_loss + 0.025


def test_high_cardinality_column_gets_random_slopes():
    slopes = np.random.default_rng(5).normal(0, 2, 300)

    def make_data(row_count, seed):
        shop_codes = np.random.default_rng([seed, 1]).integers(300, size=row_count)
        frame, bayes_loss = make_interaction_data(
            row_count, seed, interaction=lambda rows: slopes[shop_codes] * rows.b
        )
        return frame.assign(shop=[f"s{code}" for code in shop_codes]), bayes_loss

    model = train_model(make_data(12_000, 0)[0], INTERACTION_SETTINGS).model
    test_rows, bayes_loss = make_data(20_000, 9)
    assert get_interaction_names(model) == {"b:shop"}
    # The excess loss is 0.2 without the interaction.
    assert compute_log_loss(model, test_rows) < bayes_loss + 0.06
    assert np.isfinite(compute_log_loss(model, test_rows.assign(shop="new")))


def test_large_table_is_searched_on_a_sample_and_fitted_on_all_rows(monkeypatch):
    monkeypatch.setattr("logitlab.solver.empirical_bayes.MAX_SEARCH_ROW_COUNT", 600)
    frame, _ = make_interaction_data(12_000)
    best_model = train_model(frame, INTERACTION_SETTINGS)
    assert "a:b" in get_interaction_names(best_model.model)
    assert best_model.metrics["converged"]
    assert compute_excess_loss(best_model.model) < 0.008  # 600 rows alone give 0.02


@pytest.mark.parametrize(
    ("pairs", "expected_names"),
    [("auto", {"a:b", "plan:region"}), (1, {"a:b"}), ([["D", "c"]], {"c:d"})],
    ids=["auto", "limit", "list"],
)
def test_pairs_setting_limits_or_lists_the_interactions(pairs, expected_names):
    def compute_interaction(rows):
        return INTERACTIONS["a:b"](rows) + 0.5 * INTERACTIONS["plan:region"](rows)

    frame, _ = make_interaction_data(2500, interaction=compute_interaction)
    model = train_model(frame, INTERACTION_SETTINGS | {"features.pairs": pairs}).model
    assert get_interaction_names(model) == expected_names


@pytest.fixture(scope="module", params=[2, 3], ids="{} classes".format)
def best_model(request):
    """A model of two interactions, with missing values and correlated columns."""

    def compute_interaction(rows):
        return INTERACTIONS["a:b"](rows) + INTERACTIONS["b:plan"](rows)

    frame, _ = make_interaction_data(2000, 0, request.param, compute_interaction)
    frame = frame.assign(b=frame.b.mask(frame.index % 9 == 0), d=frame.d + frame.a)
    return train_model(frame, INTERACTION_SETTINGS)


def test_saved_model_reproduces_the_training_loss(best_model):
    table = best_model.trial.data.table
    training_indices = best_model.final_fit.training_indices
    classes = np.array(best_model.model.classes)
    rows = table.frame.iloc[training_indices].assign(y=classes[table.labels[training_indices]])
    loss = compute_log_loss(best_model.model, rows)
    assert loss == pytest.approx(best_model.metrics["loss"], abs=1e-6)


def test_purified_interaction_is_orthogonal_to_its_main_effects(best_model):
    model = best_model.model
    rows = best_model.trial.data.table.frame.iloc[best_model.final_fit.training_indices]
    contributions = compute_contributions(model, rows)
    main_effect_terms = {
        "a": np.c_[rows.a, np.ones(len(rows))],
        "b": np.c_[rows.b.fillna(0), rows.b.isna(), rows.b.notna()],
        "plan": pd.get_dummies(rows.plan).to_numpy(),
    }
    assert get_interaction_names(model) == {"a:b", "b:plan"}
    for columns in model.interactions:
        terms = np.hstack([main_effect_terms[column] for column in columns]).astype(float)
        interaction_logits = contributions[columns].T
        projection = terms @ np.linalg.lstsq(terms, interaction_logits)[0]
        assert np.abs(projection).max() < 0.01 * interaction_logits.std()


def test_explanations_sum_to_the_logit(best_model):
    model = best_model.model
    rows, _ = make_interaction_data(50, 7)
    rows = rows.assign(plan=["gold", None] * 25)
    explanations = explain_predictions(model, rows)
    assert {"a:b", "b:plan"} <= set(explanations)

    log_probabilities = model.predict_log_probabilities(rows, {})
    if len(log_probabilities) == 2:
        logits = log_probabilities - log_probabilities[::-1]
    else:
        logits = log_probabilities - log_probabilities.mean(axis=0)
    np.testing.assert_allclose(explanations.sum(axis=1), logits.max(axis=0), atol=1e-6)


def test_saved_fit_result_builds_the_same_model(best_model, tmp_path):
    best_model.fit_result.save_npz(tmp_path / "fit.npz")
    loaded_result = FitResult.from_npz(tmp_path / "fit.npz")
    assert loaded_result.selected_hyperparameters == best_model.fit_result.selected_hyperparameters

    rebuilt_model = best_model.final_fit._replace(fit_result=loaded_result).build_model()
    rows, _ = make_interaction_data(50, 7)
    pd.testing.assert_frame_equal(
        rebuilt_model.predict(rows), best_model.model.predict(rows), check_exact=True
    )


def test_refit_keeps_the_interactions_and_trains_on_the_test_rows(best_model):
    refitted = refit_locally(best_model)
    assert refitted.is_refitted
    assert refitted.model.interactions == best_model.model.interactions

    table = best_model.trial.data.table
    test_indices = best_model.row_indices
    test_rows = table.frame.iloc[test_indices].assign(y=table.labels[test_indices])
    original_loss = compute_log_loss(best_model.model, test_rows)
    assert compute_log_loss(refitted.model, test_rows) < original_loss
