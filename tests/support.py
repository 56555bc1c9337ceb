"""Shared test helpers: configs, untracked training, synthetic data, files and subprocesses.

In the training helpers, `source` is a DataFrame or a path, whose target column is `y`, and
`settings` maps dotted config keys to values.
"""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyreadstat

from logitlab.config.compose import compose_command_line
from logitlab.config.schema import Config, Trial, flatten_mapping
from logitlab.config.validation import validate_section
from logitlab.data.table import read_table
from logitlab.io.source import get_table_reader
from logitlab.report.training import render_training_report
from logitlab.runtime.model import compute_log_probabilities
from logitlab.solver.result import DivergenceError
from logitlab.training.best_model import finalize_best_trial
from logitlab.training.executor import execute_locally
from logitlab.training.plan import PreparedTrial, plan_trials
from logitlab.training.ranking import rank_trials
from logitlab.training.refit import refit_best_model
from logitlab.training.untracked import run_untracked_trials
from logitlab.workflows.unpack import compute_coefficients, summarize_training

REPOSITORY_ROOT = Path(__file__).parent.parent
LOGITLAB_COMMAND = [sys.executable, "-m", "logitlab"]
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")

FILE_DATASET_OVERRIDES = ("dataset=file", "dataset.target=y")
NO_HOLDOUT_SETTINGS = {"split.test": 0.0, "split.folds": 0}
NEWTON_SETTINGS = {"optimizer.name": "newton"}
SPLINE_SETTINGS = NEWTON_SETTINGS | {"features.basis": "spline", "model.alpha": "auto"}
INTERACTION_SETTINGS = SPLINE_SETTINGS | {"features.pairs": "auto"}


# Configs and training, without an MLflow store


@cache
def compose_config(*arguments):
    """Return the config of the first trial of a `logitlab train` command line."""
    return compose_command_line(arguments).trials[0].config


def make_config(settings=None, base=FILE_DATASET_OVERRIDES):
    """Return the config of the command line `base` with `settings` applied, bypassing Hydra."""
    values = compose_config(*base).model_dump()
    for key, value in (settings or {}).items():
        section_name, _, name = key.rpartition(".")
        section = values[section_name] if section_name else values
        section[name] = value
    return validate_section(Config, values)


def _get_frame(source):
    return source if isinstance(source, pd.DataFrame) else None


def _make_source_config(source, settings):
    path = "table" if isinstance(source, pd.DataFrame) else str(source)
    return make_config({"dataset.path": path} | (settings or {}))


def make_table(source, settings=None):
    """Return the Table of `source`: typed, and not yet split."""
    config = _make_source_config(source, settings)
    table_reader = get_table_reader(_get_frame(source))
    return read_table(config.dataset, config.split.group, config.split.time, table_reader)


def prepare_trials(source, *trial_settings):
    """Return a PreparedTrial for each of `trial_settings`. They must form one trial group."""
    trials = [Trial("trial", _make_source_config(source, settings)) for settings in trial_settings]
    (trial_group,) = plan_trials(trials, _get_frame(source))
    return trial_group.trials


def prepare_trial_data(source, settings=None):
    """Return the PreparedData of a single trial: its table, split and design."""
    return prepare_trials(source, settings)[0].data


def fit_best_model(trials):
    """Fit the prepared `trials` and return their BestModel, without a refit.

    Raise DivergenceError if a trial diverges, and AssertionError if one fails in another way.
    """
    results = run_untracked_trials(trials, execute_locally)
    for result in results:
        if reason := result.failure_reason:
            error_type = DivergenceError if reason.startswith("Diverged") else AssertionError
            raise error_type(reason)
    return finalize_best_trial(rank_trials(results)[0])


def fit_prepared_data(data, config):
    """Return the BestModel of a single trial on the PreparedData `data`."""
    return fit_best_model([PreparedTrial(0, "trial", config, data)])


def train_model(source, settings=None):
    """Return the BestModel of a single trial, without a refit."""
    return fit_best_model(prepare_trials(source, settings))


