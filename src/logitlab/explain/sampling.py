"""Draw a seeded sample of rows to explain, from a table or from a file that is read in chunks."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

# A sample has SAMPLE_VALUE_BUDGET / feature count rows, so that a wide model predicts it quickly.
# The other constants bound that row count.
SAMPLE_VALUE_BUDGET = 2_000_000
MIN_SAMPLE_SIZE = 2000
MAX_SAMPLE_SIZE = 20_000
MAX_TEXT_SAMPLE_SIZE = 5000  # for a model with a text feature


class WeightedSample(NamedTuple):
    """Rows in random order, each with a positive weight."""

    frame: pd.DataFrame
    sample_weight: np.ndarray

    def select_model_columns(self, model: Model) -> WeightedSample:
        """Return the sample with only the model's input and derived columns, under its names."""
        frame = model.add_derived_columns(self.frame)
        names = [feature.name for feature in (*model.input_features, *model.features)]
        column_keys = find_columns(names, frame.columns)
        frame = frame[list(column_keys.values())].set_axis(list(column_keys), axis=1)
        return WeightedSample(frame, self.sample_weight)


def sample_row_indices(model: Model, row_indices: np.ndarray) -> np.ndarray:
    """Draw as many of `row_indices` as `model` can predict quickly, without replacement."""
    sample_size = min(len(row_indices), _choose_sample_size(model))
    return np.random.default_rng(0).choice(row_indices, sample_size, replace=False)


def _choose_sample_size(model: Model) -> int:
    has_text = any(feature.tokens for feature in model.features)
    max_size = MAX_TEXT_SAMPLE_SIZE if has_text else MAX_SAMPLE_SIZE
    return int(
        np.clip(SAMPLE_VALUE_BUDGET // max(1, len(model.effects)), MIN_SAMPLE_SIZE, max_size)
    )


class _KeyedRows(NamedTuple):
    keys: np.ndarray
    frame: pd.DataFrame
    sample_weight: np.ndarray


class ReservoirSampler:
    """Samples a stream uniformly: each row draws a random key, and the lowest keys are kept.

    Attributes:
        key_threshold: A row whose key is not below this cannot enter the sample.
        chunks: The candidate rows. They are pruned when they exceed twice `sample_size`.
    """

    def __init__(self, model: Model) -> None:
        self.sample_size = _choose_sample_size(model)
        self.rng = np.random.default_rng(0)
        self.key_threshold = np.inf
        self.chunks: list[_KeyedRows] = []

    def add_chunk(self, frame: pd.DataFrame, sample_weight: np.ndarray) -> None:
        """Offer the rows of `frame` that have a positive weight to the sample."""
        keys = self.rng.random(len(frame))
        is_candidate = (keys < self.key_threshold) & (sample_weight > 0)
        if is_candidate.any():
            self.chunks.append(
                _KeyedRows(keys[is_candidate], frame[is_candidate], sample_weight[is_candidate])
            )
        if sum(len(chunk.keys) for chunk in self.chunks) > 2 * self.sample_size:
            selected = self._select_lowest_keys()
            self.chunks = [selected]
            self.key_threshold = selected.keys[-1]

    def _select_lowest_keys(self) -> _KeyedRows:
        """Merge the chunks into the `sample_size` rows with the lowest keys, in ascending order."""
        chunk_keys, frames, chunk_weights = zip(*self.chunks, strict=True)
        keys = np.concatenate(chunk_keys)
        order = np.argsort(keys)[: self.sample_size]
        return _KeyedRows(
            keys[order], pd.concat(frames).iloc[order], np.concatenate(chunk_weights)[order]
        )

    @cached_property
    def sample(self) -> WeightedSample:
        """The final sample. It is cached, so read it only after the last chunk."""
        selected = self._select_lowest_keys()
        return WeightedSample(selected.frame, selected.sample_weight)
