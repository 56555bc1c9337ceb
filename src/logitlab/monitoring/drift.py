"""Detect data drift in single columns, such as a renamed category or a change of unit.

A model stores two rates for each column of its training rows: that of missing values, and that of
anomalous values. An anomalous value is an unseen category, a text with no known word, or a number
outside the outlier bounds. The same code measures both rates on new rows.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.data.free_text import is_nonempty_text
from logitlab.metadata import ColumnProfile, DriftProfile, ModelMetadata
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import factorize_strings, find_columns, normalize_text
from logitlab.runtime.tokenizer import is_alphabetic

SAMPLE_ROW_COUNT = 5000  # rows that are measured in a training table
RATE_DECIMAL_COUNT = 4  # of a stored rate
MAX_QUOTED_LENGTH = 60  # characters of a value in a message

# A rate has drifted if it exceeds the training rate by both of these, and significantly.
MIN_RATE_INCREASE = 0.05
MIN_ODDS_RATIO = 3
FALSE_ALARM_RATE = 1e-3  # for a whole file, over all its columns

HIGH_CARDINALITY_THRESHOLD = 20  # above this level count, rare and unseen levels are expected
MIN_SCALE_SAMPLE_SIZE = 30  # values needed to estimate a column's scale
MAX_LOWER_BOUND_RATIO = 10  # of a positive column's 1st percentile to its lower outlier bound

# Thresholds for a breaking change.
SCALE_RATIO_THRESHOLD = 5  # the factor by which a column's scale or location has changed
ANOMALY_RATE_THRESHOLD = 0.25  # the rate of outliers that shows a change, however close they are
MISSING_RATE_THRESHOLD = 0.9  # the missing rate of a column that has lost its values
MAX_TRAINING_MISSING_RATE = 0.5  # unless it was this sparse in training
LEVEL_DROP_RATIO = 10  # the factor by which the frequency of a vanished level has fallen

# Columns with such names get higher values and new levels as time passes.
_TEMPORAL_NAME_PATTERN = re.compile(
    r"(?i)day|week|month|year|quarter|period|date|time|cohort|wave|batch|version"
)


class ValueMasks(NamedTuple):
    """Masks of a column's values, in the order of `ColumnProfile.anomaly_rates`."""

    is_missing: np.ndarray
    is_anomalous: np.ndarray


def build_drift_profile(
    features: Sequence[Feature], frame: pd.DataFrame, row_indices: np.ndarray
) -> DriftProfile:
    """Measure each feature's rates, outlier bounds and scale on the training `row_indices`."""
    sample = frame.iloc[row_indices[_sample_row_indices(len(row_indices))]]
    profiles = {}
    for feature in features:
        raw_values = sample[feature.name]
        bounds: list[float] = []
        scale = None
        if feature.is_continuous:
            values = replace(feature, uses_log=False).encode_numeric(raw_values).term_values[0]
            bounds = _compute_outlier_bounds(values, feature)
            scale = _compute_robust_scale(values)
        masks = _classify_values(feature, raw_values, bounds)
        missing_rate = round(float(masks.is_missing.mean()), RATE_DECIMAL_COUNT)
        anomaly_rate = round(float(masks.is_anomalous.mean()), RATE_DECIMAL_COUNT)
        if len(feature.levels) > HIGH_CARDINALITY_THRESHOLD:
            anomaly_rate += _estimate_unseen_rate(feature, frame[feature.name], row_indices)
        profiles[feature.name] = ColumnProfile([missing_rate, anomaly_rate], bounds, scale)
    return DriftProfile(len(sample), profiles)


def detect_column_drift(
    profile: DriftProfile,
    features: Sequence[Feature],
    sample: pd.DataFrame,
    should_quote_values: bool,
) -> Iterator[str]:
    """Yield a message for each rate in `sample` that is far above its training rate in `profile`.

    Unless `should_quote_values`, a message refers to an unseen category by its line number.
    """
    resolved_names = find_columns(profile.columns, sample.columns)
    test_count = 2 * len(features)
    for feature in features:
        raw_values = sample[resolved_names[feature.name]]
        column_profile = profile.columns[feature.name]
        bounds = column_profile.outlier_bounds
        masks = _classify_values(feature, raw_values, bounds)
        for mask, training_rate in zip(masks, column_profile.anomaly_rates, strict=True):
            if not _has_rate_increased(mask, training_rate, profile.row_count, test_count):
                continue
            description = "missing"
            if mask is masks.is_anomalous:
                anomalies = raw_values[mask]
                description = _describe_anomalies(feature, anomalies, bounds, should_quote_values)
            yield (
                f"Column {feature.name!r} has changed: {mask.mean():.0%} of its values are "
                f"{description}, against {training_rate:.0%} in training."
            )


