"""These tests fail if a Hydra upgrade changes the private API that logitlab uses."""

import argparse
import os
import sys

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException
from support import REPOSITORY_ROOT

from logitlab.config import hydra_private
from logitlab.config.compose import compose_api_call


def get_global_state():
    return list(sys.argv), dict(os.environ), GlobalHydra.instance().config_loader()


def test_parser_has_the_flags_that_compose_reads():
    parser = hydra_private.build_parser()
    flags = parser.parse_intermixed_args(["a=1", "-m", "-cd", "custom", "b=2"])
    assert (flags.overrides, flags.multirun, flags.config_dir) == (["a=1", "b=2"], True, "custom")
    assert not (flags.cfg or flags.info or flags.shell_completion)


def test_default_flags_equal_the_parser_defaults():
    expected = hydra_private.build_parser().parse_args(["a=1"])
    assert hydra_private.build_default_flags(["a=1"]) == expected


def test_api_call_uses_neither_argv_nor_argparse(monkeypatch):
    monkeypatch.delattr(sys, "argv")
    monkeypatch.setattr(argparse, "ArgumentParser", None)
    assert len(compose_api_call(None, "y", {}, "tune").trials) == 4


@pytest.mark.parametrize("full_error", [None, "0"])
def test_run_app_raises_errors_and_restores_global_state(monkeypatch, full_error):
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    if full_error:
        monkeypatch.setenv("HYDRA_FULL_ERROR", full_error)
    flags = hydra_private.build_default_flags(["absent=1"])
    with hydra.initialize(version_base="1.3"):
        expected_state = get_global_state()
        with pytest.raises(ConfigCompositionException, match="absent"):
            hydra_private.run_app(lambda config: None, REPOSITORY_ROOT / "conf", flags, None)
        assert get_global_state() == expected_state
