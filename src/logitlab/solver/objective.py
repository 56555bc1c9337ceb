"""The regularized cross-entropy that every optimizer minimizes.

Notation, which the modules of the Newton solver share. For one fit:

    X   the scaled terms, (term_count, row_count). Term 0 is the intercept.
    W   the coefficients, (output_count, term_count)
    Z   the logits W X, (output_count, row_count)
    y   the labels, (row_count,)
    s   the sample weights, (row_count,). They sum to 1, and are 0 for held-out rows.

    objective(W) = loss(W) + penalty(W)
    loss(W)      = sum_i s_i * cross_entropy(Z[:, i], y_i)
    penalty(W)   = sum_kj l1_j * |W_kj| + l2_j / 2 * W_kj^2

This is the elastic net, with l1 = alpha * l1_ratio and l2 = alpha * (1 - l1_ratio). The intercept
is not penalized. `gradient` is that of the loss alone, and `smooth_gradient` is that of all of the
objective except the L1 term. Both have the shape of W.

The link determines the outputs:

    softmax       one per class
    one-vs-rest   one per class. The loss is the sum of the binary losses.
    sigmoid       one, for class 1

Fit 0 is the full fit, and the others are cross-validation folds. All fits share the design's
stored terms, and each has its own `Scaling` from those to X. `stored_coefficients` give the same
logits on the stored terms as W gives on X. Arrays that cover all fits have these shapes:

    coefficients, gradients   (fit_count, output_count, term_count)
    logits                    (output_count, fit_count, row_count), so operations run along rows
    sample weights            (fit_count, row_count)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.design.block import Block, Scaling
from logitlab.design.design import Design
from logitlab.solver.result import GridsByFit
from logitlab.solver.tf_runtime import tf

# The `operation_count` above which float32 and threads save more time than they cost.
LARGE_PROBLEM_THRESHOLD = 1e6
# The strength of the exact penalty for a sign constraint. Its slope on the infeasible side is twice
# this, which exceeds any gradient that the loss can have in a standardized term.
CONSTRAINT_PENALTY = 2.0

TextAlphas = Mapping[str, float]  # the L2 strength of each text feature's tokens, by feature name


@dataclass(frozen=True)
class Problem:
    """Everything that defines the objective, except `alpha`.

    Attributes:
        should_standardize: Whether the penalty applies to standardized continuous terms.
        is_balanced: Whether all classes have the same total sample weight.
        text_alphas: The tokens of these features have an L2 penalty instead of the elastic net.
    """

    design: Design
    link: str
    l1_ratio: float
    should_standardize: bool
    is_balanced: bool
    text_alphas: TextAlphas = field(default_factory=dict)

    @property
    def output_count(self) -> int:
        return 1 if self.link == "sigmoid" else self.design.class_count

    @property
    def operation_count(self) -> int:
        """The approximate number of multiplications in one fit's logits."""
        return len(self.design.labels) * self.design.matvec_cost * self.output_count

    @property
    def is_large(self) -> bool:
        return self.operation_count > LARGE_PROBLEM_THRESHOLD

    @cached_property
    def sample_weight(self) -> np.ndarray:
        return self.design.compute_loss_weights(self.is_balanced)

    @cached_property
    def scaling(self) -> Scaling:
        return self.design.compute_scaling(self.should_standardize)

    @cached_property
    def sign_constraints(self) -> np.ndarray | None:
        """The required sign of each element of W, or 0 for none. None if no term is constrained."""
        term_signs = np.concatenate([block.sign_constraints for block in self.design.blocks])
        if not term_signs.any():
            return None
        # The terms' signs are those for class 1. An output for class 0 has the opposite ones.
        output_signs = [1.0] if self.output_count == 1 else [-1.0, 1.0]
        return np.outer(output_signs, term_signs)

    def build_penalty(self, alpha: float, text_alphas: TextAlphas | None = None) -> Penalty:
        """Build the penalty of strength `alpha`. `text_alphas` overrides the problem's."""
        term_alphas = self.design.penalty_factors * alpha
        l1 = term_alphas * self.l1_ratio
        l2 = term_alphas * (1 - self.l1_ratio)
        for name, text_alpha in (text_alphas or self.text_alphas).items():
            token_slice = self.design.feature_slices[name]
            l1[token_slice] = 0
            l2[token_slice] = text_alpha
        return Penalty(l1, l2)


