"""The Python API: train, tune, load and evaluate models. See docs/python.md."""

import html
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from logitlab.cli.display import TerminalCallback
from logitlab.cli.terminal import print_stderr
from logitlab.coefficients.table import COEFFICIENT_COLUMNS
from logitlab.config.compose import compose_api_call, flatten_settings
from logitlab.environment import apply_environment_defaults
from logitlab.errors import UserError
from logitlab.explain.contributions import explain_predictions
from logitlab.prediction.monitored_model import MonitoredModel
from logitlab.report.evaluation_summary import serialize_evaluation
from logitlab.report.python_warnings import emit_training_warnings
from logitlab.report.training_summary import describe_promotion, list_training_notes
from logitlab.runtime.frames import convert_to_pandas, is_dataframe
from logitlab.runtime.model import Label, Model
from logitlab.tracking.locate import load_model_directory, locate_model
from logitlab.training.untracked import build_all_failed_error, require_single_group
from logitlab.workflows import evaluate as evaluate_workflow
from logitlab.workflows import train as train_workflow
from logitlab.workflows.callbacks import SilentCallback

if TYPE_CHECKING:
    from logitlab.workflows.publish import PublishedModel

type Frame = Any  # a DataFrame of pandas, Polars, Arrow or another library that Narwhals supports
type DataSource = Frame | str | PathLike[str]

_REPR_METRIC_SUFFIXES = ("_loss", "test_accuracy", "refit_accuracy")
_REPORT_IFRAME_STYLE = "width: 100%; height: 40rem; border: 1px solid #8884; background: white"


@dataclass(frozen=True, repr=False)
class Trained:
    """The result of `train` or `tune`: the best model, with its metrics and its MLflow run.

    Attributes:
        model: The model itself, as `load(reference)` returns it.
        scores: The final metrics by name, including `val_*` and `test_*`.
        coefficients: The coefficient table. See docs/coefficients.md.
        notes: The dropped columns, the findings and the outcome of the promotion rules.
        reference: The model's name for `load` and the commands, such as `churn/3`.
        run_id: The ID of the model's MLflow run.
        is_champion: Whether this version was promoted.
        report: The path of the HTML report, or its URL on a server. None with `report=false`.
    """

    model: Model
    scores: dict[str, float]
    coefficients: pd.DataFrame
    notes: list[str]
    reference: str
    run_id: str
    is_champion: bool
    report: str | None
    _report_html: str | None

    def predict(self, rows: Frame) -> pd.DataFrame:
        """Predict the class and the class probabilities of each row.

        Anomalous values and prediction drift are logged as warnings to the `logitlab` logger.

        Args:
            rows: A DataFrame with the model's input columns, unprocessed as in training.

        Returns:
            A frame with the index of `rows`, the column `prediction`, and a column `p_<label>`
            for each class.
        """
        return self.model.predict(rows)

    def explain(self, rows: Frame, reasons_for: Label | None = None) -> pd.DataFrame:
        """Decompose the logit of each row into additive feature contributions.

        Args:
            rows: As for `predict`.
            reasons_for: The class whose logit to explain. By default, each row's predicted class.

        Returns:
            A frame with the index of `rows`, the column `(baseline)`, and a column for each
            feature and each interaction, such as `age:sex`. Each row sums to the logit.

        Raises:
            UserError: `reasons_for` is not one of the model's classes.
        """
        return explain_predictions(self.model, convert_to_pandas(rows), reasons_for)

    def _repr_html_(self) -> str | None:
        """Render the report for a notebook, in an iframe that isolates its CSS."""
        if self._report_html is None:
            return None
        return (
            f'<iframe title="Report" sandbox style="{_REPORT_IFRAME_STYLE}" '
            f'srcdoc="{html.escape(self._report_html)}"></iframe>'
            f"<p><code>{html.escape(repr(self))}</code> "
            f"Report: <code>{html.escape(str(self.report))}</code></p>"
        )

    def __repr__(self) -> str:
        metrics = [
            f"{name}={value:.4f}"
            for name, value in self.scores.items()
            if name.endswith(_REPR_METRIC_SUFFIXES)
        ]
        return f"Trained({', '.join([repr(self.reference), *metrics])})"


def train(
    data: DataSource,
    target: str,
    settings: Mapping[str, Any] | None = None,
    *,
    verbose: bool = False,
) -> Trained:
    """Train, track and register one model, as `logitlab train` does.

    Inside `with mlflow.start_run():`, the run is nested under the active run.

    Args:
        data: The path of a table, or a DataFrame of pandas, Polars, Arrow or another library that
            Narwhals supports.
        target: The name of the target column.
        settings: Config overrides, as a dict or a DictConfig with dotted or nested keys, such as
            `{"optimizer": "newton", "dataset": {"drop": ["id"]}}`.
        verbose: Whether to print the progress and the results, as the command does.

    Returns:
        The model, with its metrics, coefficients and notes.

    Raises:
        UserError: `data`, `target` or `settings` is invalid.
        ArithmeticError: Every trial failed. Any tracebacks are attached as notes.

    Warns:
        TrainingWarning: A trial or the refit failed, or a column that is neither empty nor
            constant was dropped automatically.
    """
    return _run_training(data, target, flatten_settings(settings), verbose, preset=None)


