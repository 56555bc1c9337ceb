"""Detect duplicate rows, and distinguish them from rows that are equal by chance.

Equal rows are common in a table of a few low-cardinality columns, where each is an independent
observation. They are duplicates only if far more rows repeat than chance explains. The expected
number of chance matches of a distinct row is the greater of two estimates:

- Assuming that the columns are independent within a class: the class size times the product of
  the relative frequencies of the row's values.
- For any dependence between columns: the number of rows that differ from it in one column only,
  times the odds of its value in that column, maximized over the columns.

A sentence of free text has no chance matches, unless most rows of every class repeat.

A few rows that repeat far more often than resampling would explain, such as automated requests,
recur in the population. They keep their multiplicity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.data.comparable_values import compute_recurrence_threshold, count_equal_rows
from logitlab.data.free_text import SENTENCE_WORD_THRESHOLD, count_words
from logitlab.data.hashing import hash_column, mix_bits
from logitlab.runtime.feature import Feature
from logitlab.runtime.normalization import normalize_column_name

# Fewer repeated rows than either of these do not change a metric.
MIN_DUPLICATE_FRACTION = 0.005
MIN_DUPLICATE_COUNT = 3
# There are duplicates if the repeated rows exceed FACTOR x their expected count + MARGIN.
EXCESS_FACTOR = 3
EXCESS_MARGIN = 2
# Bounds the fraction of repeated rows that also occur with another label. Duplicates keep theirs.
MAX_LABEL_CONFLICT_RATE = 0.1
# Above this expected number of chance matches, some of a row's repeats may be observations.
CHANCE_MATCH_THRESHOLD = 0.2
# From this many distinct rows, counts that are equal or have a common factor are no coincidence.
MIN_REPLICATED_ROW_COUNT = 20
# If more of the distinct rows are frequent, they are an oversampled subset and do not recur.
MAX_RECURRING_FRACTION = 0.1
# Fewer frequent rows do not show the shape of the distribution of counts.
MIN_ZIPF_ROW_COUNT = 3
# This quantile of the differences between adjacent values estimates a column's rounding step.
ROUNDING_STEP_QUANTILE = 0.02

_LABEL_COLUMN_INDEX = -1  # selects the salt of the labels


@dataclass(frozen=True)
class DuplicateRows:
    """The rows that were removed from a table as duplicates.

    Attributes:
        row_numbers: The 1-based data row number of each duplicate in the file.
        original_indices: The index of each duplicate's original in the deduplicated table.
    """

    row_numbers: np.ndarray
    original_indices: np.ndarray


def find_original_indices(
    frame: pd.DataFrame,
    labels: np.ndarray,
    features: Sequence[Feature],
    id_features: Sequence[Feature],
) -> np.ndarray | None:
    """Map each duplicate row to its original, and every other row to itself.

    Args:
        frame: The rows.
        labels: Class indices, of shape (row_count,).
        features: The columns in which a duplicate equals its original.
        id_features: Columns whose hashes decide which of several equal rows are the originals.

    Returns:
        Row indices of shape (row_count,), or None if there are no duplicates.
    """
    if not features or not _has_enough_equal_rows(frame, labels, features):
        return None
    row_count = len(labels)
    row_hashes = np.zeros(row_count, np.uint64)
    for column_index, feature in enumerate(features):
        row_hashes += _hash_feature(frame, feature, column_index)
    id_hashes = np.zeros(row_count, np.uint64)
    for feature in id_features:
        id_hashes += hash_column(frame[feature.name], feature)

    # Sorting puts the rows that have equal values and labels into runs.
    keys = row_hashes + _hash_labels(labels)
    order = np.lexsort((id_hashes, keys))
    run_starts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    run_lengths = np.diff(run_starts, append=row_count)
    distinct_indices = order[run_starts]

    counts = run_lengths
    if len(run_lengths) >= MIN_REPLICATED_ROW_COUNT:
        counts = run_lengths // np.gcd.reduce(run_lengths)  # the whole table may be replicated
    observation_counts = _estimate_observation_counts(
        counts,
        frame.iloc[distinct_indices],
        labels[distinct_indices],
        row_hashes[distinct_indices],
        features,
    )
    if np.array_equal(observation_counts, run_lengths):
        return None

    # The first rows of a run are the originals. The others are assigned to them round-robin.
    row_run_starts = np.repeat(run_starts, run_lengths)
    offsets = (np.arange(row_count) - row_run_starts) % np.repeat(observation_counts, run_lengths)
    original_indices = np.empty(row_count, int)
    original_indices[order] = order[row_run_starts + offsets]
    return original_indices


def has_enough_duplicates(keys: np.ndarray, row_count: int) -> bool:
    """Return whether enough `keys` repeat to affect a metric on a table of `row_count` rows."""
    repeat_count = np.count_nonzero(np.diff(np.sort(keys)) == 0)
    return bool(repeat_count >= max(MIN_DUPLICATE_COUNT, MIN_DUPLICATE_FRACTION * row_count))


def _apply_column_salt(hashes: np.ndarray, column_index: int) -> np.ndarray:
    salt = mix_bits(np.array([column_index + 2], np.uint64))  # nonzero for the labels too
    return mix_bits(hashes.astype(np.uint64) ^ salt)


def _hash_labels(labels: np.ndarray) -> np.ndarray:
    return _apply_column_salt(labels, _LABEL_COLUMN_INDEX)


def _hash_feature(frame: pd.DataFrame, feature: Feature, column_index: int) -> np.ndarray:
    return _hash_raw_values(frame[feature.name], feature, column_index)


def _hash_raw_values(raw_values: pd.Series, feature: Feature, column_index: int) -> np.ndarray:
    """Hash `raw_values`, salted with `column_index`.

    Continuous values keep float64 precision. `hash_column` rounds them to float32, which cannot
    distinguish timestamps that are a minute apart.
    """
    if feature.kind.is_tokenized:
        # Normalizing text is slow, and a duplicate has the exact spelling of its original.
        texts = raw_values.astype("str").to_numpy(na_value="")
        hashes = pd.util.hash_array(texts, categorize=False)
    elif not feature.is_continuous:
        hashes = hash_column(raw_values, feature)
    else:
        values = feature.parse_values(raw_values) + 0.0  # -0.0 + 0.0 is 0.0
        hashes = np.where(np.isnan(values), np.nan, values).view(np.uint64)  # one NaN bit pattern
    return _apply_column_salt(hashes, column_index)


def _has_enough_equal_rows(
    frame: pd.DataFrame, labels: np.ndarray, features: Sequence[Feature]
) -> bool:
    """Return whether `has_enough_duplicates` holds for the labels and all `features` together.

    Unique rows are discarded after 1, 2, 4, ... columns. Most tables fail on their first columns,
    and their other columns are never hashed.
    """
    row_indices = np.arange(len(labels))
    keys = _hash_labels(labels)
    for column_index, feature in enumerate(features):
        raw_values = frame[feature.name]
        if column_index > 0:
            raw_values = raw_values.iloc[row_indices]
        keys += _hash_raw_values(raw_values, feature, column_index)
        hashed_count = column_index + 1
        if hashed_count.bit_count() == 1 or hashed_count == len(features):
            if not has_enough_duplicates(keys, len(labels)):
                return False
            is_repeated = count_equal_rows(keys) > 1
            row_indices = row_indices[is_repeated]
            keys = keys[is_repeated]
    return True


def _estimate_observation_counts(
    counts: np.ndarray,
    frame: pd.DataFrame,
    labels: np.ndarray,
    row_hashes: np.ndarray,
    features: Sequence[Feature],
) -> np.ndarray:
    """Estimate how many of each distinct row's occurrences are independent observations.

    Args:
        counts: The number of occurrences of each distinct row, of shape (distinct_count,).
        frame: The distinct rows. Equal values with different labels are different rows.
        labels: Their class indices, of shape (distinct_count,).
        row_hashes: Their hashes without the label, of shape (distinct_count,).
        features: The compared columns.

    Returns:
        Integers between 1 and `counts`, of shape (distinct_count,).
    """
    is_repeated = counts > 1
    if not is_repeated.any():
        return counts
    label_conflict_rate = np.mean(count_equal_rows(row_hashes)[is_repeated] > 1)
    if label_conflict_rate > MAX_LABEL_CONFLICT_RATE:
        return counts

    chance_matches = _estimate_chance_matches(frame, labels, row_hashes, features)
    repeated_counts = np.bincount(labels, is_repeated)
    unique_counts = np.bincount(labels, ~is_repeated)
    if (unique_counts > repeated_counts).any():
        chance_matches[_find_rows_with_sentences(frame, features)] = 0
    expected_counts = np.bincount(labels, np.minimum(chance_matches, 1))
    if not _has_excess_repeats(repeated_counts, expected_counts):
        return counts

    # The rows that cannot repeat by themselves show each class's mean replication factor.
    can_repeat = (chance_matches > CHANCE_MATCH_THRESHOLD) | _find_recurring_rows(counts, labels)
    occurrence_counts = np.bincount(labels, np.where(can_repeat, 0, counts))
    distinct_counts = np.bincount(labels, ~can_repeat)
    replication_factors = np.maximum(occurrence_counts / np.maximum(distinct_counts, 1), 1)
    deflated_counts = np.maximum(np.round(counts / replication_factors[labels]), 1)
    return np.where(can_repeat, deflated_counts, 1).astype(int)


def _has_excess_repeats(repeated_counts: np.ndarray, expected_counts: np.ndarray) -> bool:
    """Return whether far more rows repeat than expected, in any class or in total."""
    observed = np.append(repeated_counts, repeated_counts.sum())
    expected = np.append(expected_counts, expected_counts.sum())
    return bool((observed > EXCESS_FACTOR * expected + EXCESS_MARGIN).any())


def _find_recurring_rows(counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the distinct rows whose `counts` reflect their population frequency."""
    is_recurring = np.zeros(len(counts), bool)
    for class_indices in pd.Series(labels).groupby(labels).indices.values():
        class_counts = counts[class_indices]
        threshold = compute_recurrence_threshold(class_counts)
        is_frequent = class_counts >= threshold
        frequent_count = np.count_nonzero(is_frequent)
        tied_count = np.bincount(class_counts[is_frequent]).max(initial=0)
        is_replicated_block = tied_count >= max(MIN_REPLICATED_ROW_COUNT, frequent_count / 2)
        if is_replicated_block or not 0 < frequent_count <= MAX_RECURRING_FRACTION * len(counts):
            continue
        # If the counts decay without a gap, as under Zipf's law, the less frequent rows recur too.
        intermediate_count = np.count_nonzero(class_counts >= threshold / 2) - frequent_count
        has_gap = frequent_count < MIN_ZIPF_ROW_COUNT or intermediate_count < frequent_count / 2
        is_recurring[class_indices] = is_frequent if has_gap else True
    return is_recurring


