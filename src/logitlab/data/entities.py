"""Count the entities that share a value, which decides whether a model may store that value."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from logitlab.data.hashing import hash_keys
from logitlab.data.table import Table, assign_group_ids

MIN_ENTITY_COUNT = 10  # fewer groups, such as three hospitals, are not individuals


def find_entity_ids(table: Table) -> tuple[np.ndarray | None, str | None]:
    """Identify the entity of each row, from detected dependence, split.group or dataset.id.

    Returns:
        The entity ids, of shape (row_count,), or None if each row is its own entity; and the name
        of the id column, or None if there is none.
    """
    dependence = table.dependence
    if dependence:
        id_column = dependence.columns[0] if dependence.kind == "id" else None
        return dependence.group_ids, id_column
    for role in ("split.group", "dataset.id"):
        name = table.roles.get(role)
        if name and MIN_ENTITY_COUNT <= table.frame[name].nunique() < len(table.labels):
            return assign_group_ids(hash_keys(table.frame[name])), name
    return None, None


def count_entities(codes: np.ndarray, entity_ids: np.ndarray | None, code_count: int) -> np.ndarray:
    """Return the number of distinct entities with each code, of shape (code_count,).

    `codes` and `entity_ids` have shape (row_count,). Without `entity_ids`, count rows.
    """
    if entity_ids is not None:
        entity_code_pairs = pd.unique(entity_ids.astype(np.int64) * code_count + codes)
        codes = entity_code_pairs % code_count
    return np.bincount(codes, minlength=code_count)


def count_token_entities(has_token: csr_array, entity_ids: np.ndarray | None) -> np.ndarray:
    """Return the number of distinct entities with each token, of shape (token_count,).

    `has_token` has shape (row_count, token_count). Without `entity_ids`, count rows.
    """
    if entity_ids is not None:
        row_indices = np.arange(len(entity_ids))
        entity_has_row = csr_array((np.ones(len(row_indices), bool), (entity_ids, row_indices)))
        has_token = entity_has_row @ has_token
    return np.bincount(has_token.indices, minlength=has_token.shape[1])
