"""Join a query's outputs to the input table's columns, without exposing intermediate columns.

A query is computed in steps. Each step is a list of aliased columns, which may refer to those of
earlier steps. No single construct for this works on all databases, so there are four strategies.
Each takes the input table, the steps and the output expressions. It returns a SELECT of the table's
columns, and the output expressions in a form that can be appended to that SELECT.
"""

from collections.abc import Callable

from sqlglot import exp

from logitlab.export.expressions import (
    MAX_OPERAND_COUNT,
    SqlExpression,
    build_call,
    split_into_chunks,
)

INPUT_ALIAS = "input"  # the alias by which the steps refer to the input table
_OUTPUT_ALIAS = "_answer"

type Steps = dict[str, list[exp.Alias]]
type JoinResult = tuple[exp.Select, list[SqlExpression]]
type JoinStrategy = Callable[[SqlExpression, Steps, list[SqlExpression]], JoinResult]


def _build_cte_chain(table: SqlExpression | None, steps: Steps) -> exp.Select:
    """Build one common table expression per step, each of which selects from the previous one.

    If `table` is None, the chain is a correlated subquery on one row of the outer query. The
    returned SELECT reads from the last step, and has no columns yet.
    """
    is_correlated = table is None
    select = exp.Select()
    source = table
    for step_name, columns in steps.items():
        if source is None:
            step = exp.select(*columns, copy=False)
        else:
            step = exp.select("*", *columns, copy=False).from_(source, copy=False)
        if is_correlated:
            # Without this, the database would inline each expression wherever it is used.
            step = step.limit(1, copy=False).offset(0, copy=False)
        select = select.with_(step_name, step, copy=False)
        # A step over a table has all of its columns, so the next step reuses the table's alias.
        source = exp.table_(step_name, alias=None if is_correlated else INPUT_ALIAS)
    return select.from_(exp.table_(step_name), copy=False)


def _build_lateral_joins(table: SqlExpression, subqueries: dict[str, exp.Select]) -> exp.Select:
    """Select the columns of `table`, with a CROSS JOIN LATERAL to each of `subqueries`."""
    select = exp.select(f"{INPUT_ALIAS}.*").from_(table)
    for name, subquery in subqueries.items():
        alias = exp.TableAlias(this=exp.to_identifier(name))
        lateral = exp.Lateral(this=subquery.subquery(copy=False), alias=alias)
        select.append("joins", exp.Join(this=lateral, kind="CROSS"))
    return select


def join_with_exclude(
    table: SqlExpression, steps: Steps, outputs: list[SqlExpression]
) -> JoinResult:
    """Chain the steps over the whole table, and drop their columns with `* EXCLUDE (...)`."""
    step_columns: list[SqlExpression] = []
    for columns in steps.values():
        step_columns += [exp.column(column.args["alias"]) for column in columns]
    select = _build_cte_chain(table, steps).select(exp.Star(except_=step_columns), copy=False)
    return select, outputs


def join_lateral(table: SqlExpression, steps: Steps, outputs: list[SqlExpression]) -> JoinResult:
    """Use one lateral join per step."""
    subqueries = {name: exp.select(*columns, copy=False) for name, columns in steps.items()}
    return _build_lateral_joins(table, subqueries), outputs


def join_nested_lateral(
    table: SqlExpression, steps: Steps, outputs: list[SqlExpression]
) -> JoinResult:
    """Use one lateral join for all steps. One per step would exceed PostgreSQL's column limit."""
    subquery = _build_cte_chain(None, steps).select("*", copy=False)
    return _build_lateral_joins(table, {_OUTPUT_ALIAS: subquery}), outputs


def join_with_json(table: SqlExpression, steps: Steps, outputs: list[SqlExpression]) -> JoinResult:
    """Pack the outputs into a JSON array, join it with JSON_EACH, and extract them again.

    SQLite has no lateral join, but a table-valued function may refer to the current row.
    """
    chunks = [build_call("JSON_ARRAY", *chunk) for chunk in split_into_chunks(outputs)]
    # The outermost array has one element, so JSON_EACH yields one row.
    packed_outputs = build_call("JSON_ARRAY", build_call("JSON_ARRAY", *chunks))
    subquery = _build_cte_chain(None, steps).select(packed_outputs, copy=False).subquery(copy=False)
    json_table = exp.Table(this=build_call("JSON_EACH", subquery)).as_(_OUTPUT_ALIAS, copy=False)
    select = exp.select(f"{INPUT_ALIAS}.*").from_(table)
    select.append("joins", exp.Join(this=json_table))

    extracted_outputs = []
    for output_index in range(len(outputs)):
        chunk_index, index_in_chunk = divmod(output_index, MAX_OPERAND_COUNT)
        json_path = exp.Literal.string(f"$[{chunk_index}][{index_in_chunk}]")
        json_value = exp.column("value", _OUTPUT_ALIAS)
        extracted_outputs.append(build_call("JSON_EXTRACT", json_value, json_path))
    return select, extracted_outputs


JOIN_STRATEGIES: dict[str, JoinStrategy] = {
    "exclude": join_with_exclude,
    "lateral": join_lateral,
    "nested": join_nested_lateral,
    "json": join_with_json,
}
