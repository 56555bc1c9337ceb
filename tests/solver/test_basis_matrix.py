"""The loss and gradient in the term basis and in the node basis, against NumPy."""

import numpy as np
import pandas as pd
import pytest
from support import SPLINE_SETTINGS, make_interaction_data, prepare_trial_data

from logitlab.design.interaction_priors import MarginalBasis, build_interaction_component
from logitlab.design.priors import build_base_components, build_spline_components
from logitlab.runtime.model import compute_log_probabilities
from logitlab.solver.basis_matrix import BasisMatrix, TermLayout
from logitlab.solver.node_basis import NodeBasis
from logitlab.solver.tf_runtime import tf

CLASS_COUNT = 3
COLUMN_PAIRS = [("a", "b"), ("plan", "a"), ("plan", "region"), ("b", "shop"), ("when", "c")]


@pytest.fixture(scope="module")
def design():
    frame, _ = make_interaction_data(600, class_count=CLASS_COUNT)
    row_indices = np.arange(600)
    frame = frame.assign(
        a=frame.a.mask(row_indices % 7 == 0),
        shop=[f"s{index % 70}" for index in row_indices],
        when=pd.date_range("2022-01-01", periods=600, freq="29h"),
    )
    return prepare_trial_data(frame, SPLINE_SETTINGS).design


@pytest.fixture(scope="module")
def layout(design):
    """A layout with dense and sparse main effects and interactions."""
    components = []
    margins = {}
    for variable in design.variables:
        components += build_base_components(variable) + build_spline_components(variable)
        margins[variable.axis.column] = MarginalBasis.from_variable(variable)
    for first, second in COLUMN_PAIRS:
        components.append(build_interaction_component(margins[first], margins[second]))
    return TermLayout.from_basis_sizes(
        {component: min(component.max_basis_size, 5) for component in components}
    )


@pytest.mark.parametrize("basis", ["terms", "nodes"])
def test_loss_matches_the_grids_and_gradient_matches_finite_differences(design, layout, basis):
    rng = np.random.default_rng(0)
    row_indices = np.arange(len(design.labels))
    coefficients, direction = rng.normal(0, 0.2, (2, CLASS_COUNT, layout.term_count))
    sample_weight = rng.random(len(row_indices)).astype(np.float32)

    def compute_expected_loss(coefficients):
        grids = [
            component.build_grid(coefficients[:, term_slice])
            for component, _, term_slice in layout.iter_components()
        ]
        logits = coefficients[:, :1] + design.compute_grid_logits(grids, row_indices)
        log_probabilities = compute_log_probabilities(logits, "softmax")
        return -log_probabilities[design.labels, row_indices] @ sample_weight

    labels = tf.constant(design.labels.astype(np.int32))
    row_tensors = (labels, tf.constant(sample_weight), tf.zeros((1, 1)))
    if basis == "nodes":
        node_basis = NodeBasis(layout, design)
        ((_, basis_matrix),) = node_basis.iter_chunks(row_indices, CLASS_COUNT)
        node_values = node_basis.compute_node_values(coefficients)
        loss, node_gradient, _ = basis_matrix.evaluate_loss("softmax", node_values, *row_tensors)
        gradient = node_basis.compute_coefficient_gradient(node_gradient)
    else:
        basis_matrix = BasisMatrix.from_layout(layout, row_indices)
        loss, gradient, _ = basis_matrix.evaluate_loss("softmax", coefficients, *row_tensors)

    assert loss == pytest.approx(compute_expected_loss(coefficients), rel=1e-5)
    for term_slice in layout.term_slices:
        step = np.zeros_like(direction)
        step[:, term_slice] = 0.01 * direction[:, term_slice]
        forward_loss = compute_expected_loss(coefficients + step)
        backward_loss = compute_expected_loss(coefficients - step)
        central_difference = (forward_loss - backward_loss) / 2
        assert np.vdot(gradient, step) == pytest.approx(central_difference, rel=1e-3, abs=2e-5)
