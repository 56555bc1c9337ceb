"""Print lines and aligned tables, with control characters escaped.

Results go to standard output. Notes, warnings and progress go to standard error.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len

from logitlab.errors import escape_control_characters

_NUMBER_OR_EMPTY_PATTERN = re.compile(r"[-+]?[0-9.,]+(e[-+]?[0-9]+)?%?|")


def print_stdout(text: str = "") -> None:
    print(escape_control_characters(text), flush=True)


def print_stderr(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


@contextmanager
def print_logged_warnings() -> Iterator[None]:
    """Print the records of the `logitlab` logger to standard error, within the block."""
    logger = logging.getLogger("logitlab")
    handler = _StderrHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table with numeric columns right-aligned. No field is truncated or wrapped."""
    text_rows = map(_escape_fields, rows)
    columns = [_pad_column(column) for column in zip(header, *text_rows, strict=True)]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _escape_fields(row: Sequence[object]) -> list[str]:
    return [escape_control_characters(str(field)) for field in row]


def _pad_column(column: Sequence[str]) -> list[str]:
    """Pad the title (`column[0]`) and the fields below it to one display width."""
    width = max(map(cell_len, column))
    is_numeric = all(map(_NUMBER_OR_EMPTY_PATTERN.fullmatch, column[1:]))
    padded_fields = []
    for field in column:
        padding = " " * (width - cell_len(field))
        padded_fields.append(padding + field if is_numeric else field + padding)
    return padded_fields