def tune(
    data: DataSource,
    target: str,
    settings: Mapping[str, Any] | None = None,
    *,
    verbose: bool = False,
) -> Trained:
    """Select a model by cross-validation, then track and register it, as `logitlab tune` does.

    Args:
        data: The path of a table, or a DataFrame, as for `train`.
        target: The name of the target column.
        settings: Config overrides, as for `train`. They apply to every trial.
        verbose: Whether to print the progress and the results, as the command does.

    Returns:
        The model of the best trial, with its metrics, coefficients and notes.

    Raises:
        UserError: `data`, `target` or `settings` is invalid, or the table is too small to validate.
        ArithmeticError: Every trial failed. Any tracebacks are attached as notes.

    Warns:
        TrainingWarning: As for `train`.
    """
    return _run_training(data, target, flatten_settings(settings), verbose, preset="tune")


def load(reference: str | PathLike[str]) -> Model:
    """Load a registered or exported model.

    Args:
        reference: A registered name for its champion, a version such as `churn/3`, a `models:/`
            URI, or a model directory. A `Path` to a directory is never looked up in the registry.

    Returns:
        A model whose `predict(rows)` behaves as `Trained.predict` does.

    Raises:
        UserError: `reference` does not identify a logitlab model.
    """
    with (
        apply_environment_defaults(),
        locate_model(_get_model_reference(reference), print_stderr) as location,
    ):
        model = load_model_directory(location.directory)
        return MonitoredModel.from_model(model, location.reference)


def evaluate(
    *models_and_data: Trained | Model | DataSource,
    by: str | Sequence[str] = (),
    output: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Evaluate a model on a table, or compare two models, as `logitlab evaluate` does.

    Args:
        models_and_data: `model, data` or `model, model2, data`. A model is a result of `train`,
            `tune` or `load`, or a reference that `load` accepts. `data` is a path or a DataFrame.
        by: One or more columns that define subgroups, each of which gets its own metrics.
        output: The path at which to write the HTML report.
        settings: Read options such as `dataset.encoding`, and the names in `data` of the
            `dataset.target`, `dataset.weight` and `split.group` columns.

    Returns:
        The object that `logitlab evaluate --json` prints. See docs/evaluation.md.

    Raises:
        UserError: A model cannot be found, or another argument is invalid.
    """
    *models, data = models_and_data or (None,)
    if not (isinstance(data, str | PathLike) or is_dataframe(data)):
        raise UserError("evaluate takes one model or two, and then a DataFrame or a path.")
    with apply_environment_defaults():
        references = [_get_model_reference(model) for model in models]
        if isinstance(data, str | PathLike):
            path_or_frame = Path(data).expanduser()
        else:
            path_or_frame = convert_to_pandas(data)
        flat_settings = flatten_settings(settings)
        subgroup_columns = [by] if isinstance(by, str) else list(map(str, by))
        report_path = None if output is None else Path(output).expanduser()
        result = evaluate_workflow.run_evaluation(
            references, path_or_frame, flat_settings, subgroup_columns, report_path, print_stderr
        )
    return serialize_evaluation(result.evaluation)


def _get_model_reference(model: object) -> str:
    """Return the string by which `locate_model` finds `model`."""
    if isinstance(model, Trained | MonitoredModel):
        return model.reference
    if isinstance(model, str):
        return model
    if not isinstance(model, PathLike):
        raise UserError(
            f"Expected a model or a reference such as churn/1, not {type(model).__name__}."
        )
    # Path drops a leading "./", so a relative directory could be mistaken for a registered name.
    return fspath(Path(model).absolute() if Path(model).is_dir() else model)


def _run_training(
    data: DataSource, target: str, settings: Mapping[str, Any], verbose: bool, preset: str | None
) -> Trained:
    """Run the training workflow with flattened `settings`, on top of the experiment `preset`."""
    if isinstance(data, str | PathLike):
        path, frame = fspath(data), None
    else:
        path, frame = None, convert_to_pandas(data)
    with apply_environment_defaults():
        request = compose_api_call(path, target, _inherit_active_experiment(settings), preset)
        with TerminalCallback() if verbose else nullcontext(SilentCallback()) as callback:
            result = require_single_group(train_workflow.run_training(request, callback, frame))
    if result.published_model is None:
        raise build_all_failed_error(result.trial_results)
    summary = result.published_model.summary
    emit_training_warnings(summary.findings, summary.table)
    return _build_trained(result.published_model)


def _inherit_active_experiment(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `settings`, with `tracking.experiment` defaulting to that of the active MLflow run."""
    if "mlflow" not in sys.modules:  # then no run is active, and the slow import can wait
        return settings
    from logitlab.tracking.runs import get_active_experiment_name

    experiment_name = get_active_experiment_name()
    if not experiment_name:
        return settings
    return {"tracking.experiment": experiment_name, **settings}


def _build_trained(published_model: PublishedModel) -> Trained:
    summary = published_model.summary
    coefficients = published_model.coefficients
    version = published_model.version
    promotion_notes = describe_promotion(version) if version else ()
    return Trained(
        model=MonitoredModel.from_model(summary.model, published_model.reference),
        scores=summary.metrics | coefficients.metrics,
        coefficients=coefficients.table[COEFFICIENT_COLUMNS],
        notes=[*list_training_notes(summary), *coefficients.notes, *promotion_notes],
        reference=published_model.reference,
        run_id=published_model.run_id,
        is_champion=version is not None and version.champion_version == version.number,
        report=published_model.report_location,
        _report_html=published_model.report_html,
    )
