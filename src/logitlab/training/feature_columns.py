"""Validate the columns that the `features` settings name, and resolve them against the table."""

from collections.abc import Iterable

import numpy as np

from logitlab.config.schema import Config
from logitlab.data.factorization import FactorizedColumn
from logitlab.data.labels import match_classes
from logitlab.data.table import Table
from logitlab.errors import UserError, format_list, format_suggestion
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import find_columns


def resolve_feature_columns(config: Config, table: Table) -> Config:
    """Return `config` with the columns and levels under `features` spelled as in `table`.

    Raise UserError if a setting names a column that is absent, excluded or of the wrong kind.
    """
    features = config.features
    directions = _resolve_monotonic_directions(table, features.monotone or ())
    log_names = [_resolve_column(table, "log", name) for name in features.log or ()]
    log_columns = tuple(dict.fromkeys(log_names))
    for name in directions:
        _check_numeric(table, "monotone", name)
    for name in log_columns:
        _check_numeric(table, "log", name)
    for name in log_columns:
        _check_positive(table, name)

    pairs = features.pairs
    if isinstance(pairs, tuple):  # and not a count or `auto`
        pairs = _resolve_pairs(table, pairs)
    reference_levels = tuple(
        _resolve_reference_level(config, table, name, level)
        for name, level in features.reference or ()
    )
    resolved_settings = {
        "pairs": pairs,
        "monotone": tuple(directions.items()) or None,
        "log": log_columns or None,
        "reference": reference_levels or None,
    }
    return config.model_copy(update={"features": features.model_copy(update=resolved_settings)})


def _resolve_column(table: Table, setting: str, name: str) -> str:
    """Return the table's spelling of the feature column that `features.<setting>` calls `name`."""
    column_name = find_columns([name], table.columns).get(name)
    if column_name is None:
        cause = "is the target" if name == table.target else "is not a column of the table"
        suggestion = format_suggestion(name, table.columns)
        raise UserError(f"features.{setting} names {name!r}, which {cause}.{suggestion}")
    if reason := table.columns[column_name].exclusion_reason:
        raise UserError(f"features.{setting} names {name!r}, which is left out ({reason}).")
    return column_name


def _resolve_monotonic_directions(
    table: Table, constraints: tuple[tuple[str, str], ...]
) -> dict[str, str]:
    directions = {
        _resolve_column(table, "monotone", name): direction for name, direction in constraints
    }
    if directions and len(table.classes) != 2:
        raise UserError(
            f"features.monotone needs two classes, and this table has {len(table.classes)}."
        )
    if len(directions) < len(constraints):
        raise UserError("features.monotone names a column twice.")
    return directions


def _check_numeric(table: Table, setting: str, name: str) -> None:
    kind = table.columns[name].feature.kind
    if kind is not NUMERIC:
        raise UserError(f"features.{setting} needs numbers, and {name!r} is a {kind} column.")


def _check_positive(table: Table, name: str) -> None:
    feature = table.columns[name].feature
    values = feature.encode_numeric(table.frame[name]).unclipped_values
    invalid_indices = np.flatnonzero(values <= 0)
    if len(invalid_indices):
        index = invalid_indices[0]
        raise UserError(
            f"features.log needs numbers above 0, and {name!r} has "
            f"{feature.format_value(values[index])} on data row {table.frame.index[index]}. "
            "If that is a sentinel value, name it in dataset.missing, which gives it an effect "
            "in each column."
        )


def _resolve_pairs(table: Table, pairs: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    resolved_pairs = tuple(
        (_resolve_column(table, "pairs", first), _resolve_column(table, "pairs", second))
        for first, second in pairs
    )
    for first, second in resolved_pairs:
        for name in first, second:
            kind = table.columns[name].feature.kind
            if kind.is_tokenized or kind.has_options:
                raise UserError(
                    f"features.pairs names {name!r}, and a {kind} column cannot be in an "
                    "interaction."
                )
        if first == second:
            raise UserError(f"features.pairs names {first!r} twice in one pair.")
    return resolved_pairs


def _resolve_reference_level(
    config: Config, table: Table, configured_name: str, level: str
) -> tuple[str, str]:
    """Return the table's spelling of a categorical column or the target, and of its `level`."""
    if find_columns([configured_name], table.frame.columns).get(configured_name) == table.target:
        if config.model.name == "logistic":
            raise UserError("model=logistic shows a class against all others, not against one.")
        name = table.target
        levels = [str(label) for label in table.classes]
    else:
        name = _resolve_column(table, "reference", configured_name)
        kind = table.columns[name].feature.kind
        if not kind.has_levels:
            raise UserError(
                f"features.reference needs categories, and {name!r} is a {kind} column. "
                "Name it in dataset.categorical too."
            )
        column = FactorizedColumn.from_series(table.frame[name]).merge_spelling_variants()
        levels = [value for value in column.unique_values if value]
    (level_index,) = match_classes([level], levels)
    if level_index == len(levels):
        raise UserError(
            f"features.reference: {name!r} has no level {level!r}. It has {format_list(levels)}."
        )
    return name, levels[level_index]
