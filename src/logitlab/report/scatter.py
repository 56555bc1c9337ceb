"""Scatter plots of sampled training rows for pairs of the most important features, by class."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup

from logitlab.data.table import Table
from logitlab.explain.importance import FeatureImportance
from logitlab.report.formatting import DEFAULT_LABEL_WIDTH, truncate_distinct_labels, truncate_text
from logitlab.report.plotting import (
    BOTTOM_MARGIN,
    FIGURE_HEIGHT,
    GRAY,
    create_axes,
    render_svg,
    set_datetime_ticks,
)
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL

MAX_POINT_COUNT = 500  # bounds the size of the SVG
MAX_FEATURE_COUNT = 4  # gives 6 plots
MAX_LEVEL_COUNT = 4  # less frequent levels share one tick
MAX_TICK_LABEL_WIDTH = 14  # characters
MAX_HORIZONTAL_LABEL_COUNT = 2  # more level names along the x axis are rotated
ROTATED_LABEL_MARGIN = 0.5  # inches, added below the axes

# Jitter keeps equal values from overplotting. It is a fraction of the distance between values.
LEVEL_JITTER = 0.25
NUMERIC_JITTER = 0.2
MAX_JITTERED_VALUE_COUNT = 20  # a numeric feature with more distinct values gets no jitter

POINT_STYLE = {"alpha": 0.6, "markersize": 6, "markeredgewidth": 0}


class _ScatterAxis(NamedTuple):
    """Each row's coordinate along one feature. Only a categorical feature has `tick_labels`."""

    feature: Feature
    title: str
    coordinates: np.ndarray
    tick_labels: list[str]


class _PointGroup(NamedTuple):
    """The rows that are drawn in one color."""

    row_mask: np.ndarray
    color: str


def plot_feature_scatter(
    table: Table, importance: FeatureImportance, class_colors: Mapping[int, str]
) -> Iterator[Markup]:
    """Yield a plot for each pair of the most important features that are not text."""
    row_index = importance.sample.frame.index[:MAX_POINT_COUNT]
    frame = table.frame.loc[row_index]
    labels = table.labels[table.frame.index.get_indexer(row_index)]
    point_groups = _group_points(labels, class_colors)

    features = _select_features(table, importance)
    titles = truncate_distinct_labels((feature.name for feature in features), DEFAULT_LABEL_WIDTH)
    rng = np.random.default_rng(0)
    scatter_axes = []
    for feature, title in zip(features, titles, strict=True):
        build_axis = _build_level_axis if feature.kind.has_levels else _build_numeric_axis
        scatter_axes.append(build_axis(feature, title, frame[feature.name], rng))

    for axis_pair in itertools.combinations(scatter_axes, 2):
        # Level names read best on the y axis.
        x_axis, y_axis = sorted(axis_pair, key=lambda axis: len(axis.tick_labels))
        alt_text = (
            f"Scatter plot of {len(row_index)} rows by {x_axis.title} and {y_axis.title}, "
            f"colored by {truncate_text(table.target)}."
        )
        yield render_svg(_plot_points(x_axis, y_axis, point_groups), alt_text)


def _select_features(table: Table, importance: FeatureImportance) -> list[Feature]:
    """Select the most important features that are not text. Pair a single one with the target."""
    features_by_name = {feature.name: feature for feature in importance.model.features}
    ranked_names = dict.fromkeys(itertools.chain.from_iterable(importance.effect_keys))
    ranked_features = [features_by_name[name] for name in ranked_names]
    features = [feature for feature in ranked_features if not feature.tokens][:MAX_FEATURE_COUNT]
    if len(features) == 1:
        features.append(Feature(table.target, CATEGORICAL, levels=list(table.class_counts)))
    return features


def _group_points(labels: np.ndarray, class_colors: Mapping[int, str]) -> list[_PointGroup]:
    """Group the rows by color, the largest group first so that it does not cover the others."""
    groups = [_PointGroup(~np.isin(labels, list(class_colors)), GRAY)]
    groups += [_PointGroup(labels == index, color) for index, color in class_colors.items()]
    nonempty_groups = [group for group in groups if group.row_mask.any()]
    return sorted(nonempty_groups, key=lambda group: -group.row_mask.sum())


def _build_level_axis(
    feature: Feature, title: str, raw_values: pd.Series, rng: np.random.Generator
) -> _ScatterAxis:
    codes = feature.encode_levels(raw_values)
    frequent_codes = np.sort(pd.Series(codes).value_counts().index[:MAX_LEVEL_COUNT])
    is_frequent = np.isin(codes, frequent_codes)
    tick_indices = np.where(
        is_frequent, np.searchsorted(frequent_codes, codes), len(frequent_codes)
    )
    tick_labels = [feature.level_names[code] for code in frequent_codes]
    if not is_frequent.all():
        tick_labels.append("(rest)")
    jitter = rng.uniform(-LEVEL_JITTER, LEVEL_JITTER, len(codes))
    return _ScatterAxis(feature, title, tick_indices + jitter, tick_labels)


def _build_numeric_axis(
    feature: Feature, title: str, raw_values: pd.Series, rng: np.random.Generator
) -> _ScatterAxis:
    encoding = replace(feature, uses_log=False).encode_numeric(raw_values)
    values = encoding.term_values[0] if feature.kind.has_trend else encoding.unclipped_values
    distinct_values = np.unique(values[~np.isnan(values)])
    if 1 < len(distinct_values) <= MAX_JITTERED_VALUE_COUNT:
        min_spacing = np.diff(distinct_values).min()
        values = values + min_spacing * rng.uniform(-NUMERIC_JITTER, NUMERIC_JITTER, len(values))
    return _ScatterAxis(feature, title, values, [])


def _plot_points(
    x_axis: _ScatterAxis, y_axis: _ScatterAxis, point_groups: Sequence[_PointGroup]
) -> Any:
    """Draw one scatter plot, and return its Matplotlib axes."""
    should_rotate = len(x_axis.tick_labels) > MAX_HORIZONTAL_LABEL_COUNT
    extra_margin = ROTATED_LABEL_MARGIN if should_rotate else 0
    axes = create_axes(
        height=FIGURE_HEIGHT + extra_margin,
        bottom_margin=BOTTOM_MARGIN + extra_margin,
        xlabel=x_axis.title,
        ylabel=y_axis.title,
    )
    for row_mask, color in point_groups:
        x_values = x_axis.coordinates[row_mask]
        y_values = y_axis.coordinates[row_mask]
        axes.plot(x_values, y_values, ".", color=color, **POINT_STYLE)
    x_label_style = {"rotation": 40, "ha": "right"} if should_rotate else {}
    _set_ticks(axes.xaxis, x_axis, x_label_style)
    _set_ticks(axes.yaxis, y_axis, {})
    return axes


def _set_ticks(axis: Any, scatter_axis: _ScatterAxis, label_style: Mapping[str, object]) -> None:
    if scatter_axis.tick_labels:
        labels = truncate_distinct_labels(scatter_axis.tick_labels, MAX_TICK_LABEL_WIDTH)
        axis.set_ticks(range(len(labels)), labels, size=8, **label_style)
    else:
        set_datetime_ticks(axis, scatter_axis.feature)
