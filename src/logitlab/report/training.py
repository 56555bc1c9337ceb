"""Render the training report of the best model."""

from collections.abc import Mapping, Sequence

from logitlab.analysis.assessment import Assessment
from logitlab.analysis.confidence_intervals import Estimate
from logitlab.coefficients.table import CoefficientSummary
from logitlab.explain.importance import FeatureImportance
from logitlab.promotion.rules import RegisteredVersion
from logitlab.report import tables, training_summary
from logitlab.report.coefficient_table import build_coefficient_table
from logitlab.report.leaderboard import build_leaderboard
from logitlab.report.learning_curves import plot_learning_curves
from logitlab.report.page import ReportedModel, render_page
from logitlab.report.plotting import assign_class_colors
from logitlab.report.scatter import MAX_POINT_COUNT, plot_feature_scatter
from logitlab.report.training_summary import TrainingSummary
from logitlab.training.plan import TrialResult

# Limits that keep the report's size independent of the table's and the sweep's.
MAX_COLUMN_COUNT = 100
MAX_DATA_LINE_COUNT = 20
MAX_LEADERBOARD_ROW_COUNT = 20
MAX_COEFFICIENT_ROW_COUNT = 100

METRIC_PREFIXES = {"forward": "forward_", "validation": "val_", "training": ""}


def render_training_report(
    summary: TrainingSummary,
    assessment: Assessment,
    coefficients: CoefficientSummary,
    importance: FeatureImportance,
    ranked_trials: Sequence[TrialResult],
    version: RegisteredVersion | None,
    model_reference: str,
    origin: tuple[str, str] | None = None,
) -> str:
    """Return the report's HTML.

    Args:
        summary: The model, with its config, table, metrics and findings.
        assessment: Its predictions on the rows of `summary.partition`.
        coefficients: The coefficients of the saved model.
        importance: Its feature importance on a sample of the training rows.
        ranked_trials: The finished trials, the best first.
        version: The registered version, or None if the model was not registered.
        model_reference: The name or URI that commands take for the model.
        origin: The ID and the URL of the model's MLflow run, if any.
    """
    table = summary.table
    config = summary.config
    trial_count = len(ranked_trials)
    caveats = training_summary.list_metric_caveats(summary.partition, config, table, trial_count)
    class_colors = assign_class_colors(importance.class_indices)
    column_table = training_summary.build_column_table(table)
    leaderboard = None
    if trial_count > 1:
        leaderboard = build_leaderboard(ranked_trials, table, MAX_LEADERBOARD_ROW_COUNT)
    return render_page(
        "training.html",
        origin,
        summary=summary,
        reported_model=ReportedModel(model_reference, assessment, importance),
        model_description=training_summary.describe_model(summary),
        model_uri="models:/" + model_reference.removeprefix("models:/"),
        verdict_notes=[*caveats, training_summary.describe_champion_comparison(version)],
        metrics_table=_build_partition_metrics_table(summary, assessment),
        data_lines=summary.data_lines[:MAX_DATA_LINE_COUNT],
        column_table=column_table._replace(rows=column_table.rows[:MAX_COLUMN_COUNT]),
        class_colors=class_colors,
        scatter_plots=plot_feature_scatter(table, importance, class_colors),
        max_scatter_point_count=MAX_POINT_COUNT,
        history_plots=plot_learning_curves(summary.fit_result.history, config, summary.alpha),
        leaderboard=leaderboard,
        trial_count=trial_count,
        coefficients=coefficients,
        coefficient_table=build_coefficient_table(
            coefficients, importance, MAX_COEFFICIENT_ROW_COUNT
        ),
    )


def _build_partition_metrics_table(
    summary: TrainingSummary, assessment: Assessment
) -> tables.TextTable:
    """Tabulate each partition's metrics. Only the assessed partition has confidence intervals."""
    metrics_by_partition: dict[str, Mapping[str, Estimate | float]] = {
        summary.partition: assessment.metrics
    }
    for partition, prefix in METRIC_PREFIXES.items():
        metrics = {
            name: summary.metrics[prefix + name]
            for name in tables.METRIC_TITLES
            if prefix + name in summary.metrics
        }
        if metrics:
            metrics_by_partition.setdefault(partition, metrics)
    return tables.build_metrics_table(metrics_by_partition, assessment.positive_class)
