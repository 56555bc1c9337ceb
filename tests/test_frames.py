"""The Python API: Polars and Arrow tables, nested settings, and training warnings."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from omegaconf import OmegaConf
from support import make_customers

import logitlab
from logitlab import Classifier, TrainingWarning, UserError
from logitlab.config.compose import compose_api_call, flatten_settings
from logitlab.solver import trial

SINGLE_FIT_SETTINGS = {
    "features": {"basis": "linear"},
    "model": {"l1_ratio": 0, "alpha": 0.01},
    "split": {"folds": 0},
}
POLARS_CONVERTERS = {
    "polars": lambda frame: frame,
    "lazy": pl.DataFrame.lazy,
    "arrow": pl.DataFrame.to_arrow,
}


def make_frames():
    """Return one table as a pandas frame, and as a Polars frame with dtypes that pandas lacks."""
    frame = make_customers()
    days = pd.to_timedelta(frame.age.rank(method="first") * 2, "D")
    frame["opened"] = pd.Timestamp("2023-01-01") + days
    frame["visits"] = pd.array([None, 1, 2, 3] * 100, "Int64")
    frame["member"] = pd.array([True, False, None, True, False] * 80, "boolean")
    polars_dtypes = {"opened": pl.Date, "plan": pl.Categorical, "income": pl.Decimal(12, 2)}
    return frame.drop(columns="age"), pl.from_pandas(frame).drop("age").cast(polars_dtypes)


@cache
def fit_pandas_classifier():
    pandas_frame, _ = make_frames()
    return Classifier(SINGLE_FIT_SETTINGS).fit(pandas_frame.drop(columns="y"), pandas_frame.y)


@pytest.mark.slow
@pytest.mark.parametrize("library", POLARS_CONVERTERS)
def test_classifier_results_do_not_depend_on_the_dataframe_library(library):
    pandas_frame, polars_frame = make_frames()
    pandas_inputs = pandas_frame.drop(columns="y")
    library_inputs = POLARS_CONVERTERS[library](polars_frame.drop("y"))

    pandas_classifier = fit_pandas_classifier()
    expected = pandas_classifier.predict_proba(pandas_inputs)
    probabilities = pandas_classifier.predict_proba(library_inputs)
    np.testing.assert_allclose(probabilities, expected, atol=1e-12)
    predictions = pandas_classifier.model_.predict(library_inputs)
    np.testing.assert_allclose(predictions.p_yes, expected[:, 1], atol=1e-12)

    library_classifier = Classifier(SINGLE_FIT_SETTINGS).fit(library_inputs, polars_frame["y"])
    np.testing.assert_allclose(library_classifier.predict_proba(pandas_inputs), expected, atol=1e-9)


def test_api_functions_accept_polars_and_arrow_tables(cli_runner):
    pandas_frame, polars_frame = make_frames()
    arrow_table = polars_frame.to_arrow()
    settings = OmegaConf.create(SINGLE_FIT_SETTINGS | {"report": False})
    result = logitlab.tune(polars_frame, "y", settings)

    expected = result.predict(pandas_frame)
    pd.testing.assert_frame_equal(logitlab.load(result.reference).predict(arrow_table), expected)
    pd.testing.assert_frame_equal(result.explain(polars_frame), result.explain(pandas_frame))
    pandas_evaluation = logitlab.evaluate(result, pandas_frame)["models"][0]
    arrow_evaluation = logitlab.evaluate(result, arrow_table)["models"][0]
    assert pandas_evaluation["scores"] == arrow_evaluation["scores"]
    with pytest.raises(UserError, match="list"):
        logitlab.train([[1, 2]], "y")


@pytest.mark.parametrize(
    ("labels", "dtype_kind"),
    [
        (pd.Series([0, 1] * 50, dtype="Int64"), "i"),
        (pd.Series([True, False] * 50, dtype="boolean"), "b"),
        (pd.Series([3, 5] * 50, dtype="category"), "i"),
        (pd.array([0, 1] * 50, "int64[pyarrow]"), "i"),
        (pl.Series([True, False] * 50), "b"),
        (pa.array([0, 1] * 50), "i"),
    ],
)
def test_predictions_have_the_dtype_of_the_labels(labels, dtype_kind):
    inputs = make_customers(100).drop(columns="y")
    classifier = Classifier(SINGLE_FIT_SETTINGS).fit(inputs, labels)
    assert classifier.predict(inputs).dtype.kind == dtype_kind


def compose_api_config(settings):
    return compose_api_call(None, "y", flatten_settings(settings), None).trials[0].config


def test_nested_settings_equal_dotted_settings():
    dotted_settings = {
        "optimizer": "newton",
        "dataset.types": {"zip": "numeric"},
        "dataset.drop": ["a"],
        "features.monotone": {"a.b": "up"},
        "split.seed": 4,
        "seed": 4,
    }
    nested_settings = {
        "optimizer": {"name": "newton"},
        "dataset": {"types": {"zip": "numeric"}, "drop": ["a"], "target": None},
        "features": {"monotone": {"a.b": "up"}},
        "split": {"seed": 4},
        "seed": 4,
    }
    interpolated_settings = OmegaConf.create(nested_settings | {"seed": "${split.seed}"})
    expected = compose_api_config(dotted_settings)
    assert compose_api_config(nested_settings) == expected
    assert compose_api_config(interpolated_settings) == expected
    with pytest.raises(UserError, match=r"model\.alpah"):
        compose_api_config({"model": {"alpah": 1}})


def test_leaked_column_warns_unless_it_is_dropped_explicitly():
    frame = make_customers()
    inputs = frame.drop(columns="y")
    labels = frame.age > 40
    with pytest.warns(TrainingWarning, match=r"\bage\b.*dataset\.keep") as caught_warnings:
        Classifier(SINGLE_FIT_SETTINGS).fit(inputs, labels)
    assert caught_warnings[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        classifier = Classifier(SINGLE_FIT_SETTINGS | {"dataset.drop": ["age"]})
        classifier.fit(inputs.assign(constant=1), labels)


# pytest.warns re-emits unmatched warnings without their module, which the global filters need.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Operation with range", r"ignore:codecs.open\(\)")
def test_failed_trial_is_reported_in_a_warning_a_note_and_a_traceback(cli_runner, monkeypatch):
    fit_trial = trial.fit_trial

    def fail_on_splines(design, *args, **kwargs):
        if design.uses_splines:
            raise MemoryError("injected failure")
        return fit_trial(design, *args, **kwargs)

    monkeypatch.setattr(trial, "fit_trial", fail_on_splines)
    frame = make_customers(200)
    with pytest.warns(TrainingWarning, match=r"2 of (the )?4 trials.*MemoryError"):
        result = logitlab.tune(frame, "y")
    assert any("MemoryError" in note for note in result.notes)
    assert "MemoryError" in result._report_html
    tags = cli_runner.client.get_run(result.run_id).data.tags
    assert "MemoryError" in tags["logitlab.finding.failed_trials"]
    failed_run = next(run for run in cli_runner.list_runs() if run.info.status == "FAILED")
    traceback_path = Path(cli_runner.download_artifact(failed_run, "traceback.txt"))
    assert "in fail_on_splines" in traceback_path.read_text()

    inputs = frame.drop(columns="y")
    with pytest.warns(TrainingWarning, match="MemoryError"):
        Classifier().fit(inputs, frame.y)
    with pytest.raises(ArithmeticError) as error_info:
        Classifier({"features.basis": "spline"}).fit(inputs, frame.y)
    assert "in fail_on_splines" in error_info.value.__notes__[0]
