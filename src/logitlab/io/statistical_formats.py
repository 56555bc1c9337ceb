"""Read SPSS, Stata and SAS files, applying their value labels and date formats."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from logitlab.errors import UserError
from logitlab.io.files import PYREADSTAT_READERS, InputFile
from logitlab.io.typed_formats import convert_object_dtype
from logitlab.runtime.normalization import to_clean_string


class _TemporalFormat(NamedTuple):
    """A family of display formats whose values are stored as counts of `unit` since `epoch`.

    Attributes:
        regex: Matches the names of the display formats.
        epoch: An ISO date, or None for a time of day or a duration.
        unit: A NumPy datetime unit, or "week" for Stata's week.
    """

    regex: str
    epoch: str | None
    unit: str


# pyreadstat converts only the display formats that it lists, so its conversion is disabled in favor
# of these tables. The first match applies.
_STATA_FORMATS = [
    _TemporalFormat(r"%-?t[cC][Hh][HhMmSsAaPp:._]*", None, "ms"),
    _TemporalFormat(r"%-?t[cC].*", "1960-01-01", "ms"),
    _TemporalFormat(r"%-?t?d.*", "1960-01-01", "D"),
    _TemporalFormat(r"%-?tw.*", "1960-01-01", "week"),
    _TemporalFormat(r"%-?tm.*", "1960-01", "M"),
    _TemporalFormat(r"%-?tq.*", "1960-01", "3M"),
    _TemporalFormat(r"%-?th.*", "1960-01", "6M"),
]
_SAS_FORMATS = [
    _TemporalFormat(r"(?i)(TIME|TOD|HHMM|MMSS|HOUR|NLTIM|(E|B|IS)8601(TM|TZ|LZ)).*", None, "s"),
    _TemporalFormat(
        r"(?i)(DATETIME|DATEAMPM|DT|MDYAMPM|NLDATM|EURDFDT|(E|B|IS)8601(D[NTXZ]|LX)).*", "1960", "s"
    ),
    _TemporalFormat(
        r"(?i)(DATE|DAY|DDMMYY|DOWNAME|EURDF|JUL|MINGUO|MMDDYY|MMYY|MON|NENGO|NLDATE|QTR|WEEK"
        r"|WORDDAT|YEAR|YYMM|YYMON|YYQ|(E|B|IS)8601DA).*",
        "1960",
        "D",
    ),
]
_SPSS_FORMATS = [
    _TemporalFormat(r"[DM]?TIME[0-9.]*", None, "s"),
    _TemporalFormat(r"([AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR)[0-9.]*", "1582-10-14", "s"),
]
_FORMATS_BY_SUFFIX = {
    ".dta": _STATA_FORMATS,
    ".sas7bdat": _SAS_FORMATS,
    ".xpt": _SAS_FORMATS,
    ".sav": _SPSS_FORMATS,
    ".zsav": _SPSS_FORMATS,
    ".por": _SPSS_FORMATS,
}


def read_statistical_file(
    file: InputFile, encoding: str | None, should_use_labels: Callable[[str], bool | None]
) -> pd.DataFrame:
    """Read `file` with pyreadstat. User-defined missing values become missing.

    Args:
        file: A file with a suffix in `PYREADSTAT_READERS`.
        encoding: Overrides the encoding that the file declares.
        should_use_labels: Returns whether to replace the values of the named column by their value
            labels, or None to replace them only if every value has a label.
    """
    import pyreadstat

    read_file = getattr(pyreadstat, PYREADSTAT_READERS[file.suffix])
    options = {"encoding": encoding} if encoding and file.suffix != ".por" else {}
    try:
        frame, metadata = read_file(
            file.path or file.get_seekable_stream(), disable_datetime_conversion=True, **options
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise UserError(f"It cannot be read as a {file.suffix} file: {error}.") from error

    for name, values in frame.items():
        value_labels = metadata.variable_value_labels.get(name, {})
        if value_labels:
            labeled_values = _apply_value_labels(values, value_labels, should_use_labels(name))
            if labeled_values is not None:
                frame[name] = labeled_values
                continue
        if values.dtype == object:
            values = convert_object_dtype(values)
        display_format = metadata.original_variable_types.get(name) or ""
        frame[name] = _apply_display_format(values, display_format, file.suffix)
    return frame


def _apply_value_labels(
    values: pd.Series, value_labels: dict[Any, str], uses_labels: bool | None
) -> pd.Series | None:
    """Return `values` as a categorical of their labels, or None if the labels do not apply."""
    distinct_values = values.dropna().unique()
    if uses_labels is None:
        uses_labels = value_labels.keys() >= set(distinct_values) - {""}
    if not uses_labels:
        return None
    levels = {value: value_labels.get(value) or to_clean_string(value) for value in distinct_values}
    return values.map(levels).astype("category")


def _apply_display_format(
    values: pd.Series, display_format: str, suffix: str
) -> pd.Series | np.ndarray:
    """Convert numeric `values` to dates or times if `display_format` is a temporal format."""
    if values.dtype.kind not in "fiu":
        return values
    for regex, epoch, unit in _FORMATS_BY_SUFFIX[suffix]:
        if re.fullmatch(regex, display_format):
            counts = values.to_numpy(float, na_value=np.nan)
            return _convert_dates(counts, epoch, unit) if epoch else _convert_times(counts, unit)
    return values


def _convert_dates(counts: np.ndarray, epoch: str, unit: str) -> np.ndarray:
    """Return `epoch + counts * unit` as datetime64[us], with NaT where `counts` is NaN."""
    if unit == "week":  # every Stata year has 52 weeks, and the first starts on January 1
        epoch_year = epoch[:4]
        year_starts = _convert_dates(np.floor(counts / 52), epoch_year, "Y")
        day_offsets = np.floor(counts % 52) * 7
        return year_starts + day_offsets.astype("timedelta64[D]")
    if unit == "s":  # preserve fractions of a second
        counts = np.round(counts * 1e6)
        unit = "us"
    offsets = np.floor(counts).astype(f"timedelta64[{unit}]")
    return (np.datetime64(epoch) + offsets).astype("datetime64[us]")


def _convert_times(counts: np.ndarray, unit: str) -> np.ndarray:
    """Return `counts * unit` as times of day, or as durations if any lies outside one day."""
    timestamps = pd.Series(_convert_dates(counts, "1970-01-01", unit))
    durations = timestamps - pd.Timestamp(0)
    is_time_of_day = (durations.dropna().dt.days == 0).all()
    return np.asarray(timestamps.dt.time if is_time_of_day else durations)
