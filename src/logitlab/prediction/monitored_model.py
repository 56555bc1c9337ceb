"""The model that the Python API returns. It logs prediction drift, as `logitlab predict` does."""

import logging
from dataclasses import fields
from functools import cached_property

import numpy as np
import pandas as pd

from logitlab.explain.sampling import WeightedSample, sample_row_indices
from logitlab.metadata import ModelMetadata
from logitlab.monitoring.stability import PredictionMonitor
from logitlab.prediction.label_reader import LabelReader
from logitlab.runtime.feature import DataWarningCounts
from logitlab.runtime.frames import convert_to_pandas
from logitlab.runtime.model import Model


class MonitoredModel(Model):
    """A `Model` that warns when its predicted probabilities have shifted since training.

    Attributes:
        reference: A permanent name for the model: its version, its id or its directory.
    """

    reference: str

    @classmethod
    def from_model(cls, model: Model, reference: str) -> MonitoredModel:
        monitored_model = cls(*(getattr(model, field.name) for field in fields(model)))
        monitored_model.reference = reference
        return monitored_model

    @cached_property
    def _metadata(self) -> ModelMetadata:
        return ModelMetadata.from_model(self)

    def predict(self, rows: pd.DataFrame, notices: DataWarningCounts | None = None) -> pd.DataFrame:
        """Predict as `Model.predict` does. Passing `notices` also disables the drift warning."""
        rows = convert_to_pandas(rows)
        prediction_frame = super().predict(rows, notices)
        if notices is None:
            probabilities = prediction_frame.iloc[:, 1:].to_numpy().T
            self._warn_if_shifted(rows, probabilities)
        return prediction_frame

    def _warn_if_shifted(self, rows: pd.DataFrame, probabilities: np.ndarray) -> None:
        """Log a warning if `probabilities`, of shape `(class_count, row_count)`, have shifted."""
        weight_column = self._metadata.comparison_key.get("dataset.weight")
        sample_weight = LabelReader(self, self.target, weight_column, None).read_sample_weight(rows)
        sample_weight = np.where(sample_weight > 0, sample_weight, 0)  # also replaces NaN
        monitor = PredictionMonitor(self, self._metadata.population_profile)
        monitor.add_probabilities(probabilities, sample_weight)
        if not monitor.has_shifted:
            return
        row_indices = sample_row_indices(self, np.flatnonzero(sample_weight))
        sample = WeightedSample(rows.iloc[row_indices], sample_weight[row_indices])
        shift = monitor.compute_shift(self.minimal_model, sample)
        logging.getLogger("logitlab").warning("%s", shift.format_message(self))
