"""Validate settings against the schema, and translate pydantic's errors to short messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from logitlab.config.schema import ColumnKindName, Config, ConfigSection, ReadOptions
from logitlab.errors import UserError, format_suggestion

# These replace pydantic's messages for the settings with nested values.
EXPECTED_FORMATS = {
    "dataset.types": (
        "a mapping from column to type, such as {zip: numeric}. The types are "
        + ", ".join(get_args(ColumnKindName))
    ),
    "features.pairs": (
        "auto, a maximum number of interactions, or a list such as [[age,sex],[age,income]]"
    ),
    "features.monotone": "a mapping from column to up or down, such as {income: down, debt: up}",
    "features.reference": "a mapping from column to reference level, such as {cp: typical}",
}


def _iter_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each setting and each subsection of `section`."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigSection):
            yield from _iter_keys(field.annotation, f"{prefix}{name}.")


CONFIG_KEYS = tuple(_iter_keys(Config))
_READ_OPTION_NAMES = tuple(_iter_keys(ReadOptions))


def make_unknown_key_error(key: str) -> UserError:
    """Return the error for an unknown `key`, with a suggestion if a valid key resembles it."""
    qualified_keys = [config_key for config_key in CONFIG_KEYS if config_key.endswith(f".{key}")]
    if qualified_keys:
        hint = f" Did you mean {qualified_keys[0]}?"
    else:
        hint = format_suggestion(key, CONFIG_KEYS)
    return UserError(f"There is no setting {key}.{hint} `logitlab train --help` lists them all.")


def parse_read_options(
    command: str, settings: Mapping[str, Any], other_keys: Sequence[str] = ()
) -> ReadOptions:
    """Return the read options in the `settings` of a command that reads a file for a saved model.

    Args:
        command: The command's name, for error messages.
        settings: Values by key. The prefix "dataset." of a read option is optional.
        other_keys: The command's other settings, which are accepted and ignored here.
    """
    values = {}
    for key, value in settings.items():
        if key in other_keys:
            continue
        name = key.removeprefix("dataset.")
        if name not in _READ_OPTION_NAMES:
            read_option_keys = [f"dataset.{option}" for option in _READ_OPTION_NAMES]
            allowed_keys = ", ".join([*read_option_keys, *other_keys])
            raise UserError(f"{command} has no setting {key}. It takes {allowed_keys}.")
        values[name] = value
    return validate_section(ReadOptions, values, "dataset.")


def validate_section[S: ConfigSection](section: type[S], values: Any, prefix: str = "") -> S:
    """Return `values` as a `section`, whose keys start with `prefix` in the full config.

    Raises:
        UserError: For the first invalid setting.
    """
    try:
        return section.model_validate(values)
    except ValidationError as error:
        errors = error.errors()
    key_depth = 2 if section is Config else 1
    raise _translate_validation_errors(errors, prefix, key_depth)


def _translate_validation_errors(errors: Sequence[Any], prefix: str, key_depth: int) -> UserError:
    """Return the UserError for the first setting in pydantic's `errors`.

    The first `key_depth` components of an error's location are the key. Any others locate the
    error within the value or within a union type.
    """
    first_error = errors[0]
    location = first_error["loc"][:key_depth]
    key = prefix + ".".join(map(str, location))
    if first_error["type"] == "extra_forbidden":
        return make_unknown_key_error(key)
    if first_error["type"] == "value_error":
        return UserError(str(first_error["ctx"]["error"]))
    if first_error["type"] == "missing":
        return UserError(
            f"The config has no {key}, which is required. A custom config should start "
            "with `defaults: [config, _self_]`."
        )
    if key in EXPECTED_FORMATS:
        return UserError(f"{key} is not valid: it should be {EXPECTED_FORMATS[key]}.")
    # A union type has one error for each of its members.
    alternatives = [
        error["msg"].partition(", unable")[0].removeprefix("Input should be ")
        for error in errors
        if error["loc"][:key_depth] == location
    ]
    expected = ", or ".join(alternatives)
    return UserError(f"{key}={first_error['input']} is not valid: it should be {expected}.")
