"""Type inference on ordinary files, and its override, dataset.types."""

import json
import re
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generators import draw_labels
from sklearn.linear_model import LogisticRegression
from support import (
    NEWTON_SETTINGS,
    SPLINE_SETTINGS,
    compute_log_loss,
    make_customers,
    make_table,
    prepare_trial_data,
    refit_locally,
    save_csv,
    train_model,
)

import logitlab
from logitlab.analysis.findings import FindingKind
from logitlab.errors import UserError
from logitlab.explain.contributions import explain_predictions
from logitlab.runtime.column import Column
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC
from logitlab.runtime.serialization import load_model, save_model

NO_FOLD_SETTINGS = NEWTON_SETTINGS | {"split.folds": 0}
OPTIONS = ["Bus", "Car", "Bike", "On foot", "Train", "Taxi"]
TIMESTAMPS = pd.Series(pd.date_range("2024-01-03 05:07:09", periods=300, freq="37h"))


def infer_feature(raw_values, name="x"):
    """Return the feature of `raw_values` in a CSV whose rows are all distinct."""
    indices = np.arange(len(raw_values))
    frame = pd.DataFrame({name: raw_values, "y": indices % 2, "n": indices / 7})
    return make_table(save_csv(frame)).columns[name].feature


def list_finding_kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024/02/16 11:47:53 AM GMT+5:30", "2024-02-16 06:17:53"),
        ("2024/02/16 8:04:03 PM GMT-3", "2024-02-16 23:04:03"),
        ("Fri Feb 16 2024 11:47:53 GMT+0900 (Korean Standard Time)", "2024-02-16 02:47:53"),
        ("2024-02-16T11:47:53+09:00[Asia/Seoul]", "2024-02-16 02:47:53"),
        ("2024-02-16 11:47:53 +0000 UTC", "2024-02-16 11:47:53"),
        ("16/Feb/2024:11:47:53 -0100", "2024-02-16 12:47:53"),
        ("20240216T114753Z", "2024-02-16 11:47:53"),
        ("20240216114753", "2024-02-16 11:47:53"),
        ("2020년 1월 1일 05시", "2020-01-01 05:00"),
        ("2020년 1월 1일 오후 5시 7분 9초", "2020-01-01 17:07:09"),
        ("2020年1月1日 17時30分", "2020-01-01 17:30"),
        ("2020年1月1日17时30分", "2020-01-01 17:30"),
        ("2024-02-12/2024-02-18", "2024-02-12"),
        ("13 Feb 2024 - 19 Feb 2024", "2024-02-13"),
        ("2021-W01", "2021-01-04"),
        ("2020-W53-5", "2021-01-01"),
        ("1708084073000", "2024-02-16 11:47:53"),
    ],
)
def test_date_formats_parse_to_utc(text, expected):
    (days,) = Column("x", DATE).parse_values(pd.Series([text]))
    assert days * 86_400 == pytest.approx(pd.Timestamp(expected).timestamp(), abs=1e-3)


@pytest.mark.parametrize("name", ["paid_at", "x"])
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_unix_times_are_dates_under_any_name(name, unit):
    unix_times = TIMESTAMPS.dt.as_unit(unit).astype("int64")
    feature = infer_feature(unix_times, name)
    assert feature.kind is DATE
    expected = feature.parse_values(TIMESTAMPS)
    np.testing.assert_allclose(feature.parse_values(unix_times), expected, atol=1e-8)


def test_negative_unix_milliseconds_are_dates_under_a_date_name():
    birth_dates = pd.Series(pd.date_range("1940-01-01", periods=300, freq="71D"))
    milliseconds = birth_dates.dt.as_unit("ms").astype("int64")  # as pandas writes them to JSON
    feature = infer_feature(milliseconds, "born")
    expected = feature.parse_values(birth_dates)
    np.testing.assert_allclose(feature.parse_values(milliseconds), expected)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("revenue", 1e6, 3e9),
        ("x", 1e9, 1.9e9),
        ("x", 2e7, 2.1e7),
        ("x", 4e4, 5e4),
        ("order_id", 1.2e9, 1.7e9),
    ],
)
def test_other_large_numbers_are_not_dates(name, low, high):
    assert infer_feature(np.random.default_rng(0).integers(low, high, 300), name).kind is NUMERIC


