"""Parse the requests of MLflow's scoring server without type inference.

MLflow lets pandas infer the types of a request's values, which turns the category NA into a null
and 8.500 into 8.5. It has no setting or hook to disable that, so a saved model wraps its two
request parsers.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd

PARSER_NAMES = ("parse_csv_input", "infer_and_parse_data")
_JSON_FORMATS = ("dataframe_split", "dataframe_records", "instances", "inputs")
_MAX_EXACT_FLOAT64_INTEGER = 2**53


def parse_json_request(request: dict[str, Any]) -> pd.DataFrame | None:
    """Return the rows of a JSON `request` with object dtype, so that no value is converted.

    Return None unless the request has exactly one key, and that is one of `_JSON_FORMATS`.
    """
    if len(request) != 1:
        return None
    [(format_name, body)] = request.items()
    if format_name not in _JSON_FORMATS:
        return None
    if format_name == "dataframe_split":
        _check_field_counts(body["data"], len(body["columns"]))
        rows = pd.DataFrame(body["data"], body.get("index"), body["columns"], dtype=object)
    else:
        is_single_record = isinstance(body, dict) and not any(
            isinstance(value, list) for value in body.values()
        )
        rows = pd.DataFrame([body] if is_single_record else body, dtype=object)
    return _convert_large_integers(rows)


def _convert_large_integers(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert to strings the integers that pandas would round to floats in a column with a null."""
    is_large = [
        type(value) is int and abs(value) > _MAX_EXACT_FLOAT64_INTEGER
        for value in rows.to_numpy().flat
    ]
    if not any(is_large):
        return rows
    return rows.mask(np.reshape(is_large, rows.shape), rows.astype(str))


def parse_csv_request(source: Any) -> pd.DataFrame:
    """Return the rows of `source`, a CSV path or text stream, with every field as a string."""
    text = source.read() if hasattr(source, "read") else Path(source).read_text(encoding="utf-8")
    try:
        table = pd.read_csv(io.StringIO(text), header=None, dtype=str, na_filter=False)
        # pandas pads a short row, so an empty last field may hide a missing one.
        if (table.iloc[:, -1] == "").any():
            reader = csv.reader(io.StringIO(text.removeprefix("\ufeff"), newline=""))
            non_blank_records = [row for row in reader if len(row) > 1 or "".join(row).strip()]
            _header, *data_records = non_blank_records
            _check_field_counts(data_records, table.shape[1])
    except (ValueError, csv.Error) as error:
        raise mlflow.MlflowException.invalid_parameter_value(str(error).strip()) from error
    column_names = list(table.iloc[0])
    return table.iloc[1:].set_axis(column_names, axis=1).reset_index(drop=True)


def _check_field_counts(rows: Sequence[Any], expected_count: int) -> None:
    for row_number, row in enumerate(rows, 1):
        if isinstance(row, list) and len(row) != expected_count:
            raise mlflow.MlflowException.invalid_parameter_value(
                f"Data row {row_number} has {len(row)} fields, "
                f"but there are {expected_count} columns."
            )


def _has_matching_schema(arguments: Iterable[Any], input_names: list[str]) -> bool:
    """Return whether one of `arguments` is an MLflow schema that requires exactly `input_names`."""
    schemas = (argument for argument in arguments if isinstance(argument, mlflow.types.Schema))
    return any(schema.required_input_names() == input_names for schema in schemas)


def _has_input_columns(data: Any, input_names: list[str]) -> bool:
    return isinstance(data, pd.DataFrame) and set(input_names) <= set(data.columns)


def wrap_request_parsers(server: Any, input_names: list[str]) -> None:
    """Patch MLflow's `server` module to parse requests without type inference.

    The patch applies only to models whose schema requires exactly `input_names`, and is installed
    once for each such schema.
    """
    parse_csv, parse_json = (getattr(server, name) for name in PARSER_NAMES)
    wrapped_schemas = getattr(parse_csv, "logitlab_schemas", [])
    if input_names in wrapped_schemas:
        return

    @wraps(parse_csv)
    def parse_raw_csv(*args: Any, **kwargs: Any) -> Any:
        source, *other_arguments = *args, *kwargs.values()
        if _has_matching_schema(other_arguments, input_names):
            return parse_csv_request(source)
        return parse_csv(*args, **kwargs)

    @wraps(parse_json)
    def parse_raw_json(*args: Any, **kwargs: Any) -> Any:
        request, *other_arguments = *args, *kwargs.values()
        # A malformed request falls through to MLflow's parser, which reports the error.
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if _has_matching_schema(other_arguments, input_names):
                rows = parse_json_request(request)
                if _has_input_columns(rows, input_names):
                    return rows
        return parse_json(*args, **kwargs)

    vars(parse_raw_csv)["logitlab_schemas"] = [*wrapped_schemas, input_names]
    server.parse_csv_input = parse_raw_csv
    server.infer_and_parse_data = parse_raw_json
    _wrap_schema_enforcement(input_names)


def _wrap_schema_enforcement(input_names: list[str]) -> None:
    """Skip MLflow's schema enforcement for frames that have all of `input_names`.

    This is only an optimization. The schema accepts any type, and yet checking each value against
    it dominates the time of a wide request.
    """
    enforce_schema = getattr(mlflow.pyfunc, "_enforce_schema", None)
    if enforce_schema is None:
        return

    def enforce_schema_if_needed(data: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_input_columns(data, input_names) and _has_matching_schema(args, input_names):
            return data
        return enforce_schema(data, *args, **kwargs)

    mlflow.pyfunc._enforce_schema = enforce_schema_if_needed
