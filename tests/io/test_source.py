"""Reading delimited text: dialects, encodings, layout detection and malformed files."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_config, make_customers, make_table, save_csv

from logitlab.config.schema import ReadOptions
from logitlab.data.split import split_table
from logitlab.errors import UserError
from logitlab.io import delimited, layout
from logitlab.io.source import TableReader
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, NUMERIC
from logitlab.runtime.normalization import normalize_column_name, to_clean_string

CUSTOMERS = make_customers(60)
CLEAN_CSV = CUSTOMERS.to_csv(index=False)
HEADER, *ROWS = CLEAN_CSV.splitlines()
EXPECTED_FEATURE_VALUES = [CUSTOMERS[name].tolist() for name in ("age", "income", "plan")]


def join_lines(*lines):
    return "\n".join(lines) + "\n"


def parse_table(content, **dataset_settings):
    """Write the str or bytes `content` to t.csv, and read it with its last column as the target."""
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = {f"dataset.{key}": value for key, value in dataset_settings.items()}
    return make_table("t.csv", {"dataset.target": "last"} | settings)


def get_feature_values(table):
    """Return the parsed values of each feature."""
    columns = []
    for feature in table.features:
        raw_values = table.frame[feature.name]
        if feature.kind is CATEGORICAL:
            columns.append(list(map(to_clean_string, raw_values)))
        else:
            columns.append(feature.parse_values(raw_values).tolist())
    return columns


def get_target_values(table):
    return [table.classes[label] for label in table.labels]


def assert_equals_customers(table):
    assert get_feature_values(table) == EXPECTED_FEATURE_VALUES
    assert get_target_values(table) == CUSTOMERS.y.tolist()


def format_column(name, template):
    """Return the customers as CSV, with the column `name` formatted by `template`."""
    return CUSTOMERS.assign(**{name: CUSTOMERS[name].map(template.format)}).to_csv(index=False)


QUOTED_CSV = CUSTOMERS.to_csv(index=False, quoting=csv.QUOTE_ALL)
DIALECTS = {
    "semicolons": CUSTOMERS.to_csv(index=False, sep=";"),
    "tabs": CUSTOMERS.to_csv(index=False, sep="\t"),
    "pipes": CUSTOMERS.to_csv(index=False, sep="|"),
    "runs of spaces": CUSTOMERS.to_string(index=False),
    "no header": join_lines(*ROWS),
    "comments": join_lines('# made by hand, "once', "# a,b,c,d", HEADER, *ROWS),
    "comment among rows": join_lines(HEADER, *ROWS[:9], "# second batch", *ROWS[9:]),
    "header as a comment": join_lines("# " + HEADER, *ROWS),
    "title": join_lines("Customers of 2024", "", HEADER, *ROWS),
    "padded title": join_lines("Customers,,,", "Exported,2024-01-05,,", ",,,", HEADER, *ROWS),
    "title and no header": join_lines("|1x3 Cross validator", *ROWS),
    "blank rows": join_lines(HEADER, "", *ROWS[:5], "  ", ",,,", *ROWS[5:], "", ",,,"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "mixed line endings": CLEAN_CSV.replace("\n", "\r\n", 9).replace("no\n", "no\r", 2),
    "no final newline": CLEAN_CSV.rstrip(),
    "quotes": QUOTED_CSV,
    "padding": CLEAN_CSV.replace(",", " , "),
    "padded quotes": QUOTED_CSV.replace(",", ", "),
    "trailing delimiter": CLEAN_CSV.replace("\n", ",\n"),
    "trailing delimiter on rows": join_lines(HEADER, *(row + "," for row in ROWS)),
    "trailing delimiter on header": join_lines(HEADER + ",", *ROWS),
    "trailing delimiter on some rows": join_lines(
        HEADER, *(row if index % 7 else row + "," for index, row in enumerate(ROWS))
    ),
    "row names with no header field": join_lines(
        HEADER, *(f'"{number}",{row}' for number, row in enumerate(ROWS, 1))
    ),
    "row names with an empty header field": CUSTOMERS.to_csv(),
    "decimal commas": CUSTOMERS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CUSTOMERS.to_csv(index=False, decimal=","),
    "thousands separators": format_column("income", "{:,.2f}"),
    "currency": format_column("income", "${:,.2f}"),
    "units": format_column("age", "{} yr"),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "index with duplicates": CUSTOMERS.set_axis(np.arange(60) * 7 % 45).to_csv(),
    "zlib magic number in the header": CLEAN_CSV.replace("age", "x^2", 1),
    "SurveyMonkey subheadings": join_lines(
        "id," + HEADER,
        ",,,Response,Response",
        *(f"r{index},{row}" for index, row in enumerate(ROWS)),
    ),
    "sep line": "sep=;\n" + CUSTOMERS.to_csv(index=False, sep=";"),
}


@pytest.mark.parametrize("chunk_size", [2**23, 300])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_table(dialect, chunk_size, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", chunk_size)
    table = parse_table(DIALECTS[dialect])
    assert_equals_customers(table)
    if table.has_header:
        assert list(table.frame)[-3:] == list(CUSTOMERS)[1:]
    assert list(table.frame)[-4] in ("age", "c1", "x^2")
    chunks = TableReader(Path("t.csv"), ReadOptions()).iter_chunks()
    assert sum(map(len, chunks)) == len(CUSTOMERS)


def test_every_format_gives_the_same_table_and_split():
    CUSTOMERS.to_parquet("t.parquet")
    CUSTOMERS.astype({"age": "float32", "plan": "category"}).to_parquet("float32.parquet")
    CUSTOMERS.to_excel("t.xlsx", index=False, startrow=2, startcol=1)
    Path("t.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    Path("no_header.csv").write_text(DIALECTS["no header"])
    Path("row_names.csv").write_text(DIALECTS["row names with an empty header field"])
    Path("uppercase.csv").write_text(CLEAN_CSV.replace(HEADER, "AGE , In come,Plan,Y"))
    row_orders = set()
    for path in Path().iterdir():
        table = make_table(path, {"dataset.target": "last"})
        if path.stem != "float32":
            assert_equals_customers(table)
        split = split_table(table, make_config().split)
        row_orders.add((*split.test_indices, *split.non_test_indices))
    assert len(row_orders) == 1


def test_encoding_is_never_guessed():
    text = CLEAN_CSV.replace("plan", "요금제")
    for encoding in "cp949", "utf-16", "utf-16-le":
        with pytest.raises(UserError, match=r"dataset\.encoding.*cp949.*cp1252.*utf-16"):
            parse_table(text.encode(encoding))
        assert_equals_customers(parse_table(text.encode(encoding), encoding=encoding))
    with pytest.raises(UserError, match=r"dataset\.encoding=klingon"):
        parse_table(text, encoding="klingon")


def test_invalid_byte_after_the_head_names_the_encoding_setting():
    content = join_lines(HEADER, *ROWS * 900).encode() + "1,2,café,no\n".encode("cp1252")
    with pytest.raises(UserError, match=r"dataset\.encoding"):
        parse_table(content)


AMBIGUOUS_DECIMAL_CSV = join_lines("size;y", "1,234;a", "2,500;b", "17;a")
AMBIGUOUS_HEADER_CSV = join_lines(
    "2019,2020,kind", *(f"{index},{index**2},{'ab'[index % 2]}" for index in range(9))
)
DUPLICATE_NAME_CSV = CLEAN_CSV.replace("income", "age")
# Each file by the pattern that its error must match.
INVALID_FILES = {
    "Line 12 has 5 fields": join_lines(HEADER, *ROWS[:10], "1,2,3,pro,no", *ROWS[10:]),
    "Line 12 has 3 fields": join_lines(HEADER, *ROWS[:10], "1,pro,no", *ROWS[10:]),
    "Line 2 has 2 fields": join_lines(HEADER, "1,2", *ROWS),
    "Line 1 has 2 fields": join_lines("1,2", *ROWS),
    "Line 32 .*repeats": join_lines(HEADER, *ROWS[:30], HEADER, *ROWS[30:]),
    "Line 2 .*units": join_lines(HEADER, "years,USD,,", *ROWS),
    "Line 1 .*header on line 2": join_lines("1,2,,", HEADER, *ROWS),
    "Line 2 .*second header": join_lines(
        "a,b,y", "Which?,How many?,Done?", *["p,q,no", "q,p,yes"] * 20
    ),
    "Line 62 .*totals": join_lines(HEADER, *ROWS, "Total,17,,"),
    "Line 63 .*totals": join_lines(
        HEADER, *ROWS, "", f"{CUSTOMERS.age.sum()},{CUSTOMERS.income.sum()},,"
    ),
    "quote on line 12 ": join_lines(HEADER, *ROWS[:10], '1,2,pro,"no', *ROWS[10:]),
    "'size'.*1,234.*dataset.decimal": AMBIGUOUS_DECIMAL_CSV,
    "named 'age'": DUPLICATE_NAME_CSV,
    "empty": "",
    "no rows": HEADER,
    "one column": join_lines("y", "a", "b"),
    "dataset.header": AMBIGUOUS_HEADER_CSV,
}


@pytest.mark.parametrize("error_pattern", INVALID_FILES)
def test_malformed_or_ambiguous_file_is_rejected(error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        parse_table(INVALID_FILES[error_pattern])


def test_short_row_in_a_later_chunk_has_its_line_number(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 5000)
    with pytest.raises(UserError, match="Line 3002 has 3 fields"):
        parse_table(join_lines(HEADER, *ROWS * 50, "1,2,no", *ROWS))


def test_unparsable_value_in_a_later_chunk_is_reported_with_its_line_number(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 5000)
    table = parse_table(join_lines(HEADER, *ROWS * 50, "", "old,2,pro,no", *ROWS))
    assert table.columns["age"].kind == "numeric"
    assert "line 3003" in " ".join(table.notes)


def test_decimal_comma_in_a_later_chunk_applies_to_earlier_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTER_COUNT", 5000)
    rows = [f"{index % 90};{'ab'[index % 2]}" for index in range(3000)]
    table = parse_table(join_lines("x;y", *rows, "8.500;a", *rows, "2,25;b"))
    assert {8500, 2.25} <= set(get_feature_values(table)[0])


def test_comma_separates_thousands_in_a_file_with_decimal_points():
    table = parse_table(join_lines("a;b;y", "1,234;0.5;x", "12,500;1.25;z"))
    assert get_feature_values(table)[0] == [1234, 12500]


def test_point_separates_thousands_in_a_file_with_decimal_commas():
    table = parse_table(join_lines("a;b;y", "1.234;0,5;x", "12.500;1,25;z", "900;3;x"))
    assert get_feature_values(table) == [[1234, 12500, 900], [0.5, 1.25, 3]]


def test_unpaired_quote_in_tsv_is_literal():
    notes = ['"sale starts today', 'a 5" nail', '"quoted"', "plain"] * 15
    rows = [f"{index}\t{note}\t{'a' if index % 3 else 'b'}" for index, note in enumerate(notes)]
    table = parse_table(join_lines("hours\tnote\ty", *rows))
    assert get_feature_values(table)[1] == [note.replace('"quoted"', "quoted") for note in notes]


def test_additional_qualtrics_headers_are_skipped():
    questions = "How old are you?,Income?,Plan?,Stay?"
    import_ids = ",".join(['"{""ImportId"":""QID1""}"'] * 4)
    table = parse_table(join_lines(HEADER, questions, import_ids, *ROWS))
    assert_equals_customers(table)
    assert any("Lines 2 and 3" in note and "survey" in note for note in table.notes)


def test_duplicate_column_name_is_an_error_only_if_used():
    for settings in {"features": ["plan"]}, {"drop": ["age"]}:
        table = parse_table(DUPLICATE_NAME_CSV, **settings)
        assert get_feature_values(table) == [CUSTOMERS.plan.tolist()]
        assert get_target_values(table) == CUSTOMERS.y.tolist()
    with pytest.raises(UserError, match="named 'age'"):
        parse_table(DUPLICATE_NAME_CSV, features=["age"])


def test_read_options_resolve_ambiguous_files():
    comma_table = parse_table(AMBIGUOUS_DECIMAL_CSV, decimal="comma")
    assert get_feature_values(comma_table) == [[1.234, 2.5, 17]]
    point_table = parse_table(AMBIGUOUS_DECIMAL_CSV, decimal="point")
    assert get_feature_values(point_table) == [[1234, 2500, 17]]
    assert list(parse_table(AMBIGUOUS_HEADER_CSV, header=True).frame) == ["2019", "2020", "kind"]


def test_header_is_detected_when_all_columns_are_categorical():
    frame = CUSTOMERS[["plan", "y"]]
    frame.insert(0, "size", np.resize(["big", "small", "small"], 60))
    assert parse_table(frame.to_csv(index=False)).has_header
    assert len(parse_table(frame.to_csv(index=False, header=False)).labels) == 60


def test_first_field_that_starts_with_a_hash_is_not_a_comment():
    colors = np.resize(["#f00", "#0f0", "#00f"], 60)
    frame = CUSTOMERS.assign(age=colors).rename(columns={"age": "#"})
    assert list(parse_table(frame.to_csv(index=False)).frame) == list(frame)
    assert len(parse_table(frame.to_csv(index=False, header=False)).labels) == 60


TEXT_VALUES = st.text("abXY é한,;|\t\"'#\n", min_size=1, max_size=6).map("w{}z".format)


@pytest.mark.slow
@given(
    rows=st.lists(
        st.tuples(st.floats(-1e9, 1e9, allow_subnormal=False), st.integers(-999, 999), TEXT_VALUES),
        min_size=4,
        max_size=12,
    ),
    names=st.lists(
        st.text("abc é합(%)", min_size=1, max_size=5).map("n{}x".format),
        min_size=3,
        max_size=3,
        unique_by=normalize_column_name,
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    has_trailing_delimiter=st.booleans(),
    preamble=st.sampled_from(["", "# note\n", "Report\n\n"]),
)
def test_any_table_round_trips_in_any_dialect(
    rows, names, delimiter, quoting, line_ending, has_trailing_delimiter, preamble
):
    row_suffix = delimiter + line_ending if has_trailing_delimiter else line_ending
    text = preamble
    for row in names, *rows:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerow(row)
        text += buffer.getvalue().removesuffix("\r\n") + row_suffix
    Path("t.csv").write_bytes(text.encode())

    frame = TableReader(Path("t.csv"), ReadOptions()).read_all()
    assert list(frame) == [to_clean_string(name) for name in names]
    floats, integers, strings = zip(*rows, strict=True)
    for name, expected in zip(frame.columns[:2], [floats, integers], strict=True):
        assert tuple(Feature(name, NUMERIC).parse_values(frame[name])) == expected
    assert list(map(to_clean_string, frame.iloc[:, 2])) == list(map(to_clean_string, strings))


def test_table_with_3000_columns_is_read():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 3000))).add_prefix("g")
    assert len(make_table(save_csv(frame.assign(y=[0, 1] * 6))).features) == 3000


def test_layout_detection_is_linear_in_the_column_count(monkeypatch):
    element_counts = []

    def count_elements(*arguments):
        element_counts.append(len(arguments[0]) if len(arguments) == 1 else 1)
        return max(*arguments)

    monkeypatch.setattr(layout, "max", count_elements, raising=False)
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(10, 1000)))
    table = make_table(save_csv(frame, header=False), {"dataset.target": "last"})
    assert len(table.columns) == 999
    assert sum(element_counts) < 10 * frame.size
