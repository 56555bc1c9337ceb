"""The covariance of a maximum-likelihood fit, and the detection of aliased and separated terms.

All functions work on the full fit's standardized terms X, (term_count, row_count), so that one
threshold suits every column. `term_indices` selects those terms from the design, in ascending
order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp

from logitlab.design.design import Design
from logitlab.solver.loss_hessian import (
    SEPARATION_STEP_THRESHOLD,
    compute_loss_hessian,
    compute_pointwise_hessian,
)

MAX_COEFFICIENT_COUNT = 2000  # terms x outputs; a larger information matrix is too slow to build
CHUNK_ROW_COUNT = 4096  # X is materialized for at most this many rows at a time
# A term is aliased if the preceding terms leave at most this fraction of its squared norm.
ALIASING_TOLERANCE = 1e-11
MIN_EIGENVALUE_PER_ROW = 1e-15  # keeps a singular information matrix invertible

# A term is separated if all three are exceeded: see `detect_separation`.
SEPARATION_ERROR_THRESHOLD = 20
SEPARATION_ERROR_RATIO_THRESHOLD = 100


@dataclass(frozen=True)
class CovarianceEstimate:
    """The curvature of the log-likelihood at some coefficients.

    Attributes:
        covariance: (output_count, term_count, term_count). Each output's diagonal block of the
            inverse information matrix.
        newton_step: (output_count, term_count). The step toward the optimum.
        log_likelihood: Valid for a softmax or a single sigmoid, but not for one-vs-rest.
    """

    covariance: np.ndarray
    newton_step: np.ndarray
    log_likelihood: float


def compute_gram_matrix(design: Design, term_indices: np.ndarray) -> np.ndarray:
    """Compute X diag(sample_weight) X'."""
    gram = np.zeros((len(term_indices), len(term_indices)))
    for row_indices, terms in _iter_standardized_chunks(design, term_indices):
        gram += (terms * design.sample_weight[row_indices]) @ terms.T
    return gram


def find_independent_terms(gram: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the mask of the terms that are no linear combination of those before them in `order`.

    This is a Cholesky factorization of `gram` that skips zero pivots. R selects the same terms.
    """
    is_independent = np.zeros(len(gram), bool)
    factor = np.zeros_like(gram)
    for position, term_index in enumerate(order):
        residual = gram[term_index] - factor[:position, term_index] @ factor[:position]
        pivot = residual[term_index]
        if pivot > ALIASING_TOLERANCE * gram[term_index, term_index]:
            is_independent[term_index] = True
            factor[position] = residual / np.sqrt(pivot)
    return is_independent


def estimate_covariance(
    design: Design,
    term_indices: np.ndarray,
    coefficients: np.ndarray,
    link: str,
    class_indices: np.ndarray,
) -> CovarianceEstimate:
    """Invert the Fisher information at `coefficients`.

    Args:
        design: The design of the fit.
        term_indices: The terms X.
        coefficients: (output_count, term_count), on X.
        link: "softmax", "sigmoid" or "one-vs-rest".
        class_indices: (output_count,). The class of each output. Under softmax, the one class that
            is not among them is the reference, with a logit of 0.
    """
    output_count, term_count = coefficients.shape
    information = np.zeros((output_count, term_count, output_count, term_count))
    gradient = np.zeros(coefficients.shape)
    log_likelihood = 0.0
    for row_indices, terms in _iter_standardized_chunks(design, term_indices):
        sample_weight = design.sample_weight[row_indices]
        is_label = design.labels[row_indices] == class_indices[:, None]
        logits = coefficients @ terms
        all_logits = np.r_[np.zeros_like(logits[:1]), logits]  # with the reference class first
        label_logits = (logits * is_label).sum(axis=0)
        log_likelihood += (label_logits - logsumexp(all_logits, 0)) @ sample_weight

        weighted_terms = terms * np.sqrt(sample_weight)
        if link == "softmax":
            probabilities, variances = compute_pointwise_hessian(link, all_logits)
            probabilities = probabilities[1:]
            information += compute_loss_hessian(
                weighted_terms, probabilities, variances[1:]
            ).reshape(information.shape)
        else:
            probabilities = expit(logits)
            _, variances = compute_pointwise_hessian(link, logits)
            for output in range(output_count):
                information[output, :, output] += compute_loss_hessian(
                    weighted_terms, probabilities[[output]], variances[[output]]
                )
        gradient += ((is_label - probabilities) * sample_weight) @ terms.T

    eigenvalues, eigenvectors = np.linalg.eigh(information.reshape(output_count * term_count, -1))
    eigenvalues = np.maximum(eigenvalues, MIN_EIGENVALUE_PER_ROW * design.sample_weight.sum())
    inverse = (eigenvectors / eigenvalues) @ eigenvectors.T
    outputs = np.arange(output_count)
    return CovarianceEstimate(
        covariance=inverse.reshape(information.shape)[outputs, :, outputs],
        newton_step=(inverse @ gradient.ravel()).reshape(coefficients.shape),
        log_likelihood=float(log_likelihood),
    )


def detect_separation(
    standard_errors: np.ndarray, least_squares_errors: np.ndarray, newton_step: np.ndarray
) -> np.ndarray:
    """Return the mask of the coefficients whose maximum-likelihood estimate is infinite.

    Under separation the Newton step stays long, and all rows that inform the term are predicted
    with certainty. So its standard error is huge, and far above that of a least-squares fit.

    Args:
        standard_errors: (output_count, term_count).
        least_squares_errors: (term_count,), from the inverse of the Gram matrix.
        newton_step: (output_count, term_count).
    """
    return (
        (standard_errors > SEPARATION_ERROR_THRESHOLD)
        & (standard_errors > SEPARATION_ERROR_RATIO_THRESHOLD * least_squares_errors)
        & (np.abs(newton_step).max() > SEPARATION_STEP_THRESHOLD)
    )


def _iter_standardized_chunks(
    design: Design, term_indices: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices and the float64 terms X of each chunk of the full fit's rows."""
    scaling = design.compute_scaling(standardize=True)
    chunk_count = 1 + design.training_row_count // CHUNK_ROW_COUNT
    for row_indices in np.array_split(np.arange(design.training_row_count), chunk_count):
        yield (
            row_indices,
            design.to_scaled_dense(scaling, 0, term_indices, row_indices).astype(float),
        )
