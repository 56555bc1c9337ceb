"""The intermediate representation from which both SQL and ONNX are generated.

    logits = intercept + the sum of the effect tables

An effect table has values at the nodes of one or two axes, and is interpolated linearly between
knots, like the runtime's `Grid`. Linear terms, splines and categories are converted to effect
tables too. Their node values come from evaluating the model's own effects, so the exports do not
depend on how those are computed.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.data.outliers import MAX_FLOAT
from logitlab.errors import UserError, format_list
from logitlab.metadata import InputFormat, load_input_formats
from logitlab.runtime.dates import CYCLE_PERIODS
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import (
    Feature,
    NumericEncoding,
    compute_indicators,
    list_float_variants,
)
from logitlab.runtime.grids import Axis, Grid
from logitlab.runtime.kinds import NUMERIC, ColumnKind
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import MISSING_MARKERS, PLAIN_NUMBER_REGEX, to_clean_string
from logitlab.runtime.numbers import DURATION_UNIT, MAX_EXACT_DIGIT_COUNT, MINUTE_SECOND_UNIT

SINE_PHASE = 0.0
COSINE_PHASE = np.pi / 2
UNBOUNDED_RANGE = (-MAX_FLOAT, MAX_FLOAT)
_MAX_HEADER_LEVEL_COUNT = 8  # the most levels of one column that the header lists

# The text of nulls, booleans and 0/1 flags in a typed database column.
_TYPED_VALUE_SPELLINGS = ("", "true", "false", "1", "0", "1.0", "0.0")
_MISSING_SPELLINGS = sorted({"NaN", "NaT", *MISSING_MARKERS, *map(str.upper, MISSING_MARKERS)})
# A database may import each synonym as a boolean, whose text is then the key.
_BOOLEAN_SYNONYMS = {"true": ("yes", "y", "t"), "false": ("no", "n", "f")}
_TIME_OF_DAY_REGEX = "([0-9]{1,2}:[0-9]{2})(:[0-9]{2})?"


@dataclass(frozen=True)
class SinusoidAxis(Axis):
    """An axis whose coordinate is sin(2 pi x / period + phase), with the period of `cycle`."""

    phase: float = SINE_PHASE


def get_cycle_period(axis: Axis) -> float:
    """Return the period of the cycle of `axis` in days, or 0 if it has no cycle."""
    return CYCLE_PERIODS[axis.cycle] if axis.cycle else 0


class EffectTable(NamedTuple):
    """One additive contribution to the logits, as a lookup table over one or two axes.

    Attributes:
        node_values: Shape `(output_count, node_count)` or `(output_count, node_count, node_count)`.
    """

    axes: tuple[Axis, ...]
    node_values: np.ndarray

    @property
    def display_name(self) -> str:
        return ":".join(axis.column for axis in self.axes)


class NumericTransform(NamedTuple):
    """The transform from a continuous feature's value to its coordinate on an axis.

    A value has no coordinate if it is outside `valid_range` or is a key of `sentinel_indices`.
    Any other value is clipped to `clip_bounds`, and its logarithm is taken if `uses_log`. An axis
    with a cycle applies neither the clipping nor the logarithm.

    Attributes:
        sentinel_indices: Maps each numeric sentinel value to its index in
            `Feature.sentinel_values`, or to the length of that list if it is treated as missing.
    """

    sentinel_indices: dict[float, int]
    valid_range: tuple[float, float]
    clip_bounds: tuple[float, float]
    uses_log: bool

    @classmethod
    def from_feature(cls, feature: Feature) -> NumericTransform:
        clip_min, clip_max = feature.clip_bounds or UNBOUNDED_RANGE
        valid_range: tuple[float, float]
        if not feature.kind.has_trend:
            valid_range = (0, 1)  # a time of day, as a fraction of the day
        elif feature.clip_bounds and feature.outlier_limits:
            outlier_min, outlier_max = feature.outlier_limits
            valid_range = (min(outlier_min, clip_min), max(outlier_max, clip_max))
        else:
            valid_range = UNBOUNDED_RANGE

        missing_index = len(feature.sentinel_values)
        sentinel_indices = {}
        for index, sentinel in enumerate([*feature.sentinel_values, *feature.missing_sentinels]):
            if not isinstance(sentinel, str):
                for variant in list_float_variants(sentinel):
                    sentinel_indices[variant] = min(index, missing_index)
        return cls(sentinel_indices, valid_range, (clip_min, clip_max), feature.uses_log)


@dataclass(frozen=True)
class Formula:
    """A model as a sum of effect tables, with the information that parsing its inputs needs.

    Attributes:
        features_by_name: The input features and the derived features.
        effect_tables: The tables that have a nonzero value, or the first table if none has.
        input_formats: The format of each input feature.
    """

    model_name: str
    model: Model
    features_by_name: dict[str, Feature]
    effect_tables: list[EffectTable]
    input_formats: dict[str, InputFormat]

    @classmethod
    def from_model(cls, model: Model, model_name: str, is_typed: bool = False) -> Formula:
        """Convert `model`, or raise UserError if SQL and ONNX cannot reproduce its predictions.

        If `is_typed`, the export receives numbers and dates in their native types, regardless of
        their format in the training table.
        """
        training_formats = load_input_formats(model)
        model = model.minimal_model
        input_formats = {}
        for feature in model.input_features:
            if is_typed and feature.is_continuous:
                input_formats[feature.name] = InputFormat()
            else:
                input_formats[feature.name] = training_formats.get(feature.name, InputFormat())
        _check_features_are_exportable(model)
        _check_inputs_are_parsable(model, input_formats)

        tables = list(_iter_effect_tables(model))
        nonzero_tables = [table for table in tables if table.node_values.any()]
        features = {feature.name: feature for feature in (*model.input_features, *model.features)}
        return cls(model_name, model, features, nonzero_tables or tables[:1], input_formats)

    @cached_property
    def effects_by_name(self) -> dict[str, Effect]:
        return {effect.feature.name: effect for effect in self.model.effects}

    @property
    def axes(self) -> list[Axis]:
        """The distinct axes of `effect_tables`, in order of first use."""
        return list(dict.fromkeys(axis for table in self.effect_tables for axis in table.axes))

    def list_level_codes(self, column: str) -> list[int]:
        """Return the level codes of `column`, most frequent first, to shorten a linear search."""
        effect = self.effects_by_name[column]
        level_frequencies = effect.term_means[: len(effect.feature.levels)]
        return np.argsort(-level_frequencies, kind="stable").tolist()

    def map_spellings(self, column: str) -> dict[str, int]:
        """Map each known spelling of the categorical `column` to its level code.

        The spellings are those of the training table, and the text that a database gives for them
        if it infers a boolean, numeric or time type for the column.
        """
        feature = self.features_by_name[column]
        numbers = [float(level) for level in _list_numeric_levels(feature)]
        candidates = [
            *feature.levels,
            *self.input_formats[column].spellings,
            *_TYPED_VALUE_SPELLINGS,
        ]
        if numbers:
            # If training parsed the column as numbers, it stored no spellings of missing values.
            candidates += _MISSING_SPELLINGS
            candidates += map(to_clean_string, numbers)
            candidates += map(str, numbers)
        candidates = list(dict.fromkeys(candidates))
        codes_by_spelling = _map_to_level_codes(feature, candidates, candidates)
        for spelling, code in _iter_inferred_type_spellings(feature):
            codes_by_spelling.setdefault(spelling, code)
        return codes_by_spelling

    def map_numbers(self, column: str) -> dict[float, int]:
        """Map each numeric level's value to its code, for inputs with a new spelling like 2.00."""
        feature = self.features_by_name[column]
        numbers = [
            float(level)
            for level in _list_numeric_levels(feature)
            if sum(map(str.isdigit, level)) <= MAX_EXACT_DIGIT_COUNT
        ]
        numbers = [number for number in dict.fromkeys(numbers) if np.isfinite(number)]
        # The exponent makes these texts differ from every level, so they are matched by value.
        texts = [f"{Decimal(repr(number)):f}e0" for number in numbers]
        return _map_to_level_codes(feature, numbers, texts)

    def list_option_spellings(self, feature: Feature) -> list[str]:
        """Return the spellings of the list option that the derived `feature` indicates."""
        column, separator, option = feature.list_option
        spellings = pd.Series([option, *self.input_formats[column].spellings], dtype=object)
        is_match = compute_indicators(spellings, separator, [option])[0] > 0
        return list(spellings[is_match])

    def format_header_lines(self, type_descriptions: dict[ColumnKind, str]) -> list[str]:
        """Describe the decision rule and the input columns, for the header of an exported file.

        Args:
            type_descriptions: The input type that the export expects for each column kind.
        """
        model = self.model
        lines = [
            f"The logitlab model {_quote_name(self.model_name)} predicts "
            f"{_quote_name(model.target)}: {_describe_decision_rule(model)}.",
            "It takes the columns below. A category must be spelled as in the training table.",
            "Any other spelling is treated as an unseen level.",
            "",
        ]
        for feature in model.input_features:
            description = self._describe_input(feature, type_descriptions)
            lines.append(f"  {_quote_name(feature.name)}: {description}")
        return lines

    def _describe_input(self, feature: Feature, type_descriptions: dict[ColumnKind, str]) -> str:
        if feature.kind.has_options:
            description = f"text with options separated by {json.dumps(feature.separator)}"
        elif self.input_formats[feature.name].has_numeric_dates:
            description = f"{type_descriptions[NUMERIC]}: {_describe_numeric_dates(feature)}"
        else:
            description = type_descriptions[feature.kind]

        if feature.unit in (DURATION_UNIT, MINUTE_SECOND_UNIT):
            description += ", in seconds"
        elif feature.unit:
            description += f", in {feature.unit}"
        quoted_levels = [_quote_name(level) for level in feature.levels if level]
        if quoted_levels:
            description += f" ({format_list(quoted_levels, _MAX_HEADER_LEVEL_COUNT)})"
        return description


