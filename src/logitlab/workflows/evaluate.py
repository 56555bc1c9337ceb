"""The evaluation workflow: load the models, evaluate them on a table, log runs and report."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from logitlab.config.validation import parse_read_options
from logitlab.errors import ServiceError, UserError, redact_passwords
from logitlab.io.output import open_output_file
from logitlab.prediction.evaluate import COLUMN_ROLE_KEYS, Evaluation, evaluate_models
from logitlab.report import evaluation_summary
from logitlab.report.formatting import escape_markdown
from logitlab.runtime.model import Model
from logitlab.tracking.locate import (
    ModelLocation,
    load_model_directory,
    locate_model,
    validate_output_path,
)


@dataclass(frozen=True)
class RecordedEvaluation:
    """An evaluation, with the URL of each MLflow run that was logged for it."""

    evaluation: Evaluation
    run_urls: list[str]


class _RunLink(NamedTuple):
    run_id: str
    url: str


def run_evaluation(
    references: Sequence[str],
    data: Path | pd.DataFrame,
    settings: Mapping[str, Any],
    subgroup_columns: Sequence[str],
    report_path: Path | None,
    print_notice: Callable[[str], None],
) -> RecordedEvaluation:
    """Evaluate one or two models on `data`, and write an HTML report if `report_path` is given.

    A failure to write to the store becomes a note, so that the result is not lost.
    """
    if not 1 <= len(references) <= 2:
        raise UserError("evaluate takes one model or two, and then a table.")
    read_options = parse_read_options("evaluate", settings, COLUMN_ROLE_KEYS)
    data_path = data if isinstance(data, Path) else None
    named_models, locations = _load_models(references, data_path, report_path, print_notice)

    with open_output_file(report_path) if report_path else nullcontext() as report_file:
        roles = {key: str(settings[key]) for key in COLUMN_ROLE_KEYS if key in settings}
        evaluation = evaluate_models(named_models, data, read_options, roles, subgroup_columns)

        @cache
        def render_report(run_link: _RunLink | None) -> str | None:
            if not report_file:
                return None
            from logitlab.report.evaluation import render_evaluation_report

            return render_evaluation_report(evaluation, run_link)

        run_links: list[_RunLink] = []
        if any(location.name for location in locations) or "MLFLOW_RUN_ID" in os.environ:
            try:
                run_links = _log_evaluation_runs(evaluation, locations, render_report)
            except (ServiceError, UserError) as error:
                note = f"No run was logged. {redact_passwords(str(error))}"
                evaluation = replace(evaluation, notes=[*evaluation.notes, note])
        report_html = render_report(run_links[0] if run_links else None)
        if report_file and report_html:
            report_file.write(report_html.encode())
    return RecordedEvaluation(evaluation, [run_link.url for run_link in run_links])


def _load_models(
    references: Sequence[str],
    data_path: Path | None,
    report_path: Path | None,
    print_notice: Callable[[str], None],
) -> tuple[list[tuple[str, Model]], list[ModelLocation]]:
    """Return the `(display name, model)` pairs and the locations of `references`.

    Raise UserError if a model is named twice, or if `report_path` would overwrite an input.
    """
    named_models = []
    locations = []
    for reference in references:
        with locate_model(reference, print_notice) as location:
            if report_path:
                validate_output_path(report_path, data_path, location.directory)
            display_name = location.reference if location.name else reference
            named_models.append((display_name, load_model_directory(location.directory)))
            locations.append(location)
    if len(dict(named_models)) < len(named_models):
        raise UserError(f"Both models are {display_name}. Name two versions, as in NAME/1 NAME/2.")
    return named_models, locations


def _log_evaluation_runs(
    evaluation: Evaluation,
    locations: Sequence[ModelLocation],
    render_report: Callable[[_RunLink], str | None],
) -> list[_RunLink]:
    """Log one run for each model. All the runs get the same report, which links to the first."""
    # On many rows the metrics take as long as MLflow's startup, so the two run concurrently.
    with ThreadPoolExecutor(1) as pool:
        json_future = pool.submit(evaluation_summary.serialize_evaluation, evaluation)
        from logitlab.tracking.evaluations import EvaluationRun, ModelInput
        from logitlab.tracking.runs import DatasetInfo, acquire_launcher_run_id
        from logitlab.tracking.store import open_store, translate_store_errors

        with translate_store_errors():
            store = open_store(writable=True)
    evaluation_json = json_future.result()
    row_count = evaluation.row_count
    value_count = row_count * evaluation.column_count
    dataset = DatasetInfo(evaluation.file_name, evaluation.digest, row_count, value_count)

    run_links = []
    with translate_store_errors():
        for model_evaluation, location in zip(evaluation.model_evaluations, locations, strict=True):
            launcher_run_id = acquire_launcher_run_id()
            if not (launcher_run_id or location.name):
                continue  # a model directory does not belong to the store
            model = ModelInput(model_evaluation.name, location.name, location.version_number)
            evaluation_run = EvaluationRun(store, model, dataset, launcher_run_id)
            run = evaluation_run.run
            with run.finish_on_exit():
                run_links.append(_RunLink(run.run_id, run.get_url()))
                lines = evaluation_summary.describe_evaluation_run(evaluation, model_evaluation)
                evaluation_run.log_evaluation(
                    escape_markdown("\n\n".join(lines)),
                    evaluation_summary.collect_run_metrics(evaluation, model_evaluation),
                    evaluation_json,
                    render_report(run_links[0]),
                )
    return run_links
