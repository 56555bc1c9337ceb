"""Write CSV that is safe from formula injection and from terminal escape sequences."""

from typing import IO

import pandas as pd
import polars as pl

from logitlab.errors import escape_control_characters
from logitlab.runtime.normalization import PLAIN_NUMBER_REGEX

_FORMULA_REGEX = r"(?s)^[=+\-@\t\r]."
# Signed numbers and runs of signs, such as "++", start like formulas but execute nothing.
_HARMLESS_REGEX = rf"^(?:{PLAIN_NUMBER_REGEX}|[+-]+)$"


def write_csv(frame: pd.DataFrame, file: IO[bytes], include_header: bool = True) -> None:
    """Write `frame` without its index. Escape control characters if `file` is a terminal."""
    columns = {}
    names = _escape_formulas(pl.Series(list(map(str, frame.columns))))
    for name, (_, values) in zip(names, frame.items(), strict=True):
        if values.dtype.kind in "fiu":
            columns[name] = pl.Series(values, nan_to_null=True)
        else:
            columns[name] = _escape_formulas(pl.Series(values.astype("str")).replace("", None))
    text = pl.DataFrame(columns).write_csv(include_header=include_header)
    if file.isatty():
        text = escape_control_characters(text)
    file.write(text.encode())


def _escape_formulas(strings: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    is_formula = strings.str.contains(_FORMULA_REGEX) & ~strings.str.contains(_HARMLESS_REGEX)
    return ("'" + strings).zip_with(is_formula, strings)
