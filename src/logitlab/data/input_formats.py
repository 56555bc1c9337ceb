"""Record where a database would parse the training table differently from the model.

The model stores the result, from which an export knows the spellings to match and the columns to
reject.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import polars as pl

from logitlab.metadata import InputFormat
from logitlab.runtime.feature import Feature, compute_indicators
from logitlab.runtime.kinds import DATE, NUMERIC

# The formats that every SQL dialect parses identically.
_SECONDS_PATTERN = r":[0-5][0-9](\.[0-9]{1,6})?"
_ISO_TIME_PATTERN = rf"^([01]?[0-9]|2[0-3]):[0-5][0-9]({_SECONDS_PATTERN})?$"
_ISO_DATE_PATTERN = (
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T]([01][0-9]|2[0-3]):[0-5][0-9]"
    rf"({_SECONDS_PATTERN}(Z|[+-][01][0-9]:[0-5][0-9])?)?)?$"
)
_PACKED_TIMESTAMP_RANGE = (1e13, 1e14)  # YYYYMMDDhhmmss, such as 20240131093000


def record_input_formats(
    features: Sequence[Feature], raw_frame: pd.DataFrame
) -> dict[str, InputFormat]:
    """Return the non-default formats of `features`, by name, from all rows of `raw_frame`."""
    formats = {}
    for feature in features:
        input_format = _infer_format(feature, raw_frame[feature.name])
        if input_format != InputFormat():
            formats[feature.name] = input_format
    return formats


def _infer_format(feature: Feature, raw_values: pd.Series) -> InputFormat:
    if feature.kind.is_tokenized:
        return InputFormat()
    if not feature.is_continuous:
        return InputFormat(spellings=_list_spellings(feature, raw_values) or ())

    values = feature.parse_candidates(raw_values).select_values(feature.uses_alternate_convention)
    is_missing = np.isnan(values)
    has_numeric_dates = False
    if raw_values.dtype.kind in "Mm":
        # For a duration, the database has an INTERVAL where the model expects seconds.
        is_unparsed = ~is_missing if feature.kind is NUMERIC else np.zeros_like(is_missing)
    elif feature.kind is NUMERIC:
        numbers = _cast_to_numbers(raw_values)
        is_unparsed = (numbers != values) & ~(is_missing & np.isnan(numbers))
    else:
        is_unparsed, has_numeric_dates = _check_temporal_values(feature, raw_values, is_missing)
    return InputFormat(
        has_placeholders=bool(is_missing.any()),
        has_numeric_dates=has_numeric_dates,
        unparsed_line_number=int(raw_values.index[is_unparsed][0]) if is_unparsed.any() else None,
    )


def _list_spellings(feature: Feature, raw_values: pd.Series) -> list[str]:
    """Return the spelling variants of `feature.levels` only, so that no rare value is stored."""
    texts = {value for value in raw_values.dropna().unique().tolist() if isinstance(value, str)}
    if feature.kind.has_options:
        texts = {option for text in texts for option in text.split(feature.separator)}
    spellings = pd.Series(sorted(texts - set(feature.levels)), dtype=object)
    if feature.kind.has_options:
        is_level = compute_indicators(spellings, feature.separator, feature.levels).any(axis=0)
    else:
        is_level = feature.encode_levels(spellings) < len(feature.levels)
    return list(spellings[is_level])


def _convert_to_text(raw_values: pd.Series) -> pl.Series:
    return pl.Series(raw_values.astype("str")).str.strip_chars(" ").fill_null("")


def _cast_to_numbers(raw_values: pd.Series, texts: pl.Series | None = None) -> np.ndarray:
    """Emulate SQL's TRY_CAST, with NaN for NULL and for infinity.

    `texts` is `_convert_to_text(raw_values)`, if the caller has already computed it.
    """
    if pd.api.types.is_numeric_dtype(raw_values.dtype):
        numbers = raw_values.to_numpy(float, na_value=np.nan)
    else:
        texts = _convert_to_text(raw_values) if texts is None else texts
        numbers = texts.cast(pl.Float64, strict=False).to_numpy()
    return np.where(np.isinf(numbers), np.nan, numbers)


def _check_temporal_values(
    feature: Feature, raw_values: pd.Series, is_missing: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return a mask of the dates or times that SQL cannot parse, and whether dates are numbers."""
    texts = _convert_to_text(raw_values)
    numbers = _cast_to_numbers(raw_values, texts)
    is_number = ~np.isnan(numbers)
    has_numeric_dates = feature.kind is DATE and bool((is_number & ~is_missing).any())
    if not has_numeric_dates:
        pattern = _ISO_DATE_PATTERN if feature.kind is DATE else _ISO_TIME_PATTERN
        is_supported = texts.str.contains(pattern).to_numpy() & ~is_missing
    elif feature.epoch_scale is None:
        low, high = _PACKED_TIMESTAMP_RANGE
        is_packed_timestamp = (numbers >= low) & (numbers < high)
        is_supported = is_number & ~is_packed_timestamp
    else:
        is_supported = is_number
    is_placeholder = is_missing & ~texts.str.contains("^[0-9]").to_numpy()
    return ~(is_supported | is_placeholder), has_numeric_dates
