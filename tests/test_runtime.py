"""The runtime package: parsing, prediction and serialization."""

import gc
import json
import weakref
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    NEWTON_SETTINGS,
    REPOSITORY_ROOT,
    make_correlated_data,
    make_customers,
    train_model,
)

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError
from logitlab.prediction.predict import BatchPredictor, ExplanationOptions
from logitlab.runtime.feature import DataWarning, DataWarningKind, Feature
from logitlab.runtime.grids import InterpolationIndex, interpolate_grid
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC, TIME
from logitlab.runtime.model import compute_log_probabilities
from logitlab.runtime.numbers import DURATION_UNIT
from logitlab.runtime.serialization import FORMAT_VERSION, load_model, save_model
from logitlab.tracking.locate import load_model_directory

FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/formats"
CUSTOMERS = make_customers().assign(
    age=lambda frame: frame.age.round(),
    code=np.resize(["007", "012", "100"], 400),
    member=lambda frame: frame.index % 3 == 0,
)


@pytest.fixture(scope="module")
def model():
    return train_model(CUSTOMERS, NEWTON_SETTINGS).model


@pytest.mark.parametrize(
    "dtypes",
    [
        {"age": "int64"},
        {"age": "Int64", "member": "boolean"},
        {"plan": "category", "age": "category"},
        {"age": str, "income": str, "member": str},
        {"code": int},
        {"code": float},
        object,
    ],
)
def test_predictions_do_not_depend_on_dtypes(model, dtypes):
    pd.testing.assert_frame_equal(model.predict(CUSTOMERS.astype(dtypes)), model.predict(CUSTOMERS))


def test_every_null_is_imputed_equally_in_a_column_trained_without_nulls(model):
    expected = model.predict(CUSTOMERS.assign(age=np.nan))
    assert np.isfinite(expected.p_yes).all()
    for null in None, pd.NA, "", "NA":
        pd.testing.assert_frame_equal(model.predict(CUSTOMERS.assign(age=null)), expected)


def test_columns_are_matched_by_normalized_name(model):
    rows = CUSTOMERS[CUSTOMERS.columns[::-1]].assign(extra=1)
    rows = rows.rename(columns={"age": " AGE", "income": "In_come"})
    pd.testing.assert_frame_equal(model.predict(rows), model.predict(CUSTOMERS))
    with pytest.raises(UserError, match="'income'"):
        model.predict(CUSTOMERS.drop(columns="income"))


def test_prediction_of_a_row_does_not_depend_on_its_batch(model, caplog):
    rows = CUSTOMERS.head(6).astype({"age": object})
    rows.loc[1, "plan"] = "brand new"
    rows.loc[2, "age"] = "old"
    rows.loc[3, "plan"] = " PRO"
    batch_predictions = model.predict(rows)
    assert str(DataWarning("plan", "categorical", DataWarningKind.UNSEEN_LEVEL)) in caplog.text
    assert str(DataWarning("age", "number", DataWarningKind.UNPARSABLE)) in caplog.text
    row_predictions = pd.concat([model.predict(rows[index : index + 1]) for index in range(6)])
    pd.testing.assert_frame_equal(row_predictions, batch_predictions, check_exact=True)
    assert np.isfinite(batch_predictions.p_yes).all()


def test_conflicting_date_order_warns_and_keeps_the_training_convention(caplog):
    day_first_dates = pd.date_range("2023-01-01", periods=400).strftime("%d/%m/%Y")
    model = train_model(CUSTOMERS.assign(day=day_first_dates), NEWTON_SETTINGS).model
    rows = CUSTOMERS[:2]
    predictions = model.predict(rows.assign(day=["01/10/2023", "02/13/2023"]))
    assert str(DataWarning("day", "date", DataWarningKind.CONVENTION_CONFLICT)) in caplog.text
    expected = model.predict(rows.assign(day=["2023-10-01", "2023-02-13"]))
    pd.testing.assert_frame_equal(predictions, expected)


