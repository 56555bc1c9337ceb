"""Resolve the column names in the dataset settings against a table's header."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pandas as pd

from logitlab.config.schema import DatasetSettings
from logitlab.errors import UserError, format_list, format_suggestion
from logitlab.io.source import RawTable
from logitlab.runtime.kinds import CATEGORICAL, KINDS_BY_NAME, TEXT, ColumnKind
from logitlab.runtime.normalization import find_columns

REASON_DROPPED = "in dataset.drop"
REASON_NOT_IN_FEATURES = "not in dataset.features"
REASON_IGNORED = "ignored in dataset.types"

# A column is suggested as the target if its first rows have at most this many distinct values.
_MAX_SUGGESTED_CLASS_COUNT = 30
_SUGGESTION_ROW_COUNT = 5000
_TARGET_NAME_REGEX = re.compile("(?i)class|label|target|^y$|outcome")


class ColumnSettings(NamedTuple):
    """The per-column settings, with every column name spelled as in the header.

    Attributes:
        roles: The column for each config key that assigns a role, such as `split.time`.
        force_included: Columns that are exempt from automatic exclusion.
        kinds: The kinds set by `dataset.categorical`, `dataset.text` and `dataset.types`.
        declared_columns: The columns in `dataset.types`.
        exclusion_reasons: The reason for each column that the settings exclude.
    """

    target: str
    roles: dict[str, str]
    force_included: list[str]
    kinds: dict[str, ColumnKind]
    declared_columns: list[str]
    exclusion_reasons: dict[str, str]


def resolve_column_settings(
    raw_table: RawTable, dataset: DatasetSettings, roles: dict[str, str]
) -> ColumnSettings:
    """Match the column names in `dataset` and `roles` to the header of `raw_table`.

    Raises:
        UserError: If a name matches no column, or if two settings conflict.
    """
    header = list(raw_table.frame.columns)
    target = _resolve_target(raw_table.frame, dataset.target)
    roles = {key: _resolve_names(header, [name], key)[0] for key, name in roles.items()}
    features = _resolve_names(header, dataset.features or (), "dataset.features")
    keep = _resolve_names(header, dataset.keep or (), "dataset.keep")
    drop = _resolve_names(header, dataset.drop or (), "dataset.drop")
    categorical = _resolve_names(header, dataset.categorical or (), "dataset.categorical")
    text = _resolve_names(header, dataset.text or (), "dataset.text")
    types = _resolve_types(header, dict(dataset.types or ()))

    ignored = [name for name, kind in types.items() if kind == "ignored"]
    declared_kinds = {
        name: KINDS_BY_NAME[kind] for name, kind in types.items() if name not in ignored
    }
    non_categorical = [name for name in types if declared_kinds.get(name) is not CATEGORICAL]
    non_text = [name for name in types if declared_kinds.get(name) is not TEXT]

    _reject_target(target, features, "dataset.features")
    _reject_target(target, keep, "dataset.keep")
    _reject_target(target, text, "dataset.text")
    _reject_target(target, non_categorical, "dataset.types")
    for key, name in roles.items():
        _reject_target(target, [name], key)
    _reject_overlap(keep, drop, "dataset.keep and dataset.drop")
    _reject_overlap(keep, ignored, "dataset.keep and dataset.types")
    _reject_overlap(text, categorical, "dataset.text and dataset.categorical")
    _reject_overlap(non_categorical, categorical, "dataset.types and dataset.categorical")
    _reject_overlap(non_text, text, "dataset.types and dataset.text")

    # A later reason overrides an earlier one.
    included = features + keep
    reasons = {} if dataset.features is None else dict.fromkeys(header, REASON_NOT_IN_FEATURES)
    reasons |= {name: f"it is {key}" for key, name in roles.items()}
    reasons = {name: reason for name, reason in reasons.items() if name not in included}
    reasons |= dict.fromkeys(_add_duplicate_columns(ignored, raw_table), REASON_IGNORED)
    reasons |= dict.fromkeys(_add_duplicate_columns(drop, raw_table), REASON_DROPPED)

    kinds = dict.fromkeys(categorical, CATEGORICAL) | dict.fromkeys(text, TEXT) | declared_kinds
    tokenized = [name for name, kind in kinds.items() if kind.is_tokenized]
    return ColumnSettings(target, roles, included + tokenized, kinds, list(types), reasons)


def _resolve_names(header: list[str], names: Sequence[str], key: str) -> list[str]:
    """Return the header's spelling of `names`, which are the value of the setting `key`."""
    matches = find_columns(names, header)
    for name in names:
        if name not in matches:
            raise UserError(
                f"{key}: the table has no column {name!r}.{format_suggestion(name, header)} "
                f"Its columns are: {format_list(header, 30)}."
            )
    return [matches[name] for name in names]


def _resolve_types(header: list[str], types: dict[str, str]) -> dict[str, str]:
    names = _resolve_names(header, list(types), "dataset.types")
    return dict(zip(names, types.values(), strict=True))


def _resolve_target(frame: pd.DataFrame, target: str | None) -> str:
    header = list(frame.columns)
    if len(header) < 2:
        raise UserError(
            "The table has one column, and needs a target and at least one feature. "
            "Separate its fields with commas, semicolons, tabs, pipes or spaces."
        )
    if target is None:
        raise UserError(
            "Set the column to predict with dataset.target=COLUMN (or first, or last). "
            f"Likely columns: {format_list(_suggest_targets(frame), 20)}."
        )
    if target in ("first", "last") and target not in header:
        return header[0 if target == "first" else -1]
    return _resolve_names(header, [target], "dataset.target")[0]


def _suggest_targets(frame: pd.DataFrame) -> list[str]:
    """Return the low-cardinality columns: names such as `label` first, then from right to left."""
    header = list(frame.columns)
    low_cardinality_names = [
        name
        for name in reversed(header)
        if 2 <= frame[name].head(_SUGGESTION_ROW_COUNT).nunique() <= _MAX_SUGGESTED_CLASS_COUNT
    ]
    names = low_cardinality_names or header
    return sorted(names, key=lambda name: not _TARGET_NAME_REGEX.search(name))


def _reject_target(target: str, names: Collection[str], key: str) -> None:
    if target in names:
        raise UserError(f"{key} names the target, {target!r}. Remove it from that setting.")


def _reject_overlap(first_names: list[str], second_names: list[str], keys: str) -> None:
    for name in first_names:
        if name in second_names:
            raise UserError(f"{keys} both name {name!r}. Remove it from one of them.")


def _add_duplicate_columns(names: list[str], raw_table: RawTable) -> list[str]:
    """Return `names` and the other columns that have one of those names in the file."""
    duplicates = [column for column, name in raw_table.duplicate_names.items() if name in names]
    return names + duplicates
