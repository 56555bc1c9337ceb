"""Time the detection of dependent rows, by row count and kind of table.

    python benchmarks/dependence.py

Each table has 15 numeric and 5 categorical columns. Reading and type inference are not timed.
"""

import time

import numpy as np
import pandas as pd

from logitlab.config.schema import DatasetSettings
from logitlab.data.dependence import detect_dependence
from logitlab.data.table import read_table
from logitlab.io.source import get_table_reader

ROW_COUNTS = (10_000, 100_000, 1_000_000)
ROWS_PER_ENTITY = 5
NUMERIC_COLUMN_COUNT = 15
VARYING_COLUMN_COUNT = 10  # the numeric columns that vary within a panel's entities
NOISE_SCALE = 0.01  # of the near-duplicates

INDEPENDENT = "Independent rows"
PANEL = "A panel without an id"
NEAR_DUPLICATES = "Near-duplicates"


def make_frame(kind: str, row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    entity_count = row_count if kind == INDEPENDENT else row_count // ROWS_PER_ENTITY
    numbers = rng.normal(size=(entity_count, NUMERIC_COLUMN_COUNT)).round(3)
    entities = pd.DataFrame(numbers).add_prefix("x")
    for name in "abcde":
        entities[name] = rng.choice(list("pqrstu"), entity_count)
    entities["y"] = entities.x0 > rng.logistic(size=entity_count)

    frame = entities.iloc[np.arange(row_count) % entity_count].reset_index(drop=True)
    if kind == PANEL:
        measurements = rng.normal(size=(row_count, VARYING_COLUMN_COUNT)).round(3)
        frame.iloc[:, :VARYING_COLUMN_COUNT] = measurements
    if kind == NEAR_DUPLICATES:
        noise = rng.normal(0, NOISE_SCALE, (row_count, NUMERIC_COLUMN_COUNT))
        frame.iloc[:, :NUMERIC_COLUMN_COUNT] += noise
    return frame


def measure_detection(kind: str, row_count: int) -> float:
    """Return the seconds that `detect_dependence` takes, and check its result."""
    dataset = DatasetSettings(name="file", path="table", target="y")
    table = read_table(dataset, file_reader=get_table_reader(make_frame(kind, row_count)))
    start_time = time.perf_counter()
    dependence = detect_dependence(table).dependence
    duration = time.perf_counter() - start_time
    assert (dependence is None) == (kind == INDEPENDENT)
    return duration


def main() -> None:
    print("| Table |", *(f"{row_count:,} rows |" for row_count in ROW_COUNTS))
    print("| --- |" + " ---: |" * len(ROW_COUNTS))
    for kind in (INDEPENDENT, PANEL, NEAR_DUPLICATES):
        durations = [measure_detection(kind, row_count) for row_count in ROW_COUNTS]
        print(f"| {kind} |", *(f"{duration:.2f} |" for duration in durations))


if __name__ == "__main__":
    main()
