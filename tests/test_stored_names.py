"""A golden test of every stored or documented name, on which users' programs and stores rely.

After adding a name on purpose, run this with LOGITLAB_UPDATE_GOLDEN=1 and review the diff.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from generators import make_appointments, make_dated_rows, make_panel
from support import REPOSITORY_ROOT, make_correlated_data, make_text_data, save_csv

import logitlab
from logitlab.analysis.findings import FindingKind
from logitlab.cli import _build_parsers
from logitlab.config.validation import CONFIG_KEYS

GOLDEN_PATH = REPOSITORY_ROOT / "tests/formats/stored_names.json"
# Under a JSON path with one of these suffixes, a key names a column, a subgroup or a class.
DATA_KEYED_PATH_SUFFIXES = (
    ".columns",
    "inputs",
    "stability",
    "moves",
    "groups",
    "groups.*",
    "predicted",
    "cuts",
)
FINDING_TAG_PREFIX = "logitlab.finding."


def iter_key_paths(value, path=""):
    """Yield the path of each key in a JSON value, with * for a key that comes from the data."""
    if isinstance(value, list):
        for item in value:
            yield from iter_key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        is_data_keyed = path.endswith(DATA_KEYED_PATH_SUFFIXES)
        for key, item in value.items():
            child_path = f"{path}.*" if is_data_keyed else f"{path}.{key}"
            yield child_path
            yield from iter_key_paths(item, child_path)


def make_binary_table():
    """Return a table with trending dates, a text column, a list column and spelling variants."""
    row_count = 600
    rng = np.random.default_rng(0)
    return make_appointments(row_count, 0).assign(
        note=make_text_data(row_count)[0].note,
        member=rng.choice(["Yes", "YES", "no"], row_count),
        transport=rng.choice(["a", "b", "c", "a;b", "b;c", "c;a"], row_count),
        weight=rng.integers(1, 3, row_count),
    )


def train_binary_models(cli_runner, path):
    """Register binary/1, with every kind of term, and binary/2, with standard errors."""
    overrides = ["dataset.target=y", "registry.name=binary", "split.folds=2"]
    cli_runner.train_model(
        path,
        *overrides,
        "dataset.text=note",
        "dataset.weight=weight",
        "features.basis=spline",
        "features.pairs=[[x,member]]",
        "model.alpha=auto",
        "report=true",
    )
    cli_runner.train_model(path, *overrides, "model.alpha=0", "dataset.features=[x,member]")


def train_on_dependent_rows(cli_runner):
    """Train with a time trend, with a time split, and with entities that have no ID column."""
    trend_path = save_csv(make_dated_rows(np.linspace(-3, 3, 100), 600, 0), "trend.csv")
    cli_runner.train_model(trend_path, "dataset.target=y", "select.rule=one_se")
    cli_runner.train_model(trend_path, "dataset.target=y", "split.time=sold")
    panel_path = save_csv(make_panel(150, 8, 0).drop(columns="wearer"), "panel.csv")
    cli_runner.train_model(panel_path, "dataset.target=y")


def train_multiclass_sweep(cli_runner):
    """Register multiclass/1 from a sweep in which one trial diverges."""
    path = save_csv(make_correlated_data(300, 3, 3))
    overrides = ["dataset.target=y", "registry.name=multiclass", "report=false"]
    sweep_overrides = ["optimizer=sgd", "optimizer.lr=0.1,1e12", "optimizer.steps=30"]
    cli_runner("train", "-m", path, *overrides, *sweep_overrides)


def collect_output_names(cli_runner, binary_path):
    """Run `export`, `evaluate`, `predict` and `inspect`, and return the names in their output."""
    cli_runner("export", "binary/1", "exported")
    input_schema = json.loads(Path("exported/schema.json").read_text())["inputs"]

    multiclass_frame = make_correlated_data(300, 3, 3, seed=1).assign(site=["a", "b"] * 150)
    multiclass_path = save_csv(multiclass_frame, "sites.csv")
    evaluation_results = [
        cli_runner("evaluate", "binary/1", "binary/2", binary_path, "--by", "member", "--json"),
        cli_runner("evaluate", "multiclass", multiclass_path, "--by", "site", "--json"),
    ]
    evaluations = [json.loads(result.stdout) for result in evaluation_results]
    predict_result = cli_runner("predict", "binary/1", binary_path, "--explain", "--reasons", "1")
    inspect_result = cli_runner("inspect", binary_path, "dataset.target=y", "--json")
    return {
        "evaluate --json": iter_key_paths(evaluations),
        "inspect --json": json.loads(inspect_result.stdout).keys(),
        "predict --explain": predict_result.stdout_frame.columns,
        "export directory": [path.name for path in Path("exported").iterdir()],
        "schema.json": iter_key_paths(input_schema),
    }


def read_csv_column_names(file_name):
    """Return the column names of every artifact called `file_name`."""
    paths = Path("mlruns").rglob(file_name)
    return [column for path in paths for column in pd.read_csv(path, nrows=0)]


def collect_store_names(cli_runner):
    """Return the names in the MLflow store, its artifacts and the exported MLmodel file."""
    client = cli_runner.client
    runs = cli_runner.list_runs()
    run_tags = {key for run in runs for key in run.data.tags}
    assert f"{FINDING_TAG_PREFIX}failed_trials" in run_tags
    # These tags depend on the data or on the checkout. FindingKind lists every finding.
    variable_tag_prefixes = (FINDING_TAG_PREFIX, "mlflow.source.git")
    artifacts = [artifact for run in runs for artifact in client.list_artifacts(run.info.run_id)]
    model_paths = [*Path("mlruns").rglob("model.json"), *Path("mlruns").rglob("scored.json")]
    return {
        "metrics": [key for run in runs for key in run.data.metrics],
        "params": [key for run in runs for key in run.data.params],
        "run tags": [key for key in run_tags if not key.startswith(variable_tag_prefixes)],
        "finding tags": [f"{FINDING_TAG_PREFIX}{kind.key}" for kind in FindingKind],
        "version tags": [key for version in client.search_model_versions() for key in version.tags],
        "aliases": client.get_registered_model("binary").aliases,
        "artifacts": [artifact.path for artifact in artifacts],
        "model.json": iter_key_paths([json.loads(path.read_text()) for path in model_paths]),
        "MLmodel metadata": yaml.safe_load(Path("exported/MLmodel").read_text())["metadata"],
        "predictions.csv": read_csv_column_names("predictions.csv"),
        "coefficients.csv": read_csv_column_names("coefficients.csv"),
    }


def iter_command_options():
    """Yield "COMMAND OPTION" for each option, and "COMMAND" for each positional argument."""
    _, command_parsers = _build_parsers()
    for command, parser in command_parsers.items():
        for action in parser._actions:
            if not action.option_strings:
                yield command
            for option in action.option_strings:
                yield f"{command} {option}"


def iter_python_names():
    yield from logitlab.__all__
    for cls in logitlab.Trained, logitlab.Classifier:
        for name in *vars(cls), *cls.__annotations__:
            if not name.startswith(("_", "set_")):  # scikit-learn generates set_*_request
                yield f"{cls.__name__}.{name}"


def test_stored_and_documented_names_match_the_golden_file(cli_runner):
    binary_path = save_csv(make_binary_table(), "binary.csv")
    train_binary_models(cli_runner, binary_path)
    train_on_dependent_rows(cli_runner)
    train_multiclass_sweep(cli_runner)

    names_by_group = {
        **collect_output_names(cli_runner, binary_path),
        **collect_store_names(cli_runner),
        "config keys": CONFIG_KEYS,
        "commands": iter_command_options(),
        "Python": iter_python_names(),
    }
    actual = {group: sorted(set(names)) for group, names in names_by_group.items()}
    if os.environ.get("LOGITLAB_UPDATE_GOLDEN"):
        GOLDEN_PATH.write_text(json.dumps(actual, indent=1) + "\n")
    assert actual == json.loads(GOLDEN_PATH.read_text())
