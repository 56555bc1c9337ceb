"""Generate SQL that parses the input columns as the model does, whatever their database types."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from sqlglot import exp

from logitlab.export.dialects import DIALECTS
from logitlab.export.expressions import (
    CaseBranch,
    SqlExpression,
    build_call,
    build_case,
    build_difference,
    build_modulo,
    build_product,
    build_quotient,
    build_sum,
    make_double,
    make_integer,
)
from logitlab.export.formula import Formula
from logitlab.export.joins import INPUT_ALIAS
from logitlab.export.numeric_dates import SECONDS_PER_DAY, build_date_conversion
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC, TIME

# The steps of a query, in order of evaluation. Their names appear in the SQL as identifiers.
STEP_NAMES = (
    "texts",  # input columns as trimmed text
    "numbers",  # intermediate results of parsing dates and times
    "cells",  # parsed input features
    "derived",  # date intervals and indicators of list options
    "amounts",  # coordinates on continuous axes
    "places",  # node indices and interpolation fractions
    "grids",  # lookup tables, and each row's index into them
    "logits",
    "scores",  # log sigmoids, for a one-vs-rest model
    "greatest",  # the maximum class score
    "odds",  # exponentials of the logits or scores
    "total",  # the denominator of the softmax
)
_MAX_ALIAS_LENGTH = 40  # the alias of a step's column is truncated to this many characters
_ISO_DATE_LIKE_PATTERN = "____-__-%"
# For each LIKE pattern of a time of day, the prefix that completes it to a timestamp.
_TIMESTAMP_PREFIXES = {"_:%": "1970-01-01 0", "__:%": "1970-01-01 ", _ISO_DATE_LIKE_PATTERN: ""}
_BINARY_OPERATIONS = {
    "Add": build_sum,
    "Sub": build_difference,
    "Mul": build_product,
    "Div": build_quotient,
}


class SqlInputBuilder:
    """Collects the columns of each step of a query, and defines those that parse the inputs.

    Attributes:
        columns_by_step: The aliased expressions that each of `STEP_NAMES` computes.
        column_identifiers: The alias of each defined column, by `(step_name, key)`.
    """

    def __init__(self, formula: Formula, dialect_name: str) -> None:
        self.formula = formula
        self.dialect_name = dialect_name
        self.dialect = DIALECTS[dialect_name]
        self.columns_by_step: dict[str, list[exp.Alias]] = {name: [] for name in STEP_NAMES}
        self.column_identifiers: dict[object, exp.Identifier] = {}

    def define_column(
        self, step_name: str, key: object, description: str, build: Callable[[], SqlExpression]
    ) -> SqlExpression:
        """Return a reference to a step's column `key`, and define it with `build` on first use.

        Its alias is a unique sequence number followed by the ASCII words of `description`, because
        Spark requires ASCII names.
        """
        if (step_name, key) not in self.column_identifiers:
            expression = build()  # this may define other columns, so it precedes the numbering
            sequence_number = len(self.column_identifiers) + 1
            words = re.findall("[a-z0-9]+", description.lower())
            alias = "_".join([f"_{sequence_number}", *words])
            identifier = exp.to_identifier(alias[:_MAX_ALIAS_LENGTH])
            self.column_identifiers[step_name, key] = identifier
            self.columns_by_step[step_name].append(exp.Alias(this=expression, alias=identifier))
        return exp.Column(this=self.column_identifiers[step_name, key].copy())

    def quote_string(self, text: str) -> SqlExpression:
        """Build a string literal, escaped so that Spark expands no variable like ${env:HOME}."""
        literal = exp.Literal.string(text)
        if "${" in text and self.dialect_name in ("spark", "databricks"):
            return exp.Var(this=literal.sql(self.dialect_name).replace("${", "$\\{"))
        return literal

    def read_feature(self, name: str) -> SqlExpression:
        """Return a feature's parsed value: a level name or a number. Dates and times are days."""
        feature = self.formula.features_by_name[name]
        readers = {
            CATEGORICAL: self._read_level,
            NUMERIC: self._read_derived if feature.source_columns else self._read_number,
            DATE: self._read_date,
            TIME: self._read_time,
        }
        step_name = "derived" if feature.source_columns else "cells"
        return self.define_column(step_name, name, name, lambda: readers[feature.kind](feature))

    def _apply_template(self, template: str, value: SqlExpression) -> SqlExpression:
        return exp.Var(this=template.replace("$x", value.sql(self.dialect_name)))

    def _read_text(self, feature: Feature) -> SqlExpression:
        """Return the input as trimmed text, with '' for NULL.

        Line breaks are replaced with spaces if a spelling in the training table had any.
        """

        def build_text() -> SqlExpression:
            value = _build_input_reference(feature)
            all_spellings = "".join(self.formula.input_formats[feature.name].spellings)
            for line_break in "\n\r":
                if line_break in all_spellings:
                    character = exp.Chr(expressions=[make_integer(ord(line_break))])
                    value = build_call("REPLACE", value, character, self.quote_string(" "))
            text = self._apply_template(self.dialect.text_template, value)
            return build_call("COALESCE", text, self.quote_string(""))

        return self.define_column("texts", feature.name, f"{feature.name} text", build_text)

    def _read_level(self, feature: Feature) -> SqlExpression:
        """Match the input to a level by spelling, and then by value, as a DECIMAL's 2.00 needs."""
        text = self._read_text(feature)
        level_names = [self.quote_string(level) for level in feature.levels]
        codes_by_number = self.formula.map_numbers(feature.name)
        branches: list[CaseBranch] = []
        for code, spellings in self._group_alternate_spellings(feature, codes_by_number).items():
            is_match = text.isin(*map(self.quote_string, spellings))
            branches.append((is_match, level_names[code].copy()))
        if not codes_by_number:
            return build_case(branches, text.copy())

        branches.append((text.isin(*level_names), text.copy()))
        number = self._apply_template(self.dialect.number_template, text)
        number_branches = [
            (make_double(value), level_names[code].copy())
            for value, code in codes_by_number.items()
        ]
        return build_case(branches, build_case(number_branches, text.copy(), operand=number))

    def _group_alternate_spellings(
        self, feature: Feature, codes_by_number: dict[float, int]
    ) -> dict[int, list[str]]:
        """Return the distinct spellings that need an explicit CASE branch, by level code.

        A level's own name needs none. Nor does a spelling such as 2.0 that matches by value.
        """
        spellings_by_code = defaultdict(list)
        for raw_spelling, code in self.formula.map_spellings(feature.name).items():
            spelling = _replace_line_breaks(raw_spelling).strip(" ")  # as `_read_text` does
            is_integral_float = re.fullmatch(r"[0-9]+\.0", spelling) is not None
            matches_by_value = is_integral_float and codes_by_number.get(float(spelling)) == code
            if spelling != feature.levels[code] and not matches_by_value:
                spellings_by_code[code].append(spelling)
        return {code: list(dict.fromkeys(texts)) for code, texts in spellings_by_code.items()}

    def _read_number(self, feature: Feature) -> SqlExpression:
        """Cast the input to a double.

        Non-numeric text is an error, unless training had placeholders such as NA or the database
        casts silently. In those cases it is NULL.
        """
        value = _build_input_reference(feature)
        if self.formula.input_formats[feature.name].has_placeholders or self.dialect.casts_silently:
            return self._apply_template(self.dialect.number_template, value)
        return exp.cast(value, "double")

    def _read_derived(self, feature: Feature) -> SqlExpression:
        if feature.interval_columns:
            start, end = map(self.read_feature, feature.interval_columns)
            return build_difference(end, start)
        return self._read_option_indicator(feature)

    def _read_option_indicator(self, feature: Feature) -> SqlExpression:
        """Return 1 where the list column contains the option of `feature`, and 0 elsewhere."""
        column, separator, _ = feature.list_option
        text = self._read_text(self.formula.features_by_name[column])
        # With a separator added at both ends, every option lies between two separators.
        delimited_text = _concatenate_strings(
            self.quote_string(separator), text, self.quote_string(separator)
        )
        variants = []
        for raw_spelling in self.formula.list_option_spellings(feature):
            spelling = _replace_line_breaks(raw_spelling)
            variants += [spelling, spelling.lstrip(" "), spelling.rstrip(" "), f" {spelling}"]
        branches: list[CaseBranch] = []
        for variant in dict.fromkeys(variants):
            substring = self.quote_string(f"{separator}{variant}{separator}")
            position = exp.StrPosition(this=delimited_text.copy(), substr=substring)
            branches.append((position > make_integer(0), make_double(1)))
        return build_case(branches, make_double(0))

    def _convert_to_seconds(self, timestamp: SqlExpression) -> SqlExpression:
        return exp.Paren(this=self._apply_template(self.dialect.epoch_seconds_template, timestamp))

    def _convert_to_days(self, timestamp: SqlExpression) -> SqlExpression:
        return build_quotient(self._convert_to_seconds(timestamp), make_double(SECONDS_PER_DAY))

    def _read_date(self, feature: Feature) -> SqlExpression:
        """Return the days since 1970. If training had placeholders such as NA, those are NULL."""
        input_format = self.formula.input_formats[feature.name]
        if input_format.has_numeric_dates:
            return self._read_numeric_date(feature)
        days = self._convert_to_days(_build_input_reference(feature))
        if not input_format.has_placeholders:
            return days
        first_character = exp.Substring(
            this=self._read_text(feature), start=make_integer(1), length=make_integer(1)
        )
        starts_with_digit = first_character.between(self.quote_string("0"), self.quote_string("9"))
        return build_case([(starts_with_digit, days)], exp.null())

    def _read_numeric_date(self, feature: Feature) -> SqlExpression:
        """Return the days since 1970 of a column that has either numbers or ISO dates."""
        text = self._read_text(feature)
        number = self.define_column(
            "numbers",
            feature.name,
            f"{feature.name} number",
            lambda: self._apply_template(self.dialect.number_template, text),
        )
        is_iso_date = text.like(self.quote_string(_ISO_DATE_LIKE_PATTERN))
        days_from_number = build_date_conversion(_apply_operation, number, feature.epoch_scale)
        return build_case([(is_iso_date, self._convert_to_days(text))], days_from_number)

    def _read_time(self, feature: Feature) -> SqlExpression:
        """Return the fraction of the day, by way of a timestamp, which every database can parse."""
        text = self._read_text(feature)
        branches: list[CaseBranch] = []
        for pattern, prefix in _TIMESTAMP_PREFIXES.items():
            timestamp_text = _concatenate_strings(self.quote_string(prefix), text.copy())
            branches.append((text.like(self.quote_string(pattern)), timestamp_text))
        timestamp = self.define_column(
            "numbers",
            feature.name,
            f"{feature.name} timestamp",
            lambda: build_case(branches, exp.null()),
        )
        seconds_of_day = build_modulo(self._convert_to_seconds(timestamp), SECONDS_PER_DAY)
        return build_quotient(seconds_of_day, make_double(SECONDS_PER_DAY))


def _build_input_reference(feature: Feature) -> SqlExpression:
    return exp.column(exp.to_identifier(feature.name, quoted=True), INPUT_ALIAS)


def _replace_line_breaks(text: str) -> str:
    return re.sub("[\n\r]", " ", text)


def _concatenate_strings(*values: SqlExpression) -> SqlExpression:
    return reduce(lambda left, right: exp.DPipe(this=left, expression=right), values)


def _convert_operand(operand: SqlExpression | float) -> SqlExpression:
    if isinstance(operand, exp.Expr):
        return operand.copy()
    return exp.null() if math.isnan(operand) else make_double(operand)


def _apply_operation(operation: str, *operands: SqlExpression | float) -> SqlExpression:
    """Implement `numeric_dates.Backend` for SQL."""
    expressions = [_convert_operand(operand) for operand in operands]
    if operation == "Select":
        value, low, high, result, default = expressions
        is_within = exp.And(
            this=exp.GTE(this=value, expression=low),
            expression=exp.LT(this=value.copy(), expression=high),
        )
        return build_case([(is_within, result)], default)
    if operation == "Floor":
        return build_call("FLOOR", *expressions)
    return _BINARY_OPERATIONS[operation](*expressions)
