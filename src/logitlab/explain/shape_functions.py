"""Compute a column's shape function: its contribution to the logits as a function of its value.

Contributions are class logits, relative to the mean over the training rows. `class_indices` are the
classes that a contrast may refer to, and `row_fractions` are sample weights over their total.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.data.outliers import compute_outlier_profile
from logitlab.explain.contributions import to_class_logits
from logitlab.explain.node_labels import (
    MONDAY_EPOCH_OFFSET,
    format_feature_value,
    format_knot_label,
)
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature, NumericEncoding
from logitlab.runtime.grids import Axis, Grid, interpolate_grid
from logitlab.runtime.kinds import DATE, NUMERIC
from logitlab.runtime.model import Model

MAX_LEVEL_COUNT = 12  # the levels in a shape function
CURVE_POINT_COUNT = 97  # along a cycle or a logarithm
CURVE_TAIL_FRACTION = 0.005  # of the rows, which a trend's curve omits at each end

# A contrast compares typical values: frequent levels, or quantiles of a continuous column.
MIN_CONTRAST_ROW_FRACTION = 0.02
MAX_CONTRAST_LEVEL_COUNT = 2 * MAX_LEVEL_COUNT
CYCLE_QUANTILE_COUNT = 25
TREND_QUANTILE_COUNT = 17
TREND_TAIL_FRACTIONS = (0.1, 0.01, 0)  # the first that leaves two distinct quantiles is used
MAX_UNROUNDED_VALUE_COUNT = 20  # in a column with more distinct values, the quantiles are rounded
ROUNDED_DIGITS = 3  # significant digits, relative to the range of the quantiles
MIN_LOG_ODDS_RATIO = 0.005  # a smaller contrast is not reported
MAX_LOG_ODDS_RATIO = 100  # keeps the odds ratio finite

# The significant digits in the name of a value.
BINARY_VALUE_DIGITS = 6
QUANTILE_DIGITS = 9


class ShapeCurve(NamedTuple):
    """The `contributions`, (class_count, knot_count), at the knots of `axis`."""

    axis: Axis
    contributions: np.ndarray


class LevelEffect(NamedTuple):
    """The `contributions`, (class_count,), of a level, a sentinel value or the missing value."""

    name: str
    row_fraction: float
    contributions: np.ndarray


class OddsContrast(NamedTuple):
    """The odds ratio of the class `class_index` between two values of a column.

    The odds are against the class `reference_class_index`, or against all others if that is None.
    """

    higher_odds_value: str
    lower_odds_value: str
    odds_ratio: float
    class_index: int
    reference_class_index: int | None


@dataclass(frozen=True)
class ShapeFunction:
    """The main effect of one column.

    Attributes:
        curves: One for the trend and one for each cycle, unless it is constant.
        levels: The discrete values, apart from `omitted_level_count` less important ones.
        contrast: The largest odds ratio between typical values, or None if it is negligible.
    """

    feature: Feature
    curves: list[ShapeCurve]
    levels: list[LevelEffect]
    omitted_level_count: int
    contrast: OddsContrast | None


class _MainEffect(NamedTuple):
    """The `effect` of one column in `model`, and the `grids` that depend on that column alone."""

    model: Model
    effect: Effect
    grids: Sequence[Grid]

    def compute_contributions(self, encoded: object) -> np.ndarray:
        """Compute the contributions, (class_count, row_count), of a result of `Feature.encode`."""
        logits = self.effect.compute_logits(encoded) - self.effect.mean_logits[:, None]
        for grid in self.grids:
            indices = (axis.locate_rows(encoded) for axis in grid.axes)
            logits += interpolate_grid(grid.node_values, *indices) - grid.mean_logits[:, None]
        return to_class_logits(self.model, logits)


def compute_shape_function(
    model: Model,
    class_indices: list[int],
    name: str,
    raw_values: pd.Series,
    sample_weight: np.ndarray,
) -> ShapeFunction:
    """Compute the shape function of the non-text column `name`, over the range of `raw_values`."""
    effect, *components = model.effect_groups[(name,)]
    assert isinstance(effect, Effect)
    grids = [component for component in components if isinstance(component, Grid)]
    main_effect = _MainEffect(model, effect, grids)
    feature = effect.feature
    row_fractions = sample_weight / sample_weight.sum()
    encoded = feature.encode(raw_values, {})
    contributions = main_effect.compute_contributions(encoded)
    if not isinstance(encoded, NumericEncoding):
        codes = np.asarray(encoded)
        levels = _build_level_effects(feature.level_names, codes, row_fractions, contributions)
        return _build_discrete_shape(model, class_indices, feature, levels)

    # An outlier would stretch the plot, and its value must not be stored.
    low, high = compute_outlier_profile(encoded.unclipped_values).inlier_range
    values = encoded.unclipped_values.clip(low, high)
    has_value = ~np.isnan(values)
    # A row without a value has the code of its sentinel value, or else that of `(missing)`.
    names = feature.indicator_names
    missing_code = len(feature.sentinel_values)
    codes = np.where(encoded.sentinel_indices < 0, missing_code, encoded.sentinel_indices)

    distinct_values = np.unique(values[has_value])
    if len(distinct_values) <= 2:  # a binary column is shown as levels
        codes = np.where(has_value, len(names) + np.searchsorted(distinct_values, values), codes)
        value_names = [
            format_feature_value(feature, value, BINARY_VALUE_DIGITS) for value in distinct_values
        ]
        levels = _build_level_effects(names + value_names, codes, row_fractions, contributions)
        return _build_discrete_shape(model, class_indices, feature, levels)

    levels = _build_level_effects(
        names, codes[~has_value], row_fractions[~has_value], contributions[:, ~has_value]
    )
    return _build_continuous_shape(
        main_effect, class_indices, values[has_value], row_fractions[has_value], levels
    )


def _build_level_effects(
    names: list[str], codes: np.ndarray, row_fractions: np.ndarray, contributions: np.ndarray
) -> list[LevelEffect]:
    """Build a `LevelEffect` for each distinct value of `codes`, which index `names`."""
    distinct_codes, first_row_indices = np.unique(codes, return_index=True)
    level_fractions = np.bincount(codes, row_fractions)
    return [
        LevelEffect(names[code], float(level_fractions[code]), contributions[:, row_index])
        for code, row_index in zip(distinct_codes, first_row_indices, strict=True)
    ]


def _build_discrete_shape(
    model: Model, class_indices: list[int], feature: Feature, levels: list[LevelEffect]
) -> ShapeFunction:
    """Build a shape function from at most MAX_LEVEL_COUNT of `levels`.

    The contrast's levels have priority, then those with the largest contribution times the square
    root of their row fraction.
    """
    contrast = _find_largest_contrast(model, class_indices, _select_frequent_levels(levels))

    def compute_priority(level: LevelEffect) -> float:
        return np.abs(level.contributions[class_indices]).max() * level.row_fraction**0.5

    names = [level.name for level in sorted(levels, key=compute_priority, reverse=True)]
    if contrast:
        names = [contrast.higher_odds_value, contrast.lower_odds_value, *names]
    selected_names = set(list(dict.fromkeys(names))[:MAX_LEVEL_COUNT])
    selected_levels = [level for level in levels if level.name in selected_names]
    omitted_count = len(levels) - len(selected_levels)
    return ShapeFunction(feature, [], selected_levels, omitted_count, contrast)


def _select_frequent_levels(levels: list[LevelEffect]) -> list[LevelEffect]:
    """Select the candidates for a contrast, which always include the two most frequent levels."""
    candidates = sorted(levels, key=lambda level: -level.row_fraction)[:MAX_CONTRAST_LEVEL_COUNT]
    if candidates[0].row_fraction < 2 * MIN_CONTRAST_ROW_FRACTION:  # no level is frequent
        return candidates
    return candidates[:2] + [
        level for level in candidates[2:] if level.row_fraction >= MIN_CONTRAST_ROW_FRACTION
    ]


def _build_continuous_shape(
    main_effect: _MainEffect,
    class_indices: list[int],
    values: np.ndarray,
    row_fractions: np.ndarray,
    levels: list[LevelEffect],
) -> ShapeFunction:
    """Build the curves over the observed `values`. `levels` are the sentinel and missing values."""
    frequent_levels = [level for level in levels if level.row_fraction >= MIN_CONTRAST_ROW_FRACTION]
    curves = []
    contrasts = []
    for curve_index, cycle in enumerate(_list_curve_cycles(main_effect)):
        curve, candidates = _compute_curve(main_effect, cycle, values, row_fractions)
        if np.ptp(curve.contributions, axis=1).any():
            curves.append(curve)
        if curve_index == 0:
            candidates += frequent_levels
        contrast = _find_largest_contrast(main_effect.model, class_indices, candidates)
        if contrast:
            contrasts.append(contrast)
    largest_contrast = max(contrasts, key=lambda contrast: contrast.odds_ratio, default=None)
    return ShapeFunction(main_effect.effect.feature, curves, levels, 0, largest_contrast)


def _get_curve_cycle(cycle: str | None) -> str | None:
    """Return the cycle of the curve that includes `cycle`. Here and below, None is the trend."""
    return "day" if cycle == "half day" else cycle


def _list_curve_cycles(main_effect: _MainEffect) -> list[str | None]:
    """List the distinct cycles that get a curve."""
    term_cycles = _list_term_cycles(main_effect.effect.feature)
    grid_cycles = [_get_curve_cycle(grid.axes[0].cycle) for grid in main_effect.grids]
    return list(dict.fromkeys(term_cycles + grid_cycles))


def _list_term_cycles(feature: Feature) -> list[str | None]:
    """List the curve of each continuous term: the trend, then each cycle's sine and cosine."""
    cycles: list[str | None] = [None] if feature.kind.has_trend else []
    for cycle in feature.cycles:
        cycles += [_get_curve_cycle(cycle)] * 2
    return cycles


