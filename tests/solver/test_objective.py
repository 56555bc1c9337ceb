"""The cross-entropy and its gradient."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import make_customers, prepare_trial_data

from logitlab.solver.loss_evaluation import LossEvaluator
from logitlab.solver.objective import Problem, compute_cross_entropy
from logitlab.solver.tf_runtime import tf


@pytest.mark.parametrize("link", ["softmax", "sigmoid", "one-vs-rest"])
@pytest.mark.parametrize("should_standardize", [True, False])
def test_gradient_matches_finite_differences(link, should_standardize):
    frame = make_customers(700, class_count=2 if link == "sigmoid" else 3)
    frame = frame.assign(
        age=frame.age.where(frame.index % 5 > 0) / 40,
        income=frame.income / 3e4,
        town=[f"t{index % 70}" for index in range(700)],
    )
    design = prepare_trial_data(frame).design
    problem = Problem(design, link, 0, should_standardize, is_balanced=True)
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(len(design.fits), problem.output_count, design.term_count))

    with ThreadPoolExecutor(2) as executor:
        evaluator = LossEvaluator(problem, problem.scaling, np.float64, executor)
        _, gradient, _ = evaluator(coefficients)
        for step in 1e-6 * rng.normal(size=(5, *coefficients.shape)):
            forward_loss, _, _ = evaluator(coefficients + step)
            backward_loss, _, _ = evaluator(coefficients - step)
            central_difference = (forward_loss - backward_loss) / 2
            directional_derivative = (gradient * step).sum(axis=(1, 2))
            np.testing.assert_allclose(directional_derivative, central_difference, rtol=1e-5)


@pytest.mark.parametrize(
    ("link", "logits"),
    [("softmax", [[[0.0, 0.0]], [[5000.0, 5000.0]]]), ("sigmoid", [[[5000.0, 5000.0]]])],
)
def test_cross_entropy_does_not_overflow_for_large_logits(link, logits):
    loss, _ = compute_cross_entropy(link, tf.constant(logits), tf.constant([0, 1]))
    assert loss.numpy().tolist() == [[5000, 0]]
