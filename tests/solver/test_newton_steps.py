"""The structured Hessian and the L-BFGS step, compared with their dense matrix formulas."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from logitlab.solver.hessian_approximations import BlockHessian, CategoricalHessian
from logitlab.solver.newton_steps import apply_lbfgs_correction
from logitlab.solver.objective import Penalty

TERM_COUNT = 9
L2_STRENGTH = 0.05
PENALTY = Penalty(l1=np.zeros(TERM_COUNT), l2=np.full(TERM_COUNT, L2_STRENGTH))


def make_one_hot_hessian(rng):
    """Return the Hessian of an intercept and 8 levels, as a `BlockHessian` and as a matrix."""
    level_rates = rng.dirichlet(np.ones(TERM_COUNT - 1))
    diagonal = np.r_[1, level_rates]
    hessian = BlockHessian(
        block_term_indices=np.arange(1),
        dense_blocks=[np.ones((1, 1))],
        diagonal=diagonal[None],
        categorical_hessian=CategoricalHessian([slice(1, TERM_COUNT)], diagonal[None]),
        is_working_set_only=False,
        damping=0.0,
        term_means=None,
    )
    hessian.set_penalty(PENALTY)
    matrix = np.diag(diagonal + L2_STRENGTH)
    matrix[1:, 1:] -= np.outer(level_rates, level_rates)
    return hessian, matrix


@given(seed=st.integers(0, 10**6))
def test_one_hot_solve_and_product_match_the_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    hessian, matrix = make_one_hot_hessian(rng)
    vector = rng.normal(size=(1, TERM_COUNT))
    is_free = np.r_[True, rng.random(TERM_COUNT - 1) < 0.7]

    expected = np.zeros(TERM_COUNT)
    expected[is_free] = np.linalg.solve(matrix[np.ix_(is_free, is_free)], vector[0, is_free])
    np.testing.assert_allclose(hessian.apply_inverse(is_free[None], vector)[0], expected, atol=1e-9)
    np.testing.assert_allclose(hessian.matvec(vector)[0], matrix @ vector[0], atol=1e-9)


@given(seed=st.integers(0, 10**6), pair_count=st.integers(1, 5))
def test_lbfgs_step_matches_the_dense_bfgs_update(seed, pair_count):
    rng = np.random.default_rng(seed)
    hessian, matrix = make_one_hot_hessian(rng)
    factor = rng.normal(size=(TERM_COUNT, 3 * TERM_COUNT))  # the loss's Hessian is factor factor'
    steps = rng.normal(size=(pair_count, 1, TERM_COUNT))
    history = [(step, step @ factor @ factor.T) for step in steps]

    # inverse <- (I - s y' / s'y) inverse (I - y s' / s'y) + s s' / s'y
    inverse = np.linalg.inv(matrix)
    for step, gradient_change in history:
        s = step[0]
        y = gradient_change[0] + L2_STRENGTH * s
        projection = np.eye(TERM_COUNT) - np.outer(s, y) / (s @ y)
        inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)

    first_step, first_change = history[0]
    history.insert(1, (first_step, -first_change))  # negative curvature, so it must be skipped
    coefficients, gradient = rng.normal(size=(2, 1, TERM_COUNT))
    actual = apply_lbfgs_correction(coefficients, coefficients, gradient, PENALTY, hessian, history)
    np.testing.assert_allclose(actual, coefficients - gradient @ inverse, atol=1e-9)
