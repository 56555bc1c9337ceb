"""Generate one SELECT statement that appends a model's predictions to the columns of a table.

`sql_inputs` parses the inputs and `sql_effects` evaluates the effect tables. This module sums
those into logits, applies the link function and the decision rule, and assembles the query.
"""

import re
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from sqlglot import exp

from logitlab.errors import UserError
from logitlab.export.dialects import DIALECTS
from logitlab.export.expressions import (
    SqlExpression,
    build_call,
    build_case,
    build_difference,
    build_quotient,
    build_sum,
    make_double,
    make_integer,
    reduce_in_chunks,
)
from logitlab.export.formula import Formula
from logitlab.export.joins import INPUT_ALIAS, JOIN_STRATEGIES
from logitlab.export.sql_effects import SqlEffectBuilder
from logitlab.export.sql_outputs import exclude_colliding_columns, list_output_names
from logitlab.runtime.kinds import CATEGORICAL, DATE, NUMERIC, TIME
from logitlab.runtime.model import Label

SQL_INPUT_DESCRIPTIONS = {
    NUMERIC: "a number or NULL",
    CATEGORICAL: "a category or NULL",
    DATE: "a date, a timestamp or ISO text, in UTC if it has a time zone, or NULL",
    TIME: "a time of day or NULL",
}
# Over all effect tables. A database takes several seconds to plan a query of this size.
MAX_NODE_VALUE_COUNT = 1_000_000
# The argument of EXP is clipped to this magnitude, as PostgreSQL fails on underflow and overflow.
MAX_EXP_ARGUMENT = 700
_MAX_LINE_WIDTH = 100  # of the formatted SQL


def build_query(formula: Formula, dialect_name: str, table_name: str) -> str:
    """Return the text of the SQL file. `table_name` has the form `[[catalog.]schema.]name`."""
    node_value_count = sum(table.node_values.size for table in formula.effect_tables)
    if node_value_count > MAX_NODE_VALUE_COUNT:
        raise UserError(
            f"This model has {node_value_count:,} parameters, and the limit for SQL is "
            f"{MAX_NODE_VALUE_COUNT:,}. Export it as ONNX, or train a smaller one with "
            "features.pairs=0."
        )
    input_table = _parse_table_name(table_name)
    statement = _QueryBuilder(formula, dialect_name).render_statement(input_table)
    query = f"{_format_header_comment(formula, dialect_name)}{statement};\n"

    max_characters = DIALECTS[dialect_name].max_characters
    if len(query) > max_characters:
        largest_table = max(formula.effect_tables, key=lambda table: table.node_values.size)
        raise UserError(
            f"The query has {len(query):,} characters, and the limit for {dialect_name} is "
            f"{max_characters:,}. Its largest effect is {largest_table.display_name!r}. Export "
            "ONNX, or train a smaller model with a larger features.min_level_count."
        )
    return query


def _parse_table_name(table_name: str) -> exp.Table:
    components = table_name.split(".")
    if not all(components) or len(components) > 3:
        raise UserError(f"--table {table_name} is not a valid table name. Use NAME or SCHEMA.NAME.")
    catalog, schema, name = ["", "", *components][-3:]
    return exp.table_(name, schema, catalog, quoted=True)


def _format_header_comment(formula: Formula, dialect_name: str) -> str:
    dialect = DIALECTS[dialect_name]
    lines = formula.format_header_lines(SQL_INPUT_DESCRIPTIONS)
    if dialect.usage_note:
        lines += ["", dialect.usage_note]
    if not dialect.is_tested:
        lines += ["", f"SQL for {dialect_name} is untested: compare it with `logitlab predict`."]
    return "".join(f"-- {line}".rstrip() + "\n" for line in lines)


