"""The confusion matrix, the most frequent misclassifications and the per-class metrics."""

from typing import NamedTuple

import numpy as np

from logitlab.analysis.assessment import Assessment
from logitlab.metrics import Predictions, compute_per_class_metrics
from logitlab.report.formatting import format_number, truncate_distinct_labels
from logitlab.report.tables import TextTable

MAX_MATRIX_CLASS_COUNT = 26  # the matrix must fit the width of a printed page
MAX_MISCLASSIFICATION_COUNT = 10  # pairs of true and predicted class that are listed
MAX_CLASS_NAME_WIDTH = 22  # characters, in the matrix's headers


class ConfusionSummary(NamedTuple):
    """The report's tables of predicted against true classes. Rows count by their weights.

    Attributes:
        class_names: The classes in the matrix.
        counts: The confusion matrix, indexed by (true class, predicted class).
        row_fractions: `counts`, divided by the total of the true class over all predictions.
        error_table: The most frequent misclassifications.
        class_table: The support, precision, recall and F1 of every class.
    """

    class_names: list[str]
    counts: np.ndarray
    row_fractions: np.ndarray
    error_table: TextTable
    class_table: TextTable


def summarize_confusion(assessment: Assessment) -> ConfusionSummary:
    """Build the tables. Of many classes, the matrix has those with the most misclassifications."""
    counts = assessment.predictions.compute_confusion_matrix()
    class_names = list(map(str, assessment.classes))
    supports = counts.sum(axis=1)
    error_counts = counts - np.diag(np.diag(counts))
    errors_by_class = error_counts.sum(axis=0) + error_counts.sum(axis=1)
    class_indices = np.sort(np.argsort(-errors_by_class, kind="stable")[:MAX_MATRIX_CLASS_COUNT])
    submatrix = np.ix_(class_indices, class_indices)
    matrix_names = [class_names[index] for index in class_indices]
    row_fractions = counts / np.maximum(supports, 1e-300)[:, None]
    return ConfusionSummary(
        class_names=truncate_distinct_labels(matrix_names, MAX_CLASS_NAME_WIDTH),
        counts=counts[submatrix],
        row_fractions=row_fractions[submatrix],
        error_table=_build_error_table(error_counts, supports, class_names),
        class_table=_build_class_table(counts, assessment.predictions, class_names),
    )


def _build_error_table(
    error_counts: np.ndarray, supports: np.ndarray, class_names: list[str]
) -> TextTable:
    flat_indices = np.argsort(-error_counts, axis=None, kind="stable")[:MAX_MISCLASSIFICATION_COUNT]
    true_indices, predicted_indices = np.unravel_index(flat_indices, error_counts.shape)
    rows = []
    for true_index, predicted_index in zip(true_indices, predicted_indices, strict=True):
        count = error_counts[true_index, predicted_index]
        if count:
            names = [class_names[true_index], class_names[predicted_index]]
            rows.append([*names, format_number(count, 3), f"{count / supports[true_index]:.0%}"])
    return TextTable(["true class", "predicted class", "rows", "% of true class"], rows)


def _build_class_table(
    counts: np.ndarray, predictions: Predictions, class_names: list[str]
) -> TextTable:
    """Tabulate each class's metrics. Its expected count sums its predicted probabilities."""
    supports = counts.sum(axis=1)
    metrics = compute_per_class_metrics(counts)
    expected_counts = np.exp(predictions.log_probabilities) @ predictions.sample_weight
    rows = []
    for index, (name, support) in enumerate(zip(class_names, supports, strict=True)):
        fields = [f"{values[index]:.3f}" if support else "" for values in metrics.values()]
        rows.append([name, format_number(support, 3), f"{expected_counts[index]:,.0f}", *fields])
    return TextTable(["class", "support", "expected count", "precision", "recall", "F1"], rows)
