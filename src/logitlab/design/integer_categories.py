"""Detect integer-coded categories, such as a branch number, among the numeric columns.

For one column alone, cross-validation compares two estimates of the class rates: a categorical
one, with separate rates for each value, and a spline, in which adjacent values share their rates.
Each is shrunk toward the class priors with the strength that minimizes its validation loss. The
order of category codes means nothing, so for them the categorical estimate is clearly better.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from logitlab.data.column_summary import summarize_column
from logitlab.data.factorization import FactorizedColumn
from logitlab.data.free_text import is_high_cardinality
from logitlab.data.split import Split
from logitlab.data.table import Table
from logitlab.design.knots import choose_fine_segment_count, select_knots
from logitlab.metrics import Z_THRESHOLD, compute_z_score, to_frequency_weights
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, NUMERIC
from logitlab.runtime.normalization import normalize_text

MIN_DISTINCT_VALUE_COUNT = 5  # a column with fewer values stays numeric
MAX_SAMPLE_ROW_COUNT = 300_000  # a longer table is subsampled
MAX_CONTINGENCY_TABLE_SIZE = 2_000_000  # distinct values x classes; a larger column stays numeric
PRECHECK_ROW_COUNT = 100  # a fraction in these first rows rejects a column without a full parse

SHRINKAGE_STRENGTHS = 4.0 ** np.arange(6)  # in pseudo-rows that have the class priors
PRIOR_PSEUDOCOUNT = 0.5  # added to each class, so that no prior is 0

MAX_COARSE_SEGMENT_COUNT = 6
MIN_VALUES_PER_COARSE_SEGMENT = 3
MIN_VALUES_PER_FINE_SEGMENT = 2


class _ImprovementThresholds(NamedTuple):
    """The improvement that the categorical estimate needs over a coarse and over a fine spline.

    Each is a fraction of its improvement over the class priors.
    """

    coarse: float
    fine: float


# With few distinct values a spline can fit categories too, so such a column needs more evidence.
MAX_LOW_CARDINALITY = 40
LOW_CARDINALITY_THRESHOLDS = _ImprovementThresholds(coarse=0.5, fine=0.3)
HIGH_CARDINALITY_THRESHOLDS = _ImprovementThresholds(coarse=0.4, fine=-0.05)


def convert_integer_categories(table: Table, split: Split, exempt_names: Collection[str]) -> Table:
    """Return `table` with its integer-coded categories typed as `dataset.categorical` would.

    The columns in `exempt_names`, and those with a role, a unit or a declared type, stay numeric.
    """
    if not split.has_validation:
        return table
    detector = _IntegerCategoryDetector(table, split)
    exempt_names = {*exempt_names, *table.roles.values()}
    frame = table.frame.copy(deep=False)
    converted_columns = {}
    for feature in table.features:
        name = feature.name
        is_unitless_number = feature.kind is NUMERIC and not feature.unit
        is_exempt = name in exempt_names or table.columns[name].is_declared
        if not is_unitless_number or is_exempt or not detector.is_categorical(feature):
            continue
        raw_values = table.raw_frame[name]
        summary = summarize_column(raw_values, Feature(name, CATEGORICAL), None)
        if not summary.exclusion_reason and _has_only_integer_literals(raw_values):
            converted_columns[name] = replace(summary, is_integer_category=True)
            frame[name] = raw_values
    if not converted_columns:
        return table
    return replace(table, frame=frame, columns=table.columns | converted_columns)


def _has_only_integer_literals(raw_values: pd.Series) -> bool:
    literals = map(normalize_text, FactorizedColumn.from_series(raw_values).unique_values)
    return all(literal.lstrip("-").isdecimal() for literal in literals if literal)


class _IntegerCategoryDetector:
    """The test for a single column, on a sample of a split's non-test rows.

    Attributes:
        partition_indices: (row_count,). The split's partition of each sampled row.
        training_partition_mask: (fold_count, partition_count), for the fits that have validation.
        validation_partitions: The validation partition of each of those fits.
    """

    def __init__(self, table: Table, split: Split) -> None:
        sample = slice(None, None, 1 + len(split.non_test_indices) // MAX_SAMPLE_ROW_COUNT)
        self.table = table
        self.class_count = len(table.classes)
        self.row_indices = split.non_test_indices[sample]
        self.labels = table.labels[self.row_indices]
        self.sample_weight = to_frequency_weights(table.sample_weight[self.row_indices])
        self.group_ids = split.get_group_ids(self.row_indices)

        partition_sizes = np.diff(split.partition_offsets)
        self.partition_indices = np.repeat(np.arange(len(partition_sizes)), partition_sizes)[sample]
        partitions_by_fit = {
            fit_index: fit.validation_partition
            for fit_index, fit in enumerate(split.fits)
            if fit.validation_partition is not None
        }
        self.training_partition_mask = split.training_partition_mask[list(partitions_by_fit)]
        self.validation_partitions = list(partitions_by_fit.values())

    def is_categorical(self, feature: Feature) -> bool:
        """Return whether `feature` holds integers that predict clearly better as categories."""
        column = self.table.frame[feature.name]
        first_values = feature.parse_values(column.iloc[self.row_indices[:PRECHECK_ROW_COUNT]])
        if (first_values % 1 > 0).any():
            return False
        codes, values = pd.factorize(
            feature.encode_numeric(column).unclipped_values[self.row_indices], sort=True
        )
        if (
            len(values) < MIN_DISTINCT_VALUE_COUNT
            or len(values) * self.class_count > MAX_CONTINGENCY_TABLE_SIZE
            or (values % 1).any()
        ):
            return False
        is_observed = codes >= 0  # missing values have their own effect with either type
        if is_high_cardinality(len(values), is_observed.sum()):
            return False
        return self._is_better_than_splines(values, codes, is_observed)

    def _is_better_than_splines(
        self, values: np.ndarray, codes: np.ndarray, is_observed: np.ndarray
    ) -> bool:
        """Return whether the categorical estimate clearly beats a coarse and a fine spline.

        Args:
            values: (value_count,). The column's sorted distinct values.
            codes: (row_count,). Each row's index in `values`.
            is_observed: (row_count,). The rows whose value is not missing.
        """
        sample_weight = self.sample_weight[is_observed]
        shape = self.training_partition_mask.shape[1], len(values), self.class_count
        flat_indices = np.ravel_multi_index(
            (self.partition_indices[is_observed], codes[is_observed], self.labels[is_observed]),
            shape,
        )
        counts = np.bincount(flat_indices, sample_weight, np.prod(shape)).reshape(shape)
        estimator = _ClassRateEstimator(
            training_counts=np.tensordot(self.training_partition_mask, counts, 1),
            validation_counts=counts[self.validation_partitions],
        )

        categorical_losses = estimator.fit_categorical()
        baseline_loss = estimator.sum_losses(-np.log(estimator.class_priors))
        baseline_improvement = baseline_loss - estimator.sum_losses(categorical_losses)
        if baseline_improvement <= 0:
            return False

        value_weights = counts.sum(axis=(0, 2))
        coarse_count = max(2, len(values) // MIN_VALUES_PER_COARSE_SEGMENT)
        coarse_count = min(coarse_count, MAX_COARSE_SEGMENT_COUNT)
        fine_count = choose_fine_segment_count(value_weights.sum())
        fine_count = min(fine_count, len(values) // MIN_VALUES_PER_FINE_SEGMENT)
        coarse_excess = estimator.fit_spline(values, value_weights, [1, coarse_count])
        coarse_excess -= categorical_losses
        fine_excess = estimator.fit_spline(values, value_weights, [fine_count])
        fine_excess -= categorical_losses

        partition_excess = np.zeros(shape)
        partition_excess[self.validation_partitions] = coarse_excess
        group_ids = None if self.group_ids is None else self.group_ids[is_observed]
        z_score = compute_z_score(partition_excess.ravel()[flat_indices], sample_weight, group_ids)

        is_low_cardinality = len(values) <= MAX_LOW_CARDINALITY
        thresholds = (
            LOW_CARDINALITY_THRESHOLDS if is_low_cardinality else HIGH_CARDINALITY_THRESHOLDS
        )
        return (
            z_score > Z_THRESHOLD
            and estimator.sum_losses(coarse_excess) / baseline_improvement > thresholds.coarse
            and estimator.sum_losses(fine_excess) / baseline_improvement > thresholds.fine
        )


class _ClassRateEstimator:
    """Cross-validated estimates of the class rates at each distinct value of a column.

    Counts are sums of sample weights, and losses are -log(rate). Both have the shape
    (fold_count, value_count, class_count).
    """

    def __init__(self, training_counts: np.ndarray, validation_counts: np.ndarray) -> None:
        self.training_counts = training_counts
        self.validation_counts = validation_counts
        self.class_priors = training_counts.sum(axis=1, keepdims=True) + PRIOR_PSEUDOCOUNT
        self.class_priors /= self.class_priors.sum(axis=2, keepdims=True)

    def sum_losses(self, losses: np.ndarray) -> float:
        """Sum `losses` over the validation rows of all folds."""
        return float(np.sum(losses * self.validation_counts))

    def fit_categorical(self) -> np.ndarray:
        """Return the losses of separate rates for each value, at the best shrinkage."""
        candidates = (-np.log(rates) for rates in self._iter_shrunk_rates(self.training_counts))
        return min(candidates, key=self.sum_losses)

    def fit_spline(
        self, values: np.ndarray, value_weights: np.ndarray, segment_counts: Sequence[int]
    ) -> np.ndarray:
        """Return the losses of a linear spline, at the best shrinkage and of `segment_counts`."""
        bases = (_build_hat_basis(values, value_weights, count) for count in segment_counts)
        return min(chain.from_iterable(map(self._iter_spline_losses, bases)), key=self.sum_losses)

    def _iter_spline_losses(self, basis: csr_array) -> Iterator[np.ndarray]:
        """Yield the losses of rates that are estimated at the knots and interpolated between."""
        knot_counts = np.array([basis.T @ fold_counts for fold_counts in self.training_counts])
        for knot_rates in self._iter_shrunk_rates(knot_counts):
            yield -np.log(np.array([basis @ fold_rates for fold_rates in knot_rates]))

    def _iter_shrunk_rates(self, counts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield (counts + s * priors) / (total + s) for each s in SHRINKAGE_STRENGTHS."""
        totals = counts.sum(axis=2, keepdims=True)
        for strength in SHRINKAGE_STRENGTHS:
            yield (counts + strength * self.class_priors) / (totals + strength)


def _build_hat_basis(
    values: np.ndarray, value_weights: np.ndarray, segment_count: int
) -> csr_array:
    """Build the linear interpolation weights of `values` on their two adjacent knots.

    The result is (value_count, knot_count + 1). Its last column holds only zeros.
    """
    knots = select_knots(values, value_weights, segment_count)
    left_knots, fractions = np.divmod(np.interp(values, knots, np.arange(len(knots))), 1)
    value_indices = np.tile(np.arange(len(values)), 2)
    knot_indices = np.r_[left_knots, left_knots + 1].astype(int)
    return csr_array((np.r_[1 - fractions, fractions], (value_indices, knot_indices)))
