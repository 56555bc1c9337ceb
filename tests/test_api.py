"""The Python API: `train`, `tune`, `load`, `evaluate` and `Trained`."""

import html
import re
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from support import make_customers, save_csv

import logitlab

FAST_SETTINGS = {"optimizer": "newton", "report": False}


def test_a_frame_and_its_csv_file_give_the_same_model_in_one_process(cli_runner, capfd):
    column_name = "a ${plan}, really"  # Hydra's interpolation and sweep syntax
    frame = make_customers().rename(columns={"plan": column_name}).set_axis(range(1000, 600, -1))
    original_frame = frame.copy()
    settings = FAST_SETTINGS | {"registry.name": "m", "dataset.drop": [column_name]}

    from_frame = logitlab.train(frame, "y", settings)
    from_file = logitlab.train(save_csv(original_frame), "y", settings)

    assert capfd.readouterr() == ("", "")
    assert from_frame.scores["test_loss"] == from_file.scores["test_loss"]
    assert (from_frame.reference, from_frame.is_champion) == ("m/1", True)
    assert (from_file.reference, from_file.is_champion) == ("m/2", False)
    assert from_frame.coefficients.term.tolist() == ["intercept", "age", "income"]
    pd.testing.assert_frame_equal(logitlab.load("m").predict(frame), from_frame.predict(frame))
    assert from_frame.explain(frame).index.equals(frame.index)
    pd.testing.assert_frame_equal(frame, original_frame)


def test_tune_returns_the_metrics_of_the_best_run(cli_runner):
    trained = logitlab.tune(make_customers(), "y", {"report": False})
    run = cli_runner.client.get_run(trained.run_id)
    assert trained.scores["val_loss"] == run.data.metrics["val_loss"]


def test_an_unknown_target_raises_user_error():
    with pytest.raises(logitlab.UserError, match=r"dataset\.target.*'z'"):
        logitlab.train(make_customers(), "z")


def test_divergence_raises_arithmetic_error(cli_runner):
    with pytest.raises(ArithmeticError, match="Diverged"):
        logitlab.train(make_customers(), "y", {"optimizer": "sgd", "optimizer.lr": 1e9})


def test_the_notebook_representation_embeds_the_escaped_report(cli_runner):
    frame = make_customers().replace({"pro": '"><script>'})
    trained = logitlab.train(frame, "y", {"optimizer": "newton"})
    notebook_html = trained._repr_html_()
    (escaped_report,) = re.findall('srcdoc="([^"]*)"', notebook_html)
    assert html.unescape(escaped_report) == Path(trained.report).read_text()
    assert trained.report in notebook_html
    assert "<script" not in notebook_html

    without_report = logitlab.train(frame, "y", FAST_SETTINGS)
    assert without_report.report is None
    assert without_report._repr_html_() is None


@pytest.mark.slow
def test_calls_nest_under_an_active_run_and_leave_it_running(cli_runner):
    frame = make_customers()
    experiment_id = cli_runner.client.create_experiment("custom")
    with mlflow.start_run(experiment_id=experiment_id) as outer_run:
        outer_run_id = outer_run.info.run_id
        trained = logitlab.train(frame, "y", FAST_SETTINGS)
        tuned = logitlab.tune(frame, "y", {"features.basis": "linear", "report": False})
        redirected = logitlab.train(frame, "y", FAST_SETTINGS | {"tracking.experiment": "other"})
        logitlab.evaluate(redirected, frame)
        assert mlflow.active_run().info.run_id == outer_run_id
        assert cli_runner.client.get_run(outer_run_id).info.status == "RUNNING"
    top_level = logitlab.train(frame, "y", FAST_SETTINGS)

    runs = {run.info.run_id: run for run in cli_runner.list_runs()}
    parent_ids = {run_id: run.data.tags.get("mlflow.parentRunId") for run_id, run in runs.items()}
    sweep_run_id = parent_ids[tuned.run_id]
    (evaluation_run_id,) = (
        run_id for run_id, run in runs.items() if "eval_loss" in run.data.metrics
    )
    for run_id in trained.run_id, sweep_run_id, evaluation_run_id:
        assert parent_ids[run_id] == outer_run_id
        assert runs[run_id].info.experiment_id == experiment_id
    assert parent_ids[redirected.run_id] == outer_run_id
    assert runs[redirected.run_id].info.experiment_id != experiment_id
    assert parent_ids[top_level.run_id] is None
    assert not runs[outer_run_id].data.params


def test_dir_lists_the_public_names_and_each_has_a_docstring():
    assert {"train", "tune", "load", "evaluate", "Classifier"} < set(dir(logitlab))
    assert all(getattr(logitlab, name).__doc__ for name in dir(logitlab))
