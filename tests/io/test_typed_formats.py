"""Reading JSON, Parquet, SQLite, LIBSVM and ARFF."""

import json
from datetime import datetime, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    NEWTON_SETTINGS,
    make_customers,
    make_table,
    prepare_trial_data,
    save_csv,
    train_model,
    write_sqlite,
)

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError
from logitlab.io import typed_formats
from logitlab.io.source import TableReader

CUSTOMERS = make_customers(60)


def read_frame(file_name, **read_options):
    return TableReader(Path(file_name), ReadOptions(**read_options)).read_all()


def get_column_kinds(table):
    return {name: column.kind for name, column in table.columns.items()}


def test_json_preserves_nested_keys_large_integers_and_optional_keys(cli_runner, monkeypatch):
    rows = []
    for index, customer in CUSTOMERS.iterrows():
        row = {"who": {"age": customer.age}, "y": customer.y}
        if index < 50:
            row["shop_id"] = 7 if index % 5 else 2**53 + index % 2
        rows.append(row)
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    features = prepare_trial_data("t.jsonl").design.features
    assert [feature.name for feature in features] == ["who.age", "shop_id"]
    assert features[1].levels == ["7", "9007199254740992", "9007199254740993", ""]

    cli_runner.train_model("t.jsonl", "dataset.target=y")
    single_chunk_output = cli_runner("predict", "t-y", "t.jsonl").stdout
    monkeypatch.setattr(typed_formats, "JSON_CHUNK_LINE_COUNT", 4)
    assert cli_runner("predict", "t-y", "t.jsonl").stdout == single_chunk_output


def test_invalid_json_error_has_the_line_number():
    Path("t.jsonl").write_text('{"a": 1}\n\n{"a": \n')
    with pytest.raises(UserError, match=r"Line 3 .*JSON"):
        make_table("t.jsonl")


def test_parquet_binary_time_duration_and_int96_columns():
    end_dates = [datetime(2020, 1, 1) + timedelta(9 * index) for index in range(50)]
    end_dates += [datetime(9999, 12, 31)] * 10  # beyond the range of nanosecond timestamps
    durations = [timedelta(seconds=index**2) for index in range(60)]
    columns = {
        "plan": [plan.encode() for plan in CUSTOMERS.plan],
        "at": [time(index % 24, index) for index in range(60)],
        "took": durations,
        "ended": end_dates,
        "y": [label.encode() for label in CUSTOMERS.y],
    }
    pq.write_table(
        pa.table(columns), "t.pq", use_deprecated_int96_timestamps=True, store_schema=False
    )
    model = train_model("t.pq", NEWTON_SETTINGS).model
    assert model.classes == ["no", "yes"]
    assert model.features[0].levels == ["basic", "plus", "pro"]
    assert "ended=9999-12-31" in model.features[-1].term_names

    arrow_table = pq.read_table("t.pq", columns=["plan", "at", "y"])
    pq.write_table(arrow_table.append_column("took", [durations]), "t.pq")
    table = make_table("t.pq")
    assert get_column_kinds(table) == {"plan": "categorical", "at": "time", "took": "numeric"}
    assert table.frame.took.tolist() == [index**2 for index in range(60)]


@pytest.mark.parametrize("file_name", ["t.dta", "t.parquet"])
def test_float32_sentinel_matches_the_configured_decimal(file_name):
    frame = make_customers()
    frame = frame.assign(age=(frame.age / 8).where(frame.index % 7 > 0, 9.9))
    float32_frame = frame.astype({"age": "float32"})
    if file_name == "t.dta":
        float32_frame.to_stata(file_name, write_index=False)
    else:
        float32_frame.to_parquet(file_name)
    model = train_model(file_name, NEWTON_SETTINGS | {"dataset.missing": ["9.9"]}).model
    assert model.features[0].sentinel_values == [9.9]
    np.testing.assert_allclose(
        model.predict(float32_frame).p_yes, model.predict(frame).p_yes, atol=1e-6
    )


def test_sqlite_with_several_tables_requires_a_name_and_is_not_modified():
    write_sqlite(make_customers(20), "t #1.db", 'old "rows"')
    write_sqlite(make_customers(30), "t #1.db", "new")
    original_content = Path("t #1.db").read_bytes()
    with pytest.raises(UserError, match=r"new.*dataset\.sheet"):
        read_frame("t #1.db")
    assert len(read_frame("t #1.db", sheet='old "rows"')) == 20
    assert Path("t #1.db").read_bytes() == original_content


def test_libsvm_feature_that_no_row_lists_is_zero(cli_runner):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(80, 2)).round(2)
    labels = np.where(values.sum(axis=1) + rng.normal(size=80) > 0, "+1", "-1")
    lines = [f"{label} 1:{x1} 7:{x7}\n" for label, (x1, x7) in zip(labels, values, strict=True)]
    Path("t.libsvm").write_text("".join(lines))
    Path("new.libsvm").write_text("+1 1:0.5\n")
    cli_runner.train_model("t.libsvm", "dataset.target=y", "registry.name=m")
    dense_path = save_csv(pd.DataFrame({"x1": [0.5], "x7": [0]}))
    expected = cli_runner("predict", "m", dense_path).stdout
    assert cli_runner("predict", "m", "new.libsvm").stdout == expected


def test_arff_with_strings_dates_quotes_and_sparse_rows():
    header = [
        "% note",
        "@RELATION t",
        "@ATTRIBUTE 'first day' DATE \"yyyy-MM-dd\"",
        "@attribute who string",
        "@attribute n integer",
        "@attribute y {né, 'a b'}",
        "@data",
    ]
    rows = ["2024-02-13, Ann, 3, né", "2024-02-15,'O\\'Neil',?,'a b'", "{0 2024-03-01, 1 Ann}"]
    Path("t.arff").write_text("\n".join(header + rows * 2), encoding="utf-8")
    table = make_table("t.arff")
    assert get_column_kinds(table) == {"first day": "date", "who": "categorical", "n": "numeric"}
    assert table.classes == ["a b", "né"]
    assert table.labels[:3].tolist() == [1, 0, 1]
    assert table.frame.who[2] == "O'Neil"
    assert table.frame.n[3] == 0


def test_arff_integer_attribute_is_not_truncated():
    header = "@relation t\n@attribute 'a b' INTEGER\n@attribute y {p,q}\n@data\n"
    Path("t.arff").write_text(header + "1.7,p\n2,q\n")
    assert read_frame("t.arff")["a b"].tolist() == [1.7, 2]
