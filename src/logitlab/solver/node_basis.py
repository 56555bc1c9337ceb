"""A sparse reparameterization by node values, for evaluating the loss on all rows of a large table.

A row interpolates between at most two nodes of a main effect and four of an interaction, its
corners, however many basis terms those have. So no basis term has to be evaluated.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from logitlab.design.design import Design
from logitlab.design.variables import get_interpolation_weights
from logitlab.runtime.grids import Axis
from logitlab.solver.basis_matrix import (
    CHUNK_ELEMENT_COUNT,
    MIN_CHUNK_ROW_COUNT,
    BasisMatrix,
    TermLayout,
)
from logitlab.solver.loss_evaluation import allocate_aligned

ROW_OVERHEAD_ELEMENT_COUNT = 8  # a row's size in a chunk, in addition to its corners
MAX_NODES_PER_CHUNK_ROW = 4  # each chunk returns a gradient for all nodes, which it must amortize
CORNER_COST = 3  # the cost of a corner in units of what each output adds to it
DENSE_TERM_COST = 3  # the cost of a dense term in the same units, for any number of outputs

WeightedNodes = tuple[np.ndarray, np.ndarray | float]  # a node index and a weight for each row


class NodeBasis:
    """The basis whose coefficients are the intercept and the flattened node values of each grid.

    Attributes:
        node_slices: The coefficients of each grid. Components with the same axes share a grid.
        node_count: The number of coefficients for each output, including the intercept.
        corner_count: The number of sparse entries in a row.
    """

    def __init__(self, layout: TermLayout, design: Design) -> None:
        self.layout = layout
        self.design = design
        self.node_slices: dict[tuple[Axis, ...], slice] = {}
        self.node_count = 1
        self.corner_count = 0
        for axes in dict.fromkeys(component.axes for component in layout.components):
            start = self.node_count
            self.node_count += math.prod(axis.node_count for axis in axes)
            self.node_slices[axes] = slice(start, self.node_count)
            self.corner_count += math.prod(2 if axis.knots else 1 for axis in axes)

    def is_cheaper_than_terms(self, output_count: int) -> bool:
        """Return whether interpolating node values costs at most as much as evaluating terms."""
        node_cost = self.corner_count * (CORNER_COST + output_count)
        return node_cost <= DENSE_TERM_COST * self.layout.dense_term_count

    def compute_node_values(self, coefficients: np.ndarray) -> np.ndarray:
        """Map the layout's `coefficients` to this basis, (output_count, node_count)."""
        output_count = len(coefficients)
        node_values = np.zeros((output_count, self.node_count))
        node_values[:, 0] = coefficients[:, 0]
        for component, _, term_slice in self.layout.iter_components():
            grid_values = component.build_grid(coefficients[:, term_slice]).node_values
            node_slice = self.node_slices[component.axes]
            node_values[:, node_slice] += grid_values.reshape(output_count, -1)
        return node_values

    def compute_coefficient_gradient(self, node_gradient: np.ndarray) -> np.ndarray:
        """Backpropagate through `compute_node_values`. Return (output_count, term_count)."""
        gradients = [node_gradient[:, :1]]
        for component, basis_size, _ in self.layout.iter_components():
            grid_gradient = node_gradient[:, self.node_slices[component.axes]]
            gradients.append(component.compute_coefficient_gradient(grid_gradient, basis_size))
        return np.hstack(gradients)

    def iter_chunks(
        self, row_indices: np.ndarray, output_count: int
    ) -> Iterator[tuple[slice, BasisMatrix]]:
        """Yield consecutive slices of `row_indices`, each with its matrix in this basis."""
        elements_per_row = ROW_OVERHEAD_ELEMENT_COUNT + self.corner_count * output_count
        chunk_size = max(
            MIN_CHUNK_ROW_COUNT,
            CHUNK_ELEMENT_COUNT // elements_per_row,
            self.node_count // MAX_NODES_PER_CHUNK_ROW,
        )
        for start in range(0, len(row_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield chunk, self._build_basis_matrix(row_indices[chunk])

    def _build_basis_matrix(self, row_indices: np.ndarray) -> BasisMatrix:
        """Build a matrix with the intercept as its dense term, and a sparse entry per corner."""
        row_count = len(row_indices)
        intercept = allocate_aligned((1, row_count), np.float32)
        intercept[:] = 1
        indices = allocate_aligned((self.corner_count, row_count), np.int32)
        values = allocate_aligned((self.corner_count, row_count), np.float32)
        for corner_index, (node_indices, weights) in enumerate(self._iter_corners(row_indices)):
            # A row at the last node has a weight of 0 on the next, which may be out of range.
            # Sparse indices do not count the intercept.
            indices[corner_index] = np.minimum(node_indices, self.node_count - 1) - 1
            values[corner_index] = weights
        return BasisMatrix(intercept, indices, values)

    def _iter_corners(self, row_indices: np.ndarray) -> Iterator[WeightedNodes]:
        """Yield the rows' coefficient indices and weights for each corner of each grid."""

        @cache
        def get_adjacent_nodes(axis: Axis) -> Sequence[WeightedNodes]:
            index = self.design.get_variable(axis).locate_rows(row_indices, axis)
            return get_interpolation_weights(index)

        for axes, node_slice in self.node_slices.items():
            for corner in itertools.product(*map(get_adjacent_nodes, axes)):
                node_indices, weights = corner[0]
                if len(axes) == 2:
                    second_indices, second_weights = corner[1]
                    node_indices = node_indices * axes[1].node_count + second_indices
                    weights = weights * second_weights
                yield node_slice.start + node_indices, weights
