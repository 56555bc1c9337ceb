"""Stray quotes that merge rows are rejected, and valid multiline fields are not."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support import make_customers, save_csv

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError
from logitlab.io.source import TableReader


def read_frame(path):
    return TableReader(Path(path), ReadOptions()).read_all()


@pytest.mark.parametrize("seed", range(40))
def test_stray_quotes_that_merge_rows_are_rejected(seed):
    rng = np.random.default_rng(seed)
    frame = make_customers(1000, seed).assign(note=[f"case {index}" for index in range(1000)])
    names = ["y", *rng.choice(["age", "income", "plan", "note"], 1 + seed % 4, replace=False)]
    rows = [list(map(str, row)) for row in frame[rng.permutation(names)].to_numpy()]
    opening_index = rng.integers(500)
    column_index = rng.integers(len(names))
    closing_index = opening_index + rng.choice([1, 2, 5, 400])
    rows[opening_index][column_index] = '"' + rows[opening_index][column_index]
    rows[closing_index][column_index] += '"'
    delimiter = [", ", ",", "; ", " | ", ";"][seed % 5]
    header = [f"column {index}" for index in range(len(names))]
    Path("t.csv").write_text("".join(delimiter.join(row) + "\n" for row in [header, *rows]))
    with pytest.raises(UserError, match=f"quote on line {opening_index + 2} "):
        read_frame("t.csv")


@pytest.mark.parametrize("column_index", range(3))
def test_multiline_text_with_the_field_count_of_a_row_is_one_field(column_index):
    frame = make_customers(60)[["age", "y"]]
    notes = [f"call {index}" for index in range(60)]
    notes[30] = "Dear Ann, Bob, and Eve\nred, green, blue\none, two, three\nyours, Al, Jo"
    frame.insert(column_index, "note", notes)
    path = save_csv(frame, quoting=csv.QUOTE_MINIMAL)
    assert read_frame(path).note.tolist() == notes
