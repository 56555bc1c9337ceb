"""Plot the shape functions of the most important features, in one card for each feature."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from logitlab.errors import format_list
from logitlab.explain.importance import FeatureImportance
from logitlab.explain.node_labels import format_axis_title, format_knot_label
from logitlab.explain.shape_functions import ShapeCurve, ShapeFunction
from logitlab.report.formatting import truncate_distinct_labels, truncate_text
from logitlab.report.plotting import GRAY, create_axes, render_svg, set_datetime_ticks
from logitlab.report.verdict import describe_effect
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.grids import Axis
from logitlab.runtime.model import Model

MAX_MARKED_POINT_COUNT = 12  # a curve with more points is drawn without markers
MAX_LISTED_INTERACTION_COUNT = 3  # in a card's description
MAX_LEVEL_NAME_WIDTH = 60  # characters
MAX_AXIS_TITLE_WIDTH = 34  # characters
PLOT_HEIGHT_INCHES = 2
QUARTER_START_DAYS = (0, 90, 181, 273)  # 1 January, April, July and October, as days into the year


class LevelPoint(NamedTuple):
    """A level's log-odds contribution to one class, and its position along the chart's track."""

    color: str
    contribution: float
    position_percent: float


class LevelMarker(NamedTuple):
    """One row of a level chart, with a point for each plotted class."""

    name: str
    row_fraction: float
    points: list[LevelPoint]


class EffectCard(NamedTuple):
    """One feature's shape function: plots of its curves, and a chart of its discrete levels.

    Attributes:
        zero_percent: The position of a zero contribution along the level chart's tracks.
        logit_range: The contributions at the two ends of those tracks.
        omitted_level_count: The levels that have no marker.
    """

    name: str
    description: str
    plots: list[Markup]
    markers: list[LevelMarker]
    zero_percent: float
    logit_range: tuple[float, float]
    omitted_level_count: int


def build_effect_cards(
    importance: FeatureImportance, class_colors: Mapping[int, str]
) -> Iterator[EffectCard]:
    """Yield a card for each shape function. `class_colors` selects the classes, by index."""
    model = importance.model
    for name, shape in importance.shape_functions.items():
        description = describe_effect(model, shape)
        plots = [_plot_curve(shape, curve, class_colors, description) for curve in shape.curves]
        interacting_features = _list_interacting_features(model, name)
        if description and interacting_features:
            feature_list = format_list(interacting_features, MAX_LISTED_INTERACTION_COUNT)
            description += f" Interacts with {feature_list}."
        low, high = _compute_logit_range(shape, list(class_colors))
        yield EffectCard(
            name=name,
            description=description,
            plots=plots,
            markers=_build_level_markers(shape, class_colors, low, high),
            zero_percent=-100 * low / (high - low),
            logit_range=(low, high),
            omitted_level_count=shape.omitted_level_count,
        )


def _list_interacting_features(model: Model, name: str) -> list[str]:
    names = []
    for interaction in model.interactions:
        if name in interaction:
            names += [other_name for other_name in interaction if other_name != name]
    return names


def _compute_logit_range(shape: ShapeFunction, class_indices: list[int]) -> tuple[float, float]:
    """Return a nonempty range that covers 0, the levels and the curves, so they share a scale."""
    level_values = np.array([level.contributions[class_indices] for level in shape.levels])
    curve_values = [curve.contributions[class_indices].ravel() for curve in shape.curves]
    contributions = np.concatenate([level_values.ravel(), *curve_values])
    return contributions.min(initial=0), contributions.max(initial=1e-9)


def _build_level_markers(
    shape: ShapeFunction, class_colors: Mapping[int, str], low: float, high: float
) -> list[LevelMarker]:
    """Position the levels between `low` and `high`. For one class, sort them by contribution."""
    names = truncate_distinct_labels((level.name for level in shape.levels), MAX_LEVEL_NAME_WIDTH)
    markers = []
    for name, level in zip(names, shape.levels, strict=True):
        points = []
        for class_index, color in class_colors.items():
            contribution = level.contributions[class_index]
            position_percent = 100 * (contribution - low) / (high - low)
            points.append(LevelPoint(color, contribution, position_percent))
        markers.append(LevelMarker(name, level.row_fraction, points))
    if len(class_colors) == 1:
        markers.sort(key=lambda marker: -marker.points[0].contribution)
    return markers


def _plot_curve(
    shape: ShapeFunction, curve: ShapeCurve, class_colors: Mapping[int, str], description: str
) -> Markup:
    axis = curve.axis
    title = format_axis_title(axis)
    axes = create_axes(
        height=PLOT_HEIGHT_INCHES,
        xlabel=truncate_text(title, MAX_AXIS_TITLE_WIDTH),
        ylabel="log-odds contribution",
    )
    axes.axhline(0, color=GRAY, linestyle=":")
    line_style = ".-" if len(axis.knots) <= MAX_MARKED_POINT_COUNT else "-"
    for class_index, color in class_colors.items():
        contributions = curve.contributions[class_index]
        axes.plot(axis.knots, contributions, line_style, color=color, markersize=4)
    if axis.cycle:
        ticks = _compute_cycle_ticks(axis, axis.cycle)
        axes.set_xticks(ticks, [format_knot_label(axis, shape.feature, tick, 3) for tick in ticks])
    else:
        set_datetime_ticks(axes.xaxis, shape.feature)
    return render_svg(axes, f"Shape function: the log-odds contribution of {title}. {description}")


def _compute_cycle_ticks(axis: Axis, cycle: str) -> np.ndarray:
    """Return tick positions in days: each day of a week, or each quarter of another cycle."""
    if cycle == "week":
        return axis.knots[0] + np.arange(7)
    if cycle == "year":
        return np.array(QUARTER_START_DAYS)
    return np.arange(4) / 4 * CYCLE_PERIODS[cycle]