@pytest.mark.parametrize("has_offset", [True, False])
@pytest.mark.parametrize("is_datetime_dtype", [True, False])
def test_utc_offset_mismatch_between_training_and_prediction_is_rejected(
    has_offset, is_datetime_dtype
):
    aware = TIMESTAMPS.dt.tz_localize("Asia/Seoul")
    training, mismatched = (aware, TIMESTAMPS) if has_offset else (TIMESTAMPS, aware)
    training_values = training if is_datetime_dtype else training.astype(str)
    frame = pd.DataFrame({"paid_at": training_values, "y": TIMESTAMPS.dt.hour > 11})
    model = refit_locally(train_model(frame, NO_FOLD_SETTINGS)).model

    equivalent = training.dt.tz_convert("Europe/Paris") if has_offset else training
    actual = model.predict(frame.assign(paid_at=equivalent.astype(str)), {})
    pd.testing.assert_frame_equal(actual, model.predict(frame, {}))
    rows = pd.DataFrame([model.make_example_row(), {"paid_at": None}])
    assert len(model.predict(rows, {})) == 2
    for raw_values in mismatched, mismatched.astype(str):
        with pytest.raises(UserError, match=r"'paid_at'.*offset"):
            model.predict(frame.assign(paid_at=raw_values))


def test_predict_command_rejects_naive_timestamps_for_a_model_of_aware_ones(cli_runner):
    naive_frame = pd.DataFrame({"paid_at": TIMESTAMPS, "y": TIMESTAMPS.dt.hour > 11})
    aware_frame = naive_frame.assign(paid_at=TIMESTAMPS.dt.tz_localize("Asia/Seoul"))
    aware_path = save_csv(aware_frame, "aware.csv")
    cli_runner.train_model(aware_path, "dataset.target=y", "registry.name=m")
    assert len(cli_runner("predict", "m", aware_path, "--strict").stdout_frame) == len(aware_frame)
    result = cli_runner("predict", "m", save_csv(naive_frame), expected_exit_code=2)
    assert "'paid_at'" in result.stderr


@pytest.mark.parametrize(
    ("non_numeric_values", "expected"),
    [
        (["V57", "E888"], CATEGORICAL),
        (["0001F"], CATEGORICAL),
        (["unknown"], NUMERIC),
        (["45kg"], NUMERIC),
    ],
)
def test_alphanumeric_codes_make_repeating_numbers_categorical(non_numeric_values, expected):
    raw_values = [*map(str, range(99201, 99221)), *non_numeric_values] * 15
    assert infer_feature(raw_values).kind is expected


def test_alphanumeric_codes_get_separate_effects():
    rng = np.random.default_rng(0)
    codes = rng.choice([*map(str, range(410, 430)), "250.01", "V57", "E888"], 900)
    logits = 4.0 * (codes == "E888") - 4.0 * (codes == "V57")
    frame = pd.DataFrame({"icd": codes, "y": draw_labels(rng, logits)})
    model = train_model(frame, NO_FOLD_SETTINGS).model
    low, high = model.predict(pd.DataFrame({"icd": ["V57", "E888"]})).p_1
    assert low < 0.15 < 0.85 < high


def make_list_data(row_count, seed, separator=";"):
    """Return a frame with a list column of `OPTIONS`, and that column's multi-hot encoding."""
    rng = np.random.default_rng(seed)
    indicators = rng.random((row_count, len(OPTIONS))) < 0.4
    lists = [rng.permutation(np.array(OPTIONS)[mask]).tolist() for mask in indicators]
    format_options = json.dumps if separator == "[" else separator.join
    labels = draw_labels(rng, indicators @ [2, -2, 1, -1, 0, 0])
    return pd.DataFrame({"transport": list(map(format_options, lists)), "y": labels}), indicators


@pytest.mark.parametrize("separator", [";", ", ", "|", "["])
def test_list_column_is_equivalent_to_its_multi_hot_encoding(separator):
    frame, indicators = make_list_data(600, 0, separator)
    settings = NO_FOLD_SETTINGS | {"model.alpha": 0.0, "split.test": 0.0}
    model = refit_locally(train_model(save_csv(frame), settings)).model
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(indicators, frame.y)

    test_frame, test_indicators = make_list_data(200, 1, separator)
    actual = model.predict(test_frame.assign(transport=test_frame.transport.str.upper())).p_1
    np.testing.assert_allclose(actual, reference.predict_proba(test_indicators)[:, 1], atol=1e-4)
    assert [feature.name for feature in model.input_features] == ["transport"]


