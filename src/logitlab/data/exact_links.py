"""Search for an entity key: columns whose equal values identify the rows of one entity.

A greedy search starts from each single column. It links the rows that are equal in the key, and
adds the column on which linked rows agree most beyond chance. A key identifies entities if it links
many rows in small groups, their residuals are correlated, and it has the structure of an entity:
other columns are constant within its groups, or the group sizes are underdispersed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtr, lambertw

from logitlab.data.column_names import is_category_code_name
from logitlab.data.comparable_values import MISSING_VALUE, hash_values
from logitlab.data.key_candidate import MIN_LINK_COUNT, MIN_Z_SCORE, KeyCandidate
from logitlab.data.link_columns import LinkColumns, select_lowest_hashes
from logitlab.data.residuals import (
    compute_group_correlation,
    compute_pair_correlation,
    encode_labels,
    has_trend,
)
from logitlab.runtime.kinds import NUMERIC

# These bound the cost of the search, apart from one pass over the rows for each column.
SAMPLE_SIZE = 6000
MAX_SAMPLE_SIZE = 4 * SAMPLE_SIZE  # with all the rows of the last sampled value
MAX_KEY_COLUMN_COUNT = 6

# The residual correlation that a key needs, by the other evidence for it.
MIN_CORRELATION = 0.1  # with constant attributes or underdispersed group sizes
MIN_ID_ONLY_CORRELATION = 0.7  # for an id without either; no category explains this much
MIN_SMALL_GROUP_CORRELATION = 0.45  # for such an id, if its groups are small
MAX_SMALL_GROUP_SIZE = 10

MIN_STRENGTH = 0.1  # of a key that is not an id; weaker links are chance matches in coarse columns
# An id is preferred from this fraction of the highest strength, which collisions can inflate.
MIN_ID_STRENGTH_RATIO = 0.8

# Thresholds on a column's kappa within entities.
MIN_COLLISION_KAPPA = 0.3  # from which imperfect agreement indicates key collisions
MIN_CONSTANT_KAPPA = 0.9  # from which the column counts as constant
MIN_KEY_KAPPA = 0.98  # from which the column joins the final key

# The attributes that show an entity's structure.
MIN_ATTRIBUTE_COUNT = 2
MIN_ATTRIBUTE_BITS = 5  # their total information, for a key that is not an id
MIN_IDENTIFIED_FRACTION = 0.9  # of the entities, for an id with no residual correlation
# A numeric column is stable if its median difference within entities is below this fraction of
# its median difference between entities.
MAX_STABLE_DIFFERENCE_RATIO = 0.4

# Group sizes are underdispersed if their variance relative to Poisson is significantly this low.
MAX_DISPERSION = 0.5
DISPERSION_SIGNIFICANCE_LEVEL = 1e-4

# Above both of these, the means of adjacent groups are a smooth function of the key.
MIN_SMOOTH_CORRELATION = 0.3
MIN_SMOOTH_Z_SCORE = 3

# The distribution of the distinct values of a numeric id.
MIN_INTEGER_FRACTION = 0.95  # allows for typos
# (q99 - q1) / (q90 - q10) is 1.2 for evenly issued ids, and 1.8 or more for a measured quantity.
MAX_ID_TAIL_RATIO = 1.5
MIN_CONSECUTIVE_DENSITY = 0.7  # the fraction of the integers in its range that occur
MIN_TAIL_SAMPLE_SIZE = 100  # fewer values do not show the tails
MIN_LONG_ID = 100_000  # from this magnitude, fewer values suffice

# Low-cardinality attributes may all be needed in the key, which leaves none to be constant. Such a
# key must reach all of these.
MIN_COARSE_COLUMN_COUNT = 3
MIN_COARSE_GROUP_COUNT = 100
MIN_COARSE_LINKED_FRACTION = 0.9
MIN_COARSE_CORRELATION = 0.3


@dataclass(frozen=True)
class EntityKey:
    """A key that identifies entities.

    Attributes:
        column_indices: The key's columns in a `LinkColumns`.
        is_id: Whether the key is a single id column, which must not be a feature.
        strength: The residual correlation times the fraction of rows that repeat an entity.
        is_correlated: False for an id that was accepted for its structure alone.
    """

    column_indices: tuple[int, ...]
    is_id: bool
    strength: float
    is_correlated: bool = True


def find_entity_key(columns: LinkColumns) -> EntityKey | None:
    """Return the strongest key, preferring a text id, then a numeric id, then attributes."""
    keys = list(_search_keys(columns))
    if any(is_category_code_name(columns.features[key.column_indices[0]].name) for key in keys):
        keys = [key for key in keys if key.is_correlated]  # a postcode has an entity's structure
    if not keys:
        return None
    min_id_strength = MIN_ID_STRENGTH_RATIO * max(key.strength for key in keys)
    id_keys = [key for key in keys if key.is_id and key.strength >= min_id_strength]
    text_id_keys = [
        key for key in id_keys if not columns.features[key.column_indices[0]].is_continuous
    ]
    return max(text_id_keys or id_keys or keys, key=lambda key: key.strength)


def has_integer_values(values: np.ndarray) -> bool:
    """Return whether nearly all distinct, non-missing comparable `values` are integers."""
    unique_values = np.unique(values[values != MISSING_VALUE])
    return bool(np.sum(unique_values % 1 == 0) > MIN_INTEGER_FRACTION * len(unique_values))


def _search_keys(columns: LinkColumns) -> Iterator[EntityKey]:
    """Yield the key that the search finds from each start column, if any."""
    for start_index, feature in enumerate(columns.features):
        # Sampling by the hash of the value selects whole groups, which preserves their links.
        values = columns.values[start_index]
        hashes = hash_values(values, feature.name)
        hashes[values == MISSING_VALUE] = np.iinfo(np.uint64).max
        row_indices = select_lowest_hashes(hashes, SAMPLE_SIZE)
        if len(row_indices) > MAX_SAMPLE_SIZE:
            row_indices = row_indices[hashes[row_indices] < hashes[row_indices].max()]
        link_count = len(row_indices) - len(pd.unique(hashes[row_indices]))
        if link_count < MIN_LINK_COUNT:
            continue
        sample = columns.select_rows(row_indices)
        candidate = KeyCandidate(sample, np.array(sample.values), (start_index,), len(values))
        if key := _extend_key(candidate):
            yield key


def _extend_key(candidate: KeyCandidate) -> EntityKey | None:
    """Add columns to `candidate` until it identifies entities, or return None."""
    for _ in range(MAX_KEY_COLUMN_COUNT):
        if not candidate.has_enough_links(candidate.group_pairs):
            return None
        next_index = candidate.select_next_column()
        key = _evaluate_key(candidate, is_complete=next_index is None)
        if key or next_index is None:
            return key
        candidate = candidate.with_column(next_index)
    return None


def _evaluate_key(candidate: KeyCandidate, is_complete: bool) -> EntityKey | None:
    """Return the key if `candidate` identifies entities. It `is_complete` if it cannot grow."""
    if not candidate.has_enough_links(candidate.entity_pairs):
        return None
    kappas, information_bits = candidate.compute_kappas()
    is_constant = kappas >= MIN_CONSTANT_KAPPA
    is_constant[list(candidate.key_indices)] = False
    is_balanced = candidate.is_single_column and _is_underdispersed(candidate)
    has_collisions = not is_balanced and _has_collisions(kappas)
    is_id = candidate.is_single_column and _is_id_like(candidate, has_collisions, is_constant)
    has_attributes = _has_attributes(candidate, is_id, is_constant, information_bits)
    may_be_id = is_id
    if has_attributes and not is_id and is_constant.sum() < MIN_ATTRIBUTE_COUNT:
        # Integers that are distributed like ids may be category codes, such as shops with their
        # floor area, even if the label has a trend in them. They need the evidence of an id.
        may_be_id = _assess_id_distribution(candidate).is_plausible
        has_attributes = not may_be_id

    if has_attributes or is_balanced:
        min_correlation = MIN_CORRELATION
    elif may_be_id and _has_small_groups(candidate):
        min_correlation = MIN_SMALL_GROUP_CORRELATION
    elif may_be_id:
        min_correlation = MIN_ID_ONLY_CORRELATION
    elif is_complete and _is_coarse_panel(candidate, kappas):
        min_correlation = MIN_COARSE_CORRELATION
    else:
        return None

    residuals = candidate.sample.compute_residuals(candidate.entity_first_indices)
    correlation = compute_group_correlation(residuals, candidate.entity_ids)
    is_correlated = correlation.z_score > MIN_Z_SCORE
    if is_correlated:
        is_entity_key = correlation.value > min_correlation
    else:
        # An uncorrelated id is useless as a feature, and the model would store its values.
        is_entity_key = is_id and has_attributes and _is_identified_by(candidate, is_constant)
    if not is_entity_key:
        return None
    if not has_attributes and _is_smooth(candidate, residuals):
        return None

    strength = correlation.value * candidate.entity_pairs.shape[1] / candidate.row_count
    if is_id:
        return EntityKey(
            candidate.key_indices,
            is_id=True,
            strength=max(strength, 0),
            is_correlated=is_correlated,
        )
    if strength < MIN_STRENGTH:
        return None
    key_indices = _expand_key(candidate, np.where(is_constant, information_bits, 0.0))
    return EntityKey(key_indices, is_id=False, strength=strength)


def _has_collisions(kappas: np.ndarray) -> bool:
    """Return whether different entities seem to share values of a single-column key.

    Collisions keep the other attributes from being constant. The key itself has the highest kappa,
    so the second highest is that of the most nearly constant attribute.
    """
    second_highest_kappa = np.sort(np.append(kappas, 0))[-2]
    return bool(MIN_COLLISION_KAPPA < second_highest_kappa < MIN_KEY_KAPPA)


def _has_attributes(
    candidate: KeyCandidate, is_id: bool, is_constant: np.ndarray, information_bits: np.ndarray
) -> bool:
    """Return whether enough columns outside the key are attributes of its entities."""
    if is_id:
        is_attribute = is_constant | _find_stable_columns(candidate)
        return bool(np.count_nonzero(is_attribute) >= MIN_ATTRIBUTE_COUNT)
    if information_bits[is_constant].sum() < MIN_ATTRIBUTE_BITS:
        return False
    if is_constant.sum() >= MIN_ATTRIBUTE_COUNT:
        return True
    # One suffices if it is a measurement, which cannot be a code that determines the key.
    constant_columns = candidate.values[is_constant]
    return candidate.is_single_column and not all(map(has_integer_values, constant_columns))


def _has_small_groups(candidate: KeyCandidate) -> bool:
    """Return whether most rows are linked, and the average row is in a small group."""
    row_group_sizes = np.bincount(candidate.group_ids)[candidate.group_ids]
    return bool(np.median(row_group_sizes) > 1 and row_group_sizes.mean() <= MAX_SMALL_GROUP_SIZE)


def _is_coarse_panel(candidate: KeyCandidate, kappas: np.ndarray) -> bool:
    """Return whether many coarse columns link nearly all rows, while an input column varies."""
    entity_sizes = np.bincount(candidate.entity_ids)
    linked_row_count = entity_sizes[entity_sizes > 1].sum()
    has_varying_input = (kappas[candidate.sample.is_input] < MIN_COLLISION_KAPPA).any()
    return bool(
        has_varying_input
        and linked_row_count >= MIN_COARSE_LINKED_FRACTION * entity_sizes.sum()
        and len(candidate.key_indices) >= MIN_COARSE_COLUMN_COUNT
        and len(entity_sizes) >= MIN_COARSE_GROUP_COUNT
    )


def _expand_key(candidate: KeyCandidate, constant_bits: np.ndarray) -> tuple[int, ...]:
    """Return the key with all constant columns, so that it does not depend on the start column.

    `constant_bits` is the information of each constant column, and 0 for the others.
    """
    if constant_bits.any():
        candidate = candidate.with_column(int(constant_bits.argmax()))
    kappas, _ = candidate.compute_kappas()
    constant_indices = np.flatnonzero(kappas >= MIN_KEY_KAPPA).tolist()
    return tuple(sorted({*candidate.key_indices, *constant_indices}))


def _is_id_like(candidate: KeyCandidate, has_collisions: bool, is_constant: np.ndarray) -> bool:
    """Return whether a single-column key is categorical, or holds integers that are no quantity."""
    feature = candidate.sample.features[candidate.key_indices[0]]
    if feature.kind is not NUMERIC:
        return feature.kind.has_levels
    if has_collisions:
        return False
    distribution = _assess_id_distribution(candidate)
    if not distribution.is_plausible:
        return False
    if distribution.is_sequential and is_constant.sum() >= MIN_ATTRIBUTE_COUNT:
        return True  # even if the labels of older entities differ

    group_values = _get_group_values(candidate)
    is_present = group_values != MISSING_VALUE
    targets = encode_labels(candidate.sample.labels)
    target_means = _compute_group_means(targets, candidate.group_ids)[:, is_present]
    return not (has_trend(group_values[is_present], target_means) or _is_smooth(candidate, targets))


class _IdDistribution(NamedTuple):
    """Whether a key's distinct values could be numeric ids, and are a long sequence."""

    is_plausible: bool
    is_sequential: bool


