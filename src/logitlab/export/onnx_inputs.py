"""Generate the ONNX nodes that read the inputs and locate each row on the axes of a formula.

Unless stated otherwise, a tensor has shape `(row_count, axis_count)` in a function that takes
`axes`, and `(row_count, 1)` in one that takes a single feature or axis.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from logitlab.data.outliers import MAX_FLOAT
from logitlab.export.formula import (
    UNBOUNDED_RANGE,
    Formula,
    NumericTransform,
    SinusoidAxis,
    get_cycle_period,
)
from logitlab.export.numeric_dates import SECONDS_PER_DAY, build_date_conversion
from logitlab.export.onnx_builder import GraphBuilder
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis
from logitlab.runtime.numbers import MAX_EXACT_DIGIT_COUNT

_INTEGER_REGEX = rf" *[+-]?[0-9]{{1,{MAX_EXACT_DIGIT_COUNT}}}(\.0*)? *"
_UNMATCHED_INTEGER_TEXT = "1e16"  # has too many digits to equal any integer level


def locate_on_continuous_axes(
    graph: GraphBuilder, formula: Formula, axes: list[Axis]
) -> tuple[str, str]:
    """Return each row's node index on each of `axes`, and its fraction of the way to the next."""
    transforms = [
        NumericTransform.from_feature(formula.features_by_name[axis.column]) for axis in axes
    ]
    values = _read_axis_values(graph, formula, axes)
    is_valid, fallback_nodes = _detect_invalid_values(graph, values, axes, transforms)
    values = graph.add_node("Where", is_valid, values, 1.0)  # so that no later node receives NaN
    coordinates = _clip_and_take_logarithms(graph, values, axes, transforms)
    coordinates = _apply_cycles(graph, coordinates, axes)
    coordinates = _clip_to_outer_knots(graph, coordinates, axes)
    node_indices, fractions = _search_knots(graph, coordinates, axes)
    node_indices = graph.add_node("Where", is_valid, node_indices, fallback_nodes)
    fractions = graph.add_node("Where", is_valid, fractions, 0.0)
    return node_indices, fractions


def locate_on_categorical_axis(graph: GraphBuilder, formula: Formula, axis: Axis) -> str:
    """Return each row's node index on `axis`.

    An input that matches no spelling is compared as an integer. That covers 2.00 in a column that
    training parsed as numbers, and therefore stored no spellings of.
    """
    other_node = axis.node_count - 1

    def look_up_nodes(keys: str, key_type: str, codes_by_key: dict[Any, int], default: int) -> str:
        level_codes = np.array(list(codes_by_key.values()), int)
        attributes: dict[str, Any] = {
            f"keys_{key_type}": list(codes_by_key),
            "values_int64s": axis.locate_rows(level_codes).node_indices.tolist(),
            "default_int64": default,
        }
        return graph.add_node("LabelEncoder", keys, domain="ai.onnx.ml", **attributes)

    codes_by_spelling = formula.map_spellings(axis.column)
    if not codes_by_spelling:  # LabelEncoder needs at least one key
        unseen_code = len(formula.features_by_name[axis.column].levels)
        codes_by_spelling = {"": unseen_code}
    codes_by_integer = {
        int(number): code
        for number, code in formula.map_numbers(axis.column).items()
        if number.is_integer() and abs(number) < 10**MAX_EXACT_DIGIT_COUNT
    }
    if not codes_by_integer:
        return look_up_nodes(axis.column, "strings", codes_by_spelling, default=other_node)

    nodes_by_spelling = look_up_nodes(axis.column, "strings", codes_by_spelling, default=-1)
    integers = _parse_integers(graph, axis.column)
    nodes_by_value = look_up_nodes(integers, "int64s", codes_by_integer, default=other_node)
    is_unmatched = graph.add_node("Less", nodes_by_spelling, np.int64(0))
    return graph.add_node("Where", is_unmatched, nodes_by_value, nodes_by_spelling)


def _parse_integers(graph: GraphBuilder, texts: str) -> str:
    """Cast `texts` to int64. Text that is not an integer gives a value that matches no level."""
    is_integer = graph.add_node("RegexFullMatch", texts, pattern=_INTEGER_REGEX)
    fallback_text = np.array(_UNMATCHED_INTEGER_TEXT, object)
    integer_texts = graph.add_node("Where", is_integer, texts, fallback_text)
    doubles = graph.add_node("Cast", integer_texts, to=TensorProto.DOUBLE)
    return graph.add_node("Cast", doubles, to=TensorProto.INT64)


