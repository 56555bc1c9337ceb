"""Sparse products with the token terms of all of a design's rows, in TensorFlow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from logitlab.design.design import Design
from logitlab.design.sliced_ell import SlicedEllMatrix, tf_sliced_ell_matvec
from logitlab.design.text import TextBlock
from logitlab.environment import count_cores
from logitlab.solver.tf_runtime import get_tf_function, should_compile, tf

OUTPUT_CHUNK_SIZE = 48  # the outputs per product, which bounds the memory
MIN_XLA_SLICE_COUNT = 20_000  # with fewer slices, compiling takes longer than it saves

_sliced_ell_matvec = partial(tf_sliced_ell_matvec, tf)

MapFunction = Callable[..., Any]  # the built-in `map`, or an executor's


class _ShardedMatrix:
    """A binary sparse matrix M, whose slices are split into one equal shard per core.

    Attributes:
        shard_column_indices, shard_row_indices: For each shard, the arguments `column_indices` and
            `row_indices` of `tf_sliced_ell_matvec`.
    """

    def __init__(self, matrix: SlicedEllMatrix) -> None:
        self.row_count = len(matrix.slice_counts)
        self.uses_xla = should_compile(len(matrix.column_indices) / MIN_XLA_SLICE_COUNT)
        self.shard_column_indices = []
        self.shard_row_indices = []
        shard_count = count_cores()
        shards = np.hsplit(matrix.index_all_rows(shard_count), shard_count)
        for slice_indices, row_indices in shards:
            indices_by_position = matrix.column_indices[slice_indices].T
            self.shard_column_indices.append(list(map(tf.constant, indices_by_position)))
            self.shard_row_indices.append(tf.constant(row_indices))

    def matvec(self, factors: tf.Tensor, map_function: MapFunction) -> tf.Tensor:
        """Compute factors M', from (output_count, column_count) to (output_count, row_count)."""
        tf_matvec = get_tf_function(_sliced_ell_matvec, self.uses_xla)
        chunk_products = []
        for start in range(0, len(factors), OUTPUT_CHUNK_SIZE):
            chunk = factors[start : start + OUTPUT_CHUNK_SIZE]
            multiply_shard = partial(tf_matvec, chunk, row_count=self.row_count)
            shard_products = map_function(
                multiply_shard, self.shard_column_indices, self.shard_row_indices
            )
            chunk_products.append(tf.add_n(list(shard_products)))
        return tf.concat(chunk_products, axis=0)


class _TextMatrices:
    """One text block's occurrence matrix and its transpose, since gathers beat scatter-adds.

    Attributes:
        by_row: (row_count, token_count).
        by_token: (token_count, row_count).
        row_scales: (row_count,). The stored value of each of a row's tokens.
    """

    def __init__(self, block: TextBlock) -> None:
        self.by_row = _ShardedMatrix(block.sliced_ell)
        self.by_token = _ShardedMatrix(SlicedEllMatrix.from_csr(block.matrix.T.tocsr()))
        self.row_scales = block.row_token_values


class TokenMatrix:
    """The stored terms X of all of a design's text blocks, (token_count, row_count)."""

    def __init__(self, design: Design) -> None:
        self.vocabulary_sizes = [block.term_count for block in design.text_blocks]
        self.text_matrices = [
            block.memo.get_or_compute(_TextMatrices, partial(_TextMatrices, block))
            for block in design.text_blocks
        ]

    def matvec(self, coefficients: tf.Tensor, map_function: MapFunction = map) -> tf.Tensor:
        """Compute the logits W X, from (output_count, token_count) to (output_count, row_count)."""
        coefficients_by_block = tf.split(coefficients, self.vocabulary_sizes, axis=1)
        block_logits = [
            text.by_row.matvec(block_coefficients, map_function) * text.row_scales
            for text, block_coefficients in zip(
                self.text_matrices, coefficients_by_block, strict=True
            )
        ]
        return tf.add_n(block_logits)

    def transpose_matvec(self, residual: tf.Tensor, map_function: MapFunction = map) -> tf.Tensor:
        """Compute the gradient R X', (output_count, token_count), of the `residual` R."""
        block_gradients = [
            text.by_token.matvec(residual * text.row_scales, map_function)
            for text in self.text_matrices
        ]
        return tf.concat(block_gradients, axis=1)
