"""Composing a command line into trials: quoting, presets, sweeps and error messages."""

import tomllib
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REPOSITORY_ROOT, compose_config

from logitlab.config.compose import compose_command_line
from logitlab.errors import UserError


def compose_values(key, *arguments):
    """Return the value of `key` in each trial of the command line `arguments`."""
    return [trial.config.to_flat_dict()[key] for trial in compose_command_line(arguments).trials]


@settings(max_examples=8)
@given(st.text("a1 =,[](){}$\\'\"합é:*", min_size=1, max_size=8))
def test_any_file_name_needs_only_shell_quoting(stem):
    assert compose_values("dataset.path", f"{stem}.csv", "-m") == [f"{stem}.csv"]


@pytest.mark.parametrize(
    "name",
    ["합격", "a, b", "Mass (g)", "007", "true", "1e3", "x=y", "it's", "[x]", "${oc.env:HOME}"],
)
def test_column_name_is_parsed_literally(name):
    assert compose_values("dataset.target", f"dataset.target={name}") == [name]


def test_column_lists_accept_any_names():
    config = compose_config("dataset.drop=[Mass (g), 합격,'a,b',1]", "dataset.features=x,y")
    assert config.dataset.drop == ("Mass (g)", "합격", "a,b", "1")
    assert config.dataset.features == ("x", "y")
    swept_lists = compose_values("dataset.drop", "-m", "dataset.drop=[a],[b,c],[]")
    assert swept_lists == [["a"], ["b", "c"], []]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["${oc.env:HOME}", r"a\${b} ${"])
def test_interpolation_in_a_column_name_is_not_resolved(name):
    for value in name, f"[{name}]", f"['{name}']":
        assert compose_config(f"dataset.drop={value}").dataset.drop == (name,)
    assert compose_config(f"split.group='{name}'").split.group == name
    for sweep in f"{name},b", f"choice('{name}',b)":
        assert compose_values("dataset.target", "-m", f"dataset.target={sweep}") == [name, "b"]


def test_references_to_settings_and_environment_variables_in_paths_are_resolved(monkeypatch):
    monkeypatch.setenv("TABLES", "/tables")
    config = compose_config(
        "dataset.id=k",
        "split.group=${dataset.id}",
        "dataset.path=${oc.env:TABLES}/a.csv",
        "dataset.features=a,b",
        "dataset.keep=${dataset.features}",
    )
    assert config.split.group == "k"
    assert config.dataset.keep == ("a", "b")
    assert config.dataset.path == "/tables/a.csv"


@pytest.mark.parametrize("path", ["year=2024.csv.zip", "year=2024.sas7bdat", "year=2024.XPT"])
def test_suffix_identifies_a_file_argument_and_is_not_in_its_display_name(path):
    dataset = compose_config(path).dataset
    assert dataset.path == path
    assert dataset.display_name == "year=2024"


def test_overrides_take_precedence_over_a_preset():
    config = compose_config(
        "optimizer=sgd", "experiment=iris", "optimizer.steps=7", "split.folds=3"
    )
    step_count, _ = config.optimizer.compute_schedule(120)
    assert step_count == 7
    assert (config.optimizer.name, config.optimizer.lr) == ("sgd", 0.001)
    assert (config.split.folds, config.split.validation) == (3, 0)


def test_each_exercise_has_a_distinct_registry_name():
    names = compose_values("registry.name", "-m", "experiment=zoo,zoo_fancy,iris,exam")
    assert len(set(names) - {None, "zoo", "iris", "exam"}) == 4


def test_standard_hydra_syntax_is_supported():
    assert compose_values("seed", "-m", "seed=range(3)") == [0, 1, 2]
    models = compose_values("model", "-m", "model=glob(*,exclude=auto)")
    assert sorted(models) == ["logistic", "softmax"]
    assert compose_values("optimizer.batch_size", "~optimizer.batch_size") == [None]
    assert compose_values("dataset.id", "+dataset.id=k", "+experiment=zoo") == ["k"]
    assert compose_values("split.seed", "-m", "seed=4,5", "split.seed=${seed}") == [4, 5]
    assert compose_values("dataset.target", "-m", "dataset.target=합격,b") == ["합격", "b"]


def test_log_interval_is_sampled_evenly_and_reproducibly():
    arguments = [
        "-m",
        "optimizer.lr=tag(log,interval(1e-4,1))",
        "optimizer=sgd,adam",
        "sweep.trials=40",
    ]
    learning_rates = compose_values("optimizer.lr", *arguments)
    assert compose_values("optimizer.lr", *arguments) == learning_rates
    assert compose_values("optimizer.lr", *arguments, "sweep.seed=1") != learning_rates
    counts_per_decade, _ = np.histogram(np.log10(learning_rates), bins=4, range=(-4, 0))
    assert counts_per_decade.tolist() == [10] * 4


def test_sampled_integers_are_distinct():
    seeds = compose_values("seed", "-m", "seed=int(interval(1,3))", "sweep.trials=9")
    assert sorted(seeds) == [1, 2, 3]
    seeds = compose_values("seed", "-m", "seed=range(1000000000)", "sweep.trials=5")
    assert len(set(seeds)) == 5