def test_empty_input_gives_empty_predictions(model):
    assert model.predict(CUSTOMERS[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1 234,5", 1234.5),
        ("0,125", 0.125),
        ("−3", -3),
        ("(12.5)", -12.5),
        ("12.5-", -12.5),
        ("$1,000,000", 1e6),
        ("12%", 12),
        ("１２", 12),
        ("1,5e3", 1500),
        ("1.2.3", np.nan),
        ("1e999", np.nan),
    ],
)
def test_formatted_numbers_are_parsed(text, expected):
    np.testing.assert_equal(Feature("x", NUMERIC).parse_values(pd.Series([text])), [expected])


@given(
    values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20),
    template=st.sampled_from(["{!r}", "{:.3f}", "{:,.2f}", "{:,.0f}", "{:.12e}", "{:+.17g}"]),
    decimal=st.sampled_from([".", ","]),
    dtype=st.sampled_from([object, "str", "category"]),
)
def test_number_parsing_equals_float(values, template, decimal, dtype):
    texts = [template.format(value % 1e290) for value in values]
    texts.append(template.format(-values[0] / 1e20))
    expected = [float(text.replace(",", "")) for text in texts]
    if decimal == ",":
        texts = [text.translate(str.maketrans(".,", ",.")) for text in texts]
    actual = Feature("x", NUMERIC, decimal).parse_values(pd.Series(texts, dtype=dtype))
    assert actual.tolist() == expected


DATE_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.%f",
    "%Y-%m-%d %H:%M:%S+05:30",
    "%m/%d/%Y %I:%M %p",
    "%d.%m.%y",
    "%d/%m/%Y %H:%M",
    "%A, %B %d, %Y",
    "%a, %d %b %Y %H:%M:%S -0800",
    "%b-%Y",
    "%Y-%m",
    "%Y년 %m월 %d일",
    "%Y%m%d",
]


def parse_with_strptime(text, date_format):
    """Return the days since 1970 of `text`. A time without an offset is in UTC."""
    date_format = date_format.replace("+05:30", "%z").replace("-0800", "%z")
    timestamp = datetime.strptime(text, date_format)
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() / 86400


@given(
    timestamps=st.lists(st.datetimes(datetime(1969, 1, 1), datetime(2068, 1, 1)), min_size=1),
    date_format=st.sampled_from(DATE_FORMATS),
)
def test_date_parsing_equals_strptime(timestamps, date_format):
    texts = [timestamp.strftime(date_format) for timestamp in timestamps]
    expected = [parse_with_strptime(text, date_format) for text in texts]
    feature = Feature("x", DATE, dayfirst=date_format.startswith("%d"), century_start=1969)
    np.testing.assert_allclose(feature.parse_values(pd.Series(texts)), expected, rtol=0, atol=1e-10)


@given(
    st.lists(st.none() | st.text("0123456789 .,:/-+e$%<(）１é년\0PMdh", max_size=12), max_size=30)
)
def test_parsing_of_a_value_does_not_depend_on_its_batch_or_dtype(raw_values):
    for feature in (
        Feature("x", NUMERIC, ",", DURATION_UNIT, allows_censored=True),
        Feature("x", DATE, dayfirst=True),
        Feature("x", TIME),
    ):
        expected = [
            feature.parse_values(pd.Series([raw_value], dtype=object))[0]
            for raw_value in raw_values
        ]
        actual = feature.parse_values(pd.Series(raw_values, dtype="str"))
        np.testing.assert_array_equal(actual, expected)


def test_saved_model_round_trips_and_a_newer_format_is_rejected(model):
    path = Path("model.json")
    save_model(model, path)
    expected = model.predict(CUSTOMERS)
    pd.testing.assert_frame_equal(load_model(path).predict(CUSTOMERS), expected, check_exact=True)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=r"99.*Upgrade"):
        load_model(path)


