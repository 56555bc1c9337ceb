"""Describe tables and trained models, for the terminal, the report, MLflow and the Python API."""

from collections import Counter
from dataclasses import dataclass

from logitlab.analysis.findings import Finding
from logitlab.config.schema import Config
from logitlab.data.column_summary import OVERRIDABLE_REASONS
from logitlab.data.table import Table
from logitlab.errors import format_list
from logitlab.metrics import Predictions
from logitlab.promotion.rules import RegisteredVersion
from logitlab.report.formatting import escape_markdown, format_metric_suffix
from logitlab.report.tables import TextTable
from logitlab.runtime.model import Model
from logitlab.solver.result import FitResult
from logitlab.tracking.references import format_promote_command
from logitlab.training.best_model import ForwardValidation
from logitlab.training.plan import PreparedData

MODEL_NAMES_BY_LINK = {
    "softmax": "Softmax regression",
    "sigmoid": "Logistic regression",
    "one-vs-rest": "One-vs-rest logistic regression",
}
PENALTY_NAMES_BY_L1_RATIO = {0.0: "ridge", 1.0: "lasso"}
TRAINING_ONLY_CAVEAT = "These metrics are training only: they do not measure generalization."

# Limits that keep a line or a description short. Lengths are in characters.
MAX_LISTED_CLASS_COUNT = 8
MAX_EXAMPLES_LENGTH = 70
MAX_COLUMN_DETAIL_LENGTH = 100
MAX_DESCRIPTION_DATA_LINE_COUNT = 12
MAX_DESCRIPTION_LENGTH = 5000


@dataclass(frozen=True)
class TrainingSummary:
    """A trained model, with everything that is reported about it.

    Attributes:
        model: The saved model, which may have been refitted on all rows.
        fit_result: The fit that excluded the test rows. `metrics` and `predictions` come from it.
        alpha: The regularization strength of that fit.
        partition: The rows of `predictions`: "test", "validation" or "training".
        data_lines: The result of `describe_data`.
        forward_lines: The result of `describe_forward_validation`; empty without one.
        refit_lines: The result of `describe_refit`; empty without a refit.
    """

    model: Model
    config: Config
    table: Table
    fit_result: FitResult
    alpha: float
    metrics: dict[str, float]
    partition: str
    predictions: Predictions
    findings: list[Finding]
    data_lines: list[str]
    forward_lines: list[str]
    refit_lines: list[str]


def describe_table(table: Table) -> str:
    """Describe the table's row count, column types and class counts."""
    row_count = sum(table.class_counts.values())
    kind_counts = Counter(feature.kind for feature in table.features if not feature.source_columns)
    column_list = ", ".join(f"{count:,} {kind}" for kind, count in kind_counts.items()) or "none"
    class_entries = (f"{name} ({count:,})" for name, count in table.class_counts.items())
    class_list = format_list(class_entries, MAX_LISTED_CLASS_COUNT)
    if len(table.classes) == 2:
        class_list += f"; the positive class is {table.classes[table.positive_index]}"
    return (
        f"{table.name}: {row_count:,} rows. Columns: {column_list}. "
        f"Target {table.target}: {class_list}."
    )


def describe_dropped_columns(table: Table) -> list[str]:
    """Return a line for each exclusion reason. One based on type inference names the override."""
    names_by_reason: dict[str, list[str]] = {}
    for name, column in table.columns.items():
        if column.exclusion_reason:
            names_by_reason.setdefault(column.exclusion_reason, []).append(name)
    lines = []
    for reason, names in names_by_reason.items():
        line = f"Dropped ({reason}): {format_list(names)}."
        if reason in OVERRIDABLE_REASONS:
            line += " To keep a column, set its type in dataset.types."
        lines.append(line)
    return lines


def build_column_table(table: Table, includes_examples: bool = False) -> TextTable:
    """Tabulate each column's name, its kind, and its exclusion reason or its details.

    `includes_examples` quotes raw values, so it must be false for any output that is stored.
    """
    rows = []
    for name, column in table.columns.items():
        examples = column.examples[:MAX_EXAMPLES_LENGTH] if includes_examples else ""
        detail = column.exclusion_reason or "; ".join(filter(None, [examples, column.detail]))
        rows.append([name, column.kind, detail[:MAX_COLUMN_DETAIL_LENGTH]])
    return TextTable(["column", "type", "details"], rows)


