"""Fit each feature's encoding: its levels, sentinel values, clip bounds, knots and cycles.

The encoding depends on the non-test rows only, and never on their labels.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.data.entities import count_entities
from logitlab.data.factorization import FactorizedColumn, get_category_order
from logitlab.data.labels import match_classes
from logitlab.data.outliers import (
    MAX_FLOAT,
    MAX_SENTINEL_COUNT,
    OutlierProfile,
    compute_outlier_profile,
)
from logitlab.design.knots import select_knots
from logitlab.metrics import to_frequency_weights
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.feature import Feature, NumericEncoding
from logitlab.runtime.kinds import DATE, NUMERIC

MAX_UNPOOLED_LEVEL_COUNT = 20  # a feature with more levels has its rare levels pooled
MIN_OUTLIER_COUNT = 5  # fewer outliers are too rare for their own effect
POSITIVE_RANGE = [float(np.finfo(float).tiny), MAX_FLOAT]  # the domain of the logarithm
MAX_LOG_BOUND = 700  # keeps exp(bound) finite and positive in float64

# A date gets a cycle only if its range covers this many periods. With fewer, a regularized fit
# cannot separate the cycle from the trend.
MIN_CYCLE_COUNT = 1.9
MIN_UNREGULARIZED_CYCLE_COUNT = 0.9
# A cycle also needs dates at different phases. Both bounds are fractions of its period.
MAX_DATE_STEP_FRACTION = 0.9
MIN_PHASE_RANGE_FRACTION = 0.01
DATE_STEP_SAMPLE_SIZE = 5000  # the dates among which the smallest step is measured


class EncodingOptions(NamedTuple):
    """The settings of a trial that determine its design, apart from the table and the split.

    Attributes:
        basis: "linear" or "spline".
        handles_outliers: Whether outliers are clipped or become sentinel values.
        counts_duplicates: Whether a row's weight is multiplied by its number of duplicates.
        learns_smoothness: Whether splines are grids with many knots and a learned penalty.
        has_interactions: Whether the design needs the grid variables that interactions use.
        monotonic_directions: Pairs of a column and its `GridVariable.monotonic_direction`.
        log_columns: `features.log`.
        reference_levels: `features.reference`, as pairs of a column and a level.
        min_level_count: `features.min_level_count`.
    """

    basis: str = "linear"
    handles_outliers: bool = True
    counts_duplicates: bool = False
    learns_smoothness: bool = False
    has_interactions: bool = False
    monotonic_directions: tuple[tuple[str, int], ...] = ()
    log_columns: tuple[str, ...] = ()
    reference_levels: tuple[tuple[str, str], ...] = ()
    min_level_count: int = 5

    def apply_log_transform(self, feature: Feature) -> Feature:
        """Return `feature` with a log transform, if `log_columns` names it.

        A nonpositive value then counts as missing, until outlier clipping replaces the bounds.
        """
        if feature.name not in self.log_columns:
            return feature
        return replace(
            feature, uses_log=True, clip_bounds=POSITIVE_RANGE, outlier_limits=POSITIVE_RANGE
        )


@dataclass(frozen=True)
class FeaturePreprocessor:
    """Fits features on the rows `row_indices` of a table.

    Attributes:
        sample_weight: The weight of each of those rows.
        training_row_count: The full fit trains on this many of them, from the first.
        segment_count: The maximum number of segments of a spline, or 0 for linear terms.
        entity_ids: The entity of each of those rows, or None if each row is its own entity.
        entity_column: The column that holds the entity ids, if any.
    """

    row_indices: np.ndarray
    sample_weight: np.ndarray
    training_row_count: int
    segment_count: int
    encoding: EncodingOptions
    entity_ids: np.ndarray | None
    entity_column: str | None

    def fit_feature(self, feature: Feature, column: pd.Series) -> Feature:
        """Return `feature` with its encoding fitted. `column` has all rows of the table."""
        if feature.kind.has_levels:
            return self._fit_levels(feature, column.iloc[self.row_indices])
        feature = self.encoding.apply_log_transform(feature)
        feature = self._fit_configured_sentinels(feature, column)
        profile = None
        if self.encoding.handles_outliers and feature.kind.has_trend:
            encoded = feature.encode_numeric(column)
            profile = compute_outlier_profile(encoded.term_values[0, self.row_indices])
            feature = self._clip_outliers(feature, encoded, profile)

        encoded = feature.encode_numeric(column)
        values = encoded.term_values[0, self.row_indices]
        has_value = ~np.isnan(values)
        is_missing = ~has_value & (encoded.sentinel_indices[self.row_indices] < 0)
        feature = replace(feature, has_missing_indicator=bool(is_missing.any()))
        if not feature.kind.has_trend or not has_value.any():
            return feature
        if feature.kind is DATE:
            return self._fit_date(feature, values, has_value)
        has_gap = profile is not None and bool(profile.gap_edges)
        if not (self.segment_count or has_gap):
            return feature
        frequency_weights = to_frequency_weights(self.sample_weight)[has_value]
        knots = self._select_knots(values[has_value], frequency_weights, profile)
        return replace(feature, knots=knots if len(knots) > 1 else ())

    def _fit_date(self, feature: Feature, days: np.ndarray, has_value: np.ndarray) -> Feature:
        """Select a date's cycles, and clip its trend to the range of the full fit's rows."""
        observed_days = days[has_value]
        training_slice = slice(self.training_row_count)
        training_days = days[training_slice][has_value[training_slice]]
        if not len(training_days):
            training_days = observed_days
        is_regularized = self.encoding.handles_outliers
        min_cycle_count = MIN_CYCLE_COUNT if is_regularized else MIN_UNREGULARIZED_CYCLE_COUNT
        return replace(
            feature,
            cycles=_select_cycles(observed_days, min_cycle_count),
            clip_bounds=[float(training_days.min()), float(training_days.max())],
        )

    def _select_knots(
        self, values: np.ndarray, frequency_weights: np.ndarray, profile: OutlierProfile | None
    ) -> list[float]:
        """Select the knots, with one at each edge of a gap in `values`.

        The values beyond a gap then cannot distort the rest of the spline. For the same reason, a
        linear term becomes piecewise linear if there is data beyond a gap.
        """
        gap_edges = profile.gap_edges if profile else []
        if not self.segment_count:
            return np.unique([values.min(), *gap_edges, values.max()]).tolist()
        if profile and profile.is_outlier(values).any():
            gap_edges = [*gap_edges, *profile.inlier_range]
        quantile_knots = select_knots(values, frequency_weights, self.segment_count)
        return np.union1d(quantile_knots, gap_edges).tolist()

    def _fit_levels(self, feature: Feature, raw_values: pd.Series) -> Feature:
        """Select a categorical feature's levels, and pool the rare ones.

        The reference level comes first, and an ordered categorical keeps its order.
        """
        spellings = FactorizedColumn.from_series(raw_values)
        merged = spellings.merge_spelling_variants()
        level_count = len(merged.unique_values)
        is_retained = self._count_level_entities(feature, merged) >= self.encoding.min_level_count
        if level_count <= MAX_UNPOOLED_LEVEL_COUNT:
            is_retained[:] = True
        references = [
            level for name, level in self.encoding.reference_levels if name == feature.name
        ]
        reference_codes = match_classes(references, merged.unique_values)
        is_retained |= np.isin(np.arange(level_count), reference_codes)

        # `match_classes` returns `level_count` for a level that does not occur.
        category_codes = match_classes(get_category_order(raw_values), merged.unique_values)
        ordered_codes = dict.fromkeys([*reference_codes, *category_codes, *range(level_count)])
        levels = [
            merged.unique_values[code]
            for code in ordered_codes
            if code < level_count and is_retained[code]
        ]
        feature = replace(feature, levels=levels, has_pooled_level=not is_retained.all())
        if feature.has_pooled_level:
            return feature
        # A spelling that matches two levels, such as aA beside Aa and aa, is encoded as (other).
        spelling_codes = feature.encode_levels(pd.Series(spellings.unique_values, dtype=object))
        return replace(feature, has_pooled_level=len(levels) in spelling_codes)

    def _count_level_entities(self, feature: Feature, column: FactorizedColumn) -> np.ndarray:
        """Count the entities that have each level, for comparison with `min_level_count`."""
        entity_ids = None if feature.name == self.entity_column else self.entity_ids
        entity_counts = count_entities(column.codes, entity_ids, len(column.unique_values))
        if self.encoding.handles_outliers or entity_ids is not None:
            return entity_counts
        # In a published table of counts, a level is in a few rows that each represent many.
        weighted_counts = np.bincount(column.codes, to_frequency_weights(self.sample_weight))
        return np.where(
            entity_counts > 1, np.maximum(entity_counts, weighted_counts), entity_counts
        )

    def _fit_configured_sentinels(self, feature: Feature, column: pd.Series) -> Feature:
        """Give an effect to each `dataset.missing` value that occurs. The others stay missing."""
        configured = feature.missing_sentinels
        if not configured:
            return feature
        probe_feature = replace(feature, sentinel_values=configured, missing_sentinels=())
        seen_indices = set(probe_feature.encode_numeric(column).sentinel_indices[self.row_indices])
        seen = [value for index, value in enumerate(configured) if index in seen_indices]
        unseen = [value for index, value in enumerate(configured) if index not in seen_indices]
        return replace(feature, sentinel_values=seen, missing_sentinels=unseen)

    def _clip_outliers(
        self, feature: Feature, encoded: NumericEncoding, profile: OutlierProfile
    ) -> Feature:
        """Make each outlier that enough entities share a sentinel value, and clip the others.

        They are clipped to the nearest inlier, so that they have no leverage. Only a spline with
        MIN_OUTLIER_COUNT outliers on one side keeps them separate, on a knot at the clip bound.
        """
        term_values = encoded.term_values[0, self.row_indices]
        original_values = encoded.unclipped_values[self.row_indices]
        is_outlier = profile.is_outlier(term_values)
        if feature.kind is NUMERIC and profile.sentinel_candidates:
            is_outlier |= np.isin(term_values, profile.sentinel_candidates)
        # A sentinel value would break monotonicity, and a date interval is not exact.
        is_monotonic = feature.name in dict(self.encoding.monotonic_directions)
        if is_outlier.any() and not (is_monotonic or feature.interval_columns):
            sentinels = self._select_sentinels(original_values, is_outlier)
            feature = replace(feature, sentinel_values=[*feature.sentinel_values, *sentinels])
            term_values = term_values[~np.isin(original_values, sentinels)]

        low, high = profile.inlier_range
        outlier_counts = np.array([np.sum(term_values < low), np.sum(term_values > high)])
        uses_outer_bound = outlier_counts == 0
        if self.segment_count and feature.kind is not DATE:
            uses_outer_bound |= outlier_counts >= MIN_OUTLIER_COUNT
        bounds = np.where(uses_outer_bound, profile.clip_bounds, profile.inlier_range)
        if feature.uses_log:
            bounds = np.exp(bounds.clip(-MAX_LOG_BOUND, MAX_LOG_BOUND))
        return replace(feature, clip_bounds=bounds.tolist(), outlier_limits=())

    def _select_sentinels(self, values: np.ndarray, is_outlier: np.ndarray) -> list[float]:
        """Return the most frequent outliers that enough entities share, in ascending order."""
        outliers, codes = np.unique(values[is_outlier], return_inverse=True)
        entity_ids = None if self.entity_ids is None else self.entity_ids[is_outlier]
        entity_counts = count_entities(codes, entity_ids, len(outliers))
        top_codes = np.sort(np.argsort(-entity_counts, kind="stable")[:MAX_SENTINEL_COUNT])
        min_count = max(MIN_OUTLIER_COUNT, self.encoding.min_level_count)
        return outliers[top_codes[entity_counts[top_codes] >= min_count]].tolist()


def _select_cycles(days: np.ndarray, min_cycle_count: float) -> list[str]:
    """Return the seasonal cycles that the dates `days` can identify.

    A cycle that they cover fewer than `min_cycle_count` times would be a second trend. One that is
    shorter than their step, such as a week in monthly data, would fit only noise.
    """
    sample = np.unique(days[:: 1 + len(days) // DATE_STEP_SAMPLE_SIZE])
    min_step = np.diff(sample).min(initial=np.inf)
    cycles = []
    for cycle in ("year", "week", "day"):
        period = CYCLE_PERIODS[cycle]
        if (
            np.ptp(days) >= min_cycle_count * period
            and min_step < MAX_DATE_STEP_FRACTION * period
            and np.ptp(days % period) > MIN_PHASE_RANGE_FRACTION * period
        ):
            cycles.append(cycle)
    return cycles
