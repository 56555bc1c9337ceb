"""Proximal SGD and Adam. One compiled loop serves all fits and trials with the same shapes.

With g the gradient of the loss plus the L2 penalty, step t updates the coefficients w by

    SGD:   step_size = learning_rate
           w -= step_size * g

    Adam:  m += (g - m) * (1 - BETA_1)
           v += (g^2 - v) * (1 - BETA_2)
           step_size = learning_rate * sqrt(1 - BETA_2^t) / (1 - BETA_1^t) / (sqrt(v) + EPSILON)
           w -= step_size * m

It then soft-thresholds w by step_size * l1, the proximal operator of the L1 penalty, which gives
exact zeros. Last, it sets the coefficients that violate a monotonicity constraint to zero.

Coefficients are (fit_count, output_count, term_count). They are on each fit's scaled terms, unless
they are called stored: see `Scaling`.
"""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from logitlab.config.schema import OptimizerSettings
from logitlab.design.block import Scaling
from logitlab.design.design import Design
from logitlab.solver.loss_evaluation import MIN_XLA_OPERATIONS
from logitlab.solver.objective import (
    LARGE_PROBLEM_THRESHOLD,
    BlockSpec,
    FinalState,
    Penalty,
    Problem,
    RowTensors,
    SolverState,
    build_block_specs,
    build_scaling_tensors,
    compute_loss_and_gradient,
    to_scaled_gradient,
    to_stored_coefficients,
    transpose_fit_and_output,
)
from logitlab.solver.tf_runtime import get_tf_function, should_compile, tf

# Adam's hyperparameters, at Keras's defaults.
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-7

MAX_OPERATIONS_PER_CALL = 2e9  # multiplications in one compiled call, so Ctrl-C is handled soon
MAX_INDICES_PER_CALL = 2**18  # row indices passed to one compiled call
MAX_BATCHES_PER_CALL = 512  # a call with fewer steps is padded to its full batch count
MIN_LOOP_WORK_RATIO = 2  # a loop of many steps is above XLA's break-even size on any table
# A batch has capacity for its mean number of token slices plus this many standard deviations, so
# that its shape almost never changes. Each new shape needs another compilation.
SLICE_CAPACITY_STD_COUNT = 5
GRADIENT_CHUNK_ROW_COUNT = 2**16  # the rows gathered at a time for the full gradient
KKT_TOLERANCE = 1e-3  # the largest violation of the optimality conditions in a converged fit
PADDING_INDEX = -1  # the row index that fills a short batch

# Each design's tensors by (is_row_major, dtype), shared by all the trials of a sweep.
_design_tensor_cache: WeakKeyDictionary[Design, dict[tuple[bool, type], list[tf.Tensor]]] = (
    WeakKeyDictionary()
)


class OptimizerState(NamedTuple):
    """The coefficients w and Adam's moment estimates m and v, all with the same shape."""

    coefficients: tf.Tensor
    first_moment: tf.Tensor
    second_moment: tf.Tensor


def _compute_loss_gradient(
    link: str,
    block_specs: tuple[BlockSpec, ...],
    scaling: Scaling,
    coefficients: tf.Tensor,
    rows: RowTensors,
) -> tf.Tensor:
    """Compute the gradient of the loss on `rows` with respect to `coefficients`, in float64."""
    stored_coefficients = transpose_fit_and_output(to_stored_coefficients(scaling, coefficients))
    stored_coefficients = tf.cast(stored_coefficients, rows.sample_weight.dtype)
    _, stored_gradient, _ = compute_loss_and_gradient(link, block_specs, stored_coefficients, rows)
    stored_gradient = tf.cast(transpose_fit_and_output(stored_gradient), tf.float64)
    return to_scaled_gradient(scaling, stored_gradient)


def _gather_batch(table: RowTensors, row_indices: tf.Tensor, *text_slices: tf.Tensor) -> RowTensors:
    """Gather one mini-batch, with its sample weights divided by its unpadded row count.

    Args:
        table: The row-major tensors of all rows, without the text blocks.
        row_indices: (batch_size,), padded with PADDING_INDEX.
        text_slices: For each text block, the batch's entry of `SlicedEllMatrix.index_batches`.
    """

    def gather_rows(tensor: tf.Tensor) -> tf.Tensor:
        return tf.gather(tensor, tf.maximum(row_indices, 0))

    row_mask = tf.cast(row_indices >= 0, table.sample_weight.dtype)
    block_data = [tf.transpose(gather_rows(data)) for data in table.block_data]
    labels = gather_rows(table.labels)
    sample_weight = gather_rows(table.sample_weight)
    sample_weight *= row_mask / tf.reduce_sum(row_mask)
    return RowTensors((*block_data, *text_slices), labels, sample_weight[None])


