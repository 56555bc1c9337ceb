"""Fit or apply a scikit-learn pipeline on a CSV file that pandas reads.

    python pipeline.py fit FILE [VALUE_FORMAT]
    python pipeline.py predict FILE OUTPUT [VALUE_FORMAT]

VALUE_FORMAT is as for `known_format.read_formatted_csv`.
"""

import sys

import joblib
import pandas as pd
from known_format import read_formatted_csv

MODEL_PATH = "pipeline.joblib"


def read_frame(path: str, value_format: str | None) -> pd.DataFrame:
    return read_formatted_csv(path, value_format) if value_format else pd.read_csv(path)


def fit_pipeline(path: str, value_format: str | None = None) -> None:
    # Imported here, so that the time of `predict` includes only the imports that it needs.
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame = read_frame(path, value_format)
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    pipeline.fit(frame.drop(columns="y"), frame.y)
    joblib.dump(pipeline, MODEL_PATH)


def write_predictions(path: str, output_path: str, value_format: str | None = None) -> None:
    frame = read_frame(path, value_format)
    pipeline = joblib.load(MODEL_PATH)
    probabilities = pipeline.predict_proba(frame[pipeline.feature_names_in_])
    predictions = pd.DataFrame(probabilities, columns=[f"p_{label}" for label in pipeline.classes_])
    predictions.insert(0, "prediction", pipeline.classes_[probabilities.argmax(axis=1)])
    predictions.to_csv(output_path, index=False)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    run_command = {"fit": fit_pipeline, "predict": write_predictions}[command]
    run_command(*arguments)