def describe_split(data: PreparedData) -> str:
    """Describe the row count of each partition."""
    split = data.split
    clauses = [f"{data.design.training_row_count:,} training"]
    if len(split.fits) > 1:
        clauses[0] += f", with {len(split.fits) - 1}-fold cross-validation"
    elif split.has_validation:
        validation_row_count = len(split.non_test_indices) - split.partition_offsets[1]
        clauses.append(f"{validation_row_count:,} validation")
    if len(split.test_indices):
        clauses.append(f"{len(split.test_indices):,} test")
    title = "Distinct rows" if len(data.table.duplicates.row_numbers) else "Rows"
    return f"{title}: {'; '.join(clauses)}."


def describe_pooling(data: PreparedData) -> list[str]:
    """Return a line that names the features whose rare levels were pooled, if there are any."""
    names = [feature.name for feature in data.design.features if feature.has_pooled_level]
    if not names:
        return []
    return [
        f"Rare levels, with fewer than {data.encoding.min_level_count} entities "
        f"(features.min_level_count), are pooled as (other) in: {format_list(names)}."
    ]


def describe_data(data: PreparedData) -> list[str]:
    """Return a short form of the output of `inspect`, with the split."""
    table = data.table
    return [
        describe_table(table),
        *describe_dropped_columns(table),
        *table.notes,
        *describe_pooling(data),
        describe_split(data),
        *data.split.notes,
    ]


def describe_model(summary: TrainingSummary) -> str:
    """Describe the model's terms, regularization, monotonic constraints and decision threshold."""
    sentences = [_describe_model_structure(summary)]
    for name, direction in summary.config.features.monotone or ():
        trend = "increasing" if direction == "up" else "decreasing"
        sentences.append(f"Monotonic {trend} in {name}.")
    if len(summary.model.classes) == 2:
        sentences.append(_describe_threshold(summary.model, summary.config.model.miss_cost))
    return " ".join(sentences)


def _describe_model_structure(summary: TrainingSummary) -> str:
    model = summary.model
    model_name = MODEL_NAMES_BY_LINK[model.link]
    description = f"{model_name}{_describe_terms(model)} with {_describe_regularization(summary)}."
    text_features = [feature for feature in model.features if feature.tokens]
    if not text_features:
        return description

    hyperparameters = summary.fit_result.selected_hyperparameters
    text_alphas = dict(hyperparameters.texts if hyperparameters else ())
    entries = []
    for feature in text_features:
        entry = f"{len(feature.tokens):,} tokens of {feature.name}"
        if feature.name in text_alphas:
            entry += f" (ridge alpha {text_alphas[feature.name]:.3g})"
        entries.append(entry)
    if text_alphas and len(text_features) == len(model.features):
        return f"{model_name} on {format_list(entries)}."
    return f"{description} Text features: {format_list(entries)}."


def _describe_terms(model: Model) -> str:
    """Return a phrase such as " on splines and 2 interactions", or "" for linear terms alone."""
    has_splines = any(feature.knots for feature in model.features)
    interaction_count = len(model.interactions)
    if not interaction_count:
        return " on splines" if has_splines else ""
    main_effects = "splines" if has_splines else "linear terms"
    noun = "interaction" if interaction_count == 1 else "interactions"
    return f" on {main_effects} and {interaction_count:,} {noun}"


def _describe_regularization(summary: TrainingSummary) -> str:
    if summary.config.learns_smoothness:
        return "regularization learned for each effect"
    if not summary.alpha:
        return "no regularization"
    penalty_name = PENALTY_NAMES_BY_L1_RATIO.get(summary.config.model.l1_ratio, "elastic-net")
    return f"{penalty_name} regularization (alpha {summary.alpha:.3g})"


def _describe_threshold(model: Model, miss_cost: float | None) -> str:
    positive_class = model.classes[model.positive_index]
    reason = f", since a false negative costs {miss_cost:g} false positives" if miss_cost else ""
    return f"The decision threshold for {positive_class} is {model.threshold:.3g}{reason}."


def list_headline_metrics(table: Table) -> list[str]:
    """Return the names of the metrics that a short summary shows."""
    if len(table.classes) == 2:
        return ["loss", "accuracy", "roc_auc", "recall"]
    return ["loss", "accuracy"]


def format_metric_name(metric_name: str, table: Table) -> str:
    """Return `metric_name`, with a suffix that names its class or marks it as a mean."""
    positive_class = table.classes[table.positive_index] if len(table.classes) == 2 else None
    return metric_name + format_metric_suffix(metric_name, positive_class)


