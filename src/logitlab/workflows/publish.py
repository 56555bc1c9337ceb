"""The publishing workflow: verify, log and register the best model, and write its artifacts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from logitlab.coefficients.table import COEFFICIENT_COLUMNS, CoefficientSummary
from logitlab.errors import format_list
from logitlab.explain.importance import FeatureImportance
from logitlab.io.csv_writer import write_csv
from logitlab.metadata import ModelMetadata
from logitlab.promotion import champion
from logitlab.promotion.rules import RegisteredVersion, decide_promotion
from logitlab.report.formatting import escape_markdown
from logitlab.report.training_summary import TrainingSummary, format_run_description
from logitlab.tracking import package, registry
from logitlab.tracking.links import REPORT_FILE
from logitlab.tracking.recorder import BestRunSummary, Recorder
from logitlab.tracking.references import MODEL_URI_PREFIX, format_model_reference
from logitlab.tracking.runs import BufferedRun
from logitlab.tracking.store import Store
from logitlab.training.best_model import BestModel, TrainingFit
from logitlab.training.plan import TrialGroup, TrialResult
from logitlab.workflows.unpack import (
    build_candidate,
    compute_coefficients,
    summarize_training,
    verify_against_fit,
)


@dataclass(frozen=True)
class PublishedModel:
    """A logged model, with everything that the terminal and the Python API show about it.

    Attributes:
        build_row_predictions: Returns the prediction and the label of each evaluated row.
        reference: The name that `logitlab predict` takes for this model.
        version: None if the model was not registered.
        similar_model_name: Another registered model that the user may have meant to compete with.
        report_location: Where `report_html` is stored. Both are None if there is no report.
    """

    summary: TrainingSummary
    build_row_predictions: Callable[[], pd.DataFrame]
    run_id: str
    reference: str
    version: RegisteredVersion | None
    similar_model_name: str | None
    coefficients: CoefficientSummary
    importance: FeatureImportance
    report_location: str | None
    report_html: str | None


def publish_model(
    best_model: BestModel,
    ranked_results: Sequence[TrialResult],
    trial_group: TrialGroup,
    recorder: Recorder,
) -> PublishedModel:
    """Log and register `best_model`, and write its artifacts. A resumed command repeats no step.

    The model is stored before the artifacts, so that a failure in those cannot lose it.
    """
    store = recorder.store
    config = best_model.trial.config
    model_name = trial_group.model_name

    _verify_models(best_model)
    summary = summarize_training(best_model)
    run, description = _mark_best_run(recorder, ranked_results, best_model, summary)
    model_id = _log_model(run, recorder.experiment_id, model_name, best_model)

    version = None
    similar_model_name = None
    reference = MODEL_URI_PREFIX + model_id
    if not trial_group.unregistered_reason:
        if not config.registry.name:
            similar_model_name = registry.find_similar_model(store, model_name, best_model.model)
        version = _register_model(store, model_name, best_model, model_id, run.run_id, description)
        reference = format_model_reference(version.name, version.number)

    coefficients = compute_coefficients(best_model)
    importance = best_model.compute_importance()
    run.log_metrics(coefficients.metrics, run.last_step)
    run.flush()

    report_html = None
    with run.collect_artifacts() as artifact_directory:
        _write_tables_and_config(artifact_directory, best_model, coefficients)
        if config.report:
            try:
                from logitlab.report.training import render_training_report

                report_html = render_training_report(
                    summary,
                    best_model.assessment,
                    coefficients,
                    importance,
                    ranked_results,
                    version,
                    reference,
                    (run.run_id, run.get_url()),
                )
            except Exception as error:
                logging.getLogger("logitlab").warning(
                    "The model is saved, but its report could not be rendered: %r", error
                )
        if report_html:
            (artifact_directory / REPORT_FILE).write_text(report_html, encoding="utf-8")

    return PublishedModel(
        summary=summary,
        build_row_predictions=best_model.build_row_predictions,
        run_id=run.run_id,
        reference=reference,
        version=version,
        similar_model_name=similar_model_name,
        coefficients=coefficients,
        importance=importance,
        report_location=run.get_artifact_location(REPORT_FILE) if report_html else None,
        report_html=report_html,
    )


def _verify_models(best_model: BestModel) -> None:
    """Raise ServiceError unless each model that will be saved reproduces its fit."""
    evaluated_fit = TrainingFit(best_model.trial.data, best_model.fit_result)
    verify_against_fit(best_model.evaluated_model, evaluated_fit)
    if best_model.is_refitted:
        verify_against_fit(best_model.model, best_model.final_fit)


def _mark_best_run(
    recorder: Recorder,
    ranked_results: Sequence[TrialResult],
    best_model: BestModel,
    summary: TrainingSummary,
) -> tuple[BufferedRun, str]:
    """Tag the best trial's run and log the refit's history. Return the run and its description."""
    trial = best_model.trial
    headline = f"The best of {len(ranked_results):,} trials on {summary.table.name}: {trial.name}"
    run_summary = BestRunSummary(
        run_ids=[result.run_id for result in ranked_results],
        run_name=trial.run_name,
        settings_markdown=escape_markdown(headline),
        description=format_run_description(summary),
        has_report=summary.config.report,
    )
    finding_messages = {finding.kind.key: finding.message for finding in best_model.findings}
    validation_metrics = _filter_metrics(best_model.metrics, "val_")
    run, description = recorder.mark_best_run(run_summary, finding_messages, validation_metrics)
    if best_model.is_refitted:
        for step, metrics in best_model.final_fit.fit_result.history:
            run.log_metrics({f"refit_{name}": metrics[name] for name in ("loss", "accuracy")}, step)
    # Later metrics are logged at the last step of the evaluated fit, not of the refit.
    run.last_step, _ = best_model.fit_result.history[-1]
    return run, description


def _log_model(run: BufferedRun, experiment_id: str, model_name: str, best_model: BestModel) -> str:
    """Log the model with its test and forward metrics, and return its MLflow model ID."""
    evaluated_model = best_model.evaluated_model if best_model.is_refitted else None
    test_metrics = _filter_metrics(best_model.metrics, "test_")
    test_metrics |= _filter_metrics(best_model.metrics, "forward_")
    return package.ensure_logged_model(
        run, experiment_id, model_name, best_model.model, evaluated_model, test_metrics
    )


def _register_model(
    store: Store,
    model_name: str,
    best_model: BestModel,
    model_id: str,
    run_id: str,
    version_description: str,
) -> RegisteredVersion:
    """Register the logged model `model_id` as a new version, and apply the promotion rules."""
    model = best_model.model
    metadata = ModelMetadata.from_model(model)
    model_description = escape_markdown(f"Predicts {model.target}: {format_list(model.classes)}.")
    registry.ensure_registered_model(store, model_name, model_description)
    tags = registry.build_version_tags(
        model, metadata.table_name, metadata.row_count, metadata.metrics
    )
    version_number = registry.add_version(
        store, model_name, model_id, run_id, tags, version_description
    )
    rules = partial(decide_promotion, build_candidate(best_model))
    promote_mode = best_model.trial.config.registry.promote
    return champion.apply_promotion_rules(store, model_name, version_number, promote_mode, rules)


def _write_tables_and_config(
    directory: Path, best_model: BestModel, coefficients: CoefficientSummary
) -> None:
    frames = {
        "predictions.csv": best_model.build_file_predictions(),
        "coefficients.csv": coefficients.table[COEFFICIENT_COLUMNS],
    }
    for file_name, frame in frames.items():
        with (directory / file_name).open("wb") as file:
            write_csv(frame, file)
    config_yaml = ModelMetadata.from_model(best_model.model).config_yaml
    (directory / "config.yaml").write_text(config_yaml, encoding="utf-8")


def _filter_metrics(metrics: dict[str, float], prefix: str) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name.startswith(prefix)}
