"""The token terms of one empirical Bayes fit.

During the search for variances and interactions, the tokens keep their coefficients from
`text_selection` and are a fixed offset to the logits. The last step optimizes all coefficients
jointly.

Token coefficients are (output_count, token_count), on the fit's centered and scaled terms:

    scaled = (stored - term_means) * term_scale
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from logitlab.design.text import COOCCURRENCE_HESSIAN_FACTOR
from logitlab.solver.laplace import LaplaceIterate
from logitlab.solver.objective import Problem
from logitlab.solver.tf_runtime import tf
from logitlab.solver.token_matrix import TokenMatrix


class TokenTerms:
    """The logits, gradient and approximate Hessian of the token terms of one fit.

    Attributes:
        term_scale, term_means: (token_count,).
        l2_penalty: (token_count,). The ridge alpha of each token's text feature.
    """

    def __init__(self, problem: Problem, fit_index: int, initial_coefficients: np.ndarray) -> None:
        self.design = problem.design
        self.initial_coefficients = initial_coefficients
        blocks = self.design.text_blocks
        self.term_scale = np.concatenate([block.gain[fit_index] for block in blocks])
        self.term_means = np.concatenate([block.mean[fit_index] for block in blocks])
        self.l2_penalty = problem.build_penalty(0).l2[self.design.first_token_index :]
        self.matrix = TokenMatrix(self.design)

    def to_stored_coefficients(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients on the stored terms, and the intercept shift (output_count,)."""
        stored_coefficients = coefficients * self.term_scale
        return stored_coefficients, -stored_coefficients @ self.term_means

    def compute_logits(self, coefficients: np.ndarray) -> np.ndarray:
        """Compute the tokens' logits on all the design's rows, (output_count, row_count)."""
        stored_coefficients, intercept_shift = self.to_stored_coefficients(coefficients)
        logits = self.matrix.matvec(tf.constant(stored_coefficients.astype(np.float32)))
        return logits.numpy() + intercept_shift.astype(np.float32)[:, None]

    @cached_property
    def initial_logits(self) -> np.ndarray:
        return self.compute_logits(self.initial_coefficients)

    def _scatter_rows(self, values: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Expand the `values` of the rows `row_indices` to all the design's rows, with zeros."""
        all_values = np.zeros(self.initial_logits.shape, np.float32)
        all_values[:, row_indices] = values
        return all_values

    def compute_hessian_diagonal(
        self, logit_hessian: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        """Compute a diagonal approximation of the tokens' Hessian, (output_count, token_count):

            COOCCURRENCE_HESSIAN_FACTOR * sum over rows of logit_hessian * (stored * term_scale)^2

        Args:
            logit_hessian: (output_count, len(row_indices)). The second derivative of the weighted
                loss with respect to each logit.
            row_indices: The design rows to sum over.
        """
        logit_hessian = self._scatter_rows(logit_hessian, row_indices)
        stored_diagonal = np.hstack(
            [block.squared.transpose_matvec(logit_hessian) for block in self.design.text_blocks]
        )
        return COOCCURRENCE_HESSIAN_FACTOR * stored_diagonal * self.term_scale**2

    def build_joint_evaluator(
        self,
        evaluate_other_terms: Callable[[np.ndarray, np.ndarray], LaplaceIterate],
        compute_logit_gradient: Callable[[np.ndarray], np.ndarray],
        row_indices: np.ndarray,
    ) -> Callable[[np.ndarray], LaplaceIterate]:
        """Return an evaluator of coefficients that end with those of the tokens.

        Args:
            evaluate_other_terms: Takes the other terms' coefficients and the rows' logit offsets.
            compute_logit_gradient: Takes the rows' logits, and returns the loss gradient in them.
            row_indices: The design rows that both functions use.
        """
        token_count = len(self.term_scale)

        def evaluate_jointly(coefficients: np.ndarray) -> LaplaceIterate:
            other_coefficients, token_coefficients = np.hsplit(coefficients, [-token_count])
            iterate = evaluate_other_terms(
                other_coefficients, self.compute_logits(token_coefficients)[:, row_indices]
            )
            residual = self._scatter_rows(compute_logit_gradient(iterate.logits), row_indices)
            stored_gradient = self.matrix.transpose_matvec(tf.constant(residual)).numpy()
            # The intercept's gradient is the sum of the residuals, which centering needs.
            centered_gradient = stored_gradient - iterate.gradient[:, :1] * self.term_means
            gradient = np.c_[iterate.gradient, centered_gradient * self.term_scale]
            return iterate._replace(coefficients=coefficients, gradient=gradient)

        return evaluate_jointly
