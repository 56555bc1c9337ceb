"""Reading workbooks: sheet selection, merged cells and cell types."""

from datetime import datetime, time, timedelta

import openpyxl
import pandas as pd
import pytest
from support import make_customers, make_table

from logitlab.errors import UserError

CUSTOMERS = make_customers(60)
CUSTOMER_ROWS = [list(CUSTOMERS), *CUSTOMERS.to_numpy().tolist()]


def make_table_from_workbook(rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save("t.xlsx")
    return make_table("t.xlsx")


def test_group_headers_are_joined_and_vertical_merges_are_filled():
    rows = [
        ["Trial results"],
        ["Site", "Before", None, "After", None, "y"],
        [None, "pulse", "weight", "pulse", "weight"],
    ]
    for index in range(20):
        site = "Oslo" if index < 9 else "Bergen"
        rows.append([site, index, index % 7, index % 5, index % 3, index % 2])
    merged_ranges = ["A1:F1", "A2:A3", "B2:C2", "D2:E2", "F2:F3", "A4:A12", "A13:A23"]
    table = make_table_from_workbook(rows, merged_ranges)
    expected_names = ["Site", "Before pulse", "Before weight", "After pulse", "After weight", "y"]
    assert list(table.frame) == expected_names
    assert table.frame.Site.tolist() == ["Oslo"] * 9 + ["Bergen"] * 11


def test_merged_title_is_not_a_group_header():
    table = make_table_from_workbook([["Customers"], *CUSTOMER_ROWS], ["A1:C1"])
    assert list(table.frame) == list(CUSTOMERS)


def test_dates_times_and_durations_keep_their_types():
    rows = [["a", "b", "c", "y"]]
    for index in range(40):
        date = datetime(2024, 1, 1) + timedelta(index)
        rows.append([date, time(index % 24, index), timedelta(minutes=index), index % 2])
    table = make_table_from_workbook(rows)
    column_kinds = {name: column.kind for name, column in table.columns.items()}
    assert column_kinds == {"a": "date", "b": "time", "c": "numeric"}


def test_stray_cell_error_has_its_position():
    empty_rows = [[]] * 99_938
    with pytest.raises(UserError, match=r"row 100,000 and column 26.*stray cell"):
        make_table_from_workbook([*CUSTOMER_ROWS, *empty_rows, {"Z": "oops"}])


def test_workbook_with_two_tables_requires_a_sheet_name():
    with pd.ExcelWriter("t.xlsx") as writer:
        pd.DataFrame({"Read me": ["notes"]}).to_excel(writer, sheet_name="About", index=False)
        CUSTOMERS.to_excel(writer, sheet_name="May", index=False)
        CUSTOMERS.head(30).to_excel(writer, sheet_name="June", index=False)
    with pytest.raises(UserError, match=r"May, June.*dataset\.sheet"):
        make_table("t.xlsx")
    assert len(make_table("t.xlsx", {"dataset.sheet": "June"}).labels) == 30