def run_steps(
    link: str,
    block_specs: tuple[BlockSpec, ...],
    uses_adam: bool,
    initial_state: OptimizerState,
    table: RowTensors,
    scaling: Scaling,
    penalty: Penalty,
    learning_rate: tf.Tensor,
    batch_tensors: list[tf.Tensor],
    step_range: tf.Tensor,
) -> tuple[OptimizerState, tf.Tensor]:
    """Apply the update in the module's docstring for each step in `step_range`.

    Args:
        table: All rows. They are row-major if there are `batch_tensors`.
        penalty: Its `linear_term` holds the sign constraints, or None if there are none.
        batch_tensors: The row indices of each step's batch, and then the token slices of each text
            block. If the list is empty, each step uses the whole `table`.
        step_range: (2,). The first step, and one past the last.

    Returns:
        The final state, and its stored coefficients.
    """

    def run_step(step: tf.Tensor, state: OptimizerState) -> tuple[tf.Tensor, OptimizerState]:
        coefficients, first_moment, second_moment = state
        batch = [tf.gather(tensor, step - step_range[0]) for tensor in batch_tensors]
        rows = _gather_batch(table, *batch) if batch else table
        gradient = _compute_loss_gradient(link, block_specs, scaling, coefficients, rows)
        gradient += penalty.l2 * coefficients

        if uses_adam:
            step_count = tf.cast(step + 1, tf.float64)
            second_moment += (gradient**2 - second_moment) * (1 - BETA_2)
            first_moment += (gradient - first_moment) * (1 - BETA_1)
            bias_correction = tf.sqrt(1 - BETA_2**step_count) / (1 - BETA_1**step_count)
            step_size = learning_rate * bias_correction / (tf.sqrt(second_moment) + EPSILON)
            coefficients -= step_size * first_moment
        else:
            step_size = learning_rate
            coefficients -= step_size * gradient

        l1_threshold = step_size * penalty.l1
        coefficients -= tf.clip_by_value(coefficients, -l1_threshold, l1_threshold)
        if penalty.linear_term is not None:
            has_wrong_sign = penalty.linear_term * coefficients < 0
            coefficients = tf.where(has_wrong_sign, tf.zeros_like(coefficients), coefficients)
        return step + 1, OptimizerState(coefficients, first_moment, second_moment)

    _, final_state = tf.while_loop(
        lambda step, _: step < step_range[1], run_step, (step_range[0], initial_state)
    )
    return final_state, to_stored_coefficients(scaling, final_state.coefficients)


def initialize_coefficients(init: str, output_count: int, term_count: int, seed: int) -> np.ndarray:
    """Return the initial coefficients, (output_count, term_count), for the `model.init` scheme.

    `normal` draws the intercept too, as textbook examples do. `glorot` starts it at zero.
    """
    rng = np.random.default_rng(seed)
    shape = (output_count, term_count)
    if init == "normal":
        return rng.standard_normal(shape)
    if init == "glorot":
        limit = math.sqrt(6 / (term_count - 1 + output_count))
        coefficients = rng.uniform(-limit, limit, shape)
        coefficients[:, 0] = 0
        return coefficients
    return np.zeros(shape)


class BatchSampler:
    """Draws mini-batches from one fit's training rows, which it shuffles for each epoch."""

    def __init__(self, row_indices: np.ndarray, batch_size: int, seed: int) -> None:
        self.row_indices = row_indices.astype(np.int32)
        self.batch_size = batch_size
        self.rng = np.random.default_rng([seed, 1])
        self.pending_batches = np.empty((0, batch_size), np.int32)

    def draw_batches(self, batch_count: int) -> np.ndarray:
        """Return the next row indices, (batch_count, batch_size).

        The last batch of an epoch may be padded with PADDING_INDEX.
        """
        missing_count = batch_count - len(self.pending_batches)
        if missing_count > 0:
            new_batches = self._shuffle_epochs(missing_count)
            self.pending_batches = np.concatenate([self.pending_batches, new_batches])
        batches = self.pending_batches[:batch_count]
        self.pending_batches = self.pending_batches[batch_count:]
        return batches

    def _shuffle_epochs(self, min_batch_count: int) -> np.ndarray:
        """Return the batches of the fewest whole epochs that have `min_batch_count` batches."""
        row_count = len(self.row_indices)
        batches_per_epoch = math.ceil(row_count / self.batch_size)
        epoch_count = math.ceil(min_batch_count / batches_per_epoch)
        epoch_length = batches_per_epoch * self.batch_size
        epochs = np.full((epoch_count, epoch_length), PADDING_INDEX, np.int32)
        unpadded_epochs = epochs[:, :row_count]
        unpadded_epochs[:] = self.row_indices
        self.rng.permuted(unpadded_epochs, axis=1, out=unpadded_epochs)
        return epochs.reshape(-1, self.batch_size)


