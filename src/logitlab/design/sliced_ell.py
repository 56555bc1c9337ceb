"""A binary sparse matrix in a sliced ELLPACK format, with the static shapes of compiled code.

Each row's column indices are split into slices of SLICE_LENGTH. The last slice is padded with
`column_count`, one past the last valid index. A product gathers and sums the values of each
slice's columns, and then sums each row's slices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

SLICE_LENGTH = 8  # column indices per slice


@dataclass(frozen=True)
class SlicedEllMatrix:
    """The sparsity pattern of a matrix M, whose nonzero entries are all 1.

    Attributes:
        column_indices: (slice_count, SLICE_LENGTH). Slice 0 holds only padding.
        first_slice_indices: (row_count,). The first of each row's consecutive slices.
        slice_counts: (row_count,). The number of each row's slices.
    """

    column_indices: np.ndarray
    first_slice_indices: np.ndarray
    slice_counts: np.ndarray

    @classmethod
    def from_csr(cls, matrix: csr_array) -> SlicedEllMatrix:
        row_lengths = np.diff(matrix.indptr)
        slice_counts = -(-row_lengths // SLICE_LENGTH)  # ceiling division
        first_slice_indices = 1 + np.cumsum(slice_counts) - slice_counts

        is_filled = np.ones((1 + slice_counts.sum(), SLICE_LENGTH), bool)
        is_filled[0] = False
        remainders = row_lengths % SLICE_LENGTH
        is_padded = remainders > 0
        padded_slice_indices = (first_slice_indices + slice_counts - 1)[is_padded]
        is_filled[padded_slice_indices] = np.arange(SLICE_LENGTH) < remainders[is_padded, None]

        column_indices = np.full(is_filled.shape, matrix.shape[1], np.int32)
        column_indices[is_filled] = matrix.indices
        return cls(column_indices, first_slice_indices, slice_counts)

    def index_batches(self, batches: np.ndarray, min_capacity: int) -> np.ndarray:
        """List the slices of each batch of rows.

        Args:
            batches: (batch_count, batch_size). Row indices, padded with -1.
            min_capacity: The minimum length of the result's last axis.

        Returns:
            (batch_count, 2, capacity), padded with zeros. `[:, 0]` holds the slice indices, and
            `[:, 1]` the position of each slice's row in its batch.
        """
        batch_slice_counts = np.where(batches >= 0, self.slice_counts[batches], 0)
        batch_end_offsets = batch_slice_counts.cumsum(axis=1)
        capacity = max(min_capacity, batch_end_offsets.max())
        indices = np.zeros((len(batches), 2, capacity), np.int32)
        for batch_index, row_indices in enumerate(batches):
            slice_counts = batch_slice_counts[batch_index]
            end_offsets = batch_end_offsets[batch_index]
            slice_indices, row_positions = indices[batch_index, :, : end_offsets[-1]]
            # A row's slices are consecutive both in the matrix and in the batch.
            shifts = self.first_slice_indices[row_indices] - end_offsets + slice_counts
            slice_indices[:] = np.repeat(shifts, slice_counts)
            slice_indices += np.arange(end_offsets[-1], dtype=np.int32)
            row_positions[:] = np.repeat(np.arange(len(row_indices), dtype=np.int32), slice_counts)
        return indices

    def index_all_rows(self, multiple: int = 1) -> np.ndarray:
        """Index all rows as one batch, (2, capacity), where `multiple` divides the capacity."""
        slice_count = len(self.column_indices)
        capacity = slice_count + -slice_count % multiple
        return self.index_batches(np.arange(len(self.slice_counts))[None], capacity)[0]


def tf_sliced_ell_matvec(
    tf: Any, factors: Any, column_indices: Sequence[Any], row_indices: Any, row_count: int
) -> Any:
    """Compute factors M'.

    Args:
        tf: The TensorFlow module.
        factors: (output_count, column_count).
        column_indices: One tensor (slice_count,) for each of the SLICE_LENGTH positions.
        row_indices: (slice_count,). The row of each slice.
        row_count: The row count of M.

    Returns:
        (output_count, row_count).
    """
    padded_factors = tf.pad(tf.transpose(factors), [[0, 1], [0, 0]])
    # One gather per position is far faster than a single gather of all positions.
    slice_sums = tf.add_n([tf.gather(padded_factors, indices) for indices in column_indices])
    return tf.transpose(tf.math.unsorted_segment_sum(slice_sums, row_indices, row_count))
