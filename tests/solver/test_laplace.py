"""The Laplace posterior, against the closed form of Bayesian linear regression."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from logitlab.solver.laplace import InformationMatrix, LaplacePosterior


def test_posterior_and_bayes_factor_are_exact_for_a_gaussian_likelihood():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 130))
    y = rng.normal(size=300)
    precision = np.linspace(1, 9, 130)
    information = InformationMatrix([(x.T @ x).astype(np.float32)], np.empty((1, 0)))
    posterior = LaplacePosterior(information, precision, is_softmax=False)
    coefficients = posterior.multiply_covariance((y @ x)[None])

    covariance = np.linalg.inv(x.T @ x + np.diag(precision))
    np.testing.assert_allclose(coefficients[0], covariance @ x.T @ y, atol=1e-4)
    np.testing.assert_allclose(posterior.variances[0], covariance.diagonal(), rtol=1e-3)

    def compute_log_marginal_likelihood(term_indices):
        terms = x[:, term_indices]
        marginal_covariance = np.eye(300) + terms / precision[term_indices] @ terms.T
        return multivariate_normal(cov=marginal_covariance).logpdf(y)

    with_terms = compute_log_marginal_likelihood(np.arange(130))
    without_terms = compute_log_marginal_likelihood(np.r_[:40, 50:130])
    log_bayes_factor = posterior.compute_log_bayes_factor(coefficients, slice(40, 50), dispersion=1)
    assert log_bayes_factor == pytest.approx(with_terms - without_terms, abs=0.01)
