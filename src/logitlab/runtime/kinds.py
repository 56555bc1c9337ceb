"""The column kinds. Each implements its parsing and formatting, and declares its capabilities."""

from typing import Protocol

import numpy as np
import pandas as pd

from .dates import (
    MICROSECONDS_PER_DAY,
    convert_numeric_dates,
    mask_invalid_times,
    match_date,
    match_time,
    parse_dates,
    parse_time_of_day,
)
from .errors import UserError
from .numbers import (
    BOOLEAN_VALUES,
    DURATION_UNIT,
    MINUTE_SECOND_UNIT,
    match_duration,
    match_number,
    parse_durations,
    parse_numbers,
)
from .parsing import CandidatePair, DigitFields, DigitGetter, ParseCandidates

_MINUTE_TOLERANCE = 1e-6  # keeps rounding error from truncating to the previous minute


class ParseOptions(Protocol):
    """The fields of a `Column` that `ColumnKind.parse_text` reads."""

    @property
    def unit(self) -> str: ...
    @property
    def scales_percent(self) -> bool: ...
    @property
    def allows_censored(self) -> bool: ...
    @property
    def century_start(self) -> int | None: ...
    @property
    def yearfirst(self) -> bool: ...
    @property
    def epoch_scale(self) -> float | None: ...


