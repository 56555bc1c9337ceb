"""Export a self-contained MLflow model directory, which needs neither the store nor logitlab."""

import json
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from logitlab.errors import UserError, make_write_error
from logitlab.metadata import ModelMetadata
from logitlab.runtime.feature import Feature
from logitlab.runtime.model import Model
from logitlab.tracking.links import REPORT_FILE
from logitlab.tracking.locate import ModelLocation, load_model_directory

README_TEXT = """# A model made by logitlab

This directory is an MLflow model. It needs only the packages in `requirements.txt`.

    pip install -r requirements.txt
    mlflow models serve -m . --env-manager local --port 5001
    curl http://127.0.0.1:5001/invocations -H 'Content-Type: application/json' -d @request.json

The response should match `response.json`. The request is synthetic, and is not a training row.
From Python: `mlflow.pyfunc.load_model(".").predict(frame)`.

| File | Contents |
| --- | --- |
| `schema.json` | The input columns, their kinds and levels, and the output columns |
| `config.yaml` | The training configuration |
| `report.html`, `coefficients.csv` | The metrics and the coefficients, if training wrote them |
"""


def write_model_directory(location: ModelLocation, output_directory: Path) -> None:
    """Write the model at `location` to a new or empty `output_directory`, atomically."""
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise UserError(f"{output_directory} is not empty. Choose a new directory.")
    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory.parent) as temp_directory:
            staging_directory = Path(temp_directory, "model")
            model = load_model_directory(location.directory)
            _copy_model_files(location.directory, staging_directory)
            if location.name:
                _fetch_report_artifacts(staging_directory)
            for file_name, text in _render_documentation(model.minimal_model).items():
                (staging_directory / file_name).write_text(text, encoding="utf-8")
            staging_directory.replace(output_directory)
    except OSError as error:
        raise make_write_error(output_directory, error) from error


def _copy_model_files(source_directory: Path, staging_directory: Path) -> None:
    # The temporary parent of `staging_directory` may be inside `source_directory`.
    ignore = shutil.ignore_patterns("__pycache__", staging_directory.parent.name)
    shutil.copytree(source_directory, staging_directory, ignore=ignore)
    # The files in the store may be read-only.
    for path in (staging_directory, *staging_directory.rglob("*")):
        path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _fetch_report_artifacts(model_directory: Path) -> None:
    """Download the report and coefficients of the model's training run into `model_directory`."""
    from logitlab.tracking.store import open_store, translate_store_errors

    manifest = yaml.safe_load((model_directory / "MLmodel").read_text(encoding="utf-8"))
    run_id = manifest["run_id"]
    with translate_store_errors():
        open_store().fetch_artifacts(run_id, [REPORT_FILE, "coefficients.csv"], model_directory)


def _render_documentation(model: Model) -> dict[str, str]:
    """Return the text of each file that the export adds, by file name."""
    example_rows = [model.make_example_row()]
    predictions = model.predict(pd.DataFrame(example_rows), {})
    schema = {
        "inputs": [_describe_input(feature) for feature in model.input_features],
        "outputs": list(predictions),
    }
    return {
        "schema.json": _format_json(schema),
        "request.json": _format_json({"dataframe_records": example_rows}),
        "response.json": _format_json({"predictions": predictions.to_dict("records")}),
        "config.yaml": ModelMetadata.from_model(model).config_yaml,
        "README.md": README_TEXT,
    }


def _describe_input(feature: Feature) -> dict[str, Any]:
    description: dict[str, Any] = {"name": feature.name, "kind": feature.kind.name}
    if feature.levels:
        description["levels"] = [level for level in feature.levels if level]
    return description


def _format_json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
