"""Translate command-line arguments to Hydra's override grammar, so that shell quoting suffices."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from logitlab.config.validation import CONFIG_KEYS
from logitlab.errors import UserError

# Keys whose values are strings, and never numbers or Hydra syntax. In `INTERPOLATED_KEYS` a
# `${...}` is still resolved. The others name something in the table, so it is escaped.
INTERPOLATED_KEYS = frozenset(
    {"dataset.path", "dataset.name", "registry.name", "tracking.experiment"}
)
STRING_KEYS = INTERPOLATED_KEYS | {
    "dataset.target",
    "dataset.id",
    "dataset.weight",
    "dataset.positive",
    "dataset.sheet",
    "split.group",
    "split.time",
}
# Keys whose values are lists of such strings.
LIST_KEYS = frozenset(
    {
        "dataset.features",
        "dataset.drop",
        "dataset.keep",
        "dataset.categorical",
        "dataset.text",
        "dataset.missing",
        "features.log",
    }
)
# Keys whose values are mappings from column names.
MAPPING_KEYS = frozenset({"dataset.types", "features.monotone", "features.reference"})

# Overriding one of these keys disables the conflicting setting that a preset may have enabled.
IMPLIED_OVERRIDES = {
    "optimizer.steps": "optimizer.epochs=null",
    "split.folds": "split.validation=0",
}
# An argument such as year=2024.csv is a file, and no override, if it has one of these suffixes.
DATA_FILE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".gz", ".zip", ".parquet", ".xlsx", ".xls", ".ods", ".arff"),
    *(".json", ".jsonl", ".ndjson", ".sav", ".zsav", ".por", ".dta", ".sas7bdat", ".xpt"),
    *(".bz2", ".xz", ".zst", ".feather", ".arrow", ".orc", ".sqlite", ".db", ".libsvm"),
)

_OVERRIDE_PATTERN = re.compile(
    r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<value>.*))?", re.ASCII | re.DOTALL
)
_INNERMOST_LIST_PATTERN = re.compile(r"\[([^\[\]]+)\]")
_INNERMOST_MAPPING_PATTERN = re.compile(r"\{([^{}]*)\}")
_QUOTED_REGEX = r"""(?:"[^"]*"|'[^']*')"""
# One `key: value` of a mapping. The key may contain a colon, and either side may be quoted.
_MAPPING_ENTRY_PATTERN = re.compile(
    rf"\s*({_QUOTED_REGEX}|[^,]*?)\s*(?::\s*({_QUOTED_REGEX}|[^,:]*?))?\s*(?:,|$)"
)


def escape_interpolation(text: str) -> str:
    """Escape each `${` in `text`, so that OmegaConf does not interpolate it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quote_literal(text: str) -> str:
    """Quote and escape `text`, so that Hydra parses it as a literal string."""
    return _quote(escape_interpolation(text))


def format_override_value(value: Any) -> str:
    """Format a Python `value` in Hydra's grammar. A mapping becomes a list of its items."""
    if isinstance(value, str):
        return quote_literal(value)
    if isinstance(value, Mapping):
        return format_override_value(list(value.items()))
    if isinstance(value, Iterable):
        return f"[{','.join(map(format_override_value, value))}]"
    return "null" if value is None else str(value)


def is_file_argument(argument: str) -> bool:
    """Return whether a command-line `argument` is the FILE, as opposed to an override."""
    match = _OVERRIDE_PATTERN.fullmatch(argument)
    if match is None:
        return True
    if match["value"] is None and match["prefix"] != "~":
        return True
    if match["key"] in CONFIG_KEYS or match["key"].startswith("hydra"):
        return False
    return Path(argument).exists() or argument.lower().endswith(DATA_FILE_SUFFIXES)


