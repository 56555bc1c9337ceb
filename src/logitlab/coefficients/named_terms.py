"""List a model's terms by name, with their coefficients in the saved model and in each fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from logitlab.coefficients.grid_terms import (
    ValuesByTerm,
    add_linear_interactions,
    collect_node_values,
    extract_interaction_coefficients,
    get_interaction_effect_keys,
)
from logitlab.design.design import Design
from logitlab.design.purification import build_purified_effects
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Grid
from logitlab.runtime.model import Model
from logitlab.solver.result import FitResult

FOLD_PURIFICATION_ROW_COUNT = 2000  # the sample on which a fold's interactions are purified

# Two features have the same terms if these attributes are equal.
_TERM_ATTRIBUTES = (
    "levels",
    "has_pooled_level",
    "knots",
    "cycles",
    "sentinel_values",
    "has_missing_indicator",
    "tokens",
)


@dataclass(frozen=True)
class NamedTerms:
    """The intercept, followed by the terms of each effect and then those of each grid.

    Attributes:
        design: The saved model's design, with its linear interactions.
        names: (term_count,).
        effect_keys: Each term's key in `Model.effect_groups`. It is () for the intercept, and None
            for a node value or a token.
        coefficients: (fit_count, output_count, term_count): the saved model's, then each fold's.
            Continuous terms are centered at the saved model's means. The node values of a grid are
            NaN in the folds.
        center, scale, std: (term_count,), as in `Standardization`.
        design_indices: (term_count,). Each term's index in `design`, or -1 for a node value.
        level_slices: The terms of each categorical feature.
        text_slices: The terms of each text feature.
        is_used: (term_count,). An unused term has a coefficient of 0. Either a grid replaces it, or
            it is a level whose name need not be stored.
        omitted_grid_count: The number of grids that are too large to list.
    """

    design: Design
    names: np.ndarray
    effect_keys: list[tuple[str, ...] | None]
    coefficients: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    std: np.ndarray
    design_indices: np.ndarray
    level_slices: dict[str, slice]
    text_slices: list[slice]
    is_used: np.ndarray
    omitted_grid_count: int


@dataclass
class _TermList:
    """The per-term fields of `NamedTerms` under construction. It starts with the intercept."""

    names: list[str] = field(default_factory=lambda: ["intercept"])
    effect_keys: list[tuple[str, ...] | None] = field(default_factory=lambda: [()])
    design_indices: list[int] = field(default_factory=lambda: [0])
    level_slices: dict[str, slice] = field(default_factory=dict)
    text_slices: list[slice] = field(default_factory=list)

    def add_feature(self, feature: Feature, design_slice: slice) -> None:
        term_names = feature.term_names
        term_slice = slice(len(self.names), len(self.names) + len(term_names))
        if feature.kind.has_levels:
            self.level_slices[feature.name] = term_slice
        elif feature.tokens:
            self.text_slices.append(term_slice)
        self.names += term_names

        keyless_count = len(feature.knots) + len(feature.tokens)
        self.effect_keys += [None] * keyless_count
        self.effect_keys += [(feature.name,)] * (len(term_names) - keyless_count)

        design_indices = list(range(design_slice.start, design_slice.stop))
        if feature.knots:  # its node values replace the design's linear term
            design_indices[:1] = [-1] * len(feature.knots)
        self.design_indices += design_indices


def build_named_terms(
    model: Model,
    design: Design,
    fold_design: Design,
    fit_result: FitResult,
    zero_level_masks: Mapping[str, np.ndarray],
) -> NamedTerms:
    """List the terms of `model`, and align each fold's coefficients with them.

    Args:
        model: The saved model, in the terms of `design`.
        design: The design on which `model` was fitted.
        fold_design: The design on which the folds were fitted.
        fit_result: The folds' coefficients and grids.
        zero_level_masks: The levels to mark as unused, by the name of a categorical feature.
    """
    coefficients = _stack_effect_coefficients(model, fold_design, fit_result)
    design, block = add_linear_interactions(design, model.grids)
    terms = _TermList()
    for feature in model.features:
        terms.add_feature(feature, design.feature_slices[feature.name])
    is_used = _find_used_terms(model, coefficients[0], terms.level_slices, zero_level_masks)

    node_grids = model.grids
    if block:
        node_grids = [grid for grid in model.grids if not block.is_linear_interaction(grid)]
        products, indices_by_name = extract_interaction_coefficients(block, model.grids)
        if products:
            fold_products = [
                _extract_fold_products(fold_design, grids) for grids in fit_result.grids[1:]
            ]
            coefficients = _append_terms(coefficients, [products, *fold_products])
            product_indices = list(indices_by_name.values())
            terms.names += products
            terms.design_indices += product_indices
            terms.effect_keys += get_interaction_effect_keys(block)
            # Center the products at their means, like the other continuous terms.
            product_means = design.standardization.center[product_indices]
            coefficients[..., 0] += coefficients[..., -len(product_indices) :] @ product_means

    node_values, omitted_grid_count = collect_node_values(model, node_grids)
    if node_values:
        coefficients = _append_terms(coefficients, [node_values])
        terms.names += node_values
        terms.design_indices += [-1] * len(node_values)
        terms.effect_keys += [None] * len(node_values)

    design_indices = np.array(terms.design_indices)
    # A node value gets the intercept's statistics: a center of 0 and a scale of 1.
    statistic_indices = np.maximum(design_indices, 0)
    return NamedTerms(
        design=design,
        names=np.array(terms.names, object),
        effect_keys=terms.effect_keys,
        coefficients=coefficients,
        center=design.standardization.center[statistic_indices],
        scale=design.standardization.scale[statistic_indices],
        std=design.standardization.std[statistic_indices],
        design_indices=design_indices,
        level_slices=terms.level_slices,
        text_slices=terms.text_slices,
        is_used=np.append(is_used, np.ones(len(terms.names) - len(is_used), bool)),
        omitted_grid_count=omitted_grid_count,
    )


def _find_used_terms(
    model: Model,
    coefficients: np.ndarray,
    level_slices: Mapping[str, slice],
    zero_level_masks: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return `NamedTerms.is_used` for the intercept and the effects.

    `coefficients` is the saved model's, (output_count, term_count).
    """
    grid_columns = {grid.axes[0].column for grid in model.grids if len(grid.axes) == 1}
    has_grid = [False]
    for feature in model.features:
        has_grid += [feature.name in grid_columns] * len(feature.term_names)
    is_used = ~np.array(has_grid) | coefficients.any(axis=0)
    for name in level_slices.keys() & zero_level_masks.keys():
        is_used[level_slices[name].start + np.flatnonzero(zero_level_masks[name])] = False
    return is_used


