"""The term block of pairwise interactions under a fixed penalty, computed in chunks of rows.

Each term is the product of one function of each of two variables. Each fit selects its own
interactions, and the terms of all others are 0 in its scaling. The fitted interactions are returned
as grids, so the block exists only for the duration of a trial.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from logitlab.design.block import (
    Block,
    BlockInputs,
    ComputedBlock,
    RowIndexer,
    Scaling,
    Standardization,
    reindex_blocks,
)
from logitlab.design.design import Design
from logitlab.design.interaction_priors import (
    MarginalBasis,
    build_interaction_component,
    build_linear_interaction,
    build_tensor_product,
)
from logitlab.design.priors import BasisFunctions, ComponentKind, VarianceComponent
from logitlab.runtime.effects import Effect
from logitlab.runtime.grids import Grid

MAX_SPLINE_INTERACTION_TERMS = 24  # the basis size of an unconstrained tensor product
SCALING_SAMPLE_SIZE = 5000  # the maximum number of rows for the terms' means and deviations


@dataclass(frozen=True, eq=False)
class InteractionBlock(ComputedBlock):
    """The terms of all interactions that any fit has selected.

    Attributes:
        component_slices: The terms of each interaction, as indices within this block.
        factors: The distinct marginal bases. Their functions are numbered consecutively.
        function_indices: The two functions whose product is each term, (2, term_count).
        is_active: Whether each fit uses each term, (fit_count, term_count).
        mean: Each term's mean, (term_count,). All fits share it.
        std: Each term's standard deviation, or 1 if it is constant. All fits share it.
    """

    component_slices: Mapping[VarianceComponent, slice]
    factors: Sequence[BasisFunctions]
    function_indices: np.ndarray
    is_active: np.ndarray
    dtype: type
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self | None:
        """Return None: selecting interactions needs a fit. See `add_interaction_block`."""
        return None

    @property
    def row_count(self) -> int:
        return len(self.factors[0].variable.coordinates)

    def compute_terms(self, row_indexer: RowIndexer) -> np.ndarray:
        function_values = np.concatenate(
            [factor.evaluate_rows(row_indexer, dtype=self.dtype) for factor in self.factors]
        )
        first_indices, second_indices = self.function_indices
        return function_values[first_indices] * function_values[second_indices]

    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        """Scale a linear interaction as a numeric column, and a spline interaction by its prior.

        A spline interaction's terms are centered and multiplied by the square roots of their
        relative variances, so that the whole interaction varies about as one numeric column does.
        """
        term_scales = np.ones(self.term_count)
        is_centered = np.full(self.term_count, standardize or center_all)
        for component, term_slice in self.component_slices.items():
            if component.kind is not ComponentKind.PRODUCT:
                term_scales[term_slice] = np.sqrt(component.relative_variances)
                is_centered[term_slice] = True
            elif standardize:
                term_scales[term_slice] = 1 / self.std[term_slice]
        gain = term_scales * self.is_active
        return Scaling.from_gain_and_offset(gain, -self.mean * gain * is_centered)

    @property
    def standardization(self) -> Standardization:
        return Standardization(self.mean, self.std, self.std)

    def is_linear_interaction(self, grid: Grid) -> bool:
        """Return whether `grid` has the axes of one of this block's linear interactions."""
        return any(
            component.kind is ComponentKind.PRODUCT and component.axes == tuple(grid.axes)
            for component in self.component_slices
        )

    @property
    def sign_constraints(self) -> np.ndarray:
        return np.concatenate([component.sign_constraints for component in self.component_slices])

    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> float:
        """Add nothing: interactions become grids. See `build_grids`."""
        return 0

    def build_grids(self, coefficients: np.ndarray, fit_index: int) -> list[Grid]:
        """Build the grids of one fit from its `coefficients`, (output_count, term_count)."""
        return [
            component.build_grid(coefficients[:, term_slice])
            for component, term_slice in self.component_slices.items()
            if self.is_active[fit_index, term_slice.start]
        ]

    @property
    def tf_row_data(self) -> np.ndarray:
        """Each row's coordinate on the axis of each factor, (factor_count, row_count)."""
        coordinates = []
        for factor in self.factors:
            node_indices, fractions = factor.variable.locate_rows(slice(None), factor.axis)
            coordinates.append(node_indices if fractions is None else node_indices + fractions)
        return np.array(coordinates, self.dtype)

    @property
    def tf_constants(self) -> tuple[np.ndarray, ...]:
        """The lookup tables of `tf_compute_terms`.

        They are all functions' node values, concatenated; the increment from each value to the
        next; each function's factor; each function's offset among the values; and
        `function_indices`.
        """
        node_values = np.concatenate([factor.node_values.ravel() for factor in self.factors])
        increments = np.diff(node_values, append=0)
        function_counts = [factor.function_count for factor in self.factors]
        factor_indices = np.repeat(np.arange(len(self.factors)), function_counts)
        node_counts = np.array([factor.axis.node_count for factor in self.factors])[factor_indices]
        offsets = np.cumsum(node_counts) - node_counts
        return (
            node_values,
            increments,
            factor_indices.astype(np.int32),
            offsets.astype(np.int32)[:, None],
            self.function_indices,
        )

    @staticmethod
    def tf_compute_terms(tf: Any, constants: Sequence[Any], row_data: Any, dense_terms: Any) -> Any:
        node_values, increments, factor_indices, offsets, function_indices = constants
        coordinates = tf.gather(row_data, factor_indices)
        left_nodes = tf.floor(coordinates)
        flat_indices = tf.cast(left_nodes, tf.int32) + offsets
        left_values = tf.gather(tf.cast(node_values, row_data.dtype), flat_indices)
        slopes = tf.gather(tf.cast(increments, row_data.dtype), flat_indices)
        function_values = left_values + slopes * (coordinates - left_nodes)
        first_values = tf.gather(function_values, function_indices[0])
        return first_values * tf.gather(function_values, function_indices[1])