def detect_breaking_changes(model: Model, frame: pd.DataFrame) -> Iterator[str]:
    """Yield a message for each column of `model` that `frame` has rescaled, recoded or emptied.

    The passage of time is not a breaking change: dates increase, and new categories join the old.
    """
    profile = ModelMetadata.from_model(model).drift_profile
    sample = frame.iloc[_sample_row_indices(len(frame))]
    resolved_names = find_columns([feature.name for feature in model.features], frame.columns)
    test_count = 2 * len(resolved_names)
    for effect in model.effects:
        name = effect.feature.name
        if name not in resolved_names:
            continue
        raw_values = sample[resolved_names[name]]
        if description := _describe_breaking_change(effect, raw_values, profile, test_count):
            yield f"Column {name!r} {description}."


def _sample_row_indices(row_count: int) -> np.ndarray:
    sample_size = min(row_count, SAMPLE_ROW_COUNT)
    return np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))


def _compute_outlier_bounds(values: np.ndarray, feature: Feature) -> list[float]:
    """Return the range of the central 98% of `values`, extended by half its width on each side.

    Return an empty list for a time of day, or if all `values` are missing.
    """
    if not feature.kind.has_trend:
        return []
    sorted_values = np.sort(values[~np.isnan(values)])
    if not len(sorted_values):
        return []
    tail_count = len(sorted_values) // 100
    low = sorted_values[tail_count]
    high = sorted_values[-1 - tail_count]
    if low == high:  # as in a column of mostly zeros
        low = sorted_values[0]
        high = sorted_values[-1]
    margin = high / 2 - low / 2
    lower_bound = low - margin
    if low > 0 and feature.kind is NUMERIC:
        # Dollars that become thousands of dollars are close to a wide range, but far in ratio.
        lower_bound = max(lower_bound, low / MAX_LOWER_BOUND_RATIO)
    return [float(lower_bound), float(high + margin)]


def _compute_robust_scale(values: np.ndarray) -> float | None:
    """Return the median of the nonzero absolute deviations from the median, to three digits.

    Return None if there are fewer than MIN_SCALE_SAMPLE_SIZE of them.
    """
    present_values = values[~np.isnan(values)]
    if len(present_values) < MIN_SCALE_SAMPLE_SIZE:
        return None
    deviations = np.abs(present_values - np.median(present_values))
    deviations = deviations[deviations > 0]
    if len(deviations) < MIN_SCALE_SAMPLE_SIZE:
        return None
    return float(f"{np.median(deviations):.3g}")


def _estimate_unseen_rate(
    feature: Feature, raw_values: pd.Series, row_indices: np.ndarray
) -> float:
    """Return the Good-Turing rate of unseen levels: the fraction of rows with a singleton level."""
    level_counts = np.bincount(feature.encode_levels(raw_values)[row_indices], minlength=1)
    singleton_count = np.count_nonzero(level_counts[: len(feature.levels)] == 1)
    return round(singleton_count / len(row_indices), RATE_DECIMAL_COUNT)


def _classify_values(
    feature: Feature, raw_values: pd.Series, outlier_bounds: Sequence[float]
) -> ValueMasks:
    if feature.kind.is_tokenized:
        return _classify_texts(feature, raw_values)
    if feature.kind.has_levels:
        return _classify_categories(feature, raw_values)
    return _classify_numbers(feature, raw_values, outlier_bounds)


