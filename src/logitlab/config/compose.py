"""Compose a command line or an API call into validated trials, with Hydra. Nothing is trained."""

import argparse
import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logitlab.config import hydra_private
from logitlab.config.overrides import IMPLIED_OVERRIDES, build_overrides, format_override_value
from logitlab.config.schema import RESOURCE_DIRECTORY, Config, TrainingRequest, Trial
from logitlab.config.validation import CONFIG_KEYS, make_unknown_key_error, validate_section
from logitlab.errors import UserError, format_list, format_suggestion

CONFIG_DIRECTORY = RESOURCE_DIRECTORY / "conf"
CONFIG_GROUPS = ("dataset", "model", "optimizer", "experiment")

SWEEPER_CONFIG = {"_target_": "hydra_plugins.logitlab_sweeper.LogitlabSweeper", "params": None}
ConfigStore.instance().store(group="hydra/sweeper", name="logitlab", node=SWEEPER_CONFIG)
OmegaConf.register_new_resolver(
    "bundled", lambda name: str(RESOURCE_DIRECTORY / "data" / name), replace=True
)
# Unlike oc.env, this treats an empty environment variable as unset.
OmegaConf.register_new_resolver(
    "env_or", lambda name, default: os.environ.get(name) or default, replace=True
)

_HYDRA_LOCK = threading.Lock()  # Hydra's state is global

_UNSUPPORTED_PLUGIN_PATTERN = re.compile(
    r"\+*hydra/launcher=(?!basic$)|\+*hydra/sweeper=(?!basic$|logitlab$)"
)
# Overrides that locate a trial's data and results, and are no hyperparameters. A trial's name omits
# them unless they are swept.
_LOCATION_OVERRIDE_PREFIXES = (
    "hydra",
    "sweep.",
    "report=",
    "registry.",
    "tracking.",
    "dataset=",
    "dataset.path=",
    "dataset.target=",
)


def compose_command_line(arguments: Sequence[str], preset: str | None = None) -> TrainingRequest:
    """Return the trials of a command line, on top of the experiment config `preset`, if any.

    For --help, --cfg and --info, Hydra prints its output and SystemExit is raised.
    """
    parser = hydra_private.build_parser()
    parser.prog = "logitlab train"
    flags = parser.parse_intermixed_args(arguments)
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Repeat the command instead.")
    flags.overrides = build_overrides(flags.overrides, flags.multirun)
    return _compose_request(flags, parser, preset)


def compose_api_call(
    path: str | None, target: object, settings: Mapping[str, Any], preset: str | None
) -> TrainingRequest:
    """Return the trials of a call from Python.

    Args:
        path: The data file, or None for a DataFrame.
        target: The name of the target column.
        settings: Values by dotted key, as `flatten_settings` returns them.
        preset: The name of an experiment config, such as "tune".
    """
    settings = {**settings, "dataset.path": path or "table", "dataset.target": str(target)}
    arguments = ["dataset=file"]
    for key, value in settings.items():
        formatted_value = value if key in CONFIG_GROUPS else format_override_value(value)
        arguments.append(f"{key}={formatted_value}")
    overrides = build_overrides(arguments, is_sweep=False, is_literal=True)
    with _HYDRA_LOCK:
        return _compose_request(hydra_private.build_default_flags(overrides), None, preset)