def _list_numeric_levels(feature: Feature) -> list[str]:
    return [level for level in feature.levels if re.fullmatch(PLAIN_NUMBER_REGEX, level)]


def _map_to_level_codes[K](feature: Feature, keys: list[K], texts: list[str]) -> dict[K, int]:
    """Map each of `keys` to the level code of the corresponding text, if that matches a level."""
    codes = feature.encode_levels(pd.Series(texts, dtype=object)).tolist()
    return {key: code for key, code in zip(keys, codes, strict=True) if code < len(feature.levels)}


def _iter_inferred_type_spellings(feature: Feature) -> Iterator[tuple[str, int]]:
    """Yield `(spelling, level code)` for each level that a database may type as time or boolean."""
    is_binary = len([level for level in feature.levels if level]) <= 2
    for code, level in enumerate(feature.levels):
        if time_match := re.fullmatch(_TIME_OF_DAY_REGEX, level):
            hours_and_minutes, seconds = time_match.groups(default=":00")
            yield hours_and_minutes.zfill(len("HH:MM")) + seconds, code
        for boolean_spelling, synonyms in _BOOLEAN_SYNONYMS.items():
            if is_binary and level.lower() in synonyms:
                yield boolean_spelling, code


def _quote_name(name: object) -> str:
    """Return `name` as a JSON string, which contains no line break."""
    return json.dumps(to_clean_string(name), ensure_ascii=False)


