"""The differences between SQL dialects that SQLGlot does not translate."""

from typing import Literal, NamedTuple

from logitlab.errors import UserError, format_suggestion

DEFAULT_DIALECT = "postgres"
DEFAULT_TABLE_NAME = "input"


class Dialect(NamedTuple):
    """The templates, limits and capabilities of one SQL dialect.

    In the templates, $x is a placeholder for an expression of any type.

    Attributes:
        text_template: Converts $x to a trimmed string that compares by code point.
        number_template: Converts $x to a double, or to NULL if it is not a number.
        epoch_seconds_template: Converts $x to Unix time. A value without a time zone is in UTC.
        join_strategy: A key of `joins.JOIN_STRATEGIES`.
        max_characters: The maximum length of a query.
        supports_arrays: If false, a lookup table is encoded as a string of fixed-width numbers.
        greatest_function: The scalar function that returns the largest of its arguments.
        casts_silently: Whether casting non-numeric text to a number gives 0 instead of an error.
        is_case_sensitive: Whether quoted column names are case-sensitive.
        max_name_bytes: The length to which the database truncates column names.
        optimizer_hint: A comment that is inserted after the first SELECT.
        usage_note: A sentence for the query's header comment.
        is_tested: Whether the test suite runs exports on this database.
    """

    text_template: str
    number_template: str
    epoch_seconds_template: str
    join_strategy: Literal["exclude", "lateral", "nested", "json"]
    max_characters: int
    supports_arrays: bool = True
    greatest_function: str = "GREATEST"
    casts_silently: bool = False
    is_case_sensitive: bool = False
    max_name_bytes: int | None = None
    optimizer_hint: str = ""
    usage_note: str = ""
    is_tested: bool = False


