"""Parse dates and times of day.

A date is a float count of days since 1970-01-01 in UTC. The patterns match shapes, in which every
digit is a 1; `parsing` defines shapes, `digits` and candidates.
"""

import re
import time
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from .parsing import CandidatePair, DigitFields, ParseCandidates

MICROSECONDS_PER_DAY = 86_400_000_000
CYCLE_PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0, "half day": 0.5}  # in days
VALID_DAY_RANGE = (-719_162, 2_932_897)  # the years 1 to 9999
# Spreadsheet serial dates from 1908 to 2173, and the serial date of 1970-01-01.
SERIAL_DATE_RANGE = (3000, 100_000)
UNIX_EPOCH_SERIAL_DATE = 25_569
# Unix times from 2001 to 2096. In no unit can they be serial dates or packed dates (20240131).
EPOCH_SECONDS_RANGE = (1e9, 4e9)
EPOCH_SCALES = (1.0, 1e3, 1e6, 1e9)  # units per second, from seconds to nanoseconds

_MIN_DATE_DIGIT_COUNT = 2  # a two-digit year, as in Feb-24
_MAX_RANGE_SPLIT_COUNT = 5  # bounds the separators at which a shape is tried as a date range
_MICROSECOND_TOLERANCE = 1e-4  # keeps rounding error from truncating to the previous microsecond
# Models of format 1 have no `century_start`. They resolve a two-digit year as dateutil does if the
# month is named, and otherwise as strptime does.
_DATEUTIL_PAST_YEAR_COUNT = 50
_STRPTIME_CENTURY_START = 1969

_MONTH_NAMES = (  # in English, German, French, Spanish, Italian, Portuguese and Dutch
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)


def _build_month_lookup() -> dict[str, int]:
    """Map each month name, and its prefixes of 3 to 5 letters, to the month number."""
    months_by_name = {}
    for month, names in enumerate(_MONTH_NAMES, 1):
        for name in names.split():
            for spelling in (name[:3], name[:4], name[:5], name):
                months_by_name[spelling] = month
    del months_by_name["jui"]  # ambiguous: juin or juillet
    return months_by_name


_MONTHS_BY_NAME = _build_month_lookup()
_PM_MARKERS = ("p", "P", "오후", "午後", "下午")

