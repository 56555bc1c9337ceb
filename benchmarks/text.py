"""Compare the test log loss and run time of `tune` and `predict` on text with a TF-IDF pipeline.

    python benchmarks/text.py DIRECTORY [NAME ...]

DIRECTORY is as for boosting.py. The peer is a scikit-learn pipeline. It has the TF-IDF of the word
unigrams and bigrams (of characters in Chinese, Japanese and Korean) that occur in at least two
rows, the other columns, and `LogisticRegressionCV` with five folds on all cores. It is run with
each of its fast solvers, and the fastest within 1% of its best loss is reported. No time includes
imports.
"""

import argparse
import contextlib
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from boosting import CORE_COUNT, compute_log_loss
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import logitlab
from logitlab.data.free_text import is_free_text
from logitlab.runtime.tokenizer import is_unspaced_script

SETTINGS = {"split.test": 0, "report": False, "registry.enabled": False}
MAX_LOSS_RATIO = 1.01  # of an eligible peer solver's loss to the best solver's
SCRIPT_SAMPLE_ROW_COUNT = 200  # the rows from which a column's script is detected
UNSPACED_FRACTION_THRESHOLD = 0.3  # above this fraction of characters, n-grams are of characters


class Measurement(NamedTuple):
    loss: float
    fit_seconds: float
    predict_seconds: float


def measure_logitlab(train: pd.DataFrame, test: pd.DataFrame) -> Measurement:
    start_time = time.perf_counter()
    model = logitlab.tune(train, "target", SETTINGS)
    fit_end_time = time.perf_counter()
    probabilities = model.predict(test).iloc[:, 1:]
    probabilities = probabilities.rename(columns=lambda name: name.removeprefix("p_"))
    loss = compute_log_loss(probabilities, test.target)
    return Measurement(loss, fit_end_time - start_time, time.perf_counter() - fit_end_time)


def build_vectorizer(texts: pd.Series) -> TfidfVectorizer:
    characters = "".join(texts.dropna()[:SCRIPT_SAMPLE_ROW_COUNT])
    unspaced_fraction = np.mean([is_unspaced_script(character) for character in characters])
    analyzer = "char" if unspaced_fraction > UNSPACED_FRACTION_THRESHOLD else "word"
    return TfidfVectorizer(
        analyzer=analyzer, ngram_range=(1, 2), min_df=2, sublinear_tf=True, dtype=np.float32
    )


def build_column_transformer(train: pd.DataFrame) -> ColumnTransformer:
    transformers = []
    for name, values in train.drop(columns="target").items():
        if is_free_text(values):
            transformers.append((build_vectorizer(values), name))
        elif values.dtype.kind in "fiu":
            transformers.append((StandardScaler(), [name]))
        else:
            transformers.append((OneHotEncoder(handle_unknown="ignore"), [name]))
    return make_column_transformer(*transformers, sparse_threshold=1)


def measure_peer(train: pd.DataFrame, test: pd.DataFrame) -> Measurement:
    """Measure the fastest eligible solver. Both of its times include the encoding of the rows."""
    transformer = build_column_transformer(train)
    fill_values = dict.fromkeys(train.select_dtypes(exclude="number"), "")
    start_time = time.perf_counter()
    train_matrix = transformer.fit_transform(train.fillna(fill_values))
    train_encoding_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    test_matrix = transformer.transform(test.fillna(fill_values))
    test_encoding_seconds = time.perf_counter() - start_time

    measurements = []
    for solver in "lbfgs", "newton-cg":
        start_time = time.perf_counter()
        model = LogisticRegressionCV(
            alphas=np.geomspace(2, 0.002, 7),
            cv=5,
            scoring="neg_log_loss",
            solver=solver,
            n_jobs=CORE_COUNT,
        ).fit(train_matrix, train.target)
        fit_end_time = time.perf_counter()
        probabilities = pd.DataFrame(model.predict_proba(test_matrix), columns=model.classes_)
        loss = compute_log_loss(probabilities, test.target)
        fit_seconds = train_encoding_seconds + fit_end_time - start_time
        predict_seconds = test_encoding_seconds + time.perf_counter() - fit_end_time
        measurements.append(Measurement(loss, fit_seconds, predict_seconds))

    max_loss = MAX_LOSS_RATIO * min(measurement.loss for measurement in measurements)
    eligible = [measurement for measurement in measurements if measurement.loss < max_loss]
    return min(eligible, key=lambda measurement: measurement.fit_seconds)


def warm_up_logitlab() -> None:
    """Trigger the lazy imports and create the store, so that no measurement includes them."""
    frame = pd.DataFrame({"x": np.arange(100) / 7, "target": ["a", "b"] * 50})
    logitlab.train(frame, "target", SETTINGS | {"optimizer.steps": 1})


def print_comparison(directory: Path, name: str) -> None:
    """Measure both models on the table `name`, and print one Markdown table row."""
    train = pd.read_parquet(directory / f"{name}.train.parquet")
    test = pd.read_parquet(directory / f"{name}.test.parquet")
    result = measure_logitlab(train, test)
    peer_result = measure_peer(train, test)
    print(
        f"| {name} | {len(train):,}, {train.target.nunique()} "
        f"| {result.loss:.4f} | {peer_result.loss:.4f} "
        f"| {result.fit_seconds:.1f} | {peer_result.fit_seconds:.1f} "
        f"| {result.predict_seconds:.2f} | {peer_result.predict_seconds:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    train_paths = directory.glob("*.train.parquet")
    names = arguments.names or sorted(path.name.split(".")[0] for path in train_paths)

    logging.getLogger("logitlab").setLevel(logging.ERROR)
    print(
        "| Table | Rows, classes | Loss | Peer's | `tune`, s | Peer, s | `predict`, s | Peer, s |"
    )
    print("| --- | --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        warm_up_logitlab()
        for name in names:
            print_comparison(directory, name)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
