"""A contract test that fails when an MLflow upgrade changes the tables that logitlab queries.

Without it, such a change could go unnoticed: model lookups would fall back to MLflow's client.
"""

import sqlite3
from contextlib import closing

from logitlab.tracking import sql


def execute_statement(statement, *parameters):
    with closing(sqlite3.connect("mlflow.db", isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def test_every_statement_agrees_with_the_mlflow_client(cli_runner):
    cli_runner.train_model("dataset=iris")
    client = cli_runner.client
    (run,) = cli_runner.list_runs()
    location = client.get_model_version_download_uri("iris", "1")

    assert len(execute_statement(sql.SELECT_MODEL_BY_NAME, "iris")) == 1
    assert not execute_statement(sql.SELECT_MODEL_BY_NAME, "other")
    assert execute_statement(sql.SELECT_VERSION_BY_NUMBER, "iris", "1") == [(location, 1)]
    assert execute_statement(sql.SELECT_VERSION_BY_ALIAS, "iris", "champion") == [(location, 1)]

    for table, column, row_id, _ in execute_statement(sql.SELECT_MANAGED_PATHS):
        execute_statement(sql.UPDATE_PATH.format(table=table, column=column), "/moved", row_id)
    (logged_model,) = client.search_logged_models([run.info.experiment_id])
    locations = {
        client.get_experiment(run.info.experiment_id).artifact_location,
        client.get_run(run.info.run_id).info.artifact_uri,
        logged_model.artifact_location,
        client.get_model_version_download_uri("iris", "1"),
        client.get_model_version("iris", "1").source,
    }
    assert locations == {"/moved"}

    client.delete_model_version("iris", "1")
    assert not execute_statement(sql.SELECT_VERSION_BY_NUMBER, "iris", "1")
