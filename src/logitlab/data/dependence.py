"""Detect groups of dependent rows, so that the split can keep each group in one partition.

Rows are linked by an id column, by equal attributes (`exact_links`), or by being near-duplicates
(`near_links`). A group is identified by a hash. The hash 0 marks a row that is in no group.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from logitlab.data.column_names import is_entity_id_name
from logitlab.data.comparable_values import (
    MISSING_VALUE,
    compute_comparable_values,
    find_placeholder_rows,
    hash_rows,
)
from logitlab.data.exact_links import find_entity_key, has_integer_values
from logitlab.data.hashing import hash_keys
from logitlab.data.link_columns import LinkColumns, compute_column_values
from logitlab.data.near_links import find_neighborhood, link_near_duplicates
from logitlab.data.table import Dependence, Table
from logitlab.io.source import UNNAMED_INDEX_PREFIX
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import find_columns

REASON_ENTITY_ID = "a repeated id"

# With fewer distinct values, a column that is named like an id is a category.
MIN_NAMED_ID_CARDINALITY = 10
# The same bound if some values have no digit, as in a `subject` column of school subjects.
MIN_ALPHABETIC_ID_CARDINALITY = 50
# Detected links override a named id if they give at most this fraction of its group count.
MAX_GROUP_COUNT_RATIO = 0.8
# A category is a secondary id if it has this many levels, and this fraction of its rows is in
# levels that occur in one group only.
MIN_NESTED_LEVEL_COUNT = 20
MIN_NESTED_ROW_FRACTION = 0.95


def detect_dependence(table: Table) -> Table:
    """Return `table` with `dependence` set, and with entity ids excluded from its features."""
    named_id_columns = _find_named_id_columns(table)
    dependence = _search_links(table)
    if named_id_columns:
        id_dependence = _link_by_id(table, named_id_columns[0])
        max_group_count = MAX_GROUP_COUNT_RATIO * id_dependence.group_count
        if dependence is None or dependence.group_count > max_group_count:
            dependence = id_dependence
    if dependence is None:
        return table

    id_columns = {*named_id_columns, *_find_nested_id_columns(table, dependence)}
    if dependence.kind == "id":
        id_columns.add(dependence.columns[0])
    id_columns.difference_update(table.force_included)
    excluded_columns = [feature.name for feature in table.features if feature.name in id_columns]
    table = table.exclude_columns(excluded_columns, REASON_ENTITY_ID)
    return replace(table, dependence=dependence)


def hash_linked_rows(table: Table, links: dict[str, Any]) -> np.ndarray | None:
    """Return the group hashes of `table` under the `links` of a stored split recipe.

    Return None if `table` lacks one of the linking columns.
    """
    resolved_names = find_columns(links["columns"], [*table.index_columns, *table.columns])
    if len(resolved_names) < len(links["columns"]):
        return None
    is_recurring = LinkColumns.from_table(table).is_recurring
    return _hash_table_groups(table, list(resolved_names.values()), links["radius"], is_recurring)


def hash_groups(
    columns: Mapping[str, np.ndarray], radius: float | None, is_recurring: np.ndarray
) -> np.ndarray:
    """Return the hash of each row's group, or 0 for recurring rows and placeholder keys.

    Args:
        columns: The comparable values of the linking columns, by name.
        radius: None to link equal rows, or the distance within which to link near-duplicates. A
            group of near-duplicates takes the lowest hash of its rows.
        is_recurring: A mask of the rows that recur in the population, of shape (row_count,).
    """
    hashes = hash_rows(columns.items(), len(is_recurring))
    if radius is not None:
        group_ids = link_near_duplicates(list(columns.values()), radius, hashes)
        hashes = pd.Series(hashes).groupby(group_ids).transform("min").to_numpy()
    return np.where(is_recurring | find_placeholder_rows(hashes), 0, hashes)


def _find_named_id_columns(table: Table) -> list[str]:
    """Return the columns that are named like an entity id and repeat, by increasing cardinality.

    The data cannot distinguish a few patients from a few shops, so the name decides.
    """
    cardinalities = {}
    for name in filter(is_entity_id_name, [*table.index_columns, *table.columns]):
        feature = table.get_feature(name)
        values = compute_column_values(table, name)
        is_present = values != MISSING_VALUE
        cardinality = len(pd.unique(values[is_present]))
        if feature.is_continuous:
            is_id = feature.kind is NUMERIC and has_integer_values(values)
        elif cardinality >= MIN_ALPHABETIC_ID_CARDINALITY:
            is_id = True
        else:
            texts = table.get_column_values(name)[is_present].astype("str")
            is_id = texts.str.contains("[0-9]").all()
        if is_id and MIN_NAMED_ID_CARDINALITY <= cardinality < is_present.sum():
            cardinalities[name] = cardinality
    return sorted(cardinalities, key=lambda name: (cardinalities[name], name))


def _link_by_id(table: Table, id_column: str) -> Dependence:
    hashes = hash_keys(table.get_raw_values(id_column))
    return Dependence("id", (id_column,), np.where(find_placeholder_rows(hashes), 0, hashes))


def _search_links(table: Table) -> Dependence | None:
    """Search the values of `table` for an entity key, and failing that for near-duplicates."""
    columns = LinkColumns.from_table(table)
    key = find_entity_key(columns)
    if key is None:
        return _link_by_distance(table, columns)
    names = [columns.features[index].name for index in key.column_indices]
    if not key.is_id:
        names = _drop_redundant_index(table, names, columns.is_recurring)
        hashes = _hash_table_groups(table, names, None, columns.is_recurring)
        return Dependence("attributes", tuple(names), hashes)
    if names[0].startswith(UNNAMED_INDEX_PREFIX):
        # Row numbers that `pd.concat` repeated mean nothing in another table, so prefer columns.
        return _search_links(replace(table, index_columns={})) or _link_by_id(table, names[0])
    return _link_by_id(table, names[0])


def _link_by_distance(table: Table, columns: LinkColumns) -> Dependence | None:
    neighborhood = find_neighborhood(columns)
    if neighborhood is None:
        return None
    names = [columns.features[index].name for index in neighborhood.column_indices]
    hashes = _hash_table_groups(table, names, neighborhood.radius, columns.is_recurring)
    return Dependence("near duplicates", tuple(names), hashes, neighborhood.radius)


def _drop_redundant_index(table: Table, names: list[str], is_recurring: np.ndarray) -> list[str]:
    """Return `names` in table order, without the index levels unless they refine the groups.

    A file with the same rows has no index, and should get the same split.
    """

    def count_groups(key_names: list[str]) -> int:
        return len(pd.unique(_hash_table_groups(table, key_names, None, is_recurring)))

    column_names = [name for name in table.columns if name in names]
    index_names = [name for name in table.index_columns if name in names]
    all_names = index_names + column_names
    if index_names and count_groups(all_names) != count_groups(column_names):
        return all_names
    return column_names


def _hash_table_groups(
    table: Table, names: list[str], radius: float | None, is_recurring: np.ndarray
) -> np.ndarray:
    columns = {name: compute_column_values(table, name) for name in names}
    return hash_groups(columns, radius, is_recurring)


def _find_nested_id_columns(table: Table, dependence: Dependence) -> list[str]:
    """Return the categorical columns whose levels are nested in the groups, such as an email."""
    is_linked = dependence.group_hashes != 0
    group_hashes = pd.Series(dependence.group_hashes[is_linked])
    names = []
    for feature in table.features:
        if not feature.kind.has_levels:
            continue
        values = compute_comparable_values(feature, table.frame[feature.name])[is_linked]
        is_present = values != MISSING_VALUE
        hashes_by_level = group_hashes[is_present].groupby(values[is_present])
        level_sizes = hashes_by_level.size()
        if len(level_sizes) < MIN_NESTED_LEVEL_COUNT:
            continue
        is_nested = hashes_by_level.min() == hashes_by_level.max()
        if level_sizes[is_nested].sum() >= MIN_NESTED_ROW_FRACTION * level_sizes.sum():
            names.append(feature.name)
    return names