def _classify_numbers(
    feature: Feature, raw_values: pd.Series, outlier_bounds: Sequence[float]
) -> ValueMasks:
    """Mark values outside `outlier_bounds` as anomalous. A sentinel value is not missing."""
    low, high = outlier_bounds or (-np.inf, np.inf)
    encoding = feature.unclipped_feature.encode_numeric(raw_values)
    values = encoding.term_values[0]
    return ValueMasks(
        is_missing=np.isnan(values) & (encoding.sentinel_indices < 0),
        is_anomalous=(values < low) | (values > high),
    )


def _classify_categories(feature: Feature, raw_values: pd.Series) -> ValueMasks:
    """Mark values without a named level as missing if they are blank, and else as anomalous."""
    codes, texts = factorize_strings(raw_values)
    level_names = [*feature.levels, ""]  # the last code is that of any other value
    level_codes = feature.encode_levels(pd.Series(texts))
    is_unknown = np.array([not level_names[code] for code in level_codes])
    is_blank = np.array([not normalize_text(text) for text in texts])
    return ValueMasks(
        is_missing=(is_unknown & is_blank)[codes], is_anomalous=(is_unknown & ~is_blank)[codes]
    )


def _classify_texts(feature: Feature, raw_values: pd.Series) -> ValueMasks:
    """Mark nonempty texts without an alphabetic token of the vocabulary as anomalous."""
    bag = feature.encode_text(raw_values)
    is_present = is_nonempty_text(raw_values)
    is_word = np.fromiter(map(is_alphabetic, feature.tokens), bool)
    word_counts = np.bincount(bag.row_indices, is_word[bag.token_indices], len(raw_values))
    return ValueMasks(is_missing=~is_present, is_anomalous=is_present & (word_counts == 0))


def _has_rate_increased(
    mask: np.ndarray, training_rate: float, training_row_count: int, test_count: int
) -> bool:
    """Return whether the mean of `mask` is both far and significantly above `training_rate`.

    The statistic is the log likelihood ratio of two binomial rates against one pooled rate. As in
    the Chernoff bound, exp(-statistic) bounds the p-value, which is compared with FALSE_ALARM_RATE
    after a Bonferroni correction for `test_count` tests.
    """
    rate = float(mask.mean())
    row_count = len(mask)
    if rate < training_rate + MIN_RATE_INCREASE:
        return False
    if rate * (1 - training_rate) < MIN_ODDS_RATIO * training_rate * (1 - rate):
        return False
    pooled_count = rate * row_count + training_rate * training_row_count
    pooled_rate = pooled_count / (row_count + training_row_count)
    outcomes = (
        (row_count, rate, pooled_rate),
        (row_count, 1 - rate, 1 - pooled_rate),
        (training_row_count, training_rate, pooled_rate),
        (training_row_count, 1 - training_rate, 1 - pooled_rate),
    )
    log_likelihood_ratio = sum(
        count * observed * math.log(observed / expected)
        for count, observed, expected in outcomes
        if observed > 0
    )
    return log_likelihood_ratio > math.log(test_count / FALSE_ALARM_RATE)


def _describe_anomalies(
    feature: Feature,
    anomalies: pd.Series,
    outlier_bounds: Sequence[float],
    should_quote_values: bool = False,
    index_phrase: str = "on line",
) -> str:
    """Return a phrase that describes the raw values `anomalies`.

    `index_phrase` precedes a label of their index, which is a line number or a data row number.
    """
    if feature.kind.is_tokenized:
        return "texts with no word that the model knows"
    if feature.kind.has_levels:
        codes, texts = factorize_strings(anomalies)
        modal_code = np.bincount(codes).argmax()
        if should_quote_values:
            example = repr(texts[modal_code][:MAX_QUOTED_LENGTH])
        else:
            example = f"that {index_phrase} {anomalies.index[codes == modal_code].min()}"
        return f"unseen or rare categories (such as {example})"
    return _describe_outliers(feature, outlier_bounds)


def _describe_outliers(feature: Feature, outlier_bounds: Sequence[float]) -> str:
    low, high = map(feature.format_value, outlier_bounds)
    return f"far out of range (outside {low} to {high})"


