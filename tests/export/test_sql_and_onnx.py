"""SQL and ONNX exports reproduce the model's predictions on real databases and on onnxruntime."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import onnx
import pandas as pd
import pytest
import sqlglot
from engines import ENGINES, TABLE_NAME
from generators import make_appointments
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    REPOSITORY_ROOT,
    SPLINE_SETTINGS,
    make_customers,
    make_interaction_data,
    make_text_data,
    save_csv,
    train_model,
)

import logitlab
from logitlab.export import sql
from logitlab.export.dialects import DIALECTS
from logitlab.export.formula import Formula
from logitlab.export.sql import build_query
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.effects import create_effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis, Grid
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC, TIME
from logitlab.runtime.model import Model
from logitlab.runtime.serialization import load_model

RANDOM_ROW_COUNT = 300
# Used as column names, levels and class labels.
NAMES_NEEDING_QUOTES = [
    'a "b"',
    "it's",
    "x */ 1; --",
    "/* y",
    "a\\",
    "50%s",
    ":x",
    "한 글",
    "select",
    "( THEN )",
]


@pytest.fixture(params=ENGINES)
def assert_export_matches(request):
    """A function that compares an export with `model.predict`, and returns the predictions."""
    run_export = request.param

    def assert_predictions_match(model, rows):
        rows = rows.reset_index(drop=True).copy().assign(row=range(len(rows)))
        actual = run_export(Formula.from_model(model, "m/1"), rows)
        expected = model.predict(rows, {})
        assert list(actual) == [*rows, *expected]
        assert actual.row.tolist() == rows.row.tolist()
        probability_columns = list(expected)[1:]
        np.testing.assert_allclose(
            actual[probability_columns], expected[probability_columns], rtol=0, atol=1e-8
        )
        assert actual.prediction.tolist() == expected.prediction.tolist()
        return expected

    return assert_predictions_match


def sample_subset(rng, choices):
    return [choice for choice in choices if rng.random() < 0.6]


def make_categorical_column(rng, name):
    """Return a random feature, and values that include a missing value and an unseen level."""
    candidates = rng.permutation([*NAMES_NEEDING_QUOTES, *map(str, range(70))]).tolist()
    level_count = rng.choice([2, 5, 80])
    levels = candidates[:level_count] + sample_subset(rng, [""])
    values = pd.Series(rng.choice([*levels, "never seen", None], RANDOM_ROW_COUNT), dtype="str")
    return Feature(name, CATEGORICAL, levels=levels, has_pooled_level=rng.random() < 0.5), values


def make_continuous_column(rng, name, kind):
    """Return a feature with random options, and values that exercise each of those options."""
    center, scale = {NUMERIC: (50, 10), DATE: (19_000, 300), TIME: (0.5, 0.2)}[kind]
    values = (center + scale * rng.standard_t(2, RANDOM_ROW_COUNT)).round(3)
    options = {"has_missing_indicator": rng.random() < 0.5}
    if kind is TIME:
        values %= 1
        options["cycles"] = ["day", "half day"]
    else:
        clip_bounds = [center - 3.0 * scale, center + 2.0 * scale]
        outlier_limits = [center - 4.0 * scale, center + 5.0 * scale]
        options["sentinel_values"] = sample_subset(rng, [7.0, 9.0])
        options["missing_sentinels"] = sample_subset(rng, [8.0])
        options["clip_bounds"] = clip_bounds
        options |= rng.choice([{"clip_bounds": ()}, {}, {"outlier_limits": outlier_limits}])
        values[:8] = [7, 8, 9, 0, *clip_bounds, *outlier_limits]

    if kind is NUMERIC:
        options["uses_log"] = bool(options["clip_bounds"]) and rng.random() < 0.4
        knot_count = rng.choice([0, 3, 20])
        knots = np.unique(rng.choice(values[values > 0][8:], knot_count))
        options["knots"] = (np.log(knots) if options["uses_log"] else knots).tolist()
        extreme_value = 1e300 if options["clip_bounds"] else 1e6
        values[8:14] = [extreme_value, -extreme_value, np.inf, -np.inf, 1e-300, -0.0]
    elif kind is DATE:
        options["cycles"] = sample_subset(rng, ["year", "week", "day"])
        values = values.clip(-30_000, 60_000)

    values = pd.Series(values).mask(rng.random(RANDOM_ROW_COUNT) < 0.1)
    if kind is not NUMERIC:
        values = pd.to_timedelta((values * 86_400_000).round(), unit="ms").dt.as_unit("us")
    if kind is DATE:
        values = values + pd.Timestamp(0)
    return Feature(name, kind, **options), values


def make_random_effect(rng, feature, output_count, column_count):
    coefficients = rng.normal(size=(len(feature.term_names), output_count))
    term_means = np.zeros(len(feature.term_names))
    if feature.kind is DATE:
        term_means[0] = 19_000
    elif feature.kind is NUMERIC:
        term_means[0] = 4 if feature.uses_log else 50
    if feature.kind.has_trend and not feature.knots:
        coefficients[0] /= term_means[0] / 5
    return create_effect(feature, coefficients / column_count**0.5, term_means)


def make_random_axis(rng, effect):
    feature = effect.feature
    if feature.kind is CATEGORICAL:
        level_codes = np.flatnonzero(rng.random(len(feature.levels)) < 0.7)
        return Axis(feature.name, level_codes=tuple(level_codes.tolist()))
    mean = effect.term_means[0]
    cycle = rng.choice(feature.cycles if feature.kind is TIME else [*feature.cycles, None])
    knots = CYCLE_PERIODS[cycle] * rng.random(5) if cycle else mean * rng.uniform(0.8, 1.2, 5)
    knots = np.sort(knots)[: rng.choice([1, 2, 5])]
    is_linear = len(knots) == 2 and not cycle
    if is_linear:
        knots = mean * np.array([0.5, 2])
    return Axis(feature.name, tuple(knots.tolist()), len(feature.sentinel_values), cycle, is_linear)


def make_random_grid(rng, effects, output_count):
    axis_count = rng.choice([1, 2, 2])
    effect_indices = rng.choice(len(effects), axis_count, replace=False)
    axes = [make_random_axis(rng, effects[index]) for index in effect_indices]
    node_values = rng.normal(size=(output_count, *(axis.node_count for axis in axes))) / 2
    return Grid(axes, node_values, np.zeros(output_count))


def make_classes(seed, class_count):
    """Return strings or integers, or with two classes also floats or booleans, by `seed`."""
    label_pools = [NAMES_NEEDING_QUOTES, range(-1, 999)]
    if class_count == 2:
        label_pools += [np.arange(999) / 2, [False, True]]
    return np.array(label_pools[seed % 5 % len(label_pools)])[:class_count].tolist()


@cache
def make_random_model(seed, column_count=6, class_count=None):
    """Return a model and input rows. `seed` cycles through the links and the positive classes."""
    rng = np.random.default_rng(seed)
    links = [("sigmoid", 2), ("softmax", 4), ("one-vs-rest", 4), ("softmax", 2)]
    link, default_class_count = links[seed % 4]
    class_count = class_count or default_class_count
    output_count = 1 if link == "sigmoid" else class_count

    columns = {}
    effects = []
    for column_index in range(column_count):
        base_name = NAMES_NEEDING_QUOTES[(seed + column_index) % len(NAMES_NEEDING_QUOTES)]
        name = f"{base_name}{column_index or ''}"
        kind = rng.choice([NUMERIC, NUMERIC, CATEGORICAL, CATEGORICAL, DATE, TIME])
        if kind is CATEGORICAL:
            feature, columns[name] = make_categorical_column(rng, name)
        else:
            feature, columns[name] = make_continuous_column(rng, name, kind)
        effects.append(make_random_effect(rng, feature, output_count, column_count))
    grids = [make_random_grid(rng, effects, output_count) for _ in range(min(column_count - 1, 4))]
    model = Model(
        target="y */\n",
        classes=make_classes(seed, class_count),
        link=link,
        positive_index=seed // 4 % 2,
        threshold=rng.uniform(0.2, 0.8),
        training_columns=list(columns),
        intercept=rng.normal(size=output_count),
        effects=effects,
        grids=grids,
    )
    return model, pd.DataFrame(columns)


@pytest.mark.parametrize("seed", range(24))
def test_export_matches_random_model(assert_export_matches, seed):
    model, rows = make_random_model(seed, column_count=1 if seed >= 16 else 6)
    predictions = assert_export_matches(model, rows)
    assert predictions.iloc[:, 1].nunique() > 1


def test_column_and_class_counts_may_exceed_max_operand_count(assert_export_matches):
    model, rows = make_random_model(0, column_count=60)
    assert_export_matches(model, rows[:20])
    model, rows = make_random_model(1, column_count=2, class_count=53)
    assert assert_export_matches(model, rows[:20]).shape[1] == 54


@pytest.mark.parametrize("seed", range(4))
def test_extreme_logits_do_not_overflow(assert_export_matches, seed):
    model, rows = make_random_model(seed, column_count=6)
    sign = 1 if seed == 3 else -1
    intercept = sign * 1e4 * (1 + np.arange(len(model.intercept)))
    assert_export_matches(replace(model, intercept=intercept), rows)


def convert_to_native_type(feature, raw_values):
    if not feature.is_continuous:
        return pd.Series([*feature.levels, "unseen"]).iloc[feature.encode_levels(raw_values)]
    values = pd.Series(feature.parse_values(raw_values))
    if feature.kind is NUMERIC:
        return values
    timedeltas = pd.to_timedelta((values * 86_400).round(), unit="s")
    return timedeltas + pd.Timestamp(0) if feature.kind is DATE else timedeltas


@pytest.mark.parametrize("format_name", ["1", "2", "2-grids", "2-log", "2-products"])
def test_export_matches_stored_model_on_typed_inputs(assert_export_matches, format_name):
    directory = REPOSITORY_ROOT / "tests/formats" / format_name
    model = load_model(directory / "artifacts/model.json")
    raw_rows = pd.read_csv(directory / "answers.csv", dtype=str)
    columns = {
        feature.name: convert_to_native_type(feature, raw_rows[feature.name]).array
        for feature in model.features
    }
    assert_export_matches(model, pd.DataFrame(columns))


def make_mixed_type_data(row_count, seed, class_count=2):
    """Add a date, a boolean, an integer category and missing values to the interaction data."""
    frame, _ = make_interaction_data(row_count, seed, class_count)
    rng = np.random.default_rng([seed, 5])
    day_offsets = rng.integers(0, 900 + 99 * seed, row_count)
    days = pd.Timestamp("2021") + pd.to_timedelta(day_offsets, unit="D")
    frame = frame.assign(
        day=days, d=np.exp(frame.d), flag=frame.b > 1, grade=(frame.y + frame.index) % 3
    )
    is_weekend = days.day_of_week > 4
    frame["y"] = frame.y.mask(is_weekend & (frame.index % 2 == 0), 0)
    return frame.assign(c=frame.c.mask(frame.index % 9 == 0), grade=frame.grade.mask(frame.a > 1))


@pytest.fixture(scope="module")
def interaction_models():
    explicit_terms = {"features.pairs": [["a", "b"], ["d", "plan"]], "features.log": ["d"]}
    common_settings = {"dataset.categorical": ["grade"], "split.folds": 2}
    cases = [
        (2, INTERACTION_SETTINGS),
        (3, SPLINE_SETTINGS | explicit_terms),
        (2, NEWTON_SETTINGS | explicit_terms | {"model.threshold": 0.3}),
    ]
    return [
        train_model(make_mixed_type_data(1200, 0, class_count), settings | common_settings).model
        for class_count, settings in cases
    ]


@pytest.mark.slow
def test_export_reads_typed_booleans_and_integer_categories(
    assert_export_matches, interaction_models
):
    for model in interaction_models:
        assert model.interactions
        assert_export_matches(model, make_mixed_type_data(300, 1).drop(columns="y"))


@pytest.fixture(
    scope="module",
    params=[NEWTON_SETTINGS, SPLINE_SETTINGS | {"features.pairs": [["due", "x"]]}],
    ids=["linear", "spline"],
)
def date_interval_model(request):
    return train_model(make_appointments(600, 0), request.param).model


def test_export_matches_on_date_intervals_beyond_training_range(
    assert_export_matches, date_interval_model
):
    rows = make_appointments(200, 1, first_day=100).drop(columns="y")
    rows["due"] = rows.due.where(rows.index % 9 > 0) + pd.to_timedelta(rows.index % 24, "h")
    assert any(feature.interval_columns for feature in date_interval_model.features)
    assert_export_matches(date_interval_model, rows)


@pytest.fixture(scope="module")
def intercept_only_model():
    settings = NEWTON_SETTINGS | {"model.l1_ratio": 1.0, "model.alpha": 10.0}
    return train_model(make_customers(), settings).model


def test_export_matches_when_all_coefficients_are_zero(assert_export_matches, intercept_only_model):
    predictions = assert_export_matches(intercept_only_model, make_customers(20))
    assert predictions.p_yes.nunique() == 1


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_query_is_one_select_and_flags_untested_dialects(dialect):
    model, _ = make_random_model(2, column_count=12)
    query = build_query(Formula.from_model(model, "m/1"), dialect, TABLE_NAME)
    (select,) = sqlglot.parse(query, dialect)
    probability_columns = [f"p_{label}" for label in NAMES_NEEDING_QUOTES[:4]]
    assert select.named_selects[-5:] == ["prediction", *probability_columns]
    is_tested = dialect in ("postgres", "duckdb", "sqlite", "mysql", "spark")
    assert ("untested" not in query) == is_tested


def register_model(cli_runner, frame, name, *overrides):
    arguments = ["dataset.target=y", "split.folds=0", f"registry.name={name}", *overrides]
    cli_runner.train_model(save_csv(frame), *arguments)


@pytest.mark.slow
def test_export_command_writes_sql_and_onnx_with_input_descriptions(cli_runner):
    frame = make_customers().assign(id=range(400))
    register_model(cli_runner, frame, "m")
    expected = frame.join(logitlab.load("m").predict(frame))
    cli_runner("export", "m", "m.sql", "--dialect", "DuckDB", "--table", "frame")
    duckdb_query = Path("m.sql").read_text()
    actual = duckdb.sql(duckdb_query).df()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-8, rtol=0)

    cli_runner("export", "m", "m.onnx")
    for text in duckdb_query, onnx.load("m.onnx").doc_string:
        assert '"m/1"' in text
        assert '"age": ' in text
        assert '"basic", "plus"' in text

    cli_runner("export", "m", "m.sql")
    default_query = Path("m.sql").read_text()
    assert 'FROM "input"' in default_query
    assert "DOUBLE PRECISION" in default_query


@pytest.mark.slow
def test_failed_export_names_the_cause_and_preserves_existing_output(cli_runner, monkeypatch):
    def get_export_error(*arguments):
        return cli_runner("export", *arguments, expected_exit_code=2).stderr

    frame = make_customers().astype({"age": object}).rename(columns={"plan": "prediction"})
    register_model(cli_runner, frame, "linear")
    frame.loc[::9, "age"] = "refused"
    register_model(cli_runner, frame, "sentinel", "dataset.missing=[refused]")
    register_model(cli_runner, make_text_data(400)[0], "text")
    for file_name in "m.sql", "m.onnx":
        Path(file_name).write_text("existing")
        assert "'note'" in get_export_error("text", file_name)
        sentinel_error = get_export_error("sentinel", file_name)
        assert "'age'" in sentinel_error
        assert "'refused'" in sentinel_error
    assert "'prediction'" in get_export_error("linear", "m.onnx")
    assert "duckdb?" in get_export_error("linear", "m.sql", "--dialect=duck")
    assert "--table a..b" in get_export_error("linear", "m.sql", "--table=a..b")
    assert "--table" in get_export_error("linear", "m.onnx", "--table=t")

    monkeypatch.setattr(sql, "MAX_NODE_VALUE_COUNT", 5)
    assert "limit for SQL is 5" in get_export_error("linear", "m.sql")
    monkeypatch.delitem(sys.modules, "logitlab.export.sql")
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    assert '".[sql]"' in get_export_error("linear", "m.sql")
    assert Path("m.sql").read_text() == Path("m.onnx").read_text() == "existing"
