"""Explain predictions by the additive contribution of each effect to a class's logit.

An effect here is an entry of `Model.effect_groups`: one column, or one interaction of two.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import polars as pl

from logitlab.data.labels import match_classes
from logitlab.errors import UserError, format_list
from logitlab.explain.token_attribution import format_contributing_tokens
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns, to_clean_string

MAX_VALUE_LENGTH = 100  # in characters; a longer value is truncated beside its reason code


def to_class_logits(model: Model, outputs: np.ndarray) -> np.ndarray:
    """Convert logits, or contributions to them, from (output_count, ...) to (class_count, ...).

    With two classes, the result is each class's log odds. Softmax logits are centered at their mean
    over the classes, which changes no probability and credits a column for what it rules out.
    """
    if model.link == "sigmoid":
        return np.concatenate([-outputs, outputs])
    if model.link == "one-vs-rest":
        return outputs
    centered = outputs - outputs.mean(axis=0)
    return centered * 2 if len(outputs) == 2 else centered


def get_class_index(model: Model, label: object) -> int:
    """Return the index of the class `label`, in any spelling. Raise UserError if it is unknown."""
    (class_index,) = match_classes([to_clean_string(label)], model.classes)
    if class_index == len(model.classes):
        raise UserError(
            f"Cannot explain the unknown class {label}: the model's classes are "
            f"{format_list(model.classes)}."
        )
    return int(class_index)


def iter_contributions(model: Model, rows: pd.DataFrame) -> Iterator[np.ndarray]:
    """Yield each effect's class logits minus their training mean, (class_count, row_count)."""
    effect_logits = model.iter_contributions(rows, {})
    for logits, mean_logits in zip(effect_logits, _compute_mean_logits(model), strict=True):
        yield to_class_logits(model, logits - mean_logits[:, None])


def explain_predictions(model: Model, rows: pd.DataFrame, label: object = None) -> pd.DataFrame:
    """Return a frame with the column `(baseline)` and each effect's contribution.

    Each row sums to the logit of the class `label`, or by default to that of its predicted class.
    """
    if label is None:
        class_indices = model.select_class_indices(model.predict_log_probabilities(rows, {}))
    else:
        class_indices = np.full(len(rows), get_class_index(model, label))
    mean_logits = model.intercept + sum(_compute_mean_logits(model))
    baseline = to_class_logits(model, mean_logits)[class_indices]

    # An effect outside the minimal model is 0, and `rows` need not have its column.
    minimal_model = model.minimal_model
    contributions = dict.fromkeys(model.effect_groups, np.zeros(len(rows)))
    minimal_contributions = _compute_class_contributions(minimal_model, rows, class_indices)
    contributions.update(zip(minimal_model.effect_groups, minimal_contributions, strict=True))
    return pd.DataFrame(
        np.array([baseline, *contributions.values()]).T,
        index=rows.index,
        columns=["(baseline)", *model.effect_group_names.values()],
    )


def compute_reason_codes(
    model: Model,
    rows: pd.DataFrame,
    raw_rows: pd.DataFrame,
    class_indices: np.ndarray,
    reason_count: int,
    positive_only: bool,
) -> pd.DataFrame:
    """Return each row's effects with the largest absolute contributions to its class.

    Args:
        model: The model to explain.
        rows: Its input rows.
        raw_rows: The same rows as the file spells them. A column that is absent comes from `rows`.
        class_indices: (row_count,). The class to explain in each row.
        reason_count: The maximum number of reasons per row.
        positive_only: Whether to list only the positive contributions. A row with fewer than
            `reason_count` of them gets missing values.

    Returns:
        The columns `reason_N`, `value_N` and `contribution_N` for each rank N. A model with a text
        feature also has `words_N`: the tokens that contribute most to that reason.
    """
    contributions = _compute_class_contributions(model, rows, class_indices)
    column_keys = find_columns([feature.name for feature in model.features], rows.columns)
    tokens = _format_effect_tokens(model, rows, column_keys, class_indices, contributions)

    row_indices = np.arange(len(rows))
    top_indices = _rank_effects(contributions, positive_only)[:reason_count]
    top_contributions = contributions[top_indices, row_indices]
    if positive_only:
        is_positive = top_contributions > 0
        top_indices = np.where(is_positive, top_indices, -1)
        top_contributions = np.where(is_positive, top_contributions, np.nan)

    raw_columns = {
        name: raw_rows[key] if key in raw_rows else rows[key] for name, key in column_keys.items()
    }
    effect_keys = list(model.effect_groups)
    effect_names = pd.Series(list(model.effect_group_names.values())).array
    reasons = {}
    for rank, effect_indices in enumerate(top_indices, 1):
        reasons[f"reason_{rank}"] = effect_names.take(effect_indices, allow_fill=True)
        reasons[f"value_{rank}"] = _format_reason_values(raw_columns, effect_keys, effect_indices)
        reasons[f"contribution_{rank}"] = top_contributions[rank - 1]
        if tokens is not None:
            reasons[f"words_{rank}"] = pd.array(tokens[effect_indices, row_indices], "str")
    return pd.DataFrame(reasons, index=rows.index)


