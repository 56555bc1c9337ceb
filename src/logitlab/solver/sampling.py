"""Importance sampling of the rows on which the Hessian is estimated.

A uniform sample would miss rare levels, so rows are sampled by leverage, in two stages. All fits
share a first sample, which depends only on the data (`RowSampleCache`). Each Hessian estimate then
subsamples it by the leverage at the fit's current coefficients (`RowSample.compute_leverage`).
"""

import threading
from dataclasses import dataclass

import numpy as np

from logitlab.design.design import BlockMatrix, Design

# The fraction of the first sample that is divided equally among the classes, to include rare ones.
CLASS_BALANCED_FRACTION = 0.25
ALL_ROWS_THRESHOLD = 0.7  # a sample of at least this fraction of the rows is replaced by all rows
MIN_HESSIAN_DIAGONAL = 1e-12  # avoids division by zero for a term that no sampled row has


@dataclass(frozen=True)
class RowSample:
    """A sample of the design's rows.

    Attributes:
        matrix: The stored terms of the sampled rows, written x_ji below for term j and row i.
        sample_weight: (fit_count, row_count). Divided by each row's inclusion probability, so that
            a weighted sum over the sample estimates that over all rows.
    """

    matrix: BlockMatrix
    sample_weight: np.ndarray

    def compute_moments(self, logit_hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute sum_i h_ki * x_ji and sum_i h_ki * x_ji^2, each (output_count, term_count).

        Args:
            logit_hessian: h = sample_weight * p * (1 - p), (output_count, row_count).
        """
        sums = self.matrix.transpose_matvec(logit_hessian)
        square_sums = sums.copy()
        for block in self.matrix.blocks:
            if block.squared is not block:  # indicators equal their squares
                square_sums[:, block.term_slice] = block.squared.transpose_matvec(logit_hessian)
        return sums, square_sums

    def compute_leverage(
        self, logit_hessian: np.ndarray, hessian_diagonal: np.ndarray, last_term_index: int
    ) -> np.ndarray:
        """Approximate each row's leverage as h_ki * sum_j x_ji^2 / hessian_diagonal_kj.

        Args:
            logit_hessian: h, (output_count, row_count).
            hessian_diagonal: For the stored terms, (output_count, term_count).
            last_term_index: Sparse blocks that start after this term are excluded from the sum.

        Returns:
            (output_count, row_count).
        """
        squared_blocks = [
            block.squared
            for block in self.matrix.blocks
            if not block.is_sparse or block.term_slice.start <= last_term_index
        ]
        inverse_diagonal = 1 / np.maximum(hessian_diagonal, MIN_HESSIAN_DIAGONAL)
        return logit_hessian * BlockMatrix(squared_blocks).matvec(inverse_diagonal, slice(None))


def _compute_row_importance(design: Design) -> np.ndarray:
    """Compute a distribution over the rows that favors rare levels, rare classes and outliers."""
    leverage = np.asarray(sum(block.compute_leverage() for block in design.blocks))
    inverse_class_size = 1 / np.bincount(design.labels)[design.labels]
    importance = (1 - CLASS_BALANCED_FRACTION) * leverage / leverage.sum()
    return importance + CLASS_BALANCED_FRACTION * inverse_class_size / inverse_class_size.sum()


def sample_by_importance(importance: np.ndarray, sample_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `sample_size` rows, with probabilities proportional to `importance`.

    This is systematic sampling: it takes equal steps through the cumulative probabilities. The
    rows are already in hash order, so it needs no random numbers.

    Returns:
        The indices of the sampled rows, and the inverse of each one's inclusion probability.
    """
    if np.count_nonzero(importance) <= sample_size:
        row_indices = np.flatnonzero(importance)
        return row_indices, np.ones(len(row_indices))
    probabilities = np.minimum(1, importance * (sample_size / importance.sum()))
    # Capping at 1 lowers the expected sample size, so rescale once more.
    probabilities = np.minimum(1, probabilities * (sample_size / probabilities.sum()))
    cumulative_counts = np.floor(np.cumsum(probabilities) + 0.5)
    row_indices = np.flatnonzero(np.diff(cumulative_counts, prepend=0))
    return row_indices, 1 / probabilities[row_indices]


class RowSampleCache:
    """The first-stage samples that all fits share, each drawn once. Thread-safe."""

    def __init__(self, design: Design, sample_weight: np.ndarray) -> None:
        self.design = design
        self.sample_weight = sample_weight
        self.importance = _compute_row_importance(design) * sample_weight.max(axis=0)
        self.samples_by_size: dict[int, RowSample] = {}
        self.lock = threading.Lock()

    def get_sample(self, requested_size: int) -> RowSample:
        """Return a sample. Its size is rounded up to a power of sqrt(2), so that few are drawn."""
        row_count = len(self.importance)
        sample_size = int(2 ** (np.ceil(2 * np.log2(requested_size)) / 2))
        if sample_size >= ALL_ROWS_THRESHOLD * row_count:
            sample_size = row_count
        with self.lock:
            if sample_size not in self.samples_by_size:
                self.samples_by_size[sample_size] = self._draw_sample(sample_size)
        return self.samples_by_size[sample_size]

    def _draw_sample(self, sample_size: int) -> RowSample:
        if sample_size == len(self.importance):
            return RowSample(self.design.select_rows(slice(None)), self.sample_weight)
        row_indices, inverse_probabilities = sample_by_importance(self.importance, sample_size)
        return RowSample(
            self.design.select_rows(row_indices),
            self.sample_weight[:, row_indices] * inverse_probabilities,
        )