@pytest.mark.slow
def test_list_column_works_in_every_command(cli_runner):
    frame, _ = make_list_data(500, 0)
    frame = frame.assign(age=make_customers(500).age, w=1 + np.arange(500) % 2)
    frame.loc[:2, "transport"] += ";Private jet"  # too rare to be stored
    overrides = "dataset.target=y", "dataset.weight=w", "registry.name=m"
    interaction = "features.pairs=[[transport has Bus,age]]"
    cli_runner("train", save_csv(frame), *overrides, "optimizer=newton", interaction)
    assert "same data" in cli_runner.train_model("table.csv", *overrides).stdout

    predictions = cli_runner("predict", "m/1", "table.csv", "--explain", "--strict").stdout_frame
    assert "transport has Car" in set(predictions.reason_1)
    evaluation = logitlab.evaluate("m/1", frame, output="e.html")
    assert evaluation["models"][0]["training_overlap"] == 1
    cli_runner("export", "m/1", "exported")
    schema = json.loads(Path("exported/schema.json").read_text())
    assert [column["name"] for column in schema["inputs"]] == ["transport", "age"]
    for path in Path("mlruns").rglob("*.*"):
        assert b"Private jet" not in path.read_bytes(), path


@pytest.mark.parametrize(
    "raw_values",
    [
        [*map(", ".join, product(["Salem", "Troy", "Rome", "Dover"], "ABCD")), "Rome"],
        list(map("/".join, permutations(["JFK", "LAX", "ORD"], 2))),
        ["home", "home/a", "home/b", "home/c", *map("/".join, product(["home"], "abc", "xyz"))],
        ["A+", "A-", "B+", "B-", "AB+", "AB-", "O+", "O-"],
        ["yes", "no", "yes/no"],
    ],
)
def test_other_values_with_separators_are_categorical(raw_values):
    assert infer_feature(raw_values * 20).kind is CATEGORICAL


@pytest.mark.parametrize("settings", [NO_FOLD_SETTINGS, SPLINE_SETTINGS])
def test_zero_as_a_sentinel_value_gets_a_separate_effect(settings):
    rng = np.random.default_rng(0)
    glucose = rng.normal(120, 25, 1500).round().clip(50)
    frame = pd.DataFrame({"glucose": glucose, "y": draw_labels(rng, (glucose - 120) / 15)})
    frame.loc[:39, "glucose"] = 0
    best_model = train_model(frame, settings)
    (probability,) = best_model.model.predict(pd.DataFrame({"glucose": [0]})).p_1
    assert probability == pytest.approx(frame.y[:40].mean(), abs=0.15)
    assert FindingKind.SENTINEL_VALUES in list_finding_kinds(best_model.findings)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [([1, 2, 9], [9]), ([1, 2, 7, 9], [7, 9]), ([1, 2, 3, 4, 5, 9], [9]), ([12, 24, 36, 60], [])],
)
def test_survey_codes_outside_the_scale_are_sentinel_values(answers, expected):
    rng = np.random.default_rng(0)
    frequencies = np.array([1 if answer in expected else 8 for answer in answers])
    values = rng.choice(answers, 400, p=frequencies / frequencies.sum())
    feature = prepare_trial_data(make_customers().assign(answer=values)).design.features[-1]
    assert list(feature.sentinel_values) == expected


@pytest.mark.parametrize("seed", range(5))
def test_smooth_distributions_have_no_sentinel_values(seed):
    rng = np.random.default_rng(seed)
    frame = make_customers(2000, seed).assign(
        poisson=rng.poisson(3, 2000),
        geometric=rng.geometric(0.1, 2000),
        rounded=rng.normal(50, 9, 2000).round(),
    )
    assert FindingKind.SENTINEL_VALUES not in list_finding_kinds(prepare_trial_data(frame).findings)


def test_majority_value_is_not_an_outlier():
    data = prepare_trial_data(make_customers().assign(pixel=[247, 251, 254] + [0] * 397))
    assert data.findings == []
    assert not data.design.features[-1].sentinel_values


