"""Building a table: missing values, levels, dates, excluded columns and the target."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from support import make_customers, make_table, prepare_trial_data, save_csv

from logitlab.data.leakage import REASON_RELABELS_TARGET
from logitlab.design import builder
from logitlab.errors import UserError

ROW_COUNT = 120
CUSTOMERS = make_customers(ROW_COUNT)


def write_csv_with_column(raw_values, name="x"):
    """Write `CUSTOMERS` with a column `name` that repeats `raw_values`, and return the path."""
    column = np.resize(np.array(list(raw_values), object), ROW_COUNT)
    return save_csv(CUSTOMERS.assign(**{name: column}))


def read_screened_table(raw_values, name="x", **dataset_settings):
    settings = {f"dataset.{key}": value for key, value in dataset_settings.items()}
    return prepare_trial_data(write_csv_with_column(raw_values, name), settings).table


def read_summary(raw_values, name="x", **dataset_settings):
    return read_screened_table(raw_values, name, **dataset_settings).columns[name]


def parse_x(table):
    return table.columns["x"].feature.parse_values(table.frame["x"])


def get_last_feature(source, settings=None):
    return prepare_trial_data(source, settings).design.features[-1]


def read_levels(raw_values):
    return list(get_last_feature(write_csv_with_column(raw_values)).levels)


def test_placeholders_among_numbers_are_missing_values():
    table = read_screened_table([1.5, 2, "", "?", "NA", "#N/A", 7, "inf"])
    assert table.columns["x"].kind == "numeric"
    np.testing.assert_array_equal(parse_x(table)[:8], [1.5, 2, *[np.nan] * 4, 7, np.nan])


def test_na_as_a_region_and_none_as_a_class_are_not_missing_values():
    assert read_levels(["NA", "EU", "EU"]) == ["EU", "NA"]
    assert read_levels(["male", "NA", "female", "", "?"]) == ["female", "male", ""]
    table = make_table(write_csv_with_column(["None", "Mild", "Severe"], "y"))
    assert table.classes == ["Mild", "None", "Severe"]


def test_column_with_few_unparsable_values_stays_numeric():
    summary = read_summary([*np.arange(117) / 4, "about 3", "n.d.", "12kg"])
    assert summary.kind == "numeric"
    assert "(3," in summary.notes[0]
    assert "line 119" in summary.notes[0]


def test_ordinal_scales_and_codes_are_categorical():
    assert read_summary([2, 3, 4, "5more"]).kind == "categorical"
    assert read_levels(["007", "7", "010"]) == ["007", "7", "010"]
    assert read_levels([True, False, "TRUE", True]) == ["False", "True"]


def test_spelling_variants_are_one_level():
    decomposed = unicodedata.normalize("NFD", "Café")
    assert read_levels(["Café", "Café", " café ", decomposed, "CAFÉ", "Tea"]) == ["Café", "Tea"]
    assert read_levels(["Y", "Y", "y", "N"]) == ["N", "Y"]
    assert read_levels(["a", "A", "b"]) == ["A", "a", "b"]


def test_rare_levels_are_pooled_only_in_a_column_with_many_levels():
    settings = {"split.test": 0.0}
    frequent_values = [f"v{index}" for index in range(12)] * 9
    rare_values = [f"rare{index}" for index in range(12)]
    feature = get_last_feature(CUSTOMERS.assign(x=frequent_values + rare_values), settings)
    assert len(feature.levels) == 12
    assert feature.has_pooled_level

    feature = get_last_feature(CUSTOMERS.assign(x=["often"] * 119 + ["once"]), settings)
    assert "once" in feature.levels


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%m/%d/%y %I:%M %p",
    ],
)
def test_date_formats_parse_to_the_same_days(date_format):
    dates = pd.date_range("2023-01-01", periods=ROW_COUNT, freq="5D")
    table = read_screened_table(dates.strftime(date_format))
    assert table.columns["x"].kind == "date"
    np.testing.assert_array_equal(parse_x(table), 19358 + 5 * np.arange(ROW_COUNT))


def test_ambiguous_date_order_requires_dayfirst():
    ambiguous_dates = ["01/02/2024", "03/04/2024", "05/06/2024"]
    with pytest.raises(UserError, match=r"'x'.*01/02/2024.*dataset\.dayfirst"):
        read_summary(ambiguous_dates)
    days = parse_x(read_screened_table(ambiguous_dates, dayfirst=True))
    assert days[0] == (pd.Timestamp("2024-02-01") - pd.Timestamp(0)).days
    assert read_summary(ambiguous_dates, drop=["x"]).kind == "ignored"


def test_mixed_date_orders_are_rejected():
    with pytest.raises(UserError, match=r"'x'.*13/02/2024.*02/13/2024"):
        read_summary(["13/02/2024", "02/13/2024", "01/01/2024"])


@pytest.mark.parametrize(("frequency", "expected"), [("D", "week"), ("7D", "year"), ("h", "day")])
def test_date_gets_only_the_cycles_that_its_values_cover(frequency, expected):
    dates = pd.date_range("2024-01-01", periods=ROW_COUNT, freq=frequency)
    assert get_last_feature(CUSTOMERS.assign(x=dates)).cycles == [expected]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("x", [3], "constant"),
        ("x", [""], "empty"),
        ("PassengerId", range(1, 121), "a row counter"),
        ("No.", range(120), "a row counter"),
        ("customer_id", np.arange(120) * 37 + 1000, "an identifier"),
        ("x", [f"C-{index:04}" for index in range(120)], "an identifier"),
        ("x", CUSTOMERS.y.map({"no": 7, "yes": 3}), REASON_RELABELS_TARGET),
    ],
)
def test_unusable_column_is_excluded_with_a_reason_unless_requested(name, values, reason):
    assert read_summary(values, name).exclusion_reason == reason
    assert read_summary(values, name, features=[name, "age"]).exclusion_reason is None
    assert read_summary(values, name, keep=[name]).exclusion_reason is None


@pytest.mark.parametrize("name", ["hours", "age", "dose", "humid", "lipid", "x"])
@pytest.mark.parametrize("row_count", [6, 40])
def test_sorted_measurement_is_not_an_identifier(name, row_count):
    indices = np.arange(row_count)
    frame = pd.DataFrame({name: indices + 1, "y": indices >= row_count / 2})
    assert make_table(frame).columns[name].kind == "numeric"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b", "a", "B "], ["a", "B", "b"]),
        (["Yes", "no", "yes ", "Yes"], ["no", "Yes"]),
        (range(1, 8), list(range(1, 8))),
        ([10, 2, "2.0", -1], [-1, 2, 10]),
        ([True, False], [False, True]),
        ([0.5, 1.5], [0.5, 1.5]),
    ],
)
def test_classes_keep_the_spelling_and_type_of_the_labels(labels, expected):
    classes = make_table(write_csv_with_column(labels, "y")).classes
    assert classes == expected
    assert list(map(type, classes)) == list(map(type, expected))


def test_unlabeled_rows_are_dropped_and_counted():
    table = make_table(save_csv(CUSTOMERS.assign(y=["", "NA", *CUSTOMERS.y[2:]])))
    assert len(table.labels) == 118
    assert table.frame.index[0] == 3
    assert any("no label: 2." in note for note in table.notes)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"dataset.target": "income"}, "'income'.*regression"),
        ({"dataset.target": None}, "dataset.target.*: y, plan"),
        ({"dataset.target": "plna"}, "'plna'.*mean plan"),
        ({"dataset.drop": ["salary"]}, "dataset.drop.*'salary'"),
        ({"dataset.features": ["y"]}, "dataset.features.*target"),
        ({"dataset.positive": "maybe"}, "dataset.positive.*no, yes"),
        ({"dataset.weight": "plan"}, "dataset.weight.*'plan'"),
        ({"dataset.drop": ["age", "income", "plan"]}, "age: in dataset.drop"),
    ],
)
def test_invalid_column_setting_is_named_in_the_error(settings, pattern):
    with pytest.raises(UserError, match=pattern):
        prepare_trial_data(CUSTOMERS, settings)


def test_too_many_classes_are_rejected():
    labels = [f"k{index % 1200}" for index in range(12_000)]
    with pytest.raises(UserError, match="1,000 classes"):
        make_table(make_customers(12_000).assign(y=labels))


def test_term_limit_error_names_the_widest_column(monkeypatch):
    monkeypatch.setattr(builder, "MAX_TERM_COUNT", 4)
    with pytest.raises(UserError, match="'plan'"):
        prepare_trial_data(CUSTOMERS)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["yes"] * 9 + ["no"], "yes"),
        (["PASS"] * 9 + ["fail"], "PASS"),
        ([1] * 9 + [0], 1),
        ([True] * 9 + [False], True),
        (["fraud"] + ["legit"] * 9, "fraud"),
        (["bad"] * 2 + ["good"] * 3, "good"),
        ([1, 2, 2], 1),
    ],
)
def test_positive_class_is_the_affirmative_else_the_minority_else_the_last(labels, expected):
    table = make_table(CUSTOMERS.assign(y=np.resize(labels, ROW_COUNT)))
    assert table.classes[table.positive_index] == expected