class ColumnKind:
    """The behavior that differs between kinds. Each kind is a singleton, so compare with `is`.

    Attributes:
        name: The kind's value in model.json, in dataset.types and in output.
    """

    name: str
    is_continuous = False  # raw values parse to floats
    is_temporal = False  # values are in days, and may have cycles
    has_trend = False  # values lie on an axis that is not periodic
    has_levels = False  # each row has exactly one level
    has_options = False  # each row has any number of options, which become derived features
    is_tokenized = False  # each row is a bag of tokens
    parsed_dtype_kinds = "fiu"  # the values of `dtype.kind` that need no parsing

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name.upper()

    def __reduce__(self) -> str:
        """Return the constant's name, so that pickle and deepcopy preserve identity."""
        return self.name.upper()

    @property
    def type_name(self) -> str:
        """The noun for one value in messages."""
        return self.name

    def select_convention(self, decimal: str | None, dayfirst: bool | None) -> bool | None:
        """Return whether the alternate convention applies, or None if no convention is set."""
        return dayfirst

    def check_ambiguous_values(self, candidates: ParseCandidates, raw_values: pd.Series) -> None:
        """Raise UserError if the ambiguous `candidates` cannot be resolved without a convention."""
        comma_indices = candidates.ambiguous_comma_indices
        if len(comma_indices):
            raise UserError(
                f"Column {raw_values.name!r} holds {raw_values.iloc[comma_indices[0]]}, where the "
                "comma could be a decimal or a thousands separator. Set the decimal separator: "
                "dataset.decimal=comma or dataset.decimal=point."
            )

    def parse_text(
        self, shape: str, get_digits: DigitGetter, options: ParseOptions
    ) -> CandidatePair | None:
        """Return both candidates of the strings that have `shape`, or None if it is invalid."""
        match = match_number(shape, options.unit)
        if match and (options.allows_censored or not match["limit"]):
            numbers = parse_numbers(match, get_digits(), options.scales_percent)
            return self._convert_candidates(numbers, options)
        if options.unit in (DURATION_UNIT, MINUTE_SECOND_UNIT):
            if match := match_duration(shape):
                return parse_durations(match, get_digits(), options.unit == MINUTE_SECOND_UNIT)
        return None

    def _convert_candidates(self, numbers: CandidatePair, options: ParseOptions) -> CandidatePair:
        """Convert numbers that were parsed from strings. Of two valid ones, use the smaller."""
        values = self.convert_numbers(np.asarray(np.fmin(*numbers)), options.epoch_scale)
        return values, values

    def convert_numbers(self, numbers: np.ndarray, epoch_scale: float | None) -> np.ndarray:
        """Convert `numbers` to values of this kind, or to NaN where they are invalid."""
        return numbers

    def convert_timestamps(self, days: np.ndarray) -> np.ndarray:
        """Convert timestamps, given as `days` since 1970, to values of this kind or to NaN."""
        return days * np.nan

    def convert_durations(self, seconds: np.ndarray) -> np.ndarray:
        """Convert durations, given in `seconds`, to values of this kind or to NaN."""
        return seconds * np.nan

    def to_parsed_dtype(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in a dtype of `parsed_dtype_kinds`."""
        return values

    def format_value(self, value: float, digit_count: int) -> str:
        return f"{value:.{digit_count}g}"

    def format_trend_term(self, name: str, display_name: str) -> str:
        """Return the name of the trend term, from a feature's `name` and `display_name`."""
        return display_name


class _NumericKind(ColumnKind):
    """Values are numbers. A boolean is 0 or 1, and a duration is in seconds."""

    name = "numeric"
    type_name = "number"
    is_continuous = True
    has_trend = True

    def select_convention(self, decimal: str | None, dayfirst: bool | None) -> bool | None:
        return None if decimal is None else decimal == ","

    def parse_text(
        self, shape: str, get_digits: DigitGetter, options: ParseOptions
    ) -> CandidatePair | None:
        boolean_value = BOOLEAN_VALUES.get(shape.lower())
        if boolean_value is not None:
            return boolean_value, boolean_value
        return super().parse_text(shape, get_digits, options)

    def _convert_candidates(self, numbers: CandidatePair, options: ParseOptions) -> CandidatePair:
        return numbers

    def convert_durations(self, seconds: np.ndarray) -> np.ndarray:
        return seconds


class _DateKind(ColumnKind):
    """Values are days since 1970 in UTC."""

    name = "date"
    is_continuous = True
    is_temporal = True
    has_trend = True
    parsed_dtype_kinds = "M"

    def check_ambiguous_values(self, candidates: ParseCandidates, raw_values: pd.Series) -> None:
        example = raw_values.iloc[candidates.ambiguous_indices[0]]
        raise UserError(
            f"Column {raw_values.name!r} holds {example}, where the day or the month could come "
            "first. Set the order: dataset.dayfirst=true or dataset.dayfirst=false."
        )

    def parse_text(
        self, shape: str, get_digits: DigitGetter, options: ParseOptions
    ) -> CandidatePair | None:
        if match := match_date(shape):
            return parse_dates(match, get_digits(), options.century_start, options.yearfirst)
        return super().parse_text(shape, get_digits, options)

    def convert_numbers(self, numbers: np.ndarray, epoch_scale: float | None) -> np.ndarray:
        return convert_numeric_dates(numbers, epoch_scale)

    def convert_timestamps(self, days: np.ndarray) -> np.ndarray:
        return days

    def to_parsed_dtype(self, values: np.ndarray) -> np.ndarray:
        microseconds = np.round(values * MICROSECONDS_PER_DAY).astype("timedelta64[us]")
        return microseconds + np.datetime64(0, "us")

    def format_value(self, value: float, digit_count: int) -> str:
        return "nan" if np.isnan(value) else str(np.datetime64(int(np.floor(value)), "D"))

    def format_trend_term(self, name: str, display_name: str) -> str:
        return f"{name} (days)"


class _TimeKind(ColumnKind):
    """Values are fractions of a day."""

    name = "time"
    is_continuous = True
    is_temporal = True

    def parse_text(
        self, shape: str, get_digits: DigitGetter, options: ParseOptions
    ) -> CandidatePair | None:
        if match := match_time(shape):
            microseconds = parse_time_of_day(DigitFields(match, get_digits()))
            day_fractions = mask_invalid_times(microseconds / MICROSECONDS_PER_DAY)
            return day_fractions, day_fractions
        match = match_date(shape)
        if match and match.groupdict().get("hour"):
            # The date is discarded, so any century and either valid candidate will do.
            timestamps = parse_dates(match, get_digits(), century_start=2000, yearfirst=False)
            day_fractions = np.fmin(*timestamps) % 1
            return day_fractions, day_fractions
        return super().parse_text(shape, get_digits, options)

    def convert_numbers(self, numbers: np.ndarray, epoch_scale: float | None) -> np.ndarray:
        return mask_invalid_times(numbers)

    def convert_timestamps(self, days: np.ndarray) -> np.ndarray:
        return days % 1

    def convert_durations(self, seconds: np.ndarray) -> np.ndarray:
        return mask_invalid_times(seconds / 86_400)

    def format_value(self, value: float, digit_count: int) -> str:
        if np.isnan(value):
            return "nan"
        hour, minute = divmod(int(value * 1440 + _MINUTE_TOLERANCE), 60)
        return f"{hour:02}:{minute:02}"


class _CategoricalKind(ColumnKind):
    name = "categorical"
    has_levels = True


class _ListKind(ColumnKind):
    name = "list"
    has_options = True


class _TextKind(ColumnKind):
    name = "text"
    is_tokenized = True


NUMERIC: ColumnKind = _NumericKind()
DATE: ColumnKind = _DateKind()
TIME: ColumnKind = _TimeKind()
CATEGORICAL: ColumnKind = _CategoricalKind()
LIST: ColumnKind = _ListKind()
TEXT: ColumnKind = _TextKind()
KINDS_BY_NAME = {kind.name: kind for kind in (NUMERIC, DATE, TIME, CATEGORICAL, LIST, TEXT)}