def _describe_decision_rule(model: Model) -> str:
    if len(model.classes) != 2:
        return "the most probable class"
    positive_class = _quote_name(model.classes[model.positive_index])
    negative_class = _quote_name(model.classes[1 - model.positive_index])
    return (
        f"{positive_class} where its probability is above {model.threshold:g}, "
        f"else {negative_class}"
    )


def _describe_numeric_dates(feature: Feature) -> str:
    if feature.epoch_scale:
        return f"a Unix time in units of 1/{feature.epoch_scale:.0f} second"
    return "a date such as 20240213, or a spreadsheet serial date"


def _check_features_are_exportable(model: Model) -> None:
    """Raise UserError if `model` has a text feature or a sentinel value that is a string."""
    text_columns = [repr(feature.name) for feature in model.features if feature.kind.is_tokenized]
    if text_columns:
        raise UserError(
            f"This model tokenizes the text in {format_list(text_columns)}, which SQL and ONNX "
            "cannot do. Train without text columns (dataset.drop), or export a directory."
        )
    for feature in model.features:
        sentinels = [repr(value) for value in feature.sentinel_values if isinstance(value, str)]
        if sentinels:
            raise UserError(
                f"In {feature.name!r}, the sentinel value {format_list(sentinels)} has its own "
                "effect, but a typed column cannot hold a string. Train with a numeric sentinel "
                "value, or export a directory."
            )


