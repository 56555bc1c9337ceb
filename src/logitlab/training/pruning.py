"""Remove zero-coefficient levels of high-cardinality columns, so that they are not stored."""

from dataclasses import replace

import numpy as np

from logitlab.design.preprocessing import MAX_UNPOOLED_LEVEL_COUNT
from logitlab.runtime.effects import Effect
from logitlab.runtime.model import Model


def find_zero_levels(model: Model, effect: Effect) -> np.ndarray:
    """Return a mask, with shape `(level_count,)`, of the prunable levels whose coefficients are 0.

    A column in an interaction is not prunable, because its grid refers to the levels by index.
    """
    feature = effect.feature
    level_count = len(feature.levels)
    is_high_cardinality = feature.has_pooled_level or level_count > MAX_UNPOOLED_LEVEL_COUNT
    is_in_interaction = any(feature.name in grid.columns for grid in model.grids)
    is_zero = ~effect.coefficients[:level_count].any(axis=1)
    return is_zero & (is_high_cardinality and not is_in_interaction)


def prune_levels(model: Model) -> Model:
    """Return a model with the same predictions, in which no prunable level has a coefficient of 0.

    A removed level gets the coefficient of the pooled level, `(other)`. If that is not 0, removal
    would change the predictions. The levels then stay, and the effect is shifted so that the pooled
    level has the coefficient 0, with the opposite shift in the intercept.
    """
    intercept = model.intercept
    effects = []
    for effect in model.effects:
        is_zero = find_zero_levels(model, effect)
        if is_zero.any() and effect.feature.has_pooled_level and effect.coefficients[-1].any():
            pooled_coefficients = effect.coefficients[-1]
            intercept = intercept + pooled_coefficients
            effect = replace(effect, coefficients=effect.coefficients - pooled_coefficients)
        elif is_zero.any():
            effect = _pool_other_levels(effect, np.flatnonzero(~is_zero))
        effects.append(effect)
    return replace(model, intercept=intercept, effects=effects)


def _pool_other_levels(effect: Effect, level_indices: np.ndarray) -> Effect:
    """Return `effect` with only the levels at `level_indices`, and a zero pooled level."""
    levels = [effect.feature.levels[index] for index in level_indices]
    feature = replace(effect.feature, levels=levels, has_pooled_level=True, has_pruned_levels=True)
    coefficients = np.pad(effect.coefficients[level_indices], [(0, 1), (0, 0)])
    level_frequencies = effect.term_means[level_indices]
    term_means = np.append(level_frequencies, 1 - level_frequencies.sum())
    return replace(effect, feature=feature, coefficients=coefficients, term_means=term_means)
