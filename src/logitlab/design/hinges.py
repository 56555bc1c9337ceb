"""The hinge terms of piecewise-linear splines, computed from the dense terms in chunks of rows.

A spline is its feature's linear term plus one hinge for each segment between adjacent knots. The
penalty on a hinge's coefficient penalizes the spline's deviation from the linear term in that
segment, so strong regularization makes the spline linear before it makes it constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from logitlab.design.block import (
    Block,
    BlockInputs,
    ComputedBlock,
    RowIndexer,
    Scaling,
    allocate_slices,
)
from logitlab.design.dense import DenseBlock
from logitlab.design.knots import KNOT_SAMPLE_SIZE
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature

# The sum of the squared ranges of a spline's scaled hinges. A random walk with this variance varies
# as much over the rows as a standardized term does, so the penalty treats both alike.
HINGE_VARIANCE = 6
# The range of a standardized uniform variable. With the linear basis, each scaled hinge has it.
STANDARD_UNIFORM_RANGE = 12**0.5
MIN_SEGMENT_WIDTH = 1e-15  # in stored units; keeps a hinge's gain finite


def count_hinges(feature: Feature) -> int:
    """Return the feature's segment count, or 0 if its linear term covers the only segment."""
    return len(feature.knots) - 1 if len(feature.knots) > 2 else 0


@dataclass(frozen=True, eq=False)
class HingeBlock(ComputedBlock):
    """Hinge h is `clip(x - left_knots[h], 0, segment_widths[h])`, for a stored linear term x.

    Attributes:
        hinge_slices: Each feature's hinges, as indices into this block.
        source_term_indices: (term_count,). The index of each hinge's x in `dense_block`.
        left_knots, segment_widths: (term_count,), in the stored units of x.
        mean: (term_count,). The mean of each hinge, which all fits share.
        uses_splines: False for the linear basis, where hinges only isolate values beyond a gap.
    """

    dense_block: DenseBlock
    hinge_slices: dict[str, slice]
    source_term_indices: np.ndarray
    left_knots: np.ndarray
    segment_widths: np.ndarray
    mean: np.ndarray
    uses_splines: bool

    @classmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self | None:
        dense_block = preceding_blocks[0]
        assert isinstance(dense_block, DenseBlock)
        features = [feature for feature in inputs.features if count_hinges(feature)]
        if not features:
            return None
        # The intercept absorbs any error in the means, so a sample of the rows is enough.
        sample = slice(None, None, max(1, len(inputs.row_indices) // KNOT_SAMPLE_SIZE))
        source_term_indices = []
        left_knots = []
        segment_widths = []
        means = []
        for feature in features:
            term_index = dense_block.dense_slices[feature.name].start
            knots = dense_block.to_stored_values(term_index, feature.knots)
            widths = np.diff(knots)
            hinges = np.clip(dense_block.values[term_index, sample, None] - knots[:-1], 0, widths)
            source_term_indices.append(np.full(len(widths), term_index, np.int32))
            left_knots.append(knots[:-1])
            segment_widths.append(np.maximum(widths, MIN_SEGMENT_WIDTH))
            means.append(np.average(hinges, axis=0, weights=inputs.sample_weight[sample]))

        hinge_counts = {feature.name: count_hinges(feature) for feature in features}
        hinge_slices, term_count = allocate_slices(hinge_counts, 0)
        start = preceding_blocks[-1].term_slice.stop
        return cls(
            term_slice=slice(start, start + term_count),
            dense_block=dense_block,
            hinge_slices=hinge_slices,
            source_term_indices=np.concatenate(source_term_indices),
            left_knots=np.concatenate(left_knots).astype(inputs.dtype),
            segment_widths=np.concatenate(segment_widths).astype(inputs.dtype),
            mean=np.concatenate(means),
            uses_splines=inputs.uses_splines,
        )

    @property
    def row_count(self) -> int:
        return self.dense_block.values.shape[1]

    def compute_terms(self, row_indexer: RowIndexer) -> np.ndarray:
        hinges = self.dense_block.select_rows(row_indexer).values[self.source_term_indices]
        hinges -= self.left_knots[:, None]
        np.maximum(hinges, 0, out=hinges)
        return np.minimum(hinges, self.segment_widths[:, None], out=hinges)

    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        """Center the hinges, and give all hinges of a feature the same range."""
        if self.uses_splines:
            hinge_counts = np.bincount(self.source_term_indices)[self.source_term_indices]
            gain = np.sqrt(HINGE_VARIANCE / hinge_counts) / self.segment_widths
        else:
            gain = STANDARD_UNIFORM_RANGE / self.segment_widths
        fit_count = len(self.dense_block.mean)
        gain = np.tile(gain, (fit_count, 1))
        return Scaling.from_gain_and_offset(gain, -self.mean * gain)

    @property
    def sign_constraints(self) -> np.ndarray:
        return self.dense_block.sign_constraints[self.source_term_indices]

    def compute_rounding_scale(
        self, coefficients: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        return coefficients @ (self.compute_terms(row_indices) + np.abs(self.left_knots)[:, None])

    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> np.ndarray:
        """Add the centered hinges to the linear effects, and return the logits at their means."""
        for name, hinge_slice in self.hinge_slices.items():
            effect = effects[name]
            distances = (
                self._get_stored_nodes(effect.feature)[:, None] - self.left_knots[hinge_slice]
            )
            hinges = np.clip(distances, 0, self.segment_widths[hinge_slice])
            node_values = (hinges - self.mean[hinge_slice]) @ coefficients[:, hinge_slice].T
            effects[name] = replace(effect, coefficients=effect.coefficients + node_values)
        return coefficients @ self.mean

    def _get_stored_nodes(self, feature: Feature) -> np.ndarray:
        """Return the stored x for each term of the feature's effect.

        Those terms are the knots, the sentinel values and the missing value.
        """
        term_index = self.dense_block.dense_slices[feature.name].start
        placeholders = [self.dense_block.mean[0, term_index]] * len(feature.sentinel_values)
        if feature.has_missing_indicator:
            placeholders.append(0)
        return np.append(self.dense_block.to_stored_values(term_index, feature.knots), placeholders)

    @property
    def tf_row_data(self) -> np.ndarray:
        """An empty array, (0, row_count), because the hinges need only the dense terms."""
        return self.dense_block.values[:0]

    @property
    def tf_constants(self) -> tuple[np.ndarray, ...]:
        return self.source_term_indices, self.left_knots[:, None], self.segment_widths[:, None]

    @staticmethod
    def tf_compute_terms(tf: Any, constants: Sequence[Any], row_data: Any, dense_terms: Any) -> Any:
        source_term_indices, left_knots, segment_widths = constants
        linear_terms = tf.gather(dense_terms, source_term_indices)
        hinges = tf.nn.relu(linear_terms - tf.cast(left_knots, dense_terms.dtype))
        return tf.minimum(hinges, tf.cast(segment_widths, dense_terms.dtype))
