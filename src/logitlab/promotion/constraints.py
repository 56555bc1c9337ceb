"""Check a saved binary model against monotonic constraints."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from logitlab.design.variables import interpolate_last_axis
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import NumericEncoding
from logitlab.runtime.grids import Grid
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

LOG_ODDS_TOLERANCE = 1e-6  # a smaller step in the wrong direction is rounding error


def find_monotonic_violations(
    model: Model, directions: Mapping[str, str], class_index: int
) -> list[str]:
    """Return the columns along which the probability of class `class_index` is not monotonic.

    `directions` maps column names to `up` or `down`. Columns that `model` lacks are ignored.
    """
    effects = {effect.feature.name: effect for effect in model.effects}
    violations = []
    for name, model_column in find_columns(directions, effects).items():
        # Class 0 becomes more probable where the log odds of class 1 decrease.
        is_increasing = directions[name] == ("up" if class_index else "down")
        if not _is_monotonic(model, effects[model_column], is_increasing):
            violations.append(name)
    return violations


def _is_monotonic(model: Model, effect: Effect, is_increasing: bool) -> bool:
    """Return whether the log odds of class 1 are monotonic in the column of `effect`.

    This must hold for all values of the other columns. The log odds are piecewise linear, so each
    interval between knots is checked, with every grid at its worst node of the other axis.
    """
    feature = effect.feature
    grids = [grid for grid in model.grids if feature.name in grid.columns]
    if not (effect.coefficients.any() or grids):
        return True
    if feature.kind is not NUMERIC or (feature.outlier_limits and not feature.uses_log):
        return False  # levels are unordered, and a value beyond the outlier limits is missing
    knot_encoding = _encode_knots(effect, grids)
    if len(knot_encoding.unclipped_values) < 2:
        return True

    components = [effect.compute_logits(knot_encoding)]
    for grid in grids:
        axis_index = grid.columns.index(feature.name)
        node_values = np.moveaxis(grid.node_values, 1 + axis_index, -1)
        knot_positions = grid.axes[axis_index].locate_rows(knot_encoding)
        components.append(interpolate_last_axis(node_values, knot_positions))
    min_steps = sum(_compute_min_steps(logits, model.link, is_increasing) for logits in components)
    return bool(np.min(min_steps) > -LOG_ODDS_TOLERANCE)


def _encode_knots(effect: Effect, grids: Sequence[Grid]) -> NumericEncoding:
    """Encode the column's knots in `effect` and `grids`, in ascending order.

    A point on each side of the mean is added, because a linear term has no knots.
    """
    feature = effect.feature
    mean = effect.term_means[0]
    knots = [*feature.knots, mean - 1, mean + 1]
    for grid in grids:
        for axis in grid.axes:
            if axis.column == feature.name:
                knots.extend(axis.knots)
    values = np.unique(knots)
    if feature.uses_log:
        values = np.exp(values)
    is_sentinel = pd.Series(values).isin(feature.sentinel_values)
    return feature.encode_numeric(pd.Series(values[~is_sentinel]))


def _compute_min_steps(logits: np.ndarray, link: str, is_increasing: bool) -> np.ndarray:
    """Compute the smallest step of the log odds, in the required direction, between knots.

    Args:
        logits: Shape `(output_count, ..., knot_count)`. The minimum is over the middle axes.

    Returns:
        Shape `(knot_count - 1,)`. A negative entry is a step in the wrong direction.
    """
    log_odds = logits[0] if link == "sigmoid" else logits[1] - logits[0]
    steps = np.diff(log_odds) * (1 if is_increasing else -1)
    return steps.reshape(-1, steps.shape[-1]).min(axis=0, initial=np.inf)