_DECIMAL_REGEX = "[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)"
# These two regular expressions are quoted as SQL string literals.
_NUMBER_REGEX = f"'^ *{_DECIMAL_REGEX}([eE][+-]?[0-9]+)? *$'"
_UTC_OFFSET_REGEX = "':[0-9.]+ ?(Z|[-+]|[A-Z]{3})'"
_UTC_SESSION_NOTE = "Run it with the session's time zone set to UTC."
_SPARK_DIALECT = Dialect(
    text_template="TRIM(CAST($x AS STRING))",
    number_template=(
        f"CASE WHEN TYPEOF($x) <> 'string' OR CAST($x AS STRING) RLIKE {_NUMBER_REGEX} "
        "THEN TRY_CAST($x AS DOUBLE) END"
    ),
    epoch_seconds_template=(
        "UNIX_MICROS(CASE WHEN TYPEOF($x) = 'timestamp' "
        f"OR CAST($x AS STRING) RLIKE {_UTC_OFFSET_REGEX} THEN CAST($x AS TIMESTAMP) "
        "ELSE CAST(CAST(CAST($x AS TIMESTAMP_NTZ) AS STRING) || 'Z' AS TIMESTAMP) END) / 1e6"
    ),
    join_strategy="exclude",
    max_characters=2**24,
    usage_note="A TIMESTAMP is read in UTC. Load local times as TIMESTAMP_NTZ or as strings.",
)
DIALECTS = {
    "postgres": Dialect(
        text_template='TRIM(CAST($x AS TEXT)) COLLATE "C"',
        # The exponent is limited because a category such as 12e999 would raise an overflow error.
        number_template=(
            'CASE WHEN CAST($x AS TEXT) COLLATE "C" '
            f"~ '^ *{_DECIMAL_REGEX}([eE][+-]?[012]?[0-9]?[0-9])? *$' "
            "THEN CAST($x AS DOUBLE PRECISION) END"
        ),
        epoch_seconds_template=(
            f"CASE WHEN CAST($x AS TEXT) ~ {_UTC_OFFSET_REGEX} "
            "THEN DATE_PART('epoch', CAST($x AS TIMESTAMPTZ)) "
            "ELSE DATE_PART('epoch', CAST($x AS TIMESTAMP)) END"
        ),
        join_strategy="nested",
        max_characters=2**28,
        is_case_sensitive=True,
        max_name_bytes=63,
        usage_note="On a large table, SET jit = off first: JIT compilation slows this query down.",
        is_tested=True,
    ),
    "duckdb": Dialect(
        # Trimming every value unconditionally would take five times as long.
        text_template=(
            "(CASE WHEN PREFIX(CAST($x AS TEXT), ' ') OR SUFFIX(CAST($x AS TEXT), ' ') "
            "THEN TRIM(CAST($x AS TEXT), ' ') ELSE CAST($x AS TEXT) END) COLLATE \"C\""
        ),
        number_template=(
            "CASE WHEN TYPEOF($x) <> 'VARCHAR' OR NOT CONTAINS(CAST($x AS TEXT), '_') "
            "THEN TRY_CAST($x AS DOUBLE) END"
        ),
        epoch_seconds_template=(
            "CASE WHEN TYPEOF($x) = 'TIMESTAMP WITH TIME ZONE' THEN EPOCH(CAST($x AS TIMESTAMPTZ)) "
            "WHEN TYPEOF($x) <> 'VARCHAR' THEN EPOCH(CAST($x AS TIMESTAMP)) "
            f"WHEN REGEXP_MATCHES(CAST($x AS TEXT), {_UTC_OFFSET_REGEX}) "
            "THEN EPOCH(CAST(TRIM(CAST($x AS TEXT)) AS TIMESTAMPTZ)) "
            "ELSE EPOCH(CAST(TRIM(CAST($x AS TEXT)) AS TIMESTAMP)) END"
        ),
        join_strategy="exclude",
        max_characters=2**28,
        is_tested=True,
    ),
    "sqlite": Dialect(
        text_template="TRIM(CAST($x AS TEXT))",
        number_template="CASE WHEN CAST($x AS NUMERIC) = $x THEN CAST($x AS REAL) END",
        epoch_seconds_template="UNIXEPOCH(TRIM($x), 'subsec')",
        join_strategy="json",
        max_characters=2**28,
        supports_arrays=False,
        greatest_function="MAX",
        casts_silently=True,
        is_tested=True,
    ),
    "mysql": Dialect(
        text_template="TRIM(CAST($x AS CHAR CHARACTER SET utf8mb4) COLLATE utf8mb4_0900_bin)",
        number_template=(
            f"CASE WHEN CAST($x AS CHAR CHARACTER SET utf8mb4) REGEXP {_NUMBER_REGEX} "
            "THEN CAST($x AS DOUBLE) END"
        ),
        epoch_seconds_template=(
            "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', "
            "CAST(REPLACE(TRIM($x), 'Z', '+00:00') AS DATETIME(6))) / 1e6"
        ),
        join_strategy="lateral",
        max_characters=2**24,  # the default max_allowed_packet, at 4 bytes per character
        supports_arrays=False,
        casts_silently=True,
        optimizer_hint="/*+ SET_VAR(time_zone = '+00:00') */",
        usage_note="A view or subquery ignores the hint. There, set the session time zone to UTC.",
        is_tested=True,
    ),
    "spark": _SPARK_DIALECT._replace(is_tested=True),
    "bigquery": Dialect(
        text_template="TRIM(COLLATE(CAST($x AS STRING), ''), ' ')",
        number_template="SAFE_CAST($x AS FLOAT64)",
        epoch_seconds_template="UNIX_MICROS(CAST($x AS TIMESTAMP)) / 1e6",
        join_strategy="exclude",
        max_characters=1_024_000,
    ),
    "databricks": _SPARK_DIALECT,
    "snowflake": Dialect(
        text_template="TRIM(COLLATE(CAST($x AS VARCHAR), ''))",
        number_template="TRY_TO_DOUBLE(CAST($x AS VARCHAR))",
        epoch_seconds_template="DATE_PART(epoch_microsecond, CAST($x AS TIMESTAMP_TZ)) / 1e6",
        join_strategy="exclude",
        max_characters=1_000_000,
        is_case_sensitive=True,
        usage_note=_UTC_SESSION_NOTE,
    ),
    "trino": Dialect(
        text_template="TRIM(CAST($x AS VARCHAR))",
        number_template="TRY_CAST($x AS DOUBLE)",
        epoch_seconds_template="TO_UNIXTIME(CAST($x AS TIMESTAMP(6) WITH TIME ZONE))",
        join_strategy="lateral",
        max_characters=1_000_000,
        usage_note=_UTC_SESSION_NOTE,
    ),
}


def resolve_dialect_name(name: str) -> str:
    """Return the key of `DIALECTS` that `name` denotes, or raise UserError."""
    normalized_name = name.lower().replace("postgresql", "postgres")
    if normalized_name not in DIALECTS:
        raise UserError(
            f"Unknown dialect {name!r}.{format_suggestion(normalized_name, DIALECTS)} "
            f"Choose from: {', '.join(DIALECTS)}."
        )
    return normalized_name
