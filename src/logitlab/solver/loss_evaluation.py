"""Evaluate the loss and gradient of all fits in one pass over the rows.

The rows are divided into one shard per core, and each shard into chunks of equal size. A shard is a
`RowTensors` whose tensors have a leading chunk axis. The rows that pad the last chunks have a
sample weight of 0. `objective.py` defines the other shapes.
"""

import math
from concurrent.futures import Executor
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from logitlab.design.block import Scaling
from logitlab.environment import count_cores
from logitlab.solver.objective import (
    BlockSpec,
    Problem,
    RowTensors,
    build_block_specs,
    build_scaling_tensors,
    compute_loss_and_gradient,
    to_scaled_gradient,
    to_stored_coefficients,
    transpose_fit_and_output,
)
from logitlab.solver.tf_runtime import get_tf_function, should_compile, tf
from logitlab.solver.token_matrix import TokenMatrix

CHUNK_ELEMENT_COUNT = 2**16  # logits or terms per chunk, so that a chunk stays in the core's cache
MIN_CHUNK_ROW_COUNT = 256  # limits the overhead per chunk in a very wide design
CHUNK_ROW_MULTIPLE = 16  # a chunk's row count is rounded up to a multiple of this
TENSOR_ALIGNMENT_BYTES = 64  # TensorFlow can use memory on this boundary without a copy

MIN_XLA_OPERATIONS = 2e6  # multiplications per pass, below which compiling costs more than it saves
TEXT_XLA_FACTOR = 20  # multiplies that with text features, whose products are compiled separately
CROSS_ENTROPY_COST = 20  # of the loss and residual of one logit, in multiplications


class _ShardLayout(NamedTuple):
    shard_count: int
    chunks_per_shard: int
    rows_per_chunk: int

    @property
    def rows_per_shard(self) -> int:
        return self.chunks_per_shard * self.rows_per_chunk

    @property
    def padded_row_count(self) -> int:
        return self.shard_count * self.rows_per_shard


