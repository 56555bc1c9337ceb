"""The interface of a term block: contiguous terms of a design that share one storage format.

Notation, which the modules of all block types share:

    X   the block's stored terms, (term_count, row_count)
    W   coefficients on those terms, (output_count, term_count)
    R   residuals, (output_count, row_count)

A block's two products are the logits W X (`matvec`) and the gradient R X' (`transpose_matvec`).
Both exist in NumPy, for prediction and for the Hessian, and as `tf_*` methods for the passes over
the rows. Those take TensorFlow as an argument, so that a design can be built without importing it.

A design serves several fits. Fit 0 is the full fit, and the others are cross-validation folds.

A new type of term is a subclass of `Block` in its own module, listed in `builder.BLOCK_TYPES`, and
an `Effect` in the runtime.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from logitlab.data.split import Folds
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature

# A `ComputedBlock` materializes this many elements of X at a time, which bounds its memory.
CHUNK_ELEMENT_COUNT = 2**17
MIN_CHUNK_ROW_COUNT = 256  # limits the overhead per chunk in a very wide block

RowIndexer = slice | np.ndarray


@dataclass(frozen=True)
class BlockInputs:
    """The data that blocks are built from.

    Attributes:
        features: The numeric and categorical features, fitted on `row_indices`.
        sparse_feature_names: The categorical features with too many levels for dense indicators.
        frame: All rows of the table.
        row_indices: The design's rows in `frame`. `labels` and `sample_weight` align with them.
        dtype: The floating-point type of the stored terms.
        parallel_map: A `map` that may use threads.
        monotonic_directions: The `GridVariable.monotonic_direction` of each monotonic column.
        uses_splines: If false, only a column with a gap in its values has knots.
    """

    features: Sequence[Feature]
    sparse_feature_names: frozenset[str]
    frame: pd.DataFrame
    row_indices: np.ndarray
    labels: np.ndarray
    sample_weight: np.ndarray
    folds: Folds
    dtype: type
    parallel_map: Any
    monotonic_directions: Mapping[str, int]
    uses_splines: bool


class Scaling(NamedTuple):
    """The affine map from the stored terms X to each fit's scaled and imputed terms:

        scaled = X * gain + offset + imputed_value * X[missing_indicator_index]

    Attributes:
        gain, offset, imputed_value: (fit_count, term_count).
        missing_indicator_index: (term_count,). The design index of the missing-value indicator
            of each term, or 0 if it has none.
    """

    gain: Any
    offset: Any
    imputed_value: Any
    missing_indicator_index: Any

    @classmethod
    def from_gain_and_offset(cls, gain: np.ndarray, offset: np.ndarray) -> Scaling:
        """Create the scaling of terms that need no imputation."""
        return cls(gain, offset, np.zeros_like(gain), np.zeros(gain.shape[1], np.int32))


class Standardization(NamedTuple):
    """The full fit's statistics of each term, in the table's original units.

    The standardized term is (value - center) / scale, and `std` is the standard deviation of the
    value. Each array is (term_count,).
    """

    center: np.ndarray
    scale: np.ndarray
    std: np.ndarray

    @classmethod
    def from_indicator_rates(cls, rates: np.ndarray) -> Standardization:
        """Describe 0/1 terms with the means `rates`. They are neither centered nor scaled."""
        std = np.sqrt(np.abs(rates * (1 - rates)))
        return cls(np.zeros_like(rates), np.ones_like(rates), std)


@dataclass(frozen=True, eq=False)
class TermMatrix(ABC):
    """The stored terms X that occupy `term_slice` of a design.

    The coefficients and term indices that its methods take cover these terms only.
    """

    term_slice: slice
    is_sparse: ClassVar[bool] = False

    @property
    def term_count(self) -> int:
        return self.term_slice.stop - self.term_slice.start

    @abstractmethod
    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        """Compute the logits W X[:, row_slice]."""

    @abstractmethod
    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        """Compute the gradient R X' over all rows."""

    @abstractmethod
    def to_dense(self, term_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return X[term_indices][:, row_indices], for the dense part of the Hessian."""

    @property
    @abstractmethod
    def squared(self) -> TermMatrix:
        """The elementwise square of X.

        Its `transpose_matvec` of the rows' second derivatives is the diagonal of the Hessian.
        """


@dataclass(frozen=True, eq=False)
class DenseMatrix(TermMatrix):
    """A `TermMatrix` that stores X as the array `values`."""

    values: np.ndarray

    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        return coefficients @ self.values[:, row_slice]

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        return residual.astype(self.values.dtype) @ self.values.T

    def to_dense(self, term_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        # Index first along the axis that gives the smaller intermediate copy.
        term_copy_size = len(term_indices) * self.values.shape[1]
        row_copy_size = self.term_count * len(row_indices)
        if term_copy_size < row_copy_size:
            return self.values[term_indices].take(row_indices, axis=1)
        values = self.values.take(row_indices, axis=1)
        return values if len(term_indices) == self.term_count else values[term_indices]

    @cached_property
    def squared(self) -> DenseMatrix:
        return DenseMatrix(self.term_slice, self.values**2)


@dataclass(frozen=True, eq=False)
class Block(TermMatrix):
    """A `TermMatrix` that also defines the scaling, penalty and runtime effects of its terms.

    The default implementations suit dense terms.
    """

    @classmethod
    @abstractmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self | None:
        """Build the block that follows `preceding_blocks`, or return None if it has no terms."""

    @abstractmethod
    def select_rows(self, row_indexer: RowIndexer) -> TermMatrix:
        """Return X[:, row_indexer] in a format that is fast for repeated products."""

    @abstractmethod
    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        """Compute each fit's scaling. The penalty applies to the coefficients of the scaled terms.

        Args:
            standardize: Whether continuous terms get zero mean and unit variance.
            center_all: Whether every term but the intercept is centered, indicators included.
        """

    @property
    def penalty_factors(self) -> np.ndarray:
        """Each term's multiplier of the penalty."""
        return np.ones(self.term_count)

    @property
    def sign_constraints(self) -> np.ndarray:
        """The required sign of each term's coefficient for the last class, or 0 for none."""
        return np.zeros(self.term_count)

    @property
    def matvec_cost(self) -> int:
        """The approximate number of multiplications per logit."""
        return self.term_count

    @property
    def one_hot_slices(self) -> list[slice]:
        """The design slices of the one-hot groups: indicators of which each row has exactly one."""
        return []

    def compute_leverage(self) -> np.ndarray | float:
        """Approximate each row's leverage. The sum over the rows is about `term_count`."""
        return 0

    def compute_rounding_scale(
        self, coefficients: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray | float:
        """Compute the magnitude that the rounding error of each row's logit is proportional to.

        `coefficients` is (term_count,).
        """
        return 0

    # Conversion to the table's original units

    @abstractmethod
    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> np.ndarray | float:
        """Convert one fit's coefficients W to runtime effects.

        Args:
            coefficients: W, on the stored terms.
            fit_index: The fit whose term means the effects use.
            effects: The effects of the preceding blocks by feature name, updated in place.

        Returns:
            The block's contribution to the intercept, broadcastable to (output_count,).
        """

    def compute_serving_offset(
        self, coefficients: np.ndarray, fit_index: int, row_slice: slice
    ) -> np.ndarray | float:
        """Compute the effects' logits minus `matvec`, for rows that the fit did not train on."""
        return 0

    @property
    def feature_slices(self) -> Mapping[str, slice]:
        """The design slices of the terms that the coefficient table reports, by feature name."""
        return {}

    @property
    def standardization(self) -> Standardization:
        return Standardization.from_indicator_rates(np.zeros(self.term_count))

    # TensorFlow

    @property
    @abstractmethod
    def tf_row_data(self) -> np.ndarray:
        """The per-row data, (..., row_count). Zeros must be valid, because they pad a batch."""

    @property
    def tf_constants(self) -> tuple[np.ndarray, ...]:
        """The arrays that `tf_compute_terms` needs for every batch."""
        return ()

    @staticmethod
    def tf_compute_terms(tf: Any, constants: Sequence[Any], row_data: Any, dense_terms: Any) -> Any:
        """Compute the `terms` argument of the two TensorFlow products for one batch of rows.

        Args:
            tf: The TensorFlow module.
            constants: `tf_constants`, as tensors.
            row_data: The batch's part of `tf_row_data`.
            dense_terms: The batch's terms in the design's `DenseBlock`.
        """
        return row_data

    @staticmethod
    def tf_matvec(tf: Any, coefficients: Any, terms: Any) -> Any:
        return tf.matmul(coefficients, terms)

    @staticmethod
    def tf_transpose_matvec(tf: Any, residual: Any, terms: Any, term_count: int) -> Any:
        return tf.matmul(residual, terms, transpose_b=True)


@dataclass(frozen=True, eq=False)
class ComputedBlock(Block):
    """A block whose dense terms are not stored, but computed for one chunk of rows at a time."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows."""

    @abstractmethod
    def compute_terms(self, row_indexer: RowIndexer) -> np.ndarray:
        """Compute X[:, row_indexer]."""

    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        start, stop, _ = row_slice.indices(self.row_count)
        chunk_size = max(MIN_CHUNK_ROW_COUNT, CHUNK_ELEMENT_COUNT // self.term_count)
        chunk_logits = []
        for chunk_start in range(start, stop, chunk_size):
            chunk = slice(chunk_start, min(chunk_start + chunk_size, stop))
            chunk_logits.append(coefficients @ self.compute_terms(chunk))
        return np.concatenate(chunk_logits, axis=1)

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        return self.select_rows(slice(None)).transpose_matvec(residual)

    def to_dense(self, term_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        return self.compute_terms(row_indices)[term_indices]

    @property
    def squared(self) -> TermMatrix:
        return self.select_rows(slice(None)).squared

    def select_rows(self, row_indexer: RowIndexer) -> DenseMatrix:
        return DenseMatrix(self.term_slice, self.compute_terms(row_indexer))


def reindex_blocks[B: Block](start: int, blocks: Sequence[B]) -> list[B]:
    """Return copies of `blocks` with consecutive term slices from the design index `start`."""
    reindexed = []
    for block in blocks:
        stop = int(start + block.term_count)
        reindexed.append(replace(block, term_slice=slice(int(start), stop)))
        start = stop
    return reindexed


def allocate_slices(sizes: Mapping[str, int], start: int) -> tuple[dict[str, slice], int]:
    """Return consecutive slices of the given `sizes` from `start`, and the index after the last."""
    slices = {}
    for name, size in sizes.items():
        slices[name] = slice(start, start + size)
        start += size
    return slices, start
