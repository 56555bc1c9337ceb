"""Parse the formatted columns `a` and `b` of a benchmark table with pandas, given their format."""

import pandas as pd


def read_formatted_csv(path: str, value_format: str) -> pd.DataFrame:
    """Read the CSV file at `path`. `value_format` is "money" or a strftime format."""
    frame = pd.read_csv(path)
    for column in ("a", "b"):
        if value_format == "money":
            frame[column] = frame[column].str.replace("$", "").str.replace(",", "").astype(float)
        else:
            frame[column] = pd.to_datetime(frame[column], format=value_format).astype("int64")
    return frame
