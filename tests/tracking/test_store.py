"""Selecting, opening and moving a store, and the errors for one that cannot be used."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from filelock import FileLock, Timeout
from support import REPOSITORY_ROOT, make_customers, save_csv

import logitlab
from logitlab.errors import redact_passwords
from logitlab.tracking import store

IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"
LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def read_directory_tree(directory):
    """Return the bytes of each file under `directory`, and None for each subdirectory, by path."""
    paths = Path(directory).rglob("*")
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def list_stored_locations():
    locations = []
    with closing(sqlite3.connect("mlflow.db")) as connection:
        for table, column in LOCATION_COLUMNS.items():
            rows = connection.execute(f"SELECT {column} FROM {table}")
            locations += [location for (location,) in rows]
    return locations


def move_store(monkeypatch):
    """Move the store to a new subdirectory, make that the working directory, and return it."""
    new_directory = Path("moved").absolute()
    new_directory.mkdir()
    for name in ("mlflow.db", "mlruns"):
        shutil.move(name, new_directory)
    monkeypatch.chdir(new_directory)
    return new_directory


@pytest.mark.slow
@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_moved_or_copied_store_uses_its_own_artifacts(cli_runner, monkeypatch, tmp_path, relocate):
    old_directory = tmp_path / "old%20#1"
    new_directory = tmp_path / "new 100% é"
    old_directory.mkdir()
    shutil.move("mlflow.db", old_directory)
    monkeypatch.chdir(old_directory)
    cli_runner.train_model("dataset=iris", "model.alpha=1")
    expected_predictions = cli_runner("predict", "iris", IRIS_PATH).stdout
    old_json_paths = sorted(old_directory.rglob("*.json"))

    relocate(old_directory, new_directory)
    monkeypatch.chdir(new_directory)
    assert cli_runner("predict", "iris", IRIS_PATH).stdout == expected_predictions
    cli_runner.train_model("dataset=iris")
    assert cli_runner.get_champion_number("iris") == 2
    assert len(mlflow.pyfunc.load_model("models:/iris/1").metadata.signature.inputs) == 4
    if relocate is shutil.copytree:
        assert sorted(old_directory.rglob("*.json")) == old_json_paths
    else:
        assert not old_directory.exists()


def test_readers_use_a_moved_store_without_writing_to_it(cli_runner, monkeypatch, tmp_path):
    cli_runner.train_model("dataset=iris")
    expected_predictions = cli_runner("predict", "iris", IRIS_PATH).stdout
    (run,) = cli_runner.list_runs()
    logged_model_uri = f"models:/{run.outputs.model_outputs[0].model_id}"
    new_directory = move_store(monkeypatch)
    original_tree = read_directory_tree(new_directory)

    for reference in ("iris", "iris/latest", logged_model_uri):
        assert cli_runner("predict", reference, IRIS_PATH).stdout == expected_predictions
    assert "champion" in cli_runner("models").stdout
    assert len(logitlab.load("iris/1").classes) == 3
    cli_runner("export", "iris", tmp_path / "exported")
    assert (tmp_path / "exported/coefficients.csv").exists()
    assert read_directory_tree(new_directory) == original_tree


def test_writer_repairs_only_managed_locations_and_holds_the_lock(
    cli_runner, monkeypatch, tmp_path
):
    client = cli_runner.client

    def create_run(experiment_name, artifact_path):
        experiment_id = client.create_experiment(experiment_name, str(tmp_path / artifact_path))
        return client.create_run(experiment_id).info.run_id

    # These runs belong to other programs. The first has no files on this machine.
    create_run("unmounted", "volume/mlruns/7")
    client.log_text(create_run("unrelated", "mlruns/8"), "unmanaged", "note.txt")
    client.log_text(create_run("shared", "mlruns/9"), "unmanaged", "note.txt")
    unmanaged_locations = set(list_stored_locations())

    # MLproject's parameters identify a run as logitlab's.
    launcher_run_id = create_run("launched", "mlruns/5")
    for parameter in ("caller", "overrides"):
        client.log_param(launcher_run_id, parameter, "")
    cli_runner.train_model("dataset=iris")
    cli_runner.train_model("dataset=iris", "tracking.experiment=shared")
    old_locations = list_stored_locations()
    new_directory = move_store(monkeypatch)

    repair_artifact_paths = store.repair_artifact_paths

    def assert_locked_and_repair(database_path):
        with pytest.raises(Timeout):
            FileLock("mlflow.db.locks/store").acquire(timeout=0)
        repair_artifact_paths(database_path)

    monkeypatch.setattr(store, "repair_artifact_paths", assert_locked_and_repair)
    cli_runner("promote", "iris", "2")
    for old_location, location in zip(old_locations, list_stored_locations(), strict=True):
        if old_location in unmanaged_locations:
            assert location == old_location
        else:
            assert location == old_location.replace(str(tmp_path), str(new_directory))


def test_relative_or_symlinked_uri_changes_no_location(cli_runner, monkeypatch, tmp_path):
    cli_runner.train_model("dataset=iris")
    original_locations = list_stored_locations()
    Path("subdirectory").mkdir()
    Path("subdirectory/link").symlink_to(tmp_path)
    for store_directory in ("..", "link"):
        with monkeypatch.context() as patch:
            patch.chdir("subdirectory")
            patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store_directory}/mlflow.db")
            cli_runner("predict", "iris", IRIS_PATH)
            cli_runner("promote", "iris", "1")
        assert list_stored_locations() == original_locations


def test_reader_does_not_create_a_missing_table(cli_runner):
    with closing(sqlite3.connect("mlflow.db")) as connection:
        connection.execute("DROP TABLE registered_model_aliases")
    original_tree = read_directory_tree(".")
    assert "mlflow db upgrade" in cli_runner("models", expected_exit_code=2).stderr
    assert read_directory_tree(".") == original_tree


@pytest.mark.parametrize(
    ("variable", "uri"),
    [
        ("MLFLOW_TRACKING_URI", "databricks"),
        ("MLFLOW_TRACKING_URI", "databricks://profile"),
        ("MLFLOW_REGISTRY_URI", "databricks-uc"),
    ],
)
def test_databricks_uri_is_rejected(cli_runner, monkeypatch, variable, uri):
    monkeypatch.setattr(store, "MlflowClient", None)  # so that a regression contacts no server
    monkeypatch.setenv(variable, uri)
    for command in (["train"], ["models"], ["predict", "iris", IRIS_PATH]):
        assert "Databricks" in cli_runner(*command, expected_exit_code=2).stderr


def test_file_store_is_rejected_and_the_suggested_variable_works(cli_runner, monkeypatch):
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("name: Default\n")
    message = cli_runner.train_model("dataset=iris", expected_exit_code=2).stderr
    assert "file store" in message
    variable, value = re.search(r"export (\w+)=(\S+)\. ", message).groups()
    monkeypatch.setenv(variable, value)
    cli_runner.train_model("dataset=iris")


def test_experiment_name_comes_from_the_environment_unless_configured(cli_runner, monkeypatch):
    def train_model(*overrides):
        return cli_runner.train_model("dataset=iris", "split.folds=0", "refit=false", *overrides)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "007, ${team}")
    assert "experiment 007, ${team} in" in train_model().stdout
    assert "experiment custom in" in train_model("tracking.experiment=custom").stdout
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "")
    assert "experiment logitlab in" in train_model().stdout


def test_tracking_uri_selects_the_store(cli_runner, monkeypatch, tmp_path):
    Path("team").mkdir()
    shutil.move("mlflow.db", "team/runs.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team/runs.db")
    cli_runner.train_model("dataset=iris", "tracking.experiment=it's mine")
    assert len(cli_runner("predict", "iris", IRIS_PATH).stdout_frame) == 150
    assert [path.name for path in Path().iterdir()] == ["team"]


def test_missing_or_corrupt_store_is_reported(cli_runner):
    Path("mlflow.db").unlink()
    assert "no store" in cli_runner("models", expected_exit_code=2).stderr
    assert not list(Path().iterdir())

    Path("mlflow.db").write_text("this is not a database at all")
    for result in (
        cli_runner.train_model(expected_exit_code=2),
        cli_runner("models", expected_exit_code=2),
    ):
        assert "mlflow.db" in result.stderr
        assert "not a database" in result.stderr


def test_deleted_experiment_is_reported_with_the_restore_command(cli_runner):
    cli_runner.client.delete_experiment(cli_runner.client.create_experiment("logitlab"))
    assert "mlflow experiments restore" in cli_runner.train_model(expected_exit_code=2).stderr


def test_password_in_uri_is_redacted():
    message = "at postgresql://ann:p@ss:w@db:5432/x now"
    assert redact_passwords(message) == "at postgresql://ann:***@db:5432/x now"


def test_new_model_name_suggests_the_model_with_the_same_columns(cli_runner):
    def train_model(frame, file_name):
        return cli_runner.train_model(save_csv(frame, file_name), "dataset.target=last")

    frame = make_customers().rename(columns={"y": "will_churn"})
    train_model(frame, "may.csv")
    assert not cli_runner.client.get_registered_model("may-will_churn").tags

    uppercase_frame = frame.rename(columns=str.upper)
    assert "registry.name=may-will_churn" in train_model(uppercase_frame, "june.csv").stderr
    dissimilar_frame = frame.rename(columns={"age": "a", "income": "b"})
    assert "registry.name" not in train_model(dissimilar_frame, "july.csv").stderr