def _estimate_chance_matches(
    frame: pd.DataFrame, labels: np.ndarray, row_hashes: np.ndarray, features: Sequence[Feature]
) -> np.ndarray:
    """Return each distinct row's expected number of chance matches; see the module docstring."""
    label_hashes = _hash_labels(labels)
    class_sizes = np.bincount(labels)[labels]
    independence_estimate = class_sizes.astype(float)
    # The label counts as a column: these neighbors differ from the row in their label only.
    neighbor_counts = count_equal_rows(row_hashes) - 1
    neighbor_estimate = neighbor_counts * class_sizes / (len(labels) - class_sizes + 1)
    for column_hashes, coarseness in _iter_column_hashes(frame, features):
        # The row's own value has the weight `coarseness`, which is near 0 if values rarely tie.
        other_row_counts = count_equal_rows(column_hashes + label_hashes) - 1
        frequencies = (other_row_counts + coarseness) / class_sizes
        independence_estimate *= frequencies

        neighbor_counts = count_equal_rows(row_hashes - column_hashes + label_hashes) - 1
        complements = np.maximum(1 - frequencies, 1 / class_sizes)
        column_estimate = neighbor_counts * frequencies / complements
        neighbor_estimate = np.maximum(neighbor_estimate, column_estimate)
    return np.maximum(independence_estimate, neighbor_estimate)


