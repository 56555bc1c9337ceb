"""Duplicate rows count once. Rows that are equal by chance, or that recur, all count."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from generators import make_independent_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    compute_log_loss,
    make_correlated_data,
    make_customers,
    make_table,
    prepare_trial_data,
    refit_locally,
    save_csv,
    train_model,
    tune_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.data.dependence import detect_dependence
from logitlab.workflows.unpack import compute_coefficients

POPULATION = make_correlated_data(3300, 40, 2)
BALANCED_ROWS = POPULATION[:300]
NEW_ROWS = POPULATION[300:]
IMBALANCED_ROWS = pd.concat(
    [BALANCED_ROWS[BALANCED_ROWS.y == 0], BALANCED_ROWS[BALANCED_ROWS.y == 1][:20]]
)
ORIGINAL_FRAMES = {"balanced": BALANCED_ROWS, "imbalanced": IMBALANCED_ROWS}


def oversample_minority(frame):
    minority = frame[frame.y == 1]
    extra_rows = minority.sample(len(frame) - 2 * len(minority), replace=True, random_state=0)
    return pd.concat([frame, extra_rows])


def count_observations(frame, overrides=None):
    """Return the row count of `frame` after deduplication."""
    return len(make_table(frame, overrides).labels)


def get_finding_kinds(best_model):
    return {finding.kind for finding in best_model.findings}


@cache
def tune_original(name):
    return refit_locally(tune_model(ORIGINAL_FRAMES[name]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original_name", "add_duplicates"),
    [
        pytest.param("balanced", lambda frame: pd.concat([frame] * 5), id="replicated"),
        pytest.param(
            "balanced",
            lambda frame: pd.concat([frame, frame[:40], frame[:10]]),
            id="partly replicated",
        ),
        pytest.param("imbalanced", oversample_minority, id="oversampled"),
    ],
)
def test_duplicates_change_neither_the_model_nor_its_metrics(original_name, add_duplicates):
    expected = tune_original(original_name)
    actual = refit_locally(tune_model(add_duplicates(ORIGINAL_FRAMES[original_name])))
    expected_loss = compute_log_loss(expected.model, NEW_ROWS)
    assert compute_log_loss(actual.model, NEW_ROWS) == pytest.approx(expected_loss)
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
    assert get_finding_kinds(actual) - get_finding_kinds(expected) == {FindingKind.DUPLICATE_ROWS}


@pytest.mark.parametrize(
    "ids",
    [
        pytest.param([f"r{index % 300}" for index in range(900)], id="duplicated"),
        pytest.param(np.arange(900), id="unique numbers"),
        pytest.param([f"r{index}" for index in range(900)], id="unique text"),
    ],
)
def test_ids_neither_hide_duplicates_nor_become_features(ids):
    table = make_table(pd.concat([BALANCED_ROWS] * 3).assign(id=ids))
    assert len(table.labels) == 300
    assert table.columns["id"].kind == "ignored"
    assert detect_dependence(table).dependence is None


def make_requests(row_count, seed, frequencies):
    """Return rows of which 40% are fixed positive templates with these relative `frequencies`."""
    rng = np.random.default_rng(seed)
    frame = make_independent_rows(row_count, seed, intercept=-2)
    templates = make_independent_rows(len(frequencies), 99).assign(y=1)
    template_indices = rng.choice(len(templates), row_count, p=frequencies / frequencies.sum())
    is_automated = rng.random(row_count) < 0.4
    automated_rows = templates.iloc[template_indices[is_automated]]
    return pd.concat([frame[~is_automated], automated_rows], ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize("frequencies", [np.ones(12), np.ones(60), 1 / np.arange(1, 200)])
def test_rows_that_recur_in_the_population_keep_their_multiplicity(frequencies):
    for seed in range(3):
        frame = make_requests(3000, seed, frequencies)
        new_rows = make_requests(3000, seed + 100, frequencies)
        best_model = refit_locally(train_model(frame, NEWTON_SETTINGS))
        mean_probability = best_model.model.predict(new_rows, {}).p_1.mean()
        assert mean_probability == pytest.approx(new_rows.y.mean(), abs=0.03)
        new_loss = compute_log_loss(best_model.model, new_rows)
        assert best_model.metrics["val_loss"] == pytest.approx(new_loss, rel=0.15)


def test_duplicates_are_removed_from_a_table_with_recurring_rows():
    frame = make_requests(3000, 0, np.ones(12))
    table = make_table(pd.concat([frame, frame.sample(500, random_state=0)]))
    counts = table.frame.value_counts()
    assert (counts == 1).sum() == len(counts) - 12 == (~frame.duplicated(keep=False)).sum()
    assert table.labels.mean() == pytest.approx(frame.y.mean(), abs=0.03)
    assert count_observations(pd.concat([frame] * 3)) == 3000


def test_a_block_that_is_replicated_many_times_does_not_count_as_recurring():
    frame = make_independent_rows(2000, 0)
    assert count_observations(pd.concat([frame, *[frame[:100]] * 10])) == 2000


def test_equal_rows_with_distinct_dataset_ids_are_separate_observations():
    frame = pd.concat([BALANCED_ROWS] * 2).assign(case=np.arange(600))
    assert count_observations(frame, {"dataset.id": "case"}) == 600


def test_rows_that_differ_only_in_a_list_column_are_not_duplicates():
    tags = np.repeat(["red;green", "green;blue", "blue;black;red"], 300)
    frame = pd.concat([make_independent_rows(300, 0)] * 3).assign(tags=tags)
    overrides = {"dataset.types": {"tags": "list"}}
    assert count_observations(frame, overrides) == 900

    frame = make_independent_rows(900, 0).assign(tags=tags)
    assert count_observations(pd.concat([frame, frame[:100]]), overrides) == 900


def test_originals_do_not_depend_on_row_or_column_order():
    def get_test_ids(frame):
        data = prepare_trial_data(frame)
        return set(data.table.frame.id.iloc[data.split.test_indices])

    frame = oversample_minority(IMBALANCED_ROWS)
    frame = frame.assign(id=[f"r{index}" for index in range(len(frame))])
    shuffled = frame.sample(frac=1, random_state=0)[frame.columns[::-1]]
    assert get_test_ids(shuffled) == get_test_ids(frame)


def make_coarse_columns(kind, row_count, rng):
    """Return independent rows, many of which are equal by chance."""
    categories = pd.DataFrame({name: rng.choice(list("pqrstu"), row_count) for name in "abcd"})
    latent = rng.normal(size=(row_count, 1))
    rounded = rng.normal(size=row_count).round(2)
    symptoms = 2 * latent + rng.normal(size=(row_count, 20)) > 0
    counts = rng.poisson(np.exp(latent), (row_count, 6))
    balances = rng.lognormal(size=(row_count, 6)).round(2) * (latent > 0)
    timestamps = pd.date_range("2024-01-01", periods=row_count, freq="20s")
    return {
        "categories": categories[["a", "b"]],
        "one-hot": pd.get_dummies(categories, dtype=int),
        "rounded": pd.DataFrame({"x": rounded}),
        "symptoms": pd.DataFrame(symptoms).add_prefix("s"),
        "counts": pd.DataFrame(counts).add_prefix("n"),
        "idle accounts": pd.DataFrame(balances).add_prefix("x"),
        "minutes": categories[["a"]].assign(at=timestamps),
    }[kind]


@pytest.mark.slow
@settings(max_examples=10)
@pytest.mark.parametrize(
    "kind", ["categories", "one-hot", "rounded", "symptoms", "counts", "idle accounts", "minutes"]
)
@given(st.integers(0, 10**6), st.sampled_from([200, 600, 3000]), st.sampled_from([0.0, 1.0]))
def test_rows_that_are_equal_by_chance_are_not_duplicates(kind, seed, row_count, noise_scale):
    rng = np.random.default_rng(seed)
    frame = make_coarse_columns(kind, row_count, rng)
    ranks = frame.iloc[:, 0].rank(pct=True)
    frame["y"] = 4 * (ranks - ranks.mean()) + noise_scale * rng.logistic(size=row_count) > 0
    assert count_observations(frame) == row_count


def test_a_replicated_coarse_table_keeps_its_chance_matches():
    frame = make_customers(500).drop(columns="income")
    frame["age"] = frame.age.round(-1)
    assert count_observations(pd.concat([frame] * 3)) == count_observations(frame) == 500


def test_a_fit_without_regularization_or_holdout_counts_every_duplicate():
    frame = make_customers(200)[["age", "income", "y"]]
    frame = pd.concat([frame, frame[frame.y == "yes"]])
    best_model = train_model(frame, NEWTON_SETTINGS | {"model.alpha": 0.0, "split.test": 0.0})
    expected = sm.Logit(frame.y == "yes", sm.add_constant(frame[["age", "income"]])).fit(disp=False)
    coefficients = compute_coefficients(best_model).table[["coefficient", "std_error"]]
    np.testing.assert_allclose(coefficients.T, [expected.params, expected.bse], rtol=1e-4)
    assert best_model.findings[0].kind is FindingKind.DUPLICATE_ROWS
    assert "counts them all" in best_model.findings[0].message
    assert len(best_model.row_indices) == 200

    data = prepare_trial_data(frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS)
    assert data.design.sample_weight.sum() == len(frame)


def test_predictions_list_every_duplicate_of_a_test_row(cli_runner):
    frame = pd.concat([make_customers(300)] * 5)
    result = cli_runner.train_model(save_csv(frame), "dataset.target=y")
    path = cli_runner.download_artifact(cli_runner.list_runs()[0], "predictions.csv")
    original_indices = (pd.read_csv(path).row - 1) % 300
    assert original_indices.value_counts().tolist() == [5] * 60
    assert "1,200 of the 1,500 rows" in result.stderr
