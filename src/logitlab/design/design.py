"""The design matrix that all fits of a split share, as a list of term blocks.

Each fit must scale and impute with the statistics of its own training rows. Both operations are
linear, so no fit needs its own copy of the table: a `Scaling` converts a fit's coefficients to
coefficients on the shared, stored terms. `block.py` defines the notation X, W and R.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from logitlab.data.split import Folds
from logitlab.design.block import (
    Block,
    DenseMatrix,
    RowIndexer,
    Scaling,
    Standardization,
    TermMatrix,
    reindex_blocks,
)
from logitlab.design.memo import MemoCache
from logitlab.design.text import TextBlock
from logitlab.design.variables import GridVariable
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis, Grid, interpolate_grid

GRID_CHUNK_LOGIT_COUNT = 2**16  # the rows x outputs for which grids are interpolated at a time


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """The concatenated terms of `blocks`: a `DenseMatrix` first, and any sparse blocks last."""

    blocks: Sequence[TermMatrix]

    @property
    def dense_block_values(self) -> np.ndarray:
        dense_block = self.blocks[0]
        assert isinstance(dense_block, DenseMatrix)
        return dense_block.values

    @property
    def term_count(self) -> int:
        return self.blocks[-1].term_slice.stop

    @cached_property
    def dense_term_count(self) -> int:
        """The number of terms in all blocks that are not sparse."""
        return sum(block.term_count for block in self.blocks if not block.is_sparse)

    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        """Compute the logits W X[:, row_slice], in the dtype of the stored terms."""
        coefficients = coefficients.astype(self.dense_block_values.dtype)
        dense_block, *other_blocks = self.blocks
        logits = dense_block.matvec(coefficients[:, dense_block.term_slice], row_slice)
        for block in other_blocks:
            logits += block.matvec(coefficients[:, block.term_slice], row_slice)
        return logits

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        """Compute the gradient R X', in float64."""
        return np.hstack([block.transpose_matvec(residual) for block in self.blocks], dtype=float)

    def to_scaled_dense(
        self, scaling: Scaling, fit_index: int, term_indices: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        """Return a submatrix of X, scaled and imputed for one fit.

        `term_indices` must be ascending. The result is (len(term_indices), len(row_indices)).
        """
        dtype = self.dense_block_values.dtype
        values = np.empty((len(term_indices), len(row_indices)), dtype)
        gain = scaling.gain[fit_index, term_indices, None]
        for block in self.blocks:
            block_start = block.term_slice.start
            start, stop = np.searchsorted(term_indices, [block_start, block.term_slice.stop])
            if start < stop:
                stored = block.to_dense(term_indices[start:stop] - block_start, row_indices)
                np.multiply(stored, gain[start:stop].astype(dtype), out=values[start:stop])
        values += scaling.offset[fit_index, term_indices, None].astype(dtype)

        indicator_indices = scaling.missing_indicator_index[term_indices]
        is_imputed = indicator_indices > 0
        if is_imputed.any():
            imputed_values = scaling.imputed_value[fit_index, term_indices[is_imputed], None]
            indicator_indexer = np.ix_(indicator_indices[is_imputed], row_indices)
            values[is_imputed] += imputed_values * self.dense_block_values[indicator_indexer]
        return values


@dataclass(frozen=True, eq=False)
class Design(BlockMatrix, Folds):
    """The encoded non-test rows of a split, with their labels, weights and folds.

    Attributes:
        sample_weight: (row_count,). The weights for fitting.
        validation_sample_weight: (row_count,). The weights for validation metrics.
        variables: The axes of grids. Empty unless the trial can have grids.
        uses_splines: If false, interactions are products of linear terms.
        linear_design: The design with linear terms only, on which text features are selected.
            None if that is this design.
        memo: Values derived from this design. `dataclasses.replace` starts an empty cache.
    """

    blocks: Sequence[Block]
    features: Sequence[Feature]
    labels: np.ndarray
    class_count: int
    sample_weight: np.ndarray
    validation_sample_weight: np.ndarray
    variables: Sequence[GridVariable]
    uses_splines: bool
    linear_design: Design | None
    memo: MemoCache = field(default_factory=MemoCache, init=False)

    @cached_property
    def text_blocks(self) -> list[TextBlock]:
        """The block of each text feature. They are the last of `blocks`."""
        return [block for block in self.blocks if isinstance(block, TextBlock)]

    @property
    def first_token_index(self) -> int:
        """The index of the first token term, or `term_count` if there is none."""
        return self.text_blocks[0].term_slice.start if self.text_blocks else self.term_count

    def with_text_features(self, names: Collection[str]) -> Design:
        """Return this design without the text features that are not in `names`."""
        selected_blocks = [block for block in self.text_blocks if block.feature.name in names]
        if len(selected_blocks) == len(self.text_blocks):
            return self
        blocks = [
            *self.blocks[: -len(self.text_blocks)],
            *reindex_blocks(self.first_token_index, selected_blocks),
        ]
        features = [
            feature
            for feature in self.features
            if not feature.kind.is_tokenized or feature.name in names
        ]
        design = replace(self, blocks=blocks, features=features)
        return self.memo.get_or_compute(frozenset(names), lambda: design)

    def align_coefficients(self, source: Design, coefficients: np.ndarray) -> np.ndarray:
        """Map `coefficients`, (..., source.term_count), from the terms of `source` to this design.

        The designs may differ only in their text features. One that `source` lacks gets zeros.
        """
        aligned = np.zeros((*coefficients.shape[:-1], self.term_count))
        aligned[..., : self.first_token_index] = coefficients[..., : self.first_token_index]
        for block in self.text_blocks:
            source_slice = source.feature_slices.get(block.feature.name)
            if source_slice is not None:
                aligned[..., block.term_slice] = coefficients[..., source_slice]
        return aligned

    @cached_property
    def _variables_by_axis(self) -> dict[tuple[str, str | None], GridVariable]:
        return {
            (variable.axis.column, variable.axis.cycle): variable for variable in self.variables
        }

    def get_variable(self, axis: Axis) -> GridVariable:
        return self._variables_by_axis[axis.column, axis.cycle]

    def compute_grid_logits(
        self, grids: Sequence[Grid], row_indexer: RowIndexer
    ) -> np.ndarray | float:
        """Sum the logits of `grids` on the selected rows: (output_count, row_count), or 0."""
        if not grids:
            return 0
        row_indices = np.arange(len(self.labels))[row_indexer]
        dtype = self.dense_block_values.dtype
        node_values = [grid.node_values.astype(dtype) for grid in grids]
        output_count = len(node_values[0])

        def compute_chunk_logits(chunk: np.ndarray) -> np.ndarray:
            # Grids that share an axis share its interpolation index.
            locate_rows = cache(lambda axis: self.get_variable(axis).locate_rows(chunk, axis))
            logits = np.zeros((output_count, len(chunk)), dtype)
            for grid, values in zip(grids, node_values, strict=True):
                logits += interpolate_grid(values, *map(locate_rows, grid.axes))
            return logits

        chunk_count = 1 + len(row_indices) * output_count // GRID_CHUNK_LOGIT_COUNT
        chunks = np.array_split(row_indices, chunk_count)
        return np.concatenate([compute_chunk_logits(chunk) for chunk in chunks], axis=1)

    @cached_property
    def class_priors(self) -> np.ndarray:
        """The weighted class proportions of each fit's training rows, (fit_count, class_count)."""
        return self.compute_code_proportions(self.labels, self.sample_weight, self.class_count)

    def compute_loss_weights(self, balanced: bool) -> np.ndarray:
        """Compute each row's weight in each fit's loss, (fit_count, row_count).

        A fit's weights sum to 1. If `balanced`, all its classes have the same total weight.
        """
        loss_weights = self.training_row_mask * self.sample_weight
        if balanced:
            for fit_weights in loss_weights:
                class_totals = np.bincount(self.labels, fit_weights, self.class_count)
                fit_weights /= np.where(class_totals > 0, class_totals, 1)[self.labels]
        return loss_weights / loss_weights.sum(axis=1, keepdims=True)

    # The members below combine those of all blocks, which `Block` documents.

    @cached_property
    def matvec_cost(self) -> int:
        return sum(block.matvec_cost for block in self.blocks)

    @cached_property
    def one_hot_slices(self) -> list[slice]:
        slices = []
        for block in self.blocks:
            slices += block.one_hot_slices
        return slices

    @cached_property
    def penalty_factors(self) -> np.ndarray:
        return np.concatenate([block.penalty_factors for block in self.blocks])

    @cached_property
    def feature_slices(self) -> dict[str, slice]:
        slices: dict[str, slice] = {}
        for block in self.blocks:
            slices.update(block.feature_slices)
        return slices

    @cached_property
    def standardization(self) -> Standardization:
        standardizations = [block.standardization for block in self.blocks]
        return Standardization(*_concatenate_fields(standardizations))

    def compute_scaling(self, standardize: bool, center_all: bool = False) -> Scaling:
        scalings = [block.compute_scaling(standardize, center_all) for block in self.blocks]
        return Scaling(*_concatenate_fields(scalings))

    def select_rows(self, row_indexer: RowIndexer) -> BlockMatrix:
        return BlockMatrix([block.select_rows(row_indexer) for block in self.blocks])

    def compute_serving_logits(
        self, coefficients: np.ndarray, fit_index: int, row_slice: slice
    ) -> np.ndarray:
        """Compute the logits that the fit's effects would serve: `matvec` plus serving offsets."""
        logits = self.matvec(coefficients, row_slice)
        for block in self.blocks:
            block_coefficients = coefficients[:, block.term_slice]
            logits += block.compute_serving_offset(block_coefficients, fit_index, row_slice)
        return logits

    def build_effects(
        self, coefficients: np.ndarray, fit_index: int = 0
    ) -> tuple[np.ndarray, list[Effect]]:
        """Convert W to an intercept and one effect per feature, in the table's original units."""
        intercept = np.zeros(len(coefficients))
        effects: dict[str, Effect] = {}
        for block in self.blocks:
            intercept += block.add_effects(coefficients[:, block.term_slice], fit_index, effects)
        return intercept, [effects[feature.name] for feature in self.features]


def _concatenate_fields(block_tuples: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Concatenate each field of the blocks' tuples along the term axis."""
    return [np.hstack(arrays) for arrays in zip(*block_tuples, strict=True)]
