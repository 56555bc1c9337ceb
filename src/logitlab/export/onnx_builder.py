"""Accumulate the nodes and constants of an ONNX graph. A tensor is referred to by its name."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class GraphBuilder:
    """Names tensors _0, _1 and so on, skipping any name that one of `input_names` has."""

    def __init__(self, input_names: Collection[str]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        candidate_names = (f"_{index}" for index in itertools.count())
        self._unused_names = (name for name in candidate_names if name not in input_names)

    def add_node(
        self, op_type: str, *operands: Any, output_name: str | None = None, **attributes: Any
    ) -> str:
        """Add a node with one output, and return the name of that output.

        An operand that is a string names a tensor. Any other operand is added as a constant.
        """
        input_names = [
            operand if isinstance(operand, str) else self.add_constant(operand)
            for operand in operands
        ]
        output_name = output_name or next(self._unused_names)
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def add_constant(self, values: Any) -> str:
        name = next(self._unused_names)
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def concatenate_columns(self, tensors: list[str]) -> str:
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=1)

    def select_columns(self, tensor: str, column_indices: list[int], column_count: int) -> str:
        """Gather `column_indices` of `tensor`, unless they are all its `column_count` in order."""
        if column_indices == list(range(column_count)):
            return tensor
        return self.add_node("Gather", tensor, np.array(column_indices, np.int64), axis=1)
