"""Prepare the data of each trial, and group the trials whose metrics are comparable."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import pandas as pd

from logitlab.analysis.findings import Finding, collect_table_findings
from logitlab.config.schema import (
    Config,
    DatasetSettings,
    FitSettings,
    SelectedHyperparameters,
    SplitSettings,
    Trial,
)
from logitlab.data.date_intervals import add_date_intervals
from logitlab.data.dependence import detect_dependence
from logitlab.data.leakage import LeakageScreening, screen_for_leakage
from logitlab.data.option_indicators import add_option_indicators
from logitlab.data.split import Split, split_table
from logitlab.data.table import Table, read_table
from logitlab.design.builder import build_design
from logitlab.design.design import Design
from logitlab.design.integer_categories import convert_integer_categories
from logitlab.design.preprocessing import EncodingOptions
from logitlab.errors import UserError
from logitlab.io.source import get_table_reader
from logitlab.runtime.normalization import find_columns
from logitlab.solver.result import FitResult
from logitlab.training.feature_columns import resolve_feature_columns

MAX_STEP_COUNT = 2**31 - 1  # gradient descent steps in one run: the largest int32
MAX_LOGGED_STEP_COUNT = 100_000  # points in the metric history of one run
# The sections of a dotted key in an override, such as `model.` in `model.alpha=1`.
_KEY_PREFIX_PATTERN = re.compile(r"(?<!\S)[a-z_.]+\.(?=\w+=)")


class InsufficientDataError(UserError):
    """The settings require validation rows, and the table is too small to have any."""


@dataclass(frozen=True)
class PreparedData:
    """A table that is split, screened for leakage and encoded, with the findings about it."""

    table: Table
    split: Split
    design: Design
    encoding: EncodingOptions
    findings: list[Finding]
    suspected_leaks: Collection[str]


@dataclass(frozen=True)
class PreparedTrial:
    """A trial with its data.

    Attributes:
        number: The zero-based index of the trial in the whole sweep.
        selected_hyperparameters: For a refit, what cross-validation selected in the best trial.
    """

    number: int
    name: str
    config: Config
    data: PreparedData
    selected_hyperparameters: SelectedHyperparameters | None = None

    @property
    def run_name(self) -> str:
        """The name with only the last part of each key: MLflow's lists show a dozen characters."""
        return f"#{self.number + 1} {_KEY_PREFIX_PATTERN.sub('', self.name)}"

    @property
    def fit_settings(self) -> FitSettings:
        return self.config.fit_settings.model_copy(update={"recipe": self.selected_hyperparameters})


@dataclass(frozen=True)
class TrialGroup:
    """Trials that are evaluated on the same rows by the same metric.

    The best is registered as `model_name`, unless there is an `unregistered_reason`.
    """

    trials: list[PreparedTrial]
    model_name: str
    unregistered_reason: str | None

    @property
    def config(self) -> Config:
        return self.trials[0].config

    @property
    def data(self) -> PreparedData:
        return self.trials[0].data


@dataclass(frozen=True, eq=False)
class TrialResult:
    """The final metrics of a trial, or the reason that it failed.

    `fit_result` is None if the trial failed, or is dominated and so cannot be selected.
    """

    trial: PreparedTrial
    run_id: str
    metrics: dict[str, float]
    fit_result: FitResult | None = None
    failure_reason: str | None = None
    traceback: str | None = None


class TrialCallback(Protocol):
    """Hooks that receive the progress of trials, in the launching thread."""

    def on_step(self, trial: PreparedTrial, step: int, metrics: dict[str, float]) -> None:
        """Report that `trial` reached a logged `step`."""
        return None

    def on_trial_end(self, trial_result: TrialResult, is_resumed: bool = False) -> None:
        """Report that a trial finished or failed: in an earlier command, if `is_resumed`."""
        return None