class DescentLoop:
    """Optimizes one fit on mini-batches or, without a `batch_sampler`, all fits on the full batch.

    Attributes:
        step_count: The number of steps taken.
        compiled_loops: The concrete functions of `run_steps`, by the last dimension of each batch
            tensor. TensorFlow's own dispatch takes longer than a hundred small steps.
    """

    def __init__(
        self,
        problem: Problem,
        fit_slice: slice,
        initial_coefficients: np.ndarray,
        batch_sampler: BatchSampler | None,
    ) -> None:
        design = problem.design
        self.link = problem.link
        self.batch_sampler = batch_sampler
        self.text_blocks = design.text_blocks
        self.block_specs = build_block_specs(design.blocks)
        self.scaling = build_scaling_tensors(problem.scaling, fit_slice)
        self.step_count = 0
        self.compiled_loops: dict[tuple[int, ...], Any] = {}

        sample_weight = problem.sample_weight[fit_slice]
        coefficients = np.tile(initial_coefficients, (len(sample_weight), 1, 1))
        zeros = tf.constant(np.zeros_like(coefficients))
        self.optimizer_state = OptimizerState(tf.constant(coefficients), zeros, zeros)

        total_operation_count = problem.operation_count * len(design.fits)
        work_ratio = max(MIN_LOOP_WORK_RATIO, total_operation_count / MIN_XLA_OPERATIONS)
        self.uses_xla = should_compile(work_ratio)
        # The coefficients stay float64. With many terms, float32 rows take a third of the time.
        is_large = total_operation_count > LARGE_PROBLEM_THRESHOLD
        dtype = np.float32 if is_large else design.dense_block_values.dtype.type

        if batch_sampler:  # rescale to a mean of 1, since each batch divides by its row count
            sample_weight = sample_weight[0] * len(batch_sampler.row_indices)
        labels, *block_data = _get_design_tensors(design, batch_sampler is not None, dtype)
        weight_tensor = tf.constant(sample_weight.astype(dtype))
        self.row_tensors = RowTensors(tuple(block_data), labels, weight_tensor)

        rows_per_step = batch_sampler.batch_size if batch_sampler else sample_weight.size
        max_steps = int(
            MAX_OPERATIONS_PER_CALL / rows_per_step / design.matvec_cost / problem.output_count
        )
        if batch_sampler:
            max_steps = min(max_steps, MAX_INDICES_PER_CALL // rows_per_step, MAX_BATCHES_PER_CALL)
        self.max_steps_per_call = max(1, max_steps)

    def run_until_step(
        self, stop_step: int, uses_adam: bool, penalty: Penalty, learning_rate: tf.Tensor
    ) -> np.ndarray:
        """Advance until `stop_step` steps are complete, and return the stored coefficients."""
        while True:
            call_step_count = min(self.max_steps_per_call, stop_step - self.step_count)
            batch_tensors = self._draw_batch_tensors(call_step_count)
            step_range = tf.constant([self.step_count, self.step_count + call_step_count])
            arguments = (
                self.link,
                self.block_specs,
                uses_adam,
                self.optimizer_state,
                self.row_tensors,
                self.scaling,
                penalty,
                learning_rate,
                batch_tensors,
                step_range,
            )
            shape_key = tuple(tensor.shape[-1] for tensor in batch_tensors)
            if shape_key not in self.compiled_loops:
                function = get_tf_function(run_steps, self.uses_xla)
                self.compiled_loops[shape_key] = function.get_concrete_function(*arguments)
            self.optimizer_state, stored_coefficients = self.compiled_loops[shape_key](*arguments)
            self.step_count += call_step_count
            if self.step_count == stop_step:
                return stored_coefficients.numpy()

    def _draw_batch_tensors(self, batch_count: int) -> list[tf.Tensor]:
        """Draw the `batch_tensors` of `run_steps`, padded to `max_steps_per_call` batches."""
        if not self.batch_sampler:
            return []
        batches = self.batch_sampler.draw_batches(batch_count)
        padding_shape = (self.max_steps_per_call - batch_count, self.batch_sampler.batch_size)
        padding = np.full(padding_shape, PADDING_INDEX, np.int32)
        return self._build_batch_tensors(np.concatenate([batches, padding]))

    def _build_batch_tensors(self, batches: np.ndarray) -> list[tf.Tensor]:
        """Return `batches`, (batch_count, batch_size), and each text block's slices in them."""
        batch_size = batches.shape[1]
        tensors = [tf.constant(batches)]
        for block in self.text_blocks:
            slice_counts = block.sliced_ell.slice_counts
            margin = SLICE_CAPACITY_STD_COUNT * math.sqrt(batch_size) * slice_counts.std()
            capacity = batch_size * slice_counts.mean() + margin + slice_counts.max()
            tensors.append(tf.constant(block.sliced_ell.index_batches(batches, int(capacity))))
        return tensors

    def compute_full_gradient(self) -> np.ndarray:
        """Compute the first fit's loss gradient on all its rows, (output_count, term_count)."""
        if not self.batch_sampler:
            return self._compute_first_fit_gradient(self.row_tensors)
        row_indices = self.batch_sampler.row_indices
        chunks = np.array_split(row_indices, math.ceil(len(row_indices) / GRADIENT_CHUNK_ROW_COUNT))
        gradients = []
        for chunk in chunks:
            batch = [tensor[0] for tensor in self._build_batch_tensors(chunk[None])]
            gradient = self._compute_first_fit_gradient(_gather_batch(self.row_tensors, *batch))
            gradients.append(gradient)
        return np.average(gradients, axis=0, weights=[len(chunk) for chunk in chunks])

    def _compute_first_fit_gradient(self, rows: RowTensors) -> np.ndarray:
        gradient = _compute_loss_gradient(
            self.link, self.block_specs, self.scaling, self.optimizer_state.coefficients, rows
        )
        return gradient.numpy()[0]


def _get_design_tensors(design: Design, is_row_major: bool, dtype: type) -> list[tf.Tensor]:
    """Return the labels and each block's row data as cached tensors, with floats in `dtype`.

    The row-major layout, for mini-batches, omits the text blocks: each batch indexes their slices.
    """

    def to_tensor(array: np.ndarray) -> tf.Tensor:
        if array.dtype.kind == "f":
            array = array.astype(dtype, copy=False)
        return tf.constant(array.T if is_row_major else array)

    cache = _design_tensor_cache.setdefault(design, {})
    key = (is_row_major, dtype)
    if key not in cache:
        blocks = design.blocks
        if is_row_major:
            blocks = blocks[: len(blocks) - len(design.text_blocks)]
        arrays = [design.labels, *(block.tf_row_data for block in blocks)]
        cache[key] = [to_tensor(array) for array in arrays]
    return cache[key]


def _create_loops(
    problem: Problem, batch_size: int | None, init: str, seed: int
) -> list[DescentLoop]:
    """Create one full-batch loop for all fits, or a mini-batch loop for each fit."""
    design = problem.design
    coefficients = initialize_coefficients(init, problem.output_count, design.term_count, seed)
    if batch_size is None or batch_size >= design.training_row_count:
        return [DescentLoop(problem, slice(None), coefficients, None)]
    loops = []
    for fit_index, row_mask in enumerate(design.training_row_mask):
        sampler = BatchSampler(np.flatnonzero(row_mask), batch_size, seed)
        loops.append(DescentLoop(problem, slice(fit_index, fit_index + 1), coefficients, sampler))
    return loops


def run_gradient_descent(
    problem: Problem,
    alpha: float,
    settings: OptimizerSettings,
    init: str,
    seed: int,
    executor: Executor,
) -> Iterator[SolverState]:
    """Yield the state at step 0 and at each logging step, and then the `FinalState`."""
    step_count, log_interval = settings.compute_schedule(problem.design.training_row_count)
    loops = _create_loops(problem, settings.batch_size, init, seed)
    penalty = problem.build_penalty(alpha)
    signs = problem.sign_constraints
    sign_tensor: Any = None if signs is None else tf.constant(signs)
    run_until_step = partial(
        DescentLoop.run_until_step,
        uses_adam=settings.name == "adam",
        penalty=Penalty(tf.constant(penalty.l1), tf.constant(penalty.l2), sign_tensor),
        learning_rate=tf.constant(settings.lr, tf.float64),
    )

    for step in itertools.chain(range(0, step_count, log_interval), [step_count]):
        is_parallel = step > 0 and len(loops) > 1  # step 0 compiles the loop, in this thread
        map_function = executor.map if is_parallel else map
        stored_coefficients = np.concatenate(
            list(map_function(run_until_step, loops, itertools.repeat(step)))
        )
        full_fit_coefficients = loops[0].optimizer_state.coefficients.numpy()[0]
        nonzero_count = int(np.count_nonzero(full_fit_coefficients[:, 1:]))
        if step < step_count:
            yield SolverState(step, stored_coefficients, nonzero_count)

    violations = penalty.with_sign_constraints(signs).compute_kkt_violation(
        full_fit_coefficients, loops[0].compute_full_gradient()
    )
    kkt_violation = float(np.abs(violations).max())
    has_converged = kkt_violation <= KKT_TOLERANCE
    yield FinalState(step_count, stored_coefficients, nonzero_count, kkt_violation, has_converged)
