"""The style, axes, ticks and SVG rendering that the report's plots share.

Each plot is a separate SVG that fits a phone's width, so that the page can stack them. Text stays
text, which the browser draws in any script.
"""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from rich.cells import cell_len

from logitlab.explain.node_labels import format_feature_value
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE, NUMERIC, TIME

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")
GRAY = "#9a9a9a"
RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.4,
}

# The layout, in inches. Matplotlib's automatic layout would double the drawing time.
FIGURE_WIDTH = 3.2
FIGURE_HEIGHT = 2.4
TOP_MARGIN = 0.08
TITLED_TOP_MARGIN = 0.26
BOTTOM_MARGIN = 0.45
RIGHT_MARGIN = 0.25
TICK_PADDING = 0.12  # the left margin is this, plus the widths of the y label and the tick labels
Y_LABEL_WIDTH = 0.2
CHARACTER_WIDTH = 0.075
UPPERCASE_EXTRA_WIDTH = 0.025

# The tick labels that fit along an axis, by datetime64 unit, from the coarsest to the finest.
MAX_DATE_TICK_COUNTS = {"Y": 4, "M": 3, "D": 2, "h": 2}
MAGNITUDE_SUFFIXES = ((1e9, "bn"), (1e6, "M"), (1e3, "k"))
MIN_ABBREVIATED_VALUE = 1e4  # a smaller tick value, such as a year, keeps all its digits


@contextmanager
def apply_plot_style() -> Iterator[None]:
    """Apply `RC_PARAMS` over Matplotlib's defaults, within the block."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(RC_PARAMS)
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        yield


def create_axes(
    height: float = FIGURE_HEIGHT, bottom_margin: float = BOTTOM_MARGIN, **properties: Any
) -> Any:
    """Create a figure and return its only axes. `render_svg` sets the side margins.

    Args:
        height: The figure's height, in inches.
        bottom_margin: The space below the axes, in inches.
        **properties: Properties of the axes. Any `title`, even "", reserves space above them.
    """
    top_margin = TITLED_TOP_MARGIN if "title" in properties else TOP_MARGIN
    bounds = (0, bottom_margin / height, 1, 1 - (bottom_margin + top_margin) / height)
    axes = Figure((FIGURE_WIDTH, height)).add_axes(bounds, **properties)
    for axis, max_interval_count in ((axes.xaxis, 5), (axes.yaxis, 6)):
        axis.set_major_locator(MaxNLocator(max_interval_count, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_format_tick))
    return axes


def _format_tick(value: float, position: object = None) -> str:
    """Format a tick value, abbreviated as in 20k or 1.5M where that is shorter."""
    full_label = format_feature_value(Feature("", NUMERIC), round(value, 12) or value, 6)
    for magnitude, suffix in MAGNITUDE_SUFFIXES:
        if abs(value) >= max(magnitude, MIN_ABBREVIATED_VALUE):
            return min(full_label, f"{value / magnitude:.9g}{suffix}", key=len)
    return full_label if abs(value) > 1e-12 else "0"


def set_datetime_ticks(axis: Any, feature: Feature) -> None:
    """Label `axis`, whose values are in days, with dates or times if `feature` is of that kind."""
    if feature.kind is DATE:
        _set_date_ticks(axis)
    elif feature.kind is TIME:
        ticks = np.arange(4) / 4
        axis.set_ticks(ticks, list(map(feature.format_value, ticks)))


def _set_date_ticks(axis: Any) -> None:
    """Set ticks at the coarsest unit that has at least two boundaries within the axis's limits.

    Matplotlib's own date ticks fail near 9999-12-31, which tables use as a sentinel for "never".
    """
    limits = (axis.get_view_interval() * 24).astype("datetime64[h]")
    for unit in MAX_DATE_TICK_COUNTS:
        dtype = f"datetime64[{unit}]"
        first, last = limits.astype(dtype).astype(int)
        dates = np.arange(first + 1, last + 1).astype(dtype)
        if len(dates) > 1:
            break
    stride = max(1, math.ceil(len(dates) / MAX_DATE_TICK_COUNTS[unit]))
    dates = dates[::stride]
    minutes_suffix = ":00" if unit == "h" else ""
    labels = [str(date).replace("T", " ") + minutes_suffix for date in dates]
    axis.set_ticks(dates.astype("datetime64[h]").astype(int) / 24, labels)


def _estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in inches."""
    uppercase_count = sum(map(str.isupper, text))
    return CHARACTER_WIDTH * cell_len(text) + UPPERCASE_EXTRA_WIDTH * uppercase_count


def render_svg(axes: Any, alt_text: str) -> Markup:
    """Fit the side margins to the labels, and return an `<svg>` element labeled with `alt_text`."""
    tick_labels = axes.yaxis.get_major_formatter().format_ticks(axes.get_yticks())
    tick_label_width = max(map(_estimate_text_width, tick_labels))
    y_label_width = Y_LABEL_WIDTH if axes.get_ylabel() else 0
    left = (TICK_PADDING + y_label_width + tick_label_width) / FIGURE_WIDTH
    width = 1 - left - RIGHT_MARGIN / FIGURE_WIDTH
    bounds = axes.get_position()
    axes.set_position((left, bounds.y0, width, bounds.height))

    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(buffer, format="svg", metadata=empty_metadata)
    opening_tag = Markup('<svg role="img" aria-label="{}"').format(alt_text)
    return opening_tag + Markup(buffer.getvalue().partition("<svg")[2])


def assign_class_colors(class_indices: list[int]) -> dict[int, str]:
    """Map the first `len(COLORS)` of `class_indices` to a color each."""
    return dict(zip(class_indices, COLORS, strict=False))
