"""Convert a numeric date to days since 1970, using only arithmetic that SQL and ONNX both have.

The result equals that of `Column.convert_numbers`, whose calendar functions they do not share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from logitlab.runtime.dates import (
    EPOCH_SCALES,
    EPOCH_SECONDS_RANGE,
    SERIAL_DATE_RANGE,
    UNIX_EPOCH_SERIAL_DATE,
    VALID_DAY_RANGE,
)

SECONDS_PER_DAY = 86_400
_DAYS_BEFORE_1970 = 719_468  # from March 1 of the year 0
_PACKED_DATE_RANGE = (1e7, 1e8)  # the eight-digit numbers, as in 20240131
_INTEGER_TOLERANCE = 1e-12  # a packed date's fractional part must be less than this

# backend(operation, *operands) builds Add, Sub, Mul, Div, Floor or Select. Each operand is one of
# the backend's values or a float, where NaN denotes NULL. Select(x, low, high, result, default)
# is `result if low <= x < high else default`.
type Backend = Callable[..., Any]


@dataclass(frozen=True)
class _SymbolicValue:
    """A wrapper that gives Python's arithmetic operators to a `value` of `backend`."""

    backend: Backend
    value: Any

    def _apply_operation(self, operation: str, *operands: _SymbolicValue | float) -> _SymbolicValue:
        operand_values = [
            operand.value if isinstance(operand, _SymbolicValue) else float(operand)
            for operand in operands
        ]
        return _SymbolicValue(self.backend, self.backend(operation, self.value, *operand_values))

    def __add__(self, other: _SymbolicValue | float) -> _SymbolicValue:
        return self._apply_operation("Add", other)

    def __sub__(self, other: _SymbolicValue | float) -> _SymbolicValue:
        return self._apply_operation("Sub", other)

    def __mul__(self, other: float) -> _SymbolicValue:
        return self._apply_operation("Mul", other)

    def __truediv__(self, other: float) -> _SymbolicValue:
        return self._apply_operation("Div", other)

    def __floordiv__(self, other: float) -> _SymbolicValue:
        return (self / other)._apply_operation("Floor")

    def select_if_within(
        self,
        low: float,
        high: _SymbolicValue | float,
        result: _SymbolicValue,
        default: _SymbolicValue | None = None,
    ) -> _SymbolicValue:
        """Return `result` where `low <= self < high`, and elsewhere `default` or NULL."""
        return self._apply_operation("Select", low, high, result, default or float("nan"))


def build_date_conversion(backend: Backend, value: Any, epoch_scale: float | None) -> Any:
    """Build the days since 1970 of the backend's `value`, or NULL if it is not a valid date.

    With `epoch_scale`, `value` is a Unix time in that many units per second. Otherwise its
    magnitude determines whether it is a Unix time, a packed date or a spreadsheet serial date.
    """
    number = _SymbolicValue(backend, value)
    if epoch_scale:
        epoch_days = number / (epoch_scale * SECONDS_PER_DAY)
        return epoch_days.select_if_within(*VALID_DAY_RANGE, epoch_days).value

    min_seconds, max_seconds = EPOCH_SECONDS_RANGE
    days = None
    for scale in EPOCH_SCALES:
        epoch_days = number / (scale * SECONDS_PER_DAY)
        days = number.select_if_within(scale * min_seconds, scale * max_seconds, epoch_days, days)
    days = number.select_if_within(*_PACKED_DATE_RANGE, _convert_packed_date(number), days)
    days = number.select_if_within(*SERIAL_DATE_RANGE, number - UNIX_EPOCH_SERIAL_DATE, days)
    return days.value


def _convert_packed_date(number: _SymbolicValue) -> _SymbolicValue:
    """Convert a `number` of the form YYYYMMDD to days since 1970, or to NULL if it is invalid."""
    year = number // 10_000
    month = number // 100 - year * 100
    day = number - number // 100 * 100
    month_count = year * 12 + month - 3
    month_start = _compute_month_start(month_count)
    month_length = _compute_month_start(month_count + 1) - month_start
    days = day.select_if_within(1, month_length + 1, month_start + day - 1)
    days = month.select_if_within(1, 13, days)
    fractional_part = number - number // 1
    return fractional_part.select_if_within(0, _INTEGER_TOLERANCE, days)


def _compute_month_start(month_count: _SymbolicValue) -> _SymbolicValue:
    """Compute the first day of the month that is `month_count` months after March of the year 0.

    The result is in days since 1970. In years that start in March, the leap day is the last day,
    and the month lengths repeat every five months, which have 153 days.
    """
    year = month_count // 12
    month_of_year = month_count - year * 12
    day_of_year = (month_of_year * 153 + 2) // 5
    leap_day_count = year // 4 - year // 100 + year // 400
    return year * 365 + leap_day_count + day_of_year - _DAYS_BEFORE_1970
