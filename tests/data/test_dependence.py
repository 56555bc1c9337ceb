"""Dependent rows are detected and grouped, so that test metrics hold for unseen entities."""

import numpy as np
import pandas as pd
import pytest
from generators import (
    add_jittered_rows,
    draw_labels,
    make_independent_rows,
    make_panel,
    stack_snapshots,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    REPOSITORY_ROOT,
    compute_log_loss,
    make_table,
    prepare_trial_data,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.config.compose import compose_command_line
from logitlab.data.dependence import REASON_ENTITY_ID, detect_dependence
from logitlab.data.split import compute_test_mask
from logitlab.workflows.unpack import compute_coefficients

SEEDS = st.integers(0, 10**6)


def find_dependence(source, overrides=None):
    return detect_dependence(make_table(source, overrides)).dependence


def list_excluded_ids(table):
    return [
        name
        for name, column in table.columns.items()
        if column.exclusion_reason == REASON_ENTITY_ID
    ]


def detect_id_columns(frame):
    return list_excluded_ids(detect_dependence(make_table(frame)))


def make_split(source, overrides=None):
    return prepare_trial_data(source, overrides).split


def count_leaked_entities(split, entity_ids):
    """Count the partitions, the test set included, that entities occupy beyond one each."""
    entity_ids = np.asarray(entity_ids)
    partitions = np.split(split.non_test_indices, split.partition_offsets[1:-1])
    entity_counts = [len(set(entity_ids[indices])) for indices in [split.test_indices, *partitions]]
    return sum(entity_counts) - len(set(entity_ids))


def make_scenario(name, seed):
    """Return a training frame with dependent rows, rows of new entities, and config overrides."""
    if name.startswith("panel"):
        dropped_columns = ["wearer"] if name == "panel without an id" else []
        frame = make_panel(400, 6, seed).drop(columns=dropped_columns)
        new_rows = make_panel(4000, 1, seed + 100).drop(columns=dropped_columns)
        return frame, new_rows, {}
    frame = make_independent_rows(400, seed)
    new_rows = make_independent_rows(4000, seed + 100)
    if name == "jittered duplicates":
        return add_jittered_rows(frame, seed), new_rows, {}
    overrides = {"dataset.drop": ["snapshot"]} if name == "snapshots, dropped" else {}
    return stack_snapshots(frame), new_rows.assign(snapshot="2023-05-28"), overrides


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    ["panel", "panel without an id", "snapshots", "snapshots, dropped", "jittered duplicates"],
)
def test_test_loss_estimates_the_loss_on_new_entities(scenario):
    for seed in range(3):
        frame, new_rows, overrides = make_scenario(scenario, seed)
        best_model = refit_locally(train_model(frame, INTERACTION_SETTINGS | overrides))
        new_loss = compute_log_loss(best_model.model, new_rows)
        assert best_model.metrics["test_loss"] == pytest.approx(new_loss, rel=0.15)
        class_prior = frame.y.mean()
        baseline_loss = -np.log(np.where(new_rows.y, class_prior, 1 - class_prior)).mean()
        assert new_loss < baseline_loss
        assert "wearer" not in [feature.name for feature in best_model.model.features]


@pytest.mark.slow
def test_split_group_false_disables_detection():
    frame, new_rows, _ = make_scenario("jittered duplicates", 0)
    best_model = train_model(frame, INTERACTION_SETTINGS | {"split.group": False})
    assert best_model.trial.data.split.group_ids is None
    assert best_model.metrics["test_loss"] < 0.7 * compute_log_loss(best_model.model, new_rows)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["split.group=false"], [False]),
        (["split.group='false'"], ["false"]),
        (["-m", "split.group=false,shop,null"], [False, "shop", None]),
    ],
)
def test_split_group_false_is_a_column_name_only_if_quoted(arguments, expected):
    trials = compose_command_line(arguments).trials
    assert [trial.config.split.group for trial in trials] == expected


