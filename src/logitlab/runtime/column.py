"""Parse the raw values of a column, in the format that was inferred at training."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .dates import detect_offsets
from .errors import UserError
from .kinds import ColumnKind
from .parsing import CandidatePair, DigitGetter, ParseCandidates, parse_raw_values


@dataclass(frozen=True)
class Column:
    """The kind and the input format of one column.

    Attributes:
        decimal: The decimal separator, "." or ",", which resolves 1,234. None if it is unknown.
        unit: A suffix that numbers may have, such as "kg", or a duration unit from `numbers`.
        dayfirst: Whether 01/02/2024 is February 1. None if that is unknown.
        scales_percent: Whether 12% is 0.12 and not 12.
        allows_censored: Whether a censored value such as <5 is parsed as 5, and not as missing.
        century_start: The first of the 100 years that a two-digit year can denote.
        yearfirst: Whether the year of 24/02/13 is 24.
        has_utc_offset: Whether the training timestamps had a UTC offset. None disables the check,
            as when the training dates had no times.
        epoch_scale: The units per second, if the column holds Unix times.
    """

    name: str
    kind: ColumnKind
    decimal: str | None = None
    unit: str = ""
    dayfirst: bool | None = None
    scales_percent: bool = False
    allows_censored: bool = False
    century_start: int | None = None
    yearfirst: bool = False
    has_utc_offset: bool | None = None
    epoch_scale: float | None = None

    @property
    def is_continuous(self) -> bool:
        return self.kind.is_continuous

    @property
    def type_name(self) -> str:
        return self.kind.type_name

    @property
    def uses_alternate_convention(self) -> bool | None:
        """Whether the column has a decimal comma or day-first dates. None if that is unknown."""
        return self.kind.select_convention(self.decimal, self.dayfirst)

    def parse_values(self, raw_values: pd.Series) -> np.ndarray:
        """Parse `raw_values` under this column's convention, into a `(row_count,)` float array."""
        return self.resolve_candidates(self.parse_candidates(raw_values), raw_values)

    def parse_candidates(self, raw_values: pd.Series) -> ParseCandidates:
        """Parse `raw_values` under both conventions. Training and prediction both parse here.

        A duration becomes seconds, a date becomes days since 1970 in UTC, and a time becomes a
        fraction of a day. A missing or unparsable value becomes NaN.
        """
        dtype_kind = raw_values.dtype.kind
        if dtype_kind == "M":
            if not isinstance(raw_values.dtype, np.dtype):  # time-zone-aware or Arrow-backed
                raw_values = pd.to_datetime(raw_values, utc=True).dt.tz_localize(None)
            time_since_epoch = raw_values.to_numpy("datetime64[us]") - np.datetime64(0, "us")
            days = time_since_epoch / np.timedelta64(1, "D")
            return ParseCandidates.from_values(self.kind.convert_timestamps(days))
        if dtype_kind == "m":
            seconds = raw_values.dt.total_seconds().to_numpy(float, na_value=np.nan)
            return ParseCandidates.from_values(self.kind.convert_durations(seconds))
        return parse_raw_values(raw_values, self._parse_shape, self.convert_numbers)

    def convert_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Convert raw values of a numeric type to this column's values."""
        return self.kind.convert_numbers(numbers, self.epoch_scale)

    def _parse_shape(self, shape: str, get_digits: DigitGetter) -> CandidatePair | None:
        return self.kind.parse_text(shape, get_digits, self)

    def resolve_candidates(self, candidates: ParseCandidates, raw_values: pd.Series) -> np.ndarray:
        """Select the `candidates` of this column's convention, or the primary ones if it has none.

        Raises:
            UserError: If the presence of a UTC offset differs from training, or if a value such as
                1,234 or 01/02/2024 is ambiguous and the column has no convention.
        """
        if self.has_utc_offset is not None:
            self._check_utc_offsets(candidates, raw_values)
        uses_alternate = self.uses_alternate_convention
        has_parsed_strings = bool(candidates.indices_by_shape)
        if uses_alternate is None and has_parsed_strings and len(candidates.ambiguous_indices):
            self.kind.check_ambiguous_values(candidates, raw_values)
        return candidates.select_values(uses_alternate)

    def _check_utc_offsets(self, candidates: ParseCandidates, raw_values: pd.Series) -> None:
        has_offset_values = detect_offsets(raw_values, candidates)
        if self.has_utc_offset and False in has_offset_values:
            raise UserError(
                f"Column {raw_values.name!r} has times without a UTC offset, but the model was "
                "trained on times with one. Add the offset, as in 2024-02-13 09:30+09:00."
            )
        if not self.has_utc_offset and True in has_offset_values:
            raise UserError(
                f"Column {raw_values.name!r} has times with a UTC offset, but the model was "
                "trained on times without one. Give them in its time zone, with no offset."
            )

    def format_value(self, value: float | str, digit_count: int = 6) -> str:
        """Format a parsed `value` for display. A number has `digit_count` significant digits."""
        return value if isinstance(value, str) else self.kind.format_value(value, digit_count)
