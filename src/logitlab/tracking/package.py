"""Log a model as an MLflow pyfunc that depends only on MLflow, NumPy and pandas."""

import hashlib
import platform
import re
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from mlflow.entities import LoggedModelOutput
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from logitlab import runtime
from logitlab.runtime.model import Model
from logitlab.runtime.serialization import (
    EVALUATED_MODEL_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    save_model,
)
from logitlab.tracking.runs import BufferedRun

RUNTIME_DIRECTORY = Path(runtime.__file__).parent
ENTRY_POINT = Path(__file__).with_name("entry_point.py")

_MLFLOW_TYPE_NAMES = {bool: "boolean", int: "long", float: "double", str: "string"}
_INVALID_NAME_PATTERN = re.compile(r"""[/:.%"']""")  # MLflow rejects these in a logged model's name


def copy_runtime(parent_directory: Path) -> Path:
    """Copy the runtime package into `parent_directory`, named by a hash of its content."""
    sources = {path.name: path.read_bytes() for path in sorted(RUNTIME_DIRECTORY.glob("*.py"))}
    digest = hashlib.blake2b(repr(sources).encode(), digest_size=8).hexdigest()
    directory = parent_directory / f"logitlab_runtime_{digest}"
    directory.mkdir()
    for name, content in sources.items():
        (directory / name).write_bytes(content)
    return directory


def build_conda_environment() -> dict[str, object]:
    """Return a conda environment that pins the installed MLflow, NumPy and pandas.

    MLflow's default environment warns if pip is not installed, as in a virtualenv created by uv.
    """
    requirements = [f"{library.__name__}=={library.__version__}" for library in (mlflow, np, pd)]
    dependencies = [f"python={platform.python_version()}", "pip", {"pip": requirements}]
    return {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}


def build_signature(model: Model) -> ModelSignature:
    """Return the model's input and output schemas.

    Inputs are untyped, since MLflow would reject integers for doubles, nulls and categoricals.
    Unused columns are optional instead of omitted, since `spark_udf` may pass columns by position.
    """
    required_names = {feature.name for feature in model.minimal_model.input_features}
    inputs = [
        ColSpec(AnyType(), feature.name, required=feature.name in required_names)
        for feature in model.input_features
    ]
    prediction = ColSpec(_MLFLOW_TYPE_NAMES[type(model.classes[0])], "prediction")
    probabilities = [ColSpec("double", f"p_{class_name}") for class_name in model.classes]
    return ModelSignature(Schema(inputs), Schema([prediction, *probabilities]))


def ensure_logged_model(
    run: BufferedRun,
    experiment_id: str,
    name: str,
    model: Model,
    evaluated_model: Model | None,
    metrics: dict[str, float],
) -> str:
    """Log `model` as the output of `run`, unless the run has one. Return the logged model's id.

    Args:
        run: The run that trained the model.
        experiment_id: The run's experiment.
        name: The logged model's name. Characters that MLflow rejects become underscores.
        model: The model that predicts.
        evaluated_model: If `model` is a refit, the fit that excluded the test rows. Both are saved.
        metrics: The metrics to link to the logged model.
    """
    client = run.client
    run.flush()
    stored_run = client.get_run(run.run_id)
    if stored_run.outputs and stored_run.outputs.model_outputs:
        return str(stored_run.outputs.model_outputs[0].model_id)

    valid_name = _INVALID_NAME_PATTERN.sub("_", name)
    logged_model = client.create_logged_model(
        experiment_id, valid_name, run.run_id, params=stored_run.data.params
    )
    model_id = str(logged_model.model_id)
    mlflow_model = mlflow.models.Model(run_id=run.run_id, model_id=model_id, model_uuid=model_id)
    with tempfile.TemporaryDirectory() as temp_directory:
        model_directory = _save_pyfunc(model, evaluated_model, mlflow_model, Path(temp_directory))
        client.log_model_artifacts(model_id, str(model_directory))
    client.finalize_logged_model(model_id, "READY")
    run.log_metrics(metrics, run.last_step, model_id)
    run.flush()
    # Written last, because the check above treats a run's output as completely logged.
    client.log_outputs(run.run_id, [LoggedModelOutput(model_id, run.last_step)])
    return model_id


def _save_pyfunc(
    model: Model,
    evaluated_model: Model | None,
    mlflow_model: mlflow.models.Model,
    temp_directory: Path,
) -> Path:
    """Save `model` as a pyfunc in a subdirectory of `temp_directory`, and return that path."""
    artifact_paths = {"model": temp_directory / MODEL_FILE}
    save_model(model, artifact_paths["model"])
    if evaluated_model:
        artifact_paths["scored"] = temp_directory / EVALUATED_MODEL_FILE
        save_model(evaluated_model, artifact_paths["scored"])
    artifact_paths["runtime"] = copy_runtime(temp_directory)

    model_directory = temp_directory / "model"
    mlflow.pyfunc.save_model(
        str(model_directory),
        mlflow_model=mlflow_model,
        python_model=str(ENTRY_POINT),
        artifacts={key: str(path) for key, path in artifact_paths.items()},
        signature=build_signature(model),
        input_example=pd.DataFrame([model.minimal_model.make_example_row()]),
        conda_env=build_conda_environment(),
        metadata={"logitlab_format": FORMAT_VERSION},
    )
    return model_directory
