"""Plot a fit's history: learning curves by step, or the regularization path by alpha."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from logitlab.config.schema import Config
from logitlab.report.plotting import COLORS, GRAY, create_axes, render_svg

MAX_POINT_COUNT = 150  # of a curve; bounds the size of the SVG
MARKER_POINT_THRESHOLD = 40  # a curve with fewer points has a marker on each
LOG_SCALE_RATIO_THRESHOLD = 5  # a larger ratio of highest to lowest loss gets a logarithmic axis
DECADE_TICK_RATIO_THRESHOLD = 100  # from this ratio, only powers of 10 have ticks
TICK_FORMATTER = FuncFormatter(lambda value, _: f"{value:g}")


def plot_learning_curves(
    history: Sequence[tuple[int, dict[str, float]]], config: Config, alpha: float
) -> Iterator[Markup]:
    """Yield plots of the loss, the accuracy and, for an interaction search, the interaction count.

    Args:
        history: Each logged step, with its metrics. If the loss is constant, nothing is plotted.
        config: The trial's config.
        alpha: The selected regularization strength, which is marked on a regularization path.
    """
    steps = [step for step, _ in history]
    frame = pd.DataFrame([metrics for _, metrics in history], index=steps)
    if config.searches_path:
        frame = frame[:-1].query("alpha > 0").set_index("alpha").sort_index()
    if frame.filter(["loss", "val_loss"]).nunique().max() < 2:
        return
    point_indices = np.unique(np.linspace(0, len(frame) - 1, MAX_POINT_COUNT).astype(int))
    frame = frame.iloc[point_indices]
    for metric_name in ("loss", "accuracy"):
        yield _plot_metric(frame, metric_name, alpha if config.searches_path else None)
    if config.learns_smoothness and config.features.pairs:
        yield _plot_interaction_counts(frame["pairs"])


def _plot_interaction_counts(counts: pd.Series) -> Markup:
    axes = create_axes(title="", xlabel="step", ylabel="interactions")
    axes.plot(counts, ".-", color=COLORS[0])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return render_svg(axes, f"Interactions by step. The final count is {counts.iloc[-1]:.0f}.")


def _plot_metric(frame: pd.DataFrame, metric_name: str, selected_alpha: float | None) -> Markup:
    """Plot a training and a validation metric by step, or by alpha given a `selected_alpha`."""
    if selected_alpha is None:
        x_label = "step"
        legend_index = -1
    else:
        x_label = f"alpha (selected: {selected_alpha:.2g})"
        legend_index = int(np.abs(frame.index - selected_alpha).argmin())
    axes = create_axes(title="", xlabel=x_label, ylabel=metric_name)

    # The training line is thicker and drawn first, so that both are visible where they overlap.
    series_styles = {
        metric_name: ("training", COLORS[5], 3.5),
        f"val_{metric_name}": ("validation", COLORS[1], 1.2),
    }
    line_style = ".-" if len(frame) < MARKER_POINT_THRESHOLD else "-"
    legend_labels = []
    for column, (partition, color, line_width) in series_styles.items():
        if column in frame:
            label = f"{partition} {frame[column].iloc[legend_index]:.3f}"
            axes.plot(frame[column], line_style, color=color, linewidth=line_width, label=label)
            legend_labels.append(label)

    low, high = frame.filter(series_styles).stack().agg(["min", "max"])
    if metric_name == "loss" and 0 < LOG_SCALE_RATIO_THRESHOLD * low < high:
        axes.set_yscale("log")
        tick_multiples = (1, 2, 5) if high < DECADE_TICK_RATIO_THRESHOLD * low else (1,)
        _set_log_ticks(axes.yaxis, LogLocator(subs=tick_multiples))
    if selected_alpha is None:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    else:
        axes.set_xscale("log")
        _set_log_ticks(axes.xaxis, LogLocator(numticks=4))
        axes.axvline(selected_alpha, color=GRAY, linestyle=":")
    axes.figure.legend(
        frameon=False,
        loc="upper right",
        ncols=2,
        handlelength=1.2,
        columnspacing=1,
        borderaxespad=0,
    )
    legend_point = "the last step" if selected_alpha is None else "the selected alpha"
    alt_text = f"The {metric_name} by {x_label}. At {legend_point}: {', '.join(legend_labels)}."
    return render_svg(axes, alt_text)


def _set_log_ticks(axis: Axis, locator: LogLocator) -> None:
    axis.set(major_locator=locator, major_formatter=TICK_FORMATTER, minor_locator=NullLocator())
