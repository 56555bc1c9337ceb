"""Time a tuned model's SQL and ONNX exports against the model itself: python benchmarks/exports.py

DuckDB reads a million rows from one of its tables and writes the predictions to another, on both
cores. Single-row latency is the median of many calls, with the input already in the form that each
runtime takes.
"""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import tables

import logitlab
from logitlab.cli import main
from logitlab.environment import ENVIRONMENT_DEFAULTS

PREDICTION_ROW_COUNT = 1_000_000
TRAINING_ROW_COUNT = 10_000
BATCH_CALL_COUNT = 3
ONNX_CALL_COUNT = 3000
PYFUNC_CALL_COUNT = 200
LINEAR_SETTINGS = {"features.basis": "linear"}
# By title, a function from a row count to a table, and the settings to tune with.
CASES = {
    "4 numbers, 3 classes, linear": (
        lambda row_count: tables.make_numeric_table(row_count, 4, 3, seed=41),
        LINEAR_SETTINGS,
    ),
    "18 columns, linear": (
        lambda row_count: tables.make_mixed_table(row_count, seed=41),
        LINEAR_SETTINGS,
    ),
    "18 columns": (lambda row_count: tables.make_mixed_table(row_count, seed=41), {}),
    "18 columns, 5 classes": (lambda row_count: tables.make_mixed_table(row_count, 5, seed=41), {}),
}


def measure_median_seconds(function: Callable[[], object], call_count: int) -> float:
    durations = []
    for _ in range(call_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_duckdb(rows: pd.DataFrame, expected: pd.DataFrame) -> tuple[float, float]:
    """Return the seconds that m.sql takes on `rows`, and its maximum error from `expected`."""
    with duckdb.connect() as database:
        database.execute("CREATE TABLE input AS FROM rows")  # DuckDB reads the local variable
        query = "CREATE OR REPLACE TABLE predictions AS\n" + Path("m.sql").read_text()
        seconds = measure_median_seconds(lambda: database.execute(query), BATCH_CALL_COUNT)
        actual = database.table("predictions").df()[list(expected)]
    return seconds, np.abs(actual - expected).max(axis=None)


def measure_onnx(row: pd.DataFrame, expected: pd.DataFrame) -> tuple[float, float]:
    """Return the seconds that m.onnx takes on one `row`, and its maximum error from `expected`."""
    session = onnxruntime.InferenceSession("m.onnx")
    inputs = {
        tensor.name: row[[tensor.name]].to_numpy(object if "string" in tensor.type else float)
        for tensor in session.get_inputs()
    }
    _, probabilities = session.run(None, inputs)
    seconds = measure_median_seconds(lambda: session.run(None, inputs), ONNX_CALL_COUNT)
    return seconds, np.abs(probabilities - expected).max(axis=None)


def run_case(title: str, frame: pd.DataFrame, settings: dict[str, str]) -> None:
    import mlflow

    trained = logitlab.tune(frame[:TRAINING_ROW_COUNT], "y", settings | {"report": False})
    with contextlib.redirect_stdout(None):
        for arguments in ["m.sql", "--dialect=duckdb"], ["m.onnx"]:
            exit_code = main(["export", trained.reference, *arguments])
            assert exit_code == 0

    rows = frame[TRAINING_ROW_COUNT:].drop(columns="y").reset_index(drop=True)
    expected = trained.model.predict(rows, {}).iloc[:, 1:]
    python_seconds = measure_median_seconds(
        lambda: trained.model.predict(rows, {}), BATCH_CALL_COUNT
    )
    duckdb_seconds, duckdb_error = measure_duckdb(rows, expected)

    row = rows[:1]
    pyfunc = mlflow.pyfunc.load_model(f"models:/{trained.reference}")
    onnx_seconds, onnx_error = measure_onnx(row, expected[:1])
    pyfunc_seconds = measure_median_seconds(lambda: pyfunc.predict(row), PYFUNC_CALL_COUNT)
    print(
        f"{title}, {len(trained.model.interactions)} interactions: {len(rows):,} rows in DuckDB "
        f"{duckdb_seconds:.2f} s, in Python {python_seconds:.2f} s; one row in onnxruntime "
        f"{onnx_seconds * 1e3:.3f} ms, in the pyfunc {pyfunc_seconds * 1e3:.2f} ms "
        f"({pyfunc_seconds / onnx_seconds:.0f}x); "
        f"largest difference {max(duckdb_error, onnx_error):.0e}",
        flush=True,
    )


if __name__ == "__main__":
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ |= ENVIRONMENT_DEFAULTS
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        for title, (make_table, settings) in CASES.items():
            run_case(title, make_table(TRAINING_ROW_COUNT + PREDICTION_ROW_COUNT), settings)
