"""Generate SQL that evaluates an effect table by linear interpolation.

A table with one axis is usually inlined as a CASE expression. Any other is flattened to a lookup
table in the order `(node, node, output)`, which each row indexes by its nodes on the axes.
"""

import textwrap
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from sqlglot import exp

from logitlab.export.expressions import (
    CaseBranch,
    SqlExpression,
    add_offset,
    build_call,
    build_case,
    build_difference,
    build_modulo,
    build_product,
    build_sum,
    format_double,
    make_double,
    make_integer,
)
from logitlab.export.formula import EffectTable, NumericTransform, SinusoidAxis, get_cycle_period
from logitlab.export.sql_inputs import SqlInputBuilder
from logitlab.runtime.grids import Axis

# With more levels than this, a row's level is searched once instead of once per class.
MAX_INLINE_LEVEL_COUNT = 64
_FIELD_WIDTH = 25  # characters per value in a string lookup table: any double, and a space
_ARRAY_LINE_WIDTH = 96  # the width at which an array literal is wrapped

type LiteralFactory = Callable[[float], SqlExpression]


class SqlEffectBuilder(SqlInputBuilder):
    """Defines the columns that locate each row on the axes, and evaluates the effect tables."""

    def build_contribution(self, table: EffectTable, output_index: int) -> SqlExpression:
        """Build the contribution of `table` to the logit `output_index`."""
        axis = table.axes[0]
        has_few_levels = len(axis.level_codes) <= MAX_INLINE_LEVEL_COUNT
        has_one_output = len(table.node_values) == 1
        if len(table.axes) == 1 and (has_few_levels or has_one_output):
            node_values = table.node_values[output_index]
            return self._interpolate_inline(axis, node_values, np.diff(node_values))
        return self._interpolate_lookups(table, output_index, _list_axis_strides(table))

    def _build_transform(self, axis: Axis) -> NumericTransform:
        return NumericTransform.from_feature(self.formula.features_by_name[axis.column])

    def _define_coordinate(self, axis: Axis) -> SqlExpression:
        """Define each row's coordinate on a continuous `axis`, or NULL if it has none."""
        phase = axis.phase if isinstance(axis, SinusoidAxis) else None
        return self.define_column(
            "amounts",
            (axis.column, axis.cycle, phase),
            f"{axis.column} {axis.cycle or 'value'}",
            lambda: self._build_coordinate(axis),
        )

    def _build_coordinate(self, axis: Axis) -> SqlExpression:
        transform = self._build_transform(axis)
        value = self.read_feature(axis.column)
        if axis.cycle:
            coordinate = _build_cyclic_coordinate(value, axis)
        else:
            coordinate = _build_trend_coordinate(value, transform)
        valid_min, valid_max = map(make_double, transform.valid_range)
        # BETWEEN also rejects NaN and infinity.
        is_valid: SqlExpression = value.between(valid_min, valid_max)
        if transform.sentinel_indices:
            is_sentinel = value.isin(*map(make_double, transform.sentinel_indices))
            is_valid = is_valid.and_(is_sentinel.not_())
        return build_case([(is_valid, coordinate)], exp.null())

    def _interpolate_inline(
        self,
        axis: Axis,
        node_values: np.ndarray,
        increments: np.ndarray,
        make_literal: LiteralFactory = make_double,
    ) -> SqlExpression:
        """Build `node_values[i] + fraction * increments[i]`, where i is the row's node on `axis`.

        Args:
            axis: A continuous or categorical axis.
            node_values: Shape `(node_count,)`.
            increments: The change over the segment that starts at each knot.
            make_literal: Converts one of `node_values` to a literal.
        """
        if not axis.knots:
            return self._build_level_case(axis, node_values, make_literal)
        coordinate = self._define_coordinate(axis)
        knots = axis.knots

        def build_segment(index: int) -> SqlExpression:
            slope = increments[index] / (knots[index + 1] - knots[index])
            if slope == 0:
                return make_literal(node_values[index])
            change = build_product(make_double(slope), add_offset(coordinate.copy(), -knots[index]))
            if node_values[index] == 0:
                return change
            return build_sum(make_literal(node_values[index]), change)

        branches: list[CaseBranch] = []
        for sentinel, sentinel_index in self._build_transform(axis).sentinel_indices.items():
            if sentinel_index < axis.sentinel_count:
                is_sentinel = self.read_feature(axis.column).eq(make_double(sentinel))
                sentinel_result = make_literal(node_values[len(knots) + sentinel_index])
                branches.append((is_sentinel, sentinel_result))
        missing_result = make_literal(node_values[-1])
        if axis.is_linear and not branches and increments[0] != 0:
            return build_call("COALESCE", build_segment(0), missing_result)
        branches.append((coordinate.is_(exp.null()), missing_result))
        if axis.is_linear:
            return build_case(branches, build_segment(0))

        # A spline is constant beyond its outer knots.
        branches.append((coordinate < make_double(knots[0]), make_literal(node_values[0])))
        for index, end_knot in enumerate(knots[1:]):
            branches.append((coordinate < make_double(end_knot), build_segment(index)))
        return build_case(branches, make_literal(node_values[len(knots) - 1]))

    def _build_level_case(
        self, axis: Axis, node_values: np.ndarray, make_literal: LiteralFactory
    ) -> SqlExpression:
        """Build a CASE from level name to node value, whose default is that of all other levels."""
        levels = self.formula.features_by_name[axis.column].levels
        level_codes = self.formula.list_level_codes(axis.column)
        node_indices = axis.locate_rows(np.array(level_codes, int)).node_indices
        default_value = node_values[-1]
        branches = [
            (self.quote_string(levels[code]), make_literal(node_values[node_index]))
            for code, node_index in zip(level_codes, node_indices, strict=True)
            if node_values[node_index] != default_value
        ]
        level_name = self.read_feature(axis.column)
        return build_case(branches, make_literal(default_value), operand=level_name)

    def _define_node_index(self, axis: Axis) -> SqlExpression:
        """Define the index of each row's node on `axis`."""

        def build_node_index() -> SqlExpression:
            node_indices = np.arange(axis.node_count)
            increments = np.zeros(axis.node_count)
            return self._interpolate_inline(axis, node_indices, increments, make_integer)

        return self.define_column("places", (axis, "node"), f"{axis.column} node", build_node_index)

    def _define_fraction(self, axis: Axis) -> SqlExpression:
        """Define each row's relative distance from its node on `axis` to the next node."""
        return self.define_column(
            "places",
            (axis, "fraction"),
            f"{axis.column} fraction",
            lambda: self._interpolate_inline(
                axis, np.zeros(axis.node_count), np.ones(axis.node_count)
            ),
        )

    def _interpolate_lookups(
        self, table: EffectTable, offset: int, axis_strides: Sequence[tuple[Axis, int]]
    ) -> SqlExpression:
        """Interpolate `table` recursively, along each `(axis, stride)` of `axis_strides`.

        Along a continuous axis, the result is (1 - f) * v(offset) + f * v(offset + stride), where
        f is the row's fraction and v is the interpolation along the remaining axes.
        """
        if not axis_strides:
            return self._build_lookup(table, offset)
        (axis, stride), *remaining_strides = axis_strides
        if not axis.knots:
            return self._interpolate_lookups(table, offset, remaining_strides)
        lower_weight = build_difference(make_integer(1), self._define_fraction(axis))
        lower_value = self._interpolate_lookups(table, offset, remaining_strides)
        upper_weight = self._define_fraction(axis)
        upper_value = self._interpolate_lookups(table, offset + stride, remaining_strides)
        return build_sum(
            build_product(lower_weight, lower_value), build_product(upper_weight, upper_value)
        )

    def _build_lookup(self, table: EffectTable, offset: int) -> SqlExpression:
        """Build the element of the flattened `table` at the row's base index plus `offset`."""
        description = f"{table.display_name} heights"
        if not self.dialect.supports_arrays:
            window = self.define_column(
                "grids", id(table), description, lambda: self._build_string_window(table)
            )
            start = make_integer(offset * _FIELD_WIDTH + 1)
            field = exp.Substring(this=window, start=start, length=make_integer(_FIELD_WIDTH))
            return exp.cast(field, "double")

        array = self.define_column("grids", id(table), description, lambda: _build_array(table))
        base_index = self.define_column(
            "grids",
            table.axes,
            f"{table.display_name} corner",
            lambda: self._build_base_index(table),
        )
        one_based_index = build_sum(base_index, make_integer(offset + 1))
        return exp.Bracket(this=array, expressions=[one_based_index], offset=1)

    def _build_base_index(self, table: EffectTable) -> SqlExpression:
        """Build the index in the flattened `table` of the first output at the row's nodes."""
        axis_offsets = [
            build_product(self._define_node_index(axis), make_integer(stride))
            for axis, stride in _list_axis_strides(table)
        ]
        return reduce(build_sum, axis_offsets)

    def _build_string_window(self, table: EffectTable) -> SqlExpression:
        """Encode `table` as fixed-width fields, and select only those that the row can access.

        Each later step copies this column, so it must be short.
        """
        fields = "".join(f"{value!r:>{_FIELD_WIDTH}}" for value in _flatten_node_values(table))
        byte_offset = build_product(self._build_base_index(table), make_integer(_FIELD_WIDTH))
        return exp.Substring(
            this=exp.cast(exp.Literal.string(fields), "binary"),
            start=build_sum(byte_offset, make_integer(1)),
            length=make_integer(_compute_window_length(table) * _FIELD_WIDTH),
        )


