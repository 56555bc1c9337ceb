"""Encode the target column as class indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.data.factorization import FactorizedColumn
from logitlab.errors import UserError, format_list
from logitlab.runtime.column import Column
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, NUMERIC
from logitlab.runtime.model import Label
from logitlab.runtime.normalization import normalize_text

MAX_CLASS_COUNT = 1000
# A target with more distinct spellings is rejected without the cost of merging them.
MAX_SPELLING_COUNT = 20 * MAX_CLASS_COUNT
# The target is numeric if over this fraction of its first NUMERIC_SAMPLE_SIZE values are numbers.
NUMERIC_FRACTION_THRESHOLD = 0.9
NUMERIC_SAMPLE_SIZE = 2000
# Over MAX_SPARSE_CLASS_COUNT values whose median row count is lower than this are not classes.
MIN_MEDIAN_CLASS_SIZE = 5
MAX_SPARSE_CLASS_COUNT = 20
MAX_FRACTIONAL_CLASS_COUNT = 10  # more values with decimals are a regression target
# The first of two classes is the positive one if its proportion is lower than this.
MINORITY_THRESHOLD = 0.4
_POSITIVE_NEGATIVE_PAIRS = (
    ("yes", "no"),
    ("y", "n"),
    ("true", "false"),
    ("t", "f"),
    ("1", "0"),
    ("pass", "fail"),
)


@dataclass(frozen=True)
class EncodedLabels:
    """`codes` is each row's index into the sorted `classes`, or -1 if its label is missing."""

    classes: list[Label]
    codes: np.ndarray


def parse_labels(raw_values: pd.Series, is_declared_categorical: bool) -> EncodedLabels:
    """Encode the target column `raw_values`.

    Raises:
        UserError: If it has fewer than 2 or more than `MAX_CLASS_COUNT` classes or, unless
            `is_declared_categorical`, if it looks like a regression target, an id or free text.
    """
    column = FactorizedColumn.from_series(raw_values)
    if len(column.unique_values) <= MAX_SPELLING_COUNT:
        column = column.merge_spelling_variants()
    class_names = [text for text in column.unique_values if text]
    class_sizes = column.value_counts[: len(class_names)]
    _validate_classes(raw_values.name, class_names, class_sizes, is_declared_categorical)
    codes = np.where(column.codes < len(class_names), column.codes, -1)
    return EncodedLabels(_restore_label_types(class_names), codes)


def _validate_classes(
    target: object, class_names: list[str], class_sizes: np.ndarray, is_declared_categorical: bool
) -> None:
    class_count = len(class_names)
    if class_count < 2:
        problem = f"only one class, {class_names[0]}" if class_names else "no labels"
        raise UserError(f"The target {target!r} has {problem}. A model needs two classes or more.")

    sample = pd.Series(class_names[:NUMERIC_SAMPLE_SIZE], dtype=object)
    candidates = Column("", NUMERIC).parse_candidates(sample)
    numbers = np.fmin(candidates.primary_values, candidates.alternate_values)
    is_numeric = np.isfinite(numbers).mean() > NUMERIC_FRACTION_THRESHOLD
    has_decimals = is_numeric and (numbers % 1 > 0).any()

    if class_count > MAX_CLASS_COUNT:
        ending = f"; the limit is {MAX_CLASS_COUNT:,} classes"
    elif is_declared_categorical or _are_plausible_classes(class_sizes, is_numeric, has_decimals):
        return
    else:
        ending = ", or name it in dataset.categorical if these really are classes"
    advice = (
        "That is a regression problem, and logitlab predicts classes. Bin its values"
        if is_numeric
        else "It looks like an identifier or free text. Choose another dataset.target"
    )
    raise UserError(f"The target {target!r} has {class_count:,} distinct values. {advice}{ending}.")


def _are_plausible_classes(class_sizes: np.ndarray, is_numeric: bool, has_decimals: bool) -> bool:
    """Return whether values with the row counts `class_sizes` repeat enough to be classes."""
    class_count = len(class_sizes)
    row_count = class_sizes.sum()
    if class_count == row_count and row_count > 2:
        return False
    if has_decimals and class_count > min(MAX_FRACTIONAL_CLASS_COUNT, row_count / 2):
        return False
    if class_count <= MAX_SPARSE_CLASS_COUNT or np.median(class_sizes) >= MIN_MEDIAN_CLASS_SIZE:
        return True
    return not is_numeric and class_count <= row_count / 2


def _restore_label_types(class_names: list[str]) -> list[Label]:
    """Convert `class_names` to bool, int or float, if all of them convert without loss."""
    if class_names == ["False", "True"]:
        return [False, True]
    keys = [normalize_text(name) for name in class_names]
    is_zero_padded = any(re.match("0[0-9]", name) for name in class_names)
    if len(set(keys)) == len(keys) and not is_zero_padded:
        if all(re.fullmatch("-?[0-9]{1,18}", key) for key in keys):
            return [int(key) for key in keys]
        if all(re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", key) for key in keys):
            return [float(key) for key in keys]
    return list(class_names)


def match_classes(names: Sequence[Label], classes: Sequence[Label]) -> np.ndarray:
    """Return the index in `classes` of each name, in any spelling, or `len(classes)` if absent."""
    if not names:
        return np.empty(0, np.int32)
    feature = Feature("", CATEGORICAL, levels=list(map(str, classes)))
    return feature.encode_levels(pd.Series(list(map(str, names))))


def select_positive_index(
    positive_name: str | None, classes: list[Label], class_sizes: np.ndarray
) -> int:
    """Return the index of the positive class. `positive_name` is `dataset.positive`."""
    if positive_name is None:
        return _infer_positive_index(classes, class_sizes)
    (index,) = match_classes([positive_name], classes)
    if len(classes) > 2 or index == len(classes):
        raise UserError(
            f"dataset.positive={positive_name} must name one of exactly two classes. "
            f"The classes are: {format_list(classes)}."
        )
    return int(index)


def _infer_positive_index(classes: list[Label], class_sizes: np.ndarray) -> int:
    """Of two classes, select the affirmative one, else a clear minority. Default to the last."""
    if len(classes) != 2:
        return len(classes) - 1
    keys = [normalize_text(str(label)) for label in classes]
    for positive, negative in _POSITIVE_NEGATIVE_PAIRS:
        if set(keys) == {positive, negative}:
            return keys.index(positive)
    return 0 if class_sizes[0] < MINORITY_THRESHOLD * class_sizes.sum() else 1
