"""The script that MLflow runs to load a saved model. Each model has a copy; nothing imports it.

The model's copy of the runtime package is named by a hash of its content, so models of different
releases, and an installed logitlab, never run each other's code.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd


def import_runtime(directory: Path) -> Any:
    """Return the `pyfunc` module of the package in `directory`, without changing `sys.path`."""
    spec = importlib.util.spec_from_file_location(directory.name, directory / "__init__.py")
    if spec is None:
        raise ImportError(f"{directory} is not a package.")
    sys.modules.setdefault(directory.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{directory.name}.pyfunc")


class ServedModel(mlflow.pyfunc.PythonModel):
    """An MLflow model that delegates loading and prediction to the runtime saved with it."""

    def load_context(self, context: Any) -> None:
        runtime = import_runtime(Path(context.artifacts["runtime"]))
        self.model = runtime.load_for_serving(Path(context.artifacts["model"]))
        self.predict_input = runtime.predict_input

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        return self.predict_input(self.model, model_input)


mlflow.models.set_model(ServedModel())
