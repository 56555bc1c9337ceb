"""Tables of formatted text that the report and the terminal share."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from logitlab.analysis.assessment import Assessment
from logitlab.analysis.confidence_intervals import Estimate
from logitlab.analysis.subgroups import Subgroup
from logitlab.explain.importance import FeatureImportance
from logitlab.monitoring.stability import PredictionShift, StabilityIndex
from logitlab.report.formatting import format_metric_suffix, format_percent
from logitlab.report.verdict import describe_effect
from logitlab.runtime.model import Label, Model

METRIC_TITLES = {
    "loss": "log loss",
    "brier": "Brier score",
    "roc_auc": "ROC AUC",
    "gini": "Gini",
    "ks": "KS",
    "average_precision": "average precision",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "expected": "expected rate",
    "observed": "observed rate",
    "observed_to_expected": "observed / expected",
    "calibration_slope": "calibration slope",
}
COMPACT_SUBGROUP_METRICS = ("expected", "observed", "roc_auc", "loss", "recall", "precision")
SUBGROUP_METRICS = (*COMPACT_SUBGROUP_METRICS, "calibration_slope")

# The report styles the rows that have these labels.
MODEL_THRESHOLD_LABEL = "model threshold"
SMALL_GROUP_LABEL = "small"


class TextTable(NamedTuple):
    """A table of formatted fields. The first field of each row is its label."""

    header: list[str]
    rows: list[list[str]]


def format_metric_title(metric_name: str, positive_class: Label | None) -> str:
    suffix = format_metric_suffix(metric_name, positive_class)
    return METRIC_TITLES[metric_name] + suffix.replace("(mean)", "(mean of classes)")


def _format_metric(metric: Estimate | float | None, sign: str = "", decimal_count: int = 3) -> str:
    """Format a metric with its confidence interval, if it has one.

    A value that would show under two significant digits gets up to two more decimals. `sign` is
    the sign option of the format spec.
    """
    if metric is None:
        return ""
    numbers = list(metric) if isinstance(metric, Estimate) else [metric]
    magnitude = max(map(abs, numbers))
    if 0 < magnitude < 10**-decimal_count:
        decimal_count += 2
    elif 0 < magnitude < 10 ** (1 - decimal_count):
        decimal_count += 1
    value, *bounds = (f"{number:{sign}.{decimal_count}f}" for number in numbers)
    return f"{value} ({' to '.join(bounds)})" if bounds else value


def build_metrics_table(
    metrics_by_column: Mapping[str, Mapping[str, Estimate | float]],
    positive_class: Label | None,
    metric_names: Collection[str] = METRIC_TITLES,
    differences: Mapping[str, Estimate] | None = None,
) -> TextTable:
    """Tabulate metrics, with a row for each of `metric_names` that some column has.

    Args:
        metrics_by_column: The metrics of each model or partition, by column title.
        positive_class: None for a multiclass model.
        metric_names: Keys of `METRIC_TITLES`.
        differences: The second model's metrics minus the first's, for a last column.
    """
    header = ["", *metrics_by_column]
    if differences:
        header.append("difference (second - first)")
    rows = []
    for name in metric_names:
        if not any(name in metrics for metrics in metrics_by_column.values()):
            continue
        row = [format_metric_title(name, positive_class)]
        row += [_format_metric(metrics.get(name)) for metrics in metrics_by_column.values()]
        if differences:
            row.append(_format_metric(differences.get(name), sign="+", decimal_count=4))
        rows.append(row)
    return TextTable(header, rows)


def build_threshold_table(assessment: Assessment) -> TextTable:
    """Tabulate the operating points and the model's own, with their costs given a `miss_cost`."""
    model_point = assessment.model_operating_point
    points = list(assessment.operating_points)
    if model_point:
        points.append(model_point)
    header = ["flagged", "threshold", "recall", "precision", "lift"]
    if assessment.miss_cost:
        header.append("cost per 100 rows")
    rows = []
    for point in sorted(points, key=lambda point: -point.threshold):
        digit_count = 3 if point.threshold < 0.999 else 8  # so that it does not round to 1
        row = [
            format_percent(point.flagged_fraction),
            f"{point.threshold:.{digit_count}g}",
            f"{point.recall:.1%}",
            f"{point.precision:.1%}",
            f"{point.lift:.2f}",
        ]
        if assessment.miss_cost:
            row.append(f"{100 * assessment.compute_expected_cost(point):.1f}")
        row.append(MODEL_THRESHOLD_LABEL if point is model_point else "")
        rows.append(row)
    return TextTable([*header, ""], rows)