def _compute_mean_logits(model: Model) -> list[np.ndarray]:
    """Compute each effect's mean logits over the training rows, (output_count,)."""
    mean_logits = []
    for components in model.effect_groups.values():
        mean_logits.append(np.sum([component.mean_logits for component in components], axis=0))
    return mean_logits


def _compute_class_contributions(
    model: Model, rows: pd.DataFrame, class_indices: np.ndarray
) -> np.ndarray:
    """Compute the contributions to each row's class, (effect_count, row_count)."""
    row_indices = np.arange(len(rows))
    return np.array(
        [logits[class_indices, row_indices] for logits in iter_contributions(model, rows)]
    )


def _rank_effects(contributions: np.ndarray, is_signed: bool) -> np.ndarray:
    """Sort each row's effect indices by descending contribution: absolute, unless `is_signed`."""
    sort_keys = -contributions if is_signed else -np.abs(contributions)
    return np.argsort(sort_keys, axis=0, kind="stable")


def _format_effect_tokens(
    model: Model,
    rows: pd.DataFrame,
    column_keys: Mapping[str, object],
    class_indices: np.ndarray,
    contributions: np.ndarray,
) -> np.ndarray | None:
    """Format the tokens behind each text effect's contribution. Return None if there is no text.

    The result is (effect_count + 1, row_count). It is empty for any other effect, and at the last
    index, which the effect index -1 selects.
    """
    if not any(feature.tokens for feature in model.features):
        return None
    tokens = np.full((len(contributions) + 1, len(rows)), "", object)
    for effect_index, effect in enumerate(model.effects):
        if effect.feature.tokens:
            tokens[effect_index] = format_contributing_tokens(
                effect.feature,
                rows[column_keys[effect.feature.name]],
                to_class_logits(model, effect.coefficients.T),
                class_indices,
                np.where(contributions[effect_index] < 0, -1, 1),
            )
    return tokens


def _format_reason_values(
    raw_columns: Mapping[str, pd.Series],
    effect_keys: Sequence[tuple[str, ...]],
    effect_indices: np.ndarray,
) -> pd.Series:
    """Format each row's values in the columns of its effect. The effect index -1 gives a null."""
    # The rows are formatted in one chunk per effect. Position 0 of the chunks is the null.
    chunks = [pl.Series([None], dtype=pl.String)]
    positions = np.zeros(len(effect_indices), np.intp)
    next_position = 1
    row_counts = np.bincount(effect_indices + 1)[1:]
    for effect_index in np.flatnonzero(row_counts).tolist():
        row_indices = np.flatnonzero(effect_indices == effect_index)
        first_name, *other_names = effect_keys[effect_index]
        texts = _format_raw_values(raw_columns[first_name].iloc[row_indices])
        for name in other_names:
            texts = texts + "; " + _format_raw_values(raw_columns[name].iloc[row_indices])
        chunks.append(texts)
        positions[row_indices] = next_position + np.arange(len(row_indices))
        next_position += len(row_indices)
    return pd.array(pl.concat(chunks).gather(positions).to_arrow(), "str")


def _format_raw_values(raw_values: pd.Series) -> pl.Series:
    """Format values as a user would type them, with `(missing)` for a missing one."""
    if raw_values.dtype.kind == "f":
        texts = pl.Series(raw_values).fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    else:
        if raw_values.dtype == object:
            raw_values = raw_values.map(to_clean_string, na_action="ignore")
        texts = pl.Series(raw_values.astype("str")).str.strip_chars().replace("", None)
        truncated = texts.str.head(MAX_VALUE_LENGTH - 1) + "…"
        texts = truncated.zip_with(texts.str.len_chars() > MAX_VALUE_LENGTH, texts)
    return texts.fill_null("(missing)")