@pytest.mark.slow
@settings(max_examples=6)
@pytest.mark.parametrize("id_format", ["text", "consecutive", "random", "one typo", "index"])
@given(SEEDS, st.booleans())
def test_an_id_of_any_name_and_format_groups_the_rows(id_format, seed, is_balanced):
    rng = np.random.default_rng(seed)
    frame = make_panel(300, 5 if is_balanced else rng.geometric(0.2, 300), seed)
    entity_ids = pd.factorize(frame.wearer)[0]
    if id_format == "index":
        frame = frame.set_index("wearer")
    elif id_format == "random":
        frame["wearer"] = 1001.0 + rng.choice(10**8, 300, replace=False)[entity_ids]
    elif id_format != "text":
        frame["wearer"] = 1001.0 + entity_ids
    typo_count = 0
    if id_format == "one typo":
        frame.loc[0, "wearer"] += 0.5
        typo_count = 1

    data = prepare_trial_data(frame)
    assert data.table.dependence.columns == ("wearer",)
    feature_names = [feature.name for feature in data.table.features]
    assert feature_names == ["height", "salary", "postal_zone", "activity"]
    assert count_leaked_entities(data.split, entity_ids) <= typo_count
    assert "each wearer" in data.split.notes[0]


def test_classifier_detects_an_id_in_an_index_level():
    frame = make_panel(150, 6, 0)[["wearer", "activity", "y"]].assign(visit=np.arange(900) % 6)
    frame = frame.set_index(["wearer", "visit"])
    classifier = logitlab.Classifier({"features.basis": "linear"}).fit(frame[["activity"]], frame.y)
    assert "each wearer (150" in " ".join(classifier.notes_)


@pytest.mark.parametrize("name", ["customer_id", "Patient No.", "Subject", "id", "고객번호"])
def test_the_column_name_identifies_a_low_cardinality_id(name):
    frame = make_independent_rows(600, 0)
    ids = np.random.default_rng(0).integers(0, 25, 600).astype(float)
    ids[0] += 0.5
    assert detect_id_columns(frame.assign(**{name: ids})) == [name]
    assert find_dependence(frame.assign(shop_id=ids)) is None


def test_an_uncorrelated_id_is_excluded_unless_named_like_a_category():
    frame = make_panel(300, 6, 0, effect_scale=0)
    assert detect_id_columns(frame) == ["wearer"]
    assert find_dependence(frame.rename(columns={"wearer": "zip"})) is None


def test_an_unnamed_index_groups_the_rows_only_if_no_columns_do():
    frame = make_panel(200, 6, 0)
    frame = frame.set_axis(pd.factorize(frame.pop("wearer"))[0])
    split_without_index = make_split(save_csv(frame))
    assert make_split(frame).test_indices.tolist() == split_without_index.test_indices.tolist()
    assert count_leaked_entities(make_split(frame[["activity", "y"]]), frame.index) == 0


def test_a_nearly_unique_named_id_does_not_override_detected_links():
    frame = make_panel(200, 6, 0).assign(id=np.arange(1200).clip(3))
    assert count_leaked_entities(make_split(frame), frame.wearer) == 0


@pytest.mark.parametrize(
    ("entity_count", "rows_per_entity", "has_p_values"),
    [(900, np.where(np.arange(900) < 150, 3, 1), True), (200, 6, False)],
)
def test_an_unregularized_fit_has_p_values_only_if_few_rows_are_linked(
    entity_count, rows_per_entity, has_p_values
):
    frame = make_panel(entity_count, rows_per_entity, 0)
    best_model = train_model(frame, NEWTON_SETTINGS | {"model.alpha": 0.0})
    assert best_model.trial.data.table.dependence
    assert compute_coefficients(best_model).table.p_value.notna().all() == has_p_values


@pytest.mark.parametrize("entity_count", [300, 4000])
def test_consecutive_ids_are_excluded_even_if_the_label_has_a_trend_in_them(entity_count):
    frame = make_panel(entity_count, 5, 0)
    entity_ids = pd.factorize(frame.wearer)[0]
    frame = frame.assign(wearer=1000 + entity_ids, y=frame.y & (entity_ids > entity_count / 4))
    assert detect_id_columns(frame) == ["wearer"]


def test_a_strong_correlation_in_small_groups_needs_no_attributes():
    group_sizes = 1 + np.random.default_rng(0).poisson(4, 400)
    frame = make_panel(400, group_sizes, 0, effect_scale=4)[["wearer", "activity", "y"]]
    assert detect_id_columns(frame) == ["wearer"]


