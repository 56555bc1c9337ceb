"""Parse numbers and durations.

The patterns match shapes, in which every digit is a 1; `parsing` defines shapes, `digits` and
candidates.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from .dates import parse_time_of_day
from .parsing import CandidatePair, DigitFields, compute_shape

MAX_EXACT_DIGIT_COUNT = 15  # a double cannot represent every number with more digits
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
# The values of `Column.unit` that mark a column of durations.
DURATION_UNIT = "(seconds)"  # 1:30 is 5,400 seconds
MINUTE_SECOND_UNIT = "(seconds from m:ss)"  # 1:30 is 90 seconds

# The group `limit` marks a censored value, such as <0.5. Parentheses mark a negative amount.
_NUMBER_PATTERN = re.compile(
    r"(?P<limit>[<>]=? ?|[≤≥] ?)?(?P<parenthesis>\()?(?P<sign>[+-])?[$€£¥₩₹]? ?(?P<inner_sign>-)?"
    r"(?P<mantissa>[.,]?1(?:[1.,' ]*1)?\.?)(?:[eE](?P<exponent_sign>[+-])?(?P<exponent>1{1,3}))?"
    r" ?(?:[$€£¥₩₹]|(?P<percent>%))?(?P<trailing_sign>-)?(?(parenthesis)\))"
)
# A mantissa under each convention. `grouped` is an integer part with thousands separators.
_DECIMAL_POINT_PATTERN = re.compile(
    r"(?:1*|(?P<grouped>1{1,3}(?:,11)*(?:[,' ]111)+))(?:\.(?P<fraction>1*))?"
)
_DECIMAL_COMMA_PATTERN = re.compile(
    r"(?:1*|(?P<grouped>1{1,3}(?:[.' ]111)+))(?:,(?P<fraction>1*))?"
)
# Optional days, and then either a time (26:15:00), whose groups are those of `parse_time_of_day`,
# or amounts with units (1h 30m).
_DURATION_PATTERN = re.compile(
    r"(?i)(?P<minus>-)?P?(?:(?P<days>1+(?:\.1+)?) ?d(?:ays?)?,? ?)?T?(?:"
    r"\+?(?P<hour>1+):(?P<minute>11)(?::(?P<second>11))?(?:\.(?P<part>1+))?|"
    r"(?:(?P<hours>1+(?:\.1+)?) ?h(?:(?:ou)?rs?)? ?)?"
    r"(?:(?P<minutes>1+(?:\.1+)?) ?m(?:in(?:ute)?s?)? ?)?"
    r"(?:(?P<seconds>1+(?:\.1+)?) ?s(?:ec(?:ond)?s?)?)?)"
)
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


@lru_cache(4096)
def match_number(shape: str, unit: str = "") -> re.Match[str] | None:
    """Match `shape` as a number that is valid under either convention, and may end in `unit`."""
    match = _NUMBER_PATTERN.fullmatch(shape.removesuffix(compute_shape(unit)).strip())
    if match is None:
        return None
    mantissa = match["mantissa"]
    if _DECIMAL_POINT_PATTERN.fullmatch(mantissa) or _DECIMAL_COMMA_PATTERN.fullmatch(mantissa):
        return match
    return None


def parse_numbers(match: re.Match[str], digits: np.ndarray, scales_percent: bool) -> CandidatePair:
    """Return the decimal-point and the decimal-comma candidates of the numbers with one shape.

    Args:
        match: The result of `match_number` for the shape.
        digits: The digits of the numbers, of shape `(value_count, digit_count)`.
        scales_percent: Whether 12% is 0.12 and not 12.
    """
    fields = DigitFields(match, digits)
    is_negative = match["parenthesis"] or "-" in match.group("sign", "inner_sign", "trailing_sign")
    sign = -1 if is_negative else 1
    exponent: Any = 0
    if match["exponent"]:
        exponent_sign = -1 if match["exponent_sign"] == "-" else 1
        exponent = fields.parse_integer("exponent") * exponent_sign

    def parse_candidate(mantissa_pattern: re.Pattern[str]) -> Any:
        mantissa = mantissa_pattern.fullmatch(match["mantissa"])
        if not mantissa or (mantissa["grouped"] and match["exponent"]):
            return np.nan
        decimal_places = len(mantissa["fraction"] or "")
        if scales_percent and match["percent"]:
            decimal_places += 2
        values = sign * fields.parse_decimal("mantissa", decimal_places, exponent)
        if mantissa["grouped"]:  # a leading zero, as in 0,125, rules out a thousands separator
            return np.where(digits[:, 0] > 0, values, np.nan)
        return values

    point_values = parse_candidate(_DECIMAL_POINT_PATTERN)
    if match["mantissa"].isdigit():
        return point_values, point_values
    return point_values, parse_candidate(_DECIMAL_COMMA_PATTERN)


def match_duration(shape: str) -> re.Match[str] | None:
    """Match `shape` as a duration with at least one digit."""
    return _DURATION_PATTERN.fullmatch(shape) if "1" in shape else None


def parse_durations(
    match: re.Match[str], digits: np.ndarray, is_minute_second: bool
) -> CandidatePair:
    """Return the seconds of the durations with one shape, as two equal candidates.

    Args:
        match: The result of `match_duration` for the shape.
        digits: The digits of the durations, of shape `(value_count, digit_count)`.
        is_minute_second: Whether a time with two fields is m:ss and not h:mm.
    """
    fields = DigitFields(match, digits)
    unit_seconds: Any = 0
    for unit, seconds_per_unit in _SECONDS_PER_UNIT.items():
        if match[unit]:
            decimal_places = len(match[unit].partition(".")[2])
            amount = fields.parse_decimal(unit, decimal_places)
            unit_seconds = unit_seconds + seconds_per_unit * amount

    time_seconds = parse_time_of_day(fields) / 1e6
    if is_minute_second and not match["second"]:
        # Convert h:mm to m:ss. The remainder is the fractional part of the seconds.
        time_seconds = time_seconds // 60 + time_seconds % 60

    sign = -1 if match["minus"] else 1
    time_sign = 1 if match["days"] else sign  # in -1 days +23:00:00, only the days are negative
    total_seconds = sign * unit_seconds + time_seconds * time_sign
    return total_seconds, total_seconds