def _assess_id_distribution(candidate: KeyCandidate) -> _IdDistribution:
    """Compare the distinct values of a single-column key with evenly issued integers."""
    (key_index,) = candidate.key_indices
    feature = candidate.sample.features[key_index]
    is_unitless_number = feature.kind is NUMERIC and not feature.unit
    if not (is_unitless_number and has_integer_values(candidate.values[key_index])):
        return _IdDistribution(is_plausible=False, is_sequential=False)
    values = _get_group_values(candidate)
    values = values[values != MISSING_VALUE]
    q1, q10, q90, q99 = np.quantile(values, [0.01, 0.1, 0.9, 0.99])
    estimated_cardinality = len(values) * candidate.table_row_count / candidate.row_count
    is_consecutive = estimated_cardinality >= MIN_CONSECUTIVE_DENSITY * (q99 - q1)
    has_enough_values = len(values) >= MIN_TAIL_SAMPLE_SIZE or q10 >= MIN_LONG_ID
    has_long_tails = q99 - q1 > MAX_ID_TAIL_RATIO * (q90 - q10)
    return _IdDistribution(
        is_plausible=bool((is_consecutive or has_enough_values) and not has_long_tails),
        is_sequential=bool(is_consecutive and has_enough_values),
    )


def _get_group_values(candidate: KeyCandidate) -> np.ndarray:
    """Return each group's value in a single-column key."""
    (key_index,) = candidate.key_indices
    return candidate.values[key_index][np.unique_all(candidate.group_ids).indices]