def _compute_curve(
    main_effect: _MainEffect, cycle: str | None, values: np.ndarray, row_fractions: np.ndarray
) -> tuple[ShapeCurve, list[LevelEffect]]:
    """Compute the curve of one cycle, and its points at typical values for a contrast."""
    feature = main_effect.effect.feature
    grids = [grid for grid in main_effect.grids if _get_curve_cycle(grid.axes[0].cycle) == cycle]
    curve_effect = main_effect._replace(grids=grids)
    if cycle:
        knots, typical_values = _select_cycle_points(cycle, values, row_fractions)
    else:
        typical_values = _select_typical_values(feature, values, row_fractions)
        curve_range = _compute_quantiles(values, row_fractions, CURVE_TAIL_FRACTION, 2)
        knots = _select_trend_knots(feature, grids, np.append(curve_range, typical_values))

    axis = Axis(feature.name, tuple(knots.tolist()), cycle=cycle)
    typical_contributions = _evaluate_curve(curve_effect, cycle, typical_values)
    typical_points = []
    for value, contributions in zip(typical_values, typical_contributions.T, strict=True):
        if cycle:
            name = format_knot_label(axis, feature, value, QUANTILE_DIGITS)
        else:
            name = format_feature_value(feature, value, QUANTILE_DIGITS)
        typical_points.append(LevelEffect(name, 0, contributions))
    return ShapeCurve(axis, _evaluate_curve(curve_effect, cycle, knots)), typical_points