def flatten_settings(settings: Mapping[Any, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` by dotted key.

    Only config sections are flattened: a setting such as dataset.types keeps its mapping.
    """
    if settings is None:
        return {}
    if not isinstance(settings, Mapping):
        raise UserError(f"settings must be a dict or a DictConfig, not {type(settings).__name__}.")
    flat_settings: dict[str, Any] = {}
    try:
        for name in settings:
            if name == "hydra":
                continue
            key = f"{prefix}{name}"
            value = _to_container(settings[name])
            is_section = any(config_key.startswith(f"{key}.") for config_key in CONFIG_KEYS)
            if is_section and isinstance(value, Mapping):
                flat_settings |= flatten_settings(value, f"{key}.")
            else:
                flat_settings[key] = value
    except OmegaConfBaseException as error:
        raise _translate_hydra_error(error) from error
    return flat_settings


@dataclass
class _TrialCollector:
    """Accumulates the trials with which Hydra calls the task function `add_trial`.

    Attributes:
        user_config_directory: The value of --config-dir.
        trial_overrides: The overrides of each of `configs`.
        first_grid: The hydra.sweeper.params of the first trial of a sweep.
    """

    user_config_directory: str | None
    configs: list[Config] = field(default_factory=list)
    trial_overrides: list[list[str]] = field(default_factory=list)
    is_sweep: bool = False
    first_grid: dict[str, Any] | None = None

    def add_trial(self, config: DictConfig, overrides: list[str] | None = None) -> None:
        """Validate and store `config`. Only `LogitlabSweeper` passes `overrides`."""
        hydra_config: Any
        if overrides is None:  # a single run, or a job of Hydra's basic sweeper
            hydra_config = HydraConfig.get()
            overrides = list(hydra_config.overrides.task)
            self.is_sweep = hydra_config.mode.name == "MULTIRUN"
        else:
            hydra_config = config.hydra
            self.is_sweep = True
        if not self.configs:
            _check_hydra_config(hydra_config, self.user_config_directory)
        values = {key: _to_container(config[key]) for key in config if key != "hydra"}
        if self.is_sweep:
            grid = _to_container(hydra_config.sweeper.get("params")) or {}
            if self.first_grid is None:
                self.first_grid = grid
            _check_grid(grid, self.first_grid, overrides)
        self.configs.append(validate_section(Config, values))
        self.trial_overrides.append(overrides)


def _compose_request(
    flags: argparse.Namespace, parser: argparse.ArgumentParser | None, preset: str | None
) -> TrainingRequest:
    """Run Hydra on `flags`, whose `overrides` are already in Hydra's grammar."""
    if preset:
        if any(re.match(r"\+*experiment=", override) for override in flags.overrides):
            raise UserError(f"{preset} is a preset itself. Use `logitlab train experiment=...`.")
        flags.overrides.insert(0, f"experiment={preset}")
    if any(map(_UNSUPPORTED_PLUGIN_PATTERN.match, flags.overrides)):
        raise _make_unsupported_plugin_error()

    collector = _TrialCollector(flags.config_dir)
    try:
        hydra_private.run_app(collector.add_trial, CONFIG_DIRECTORY, flags, parser)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _translate_hydra_error(error) from error
    if not collector.configs:
        if flags.cfg or flags.info or flags.shell_completion:
            raise SystemExit(0)
        raise _make_unsupported_plugin_error()
    return _build_request(collector, preset)


def _to_container(node: Any) -> Any:
    """Resolve an OmegaConf `node` to dicts and lists. Return any other value unchanged."""
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    return node


def _get_override_key(override: str) -> str:
    return override.partition("=")[0]


def _make_unsupported_plugin_error() -> UserError:
    return UserError(
        "logitlab runs a sweep itself, so that it has one parent run and one best trial. Instead "
        "of another launcher or sweeper, use sweep.workers=N, sweep.cluster=tcp://HOST:8786 or "
        "sweep.trials=N."
    )


def _check_hydra_config(hydra_config: Any, user_config_directory: str | None) -> None:
    """Reject another launcher, and a user's config file that a built-in one silently shadows."""
    choices = hydra_config.runtime.choices
    if choices["hydra/launcher"] != "basic":
        raise _make_unsupported_plugin_error()
    if not user_config_directory:
        return
    option_names = [f"{group}/{option}" for group, option in choices.items()]
    for config_name in hydra_config.job.config_name, *option_names:
        file_name = config_name.removesuffix(".yaml") + ".yaml"
        user_path = Path(hydra_config.runtime.cwd, user_config_directory, file_name)
        builtin_path = CONFIG_DIRECTORY / file_name
        if user_path.exists() and builtin_path.exists() and not user_path.samefile(builtin_path):
            raise UserError(
                f"{user_path} is shadowed by a built-in config of the same name. Rename it."
            )


def _check_grid(grid: dict[str, Any], first_grid: dict[str, Any], overrides: list[str]) -> None:
    """Raise UserError if Hydra did not expand a trial's `grid` into its `overrides`.

    Hydra reads hydra.sweeper.params before it selects among swept configs, so it misses theirs.
    """
    overridden_keys = {_get_override_key(override).lstrip("+~") for override in overrides}
    grid_keys = {key.lstrip("+~") for key in grid}
    if grid != first_grid or not grid_keys <= overridden_keys:
        raise UserError(
            "A config that this sweep varies, such as an experiment, has its own grid in "
            "hydra.sweeper.params, which Hydra would ignore. Run each in a separate command."
        )


def _translate_hydra_error(error: Exception) -> UserError:
    """Return a short UserError for an error from Hydra, OmegaConf or YAML."""
    message = str(error).strip() or str(error.__cause__)
    if match := re.match(r"Could not override '([^']+)'", message):
        return make_unknown_key_error(match[1])
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = format_suggestion(name, error.options)
        return UserError(
            f"There is no {group} {name!r}.{hint} Choose from: {format_list(error.options)}."
        )
    if isinstance(error, OverrideParseException):
        first_line = message.splitlines()[0]
        return UserError(f"{error.override!r} cannot be parsed as KEY=VALUE: {first_line}")
    if match := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", message):
        return UserError(f"{match[1]} has several values. Add -m to sweep over them.")
    summary, *_ = re.split(r"\n\s*(?:Config search path|Search path|full_key)", message)
    return UserError(summary.strip())


def _build_request(collector: _TrialCollector, preset: str | None) -> TrainingRequest:
    """Name each trial by its swept overrides, or else by its dataset and the shared overrides."""
    first_overrides, *other_overrides = collector.trial_overrides
    shared_overrides = set(first_overrides).intersection(*other_overrides)
    shared_labels = _format_overrides(
        override
        for override in first_overrides
        if override in shared_overrides and not override.startswith(_LOCATION_OVERRIDE_PREFIXES)
    )
    shared_labels = [label for label in shared_labels if label != f"experiment={preset}"]
    dataset_names = " ".join(
        dict.fromkeys(config.dataset.display_name for config in collector.configs)
    )

    trials = []
    swept_keys: dict[str, None] = {}  # an ordered set
    for config, overrides in zip(collector.configs, collector.trial_overrides, strict=True):
        swept_overrides = [override for override in overrides if override not in shared_overrides]
        swept_keys |= dict.fromkeys(map(_get_override_key, swept_overrides))
        labels = _format_overrides(swept_overrides) or [dataset_names, *shared_labels]
        trials.append(Trial(" ".join(labels), config))

    if not collector.is_sweep:
        return TrainingRequest(trials, sweep_name=None)
    if preset:
        return TrainingRequest(trials, f"{preset} {dataset_names}")
    return TrainingRequest(trials, f"sweep {dataset_names}: {', '.join(swept_keys) or 'one trial'}")


def _format_overrides(overrides: Iterable[str]) -> list[str]:
    """Format `overrides` for a trial's name: without quotes, and without the implied ones."""
    implied_overrides = IMPLIED_OVERRIDES.values()
    return [
        override.replace("'", "") for override in overrides if override not in implied_overrides
    ]