def _find_stable_columns(candidate: KeyCandidate) -> np.ndarray:
    """Return a mask of the numeric columns that vary, but far less within entities than between."""
    with np.errstate(invalid="ignore", over="ignore"):
        within_entities = _compute_median_differences(candidate.values, candidate.entity_pairs)
        between_entities = _compute_median_differences(candidate.values, candidate.adjacent_pairs)
    is_stable = within_entities < MAX_STABLE_DIFFERENCE_RATIO * between_entities
    is_numeric = [feature.kind is NUMERIC for feature in candidate.sample.features]
    return (within_entities > 0) & is_stable & is_numeric


def _compute_median_differences(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return each column's median absolute difference within `pairs` of rows."""
    differences = np.nan_to_num(np.abs(values[:, pairs[0]] - values[:, pairs[1]]))
    return np.median(differences, axis=1)


def _is_identified_by(candidate: KeyCandidate, is_constant: np.ndarray) -> bool:
    """Return whether the constant columns alone distinguish nearly all entities."""
    row_indices = candidate.entity_first_indices
    attributes = candidate.values[np.ix_(is_constant, row_indices)]
    distinct_count = np.unique(attributes, axis=1).shape[1]
    return bool(is_constant.any() and distinct_count >= MIN_IDENTIFIED_FRACTION * len(row_indices))


def _is_underdispersed(candidate: KeyCandidate) -> bool:
    """Return whether the group sizes vary significantly less than under random sampling.

    The reference is a zero-truncated Poisson distribution. For a rate r, its mean is
    m = r / (1 - exp(-r)) and its variance is m (1 + r - m).
    """
    group_sizes = np.sort(np.unique_counts(candidate.group_ids[~candidate.is_unlinkable]).counts)
    if group_sizes[-1] > candidate.max_group_size:
        group_sizes = group_sizes[:-1]  # the largest group may be a placeholder
    mean = group_sizes.mean()
    rate = mean + lambertw(-mean * np.exp(-mean)).real
    dispersion = group_sizes.var() / (mean * (1 + rate - mean))
    p_value = chdtr(len(group_sizes) - 1, dispersion * len(group_sizes))
    return bool(dispersion < MAX_DISPERSION and p_value < DISPERSION_SIGNIFICANCE_LEVEL)


def _is_smooth(candidate: KeyCandidate, targets: np.ndarray) -> bool:
    """Return whether groups with adjacent keys have similar mean `targets`, as on a grid."""
    if not candidate.sample.features[candidate.key_indices[0]].is_continuous:
        return False
    group_means = _compute_group_means(targets, candidate.group_ids)
    first_groups, second_groups = candidate.group_ids[candidate.adjacent_pairs]
    correlation = compute_pair_correlation(group_means, first_groups, second_groups)
    return correlation.value > MIN_SMOOTH_CORRELATION and correlation.z_score > MIN_SMOOTH_Z_SCORE


def _compute_group_means(targets: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Average `targets`, of shape (output_count, row_count), to (output_count, group_count)."""
    group_sums = np.array([np.bincount(group_ids, output) for output in targets])
    return group_sums / np.bincount(group_ids)
