"""Render the evaluation report of one or two saved models."""

from collections.abc import Sequence

from logitlab.explain.importance import compute_feature_importance
from logitlab.prediction.evaluate import Evaluation
from logitlab.report import evaluation_summary
from logitlab.report.page import ReportedModel, render_page
from logitlab.report.performance_plots import PlotSeries
from logitlab.report.plotting import COLORS

MAX_STABILITY_COLUMN_COUNT = 30  # rows of the drift table


def render_evaluation_report(evaluation: Evaluation, origin: tuple[str, str] | None) -> str:
    """Return the report's HTML. `origin` is the ID and the URL of its MLflow run, if any."""
    reported_models = []
    for result in evaluation.model_evaluations:
        importance = compute_feature_importance(result.model, result.sample)
        reported_models.append(ReportedModel(result.name, result.assessment, importance))
    return render_page(
        "evaluation.html",
        origin,
        evaluation=evaluation,
        evaluation_summary=evaluation_summary,
        metrics_table=evaluation_summary.build_evaluation_metrics_table(evaluation),
        model_sections=list(zip(evaluation.model_evaluations, reported_models, strict=True)),
        comparison_series=_build_comparison_series(reported_models),
        max_stability_column_count=MAX_STABILITY_COLUMN_COUNT,
    )


def _build_comparison_series(reported_models: Sequence[ReportedModel]) -> dict[str, PlotSeries]:
    """Return a series for each of two binary models, which share their plots, or else nothing."""
    series_by_model = {
        reported_model.name: reported_model.plot_series[0]._replace(color=color)
        for reported_model, color in zip(reported_models, COLORS, strict=False)
        if len(reported_model.plot_series) == 1
    }
    return series_by_model if len(series_by_model) == 2 else {}