def _check_inputs_are_parsable(model: Model, input_formats: dict[str, InputFormat]) -> None:
    """Raise UserError if an input column has a format that SQL and ONNX cannot parse."""
    for feature in model.input_features:
        has_nul = any("\0" in spelling for spelling in input_formats[feature.name].spellings)
        if feature.separator == "[" or has_nul:
            raise UserError(
                f"Column {feature.name!r} has bracketed lists or NUL characters, which SQL and "
                "ONNX cannot parse. Train without it (dataset.drop), or export a directory."
            )
    unparsable_columns = [
        f"{name!r} (line {input_format.unparsed_line_number})"
        for name, input_format in input_formats.items()
        if input_format.unparsed_line_number is not None
    ]
    if unparsable_columns:
        raise UserError(
            f"In the training table, {format_list(unparsable_columns)} needs parsing that SQL and "
            "ONNX cannot do: they read plain numbers and ISO dates. If the export will receive "
            "numbers and dates in their native types, add --typed. Otherwise export a directory."
        )


def _iter_effect_tables(model: Model) -> Iterator[EffectTable]:
    for effect_group in model.effect_groups.values():
        for effect in effect_group:
            if isinstance(effect, Grid):
                yield EffectTable(tuple(effect.axes), effect.node_values)
            elif effect.feature.kind.has_levels:
                yield _build_categorical_table(effect)
            else:
                yield from _iter_continuous_tables(effect)


def _build_categorical_table(effect: Effect) -> EffectTable:
    feature = effect.feature
    axis = Axis(feature.name, level_codes=tuple(range(len(feature.levels))))
    return EffectTable((axis,), effect.compute_logits(np.arange(axis.node_count)))


def _iter_continuous_tables(effect: Effect) -> Iterator[EffectTable]:
    """Yield a table for the trend of `effect`, if any, and for each cycle's sine and cosine."""
    feature = effect.feature
    terms: list[tuple[str | None, float]] = []  # (cycle, phase)
    if feature.kind.has_trend:
        terms.append((None, 0))
    for cycle_name in feature.cycles:
        terms += [(cycle_name, SINE_PHASE), (cycle_name, COSINE_PHASE)]

    term_means = effect.term_means[: len(terms)]
    sentinel_count = len(feature.sentinel_values)
    is_linear = not feature.knots
    for term_index, (cycle, phase) in enumerate(terms):
        mean = float(term_means[term_index])
        # Any two distinct knots determine a linear term.
        knots = (mean, mean + max(1, abs(mean))) if is_linear else tuple(feature.knots)
        axis: Axis
        if cycle:
            axis = SinusoidAxis(feature.name, knots, sentinel_count, cycle, is_linear, phase=phase)
        else:
            axis = Axis(feature.name, knots, sentinel_count, is_linear=is_linear)
        yield EffectTable((axis,), _compute_node_values(effect, axis, term_index, term_means))


def _compute_node_values(
    effect: Effect, axis: Axis, term_index: int, term_means: np.ndarray
) -> np.ndarray:
    """Evaluate one term of `effect` at each node of `axis`, as `(output_count, node_count)`.

    Each node is encoded as one row, in which the other terms equal `term_means` and so add nothing.
    """
    knot_count = len(axis.knots)
    term_values = np.tile(term_means[:, None], axis.node_count)
    term_values[term_index, :knot_count] = axis.knots
    term_values[:, knot_count:] = np.nan
    sentinel_indices = np.full(axis.node_count, -1)
    sentinel_indices[knot_count:-1] = np.arange(axis.sentinel_count)
    encoding = NumericEncoding(
        term_values=term_values,
        sentinel_indices=sentinel_indices,
        is_out_of_bounds=np.zeros(axis.node_count, bool),
        convention_conflict_count=0,
        unclipped_values=term_values[0],
    )
    node_values = effect.compute_logits(encoding)
    if term_index > 0:
        # The first term's table already has the effects of sentinel and missing values.
        node_values[:, knot_count:] *= 0
    return node_values
