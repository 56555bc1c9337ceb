"""Terminal output of `train` and `tune`: progress, the leaderboard and the best model."""

import math
import shlex
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from logitlab.analysis.findings import FindingKind
from logitlab.cli.progress import SweepProgress
from logitlab.cli.terminal import format_table, print_stderr, print_stdout
from logitlab.config.overrides import escape_interpolation
from logitlab.config.schema import Config
from logitlab.explain.importance import FeatureImportance
from logitlab.explain.token_attribution import TOKEN_SEPARATOR
from logitlab.metrics import Predictions
from logitlab.report import tables, training_summary
from logitlab.report.coefficient_table import build_coefficient_table
from logitlab.report.leaderboard import build_leaderboard
from logitlab.report.training_summary import TrainingSummary
from logitlab.runtime.model import Model
from logitlab.training.plan import PreparedTrial, TrialGroup, TrialResult
from logitlab.training.ranking import compute_sort_key, select_ranking_metric

if TYPE_CHECKING:
    from logitlab.workflows.publish import PublishedModel

STEP_METRIC_FORMATS = {"loss": ".6f", "accuracy": ".4f", "val_loss": ".6f", "val_accuracy": ".4f"}
METRIC_PREFIXES = {"training": "", "validation": "val_", "test": "test_", "forward": "forward_"}

# Limits that keep the terminal output short. The report has longer tables.
MAX_LEADERBOARD_ROW_COUNT = 10
MAX_EFFECT_COUNT = 5
MAX_COEFFICIENT_ROW_COUNT = 20
MAX_TOKEN_ROW_COUNT = 10  # one row for each text column and class
MAX_TOKENS_PER_ROW = 5
MAX_STEP_LINE_COUNT = 60  # logged steps are thinned by a power of 10 to about this many lines

STEP_PRINT_INTERVAL_SECONDS = 2  # a slow fit prints a step this often, despite the thinning
PROGRESS_REFRESH_SECONDS = 1  # how often steps refresh the progress, once a trial has finished


