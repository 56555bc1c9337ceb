"""Opening files: format detection, compression, corrupt files and size limits."""

import gzip
import lzma
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import FILE_WRITERS, make_customers, make_table, prepare_trial_data, save_csv

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError
from logitlab.io import files
from logitlab.io.source import TableReader, read_raw_table

CUSTOMERS = make_customers(60)


def read_frame(file_name):
    return TableReader(Path(file_name), ReadOptions()).read_all()


@pytest.mark.parametrize("file_name", FILE_WRITERS)
def test_every_format_gives_the_same_split_and_design_as_csv(file_name):
    frame = CUSTOMERS.assign(age=CUSTOMERS.age.mask(CUSTOMERS.index == 7))
    FILE_WRITERS[file_name](frame, file_name)
    actual = prepare_trial_data(file_name)
    expected = prepare_trial_data(save_csv(frame))
    np.testing.assert_array_equal(actual.split.test_indices, expected.split.test_indices)
    np.testing.assert_allclose(
        actual.design.dense_block_values, expected.design.dense_block_values, atol=1e-12
    )
    assert actual.design.features[-1].levels == ["basic", "plus", "pro"]


def test_xz_zstd_and_orc_give_the_same_values_as_csv():
    frame = make_customers(30)
    content = save_csv(frame).read_bytes()
    Path("t.csv.xz").write_bytes(lzma.compress(content))
    Path("t.csv.zst").write_bytes(zstd.compress(content))
    frame.to_orc("t.orc")
    for file_name in "t.csv.xz", "t.csv.zst", "t.orc":
        assert read_frame(file_name).to_numpy().tolist() == frame.to_numpy().tolist()


@pytest.mark.parametrize("file_name", [name for name in FILE_WRITERS if name != "t.tsv"])
def test_truncated_file_is_named_in_the_error(file_name):
    FILE_WRITERS[file_name](CUSTOMERS, file_name)
    path = Path(file_name)
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(UserError, match=file_name):
        make_table(file_name)


@pytest.mark.parametrize(
    "file_name",
    ["t.csv.bz2", "t.csv.xz", "t.csv.zst", "t.feather", "t.orc", "t.sqlite", "t.libsvm"],
)
def test_corrupt_file_is_named_in_the_error(file_name):
    Path(file_name).write_bytes(b"\x89 not what the name says\n" * 9)
    with pytest.raises(UserError, match=file_name):
        read_frame(file_name)


@pytest.mark.parametrize("file_name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_csv_with_another_suffix_is_rejected(file_name):
    Path(file_name).write_text(CUSTOMERS.to_csv(index=False))
    with pytest.raises(UserError, match=file_name):
        make_table(file_name)


@pytest.mark.parametrize(
    ("file_name", "format_name"), [("t.rds", "R data"), ("t.tar.gz", "archive")]
)
def test_unsupported_format_is_named_in_the_error(file_name, format_name):
    Path(file_name).write_bytes(b"\0")
    with pytest.raises(UserError, match=format_name):
        read_frame(file_name)


@pytest.mark.parametrize("content", [b"\x89HDF\r\n\x1a\n\0\0", b"SQLite format 3\0 and so on"])
def test_binary_file_with_an_unknown_suffix_is_rejected(content):
    Path("t.bin").write_bytes(content)
    with pytest.raises(UserError, match=r"t\.bin.*unknown"):
        make_table("t.bin")


def test_zip_with_several_tables_requires_a_member_name():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("README.txt", "About these files")
        archive.writestr("data/train.csv", CUSTOMERS.to_csv(index=False))
    assert len(make_table("t.zip").labels) == 60
    with zipfile.ZipFile("t.zip", "a") as archive:
        archive.writestr("data/test.csv", CUSTOMERS[:30].to_csv(index=False))
    with pytest.raises(UserError, match=r"train\.csv, data/test\.csv.*dataset\.sheet"):
        make_table("t.zip")
    assert len(make_table("t.zip", {"dataset.sheet": "test.csv"}).labels) == 30


@pytest.mark.parametrize("file_name", ["t.csv.gz", "t.csv.zip", "t.tsv", "t.parquet", "t.jsonl"])
def test_cell_limit_is_checked_before_the_file_is_loaded(file_name, monkeypatch):
    FILE_WRITERS[file_name](CUSTOMERS, file_name)
    monkeypatch.setattr(files, "MAX_CELLS", 250)
    assert len(make_table(file_name).labels) == 60
    monkeypatch.setattr(files, "MAX_CELLS", 200)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="200 cells"):
        patch.setattr(pd, "DataFrame", None)  # building a frame would raise TypeError
        read_raw_table(Path(file_name), ReadOptions(), (), ())


def test_line_above_the_length_limit_is_rejected():
    Path("t.csv.gz").write_bytes(gzip.compress(b"1," * 2**24, 1))
    with pytest.raises(UserError, match=r"Line 1 .*limit"):
        make_table("t.csv.gz")
