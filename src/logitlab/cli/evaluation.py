"""Terminal output of `evaluate`."""

from logitlab.cli.terminal import format_table, print_stdout
from logitlab.prediction.evaluate import Evaluation, ModelEvaluation
from logitlab.report import evaluation_summary, tables

DISPLAYED_METRICS = [
    "loss",
    "brier",
    "roc_auc",
    "gini",
    "ks",
    "precision",
    "recall",
    "accuracy",
    "observed_to_expected",
    "calibration_slope",
]
MAX_STABILITY_COLUMN_COUNT = 5  # keeps the output short; the report lists more


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the verdict, the metrics, and each model's subgroups and drift.

    A threshold is chosen within one model, so a comparison of two leaves the threshold tables to
    the report.
    """
    results = evaluation.model_evaluations
    model_names = " and ".join(result.name for result in results)
    print_stdout(f"{model_names} on {evaluation.file_name}: {evaluation.row_count:,} rows.")
    for warning in evaluation_summary.iter_warnings(evaluation):
        print_stdout(warning)
    print_stdout("\n".join(evaluation_summary.format_headline(evaluation)))

    metrics_table = evaluation_summary.build_evaluation_metrics_table(evaluation, DISPLAYED_METRICS)
    if metrics_table:
        header = ["metric (95% CI)", *metrics_table.header[1:]]
        print_stdout("\n" + format_table(header, metrics_table.rows))

    for result in results:
        if len(results) == 1:
            _print_thresholds(result)
            print_stdout()
        else:
            print_stdout(f"\n{result.name}")
        _print_subgroups(result)
        _print_drift(result)


def _print_thresholds(result: ModelEvaluation) -> None:
    if result.assessment and result.assessment.operating_points:
        print_stdout("\n" + format_table(*tables.build_threshold_table(result.assessment)))


def _print_subgroups(result: ModelEvaluation) -> None:
    for column, subgroups in result.subgroups.items():
        table = tables.build_subgroup_table(result.model, column, subgroups, is_compact=True)
        print_stdout(format_table(*table) + "\n")


def _print_drift(result: ModelEvaluation) -> None:
    if result.assessment:  # without labels, the headline has already described the drift
        print_stdout(evaluation_summary.describe_drift(result))
    if result.has_drift:
        table = tables.build_stability_table(
            result.model, result.shift, result.column_stability, MAX_STABILITY_COLUMN_COUNT
        )
        print_stdout(format_table(*table))