class _QueryBuilder(SqlEffectBuilder):
    """Defines the columns from the logits onward, and joins all steps to the input table."""

    def render_statement(self, input_table: exp.Table) -> str:
        model = self.formula.model
        output_names = list_output_names(model, self.dialect_name)
        select, outputs = self._join_outputs(input_table)
        exclude_colliding_columns(select, input_table, model, output_names, self.dialect_name)
        for output, name in zip(outputs, output_names, strict=True):
            select.append("expressions", output.as_(name, quoted=True, copy=False))
        statement = self._render_sql(select)
        if self.dialect.optimizer_hint:
            statement = statement.replace("SELECT", f"SELECT {self.dialect.optimizer_hint}", 1)
        return statement

    def _render_sql(self, expression: SqlExpression) -> str:
        """Format `expression`, with each THEN and each one-line parenthesis on its opening line.

        No name or label contains a line break, so the substitutions affect only the layout.
        """
        text = expression.sql(
            self.dialect_name, pretty=True, copy=False, max_text_width=_MAX_LINE_WIDTH
        )
        text = re.sub(r"\n *THEN ", " THEN ", text)
        return re.sub(r"\(\n *(.*)\n *\)", r"(\1)", text)

    def _join_outputs(self, input_table: exp.Table) -> tuple[exp.Select, list[SqlExpression]]:
        """Return a SELECT of the columns of `input_table`, and the outputs to append to it."""
        labels = [self._convert_label(label) for label in self.formula.model.classes]
        class_indices = [make_integer(index) for index in range(len(labels))]
        # JSON would not preserve the type of a label, so it carries the class index instead.
        uses_json = self.dialect.join_strategy == "json"
        outputs = self._build_outputs(class_indices if uses_json else labels)

        steps = {f"_{name}": columns for name, columns in self.columns_by_step.items() if columns}
        join_steps = JOIN_STRATEGIES[self.dialect.join_strategy]
        select, outputs = join_steps(input_table.as_(INPUT_ALIAS), steps, outputs)
        if uses_json:
            branches = [(make_integer(index), label) for index, label in enumerate(labels)]
            outputs[0] = build_case(branches, exp.null(), operand=outputs[0])
        return select, outputs

    def _convert_label(self, label: Label) -> SqlExpression:
        if isinstance(label, str):
            return self.quote_string(label)
        return make_double(label) if isinstance(label, float) else exp.convert(label)

    def _build_outputs(self, labels: Sequence[SqlExpression]) -> list[SqlExpression]:
        """Build the prediction, which is one of `labels`, followed by each class's probability."""
        if self.formula.model.link == "sigmoid":
            probabilities = self._build_sigmoid()
            return [self._apply_threshold(probabilities, labels), *probabilities]

        scores = self._define_class_scores()
        max_score = self.define_column(
            "greatest", 0, "greatest", lambda: self._build_maximum(*scores)
        )
        probabilities = self._build_softmax(scores, max_score)
        if len(labels) == 2:
            prediction = self._apply_threshold(probabilities, labels)
        else:
            argmax_branches = zip(scores[:-1], labels[:-1], strict=True)
            prediction = build_case(argmax_branches, labels[-1], operand=max_score)
        return [prediction, *probabilities]

    def _apply_threshold(
        self, probabilities: Sequence[SqlExpression], labels: Sequence[SqlExpression]
    ) -> SqlExpression:
        positive_index = self.formula.model.positive_index
        threshold = make_double(self.formula.model.threshold)
        is_positive = exp.GT(this=probabilities[positive_index].copy(), expression=threshold)
        return build_case([(is_positive, labels[positive_index])], labels[1 - positive_index])

    def _build_logit(self, output_index: int) -> SqlExpression:
        """Build the sum of the intercept and the contributions, each on a commented line."""

        def sum_on_separate_lines(terms: Sequence[SqlExpression]) -> SqlExpression:
            return exp.Var(this="\n+ ".join(map(self._render_sql, terms)))

        intercept = make_double(self.formula.model.intercept[output_index])
        terms: list[SqlExpression] = [exp.cast(intercept, "double")]
        for table in self.formula.effect_tables:
            if table.node_values[output_index].any():
                contribution = self.build_contribution(table, output_index)
                contribution.add_comments([table.display_name])
                terms.append(contribution)
        return reduce_in_chunks(terms, sum_on_separate_lines)

    def _build_sigmoid(self) -> list[SqlExpression]:
        """Build the probabilities 1 / (1 + odds) and odds / (1 + odds), where odds = exp(logit)."""
        second_class = self.formula.model.classes[1]
        logit = self.define_column(
            "logits", 0, f"logit {second_class}", lambda: self._build_logit(0)
        )
        clip_branches = [
            (logit < make_double(-MAX_EXP_ARGUMENT), make_double(-MAX_EXP_ARGUMENT)),
            (logit > make_double(MAX_EXP_ARGUMENT), make_double(MAX_EXP_ARGUMENT)),
        ]
        clipped_logit = build_case(clip_branches, logit.copy())
        odds = self.define_column("odds", 0, "odds", lambda: build_call("EXP", clipped_logit))
        return [
            build_quotient(numerator, build_sum(make_integer(1), odds.copy()))
            for numerator in (make_integer(1), odds)
        ]

    def _define_class_scores(self) -> list[SqlExpression]:
        """Define the inputs of the softmax: the logits, or for one-vs-rest their log sigmoids."""
        model = self.formula.model
        logit_expressions = map(self._build_logit, range(len(model.classes)))
        logits = self._define_class_columns("logits", "logit", logit_expressions)
        if model.link != "one-vs-rest":
            return logits
        log_sigmoids = map(self._build_log_sigmoid, logits)
        return self._define_class_columns("scores", "log sigmoid", log_sigmoids)

    def _build_softmax(
        self, scores: Sequence[SqlExpression], max_score: SqlExpression
    ) -> list[SqlExpression]:
        """Build exp(score - max_score) for each of `scores`, divided by the sum of those."""
        exponentials = [self._build_clipped_exp(score - max_score) for score in scores]
        numerators = self._define_class_columns("odds", "odds", exponentials)
        denominator = self.define_column(
            "total", 0, "total", lambda: reduce_in_chunks(numerators, partial(reduce, build_sum))
        )
        return [build_quotient(numerator.copy(), denominator.copy()) for numerator in numerators]

    def _define_class_columns(
        self, step_name: str, description: str, expressions: Iterable[SqlExpression]
    ) -> list[SqlExpression]:
        """Define one column per class, from the corresponding element of `expressions`."""
        labeled_expressions = zip(self.formula.model.classes, expressions, strict=True)
        return [
            self.define_column(step_name, class_index, f"{description} {label}", expression.copy)
            for class_index, (label, expression) in enumerate(labeled_expressions)
        ]

    def _build_log_sigmoid(self, logit: SqlExpression) -> SqlExpression:
        """Build the stable form log sigmoid(z) = -max(-z, 0) - log(1 + exp(-|z|))."""
        exponential = self._build_clipped_exp(-build_call("ABS", logit.copy()))
        log_term = exp.Ln(this=build_sum(make_integer(1), exponential))
        return build_difference(-self._build_maximum(-logit, make_double(0)), log_term)

    def _build_maximum(self, *values: SqlExpression) -> SqlExpression:
        function_name = self.dialect.greatest_function
        return reduce_in_chunks(values, lambda chunk: build_call(function_name, *chunk))

    def _build_clipped_exp(self, value: SqlExpression) -> SqlExpression:
        """Build exp(`value`) without underflow, for a `value` that is not positive."""
        return build_call("EXP", self._build_maximum(value, make_double(-MAX_EXP_ARGUMENT)))
