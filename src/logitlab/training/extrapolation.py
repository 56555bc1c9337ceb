"""Choose the level that a date's trend takes after the last training row.

A fitted trend follows the class rates of each period, and its last value may be a transient
deviation. So each grid along the trend gets an extrapolation knot, one time step after the last
date. The value at that knot is a weighted mean of the trend over the training rows, plus an offset
that calibrates the model to the observed class rates of those rows. The weights favor the latest
rows as far as rolling-origin validation supports.

Notation: `row_weights` has shape `(row_count,)`, sums to 1 and defines that mean. Logits have
shape `(output_count, row_count)`. The rows are the training rows that have a date.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from logitlab.analysis.persistence import estimate_persistence
from logitlab.design.variables import interpolate_last_axis, scatter_to_nodes
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature, NumericEncoding
from logitlab.runtime.grids import Axis, Grid, interpolate_grid
from logitlab.runtime.kinds import DATE
from logitlab.runtime.model import Model, compute_log_probabilities

CALIBRATION_ITERATION_COUNT = 30  # fixed-point iterations for the calibration offset
# Added to the mean loss that a loss reduction is relative to: a fraction of less is immaterial.
LOSS_FLOOR = 0.01
PRIOR_ROW_COUNT = 5  # pseudo-rows per class that shrink a rare class's rate toward its fitted rate
RATE_EPSILON = 1e-12  # keeps the logarithm of a class rate finite


class LabeledRows(NamedTuple):
    """Training rows. `sample_weight` holds frequency weights."""

    frame: pd.DataFrame
    labels: np.ndarray
    sample_weight: np.ndarray


def find_trends(model: Model, rows: LabeledRows) -> list[DateTrend]:
    """Return the trend of each date column that has one."""
    trends = (DateTrend(model, effect, rows) for effect in model.effects)
    return [trend for trend in trends if trend.feature.kind is DATE and trend.is_present]


def extrapolate_trends(model: Model, rows: LabeledRows) -> Model:
    """Return a model that differs from `model` only after the last training date of a column."""
    column_names = [trend.feature.name for trend in find_trends(model, rows)]
    for name in column_names:
        effect = next(effect for effect in model.effects if effect.feature.name == name)
        model = DateTrend(model, effect, rows).extrapolate_model()
    return model


@dataclass(frozen=True)
class DateTrend:
    """The trend of one date column in `model`: its `effect`, and the grids along time.

    Grids along a cycle of the date are not part of the trend.
    """

    model: Model
    effect: Effect
    all_rows: LabeledRows

    @property
    def feature(self) -> Feature:
        return self.effect.feature

    @property
    def is_present(self) -> bool:
        """Whether the model has a term along time, and the rows have more than one date."""
        if not (self.effect.coefficients[0].any() or self._list_trend_grids(self.model)):
            return False
        return bool(len(self.times) and np.ptp(self.times))

    @cached_property
    def dated_rows(self) -> LabeledRows:
        """The rows whose date is not missing."""
        frame, labels, sample_weight = self.all_rows
        has_date = ~np.isnan(self.feature.encode_numeric(frame[self.feature.name]).unclipped_values)
        return LabeledRows(frame[has_date], labels[has_date], sample_weight[has_date])

    @cached_property
    def date_encoding(self) -> NumericEncoding:
        return self.feature.encode_numeric(self.dated_rows.frame[self.feature.name])

    @property
    def times(self) -> np.ndarray:
        """The date of each row, as the value of the linear term."""
        return self.date_encoding.term_values[0]

    @cached_property
    def logits(self) -> np.ndarray:
        return self.model.compute_logits(self.dated_rows.frame, {})

    @cached_property
    def _detrended_logits(self) -> np.ndarray:
        return self.logits - self._compute_trend_logits(self.model, self.date_encoding)

    @cached_property
    def extrapolation_time(self) -> float:
        """The extrapolation knot: the last date plus the median step between distinct dates."""
        median_step = np.median(np.diff(np.unique(self.times)))
        return float(self.feature.clip_bounds[1] + median_step)

    def measure_loss_reduction(self) -> float:
        """Return the fraction of the training loss that the trend saves over its own mean."""
        trend_loss = self._compute_total_loss(self.logits)
        mean_trend_loss = self._compute_total_loss(self._compute_mean_trend_logits())
        loss_floor = LOSS_FLOOR * self.dated_rows.sample_weight.sum()
        return float((mean_trend_loss - trend_loss) / (mean_trend_loss + loss_floor))

    def extrapolate_model(self) -> Model:
        """Return the model with an extrapolation knot on this trend.

        With `persistence` the fraction of a recent change in the class rates that lasts,

            row_weights = (1 - persistence) * all rows + persistence * recent rows

        where each set of rows has its sample weights, normalized to sum to 1.
        """
        sample_weight = self.dated_rows.sample_weight
        residuals = self._compute_residuals(self._compute_mean_trend_logits())
        persistence, start_time = estimate_persistence(self.times, residuals, sample_weight)
        recent_weights = sample_weight * (self.times >= start_time)
        row_weights = (1 - persistence) * sample_weight / sample_weight.sum()
        row_weights += persistence * recent_weights / recent_weights.sum()

        uncalibrated_model = self._add_extrapolation_knot(row_weights)
        uncalibrated_logits = self._compute_extrapolated_logits(uncalibrated_model)
        offset = self._calibrate_offset(uncalibrated_logits, row_weights)
        return self._add_extrapolation_knot(row_weights, offset)

    def _find_time_axis(self, grid: Grid) -> Axis | None:
        axes = (axis for axis in grid.axes if axis.column == self.feature.name and not axis.cycle)
        return next(axes, None)

    def _list_trend_grids(self, model: Model) -> list[Grid]:
        return [grid for grid in model.grids if self._find_time_axis(grid)]

    def _add_extrapolation_knot(
        self, row_weights: np.ndarray, offset: np.ndarray | float = 0
    ) -> Model:
        """Return the model whose trend at the extrapolation knot is its mean plus `offset`.

        `offset` is a scalar or has shape `(output_count,)`.
        """
        first_time, last_time = self.feature.clip_bounds
        grids = [self._extend_grid(grid, row_weights) for grid in self.model.grids]

        # The linear term continues to the extrapolation knot. A new grid, which is 0 up to the
        # last date, moves it from there to its value at the mean date, and adds the offset.
        slope = self.effect.coefficients[0]
        mean_time = row_weights @ self.times
        correction = slope * (mean_time - self.extrapolation_time) + offset
        output_count = len(correction)
        knots = (first_time, last_time, self.extrapolation_time)
        axis = Axis(self.feature.name, knots, len(self.feature.sentinel_values))
        node_values = np.zeros((output_count, axis.node_count))
        node_values[:, len(knots) - 1] = correction
        grids.append(Grid([axis], node_values, np.zeros(output_count)))

        feature = replace(self.feature, clip_bounds=[first_time, self.extrapolation_time])
        effects = [
            replace(effect, feature=feature) if effect is self.effect else effect
            for effect in self.model.effects
        ]
        return replace(self.model, effects=effects, grids=grids)

    def _extend_grid(self, grid: Grid, row_weights: np.ndarray) -> Grid:
        """Return `grid` with its weighted mean over time at the extrapolation knot.

        A grid without a time axis is returned unchanged.
        """
        axis = self._find_time_axis(grid)
        if axis is None:
            return grid
        time_dimension = 1 + list(grid.axes).index(axis)  # dimension 0 is the output
        node_values = np.moveaxis(grid.node_values, time_dimension, -1)
        node_weights = scatter_to_nodes(
            axis.locate_rows(self.date_encoding), row_weights, axis.node_count
        )
        mean_values = node_values @ node_weights

        # Knots from validation rows may lie beyond the training range, where no date reaches them.
        first_time, last_time = self.feature.clip_bounds
        knots = np.unique(np.clip([first_time, *axis.knots, last_time], first_time, last_time))
        knot_encoding = self.date_encoding._replace(term_values=knots[None], unclipped_values=knots)
        knot_values = interpolate_last_axis(node_values, axis.locate_rows(knot_encoding))

        non_knot_values = node_values[..., len(axis.knots) :]  # sentinel and missing values
        node_values = np.concatenate([knot_values, mean_values[..., None], non_knot_values], -1)
        extended_knots = (*knots.tolist(), self.extrapolation_time)
        extended_axis = replace(axis, knots=extended_knots, is_linear=False)
        axes = [extended_axis if grid_axis is axis else grid_axis for grid_axis in grid.axes]
        return Grid(axes, np.moveaxis(node_values, -1, time_dimension), grid.mean_logits)

    def _compute_trend_logits(self, model: Model, date_encoding: NumericEncoding) -> np.ndarray:
        """Return the trend's contribution to the logits of `model`, at the given dates."""
        features = {feature.name: feature for feature in model.features}

        def encode_column(name: str) -> Any:
            if name == self.feature.name:
                return date_encoding
            return features[name].encode(self.dated_rows.frame[name], {})

        logits = self.effect.compute_logits(date_encoding)
        for grid in self._list_trend_grids(model):
            indices = (axis.locate_rows(encode_column(axis.column)) for axis in grid.axes)
            logits = logits + interpolate_grid(grid.node_values, *indices)
        return logits

    def _compute_extrapolated_logits(self, model: Model) -> np.ndarray:
        """Return the logits that the rows would get at the extrapolation knot of `model`."""
        term_values = self.date_encoding.term_values.copy()
        term_values[0] = self.extrapolation_time
        date_encoding = self.date_encoding._replace(term_values=term_values)
        trend_logits = self._compute_trend_logits(model, date_encoding)
        return self._detrended_logits + trend_logits

    def _compute_mean_trend_logits(self) -> np.ndarray:
        """Return the logits of the rows with the trend fixed at its mean over all of them."""
        row_weights = self.dated_rows.sample_weight / self.dated_rows.sample_weight.sum()
        return self._compute_extrapolated_logits(self._add_extrapolation_knot(row_weights))

    def _encode_labels(self) -> np.ndarray:
        """Return the one-hot labels, with shape `(class_count, row_count)`."""
        return self.dated_rows.labels == np.arange(len(self.model.classes))[:, None]

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(compute_log_probabilities(logits, self.model.link))

    def _compute_residuals(self, logits: np.ndarray) -> np.ndarray:
        return self._encode_labels() - self._compute_probabilities(logits)

    def _compute_total_loss(self, logits: np.ndarray) -> float:
        """Return the weighted sum of the rows' log losses."""
        log_probabilities = compute_log_probabilities(logits, self.model.link)
        row_losses = -log_probabilities[self.dated_rows.labels, np.arange(len(self.times))]
        return row_losses @ self.dated_rows.sample_weight

    def _calibrate_offset(self, logits: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
        """Find the offset to `logits` whose mean probabilities equal the observed class rates.

        The target is shrunk toward the rates of the fitted model, and then normalized:

            target = fitted * (observed + prior) / (fitted + prior)
            prior = PRIOR_ROW_COUNT / effective sample size

        Each iteration adds `log(target / current rates)` to the logits of the classes.

        Returns:
            The offset, with shape `(output_count,)`.
        """
        effective_sample_size = 1 / np.sum(row_weights**2 / self.dated_rows.sample_weight)
        prior = PRIOR_ROW_COUNT / effective_sample_size
        fitted_rates = self._compute_probabilities(self.logits) @ row_weights
        observed_rates = self._encode_labels() @ row_weights
        shrunk_rates = fitted_rates * (observed_rates + prior) / (fitted_rates + prior)
        target_rates = shrunk_rates + RATE_EPSILON
        target_rates /= target_rates.sum()

        offset = np.zeros(len(logits))
        for _ in range(CALIBRATION_ITERATION_COUNT):
            rates = self._compute_probabilities(logits + offset[:, None]) @ row_weights
            log_ratios = np.log(target_rates / (rates + RATE_EPSILON))
            offset += np.diff(log_ratios) if self.model.link == "sigmoid" else log_ratios
        return offset