_MONTH = r"(?P<name>[^\W\d_]{3,10})\.?"
_DAY = r"(?P<day>1{1,2})(?:st|nd|rd|th|er|\.)?"
_YEAR = r"'?(?P<year>1111|11)"
_TIME_ZONE = (
    r" ?(?:(?P<utc>Z|UTC|GMT)|(?-i:[A-Z]{2,3}T))?"
    r"(?:(?P<offset_sign>[+-])(?P<offset_hour>1{1,2}):?(?P<offset_minute>11)?"
    r"(?: ?[(\[][^1()\[\]]+[)\]]| [A-Z]{3,4})?)?"  # the zone's name may follow its offset
)
# The group `part` is the fractional part of the seconds.
_TIME = (
    r"(?:(?P<meridiem_prefix>오전|오후|午前|午後|上午|下午) ?)?(?P<hour>1{1,2})"
    r"(?:(?:(?::|[시時时] ?)(?P<minute>11|1(?=[분分]))"
    r"(?:(?::|[분分] ?)(?P<second>11|1(?=[초秒]))(?:[.,](?P<part>1+))?)?[분分초秒]?)"
    r"|[시時时]|(?= ?[ap]\.?m))(?: ?(?P<meridiem_suffix>[ap])\.?m\.?)?" + _TIME_ZONE
)
# Each of these may be preceded by a weekday and followed by a time.
_CALENDAR_DATES = (
    # 2024-02-13
    r"(?P<year>1111)(?P<separator>[-/.]) ?(?P<month>1{1,2})(?P=separator) ?(?P<day>1{1,2})\.?",
    # 02/13/2024, 13.02.24 or 24/02/13: the convention determines the order of the fields
    r"(?P<leading>1{1,2})(?P<separator>[-/.])(?P<middle>1{1,2})(?P=separator)(?P<year>1111|11)",
    rf"{_DAY}(?: of | de |[ /-])?{_MONTH},?(?: de |[ /-])?{_YEAR}",  # 13 Feb 2024
    rf"{_MONTH}[ -]{_DAY}(?:,? |-){_YEAR}",  # Feb 13, 2024
    rf"(?P<year>1111)[ /-]{_MONTH}(?:[ /-]{_DAY})?",  # 2024-Feb-13
    rf"{_MONTH},?(?: de |[ /-])?{_YEAR}",  # Feb-24
    r"(?P<year>1111)[-/M](?P<month>1{1,2})",  # 2024-02
    r"(?P<month>1{1,2})[-/](?P<year>1111)",  # 02/2024
    r"(?P<year>1111)[ -]?Q(?P<quarter>1)",  # 2024 Q1
    r"Q(?P<quarter>1)[ /-](?P<year>1111)",  # Q1 2024
    # 2024년 2월 13일
    r"(?P<year>1111|11) ?[년年] ?(?P<month>1{1,2}) ?[월月](?: ?(?P<day>1{1,2}) ?[일日])?"
    r"(?: ?\(\w\)| \w요일)?",
)
_WEEKDAY_PREFIX = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME_SUFFIX = rf"(?:(?:[T ,:]+|,? at |(?<=[일日])){_TIME})?"
_ISO_WEEK_DATE = r"(?P<year>1111)-?W(?P<week>11)(?:-?(?P<weekday>1))?"  # 2024-W07-2
_ISO_BASIC_TIMESTAMP = (  # 20240213T093000Z
    r"(?P<year>1111)(?P<month>11)(?P<day>11)[T _](?P<hour>11):?(?P<minute>11)"
    rf"(?::?(?P<second>11)(?:[.,](?P<part>1+))?)?{_TIME_ZONE}"
)
_CTIME_TIMESTAMP = rf"\w+ {_MONTH} {_DAY} {_TIME} {_YEAR}"  # Tue Feb 13 09:30:00 2024
_DATE_PATTERNS = [
    *(re.compile(_WEEKDAY_PREFIX + date + _TIME_SUFFIX, re.IGNORECASE) for date in _CALENDAR_DATES),
    re.compile(_ISO_WEEK_DATE),
    re.compile(_ISO_BASIC_TIMESTAMP),
    re.compile(_CTIME_TIMESTAMP, re.IGNORECASE),
]
_RANGE_SEPARATOR_PATTERN = re.compile(r"/| ?[~] ?| - | to ")

match_time = re.compile(_TIME, re.IGNORECASE).fullmatch


@lru_cache(4096)
def match_date(shape: str) -> re.Match[str] | None:
    """Match `shape` as a date, or else as a date range, for which the start date is returned."""
    if shape.count("1") < _MIN_DATE_DIGIT_COUNT:
        return None
    if match := _match_single_date(shape):
        return match
    separators = list(_RANGE_SEPARATOR_PATTERN.finditer(shape))
    for separator in separators[:_MAX_RANGE_SPLIT_COUNT]:
        start_match = _match_single_date(shape[: separator.start()])
        if start_match and _match_single_date(shape[separator.end() :]):
            return start_match
    return None


def _match_single_date(shape: str) -> re.Match[str] | None:
    for pattern in _DATE_PATTERNS:
        if match := pattern.fullmatch(shape):
            month_name = match.groupdict().get("name")
            if month_name is None or month_name.lower() in _MONTHS_BY_NAME:
                return match
    return None


def has_day(match: re.Match[str]) -> bool:
    """Return whether a matched date has a day of the month, and not only a month or a quarter."""
    groups = match.groupdict()
    return bool(groups.get("day") or groups.get("leading"))


def detect_offsets(raw_values: pd.Series, candidates: ParseCandidates) -> set[bool]:
    """Return {True} if all dates have a UTC offset, {False} if none has, and both for a mixture.

    Dates that are given as numbers are ignored, so the result can be empty.
    """
    if raw_values.dtype.kind == "M":
        if np.isnan(candidates.primary_values).all():
            return set()
        return {getattr(raw_values.dt, "tz", None) is not None}
    has_offset_values = set()
    for shape in candidates.indices_by_shape:
        if match := match_date(shape):
            groups = match.groupdict()
            has_offset_values.add(bool(groups.get("utc") or groups.get("offset_sign")))
    return has_offset_values


