"""Reading SPSS, Stata and SAS files: date formats, value labels and user-defined missing values."""

from datetime import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from support import make_customers, make_table

from logitlab.config.schema import ReadOptions
from logitlab.io.source import TableReader

WRITERS = {
    "t.dta": pyreadstat.write_dta,
    "t.xpt": pyreadstat.write_xport,
    "t.sav": pyreadstat.write_sav,
}
DATE = pd.Timestamp("2021-07-01")
SINCE_SAS_EPOCH = DATE - pd.Timestamp("1960-01-01")  # which is also Stata's
SINCE_SPSS_EPOCH = DATE - pd.Timestamp("1582-10-14")


@pytest.mark.parametrize(
    ("file_name", "display_format", "stored_value", "expected"),
    [
        ("t.dta", "%tdDD/NN/CCYY", SINCE_SAS_EPOCH.days, DATE),
        ("t.dta", "%td", SINCE_SAS_EPOCH.days, DATE),
        ("t.dta", "%tcDDmonCCYY_HH:MM", SINCE_SAS_EPOCH.total_seconds() * 1000, DATE),
        ("t.dta", "%tm", 61 * 12 + 6, DATE),
        ("t.dta", "%tq", 61 * 4 + 2, DATE),
        ("t.dta", "%th", 61 * 2 + 1, DATE),
        ("t.dta", "%tw", 61 * 52 + 26, pd.Timestamp("2021-07-02")),
        ("t.dta", "%9.0g", 738, 738),
        ("t.xpt", "MONYY7", SINCE_SAS_EPOCH.days, DATE),
        ("t.xpt", "YYQ6", SINCE_SAS_EPOCH.days, DATE),
        ("t.xpt", "DTDATE9", SINCE_SAS_EPOCH.total_seconds(), DATE),
        ("t.xpt", "DOLLAR8", 738, 738),
        ("t.sav", "MOYR8", SINCE_SPSS_EPOCH.total_seconds(), DATE),
        ("t.sav", "QYR8", SINCE_SPSS_EPOCH.total_seconds(), DATE),
        ("t.sav", "MONTH9", 7, 7),
        ("t.sav", "TIME8", 3660, time(1, 1)),
        ("t.sav", "DTIME11", 90_000, pd.Timedelta(hours=25)),
        ("t.xpt", "HHMM5", 3660, time(1, 1)),
        ("t.dta", "%tcHH:MM:SS", 3_660_000, time(1, 1)),
    ],
)
def test_display_format_determines_the_type(file_name, display_format, stored_value, expected):
    frame = pd.DataFrame({"x": [float(stored_value), np.nan], "y": [0.0, 1.0]})
    WRITERS[file_name](frame, file_name, variable_format={"x": display_format})
    value, missing_value = TableReader(Path(file_name), ReadOptions()).read_all().x
    if isinstance(expected, pd.Timestamp):
        value = pd.Timestamp(value)
    assert value == expected
    assert pd.isna(missing_value)


@pytest.mark.parametrize(
    ("file_name", "missing_code", "missing_option"),
    [("t.sav", 99.0, "missing_ranges"), ("t.dta", "a", "missing_user_values")],
)
def test_value_labels_and_user_missing_values_are_applied(
    cli_runner, file_name, missing_code, missing_option
):
    customers = make_customers(60)
    frame = pd.DataFrame(
        {
            "school": np.resize([1.0, 2, 3], 60),
            "liking": np.resize([1.0, 2, 3, 4, 5], 60),
            "age": customers.age.astype(object).mask(customers.index < 2, missing_code),
            "y": (customers.y == "yes").astype(float),
        }
    )
    value_labels = {
        "school": {1: "low", 2: "mid", 3: "high"},
        "liking": {1: "not", 5: "very"},
        "y": {0: "No", 1: "Yes"},
    }
    write_file = WRITERS[file_name]
    missing_options = {missing_option: {"age": [missing_code]}}
    write_file(frame, file_name, variable_value_labels=value_labels, **missing_options)
    table = make_table(file_name)
    column_kinds = {name: column.kind for name, column in table.columns.items()}
    assert column_kinds == {"school": "categorical", "liking": "numeric", "age": "numeric"}
    assert table.classes == ["No", "Yes"]
    assert table.frame.age.isna().sum() == 2

    cli_runner.train_model(file_name, "dataset.target=y")
    expected = cli_runner("predict", "t-y", file_name).stdout_frame.p_Yes[4:6]
    # In these two rows every value of "liking" has a label, but the model needs its numbers.
    write_file(frame[4:6].astype(float), file_name, variable_value_labels=value_labels)
    actual = cli_runner("predict", "t-y", file_name).stdout_frame.p_Yes
    np.testing.assert_allclose(actual, expected)
