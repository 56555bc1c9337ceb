"""Group the dependent rows of an evaluated file, for cluster-robust confidence intervals."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.data.column_names import is_entity_id_name
from logitlab.data.comparable_values import compute_comparable_values, find_recurring_rows
from logitlab.data.dependence import MIN_NAMED_ID_CARDINALITY, hash_groups
from logitlab.data.duplicates import find_original_indices, has_enough_duplicates
from logitlab.data.table import assign_group_ids
from logitlab.errors import format_list
from logitlab.metadata import ModelMetadata
from logitlab.prediction.file_predictions import FilePredictions
from logitlab.prediction.predict import BatchPredictor
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

MAX_LISTED_COLUMN_COUNT = 6  # link columns that a note names


class RowGroups(NamedTuple):
    """Each row's group, or None if all rows are independent, and `notes` on the grouping."""

    group_ids: np.ndarray | None
    notes: list[str]


def list_id_columns(
    model: Model,
    model_metadata: Sequence[ModelMetadata],
    group_column: str | None,
    index_names: Sequence[str],
) -> dict[str, int]:
    """Map each candidate id column to the minimum number of distinct ids that it must have.

    `group_column`, or else the columns that grouped the training rows, comes first. Unused columns
    that are named like an id follow, because a customer's id that never repeated in training may
    do so in a file of several months.
    """
    if group_column:
        known_columns = [group_column]
    else:
        known_columns = [metadata.split_recipe["unit"] for metadata in model_metadata]
    min_id_counts = {name: 1 for name in known_columns if name}
    feature_names = {feature.name for feature in model.features}
    for name in [*model.training_columns, *index_names]:
        if is_entity_id_name(name) and name not in feature_names:
            min_id_counts.setdefault(name, MIN_NAMED_ID_CARDINALITY)
    return min_id_counts


def list_link_columns(metadata: ModelMetadata) -> list[str]:
    """Return the columns that linked the training rows, if no id did."""
    recipe = metadata.split_recipe
    return list(recipe["links"]["columns"]) if "links" in recipe else []


def find_row_groups(
    file: FilePredictions,
    id_columns: Mapping[str, int],
    uses_links: bool,
    create_predictor: Callable[[], BatchPredictor],
) -> RowGroups:
    """Group the rows by an id, else by the link columns of training, else as duplicates.

    Args:
        id_columns: The result of `list_id_columns`.
        uses_links: Whether the link columns may be used.
        create_predictor: Returns a new predictor, with which the file can be read again.
    """
    notes = []
    for name, min_id_count in id_columns.items():
        group_ids = file.find_group_ids(name, min_id_count)
        if group_ids is not None:
            return _describe_groups(group_ids, f"by {name}")
        is_known_id = min_id_count < MIN_NAMED_ID_CARDINALITY
        if is_known_id and name not in file.resolved_columns:
            notes = [
                f"The file has no {name}, so the confidence intervals cannot be clustered by it."
            ]

    group_ids = _group_linked_rows(file) if uses_links else None
    if group_ids is not None:
        columns = format_list(list_link_columns(file.predictor.metadata), MAX_LISTED_COLUMN_COUNT)
        return _describe_groups(group_ids, f"by the rows that are linked by {columns}")

    group_ids = _group_duplicate_rows(file, create_predictor)
    if group_ids is not None:
        distinct_count = len(pd.unique(group_ids))
        notes.append(
            f"{len(group_ids) - distinct_count:,} rows are duplicates, so the confidence intervals "
            f"are those of {distinct_count:,} distinct rows."
        )
    return RowGroups(group_ids, notes)


def _describe_groups(group_ids: np.ndarray, criterion: str) -> RowGroups:
    group_count = len(pd.unique(group_ids))
    note = f"The confidence intervals are clustered {criterion} ({group_count:,} groups)."
    return RowGroups(group_ids, [note])


def _group_linked_rows(file: FilePredictions) -> np.ndarray | None:
    """Link rows as training did. Return None if a link column is absent or no rows are linked."""
    metadata = file.predictor.metadata
    link_columns = list_link_columns(metadata)
    if not link_columns or not set(link_columns) <= file.resolved_columns.keys():
        return None
    features_by_name = {feature.name: feature for feature in file.hashing_model.input_features}
    comparable_values = {}
    for name in link_columns:
        feature = features_by_name.get(name, Feature(name, CATEGORICAL))
        comparable_values[name] = compute_comparable_values(feature, file.get_column(name))
    radius = metadata.split_recipe["links"]["radius"]
    group_hashes = hash_groups(comparable_values, radius, find_recurring_rows(file.row_hashes))
    group_ids = assign_group_ids(group_hashes)
    group_count = group_ids.max() + 1
    return group_ids if group_count < len(group_ids) else None


def _group_duplicate_rows(
    file: FilePredictions, create_predictor: Callable[[], BatchPredictor]
) -> np.ndarray | None:
    """Return the index of each row's original, or None if the file has no duplicates.

    This reads the file again, but only if enough row hashes repeat, which is rare.
    """
    labels = file.predictions.labels
    if not has_enough_duplicates(file.row_hashes + labels.astype(np.uint64), len(labels)):
        return None
    features = file.hashing_model.input_features
    columns = find_columns([feature.name for feature in features], file.head_frame.columns)
    chunks = create_predictor().read_frames()
    frame = pd.concat(parsed_frame[list(columns.values())] for _, parsed_frame in chunks)
    return find_original_indices(frame.set_axis(list(columns), axis=1), labels, features, [])
