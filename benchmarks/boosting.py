"""Compare the test log loss and time of `tune`, CatBoost and the Explainable Boosting Machine (EBM).

    python benchmarks/boosting.py DIRECTORY [NAME ...] [--only MODEL ...] [--record FILE]

DIRECTORY holds NAME.train.parquet and NAME.test.parquet, each with a column `target`. Every model
uses all cores, and no time includes imports. The time of `tune` includes its cross-validation and
its MLflow runs. CatBoost, with its defaults, runs five-fold cross-validation and one fit. EBM, with
its defaults, runs one fit. `--record` saves the results, so that a long run can be done in parts.
"""

import argparse
import contextlib
import json
import logging
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

CORE_COUNT = len(os.sched_getaffinity(0))
FOLD_COUNT = 5  # as in `tune`
MAX_EBM_LEVEL_COUNT = 1000  # EBM is skipped if a categorical column has more levels
MIN_PROBABILITY = 2e-16  # keeps the log loss finite
SLOW_RUN_SECONDS = 10  # the summary gives the minimum speedup over runs longer than this

Results = dict[str, dict[str, list[float]]]  # [log loss, seconds] by dataset and model


class TimedPredictions(NamedTuple):
    """The test rows' probabilities, with one column for each class, and the training time."""

    probabilities: pd.DataFrame
    seconds: float


def run_logitlab(train: pd.DataFrame, test: pd.DataFrame) -> TimedPredictions:
    import logitlab

    logging.getLogger("logitlab").setLevel(logging.ERROR)
    settings = {"split.test": 0, "report": False, "registry.enabled": False}
    if not Path("mlflow.db").exists():
        # Warm up the imports and the store, without tracing anything that `tune` uses.
        logitlab.train(train, "target", settings | {"optimizer.steps": 1})
    start_time = time.perf_counter()
    model = logitlab.tune(train, "target", settings)
    seconds = time.perf_counter() - start_time
    probabilities = model.predict(test).iloc[:, 1:]
    return TimedPredictions(
        probabilities.rename(columns=lambda name: name.removeprefix("p_")), seconds
    )


def prepare_features(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the features as floats and strings, and the names of the categorical columns."""
    features = frame.drop(columns="target")
    categorical_names = []
    for name, values in features.items():
        if pd.api.types.is_numeric_dtype(values):
            features[name] = values.astype(float)
        else:
            features[name] = values.astype(object).fillna("?").map(str).astype(object)
            categorical_names.append(name)
    return features, categorical_names


def run_catboost(train: pd.DataFrame, test: pd.DataFrame) -> TimedPredictions:
    from catboost import CatBoostClassifier
    from sklearn.model_selection import StratifiedKFold

    features, categorical_names = prepare_features(train)
    labels = train.target.to_numpy(str)
    model = CatBoostClassifier(
        cat_features=categorical_names,
        thread_count=CORE_COUNT,
        verbose=False,
        allow_writing_files=False,
    )
    start_time = time.perf_counter()
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for training_indices, validation_indices in splitter.split(features, labels):
        fold_model = model.copy().fit(features.iloc[training_indices], labels[training_indices])
        fold_model.predict_proba(features.iloc[validation_indices])
    model.fit(features, labels)
    seconds = time.perf_counter() - start_time
    probabilities = model.predict_proba(prepare_features(test)[0])
    return TimedPredictions(pd.DataFrame(probabilities, columns=model.classes_), seconds)


def run_ebm(train: pd.DataFrame, test: pd.DataFrame) -> TimedPredictions | None:
    from interpret.glassbox import ExplainableBoostingClassifier

    features, categorical_names = prepare_features(train)
    if any(features[name].nunique() > MAX_EBM_LEVEL_COUNT for name in categorical_names):
        return None
    start_time = time.perf_counter()
    model = ExplainableBoostingClassifier(n_jobs=CORE_COUNT)
    model.fit(features, train.target.to_numpy(str))
    seconds = time.perf_counter() - start_time
    probabilities = model.predict_proba(prepare_features(test)[0])
    return TimedPredictions(pd.DataFrame(probabilities, columns=model.classes_), seconds)


MODEL_RUNNERS = {"logitlab": run_logitlab, "CatBoost": run_catboost, "EBM": run_ebm}


def compute_log_loss(probabilities: pd.DataFrame, labels: pd.Series) -> float:
    """Compute the log loss, matching classes case-insensitively. An unseen class has p = 0."""
    classes = probabilities.columns.map(str.casefold)
    class_indices = classes.get_indexer(labels.astype(str).str.casefold())
    label_probabilities = probabilities.to_numpy(float)[np.arange(len(labels)), class_indices]
    label_probabilities[class_indices < 0] = 0
    return float(-np.log(label_probabilities.clip(MIN_PROBABILITY)).mean())


def print_results(results: Results, shapes: dict[str, str]) -> None:
    """Print a Markdown table of the datasets in `shapes`, and a summary for each other model."""
    measurements = pd.DataFrame({dataset: results[dataset] for dataset in shapes}).T
    losses = measurements.map(lambda measurement: measurement[0], na_action="ignore")
    seconds = measurements.map(lambda measurement: measurement[1], na_action="ignore")
    model_names = [name for name in MODEL_RUNNERS if name in losses]

    time_headings = [f"{name}, s" for name in model_names]
    print_table_row(["Table", "Rows x columns, classes", *model_names, *time_headings])
    print_table_row(["---", "---", *["---:"] * (2 * len(model_names))])
    for dataset, shape in shapes.items():
        fields = [f"{losses[name][dataset]:.4f}" for name in model_names]
        fields += [f"{seconds[name][dataset]:.1f}" for name in model_names]
        print_table_row([dataset, shape, *(field.replace("nan", "") for field in fields)])

    if "logitlab" not in model_names:
        return
    for peer in model_names[1:]:
        loss_ratios = (losses.logitlab / losses[peer]).dropna()
        geometric_mean = np.exp(np.log(loss_ratios).mean())
        speedups = seconds[peer] / seconds.logitlab
        min_speedup = speedups[seconds[peer] > SLOW_RUN_SECONDS].min()
        print(
            f"\nOur loss over {peer}'s: geometric mean {geometric_mean:.3f}, median "
            f"{loss_ratios.median():.3f}. Its time over ours: median {speedups.median():.1f}, and "
            f"at least {min_speedup:.1f} where it takes over {SLOW_RUN_SECONDS} s."
        )


def print_table_row(fields: list[str]) -> None:
    print("|", " | ".join(fields), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", nargs="*", choices=MODEL_RUNNERS, default=list(MODEL_RUNNERS))
    parser.add_argument("--record", type=Path)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    record_path = arguments.record.resolve() if arguments.record else None

    results: Results = {}
    if record_path and record_path.exists():
        results = json.loads(record_path.read_text())
    all_datasets = sorted(path.name.split(".")[0] for path in directory.glob("*.train.parquet"))
    shapes = {}
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        for dataset in arguments.names or all_datasets:
            train = pd.read_parquet(directory / f"{dataset}.train.parquet")
            test = pd.read_parquet(directory / f"{dataset}.test.parquet")
            shapes[dataset] = f"{len(train):,} x {train.shape[1] - 1}, {train.target.nunique()}"
            for model_name in arguments.only:
                if predictions := MODEL_RUNNERS[model_name](train, test):
                    loss = compute_log_loss(predictions.probabilities, test.target)
                    results.setdefault(dataset, {})[model_name] = [loss, predictions.seconds]
                if record_path:
                    record_path.write_text(json.dumps(results))
    print_results(results, shapes)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
