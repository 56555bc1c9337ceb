"""Add the number of days between two date columns as a feature."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd

from logitlab.data.column_summary import summarize_column
from logitlab.data.table import Table
from logitlab.runtime.feature import Feature, compute_interval
from logitlab.runtime.kinds import DATE, NUMERIC
from logitlab.runtime.normalization import find_columns, normalize_column_name

MAX_DATE_COLUMN_COUNT = 12  # bounds the number of column pairs that are compared
MAX_INTERVAL_COUNT = 6  # all pairs of four date columns
MAX_SAMPLE_ROW_COUNT = 5000  # the rows on which the intervals are ranked
# An interval that correlates with a numeric column more strongly than this is redundant.
MAX_CORRELATION = 0.999


def add_date_intervals(table: Table, row_indices: np.ndarray) -> Table:
    """Return `table` with the date intervals of lowest standard deviation on `row_indices`.

    No label is used, so each fold's fit decides whether an interval matters.
    """
    dates = [feature for feature in table.features if feature.kind is DATE]
    dates.sort(key=lambda feature: normalize_column_name(feature.name))
    if len(dates) < 2:
        return table
    stride = 1 + len(row_indices) // MAX_SAMPLE_ROW_COUNT
    sample = table.frame.iloc[row_indices[::stride]]
    numeric_features = [feature for feature in table.features if feature.kind is NUMERIC]
    numeric_frame = pd.DataFrame(
        {feature.name: feature.parse_values(sample[feature.name]) for feature in numeric_features}
    )

    intervals = []
    for first, second in itertools.combinations(dates[:MAX_DATE_COLUMN_COUNT], 2):
        days = pd.Series(compute_interval(first, second, sample[first.name], sample[second.name]))
        is_constant = days.round(6).nunique() < 2
        if is_constant or _is_redundant(days, numeric_frame):
            continue
        start, end = (first, second) if days.median() >= 0 else (second, first)
        intervals.append((days.std(), start, end))
    intervals.sort(key=lambda interval: interval[0])
    for _, start, end in intervals[:MAX_INTERVAL_COUNT]:
        table = _add_interval(table, start, end)
    return table


def _is_redundant(days: pd.Series, numeric_frame: pd.DataFrame) -> bool:
    """Return whether `days` is collinear with a column of `numeric_frame`."""
    if len(numeric_frame):
        is_varying = numeric_frame[days.notna()].nunique() > 1
        numeric_frame = numeric_frame.loc[:, is_varying]
    with np.errstate(all="ignore"):
        correlations = numeric_frame.corrwith(days)
        return bool((correlations.abs() > MAX_CORRELATION).any())


def _add_interval(table: Table, start: Feature, end: Feature) -> Table:
    name = f"days from {start.name} to {end.name}"
    if find_columns([name], table.frame.columns):
        return table
    feature = Feature(name, NUMERIC, interval_columns=(start.name, end.name))
    days = compute_interval(start, end, table.frame[start.name], table.frame[end.name])
    values = pd.Series(days, table.frame.index, name=name)
    summary = summarize_column(values, feature, feature.parse_candidates(values))
    return replace(
        table,
        frame=table.frame.assign(**{name: values}),
        raw_frame=table.raw_frame.assign(**{name: values}),
        columns=table.columns | {name: replace(summary, exclusion_reason=None, notes=())},
        # If the interval predicts the target perfectly, excluding it would hide the leak.
        force_included=[*table.force_included, name],
        notes=[*table.notes, f"Added a feature: {name}."],
    )
