"""User-facing exception types, and helpers that format their messages."""

import difflib
import re
from collections.abc import Iterable

from logitlab.runtime.errors import UserError as UserError

# `format_list` omits names until the rest fit this length, but never lists fewer than the minimum.
_MAX_LIST_CHARACTER_COUNT = 400
_MIN_LISTED_NAME_COUNT = 2


class ServiceError(RuntimeError):
    """A store, a cluster or a model verification failed. It is reported without a traceback."""


class TrainingWarning(UserWarning):
    """Training returned a model, but a trial failed or a column was dropped automatically."""


def redact_passwords(text: str) -> str:
    """Replace the password of each URL in `text` with ***."""
    return re.sub(r"(://[^/:@\s]*):[^\s]*@", r"\1:***@", text)


def escape_control_characters(text: str) -> str:
    """Escape all control characters except newline, so that a terminal does not interpret them."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def format_list(names: Iterable[object], max_count: int = 12) -> str:
    """Join up to `max_count` of `names` with commas, followed by the number of omitted names."""
    texts = [str(name) for name in names]
    listed_count = max_count
    while (
        listed_count > _MIN_LISTED_NAME_COUNT
        and sum(map(len, texts[:listed_count])) > _MAX_LIST_CHARACTER_COUNT
    ):
        listed_count -= 1
    omitted_count = len(texts) - listed_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(texts[:listed_count]) + suffix


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest match to `word` in `choices`, or "" if none."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def make_write_error(path: object, error: OSError) -> UserError:
    return UserError(f"{path} cannot be written: {error.strerror or error}.")