@cache
def _compose_tune_trials():
    return compose_command_line(FILE_DATASET_OVERRIDES, "tune").trials


def tune_model(source, settings=None):
    """Return the BestModel of the trials that `logitlab tune` runs, without a refit."""
    trial_settings = []
    for trial in _compose_tune_trials():
        preset_settings = dict(flatten_mapping(trial.config.model_dump()))
        del preset_settings["dataset.path"]
        trial_settings.append(preset_settings | (settings or {}))
    return fit_best_model(prepare_trials(source, *trial_settings))


def refit_locally(best_model):
    """Return `best_model` refitted with its test rows included."""
    return refit_best_model(best_model, execute_locally, lambda: None)


def render_best_model_report(best_model):
    """Return the HTML training report of `best_model`, as if it were registered as `m/1`."""
    summary = summarize_training(best_model)
    coefficients = compute_coefficients(best_model)
    importance = best_model.compute_importance()
    return render_training_report(
        summary, best_model.assessment, coefficients, importance, [], None, "m/1"
    )


def get_interaction_names(model):
    """Return the interactions of `model` as names such as `a:b`, with the columns sorted."""
    return {":".join(sorted(columns)) for columns in model.interactions}


def compute_log_loss(model, frame):
    """Return the mean log loss of `model` on `frame`, whose labels are in the column `y`."""
    probabilities = model.predict(frame, {}).iloc[:, 1:].to_numpy()
    labels = pd.Index(model.classes).get_indexer(frame.y)
    return -np.log(probabilities[np.arange(len(frame)), labels]).mean()


# Synthetic data


def make_customers(row_count=400, seed=0, class_count=2, noise_scale=1.0):
    """Return the columns `age`, `income` and `plan`, and a label `y` that depends on all three.

    The labels are "no" and "yes", or with more classes the ordered "k0", "k1", ...
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 12, row_count).round(1),
            "income": rng.lognormal(10, 0.5, row_count).round(2),
            "plan": rng.choice(["basic", "plus", "pro"], row_count),
        }
    )
    latent_values = (frame.age - 40) / 10 - (frame.income - 25000) / 20000 + (frame.plan == "pro")
    latent_values += noise_scale * rng.logistic(size=row_count)
    classes = ["no", "yes"] if class_count == 2 else [f"k{index}" for index in range(class_count)]
    cut_points = np.linspace(-1, 1, class_count + 1)[1:-1]
    labels = pd.cut(latent_values, [-99, *cut_points, 99], labels=classes)
    return frame.assign(y=labels.astype(str))


def make_correlated_data(row_count, column_count, class_count, seed=0, signal_scale=1.0):
    """Return correlated normal columns `x0`, `x1`, ..., of which every third determines `y`."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, column_count)) + 0.8 * rng.normal(size=(row_count, 1))
    is_informative = np.arange(column_count) % 3 == 0
    coefficients = rng.normal(size=(column_count, class_count)) * is_informative[:, None]
    logits = signal_scale * features @ coefficients / np.sqrt(column_count / 3)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return pd.DataFrame(features).add_prefix("x").assign(y=labels)


def make_nonlinear_data(row_count, seed=0):
    """Return customers with a boolean label whose log odds are quadratic (U-shaped) in `age`."""
    frame = make_customers(row_count, seed)
    noise = np.random.default_rng([seed, 1]).logistic(size=row_count)
    return frame.assign(y=((frame.age - 40) / 8) ** 2 + noise > 2)


def _sample_labels(rng, logits):
    """Sample labels from softmax(`logits`), shape `(class_count, row_count)`, by Gumbel-max.

    Return the labels and the oracle loss: their log loss under the true probabilities.
    """
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    log_probabilities = compute_log_probabilities(logits, "softmax")
    oracle_loss = -log_probabilities[labels, np.arange(len(labels))].mean()
    return labels, oracle_loss


