"""Normalize raw values and column names, so that equivalent spellings compare equal."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

MISSING_MARKERS = frozenset(
    {"", "?", "na", "n/a", "nan", "null", "<na>", "nat", "\\n", "#n/a", "#na", "#null!"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
# In a column with two levels, the spellings within each tuple denote the same level.
BOOLEAN_SPELLINGS = (("true", "1"), ("false", "0"))
PLAIN_NUMBER_REGEX = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?"
PLAIN_NUMBER_PATTERN = re.compile(PLAIN_NUMBER_REGEX)
_PUNCTUATION_TO_ASCII = str.maketrans("‘’“”–—−", "''\"\"---")
# One item of a JSON or Python list: single-quoted, double-quoted or unquoted.
_LIST_ITEM_PATTERN = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")


def to_clean_string(raw_value: object) -> str:
    """Return `raw_value` as NFC text with no NUL characters and with whitespace collapsed.

    An integer-valued float is written without a decimal point.
    """
    if isinstance(raw_value, float | np.floating) and float(raw_value).is_integer():
        return str(int(raw_value))
    text = raw_value.decode(errors="replace") if isinstance(raw_value, bytes) else str(raw_value)
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def normalize_unicode(text: str) -> str:
    """Return `text` in NFKC form, with typographic quotes and dashes replaced by ASCII ones."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", text).translate(_PUNCTUATION_TO_ASCII)


def normalize_text(text: str) -> str:
    """Return the comparison key of `text`, which is a result of `to_clean_string`.

    The key ignores case, Unicode form, a final period and the notation of a number: 7, 7.0 and
    7e0 have one key. The key of every missing-value marker is ''.
    """
    key = normalize_unicode(text).casefold()
    if key in MISSING_MARKERS:
        return ""
    if PLAIN_NUMBER_PATTERN.fullmatch(key):
        fixed_point = format(Decimal(key), "f")
        return fixed_point.rstrip("0").rstrip(".") if "." in fixed_point else fixed_point
    return key.removesuffix(".") or key


def normalize_dotted_i(text: str) -> str:
    """Complete `casefold` for Turkish and Azerbaijani, whose case pairs are I/ı and İ/i."""
    return text if text.isascii() else text.replace("ı", "i").replace("i\u0307", "i")


def normalize_level(text: str) -> str:
    """Return the comparison key that all spellings of one categorical level share."""
    return normalize_dotted_i(normalize_text(text))


def split_options(text: str, separator: str) -> list[str]:
    """Split a clean string into its options. The `separator` "[" denotes a JSON or Python list."""
    if separator == "[" and text.startswith("[") and text.endswith("]"):
        return ["".join(groups) for groups in _LIST_ITEM_PATTERN.findall(text[1:-1])]
    return [option.strip() for option in text.split(separator)]


def factorize_strings(raw_values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Factorize `raw_values`, and convert each unique value with `to_clean_string`.

    Returns:
        `(codes, texts)`, where `texts[codes[i]]` is the text of row i. The text of a null is ''.
        `texts` can contain duplicates, because different raw values can have the same text.
    """
    try:
        codes, unique_values = pd.factorize(raw_values)
    except TypeError:  # an unhashable value, such as a list, is compared as text, as in training
        codes, unique_values = pd.factorize(raw_values.map(str))
    # Floats stay NumPy scalars, which print a float32 0.1 as 0.1.
    dtype = None if raw_values.dtype.kind == "f" else object
    texts = [to_clean_string(value) for value in np.asarray(unique_values, dtype)]
    is_null = codes < 0
    if is_null.any():
        return np.where(is_null, len(texts), codes), [*texts, ""]
    return codes, texts


def normalize_column_name(name: object) -> str:
    """Return a comparison key that ignores case, whitespace, underscores, periods and hyphens."""
    return re.sub(r"[\s_.-]+", "", normalize_unicode(str(name)).casefold())


def find_columns(expected_names: Iterable[str], columns: Iterable[Any]) -> dict[str, Any]:
    """Map each of `expected_names` to its label in `columns`, omitting names with no match.

    An exact match takes precedence. Otherwise a name matches by `normalize_column_name`, if
    exactly one column does so that is not the exact match of another name.
    """
    columns_by_name = {to_clean_string(column): column for column in columns}
    expected_names = list(expected_names)
    columns_by_key: dict[str, list[Any]] = {}
    if not columns_by_name.keys() >= set(expected_names):
        for name in columns_by_name.keys() - set(expected_names):
            columns_by_key.setdefault(normalize_column_name(name), []).append(columns_by_name[name])

    resolved_columns = {}
    for name in expected_names:
        if name in columns_by_name:
            resolved_columns[name] = columns_by_name[name]
            continue
        candidates = columns_by_key.get(normalize_column_name(name), [])
        if len(candidates) == 1:
            resolved_columns[name] = candidates[0]
    return resolved_columns
