"""Measure the test log loss of `tune` on integer-coded categories, for three ways to type them.

    python benchmarks/codes.py [TRAIN.parquet TEST.parquet]

The codes are kept numeric, left to the default detection, or declared in `dataset.categorical`.
Each generated table has three numeric columns and one code whose levels have normally distributed
effects. In the given files, the column `target` is the label, and the digits in every other column
are read as a code.
"""

import contextlib
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from boosting import compute_log_loss

import logitlab

TEST_ROW_COUNT = 50_000
GENERATED_TABLES = [  # training rows, levels, and the standard deviation of the levels' effects
    (1000, 6, 1.0),
    (1000, 30, 1.0),
    (2000, 100, 0.5),
    (5000, 12, 0.5),
    (5000, 60, 0.3),
    (5000, 1000, 1.0),
    (20_000, 200, 0.5),
    (20_000, 5000, 1.0),
]
BASE_SETTINGS = {"split.test": 0, "report": False, "registry.enabled": False}


class Case(NamedTuple):
    name: str
    train: pd.DataFrame
    test: pd.DataFrame
    code_columns: list[str]


def generate_cases() -> Iterator[Case]:
    for seed, (row_count, level_count, effect_std) in enumerate(GENERATED_TABLES):
        rng = np.random.default_rng(seed)
        total_row_count = row_count + TEST_ROW_COUNT
        frequencies = 1 / np.arange(5, 5 + level_count)
        levels = rng.choice(level_count, total_row_count, p=frequencies / frequencies.sum())
        numbers = rng.normal(size=(3, total_row_count))
        level_effects = rng.normal(0, effect_std, level_count)
        logits = numbers[0] + np.abs(numbers[1]) - 1 + level_effects[levels]
        level_codes = rng.choice(10 * level_count, level_count, replace=False)
        frame = pd.DataFrame(numbers.T, columns=[*"abc"]).assign(
            desk=level_codes[levels],
            target=np.where(logits > rng.logistic(size=total_row_count), "yes", "no"),
        )
        name = f"{row_count:,} rows, {level_count:,} levels, effect SD {effect_std}"
        yield Case(name, frame[:row_count], frame[row_count:], ["desk"])


def read_coded_table(path: str) -> pd.DataFrame:
    """Read a Parquet file, and replace each feature's values by the integer of their digits."""
    frame = pd.read_parquet(path)
    for name in frame.columns.drop("target"):
        frame[name] = frame[name].astype(str).str.replace(r"\D", "", regex=True).astype(int)
    return frame


def load_case(train_path: str, test_path: str) -> Case:
    train = read_coded_table(train_path)
    name = Path(train_path).name.partition(".")[0]
    return Case(name, train, read_coded_table(test_path), list(train.columns.drop("target")))


def measure_test_loss(case: Case, settings: dict[str, object]) -> float:
    model = logitlab.tune(case.train, "target", BASE_SETTINGS | settings)
    probabilities = model.predict(case.test).iloc[:, 1:]
    probabilities = probabilities.rename(columns=lambda name: name.removeprefix("p_"))
    return compute_log_loss(probabilities, case.test.target)


def main() -> None:
    logging.getLogger("logitlab").setLevel(logging.ERROR)
    cases = [load_case(*sys.argv[1:])] if sys.argv[1:] else generate_cases()
    print("| Table | Numeric | Default | Categorical | Default / categorical |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        for case in cases:
            numeric_loss = measure_test_loss(case, {"features.codes": False})
            default_loss = measure_test_loss(case, {})
            categorical_loss = measure_test_loss(case, {"dataset.categorical": case.code_columns})
            print(
                f"| {case.name} | {numeric_loss:.4f} | {default_loss:.4f} | "
                f"{categorical_loss:.4f} | {default_loss / categorical_loss:.3f} |"
            )


if __name__ == "__main__":
    main()
