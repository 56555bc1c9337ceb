"""Format numbers and truncate labels, for the report and the terminal.

A width is a number of terminal cells, of which an East Asian character takes two.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size

from logitlab.runtime.model import Label

DEFAULT_LABEL_WIDTH = 26  # fits along a plot's axis
MAX_CLASS_LABEL_WIDTH = 30  # after a metric's name
MAX_FIXED_POINT_VALUE = 1e9  # larger numbers use scientific notation

_CLASS_INDEPENDENT_METRICS = ("loss", "accuracy", "balanced_accuracy", "brier")
_CALIBRATION_METRICS = ("expected", "observed", "observed_to_expected", "calibration_slope")
_MARKDOWN_SPECIAL_CHARACTERS = "\\`*_[]<>&#|~!"


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, or as a whole number if it has more."""
    if math.isnan(value):
        return ""
    if 10**digits <= abs(value) < MAX_FIXED_POINT_VALUE:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, with enough decimals to distinguish it from 0 and 100."""
    distance_to_bound = min(fraction, 1 - fraction)
    if distance_to_bound >= 0.0995 or distance_to_bound <= 1e-9:  # rounds to 10%, or is exact
        decimal_count = 0
    elif distance_to_bound >= 0.001:
        decimal_count = 1
    else:
        decimal_count = 3
    return f"{fraction:.{decimal_count}%}".replace(".0%", "%")


def format_metric_suffix(metric_name: str, positive_class: Label | None) -> str:
    """Return the suffix that names a metric's class, or marks it as a mean over the classes.

    `positive_class` is None for a multiclass model.
    """
    if metric_name in _CLASS_INDEPENDENT_METRICS:
        return ""
    if positive_class is None:
        return " (predicted class)" if metric_name in _CALIBRATION_METRICS else " (mean)"
    if metric_name == "f1":
        return " (mean)"
    return f" ({truncate_text(str(positive_class), MAX_CLASS_LABEL_WIDTH)})"


def escape_markdown(text: str) -> str:
    """Replace Markdown's special characters with HTML entities, so `text` renders literally."""
    return "".join(
        f"&#{ord(character)};" if character in _MARKDOWN_SPECIAL_CHARACTERS else character
        for character in text
    )


def truncate_text(text: str, max_width: int = DEFAULT_LABEL_WIDTH) -> str:
    """Truncate `text` with an ellipsis, and replace unprintable characters with `?`."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    if cell_len(text) <= max_width:
        return text
    return f"{set_cell_size(text, max_width - 1).rstrip()}…"


def truncate_distinct_labels(names: Iterable[object], max_width: int) -> list[str]:
    """Truncate `names` to `max_width`, keeping them distinct.

    Names that would collide lose the middle of their common prefix instead. Those that still
    collide get their 1-based position as a suffix.
    """
    texts = list(map(str, names))
    labels = [truncate_text(text, max_width) for text in texts]
    for duplicate in _find_duplicates(labels):
        indices = [index for index, label in enumerate(labels) if label == duplicate]
        colliding_texts = [texts[index] for index in indices]
        new_labels = _truncate_common_prefix(colliding_texts, max_width)
        for index, label in zip(indices, new_labels, strict=True):
            labels[index] = label
    duplicates = set(_find_duplicates(labels))
    return [
        f"{truncate_text(label, max_width - 3)} {position}" if label in duplicates else label
        for position, label in enumerate(labels, 1)
    ]


def _find_duplicates(labels: list[str]) -> list[str]:
    return [label for label, count in Counter(labels).items() if count > 1]


def _truncate_common_prefix(texts: list[str], max_width: int) -> list[str]:
    """Shorten the common prefix of `texts` to a third of `max_width`, to show where they differ."""
    prefix = os.path.commonprefix(texts)  # noqa: RUF071
    head = truncate_text(prefix, max_width // 3 + 1)
    # Resume at the start of the word in which the texts diverge, if the difference stays visible.
    word_start = prefix.rfind(" ") + 1
    if word_start and cell_len(prefix[word_start:]) <= max_width // 3:
        tail_start = word_start
    else:
        tail_start = max(len(prefix) - 1, 0)
    tail_width = max_width - cell_len(head)
    return [head + truncate_text(text[tail_start:], tail_width) for text in texts]
