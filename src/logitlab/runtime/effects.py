"""Compute the additive contribution of one feature to the logits.

Logits and contributions have shape `(output_count, row_count)`. `output_count` is 1 for the sigmoid
link, and otherwise the number of classes.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .feature import Feature, NumericEncoding
from .kinds import NUMERIC
from .tokenizer import BagOfWords, compute_l2_scale

# `LinearEffectBatch` applies where per-column overhead dominates: many features and few rows.
MIN_BATCH_FEATURE_COUNT = 100
MAX_BATCH_ROW_COUNT = 1000


@dataclass(frozen=True)
class Effect(ABC):
    """The contribution of `feature` to the logits, as a function of the result of its `encode`.

    Attributes:
        coefficients: Shape `(term_count, output_count)`, in the original units of the column.
        term_means: Shape `(term_count,)`: the mean of each term over the training rows.
    """

    feature: Feature
    coefficients: np.ndarray
    term_means: np.ndarray

    @abstractmethod
    def compute_logits(self, encoded: Any) -> np.ndarray:
        """Return the contribution for the `encoded` rows, of shape `(output_count, row_count)`."""

    @property
    @abstractmethod
    def mean_logits(self) -> np.ndarray:
        """The mean contribution over the training rows, of shape `(output_count,)`."""


class CategoricalEffect(Effect):
    """One coefficient per level. Any other value gets that of the pooled level, or else zero."""

    def compute_logits(self, encoded: np.ndarray) -> np.ndarray:
        # The code `len(levels)` selects the pooled level if there is one, or else the zero row.
        zero_row = 0 * self.coefficients[:1]
        return np.concatenate([self.coefficients, zero_row]).T.take(encoded, axis=1)

    @property
    def mean_logits(self) -> np.ndarray:
        return self.term_means @ self.coefficients


class TextEffect(Effect):
    """The sum of the coefficients of a row's tokens, divided by the square root of their count."""

    def compute_logits(self, encoded: BagOfWords) -> np.ndarray:
        row_indices, token_indices, row_count = encoded
        coefficient_sums = np.array(
            [
                np.bincount(row_indices, output_coefficients[token_indices], row_count)
                for output_coefficients in self.coefficients.T
            ]
        )
        token_counts = np.bincount(row_indices, minlength=row_count)
        return coefficient_sums * compute_l2_scale(token_counts)

    @property
    def mean_logits(self) -> np.ndarray:
        return self.term_means @ self.coefficients


class LinearEffect(Effect):
    """The sum over terms of coefficient * (term - term_mean).

    A sentinel value or a missing value contributes only the coefficient of its indicator. A missing
    value with no indicator contributes zero, which is mean imputation.
    """

    def compute_logits(self, encoded: NumericEncoding) -> np.ndarray:
        logits = self._compute_value_logits(encoded.term_values)
        is_missing = np.isnan(encoded.term_values[0])
        if is_missing.any():
            missing_indicator = 1 if self.feature.has_missing_indicator else 0
            logits[:, is_missing] = self.coefficients[-1][:, None] * missing_indicator
            is_sentinel = encoded.sentinel_indices >= 0
            # These indices are negative, because the indicators are the last terms.
            term_indices = encoded.sentinel_indices[is_sentinel] - self.feature.indicator_count
            logits[:, is_sentinel] = self.coefficients[term_indices].T
        return logits

    def _compute_value_logits(self, term_values: np.ndarray) -> np.ndarray:
        """Return the contribution of the terms that precede the indicators."""
        coefficients = self.coefficients
        logits = coefficients[0][:, None] * (term_values[0] - self.term_means[0])
        for index in range(1, len(term_values)):
            logits += coefficients[index][:, None] * (term_values[index] - self.term_means[index])
        return logits

    @property
    def mean_logits(self) -> np.ndarray:
        # The other terms are centered, so only the indicators contribute to the mean.
        indicator_count = self.feature.indicator_count
        indicator_means = self.term_means[len(self.term_means) - indicator_count :]
        indicator_coefficients = self.coefficients[len(self.coefficients) - indicator_count :]
        return indicator_means @ indicator_coefficients