def _stack_effect_coefficients(model: Model, design: Design, fit_result: FitResult) -> np.ndarray:
    """Return `NamedTerms.coefficients` for the intercept and the effects."""
    fit_coefficients = [_align_fit(model.intercept, model.effects, model.effects)]
    for fit_index in range(1, len(fit_result.coefficients)):
        intercept, effects, *_ = build_purified_effects(
            design,
            fit_result.coefficients[fit_index],
            fit_result.grids[fit_index] if fit_result.grids else (),
            fit_index,
            FOLD_PURIFICATION_ROW_COUNT,
        )
        fit_coefficients.append(_align_fit(intercept, effects, model.effects))
    return np.array(fit_coefficients)


def _align_fit(
    intercept: np.ndarray, effects: Sequence[Effect], saved_effects: Sequence[Effect]
) -> np.ndarray:
    """Express one fit in the terms of `saved_effects`, centered at their means.

    A feature that the fit lacks gets its saved effect. The result is (output_count, term_count).
    """
    effects_by_name = {effect.feature.name: effect for effect in effects}
    aligned_coefficients = []
    for saved_effect in saved_effects:
        feature = saved_effect.feature
        effect = effects_by_name.get(feature.name, saved_effect)
        coefficients = _align_effect(effect, feature)
        aligned_coefficients.append(coefficients)
        if feature.is_continuous and not feature.knots:
            count = min(_count_continuous_terms(effect), _count_continuous_terms(saved_effect))
            mean_shift = saved_effect.term_means[:count] - effect.term_means[:count]
            intercept = intercept + mean_shift @ coefficients[:count]
    return np.concatenate([[intercept], *aligned_coefficients]).T


def _count_continuous_terms(effect: Effect) -> int:
    return len(effect.term_means) - effect.feature.indicator_count


def _align_effect(effect: Effect, target: Feature) -> np.ndarray:
    """Map the coefficients of `effect` to the terms of `target`: (term_count, output_count).

    The two features may differ in their levels, knots or tokens. A term that `effect` lacks gets
    the coefficient of its pooled level, or else 0. A spline is interpolated at the target's knots.
    """
    source = effect.feature
    if all(getattr(source, name) == getattr(target, name) for name in _TERM_ATTRIBUTES):
        return effect.coefficients
    if source.tokens:
        source_indices = source.token_hash_index.get_indexer(target.token_hash_index)
        is_shared = source_indices >= 0
        return effect.coefficients[source_indices] * is_shared[:, None]
    coefficients_by_term = dict(zip(source.term_names, effect.coefficients, strict=True))
    default = effect.coefficients[-1] if source.has_pooled_level else 0 * effect.coefficients[-1]
    coefficients = np.array([coefficients_by_term.get(name, default) for name in target.term_names])
    if source.knots and target.knots:
        for output, node_values in enumerate(effect.coefficients[: len(source.knots)].T):
            interpolated = np.interp(target.knots, source.knots, node_values)
            coefficients[: len(target.knots), output] = interpolated
    return coefficients


def _extract_fold_products(design: Design, grids: Sequence[Grid]) -> ValuesByTerm:
    """Return the coefficients of the linear interactions among one fold's `grids`."""
    _, block = add_linear_interactions(design, grids)
    if not block:
        return {}
    products, _ = extract_interaction_coefficients(block, grids)
    return products


def _append_terms(coefficients: np.ndarray, values_by_fit: Sequence[ValuesByTerm]) -> np.ndarray:
    """Append the terms of `values_by_fit[0]` to `coefficients`, along the last axis.

    A term that a fit lacks gets 0. The fits beyond the end of `values_by_fit` get NaN.
    """
    fit_count, output_count, _ = coefficients.shape
    names = list(values_by_fit[0])
    zeros = np.zeros(output_count)
    appended = np.full((fit_count, output_count, len(names)), np.nan)
    for fit_coefficients, values in zip(appended, values_by_fit, strict=False):
        fit_coefficients.T[:] = [values.get(name, zeros) for name in names]
    return np.concatenate([coefficients, appended], axis=2)
