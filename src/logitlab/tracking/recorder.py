"""Record a training command as MLflow runs: one per trial, under a parent run in a sweep."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Run

from logitlab.tracking import links, resume
from logitlab.tracking.runs import (
    DESCRIPTION_TAG,
    MAX_RUN_NAME_LENGTH,
    MAX_TAG_LENGTH,
    PARENT_RUN_TAG,
    BufferedRun,
    DatasetInfo,
    acquire_launcher_run_id,
    build_default_tags,
    get_error_status,
    get_package_version,
    get_parent_run_tags,
)
from logitlab.tracking.store import STORE_ERRORS, Store, open_store, translate_store_errors

TRIAL_TAG = "logitlab.trial"
BEST_MODEL_TAG = "logitlab.winner"
DIVERGED_TAG = "logitlab.diverged"
SAVED_FIT_TAG = "logitlab.contender"
FINDING_TAG_PREFIX = "logitlab.finding"
POSITIVE_CLASS_TAG = "logitlab.positive"
BEST_RUN_NAME_PREFIX = "winner: "

FIT_FILE = "fit.npz"
TRACEBACK_FILE = "traceback.txt"

MAX_COMPARED_RUN_COUNT = 20  # per comparison link: about as many as that page can display


@dataclass(frozen=True)
class CommandSpec:
    """A training command, as it is recorded.

    Attributes:
        run_name: The name of the root run, which also gets `params` and `datasets`.
        trial_keys: A string that identifies each trial. A later command with the same keys
            resumes this one if it was interrupted.
        has_single_best_model: Whether all trials compete for one best model.
    """

    experiment_name: str
    run_name: str
    params: dict[str, str]
    datasets: list[DatasetInfo]
    trial_keys: list[str]
    is_sweep: bool
    has_single_best_model: bool


class BestRunSummary(NamedTuple):
    """What the UI displays about the best trial.

    Attributes:
        run_ids: The runs of the competing trials, best first.
        run_name: The name of the best trial's run, without BEST_RUN_NAME_PREFIX.
        settings_markdown: The best trial's settings, for the description of the parent run.
        description: The description of the best trial's run, in Markdown.
        has_report: Whether to link to the run's report.
    """

    run_ids: list[str]
    run_name: str
    settings_markdown: str
    description: str
    has_report: bool


class CompletedRun(NamedTuple):
    """A trial that finished or failed permanently in a previous attempt of the command.

    If `has_saved_fit` is true, FIT_FILE is among the run's artifacts.
    """

    run_id: str
    metrics: dict[str, float]
    failure_message: str | None
    has_saved_fit: bool


@contextmanager
def record_command(command: CommandSpec) -> Iterator[Recorder]:
    """Yield a started recorder. If the block raises, mark its active runs FAILED or KILLED."""
    advice = " Finished trials are kept: run the same command again to resume."
    with translate_store_errors(advice if command.is_sweep else ""):
        recorder = Recorder(open_store(writable=True, create=True), command)
        try:
            recorder.start_root_run()
            yield recorder
        except BaseException as error:
            # After a server error, another request would wait for a second timeout.
            is_server_error = not recorder.store.database_path and isinstance(error, STORE_ERRORS)
            if not is_server_error:
                with suppress(*STORE_ERRORS):
                    recorder.finish_active_runs(get_error_status(error))
            raise
        finally:
            with suppress(OSError):
                recorder.lease.release(remove_lock_file=not recorder.active_runs)


class Recorder:
    """Creates, updates and finishes the runs of one command.

    Attributes:
        root_run: The parent run of a sweep, or the run of a single trial. Under `mlflow run` it
            is the launcher's run. Until `close`, it has the tags by which a later attempt of the
            same command finds it.
        active_runs: The runs that are not yet finished, by run id, in the order of their start.
        completed_runs: The trials that a previous attempt completed, by trial number.
        best_run_sections: A Markdown section per best trial, for the root run's description.
    """

    root_run: BufferedRun

    def __init__(self, store: Store, command: CommandSpec) -> None:
        self.store = store
        self.client = store.client
        self.command = command
        self.launcher_run_id = acquire_launcher_run_id()
        if self.launcher_run_id:
            self.experiment_id = self.client.get_run(self.launcher_run_id).info.experiment_id
        else:
            self.experiment_id = store.get_or_create_experiment(command.experiment_name)
        self.experiment_name = self.client.get_experiment(self.experiment_id).name
        self.active_runs: dict[str, BufferedRun] = {}
        self.completed_runs: dict[int, CompletedRun] = {}
        self.default_tags = build_default_tags()
        self.best_run_sections: list[str] = []
        self.lease = resume.RunLease(store)
        self.last_heartbeat_time = time.monotonic()

    def start_root_run(self) -> None:
        """Create or reopen the root run, and resume an abandoned attempt of the same command."""
        command = self.command
        command_key = resume.compute_command_key(
            command.trial_keys, command.is_sweep, get_package_version()
        )
        tags = self.lease.build_tags(command_key) | get_parent_run_tags()
        with self.store.create_lock():
            abandoned_run = resume.find_abandoned_run(self.store, self.experiment_id, command_key)
            if self.launcher_run_id:
                self._reopen_root_run(self.launcher_run_id, tags)
            elif abandoned_run and command.is_sweep:
                self._reopen_root_run(abandoned_run.info.run_id, tags)
            else:
                self.root_run = self._create_run(command.run_name, command.params, tags)
            if abandoned_run:
                self._resume_from_run(abandoned_run)
        dataset_inputs = [dataset.as_dataset_input() for dataset in command.datasets]
        self.client.log_inputs(self.root_run.run_id, dataset_inputs)

    def _reopen_root_run(self, run_id: str, tags: dict[str, str]) -> None:
        """Make the existing run `run_id` the root run."""
        self.client.update_run(run_id, "RUNNING", self.command.run_name[:MAX_RUN_NAME_LENGTH])
        # MLflow's params are immutable, and the launcher has already logged shell-quoted values.
        logged_params = self.client.get_run(run_id).data.params
        new_params = {
            key: value for key, value in self.command.params.items() if key not in logged_params
        }
        self.root_run = self._add_active_run(run_id, new_params)
        for key, value in tags.items():
            self.root_run.set_tag(key, value)
        self.root_run.flush()

    def _resume_from_run(self, abandoned_run: Run) -> None:
        """Adopt the completed trials of `abandoned_run`, and mark its unfinished runs KILLED."""
        abandoned_run_id = abandoned_run.info.run_id
        has_new_root = abandoned_run_id != self.root_run.run_id
        child_filter = f"tags.`{PARENT_RUN_TAG}` = '{abandoned_run_id}'"
        # Read every page first, since reparenting a run removes it from the search results.
        child_runs = list(resume.search_runs(self.store, self.experiment_id, child_filter))
        for child_run in child_runs:
            run_id = child_run.info.run_id
            tags = child_run.data.tags
            if child_run.info.status == "RUNNING":
                self.client.set_terminated(run_id, "KILLED")
            elif child_run.info.status == "FINISHED" or DIVERGED_TAG in tags:
                self.completed_runs[int(tags[TRIAL_TAG])] = CompletedRun(
                    run_id,
                    child_run.data.metrics,
                    failure_message=tags.get(DIVERGED_TAG),
                    has_saved_fit=SAVED_FIT_TAG in tags,
                )
                if has_new_root:
                    self.client.set_tag(run_id, PARENT_RUN_TAG, self.root_run.run_id)
        if has_new_root:
            if abandoned_run.info.status == "RUNNING":
                self.client.set_terminated(abandoned_run_id, "KILLED")
            self.client.delete_tag(abandoned_run_id, resume.COMMAND_KEY_TAG)

    def start_trial(
        self,
        trial_number: int,
        run_name: str,
        params: dict[str, str],
        dataset: DatasetInfo,
        positive_class: str | None,
    ) -> BufferedRun:
        """Return a trial's run: a new child run in a sweep, or else the root run.

        `positive_class` is None unless the target has two classes.
        """
        run = self.root_run
        if self.command.is_sweep:
            tags = {PARENT_RUN_TAG: self.root_run.run_id, TRIAL_TAG: str(trial_number)}
            run = self._create_run(run_name, params, tags)
            self.client.log_inputs(run.run_id, [dataset.as_dataset_input()])
        if positive_class is not None:
            run.set_tag(POSITIVE_CLASS_TAG, positive_class)
        return run

    def _create_run(self, name: str, params: dict[str, str], tags: dict[str, str]) -> BufferedRun:
        stored_run = self.client.create_run(
            self.experiment_id, tags=self.default_tags | tags, run_name=name[:MAX_RUN_NAME_LENGTH]
        )
        return self._add_active_run(stored_run.info.run_id, params)

    def _add_active_run(self, run_id: str, params: dict[str, str]) -> BufferedRun:
        self.active_runs[run_id] = BufferedRun(self.store, run_id, params)
        return self.active_runs[run_id]

    def finish_trial(self, run: BufferedRun, save_fit: Callable[[Path], None] | None) -> None:
        """Mark a trial's child run FINISHED. The root run stays active until `close`.

        `save_fit` writes the fit to a path. Pass it for a trial that can still be the best, so
        that a resumed sweep does not repeat the trial.
        """
        if run is self.root_run:
            return
        if save_fit:
            with run.collect_artifacts() as directory:
                save_fit(directory / FIT_FILE)
            run.set_tag(SAVED_FIT_TAG, "true")
        self._finish_run(run, "FINISHED")

    def fail_trial(
        self, run: BufferedRun, reason: str, is_permanent: bool, traceback: str | None
    ) -> None:
        """Record a trial's failure. A resumed sweep retries the trial unless `is_permanent`."""
        if traceback:
            with run.collect_artifacts() as directory:
                (directory / TRACEBACK_FILE).write_text(traceback, encoding="utf-8")
        run.set_tag(DESCRIPTION_TAG, reason)
        if is_permanent:
            run.set_tag(DIVERGED_TAG, reason)
        if run is not self.root_run:
            self._finish_run(run, "FAILED")

    def mark_best_run(
        self, summary: BestRunSummary, findings: dict[str, str], metrics: dict[str, float]
    ) -> tuple[BufferedRun, str]:
        """Tag and describe the best trial's run. In a sweep, also link to it from the parent run.

        Args:
            summary: The run's ids, name and descriptions.
            findings: Each finding's message by its key. They become tags.
            metrics: The metrics that the parent run repeats if it has a single best model.

        Returns:
            The best trial's run, and its description as stored.
        """
        run_id = summary.run_ids[0]
        run = self.active_runs.get(run_id) or BufferedRun(self.store, run_id)
        report_urls = {"Report": run.get_url(links.REPORT_FILE)} if summary.has_report else {}
        description = _append_to_first_paragraph(
            summary.description, links.format_markdown_links(report_urls)
        )
        run.set_tag(DESCRIPTION_TAG, description)
        run.set_tag(BEST_MODEL_TAG, "true")
        for key, message in findings.items():
            run.set_tag(f"{FINDING_TAG_PREFIX}.{key}", message)

        if self.command.is_sweep:
            run_name = BEST_RUN_NAME_PREFIX + summary.run_name
            self.client.update_run(run_id, name=run_name[:MAX_RUN_NAME_LENGTH])
            urls_by_title = {
                "Best trial": run.get_url(),
                **report_urls,
                "Compare": self.get_compare_url(summary.run_ids),
            }
            self._update_parent_run(summary, urls_by_title, metrics)
        return run, description[:MAX_TAG_LENGTH]

    def _update_parent_run(
        self, summary: BestRunSummary, urls_by_title: dict[str, str], metrics: dict[str, float]
    ) -> None:
        """Add a best trial's links and settings to the description of the sweep's parent run."""
        link_line = links.format_markdown_links(urls_by_title)
        self.best_run_sections.append(f"{link_line}\n\n{summary.settings_markdown}")
        sections = list(self.best_run_sections)
        if self.command.has_single_best_model:
            sections.append(summary.description)
            self.root_run.log_metrics(metrics, 0)
        self.root_run.set_tag(DESCRIPTION_TAG, "\n\n".join(sections))

    def flush_if_due(self) -> None:
        """Update the heartbeat and flush each active run, if their intervals have elapsed."""
        if time.monotonic() - self.last_heartbeat_time > resume.HEARTBEAT_INTERVAL_SECONDS:
            self.root_run.set_tag(resume.HEARTBEAT_TAG, str(int(time.time())))
            self.last_heartbeat_time = time.monotonic()
        for run in self.active_runs.values():
            run.flush(only_if_due=True)

    def _finish_run(self, run: BufferedRun, status: str) -> None:
        run.finish(status)
        del self.active_runs[run.run_id]

    def finish_active_runs(self, status: str) -> None:
        """Finish all active runs with `status`, the root run last."""
        for run in reversed(list(self.active_runs.values())):
            self._finish_run(run, status)

    def close(self, succeeded: bool) -> None:
        """Finish all active runs, and delete the tags that make the command resumable."""
        self.finish_active_runs("FINISHED" if succeeded else "FAILED")
        for key in (resume.COMMAND_KEY_TAG, resume.OWNER_TAG, resume.HEARTBEAT_TAG):
            self.client.delete_tag(self.root_run.run_id, key)

    def get_runs_url(self) -> str:
        return links.build_runs_url(self.store.uri, self.experiment_id)

    def get_compare_url(self, run_ids: Sequence[str]) -> str:
        return links.build_compare_url(
            self.store.uri, self.experiment_id, run_ids[:MAX_COMPARED_RUN_COUNT]
        )


def _append_to_first_paragraph(markdown: str, suffix: str) -> str:
    first_paragraph, separator, remainder = markdown.partition("\n\n")
    return f"{first_paragraph} {suffix}".strip() + separator + remainder