@pytest.mark.parametrize("text", ["", '{"format": 2, "target": "y", "cla', "[]", '{"format": 2}'])
def test_damaged_model_file_raises_user_error(text):
    Path("model.json").write_text(text)
    with pytest.raises(UserError, match=r"model\.json.*damaged"):
        load_model(Path("model.json"))


def test_format_1_model_keeps_its_parsing_of_percentages_years_and_bytes():
    model = load_model(FORMATS_DIRECTORY / "1/artifacts/model.json")
    features_by_kind = {feature.kind: feature for feature in model.features}
    assert features_by_kind[NUMERIC].parse_values(pd.Series(["12%"])) == [12]
    date_feature = features_by_kind[DATE]
    [days] = date_feature.parse_values(pd.Series(["31.12.58"]))
    assert date_feature.format_value(days) == "2058-12-31"
    bytes_feature = replace(features_by_kind[CATEGORICAL], levels=["b'no'", "b'yes'"])
    assert bytes_feature.encode_levels(pd.Series([b"yes", "no"])).tolist() == [1, 0]


@pytest.mark.parametrize(
    "version",
    [*range(1, FORMAT_VERSION + 1), "2-grids", "2-log", "2-products", "2-words", "3-options"],
)
def test_model_of_every_format_reproduces_its_predictions(version):
    model_directory = FORMATS_DIRECTORY / str(version)
    csv_path = model_directory / "answers.csv"
    rows = pd.read_csv(csv_path)
    predictions = load_model_directory(model_directory).predict(rows, {})
    pd.testing.assert_frame_equal(predictions, rows[list(predictions)], atol=1e-12, rtol=0)

    predictor = BatchPredictor(load_model_directory(model_directory), csv_path, ReadOptions(), [])
    chunks = predictor.iter_output_frames(ExplanationOptions(), is_strict=False)
    streamed_predictions = pd.concat(chunks, ignore_index=True)
    pd.testing.assert_frame_equal(streamed_predictions, predictions, atol=1e-12, rtol=0)


def test_grid_interpolation_creates_no_reference_cycle():
    """A cycle would keep each chunk of a large table in memory until a garbage collection."""
    index = InterpolationIndex(np.array([0, 1]), np.array([0.5, 0.25]))
    fractions_reference = weakref.ref(index.fractions)
    gc.disable()
    try:
        values = interpolate_grid(np.arange(9.0).reshape(1, 3, 3), index, index)
        del index
        assert fractions_reference() is None
    finally:
        gc.enable()
    assert values.tolist() == [[2.0, 5.0]]


@cache
def train_wide_model(has_sentinel):
    settings = NEWTON_SETTINGS | {
        "split.folds": 0,
        "features.pairs": [["x0", "x1"]],
        "dataset.missing": ["7"] if has_sentinel else None,
    }
    return train_model(make_correlated_data(300, 130, 3), settings).model


@pytest.mark.parametrize("dtype", [None, object, "Float64"])
def test_batched_linear_effects_equal_the_sum_of_contributions(dtype):
    rows = make_correlated_data(40, 130, 3, seed=1).drop(columns="y").rename(columns={"x9": "X 9"})
    rows.iloc[0, 2:7] = np.nan, np.inf, 1e9, 12, 7
    if dtype:
        rows = rows.astype(dtype)
    if dtype is object:
        rows.iloc[1, 10:14] = "1.5", None, True, "a word"

    for has_sentinel in True, False:
        model = train_wide_model(has_sentinel)
        expected_warnings = {}
        logits = model.intercept[:, None] + sum(model.iter_contributions(rows, expected_warnings))
        expected = compute_log_probabilities(logits, "softmax")
        actual_warnings = {}
        actual = model.predict_log_probabilities(rows, actual_warnings)
        np.testing.assert_allclose(actual, expected, atol=1e-12)
        assert actual_warnings == expected_warnings
        assert expected_warnings

    # Without a sentinel value, most columns must have taken the batched path.
    resolved_columns = model._resolve_columns(rows)
    batched_names = model._linear_batch.accumulate_logits(logits, rows, resolved_columns)
    assert 115 < len(batched_names) < 128
