"""Partition rows by the values of a column (`--by`), and evaluate each subgroup."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.analysis.assessment import Assessment
from logitlab.analysis.confidence_intervals import Estimate, IntervalEstimator
from logitlab.data.entities import count_entities
from logitlab.data.factorization import FactorizedColumn
from logitlab.design.preprocessing import MAX_UNPOOLED_LEVEL_COUNT
from logitlab.errors import UserError
from logitlab.explain.node_labels import format_feature_value
from logitlab.metrics import Predictions
from logitlab.monitoring.stability import compute_quantile_edges
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE
from logitlab.runtime.model import Label

MAX_LOW_CARDINALITY = 12  # a column with so few distinct values gets a subgroup for each
QUANTILE_BIN_COUNT = 5  # for a numeric column with more distinct values
MAX_PERIOD_COUNT = 24  # for a date; with more, a longer calendar period is used
MAX_NAMED_LEVEL_COUNT = 60  # the less frequent levels share one subgroup
MIN_LEVEL_ROW_COUNT = 5  # among many levels, a rarer one may identify a person

# A subgroup is marked as small below this effective sample size, or if it has fewer rows than
# SMALL_CLASS_THRESHOLD in either of two classes.
SMALL_GROUP_THRESHOLD = 50
SMALL_CLASS_THRESHOLD = 10

# The length in months and the name format of each calendar period, shortest first.
CALENDAR_PERIODS = ((1, "{}-{:02}"), (3, "{} Q{}"), (12, "{}"))
BIN_NAME_DIGIT_COUNTS = (4, 6, 15)  # tried in order, until the bin limits have distinct names


class SubgroupAssignment(NamedTuple):
    """The `names` of the subgroups, and each row's index into them."""

    names: list[str]
    subgroup_indices: np.ndarray


@dataclass(frozen=True)
class Subgroup:
    """The results of one subgroup.

    Attributes:
        is_small: Whether it has too few rows for reliable metrics.
        predicted_fractions: For each class, the weighted fraction of rows predicted to have it.
        mean_probabilities: For each class, the weighted mean of its predicted probability.
        assessment: The performance on the labeled rows, or None if there are none.
    """

    name: str
    row_count: int
    is_small: bool
    predicted_fractions: np.ndarray
    mean_probabilities: np.ndarray
    assessment: Assessment | None

    @property
    def metrics(self) -> dict[str, Estimate]:
        return self.assessment.metrics if self.assessment else {}


def assign_subgroups(
    feature: Feature, raw_values: pd.Series, entity_ids: np.ndarray | None, min_entity_count: int
) -> SubgroupAssignment:
    """Assign each row to a level, a calendar period or a numeric bin.

    Missing values form a subgroup, as does each sentinel value. In a column with many levels, a
    level is only named if at least `min_entity_count` entities have it.
    """
    if not feature.is_continuous:
        return _assign_by_level(raw_values, entity_ids, min_entity_count)

    encoding = feature.unclipped_feature.encode_numeric(raw_values)
    is_present = ~np.isnan(encoding.unclipped_values)
    values = encoding.unclipped_values[is_present]
    assignment = _assign_by_period(values) if feature.kind is DATE else None
    if assignment is None:
        assignment = _assign_by_bin(feature, values)

    # `indicator_names` has each sentinel value, and then the missing value.
    sentinel_indices = encoding.sentinel_indices[~is_present]
    missing_index = len(feature.sentinel_values)
    indicator_indices = np.where(sentinel_indices < 0, missing_index, sentinel_indices)
    subgroup_indices = np.empty(len(is_present), np.intp)
    subgroup_indices[is_present] = assignment.subgroup_indices
    subgroup_indices[~is_present] = len(assignment.names) + indicator_indices
    return SubgroupAssignment([*assignment.names, *feature.indicator_names], subgroup_indices)


def _assign_by_level(
    raw_values: pd.Series, entity_ids: np.ndarray | None, min_entity_count: int
) -> SubgroupAssignment:
    _reject_high_cardinality(raw_values)
    levels = FactorizedColumn.from_series(raw_values).merge_spelling_variants()
    level_count = len(levels.unique_values)
    codes_by_frequency = np.argsort(-levels.value_counts, kind="stable")
    named_codes = np.sort(codes_by_frequency[:MAX_NAMED_LEVEL_COUNT])
    if level_count > MAX_UNPOOLED_LEVEL_COUNT:
        entity_counts = count_entities(levels.codes, entity_ids, level_count)
        named_codes = named_codes[entity_counts[named_codes] >= min_entity_count]

    subgroup_by_code = np.full(level_count, len(named_codes))
    subgroup_by_code[named_codes] = np.arange(len(named_codes))
    names = [levels.unique_values[code] or "(missing)" for code in named_codes]
    return SubgroupAssignment([*names, "(all others)"], subgroup_by_code[levels.codes])


def _reject_high_cardinality(raw_values: pd.Series) -> None:
    """Raise UserError if there are many levels and most rows have a rare one."""
    level_sizes = raw_values.value_counts()
    rare_row_count = level_sizes[level_sizes < MIN_LEVEL_ROW_COUNT].sum()
    if level_sizes.size > MAX_LOW_CARDINALITY and 2 * rare_row_count > len(raw_values):
        raise UserError(
            f"--by {raw_values.name} would give {level_sizes.size:,} groups, most with fewer than "
            f"{MIN_LEVEL_ROW_COUNT} rows. Choose a column with fewer distinct values."
        )


