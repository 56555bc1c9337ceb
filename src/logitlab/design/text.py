"""The bag-of-words terms of one text column, as a sparse matrix.

Each fit scales a token by how well it separates the classes in that fit's training rows, so that
the most discriminative tokens are penalized least (after Wang and Manning, "Baselines and
Bigrams", 2012). Let q be the class distribution of the rows with the token, smoothed with one
pseudo-row per class, and p the class distribution of all tokens. Then

    gain is proportional to (sum over the classes of (q - p) log(q / p)) ** (1 / 4)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from logitlab.data.entities import count_token_entities
from logitlab.data.free_text import Corpus
from logitlab.data.split import Folds
from logitlab.design.block import Block, BlockInputs, RowIndexer, Scaling, Standardization
from logitlab.design.memo import MemoCache
from logitlab.design.sliced_ell import SLICE_LENGTH, SlicedEllMatrix, tf_sliced_ell_matvec
from logitlab.metrics import to_frequency_weights
from logitlab.runtime.effects import Effect, create_effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.tokenizer import compute_l2_scale

# The squared norm of an average row's scaled terms. At this norm, the penalty that suits
# standardized numbers suits tokens too. Below FULL_NORM_ROW_COUNT it is proportional to the rows.
TARGET_SQUARED_NORM = 64
FULL_NORM_ROW_COUNT = 4000
NORM_EPSILON = 1e-30  # avoids 0 / 0 when every gain is 0
TOKEN_COST = 10  # the time of one token occurrence in a product, in multiplications
# Tokens co-occur, so the curvature along a step in many of them is about this many times the
# Hessian's diagonal.
COOCCURRENCE_HESSIAN_FACTOR = 6


def build_vocabulary(
    corpus: Corpus,
    row_indices: np.ndarray,
    entity_ids: np.ndarray | None,
    min_entity_count: int,
    max_size: int,
) -> tuple[list[str], csr_array]:
    """Select the `max_size` most frequent tokens that `min_entity_count` entities share.

    Only the rows `row_indices` count, and `entity_ids` aligns with them.

    Returns:
        The tokens by descending frequency, and their occurrence matrix (row_count, token_count).
    """
    has_token = corpus.has_token[row_indices]
    entity_counts = count_token_entities(has_token, entity_ids)
    candidates = np.flatnonzero(entity_counts >= min_entity_count)
    order = np.lexsort((corpus.vocabulary[candidates].astype(str), -entity_counts[candidates]))
    selected = candidates[order[:max_size]]
    # The conversion back to CSR sorts each row's tokens, whatever the order of the file.
    return corpus.vocabulary[selected].tolist(), has_token.tocsc()[:, selected].tocsr()


@dataclass(frozen=True, eq=False)
class TextBlock(Block):
    """A sparse block with one term per token.

    Attributes:
        matrix: X', (row_count, term_count). Each token of a row has the value 1 / sqrt(number of
            the row's tokens).
        gain, mean: (fit_count, term_count). Each token's scale factor and its stored mean.
        std: (term_count,). The standard deviation of the stored terms in the full fit.
        min_relative_improvement: The fraction by which the feature must clearly reduce the loss
            to be selected. None if the user forces its inclusion.
        memo: Values derived from `matrix`. Reindexed copies in other designs share it.
    """

    feature: Feature
    matrix: csr_array
    gain: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min_relative_improvement: float | None
    memo: MemoCache
    is_sparse: ClassVar[bool] = True

    @classmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self | None:
        """Return None, because each text feature has its own block: see `from_token_matrix`."""
        return None

    @classmethod
    def from_token_matrix(
        cls,
        inputs: BlockInputs,
        feature: Feature,
        has_token: csr_array,
        min_relative_improvement: float | None,
    ) -> Self:
        """Build the block of `feature` from its occurrence matrix, with terms from index 0."""
        folds = inputs.folds
        sample_weight = to_frequency_weights(inputs.sample_weight)
        row_lengths = np.diff(has_token.indptr)
        row_values = compute_l2_scale(row_lengths)

        total_weight = folds.sum_per_fit(sample_weight)
        sums = _sum_by_token(folds, has_token, sample_weight * row_values)
        sums_of_squares = _sum_by_token(folds, has_token, sample_weight * row_values**2)
        mean = sums[:, 0] / total_weight[:, None]
        mean_square = sums_of_squares[:, 0] / total_weight[:, None]
        class_counts = _sum_by_token(
            folds, has_token, sample_weight, inputs.labels, inputs.labels.max() + 1
        )
        stored_values: np.ndarray = np.repeat(row_values.astype(inputs.dtype), row_lengths)
        return cls(
            term_slice=slice(0, has_token.shape[1]),
            feature=feature,
            matrix=csr_array((stored_values, has_token.indices, has_token.indptr), has_token.shape),
            gain=_compute_gain(class_counts, mean_square, total_weight),
            mean=mean,
            std=np.sqrt(np.abs(mean_square[0] - mean[0] ** 2)),
            min_relative_improvement=min_relative_improvement,
            memo=MemoCache(),
        )

    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        return (self.select_rows(row_slice).matrix @ coefficients.T).T

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        return residual.astype(self.matrix.dtype) @ self.matrix

    def to_dense(self, term_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        return self.matrix[row_indices][:, term_indices].toarray().T

    @cached_property
    def squared(self) -> Self:
        matrix = self.matrix
        squared_matrix = csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        return replace(self, matrix=squared_matrix, memo=MemoCache())

    def select_rows(self, row_indexer: RowIndexer) -> Self:
        if not isinstance(row_indexer, slice) or row_indexer.step:
            return replace(self, matrix=self.matrix[row_indexer], memo=MemoCache())
        row_count = self.matrix.shape[0]
        start, stop, _ = row_indexer.indices(row_count)
        if stop - start == row_count:
            return self
        return replace(self, matrix=_get_row_view(self.matrix, start, stop), memo=MemoCache())

    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        offset = -self.mean * self.gain if center_all else np.zeros_like(self.gain)
        return Scaling.from_gain_and_offset(self.gain, offset)

    @property
    def matvec_cost(self) -> int:
        return 1 + TOKEN_COST * self.matrix.nnz // self.matrix.shape[0]

    def compute_rounding_scale(
        self, coefficients: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        return self.matrix[row_indices] @ coefficients

    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> float:
        effects[self.feature.name] = create_effect(
            self.feature, coefficients.T.copy(), self.mean[fit_index]
        )
        return 0

    @property
    def feature_slices(self) -> dict[str, slice]:
        return {self.feature.name: self.term_slice}

    @property
    def standardization(self) -> Standardization:
        return Standardization(np.zeros_like(self.std), np.ones_like(self.std), self.std)

    # TensorFlow, for mini-batches. `solver.token_matrix` has faster products over all rows.

    @property
    def sliced_ell(self) -> SlicedEllMatrix:
        return self.memo.get_or_compute(
            SlicedEllMatrix, lambda: SlicedEllMatrix.from_csr(self.matrix)
        )

    @property
    def row_token_values(self) -> np.ndarray:
        """The value that all tokens of a row have in `matrix`, (row_count,)."""
        return compute_l2_scale(np.diff(self.matrix.indptr))

    @property
    def tf_row_data(self) -> np.ndarray:
        """The slices of all rows as one batch: see `SlicedEllMatrix.index_batches`."""
        return self.sliced_ell.index_all_rows()

    @property
    def tf_constants(self) -> tuple[np.ndarray, ...]:
        """The token indices and the token value of each slice. The padding slice has value 0."""
        slice_values = np.repeat(self.row_token_values, self.sliced_ell.slice_counts)
        return self.sliced_ell.column_indices, np.r_[0, slice_values]

    @staticmethod
    def tf_compute_terms(tf: Any, constants: Sequence[Any], row_data: Any, dense_terms: Any) -> Any:
        all_token_indices, all_slice_values = constants
        slice_indices = row_data[0]
        row_indices = row_data[1]
        row_count = dense_terms.shape[1]
        token_indices = tf.gather(all_token_indices, slice_indices)
        slice_values = tf.gather(all_slice_values, slice_indices)
        # The maximum of an empty segment is the lowest float, so `relu` gives an empty row 0.
        row_values = tf.nn.relu(tf.math.unsorted_segment_max(slice_values, row_indices, row_count))
        return token_indices, tf.cast(row_values, dense_terms.dtype), row_indices, row_count

    @staticmethod
    def tf_matvec(tf: Any, coefficients: Any, terms: Any) -> Any:
        token_indices, row_values, row_indices, row_count = terms
        indices_by_position = tf.unstack(token_indices, axis=1)
        sums = tf_sliced_ell_matvec(tf, coefficients, indices_by_position, row_indices, row_count)
        return sums * row_values

    @staticmethod
    def tf_transpose_matvec(tf: Any, residual: Any, terms: Any, term_count: int) -> Any:
        token_indices, row_values, row_indices, _ = terms
        slice_residual = tf.gather(tf.transpose(residual * row_values), row_indices)
        token_residual = tf.tile(slice_residual[:, None], [1, SLICE_LENGTH, 1])
        # The extra segment collects the padding.
        gradient = tf.math.unsorted_segment_sum(token_residual, token_indices, term_count + 1)
        return tf.transpose(gradient[:term_count])


def _sum_by_token(
    folds: Folds,
    has_token: csr_array,
    row_values: np.ndarray,
    labels: np.ndarray | int = 0,
    class_count: int = 1,
) -> np.ndarray:
    """Sum `row_values` over each fit's training rows that have each token, by class.

    Returns:
        (fit_count, class_count, token_count). By default all rows are in one class.
    """
    row_count, token_count = has_token.shape
    partition_sizes = np.diff(folds.partition_offsets)
    partition_count = len(partition_sizes)
    stratum_indices = np.repeat(np.arange(partition_count) * class_count, partition_sizes) + labels
    values_by_stratum = csr_array(
        (row_values, (stratum_indices, np.arange(row_count))),
        (partition_count * class_count, row_count),
    )
    sums = (values_by_stratum @ has_token).toarray().reshape(-1, class_count, token_count)
    return np.tensordot(folds.training_partition_mask, sums, 1)


def _compute_gain(
    class_counts: np.ndarray, mean_square: np.ndarray, total_weight: np.ndarray
) -> np.ndarray:
    """Compute the gain in the module's docstring, normalized to TARGET_SQUARED_NORM.

    Args:
        class_counts: (fit_count, class_count, token_count). The weighted rows with each token.
        mean_square: (fit_count, token_count). The mean square of each stored term.
        total_weight: (fit_count,). The weighted row count of each fit.

    Returns:
        (fit_count, token_count), with 0 for a token that is in none of a fit's rows.
    """
    class_count = class_counts.shape[1]
    p = class_counts.sum(axis=2, keepdims=True) + 1
    p /= p.sum(axis=1, keepdims=True)
    q = (class_counts + class_count * p) / (class_counts.sum(axis=1, keepdims=True) + class_count)
    divergence = ((q - p) * np.log(q / p)).sum(axis=1).clip(0)
    gain = np.where(mean_square > 0, divergence**0.25, 0)

    target_norm = TARGET_SQUARED_NORM * np.minimum(total_weight / FULL_NORM_ROW_COUNT, 1)
    stored_norm = mean_square.sum(axis=1)
    scaled_norm = np.vecdot(mean_square, gain**2) + NORM_EPSILON
    return gain * np.sqrt(target_norm * stored_norm / scaled_norm)[:, None]


def _get_row_view(matrix: csr_array, start: int, stop: int) -> csr_array:
    """Return `matrix[start:stop]` without the copy of the data that SciPy would make."""
    row_offsets = matrix.indptr[start : stop + 1]
    entry_slice = slice(row_offsets[0], row_offsets[-1])
    view = csr_array((stop - start, matrix.shape[1]), dtype=matrix.dtype)
    view.data = matrix.data[entry_slice]
    view.indices = matrix.indices[entry_slice]
    view.indptr = row_offsets - row_offsets[0]
    return view
