"""Estimate the ROC AUC of each column on its own, without fitting a model.

Each column is binned, and a sample of rows is divided into two folds. The class rates of the bins
in one fold rank the rows of the other, so a high-cardinality column gains nothing by overfitting.
"""

from itertools import batched

import numpy as np
import pandas as pd

from logitlab.data.factorization import FactorizedColumn
from logitlab.data.free_text import is_nonempty_text
from logitlab.data.table import Table
from logitlab.runtime.feature import Feature

SAMPLE_ROW_COUNT = 4000  # divided equally among the classes
MIN_CLASS_SAMPLE_SIZE = 20  # a class's quota, however many classes there are
MAX_BIN_COUNT = 32
ROWS_PER_BIN = 20  # a smaller sample gets fewer bins, down to two for each class
BIN_EDGE_TOLERANCE = 1e-9  # absorbs the rounding error of a cumulative sum at a bin edge
CHUNK_ELEMENT_COUNT = 2**21  # bounds the arrays of the columns that are processed together


def compute_univariate_aucs(
    table: Table, row_indices: np.ndarray, group_ids: np.ndarray | None
) -> dict[str, float]:
    """Return each feature's macro-averaged one-vs-rest ROC AUC, by name.

    Args:
        table: The table.
        row_indices: The rows to sample from.
        group_ids: The group of each row of `table`, if any. A group stays in one fold.
    """
    class_count = len(table.classes)
    row_indices = _sample_by_class(table.labels, row_indices, class_count)
    labels = table.labels[row_indices]
    row_count = len(row_indices)
    if group_ids is None:
        fold_indices = np.arange(row_count) % 2
    else:
        fold_indices = np.unique_inverse(group_ids[row_indices]).inverse_indices % 2
    stratum_indices = fold_indices * class_count + labels

    max_pair_count = MAX_BIN_COUNT // 2  # the bin count is even
    min_pair_count = min(class_count, max_pair_count)
    bin_count = 2 * int(np.clip(row_count // (2 * ROWS_PER_BIN), min_pair_count, max_pair_count))
    balanced_weight = 1 / np.bincount(labels)[labels]
    balanced_weight /= balanced_weight.sum()
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // max(row_count, 2 * bin_count * class_count))

    aucs: dict[str, float] = {}
    continuous_features = [feature for feature in table.features if feature.is_continuous]
    for features in batched(continuous_features, chunk_size, strict=False):
        values = np.array(
            [feature.parse_values(table.frame[feature.name])[row_indices] for feature in features]
        )
        codes = _bin_columns(values, balanced_weight, bin_count)
        chunk_aucs = _compute_aucs(codes, stratum_indices, class_count)
        for feature, auc in zip(features, chunk_aucs.tolist(), strict=True):
            aucs[feature.name] = auc
    for feature in table.features:
        if not feature.is_continuous:
            codes = factorize_levels(feature, table.frame[feature.name].iloc[row_indices]).codes
            aucs[feature.name] = float(_compute_aucs(codes[None], stratum_indices, class_count)[0])
    return aucs


def factorize_levels(feature: Feature, raw_values: pd.Series) -> FactorizedColumn:
    """Return the levels of a non-continuous column. Text has two: present and missing."""
    if feature.kind.is_tokenized:
        return FactorizedColumn(np.where(is_nonempty_text(raw_values), 0, 1), ["present", ""])
    return FactorizedColumn.from_series(raw_values).merge_spelling_variants()


def _sample_by_class(labels: np.ndarray, row_indices: np.ndarray, class_count: int) -> np.ndarray:
    """Return a systematic sample of `row_indices`, sorted by class. Rare classes keep all rows."""
    row_indices = row_indices[np.argsort(labels[row_indices], kind="stable")]
    class_sizes = np.bincount(labels[row_indices], minlength=class_count)
    class_starts = np.cumsum(class_sizes) - class_sizes
    ranks_in_class = np.arange(len(row_indices)) - np.repeat(class_starts, class_sizes)
    class_quota = max(MIN_CLASS_SAMPLE_SIZE, SAMPLE_ROW_COUNT // class_count)
    strides = np.repeat(1 + class_sizes // class_quota, class_sizes)
    return row_indices[ranks_in_class % strides == 0]


def _bin_columns(values: np.ndarray, sample_weight: np.ndarray, bin_count: int) -> np.ndarray:
    """Assign `values` to weighted quantile bins. Equal values share a bin.

    Args:
        values: Shape (column_count, row_count).
        sample_weight: Shape (row_count,), with a sum of 1.
        bin_count: The number of quantile bins. Missing values get the extra bin `bin_count`.

    Returns:
        Bin indices, in the shape of `values`.
    """
    order = np.argsort(values, axis=1)
    sorted_values = np.take_along_axis(values, order, axis=1)
    sorted_weight = sample_weight[order]
    weight_below = sorted_weight.cumsum(axis=1) - sorted_weight
    # A tied value inherits the cumulative weight of the first value in its run.
    is_tied = sorted_values[:, 1:] == sorted_values[:, :-1]
    weight_below[:, 1:][is_tied] = 0
    weight_below = np.maximum.accumulate(weight_below, axis=1)
    sorted_codes = (weight_below * bin_count + BIN_EDGE_TOLERANCE).astype(int)
    sorted_codes[np.isnan(sorted_values)] = bin_count
    codes = np.empty_like(order)
    np.put_along_axis(codes, order, sorted_codes, axis=1)
    return codes


def _compute_aucs(codes: np.ndarray, stratum_indices: np.ndarray, class_count: int) -> np.ndarray:
    """Compute the two-fold cross-validated ROC AUC of binned columns.

    For each class, the AUC is the fraction of (positive, negative) pairs of rows in one fold whose
    bins the other fold ranks correctly. A pair within one bin counts as one half.

    Args:
        codes: Bin indices, of shape (column_count, row_count).
        stratum_indices: Each row's fold x `class_count` + label, of shape (row_count,).
        class_count: The number of classes.

    Returns:
        The mean over the classes that have such pairs, or else 0.5, of shape (column_count,).
    """
    column_count = len(codes)
    bin_count = codes.max() + 1
    shape = (column_count, 2, class_count, bin_count)  # axis 1 is the fold
    column_offsets = np.arange(column_count)[:, None] * 2 * class_count
    flat_indices = (column_offsets + stratum_indices) * bin_count + codes
    positives = np.bincount(flat_indices.ravel(), minlength=np.prod(shape)).reshape(shape)
    negatives = positives.sum(axis=2, keepdims=True) - positives
    positive_totals = positives.sum(axis=3, keepdims=True)
    negative_totals = negatives.sum(axis=3, keepdims=True)

    # Each bin's class rate is smoothed by one row at the class prior.
    class_priors = positive_totals / np.maximum(positive_totals + negative_totals, 1)
    class_rates = (positives + class_priors) / (positives + negatives + 1)
    other_fold_order = np.argsort(class_rates[:, ::-1], axis=3, kind="stable")
    positives = np.take_along_axis(positives, other_fold_order, axis=3)
    negatives = np.take_along_axis(negatives, other_fold_order, axis=3)

    negatives_below = negatives.cumsum(axis=3) - negatives / 2
    concordant_counts = (positives * negatives_below).sum(axis=(1, 3))
    pair_counts = (positive_totals * negative_totals).sum(axis=(1, 3))
    has_pairs = pair_counts[0] > 0
    if not has_pairs.any():
        return np.full(column_count, 0.5)
    return (concordant_counts[:, has_pairs] / pair_counts[:, has_pairs]).mean(axis=1)
