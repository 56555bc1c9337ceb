"""Convert any dataframe that Narwhals supports, such as Polars' or Arrow's, to pandas."""

from contextlib import suppress
from typing import Any

import pandas as pd

from .errors import UserError

# These types stay Arrow-backed. pandas would otherwise convert them to objects or floats, and the
# dtype would then depend on the rows.
_ARROW_BACKED_TYPES = ("integer", "boolean", "decimal", "date", "time", "null")


def is_dataframe(data: object) -> bool:
    """Return whether `data` is an eager or lazy dataframe of any supported library."""
    if isinstance(data, pd.DataFrame):
        return True
    import narwhals

    frame = narwhals.from_native(data, pass_through=True)
    return isinstance(frame, narwhals.DataFrame | narwhals.LazyFrame)


def convert_to_pandas(data: Any) -> pd.DataFrame:
    """Convert `data` to pandas, with the dtypes that its Parquet file would be read with."""
    if isinstance(data, pd.DataFrame):
        return data
    if not is_dataframe(data):
        raise UserError(f"Expected a pandas, Polars or Arrow table, but got {type(data).__name__}.")
    import narwhals

    frame = narwhals.from_native(data)
    eager_frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    return convert_arrow_table(eager_frame.to_arrow())


def convert_arrow_table(table: Any) -> pd.DataFrame:
    """Convert an Arrow table or record batch to pandas, dropping unnamed pandas index columns."""
    import pyarrow as pa

    def select_dtype(arrow_type: Any) -> Any:
        predicates = (getattr(pa.types, f"is_{name}") for name in _ARROW_BACKED_TYPES)
        is_arrow_backed = any(predicate(arrow_type) for predicate in predicates)
        return pd.ArrowDtype(arrow_type) if is_arrow_backed else None

    def decode_bytes(column: Any) -> Any:
        """Cast a binary `column` to strings if it is valid UTF-8."""
        if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            with suppress(pa.ArrowInvalid):
                return column.cast(pa.large_string())
        return column

    columns = [decode_bytes(column) for column in table.columns]
    frame = pa.table(columns, table.column_names).to_pandas(types_mapper=select_dtype)
    is_index_column = frame.columns.astype(str).str.startswith("__index_level_")
    return frame.loc[:, ~is_index_column]
