"""Screen single columns for target leakage, using only the non-test rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.data.free_text import Corpus
from logitlab.data.split import Split
from logitlab.data.table import Table
from logitlab.data.univariate_auc import compute_univariate_aucs, factorize_levels
from logitlab.runtime.feature import Feature
from logitlab.runtime.tokenizer import is_alphabetic

REASON_RELABELS_TARGET = "it only relabels the target"
REASON_PERFECT_PREDICTOR = "target leakage: it predicts the class perfectly"

MIN_LEAK_ROW_COUNT = 200  # from this many rows, a rule without errors is no coincidence
MIN_SUSPECT_ROW_COUNT = 40  # in a table, a class or a level, to suspect a leak
MIN_MINORITY_ROW_COUNT = 10  # rows outside the majority class, to judge a column at all
MAX_CODE_CARDINALITY = 20  # up to this many distinct numbers may be unordered category codes
MAX_TEXT_SAMPLE_SIZE = 2000  # rows whose tokens are examined
# Bounds the probability that a column's non-missing rows all have one class by chance.
MISSINGNESS_SIGNIFICANCE_LEVEL = 1e-12

# The suspicious ROC AUC if 0, 1, or at least 2 other columns exceed STRONG_AUC_THRESHOLD. An easy
# problem has many strong columns.
SUSPICIOUS_AUC_THRESHOLDS = (0.975, 0.99, 0.995)
STRONG_AUC_THRESHOLD = 0.8
# The strongest columns above this ROC AUC are examined on all rows, as is any suspicious column.
CANDIDATE_AUC_THRESHOLD = 0.55
MAX_CANDIDATE_COUNT = 20


@dataclass(frozen=True)
class LeakageScreening:
    """The result of `screen_for_leakage`.

    Attributes:
        table: The table, with leaking columns excluded.
        univariate_aucs: The ROC AUC of each remaining feature on its own.
        suspected_leaks: For each suspicious feature, a phrase that follows its name in a finding.
    """

    table: Table
    univariate_aucs: dict[str, float]
    suspected_leaks: dict[str, str]


def screen_for_leakage(table: Table, split: Split) -> LeakageScreening:
    """Exclude the columns that leak the target, and describe those that are suspicious.

    A leaking column stays if it is in `table.force_included`, or if no feature would remain.
    """
    row_indices = split.non_test_indices
    aucs = compute_univariate_aucs(table, row_indices, split.group_ids)
    candidates = {
        name: _LabeledColumn(table, table.columns[name].feature, row_indices, split.group_ids)
        for name in _select_candidates(aucs)
    }
    for reason, is_leak in (
        (REASON_RELABELS_TARGET, _LabeledColumn.is_target_relabeling),
        (REASON_PERFECT_PREDICTOR, _LabeledColumn.is_perfect_predictor),
    ):
        leaking_names = [
            name
            for name, column in candidates.items()
            if name not in table.force_included and is_leak(column)
        ]
        if len(leaking_names) < len(aucs):
            table = table.exclude_columns(leaking_names, reason)
            for name in leaking_names:
                del aucs[name]
                del candidates[name]

    suspected_leaks = {}
    if len(aucs) > 1:
        other_strong_count = sum(auc > STRONG_AUC_THRESHOLD for auc in aucs.values()) - 1
        for name, column in candidates.items():
            if description := column.describe_suspected_leak(aucs[name], other_strong_count):
                suspected_leaks[name] = description
    text_indices = row_indices[:: 1 + len(row_indices) // MAX_TEXT_SAMPLE_SIZE]
    for feature in table.features:
        if feature.kind.is_tokenized:
            if description := _describe_leaking_token(table, feature.name, text_indices):
                suspected_leaks[feature.name] = description
    return LeakageScreening(table, aucs, suspected_leaks)


def _select_candidates(aucs: dict[str, float]) -> list[str]:
    """Return the columns to examine on all rows, by decreasing ROC AUC."""
    names = [name for name, auc in aucs.items() if auc > CANDIDATE_AUC_THRESHOLD]
    names.sort(key=lambda name: -aucs[name])
    return [
        name
        for rank, name in enumerate(names)
        if rank < MAX_CANDIDATE_COUNT or aucs[name] >= SUSPICIOUS_AUC_THRESHOLDS[0]
    ]


def _describe_leaking_token(table: Table, name: str, row_indices: np.ndarray) -> str | None:
    """Describe a token of the text column `name` that occurs in exactly the rows of one class.

    Such a token may have been written after the outcome was known.
    """
    if len(row_indices) < MIN_LEAK_ROW_COUNT:
        return None
    corpus = Corpus.from_texts(table.frame[name].iloc[row_indices])
    labels = table.labels[row_indices]
    total_counts = corpus.has_token.sum(axis=0)
    for label, class_size in enumerate(np.bincount(labels)):
        if class_size < MIN_SUSPECT_ROW_COUNT:
            continue
        class_counts = corpus.has_token[labels == label].sum(axis=0)
        tokens = corpus.vocabulary[(class_counts == class_size) & (total_counts == class_size)]
        if len(tokens):
            example = max(sorted(tokens), key=lambda token: (is_alphabetic(token), len(token)))
            return f"has {example!r} in exactly the rows of class {table.classes[label]}"
    return None


class _LabeledColumn:
    """One column's integer codes and the labels, on a subset of the rows.

    Rows of one group that have the same code and label count once.

    Attributes:
        codes: Each row's code. Missing values have the last one.
        is_ordered: Whether the column is continuous, so that its codes increase with its values.
        row_count: The number of rows before those of one group were merged.
    """

    def __init__(
        self, table: Table, feature: Feature, row_indices: np.ndarray, group_ids: np.ndarray | None
    ) -> None:
        raw_values = table.frame[feature.name].iloc[row_indices]
        labels = table.labels[row_indices]
        if feature.is_continuous:
            unique_values, codes = np.unique(feature.parse_values(raw_values), return_inverse=True)
            missing_code = int(np.count_nonzero(~np.isnan(unique_values)))
        else:
            levels = factorize_levels(feature, raw_values)
            codes = levels.codes
            missing_code = sum(map(bool, levels.unique_values))
        if group_ids is not None:
            rows = pd.DataFrame({"group": group_ids[row_indices], "code": codes, "label": labels})
            is_first = ~rows.duplicated().to_numpy()
            codes = codes[is_first]
            labels = labels[is_first]
        self.classes = table.classes
        self.row_count = len(row_indices)
        self.is_ordered = feature.is_continuous
        self.codes = codes
        self.labels = labels
        self.is_missing = codes >= missing_code
        self.class_counts = np.bincount(labels, minlength=len(table.classes))

    def is_target_relabeling(self) -> bool:
        """Return whether the codes and the classes correspond one to one."""
        code_count = np.count_nonzero(np.bincount(self.codes))
        class_count = np.count_nonzero(self.class_counts)
        return bool(code_count == class_count > 1 and self._is_in_pure_bin(self.codes).all())

    def is_perfect_predictor(self) -> bool:
        """Return whether a simple rule on this column alone classifies every row correctly.

        Along a continuous column, the class may change at most twice for each class but one. A
        level that occurs once is pure trivially, so all such levels must have the same class.
        """
        if not self._has_enough_rows(MIN_LEAK_ROW_COUNT):
            return False
        if not self._is_in_pure_bin(self.codes).all():
            return False
        code_counts = np.bincount(self.codes)
        if self.is_ordered:
            code_labels = np.zeros(len(code_counts), int)
            code_labels[self.codes] = self.labels
            if self.is_missing.any():
                code_labels = code_labels[:-1]
            class_change_count = np.count_nonzero(np.diff(code_labels))
            if class_change_count <= 2 * (len(self.classes) - 1):
                return True
            if len(code_counts) > MAX_CODE_CARDINALITY:
                return False
        singleton_labels = self.labels[code_counts[self.codes] == 1]
        return len(np.unique(singleton_labels)) <= 1

    def describe_suspected_leak(self, auc: float, other_strong_count: int) -> str | None:
        """Return why the column may leak the target, or None.

        Args:
            auc: The column's univariate ROC AUC.
            other_strong_count: The number of other columns above STRONG_AUC_THRESHOLD.
        """
        if not self._has_enough_rows(MIN_SUSPECT_ROW_COUNT):
            return None
        threshold_index = min(other_strong_count, len(SUSPICIOUS_AUC_THRESHOLDS) - 1)
        if auc >= SUSPICIOUS_AUC_THRESHOLDS[threshold_index]:
            return f"alone ranks the classes almost perfectly (ROC AUC {auc:.3f})"
        return self._describe_missingness_leak() or self._describe_partial_separation()

    def _describe_missingness_leak(self) -> str | None:
        """Describe a column whose non-missing rows all have one class, beyond chance."""
        present_labels = self.labels[~self.is_missing]
        if not len(present_labels) or (present_labels != present_labels[0]).any():
            return None
        label = present_labels[0]
        class_prior = self.class_counts[label] / self.class_counts.sum()
        if class_prior ** len(present_labels) >= MISSINGNESS_SIGNIFICANCE_LEVEL:
            return None
        return f"is non-missing only in rows of class {self.classes[label]}"

    def _describe_partial_separation(self) -> str | None:
        """Describe a column that separates at least half of the minority of two classes."""
        if len(self.classes) != 2:
            return None
        minority_label = int(self.class_counts.argmin())
        minority_count = self.class_counts[minority_label]
        separable_count = self._count_separable_rows(minority_label)
        if separable_count < max(MIN_LEAK_ROW_COUNT, minority_count / 2):
            return None
        return (
            f"alone identifies {separable_count / minority_count:.0%} of the rows of class "
            f"{self.classes[minority_label]} with no false positives"
        )

    def _count_separable_rows(self, label: int) -> int:
        """Count the rows of class `label` in large bins that contain no other class.

        The bins are the levels. A continuous column has four: below, within and above the range of
        the other classes, and missing.
        """
        bin_indices = self.codes
        other_codes = self.codes[(self.labels != label) & ~self.is_missing]
        if self.is_ordered and len(other_codes):
            bin_indices = np.digitize(self.codes, [other_codes.min(), other_codes.max() + 1])
            bin_indices[self.is_missing] = 3
        is_in_large_bin = np.bincount(bin_indices)[bin_indices] >= MIN_SUSPECT_ROW_COUNT
        is_separable = self._is_in_pure_bin(bin_indices) & is_in_large_bin
        return int(np.count_nonzero(is_separable & (self.labels == label)))

    def _has_enough_rows(self, min_row_count: int) -> bool:
        minority_count = self.class_counts.sum() - self.class_counts.max()
        return bool(self.row_count >= min_row_count and minority_count >= MIN_MINORITY_ROW_COUNT)

    def _is_in_pure_bin(self, bin_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose bin contains one class only."""
        bin_labels = np.zeros(bin_indices.max() + 1, int)
        bin_labels[bin_indices] = self.labels  # the label of any one row of each bin
        mismatch_counts = np.bincount(bin_indices, self.labels != bin_labels[bin_indices])
        return (mismatch_counts == 0)[bin_indices]
