"""Summarize an evaluation as text, as JSON and as MLflow metrics."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from logitlab.analysis.confidence_intervals import Estimate
from logitlab.analysis.operating_points import OperatingPoint
from logitlab.analysis.subgroups import Subgroup
from logitlab.errors import format_list
from logitlab.metadata import ModelMetadata
from logitlab.monitoring.stability import MODERATE_PSI_THRESHOLD
from logitlab.prediction.evaluate import Evaluation, ModelEvaluation
from logitlab.report import tables
from logitlab.report.verdict import describe_comparison, describe_performance
from logitlab.runtime.model import Model

# If a smaller fraction of the rows has a known label, those rows may not represent the file.
MIN_LABELED_FRACTION = 0.9
MAX_LISTED_DRIFT_COLUMN_COUNT = 5  # in one sentence
PREDICTION_PSI_KEY = "(score)"  # the predictions' key among the columns of the JSON's `stability`


def format_headline(evaluation: Evaluation) -> list[str]:
    """Return the comparison of two models, or each model's verdict, or without labels its drift."""
    results = evaluation.model_evaluations
    if evaluation.metric_differences:
        overlapping_names = [result.name for result in results if result.training_overlap]
        if overlapping_names:
            return [_describe_withheld_verdict(" and ".join(overlapping_names))]
        return describe_comparison(results[0].name, results[1].name, evaluation.metric_differences)
    lines = []
    for result in results:
        prefix = f"{result.name}: " if len(results) > 1 else ""
        lines += [prefix + line for line in describe_model_evaluation(result)]
    return lines


def _describe_withheld_verdict(model_names: str) -> str:
    return f"No verdict: this file has training rows of {model_names}. Evaluate on new rows only."


def describe_model_evaluation(result: ModelEvaluation) -> list[str]:
    """Return one model's verdict, or its drift if the file has no labels."""
    if not result.assessment:
        return [describe_drift(result)]
    if result.training_overlap:
        return [_describe_withheld_verdict(result.name)]
    return describe_performance(result.assessment, "labeled rows")


def describe_drift(result: ModelEvaluation) -> str:
    """Describe the drift of the predictions and the columns from the training rows."""
    description = _describe_prediction_drift(result)
    drifted_columns = [
        name for name, stability in result.column_stability.items() if stability.has_major_shift
    ]
    if drifted_columns:
        column_list = format_list(drifted_columns, MAX_LISTED_DRIFT_COLUMN_COUNT)
        description += f" Columns with major drift: {column_list}."
    return description


def _describe_prediction_drift(result: ModelEvaluation) -> str:
    shift = result.shift
    if result.has_prediction_shift:
        return shift.format_message(result.model)
    label = result.model.classes[shift.class_index]
    mean_clause = f"mean probability of {label} is {shift.current_mean:.3g}"
    stability = shift.stability_index
    if stability is None:
        return (
            f"The {mean_clause}. This model kept no record of the training distribution of its "
            "predictions and numeric columns, so only categorical columns have a PSI. Retrain it "
            "to get the rest."
        )
    if stability.has_shifted:
        status = "have drifted"
    elif stability.psi <= MODERATE_PSI_THRESHOLD:
        status = "are stable"
    else:
        status = "are stable, within sampling noise"
    return (
        f"The predictions {status}: the {mean_clause}, against {shift.training_mean:.3g} in "
        f"training (PSI {stability.psi:.2f})."
    )


def iter_warnings(evaluation: Evaluation) -> Iterator[str]:
    """Yield what may bias the metrics: unusable labels, and overlap with the training rows."""
    row_count = evaluation.row_count
    for result in evaluation.model_evaluations:
        if result.assessment and result.assessment.row_count < MIN_LABELED_FRACTION * row_count:
            yield (
                f"Only {result.assessment.row_count:,} of the {row_count:,} rows have a label "
                f"that {result.name} knows, and count in its metrics."
            )
    for result in evaluation.model_evaluations:
        if result.training_overlap:
            yield _describe_training_overlap(result)


def _describe_training_overlap(result: ModelEvaluation) -> str:
    if result.is_training_table:
        subject = "This is the table that"
    else:
        subject = f"About {result.training_overlap:.0%} of this file's rows are rows that"
    description = f"{subject} {result.name} was trained on, so these metrics are optimistic."
    stored_metrics = ModelMetadata.from_model(result.model).metrics
    for key in ("forward_loss", "test_loss", "val_loss"):
        if key in stored_metrics:
            return f"{description} Its log loss on held-out rows was {stored_metrics[key]:.3f}."
    return description


def list_notes(evaluation: Evaluation) -> list[str]:
    """Return the notes on the file, then each model's notes, prefixed with its name."""
    notes = list(evaluation.notes)
    for result in evaluation.model_evaluations:
        notes += [f"{result.name}: {note}" for note in result.notes]
    return notes


