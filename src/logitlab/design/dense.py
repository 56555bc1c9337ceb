"""The first block of a design: the intercept, the continuous terms and the dense indicators.

It covers numbers, dates, times and low-cardinality categorical features. A continuous term is
stored as (value - storage_center) / storage_scale, or as 0 where the value is missing. The center
is a median, so that an outlier costs the other rows no precision. A row with a sentinel value
stores the full fit's mean, and each sentinel value has its own indicator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from logitlab.design.block import (
    Block,
    BlockInputs,
    DenseMatrix,
    RowIndexer,
    Scaling,
    Standardization,
    allocate_slices,
)
from logitlab.runtime.effects import Effect, create_effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE

MEDIAN_SAMPLE_SIZE = 500  # `storage_center` need not be the exact median
# A difference below this fraction of its operands is rounding error, and counts as 0.
CANCELLATION_TOLERANCE = 1e-12
MAX_FLOAT64_EXPONENT = 1023


class DateTrend(NamedTuple):
    """The linear trend term of a date feature.

    Attributes:
        has_value: (row_count,). Whether each row has a date.
        training_ranges: The minimum and maximum stored value in each fit's training rows.
    """

    term_index: int
    has_value: np.ndarray
    training_ranges: Sequence[tuple[float, float]]


def count_dense_terms(feature: Feature) -> int:
    """Count the terms of `feature` in a `DenseBlock`, which holds only a spline's linear term."""
    return len(replace(feature, knots=()).term_names)


