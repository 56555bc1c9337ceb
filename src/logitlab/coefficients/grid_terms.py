"""Convert a model's grids to named terms.

A linear interaction, which is a product of linear terms or indicators, gives its coefficients. Any
other grid gives its node values.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from logitlab.design.design import Design
from logitlab.design.interactions import InteractionBlock, add_interaction_block
from logitlab.design.priors import BasisFunctions, ComponentKind, VarianceComponent
from logitlab.explain.node_labels import format_axis_title, format_node_term_names
from logitlab.runtime.grids import Grid
from logitlab.runtime.model import Model

MAX_INTERACTION_NODE_VALUES = 20_000  # listed in the coefficient table; model.json has them all

ValuesByTerm = dict[str, np.ndarray]  # term name -> (output_count,)


def add_linear_interactions(
    design: Design, grids: Sequence[Grid]
) -> tuple[Design, InteractionBlock | None]:
    """Rebuild the design on which `grids` were fitted, and return it with its interaction block.

    If `grids` is empty or the design uses splines, return `design` and None.
    """
    if design.uses_splines or not grids:
        return design, None
    variable_indices = {variable: index for index, variable in enumerate(design.variables)}
    index_pairs = []
    for grid in grids:
        first, second = map(design.get_variable, grid.axes)
        index_pairs.append((variable_indices[first], variable_indices[second]))
    design = add_interaction_block(design, [index_pairs] * len(design.fits))
    return design, next(block for block in design.blocks if isinstance(block, InteractionBlock))


def extract_interaction_coefficients(
    block: InteractionBlock, grids: Sequence[Grid]
) -> tuple[ValuesByTerm, dict[str, int]]:
    """Recover the coefficients of the linear interactions of `block` from their `grids`.

    A grid's node values are A' C B, where C holds the coefficients, and A and B hold the node
    values of the basis functions on its two axes. So C = pinv(A)' node_values pinv(B).

    Returns:
        The coefficients of each term, and its index in the block's design, by term name.
    """
    coefficients: ValuesByTerm = {}
    design_indices: dict[str, int] = {}
    grids_by_axes = {tuple(grid.axes): grid for grid in grids}
    for component in _iter_linear_components(block):
        first, second = component.factors
        node_values = grids_by_axes[first.axis, second.axis].node_values
        first_inverse = np.linalg.pinv(first.node_values)
        second_inverse = np.linalg.pinv(second.node_values)
        coefficient_matrices = first_inverse.T @ node_values @ second_inverse
        term_coefficients = coefficient_matrices[:, *component.function_indices].T
        names = _format_product_names(component)
        start = block.term_slice.start + block.component_slices[component].start
        coefficients.update(zip(names, term_coefficients, strict=True))
        design_indices.update(zip(names, itertools.count(start)))
    return coefficients, design_indices


def get_interaction_effect_keys(block: InteractionBlock) -> list[tuple[str, ...]]:
    """Return the columns of each term of `extract_interaction_coefficients`, in its order."""
    effect_keys = []
    for component in _iter_linear_components(block):
        columns = tuple(dict.fromkeys(factor.axis.column for factor in component.factors))
        effect_keys += [columns] * component.function_indices.shape[1]
    return effect_keys


def collect_node_values(model: Model, grids: Sequence[Grid]) -> tuple[ValuesByTerm, int]:
    """Return the node values of `grids` by term name, and the number of omitted grids.

    An interaction's grid is omitted if it would exceed MAX_INTERACTION_NODE_VALUES in total.
    """
    features = {feature.name: feature for feature in model.features}
    node_values: ValuesByTerm = {}
    capacity = MAX_INTERACTION_NODE_VALUES
    omitted_count = 0
    for grid in grids:
        if len(grid.axes) > 1:
            if grid.node_values.size > capacity:
                omitted_count += 1
                continue
            capacity -= grid.node_values.size
        names_by_axis = [format_node_term_names(axis, features[axis.column]) for axis in grid.axes]
        names = map(":".join, itertools.product(*names_by_axis))
        output_count = len(grid.node_values)
        node_values.update(zip(names, grid.node_values.reshape(output_count, -1).T, strict=True))
    return node_values, omitted_count


def _iter_linear_components(block: InteractionBlock) -> Iterator[VarianceComponent]:
    return (
        component for component in block.component_slices if component.kind is ComponentKind.PRODUCT
    )


def _format_product_names(component: VarianceComponent) -> list[str]:
    first_names, second_names = map(_format_function_names, component.factors)
    return [
        f"{first_names[first_index]}:{second_names[second_index]}"
        for first_index, second_index in component.function_indices.T
    ]


def _format_function_names(factor: BasisFunctions) -> list[str]:
    """Name each basis function: by its feature if linear, by a number, or else by its level."""
    if factor.axis.is_linear:
        return [factor.variable.feature.display_name]
    if factor.axis.knots:
        title = format_axis_title(factor.axis)
        return [f"{title} {number}" for number in range(1, 1 + len(factor.node_values))]
    node_names = format_node_term_names(factor.axis, factor.variable.feature)
    return [node_names[node_index] for node_index in factor.node_values.argmax(axis=1)]