class TerminalCallback:
    """A `TrainingCallback` that prints. Leaving its context clears the progress bar.

    Attributes:
        progress: A sweep's progress. It is None for a single trial, which prints its steps.
        best_trial: The best finished trial of the current group.
        pending_line: The line of the latest step, if it has not been printed.
    """

    def __init__(self) -> None:
        self.progress: SweepProgress | None = None
        self.best_trial: TrialResult | None = None
        self.logged_step_count = 0
        self.last_print_time = time.monotonic()
        self.pending_line = ""

    def __enter__(self) -> TerminalCallback:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self.progress:
            self.progress.clear()

    def on_plan(self, trial_groups: Sequence[TrialGroup], sweep_name: str | None) -> None:
        if sweep_name:
            self.progress = SweepProgress(sum(len(group.trials) for group in trial_groups))
        lines = []
        for group in trial_groups:
            lines += training_summary.describe_data(group.data)
        for line in dict.fromkeys(lines):
            print_stderr(line)

    def on_step(self, trial: PreparedTrial, step: int, metrics: dict[str, float]) -> None:
        if not self.progress:
            self._print_step(trial, step, metrics)
        elif not self.best_trial:
            self._update_progress(f"step {step:,}, loss {metrics['loss']:.4f}")
        elif time.monotonic() - self.last_print_time > PROGRESS_REFRESH_SECONDS:
            self._update_progress(self._format_best_metric())

    def on_trial_end(self, trial_result: TrialResult, is_resumed: bool = False) -> None:
        self._flush_pending_line()  # the last step is always printed
        if not trial_result.failure_reason and self._is_new_best(trial_result):
            self.best_trial = trial_result
        if self.progress:
            self.progress.record_trial(is_resumed)
        self._update_progress(self._format_best_metric())

    def on_ranking(
        self,
        trial_group: TrialGroup,
        trial_results: Sequence[TrialResult],
        ranked_results: Sequence[TrialResult],
        compare_url: str,
    ) -> None:
        self.best_trial = None
        table_name = trial_group.data.table.name
        if self.progress:
            self.progress.clear()
            if resumed_count := self.progress.resumed_count:
                print_stderr(f"Resumed: {resumed_count:,} of the trials were already done.")
        for result in trial_results:
            if result.failure_reason:
                print_stderr(f"Failed: {result.trial.name}. {result.failure_reason}")
        if not ranked_results:
            print_stderr(f"No trial on {table_name} finished, so nothing was registered.")
        elif self.progress:
            _print_leaderboard(ranked_results, table_name)
            print_stdout(f"Compare:  {compare_url}")

    def on_publish(self, trial_group: TrialGroup, published_model: PublishedModel) -> None:
        summary = published_model.summary
        if summary.config.show_rows:
            row_predictions = published_model.build_row_predictions()
            _print_row_predictions(row_predictions, summary.model, summary.predictions)
        _print_metrics(summary)
        _print_findings(summary)
        _print_feature_importance(published_model.importance)
        if not summary.alpha and summary.config.optimizer.name == "newton":
            _print_coefficients(published_model)
        _print_top_tokens(published_model.importance)
        print_stdout()
        _print_registration(trial_group, published_model)
        print_stdout(
            f"Predict:  {_format_predict_command(trial_group.config, published_model.reference)}"
        )
        if published_model.report_location:
            print_stdout(f"Report:   {published_model.report_location}")

    def on_finish(self, experiment_name: str, store_location: str, runs_url: str) -> None:
        ui_hint = "" if store_location.startswith("http") else "logitlab ui, then "
        print_stdout(f"Explore:  {ui_hint}{runs_url}")
        print_stdout(f"Stored:   experiment {experiment_name} in {store_location}")

    def _print_step(self, trial: PreparedTrial, step: int, metrics: dict[str, float]) -> None:
        format_specs = _select_step_formats(trial.config, metrics)
        if not self.logged_step_count:
            print_stdout(f"{'step':>8}" + "".join(f"{name:>14}" for name in format_specs))
        fields = [f"{metrics[name]:>14{spec}}" for name, spec in format_specs.items()]
        self.pending_line = f"{step:>8}" + "".join(fields)
        is_on_stride = self.logged_step_count % _compute_print_stride(trial) == 0
        if is_on_stride or time.monotonic() - self.last_print_time > STEP_PRINT_INTERVAL_SECONDS:
            self._flush_pending_line()
        self.logged_step_count += 1

    def _flush_pending_line(self) -> None:
        if self.pending_line:
            print_stdout(self.pending_line)
            self.pending_line = ""
            self.last_print_time = time.monotonic()

    def _is_new_best(self, trial_result: TrialResult) -> bool:
        if self.best_trial is None:
            return True
        return compute_sort_key(trial_result) < compute_sort_key(self.best_trial)

    def _format_best_metric(self) -> str:
        if self.best_trial is None:
            return "none finished"
        metrics = self.best_trial.metrics
        metric_name = select_ranking_metric(self.best_trial.trial.config, metrics)
        return f"best {metric_name} {metrics[metric_name]:.4f}"

    def _update_progress(self, status: str) -> None:
        self.last_print_time = time.monotonic()
        if self.progress:
            self.progress.update(status)


def _select_step_formats(config: Config, metrics: dict[str, float]) -> dict[str, str]:
    """Return the format spec of each metric in a step's line, in column order."""
    format_specs = {}
    if config.searches_path:
        format_specs["alpha"] = ".3g"
    if config.learns_smoothness and config.features.pairs:
        format_specs["pairs"] = ".0f"
    return format_specs | {
        name: format_spec for name, format_spec in STEP_METRIC_FORMATS.items() if name in metrics
    }


def _compute_print_stride(trial: PreparedTrial) -> int:
    """Return the smallest power of 10 that thins the logged steps to `MAX_STEP_LINE_COUNT`."""
    row_count = trial.data.design.training_row_count
    step_count, log_interval = trial.config.optimizer.compute_schedule(row_count)
    exponent = math.ceil(math.log10(step_count / log_interval / MAX_STEP_LINE_COUNT))
    return int(10 ** max(0, exponent))


def _print_leaderboard(ranked_trials: Sequence[TrialResult], table_name: str) -> None:
    table = ranked_trials[0].trial.data.table
    leaderboard = build_leaderboard(ranked_trials, table, MAX_LEADERBOARD_ROW_COUNT)
    trial_count = len(ranked_trials)
    print_stdout(
        f"\nThe best of {trial_count:,} trials on {table_name}. {leaderboard.ranking_note}"
    )
    print_stdout(format_table(leaderboard.header, leaderboard.rows))
    if leaderboard.complexity_summary:
        print_stdout(leaderboard.complexity_summary)


