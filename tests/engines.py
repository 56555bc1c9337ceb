"""Run exports on real databases and on onnxruntime. No SQL session uses the time zone UTC."""

import json
import os
import sqlite3
import sys
import tempfile
import warnings
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import duckdb
import onnxruntime
import pandas as pd
import pytest
import sqlalchemy
from sqlalchemy.dialects import mysql

from logitlab.export.onnx_graph import serialize_onnx_model
from logitlab.export.sql import build_query
from logitlab.runtime.kinds import DATE, TIME

TABLE_NAME = 'my "rows"'
TIME_ZONE = "America/New_York"
MYSQL_UTC_OFFSET = "+09:00"  # a new MySQL server has no named time zones
DATABASE_URLS = {
    name: os.environ.get(f"LOGITLAB_TEST_{name.upper()}") for name in ("postgres", "mysql")
}


def make_service_marks(dialect):
    is_url_missing = dialect in DATABASE_URLS and not DATABASE_URLS[dialect]
    reason = f"LOGITLAB_TEST_{dialect.upper()} is not set"
    return [pytest.mark.services, pytest.mark.skipif(is_url_missing, reason=reason)]


def convert_timedeltas_to_times(rows):
    rows = rows.copy()
    for name in rows.select_dtypes("timedelta"):
        rows[name] = (pd.Timestamp(0) + rows[name]).map(pd.Timestamp.time, na_action="ignore")
    return rows


def convert_to_text(rows, dtype_kinds):
    """Return `rows` with each column whose `dtype.kind` is in `dtype_kinds` as strings."""
    rows = rows.copy()
    for name in rows.columns:
        if rows[name].dtype.kind in dtype_kinds:
            rows[name] = rows[name].map(str, na_action="ignore")
    return rows


def fetch_frame(cursor):
    records = list(cursor.fetchall())
    return pd.DataFrame(records, columns=[column[0] for column in cursor.description])


@contextmanager
def connect_duckdb():
    with duckdb.connect() as database:
        database.execute(f"SET TimeZone = '{TIME_ZONE}'")
        yield database


@contextmanager
def connect_server(dialect):
    """Yield a connection and the name of an empty per-process schema, which is dropped on exit."""
    engine = sqlalchemy.create_engine(DATABASE_URLS[dialect], poolclass=sqlalchemy.NullPool)
    schema = f"test_{os.getpid()}"
    if dialect == "mysql":
        session_statements = [f"USE {schema}", f"SET time_zone = '{MYSQL_UTC_OFFSET}'"]
        drop_statement = f"DROP SCHEMA {schema}"
    else:
        session_statements = [f"SET search_path = {schema}", f"SET TIME ZONE '{TIME_ZONE}'"]
        drop_statement = f"DROP SCHEMA {schema} CASCADE"
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in [f"CREATE SCHEMA {schema}", *session_statements]:
            connection.exec_driver_sql(statement)
        try:
            yield connection, schema
        finally:
            connection.exec_driver_sql(drop_statement)


@cache
def start_spark():
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.log.level": "OFF",
        "spark.sql.session.timeZone": TIME_ZONE,
        "spark.sql.warehouse.dir": tempfile.mkdtemp(),
    }
    with warnings.catch_warnings(action="ignore"):
        return SparkSession.builder.config(map=settings).getOrCreate()


def collect_spark(frame):
    """Convert a Spark data frame to a pandas one."""
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        return pd.DataFrame(list(map(tuple, frame.collect())), columns=frame.columns)


def run_statements(dialect, *statements):
    """Run `statements` in one session, and return the result of the last."""

    def execute_all(cursor):
        for statement in statements:
            cursor.execute(statement)
        return fetch_frame(cursor)

    if dialect == "spark":
        results = [start_spark().sql(statement) for statement in statements]
        return collect_spark(results[-1])
    if dialect == "duckdb":
        with connect_duckdb() as database:
            return execute_all(database)
    if dialect == "sqlite":
        with closing(sqlite3.connect(":memory:")) as database:
            return execute_all(database.cursor())
    with connect_server(dialect) as (connection, _):
        return execute_all(connection.connection.cursor())


