"""The model matrix of some variance components, and the loss evaluation on it in TensorFlow.

The evaluation accepts any number of terms and rows, so it is not retraced when the terms change.

Notation: the model matrix X is (term_count, row_count), so coefficients beta of shape
(output_count, term_count) give the logits beta X.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.design.priors import BasisFunctions, VarianceComponent
from logitlab.design.variables import GridVariable
from logitlab.runtime.grids import interpolate_grid
from logitlab.solver.loss_evaluation import allocate_aligned, as_shared_tensor
from logitlab.solver.objective import compute_cross_entropy
from logitlab.solver.tf_runtime import tf

CHUNK_ELEMENT_COUNT = 2**21  # the target size of one chunk of X
MIN_CHUNK_ROW_COUNT = 4096  # amortizes the fixed cost of a chunk
MIN_CHUNK_TERM_COUNT = 128  # a narrower X is chunked as if it had this many terms


class TermLayout(NamedTuple):
    """The order of a fit's coefficients: the intercept, the dense terms, then the sparse terms.

    The sparse terms are those of components that have a `level_variable`.

    Attributes:
        basis_sizes: The number of leading basis terms that each component uses.
        term_slices: Each component's `basis_size * repeat_count` coefficients.
        dense_term_count: The number of dense terms, including the intercept.
    """

    components: Sequence[VarianceComponent]
    basis_sizes: Sequence[int]
    term_slices: Sequence[slice]
    dense_term_count: int
    term_count: int

    @classmethod
    def from_basis_sizes(cls, basis_sizes: Mapping[VarianceComponent, int]) -> TermLayout:
        components = sorted(basis_sizes, key=lambda component: component.level_variable is not None)
        term_slices = []
        term_count = dense_term_count = 1
        for component in components:
            start = term_count
            term_count += basis_sizes[component] * component.repeat_count
            term_slices.append(slice(start, term_count))
            if not component.level_variable:
                dense_term_count = term_count
        sorted_sizes = [basis_sizes[component] for component in components]
        return cls(components, sorted_sizes, term_slices, dense_term_count, term_count)

    @property
    def sparse_term_count(self) -> int:
        return self.term_count - self.dense_term_count

    def iter_components(self) -> Iterator[tuple[VarianceComponent, int, slice]]:
        """Iterate over (component, basis_size, term_slice)."""
        return zip(self.components, self.basis_sizes, self.term_slices, strict=True)


class BasisMatrix:
    """X for some rows: a dense part, followed by a sparse part in ELLPACK format.

    Attributes:
        dense_values: The dense terms, (dense_term_count, row_count).
        sparse_indices: The term of each of a row's sparse entries, counted from the first sparse
            term, (entry_count, row_count).
        sparse_values: The values of those entries, (entry_count, row_count).
        tensors: The three arrays as tensors that share their memory.
    """

    def __init__(
        self, dense_values: np.ndarray, sparse_indices: np.ndarray, sparse_values: np.ndarray
    ) -> None:
        self.dense_values = dense_values
        self.sparse_indices = sparse_indices
        self.sparse_values = sparse_values
        self.tensors = [
            as_shared_tensor(array) for array in (dense_values, sparse_indices, sparse_values)
        ]

    @classmethod
    def from_layout(cls, layout: TermLayout, row_indices: np.ndarray) -> BasisMatrix:
        """Evaluate the terms of `layout` at the design's rows `row_indices`."""
        factor_values = _evaluate_interaction_factors(layout, row_indices)
        dense_values = _build_dense_terms(layout, row_indices, factor_values)
        return cls(dense_values, *_build_sparse_terms(layout, row_indices, factor_values))

    @classmethod
    def iter_chunks(
        cls, layout: TermLayout, row_indices: np.ndarray
    ) -> Iterator[tuple[slice, BasisMatrix]]:
        """Yield consecutive slices of `row_indices`, each with its matrix."""
        chunk_size = max(
            MIN_CHUNK_ROW_COUNT,
            CHUNK_ELEMENT_COUNT // max(layout.dense_term_count, MIN_CHUNK_TERM_COUNT),
            layout.sparse_term_count,  # each chunk returns a gradient for all of them
        )
        for start in range(0, len(row_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield chunk, cls.from_layout(layout, row_indices[chunk])

    @property
    def dense_term_count(self) -> int:
        return len(self.dense_values)

    @cached_property
    def leverage(self) -> np.ndarray:
        """Each row's squared norm over the dense terms, a proxy for its leverage."""
        return np.einsum("tr,tr->r", self.dense_values, self.dense_values)

    def matvec(self, coefficients: np.ndarray) -> np.ndarray:
        """Compute beta X, (output_count, row_count)."""
        coefficients = coefficients.astype(self.dense_values.dtype)
        logits = coefficients[:, : self.dense_term_count] @ self.dense_values
        sparse_coefficients = coefficients[:, self.dense_term_count :]
        for indices, values in zip(self.sparse_indices, self.sparse_values, strict=True):
            logits += sparse_coefficients.take(indices, axis=1) * values
        return logits

    def transpose_matvec(self, residual: np.ndarray) -> np.ndarray:
        """Compute `residual` X' for the dense terms only, (output_count, dense_term_count)."""
        return tf.matmul(self.tensors[0], residual.astype(np.float32), transpose_b=True).numpy().T

    def evaluate_loss(
        self,
        link: str,
        coefficients: np.ndarray,
        labels: tf.Tensor,
        sample_weight: tf.Tensor,
        offsets: Any,
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Evaluate the weighted sum of the cross-entropy at the logits beta X + `offsets`.

        Args:
            link: The link function's name.
            coefficients: beta, (output_count, term_count).
            labels: int32 class indices, (row_count,).
            sample_weight: float32, (row_count,).
            offsets: A float32 matrix that broadcasts to (output_count, row_count).

        Returns:
            The loss, its gradient in beta, and the logits, which include `offsets`.
        """
        has_sparse_terms = len(self.sparse_indices) > 0
        evaluate = _trace_loss_function(link, len(coefficients), has_sparse_terms)
        coefficient_tensor = tf.constant(coefficients.astype(np.float32))
        loss, gradient, logits = evaluate(
            coefficient_tensor, *self.tensors, labels, sample_weight, offsets
        )
        return float(loss.numpy()), gradient.numpy().astype(float), logits.numpy()


def _evaluate_interaction_factors(
    layout: TermLayout, row_indices: np.ndarray
) -> dict[BasisFunctions, np.ndarray]:
    """Evaluate each marginal basis once, up to the last function that any interaction uses."""
    function_counts: dict[BasisFunctions, int] = defaultdict(int)
    for component, basis_size, _ in layout.iter_components():
        if component.is_interaction:
            for factor, indices in zip(component.factors, component.function_indices, strict=True):
                required_count = int(indices[:basis_size].max()) + 1
                function_counts[factor] = max(function_counts[factor], required_count)
    return {
        factor: factor.evaluate_rows(row_indices, function_count)
        for factor, function_count in function_counts.items()
    }


def _build_dense_terms(
    layout: TermLayout, row_indices: np.ndarray, factor_values: Mapping[BasisFunctions, np.ndarray]
) -> np.ndarray:
    """Build `BasisMatrix.dense_values`."""
    dense_values = allocate_aligned((layout.dense_term_count, len(row_indices)), np.float32)
    dense_values[0] = 1
    main_effects: dict[GridVariable, list[tuple[np.ndarray, slice]]] = defaultdict(list)
    for component, basis_size, term_slice in layout.iter_components():
        if component.level_variable:
            continue
        if component.is_interaction:
            first, second = component.factors
            first_indices, second_indices = component.function_indices[:, :basis_size]
            term_values = dense_values[term_slice]
            factor_values[first].take(first_indices, axis=0, out=term_values, mode="clip")
            term_values *= factor_values[second][second_indices]
        else:
            (basis,) = component.factors
            main_effects[basis.variable].append((basis.node_values[:basis_size], term_slice))

    for variable, bases in main_effects.items():
        index = variable.locate_rows(row_indices)  # shared by all of the variable's components
        for node_values, term_slice in bases:
            interpolate_grid(node_values.astype(np.float32), index, out=dense_values[term_slice])
    return dense_values


def _build_sparse_terms(
    layout: TermLayout, row_indices: np.ndarray, factor_values: Mapping[BasisFunctions, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Build `BasisMatrix.sparse_indices` and `sparse_values`: one entry for each basis term."""
    entry_count = sum(
        basis_size
        for component, basis_size, _ in layout.iter_components()
        if component.level_variable
    )
    indices = allocate_aligned((entry_count, len(row_indices)), np.int32)
    values = allocate_aligned((entry_count, len(row_indices)), np.float32)
    entries = slice(0, 0)
    for component, basis_size, term_slice in layout.iter_components():
        if not component.level_variable:
            continue
        entries = slice(entries.stop, entries.stop + basis_size)
        component_offset = term_slice.start - layout.dense_term_count
        term_offsets = component_offset + component.repeat_count * np.arange(basis_size)[:, None]
        indices[entries] = term_offsets + component.level_variable.coordinates[row_indices]
        if component.factors:
            values[entries] = factor_values[component.factors[0]][:basis_size]
        else:
            values[entries] = 1
    return indices, values


@cache
def _trace_loss_function(link: str, output_count: int, has_sparse_terms: bool) -> Any:
    """Trace the TensorFlow function behind `BasisMatrix.evaluate_loss`."""

    def evaluate(
        coefficients: Any,
        dense_values: Any,
        sparse_indices: Any,
        sparse_values: Any,
        labels: Any,
        sample_weight: Any,
        offsets: Any,
    ) -> Any:
        dense_count = tf.shape(dense_values)[0]
        dense_coefficients = coefficients[:, :dense_count] if has_sparse_terms else coefficients
        logits = tf.matmul(dense_coefficients, dense_values)
        logits = tf.ensure_shape(logits + offsets, [output_count, None])
        if has_sparse_terms:
            sparse_coefficients = tf.transpose(coefficients[:, dense_count:])
            entry_logits = tf.gather(sparse_coefficients, sparse_indices) * sparse_values[..., None]
            logits += tf.transpose(tf.reduce_sum(entry_logits, 0))

        # `compute_cross_entropy` has an axis for fits, which is of size 1 here.
        row_losses, residual = compute_cross_entropy(link, logits[:, None], labels)
        residual = residual[:, 0] * sample_weight
        gradient = tf.matmul(dense_values, residual, transpose_b=True)
        if has_sparse_terms:
            entry_gradients = tf.transpose(residual) * sparse_values[..., None]
            sparse_gradient = tf.math.unsorted_segment_sum(
                entry_gradients, sparse_indices, tf.shape(sparse_coefficients)[0]
            )
            gradient = tf.concat([gradient, sparse_gradient], 0)
        loss = tf.reduce_sum(tf.cast(row_losses * sample_weight, tf.float64))
        return loss, tf.transpose(gradient), logits

    return tf.function(evaluate, autograph=False).get_concrete_function(
        tf.TensorSpec([output_count, None]),  # coefficients
        tf.TensorSpec([None, None]),  # dense_values
        tf.TensorSpec([None, None], tf.int32),  # sparse_indices
        tf.TensorSpec([None, None]),  # sparse_values
        tf.TensorSpec([None], tf.int32),  # labels
        tf.TensorSpec([None]),  # sample_weight
        tf.TensorSpec([None, None]),  # offsets
    )