@pytest.mark.parametrize("kind", ["text", "categorical"])
def test_repeated_phrases_that_predict_the_class_are_not_an_id(kind):
    rng = np.random.default_rng(0)
    frame = make_independent_rows(4000, 0)
    is_repeated = rng.random(4000) < 0.4
    phrase_numbers = np.where(is_repeated, rng.integers(0, 60, 4000), 60 + np.arange(4000))
    frame["title"] = [f"phrase number {number}" for number in phrase_numbers]
    frame["y"] = draw_labels(rng, 2.0 * (-1) ** phrase_numbers)
    assert find_dependence(frame, {f"dataset.{kind}": ["title"]}) is None


def test_a_subject_column_of_school_subjects_is_not_an_id():
    frame = make_independent_rows(480, 0).assign(subject=np.resize(list("abcdefghijklm"), 480))
    assert find_dependence(frame) is None


def test_secondary_ids_of_an_entity_are_excluded():
    frame = make_panel(200, 6, 0)
    frame["contact"] = frame.wearer + "@example.org"
    assert set(detect_id_columns(frame)) == {"wearer", "contact"}


def make_independent_table(kind, seed):
    """Return a frame whose rows are independent given their columns."""
    rng = np.random.default_rng(seed)
    frame = make_independent_rows(3000, seed)
    if kind in ("large category", "integer codes"):
        shop_codes = rng.integers(0, 150, 3000)
        labels = draw_labels(rng, rng.normal(0, 1.5, 150)[shop_codes])
        shops = shop_codes if kind == "integer codes" else [f"S{code}" for code in shop_codes]
        return frame.assign(shop=shops, area=rng.normal(size=150)[shop_codes], y=labels)
    if kind == "checkerboard":
        return frame[["x0", "x1"]].assign(y=np.sin(4 * frame.x0) * np.sin(4 * frame.x1) > 0)
    if kind == "grid":
        frame = pd.DataFrame(np.indices([60, 60]).reshape(2, -1).T).add_prefix("x")
        return frame.assign(y=draw_labels(rng, 3 * np.sin(frame.x0 / 3) + np.cos(frame.x1 / 5)))
    if kind == "factorial":
        frame = pd.DataFrame(np.indices([4] * 5).reshape(5, -1).T).add_prefix("x")
        return frame.assign(y=(frame.x0 * frame.x1 + frame.x2 * frame.x3) % 2)
    return frame[["x0", "y"]] if kind == "one column" else frame


@settings(max_examples=5)
@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "one column",
        "large category",
        "integer codes",
        "checkerboard",
        "grid",
        "factorial",
    ],
)
@given(SEEDS)
def test_independent_rows_are_not_grouped(kind, seed):
    assert find_dependence(make_independent_table(kind, seed)) is None


def test_integer_codes_with_a_chance_trend_in_the_label_are_not_grouped():
    assert find_dependence(make_independent_table("integer codes", 78)) is None


@pytest.mark.parametrize("seed", range(3))
def test_integer_codes_with_a_real_trend_in_the_label_are_not_grouped(seed):
    frame = make_independent_table("integer codes", seed)
    rng = np.random.default_rng([seed, 6])
    shop_effects = np.linspace(-2, 2, 150) + rng.normal(0, 1.5, 150)
    assert find_dependence(frame.assign(y=draw_labels(rng, shop_effects[frame.shop]))) is None


def test_an_id_with_a_trend_and_one_attribute_groups_strongly_correlated_rows():
    rng = np.random.default_rng(0)
    entity_ids = np.repeat(np.arange(400), 1 + rng.poisson(4, 400))
    entity_effects = np.linspace(-4, 4, 400) + rng.normal(0, 5, 400)
    frame = make_independent_rows(len(entity_ids), 0).assign(
        wearer=1000 + entity_ids,
        stride=rng.normal(size=400)[entity_ids],
        y=draw_labels(rng, entity_effects[entity_ids]),
    )
    assert count_leaked_entities(make_split(frame), entity_ids) == 0


@pytest.mark.parametrize("name", ["zoo", "iris"])
def test_bundled_datasets_are_not_grouped(name):
    assert find_dependence(REPOSITORY_ROOT / f"data/{name}.csv", {"dataset.target": "last"}) is None


