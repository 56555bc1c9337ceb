"""Implement the loading and prediction of a saved model's MLflow pyfunc."""

import sys
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd

from .model import Model
from .requests import PARSER_NAMES, wrap_request_parsers
from .serialization import load_model


def load_for_serving(path: Path) -> Model:
    """Load the model.json at `path`, and wrap the scoring server's parsers if it is imported."""
    model = load_model(path).minimal_model
    server = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server is None:
        return model
    missing_names = [name for name in PARSER_NAMES if not hasattr(server, name)]
    if missing_names:
        saved_version = mlflow.models.Model.load(str(path.parent.parent)).mlflow_version
        raise mlflow.MlflowException(
            f"MLflow {mlflow.__version__} has no scoring_server.{missing_names[0]}, so requests "
            f"could be parsed incorrectly. Serve this model with mlflow=={saved_version}."
        )
    wrap_request_parsers(server, [feature.name for feature in model.input_features])
    return model


def predict_input(model: Model, model_input: Any) -> pd.DataFrame:
    """Return the predictions for the `model_input` that MLflow passes to a pyfunc."""
    rows = pd.DataFrame(model_input)
    # MLflow converts a dict of lists of strings to a single row of lists. Restore the rows, unless
    # every input is a list column.
    is_one_row_of_lists = len(rows) == 1 and all(isinstance(value, list) for value in rows.iloc[0])
    if is_one_row_of_lists:
        if not all(feature.kind.has_options for feature in model.input_features):
            rows = pd.DataFrame(rows.iloc[0].to_dict())
    return model.predict(rows)