def add_interaction_block(
    design: Design, pairs_by_fit: Sequence[Collection[tuple[int, int]]]
) -> Design:
    """Return `design` with an `InteractionBlock` after its dense blocks, if any fit has a pair.

    Args:
        design: A design with no interaction block.
        pairs_by_fit: Each fit's interactions, as pairs of indices into `design.variables`.
    """
    if not any(pairs_by_fit):
        return design
    block = _build_block(design, pairs_by_fit)
    stride = 1 + len(design.labels) // SCALING_SAMPLE_SIZE
    term_values = block.compute_terms(slice(None, None, stride)).astype(float)
    std = term_values.std(axis=1)
    std[np.ptp(term_values, axis=1) == 0] += 1
    block = replace(block, mean=term_values.mean(axis=1), std=std)

    dense_blocks = [existing for existing in design.blocks if not existing.is_sparse]
    sparse_blocks = reindex_blocks(block.term_slice.stop, design.blocks[len(dense_blocks) :])
    return replace(design, blocks=[*dense_blocks, block, *sparse_blocks])


def _build_block(
    design: Design, pairs_by_fit: Sequence[Collection[tuple[int, int]]]
) -> InteractionBlock:
    """Build the block of the union of `pairs_by_fit`, with a `mean` of 0 and a `std` of 1."""
    pairs = sorted(set().union(*pairs_by_fit))
    margins = {
        index: MarginalBasis.from_variable(design.variables[index]) for index in set().union(*pairs)
    }
    component_slices = {}
    function_offsets: dict[BasisFunctions, int] = {}
    function_indices = []
    is_active = []
    term_count = 0
    function_count = 0
    for pair in pairs:
        component = _build_component(margins[pair[0]], margins[pair[1]], design.uses_splines)
        component_slices[component] = slice(term_count, term_count + component.max_basis_size)
        term_count += component.max_basis_size
        is_selected = [pair in fit_pairs for fit_pairs in pairs_by_fit]
        is_active += [is_selected] * component.max_basis_size
        for factor in component.factors:
            if factor not in function_offsets:
                function_offsets[factor] = function_count
                function_count += factor.function_count
        offsets = [[function_offsets[factor]] for factor in component.factors]
        function_indices.append(component.function_indices + offsets)

    return InteractionBlock(
        slice(design.dense_term_count, design.dense_term_count + term_count),
        component_slices=component_slices,
        factors=list(function_offsets),
        function_indices=np.hstack(function_indices).astype(np.int32),
        is_active=np.transpose(is_active),
        dtype=design.dense_block_values.dtype.type,
        mean=np.zeros(term_count),
        std=np.ones(term_count),
    )


def _build_component(
    first: MarginalBasis, second: MarginalBasis, uses_splines: bool
) -> VarianceComponent:
    """Build one interaction. A monotone one needs hinges even if the design has no splines."""
    if first.variable.monotonic_direction or second.variable.monotonic_direction:
        return build_interaction_component(first, second)
    if not uses_splines:
        return build_linear_interaction(first.variable, second.variable)
    return build_tensor_product(
        first.principal_functions, second.principal_functions, MAX_SPLINE_INTERACTION_TERMS
    )


def remove_interaction_block(
    design: Design, coefficients: np.ndarray, grids: Sequence[Sequence[Grid]]
) -> tuple[np.ndarray, Sequence[Sequence[Grid]]]:
    """Convert the coefficients of the design's interaction block to grids.

    Args:
        design: The design of the fits.
        coefficients: (fit_count, output_count, term_count).
        grids: Each fit's grids, which are returned unchanged if there is no interaction block.

    Returns:
        The coefficients on the design as it was before `add_interaction_block`, and each fit's
        grids.
    """
    for block in design.blocks:
        if isinstance(block, InteractionBlock):
            grids = [
                block.build_grids(fit_coefficients[:, block.term_slice], fit_index)
                for fit_index, fit_coefficients in enumerate(coefficients)
            ]
            coefficients = np.delete(coefficients, block.term_slice, axis=-1)
    return coefficients, grids