def _print_row_predictions(
    row_results: pd.DataFrame, model: Model, predictions: Predictions
) -> None:
    """Print each row's prediction, with the probability of the positive or the predicted class."""
    frame = row_results.iloc[:, :4]  # row, truth, prediction, correct
    class_probabilities = np.exp(predictions.log_probabilities)
    if len(class_probabilities) == 2:
        column_name = f"p_{model.classes[model.positive_index]}"
        probabilities = class_probabilities[model.positive_index]
    else:
        column_name = "probability"
        probabilities = class_probabilities.max(axis=0)
    frame[column_name] = [f"{probability:.4f}" for probability in probabilities]
    print_stdout("\n" + format_table(list(frame.columns), frame.itertuples(index=False)))


def _print_metrics(summary: TrainingSummary) -> None:
    """Print the model's description, and a row of metrics for each partition."""
    metrics = summary.metrics
    headline_names = training_summary.list_headline_metrics(summary.table)
    metric_names = [
        name
        for name in dict.fromkeys([*headline_names, summary.config.select.metric_name])
        if name in metrics or f"val_{name}" in metrics or f"test_{name}" in metrics
    ]
    rows = []
    for partition, prefix in METRIC_PREFIXES.items():
        if f"{prefix}loss" in metrics:
            keys = [prefix + name for name in metric_names]
            fields = [f"{metrics[key]:.4f}" if key in metrics else "" for key in keys]
            rows.append([partition, *fields])
    titles = [training_summary.format_metric_name(name, summary.table) for name in metric_names]

    print_stdout("\n" + training_summary.describe_model(summary))
    print_stdout(format_table(["", *titles], rows))
    for line in [*summary.forward_lines, *summary.refit_lines]:
        print_stdout(line)
    if summary.partition == "training":
        print_stdout(training_summary.TRAINING_ONLY_CAVEAT)


def _print_findings(summary: TrainingSummary) -> None:
    for finding in summary.findings:
        if finding.kind is not FindingKind.FAILED_TRIALS:  # `on_ranking` has listed them
            print_stderr(str(finding))


def _print_feature_importance(importance: FeatureImportance) -> None:
    importance_table = tables.build_importance_table(importance, MAX_EFFECT_COUNT)
    if importance_table.rows:
        print_stdout("\n" + format_table(*importance_table))


def _print_coefficients(published: PublishedModel) -> None:
    coefficient_table = build_coefficient_table(
        published.coefficients, published.importance, MAX_COEFFICIENT_ROW_COUNT
    )
    print_stdout("\n" + format_table(*coefficient_table))
    for note in published.coefficients.notes:
        print_stdout(note)


def _print_top_tokens(importance: FeatureImportance) -> None:
    rows = [
        [ranking.column, ranking.label, TOKEN_SEPARATOR.join(ranking.tokens[:MAX_TOKENS_PER_ROW])]
        for ranking in importance.top_tokens
        if ranking.tokens
    ]
    if rows:
        header = ["text column", "class", "top tokens"]
        print_stdout("\n" + format_table(header, rows[:MAX_TOKEN_ROW_COUNT]))


def _print_registration(trial_group: TrialGroup, published: PublishedModel) -> None:
    if published.version is None:
        print_stdout(f"Nothing was registered: {trial_group.unregistered_reason}.")
    else:
        print_stdout("\n".join(training_summary.describe_promotion(published.version)))
    if similar_name := published.similar_model_name:
        override = shlex.quote(f"registry.name={escape_interpolation(similar_name)}")
        print_stderr(
            f"The model {similar_name} has the same target and mostly the same columns. "
            f"To compete with its champion, add {override}."
        )


def _format_predict_command(config: Config, model_reference: str) -> str:
    """Return the command that predicts on the training file, with the same read options."""
    path = config.dataset.path or "FILE"
    if path.startswith("-"):
        path = f"./{path}"
    arguments = ["logitlab", "predict", model_reference, path]
    for key in ("encoding", "sheet", "header"):
        value = getattr(config.dataset, key)
        if value is not None:
            arguments.append(f"dataset.{key}={value}")
    return shlex.join(arguments)