def describe_refit(scored_row_count: int, refit_row_count: int | None) -> list[str]:
    """Return a line that says which fit the metrics come from, if the model was refitted."""
    if refit_row_count is None:
        return []
    return [
        f"The metrics come from the fit on {scored_row_count:,} rows, which excluded the test "
        "rows. The saved model and its coefficients were then refitted on "
        f"{refit_row_count:,} rows."
    ]


def describe_forward_validation(
    forward: ForwardValidation | None, partition: str, predictions: Predictions
) -> list[str]:
    """Return a line that compares any `forward` metrics with those of the `partition`."""
    if not forward:
        return []
    partition_metrics = predictions.compute_metrics(["loss", "roc_auc"])
    return [
        f"The trend of {forward.column} matters, so expect the forward (out-of-time) metrics on "
        f"future rows. Trained up to {forward.cutoff_date}, the log loss on {forward.row_count:,} "
        f"later rows is {_format_loss_and_auc(forward.metrics)}, against a baseline of "
        f"{forward.baseline_loss:.3f}. On the {partition} rows, which share the training dates, "
        f"it is {_format_loss_and_auc(partition_metrics)}."
    ]


def _format_loss_and_auc(metrics: dict[str, float]) -> str:
    auc_suffix = f" (ROC AUC {metrics['roc_auc']:.3f})" if "roc_auc" in metrics else ""
    return f"{metrics['loss']:.3f}{auc_suffix}"


def list_training_notes(summary: TrainingSummary) -> list[str]:
    """Return the notes on the table and the fit, for the Python API."""
    return [
        *summary.data_lines,
        *summary.forward_lines,
        *map(str, summary.findings),
        *summary.refit_lines,
    ]


def list_metric_caveats(
    partition: str, config: Config, table: Table, trial_count: int
) -> list[str]:
    """Return the reason, if any, that the metrics of `partition` are optimistic for new rows."""
    if partition == "training":
        return [TRAINING_ONLY_CAVEAT]
    if partition == "validation" and _uses_model_selection(config, table, trial_count):
        return [
            "These rows were also used for model selection, so the metrics are slightly optimistic."
        ]
    return []


def _uses_model_selection(config: Config, table: Table, trial_count: int) -> bool:
    """Return whether the validation rows selected a trial, a hyperparameter or a feature."""
    has_selected_column = any(
        (column.feature.kind.is_tokenized and not column.exclusion_reason)
        or column.is_integer_category
        for column in table.columns.values()
    )
    return (
        trial_count > 1
        or config.model.alpha == "auto"
        or isinstance(config.model.threshold, str)
        or config.fit_settings.searches_interactions
        or has_selected_column
    )


def describe_champion_comparison(version: RegisteredVersion | None) -> str:
    """Describe how `version` compared with the previous champion, for the report."""
    if version is None:
        return "The model was not registered, so it was not compared with a champion."
    subject = f"Version {version.number} of {version.name}"
    previous_version = version.previous_champion_version
    if previous_version == version.number:
        return f"{subject} became champion before its sweep was interrupted."
    if previous_version is None:
        return f"{subject} had no previous champion to compare with. {version.reason}".strip()
    verb = "replaces" if version.champion_version == version.number else "does not replace"
    return f"{subject} {verb} the previous champion, version {previous_version}. {version.reason}"


def describe_promotion(version: RegisteredVersion) -> list[str]:
    """Return the outcome of the promotion rules, and the command that overrides a rejection."""
    registration = f"Registered {version.name} version {version.number}"
    if version.champion_version == version.number:
        return [f"{registration}, now the champion. {version.reason}".strip()]
    if version.champion_version:
        champion_status = f"Version {version.champion_version} stays champion."
    else:
        champion_status = "There is no champion."
    return [
        f"{registration}. {champion_status} {version.reason}".strip(),
        f"Promote:  {format_promote_command(version.name, version.number)}",
    ]


def format_run_description(summary: TrainingSummary) -> str:
    """Return the Markdown description of the model's MLflow run and registered version."""
    table = summary.table
    metrics = summary.predictions.compute_metrics(list_headline_metrics(table))
    metric_list = ", ".join(
        f"{format_metric_name(name, table)} {value:.4f}" for name, value in metrics.items()
    )
    paragraphs = [
        describe_model(summary),
        f"On the {summary.partition} rows: {metric_list}.",
        *summary.forward_lines,
        *summary.refit_lines,
        *map(str, summary.findings),
        *summary.data_lines[:MAX_DESCRIPTION_DATA_LINE_COUNT],
    ]
    return escape_markdown("\n\n".join(paragraphs))[:MAX_DESCRIPTION_LENGTH]
