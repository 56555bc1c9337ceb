"""Test whether the data oppose a monotonic constraint.

This is a score test. At the constrained optimum, the residuals y - p are uncorrelated with a column
whose constraint is inactive. Where it is active, they keep the trend that the fit could not follow.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from logitlab.metrics import compute_z_score
from logitlab.runtime.model import Model

MIN_Z_SCORE = 3  # so that a column with no effect is reported in about one fit of 700


def find_opposed_constraints(
    model: Model,
    directions: Mapping[str, str],
    frame: pd.DataFrame,
    labels: np.ndarray,
    sample_weight: np.ndarray,
) -> list[str]:
    """Return the columns whose training residuals trend against their direction, `up` or `down`."""
    probabilities = np.exp(model.predict_log_probabilities(frame, {})[model.positive_index])
    residuals = (labels == model.positive_index) - probabilities
    opposed_columns = []
    for feature in model.features:
        if feature.name not in directions:
            continue
        values = feature.encode_numeric(frame[feature.name]).unclipped_values
        is_present = ~np.isnan(values)
        if not is_present.any():
            continue
        z_score = _compute_trend_z_score(
            values[is_present], residuals[is_present], sample_weight[is_present]
        )
        sign = 1 if directions[feature.name] == "up" else -1
        if sign * z_score < -MIN_Z_SCORE:
            opposed_columns.append(feature.name)
    return opposed_columns


def _compute_trend_z_score(
    values: np.ndarray, residuals: np.ndarray, sample_weight: np.ndarray
) -> float:
    """Return the z-score of the weighted covariance of `residuals` with the ranks of `values`."""
    ranks = pd.Series(values).rank(pct=True).to_numpy()
    centered_ranks = ranks - np.average(ranks, weights=sample_weight)
    return compute_z_score(centered_ranks * residuals, sample_weight, None)
