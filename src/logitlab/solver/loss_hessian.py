"""The Hessian of the cross-entropy, for both the solver and the standard errors.

`objective.py` defines X, Z and s. With p the probabilities, the Hessian of one row's loss with
respect to its logits is diag(p) - p p' for softmax, and diag(p * (1 - p)) for the other links.
"""

from collections.abc import Callable

import numpy as np

from logitlab.runtime.model import compute_log_probabilities

# Without a finite optimum, Newton steps stay longer than this although the loss stops decreasing.
SEPARATION_STEP_THRESHOLD = 0.02
# Lower bounds on p and p * (1 - p). They keep products from becoming subnormal, which is very slow.
MIN_FLOAT32_PROBABILITY = 1e-12
MIN_FLOAT64_PROBABILITY = 1e-100


def compute_pointwise_hessian(link: str, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the factors of each row's Hessian with respect to its logits.

    Args:
        logits: Z, (output_count, row_count).

    Returns:
        probabilities: p, in the shape of `logits`. Valid for softmax only: the other links have no
            blocks between outputs, and return exp(-|Z|) here.
        variances: p * (1 - p), in the shape of `logits`.
    """
    if link == "softmax":
        probabilities = np.exp(compute_log_probabilities(logits, link))
        variances = probabilities * _compute_complements(probabilities)
    else:
        probabilities = np.exp(-np.abs(logits))
        variances = probabilities / (1 + probabilities) ** 2
    floor = MIN_FLOAT32_PROBABILITY if logits.dtype == np.float32 else MIN_FLOAT64_PROBABILITY
    return np.maximum(probabilities, floor), np.maximum(variances, floor)


def _compute_complements(probabilities: np.ndarray) -> np.ndarray:
    """Compute 1 - p. Where p > 0.5, summing the other classes avoids cancellation."""
    is_dominant = probabilities > 0.5
    other_class_total = (probabilities * ~is_dominant).sum(axis=0)
    return np.where(is_dominant, other_class_total, 1 - probabilities)


def compute_loss_hessian(
    weighted_terms: np.ndarray,
    probabilities: np.ndarray,
    variances: np.ndarray,
    inner_product: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.inner,
) -> np.ndarray:
    """Compute the Hessian of the loss for one output, or for several softmax outputs jointly.

    Its block for the outputs k and l is

        X diag(s * p_k * (1 - p_k)) X'   if k = l
        -X diag(s * p_k * p_l) X'        otherwise

    Args:
        weighted_terms: X * sqrt(s), (term_count, row_count).
        probabilities, variances: From `compute_pointwise_hessian`, (output_count, row_count).
        inner_product: Computes A B' from A and B.

    Returns:
        A square matrix of size output_count * term_count, in the order of W.ravel().
    """
    output_count = len(variances)
    term_count = len(weighted_terms)
    coefficient_count = output_count * term_count

    def scale_by_output(row_factors: np.ndarray) -> np.ndarray:
        return (row_factors[:, None] * weighted_terms).reshape(coefficient_count, -1)

    diagonal_blocks = inner_product(scale_by_output(variances), weighted_terms)
    if output_count == 1:
        return diagonal_blocks
    probability_terms = scale_by_output(probabilities)
    hessian = -inner_product(probability_terms, probability_terms)
    hessian = hessian.reshape(output_count, term_count, output_count, term_count)
    outputs = np.arange(output_count)
    hessian[outputs, :, outputs] = diagonal_blocks.reshape(output_count, term_count, term_count)
    return hessian.reshape(coefficient_count, -1)
