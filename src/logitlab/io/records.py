"""Detect the delimiter of a text file, and split its lines into records with line numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from logitlab.errors import UserError

# The 1-based number of a record's first line, and its fields.
NumberedRecord = tuple[int, list[str]]

WHITESPACE_DELIMITER = " "  # stands for any run of spaces or tabs
# In order of precedence on a tie. The comma is last, since it is also a decimal separator.
DELIMITERS = ("\t", ";", "|", ",")

# The head of a file ends at this many characters, once it has this many lines.
MAX_HEAD_CHARACTERS = 2**20
MIN_HEAD_LINE_COUNT = 20
MAX_LINE_LENGTH = 2**24  # bounds the memory that a file without newlines takes
# More NULs than this in the first line indicate a binary file or UTF-16.
MAX_NUL_FRACTION = 0.25

DELIMITER_SAMPLE_LINE_COUNT = 200  # the lines on which each delimiter is scored
# Thresholds on `_score_delimiter`. Whitespace needs a higher score, since it is frequent in text.
DELIMITER_SCORE_THRESHOLD = 0.5
WHITESPACE_SCORE_THRESHOLD = 0.8
# The partial credit for a record with one field too many or too few, as a header often has.
OFF_BY_ONE_WEIGHT = 0.75

_QUOTED_FIELD_PATTERN = re.compile(r' *"((?:[^"]|"")*)" *')
csv.field_size_limit(2**27)  # the default of 128 KiB would reject long text fields


def read_head_lines(text: TextIO, max_line_count: int, rejects_any_nul: bool) -> list[str]:
    """Read the first lines of `text`, from which its layout is detected.

    Raises:
        UnicodeError: The first line has many NUL characters or, with `rejects_any_nul`, any line
            has one.
        UserError: A line reaches `MAX_LINE_LENGTH`.
    """
    lines: list[str] = []
    character_count = 0
    while len(lines) < max_line_count and (line := text.readline(MAX_LINE_LENGTH)):
        nul_count = line.count("\0")
        starts_as_binary = not lines and nul_count > MAX_NUL_FRACTION * len(line)
        if starts_as_binary or (rejects_any_nul and nul_count):
            raise UnicodeError("it has NUL characters")
        if len(line) == MAX_LINE_LENGTH:
            raise UserError(
                f"Line {len(lines) + 1} exceeds the limit of {MAX_LINE_LENGTH:,} characters."
            )
        lines.append(line)
        character_count += len(line)
        if character_count >= MAX_HEAD_CHARACTERS and len(lines) >= MIN_HEAD_LINE_COUNT:
            break
    return lines or [""]


def iter_records(
    lines: Sequence[str], delimiter: str, first_line: int = 1
) -> Iterator[NumberedRecord]:
    """Parse `lines`, numbered from `first_line`. An empty line yields a record with no fields."""
    if delimiter == "\t" and _has_literal_quotes(lines):
        rows = csv.reader(lines, "excel-tab", quoting=csv.QUOTE_NONE)
        for line_number, fields in enumerate(rows, first_line):
            yield line_number, list(map(_strip_enclosing_quotes, fields))
        return
    if delimiter == WHITESPACE_DELIMITER:
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    # Padding is preserved unless it precedes a quote, since exports match raw values verbatim.
    skips_padding = delimiter == WHITESPACE_DELIMITER or any(' "' in line for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_padding)
    line_number = first_line
    for fields in reader:
        yield line_number, fields
        line_number = first_line + reader.line_num


def _has_literal_quotes(lines: Sequence[str]) -> bool:
    """Return whether tab-separated `lines` have quotes that need not be parsed as quoting.

    TSV is often written without quoting. If every line has the same number of tabs, no quote can
    enclose a tab or a line break.
    """
    tab_counts = {line.count("\t") for line in lines if "\t" in line or '"' in line}
    return len(tab_counts) == 1 and 0 not in tab_counts and any('"' in line for line in lines)


def _strip_enclosing_quotes(field: str) -> str:
    match = _QUOTED_FIELD_PATTERN.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def parse_head_records(lines: list[str], delimiter: str) -> list[NumberedRecord]:
    """Parse the first `lines` of a file.

    Each leading comment is parsed separately, so that a quote in it cannot span lines.
    """
    comment_lines = list(itertools.takewhile(lambda line: line.startswith("#"), lines))
    records = [
        next(iter_records([line], delimiter, line_number))
        for line_number, line in enumerate(comment_lines, 1)
    ]
    comment_count = len(comment_lines)
    records.extend(iter_records(lines[comment_count:], delimiter, comment_count + 1))
    return records


def detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that gives the most `lines` the same number of fields.

    A first line such as `sep=;` overrides the detection.
    """
    if declaration := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        return declaration[1]
    lines = lines[:DELIMITER_SAMPLE_LINE_COUNT]
    uncommented_lines = [line for line in lines if not line.startswith("#")]
    if len(uncommented_lines) > 2:
        lines = uncommented_lines

    scores = {delimiter: _score_delimiter(lines, delimiter) for delimiter in DELIMITERS}
    best_delimiter = max(DELIMITERS, key=scores.__getitem__)
    best_score = scores[best_delimiter]
    is_decimal_separator = best_delimiter == "," and _has_only_decimal_commas(lines)
    if best_score >= DELIMITER_SCORE_THRESHOLD and not is_decimal_separator:
        return best_delimiter
    if _score_delimiter(lines, WHITESPACE_DELIMITER) > WHITESPACE_SCORE_THRESHOLD:
        return WHITESPACE_DELIMITER
    return best_delimiter if best_score > 0 else ","


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """Return the fraction of nonblank records that have the modal field count.

    A record that is off by one field counts as `OFF_BY_ONE_WEIGHT`, unless it is not split at all.
    The score is 0 if the modal field count is 1.
    """
    field_counts = [
        len(fields) for _, fields in iter_records(lines, delimiter) if "".join(fields).strip()
    ]
    if not field_counts:
        return 0
    modal_count, match_count = Counter(field_counts).most_common(1)[0]
    if modal_count < 2:
        return 0
    off_by_one_count = sum(count > 1 and abs(count - modal_count) == 1 for count in field_counts)
    return (match_count + OFF_BY_ONE_WEIGHT * off_by_one_count) / len(field_counts)


def _has_only_decimal_commas(lines: list[str]) -> bool:
    """Return whether `lines` have spaces, and commas only between digits below the first line."""
    if "," in lines[0]:
        return False
    text = "".join(lines)
    return " " in text and not re.search(r"(?<![0-9]),|,(?![0-9])", text)
