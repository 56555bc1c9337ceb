"""Infer the position and century of two-digit years, and detect values that resemble months."""

import re
import time
from dataclasses import replace

import numpy as np
import pandas as pd

from logitlab.data.column_names import infer_max_future_years
from logitlab.data.raw_values import find_shape_indices
from logitlab.runtime.column import Column
from logitlab.runtime.dates import has_day, match_date
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE
from logitlab.runtime.parsing import ParseCandidates

# Until the century is inferred, the two-digit year YY is parsed as 20YY.
PROVISIONAL_CENTURY_START = 2000
# The century of a column that has no usable year: it ends 10 years from now.
DEFAULT_PAST_YEAR_COUNT = 89
PAST_END_YEAR_COUNT = 60  # the candidate centuries end less than this many years ago
PAST_SPAN_PENALTY = 2  # multiplies the span of years in a century that ends before the current year
MAX_YEAR_DISTANCE = 150  # a year further from the present is a sentinel value or a code
MAX_UNPARSED_FRACTION = 0.1  # of the distinct values, for a field order to be valid
# With fewer distinct month names, a value such as `Set 12` is a label rather than a month.
MIN_MONTH_NAME_COUNT = 3


def is_year_first(texts: list[str]) -> bool:
    """Return whether values such as 24-02-13 have the year first and the day last."""
    raw_values = pd.Series(texts, dtype=object)

    def parse_years(yearfirst: bool) -> np.ndarray:
        column = Column("", DATE, century_start=PROVISIONAL_CENTURY_START, yearfirst=yearfirst)
        return _convert_to_years(column.parse_candidates(raw_values).select_values(None))

    leading_years = parse_years(yearfirst=True)
    if np.isnan(leading_years).mean() > MAX_UNPARSED_FRACTION:
        return False
    trailing_years = parse_years(yearfirst=False)
    if np.isnan(trailing_years).mean() > MAX_UNPARSED_FRACTION:
        return True
    return _are_days_of_month(trailing_years) and not _are_days_of_month(leading_years)


def find_implausible_months(candidates: ParseCandidates) -> np.ndarray:
    """Return a mask of the values that have the shape of a month but are something else.

    Examples are the code 4711-03, the day Jan 25, and the label Set 12.
    """
    matches = _match_date_shapes(candidates)
    days = candidates.primary_values
    is_implausible = np.zeros(len(days), bool)

    month_shapes = [shape for shape, match in matches.items() if not has_day(match)]
    month_indices = find_shape_indices(candidates, month_shapes)
    year_distances = np.abs(_convert_to_years(days[month_indices]) - PROVISIONAL_CENTURY_START)
    is_implausible[month_indices] = year_distances > MAX_YEAR_DISTANCE

    named_shapes = [
        shape
        for shape in month_shapes
        if matches[shape].groupdict().get("name") and _has_two_digit_year(matches[shape])
    ]
    named_indices = find_shape_indices(candidates, named_shapes)
    month_names = {matches[shape]["name"] for shape in named_shapes}
    years = _convert_to_years(days[named_indices])
    if len(month_names) < MIN_MONTH_NAME_COUNT or _are_days_of_month(years):
        is_implausible[named_indices] = True
    return is_implausible


def infer_century_start(feature: Feature, raw_values: pd.Series) -> int:
    """Return the first year of the 100-year window in which two-digit years are parsed.

    Each candidate window assigns a century to every two-digit year. The assignment whose years have
    the shortest span is selected, among windows that end at most `infer_max_future_years` from now.
    One that ends before the current year must give under half the span. The result is centered on
    the selected span.
    """
    current_year = time.gmtime().tm_year
    two_digit_years, four_digit_years = _collect_distinct_years(feature, raw_values, current_year)
    if not len(two_digit_years) and not len(four_digit_years):
        return current_year - DEFAULT_PAST_YEAR_COUNT

    max_end_year = current_year + infer_max_future_years(feature.name)
    end_years = np.arange(max_end_year, current_year - PAST_END_YEAR_COUNT, -1)
    # Both have the shape (window_count, year_count).
    assigned_years = end_years[:, None] - (end_years[:, None] - two_digit_years) % 100
    years_by_window = np.c_[assigned_years, np.tile(four_digit_years, (len(end_years), 1))]
    span_lengths = np.ptp(years_by_window, axis=1) + 1
    penalties = np.where(end_years < current_year, PAST_SPAN_PENALTY, 1)

    years = years_by_window[np.argmin(span_lengths * penalties)]
    margin = max(0, 99 - np.ptp(years)) // 2
    return int(years.max() - 99 + margin)


def _collect_distinct_years(
    feature: Feature, raw_values: pd.Series, current_year: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct two-digit years, as 20YY, and the plausible four-digit years."""
    provisional_feature = replace(feature, century_start=PROVISIONAL_CENTURY_START)
    candidates = provisional_feature.parse_candidates(raw_values)
    years = _convert_to_years(candidates.select_values(None))
    matches = _match_date_shapes(candidates)
    two_digit_shapes = [shape for shape, match in matches.items() if _has_two_digit_year(match)]
    is_two_digit = np.zeros(len(years), bool)
    is_two_digit[find_shape_indices(candidates, two_digit_shapes)] = True
    is_plausible = np.abs(years - current_year) < MAX_YEAR_DISTANCE
    two_digit_years = years[is_two_digit & ~np.isnan(years)]
    return np.unique(two_digit_years), np.unique(years[~is_two_digit & is_plausible])


def _match_date_shapes(candidates: ParseCandidates) -> dict[str, re.Match[str]]:
    return {shape: match for shape in candidates.indices_by_shape if (match := match_date(shape))}


def _has_two_digit_year(match: re.Match[str]) -> bool:
    return len(match["year"]) == 2


def _convert_to_years(days: np.ndarray) -> np.ndarray:
    """Convert `days` since 1970 to calendar years, preserving NaN."""
    is_valid = ~np.isnan(days)
    dates = np.where(is_valid, days, 0).astype("datetime64[D]")
    years = dates.astype("datetime64[Y]").astype(int) + 1970
    return np.where(is_valid, years, np.nan)


def _are_days_of_month(years: np.ndarray) -> bool:
    """Return whether the two-digit fields parsed as `years` range from about 1 to about 31."""
    fields = years[~np.isnan(years)] - PROVISIONAL_CENTURY_START
    return bool(len(fields) and 1 <= fields.min() <= 5 and 28 <= fields.max() <= 31)
