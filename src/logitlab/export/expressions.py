"""Build arithmetic SQLGlot expressions without copying their operands.

SQLGlot's overloaded operators copy both operands, which is slow for large expressions.
"""

from collections.abc import Callable, Iterable, Sequence

from sqlglot import exp

type SqlExpression = exp.Expr
type CaseBranch = tuple[SqlExpression, SqlExpression]  # WHEN, THEN

# The most operands within one pair of parentheses, because databases limit expression depth.
MAX_OPERAND_COUNT = 50


def format_double(value: float) -> str:
    """Format `value` with an exponent, so that SQL parses it as a double and not as a decimal."""
    text = repr(float(value) + 0).removesuffix(".0")  # adding 0 converts -0.0 to 0.0
    return text if "e" in text else f"{text}e0"


def make_double(value: float) -> SqlExpression:
    return exp.Literal(this=format_double(value), is_string=False)


def make_integer(value: float) -> SqlExpression:
    return exp.Literal(this=str(int(value)), is_string=False)


def _wrap_if_additive(value: SqlExpression) -> SqlExpression:
    return exp.Paren(this=value) if isinstance(value, exp.Add | exp.Sub) else value


def build_sum(left: SqlExpression, right: SqlExpression) -> SqlExpression:
    return exp.Add(this=left, expression=right)


def build_difference(left: SqlExpression, right: SqlExpression) -> SqlExpression:
    return exp.Sub(this=left, expression=_wrap_if_additive(right))


def add_offset(value: SqlExpression, offset: float) -> SqlExpression:
    """Build `value + offset`, as a subtraction if `offset` is negative."""
    if offset == 0:
        return value
    if offset > 0:
        return build_sum(value, make_double(offset))
    return build_difference(value, make_double(-offset))


def build_product(left: SqlExpression, right: SqlExpression) -> SqlExpression:
    return exp.Mul(this=_wrap_if_additive(left), expression=_wrap_if_additive(right))


def build_quotient(left: SqlExpression, right: SqlExpression) -> SqlExpression:
    return exp.Div(this=_wrap_if_additive(left), expression=_wrap_if_additive(right), typed=True)


def build_modulo(value: SqlExpression, period: float) -> SqlExpression:
    """Build `value - period * FLOOR(value / period)`."""
    period_count = build_call("FLOOR", build_quotient(value.copy(), make_double(period)))
    return build_difference(value, build_product(make_double(period), period_count))


def build_call(function_name: str, *arguments: SqlExpression) -> SqlExpression:
    return exp.Anonymous(this=function_name, expressions=list(arguments))


def build_case(
    branches: Iterable[CaseBranch], default: SqlExpression, operand: SqlExpression | None = None
) -> SqlExpression:
    """Build `CASE [operand] WHEN ... THEN ... ELSE default END`, or `default` without branches."""
    when_clauses = [exp.If(this=condition, true=result) for condition, result in branches]
    if not when_clauses:
        return default
    else_clause = None if isinstance(default, exp.Null) else default
    return exp.Case(this=operand, ifs=when_clauses, default=else_clause)


def split_into_chunks(operands: Sequence[SqlExpression]) -> list[Sequence[SqlExpression]]:
    """Split `operands` into consecutive chunks of at most `MAX_OPERAND_COUNT`."""
    starts = range(0, len(operands), MAX_OPERAND_COUNT)
    return [operands[start : start + MAX_OPERAND_COUNT] for start in starts]


def reduce_in_chunks(
    operands: Sequence[SqlExpression], combine: Callable[[Sequence[SqlExpression]], SqlExpression]
) -> SqlExpression:
    """Apply the associative operation `combine` to at most `MAX_OPERAND_COUNT` operands at once."""
    if len(operands) == 1:
        return operands[0]
    if len(operands) <= MAX_OPERAND_COUNT:
        return combine(operands)
    partial_results = [
        exp.Paren(this=reduce_in_chunks(chunk, combine)) for chunk in split_into_chunks(operands)
    ]
    return reduce_in_chunks(partial_results, combine)