def build_overrides(
    arguments: Sequence[str], is_sweep: bool, is_literal: bool = False
) -> list[str]:
    """Return the Hydra overrides for `arguments`.

    Args:
        arguments: KEY=VALUE arguments, and at most one FILE.
        is_sweep: Whether commas separate the values of a sweep, as with -m.
        is_literal: Whether the values are already in Hydra's grammar, and no argument is a FILE.
    """
    file_argument = None if is_literal else _find_file_argument(arguments)
    matches = [
        match
        for argument in arguments
        if argument != file_argument and (match := _OVERRIDE_PATTERN.fullmatch(argument))
    ]
    keys = {match["key"] for match in matches}

    overrides = []
    if file_argument is not None:
        # With dataset=NAME, the FILE replaces only the path of that dataset.
        if "dataset" not in keys or "dataset=file" in arguments:
            overrides.append("dataset=file")
        overrides.append(f"dataset.path={quote_literal(file_argument)}")
    elif "dataset.path" in keys and keys.isdisjoint({"dataset", "experiment"}):
        overrides.append("dataset=file")

    for match in matches:
        prefix, key, value = match.groups()
        if value is None:
            overrides.append(match.string)
            continue
        implied_override = IMPLIED_OVERRIDES.get(key)
        if implied_override and value != "0" and implied_override.partition("=")[0] not in keys:
            overrides.append(implied_override)
        if prefix != "~" and key in (*CONFIG_KEYS, "experiment"):
            prefix = ""  # Hydra rejects "+" before a key that exists
        if not is_literal:
            value = _translate_value(key, value, is_sweep)
        overrides.append(f"{prefix}{key}={value}")
    return overrides


def _find_file_argument(arguments: Sequence[str]) -> str | None:
    file_arguments = list(filter(is_file_argument, arguments))
    if len(file_arguments) > 1:
        raise UserError(
            f"Both {file_arguments[0]!r} and {file_arguments[1]!r} look like a FILE. Give one "
            "file, put quotes around a path with spaces, and write settings as KEY=VALUE."
        )
    return file_arguments[0] if file_arguments else None


def _translate_value(key: str, value: str, is_sweep: bool) -> str:
    """Return the `value` of `key` in Hydra's grammar, with the names in it quoted."""
    is_reference = value.startswith("${") and value.endswith("}") and value[2:-1] in CONFIG_KEYS
    if value == "null" or is_reference:
        return value
    if key in (STRING_KEYS | LIST_KEYS) - INTERPOLATED_KEYS:
        value = escape_interpolation(value)
    if is_sweep and value.startswith("choice("):
        return value
    if key == "features.pairs":
        return _INNERMOST_LIST_PATTERN.sub(_translate_pair, escape_interpolation(value))
    if key in MAPPING_KEYS:
        return _INNERMOST_MAPPING_PATTERN.sub(_translate_mapping, escape_interpolation(value))
    if key in STRING_KEYS:
        return _translate_string(key, value, is_sweep)
    if key in LIST_KEYS:
        return _translate_list(value, is_sweep)
    return value


def _translate_string(key: str, value: str, is_sweep: bool) -> str:
    quoted_value = _quote_items(value) if is_sweep and "," in value else _ensure_quoted(value)
    if key == "split.group" and not value.startswith(("'", '"')):
        # false and null are keywords here. They name a column only if the user quoted them.
        return re.sub(r"(?i)(?<![^,])'(false|null)'(?![^,])", r"\1", quoted_value)
    return quoted_value


def _translate_list(value: str, is_sweep: bool) -> str:
    """Translate `[a,b]`, or `a,b`, which is one list in a single run and two trials in a sweep."""
    if not (value.startswith("[") and value.endswith("]")):
        return _quote_items(value) if is_sweep else f"[{_quote_items(value)}]"
    content = value[1:-1]
    list_contents = re.split(r"\]\s*,\s*\[", content) if is_sweep else [content]
    return ",".join(f"[{_quote_items(items)}]" for items in list_contents)


def _translate_pair(match: re.Match[str]) -> str:
    return f"[{_quote_items(match[1])}]"


def _translate_mapping(match: re.Match[str]) -> str:
    """Return a mapping as a list of [key,value] lists, since Hydra's dict keys cannot be quoted."""
    items = [
        f"[{_ensure_quoted(key)},{_ensure_quoted(value)}]"
        for key, value in _MAPPING_ENTRY_PATTERN.findall(match[1])
        if key or value
    ]
    return f"[{','.join(items)}]"


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _ensure_quoted(value: str) -> str:
    """Quote `value`, unless it is already quoted or is null."""
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value if is_quoted or value == "null" else _quote(value)


def _quote_items(text: str) -> str:
    """Quote each comma-separated item of `text`. An item with a comma must already be quoted."""
    quote_character = "'" if re.search(r"(^|,)\s*'", text) else '"'
    items = next(csv.reader([text], quotechar=quote_character, skipinitialspace=True), [])
    return ",".join(_quote(item.strip()) for item in items)