def build_subgroup_table(
    model: Model, column: str, subgroups: Sequence[Subgroup], is_compact: bool
) -> TextTable:
    """Tabulate the `subgroups` of `column`. A compact table has fewer metrics and no intervals."""
    is_binary = len(model.classes) == 2
    positive_class = model.classes[model.positive_index] if is_binary else None
    available_names = set().union(*(subgroup.metrics for subgroup in subgroups))
    candidate_names = COMPACT_SUBGROUP_METRICS if is_compact else SUBGROUP_METRICS
    metric_names = [name for name in candidate_names if name in available_names]
    shows_mean_probability = is_binary and not metric_names  # the rows have no labels

    header = [column, "rows", "", f"predicted {positive_class}" if is_binary else "predicted"]
    header += [format_metric_title(name, positive_class) for name in metric_names]
    if shows_mean_probability:
        header.append("mean probability")
    rows = []
    for subgroup in subgroups:
        row = [
            subgroup.name,
            f"{subgroup.row_count:,}",
            SMALL_GROUP_LABEL if subgroup.is_small else "",
            _format_predicted_fraction(model, subgroup),
        ]
        for name in metric_names:
            estimate = subgroup.metrics.get(name)
            row.append(_format_metric(estimate.value if estimate and is_compact else estimate))
        if shows_mean_probability:
            row.append(f"{subgroup.mean_probabilities[model.positive_index]:.3f}")
        rows.append(row)
    return TextTable(header, rows)


def _format_predicted_fraction(model: Model, subgroup: Subgroup) -> str:
    """Format the fraction predicted as the positive class, or as the most predicted class."""
    if len(model.classes) == 2:
        return format_percent(subgroup.predicted_fractions[model.positive_index])
    class_index = int(subgroup.predicted_fractions.argmax())
    percent = format_percent(subgroup.predicted_fractions[class_index])
    return f"{percent} {model.classes[class_index]}"


def build_stability_table(
    model: Model,
    shift: PredictionShift,
    column_stability: Mapping[str, StabilityIndex],
    max_effect_count: int,
) -> TextTable:
    """Tabulate the PSI and the change in mean log-odds, of the prediction and of single effects.

    About half of the `max_effect_count` rows go to the effects that changed the log-odds most.
    Columns whose PSI shows drift take the rest, and then further effects.
    """
    changes = shift.contribution_shifts  # the largest first
    top_names = list(changes)[: max_effect_count // 2 + 1]
    drifted_names = [name for name, stability in column_stability.items() if stability.has_shifted]
    names = list(dict.fromkeys([*top_names, *drifted_names, *changes]))[:max_effect_count]
    names.sort(key=lambda name: -abs(changes[name]))

    rows = [_format_stability_row("(prediction)", shift.stability_index, sum(changes.values()))]
    rows += [
        _format_stability_row(name, column_stability.get(name), changes[name]) for name in names
    ]
    change_title = f"change in mean log-odds of {model.classes[shift.class_index]}"
    return TextTable(["", "PSI", "", change_title], rows)


def _format_stability_row(name: str, stability: StabilityIndex | None, change: float) -> list[str]:
    psi_fields = [f"{stability.psi:.3f}", stability.interpretation] if stability else ["", ""]
    return [name, *psi_fields, f"{change:+.3f}"]


def build_importance_table(importance: FeatureImportance, max_row_count: int) -> TextTable:
    """Tabulate the most important effects, with an odds ratio for each that has one."""
    model = importance.model
    rows = []
    keys = importance.effect_keys[:max_row_count]
    for key, value in zip(keys, importance.importances, strict=False):
        shape = importance.shape_functions.get(key[0]) if len(key) == 1 else None
        description = describe_effect(model, shape) if shape else ""
        rows.append([model.effect_group_names[key], f"{value:.2f}", description])

    if not any(description for _, _, description in rows):
        description_title = ""
    elif len(model.classes) == 2:
        positive_class = model.classes[model.positive_index]
        description_title = f"odds ratio for {positive_class}, other features held fixed"
    else:
        description_title = "odds ratio, other features held fixed"
    return TextTable(["feature", "importance (mean |log-odds|)", description_title], rows)