def _find_rows_with_sentences(frame: pd.DataFrame, features: Sequence[Feature]) -> np.ndarray:
    """Return a mask of the rows with more than SENTENCE_WORD_THRESHOLD words in a text column."""
    has_sentence = np.zeros(len(frame), bool)
    for feature in features:
        if feature.kind.is_tokenized:
            word_counts = np.array([count_words(str(text)) for text in frame[feature.name]])
            has_sentence |= word_counts > SENTENCE_WORD_THRESHOLD
    return has_sentence


def _iter_column_hashes(
    frame: pd.DataFrame, features: Sequence[Feature]
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the hashes and the coarseness of each column.

    Mutually exclusive binary columns, such as those of a one-hot encoding, are bundled into one.
    """
    bundles: list[list[int]] = []  # indices into `features`
    # For each bundle, a bitset of the rows in which one of its columns has its minority value.
    bundle_bitsets = np.empty((0, (len(frame) + 7) // 8), np.uint8)
    names = [normalize_column_name(feature.name) for feature in features]
    for column_index in sorted(range(len(features)), key=names.__getitem__):
        feature = features[column_index]
        hashes = _hash_feature(frame, feature, column_index)
        differs_from_first = hashes != hashes[0]
        is_binary = len(pd.unique(hashes[differs_from_first])) == 1
        if not is_binary:
            yield hashes, _compute_coarseness(frame[feature.name], feature)
            continue
        is_first_majority = differs_from_first.mean() <= 0.5
        bitset = np.packbits(differs_from_first if is_first_majority else ~differs_from_first)
        disjoint_indices = np.flatnonzero(~(bundle_bitsets & bitset).any(axis=1))
        if len(disjoint_indices):
            bundle_index = disjoint_indices[-1]
            bundle_bitsets[bundle_index] |= bitset
            bundles[bundle_index].append(column_index)
        else:
            bundle_bitsets = np.vstack([bundle_bitsets, bitset])
            bundles.append([column_index])

    for bundle in bundles:
        hashes = np.zeros(len(frame), np.uint64)
        for column_index in bundle:
            hashes += _hash_feature(frame, features[column_index], column_index)
        yield hashes, 1.0


def _compute_coarseness(raw_values: pd.Series, feature: Feature) -> float:
    """Return the ratio of a column's rounding step to its median step between distinct values.

    It is 1 if the values fill the grid that they are rounded to, or are not continuous, and near 0
    if they are sparse on that grid.
    """
    if not feature.is_continuous:
        return 1.0
    values = feature.parse_values(raw_values)
    steps = np.diff(np.unique(values[~np.isnan(values)]))
    if not len(steps):
        return 1.0
    rounding_step, median_step = np.quantile(steps, [ROUNDING_STEP_QUANTILE, 0.5])
    return float(rounding_step / median_step)
