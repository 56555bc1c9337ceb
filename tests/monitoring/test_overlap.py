"""`evaluate` accounts for training rows, duplicates and dependent rows in the evaluated file."""

import numpy as np
import pandas as pd
import pytest
from generators import add_jittered_rows, draw_labels, make_independent_rows, make_panel
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support import FILE_WRITERS, make_customers, save_csv

import logitlab
from logitlab.monitoring.overlap import build_sketch, estimate_overlap


def draw_hashes(rng, row_count):
    return rng.integers(0, 2**64, row_count, np.uint64)


def register_model(cli_runner, frame, name, *overrides):
    cli_runner.train_model(save_csv(frame), "dataset.target=y", f"registry.name={name}", *overrides)


def get_training_overlap(evaluation):
    return evaluation["models"][0]["training_overlap"]


def compute_interval_width(model_name, source, **options):
    """Evaluate a model on `source`, and return the width of the loss's confidence interval."""
    loss = logitlab.evaluate(model_name, source, **options)["models"][0]["scores"]["loss"]
    return loss["high"] - loss["low"]


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([500, 20_000]), st.sampled_from([0, 0.25, 0.5, 1]))
def test_the_estimate_is_within_four_standard_errors_of_the_overlap(seed, training_count, overlap):
    rng = np.random.default_rng(seed)
    training_hashes = draw_hashes(rng, training_count)
    overlap_count = min(training_count, int(2000 * overlap))
    row_count = int(overlap_count / overlap) if overlap else 2000
    new_hashes = draw_hashes(rng, row_count - overlap_count)
    row_hashes = np.concatenate([training_hashes[:overlap_count], new_hashes])
    estimate = estimate_overlap(build_sketch(training_hashes), row_hashes)
    assert estimate == pytest.approx(overlap, abs=4 * np.sqrt(2 / row_count))


def test_the_sketch_cannot_identify_a_single_training_row():
    rng = np.random.default_rng(0)
    training_hashes = draw_hashes(rng, 2000)
    hashes = np.concatenate([training_hashes, draw_hashes(rng, 2000)])
    counters = np.array(build_sketch(training_hashes).counters)
    counter_values = counters[(hashes >> np.uint64(1)) % np.uint64(len(counters))]
    signed_values = np.where(hashes % np.uint64(2), counter_values, -counter_values)
    is_training_row = np.arange(4000) < 2000
    assert 0.6 < roc_auc_score(is_training_row, signed_values) < 0.72


@pytest.mark.slow
def test_a_file_with_training_rows_gets_no_verdict(cli_runner):
    training_frame = make_customers(1000)
    new_frame = make_customers(1000, seed=1)
    for alpha in (0.001, 1):
        register_model(cli_runner, training_frame, "m", f"model.alpha={alpha}")
    cumulative_frame = pd.concat([training_frame, new_frame]).sample(frac=1, random_state=0)
    FILE_WRITERS["t.xlsx"](cumulative_frame, "t.xlsx")
    for source, overlap in (("t.xlsx", 0.5), (training_frame[:600], 1), (training_frame, 1)):
        evaluation = logitlab.evaluate("m/1", source, output="report.html")
        assert get_training_overlap(evaluation) == pytest.approx(overlap, abs=0.15)
        assert evaluation["verdict"].startswith("No verdict")

    assert logitlab.evaluate("m/1", "m/2", cumulative_frame)["verdict"].startswith("No verdict")
    logged_metrics = cli_runner.list_runs()[-1].data.metrics
    assert logged_metrics["eval_training_overlap"] == pytest.approx(0.5, abs=0.15)

    evaluation = logitlab.evaluate("m/1", new_frame)
    assert get_training_overlap(evaluation) == 0
    assert "ROC AUC" in evaluation["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("level_count", [3, 8, 14])
def test_chance_matches_are_neither_overlap_nor_duplicates(cli_runner, level_count):
    def make_coarse_frame(seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.integers(0, level_count, (2000, 3))).add_prefix("x")
        return frame.assign(y=draw_labels(rng, frame.x0 / level_count * 3 - 1))

    register_model(cli_runner, make_coarse_frame(0), "m")
    evaluation = logitlab.evaluate("m", make_coarse_frame(1))
    assert not get_training_overlap(evaluation)
    assert not evaluation["notes"]


def test_duplicates_do_not_narrow_the_confidence_intervals(cli_runner):
    register_model(cli_runner, make_customers(600), "m")
    new_frame = make_customers(400, seed=1)
    expected = compute_interval_width("m", new_frame)
    replicated_path = save_csv(pd.concat([new_frame] * 9).assign(line=range(3600)))
    assert compute_interval_width("m", replicated_path) == pytest.approx(expected)
    ungrouped_width = compute_interval_width("m", replicated_path, settings={"split.group": False})
    assert ungrouped_width == pytest.approx(expected / 3, rel=0.02)


def test_evaluation_groups_rows_by_the_attributes_that_linked_the_training_rows(cli_runner):
    register_model(cli_runner, make_panel(300, 6, 0).drop(columns="wearer"), "m")
    new_frame = make_panel(300, 6, 1)
    expected = compute_interval_width("m", new_frame, settings={"split.group": "wearer"})
    width = compute_interval_width("m", save_csv(new_frame.drop(columns="wearer")))
    assert width == pytest.approx(expected)


def test_evaluation_groups_near_duplicates_as_in_training(cli_runner):
    register_model(cli_runner, add_jittered_rows(make_independent_rows(300, 0), 0), "m")
    new_frame = make_independent_rows(300, 1)
    width = compute_interval_width("m", add_jittered_rows(new_frame, 1))
    assert width == pytest.approx(compute_interval_width("m", new_frame), rel=0.05)
