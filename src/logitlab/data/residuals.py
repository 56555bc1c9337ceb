"""Measure the correlation between the labels of linked rows that the columns do not explain.

The residuals are those of a one-vs-rest logistic model whose log odds are a sum of step functions,
one for each column, fitted by backfitting. The key search fits it on one row of each group, so
that it cannot memorize a group's label.

`targets` and `residuals` have shape (output_count, row_count); see `encode_labels`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri, expit, logit

BIN_COUNT = 8  # quantile bins of a continuous column
MAX_OUTPUT_COUNT = 8  # further classes are merged with these, which bounds the cost
MIN_ROWS_PER_LEVEL = 10  # a category with fewer would absorb the labels of single groups
BACKFITTING_PASS_COUNT = 3
MAX_STEP = 2  # bounds a Newton step in the log odds, so that it does not overshoot
HESSIAN_DAMPING = 0.25  # the variance p (1 - p) of one more row in each bin, at p = 0.5
SIGNIFICANCE_LEVEL = 0.002  # of the score test that a column has an effect
MIN_DENOMINATOR = 1e-12  # prevents division by zero


class Correlation(NamedTuple):
    """A correlation of residuals, and its z-score under the hypothesis of independent rows."""

    value: float
    z_score: float


def encode_labels(labels: np.ndarray) -> np.ndarray:
    """Return one-hot `labels`, of shape (output_count, row_count). Two classes have one output."""
    outputs = labels % MAX_OUTPUT_COUNT
    last_output = outputs.max()
    first_output = 1 if last_output == 1 else 0
    return (outputs == np.arange(first_output, last_output + 1)[:, None]).astype(float)


def has_trend(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether the mean of `targets` differs significantly between bins of `values`."""
    standardized = targets - targets.mean(axis=1, keepdims=True)
    standardized /= np.maximum(standardized.std(axis=1, keepdims=True), MIN_DENOMINATOR)
    bin_indices = _bin_values(values, is_ordered=True)
    variances = np.ones(standardized.shape)
    return _compute_newton_step(bin_indices, standardized, variances, BIN_COUNT) is not None


def compute_residuals(
    values: np.ndarray, is_ordered: Sequence[bool], labels: np.ndarray, training_indices: np.ndarray
) -> np.ndarray:
    """Fit the additive model, and return the targets minus its probabilities for all rows.

    Args:
        values: Comparable values, of shape (column_count, row_count).
        is_ordered: Whether each column is continuous.
        labels: Class indices, of shape (row_count,).
        training_indices: The rows to fit.
    """
    targets = encode_labels(labels)
    training_targets = targets[:, training_indices]
    class_counts = training_targets.sum(axis=1, keepdims=True)
    class_priors = (class_counts + 0.5) / (len(training_indices) + 1)
    logits = np.repeat(logit(class_priors), len(labels), axis=1)
    probabilities = expit(logits[:, training_indices])
    binned_columns = list(map(_bin_values, values, is_ordered, strict=True))
    for _ in range(BACKFITTING_PASS_COUNT):
        for bin_indices in binned_columns:
            residuals = training_targets - probabilities
            variances = probabilities * (1 - probabilities)
            bin_count = bin_indices.max() + 1
            training_bins = bin_indices[training_indices]
            step = _compute_newton_step(training_bins, residuals, variances, bin_count)
            if step is not None:
                logits += step[:, bin_indices]
                probabilities = expit(logits[:, training_indices])
    return targets - expit(logits)


def compute_group_correlation(residuals: np.ndarray, group_ids: np.ndarray) -> Correlation:
    """Return the intraclass correlation of `residuals`, over the groups of two or more rows.

    With S a group's sum of centered residuals, Q their sum of squares and k its size, this is
    sum((|S|^2 - Q) / (k - 1)) / sum(Q). The standard error assumes independent rows.
    """
    is_linked = np.bincount(group_ids)[group_ids] > 1
    if not is_linked.any():
        return Correlation(0.0, 0.0)
    group_ids = group_ids[is_linked]
    residuals = residuals[:, is_linked]
    residuals = residuals - residuals.mean(axis=1, keepdims=True)

    row_squares = np.square(residuals).sum(axis=0)
    group_squares = np.bincount(group_ids, row_squares)
    squared_group_sums = sum(np.bincount(group_ids, output) ** 2 for output in residuals)
    partner_counts = np.maximum(np.bincount(group_ids) - 1, 1)
    covariance = np.sum((squared_group_sums - group_squares) / partner_counts)

    pair_squares = group_squares**2 - np.bincount(group_ids, row_squares**2)
    output_dof = max(1, len(residuals) - 1)
    variance = 2 * np.sum(pair_squares / partner_counts**2) / output_dof
    return Correlation(
        value=float(covariance / max(row_squares.sum(), MIN_DENOMINATOR)),
        z_score=float(covariance / np.sqrt(max(variance, MIN_DENOMINATOR))),
    )


def compute_pair_correlation(
    residuals: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray
) -> Correlation:
    """Return the correlation of `residuals` between the rows of two aligned index arrays."""
    row_indices = np.concatenate([first_indices, second_indices])
    pair_ids = np.tile(np.arange(len(first_indices)), 2)
    return compute_group_correlation(residuals[:, row_indices], pair_ids)


def _bin_values(values: np.ndarray, is_ordered: bool) -> np.ndarray:
    """Return each row's quantile bin if `is_ordered`, and otherwise its level code."""
    if not is_ordered:
        return pd.factorize(values)[0]
    edge_ranks = np.arange(1, BIN_COUNT) * len(values) // BIN_COUNT
    return np.searchsorted(np.sort(values)[edge_ranks], values)


def _compute_newton_step(
    bin_indices: np.ndarray, residuals: np.ndarray, variances: np.ndarray, bin_count: int
) -> np.ndarray | None:
    """Compute each bin's Newton step, sum(residuals) / (sum(variances) + HESSIAN_DAMPING).

    Args:
        bin_indices: Each row's bin, of shape (row_count,).
        residuals: Shape (output_count, row_count).
        variances: The variances of `residuals`, of the same shape.
        bin_count: An upper bound on `bin_indices`, exclusive.

    Returns:
        The clipped step, of shape (output_count, bin_count). None if there are too many bins for
        the rows, or if a score test finds no effect.
    """
    dof = np.count_nonzero(np.bincount(bin_indices)) - 1
    if not 0 < dof <= max(BIN_COUNT, len(bin_indices) / MIN_ROWS_PER_LEVEL):
        return None
    gradients = np.array([np.bincount(bin_indices, output, bin_count) for output in residuals])
    hessians = np.array([np.bincount(bin_indices, output, bin_count) for output in variances])
    step = gradients / (hessians + HESSIAN_DAMPING)
    chi_squared = np.vdot(gradients, step)
    critical_value = chdtri(dof * len(residuals), SIGNIFICANCE_LEVEL)
    return step.clip(-MAX_STEP, MAX_STEP) if chi_squared > critical_value else None
