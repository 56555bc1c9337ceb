"""Select the export format from the suffix of the output path, and write the export."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from logitlab.errors import UserError
from logitlab.export.dialects import DEFAULT_DIALECT, DEFAULT_TABLE_NAME, resolve_dialect_name
from logitlab.export.formula import Formula
from logitlab.export.model_directory import write_model_directory
from logitlab.io.output import open_output_file
from logitlab.tracking.locate import load_model_directory, locate_model, validate_output_path

_FILE_FORMAT_SUFFIXES = (".sql", ".onnx")
# Matches a file extension, but not a version suffix as in `model.v2` or `churn-1.3`.
_FILE_EXTENSION_REGEX = re.compile(r"\.(?!v[0-9])[a-z][a-z0-9_]*")


def export_model(
    reference: str,
    path: str,
    dialect_name: str | None,
    table_name: str | None,
    is_typed: bool,
    notify: Callable[[str], None],
) -> str:
    """Write the model `reference` to `path` atomically, and return a usage hint for the terminal.

    Args:
        reference: A saved model, in any form that `locate_model` accepts.
        path: A file that ends in .sql or .onnx, or else a directory.
        dialect_name: The value of --dialect, if any.
        table_name: The value of --table, if any.
        is_typed: Whether the export will receive numbers and dates in their native types.
        notify: Receives the messages of `locate_model`.
    """
    output_path = Path(path).expanduser()
    suffix = "" if path.endswith(("/", os.sep)) else output_path.suffix.lower()
    is_directory = suffix not in _FILE_FORMAT_SUFFIXES
    if is_directory and _FILE_EXTENSION_REGEX.fullmatch(suffix) and not output_path.is_dir():
        raise UserError(
            f"Unsupported export format {suffix}. The formats are .sql, .onnx and an MLflow "
            f"directory. For a directory of this name, write {path}/."
        )
    if is_directory and is_typed:
        raise UserError("--typed is for SQL and ONNX. A model directory accepts any input type.")
    if suffix != ".sql" and (dialect_name or table_name):
        raise UserError("--dialect and --table are for SQL. Use an output path that ends in .sql.")
    dialect_name = resolve_dialect_name(dialect_name or DEFAULT_DIALECT)
    table_name = table_name or DEFAULT_TABLE_NAME

    with locate_model(reference, notify) as location:
        if is_directory:
            write_model_directory(location, output_path)
            return "Its README.md says how to load and serve it."
        validate_output_path(output_path, None, location.directory)
        model_name = location.reference if location.name else location.directory.resolve().name
        formula = Formula.from_model(load_model_directory(location.directory), model_name, is_typed)

    if suffix == ".sql":
        with _require_extra("sql", "sqlglot"):
            from logitlab.export.sql import build_query
        content = build_query(formula, dialect_name, table_name).encode()
        usage_hint = (
            f"It is one SELECT on the table {table_name}, for {dialect_name}. "
            "Its header comment describes the input columns."
        )
    else:
        with _require_extra("onnx", "onnx"):
            from logitlab.export.onnx_graph import serialize_onnx_model
        content = serialize_onnx_model(formula)
        usage_hint = "Its doc_string describes the input columns."
    with open_output_file(output_path) as file:
        file.write(content)
    return usage_hint


@contextmanager
def _require_extra(extra_name: str, module_name: str) -> Iterator[None]:
    """Convert a failure to import `module_name` to a UserError that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module_name:
            raise
        raise UserError(
            f"This export needs {module_name}. In the checkout: "
            f'uv sync --inexact --extra {extra_name}, or pip install ".[{extra_name}]"'
        ) from error
