"""One-hot terms of high-cardinality categorical features, stored as level codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from logitlab.design.block import (
    Block,
    BlockInputs,
    RowIndexer,
    Scaling,
    Standardization,
    allocate_slices,
)
from logitlab.runtime.effects import Effect, create_effect
from logitlab.runtime.feature import Feature

LOOKUP_COST = 20  # the time of one coefficient lookup, in multiplications


@dataclass(frozen=True, eq=False)
class CategoricalBlock(Block):
    """A sparse block with one nonzero term per row and feature.

    Attributes:
        level_slices: Each feature's terms, as indices into this block.
        codes: (feature_count, row_count). The index in this block of each row's level.
        level_rates: (fit_count, term_count). Each level's weighted fraction of each fit's rows.
    """

    features: Sequence[Feature]
    level_slices: dict[str, slice]
    codes: np.ndarray
    level_rates: np.ndarray
    is_sparse: ClassVar[bool] = True

    @classmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self | None:
        features = [
            feature for feature in inputs.features if feature.name in inputs.sparse_feature_names
        ]
        if not features:
            return None
        level_counts = {feature.name: len(feature.term_names) for feature in features}
        level_slices, term_count = allocate_slices(level_counts, 0)

        def encode_feature(feature: Feature) -> tuple[np.ndarray, np.ndarray]:
            codes = feature.encode_levels(inputs.frame[feature.name])[inputs.row_indices]
            rates = inputs.folds.compute_code_proportions(
                codes, inputs.sample_weight, level_counts[feature.name]
            )
            return codes + np.int32(level_slices[feature.name].start), rates

        codes, rates = zip(*inputs.parallel_map(encode_feature, features), strict=True)
        start = preceding_blocks[-1].term_slice.stop
        term_slice = slice(start, start + term_count)
        return cls(term_slice, features, level_slices, np.array(codes), np.hstack(rates))

    def matvec(self, coefficients: np.ndarray, row_slice: slice) -> np.ndarray:
        logits = coefficients.take(self.codes[0, row_slice], axis=1)
        for codes in self.codes[1:]:
            logits += coefficients.take(codes[row_slice], axis=1)
        return logits

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        gradient = np.zeros((len(residual), self.term_count))
        for codes in self.codes:
            gradient += [
                np.bincount(codes, output_residual, self.term_count) for output_residual in residual
            ]
        return gradient

    def to_dense(self, term_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        # Levels outside `term_indices` are written to an extra last term, which is discarded.
        selected_count = len(term_indices)
        result_indices = np.full(self.term_count, selected_count)
        result_indices[term_indices] = np.arange(selected_count)
        indicators = np.zeros((selected_count + 1, len(row_indices)), bool)
        indicators[result_indices[self.codes[:, row_indices]], np.arange(len(row_indices))] = True
        return indicators[:-1]

    @property
    def squared(self) -> Self:
        return self

    def select_rows(self, row_indexer: RowIndexer) -> Self:
        return replace(self, codes=self.codes[:, row_indexer])

    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        offset = -self.level_rates if center_all else np.zeros_like(self.level_rates)
        return Scaling.from_gain_and_offset(np.ones(self.level_rates.shape), offset)

    @property
    def matvec_cost(self) -> int:
        return LOOKUP_COST * len(self.codes)

    @property
    def one_hot_slices(self) -> list[slice]:
        return list(self.feature_slices.values())

    def compute_leverage(self) -> np.ndarray:
        """Sum 1 / (row count of the row's level) over the features."""
        return np.sum([1 / np.bincount(codes)[codes] for codes in self.codes], axis=0)

    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> float:
        for feature in self.features:
            level_slice = self.level_slices[feature.name]
            effects[feature.name] = create_effect(
                feature,
                coefficients[:, level_slice].T.copy(),
                self.level_rates[fit_index, level_slice],
            )
        return 0

    @property
    def feature_slices(self) -> dict[str, slice]:
        offset = self.term_slice.start
        return {
            name: slice(offset + level_slice.start, offset + level_slice.stop)
            for name, level_slice in self.level_slices.items()
        }

    @property
    def standardization(self) -> Standardization:
        return Standardization.from_indicator_rates(self.level_rates[0])

    @property
    def tf_row_data(self) -> np.ndarray:
        return self.codes

    @staticmethod
    def tf_matvec(tf: Any, coefficients: Any, terms: Any) -> Any:
        feature_logits = tf.gather(tf.transpose(coefficients), terms)
        return tf.transpose(tf.reduce_sum(feature_logits, axis=0))

    @staticmethod
    def tf_transpose_matvec(tf: Any, residual: Any, terms: Any, term_count: int) -> Any:
        feature_count = terms.shape[0]
        tiled_residual = tf.tile(tf.transpose(residual)[None], [feature_count, 1, 1])
        return tf.transpose(tf.math.unsorted_segment_sum(tiled_residual, terms, term_count))
