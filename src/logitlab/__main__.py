"""The entry point of `python -m logitlab`."""

from logitlab.cli import run

run()