class PreparationSettings(NamedTuple):
    """The settings that determine a table's columns and split. Equal settings share the work.

    Attributes:
        numeric_columns: Columns that are never converted to integer-coded categories.
        adds_date_intervals: False without regularization, since an interval is collinear with
            its two dates.
    """

    dataset: DatasetSettings
    split: SplitSettings
    detects_integer_categories: bool
    numeric_columns: tuple[str, ...]
    adds_date_intervals: bool
    min_level_count: int

    @classmethod
    def from_config(cls, config: Config) -> PreparationSettings:
        features = config.features
        numeric_columns = (*dict(features.monotone or ()), *(features.log or ()))
        return cls(
            dataset=config.dataset,
            split=config.split,
            detects_integer_categories=features.codes,
            numeric_columns=numeric_columns if features.codes else (),
            adds_date_intervals=config.model.alpha != 0,
            min_level_count=features.min_level_count,
        )


def plan_trials(trials: Sequence[Trial], frame: pd.DataFrame | None = None) -> list[TrialGroup]:
    """Prepare and group `trials`, on `frame` if it is given. Raise UserError for invalid input."""
    trials_by_key: dict[tuple[object, ...], list[PreparedTrial]] = {}
    for trial in _prepare_trials(trials, frame):
        trials_by_key.setdefault(_build_group_key(trial), []).append(trial)

    groups = list(trials_by_key.values())
    model_names = [_get_model_name(group[0]) for group in groups]
    configs_by_name: dict[str, list[Config]] = {}
    for group, model_name in zip(groups, model_names, strict=True):
        configs_by_name.setdefault(model_name, []).append(group[0].config)

    trial_groups = []
    for group, model_name in zip(groups, model_names, strict=True):
        reason = _find_unregistered_reason(group[0].config, model_name, configs_by_name[model_name])
        trial_groups.append(TrialGroup(group, model_name, reason))
    return trial_groups


def _prepare_trials(trials: Sequence[Trial], frame: pd.DataFrame | None) -> list[PreparedTrial]:
    """Read, split and encode the data of each trial. Each step runs once per distinct input."""
    table_reader = cache(get_table_reader(frame))
    first_designs: dict[PreparationSettings, Design] = {}  # later designs share their dense terms

    @cache
    def get_table(dataset: DatasetSettings, group: str | None, time: str | None) -> Table:
        return read_table(dataset, group, time, table_reader)

    @cache
    def get_screening_and_split(settings: PreparationSettings) -> tuple[LeakageScreening, Split]:
        table = get_table(settings.dataset, settings.split.group or None, settings.split.time)
        return split_and_screen_table(table, settings)

    @cache
    def get_findings(settings: PreparationSettings, encoding: EncodingOptions) -> list[Finding]:
        screening, split = get_screening_and_split(settings)
        return collect_table_findings(screening, split, encoding)

    @cache
    def get_data(settings: PreparationSettings, encoding: EncodingOptions) -> PreparedData:
        screening, split = get_screening_and_split(settings)
        table = screening.table
        linear_encoding = encoding._replace(
            basis="linear", learns_smoothness=False, has_interactions=False
        )
        linear_design = None  # supplies the text blocks of the other encodings
        has_text = any(feature.kind.is_tokenized for feature in table.features)
        if has_text and encoding != linear_encoding:
            linear_design = get_data(settings, linear_encoding).design
        design = build_design(table, split, encoding, first_designs.get(settings), linear_design)
        first_designs.setdefault(settings, design)
        findings = get_findings(settings, linear_encoding)
        return PreparedData(table, split, design, encoding, findings, screening.suspected_leaks)

    prepared_trials = []
    for number, trial in enumerate(trials):
        settings = PreparationSettings.from_config(trial.config)
        screening, _ = get_screening_and_split(settings)
        config = resolve_feature_columns(trial.config, screening.table)
        data = get_data(settings, build_encoding(config, screening.table))
        _check_config_against_data(config, data)
        prepared_trials.append(PreparedTrial(number, trial.name, config, data))
    return prepared_trials


def split_and_screen_table(
    table: Table, settings: PreparationSettings
) -> tuple[LeakageScreening, Split]:
    """Split `table`, add its derived columns, and screen the columns for target leakage."""
    if settings.split.group is not False:
        table = detect_dependence(table)
    split = split_table(table, settings.split)
    if settings.detects_integer_categories:
        numeric_columns = find_columns(settings.numeric_columns, table.columns).values()
        table = convert_integer_categories(table, split, numeric_columns)
    screening = screen_for_leakage(table, split)
    table = add_option_indicators(screening.table, split.non_test_indices, settings.min_level_count)
    if settings.adds_date_intervals:
        table = add_date_intervals(table, split.non_test_indices)
    if table is not screening.table:  # the derived columns need screening too
        screening = screen_for_leakage(table, split)
    return screening, split