def make_interaction_data(
    row_count, seed=0, class_count=2, interaction=lambda frame: 1.5 * frame.a * frame.b
):
    """Return a frame and its oracle loss.

    The frame has the numeric columns `a` to `d` and the categorical columns `plan` and `region`.
    The logit of class 1 is `|c| - 0.8 + 0.5 a + interaction(frame)`. That of class 0 is 0, and that
    of any further class is `d` minus the logit of class 1.
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)).round(3), columns=["a", "b", "c", "d"])
    frame["plan"] = rng.choice(["basic", "plus", "pro"], row_count)
    frame["region"] = rng.choice(["north", "south", "east", "west"], row_count)
    log_odds = np.asarray(np.abs(frame.c) - 0.8 + 0.5 * frame.a + interaction(frame), float)
    further_logits = [frame.d - log_odds] * (class_count - 2)
    logits = np.array([np.zeros(row_count), log_odds, *further_logits])
    labels, oracle_loss = _sample_labels(rng, logits)
    return frame.assign(y=labels), oracle_loss


class WritingSystem(NamedTuple):
    """How to spell synthetic text. Each word is a stem followed by one of `suffixes`."""

    alphabet: Sequence[str]
    stem_length: int
    suffixes: Sequence[str]
    word_separator: str


WRITING_SYSTEMS = {
    "latin": WritingSystem(list("abcdefghiklmnoprstu"), 6, [""], " "),
    "korean": WritingSystem(
        [chr(0xAC00 + 37 * index) for index in range(200)],
        2,
        ["", *"은는이가을를", "에서", "습니다"],
        " ",
    ),
    "chinese": WritingSystem([chr(0x4E00 + 11 * index) for index in range(400)], 2, [""], ""),
}
VOCABULARY_SIZE = 150
WORDS_PER_TEXT = 10
KEYWORDS_PER_CLASS = 8


def _make_vocabulary(writing_system):
    """Return VOCABULARY_SIZE stems, which are the same for every seed of `make_text_data`."""
    rng = np.random.default_rng(0)
    characters = rng.choice(writing_system.alphabet, (VOCABULARY_SIZE, writing_system.stem_length))
    return np.array(list(map("".join, characters)))


def make_text_data(
    row_count,
    seed=0,
    class_count=2,
    script="latin",
    numeric_effect=lambda frame: frame.age,
    token_effect=1.5,
):
    """Return a frame, its oracle loss, and a list of keywords for each class.

    The frame has the numeric columns `age` and `spend`, and the text column `note`.

    Args:
        script: A key of WRITING_SYSTEMS.
        numeric_effect: A function of the frame, which is added to the last class's logit.
        token_effect: What each keyword in `note` adds to the logit of its class.
    """
    writing_system = WRITING_SYSTEMS[script]
    vocabulary = _make_vocabulary(writing_system)
    rng = np.random.default_rng([seed, 2])
    word_indices = np.array(
        [rng.choice(VOCABULARY_SIZE, WORDS_PER_TEXT, replace=False) for _ in range(row_count)]
    )
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)).round(3), columns=["age", "spend"])
    suffixes = rng.choice(writing_system.suffixes, word_indices.shape)
    words = np.char.add(vocabulary[word_indices], suffixes)
    frame["note"] = list(map(writing_system.word_separator.join, words))

    # The vocabulary starts with the keywords of class 0, then those of class 1, and so on.
    keywords = vocabulary[: class_count * KEYWORDS_PER_CLASS].reshape(class_count, -1)
    word_classes = word_indices // KEYWORDS_PER_CLASS
    keyword_counts = [(word_classes == index).sum(axis=1) for index in range(class_count)]
    logits = token_effect * np.array(keyword_counts, float)
    logits[-1] += np.asarray(numeric_effect(frame))
    labels, oracle_loss = _sample_labels(rng, logits)
    return frame.assign(y=labels), oracle_loss, keywords.tolist()


# Files


def save_csv(frame, path="table.csv", **options):
    """Write `frame` with the `to_csv` `options`, by default without its index. Return the Path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, **{"index": False} | options)
    return Path(path)


