"""Writing CSV and Parquet: protected paths, permissions, column types and escaping."""

import os
import pty
import shutil
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import REPOSITORY_ROOT, make_customers, save_csv

from logitlab.io.csv_writer import write_csv
from logitlab.io.output import write_frames

IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"


def test_output_cannot_overwrite_the_store_or_the_model(cli_runner):
    def get_error(output_path):
        result = cli_runner("predict", "out", IRIS_PATH, "-o", output_path, expected_exit_code=2)
        return result.stderr

    cli_runner.train_model("dataset=iris")
    cli_runner("export", "iris", "out")
    Path("link.csv").symlink_to("mlflow.db")
    shutil.copy("mlflow.db", "other.db")
    artifact_path = next(Path("mlruns").rglob("predictions.csv"))
    for path in "mlflow.db", "mlflow.db-wal", "other.db-journal", "link.csv", artifact_path:
        assert " store" in get_error(path)
    (runtime_path,) = Path("out/artifacts").glob("*/model.py")
    for path in "out/MLmodel", "out/artifacts/model.json", "out/entry_point.py", runtime_path:
        assert " model" in get_error(path)

    # Other files in the model directory can be created and overwritten.
    for _ in range(2):
        cli_runner("predict", "out", IRIS_PATH, "-o", "out/answers.csv")
    assert "champion" in cli_runner("models").stdout


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_overwrite_preserves_permissions_and_the_temp_file_never_exceeds_them(mode):
    output_path = save_csv(pd.DataFrame({"old": [1]}))
    output_path.chmod(mode)
    if os.getuid() == 0:
        os.chown(output_path, 1234, 5678)
    old_stat = output_path.stat()

    def iter_frames():
        (temp_path,) = Path().glob(".*.part")
        assert not temp_path.stat().st_mode & ~old_stat.st_mode
        yield pd.DataFrame({"new": [2]})

    write_frames(iter_frames(), output_path)
    new_stat = output_path.stat()
    assert new_stat.st_mode == old_stat.st_mode
    assert (new_stat.st_uid, new_stat.st_gid) == (old_stat.st_uid, old_stat.st_gid)
    assert output_path.read_text() == "new\n2\n"
    assert list(Path().iterdir()) == [output_path]


def test_passthrough_columns_of_several_batches_are_written_to_parquet(cli_runner, monkeypatch):
    cli_runner.train_model(save_csv(make_customers()), "dataset.target=y")
    passthrough_columns = {
        "price": pa.array([Decimal("1.50")] * 399 + [Decimal("12345.25")], pa.decimal128(9, 2)),
        "late": pa.array([None] * 399 + [2**60 + 1]),
        "early": pa.array([True] + [None] * 399),
        "note": pa.array([None] * 399 + ["x"]),
        "day": pa.array([None] * 399 + [19000], pa.date32()),
        "huge": pa.array([None, 1] * 199 + [None, 2**64 - 1], pa.uint64()),
    }
    input_table = pa.table(make_customers().to_dict("list") | passthrough_columns)
    parquet.write_table(input_table, "new.parquet")
    iter_batches = parquet.ParquetFile.iter_batches
    monkeypatch.setattr(
        parquet.ParquetFile, "iter_batches", lambda file, *_, **__: iter_batches(file, 150)
    )
    options = [f"--keep={name}" for name in passthrough_columns]
    cli_runner("predict", "table-y", "new.parquet", "-o", "out.parquet", *options)

    assert parquet.ParquetFile("out.parquet").num_row_groups == 3
    actual = parquet.read_table("out.parquet", columns=list(passthrough_columns)).to_pydict()
    actual["huge"] = [None if value is None else int(value) for value in actual["huge"]]
    assert actual == pa.table(passthrough_columns).to_pydict()


def test_parquet_column_has_the_common_type_of_all_chunks():
    decimal_dtype = pd.ArrowDtype(pa.decimal128(9, 2))
    null_decimals = pd.array([None, None], decimal_dtype)
    decimals = pd.array([Decimal(7), None], decimal_dtype)
    chunks = [
        {"a": [1, 2], "b": [1.5, 2], "c": null_decimals, "d": [1, "x"]},
        {"a": [0.5, 1], "b": ["x", "y"], "c": decimals, "d": [2, 3]},
    ]
    write_frames(map(pd.DataFrame, chunks), Path("out.parquet"))
    table = parquet.read_table("out.parquet")
    assert table.schema.field("c").type == decimal_dtype.pyarrow_dtype
    assert table.to_pydict() == {
        "a": [1, 2, 0.5, 1],
        "b": ["1.5", "2", "x", "y"],
        "c": [None, None, 7, None],
        "d": ["1", "x", "2", "3"],
    }


def test_control_characters_are_escaped_only_on_a_terminal():
    frame = pd.DataFrame({"id": ["\x1b[2Jgone\x07"]})
    reader_descriptor, terminal_descriptor = pty.openpty()
    with (
        os.fdopen(terminal_descriptor, "wb") as terminal,
        os.fdopen(reader_descriptor, "rb", buffering=0) as reader,
    ):
        write_csv(frame, terminal)
        terminal.flush()
        assert reader.readline() + reader.readline() == b"id\r\n\\x1b[2Jgone\\x07\r\n"
    with Path("t.csv").open("wb") as file:
        write_csv(frame, file)
    assert Path("t.csv").read_bytes() == b"id\n\x1b[2Jgone\x07\n"