def _build_cyclic_coordinate(days: SqlExpression, axis: Axis) -> SqlExpression:
    period = get_cycle_period(axis)
    days_in_cycle = build_modulo(days.copy(), period)
    if not isinstance(axis, SinusoidAxis):
        return days_in_cycle
    angle = build_product(make_double(2 * np.pi / period), days_in_cycle)
    return build_call("SIN", add_offset(angle, axis.phase))


def _build_trend_coordinate(value: SqlExpression, transform: NumericTransform) -> SqlExpression:
    clip_min, clip_max = transform.clip_bounds
    valid_min, valid_max = transform.valid_range
    branches: list[CaseBranch] = []
    if clip_min > valid_min:
        branches.append((value < make_double(clip_min), make_double(clip_min)))
    if clip_max < valid_max:
        branches.append((value > make_double(clip_max), make_double(clip_max)))
    clipped_value = build_case(branches, value.copy())
    return exp.Ln(this=clipped_value) if transform.uses_log else clipped_value


def _list_axis_strides(table: EffectTable) -> list[tuple[Axis, int]]:
    """Return each axis with the distance between its consecutive nodes in the flattened `table`."""
    output_count = len(table.node_values)
    if len(table.axes) == 1:
        return [(table.axes[0], output_count)]
    outer_axis, inner_axis = table.axes
    return [(outer_axis, inner_axis.node_count * output_count), (inner_axis, output_count)]


def _compute_window_length(table: EffectTable) -> int:
    """Count the consecutive elements, from a row's base index, that its lookups can access."""
    return len(table.node_values) + sum(stride for _, stride in _list_axis_strides(table))


def _flatten_node_values(table: EffectTable) -> list[float]:
    """Flatten `table` in the order `(node, node, output)`, and pad it with zeros.

    A row at the last node of an axis also reads the elements beyond it, with a weight of 0.
    """
    values: list[float] = np.moveaxis(table.node_values, 0, -1).ravel().tolist()
    return values + [0.0] * _compute_window_length(table)


def _build_array(table: EffectTable) -> SqlExpression:
    elements = ", ".join(map(format_double, _flatten_node_values(table)))
    lines = textwrap.wrap(elements, _ARRAY_LINE_WIDTH, break_on_hyphens=False)
    return exp.cast(exp.Array(expressions=[exp.Var(this="\n".join(lines))]), "array<double>")