def run_duckdb(formula, rows):
    with connect_duckdb() as database:
        database.register(TABLE_NAME, convert_timedeltas_to_times(rows))
        return database.execute(build_query(formula, "duckdb", TABLE_NAME)).df()


def run_sqlite(formula, rows):
    """Query a view, which has no rowid that the export could join on."""
    rows = convert_to_text(convert_timedeltas_to_times(rows), dtype_kinds="MO")
    with closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("stored", database, index=False)
        database.execute('CREATE VIEW "my ""rows""" AS SELECT * FROM stored')
        return pd.read_sql(build_query(formula, "sqlite", TABLE_NAME), database)


def run_on_server(dialect, formula, rows, column_types):
    rows = convert_timedeltas_to_times(rows)
    with connect_server(dialect) as (connection, schema):
        rows.to_sql(TABLE_NAME, connection, schema=schema, index=False, dtype=column_types)
        cursor = connection.connection.cursor()
        cursor.execute(build_query(formula, dialect, f"{schema}.{TABLE_NAME}"))
        return fetch_frame(cursor).sort_values("row")


def run_postgres(formula, rows):
    column_types = dict.fromkeys(rows.select_dtypes("timedelta"), sqlalchemy.Time)
    return run_on_server("postgres", formula, rows, column_types)


def run_mysql(formula, rows):
    column_types = dict.fromkeys(rows.select_dtypes("timedelta"), mysql.TIME(fsp=6))
    column_types |= dict.fromkeys(rows.select_dtypes("datetime"), mysql.DATETIME(fsp=6))
    # MySQL cannot store infinity, which the model treats as a missing value anyway.
    rows = rows.replace([float("inf"), -float("inf")], float("nan"))
    return run_on_server("mysql", formula, rows, column_types)


def run_spark(formula, rows):
    rows = convert_to_text(convert_timedeltas_to_times(rows), dtype_kinds="O")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.parquet")
        rows.to_parquet(path, coerce_timestamps="us")
        start_spark().read.parquet(str(path)).createOrReplaceTempView("input_rows")
        return collect_spark(start_spark().sql(build_query(formula, "spark", "input_rows")))


def convert_to_onnx_input(formula, values, tensor_type):
    """Convert the column `values` to the type that the ONNX model's doc_string specifies."""
    if tensor_type == "tensor(string)":
        return values.astype("str").fillna("").to_numpy(object)[:, None]
    kind = formula.features_by_name[values.name].kind
    if kind is TIME and values.dtype.kind == "O":
        values = pd.to_timedelta(values + ":00", errors="coerce")
    elif kind is DATE and not formula.input_formats[values.name].has_numeric_dates:
        texts = values.astype("str").str.strip().replace("today", None)  # pandas would parse it
        timestamps = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        values = timestamps - pd.Timestamp(0, tz="UTC")
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    return pd.to_numeric(values, errors="coerce").to_numpy(float)[:, None]


def run_onnx(formula, rows):
    session = onnxruntime.InferenceSession(serialize_onnx_model(formula))
    inputs = {
        tensor.name: convert_to_onnx_input(formula, rows[tensor.name], tensor.type)
        for tensor in session.get_inputs()
    }
    predictions, probabilities = session.run(["prediction", "probabilities"], inputs)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    probability_frame = pd.DataFrame(probabilities, columns=classes).add_prefix("p_")
    return pd.concat([rows, pd.Series(predictions, name="prediction"), probability_frame], axis=1)


# Each takes a formula and a frame with an index column "row", and appends the export's outputs.
ENGINES = [
    run_duckdb,
    run_sqlite,
    run_onnx,
    pytest.param(run_postgres, marks=make_service_marks("postgres")),
    pytest.param(run_mysql, marks=make_service_marks("mysql")),
    pytest.param(run_spark, marks=make_service_marks("spark")),
]
TESTED_DIALECTS = [
    "duckdb",
    "sqlite",
    pytest.param("postgres", marks=make_service_marks("postgres")),
    pytest.param("mysql", marks=make_service_marks("mysql")),
    pytest.param("spark", marks=make_service_marks("spark")),
]