def parse_time_of_day(fields: DigitFields) -> np.ndarray:
    """Return the time in `fields` as microseconds since midnight, ignoring any UTC offset.

    The result is NaN where the minute or the second is out of range. The hour is not bounded,
    because a duration can exceed a day.
    """
    hour = fields.parse_integer("hour")
    minute = fields.parse_integer("minute")
    second = fields.parse_integer("second")
    if meridiem := fields.get_text("meridiem_suffix") or fields.get_text("meridiem_prefix"):
        hour_offset = 12 if meridiem in _PM_MARKERS else 0
        hour = np.where(hour > 12, hour, hour % 12 + hour_offset)
    microseconds = (hour * 3600 + minute * 60 + second) * 1e6
    if decimal_places := len(fields.get_text("part")):
        fraction = fields.parse_decimal("part", decimal_places)
        microseconds += np.floor(fraction * 1e6 + _MICROSECOND_TOLERANCE)
    return np.where((minute < 60) & (second <= 60), microseconds, np.nan)  # 60 is a leap second


def _compute_epoch_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return the days since 1970 of Gregorian dates, or NaN where a date does not exist."""
    is_valid_month = (month >= 1) & (month <= 12) & (year >= 1) & (year <= 9999)
    month_starts = _compute_month_starts()
    month_indices = np.where(is_valid_month, year * 12 + month - 1, 0)
    days = month_starts[month_indices] + (day - 1)
    is_valid = is_valid_month & (day >= 1) & (days < month_starts[month_indices + 1])
    return np.where(is_valid, days, np.nan)


@lru_cache(1)
def _compute_month_starts() -> np.ndarray:
    """Return the days since 1970 of each month's first day, indexed by `year * 12 + month - 1`."""
    months = np.arange(-1970 * 12, (10_000 - 1970) * 12 + 1).astype("datetime64[M]")
    return months.astype("datetime64[D]").astype(np.int64)


def parse_dates(
    match: re.Match[str], digits: np.ndarray, century_start: int | None, yearfirst: bool
) -> CandidatePair:
    """Return the month-first and the day-first candidates of the dates with one shape.

    Args:
        match: The result of `match_date` for the shape.
        digits: The digits of the dates, of shape `(value_count, digit_count)`.
        century_start: The first of the 100 years that a two-digit year can denote.
        yearfirst: Whether a date such as 24/02/13 starts with its year.
    """
    fields = DigitFields(match, digits)
    has_two_digit_year = len(match["year"]) == 2
    has_leading_year = yearfirst and has_two_digit_year and len(fields.get_text("leading")) == 2
    month_name = fields.get_text("name").lower()
    year = fields.parse_integer("leading" if has_leading_year else "year")
    if has_two_digit_year:
        if century_start is None:
            century_start = _get_default_century_start(bool(month_name))
        year = century_start + (year - century_start) % 100
    if fields.get_text("week"):
        days = _parse_week_dates(fields, year)
        return days, days

    microseconds: Any = _parse_utc_time(fields) if fields.get_text("hour") else 0

    def compute_days(month: np.ndarray, day: np.ndarray) -> np.ndarray:
        midnight = _compute_epoch_days(year, month, day) * MICROSECONDS_PER_DAY
        return (midnight + microseconds) / MICROSECONDS_PER_DAY

    if has_leading_year:  # the trailing group, `year`, then holds the day
        days = compute_days(fields.parse_integer("middle"), fields.parse_integer("year"))
        return days, days
    if fields.get_text("leading"):
        leading = fields.parse_integer("leading")
        middle = fields.parse_integer("middle")
        # A date with periods, such as 01.02.2024, is always day-first.
        month_first = np.nan if match["separator"] == "." else compute_days(leading, middle)
        return month_first, compute_days(middle, leading)
    if fields.get_text("quarter"):
        month = 3 * fields.parse_integer("quarter") - 2
    else:
        month = fields.parse_integer("month", default=_MONTHS_BY_NAME.get(month_name, 0))
    days = compute_days(month, fields.parse_integer("day", default=1))
    return days, days


