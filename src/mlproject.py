"""Translate the parameters of an MLproject entry point into a logitlab command, and run it.

    python src/mlproject.py ENTRY_POINT CALLER_DIRECTORY [--NAME VALUE ...]

Python puts this script's directory first on `sys.path`, so a checkout always runs its own code.
"""

import os
import re
import shlex
import sys

from logitlab.cli import USER_ERROR_EXIT_CODE, run

TRAINING_COMMANDS = {"main": ["train"], "sweep": ["train", "-m"], "tune": ["tune"]}
DEFAULT_SWEEP = "model.alpha=0.0001,0.001,0.01,0.1"
# Overrides that may define a sweep: a list of values, a function such as range(), or an experiment.
SWEEP_PATTERN = re.compile(r"[,(]|experiment=")


def build_arguments(entry_point: str, parameters: dict[str, str]) -> list[str]:
    """Return the command line of `entry_point`.

    An empty parameter is unset, and one that MLproject does not declare is a Hydra override.
    """
    if entry_point in TRAINING_COMMANDS:
        return _build_training_arguments(entry_point, dict(parameters))
    return _build_inference_arguments(entry_point, dict(parameters))


def _build_training_arguments(entry_point: str, parameters: dict[str, str]) -> list[str]:
    """Return the command line of `main`, `sweep` or `tune`. Modifies `parameters`."""
    arguments = list(TRAINING_COMMANDS[entry_point])
    if path := parameters.pop("file"):
        arguments.append(path)
    if target := parameters.pop("target"):
        parameters["dataset.target"] = target
    overrides = _collect_overrides(parameters)
    if entry_point == "sweep" and not any(map(SWEEP_PATTERN.search, overrides)):
        arguments.append(DEFAULT_SWEEP)
    return arguments + overrides


def _build_inference_arguments(entry_point: str, parameters: dict[str, str]) -> list[str]:
    """Return the command line of `predict` or `evaluate`. Modifies `parameters`."""
    positionals = [parameters.pop("model"), parameters.pop("model2", ""), parameters.pop("file")]
    arguments = [entry_point, *filter(None, positionals)]
    if output_path := parameters.pop("output"):
        arguments += ["-o", output_path]
    subgroup_columns = parameters.pop("by", "").split(",")
    arguments += [f"--by={column}" for column in subgroup_columns if column]
    return arguments + _collect_overrides(parameters)


def _collect_overrides(parameters: dict[str, str]) -> list[str]:
    """Return the arguments in `parameters["overrides"]`, then each other parameter as KEY=VALUE."""
    other_overrides = [f"{key}={value}" for key, value in parameters.items() if key != "overrides"]
    return shlex.split(parameters["overrides"]) + other_overrides


def main() -> None:
    entry_point, caller_directory, *options = sys.argv[1:]
    os.chdir(caller_directory)  # MLflow starts this process in the project directory
    names = [option.removeprefix("--") for option in options[::2]]
    try:
        parameters = dict(zip(names, options[1::2], strict=True))
        arguments = build_arguments(entry_point, parameters)
    except ValueError as error:
        print(f"error: overrides is split like a shell command line: {error}.", file=sys.stderr)
        sys.exit(USER_ERROR_EXIT_CODE)
    run(arguments)


if __name__ == "__main__":
    main()