@pytest.mark.parametrize(
    "variant", ["many classes", "missing values", "weights", "wide", "a new timestamp", "one class"]
)
def test_near_duplicates_stay_in_one_partition(variant):
    rng = np.random.default_rng(0)
    column_count = 80 if variant == "wide" else 6
    source_rows = make_independent_rows(400, 0, column_count).assign(source=range(400))
    if variant == "many classes":
        source_rows["y"] = rng.integers(0, 20, 400)
    if variant == "missing values":
        source_rows["x1"] = source_rows.x1.mask(rng.random(400) < 0.3)
    frame = add_jittered_rows(source_rows, 0, repeat_count=4)
    overrides = {}
    if variant == "one class":
        frame = frame[(frame.index < 400) | (frame.y == 1)]
    if variant == "a new timestamp":
        frame["seconds"] = rng.random(len(frame))
    if variant == "weights":
        frame["n"] = rng.random(len(frame)) + 0.1
        overrides = {"dataset.weight": "n"}
    split = make_split(frame.drop(columns="source").reset_index(drop=True), overrides)
    assert count_leaked_entities(split, frame.source) == 0


@pytest.mark.parametrize("scenario", ["panel", "panel without an id", "jittered duplicates"])
def test_a_grouped_split_is_stable_under_reordering_reformatting_and_growth(scenario):
    frame = make_scenario(scenario, 0)[0]
    data = prepare_trial_data(frame)
    test_indices = set(data.split.test_indices)
    assert set(np.flatnonzero(compute_test_mask(data.table, data.split.recipe))) == test_indices

    shuffled = frame.sample(frac=1, random_state=0)[frame.columns[::-1]]
    assert set(shuffled.index[make_split(save_csv(shuffled)).test_indices]) == test_indices

    new_rows = make_scenario(scenario, 1)[0][:600]
    grown_data = prepare_trial_data(pd.concat([frame, new_rows], ignore_index=True))
    assert len(test_indices & set(grown_data.split.test_indices)) > 0.85 * len(test_indices)
    is_test = compute_test_mask(grown_data.table, data.split.recipe)
    assert set(np.flatnonzero(is_test[: len(frame)])) == test_indices


def test_rows_outside_the_search_sample_are_grouped_too():
    panel = make_panel(5000, 5, 0)
    assert count_leaked_entities(make_split(panel.drop(columns="wearer")), panel.wearer) == 0
    frame = add_jittered_rows(make_independent_rows(6000, 0), 0, repeat_count=3, noise_scale=0.003)
    assert count_leaked_entities(make_split(frame), frame.index % 6000) == 0


@pytest.mark.parametrize(
    "overrides",
    [
        {"dataset.drop": ["wearer"]},
        {"dataset.keep": ["wearer"]},
        {"dataset.id": "line"},
        {"dataset.weight": "n", "split.folds": 0, "split.validation": 0.2},
    ],
)
def test_an_entity_stays_in_one_partition_under_other_settings(overrides):
    frame = make_panel(200, 8, 0).assign(line=np.arange(1600), n=1 + np.arange(1600) % 3)
    split = make_split(frame, overrides)
    assert count_leaked_entities(split, frame.wearer) == 0
    assert len(split.test_indices) == 320


def test_the_named_id_of_lowest_cardinality_groups_the_rows():
    frame = make_panel(200, 8, 0).rename(columns={"wearer": "customer_id"})
    frame["account_id"] = frame.customer_id + np.resize(["a", "b"], 1600)
    assert count_leaked_entities(make_split(frame), frame.customer_id) == 0


@pytest.mark.parametrize("name", ["wearer", "customer_id"])
@pytest.mark.parametrize("placeholder", [None, "guest"])
def test_rows_with_a_missing_or_placeholder_id_are_split_individually(name, placeholder):
    anonymous_rows = make_panel(1200, 1, 1).assign(wearer=placeholder)
    frame = pd.concat([anonymous_rows, make_panel(250, 8, 0)], ignore_index=True)
    data = prepare_trial_data(frame.rename(columns={"wearer": name}))
    assert list_excluded_ids(data.table) == [name]
    assert 0.15 < np.isin(np.arange(1200), data.split.test_indices).mean() < 0.25
    is_test = compute_test_mask(data.table, data.split.recipe)
    assert np.flatnonzero(is_test).tolist() == data.split.test_indices.tolist()


def test_a_time_split_keeps_every_row_and_excludes_the_id():
    frame = make_panel(100, 8, 0).assign(month=np.arange(800) % 8)
    data = prepare_trial_data(frame, {"split.time": "month"})
    assert len(data.split.test_indices) + len(data.split.non_test_indices) == 800
    assert list_excluded_ids(data.table) == ["wearer"]