def _describe_breaking_change(
    effect: Effect, raw_values: pd.Series, profile: DriftProfile, test_count: int
) -> str | None:
    """Return a phrase that describes a breaking change in the column of `effect`, or None."""
    feature = effect.feature
    column_profile = profile.columns[feature.name]
    training_missing_rate, training_anomaly_rate = column_profile.anomaly_rates
    masks = _classify_values(feature, raw_values, column_profile.outlier_bounds)

    missing_rate = masks.is_missing.mean()
    if (
        missing_rate > MISSING_RATE_THRESHOLD
        and training_missing_rate < MAX_TRAINING_MISSING_RATE
        and _has_rate_increased(
            masks.is_missing, training_missing_rate, profile.row_count, test_count
        )
    ):
        return f"is missing or unparseable in {missing_rate:.0%} of the rows"

    has_more_anomalies = _has_rate_increased(
        masks.is_anomalous, training_anomaly_rate, profile.row_count, test_count
    )
    if feature.kind is NUMERIC:
        values = feature.unclipped_feature.encode_numeric(raw_values).term_values[0]
        description = _describe_scale_change(values, column_profile)
        if description or not has_more_anomalies:
            return description
        bounds = column_profile.outlier_bounds
        return _describe_location_change(feature, values, masks.is_anomalous, bounds)
    is_temporal = _TEMPORAL_NAME_PATTERN.search(feature.name)
    if feature.kind.has_levels and has_more_anomalies and not is_temporal:
        return _describe_recoding(effect, raw_values, masks.is_anomalous)
    return None


def _describe_scale_change(values: np.ndarray, column_profile: ColumnProfile) -> str | None:
    training_scale = column_profile.median_absolute_deviation
    scale = _compute_robust_scale(values)
    if not (training_scale and scale):
        return None
    ratio = scale / training_scale
    if 1 / SCALE_RATIO_THRESHOLD < ratio < SCALE_RATIO_THRESHOLD:
        return None
    return f"has changed scale: its median absolute deviation is {ratio:.3g} times that in training"


def _describe_location_change(
    feature: Feature, values: np.ndarray, is_outlier: np.ndarray, outlier_bounds: Sequence[float]
) -> str | None:
    """Describe outliers that are too distant, or too many, to be gradual drift, or return None."""
    low, high = outlier_bounds
    outlier_rate = is_outlier.mean()
    outlier_median = np.median(values[is_outlier])
    is_distant = abs(outlier_median - (low + high) / 2) > SCALE_RATIO_THRESHOLD * (high - low)
    is_scaled_down = 0 < outlier_median < low / SCALE_RATIO_THRESHOLD
    is_later_period = outlier_median > high and _TEMPORAL_NAME_PATTERN.search(feature.name)
    is_frequent = outlier_rate > ANOMALY_RATE_THRESHOLD and not is_later_period
    if not (is_distant or is_scaled_down or is_frequent):
        return None
    outliers = _describe_outliers(feature, outlier_bounds)
    return f"has changed scale or coding: {outlier_rate:.0%} of its values are {outliers}"


def _describe_recoding(effect: Effect, raw_values: pd.Series, is_unseen: np.ndarray) -> str | None:
    """Describe unseen categories that have replaced training levels. Return None if they have not.

    The vanished levels must have had at least half the frequency that the unseen ones have now.
    """
    feature = effect.feature
    level_count = len(feature.levels)
    level_counts = np.bincount(feature.encode_levels(raw_values), minlength=level_count + 1)[:-1]
    frequencies = level_counts / len(raw_values)
    training_frequencies = effect.term_means[:level_count]
    is_named = np.array([bool(level) for level in feature.levels], bool)
    has_vanished = is_named & (frequencies < training_frequencies / LEVEL_DROP_RATIO)
    unseen_rate = is_unseen.mean()
    if training_frequencies[has_vanished].sum() < max(MIN_RATE_INCREASE, unseen_rate / 2):
        return None
    vanished_index = int(np.argmax(np.where(has_vanished, training_frequencies, 0)))
    vanished_level = feature.levels[vanished_index][:MAX_QUOTED_LENGTH]
    anomalies = _describe_anomalies(feature, raw_values[is_unseen], (), index_phrase="in data row")
    return (
        f"has changed coding: {vanished_level!r} is gone, and {unseen_rate:.0%} of its values are "
        f"{anomalies}"
    )
