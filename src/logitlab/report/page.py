"""Render a report template as one self-contained HTML file."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from logitlab.analysis.assessment import Assessment
from logitlab.explain.importance import FeatureImportance
from logitlab.report import tables
from logitlab.report.confusion import summarize_confusion
from logitlab.report.effect_plots import build_effect_cards
from logitlab.report.formatting import format_number, format_percent
from logitlab.report.heatmaps import PALETTE, build_heatmaps
from logitlab.report.performance_plots import PlotSeries, plot_performance_curves
from logitlab.report.plotting import GRAY, apply_plot_style, assign_class_colors
from logitlab.report.verdict import describe_performance


@dataclass(frozen=True)
class ReportedModel:
    """A model in a report. Its `assessment` is None if the rows have no labels."""

    name: str
    assessment: Assessment | None
    importance: FeatureImportance

    @property
    def class_colors(self) -> dict[int, str]:
        """The color of each plotted class index: the positive class, or the most frequent ones."""
        class_indices = self.importance.class_indices
        if len(class_indices) == 2:
            class_indices = [self.importance.model.positive_index]
        return assign_class_colors(class_indices)

    @property
    def plot_series(self) -> Sequence[PlotSeries]:
        """A one-vs-rest series for each plotted class, or none without labels."""
        if not self.assessment:
            return []
        return [
            PlotSeries(self.assessment.predictions, class_index, color)
            for class_index, color in self.class_colors.items()
        ]


def render_page(template_name: str, origin: tuple[str, str] | None, **context: Any) -> str:
    """Render a template, which builds its tables and plots by calling the environment's globals.

    Args:
        template_name: A file in `templates/`.
        origin: The ID and the URL of the MLflow run that holds the report, if any.
        **context: The template's variables.
    """
    template = _create_environment().get_template(template_name)
    run_id, run_url = origin or (None, None)
    timestamp = f"{datetime.now().astimezone():%F %H:%M %Z}"
    with apply_plot_style():
        return template.render(run_id=run_id, run_url=run_url, timestamp=timestamp, **context)


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": format_number,
        "format_percent": format_percent,
        "shell_quote": shlex.quote,
    }
    environment.globals |= {
        "build_effect_cards": build_effect_cards,
        "build_heatmaps": build_heatmaps,
        "describe_performance": describe_performance,
        "plot_performance_curves": plot_performance_curves,
        "summarize_confusion": summarize_confusion,
        "tables": tables,
        "HEATMAP_PALETTE": PALETTE[:, :3].tolist(),
        "GRAY": GRAY,
    }
    return environment