def _read_axis_values(graph: GraphBuilder, formula: Formula, axes: list[Axis]) -> str:
    """Return the value of each axis's feature, reading each distinct feature once."""
    names = list(dict.fromkeys(axis.column for axis in axes))
    feature_values = graph.concatenate_columns(
        [_read_feature(graph, formula, name) for name in names]
    )
    column_indices = [names.index(axis.column) for axis in axes]
    return graph.select_columns(feature_values, column_indices, len(names))


def _read_feature(graph: GraphBuilder, formula: Formula, name: str) -> str:
    """Return a continuous feature's values: dates in days, and times as a fraction of the day."""
    feature = formula.features_by_name[name]
    if feature.interval_columns:
        start_column, end_column = feature.interval_columns
        start = _read_feature(graph, formula, start_column)
        end = _read_feature(graph, formula, end_column)
        return graph.add_node("Sub", end, start)
    if feature.list_option:
        return _read_option_indicator(graph, formula, feature)
    if formula.input_formats[name].has_numeric_dates:
        backend = partial(_apply_operation, graph)
        return str(build_date_conversion(backend, name, feature.epoch_scale))
    if feature.kind.is_temporal:
        return graph.add_node("Div", name, float(SECONDS_PER_DAY))
    return name


def _apply_operation(graph: GraphBuilder, operation: str, *operands: Any) -> str:
    """Implement `numeric_dates.Backend` for ONNX."""
    if operation != "Select":
        return graph.add_node(operation, *operands)
    value, low, high, result, default = operands
    is_at_least_low = graph.add_node("GreaterOrEqual", value, low)
    is_below_high = graph.add_node("Less", value, high)
    is_within = graph.add_node("And", is_at_least_low, is_below_high)
    return graph.add_node("Where", is_within, result, default)


def _read_option_indicator(graph: GraphBuilder, formula: Formula, feature: Feature) -> str:
    """Return 1 where the list column contains the option of `feature`, and 0 elsewhere."""
    column, separator, _ = feature.list_option
    spellings = dict.fromkeys(text.strip(" ") for text in formula.list_option_spellings(feature))
    option_regex = "|".join(map(_escape_regex, spellings))
    separator_regex = _escape_regex(separator)
    pattern = f"(?s)(.*{separator_regex})? *({option_regex}) *({separator_regex}.*)?"
    has_option = graph.add_node("RegexFullMatch", column, pattern=pattern)
    return graph.add_node("Cast", has_option, to=TensorProto.DOUBLE)


