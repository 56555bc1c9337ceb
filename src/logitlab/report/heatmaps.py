"""Render each pairwise interaction's log-odds contribution as a heatmap, one for each class.

A model may have hundreds of heatmaps, so each is only a small PNG. The template draws its labels.

Along an axis, the knots are evenly spaced, which spreads the rows evenly too. Each discrete node
(a level, a sentinel value or the missing values) then gets a band of pixels.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import matplotlib as mpl
import numpy as np
from matplotlib.image import imsave

from logitlab.explain.contributions import to_class_logits
from logitlab.explain.importance import FeatureImportance
from logitlab.explain.node_labels import (
    format_axis_title,
    format_knot_label,
    get_discrete_node_labels,
)
from logitlab.report.formatting import truncate_distinct_labels, truncate_text
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis, Grid, InterpolationIndex, interpolate_grid
from logitlab.runtime.model import Model

IMAGE_SIZE_PIXELS = 96  # the maximum length of a side
NUMERIC_AXIS_BAND_PIXELS = IMAGE_SIZE_PIXELS // 8  # the width of a band that follows the knots
MAX_NUMERIC_AXIS_BAND_COUNT = 3  # leaves most of a numeric axis to its knots
MAX_LEVEL_COUNT = 12  # the bands of a categorical axis
MAX_CLASS_COUNT = 8  # the heatmaps of one interaction
TICK_COUNT = 5  # along the knots of a numeric axis
MAX_BANDED_KNOT_COUNT = 7  # with no more knots than this, each gets a band and a tick

# Label widths, in characters.
MAX_AXIS_TITLE_WIDTH = 21
MAX_BAND_LABEL_WIDTH = 14
MAX_SHORT_LABEL_LENGTH = 5  # a longer label needs a larger margin below the x axis

COLOR_LIMIT_QUANTILE = 0.99  # of the rows' absolute contributions; colors saturate beyond it
COLOR_STEP_COUNT = 7  # on each side of 0
PALETTE = mpl.colormaps["RdBu_r"](np.linspace(0.05, 0.95, 2 * COLOR_STEP_COUNT + 1), bytes=True)
PALETTE[COLOR_STEP_COUNT] = 250  # a contribution of 0 is almost white
EMPTY_CELL_COLOR = (225, 225, 225, 255)  # RGBA, where the sample has no rows


@dataclass(frozen=True)
class HeatmapAxis:
    """The layout of one side of a heatmap.

    Attributes:
        ticks: Each tick's position, as a fraction of the axis's length, and its label.
        pixel_coordinates: Each pixel's node index, plus its fraction of the way to the next node.
    """

    title: str
    ticks: list[tuple[float, str]]
    pixel_coordinates: np.ndarray
    has_long_labels: bool


@dataclass(frozen=True)
class Heatmap:
    """The heatmaps of one interaction.

    Attributes:
        images: A PNG data URI for each plotted class, by class name.
        color_limit: The absolute contribution at each end of the color scale.
    """

    name: str
    importance: float
    x_axis: HeatmapAxis
    y_axis: HeatmapAxis
    images: dict[str, str]
    color_limit: float


def build_heatmaps(importance: FeatureImportance) -> list[Heatmap]:
    """Build the heatmaps of the model's interactions, in descending order of importance."""
    model = importance.model
    frame = importance.sample.frame
    features = {feature.name: feature for feature in model.features}

    @cache
    def locate_rows(axis: Axis) -> InterpolationIndex:
        return axis.locate_rows(features[axis.column].encode(frame[axis.column], {}))

    heatmaps = []
    for key, effect_importance in zip(importance.effect_keys, importance.importances, strict=True):
        for grid in model.effect_groups[key]:
            if isinstance(grid, Grid) and len(grid.axes) > 1:
                row_locations = [locate_rows(axis) for axis in grid.axes]
                heatmaps.append(_build_heatmap(model, grid, row_locations, effect_importance))
    return heatmaps


