"""Format the titles of a grid's axes and the labels of their nodes."""

import calendar
import datetime

from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis
from logitlab.runtime.kinds import NUMERIC

EPOCH_WEEKDAY = 3  # day 0 is a Thursday, and `calendar` numbers the weekdays from Monday = 0
MONDAY_EPOCH_OFFSET = 4  # the days from day 0 to the first Monday
MINUTES_PER_DAY = 1440
MAX_FIXED_POINT_VALUE = 1e15  # a larger number is formatted with an exponent
TERM_NAME_DIGITS = 10  # the significant digits of a knot in a term's name


def format_feature_value(feature: Feature, value: float, digits: int) -> str:
    """Format `value` as `Feature.format_value` does, but a large number without an exponent."""
    is_large = feature.kind is NUMERIC and 10**digits <= abs(value) < MAX_FIXED_POINT_VALUE
    return f"{value:.0f}" if is_large else feature.format_value(value, digits)


def format_axis_title(axis: Axis) -> str:
    return f"{axis.column} (in the {axis.cycle})" if axis.cycle else axis.column


def format_knot_label(axis: Axis, feature: Feature, knot: float, digits: int) -> str:
    """Format `knot` as a value, or on a cyclic axis as in `3 Feb`, `Sat 06:00` or `18:30`."""
    if not axis.cycle:
        return feature.format_value(knot, digits)
    if axis.cycle == "year":
        date = datetime.date.fromordinal(1 + int(knot) % 365)
        return f"{date.day} {calendar.month_abbr[date.month]}"
    total_minutes = round(knot * MINUTES_PER_DAY)
    hour, minute = divmod(total_minutes, 60)
    if knot > 1:  # the end of a daily cycle stays 24:00
        hour %= 24
    time_label = f"{hour:02}:{minute:02}"
    if CYCLE_PERIODS[axis.cycle] <= 1:
        return time_label
    day, minute_of_day = divmod(total_minutes, MINUTES_PER_DAY)
    weekday = calendar.day_abbr[(EPOCH_WEEKDAY + day) % 7]
    return f"{weekday} {time_label}" if minute_of_day else weekday


def get_discrete_node_labels(axis: Axis, feature: Feature) -> list[str]:
    """Return the labels of the nodes after the knots: sentinel and missing values, or levels."""
    if axis.knots:
        return feature.indicator_names
    return [feature.level_names[code] for code in (*axis.level_codes, -1)]


def format_node_term_names(axis: Axis, feature: Feature) -> list[str]:
    """Format the term name of each node, as in `age at 30` and `sex=male`."""
    title = format_axis_title(axis)
    knot_title = feature.display_name if feature.uses_log else title
    knot_labels = [format_knot_label(axis, feature, knot, TERM_NAME_DIGITS) for knot in axis.knots]
    knot_names = [f"{knot_title} at {label}" for label in knot_labels]
    return knot_names + [f"{title}={label}" for label in get_discrete_node_labels(axis, feature)]
