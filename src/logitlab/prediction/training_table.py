"""Recognize the table that a saved model was trained on, in any row order or file format."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from logitlab.config.schema import DatasetSettings, ReadOptions
from logitlab.data.fingerprint import compute_fingerprints, compute_table_digest
from logitlab.data.table import Table, read_table
from logitlab.errors import UserError
from logitlab.io.source import get_table_reader
from logitlab.metadata import ModelMetadata
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, TIME
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns


def parse_table_for_model(table: Table, model: Model) -> Table:
    """Parse `table` with the features of `model`, so that its rows hash as they did in training."""
    time_features = []
    if ModelMetadata.from_model(model).is_format_1:  # which hashed a time of day as a category
        time_features = [
            Feature(name, CATEGORICAL)
            for name, column in table.columns.items()
            if column.feature.kind is TIME
        ]
    return table.parse_with_features([*time_features, *model.input_features])


def matches_training_digest(table: Table, metadata: ModelMetadata) -> bool:
    """Return whether `table` has exactly the rows of the training table, in any order."""
    columns = find_columns(metadata.split_recipe["columns"], table.columns)
    row_hashes = compute_fingerprints(table, list(columns.values())).name_value_hashes
    if metadata.is_format_1:  # whose digest includes the duplicate rows
        row_hashes = np.append(row_hashes, row_hashes[table.duplicates.original_indices])
    return bool(compute_table_digest(row_hashes) == metadata.comparison_key["digest"])


def is_training_table(
    model: Model,
    data: Path | pd.DataFrame,
    read_options: ReadOptions,
    roles: Mapping[str, str],
    class_sizes: list[int],
) -> bool:
    """Return whether `data` is the training table of `model`.

    This reads `data` again with the training settings, unless `class_sizes`, its number of rows in
    each class, already rules it out.
    """
    metadata = ModelMetadata.from_model(model)
    if metadata.class_sizes and class_sizes != metadata.class_sizes:
        return False
    if sum(class_sizes) < metadata.row_count:
        return False

    is_frame = isinstance(data, pd.DataFrame)
    settings = {
        **metadata.config["dataset"],
        # The read options are this file's, but an unset convention keeps its training value.
        **read_options.model_dump(exclude={"decimal", "dayfirst"}),
        **read_options.model_dump(exclude_none=True),
        "path": "table" if is_frame else str(data),
        "target": roles.get("dataset.target", model.target),
        "positive": None,
    }
    try:
        table = read_table(
            DatasetSettings(**settings),
            metadata.comparison_key.get("split.group"),
            metadata.comparison_key.get("split.time"),
            get_table_reader(data if is_frame else None),
        )
        return matches_training_digest(parse_table_for_model(table, model), metadata)
    except UserError:  # the training settings name a column that `data` does not have
        return False