def _get_default_century_start(has_month_name: bool) -> int:
    if has_month_name:
        return time.gmtime().tm_year - _DATEUTIL_PAST_YEAR_COUNT
    return _STRPTIME_CENTURY_START


def _parse_utc_time(fields: DigitFields) -> np.ndarray:
    """Return the time of day minus the UTC offset, in microseconds. A time after 24:00 is NaN."""
    microseconds = parse_time_of_day(fields)
    microseconds = np.where(microseconds <= MICROSECONDS_PER_DAY, microseconds, np.nan)
    offset = fields.parse_integer("offset_hour") * 60 + fields.parse_integer("offset_minute")
    microseconds_per_minute = -60e6 if fields.match["offset_sign"] == "-" else 60e6
    microseconds -= offset * microseconds_per_minute
    return microseconds


def _parse_week_dates(fields: DigitFields, year: np.ndarray) -> np.ndarray:
    """Return the days since 1970 of ISO 8601 week dates. The default weekday is Monday."""
    week = fields.parse_integer("week")
    weekday = fields.parse_integer("weekday", default=1)
    # Week 1 contains January 4, and day 0 was a Thursday, 3 days after a Monday.
    january_4 = _compute_epoch_days(year, np.array(1), np.array(4))
    first_monday = january_4 - (january_4 + 3) % 7
    days = first_monday + 7 * (week - 1) + weekday - 1
    is_valid = (week >= 1) & (week <= 53) & (weekday >= 1) & (weekday <= 7)
    return np.where(is_valid, days, np.nan)


def convert_packed_dates(values: np.ndarray) -> np.ndarray:
    """Return the days since 1970 of numbers of the form YYYYMMDD or YYYYMMDDhhmmss, or else NaN."""
    has_8_to_14_digits = (values >= 1e7) & (values < 1e14) & (values == np.floor(values))
    packed_dates = np.where(has_8_to_14_digits, values, 0).astype(np.int64)
    day_fraction = np.zeros(())
    has_time = packed_dates >= 10**13
    if has_time.any():
        packed_dates, packed_times = np.divmod(packed_dates, np.where(has_time, 10**6, 1))
        hour = packed_times // 10_000
        minute = packed_times // 100 % 100
        second = packed_times % 100
        is_valid = (hour < 24) & (minute < 60) & (second < 60)
        day_fraction = np.where(is_valid, (hour * 3600 + minute * 60 + second) / 86_400, np.nan)
    year = packed_dates // 10_000
    month = packed_dates // 100 % 100
    day = packed_dates % 100
    return _compute_epoch_days(year, month, day) + day_fraction


def convert_numeric_dates(values: np.ndarray, epoch_scale: float | None) -> np.ndarray:
    """Convert numbers to days since 1970, or to NaN where they are not dates.

    With `epoch_scale`, `values` are Unix times with that many units per second. Without it, the
    magnitude of each value distinguishes a spreadsheet serial date, a packed date such as 20240131
    and a Unix time within `EPOCH_SECONDS_RANGE`.
    """
    if epoch_scale:
        days = values / (epoch_scale * 86_400)
        min_day, max_day = VALID_DAY_RANGE
        return np.where((days >= min_day) & (days < max_day), days, np.nan)

    days = convert_packed_dates(values)
    min_seconds, max_seconds = EPOCH_SECONDS_RANGE
    if np.any(values >= min_seconds):
        for scale in EPOCH_SCALES:
            is_unix_time = (values >= scale * min_seconds) & (values < scale * max_seconds)
            days = np.where(is_unix_time, values / (scale * 86_400), days)
    min_serial, max_serial = SERIAL_DATE_RANGE
    is_serial_date = (values >= min_serial) & (values < max_serial)
    return np.where(is_serial_date, values - UNIX_EPOCH_SERIAL_DATE, days)


def mask_invalid_times(day_fractions: np.ndarray) -> np.ndarray:
    """Replace the `day_fractions` outside [0, 1] by NaN."""
    return np.where((day_fractions >= 0) & (day_fractions <= 1), day_fractions, np.nan)
