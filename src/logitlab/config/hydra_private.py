"""The only module that uses Hydra's private API, which any Hydra release may change."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.core.global_hydra import GlobalHydra


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for Hydra's command-line flags.

    Since Python 3.14, argparse validates each help text as it is added. One of Hydra's is not a
    string, so the validation is disabled meanwhile.
    """
    parser_class: Any = argparse.ArgumentParser
    original_check_help = parser_class._check_help
    parser_class._check_help = lambda *_: None
    try:
        return get_args_parser()
    finally:
        parser_class._check_help = original_check_help


def build_default_flags(overrides: Sequence[str]) -> argparse.Namespace:
    """Return the result of parsing `overrides` without any flag, but without building a parser."""
    switches = "help", "hydra_help", "resolve", "run", "multirun", "shell_completion"
    options = "cfg", "package", "config_path", "config_name", "config_dir", "info"
    defaults = dict.fromkeys(switches, False) | dict.fromkeys(options, None)
    return argparse.Namespace(overrides=list(overrides), experimental_rerun=None, **defaults)


def run_app(
    task: Callable[..., None],
    config_directory: Path,
    flags: argparse.Namespace,
    parser: argparse.ArgumentParser | None,
) -> None:
    """Run `task` as `hydra.main` would, but on `flags`, and raise errors instead of exiting.

    `parser` is only needed for --help. The caller may itself be a Hydra app, so its global Hydra
    instance is saved and restored.
    """
    version.setbase("1.3")
    global_hydra = GlobalHydra.instance()
    caller_hydra = global_hydra.hydra
    caller_full_error = os.environ.get("HYDRA_FULL_ERROR")
    global_hydra.hydra = None
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        _run_hydra(flags, parser, task, str(config_directory), "config")  # type: ignore[arg-type]
    finally:
        global_hydra.hydra = caller_hydra
        if caller_full_error is None:
            os.environ.pop("HYDRA_FULL_ERROR", None)
        else:
            os.environ["HYDRA_FULL_ERROR"] = caller_full_error