def build_encoding(config: Config, table: Table) -> EncodingOptions:
    """Return the encoding options of a trial.

    Without regularization, outliers and duplicate rows are used as they are, so that a published
    fit can be reproduced. Duplicate rows also count when no row is held out.
    """
    features = config.features
    is_regularized = config.model.alpha != 0
    has_held_out_rows = bool(config.split.test or config.split.folds or config.split.validation)
    # `up` refers to the positive class, and a sign to the log odds of class 1.
    up_sign = 1 if table.positive_index else -1
    monotonic_directions = tuple(
        (name, up_sign if direction == "up" else -up_sign)
        for name, direction in features.monotone or ()
    )
    return EncodingOptions(
        basis=features.basis,
        handles_outliers=is_regularized,
        counts_duplicates=not (is_regularized and has_held_out_rows),
        learns_smoothness=config.learns_smoothness,
        has_interactions=bool(features.pairs) and not config.learns_smoothness,
        monotonic_directions=monotonic_directions,
        log_columns=features.log or (),
        reference_levels=features.reference or (),
        min_level_count=features.min_level_count,
    )


def _check_config_against_data(config: Config, data: PreparedData) -> None:
    """Raise UserError for a setting that the table's classes or size do not allow."""
    model = config.model
    class_count = len(data.table.classes)
    if (model.threshold != 0.5 or model.miss_cost) and class_count > 2:
        key = "model.miss_cost" if model.miss_cost else "model.threshold"
        raise UserError(f"{key} needs two classes, and this table has {class_count}.")

    needs_validation = model.alpha == "auto" or isinstance(model.threshold, str)
    if needs_validation and not data.split.has_validation:
        raise InsufficientDataError(
            "The table is too small to validate on, so nothing can be tuned. "
            "Use `logitlab train` with numbers for model.alpha and model.threshold."
        )

    step_count, log_interval = config.optimizer.compute_schedule(data.design.training_row_count)
    is_too_long = step_count > MAX_STEP_COUNT or step_count / log_interval > MAX_LOGGED_STEP_COUNT
    if config.optimizer.name != "newton" and is_too_long:
        raise UserError(
            f"{step_count:,} steps, logged every {log_interval:,}, is past the limit of 2 billion "
            f"steps or {MAX_LOGGED_STEP_COUNT:,} logged points. Take fewer steps or raise "
            "optimizer.log_every."
        )


def _build_group_key(trial: PreparedTrial) -> tuple[object, ...]:
    """Return a key that is equal for trials that compete with each other."""
    config = trial.config
    table = trial.data.table
    return (
        _get_model_name(trial),
        config.split,
        config.select,
        config.dataset.path,
        config.dataset.sheet,
        table.target,
        table.positive_index,
        *table.roles.items(),
    )


def _get_model_name(trial: PreparedTrial) -> str:
    """Return `registry.name`, or the name of a built-in dataset, or `<file stem>-<target>`."""
    config = trial.config
    if config.registry.name:
        return config.registry.name
    if config.dataset.name != "file":
        return config.dataset.name
    return re.sub(r"[/:@?#%\\]", "_", f"{config.dataset.display_name}-{trial.data.table.target}")


def _find_unregistered_reason(
    config: Config, model_name: str, group_configs: Sequence[Config]
) -> str | None:
    """Return why the group with `config` registers no model, or None if it registers one.

    `group_configs` has the config of every group whose model is called `model_name`.
    """
    if not config.registry.enabled:
        return "registry.enabled is false"
    if len(group_configs) == 1:
        return None
    if any(group_config.split != config.split for group_config in group_configs):
        return "the sweep varies split.*, and metrics on different rows cannot be compared"
    return f"trials on different data or with different metrics share the name {model_name!r}"
