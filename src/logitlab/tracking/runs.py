"""Write to one MLflow run in batches, and build the tags and dataset inputs of runs.

The launcher is `mlflow run`, which creates a run and passes its id in MLFLOW_RUN_ID.
"""

import getpass
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunInfo, RunTag

from logitlab.tracking.links import build_run_url
from logitlab.tracking.sqlite_store import decode_location
from logitlab.tracking.store import STORE_ERRORS, Store, open_store, translate_store_errors

DESCRIPTION_TAG = "mlflow.note.content"
PARENT_RUN_TAG = "mlflow.parentRunId"

FLUSH_INTERVAL_SECONDS = 2.0  # the time between periodic writes of a run's buffer

# Longer strings are truncated, to stay within the limits of MLflow's database columns.
MAX_RUN_NAME_LENGTH = 250
MAX_DATASET_NAME_LENGTH = 500
MAX_TAG_LENGTH = 5000

# A launcher's run records one command, so a program that trains again gets a new run.
_acquired_run_ids: set[str] = set()


def acquire_launcher_run_id() -> str | None:
    """Return the id of the launcher's run, or None if there is none or it is already acquired."""
    run_id = os.environ.pop("MLFLOW_RUN_ID", None)
    if run_id is None or run_id in _acquired_run_ids:
        return None
    _acquired_run_ids.add(run_id)
    return run_id


def get_active_experiment_name() -> str | None:
    """Return the experiment name of the caller's active MLflow run, or None if there is none."""
    active_run = mlflow.active_run()
    if active_run is None:
        return None
    with translate_store_errors():
        return str(open_store().client.get_experiment(active_run.info.experiment_id).name)


def get_parent_run_tags() -> dict[str, str]:
    """Return the tags that nest a new run under the caller's active MLflow run, if there is one."""
    active_run = mlflow.active_run()
    return {PARENT_RUN_TAG: active_run.info.run_id} if active_run else {}


def get_package_version() -> str:
    try:
        return version("logitlab")
    except PackageNotFoundError:  # `mlflow run` runs a checkout that is not installed
        return "source"


def build_default_tags() -> dict[str, str]:
    """Return the tags of every run that logitlab creates."""
    try:
        user_name = getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        user_name = "unknown"
    return {
        "mlflow.user": user_name,
        "logitlab.version": get_package_version(),
        "mlflow.source.name": "logitlab",
        "mlflow.source.type": "LOCAL",
    }


def get_error_status(error: BaseException) -> str:
    """Return the run status FAILED for an Exception, or KILLED for an interrupt or an exit."""
    return "FAILED" if isinstance(error, Exception) else "KILLED"


class DatasetInfo(NamedTuple):
    """A table's name, digest and size. Its rows are never written to the store."""

    name: str
    digest: str
    row_count: int
    element_count: int

    @property
    def stored_name(self) -> str:
        return self.name[:MAX_DATASET_NAME_LENGTH]

    def as_dataset_input(self, context: str = "training") -> DatasetInput:
        profile = json.dumps({"num_rows": self.row_count, "num_elements": self.element_count})
        source = json.dumps({"uri": self.name})
        dataset = Dataset(self.stored_name, self.digest, "local", source, profile=profile)
        return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])


class BufferedRun:
    """An MLflow run whose params, metrics and tags are buffered in memory until `flush`.

    Attributes:
        last_step: The step of the latest `log_metrics` call.
    """

    def __init__(self, store: Store, run_id: str, params: dict[str, str] | None = None) -> None:
        self.store = store
        self.client = store.client
        self.run_id = run_id
        self.pending_params = [Param(key, value) for key, value in (params or {}).items()]
        self.pending_metrics: list[Metric] = []
        self.pending_tags: list[RunTag] = []
        self.last_step = 0
        self.last_flush_time = time.monotonic()

    def log_metrics(
        self,
        metrics: dict[str, float],
        step: int,
        model_id: str | None = None,
        dataset: DatasetInfo | None = None,
    ) -> None:
        """Buffer `metrics`, optionally linked to a logged model and to an input of this run."""
        self.last_step = step
        timestamp_ms = int(time.time() * 1000)
        dataset_fields = {}
        if dataset:
            dataset_fields = {"dataset_name": dataset.stored_name, "dataset_digest": dataset.digest}
        self.pending_metrics += [
            Metric(key, float(value), timestamp_ms, step, model_id=model_id, **dataset_fields)
            for key, value in metrics.items()
        ]

    def set_tag(self, key: str, value: str) -> None:
        """Buffer a tag, replacing any buffered value of `key`."""
        other_tags = [tag for tag in self.pending_tags if tag.key != key]
        self.pending_tags = [*other_tags, RunTag(key, value[:MAX_TAG_LENGTH])]

    def flush(self, only_if_due: bool = False) -> None:
        """Write the buffer in one batch; with `only_if_due`, once per FLUSH_INTERVAL_SECONDS."""
        if only_if_due and time.monotonic() - self.last_flush_time < FLUSH_INTERVAL_SECONDS:
            return
        if self.pending_metrics or self.pending_params or self.pending_tags:
            self.client.log_batch(
                self.run_id,
                self.pending_metrics,
                self.pending_params,
                self.pending_tags,
                synchronous=True,
            )
        self.pending_metrics = []
        self.pending_params = []
        self.pending_tags = []
        self.last_flush_time = time.monotonic()

    @contextmanager
    def collect_artifacts(self) -> Iterator[Path]:
        """Yield a temporary directory, and log its files as artifacts when the block succeeds."""
        with tempfile.TemporaryDirectory() as temp_directory:
            yield Path(temp_directory)
            self.client.log_artifacts(self.run_id, temp_directory)

    @cached_property
    def info(self) -> RunInfo:
        return self.client.get_run(self.run_id).info

    def get_url(self, artifact_name: str | None = None) -> str:
        """Return the URL of the run's page in the UI, or of one of its artifacts."""
        subpath = f"/artifacts/{artifact_name}" if artifact_name else ""
        return build_run_url(self.store.uri, self.info.experiment_id, self.run_id, subpath)

    def get_artifact_location(self, artifact_name: str) -> str:
        """Return an artifact's path if it is a local file, or else its URL in the UI."""
        path = decode_location(self.info.artifact_uri) / artifact_name
        return str(path) if path.is_file() else self.get_url(artifact_name)

    @contextmanager
    def finish_on_exit(self) -> Iterator[None]:
        """Mark the run FINISHED after the block, or FAILED or KILLED if the block raises."""
        try:
            yield
        except BaseException as error:
            with suppress(*STORE_ERRORS):
                self.finish(get_error_status(error))
            raise
        self.finish("FINISHED")

    def finish(self, status: str) -> None:
        self.flush()
        self.client.set_terminated(self.run_id, status)