def test_tune_sweeps_only_the_settings_that_are_not_overridden():
    def compose_grid(*arguments):
        configs = [trial.config for trial in compose_command_line(arguments, "tune").trials]
        return [
            (config.features.basis, config.features.pairs, config.model.l1_ratio)
            for config in configs
        ]

    ridge = ("linear", 0, 0)
    lasso = ("linear", 0, 1)
    splines = ("spline", 0, 0)
    interactions = ("spline", "auto", 0)
    assert compose_grid() == [ridge, lasso, splines, interactions]
    assert compose_grid("features.basis=linear") == [ridge, lasso]
    assert compose_grid("features.basis=spline") == [splines, interactions]
    assert compose_grid("features.pairs=0") == [ridge, lasso, splines]
    linear_interactions = [("linear", "auto", 0), ("linear", "auto", 1)]
    assert compose_grid("features.pairs=auto") == [*linear_interactions, interactions]
    assert compose_grid("model.l1_ratio=1") == [lasso, ("spline", 0, 1), ("spline", "auto", 1)]


def test_names_in_interactions_and_monotonic_constraints_are_parsed_literally():
    pairs = compose_values("features.pairs", "features.pairs=[[나이, income (k$)],['a,b',007]]")
    assert pairs == [[["나이", "income (k$)"], ["a,b", "007"]]]
    pairs = compose_values("features.pairs", "-m", "features.pairs=0,auto,[[a,b]]")
    assert pairs == [0, "auto", [["a", "b"]]]
    for value in "{debt ratio: up, 'a,b':down}", "{'debt ratio':up,\"a,b\": down}":
        constraints = compose_values("features.monotone", f"features.monotone={value}")
        assert constraints == [[["debt ratio", "up"], ["a,b", "down"]]]


@pytest.mark.slow
def test_sweep_expansion_equals_that_of_the_basic_sweeper():
    arguments = ["-m", "optimizer.lr=0.1,1", "dataset=zoo,iris", "model.init=zeros,normal"]
    request = compose_command_line(arguments)
    assert request.trials[1].name == "optimizer.lr=0.1 dataset=zoo model.init=normal"
    assert request == compose_command_line([*arguments, "hydra/sweeper=basic"])


def test_user_config_directory_is_used_and_a_shadowed_file_is_rejected():
    Path("custom/experiment").mkdir(parents=True)
    Path("custom/base.yaml").write_text("defaults: [config, _self_]\nseed: 9\n")
    preset = "# @package _global_\nhydra: {sweeper: {params: {optimizer.lr: '0.1,0.2'}}}\n"
    Path("custom/experiment/rates.yaml").write_text(preset)
    Path("custom/experiment/zoo.yaml").write_text(preset)
    assert compose_values("seed", "-cd", "custom", "-cn", "base") == [9]
    assert compose_values("optimizer.lr", "-cd", "custom", "-m", "experiment=rates") == [0.1, 0.2]
    with pytest.raises(UserError, match=r"zoo\.yaml.*built-in"):
        compose_command_line(["-cd", "custom", "experiment=zoo"])


@pytest.mark.parametrize(
    ("command_line", "error_pattern"),
    [
        ("optimizer.lrr=1", r"optimizer\.lrr.*optimizer\.lr\b"),
        ("lr=1", r"optimizer\.lr"),
        ("+model.depth=3", "no setting model.depth"),
        ("optimizer.steps=many", "optimizer.steps=many.*integer"),
        ("optimizer.lr=-1", "greater than 0"),
        ("-m optimizer.lr=0.1,-1", "greater than 0"),
        ("model.alpha=nan", "finite"),
        ("model=tree", "auto, logistic, softmax"),
        ("select.metric=acuracy", "val_accuracy"),
        ("select.metric=test_loss", "test_loss.*model selection"),
        ("optimizer.lr=0.1,0.2", " -m "),
        ("split.validation=0.2", "split.folds=0"),
        ("model.alpha=auto", "optimizer=newton"),
        ("registry.name=a/b", "registry.name.*'/'"),
        ("seed=(", "KEY=VALUE"),
        ("seed=${nowhere}", "nowhere"),
        ("-m seed=range(1000000) split.seed=range(1000000)", "1,000,000,000,000 trials"),
        ("-m optimizer.lr=interval(0.1,1)", "sweep.trials"),
        ("-m experiment=sweep_optimizers,sweep_penalties", "hydra.sweeper.params"),
        ("-m experiment=zoo,tune hydra/sweeper=basic", "hydra.sweeper.params"),
        ("-m sweep.workers=1,2", "sweep.workers.*one value"),
        ("-m seed=1,2 hydra/launcher=joblib", "sweep.workers.*sweep.cluster"),
        ("-m seed=1,2 hydra/sweeper=optuna", "sweep.workers.*sweep.cluster"),
        ("a.csv b.csv", "a.csv.*b.csv.*FILE"),
        ("-cn nothing", "nothing"),
    ],
)
def test_invalid_command_line_raises_a_short_error(command_line, error_pattern):
    with pytest.raises(UserError, match=error_pattern) as error_info:
        compose_command_line(command_line.split())
    assert len(str(error_info.value)) < 300


def test_global_hydra_of_the_caller_is_restored():
    with hydra.initialize(version_base="1.3"):
        assert compose_values("seed", "seed=3") == [3]
        assert hydra.compose(overrides=["+key=1"]) == {"key": 1}


def test_hydra_flags_pass_the_argparse_help_validation():
    assert compose_values("seed", "seed=3") == [3]


def test_hydra_creates_no_files():
    compose_command_line(["-m", "seed=1,2"])
    compose_command_line([])
    assert not list(Path().iterdir())


def test_conda_yaml_lists_the_project_dependencies():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    conda_environment = yaml.safe_load((REPOSITORY_ROOT / "conda.yaml").read_text())
    assert conda_environment["dependencies"][-1]["pip"] == project["dependencies"]
    assert conda_environment["channels"] == ["conda-forge"]
