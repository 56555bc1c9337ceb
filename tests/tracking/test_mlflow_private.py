"""Contract tests that fail when an MLflow upgrade changes a private API that logitlab uses."""

import inspect
import logging
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow.pyfunc
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema

from logitlab.runtime.requests import wrap_request_parsers
from logitlab.tracking import mlflow_private


def test_created_store_has_all_mlflow_tables(empty_store_path):
    for database, expected in ((":memory:", False), (empty_store_path, True)):
        with closing(sqlite3.connect(database)) as connection:
            assert mlflow_private.has_all_tables(connection) == expected


def test_database_traceback_is_suppressed_only_within_the_block(cli_runner, monkeypatch):
    client = MlflowClient(mlflow_private.build_sqlite_uri(Path("mlflow.db")))
    with closing(sqlite3.connect("mlflow.db")) as connection:
        connection.execute("DROP TABLE experiments")
    log_records = []
    handler = logging.Handler()
    handler.emit = log_records.append
    monkeypatch.setattr(logging.getLogger("mlflow"), "handlers", [handler])

    with mlflow_private.suppress_logged_tracebacks(), pytest.raises(MlflowException):
        client.get_experiment("0")
    assert not log_records

    with pytest.raises(MlflowException):
        client.get_experiment("0")
    assert log_records[0].exc_info


@pytest.mark.parametrize(
    ("content_type", "body"),
    [("text/csv", "a\n8.500\n"), ("application/json", '{"dataframe_records": [{"a": "8.500"}]}')],
)
def test_scoring_server_calls_the_parsers_that_the_runtime_wraps(monkeypatch, content_type, body):
    class EchoModel:
        metadata = Model()

        def predict(self, rows, params=None):
            return rows.a.tolist()

    # Patching an attribute with its own value makes monkeypatch restore it after the test.
    first_parameters = {"parse_csv_input": "csv_input", "infer_and_parse_data": "data"}
    for parser_name, first_parameter in first_parameters.items():
        parser = getattr(scoring_server, parser_name)
        assert list(inspect.signature(parser).parameters) == [first_parameter, "schema"]
        monkeypatch.setattr(scoring_server, parser_name, parser)
    assert "= _enforce_schema(data, input_schema" in inspect.getsource(mlflow.pyfunc)
    monkeypatch.setattr(mlflow.pyfunc, "_enforce_schema", mlflow.pyfunc._enforce_schema)

    wrap_request_parsers(scoring_server, ["a"])
    schema = Schema([ColSpec("double", "a")])
    result = scoring_server.invocations(body, content_type, EchoModel(), schema)
    assert result.response == '{"predictions": ["8.500"]}'