class Penalty(NamedTuple):
    """The function sum_kj l1_j * |W_kj| + l2_j / 2 * W_kj^2 - linear_term_kj * W_kj.

    Attributes:
        l1, l2: (term_count,).
        linear_term: (output_count, term_count) if there are sign constraints, and otherwise 0.
    """

    l1: np.ndarray
    l2: np.ndarray
    linear_term: np.ndarray | float = 0.0

    def with_sign_constraints(self, signs: np.ndarray | None) -> Penalty:
        """Add CONSTRAINT_PENALTY * (|W| - signs * W) for the constrained terms.

        This is an exact penalty: it is 0 for a coefficient of the required sign, and too steep for
        the optimum to have the other sign.
        """
        if signs is None:
            return self
        l1 = self.l1 + CONSTRAINT_PENALTY * np.abs(signs[0])
        return Penalty(l1, self.l2, CONSTRAINT_PENALTY * signs)

    def compute_smooth_gradient(self, coefficients: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Compute gradient + l2 * W - linear_term."""
        smooth_gradient = self.l2 * coefficients
        smooth_gradient += gradient
        if np.ndim(self.linear_term):
            return smooth_gradient - self.linear_term
        return smooth_gradient

    def compute_value(self, coefficients: np.ndarray) -> float:
        squared_norms = np.einsum("kj,kj->j", coefficients, coefficients)
        value = squared_norms @ self.l2 / 2
        if self.l1.any():  # a `linear_term` always comes with an L1 term
            l1_value = np.sum(np.abs(coefficients) @ self.l1)
            value += l1_value - np.sum(self.linear_term * coefficients)
        return float(value)

    def compute_kkt_violation(self, coefficients: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Compute the minimum-norm subgradient of the objective, which is 0 at the optimum.

        With g the smooth gradient, it is g + l1 * sign(W) where W != 0, and soft_threshold(g, l1)
        where W = 0.
        """
        smooth_gradient = self.compute_smooth_gradient(coefficients, gradient)
        if not self.l1.any():
            return smooth_gradient
        violation_at_zero = smooth_gradient - np.clip(smooth_gradient, -self.l1, self.l1)
        violation_elsewhere = smooth_gradient + self.l1 * np.sign(coefficients)
        return np.where(coefficients == 0, violation_at_zero, violation_elsewhere)


@dataclass(frozen=True)
class SolverState:
    """An optimizer's progress after `step` steps.

    Attributes:
        coefficients: The stored coefficients of all fits.
        nonzero_count: The number of nonzero coefficients of the full fit, without the intercept.
    """

    step: int
    coefficients: np.ndarray
    nonzero_count: int


@dataclass(frozen=True)
class FinalState(SolverState):
    """The state in which an optimizer stopped.

    Attributes:
        kkt_violation: The full fit's largest violation of the optimality conditions.
        is_separable: Whether the full fit is unpenalized and has no finite optimum.
        grids: Each fit's grids, if smoothness is learned.
    """

    kkt_violation: float
    has_converged: bool
    is_separable: bool = False
    grids: GridsByFit = ()


class RowTensors(NamedTuple):
    """The data of a batch of rows.

    Attributes:
        block_data: Each block's `tf_row_data`, (..., row_count).
        labels: (row_count,).
        sample_weight: (fit_count, row_count).
        offsets: Added to the logits, (output_count * fit_count, row_count).
    """

    block_data: tuple[tf.Tensor, ...]
    labels: tf.Tensor
    sample_weight: tf.Tensor
    offsets: tf.Tensor | None = None


class BlockSpec(NamedTuple):
    """A block without its rows. Designs with matching specs can share one compiled function."""

    block_type: type[Block]
    term_count: int
    constants: tuple[tf.Tensor, ...]


def build_block_specs(blocks: Sequence[Block]) -> tuple[BlockSpec, ...]:
    return tuple(
        BlockSpec(type(block), block.term_count, tuple(map(tf.constant, block.tf_constants)))
        for block in blocks
    )


def build_scaling_tensors(scaling: Scaling, fit_slice: slice = slice(None)) -> Scaling:
    """Convert the scaling of the fits in `fit_slice` to tensors of (fit_count, 1, term_count).

    They broadcast against coefficients. `missing_indicator_index` is None if no term is imputed.
    """
    indicator_index = scaling.missing_indicator_index
    return Scaling(
        gain=tf.constant(scaling.gain[fit_slice, None]),
        offset=tf.constant(scaling.offset[fit_slice, None]),
        imputed_value=tf.constant(scaling.imputed_value[fit_slice, None]),
        missing_indicator_index=tf.constant(indicator_index) if indicator_index.any() else None,
    )


def to_stored_coefficients(scaling: Scaling, coefficients: tf.Tensor) -> tf.Tensor:
    """Convert all fits' coefficients on their scaled terms to coefficients on the stored terms.

    Each coefficient is multiplied by its `gain`. The intercept absorbs W * offset, and each
    missing-value indicator absorbs W * imputed_value of the terms that it belongs to.
    """
    term_count = coefficients.shape[-1]
    intercept_shift = tf.reduce_sum(coefficients * scaling.offset, axis=-1, keepdims=True)
    padding = [[0, 0], [0, 0], [0, term_count - 1]]
    stored_coefficients = coefficients * scaling.gain + tf.pad(intercept_shift, padding)
    if scaling.missing_indicator_index is None:
        return stored_coefficients
    imputed_logits = tf.transpose(coefficients * scaling.imputed_value)
    indicator_shifts = tf.math.unsorted_segment_sum(
        imputed_logits, scaling.missing_indicator_index, term_count
    )
    return stored_coefficients + tf.transpose(indicator_shifts)


def to_scaled_gradient(scaling: Scaling, stored_gradient: tf.Tensor) -> tf.Tensor:
    """Apply the transpose of the linear map `to_stored_coefficients` to all fits' gradients."""
    gradient = stored_gradient * scaling.gain + stored_gradient[..., :1] * scaling.offset
    if scaling.missing_indicator_index is None:
        return gradient
    indicator_gradient = tf.gather(stored_gradient, scaling.missing_indicator_index, axis=-1)
    return gradient + indicator_gradient * scaling.imputed_value


def compute_cross_entropy(
    link: str, logits: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute each row's unweighted loss and its derivative with respect to the logits.

    Args:
        logits: (output_count, fit_count, row_count).
        labels: (row_count,).

    Returns:
        The loss, (fit_count, row_count), and the residual probabilities - one_hot(labels), in the
        shape of `logits`.
    """
    first_class = 1 if link == "sigmoid" else 0
    output_classes = first_class + np.arange(logits.shape[0], dtype=np.int32)
    one_hot = tf.cast(tf.equal(output_classes[:, None, None], labels), logits.dtype)
    if link == "softmax":
        return _compute_softmax_loss(logits, one_hot)
    return _compute_logistic_loss(logits, one_hot)


def _compute_softmax_loss(logits: tf.Tensor, one_hot: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute log(sum_k exp(z_k)) - z_y and the residual. Subtracting max(z) avoids overflow."""
    shifted_logits = logits - tf.reduce_max(logits, axis=0)
    exponentials = tf.exp(shifted_logits)
    normalizer = tf.reduce_sum(exponentials, axis=0)
    loss = tf.math.log(normalizer) - tf.reduce_sum(one_hot * shifted_logits, axis=0)
    return loss, exponentials / normalizer - one_hot


def _compute_logistic_loss(logits: tf.Tensor, one_hot: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute sum_k log(1 + exp(m_k)) and the residual, where m is the logit of the wrong label.

    The form max(m, 0) + log(1 + exp(-|m|)) avoids overflow.
    """
    error_logits = logits * (1 - 2 * one_hot)
    odds = tf.exp(-tf.abs(error_logits))  # of the less probable label
    loss = tf.nn.relu(error_logits) + tf.math.log(1 + odds)
    error_probability = tf.where(error_logits > 0, tf.ones_like(odds), odds) / (1 + odds)
    return tf.reduce_sum(loss, axis=0), error_probability * (1 - 2 * one_hot)


def compute_loss_and_gradient(
    link: str, block_specs: tuple[BlockSpec, ...], stored_coefficients: tf.Tensor, rows: RowTensors
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Compute the contribution of `rows` to each fit's loss and gradient.

    Args:
        stored_coefficients: (output_count, fit_count, term_count), in the axis order of the logits.

    Returns:
        loss: (fit_count,).
        gradient: With respect to `stored_coefficients`, and in their shape.
        residual: The weighted residual, (output_count * fit_count, row_count). It is also the
            gradient with respect to `rows.offsets`.
    """
    output_count, fit_count, term_count = stored_coefficients.shape
    block_coefficients = tf.split(
        tf.reshape(stored_coefficients, [-1, term_count]),
        [spec.term_count for spec in block_specs],
        axis=1,
    )
    dense_terms = rows.block_data[0]
    block_terms = [
        spec.block_type.tf_compute_terms(tf, spec.constants, row_data, dense_terms)
        for spec, row_data in zip(block_specs, rows.block_data, strict=True)
    ]

    block_logits = []
    for spec, coefficients, terms in zip(block_specs, block_coefficients, block_terms, strict=True):
        block_logits.append(spec.block_type.tf_matvec(tf, coefficients, terms))
    logits = tf.add_n(block_logits)
    if rows.offsets is not None:
        logits += rows.offsets
    logits = tf.reshape(logits, [output_count, fit_count, -1])

    row_losses, residual = compute_cross_entropy(link, logits, rows.labels)
    residual = tf.reshape(residual * rows.sample_weight, [output_count * fit_count, -1])
    block_gradients = [
        spec.block_type.tf_transpose_matvec(tf, residual, terms, spec.term_count)
        for spec, terms in zip(block_specs, block_terms, strict=True)
    ]
    gradient = tf.reshape(tf.concat(block_gradients, 1), stored_coefficients.shape)
    loss = tf.reduce_sum(row_losses * rows.sample_weight, axis=1)
    return loss, gradient, residual


def transpose_fit_and_output(coefficients: tf.Tensor) -> tf.Tensor:
    """Swap the first two axes of (fit_count, output_count, term_count), in either direction."""
    return tf.transpose(coefficients, [1, 0, 2])
