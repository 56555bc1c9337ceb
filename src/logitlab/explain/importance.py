"""Rank a model's effects by feature importance: their mean absolute contribution to the logits."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from logitlab.design.variables import scatter_to_nodes
from logitlab.explain.contributions import iter_contributions
from logitlab.explain.sampling import WeightedSample
from logitlab.explain.shape_functions import ShapeFunction, compute_shape_function
from logitlab.explain.top_tokens import TokenOccurrences, TopTokens, iter_top_tokens
from logitlab.runtime.grids import Axis, Grid
from logitlab.runtime.model import Model

MAX_SHAPE_FUNCTION_COUNT = 30  # only the most important columns get a shape function
MAX_CLASS_COUNT = 8  # only the most frequent classes are described
MIN_IMPORTANCE = 1e-9  # an effect at or below this is constant up to rounding, and is not listed


@dataclass(frozen=True)
class FeatureImportance:
    """The columns and interactions that change the logits, the most important first.

    Attributes:
        model: A model with the same logits as the original, and centered linear interactions.
        sample: The rows on which everything is measured, with the model's columns only.
        class_indices: The most frequent classes, which the shape functions' contrasts refer to.
        effect_keys: Keys of `model.effect_groups`.
        importances: The mean absolute deviation of each effect's contribution from its mean. The
            classes are weighted by their mean predicted probability.
        shape_functions: By column name. Text columns have none.
        top_tokens: One entry per text column and class.
    """

    model: Model
    sample: WeightedSample
    class_indices: list[int]
    effect_keys: list[tuple[str, ...]]
    importances: list[float]
    shape_functions: dict[str, ShapeFunction]
    top_tokens: list[TopTokens]


def compute_feature_importance(
    model: Model, sample: WeightedSample, token_occurrences: TokenOccurrences | None = None
) -> FeatureImportance:
    """Compute the feature importance, the shape functions and the top tokens over `sample`.

    Tokens are counted in `sample`, unless `token_occurrences` supplies those of more rows.
    """
    sample = sample.select_model_columns(model)
    frame = sample.frame
    row_fractions = sample.sample_weight / sample.sample_weight.sum()
    model = _center_linear_interactions(model, frame, row_fractions)
    class_rates = np.exp(model.predict_log_probabilities(frame, {})) @ row_fractions
    class_indices = sorted(np.argsort(-class_rates, kind="stable")[:MAX_CLASS_COUNT].tolist())

    importances = {}
    for key, logits in zip(model.effect_groups, iter_contributions(model, frame), strict=True):
        mean_logits = logits @ row_fractions
        importances[key] = float(
            class_rates @ np.abs(logits - mean_logits[:, None]) @ row_fractions
        )
    effect_keys = [key for key, importance in importances.items() if importance > MIN_IMPORTANCE]
    effect_keys.sort(key=lambda key: -importances[key])

    text_names = {feature.name for feature in model.features if feature.tokens}
    column_names = [key[0] for key in effect_keys if len(key) == 1 and key[0] not in text_names]
    shape_functions = {
        name: compute_shape_function(model, class_indices, name, frame[name], sample.sample_weight)
        for name in column_names[:MAX_SHAPE_FUNCTION_COUNT]
    }
    return FeatureImportance(
        model=model,
        sample=sample,
        class_indices=class_indices,
        effect_keys=effect_keys,
        importances=[importances[key] for key in effect_keys],
        shape_functions=shape_functions,
        top_tokens=list(iter_top_tokens(model, frame, token_occurrences or {})),
    )


def _center_linear_interactions(
    model: Model, frame: pd.DataFrame, row_fractions: np.ndarray
) -> Model:
    """Move each linear interaction's mean over one column into the main effect of the other.

    The logits do not change. Without this, a main effect would be the one where the other column
    is 0, which may be far from every row. Other interactions were centered in training, so their
    `mean_logits` are 0.
    """
    features = {feature.name: feature for feature in model.features}

    def compute_node_weights(axis: Axis) -> np.ndarray:
        encoded = features[axis.column].encode(frame[axis.column], {})
        return scatter_to_nodes(axis.locate_rows(encoded), row_fractions, axis.node_count)

    grids = []
    for grid in model.grids:
        if len(grid.axes) == 1 or not grid.mean_logits.any():
            grids.append(grid)
            continue
        first_weights, second_weights = map(compute_node_weights, grid.axes)
        first_effect = grid.node_values @ second_weights
        second_effect = first_weights @ grid.node_values
        # Both main effects contain the grand mean, which must be counted once.
        grand_mean = first_effect @ first_weights
        first_effect -= grand_mean[:, None]
        interaction = grid.node_values - first_effect[:, :, None] - second_effect[:, None]
        grids += [
            Grid(grid.axes[:1], first_effect, np.zeros_like(grand_mean)),
            Grid(grid.axes[1:], second_effect, grand_mean),
            Grid(grid.axes, interaction, grid.mean_logits - grand_mean),
        ]
    return replace(model, grids=grids)