def _build_heatmap(
    model: Model, grid: Grid, row_locations: Sequence[InterpolationIndex], importance: float
) -> Heatmap:
    """Render `grid`. `row_locations` locates the sampled rows along each of its two axes."""
    node_values = to_class_logits(model, grid.node_values)  # (class_count, x nodes, y nodes)
    magnitudes = np.abs(interpolate_grid(node_values, *row_locations))  # (class_count, row_count)
    nearest_nodes = [_find_nearest_nodes(location) for location in row_locations]
    has_rows = _mark_occupied_nodes(grid, nearest_nodes)

    features = {feature.name: feature for feature in model.features}
    row_magnitudes = magnitudes.sum(axis=0) + 1e-12  # positive, so every occupied node counts
    heatmap_axes = []
    for axis, nodes in zip(grid.axes, nearest_nodes, strict=True):
        node_importances = np.bincount(nodes, row_magnitudes, axis.node_count)
        heatmap_axes.append(_build_heatmap_axis(features[axis.column], axis, node_importances))
    x_axis, y_axis = heatmap_axes
    if x_axis.has_long_labels and not y_axis.has_long_labels:  # they read better on the y axis
        x_axis, y_axis = y_axis, x_axis
        node_values = node_values.swapaxes(1, 2)
        has_rows = has_rows.T

    x_coordinates, y_coordinates = np.meshgrid(x_axis.pixel_coordinates, y_axis.pixel_coordinates)
    color_limit = float(np.quantile(magnitudes.max(axis=0), COLOR_LIMIT_QUANTILE)) or 1
    color_steps = _compute_color_steps(node_values, x_coordinates, y_coordinates, color_limit)
    is_empty = ~has_rows[np.rint(x_coordinates).astype(int), np.rint(y_coordinates).astype(int)]
    images = {
        str(model.classes[class_index]): _encode_png(color_steps[class_index], is_empty)
        for class_index in _select_class_indices(model, magnitudes)
    }
    name = model.effect_group_names[grid.columns]
    return Heatmap(name, importance, x_axis, y_axis, images, color_limit)


def _find_nearest_nodes(location: InterpolationIndex) -> np.ndarray:
    node_indices, fractions = location
    if fractions is None:
        return node_indices
    return np.where(fractions > 0.5, node_indices + 1, node_indices)


