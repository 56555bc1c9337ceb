"""Generate an ONNX model from a formula.

A runtime's overhead per node exceeds the cost of one row's arithmetic. Each operation is therefore
one node for all axes together, on tensors of shape `(row_count, axis_count)`, and the number of
nodes barely grows with the size of the model.

At a row's nodes in an effect table with values v, and with fractions f and g along its two axes,
bilinear interpolation is

    v + f dv/df + g dv/dg + f g d2v/dfdg

where the derivatives are forward differences between nodes. A categorical axis has no fraction.
The graph looks up each of these interpolation terms, for all effect tables, in one lookup table.
"""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from logitlab.errors import UserError
from logitlab.export.formula import EffectTable, Formula
from logitlab.export.onnx_builder import GraphBuilder
from logitlab.export.onnx_inputs import locate_on_categorical_axis, locate_on_continuous_axes
from logitlab.runtime.feature import Feature
from logitlab.runtime.grids import Axis
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC, TIME
from logitlab.runtime.model import Model

# These versions are no newer than the graph needs.
OPSET_VERSIONS = {"": 18, "ai.onnx.ml": 2}
IR_VERSION = 8
# RegexFullMatch, which parses lists and integer levels, needs newer ones.
REGEX_OPSET_VERSIONS = OPSET_VERSIONS | {"": 20}
REGEX_IR_VERSION = 9

PREDICTION_OUTPUT = "prediction"
PROBABILITIES_OUTPUT = "probabilities"
ONNX_INPUT_DESCRIPTIONS = {
    NUMERIC: "double, or NaN",
    CATEGORICAL: "string, or the empty string",
    DATE: "double seconds since 1970 in UTC, or NaN",
    TIME: "double seconds since midnight, or NaN",
}


class _InterpolationTerm(NamedTuple):
    """One summand of the interpolation of an effect table. Axes are indices into all the axes.

    Attributes:
        values: Shape `(entry_count, output_count)`. A row's entry is its node on `outer_axis`
            times `outer_stride`, plus its node on `inner_axis`.
        outer_stride: 0 if the effect table has one axis, which is then both outer and inner.
        fraction_axes: For each of two factors of the entry, the axis whose fraction it is. The
            number of continuous axes denotes a factor of 1.
    """

    values: np.ndarray
    outer_axis: int
    inner_axis: int
    outer_stride: int
    fraction_axes: tuple[int, int]


def serialize_onnx_model(formula: Formula) -> bytes:
    """Return the content of the ONNX file."""
    model = formula.model
    graph = _build_graph(formula)
    has_regex = any(node.op_type == "RegexFullMatch" for node in graph.node)
    opset_versions = REGEX_OPSET_VERSIONS if has_regex else OPSET_VERSIONS
    onnx_model = helper.make_model(
        graph,
        opset_imports=list(itertools.starmap(helper.make_opsetid, opset_versions.items())),
        ir_version=REGEX_IR_VERSION if has_regex else IR_VERSION,
        producer_name="logitlab",
        doc_string="\n".join(formula.format_header_lines(ONNX_INPUT_DESCRIPTIONS)),
    )
    helper.set_model_props(onnx_model, {"classes": json.dumps(model.classes, ensure_ascii=False)})
    onnx.checker.check_model(onnx_model)
    return onnx_model.SerializeToString()


def _build_graph(formula: Formula) -> onnx.GraphProto:
    model = formula.model
    input_names = {feature.name for feature in model.input_features}
    colliding_names = input_names & {PREDICTION_OUTPUT, PROBABILITIES_OUTPUT}
    if colliding_names:
        raise UserError(
            f"ONNX has an output named {min(colliding_names)!r}. Rename that column and retrain."
        )
    classes = np.array(model.classes)
    if classes.dtype.kind == "U":
        classes = classes.astype(object)

    graph = GraphBuilder(input_names)
    logits = _build_logits(graph, formula)
    _add_outputs(graph, model, logits, classes)

    inputs = [_declare_input(feature) for feature in model.input_features]
    class_type = helper.np_dtype_to_tensor_dtype(classes.dtype)
    outputs = [
        helper.make_tensor_value_info(PREDICTION_OUTPUT, class_type, ["rows"]),
        helper.make_tensor_value_info(
            PROBABILITIES_OUTPUT, TensorProto.DOUBLE, ["rows", len(classes)]
        ),
    ]
    return helper.make_graph(graph.nodes, "logitlab", inputs, outputs, graph.constants)


def _declare_input(feature: Feature) -> onnx.ValueInfoProto:
    element_type = TensorProto.DOUBLE if feature.is_continuous else TensorProto.STRING
    return helper.make_tensor_value_info(feature.name, element_type, ["rows", 1])


