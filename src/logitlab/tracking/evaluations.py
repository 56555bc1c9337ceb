"""Record an evaluation as an MLflow run that is linked to the evaluated model version."""

import json
from typing import NamedTuple

from mlflow.entities import LoggedModelInput

from logitlab.tracking import links
from logitlab.tracking.registry import find_logged_model_id
from logitlab.tracking.runs import (
    DESCRIPTION_TAG,
    MAX_RUN_NAME_LENGTH,
    PARENT_RUN_TAG,
    BufferedRun,
    DatasetInfo,
    build_default_tags,
    get_parent_run_tags,
)
from logitlab.tracking.store import Store

MODEL_TAG = "logitlab.model"
VERSION_TAG = "logitlab.model_version"
DEFAULT_EXPERIMENT = "logitlab"  # for a version that has no logged model


class ModelInput(NamedTuple):
    """The model under evaluation.

    Attributes:
        display_name: The name in the run's title and in its `evaluate.model` parameter.
        name: The registered name, the id of an unregistered logged model, or None for a directory.
        version_number: The registered version, or None if the model was not given as one.
    """

    display_name: str
    name: str | None
    version_number: int | None


class EvaluationRun:
    """The run that records one model's evaluation on one dataset.

    It is the launcher's run if `launcher_run_id` is set. Otherwise it is a new run, nested under
    the caller's active run or else in the logged model's experiment.
    """

    def __init__(
        self, store: Store, model: ModelInput, dataset: DatasetInfo, launcher_run_id: str | None
    ) -> None:
        self.model_input = model
        self.dataset_info = dataset
        self.model_id = model.name
        if model.name and model.version_number:
            self.model_id = find_logged_model_id(store, model.name, model.version_number)

        run_name = f"{model.display_name} on {dataset.name}"[:MAX_RUN_NAME_LENGTH]
        if launcher_run_id:
            run_id = launcher_run_id
            store.client.update_run(run_id, "RUNNING", run_name)
        else:
            run_id = _create_run(store, run_name, self.model_id)
        params = {"evaluate.model": model.display_name, "evaluate.file": dataset.name}
        self.run = BufferedRun(store, run_id, params)

    def log_evaluation(
        self,
        description: str,
        metrics: dict[str, float],
        evaluation_json: object,
        report_html: str | None,
    ) -> None:
        """Log the run's inputs, metrics, tags and artifacts. `description` is Markdown."""
        run = self.run
        datasets = [self.dataset_info.as_dataset_input("evaluation")]
        models = [LoggedModelInput(self.model_id)] if self.model_id else None
        run.client.log_inputs(run.run_id, datasets, models)
        run.log_metrics(metrics, 0, self.model_id, self.dataset_info)

        urls_by_title = {}
        _, name, version_number = self.model_input
        if name and version_number:
            run.set_tag(MODEL_TAG, name)
            run.set_tag(VERSION_TAG, str(version_number))
            version_url = links.build_version_url(run.store.uri, name, version_number)
            urls_by_title["Model version"] = version_url
        if report_html:
            urls_by_title["Report"] = run.get_url(links.REPORT_FILE)
        link_line = links.format_markdown_links(urls_by_title)
        run.set_tag(DESCRIPTION_TAG, f"{link_line}\n\n{description}".strip())

        with run.collect_artifacts() as directory:
            json_text = json.dumps(evaluation_json)
            (directory / "evaluation.json").write_text(json_text, encoding="utf-8")
            if report_html:
                (directory / links.REPORT_FILE).write_text(report_html, encoding="utf-8")


def _create_run(store: Store, run_name: str, model_id: str | None) -> str:
    """Create a run in the experiment of the active run, or else of `model_id`. Return its id."""
    client = store.client
    parent_tags = get_parent_run_tags()
    if parent_tags:
        experiment_id = client.get_run(parent_tags[PARENT_RUN_TAG]).info.experiment_id
    elif model_id:
        experiment_id = client.get_logged_model(model_id).experiment_id
    else:
        experiment_id = store.get_or_create_experiment(DEFAULT_EXPERIMENT)
    tags = build_default_tags() | parent_tags
    return str(client.create_run(experiment_id, tags=tags, run_name=run_name).info.run_id)