def describe_evaluation_run(evaluation: Evaluation, result: ModelEvaluation) -> list[str]:
    """Return the paragraphs of the description of one model's MLflow run."""
    comparison = format_headline(evaluation) if evaluation.metric_differences else []
    paragraphs = [
        *iter_warnings(evaluation),
        *describe_model_evaluation(result),
        describe_drift(result),
        *comparison,
        *list_notes(evaluation),
    ]
    return list(dict.fromkeys(paragraphs))


def build_evaluation_metrics_table(
    evaluation: Evaluation, metric_names: Collection[str] = tables.METRIC_TITLES
) -> tables.TextTable | None:
    """Tabulate the metrics with a column for each model, or return None if there are no labels."""
    assessments = {
        result.name: result.assessment
        for result in evaluation.model_evaluations
        if result.assessment
    }
    if not assessments:
        return None
    positive_class = next(iter(assessments.values())).positive_class
    metrics_by_model = {name: assessment.metrics for name, assessment in assessments.items()}
    return tables.build_metrics_table(
        metrics_by_model, positive_class, metric_names, evaluation.metric_differences
    )


def serialize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Return the JSON object that `evaluate --json` prints and `logitlab.evaluate` returns."""
    document = {
        "rows": evaluation.row_count,
        "models": list(map(_serialize_model_evaluation, evaluation.model_evaluations)),
    }
    if evaluation.metric_differences:
        document["difference"] = _serialize_metrics(evaluation.metric_differences)
    document["verdict"] = " ".join(format_headline(evaluation))
    document["notes"] = [*iter_warnings(evaluation), *list_notes(evaluation)]
    return document


def _serialize_metrics(metrics: Mapping[str, Estimate]) -> dict[str, Any]:
    return {
        name: {"value": estimate.value, "low": estimate.low, "high": estimate.high}
        for name, estimate in metrics.items()
    }


def _serialize_operating_point(point: OperatingPoint) -> dict[str, float]:
    return {
        "share": point.flagged_fraction,
        "threshold": point.threshold,
        "recall": point.recall,
        "precision": point.precision,
        "lift": point.lift,
    }


def _serialize_model_evaluation(result: ModelEvaluation) -> dict[str, Any]:
    model = result.model
    document: dict[str, Any] = {
        "model": result.name,
        "trained_on_file": result.is_training_table,
        "training_overlap": result.training_overlap,
    }
    if len(model.classes) == 2:
        document["positive"] = model.classes[model.positive_index]
        document["threshold"] = model.threshold
    if assessment := result.assessment:
        document["labelled"] = assessment.row_count
        document["scores"] = _serialize_metrics(assessment.metrics)
        if assessment.operating_points:
            document["cutoffs"] = list(map(_serialize_operating_point, assessment.operating_points))
    if result.subgroups:
        document["groups"] = {}
        for column, subgroups in result.subgroups.items():
            document["groups"][column] = {
                subgroup.name: _serialize_subgroup(model, subgroup) for subgroup in subgroups
            }
    return document | _serialize_drift(result)


def _serialize_drift(result: ModelEvaluation) -> dict[str, Any]:
    shift = result.shift
    psi_values = {PREDICTION_PSI_KEY: shift.stability_index.psi} if shift.stability_index else {}
    psi_values |= {name: stability.psi for name, stability in result.column_stability.items()}
    return {
        "stability": psi_values,
        "shift": {
            "class": result.model.classes[shift.class_index],
            "mean": shift.current_mean,
            "trained_mean": shift.training_mean,
            "shifted": result.has_prediction_shift,
            "moves": shift.contribution_shifts,
        },
    }


def _serialize_subgroup(model: Model, subgroup: Subgroup) -> dict[str, Any]:
    document: dict[str, Any] = {"rows": subgroup.row_count, "small": subgroup.is_small}
    if len(model.classes) == 2:
        document["predicted_positive"] = float(subgroup.predicted_fractions[model.positive_index])
        document["mean_probability"] = float(subgroup.mean_probabilities[model.positive_index])
    else:
        class_names = map(str, model.classes)
        fractions = subgroup.predicted_fractions.tolist()
        document["predicted"] = dict(zip(class_names, fractions, strict=True))
    if subgroup.metrics:
        document["scores"] = _serialize_metrics(subgroup.metrics)
    return document


def collect_run_metrics(evaluation: Evaluation, result: ModelEvaluation) -> dict[str, float]:
    """Return one model's MLflow metrics. Their names are the same for every file, so runs align."""
    metrics = {"rows": float(evaluation.row_count)}
    if result.assessment:
        metrics |= {name: estimate.value for name, estimate in result.assessment.metrics.items()}
    if len(result.model.classes) == 2:
        metrics["mean_score"] = result.shift.current_mean
    if result.training_overlap is not None:
        metrics["training_overlap"] = result.training_overlap
    if result.shift.stability_index:
        metrics["psi"] = result.shift.stability_index.psi
    if result.column_stability:
        column_psis = [stability.psi for stability in result.column_stability.values()]
        metrics["highest_column_psi"] = max(column_psis)
    return {f"eval_{name}": value for name, value in metrics.items()}