def _escape_regex(text: str) -> str:
    """Write each character of `text` as a hexadecimal escape in RE2 syntax."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _detect_invalid_values(
    graph: GraphBuilder, values: str, axes: list[Axis], transforms: list[NumericTransform]
) -> tuple[str, str | np.ndarray]:
    """Detect missing values, sentinel values and outliers, none of which has a coordinate.

    Returns:
        Whether each of `values` has a coordinate, and the node index to use where it has none.
        The latter is a constant of shape `(axis_count,)` if no axis has a sentinel value.
    """
    valid_min, valid_max = np.array([transform.valid_range for transform in transforms], float).T
    is_at_least_min = graph.add_node("GreaterOrEqual", values, valid_min)
    is_at_most_max = graph.add_node("LessOrEqual", values, valid_max)
    is_valid = graph.add_node("And", is_at_least_min, is_at_most_max)

    fallback_nodes: str | np.ndarray = np.array([axis.node_count - 1 for axis in axes], np.int64)
    knot_counts = [len(axis.knots) for axis in axes]
    # Each iteration tests one sentinel value per axis. NaN, which equals nothing, is the padding.
    sentinels_by_axis = [transform.sentinel_indices.items() for transform in transforms]
    for entries in itertools.zip_longest(*sentinels_by_axis, fillvalue=(np.nan, 0)):
        sentinels, sentinel_indices = zip(*entries, strict=True)
        is_sentinel = graph.add_node("Equal", values, np.array(sentinels, float))
        is_valid = graph.add_node("And", is_valid, graph.add_node("Not", is_sentinel))
        sentinel_nodes = np.add(knot_counts, sentinel_indices, dtype=np.int64)
        fallback_nodes = graph.add_node("Where", is_sentinel, sentinel_nodes, fallback_nodes)
    return is_valid, fallback_nodes


def _clip_values(graph: GraphBuilder, values: str, lower_bounds: Any, upper_bounds: Any) -> str:
    return graph.add_node("Min", graph.add_node("Max", values, lower_bounds), upper_bounds)


def _clip_and_take_logarithms(
    graph: GraphBuilder, values: str, axes: list[Axis], transforms: list[NumericTransform]
) -> str:
    clip_bounds = [
        UNBOUNDED_RANGE if axis.cycle else transform.clip_bounds
        for axis, transform in zip(axes, transforms, strict=True)
    ]
    lower_bounds, upper_bounds = np.array(clip_bounds, float).T
    if lower_bounds.max() > -MAX_FLOAT or upper_bounds.min() < MAX_FLOAT:
        values = _clip_values(graph, values, lower_bounds, upper_bounds)
    uses_log = [transform.uses_log for transform in transforms]
    if any(uses_log):
        values = graph.add_node("Where", uses_log, graph.add_node("Log", values), values)
    return values


def _apply_cycles(graph: GraphBuilder, coordinates: str, axes: list[Axis]) -> str:
    """Reduce each cyclic coordinate modulo its period, and take the sine on a `SinusoidAxis`."""
    periods = np.array([get_cycle_period(axis) for axis in axes], float)
    if periods.any():
        # x - floor(x / period) * period. An axis without a cycle has period 0, so x is unchanged.
        divisors = np.where(periods == 0, 1.0, periods)
        period_counts = graph.add_node("Floor", graph.add_node("Div", coordinates, divisors))
        cycle_starts = graph.add_node("Mul", period_counts, periods)
        coordinates = graph.add_node("Sub", coordinates, cycle_starts)

    is_sinusoid = [isinstance(axis, SinusoidAxis) for axis in axes]
    if any(is_sinusoid):
        frequencies = np.divide(2 * np.pi, periods, out=np.zeros(len(axes)), where=is_sinusoid)
        phases = [axis.phase if isinstance(axis, SinusoidAxis) else 0.0 for axis in axes]
        angles = graph.add_node("Add", graph.add_node("Mul", coordinates, frequencies), phases)
        sines = graph.add_node("Sin", angles)
        coordinates = graph.add_node("Where", is_sinusoid, sines, coordinates)
    return coordinates


def _clip_to_outer_knots(graph: GraphBuilder, coordinates: str, axes: list[Axis]) -> str:
    """Make each spline constant beyond its outer knots. A linear axis is extrapolated."""
    if all(axis.is_linear for axis in axes):
        return coordinates
    lower_bounds = [-MAX_FLOAT if axis.is_linear else axis.knots[0] for axis in axes]
    upper_bounds = [MAX_FLOAT if axis.is_linear else axis.knots[-1] for axis in axes]
    return _clip_values(graph, coordinates, lower_bounds, upper_bounds)


def _search_knots(graph: GraphBuilder, coordinates: str, axes: list[Axis]) -> tuple[str, str]:
    """Find the last knot that is at most each coordinate, by a binary search on all axes at once.

    Returns:
        The index of that knot, and the coordinate's fraction of the way to the next knot.
    """
    # A linear axis has one segment, so its first knot is the only candidate.
    candidate_counts = [1 if axis.is_linear else len(axis.knots) for axis in axes]
    search_depth = (max(candidate_counts) - 1).bit_length()
    padded_length = 2**search_depth
    knots = np.full((len(axes), padded_length), np.inf)
    inverse_widths = np.zeros((len(axes), padded_length))
    for axis_index, (axis, candidate_count) in enumerate(zip(axes, candidate_counts, strict=True)):
        knots[axis_index, :candidate_count] = axis.knots[:candidate_count]
        inverse_widths[axis_index, : len(axis.knots) - 1] = 1 / np.diff(axis.knots)

    if search_depth == 0:
        node_indices = graph.add_constant(np.zeros(len(axes), np.int64))
        segment_starts = graph.add_constant(knots[:, 0])
        segment_scales = graph.add_constant(inverse_widths[:, 0])
    else:
        axis_offsets = np.arange(len(axes), dtype=np.int64) * padded_length
        flat_indices = graph.add_constant(axis_offsets)
        flat_knots = graph.add_constant(knots.ravel())
        for bit in reversed(range(search_depth)):
            probe_indices = graph.add_node("Add", flat_indices, np.int64(2**bit))
            probe_knots = graph.add_node("Gather", flat_knots, probe_indices)
            is_below_probe = graph.add_node("Less", coordinates, probe_knots)
            flat_indices = graph.add_node("Where", is_below_probe, flat_indices, probe_indices)
        node_indices = graph.add_node("Sub", flat_indices, axis_offsets)
        segment_starts = graph.add_node("Gather", flat_knots, flat_indices)
        segment_scales = graph.add_node("Gather", inverse_widths.ravel(), flat_indices)
    distances = graph.add_node("Sub", coordinates, segment_starts)
    return node_indices, graph.add_node("Mul", distances, segment_scales)
