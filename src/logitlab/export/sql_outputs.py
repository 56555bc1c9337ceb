"""Name a query's output columns, and prevent collisions with the columns of the input table."""

from collections import defaultdict
from collections.abc import Sequence

from sqlglot import exp

from logitlab.errors import UserError, format_list
from logitlab.export.dialects import DIALECTS
from logitlab.export.expressions import SqlExpression, make_integer
from logitlab.export.joins import INPUT_ALIAS
from logitlab.runtime.model import Model


def list_output_names(model: Model, dialect_name: str) -> list[str]:
    """Return the names of the output columns.

    Raises:
        UserError: If the database cannot distinguish two outputs, or one of the model's inputs
            from another column of the training table.
    """
    output_names = ["prediction", *(f"p_{label}" for label in model.classes)]
    input_names = [feature.name for feature in model.input_features]
    _check_names_are_distinct(output_names, output_names, dialect_name)
    _check_names_are_distinct(input_names, model.training_columns, dialect_name)
    return output_names


def _check_names_are_distinct(
    used_names: Sequence[str], all_names: Sequence[str], dialect_name: str
) -> None:
    """Raise UserError if one of `used_names` collides with another of `all_names`."""
    names_by_key = defaultdict(list)
    for name in all_names:
        names_by_key[_normalize_name(name, dialect_name)].append(name)
    for name in used_names:
        colliding_names = names_by_key[_normalize_name(name, dialect_name)]
        if len(colliding_names) > 1:
            raise UserError(
                f"In {dialect_name}, the columns {format_list(map(repr, colliding_names))} have "
                "the same name. Rename the class or the column and retrain, or export ONNX or a "
                "directory."
            )


def _normalize_name(name: str, dialect_name: str) -> bytes:
    """Return the key by which the database compares column names."""
    dialect = DIALECTS[dialect_name]
    if not dialect.is_case_sensitive:
        name = name.lower()
    return name.encode()[: dialect.max_name_bytes]


def exclude_colliding_columns(
    select: exp.Select,
    table: SqlExpression,
    model: Model,
    output_names: Sequence[str],
    dialect_name: str,
) -> None:
    """Modify `select`, a SELECT *, so that it returns no column of `table` named like an output.

    DuckDB can filter columns by name. In other dialects, a collision that the training table had
    is avoided by listing the other columns, and any other makes the query fail as ambiguous.
    """
    star = select.expressions[0]
    if dialect_name == "duckdb":
        select.set("expressions", [_build_duckdb_column_filter(star, output_names)])
        return

    output_keys = {_normalize_name(name, dialect_name) for name in output_names}
    retained_names = [
        name
        for name in model.training_columns
        if _normalize_name(name, dialect_name) not in output_keys
    ]
    if len(retained_names) == len(model.training_columns):
        select.where(_build_collision_guard(table, output_names), copy=False)
        return
    qualifier = None if isinstance(star, exp.Star) else INPUT_ALIAS
    columns = [
        exp.column(exp.to_identifier(name, quoted=True), qualifier)
        for name in retained_names
        if name != model.target
    ]
    select.set("expressions", columns)


def _build_duckdb_column_filter(star: SqlExpression, output_names: Sequence[str]) -> SqlExpression:
    """Build a replacement for `star`, a `* EXCLUDE (...)`, that also excludes `output_names`."""
    excluded_names = [column.name for column in star.args["except_"]]
    excluded_names += [name.lower() for name in output_names]
    name_tuple = exp.Tuple(expressions=[exp.Literal.string(name) for name in excluded_names])
    name_tuple_sql = name_tuple.sql("duckdb", pretty=True)
    return exp.Var(this=f"COLUMNS(lambda name: LOWER(name) NOT IN {name_tuple_sql})")


def _build_collision_guard(table: SqlExpression, output_names: Sequence[str]) -> SqlExpression:
    """Build a condition that is always true, but is ambiguous if `table` has an output's name."""
    placeholders = exp.select(*(make_integer(0).as_(name, quoted=True) for name in output_names))
    probe = exp.select(*(exp.column(name, quoted=True) for name in output_names))
    probe = probe.from_(table.as_("_table"))
    probe = probe.join(placeholders.subquery("_outputs"), join_type="cross")
    probe = probe.where(make_integer(0).eq(make_integer(1)))
    guard = exp.Exists(this=probe).not_()
    guard.add_comments(["fails if the table already has a column of these names"])
    return guard
