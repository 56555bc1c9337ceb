"""The command-line entry point: parse the arguments, run a command, return its exit code."""

import argparse
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from logitlab.cli import commands
from logitlab.cli.terminal import print_logged_warnings, print_stderr
from logitlab.environment import apply_environment_defaults
from logitlab.errors import ServiceError, UserError, redact_passwords
from logitlab.export.dialects import DEFAULT_DIALECT, DEFAULT_TABLE_NAME, DIALECTS

FAILURE_EXIT_CODE = 1
USER_ERROR_EXIT_CODE = 2
SIGNAL_EXIT_CODE_BASE = 128  # shells add the signal's number to it
BROKEN_PIPE_EXIT_CODE = 141  # 128 + SIGPIPE
# Imports allocate millions of objects that live until exit. At the default thresholds, collecting
# garbage among them takes longer than a small fit.
GC_THRESHOLDS = (200_000, 50, 1000)

COMMAND_SUMMARIES = {
    "train": "train a model with the given config; -m runs a sweep",
    "tune": "select the best model automatically, by cross-validation",
    "inspect": "show a table's inferred column types and data warnings",
    "predict": "predict classes and probabilities for a table",
    "evaluate": "compute metrics and drift on a table, for one model or two",
    "export": "export a model as a directory, a SQL query or an ONNX graph",
    "models": "list registered model versions with their metrics",
    "promote": "make a model version the champion",
    "ui": "start the MLflow UI on this machine",
}
MODEL_HELP = "NAME, NAME/VERSION, a models:/ URI or ./DIRECTORY"
JSON_HELP = "print one JSON object"


def _strip_model_uri_prefix(argument: str) -> str:
    return argument.removeprefix("models:/")


def _escape_dashed_path(argument: str) -> str:
    """Prefix an existing file such as `-a.csv` with `./`. No option has a dot in its name."""
    is_dashed_path = argument.startswith("-") and "." in argument and os.path.exists(argument)  # noqa: PTH110
    return f"./{argument}" if is_dashed_path else argument


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the table to inspect")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="config overrides, as for train"
    )
    parser.add_argument("--json", action="store_true", help=JSON_HELP)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("file", metavar="FILE", help="the input table")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="read options, such as dataset.encoding"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="write to a CSV or Parquet file")
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy an input column to the output",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add each row's reasons: its largest feature contributions",
    )
    parser.add_argument(
        "--reasons", type=int, default=3, metavar="N", help="reasons per row (default: %(default)s)"
    )
    parser.add_argument("--reasons-for", metavar="CLASS", help="give only reasons that favor CLASS")
    parser.add_argument("--strict", action="store_true", help="fail on data or prediction drift")


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitlab evaluate MODEL [MODEL2] FILE [KEY=VALUE ...] [options]"
    parser.add_argument(
        "positionals",
        nargs="+",
        metavar="MODEL [MODEL2] FILE",
        help="as for predict; dataset.target, dataset.weight and split.group name FILE's columns",
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="compute metrics for each subgroup of COLUMN",
    )
    parser.add_argument("-o", "--output", metavar="REPORT.html", help="write the HTML report")
    parser.add_argument("--json", action="store_true", help=JSON_HELP)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("output", metavar="OUT", help="a new directory, NAME.sql or NAME.onnx")
    parser.add_argument(
        "--dialect",
        metavar="NAME",
        help=f"the SQL dialect: {', '.join(DIALECTS)} (default: {DEFAULT_DIALECT})",
    )
    parser.add_argument(
        "--table",
        metavar="NAME",
        help=f"the table that the SQL query reads (default: {DEFAULT_TABLE_NAME})",
    )
    parser.add_argument(
        "--typed",
        action="store_true",
        help="expect numbers and dates in native types, not formatted as in the training table",
    )


def _add_models_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", type=_strip_model_uri_prefix, help="list only this model"
    )


def _add_promote_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", type=_strip_model_uri_prefix, help="a registered model"
    )
    parser.add_argument(
        "version", metavar="VERSION", help="a version number, or auto to resume the promotion rules"
    )


def _add_ui_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=int,
        default=5000,
        choices=range(1, 2**16),
        metavar="PORT",
        help="the port to listen on (default: %(default)s)",
    )


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and each command's parser by name.

    Hydra parses the arguments of `train` and `tune`, so their parsers only list them in the help.
    """
    parser = argparse.ArgumentParser(
        "logitlab",
        description="From a labeled table to a validated, tracked and registered model.",
        epilog="Start with: logitlab tune FILE dataset.target=COLUMN",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    command_parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in COMMAND_SUMMARIES.items()
    }
    _add_inspect_arguments(command_parsers["inspect"])
    _add_predict_arguments(command_parsers["predict"])
    _add_evaluate_arguments(command_parsers["evaluate"])
    _add_export_arguments(command_parsers["export"])
    _add_models_arguments(command_parsers["models"])
    _add_promote_arguments(command_parsers["promote"])
    _add_ui_arguments(command_parsers["ui"])
    return parser, command_parsers


def _dispatch_command(command: str, arguments: list[str]) -> int:
    if command in ("train", "tune"):
        return commands.run_train(arguments, preset="tune" if command == "tune" else None)
    parser, command_parsers = _build_parsers()
    if command not in command_parsers:
        parser.parse_args([command])  # prints the help or a usage error, and exits
    options = command_parsers[command].parse_intermixed_args(arguments)
    run_command = getattr(commands, f"run_{command}")
    return int(run_command(options))


@apply_environment_defaults()
@print_logged_warnings()
def main(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code: 2 for a user error, 1 if a trial or store fails."""
    command, *command_arguments = map(_escape_dashed_path, arguments or ["--help"])
    try:
        return _dispatch_command(command, command_arguments)
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except (UserError, ServiceError) as error:
        print_stderr(f"error: {redact_passwords(str(error))}")
        return USER_ERROR_EXIT_CODE if isinstance(error, UserError) else FAILURE_EXIT_CODE


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `main` as the `logitlab` program, with signal handling, and exit the process."""
    gc.set_threshold(*GC_THRESHOLDS)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    received_signal = signal.SIGINT

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal received_signal
        received_signal = signal.Signals(signal_number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    try:
        exit_code = main(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_stderr("Interrupted.")
        exit_code = SIGNAL_EXIT_CODE_BASE + received_signal
    except BrokenPipeError:  # as when piped into `head`
        exit_code = BROKEN_PIPE_EXIT_CODE
    except Exception:
        print_stderr(redact_passwords(traceback.format_exc()))
        exit_code = FAILURE_EXIT_CODE
    sys.stderr.flush()
    os._exit(exit_code)  # skips interpreter teardown, which takes longer than a small fit
