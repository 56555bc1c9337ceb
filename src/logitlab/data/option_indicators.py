"""Multi-hot encode list columns: add an indicator feature for each frequent option."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from logitlab.data.column_summary import REASON_CONSTANT, ColumnSummary
from logitlab.data.entities import count_token_entities, find_entity_ids
from logitlab.data.table import Table
from logitlab.runtime.feature import Feature, compute_indicators
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.normalization import factorize_strings, normalize_level, split_options

MAX_OPTION_COUNT = 200  # per list column, since each option is a dense column of the design
REASON_NO_OPTIONS = "a list with no frequent option"


def add_option_indicators(table: Table, row_indices: np.ndarray, min_count: int) -> Table:
    """Return `table` with a column for each option of `min_count` entities in `row_indices`."""
    list_features = [feature for feature in table.features if feature.kind.has_options]
    if not list_features:
        return table
    entity_ids = find_entity_ids(table)[0]
    if entity_ids is not None:
        entity_ids = entity_ids[row_indices]
    for feature in list_features:
        raw_values = table.frame[feature.name].iloc[row_indices]
        options = _select_options(raw_values, feature.separator, entity_ids, min_count)
        if options:
            table = _add_indicators(table, feature, options)
        else:
            table = table.exclude_columns([feature.name], REASON_NO_OPTIONS)
    return table


def _select_options(
    raw_values: pd.Series, separator: str, entity_ids: np.ndarray | None, min_count: int
) -> list[str]:
    """Return the most frequent options in their most frequent spellings, in alphabetical order."""
    codes, texts = factorize_strings(raw_values)
    row_counts = np.bincount(codes).tolist()
    # Both dictionaries are keyed by the normalized option.
    spelling_counts: dict[str, Counter[str]] = {}
    option_indices: dict[str, int] = {}
    coordinates = set()
    for text_index, (text, row_count) in enumerate(zip(texts, row_counts, strict=True)):
        for option in split_options(text, separator):
            if key := normalize_level(option):
                spelling_counts.setdefault(key, Counter())[option] += row_count
                option_index = option_indices.setdefault(key, len(option_indices))
                coordinates.add((text_index, option_index))
    if not coordinates:
        return []

    has_option = _build_boolean_matrix(coordinates, (len(texts), len(option_indices)))
    entity_counts = count_token_entities(has_option[codes], entity_ids)
    count_by_key = dict(zip(option_indices, entity_counts, strict=True))
    frequent_keys = [key for key, count in count_by_key.items() if count >= min_count]
    frequent_keys.sort(key=lambda key: (-count_by_key[key], key))
    selected_keys = sorted(frequent_keys[:MAX_OPTION_COUNT])
    return [_select_spelling(spelling_counts[key]) for key in selected_keys]


def _build_boolean_matrix(coordinates: set[tuple[int, int]], shape: tuple[int, int]) -> csr_array:
    row_indices, column_indices = np.array(list(coordinates)).T
    return csr_array((np.ones(len(coordinates), bool), (row_indices, column_indices)), shape)


def _select_spelling(row_counts: Counter[str]) -> str:
    """Return the most frequent spelling. Ties are broken by sort order."""
    return min(row_counts, key=lambda spelling: (-row_counts[spelling], spelling))


def _add_indicators(table: Table, source: Feature, options: list[str]) -> Table:
    indicators = compute_indicators(table.frame[source.name], source.separator, options)
    summaries = {}
    indicator_by_name = {}
    for option, indicator in zip(options, indicators, strict=True):
        name = f"{source.name} has {option}"
        while name in table.frame:
            name += " (option)"
        feature = Feature(name, NUMERIC, list_option=(source.name, source.separator, option))
        reason = REASON_CONSTANT if indicator.all() else None
        summaries[name] = ColumnSummary(feature, reason, f"{indicator.sum():,} rows")
        indicator_by_name[name] = indicator

    force_included = table.force_included
    if source.name in force_included:
        force_included = [*force_included, *summaries]
    indicator_frame = pd.DataFrame(indicator_by_name, table.frame.index)
    return replace(
        table,
        frame=pd.concat([table.frame, indicator_frame], axis=1),
        raw_frame=pd.concat([table.raw_frame, indicator_frame], axis=1),
        columns=table.columns | summaries,
        force_included=force_included,
    )