def _build_logits(graph: GraphBuilder, formula: Formula) -> str:
    """Return the logits, of shape `(row_count, output_count)`."""
    continuous_axes = [axis for axis in formula.axes if axis.knots]
    categorical_axes = [axis for axis in formula.axes if not axis.knots]
    axis_indices = {axis: index for index, axis in enumerate(continuous_axes + categorical_axes)}

    node_tensors = []
    fractions = None
    if continuous_axes:
        continuous_nodes, fractions = locate_on_continuous_axes(graph, formula, continuous_axes)
        node_tensors.append(continuous_nodes)
    node_tensors += [locate_on_categorical_axis(graph, formula, axis) for axis in categorical_axes]
    node_indices = graph.concatenate_columns(node_tensors)

    terms: list[_InterpolationTerm] = []
    for table in formula.effect_tables:
        terms += _iter_interpolation_terms(table, axis_indices, len(continuous_axes))
    term_values = _look_up_term_values(graph, terms, node_indices, len(axis_indices))
    if fractions is None:
        total = graph.add_node("ReduceSum", term_values, np.array([1]), keepdims=0)
    else:
        term_weights = _build_term_weights(graph, terms, fractions, len(continuous_axes))
        total = graph.add_node("Flatten", graph.add_node("MatMul", term_weights, term_values))
    return graph.add_node("Add", total, formula.model.intercept)


def _iter_interpolation_terms(
    table: EffectTable, axis_indices: dict[Axis, int], continuous_axis_count: int
) -> Iterator[_InterpolationTerm]:
    """Yield one term for each subset of the continuous axes of `table`."""
    outer_axis = axis_indices[table.axes[0]]
    inner_axis = axis_indices[table.axes[-1]]
    outer_stride = table.axes[-1].node_count if len(table.axes) == 2 else 0
    choices_by_axis = [(False, True) if axis.knots else (False,) for axis in table.axes]
    for is_differenced in itertools.product(*choices_by_axis):
        values = table.node_values
        fraction_axes = [continuous_axis_count, continuous_axis_count]
        for dimension, axis in enumerate(table.axes):
            if is_differenced[dimension]:
                values = np.diff(values, axis=dimension + 1, append=0)
                fraction_axes[dimension] = axis_indices[axis]
        yield _InterpolationTerm(
            values=values.reshape(len(values), -1).T,
            outer_axis=outer_axis,
            inner_axis=inner_axis,
            outer_stride=outer_stride,
            fraction_axes=(fraction_axes[0], fraction_axes[1]),
        )


def _look_up_term_values(
    graph: GraphBuilder, terms: list[_InterpolationTerm], node_indices: str, axis_count: int
) -> str:
    """Return each row's entry of each term, of shape `(row_count, term_count, output_count)`."""
    entry_counts = [len(term.values) for term in terms]
    term_offsets = np.cumsum([0, *entry_counts[:-1]], dtype=np.int64)
    inner_axes = [term.inner_axis for term in terms]
    inner_nodes = graph.select_columns(node_indices, inner_axes, axis_count)
    entry_indices = graph.add_node("Add", inner_nodes, term_offsets)

    outer_strides = np.array([term.outer_stride for term in terms], np.int64)
    if outer_strides.any():
        outer_axes = [term.outer_axis for term in terms]
        outer_nodes = graph.select_columns(node_indices, outer_axes, axis_count)
        outer_offsets = graph.add_node("Mul", outer_nodes, outer_strides)
        entry_indices = graph.add_node("Add", entry_indices, outer_offsets)
    lookup_table = np.concatenate([term.values for term in terms])
    return graph.add_node("Gather", lookup_table, entry_indices)


def _build_term_weights(
    graph: GraphBuilder, terms: list[_InterpolationTerm], fractions: str, continuous_axis_count: int
) -> str:
    """Return the product of each term's fractions, of shape `(row_count, 1, term_count)`."""
    # Append a column of ones, at the index `continuous_axis_count`.
    padded_fractions = graph.add_node("Pad", fractions, np.array([0, 0, 0, 1]), 1.0)
    factors = []
    for column_indices in np.array([term.fraction_axes for term in terms], np.int64).T:
        if column_indices.min() < continuous_axis_count:  # otherwise this factor is always 1
            factors.append(graph.add_node("Gather", padded_fractions, column_indices[None], axis=1))
    return factors[0] if len(factors) == 1 else graph.add_node("Mul", *factors)


def _add_outputs(graph: GraphBuilder, model: Model, logits: str, classes: np.ndarray) -> None:
    """Add the probabilities, and the prediction as an element of `classes`."""
    if model.link == "sigmoid":
        scores = graph.add_node("Pad", logits, np.array([0, 1, 0, 0]))  # the first class's is 0
    elif model.link == "one-vs-rest":
        scores = _build_log_sigmoid(graph, logits)
    else:
        scores = logits
    probabilities = graph.add_node("Softmax", scores, axis=1, output_name=PROBABILITIES_OUTPUT)

    if len(classes) == 2:
        positive_index = np.int64(model.positive_index)
        positive_probabilities = graph.add_node("Gather", probabilities, positive_index, axis=1)
        is_positive = graph.add_node("Greater", positive_probabilities, model.threshold)
        class_indices = graph.add_node("Cast", is_positive, to=TensorProto.INT64)
        classes = classes[[1 - model.positive_index, model.positive_index]]
    else:
        class_indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    graph.add_node("Gather", classes, class_indices, output_name=PREDICTION_OUTPUT)


def _build_log_sigmoid(graph: GraphBuilder, logits: str) -> str:
    """Build the stable form log sigmoid(z) = min(z, 0) - log(1 + exp(-|z|))."""
    negative_magnitudes = graph.add_node("Neg", graph.add_node("Abs", logits))
    exponentials = graph.add_node("Exp", negative_magnitudes)
    log_terms = graph.add_node("Log", graph.add_node("Add", exponentials, 1.0))
    return graph.add_node("Sub", graph.add_node("Min", logits, 0.0), log_terms)