def _compute_quantiles(
    values: np.ndarray, row_fractions: np.ndarray, tail_fraction: float, count: int
) -> np.ndarray:
    """Compute the distinct values among `count` evenly spaced quantiles between the two tails."""
    probabilities = np.linspace(tail_fraction, 1 - tail_fraction, count)
    quantiles = np.quantile(values, probabilities, weights=row_fractions, method="inverted_cdf")
    return np.unique(quantiles)


def _select_cycle_points(
    cycle: str, days: np.ndarray, row_fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots over one period of `cycle`, and the typical phases of `days`.

    A week starts on Monday, and has one knot per day if no value has a time of day.
    """
    period = CYCLE_PERIODS[cycle]
    start = MONDAY_EPOCH_OFFSET if cycle == "week" else 0
    if cycle == "week" and not (days % 1).any():
        knots = start + np.arange(7.0)
    else:
        knots = start + np.linspace(0, period, CURVE_POINT_COUNT)
    phases = start + (days - start) % period
    typical_phases = _compute_quantiles(
        phases, row_fractions, MIN_CONTRAST_ROW_FRACTION, CYCLE_QUANTILE_COUNT
    )
    return knots, typical_phases


def _select_typical_values(
    feature: Feature, values: np.ndarray, row_fractions: np.ndarray
) -> np.ndarray:
    """Select the quantiles of a trend that a contrast may compare."""
    candidates = (
        _compute_quantiles(values, row_fractions, tail_fraction, TREND_QUANTILE_COUNT)
        for tail_fraction in TREND_TAIL_FRACTIONS
    )
    quantiles = next(candidate for candidate in candidates if len(candidate) > 1)
    if feature.kind is not NUMERIC or len(np.unique(values)) <= MAX_UNROUNDED_VALUE_COUNT:
        return quantiles
    # Under a log transform, each quantile is rounded relative to its own magnitude.
    magnitude = quantiles if feature.uses_log else np.ptp(quantiles)
    precision = 10 ** (np.floor(np.log10(magnitude)) - (ROUNDED_DIGITS - 1))
    return np.unique((quantiles / precision).round() * precision)


def _select_trend_knots(
    feature: Feature, grids: Sequence[Grid], covered_values: np.ndarray
) -> np.ndarray:
    """Return the minimum and maximum of `covered_values`, and the trend's breakpoints between."""
    low = covered_values.min()
    high = covered_values.max()
    if feature.uses_log:  # a function that is linear in log(x) is curved in x
        breakpoints = np.geomspace(low, high, CURVE_POINT_COUNT)
    else:
        grid_knots = [grid.axes[0].knots for grid in grids]
        breakpoints = np.concatenate([feature.knots, feature.clip_bounds, *grid_knots])
    return np.unique([low, *breakpoints[(breakpoints > low) & (breakpoints < high)], high])


def _evaluate_curve(main_effect: _MainEffect, cycle: str | None, values: np.ndarray) -> np.ndarray:
    """Compute the contributions at `values`, with the terms of other cycles held at their means."""
    effect = main_effect.effect
    # Every point counts as an ordinary value, even if it equals a sentinel value.
    feature = replace(effect.feature, sentinel_values=(), missing_sentinels=(), outlier_limits=())
    raw_values = pd.Series(values if feature.kind.has_trend else values % 1)
    if feature.kind is DATE:
        raw_values = feature.to_typed_series(raw_values, values)
    encoded = feature.encode_numeric(raw_values)
    is_in_curve = np.array([term_cycle == cycle for term_cycle in _list_term_cycles(feature)])
    term_means = effect.term_means[: len(is_in_curve), None]
    term_values = np.where(is_in_curve[:, None], encoded.term_values, term_means)
    return main_effect.compute_contributions(encoded._replace(term_values=term_values))


def _find_largest_contrast(
    model: Model, class_indices: list[int], points: Sequence[LevelEffect]
) -> OddsContrast | None:
    """Find the two `points`, and the classes, with the largest odds ratio."""
    contributions = np.array([point.contributions[class_indices] for point in points])
    differences = contributions[:, None] - contributions[None]  # (higher, lower, class)
    is_binary = len(model.classes) == 2
    has_reference_class = model.link == "softmax" and not is_binary
    if is_binary:
        log_odds_ratios = differences[..., model.positive_index]
    elif has_reference_class:
        log_odds_ratios = np.ptp(differences, axis=2)
    else:
        log_odds_ratios = differences.max(axis=2)

    higher_index, lower_index = np.unravel_index(log_odds_ratios.argmax(), log_odds_ratios.shape)
    log_odds_ratio = log_odds_ratios[higher_index, lower_index]
    if log_odds_ratio < MIN_LOG_ODDS_RATIO:
        return None
    difference = differences[higher_index, lower_index]
    return OddsContrast(
        higher_odds_value=points[higher_index].name,
        lower_odds_value=points[lower_index].name,
        odds_ratio=float(np.exp(min(log_odds_ratio, MAX_LOG_ODDS_RATIO))),
        class_index=model.positive_index if is_binary else class_indices[difference.argmax()],
        reference_class_index=class_indices[difference.argmin()] if has_reference_class else None,
    )