@dataclass(frozen=True, eq=False)
class DenseBlock(DenseMatrix, Block):
    """A block whose terms are stored in full. Term 0 is the intercept's constant 1.

    Attributes:
        dense_slices: Each feature's terms: its continuous terms, then its indicators.
        is_continuous: (term_count,). False for the intercept and the indicators.
        storage_center, storage_scale: (term_count,). See the module's docstring.
        missing_indicator_index: (term_count,), as in `Scaling`.
        mean, std: (fit_count, term_count), of the stored terms after mean imputation. `std` is 1
            for an indicator or a constant term.
    """

    features: Sequence[Feature]
    dense_slices: dict[str, slice]
    is_continuous: np.ndarray
    storage_center: np.ndarray
    storage_scale: np.ndarray
    missing_indicator_index: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    date_trends: list[DateTrend]
    monotonic_directions: Mapping[str, int]

    @classmethod
    def from_inputs(cls, inputs: BlockInputs, preceding_blocks: Sequence[Block]) -> Self:
        features = [
            feature
            for feature in inputs.features
            if feature.name not in inputs.sparse_feature_names
        ]
        term_counts = {feature.name: count_dense_terms(feature) for feature in features}
        dense_slices, term_count = allocate_slices(term_counts, 1)
        fit_count = len(inputs.folds.fits)
        block = cls(
            term_slice=slice(0, term_count),
            values=np.zeros((term_count, len(inputs.row_indices)), inputs.dtype),
            features=features,
            dense_slices=dense_slices,
            is_continuous=np.zeros(term_count, bool),
            storage_center=np.zeros(term_count),
            storage_scale=np.ones(term_count),
            missing_indicator_index=np.zeros(term_count, np.int32),
            mean=np.ones((fit_count, term_count)),
            std=np.ones((fit_count, term_count)),
            date_trends=[],
            monotonic_directions=inputs.monotonic_directions,
        )
        block.values[0] = 1
        trends = inputs.parallel_map(
            lambda feature: block._encode_feature(inputs, feature), features
        )
        return replace(block, date_trends=[trend for trend in trends if trend is not None])

    def _encode_feature(self, inputs: BlockInputs, feature: Feature) -> DateTrend | None:
        """Fill the feature's slice of each array in place, and return its trend if it is a date."""
        if feature.kind.has_levels:
            self._encode_categorical(inputs, feature)
            return None
        has_value = self._encode_continuous(inputs, feature)
        if feature.kind is not DATE:
            return None
        term_index = self.dense_slices[feature.name].start
        training_ranges = []
        for is_training in inputs.folds.training_row_mask:
            days = self.values[term_index, is_training & has_value]
            training_ranges.append((days.min(), days.max()) if len(days) else (-np.inf, np.inf))
        return DateTrend(term_index, has_value, training_ranges)

    def _encode_categorical(self, inputs: BlockInputs, feature: Feature) -> None:
        feature_slice = self.dense_slices[feature.name]
        codes = feature.encode_levels(inputs.frame[feature.name])[inputs.row_indices]
        self.mean[:, feature_slice] = inputs.folds.compute_code_proportions(
            codes, inputs.sample_weight, feature_slice.stop - feature_slice.start
        )
        self.values[codes + feature_slice.start, np.arange(len(codes))] = 1

    def _encode_continuous(self, inputs: BlockInputs, feature: Feature) -> np.ndarray:
        """Fill the terms of a number, date or time, and return the mask of rows with a value."""
        folds = inputs.folds
        sample_weight = inputs.sample_weight
        feature_slice = self.dense_slices[feature.name]
        indicator_start = feature_slice.stop - feature.indicator_count

        encoded = feature.encode_numeric(inputs.frame[feature.name])
        terms = encoded.term_values.take(inputs.row_indices, axis=1)
        sentinel_indices = encoded.sentinel_indices[inputs.row_indices]
        has_value = ~np.isnan(terms[0])
        is_missing = ~has_value & (sentinel_indices < 0)

        total_weight = folds.sum_per_fit(sample_weight)
        observed_weight = total_weight
        indicators = [sentinel_indices == index for index in range(len(feature.sentinel_values))]
        if feature.has_missing_indicator:
            indicators.append(is_missing)
            observed_weight = folds.sum_per_fit(sample_weight * ~is_missing)
            continuous_slice = slice(feature_slice.start, indicator_start)
            self.missing_indicator_index[continuous_slice] = feature_slice.stop - 1
        for term_index, indicator in enumerate(indicators, indicator_start):
            self.values[term_index] = indicator
            self.mean[:, term_index] = folds.sum_per_fit(sample_weight * indicator) / total_weight

        if feature.sentinel_values:
            # Their rows store the full fit's mean, and so leave that mean unchanged.
            full_fit_weight = sample_weight * folds.training_row_mask[0] * has_value
            full_fit_mean = np.nan_to_num(terms) @ full_fit_weight / (full_fit_weight.sum() or 1)
            terms[:, sentinel_indices >= 0] = full_fit_mean[:, None]

        for term_index, values in enumerate(terms, feature_slice.start):
            self._store_term(term_index, values, is_missing)
            self._store_moments(inputs, term_index, values, observed_weight, total_weight)
        return has_value

    def _store_term(self, term_index: int, values: np.ndarray, is_missing: np.ndarray) -> None:
        """Convert `values` to the stored form in place, and copy them into the block."""
        observed = values[~is_missing] if is_missing.any() else values
        if len(observed):
            sample = np.sort(observed[:: max(1, len(observed) // MEDIAN_SAMPLE_SIZE)])
            self.storage_center[term_index] = sample[len(sample) // 2]
        values -= self.storage_center[term_index]
        values[is_missing] = 0
        # The scale is a power of two, so that integers stay exact.
        _, exponent = np.frexp(max(values.max(), -values.min()))
        self.storage_scale[term_index] = 2.0 ** min(MAX_FLOAT64_EXPONENT, int(exponent))
        values /= self.storage_scale[term_index]
        self.values[term_index] = values
        self.is_continuous[term_index] = True

    def _store_moments(
        self,
        inputs: BlockInputs,
        term_index: int,
        stored_values: np.ndarray,
        observed_weight: np.ndarray,
        total_weight: np.ndarray,
    ) -> None:
        """Set each fit's `mean` and `std` of one continuous term.

        Args:
            inputs: The source of the folds and the sample weights.
            term_index: The term.
            stored_values: (row_count,), with 0 for a missing value.
            observed_weight: (fit_count,). The weight of the rows that are not missing.
            total_weight: (fit_count,). The weight of all rows. It divides the variance, because
                an imputed row deviates by 0.
        """
        weighted_values = stored_values * inputs.sample_weight
        sums = inputs.folds.sum_per_fit(weighted_values)
        sums_of_squares = inputs.folds.sum_per_fit(weighted_values * stored_values)
        mean = sums / np.where(observed_weight > 0, observed_weight, 1)
        squared_deviations = sums_of_squares - sums * mean
        std = np.sqrt(np.abs(squared_deviations) / total_weight)
        has_variance = squared_deviations > CANCELLATION_TOLERANCE * sums_of_squares
        self.mean[:, term_index] = mean
        self.std[:, term_index] = np.where(has_variance, std, 1)

    def to_stored_values(self, term_index: int, values: Sequence[float]) -> np.ndarray:
        """Convert `values` of one continuous term from the original units to the stored form."""
        return (np.array(values) - self.storage_center[term_index]) / self.storage_scale[term_index]

    def select_rows(self, row_indexer: RowIndexer) -> DenseMatrix:
        if isinstance(row_indexer, slice):
            return DenseMatrix(self.term_slice, self.values[:, row_indexer])
        return DenseMatrix(self.term_slice, self.values.take(row_indexer, axis=1))

    def compute_scaling(self, standardize: bool, center_all: bool) -> Scaling:
        """Mean-impute the continuous terms, then standardize them or restore the original units."""
        if standardize:
            continuous_gain = 1 / self.std
        else:
            continuous_gain = np.tile(self.storage_scale, (len(self.mean), 1))
        gain = np.where(self.is_continuous, continuous_gain, 1.0)
        is_centered = (self.is_continuous & standardize) | center_all
        is_centered[0] = False  # the intercept
        offset = np.where(is_centered, -self.mean * gain, self.storage_center)
        imputed_value = np.where(self.missing_indicator_index > 0, self.mean * gain, 0.0)
        return Scaling(gain, offset, imputed_value, self.missing_indicator_index)

    @property
    def penalty_factors(self) -> np.ndarray:
        factors = np.ones(self.term_count)
        factors[0] = 0  # the intercept
        return factors

    @property
    def sign_constraints(self) -> np.ndarray:
        signs = np.zeros(self.term_count)
        for name, direction in self.monotonic_directions.items():
            signs[self.dense_slices[name].start] = direction
        return signs

    @property
    def one_hot_slices(self) -> list[slice]:
        return [
            self.dense_slices[feature.name] for feature in self.features if feature.kind.has_levels
        ]

    def compute_leverage(self) -> np.ndarray:
        """Compute the diagonal of X' D^-1 X, where D is the diagonal of X X'."""
        squared_norms = np.einsum("tr,tr->t", self.values, self.values)
        inverse_norms = np.divide(
            1, squared_norms, out=np.zeros_like(squared_norms), where=squared_norms > 0
        )
        return np.einsum("t,tr,tr->r", inverse_norms, self.values, self.values).astype(float)

    def compute_rounding_scale(
        self, coefficients: np.ndarray, row_indices: np.ndarray
    ) -> np.ndarray:
        return coefficients @ np.abs(self.values[:, row_indices])

    def add_effects(
        self, coefficients: np.ndarray, fit_index: int, effects: dict[str, Effect]
    ) -> np.ndarray:
        """Add each feature's effect, and return the intercept.

        A continuous effect is 0 at its feature's mean, so the logits at the means move into the
        intercept. They move out of the missing-value indicators, whose rows store 0.
        """
        stored_mean = self.mean[fit_index]
        logits_at_mean = coefficients * np.where(self.is_continuous, stored_mean, 0)
        unscaled = coefficients / self.storage_scale
        zero_thresholds = CANCELLATION_TOLERANCE * np.abs(unscaled)
        is_imputed = self.missing_indicator_index > 0
        indicator_indices = self.missing_indicator_index[is_imputed]
        np.subtract.at(unscaled.T, indicator_indices, logits_at_mean.T[is_imputed])
        unscaled[np.abs(unscaled) < zero_thresholds] = 0

        term_means = self.storage_center + self.storage_scale * stored_mean
        for feature in self.features:
            feature_slice = self.dense_slices[feature.name]
            effect_coefficients = unscaled[:, feature_slice].T.copy()
            if feature.sentinel_values:
                # Their rows store the full fit's mean, which is not 0 in a fold's effect.
                continuous = slice(
                    feature_slice.start, feature_slice.stop - feature.indicator_count
                )
                mean_shift = (self.mean[0] - stored_mean)[continuous]
                start = len(mean_shift)
                sentinel_slice = slice(start, start + len(feature.sentinel_values))
                effect_coefficients[sentinel_slice] += coefficients[:, continuous] @ mean_shift
            if feature.knots:
                # A spline effect has a value at each knot, so evaluate the linear term there.
                centered_knots = np.array(feature.knots) - term_means[feature_slice.start]
                node_values = centered_knots[:, None] * effect_coefficients[0]
                effect_coefficients = np.concatenate([node_values, effect_coefficients[1:]])
            effects[feature.name] = create_effect(
                feature, effect_coefficients, term_means[feature_slice]
            )
        return coefficients[:, 0] + logits_at_mean.sum(axis=1)

    def compute_serving_offset(
        self, coefficients: np.ndarray, fit_index: int, row_slice: slice
    ) -> np.ndarray | float:
        """Compute the change in the logits from clipping each date to the fit's training range."""
        offset: np.ndarray | float = 0
        for term_index, has_value, training_ranges in self.date_trends:
            days = self.values[term_index, row_slice]
            day_shifts = (days.clip(*training_ranges[fit_index]) - days) * has_value[row_slice]
            offset = offset + coefficients[:, term_index, None] * day_shifts
        return offset

    @property
    def feature_slices(self) -> dict[str, slice]:
        return self.dense_slices

    @property
    def standardization(self) -> Standardization:
        mean = self.storage_center + self.storage_scale * self.mean[0]
        std = self.std[0] * self.storage_scale
        indicators = Standardization.from_indicator_rates(self.mean[0])
        return Standardization(
            center=np.where(self.is_continuous, mean, indicators.center),
            scale=np.where(self.is_continuous, std, indicators.scale),
            std=np.where(self.is_continuous, std, indicators.std),
        )

    @property
    def tf_row_data(self) -> np.ndarray:
        return self.values