def make_reviews(positive_word, negative_word, neutral_words):
    """Return texts whose last word determines the label, with 10% label noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300)
    last_words = np.where(labels, positive_word, negative_word)
    texts = [" ".join([*rng.choice(neutral_words, 5), word]) for word in last_words]
    noisy_labels = labels ^ (rng.random(300) < 0.1)
    return pd.DataFrame({"review": texts, "y": noisy_labels})


def test_turkish_case_folding_applies_to_texts_and_categories():
    neutral_words = ["fiyat", "kargo", "bana", "zaman", "renk", "geldi", "bugün", "ürün"]
    frame = make_reviews("iyi", "kırık", neutral_words)
    frame["city"] = np.where(frame.index % 2, "Iğdır", "İzmir")
    model = train_model(frame, NO_FOLD_SETTINGS | {"dataset.text": ["review"]}).model
    lowercase = pd.DataFrame({"review": ["ürün iyi", "ürün kırık"], "city": ["izmir", "ığdır"]})
    uppercase = pd.DataFrame({"review": ["ÜRÜN İYİ", "ÜRÜN KIRIK"], "city": ["İZMİR", "IĞDIR"]})
    notices = {}
    expected = model.predict(lowercase, notices)
    pd.testing.assert_frame_equal(model.predict(uppercase, notices), expected)
    assert expected.p_1[0] > 0.5 > expected.p_1[1]
    assert not notices


def test_model_saved_without_turkish_case_folding_matches_its_dotless_tokens():
    frame = make_reviews("iyi", "kirik", list("abcdefgh"))
    model = train_model(frame, NO_FOLD_SETTINGS | {"dataset.text": ["review"]}).model
    path = Path("model.json")
    save_model(model, path)
    old_json = path.read_text().replace('"folds_i": true, ', "")
    path.write_text(old_json.replace("kiri", "k\\u0131r\\u0131"))
    dotless_frame = frame.assign(review=frame.review.str.replace("kiri", "kırı"))
    pd.testing.assert_frame_equal(load_model(path).predict(dotless_frame), model.predict(frame))


def test_tamil_is_inferred_as_text():
    neutral_words = ["எனக்கு", "இந்த", "விலை", "நேற்று", "நேரம்", "இன்று", "வந்தது", "பொருள்"]
    frame = make_reviews("அருமை", "மோசம்", neutral_words)
    best_model = refit_locally(train_model(frame, NEWTON_SETTINGS))
    assert compute_log_loss(best_model.model, frame.iloc[best_model.row_indices]) < 0.5
    assert best_model.model.metadata["profile"]["columns"]["review"]["shares"] == [0, 0]


@pytest.mark.parametrize("spellings", [["007", "7", "7.0", "7.0"], ["a", "A", "a.", "a.", "b"]])
def test_zero_padded_and_case_sensitive_codes_stay_distinct_among_variants(spellings):
    frame = make_customers().assign(code=np.resize(spellings, 400))
    model = train_model(save_csv(frame), NO_FOLD_SETTINGS | {"dataset.categorical": ["code"]}).model
    feature = model.features[-1]
    codes = feature.encode_levels(pd.Series(spellings))
    assert codes[0] != codes[1]
    assert codes.max() < len(feature.term_names)


def test_interaction_name_does_not_collide_with_a_column_name():
    frame = make_customers().rename(columns={"age": "a", "income": "b", "plan": "a:b"})
    model = train_model(frame, NO_FOLD_SETTINGS | {"features.pairs": [["a", "b"]]}).model
    names = list(explain_predictions(model, frame))
    assert names == ["(baseline)", "a", "b", "a:b", "a:b (interaction)"]


@pytest.mark.parametrize("positive", ["yes", "no"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_monotonic_constraint_that_the_data_contradict_is_a_finding(direction, positive):
    settings = {"features.monotone": {"age": direction}, "dataset.positive": positive}
    findings = train_model(make_customers(), NO_FOLD_SETTINGS | settings).findings
    is_consistent = (direction == "up") == (positive == "yes")
    if is_consistent:
        assert not findings
    else:
        messages = {finding.kind: finding.message for finding in findings}
        assert re.search(rf"class\W+{positive}\b", messages[FindingKind.OPPOSED_CONSTRAINT])


CLOCK_STRINGS = [f"6:{minute:02}" for minute in range(60)]
TIMESTAMP_STRINGS = [f"2024-01-{day:02} 06:{day - 1:02}" for day in range(1, 31)]


@pytest.mark.parametrize(
    ("name", "raw_values", "inferred", "declared", "first_value"),
    [
        ("zip", [10001, 20002, 30003] * 20, "categorical", "numeric", 10001),
        ("code", ["007", "012", "100"] * 20, "categorical", "numeric", 7),
        ("order_date", list(range(45_000, 45_120, 2)), "date", "numeric", 45_000),
        ("opened", list(range(45_000, 45_120, 2)), "numeric", "date", 45_000 - 25_569),
        ("slot", ["06:00", "18:00"] * 30, "categorical", "time", 0.25),
        ("wait", CLOCK_STRINGS, "numeric", "time", 0.25),
        ("x", CLOCK_STRINGS, "time", "numeric", 6 * 3600),
        ("x", TIMESTAMP_STRINGS * 2, "date", "time", 0.25),
        ("x", ["1 kg", "2 kg", "5 kg"] * 20, "categorical", "numeric", 1),
        ("x", [1.5, 2.5, 4.0] * 20, "numeric", "categorical", None),
        ("x", ["a b", "b", "a"] * 20, "categorical", "list", None),
        ("x", ["a;b", "b", "a", "b;a", "c;a"] * 12, "list", "categorical", None),
        ("x", ["red car", "blue car"] * 30, "categorical", "text", None),
        ("x", [1.5, 2.5, 4.0] * 20, "numeric", "ignored", None),
        ("id", list(range(60)), "ignored", "numeric", 0),
    ],
)
def test_dataset_types_overrides_each_kind(name, raw_values, inferred, declared, first_value):
    path = save_csv(make_customers(60).assign(**{name: raw_values}))
    assert make_table(path).columns[name].kind == inferred
    table = make_table(path, {"dataset.types": {name: declared}})
    assert table.columns[name].kind == declared
    assert not any("dataset.types" in note for note in table.notes if "row counter" not in note)
    if first_value is not None:
        assert table.columns[name].feature.parse_values(table.frame[name])[0] == first_value


def test_inference_notes_suggest_a_valid_override(cli_runner):
    frame = make_customers(300).assign(**{"zip code": [10001, 20002, 30003] * 100}, id=range(300))
    frame["paid_at"] = TIMESTAMPS.dt.as_unit("s").astype("int64")
    arguments = "inspect", save_csv(frame), "dataset.target=y", "--json"
    notes = json.loads(cli_runner(*arguments).stdout)["notes"]
    for name in "zip code", "paid_at", "id":
        assert any(f": {name}." in note and "dataset.types" in note for note in notes)

    override = next(note for note in notes if "zip code" in note).split("'")[1]
    kinds = json.loads(cli_runner(*arguments, override).stdout)["columns"]
    assert kinds["zip code"] == "numeric"


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"dataset.types": {"plan": "numeric"}}, "'plan'"),
        ({"dataset.types": {"age": "date"}}, "'age'"),
        ({"dataset.types": {"agee": "numeric"}}, "'agee'.*mean age"),
        ({"dataset.types": {"age": "float"}}, "numeric, categorical"),
        ({"dataset.types": {"y": "numeric"}}, "target"),
        (
            {"dataset.types": {"age": "numeric"}, "dataset.categorical": ["age"]},
            "dataset.categorical.*'age'",
        ),
    ],
)
def test_invalid_declared_type_is_rejected(settings, pattern):
    with pytest.raises(UserError, match=pattern):
        make_table(make_customers(), settings)


def test_declared_numeric_column_is_not_recoded_but_is_still_screened_for_leakage():
    rng = np.random.default_rng(0)
    branches = rng.integers(30, size=3000)
    labels = draw_labels(rng, 2 * rng.normal(size=30)[branches])
    frame = pd.DataFrame({"branch": branches, "after": labels * 5, "y": labels})
    settings = {"features.codes": True, "split.group": False}
    assert prepare_trial_data(frame, settings).table.columns["branch"].kind == "categorical"

    types = {"dataset.types": {"branch": "numeric", "after": "numeric"}}
    columns = prepare_trial_data(frame, settings | types).table.columns
    assert [column.kind for column in columns.values()] == ["numeric", "ignored"]
