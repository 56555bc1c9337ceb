"""Column types and formats, checked by the parsed values and by the model's predictions."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import log_loss, roc_auc_score
from support import (
    NEWTON_SETTINGS,
    NO_HOLDOUT_SETTINGS,
    compute_log_loss,
    make_customers,
    make_table,
    save_csv,
    train_model,
)

ROW_COUNT = 400
RNG = np.random.default_rng(0)
FRACTIONS = RNG.random(ROW_COUNT)
NOISE = RNG.logistic(size=ROW_COUNT)
LABEL_FRAME = pd.DataFrame({"y": 4 * (FRACTIONS - 0.5) + NOISE > 0})
CURRENT_YEAR = time.gmtime().tm_year


def make_column_table(raw_values, name):
    """Read a CSV whose column `name` repeats `raw_values` to `ROW_COUNT` rows."""
    column = np.resize(np.array(raw_values, object), ROW_COUNT)
    return make_table(save_csv(LABEL_FRAME.assign(**{name: column})))


def infer_kind(raw_values, name="x"):
    return make_column_table(raw_values, name).columns[name].kind


def parse_column(raw_values, name="x"):
    table = make_column_table(raw_values, name)
    feature = table.columns[name].feature
    assert feature.is_continuous
    return feature.parse_values(table.frame[name])


def to_epoch_days(dates):
    return ((pd.DatetimeIndex(dates) - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()


@pytest.mark.parametrize(
    ("name", "first_year", "last_year"),
    [
        ("x", 1945, 1999),
        ("x", 1985, CURRENT_YEAR + 3),
        ("x", CURRENT_YEAR - 95, CURRENT_YEAR - 18),
        ("date_of_birth", CURRENT_YEAR - 99, CURRENT_YEAR - 1),
        ("maturity", CURRENT_YEAR, CURRENT_YEAR + 30),
    ],
)
def test_two_digit_and_four_digit_years_give_the_same_model(name, first_year, last_year):
    dates = pd.date_range(f"{first_year}-01-01", f"{last_year}-12-31", ROW_COUNT).normalize()
    two_digit = LABEL_FRAME.assign(**{name: dates.strftime("%m/%d/%y")})
    four_digit = LABEL_FRAME.assign(**{name: dates.strftime("%m/%d/%Y")})
    np.testing.assert_array_equal(parse_column(two_digit[name], name), to_epoch_days(dates))

    two_digit_model = train_model(two_digit, NEWTON_SETTINGS).model
    four_digit_model = train_model(four_digit, NEWTON_SETTINGS).model
    expected = four_digit_model.predict(four_digit[:1])
    pd.testing.assert_frame_equal(two_digit_model.predict(four_digit[:1]), expected)
    pd.testing.assert_frame_equal(four_digit_model.predict(two_digit[:1]), expected)
    assert two_digit_model.features == four_digit_model.features


@pytest.mark.parametrize("stored_values", [FRACTIONS.round(2), FRACTIONS.round(2) * 100, None])
def test_percent_strings_are_scaled_like_the_training_column(stored_values):
    fractions = FRACTIONS.round(2)
    percent_strings = pd.Series(fractions).map("{:.0%}".format)
    training_values = percent_strings if stored_values is None else stored_values
    LABEL_FRAME.assign(x=training_values).to_excel("t.xlsx", index=False)
    model = train_model("t.xlsx", NEWTON_SETTINGS).model

    numbers = fractions if stored_values is None else stored_values
    expected = model.predict(pd.DataFrame({"x": numbers}))
    pd.testing.assert_frame_equal(model.predict(pd.DataFrame({"x": percent_strings})), expected)

    reference_frame = LABEL_FRAME.assign(x=fractions)
    reference_model = train_model(reference_frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS).model
    reference = reference_model.predict(pd.DataFrame({"x": fractions}))
    np.testing.assert_allclose(expected.p_True, reference.p_True, atol=0.05)


def make_time_of_day_data(row_count, seed):
    """Return a frame whose positive rate peaks at midnight, its times and true probabilities."""
    rng = np.random.default_rng(seed)
    timestamps = pd.Timestamp(0) + pd.to_timedelta(rng.integers(0, 1440, row_count), "min")
    probabilities = 1 / (1 + np.exp(-2 * np.cos(2 * np.pi * to_epoch_days(timestamps))))
    labels = rng.random(row_count) < probabilities
    return pd.DataFrame({"x": timestamps.strftime("%H:%M"), "y": labels}), timestamps, probabilities


@pytest.mark.parametrize("basis", ["linear", "spline"])
def test_time_of_day_is_a_daily_cycle(basis):
    frame, _, _ = make_time_of_day_data(2000, 0)
    frame = frame.assign(age=make_customers(2000).age, n=1 + frame.index % 3)
    frame.loc[::50, "x"] = None
    settings = NEWTON_SETTINGS | {"features.basis": basis, "dataset.weight": "n"}
    model = train_model(save_csv(frame), settings).model

    test_frame, timestamps, probabilities = make_time_of_day_data(4000, 1)
    test_frame = test_frame.assign(age=40)
    assert compute_log_loss(model, test_frame) < 1.02 * log_loss(test_frame.y, probabilities)
    expected = model.predict(test_frame)
    for raw_values in (
        timestamps.strftime("%I:%M:%S %p"),
        timestamps.time,
        timestamps,
        to_epoch_days(timestamps),
    ):
        pd.testing.assert_frame_equal(model.predict(test_frame.assign(x=raw_values)), expected)


@pytest.mark.slow
def test_time_of_day_appears_in_the_report_and_the_export(cli_runner):
    frame, _, _ = make_time_of_day_data(300, 0)
    cli_runner("tune", save_csv(frame), "dataset.target=y", "registry.name=m")
    assert "'x'" not in cli_runner("predict", "m", "table.csv", "--strict", "--explain").stderr
    cli_runner("export", "m", "./out")
    assert "x (in the day)" in Path("out/report.html").read_text(encoding="utf-8")
    assert "x (day cos)" in set(pd.read_csv("out/coefficients.csv").term)


def test_few_distinct_times_are_categorical():
    assert infer_kind(["09:00", "12:00", "18:30"]) == "categorical"


@pytest.mark.parametrize(
    "format_duration",
    [
        lambda seconds: f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        lambda seconds: f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}".removeprefix(
            "0:"
        ),
        lambda seconds: f"{seconds // 60}:{seconds % 60:02}.0",
        lambda seconds: str(pd.Timedelta(seconds=seconds)),
        lambda seconds: pd.Timedelta(seconds=seconds).isoformat(),
        lambda seconds: f"{seconds // 3600}h {seconds // 60 % 60}m {seconds % 60}s",
    ],
)
def test_durations_are_parsed_as_seconds(format_duration):
    seconds = (FRACTIONS * 200_000).astype(int)
    raw_values = list(map(format_duration, seconds.tolist()))
    np.testing.assert_array_equal(parse_column(raw_values), seconds)


def test_column_name_distinguishes_a_short_duration_from_a_time_of_day():
    raw_values = [f"0:{index % 60:02}:{index * 7 % 60:02}" for index in range(ROW_COUNT)]
    assert infer_kind(raw_values, "call_duration") == "numeric"
    assert infer_kind(raw_values, "x") == "time"


@pytest.mark.parametrize(
    ("date_format", "frequency"),
    [
        ("%Y-%m", "MS"),
        ("%b-%Y", "MS"),
        ("%b-%y", "MS"),
        ("%B %Y", "MS"),
        ("%m/%Y", "MS"),
        ("%Y년 %m월 %d일", "17D"),
        ("%Y年%m月%d日", "17D"),
        ("%A, %B %d, %Y", "17D"),
        ("%y-%m-%d", "17D"),
        ("%d-%m-%y", "17D"),
        ("%a %b %d %H:%M:%S +0000 %Y", "17D"),
        ("%F %T EST", "17D"),
    ],
)
def test_months_and_verbose_dates_are_parsed_as_dates(date_format, frequency):
    dates = pd.date_range("2021-01-01", periods=40, freq=frequency)
    days = parse_column(dates.strftime(date_format))
    np.testing.assert_array_equal(days[:40], to_epoch_days(dates))


def test_month_names_in_other_languages_are_parsed():
    raw_values = ["13. März 2024", "1er février 2024", "5 de enero de 2024", "March 3rd, 2024"]
    expected = to_epoch_days(["2024-03-13", "2024-02-01", "2024-01-05", "2024-03-03"])
    np.testing.assert_array_equal(parse_column(raw_values)[:4], expected)


def test_month_after_the_training_range_is_not_an_unseen_level():
    months = pd.date_range("2021-01-01", periods=36, freq="MS").strftime("%b-%Y")
    model = train_model(LABEL_FRAME.assign(x=np.resize(months, ROW_COUNT)), NEWTON_SETTINGS).model
    notices = {}
    model.predict(pd.DataFrame({"x": ["Jan-2024"]}), notices)
    assert notices == {}
    assert model.features[0].cycles == ["year"]


def test_spreadsheet_serials_are_dates_only_under_a_date_name():
    serials = 45_000 + (FRACTIONS * 700).astype(int)
    dates = pd.Timestamp("1899-12-30") + pd.to_timedelta(serials, "D")
    for raw_values in serials, dates.strftime("%Y%m%d"):
        np.testing.assert_array_equal(parse_column(raw_values, "OrderDate"), to_epoch_days(dates))
    for name in "salary", "sales_to_date", "candidate":
        assert infer_kind(serials, name) == "numeric"


@pytest.mark.parametrize(
    "raw_values",
    [
        [f"{index * 37 % 1000:03}xx" for index in range(40)],
        ["<1", "1", "2", ">2"],
        [f"Set {number}" for number in range(10, 30)],
        [f"{4000 + index}-0{1 + index % 9}" for index in range(40)],
        [f"{month} {day:02}" for month in ("Jan", "Feb", "Mar") for day in range(1, 29)],
        ["20s", "30s", "40s"],
    ],
)
def test_labels_that_resemble_numbers_or_dates_are_categorical(raw_values):
    assert infer_kind(raw_values) == "categorical"


@pytest.mark.parametrize(
    "raw_values", [["1", "1,2", "2,4", "4", "2", "1,3", "3,4"], ["2,1,3", "3,1", "1", "2"]]
)
def test_numbered_answers_are_lists_and_not_decimals(raw_values):
    assert infer_kind(raw_values) == "list"


@pytest.mark.parametrize("values", [[0.5, 1.5, 2, 2.5], [1.3, 1.7, 2, 2.3, 3.3], [1.2, 1.4, 1.7]])
def test_few_distinct_decimal_comma_values_are_not_lists(values):
    raw_values = [f"{value:g}".replace(".", ",") for value in values]
    assert parse_column(raw_values)[: len(values)].tolist() == values


def test_censored_values_are_replaced_by_their_limit_with_a_note():
    values = (FRACTIONS * 6).round(2)
    raw_values = np.where(values < 0.5, "<0.5", np.where(values > 5, "> 5", values))
    np.testing.assert_array_equal(parse_column(raw_values), values.clip(0.5, 5))
    assert "censored" in make_column_table(raw_values, "x").columns["x"].notes[0]


def test_boolean_spellings_are_equivalent():
    flags = FRACTIONS > 0.5
    integers = flags.astype(int)
    strings = np.where(flags, "TRUE", "FALSE")
    spellings = [flags, integers, strings]
    for training_values in [*spellings, np.where(NOISE > 0, integers, strings)]:
        model = train_model(save_csv(LABEL_FRAME.assign(x=training_values)), NEWTON_SETTINGS).model
        notices = {}
        probabilities = [
            model.predict(pd.DataFrame({"x": raw_values}), notices).p_True
            for raw_values in spellings
        ]
        assert not notices
        distinct_rows = pd.concat(probabilities, axis=1).drop_duplicates()
        assert distinct_rows.nunique(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["zip", "Postcode", "product_id", "region_code", "storeId"])
def test_repeated_integers_under_a_code_name_are_categorical(name):
    level_effects = np.random.default_rng(0).normal(0, 2, 30)
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 30, 4000)
    logits = level_effects[codes]
    labels = logits + rng.logistic(size=4000) > 0
    frame = pd.DataFrame({name: 10_000 + 17 * codes, "y": labels})
    model = train_model(save_csv(frame[:2000]), NEWTON_SETTINGS).model
    auc = roc_auc_score(labels[2000:], model.predict(frame[2000:]).p_True)
    assert auc > roc_auc_score(labels[2000:], logits[2000:]) - 0.02


@pytest.mark.parametrize("name", ["week_id", "lines_of_code", "uric_acid", "education_num"])
def test_repeated_integers_under_other_names_are_numeric(name):
    assert infer_kind(np.arange(30) * 3, name) == "numeric"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("row.names", np.delete(np.arange(1, ROW_COUNT + 2), 261)),
        ("X", np.sort(RNG.choice(900, ROW_COUNT, replace=False))),
        ("Unnamed: 0", RNG.integers(0, 300, ROW_COUNT)),
        ("index", RNG.integers(0, ROW_COUNT, ROW_COUNT)),
        ("CLIENTNUM", RNG.choice(10**8, ROW_COUNT, replace=False) + 7 * 10**8),
        ("policy_number", RNG.choice(10**6, ROW_COUNT, replace=False)),
        ("voucher_no", RNG.choice(10**5, ROW_COUNT, replace=False) + 10**5),
    ],
)
def test_row_index_or_numeric_id_does_not_affect_the_coefficients(name, values):
    frame = LABEL_FRAME.assign(**{name: values}, dose=FRACTIONS)
    settings = NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | {"model.alpha": 0.0}
    (effect,) = train_model(save_csv(frame), settings).model.effects
    reference = sm.Logit(frame.y, sm.add_constant(frame.dose)).fit(disp=False)
    assert effect.coefficients[0, 0] == pytest.approx(reference.params.dose)


@pytest.mark.parametrize("name", ["salary per annum", "amount paid", "cell_number", "price index"])
def test_unique_integers_under_a_measurement_name_are_numeric(name):
    values = np.random.default_rng(0).choice(90_000, ROW_COUNT, replace=False) + 500
    assert infer_kind(values, name) == "numeric"


def test_zero_weight_rows_do_not_affect_the_model():
    frame = LABEL_FRAME.assign(
        x=FRACTIONS, w=1 + np.arange(ROW_COUNT) % 2, y=np.where(LABEL_FRAME.y, "yes", "no")
    )
    zero_weight_rows = frame[:40].assign(x=5000.0, w=0, y="maybe")
    settings = NEWTON_SETTINGS | {"dataset.weight": "w"}
    actual = train_model(save_csv(pd.concat([zero_weight_rows, frame])), settings)
    expected = train_model(save_csv(frame), settings)
    assert actual.model.classes == ["no", "yes"]
    assert actual.metrics["test_loss"] == expected.metrics["test_loss"]
