"""Detect numbers that are dates: packed dates (20240131), Unix times and spreadsheet serials."""

import time

import numpy as np

from logitlab.data import column_names
from logitlab.data.identifiers import classify_numeric_identifier
from logitlab.runtime.dates import EPOCH_SCALES, EPOCH_SECONDS_RANGE, convert_packed_dates
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE

MEDIAN_DAY_RANGE = (-11_000, 36_500)  # in days since 1970: the median date is from 1940 to 2069
DATE_FRACTION_THRESHOLD = 0.9  # of the nonzero numbers; the others may be sentinel values
# Unless the column name suggests a date, the dates must have this range and this cardinality.
MIN_SPAN_DAYS = 32
MIN_DISTINCT_DATE_COUNT = 20
MIN_PACKED_DATE = 10_000_101  # also a lower bound for every other format except a serial
MIN_MEDIAN_EPOCH_SECONDS = 1e8  # about 3 years from 1970
MAX_FUTURE_YEARS = 10  # of Unix times, unless the column name suggests a date
_SECONDS_PER_YEAR = 365 * 86_400


def infer_numeric_date(name: str, values: np.ndarray) -> Feature | None:
    """Return the date feature that parses `values`, or None if they are not dates.

    A serial is indistinguishable from an amount, so it requires a `name` such as `order_date`. The
    other formats are unlikely to occur by chance.
    """
    values = values[np.abs(values) > 0]  # drops zeros and NaN
    has_date_name = column_names.is_date_name(name)
    if not len(values) or not (has_date_name or values.max() >= MIN_PACKED_DATE):
        return None

    feature = build_date_feature(name, values)
    days = feature.convert_numbers(values if feature.epoch_scale else values[values > 0])
    valid_days = days[~np.isnan(days)]
    if len(valid_days) <= DATE_FRACTION_THRESHOLD * len(days):
        return None
    if not MEDIAN_DAY_RANGE[0] < np.median(valid_days) < MEDIAN_DAY_RANGE[1]:
        return None
    if has_date_name:
        return feature

    if np.ptp(valid_days) < MIN_SPAN_DAYS or len(np.unique(valid_days)) < MIN_DISTINCT_DATE_COUNT:
        return None
    if feature.epoch_scale:
        return feature if _is_recent_unix_time(name, values / feature.epoch_scale) else None
    packed_fraction = np.isfinite(convert_packed_dates(values)).mean()
    return feature if packed_fraction > DATE_FRACTION_THRESHOLD else None


def build_date_feature(name: str, values: np.ndarray) -> Feature:
    """Return a date feature for the numbers `values`.

    Its `epoch_scale` is the unit of Unix time that puts their median magnitude 3 to 126 years from
    1970, or None if no unit does.
    """
    magnitudes = np.abs(values[np.abs(values) > 0])
    median = np.median(magnitudes) if len(magnitudes) else 0
    for scale in EPOCH_SCALES:
        if MIN_MEDIAN_EPOCH_SECONDS <= median / scale < EPOCH_SECONDS_RANGE[1]:
            return Feature(name, DATE, epoch_scale=scale)
    return Feature(name, DATE)


def _is_recent_unix_time(name: str, seconds: np.ndarray) -> bool:
    # Ten-digit ids often start at 1,000,000,000, which is in 2001, so skip one year from there.
    min_seconds = EPOCH_SECONDS_RANGE[0] + _SECONDS_PER_YEAR
    max_seconds = time.time() + MAX_FUTURE_YEARS * _SECONDS_PER_YEAR
    if seconds.min() < min_seconds or seconds.max() > max_seconds:
        return False
    if column_names.is_code_name(name):
        return False
    return classify_numeric_identifier(name, np.round(seconds)) is None
