"""The result of a trial, and the training and out-of-fold predictions of its fits.

Coefficients are (fit_count, output_count, term_count), on the design's stored terms. Fit 0 is the
full fit, and the others are cross-validation folds. A fit's grids are added to its logits.
"""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.config.schema import SelectedHyperparameters
from logitlab.design.design import Design
from logitlab.metrics import Predictions
from logitlab.runtime.grids import Grid
from logitlab.runtime.model import compute_log_probabilities
from logitlab.runtime.serialization import deserialize_axis, to_serializable
from logitlab.solver.model_selection import SelectionStats

HOLDOUT_SEGMENT_COUNT = 5  # a single validation set is split into segments, which act as folds

GridsByFit = Sequence[Sequence[Grid]]


class DivergenceError(ArithmeticError):
    """The optimizer diverged: the loss is extremely large, or a metric is not finite."""


@dataclass(frozen=True)
class FitResult:
    """The fits of one trial. It holds no tensors, so a cluster worker can return it.

    Attributes:
        threshold: The decision threshold of a binary model.
        fold_metric_values: The selection metric on each fold that defines it.
        history: (step, metrics) for each logged step. The last entry describes the final model.
        notes: Convergence warnings for the user.
        selected_hyperparameters: What a refit reuses. None unless the trial has interactions,
            learned smoothness or a separate alpha for its text features.
    """

    link: str
    coefficients: np.ndarray
    threshold: float
    fold_metric_values: list[float]
    history: list[tuple[int, dict[str, float]]]
    notes: list[str]
    selection_stats: SelectionStats
    grids: GridsByFit
    selected_hyperparameters: SelectedHyperparameters | None

    @property
    def metrics(self) -> dict[str, float]:
        return self.history[-1][1]

    def save_npz(self, path: Path) -> None:
        """Save the result for resuming a sweep.

        The archive has the coefficients (`weights`), the concatenated node values of all grids
        (`heights`), and the other fields as JSON (`rest`). Only the same release reads it, so its
        keys may change.
        """
        fields = {name: value for name, value in vars(self).items() if name != "coefficients"}
        fields["grids"] = [list(map(_serialize_axes, fit_grids)) for fit_grids in self.grids]
        node_values = [grid.node_values.ravel() for grid in itertools.chain(*self.grids)]
        np.savez(
            path,
            weights=self.coefficients,
            heights=np.concatenate([np.empty(0), *node_values]),
            rest=np.frombuffer(json.dumps(fields, default=vars).encode(), np.uint8),
        )

    @classmethod
    def from_npz(cls, path: Path) -> FitResult:
        """Load the archive that `save_npz` wrote."""
        with np.load(path) as archive:
            fields = json.loads(archive["rest"].tobytes())
            coefficients = archive["weights"]
            unread_node_values = archive["heights"]
        output_count = coefficients.shape[1]

        def read_next_grid(serialized_axes: list[dict[str, Any]]) -> Grid:
            nonlocal unread_node_values
            axes = list(map(deserialize_axis, serialized_axes))
            shape = (output_count, *(axis.node_count for axis in axes))
            node_values, unread_node_values = np.split(unread_node_values, [math.prod(shape)])
            return Grid(axes, node_values.reshape(shape), np.zeros(output_count))

        fields["grids"] = [list(map(read_next_grid, fit_grids)) for fit_grids in fields["grids"]]
        fields["selection_stats"] = SelectionStats(**fields["selection_stats"])
        if hyperparameters := fields["selected_hyperparameters"]:
            fields["selected_hyperparameters"] = SelectedHyperparameters(**hyperparameters)
        return cls(coefficients=coefficients, **fields)


def _serialize_axes(grid: Grid) -> list[Any]:
    return [to_serializable(axis) for axis in grid.axes]


@dataclass(frozen=True)
class FoldPredictor:
    """Predicts the rows of `design` from the coefficients of its fits."""

    design: Design
    link: str
    positive_index: int

    @property
    def validation_folds(self) -> list[tuple[int, slice]]:
        """(fit index, validation rows) of each validated fit. The slices are consecutive."""
        return [
            (fit_index, self.design.get_partition_slice(fit.validation_partition))
            for fit_index, fit in enumerate(self.design.fits)
            if fit.validation_partition is not None
        ]

    @property
    def validation_slice(self) -> slice:
        """The validation rows of all folds."""
        row_slices = [row_slice for _, row_slice in self.validation_folds]
        return slice(row_slices[0].start, row_slices[-1].stop) if row_slices else slice(0)

    def predict_training_rows(
        self, coefficients: np.ndarray, threshold: float, grids: GridsByFit = ()
    ) -> Predictions:
        """Predict the full fit's training rows. Their losses are not capped."""
        design = self.design
        row_slice = slice(0, design.training_row_count)
        logits = design.matvec(coefficients[0], row_slice)
        logits += design.compute_grid_logits(grids[0] if grids else (), row_slice)
        predictions = self._build_predictions(logits, row_slice, design.sample_weight, threshold)
        return replace(predictions, max_row_loss=np.inf)

    def predict_out_of_fold(
        self, coefficients: np.ndarray, threshold: float, grids: GridsByFit = ()
    ) -> Predictions | None:
        """Predict each validation row with the fit that held it out. Return None without any."""
        if not self.validation_folds:
            return None
        design = self.design
        fold_logits = [
            design.compute_serving_logits(coefficients[fit_index], fit_index, row_slice)
            + design.compute_grid_logits(grids[fit_index] if grids else (), row_slice)
            for fit_index, row_slice in self.validation_folds
        ]
        logits = np.concatenate(fold_logits, axis=1)
        return self._build_predictions(
            logits, self.validation_slice, design.validation_sample_weight, threshold
        )

    def _build_predictions(
        self, logits: np.ndarray, row_slice: slice, sample_weight: np.ndarray, threshold: float
    ) -> Predictions:
        """Wrap the `logits` of the rows `row_slice`. `sample_weight` covers all rows."""
        return Predictions(
            compute_log_probabilities(logits, self.link),
            self.design.labels[row_slice],
            sample_weight[row_slice],
            self.positive_index,
            threshold,
        )

    def compare_with_baseline(self, out_of_fold: Predictions, is_balanced: bool) -> np.ndarray:
        """Return the baseline's and the model's loss on each validation row, (2, row_count).

        A fold's baseline predicts the class priors of that fold's training rows. See
        `Predictions.compute_baseline_and_model_loss` for `is_balanced`.
        """
        offset = self.validation_slice.start
        fold_losses = []
        for fit_index, row_slice in self.validation_folds:
            fold = out_of_fold[row_slice.start - offset : row_slice.stop - offset]
            class_priors = self.design.class_priors[fit_index]
            fold_losses.append(fold.compute_baseline_and_model_loss(class_priors, is_balanced))
        return np.hstack(fold_losses)

    def compute_metric_by_fold(self, out_of_fold: Predictions, metric_name: str) -> list[float]:
        """Compute a metric on each fold that defines it, or on each segment of a single fold."""
        fold_sizes = [row_slice.stop - row_slice.start for _, row_slice in self.validation_folds]
        if len(fold_sizes) == 1:
            offsets = np.linspace(0, fold_sizes[0], HOLDOUT_SEGMENT_COUNT + 1).astype(int)
        else:
            offsets = np.cumsum([0, *fold_sizes])
        values: list[float] = []
        for start, stop in itertools.pairwise(offsets):
            values += out_of_fold[start:stop].compute_metrics([metric_name]).values()
        return values
