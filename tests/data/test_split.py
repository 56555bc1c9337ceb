"""The split is stratified, depends only on the table's content, and is stable as it grows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_config, make_customers, make_table

from logitlab.data.split import compute_test_mask, split_table
from logitlab.errors import UserError

VALIDATION_OVERRIDES = {"split.folds": 0, "split.validation": 0.2}


def make_split(frame, overrides=None):
    return split_table(make_table(frame, overrides), make_config(overrides).split)


def list_partitions(split):
    """Return the row indices of each partition."""
    return np.split(split.non_test_indices, split.partition_offsets[1:-1])


def get_training_indices(split, fit):
    partitions = list_partitions(split)
    return np.concatenate([partitions[index] for index in fit.training_partitions])


def compute_subsets(frame, overrides=None):
    """Return the sets of `frame.index` labels in the test set, and then in each partition."""
    split = make_split(frame, overrides)
    return [set(frame.index[indices]) for indices in (split.test_indices, *list_partitions(split))]


def compute_test_set(frame, overrides=None):
    return compute_subsets(frame, overrides)[0]


def compute_test_retention(frame, old_row_count, new_row_count):
    """Return the fraction of the test rows that stay test rows when a prefix of `frame` grows."""
    old_test_set = compute_test_set(frame[:old_row_count])
    new_test_set = compute_test_set(frame[:new_row_count])
    return len(old_test_set & new_test_set) / len(old_test_set)


def make_binary_frame(row_count):
    values = np.random.default_rng(3).integers(0, 2, (2000, 25))
    return pd.DataFrame(values).add_prefix("f").rename(columns={"f0": "y"})[:row_count]


@pytest.mark.parametrize("frame", [make_customers(300, class_count=3), make_binary_frame(300)])
def test_split_ignores_row_order_column_order_and_feature_settings(frame):
    expected = compute_subsets(frame)
    column = frame.columns[1]
    assert compute_subsets(frame.sample(frac=1, random_state=1)[frame.columns[::-1]]) == expected
    assert compute_subsets(frame, {"dataset.drop": [column]}) == expected
    assert compute_subsets(frame, {"dataset.categorical": [column], "seed": 5}) == expected
    assert compute_subsets(frame, {"split.seed": 1}) != expected


@pytest.mark.parametrize("frame", [make_customers(2000), make_binary_frame(2000)])
def test_nearly_all_test_rows_remain_when_the_table_grows(frame):
    old_test_set = compute_test_set(frame[:1500])
    assert len(old_test_set) == 300
    assert len(old_test_set & compute_test_set(frame)) > 0.9 * len(old_test_set)


@pytest.mark.parametrize("overrides", [{}, VALIDATION_OVERRIDES])
def test_every_partition_of_a_sorted_table_has_every_class(overrides):
    frame = make_customers(150, class_count=3).sort_values("y")
    for subset in compute_subsets(frame, overrides):
        assert frame.y[list(subset)].nunique() == 3


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=5),
    st.integers(0, 9),
    st.sampled_from([None, "dataset.id", "split.group"]),
)
def test_every_fit_trains_on_every_class_and_no_row_is_lost(class_sizes, seed, group_key):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    row_indices = np.arange(len(labels))
    frame = pd.DataFrame({"x": row_indices / 7, "g": row_indices // 2, "y": labels})
    overrides = {"split.seed": seed, "dataset.categorical": ["y"]}
    if group_key:
        overrides[group_key] = "g"
    table = make_table(frame, overrides)
    split = split_table(table, make_config(overrides).split)

    assert sorted([*split.test_indices, *split.non_test_indices]) == row_indices.tolist()
    assert all(len(indices) for indices in list_partitions(split))
    for fit in split.fits:
        assert fit.validation_partition not in fit.training_partitions
        assert set(labels[get_training_indices(split, fit)]) == set(labels)
    is_test = compute_test_mask(table, split.recipe)
    assert np.flatnonzero(is_test).tolist() == split.test_indices.tolist()


def test_notes_report_rare_classes_and_a_reduced_fold_count():
    frame = make_customers(60).assign(y=["one", "two", "two", *["many"] * 57])
    assert "one (1), two (2)" in " ".join(make_split(frame).notes)
    tiny_frame = pd.DataFrame({"x": [1.5, 2, 4, 7], "y": list("aabb")})
    assert "4 cross-validation folds" in " ".join(make_split(tiny_frame).notes)


def test_each_group_stays_in_one_partition():
    frame = make_customers(400).assign(shop=np.arange(400) % 23)
    subsets = compute_subsets(frame, {"split.group": "shop"})
    shop_counts = [frame.shop[list(subset)].nunique() for subset in subsets]
    assert len(shop_counts) == 6
    assert sum(shop_counts) == 23
    assert shop_counts[0] == 5


def test_dataset_id_alone_determines_test_membership():
    ids = [f"C{index}" for index in range(600)]
    overrides = {"dataset.id": "who"}
    old_test_set = compute_test_set(make_customers(500, seed=1).assign(who=ids[:500]), overrides)
    new_test_set = compute_test_set(make_customers(600, seed=2).assign(who=ids, new=1.5), overrides)
    assert old_test_set == {index for index in new_test_set if index < 500}
    assert 70 < len(old_test_set) < 130


@pytest.mark.parametrize("overrides", [{}, VALIDATION_OVERRIDES, {"split.group": "shop"}])
def test_a_time_split_holds_out_only_later_rows(overrides):
    days = np.random.default_rng(0).integers(0, 200, 600)
    shops = days // 7
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    frame = make_customers(600).assign(when=dates, shop=shops)
    split = make_split(frame, {"split.time": "when"} | overrides)
    assert split.has_validation
    assert days[split.test_indices].min() > days[split.non_test_indices].max()
    for fit in split.fits:
        if fit.validation_partition is None:
            continue
        training_indices = get_training_indices(split, fit)
        validation_indices = list_partitions(split)[fit.validation_partition]
        assert days[training_indices].max() < days[validation_indices].min()
        if "split.group" in overrides:
            assert set(shops[training_indices]).isdisjoint(shops[validation_indices])


@pytest.mark.parametrize("key", ["split.time", "dataset.id", "split.group"])
def test_a_missing_time_id_or_group_is_rejected(key):
    frame = make_customers(50).assign(k=[np.nan, *range(49)])
    with pytest.raises(UserError, match="data row 1"):
        make_split(frame, {key: "k"})


def test_a_stored_recipe_never_holds_out_a_training_row():
    frame = make_customers(900)
    old_split = make_split(frame[:600])
    grown_frame = frame.assign(extra=np.arange(900) % 7).sample(frac=1, random_state=0)
    test_set = set(grown_frame.index[compute_test_mask(make_table(grown_frame), old_split.recipe)])
    assert {index for index in test_set if index < 600} == set(old_split.test_indices)
    assert len(test_set) > len(old_split.test_indices)


def test_the_hashes_that_stored_recipes_depend_on_do_not_change():
    frame = pd.DataFrame({"x": np.arange(20) / 4, "c": list("pqrs") * 5, "y": [0, 1, 1, 0, 1] * 4})
    assert make_split(frame).test_indices.tolist() == [0, 3, 9, 17]
    assert make_split(frame, {"dataset.id": "x"}).test_indices.tolist() == [3, 12, 18]


def test_test_rows_remain_when_a_day_counter_passes_500():
    frame = make_customers(550).assign(day=np.arange(1, 551))
    assert compute_test_retention(frame, 450, 550) > 0.9


@pytest.mark.parametrize("has_category", [False, True])
def test_test_rows_of_a_table_of_digits_remain_at_every_size(has_category):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 10, (20_000, 7))).add_prefix("d")
    frame["y"] = rng.integers(0, 2, 20_000)
    if has_category:
        frame["region"] = rng.choice(list("abc"), 20_000)
    for row_count in (500, 1000, 2250, 2500, 4000, 7000, 12_000, 16_000):
        assert compute_test_retention(frame, row_count, row_count * 5 // 4) > 0.88


def test_a_row_counter_orders_equal_rows_independently_of_row_order():
    frame = make_customers(300)[["plan", "y"]].assign(hours=np.arange(300))
    assert compute_subsets(frame.sample(frac=1, random_state=0)) == compute_subsets(frame)