def _assign_by_period(epoch_days: np.ndarray) -> SubgroupAssignment | None:
    """Use the shortest calendar period that gives 2 to `MAX_PERIOD_COUNT` subgroups, if any."""
    epoch_months = np.floor(epoch_days).astype("datetime64[D]").astype("datetime64[M]").astype(int)
    months_since_year_zero = epoch_months + 1970 * 12
    for month_count, name_format in CALENDAR_PERIODS:
        subgroup_indices, periods = pd.factorize(months_since_year_zero // month_count, sort=True)
        if 1 < len(periods) <= MAX_PERIOD_COUNT:
            years, indices_in_year = np.divmod(periods, 12 // month_count)
            names = list(map(name_format.format, years, indices_in_year + 1, strict=True))
            return SubgroupAssignment(names, subgroup_indices)
    return None


def _assign_by_bin(feature: Feature, values: np.ndarray) -> SubgroupAssignment:
    """Use quantile bins, or one bin for each value if there are few."""
    value_codes, unique_values = pd.factorize(values, sort=True)
    if len(unique_values) > MAX_LOW_CARDINALITY:
        edges = compute_quantile_edges(unique_values, np.bincount(value_codes), QUANTILE_BIN_COUNT)
        bin_by_code = np.searchsorted(edges, unique_values)
    else:
        bin_by_code = np.arange(len(unique_values))
    bin_limits = pd.Series(unique_values).groupby(bin_by_code).agg(["min", "max"]).to_numpy()
    bin_names = _format_bin_names(feature, bin_limits)
    # Bins with equal names, such as different times on one date, are merged.
    subgroup_by_bin, names = pd.factorize(np.array(bin_names, object))
    return SubgroupAssignment(list(names), subgroup_by_bin[bin_by_code][value_codes])


def _format_bin_names(feature: Feature, bin_limits: np.ndarray) -> list[str]:
    """Name each bin by its minimum and maximum. `bin_limits` has shape `(bin_count, 2)`."""
    for digit_count in BIN_NAME_DIGIT_COUNTS:
        texts = [format_feature_value(feature, limit, digit_count) for limit in bin_limits.flat]
        if len(set(texts)) == len(np.unique(bin_limits)):
            break
    limit_pairs = zip(texts[::2], texts[1::2], strict=True)
    return [low if low == high else f"{low} to {high}" for low, high in limit_pairs]


def evaluate_subgroups(
    classes: list[Label],
    predictions: Predictions,
    group_ids: np.ndarray | None,
    assignment: SubgroupAssignment,
) -> Iterator[Subgroup]:
    """Yield the nonempty subgroups in order.

    A row whose label is `len(classes)` is unlabeled. A row of weight 0 is in no subgroup.
    """
    subgroup_indices = np.where(predictions.sample_weight > 0, assignment.subgroup_indices, -1)
    rows_by_subgroup = pd.Series(subgroup_indices).groupby(subgroup_indices).indices
    for subgroup_index, row_indices in sorted(rows_by_subgroup.items()):
        if subgroup_index >= 0:
            yield _evaluate_subgroup(
                assignment.names[subgroup_index],
                classes,
                predictions[row_indices],
                None if group_ids is None else group_ids[row_indices],
            )


def _evaluate_subgroup(
    name: str, classes: list[Label], predictions: Predictions, group_ids: np.ndarray | None
) -> Subgroup:
    """Evaluate one subgroup. Its size is judged by its labeled rows, if it has any."""
    sample_weight = predictions.sample_weight
    is_labeled = predictions.labels < len(classes)
    if is_labeled.any():
        assessment = Assessment(
            classes,
            predictions if is_labeled.all() else predictions[is_labeled],
            None if group_ids is None else group_ids[is_labeled],
        )
        is_small = _is_small_sample(assessment.predictions.sample_weight, assessment.group_ids)
        is_small = is_small or _has_small_binary_class(assessment)
    else:
        assessment = None
        is_small = _is_small_sample(sample_weight, group_ids)

    total_weight = sample_weight.sum()
    predicted_weights = np.bincount(predictions.predicted_labels, sample_weight, len(classes))
    return Subgroup(
        name=name,
        row_count=len(sample_weight),
        is_small=is_small,
        predicted_fractions=predicted_weights / total_weight,
        mean_probabilities=np.exp(predictions.log_probabilities) @ sample_weight / total_weight,
        assessment=assessment,
    )


def _is_small_sample(sample_weight: np.ndarray, group_ids: np.ndarray | None) -> bool:
    """Return whether the effective sample size rounds to less than `SMALL_GROUP_THRESHOLD`."""
    sample_size = IntervalEstimator(sample_weight, group_ids).effective_sample_size
    return sample_size < SMALL_GROUP_THRESHOLD - 0.5


def _has_small_binary_class(assessment: Assessment) -> bool:
    if not assessment.is_binary:
        return False
    class_sizes = np.bincount(assessment.predictions.labels, minlength=2)
    return bool(class_sizes.min() < SMALL_CLASS_THRESHOLD)