def _mark_occupied_nodes(grid: Grid, nearest_nodes: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the nodes that are nearest to some row, or of all if an axis is linear."""
    has_linear_axis = any(axis.is_linear for axis in grid.axes)
    has_rows = np.full(grid.node_values.shape[1:], has_linear_axis)
    has_rows[tuple(nearest_nodes)] = True
    return has_rows


def _select_class_indices(model: Model, magnitudes: np.ndarray) -> list[int]:
    """Select the positive class, or the classes with the largest mean absolute contribution."""
    if len(magnitudes) <= 2:
        return [model.positive_index]
    class_order = np.argsort(-magnitudes.mean(axis=1), kind="stable")
    return sorted(class_order[:MAX_CLASS_COUNT].tolist())


def _compute_color_steps(
    node_values: np.ndarray,
    x_coordinates: np.ndarray,
    y_coordinates: np.ndarray,
    color_limit: float,
) -> np.ndarray:
    """Quantize the contribution at each pixel.

    Args:
        node_values: The contributions at the nodes, `(class_count, x_node_count, y_node_count)`.
        x_coordinates: Each pixel's fractional node index along x, `(height, width)`.
        y_coordinates: The same along y.
        color_limit: The absolute contribution that maps to the last step.

    Returns:
        Integers in `[-COLOR_STEP_COUNT, COLOR_STEP_COUNT]`, `(class_count, height, width)`.
    """
    pixel_locations = [
        InterpolationIndex(coordinates.astype(np.intp), coordinates % 1)
        for coordinates in (x_coordinates.ravel(), y_coordinates.ravel())
    ]
    contributions = interpolate_grid(node_values, *pixel_locations)
    color_steps = np.rint(np.clip(contributions / color_limit, -1, 1) * COLOR_STEP_COUNT)
    return color_steps.astype(int).reshape(-1, *x_coordinates.shape)


def _encode_png(color_steps: np.ndarray, is_empty: np.ndarray) -> str:
    """Return the data URI of the image, with row 0 at the bottom."""
    pixels = PALETTE[COLOR_STEP_COUNT + color_steps]
    pixels[is_empty] = EMPTY_CELL_COLOR
    buffer = io.BytesIO()
    imsave(buffer, pixels, origin="lower", format="png", metadata={"Software": ""})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _build_heatmap_axis(feature: Feature, axis: Axis, node_importances: np.ndarray) -> HeatmapAxis:
    """Lay out the knots of `axis`, then a band for each of its most important discrete nodes."""
    knot_count = len(axis.knots)
    max_band_count = MAX_NUMERIC_AXIS_BAND_COUNT if knot_count else MAX_LEVEL_COUNT
    band_nodes = _select_top_nodes(node_importances[knot_count:], max_band_count)
    if knot_count > 1:
        band_width = NUMERIC_AXIS_BAND_PIXELS
        knot_pixel_count = IMAGE_SIZE_PIXELS - band_width * len(band_nodes)
    else:
        band_width = IMAGE_SIZE_PIXELS // (len(band_nodes) + knot_count)
        knot_pixel_count = band_width * knot_count

    knot_coordinates, knot_ticks = _compute_knot_layout(axis, knot_pixel_count)
    ticks = [(pixel, _format_tick_label(feature, axis, knot)) for pixel, knot in knot_ticks]
    node_labels = get_discrete_node_labels(axis, feature)
    band_names = [node_labels[node] for node in band_nodes]
    for index, label in enumerate(truncate_distinct_labels(band_names, MAX_BAND_LABEL_WIDTH)):
        ticks.append((knot_pixel_count + band_width * (index + 0.5), label))

    band_coordinates = np.repeat(knot_count + band_nodes, band_width)
    pixel_coordinates = np.r_[knot_coordinates, band_coordinates]
    return HeatmapAxis(
        title=truncate_text(format_axis_title(axis), MAX_AXIS_TITLE_WIDTH),
        ticks=[(float(pixel) / len(pixel_coordinates), label) for pixel, label in ticks],
        pixel_coordinates=pixel_coordinates,
        has_long_labels=max(len(label) for _, label in ticks) > MAX_SHORT_LABEL_LENGTH,
    )


def _select_top_nodes(node_importances: np.ndarray, max_count: int) -> np.ndarray:
    """Return the sorted indices of the `max_count` largest positive `node_importances`."""
    nodes = np.argsort(-node_importances, kind="stable")[:max_count]
    return np.sort(nodes[node_importances[nodes] > 0])


def _compute_knot_layout(
    axis: Axis, pixel_count: int
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Spread the knots of `axis` evenly over `pixel_count` pixels.

    Returns:
        Each pixel's fractional node index, and each tick's pixel position and knot value.
    """
    knot_count = len(axis.knots)
    pixel_centers = (np.arange(pixel_count) + 0.5) / max(pixel_count, 1)
    if knot_count <= MAX_BANDED_KNOT_COUNT and not axis.is_linear:
        ticks = [
            ((index + 0.5) / knot_count * pixel_count, knot)
            for index, knot in enumerate(axis.knots)
        ]
        return np.floor(pixel_centers * knot_count), ticks
    tick_nodes = np.linspace(0, knot_count - 1, TICK_COUNT)
    if not axis.is_linear:
        tick_nodes = tick_nodes.round()
    tick_pixels = tick_nodes / (knot_count - 1) * pixel_count
    tick_values = np.interp(tick_nodes, np.arange(knot_count), axis.knots)
    return pixel_centers * (knot_count - 1), list(zip(tick_pixels, tick_values, strict=True))


def _format_tick_label(feature: Feature, axis: Axis, knot: float) -> str:
    value = float(f"{np.exp(knot):.3g}") if feature.uses_log else knot
    digit_count = 6 if abs(value) >= 1000 else 3  # 3 digits would give scientific notation
    return format_knot_label(axis, feature, value, digit_count)