def _write_zip(frame, path):
    """Write a zip archive with one CSV file and the metadata entry that macOS adds."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", frame.to_csv(index=False))
        archive.writestr("__MACOSX/._t.csv", b"\0\5\26\7")


def _write_arff(frame, path):
    header_lines = ["@relation t"]
    for name, values in frame.items():
        if values.dtype.kind in "fi":
            attribute_type = "numeric"
        else:
            levels = ",".join(f"'{level}'" for level in values.dropna().unique())
            attribute_type = f"{{{levels}}}"
        header_lines.append(f"@attribute {name} {attribute_type}")
    fields = frame.astype(object).map(repr).mask(frame.isna(), "?")
    data_lines = fields.agg(",".join, axis=1)
    Path(path).write_text("\n".join([*header_lines, "@data", *data_lines]) + "\n")


def write_sqlite(frame, path, table_name="rows"):
    with closing(sqlite3.connect(path)) as connection:
        frame.to_sql(table_name, connection, index=False, if_exists="replace")


# A function `write(frame, path)` for each input format, by a file name that selects the format.
FILE_WRITERS = {
    "t.tsv": lambda frame, path: save_csv(frame, path, sep="\t"),
    "t.csv.gz": save_csv,
    "t.csv.bz2": save_csv,
    "t.csv.zip": _write_zip,
    "t.feather": pd.DataFrame.to_feather,
    "t.sqlite": write_sqlite,
    "t.parquet": pd.DataFrame.to_parquet,
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "by_column.json": pd.DataFrame.to_json,
    "t.sav": pyreadstat.write_sav,
    "t.dta": pyreadstat.write_dta,
    "t.xpt": pyreadstat.write_xport,
    "t.arff": _write_arff,
}


# Subprocesses and servers


def make_subprocess_environment(**extra_variables):
    """Return a user's environment, without this process's MLflow and TensorFlow variables.

    Telemetry stays disabled, and this interpreter's directory is first on PATH.
    """
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "TF_"))
    }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    environment["MLFLOW_MODEL_CATALOG_URI"] = ""
    return environment | extra_variables


def run_process(*arguments, command=LOGITLAB_COMMAND, **options):
    """Run `command` to completion with the `subprocess.run` `options`, and capture its output."""
    defaults = {
        "capture_output": True,
        "text": True,
        "timeout": 200,
        "env": make_subprocess_environment(),
    }
    return subprocess.run([*command, *map(str, arguments)], check=False, **defaults | options)


def start_process(*arguments, command=LOGITLAB_COMMAND, **options):
    """Start `command` and return its Popen. By default, stdout and stderr share one pipe."""
    defaults = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "env": make_subprocess_environment(),
    }
    return subprocess.Popen([*command, *map(str, arguments)], text=True, **defaults | options)


def wait_until(condition, timeout=90, poll_interval=0.05):
    """Poll `condition` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(poll_interval)
    return result


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(port, *arguments, command, **options):
    """Start a server, and yield its Popen once it listens on `port`, or at once if that is None.

    On exit, kill the server's process group, which includes its children.
    """
    with tempfile.TemporaryFile("w+") as log:
        server = start_process(
            *arguments, command=command, stdout=log, start_new_session=True, **options
        )
        try:
            if port is not None:
                wait_until(lambda: server.poll() is not None or is_listening(port))
            log.seek(0)
            assert server.poll() is None, log.read()
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@contextmanager
def open_browser_page(base_url, **options):
    """Yield a Chromium page that aborts every request whose URL does not contain `base_url`."""
    from playwright.sync_api import expect, sync_playwright

    def is_blocked(url):
        # MLflow's assistant endpoints would probe for other programs.
        return "/assistant/" in url or base_url not in url

    expect.set_options(timeout=60_000)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)
        page = browser.new_page(**options)
        page.route(is_blocked, lambda route: route.abort())
        yield page
