"""Infer a column's kind and format from a sample of its raw values.

Shared parameters:
    sentinels: The strings in `dataset.missing`. Non-numeric ones are no evidence of the kind.
    is_quantity: Whether the column is the sample weight or the split's time, so it has no codes.
    has_decimal_comma: Whether `dataset.decimal=comma` is set, so that 1,2 is 1.2 and not a list.
    value_counts: The row count of each distinct string, from `count_raw_values`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from logitlab.data.category_codes import (
    are_alphanumeric_codes,
    are_digit_codes,
    are_integer_codes,
    are_numbered_answers,
)
from logitlab.data.column_names import is_duration_name
from logitlab.data.date_formats import (
    PROVISIONAL_CENTURY_START,
    find_implausible_months,
    infer_century_start,
    is_year_first,
)
from logitlab.data.free_text import is_free_text
from logitlab.data.numeric_dates import build_date_feature, infer_numeric_date
from logitlab.data.raw_values import (
    count_raw_values,
    find_censored_indices,
    find_shape_indices,
    sample_raw_values,
)
from logitlab.data.separators import infer_separator, select_separator
from logitlab.errors import UserError
from logitlab.runtime.column import Column
from logitlab.runtime.dates import match_date, match_time
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, DATE, LIST, NUMERIC, TEXT, TIME, ColumnKind
from logitlab.runtime.normalization import PLAIN_NUMBER_REGEX, normalize_text, to_clean_string
from logitlab.runtime.numbers import DURATION_UNIT, MINUTE_SECOND_UNIT, match_duration, match_number
from logitlab.runtime.parsing import compute_shape

TIME_CYCLES = ["day", "half day"]
MAX_SCALE_LEVEL_COUNT = 10  # up to this many distinct values may be the levels of an ordinal scale
MAX_TIME_SLOT_COUNT = 6  # up to this many distinct times of day are categories
APPEARANCE_SAMPLE_SIZE = 50  # the values that decide whether a column looks numeric to the user
UNIT_FRACTION_THRESHOLD = 0.8  # of the distinct values, which must have the column's unit
# 12% is 0.12 unless over MAX_LARGE_VALUE_FRACTION of the other numbers exceed MAX_PROPORTION.
MAX_PROPORTION = 1.5
MAX_LARGE_VALUE_FRACTION = 0.1

# A format tolerates this count or this fraction of unparsable rows, whichever is larger.
MAX_UNPARSED_ROW_COUNT = 2
MAX_UNPARSED_ROW_FRACTION = 0.1
MAX_PLACEHOLDER_COUNT = 5  # or this many distinct unparsable values, in under half of the rows
# If they are in half of the rows or more, the limits on distinct values are stricter.
MAX_MAJORITY_PLACEHOLDER_COUNT = 3
MIN_MINORITY_VALUE_COUNT = 21
# In a scale, an unparsable value with this count and fraction of the rows is a level, such as 3+.
MIN_LEVEL_ROW_COUNT = 5
MIN_LEVEL_ROW_FRACTION = 0.05

_NUMBER_WITH_UNIT_REGEX = re.compile(
    r"(?:[<>≤≥]=? ?)?[-+]?[0-9][0-9.,]* ?([^\W\d_]{1,8}(?:/[^\W\d_]+)?[23²³]?|°[CF]?)"
)
_DIGIT_MASK_REGEX = re.compile(r"(?i)x+")  # as in the postal code 017xx


def infer_feature(
    raw_values: pd.Series, sentinels: Collection[str], is_quantity: bool, has_decimal_comma: bool
) -> Feature:
    """Infer the kind and format of a column, including lists and free text."""
    feature = infer_scalar_feature(raw_values, sentinels, is_quantity, has_decimal_comma)
    if feature.is_continuous or raw_values.dtype.kind not in "OU":
        return feature
    if separator := infer_separator(raw_values):
        return Feature(feature.name, LIST, separator=separator)
    return Feature(feature.name, TEXT) if is_free_text(raw_values) else feature


def infer_scalar_feature(
    raw_values: pd.Series, sentinels: Collection[str], is_quantity: bool, has_decimal_comma: bool
) -> Feature:
    """Infer a numeric, date, time or categorical feature. `choose_convention` completes it."""
    name = str(raw_values.name)
    categorical = Feature(name, CATEGORICAL)
    if raw_values.dtype == "category" and raw_values.cat.categories.dtype.kind == "f":
        raw_values = raw_values.astype(float)
    if pd.api.types.is_bool_dtype(raw_values.dtype) or raw_values.dtype == "category":
        return categorical

    sample = sample_raw_values(raw_values)
    feature = _infer_from_dtype(name, sample)
    if feature is None:
        value_counts = count_raw_values(sample, sentinels)
        feature = _infer_from_strings(name, value_counts, is_quantity or has_decimal_comma)
    if feature is None:
        return categorical
    if feature.kind is NUMERIC and not feature.unit:
        values = feature.parse_candidates(sample).select_values(None)
        feature = infer_numeric_date(name, values) or feature
        if feature.kind is NUMERIC and not is_quantity and are_integer_codes(sample, values):
            return categorical
    return _complete_format(feature, sample)


def build_declared_feature(
    raw_values: pd.Series, kind: ColumnKind, sentinels: Collection[str]
) -> Feature:
    """Return the feature of the declared `kind` whose format parses the most `raw_values`.

    Raises:
        UserError: If no format parses half of them.
    """
    name = str(raw_values.name)
    if kind.has_options:
        return Feature(name, kind, separator=select_separator(raw_values))
    if not kind.is_continuous:
        return Feature(name, kind)

    sample = sample_raw_values(raw_values)
    value_counts = count_raw_values(sample, sentinels)
    texts = pd.Series(list(value_counts), dtype=object)

    def count_unparsed_rows(feature: Feature) -> int:
        is_unparsed = np.isnan(feature.parse_candidates(texts).select_values(None))
        return sum(value_counts[text] for text in texts[is_unparsed])

    feature = min(_list_declared_formats(name, kind, value_counts), key=count_unparsed_rows)
    if count_unparsed_rows(feature) > value_counts.total() / 2:
        raise UserError(
            f"dataset.types makes {name!r} {kind}, but most of its values are not "
            f"{feature.type_name}s, such as {feature.select_unparsable(sample).iloc[0]}."
        )
    return _complete_format(feature, sample)


def describe_inferred_kind(
    feature: Feature, raw_values: pd.Series
) -> tuple[str, ColumnKind] | None:
    """Describe an inferred `feature` whose kind may surprise the user.

    Returns:
        The description and the kind that `raw_values` appear to have, or None if that is the
        inferred kind.
    """
    if feature.kind is LIST:
        return "Read as lists, with an indicator for each option", CATEGORICAL
    if feature.unit in (DURATION_UNIT, MINUTE_SECOND_UNIT) and raw_values.dtype.kind != "m":
        return "Read as durations in seconds", TIME
    if feature.kind is DATE and _has_numeric_appearance(raw_values):
        return "Numbers read as dates", NUMERIC
    if feature.kind is CATEGORICAL and _has_numeric_appearance(raw_values):
        return "Numbers read as categories", NUMERIC
    return None


def parse_sentinel_values(feature: Feature, sentinels: Sequence[str]) -> list[float | str]:
    """Return the distinct `sentinels`: parsed as `feature` where possible, and else as strings."""
    parser = replace(feature, decimal=".", allows_censored=False, has_utc_offset=None)
    values = parser.parse_values(pd.Series(sentinels, dtype=object, name="dataset.missing"))
    parsed_sentinels: list[float | str] = []
    for text, value in zip(sentinels, values.tolist(), strict=True):
        if not np.isnan(value):
            parsed_sentinels.append(value)
        elif normalize_text(text):
            parsed_sentinels.append(text)
    return list(dict.fromkeys(parsed_sentinels))


def parse_sample_weight(raw_values: pd.Series, feature: Feature) -> np.ndarray:
    """Parse the `dataset.weight` column. Raise UserError for a negative or missing weight."""
    sample_weight = replace(feature, kind=NUMERIC, allows_censored=False).parse_values(raw_values)
    is_invalid = ~(sample_weight >= 0)
    if is_invalid.any():
        invalid_values = raw_values[is_invalid]
        raise UserError(
            f"dataset.weight needs numbers of 0 or more, but {feature.name!r} has "
            f"{invalid_values.iloc[0]} on line {invalid_values.index[0]}. Correct that value."
        )
    return sample_weight


def _infer_from_dtype(name: str, sample: pd.Series) -> Feature | None:
    if sample.dtype.kind == "M":
        return Feature(name, DATE)
    if sample.dtype.kind == "m":
        return Feature(name, NUMERIC, unit=DURATION_UNIT)
    if pd.api.types.is_numeric_dtype(sample.dtype):
        return Feature(name, NUMERIC, allows_censored=True)
    return None


def _infer_from_strings(
    name: str, value_counts: Counter[str], is_comma_numeric: bool
) -> Feature | None:
    """Return the acceptable format with the fewest unparsed rows, or None for a category.

    The first format wins a tie. If `is_comma_numeric`, a value such as 1,2 is never a list.
    """
    if are_digit_codes(name, value_counts) or are_alphanumeric_codes(value_counts):
        return None
    if not is_comma_numeric and are_numbered_answers(value_counts):
        return None

    best_feature = None
    min_unparsed_count = value_counts.total()
    for feature in _iter_plausible_formats(name, value_counts):
        unparsed_counts = _count_unparsed_values(feature, value_counts)
        is_better = unparsed_counts.total() < min_unparsed_count
        if is_better and _is_acceptable_format(value_counts, unparsed_counts):
            best_feature = feature
            min_unparsed_count = unparsed_counts.total()
    if best_feature and best_feature.kind is TIME and len(value_counts) <= MAX_TIME_SLOT_COUNT:
        return None
    return best_feature


def _iter_plausible_formats(name: str, value_counts: Counter[str]) -> Iterator[Feature]:
    """Yield a feature for each format that matches some value, in order of priority."""
    shapes = {compute_shape(text) for text in value_counts}
    unit = _infer_shared_unit(value_counts)
    if any(match_number(shape, unit) for shape in shapes):
        yield Feature(name, NUMERIC, unit=unit, allows_censored=True)
    if any(map(match_date, shapes)):
        yield _add_year_format(Feature(name, DATE), value_counts)
    may_be_duration = len(value_counts) > MAX_SCALE_LEVEL_COUNT and any(map(match_duration, shapes))
    if any(map(match_time, shapes)) and not (may_be_duration and is_duration_name(name)):
        yield Feature(name, TIME, cycles=TIME_CYCLES)
    if may_be_duration:
        yield Feature(name, NUMERIC, unit=_select_duration_unit(value_counts))


def _list_declared_formats(
    name: str, kind: ColumnKind, value_counts: Counter[str]
) -> list[Feature]:
    """Return a feature for each format of the continuous `kind`, in order of priority."""
    if kind is NUMERIC:
        frequent_unit, _ = _find_most_frequent_unit(value_counts)
        units = "", frequent_unit, _select_duration_unit(value_counts)
        return [Feature(name, NUMERIC, unit=unit, allows_censored=True) for unit in units]
    if kind is DATE:
        texts = pd.Series(list(value_counts), dtype=object)
        numbers = Column(name, NUMERIC).parse_candidates(texts).select_values(None)
        return [_add_year_format(build_date_feature(name, numbers), value_counts)]
    return [Feature(name, TIME, cycles=TIME_CYCLES)]


def _count_unparsed_values(feature: Feature, value_counts: Counter[str]) -> Counter[str]:
    """Return the entries of `value_counts` that are not valid values of `feature`."""
    texts = list(value_counts)
    candidates = feature.parse_candidates(pd.Series(texts, dtype=object))
    is_unparsed = np.isnan(candidates.select_values(None))
    if feature.kind is DATE:
        is_unparsed |= find_implausible_months(candidates)
    else:
        censored_indices = find_censored_indices(candidates)
        if len(texts) - len(censored_indices) <= MAX_SCALE_LEVEL_COUNT:
            is_unparsed[censored_indices] = True  # a scale such as <1, 1, 2, >2
    unparsed_texts = (texts[index] for index in np.flatnonzero(is_unparsed))
    return Counter({text: value_counts[text] for text in unparsed_texts})


def _is_acceptable_format(value_counts: Counter[str], unparsed_counts: Counter[str]) -> bool:
    """Return whether `unparsed_counts` are few enough to be typing errors or placeholders."""
    row_count = value_counts.total()
    unparsed_row_count = unparsed_counts.total()
    parsed_value_count = len(value_counts) - len(unparsed_counts)
    if unparsed_row_count >= row_count / 2:
        return (
            parsed_value_count >= MIN_MINORITY_VALUE_COUNT
            and len(unparsed_counts) <= MAX_MAJORITY_PLACEHOLDER_COUNT
        )

    may_be_scale = parsed_value_count <= MAX_SCALE_LEVEL_COUNT
    min_level_size = max(MIN_LEVEL_ROW_COUNT, MIN_LEVEL_ROW_FRACTION * row_count)
    if may_be_scale and max(unparsed_counts.values(), default=0) >= min_level_size:
        return False  # a scale with a non-numeric level, such as 0, 1, 2, 3+
    if unparsed_row_count <= max(MAX_UNPARSED_ROW_COUNT, MAX_UNPARSED_ROW_FRACTION * row_count):
        return True
    return not may_be_scale and len(unparsed_counts) <= MAX_PLACEHOLDER_COUNT


def _select_duration_unit(value_counts: Counter[str]) -> str:
    """Return the unit of 59:30: minutes if a value is like 1:02:03 or 1:23.4, and else hours."""
    shapes = {compute_shape(text) for text in value_counts}
    matches = filter(None, map(match_duration, shapes))
    has_seconds = any(match["second"] or match["part"] for match in matches)
    return MINUTE_SECOND_UNIT if has_seconds else DURATION_UNIT


def _find_most_frequent_unit(value_counts: Counter[str]) -> tuple[str, int]:
    """Return the unit that the most distinct values have and their count, or ("", 0)."""
    matches = filter(None, map(_NUMBER_WITH_UNIT_REGEX.fullmatch, value_counts))
    unit_counts = Counter(match[1] for match in matches)
    return unit_counts.most_common(1)[0] if unit_counts else ("", 0)


def _infer_shared_unit(value_counts: Counter[str]) -> str:
    """Return the unit that nearly all distinct values have, such as kg, or ""."""
    unit, value_count = _find_most_frequent_unit(value_counts)
    if value_count <= max(MAX_SCALE_LEVEL_COUNT, UNIT_FRACTION_THRESHOLD * len(value_counts)):
        return ""
    if not _DIGIT_MASK_REGEX.fullmatch(unit):
        return unit
    is_multiplier = len(unit) == 1 and any("." in text for text in value_counts)  # as in 1.5x
    return unit if is_multiplier else ""


def _add_year_format(feature: Feature, value_counts: Counter[str]) -> Feature:
    """Set the field order of a date, and a century that `_complete_format` will replace."""
    yearfirst = is_year_first(list(value_counts))
    return replace(feature, century_start=PROVISIONAL_CENTURY_START, yearfirst=yearfirst)


def _complete_format(feature: Feature, sample: pd.Series) -> Feature:
    """Set the percent scaling of a number, or the century of a date."""
    if feature.kind is NUMERIC and not feature.unit:
        return replace(feature, scales_percent=_should_scale_percent(feature, sample))
    if feature.kind is DATE:
        return replace(feature, century_start=infer_century_start(feature, sample))
    return feature


def _should_scale_percent(feature: Feature, sample: pd.Series) -> bool:
    """Return whether the values without a percent sign, if any, are like 0.12 rather than 12."""
    candidates = feature.parse_candidates(sample)
    magnitudes = np.abs(np.fmin(candidates.primary_values, candidates.alternate_values))
    percent_shapes = [shape for shape in candidates.indices_by_shape if "%" in shape]
    magnitudes[find_shape_indices(candidates, percent_shapes)] = 0
    large_count = np.count_nonzero(magnitudes > MAX_PROPORTION)
    return bool(large_count <= MAX_LARGE_VALUE_FRACTION * np.count_nonzero(magnitudes > 0))


def _has_numeric_appearance(raw_values: pd.Series) -> bool:
    """Return whether most of the first non-missing values are plain numbers."""
    if raw_values.dtype.kind not in "fiuOU" or raw_values.dtype == "category":
        return False
    sample = sample_raw_values(raw_values).dropna().head(APPEARANCE_SAMPLE_SIZE)
    numbers = [
        text for text in map(to_clean_string, sample) if re.fullmatch(PLAIN_NUMBER_REGEX, text)
    ]
    return len(numbers) > len(sample) / 2
