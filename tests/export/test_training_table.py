"""On its training table, an export matches `predict` or is rejected with the column's name."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from engines import ENGINES, TESTED_DIALECTS, connect_duckdb, run_statements
from support import NEWTON_SETTINGS, make_customers, refit_locally, save_csv, train_model

from logitlab.errors import UserError
from logitlab.export.formula import Formula
from logitlab.export.sql import build_query
from logitlab.runtime.effects import create_effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC
from logitlab.runtime.model import Model

ROW_COUNT = 240


def insert_placeholders(rng, raw_values, placeholders):
    is_replaced = rng.random(len(raw_values)) < 0.06
    replacements = rng.choice(placeholders, len(raw_values))
    return pd.Series(raw_values).astype(str).mask(is_replaced, replacements)


def make_timestamps(rng):
    seconds = rng.integers(0, 900 * 86_400, ROW_COUNT)
    return pd.Series(pd.Timestamp("2022-01-01") + pd.to_timedelta(seconds, "s"))


def make_timestamp_generator(date_format, placeholders=("",)):
    def generate_timestamps(rng):
        return insert_placeholders(rng, make_timestamps(rng).dt.strftime(date_format), placeholders)

    return generate_timestamps


def make_number_generator(number_format, placeholders=("",)):
    def generate_numbers(rng):
        texts = [number_format.format(number) for number in rng.uniform(1, 3000, ROW_COUNT)]
        return insert_placeholders(rng, texts, placeholders)

    return generate_numbers


def make_category_generator(*spellings):
    return lambda rng: rng.choice(spellings, ROW_COUNT)


def generate_lists(rng):
    options = ["Bus", "Car", "Bike", "on foot", "50% taxi"]
    texts = []
    for option_count in rng.integers(0, 4, ROW_COUNT):
        separator = rng.choice([";", "; "])
        texts.append(separator.join(rng.choice(options, option_count, replace=False)))
    return [text.upper() if rng.random() < 0.2 else text for text in texts]


# By column name, a function from a random number generator to the column's raw values.
EXPORTABLE_COLUMNS = {
    "member": make_category_generator("Yes", "YES", "yes", "no", "No."),
    "padded": make_category_generator(
        "north   ", "south   ", " east", "east", "far  west", "far west\t"
    ),
    "region": make_category_generator("basic", "plus", "NA", "?", "null", ""),
    "größe": make_category_generator(
        "León", "Leo\u0301n", "Leon", "ＬＥＯＮ", "kırık", "KIRIK", "it’s", "it's"
    ),
    "genotype": make_category_generator("AA", "Aa", "aa"),
    "lines": make_category_generator("one\ntwo", "one two", "${env:HOME}", "a\\"),
    "grade": make_category_generator("007", "7", "7.0", "2.50", "2.5", "1F", "12e999"),
    "zip": make_category_generator("10001", "20002.00", " 30003", "+30003", "NA"),
    "transport": generate_lists,
    "amount": make_number_generator("{:.2f}", ["NA", "?", "unknown", "#DIV/0!", "12 or 13", "inf"]),
    "aligned": make_number_generator("{:12.3e}"),
    "coded": make_number_generator("{:.0f}", ["-99999"]),
    "order_date": make_timestamp_generator("%Y%m%d", ["0", "99999999", "20230230", "NA"]),
    "paid_at": lambda rng: make_timestamps(rng).astype("int64") // 1000,
    "serial_date": lambda rng: rng.integers(44_000, 45_000, ROW_COUNT),
    "day": make_timestamp_generator("%Y-%m-%d", ["NA", "today", "--"]),
    "padded_day": make_timestamp_generator(" %Y-%m-%d  "),
    "local": make_timestamp_generator("%Y-%m-%dT%H:%M:%S"),
    "zoned": make_timestamp_generator("%Y-%m-%d %H:%M:%S+09:00"),
    "utc": make_timestamp_generator("%Y-%m-%dT%H:%M:%SZ"),
    "clock": make_timestamp_generator("%-H:%M", ["", "n/a"]),
}
UNEXPORTABLE_COLUMNS = {
    "price": make_number_generator("${:,.2f}"),
    "share": make_number_generator("{:.1f}%"),
    "mass": make_number_generator("{:.1f} kg"),
    "limit": make_number_generator("{:.1f}", ["<0.5"]),
    "comma": lambda rng: make_number_generator("{:.2f}")(rng).str.replace(".", ","),
    "duration": make_timestamp_generator("%Hh %Mm"),
    "american": make_timestamp_generator("%m/%d/%Y"),
    "month": make_timestamp_generator("%Y-%m"),
    "zeros": make_timestamp_generator("%Y-%m-%d", ["0000-00-00"]),
    "packed_at": make_timestamp_generator("%Y%m%d%H%M%S"),
    "afternoon": make_timestamp_generator("%I:%M %p"),
    "brackets": lambda rng: [str(text.split(";")) for text in generate_lists(rng)],
}


@cache
def train_on_columns(column_names, seed, directory):
    """Return a model, and its table as text. Training skips the first rows, which have no label."""
    rng = np.random.default_rng(seed)
    generators = EXPORTABLE_COLUMNS | UNEXPORTABLE_COLUMNS
    frame = pd.DataFrame({name: generators[name](rng) for name in column_names})
    classes = ["a", "b", "c"] if seed % 2 else ["a", "b"]
    frame = frame.assign(y=rng.choice(classes, ROW_COUNT))
    frame.loc[:9, "y"] = ""
    path = save_csv(frame, directory / "messy.csv")
    model = refit_locally(train_model(path, NEWTON_SETTINGS | {"split.folds": 0})).model
    assert [feature.name for feature in model.input_features] == list(column_names)
    return model, pd.read_csv(path, dtype=str, keep_default_na=False)


def select_column_names(seed):
    """Return a quarter of the columns. Each run of four seeds is a new random partition of them."""
    names = np.random.default_rng(seed // 4).permutation(list(EXPORTABLE_COLUMNS))
    return tuple(names[seed % 4 :: 4].tolist())


def assert_predictions_match(actual, expected):
    probability_columns = list(expected)[1:]
    np.testing.assert_allclose(
        actual[probability_columns].astype(float), expected[probability_columns], rtol=0, atol=1e-8
    )
    assert actual.prediction.tolist() == expected.prediction.tolist()


def export_query(model, dialect, table_name="t"):
    return build_query(Formula.from_model(model, "m"), dialect, table_name)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("run_export", ENGINES)
def test_export_matches_on_raw_text_of_training_table(run_export, seed, tmp_path_factory):
    model, rows = train_on_columns(select_column_names(seed), seed, tmp_path_factory.getbasetemp())
    actual = run_export(Formula.from_model(model, "m"), rows.assign(row=rows.index))
    assert_predictions_match(actual, model.predict(rows, {}))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_export_matches_when_duckdb_infers_column_types(seed, tmp_path_factory):
    model, rows = train_on_columns(select_column_names(seed), seed, tmp_path_factory.getbasetemp())
    with connect_duckdb() as database:
        database.read_csv(save_csv(rows)).create("input")
        actual = database.execute(export_query(model, "duckdb", "input")).df()
    assert_predictions_match(actual, model.predict(rows, {}))


@pytest.mark.slow
@pytest.mark.parametrize("column_name", UNEXPORTABLE_COLUMNS)
def test_column_with_unsupported_format_is_rejected_by_name(column_name, tmp_path):
    model, _ = train_on_columns(("member", column_name), 0, tmp_path)
    with pytest.raises(UserError, match=f"'{column_name}'") as error_info:
        Formula.from_model(model, "m")
    assert "member" not in str(error_info.value)


def register_model(cli_runner, frame):
    cli_runner.train_model(save_csv(frame), "dataset.target=y", "split.folds=0", "registry.name=m")


@pytest.mark.slow
def test_typed_export_takes_native_types_instead_of_training_format(cli_runner):
    frame = make_customers().assign(day=make_timestamps(np.random.default_rng(0)).dt.normalize())
    formatted_frame = frame.assign(
        income=frame.income.map("${:,}".format), day=frame.day.dt.strftime("%Y%m%d")
    )
    register_model(cli_runner, formatted_frame)
    for file_name in "m.sql", "m.onnx":
        result = cli_runner("export", "m", file_name, expected_exit_code=2)
        assert "'income' (line 2)" in result.stderr
        assert not Path(file_name).exists()

    cli_runner("export", "m", "m.sql", "--typed", "--dialect=duckdb", "--table=frame")
    actual = duckdb.sql(Path("m.sql").read_text()).df()
    assert_predictions_match(actual, cli_runner("predict", "m", "table.csv").stdout_frame)
    result = cli_runner("export", "m", "directory", "--typed", expected_exit_code=2)
    assert "--typed" in result.stderr


@pytest.mark.parametrize("file_name", ["m.keras", "m.pmml", "m.tflite", "m.h5"])
def test_unsupported_format_error_lists_supported_formats(cli_runner, file_name):
    message = cli_runner("export", "m", file_name, expected_exit_code=2).stderr
    assert all(suffix in message for suffix in (Path(file_name).suffix, ".sql", ".onnx"))
    assert not Path(file_name).exists()


def test_output_directory_name_may_contain_a_dot(cli_runner):
    register_model(cli_runner, make_customers())
    for directory_name in "m.v2", "m-1.3", "m.final/":
        cli_runner("export", "m", directory_name)
        assert Path(directory_name, "MLmodel").is_file()


def build_model(feature, classes=("no", "yes"), unused_columns=()):
    """Build a binary model of one `feature`, whose training table also had `unused_columns`."""
    coefficients = np.random.default_rng(0).normal(size=(len(feature.term_names), 1))
    term_means = np.zeros(len(feature.term_names))
    if feature.kind is DATE:
        coefficients[0] = 0.01
        term_means[0] = 19_800
    return Model(
        target="y",
        classes=classes,
        link="sigmoid",
        positive_index=1,
        threshold=0.5,
        training_columns=[*unused_columns, feature.name, "y"],
        intercept=np.zeros(1),
        effects=[create_effect(feature, coefficients, term_means)],
    )


def run_on_literals(dialect, model, sql_type, literals, extra_columns=""):
    """Run the export on a table with a row index n, and `literals` in a column x of `sql_type`."""
    records = [f"{index}, {literal}" for index, literal in enumerate(literals)]
    if dialect == "spark":
        create_view = "CREATE OR REPLACE TEMP VIEW"
        union = " UNION ALL ".join(f"SELECT {record}" for record in records)
        columns = f"n, CAST(x AS {sql_type}) AS x"
        statements = [f"{create_view} t AS SELECT {columns} FROM ({union}) AS v(n, x)"]
    else:
        create_view = "CREATE VIEW"
        values = ", ".join(f"({record})" for record in records)
        statements = [f"CREATE TABLE t (n INT, x {sql_type})", f"INSERT INTO t VALUES {values}"]
    if extra_columns:
        statements.append(f"{create_view} u AS SELECT t.*, {extra_columns} FROM t")
    query = export_query(model, dialect, "u" if extra_columns else "t")
    return run_statements(dialect, *statements, query).sort_values("n")


NONDEFAULT_COLLATION_TYPES = {
    "duckdb": "TEXT COLLATE NOCASE.NOACCENT",
    "sqlite": "TEXT COLLATE NOCASE",
    "postgres": "CHAR(8)",
    "mysql": "VARCHAR(8) CHARACTER SET latin1",
    "spark": "STRING COLLATE UNICODE_CI_AI",
}


@pytest.mark.parametrize("dialect", TESTED_DIALECTS)
def test_column_collation_does_not_merge_levels(dialect):
    levels = ["AA", "Aa", "aa", "Leon", "León"]
    model = build_model(Feature("x", CATEGORICAL, levels=levels))
    literals = [f"'{level}'" for level in levels]
    actual = run_on_literals(dialect, model, NONDEFAULT_COLLATION_TYPES[dialect], literals)
    assert_predictions_match(actual, model.predict(pd.DataFrame({"x": levels})))


@pytest.mark.parametrize("sql_type", ["DECIMAL(12,2)", "DOUBLE PRECISION"])
@pytest.mark.parametrize("dialect", TESTED_DIALECTS)
def test_numeric_levels_are_compared_by_value(dialect, sql_type):
    levels = ["0", "1", "2", "2.5", "-3", "20000000"]
    model = build_model(Feature("x", CATEGORICAL, levels=levels))
    if dialect == "spark":
        sql_type = sql_type.removesuffix(" PRECISION")
    literals = [*levels, "4"]
    actual = run_on_literals(dialect, model, sql_type, literals)
    assert_predictions_match(actual, model.predict(pd.DataFrame({"x": literals}), {}))


NAIVE_TIMESTAMP_TYPES = {"mysql": "DATETIME", "spark": "TIMESTAMP_NTZ"}
AWARE_TIMESTAMP_TYPES = {"mysql": "TIMESTAMP", "spark": "TIMESTAMP", "sqlite": "TEXT"}


@pytest.mark.parametrize("dialect", TESTED_DIALECTS)
def test_dates_do_not_depend_on_session_time_zone(dialect):
    model = build_model(Feature("x", DATE, cycles=["year", "week", "day"]))
    naive_type = NAIVE_TIMESTAMP_TYPES.get(dialect, "TIMESTAMP")
    aware_type = AWARE_TIMESTAMP_TYPES.get(dialect, "TIMESTAMPTZ")
    for sql_type, texts in [
        ("DATE", ["2024-02-13", "2024-07-01"]),
        # Daylight saving time skips the first of these in the session's time zone.
        (naive_type, ["2024-03-10 02:30:00", "2024-07-01 23:10:05"]),
        (aware_type, ["2024-07-01 23:10:05+05:30"]),
    ]:
        actual = run_on_literals(dialect, model, sql_type, [f"'{text}'" for text in texts])
        assert_predictions_match(actual, model.predict(pd.DataFrame({"x": texts})))


@pytest.mark.parametrize("dialect", TESTED_DIALECTS)
def test_input_column_never_shadows_an_output(dialect):
    feature = Feature("x", NUMERIC)
    values = [-1, 2]
    model_with_collision = build_model(feature, unused_columns=["n", "prediction"])
    expected = model_with_collision.predict(pd.DataFrame({"x": values}))
    actual = run_on_literals(dialect, model_with_collision, "INT", values, "'old' AS prediction")
    assert list(actual) == ["n", "x", "prediction", "p_no", "p_yes"]
    assert_predictions_match(actual, expected)

    # Only DuckDB can exclude a colliding column that the training table did not have.
    model = build_model(feature)
    if dialect == "duckdb":
        actual = run_on_literals(dialect, model, "INT", values, "0 AS P_YES")
        assert_predictions_match(actual, expected)
    else:
        with pytest.raises(Exception, match=r"(?i)ambiguous"):
            run_on_literals(dialect, model, "INT", values, "0 AS p_yes")


def test_names_that_collide_in_a_dialect_are_rejected():
    feature = Feature("x", NUMERIC)
    for model, dialect, expected_name in [
        (build_model(feature, classes=["a", "A"]), "duckdb", "p_A"),
        (build_model(feature, unused_columns=["X"]), "sqlite", "X"),
        (build_model(feature, classes=["a" * 70, "a" * 71]), "postgres", "p_aaa"),
    ]:
        with pytest.raises(UserError, match=f"'{expected_name}"):
            export_query(model, dialect)
    assert '"p_A"' in export_query(build_model(feature, classes=["a", "A"]), "postgres")


@pytest.mark.slow
def test_query_length_limit_depends_on_dialect():
    levels = [f"product number {index}" for index in range(20_000)]
    formula = Formula.from_model(build_model(Feature("product", CATEGORICAL, levels=levels)), "m")
    for dialect in "bigquery", "trino":
        with pytest.raises(UserError, match=f"{dialect}.*'product'"):
            build_query(formula, dialect, "t")
    assert len(build_query(formula, "duckdb", "t")) > 1_024_000


@pytest.mark.parametrize("run_export", ENGINES)
def test_sentinel_matches_its_float32_value(run_export):
    model = build_model(Feature("x", NUMERIC, sentinel_values=[9.9]))
    rows = pd.DataFrame({"x": [9.9, float(np.float32(9.9)), 9.8], "row": range(3)})
    expected = model.predict(rows)
    assert expected.p_yes[0] == expected.p_yes[1] != expected.p_yes[2]
    assert_predictions_match(run_export(Formula.from_model(model, "m"), rows), expected)


@pytest.mark.parametrize("run_export", ENGINES)
def test_numeric_dates_follow_the_gregorian_calendar(run_export):
    dates = pd.date_range("1896-01-01", "2104-12-31", freq="97D")
    packed_dates = dates.strftime("%Y%m%d").astype(float)
    leap_days = [19000229, 20000229, 20230229, 20240229]
    invalid_dates = [20240431, 20241301, 20240100, 20240213.5]
    other_numbers = [45_123, 1.7e9, 1.7e12, 1.7e15, 1.7e18, 999_999_999, 0, -1]
    values = [*packed_dates, *leap_days, *invalid_dates, *other_numbers]
    rows = pd.DataFrame({"x": values, "row": range(len(values))})

    model = build_model(Feature("x", DATE, cycles=["week"], has_missing_indicator=True))
    (effect,) = model.effects
    # Scale down the trend, so that the probabilities do not saturate over two centuries.
    effect = replace(effect, coefficients=effect.coefficients * [[1e-3], [1], [1], [1]])
    model = replace(model, effects=[effect], metadata={"inputs": {"x": {"has_numbers": True}}})
    actual = run_export(Formula.from_model(model, "m"), rows)
    assert_predictions_match(actual, model.predict(rows, {}))