class SplineEffect(LinearEffect):
    """A piecewise-linear spline. The first coefficients are its values at the feature's knots."""

    def _compute_value_logits(self, term_values: np.ndarray) -> np.ndarray:
        knots = self.feature.knots
        knot_values_by_output = self.coefficients[: len(knots)].T
        return np.array(
            [np.interp(term_values[0], knots, knot_values) for knot_values in knot_values_by_output]
        )


def create_effect(feature: Feature, coefficients: np.ndarray, term_means: np.ndarray) -> Effect:
    """Return an instance of the `Effect` subclass that applies to `feature`."""
    effect_type: type[Effect]
    if feature.is_continuous:
        effect_type = SplineEffect if feature.knots else LinearEffect
    else:
        effect_type = TextEffect if feature.tokens else CategoricalEffect
    return effect_type(feature, coefficients, term_means)


def _is_batchable(feature: Feature) -> bool:
    """Return whether `feature` is a linear term of the untransformed value, with no sentinels."""
    return feature.kind is NUMERIC and not (
        feature.knots or feature.uses_log or feature.sentinel_values or feature.missing_sentinels
    )


class LinearEffectBatch(NamedTuple):
    """The simple linear effects of a wide model, stacked for evaluation in one matrix product.

    On a few rows, the overhead of encoding a column separately is a hundred times its arithmetic.

    Attributes:
        feature_names: Shape `(feature_count,)`.
        clip_bounds: Shape `(2, feature_count)`: the lower and the upper bounds.
        term_means: Shape `(feature_count,)`.
        coefficients: Shape `(feature_count, output_count)`.
    """

    feature_names: np.ndarray
    clip_bounds: np.ndarray
    term_means: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def from_effects(cls, effects: Sequence[Effect]) -> "LinearEffectBatch":
        """Stack those of `effects` that can be batched."""
        effects = [effect for effect in effects if _is_batchable(effect.feature)]
        finite_bounds = (-sys.float_info.max, sys.float_info.max)
        return cls(
            np.array([effect.feature.name for effect in effects], object),
            np.array([effect.feature.clip_bounds or finite_bounds for effect in effects]).T,
            np.array([effect.term_means[0] for effect in effects]),
            np.array([effect.coefficients[0] for effect in effects]),
        )

    def accumulate_logits(
        self, logits: np.ndarray, rows: pd.DataFrame, resolved_columns: dict[str, Any]
    ) -> set[str]:
        """Add to `logits` the effects of the features whose values are all numbers within bounds.

        Args:
            logits: Shape `(output_count, row_count)`. It is modified in place.
            rows: The raw rows.
            resolved_columns: The column label in `rows` of each feature name.

        Returns:
            The names of the features that were added. The caller must evaluate the others.
        """
        if len(self.feature_names) < MIN_BATCH_FEATURE_COUNT or len(rows) > MAX_BATCH_ROW_COUNT:
            return set()
        frame = rows[[resolved_columns[name] for name in self.feature_names]]
        if all(dtype.kind in "fiu" for dtype in frame.dtypes):
            values = frame.to_numpy(float, na_value=np.nan)
        else:
            raw_values = frame.to_numpy(object)
            is_number = np.frompyfunc(lambda value: type(value) in (int, float), 1, 1)(raw_values)
            values = np.where(is_number.astype(bool), raw_values, np.nan).astype(float)
        # NaN fails both comparisons, so a column with a missing value is excluded too.
        is_batched = ((values >= self.clip_bounds[0]) & (values <= self.clip_bounds[1])).all(axis=0)
        centered_values = values[:, is_batched] - self.term_means[is_batched]
        logits += (centered_values @ self.coefficients[is_batched]).T
        return set(self.feature_names[is_batched])
