"""Every type of term block satisfies the same identities."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import make_customers, make_text_data, prepare_trial_data

from logitlab.design import builder
from logitlab.design.dense import DenseBlock
from logitlab.design.interactions import InteractionBlock, add_interaction_block
from logitlab.design.text import TextBlock
from logitlab.runtime.model import Model, compute_log_probabilities
from logitlab.runtime.serialization import load_model, save_model
from logitlab.solver.loss_evaluation import LossEvaluator
from logitlab.solver.objective import Problem

ROW_COUNT = 700
ALL_BLOCK_TYPES = [DenseBlock, *builder.BLOCK_TYPES, InteractionBlock, TextBlock]


@pytest.fixture(scope="module", params=[2, 3], ids="{} classes".format)
def trial_data(request):
    """A design with every type of block.

    Its table has missing values, a sentinel value, a date, a time, sample weights, a text, and
    categorical columns of low and high cardinality.
    """
    frame = make_customers(ROW_COUNT, class_count=request.param)
    indices = np.arange(ROW_COUNT)
    frame = frame.assign(
        age=frame.age.mask(indices % 7 == 0).mask(indices % 11 == 0, -9),
        when=pd.date_range("2022-01-01", periods=ROW_COUNT, freq="29h").where(indices % 9 > 0),
        at=[f"{index % 24}:{index % 60:02}" for index in indices],
        owns=indices % 2,
        town=[f"t{index % 70}" for index in indices],
        shop=[f"s{index * 7 % 67}" for index in indices],
        n=1 + indices % 3,
        note=make_text_data(ROW_COUNT)[0].note.where(indices % 5 > 0),
    )
    settings = {
        "features.basis": "spline",
        "features.pairs": [["age", "plan"]],
        "dataset.missing": [-9],
        "dataset.weight": "n",
    }
    data = prepare_trial_data(frame, settings)
    columns = [variable.axis.column for variable in data.design.variables]
    pairs = [(columns.index("age"), columns.index(name)) for name in ("income", "plan")]
    return replace(data, design=add_interaction_block(data.design, [pairs] * len(data.design.fits)))


@pytest.fixture
def design(trial_data):
    return trial_data.design


@pytest.fixture(params=ALL_BLOCK_TYPES, ids=lambda block_type: block_type.__name__)
def block(request, design):
    (only_block,) = (block for block in design.blocks if type(block) is request.param)
    return only_block


def draw_block_coefficients(block, design, *leading_shape):
    """Draw coefficients for `design` that are 0 outside `block`."""
    rng = np.random.default_rng(0)
    coefficients = np.zeros((*leading_shape, design.term_count))
    coefficients[..., block.term_slice] = rng.normal(size=(*leading_shape, block.term_count))
    return coefficients


def test_blocks_partition_the_terms(design):
    term_indices = np.arange(design.term_count)
    block_indices = [term_indices[block.term_slice] for block in design.blocks]
    assert np.concatenate(block_indices).tolist() == term_indices.tolist()
    assert design.penalty_factors.tolist() == [0] + [1] * (design.term_count - 1)


def test_products_match_the_dense_matrix(design, block):
    row_indices = np.arange(len(design.labels))
    matrix = block.to_dense(np.arange(block.term_count), row_indices).astype(float)
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(2, block.term_count))
    residual = rng.normal(size=(2, len(row_indices)))
    np.testing.assert_allclose(
        block.matvec(coefficients, slice(5, 300)), coefficients @ matrix[:, 5:300]
    )
    np.testing.assert_allclose(block.transpose_matvec(residual), residual @ matrix.T, atol=1e-12)
    np.testing.assert_allclose(
        block.squared.transpose_matvec(residual), residual @ matrix.T**2, atol=1e-12
    )

    sample = block.select_rows(row_indices[::3])
    np.testing.assert_allclose(
        sample.matvec(coefficients, slice(None)), coefficients @ matrix[:, ::3]
    )
    np.testing.assert_array_equal(
        block.to_dense(np.array([1, 4]), row_indices[::3]), matrix[[1, 4], ::3]
    )

    offset = block.term_slice.start
    for one_hot_slice in block.one_hot_slices:
        indicators = matrix[one_hot_slice.start - offset : one_hot_slice.stop - offset]
        assert (indicators.sum(axis=0) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("center_all", [False, True])
def test_tensorflow_matches_the_numpy_loss_and_finite_differences(design, block, center_all):
    problem = Problem(design, "sigmoid" if design.class_count == 2 else "softmax", 0, True, False)
    scaling = design.compute_scaling(standardize=True, center_all=center_all)
    step = 1e-6 * draw_block_coefficients(block, design, len(design.fits), problem.output_count)
    coefficients = np.random.default_rng(1).normal(0, 0.2, step.shape)
    with ThreadPoolExecutor(2) as pool:
        evaluator = LossEvaluator(problem, scaling, np.float64, pool)
        losses, gradient, _ = evaluator(coefficients)
        difference = (evaluator(coefficients + step)[0] - evaluator(coefficients - step)[0]) / 2
    np.testing.assert_allclose((gradient * step).sum(axis=(1, 2)), difference, rtol=1e-5)

    term_indices = np.arange(design.term_count)
    row_indices = np.arange(len(design.labels))
    for fit_index, fit_coefficients in enumerate(coefficients):
        terms = design.to_scaled_dense(scaling, fit_index, term_indices, row_indices)
        log_probabilities = compute_log_probabilities(fit_coefficients @ terms, problem.link)
        expected = -log_probabilities[design.labels, row_indices] @ problem.sample_weight[fit_index]
        assert losses[fit_index] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("fit_index", [0, 2])
def test_saved_effects_reproduce_the_design_logits(trial_data, design, block, fit_index, tmp_path):
    coefficients = draw_block_coefficients(block, design, 3)
    # A fit imputes its own mean through the coefficient of the missing-value indicator.
    scaling = design.compute_scaling(standardize=True)
    imputed_logits = coefficients * scaling.imputed_value[fit_index] / scaling.gain[fit_index]
    np.add.at(coefficients.T, scaling.missing_indicator_index, imputed_logits.T)
    grids = ()
    if isinstance(block, InteractionBlock):
        grids = block.build_grids(coefficients[:, block.term_slice], fit_index)
    intercept, effects = design.build_effects(coefficients, fit_index)
    model = Model("y", [*"abc"], "softmax", 0, 0.5, [], intercept, effects, grids)
    save_model(model, tmp_path / "model.json")

    row_slice = design.get_partition_slice(1)
    raw_rows = trial_data.table.raw_frame.iloc[trial_data.split.non_test_indices[row_slice]]
    actual = load_model(tmp_path / "model.json").predict_log_probabilities(raw_rows, {})
    expected = compute_log_probabilities(design.matvec(coefficients, row_slice), "softmax")
    np.testing.assert_allclose(actual, expected, atol=1e-9)
