"""Promotion through the `train` command, for the rules that depend on the store."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import make_correlated_data, make_customers, save_csv

import logitlab
from logitlab.tracking.store import open_store

MODEL_OVERRIDES = ("dataset.target=y", "registry.name=churn")
CUSTOMERS = make_customers(1500)


class Registration(NamedTuple):
    is_promoted: bool
    status_line: str


@pytest.fixture
def register_version(cli_runner):
    """A function that trains a version of `churn`, and checks the output against the registry."""

    def train_and_check_output(frame, *overrides):
        stdout = cli_runner.train_model(save_csv(frame), *MODEL_OVERRIDES, *overrides).stdout
        (status_line,) = re.findall(r"^Registered.*", stdout, re.MULTILINE)
        version_number = int(re.search(r"version (\d+)", status_line)[1])
        is_promoted = cli_runner.get_champion_number("churn") == version_number
        assert ("now the champion" in status_line) == is_promoted
        assert (f"logitlab promote churn {version_number}" in stdout) != is_promoted
        return Registration(is_promoted, status_line)

    return train_and_check_output


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("champion_store")


@pytest.fixture
def champion_directory(register_version, template_directory, empty_store_path, tmp_path):
    """The model directory of version 1, with `model.alpha=1`, in a copy of a shared store."""
    if not (template_directory / "mlruns").exists():
        shutil.copy(empty_store_path, template_directory / "mlflow.db")
        with contextlib.chdir(template_directory):
            register_version(CUSTOMERS, "model.alpha=1")
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    client = open_store(writable=True).client  # updates the stored paths to those of the copy
    directory = Path(client.get_model_version_download_uri("churn", "1"))
    assert directory.is_relative_to(tmp_path)
    return directory


def assert_promoted(registration, reason):
    assert registration.is_promoted, registration.status_line
    assert reason in registration.status_line


def assert_rejected(registration, reason):
    assert not registration.is_promoted, registration.status_line
    assert reason in registration.status_line


@pytest.mark.slow
@pytest.mark.usefixtures("champion_directory")
def test_manual_promotion_and_promote_mode_override_the_rules(cli_runner, register_version):
    register_version(CUSTOMERS, "model.alpha=0.5")
    cli_runner.client.set_registered_model_alias("churn", "champion", "1")  # as MLflow's UI does
    assert_rejected(register_version(CUSTOMERS), "by hand")
    cli_runner("promote", "churn", "2")
    assert_rejected(register_version(CUSTOMERS), "logitlab promote churn auto")
    cli_runner("promote", "churn", "auto")
    assert cli_runner.get_champion_number("churn") == 2
    assert_promoted(register_version(CUSTOMERS), "same data")
    assert_promoted(
        register_version(CUSTOMERS, "model.alpha=5", "registry.promote=always"), "always"
    )
    assert_rejected(register_version(CUSTOMERS, "registry.promote=never"), "never")


@pytest.mark.slow
def test_champion_with_a_newer_format_stays_and_a_deleted_one_is_replaced(
    champion_directory, register_version
):
    (champion_directory / "artifacts/model.json").write_text('{"format": 99}')
    assert_rejected(register_version(CUSTOMERS), "Upgrade")
    shutil.rmtree(champion_directory)
    assert_promoted(register_version(CUSTOMERS, "model.alpha=5"), "files are gone")


@pytest.mark.slow
@pytest.mark.parametrize(
    "relative_path", ["", "artifacts", "artifacts/model.json", "artifacts/scored.json"]
)
def test_unreadable_champion_stays(champion_directory, register_version, relative_path):
    """A symbolic link to itself raises OSError even for root, unlike a denied permission."""
    path = champion_directory / relative_path
    path.rename(path.with_name("moved"))
    path.symlink_to(path)
    assert_rejected(register_version(CUSTOMERS), "cannot be read")


@pytest.mark.slow
def test_grown_table_is_compared_with_the_champions_evaluated_model(register_version):
    """The refitted champion has memorized the test rows, and would win on them."""
    frame = make_correlated_data(900, 200, 2, signal_scale=3)
    register_version(frame[:800], "model.alpha=0.0001")
    assert_promoted(register_version(frame, "model.alpha=0.03"), "test rows new to both")


@pytest.mark.slow
def test_monthly_retraining_with_an_id_column_is_compared_on_unseen_rows(cli_runner):
    """The second file has a new name, a new column, new customers and updated values."""
    overrides = ("dataset.target=y", "dataset.id=customer")
    june = CUSTOMERS.assign(customer=[f"C{index}" for index in range(1500)])
    june["calls"] = (june.y == "yes") * 1.5 + np.random.default_rng(1).normal(size=1500)
    may = june[:1000].drop(columns="calls").assign(income=lambda rows: rows.income * 0.98)
    cli_runner.train_model(save_csv(may, "may.csv"), *overrides)
    save_csv(june.sample(frac=1, random_state=0), "june.csv")
    assert "registry.name=may-y" in cli_runner.train_model("june.csv", *overrides).stderr

    arguments = ("june.csv", *overrides, "registry.name=may-y")
    cli_runner.train_model(*arguments, "dataset.features=[plan]")
    assert cli_runner.get_champion_number("may-y") == 1
    assert "new to both" in cli_runner.train_model(*arguments).stdout
    assert cli_runner.get_champion_number("may-y") == 3


@pytest.mark.slow
def test_commands_and_python_api_identify_each_version(cli_runner, register_version):
    register_version(CUSTOMERS, "model.threshold=0.3")
    trained = logitlab.train(CUSTOMERS[:500], "y", {"registry.name": "churn", "model.alpha": 3})
    assert "logitlab promote churn 2" in trained.notes[-1]

    header, first_row, second_row = map(str.split, cli_runner("models").stdout.splitlines())
    assert first_row[:7] == ["churn", "1", "champion", "table.csv", "1,500", "yes", "0.3"]
    assert header[-2] == "test_roc_auc"
    assert second_row[-3] == f"{trained.scores['test_roc_auc']:.4f}"
    assert "version 1" in cli_runner("predict", "churn", "table.csv").stderr
    assert "version 2" in cli_runner("predict", "churn/latest", "table.csv").stderr
