"""Parse and format command-line references to registered models and their versions."""

import re
import shlex

CHAMPION_ALIAS = "champion"
MODEL_URI_PREFIX = "models:/"
LOGGED_MODEL_URI_PATTERN = re.compile(MODEL_URI_PREFIX + "(?P<model_id>m-[0-9a-f]{32})")


def escape_model_name(name: str) -> str:
    """Return `name`, as a models:/ URI if a command would parse it as an option or a path."""
    return MODEL_URI_PREFIX + name if name.startswith(("-", ".")) else name


def format_model_reference(name: str, version_number: int) -> str:
    """Return the NAME/VERSION argument that selects a version."""
    return f"{escape_model_name(name)}/{version_number}"


def format_promote_command(name: str, version: object) -> str:
    """Return the shell command that promotes `version` of the model `name`."""
    return shlex.join(["logitlab", "promote", escape_model_name(name), str(version)])


def parse_version_or_alias(text: str) -> int | str:
    """Return `text` as a version number if it is all digits, or else unchanged as an alias."""
    return int(text) if text.isdecimal() else text
