"""Estimate the fraction of a file's rows that a model was trained on, from a count sketch.

Each training row adds +1 or -1 to one counter, both chosen by a hash of the row's inputs. The sum
of sign x counter over a file's rows estimates how many of them are training rows (Charikar, Chen
and Farach-Colton, 2002). There is at most one counter for every two rows, so a single row's signal
is under three quarters of the noise from the others. No label enters the sketch.
"""

import numpy as np
import pandas as pd

from logitlab.data.comparable_values import (
    compute_comparable_values,
    find_recurring_rows,
    hash_rows,
)
from logitlab.data.hashing import mix_bits
from logitlab.metadata import CountSketch
from logitlab.runtime.feature import Feature
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

MIN_ROWS_PER_COUNTER = 2  # keeps the sketch from identifying a single row
MAX_COUNTER_COUNT = 2**15  # bounds the size of the stored sketch
# An estimate that does not exceed both of these is reported as 0.
MIN_OVERLAP_Z_SCORE = 3
MIN_OVERLAP_FRACTION = 0.02
# The match rates of a training row and a new row must differ by this much. With only a few
# low-cardinality columns, they are too close to distinguish.
MIN_MATCH_RATE_DIFFERENCE = 0.2


def hash_inputs(model: Model, frame: pd.DataFrame) -> np.ndarray:
    """Hash each row of `frame` as `model` parses it. Stored sketches depend on these hashes."""
    resolved_names = find_columns([feature.name for feature in model.input_features], frame.columns)

    def encode_column(feature: Feature) -> np.ndarray:
        raw_values = frame[resolved_names[feature.name]]
        if feature.kind.has_levels:
            return feature.encode_levels(raw_values).astype(float)
        return compute_comparable_values(feature, raw_values)

    columns = ((feature.name, encode_column(feature)) for feature in model.input_features)
    return mix_bits(hash_rows(columns, len(frame)))


def build_sketch(row_hashes: np.ndarray) -> CountSketch:
    """Build a count sketch of the `row_hashes` that occur once, so no frequent row stands out."""
    row_count = len(row_hashes)
    hashes, counts = np.unique_counts(row_hashes)
    singleton_hashes = hashes[counts == 1]
    counter_count = int(
        np.clip(len(singleton_hashes) // MIN_ROWS_PER_COUNTER, 1, MAX_COUNTER_COUNT)
    )
    counter_indices, signs = _locate_counters(singleton_hashes, counter_count)
    counters = np.bincount(counter_indices, signs, counter_count).astype(int)
    # The Good-Turing probability that a new row equals a singleton is 2 N2 / N, where N2 is the
    # number of distinct rows that occur twice.
    chance_match_rate = 2 * np.count_nonzero(counts == 2) / row_count
    return CountSketch(
        counters=counters.tolist(),
        unique_row_fraction=len(singleton_hashes) / row_count,
        chance_match_rate=float(chance_match_rate),
    )


def estimate_overlap(sketch: CountSketch, row_hashes: np.ndarray) -> float | None:
    """Estimate the fraction f of `row_hashes` that are training rows.

    This solves match rate = f x unique_row_fraction + (1 - f) x chance_match_rate.

    Returns:
        f, or 0 if it is not significant, or None if `sketch` cannot distinguish training rows.
    """
    rate_difference = sketch.unique_row_fraction - sketch.chance_match_rate
    if rate_difference < MIN_MATCH_RATE_DIFFERENCE:
        return None
    row_count = len(row_hashes)
    hashes, counts = np.unique_counts(row_hashes[~find_recurring_rows(row_hashes)])
    counters = np.array(sketch.counters, float)
    counter_indices, signs = _locate_counters(hashes, len(counters))
    match_rate = (signs * counters[counter_indices]) @ counts / row_count
    row_variance = np.mean(counters**2) + sketch.chance_match_rate
    standard_error = np.sqrt(row_variance * (counts @ counts)) / row_count

    overlap = (match_rate - sketch.chance_match_rate) / rate_difference
    threshold = max(MIN_OVERLAP_FRACTION, MIN_OVERLAP_Z_SCORE * standard_error / rate_difference)
    return float(min(overlap, 1)) if overlap > threshold else 0.0


def _locate_counters(hashes: np.ndarray, counter_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hash's counter index, from its upper 63 bits, and sign, from its lowest bit."""
    counter_indices = (hashes >> np.uint64(1)) % np.uint64(counter_count)
    signs = (hashes & np.uint64(1)).astype(float) * 2 - 1
    return counter_indices.astype(np.intp), signs
