"""Resolution of model references, and the quoting of names in printed commands."""

import html
import re
import shlex
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf
from support import REPOSITORY_ROOT, make_customers, save_csv

import logitlab
from logitlab.tracking import locate

IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"


def test_name_resolves_to_the_registry_and_path_to_the_directory(cli_runner, monkeypatch):
    def predict(reference, **options):
        return cli_runner("predict", reference, IRIS_PATH, **options)

    cli_runner.train_model("dataset=iris", "model.alpha=1")
    first_predictions = predict("iris").stdout
    for directory in ("iris", "exported"):
        cli_runner("export", "iris", directory)
    cli_runner.train_model("dataset=iris")
    second_predictions = predict("iris/2").stdout
    assert second_predictions != first_predictions

    # The registered name shadows the directory ./iris, which has version 1.
    result = predict("iris")
    assert result.stdout == second_predictions
    assert "./iris" in result.stderr
    for path in ("./iris", "iris/", "exported"):
        assert predict(path).stdout == first_predictions
    assert logitlab.load(Path("./iris")).metadata["scores"]["alpha"] == 1
    assert logitlab.load("iris").metadata["scores"]["alpha"] == 0.001
    cli_runner("export", "iris", "second")
    assert Path("second/coefficients.csv").read_text() != Path("iris/coefficients.csv").read_text()

    # A numeric alias is distinct from a version number, in the SQL lookup and through MLflow.
    cli_runner.client.set_registered_model_alias("iris", "2", "1")
    for uses_sql_lookup in (True, False):
        with monkeypatch.context() as patch:
            if not uses_sql_lookup:
                patch.setattr(locate, "find_version_directory", lambda *_: None)
            assert predict("iris@2").stdout == first_predictions
            assert predict("iris/2").stdout == second_predictions
            assert "alias 1" in predict("iris@1", expected_exit_code=2).stderr
    assert "Version 2" in cli_runner("promote", "iris", "2").stdout
    assert cli_runner.get_champion_number("iris") == 2


@pytest.mark.slow
def test_printed_commands_run_when_names_resemble_options_or_interpolations(cli_runner):
    target_column = "${oc.env:HOME}"
    dropped_column = "${oc.env:PATH}"
    frame = make_customers().rename(columns={"y": target_column, "plan": dropped_column})
    save_csv(frame, "-a.csv")
    overrides = [f"dataset.target={target_column}", f"dataset.drop=[{dropped_column}]"]
    first_training = cli_runner("train", "-a.csv", "optimizer=newton", *overrides)

    report_path = Path(re.search("Report: +(.*)", first_training.stdout)[1])
    stored_config = yaml.safe_load(report_path.with_name("config.yaml").read_text())
    assert stored_config["dataset"]["target"] == target_column
    assert stored_config["dataset"]["drop"] == [dropped_column]
    printed_config = cli_runner("train", "--cfg", "job", "--", "-a.csv", *overrides).stdout
    assert OmegaConf.create(printed_config).dataset.target == target_column

    # Training on a copy suggests the registry.name override of the first model.
    Path("-a.csv").copy("new.csv")
    suggestion = cli_runner.train_model("new.csv", *overrides).stderr
    name_override = shlex.split(re.search(r"add (.*)\.\n", suggestion)[1])
    second_training = cli_runner.train_model("dataset.path=-a.csv", *overrides, *name_override)

    output = first_training.stdout + second_training.stdout + html.unescape(report_path.read_text())
    commands = re.findall(r"logitlab ((?:predict|promote|export) [^\n<]*)", output)
    assert len(commands) == 5
    for command in commands:
        result = cli_runner(*shlex.split(command))
        if command.startswith("promote"):
            undo_command = re.search("logitlab (promote .* auto)", result.stdout)[1]
            cli_runner(*shlex.split(undo_command))
    assert cli_runner("inspect", "-a.csv", *overrides).stdout.startswith("-a.csv: 400 rows")