class LossEvaluator:
    """The loss and gradient of a problem, as a function of all fits' coefficients.

    Attributes:
        block_specs: Those of all blocks except the text blocks, which `token_matrix` multiplies.
        is_large: Whether a pass is large enough to be divided into shards and chunks.
    """

    def __init__(self, problem: Problem, scaling: Scaling, dtype: type, executor: Executor) -> None:
        """Copy the rows into shards of `dtype`. `scaling` defines the coefficients' terms X."""
        design = problem.design
        blocks = design.blocks[: len(design.blocks) - len(design.text_blocks)]
        self.link = problem.link
        self.scaling = build_scaling_tensors(scaling)
        self.executor = executor
        self.block_specs = build_block_specs(blocks)
        self.row_count = len(design.labels)

        work_ratio = _compute_work_ratio(problem)
        self.is_large = work_ratio > 1
        self.uses_xla = should_compile(work_ratio)
        layout = _plan_shards(problem, self.is_large)
        self.padding_row_count = layout.padded_row_count - self.row_count

        def build_shard(first_row: int) -> RowTensors:
            to_chunks = partial(_copy_to_chunks, first_row=first_row, layout=layout, dtype=dtype)
            return RowTensors(
                block_data=tuple(to_chunks(block.tf_row_data) for block in blocks),
                labels=to_chunks(design.labels),
                sample_weight=to_chunks(problem.sample_weight),
            )

        first_rows = range(0, layout.padded_row_count, layout.rows_per_shard)
        self.shards = list(executor.map(build_shard, first_rows))
        self.token_matrix = TokenMatrix(design) if design.text_blocks else None

    def __call__(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each fit's loss, gradient and stored coefficients.

        The loss is (fit_count,). The other two have the shape of `coefficients`,
        (fit_count, output_count, term_count).
        """
        coefficient_tensor = tf.constant(coefficients)
        if self.token_matrix is not None:
            return self._evaluate_with_tokens(self.token_matrix, coefficient_tensor)
        tf_function = get_tf_function(_evaluate_shard, self.uses_xla)

        def evaluate(shard: RowTensors) -> list[np.ndarray]:
            tensors = tf_function(
                self.link, self.block_specs, self.scaling, coefficient_tensor, shard
            )
            return [tensor.numpy() for tensor in tensors]

        futures = [self.executor.submit(evaluate, shard) for shard in self.shards[1:]]
        results = [evaluate(self.shards[0])]  # in this thread
        results += [future.result() for future in futures]
        losses, gradients, stored_coefficients = zip(*results, strict=True)
        return reduce(np.add, losses), reduce(np.add, gradients), stored_coefficients[0]

    def _evaluate_with_tokens(
        self, token_matrix: TokenMatrix, coefficients: tf.Tensor
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Multiply the token terms for all rows at once, and give the shards their logits."""
        map_function = self.executor.map if self.is_large else map
        split_coefficients = get_tf_function(_split_stored_coefficients, self.uses_xla)
        evaluate_shard = get_tf_function(_evaluate_shard_with_offsets, self.uses_xla)
        concatenate_gradients = get_tf_function(_concatenate_gradients, self.uses_xla)

        first_token_index = sum(spec.term_count for spec in self.block_specs)
        stored_coefficients, block_coefficients, token_coefficients = split_coefficients(
            self.scaling, coefficients, first_token_index, self.shards[0].sample_weight.dtype
        )
        offsets = self._split_by_shard(token_matrix.matvec(token_coefficients, map_function))

        evaluate = partial(evaluate_shard, self.link, self.block_specs, block_coefficients)
        results = map_function(evaluate, self.shards, offsets)
        losses, block_gradients, residuals = zip(*results, strict=True)

        residual = tf.concat(residuals, axis=1)[:, : self.row_count]
        token_gradient = token_matrix.transpose_matvec(residual, map_function)
        gradient = concatenate_gradients(self.scaling, tf.add_n(block_gradients), token_gradient)
        return np.asarray(tf.add_n(losses)), np.asarray(gradient), np.asarray(stored_coefficients)

    def _split_by_shard(self, logits: tf.Tensor) -> list[tf.Tensor]:
        padded_logits = tf.pad(logits, [[0, 0], [0, self.padding_row_count]])
        return tf.split(padded_logits, len(self.shards), axis=1)


def _compute_work_ratio(problem: Problem) -> float:
    """Compute the cost of a pass, relative to the smallest cost at which compiling pays off."""
    design = problem.design
    logit_count = len(design.labels) * problem.output_count * len(design.fits)
    operation_count = logit_count * (design.matvec_cost + CROSS_ENTROPY_COST)
    break_even_count = MIN_XLA_OPERATIONS * (TEXT_XLA_FACTOR if design.text_blocks else 1)
    return operation_count / break_even_count


def _plan_shards(problem: Problem, is_large: bool) -> _ShardLayout:
    """Divide the rows into equal shards and chunks. Unless `is_large`, there is a single chunk."""
    design = problem.design
    row_count = len(design.labels)
    shard_count = 1
    chunks_per_shard = 1
    if is_large:
        elements_per_row = max(design.dense_term_count, problem.output_count * len(design.fits))
        # Each chunk adds a whole gradient to the sum, so it needs more rows than sparse terms.
        sparse_term_count = design.first_token_index - design.dense_term_count
        target_row_count = max(
            MIN_CHUNK_ROW_COUNT, CHUNK_ELEMENT_COUNT // elements_per_row, 2 * sparse_term_count
        )
        shard_count = count_cores()
        chunks_per_shard = math.ceil(row_count / shard_count / target_row_count)
    mean_row_count = row_count / shard_count / chunks_per_shard
    rows_per_chunk = math.ceil(mean_row_count / CHUNK_ROW_MULTIPLE) * CHUNK_ROW_MULTIPLE
    return _ShardLayout(shard_count, chunks_per_shard, rows_per_chunk)


def _copy_to_chunks(
    array: np.ndarray, first_row: int, layout: _ShardLayout, dtype: type
) -> tf.Tensor:
    """Copy one shard of `array`, (..., row_count), to (chunks_per_shard, ..., rows_per_chunk).

    Floats become `dtype`, and other values int32. Rows past the end of `array` are zeros.
    """
    shape = (layout.chunks_per_shard, *array.shape[:-1], layout.rows_per_chunk)
    chunks = allocate_aligned(shape, dtype if array.dtype.kind == "f" else np.int32)
    for chunk_index, chunk in enumerate(chunks):
        start = first_row + chunk_index * layout.rows_per_chunk
        values = array[..., start : start + layout.rows_per_chunk]
        chunk[..., : values.shape[-1]] = values
        chunk[..., values.shape[-1] :] = 0
    return as_shared_tensor(chunks)


def _sum_over_chunks(
    link: str, block_specs: tuple[BlockSpec, ...], stored_coefficients: tf.Tensor, shard: RowTensors
) -> tuple[tf.Tensor, ...]:
    """Sum `compute_loss_and_gradient` over the chunks, in float64 even if they are float32.

    Returns:
        The loss and the gradient. If `shard` has offsets, also the residuals, in their shape.
    """
    chunk_count = shard.labels.shape[0]

    def has_next_chunk(chunk_index: tf.Tensor, *_: Any) -> tf.Tensor:
        return chunk_index < chunk_count

    def add_chunk(
        chunk_index: tf.Tensor, loss: tf.Tensor, gradient: tf.Tensor, *residual_arrays: Any
    ) -> tuple[Any, ...]:
        rows = tf.nest.map_structure(
            lambda chunks: None if chunks is None else tf.gather(chunks, chunk_index), shard
        )
        chunk_loss, chunk_gradient, residual = compute_loss_and_gradient(
            link, block_specs, stored_coefficients, rows
        )
        loss += tf.cast(chunk_loss, tf.float64)
        gradient += tf.cast(chunk_gradient, tf.float64)
        updated_arrays = [array.write(chunk_index, residual) for array in residual_arrays]
        return chunk_index + 1, loss, gradient, *updated_arrays

    # The loop state has one array of residuals if there are offsets, and otherwise none.
    loss = tf.zeros(stored_coefficients.shape[1], tf.float64)
    gradient = tf.zeros(stored_coefficients.shape, tf.float64)
    state: tuple[Any, ...] = (0, loss, gradient)
    if shard.offsets is not None:
        residual_array = tf.TensorArray(
            stored_coefficients.dtype, chunk_count, element_shape=shard.offsets.shape[1:]
        )
        state += (residual_array,)
    if chunk_count == 1:
        state = add_chunk(*state)
    else:
        state = tf.while_loop(has_next_chunk, add_chunk, state)
    _, loss, gradient, *residual_arrays = state
    return loss, gradient, *(array.stack() for array in residual_arrays)


def _evaluate_shard(
    link: str,
    block_specs: tuple[BlockSpec, ...],
    scaling: Scaling,
    coefficients: tf.Tensor,
    shard: RowTensors,
) -> tuple[tf.Tensor, ...]:
    """Compute one shard's contribution to the loss and gradient, and the stored coefficients."""
    stored_coefficients = to_stored_coefficients(scaling, coefficients)
    by_output = tf.cast(transpose_fit_and_output(stored_coefficients), shard.sample_weight.dtype)
    loss, stored_gradient = _sum_over_chunks(link, block_specs, by_output, shard)
    gradient = to_scaled_gradient(scaling, transpose_fit_and_output(stored_gradient))
    return loss, gradient, stored_coefficients


def _evaluate_shard_with_offsets(
    link: str,
    block_specs: tuple[BlockSpec, ...],
    stored_coefficients: tf.Tensor,
    shard: RowTensors,
    offsets: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Compute `compute_loss_and_gradient` for one shard, with `offsets` added to its logits.

    `offsets` and the returned residual are (output_count * fit_count, rows_per_shard).
    """
    chunked_offsets = tf.transpose(tf.reshape(offsets, [-1, *shard.labels.shape]), [1, 0, 2])
    loss, gradient, chunked_residual = _sum_over_chunks(
        link, block_specs, stored_coefficients, shard._replace(offsets=chunked_offsets)
    )
    residual = tf.reshape(tf.transpose(chunked_residual, [1, 0, 2]), offsets.shape)
    return loss, gradient, residual


def _split_stored_coefficients(
    scaling: Scaling, coefficients: tf.Tensor, first_token_index: int, dtype: tf.DType
) -> tuple[tf.Tensor, ...]:
    """Compute the stored coefficients, and separate those of the token terms.

    Returns:
        stored_coefficients: (fit_count, output_count, term_count).
        block_coefficients: (output_count, fit_count, first_token_index), in `dtype`.
        token_coefficients: (output_count * fit_count, token_count), in `dtype`.
    """
    stored_coefficients = to_stored_coefficients(scaling, coefficients)
    by_output = tf.cast(transpose_fit_and_output(stored_coefficients), dtype)
    token_count = by_output.shape[2] - first_token_index
    block_coefficients = by_output[..., :first_token_index]
    token_coefficients = tf.reshape(by_output[..., first_token_index:], [-1, token_count])
    return stored_coefficients, block_coefficients, token_coefficients


def _concatenate_gradients(
    scaling: Scaling, block_gradient: tf.Tensor, token_gradient: tf.Tensor
) -> tf.Tensor:
    """Map the gradients for the two parts of `_split_stored_coefficients` to the scaled terms."""
    token_gradient = tf.reshape(token_gradient, [*block_gradient.shape[:2], -1])
    stored_gradient = tf.concat([block_gradient, tf.cast(token_gradient, tf.float64)], axis=2)
    return to_scaled_gradient(scaling, transpose_fit_and_output(stored_gradient))


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Allocate an uninitialized array that TensorFlow can use without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + TENSOR_ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % TENSOR_ALIGNMENT_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def as_shared_tensor(array: np.ndarray) -> tf.Tensor:
    """Return a tensor that shares the memory of an array from `allocate_aligned`."""
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
