"""Rank the tokens of each text feature by their contribution to each class."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.explain.contributions import to_class_logits
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.model import Label, Model
from logitlab.runtime.tokenizer import (
    START_TOKEN,
    STEM_LENGTHS,
    STEM_SUFFIX,
    compute_l2_scale,
    is_alphabetic,
    is_unspaced_script,
)

MAX_TOKEN_COUNT = 12  # listed per class
MAX_CANDIDATE_COUNT = 10 * MAX_TOKEN_COUNT  # per class, before near-duplicates are removed
# The rank is by contribution * row_count ** ROW_COUNT_EXPONENT, so that neither a rare token nor a
# frequent but weak one comes first.
ROW_COUNT_EXPONENT = 0.25
# A token is a fragment if a longer token that contains it has over this fraction of its row count.
FRAGMENT_ROW_FRACTION = 0.8

# By column name: the vocabulary index and the term value of each token in each row.
TokenOccurrences = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class TopTokens:
    """The top `tokens` of the text `column` for the class `label`.

    Attributes:
        row_counts: The number of rows that have each token.
        contributions: Each token's mean contribution to the class's logit in those rows, including
            that of its stems.
    """

    column: str
    label: Label
    tokens: list[str]
    row_counts: list[int]
    contributions: list[float]


def iter_top_tokens(
    model: Model, frame: pd.DataFrame, token_occurrences: TokenOccurrences
) -> Iterator[TopTokens]:
    """Yield the top tokens of each text feature and class.

    The tokens of a feature that is not in `token_occurrences` are counted in `frame`.
    """
    for effect in model.effects:
        feature = effect.feature
        if not feature.tokens:
            continue
        if feature.name in token_occurrences:
            token_indices, term_values = token_occurrences[feature.name]
        else:
            token_indices, term_values = _find_occurrences(feature, frame[feature.name])
        token_count = len(feature.tokens)
        row_counts = np.bincount(token_indices, minlength=token_count)
        mean_values = np.bincount(token_indices, term_values, token_count) / np.maximum(
            row_counts, 1
        )
        class_contributions = (
            to_class_logits(model, _merge_stem_coefficients(effect).T) * mean_values
        )
        for label, contributions in zip(model.classes, class_contributions, strict=True):
            top_indices = _select_top_indices(feature.tokens, row_counts, contributions)
            yield TopTokens(
                column=feature.name,
                label=label,
                tokens=[feature.tokens[index] for index in top_indices],
                row_counts=row_counts[top_indices].tolist(),
                contributions=contributions[top_indices].tolist(),
            )


def _find_occurrences(feature: Feature, raw_values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the entry of `TokenOccurrences` for the texts `raw_values`."""
    bag = feature.encode_text(raw_values)
    row_values = compute_l2_scale(np.bincount(bag.row_indices))
    return bag.token_indices, row_values[bag.row_indices]


def _select_top_indices(
    tokens: Sequence[str], row_counts: np.ndarray, contributions: np.ndarray
) -> list[int]:
    """Return the indices of the highest-ranked tokens with positive `contributions`.

    Omit fragments, and any token that differs from a higher-ranked one only by punctuation.
    """
    order = np.argsort(-contributions * row_counts**ROW_COUNT_EXPONENT, kind="stable")
    order = order[:MAX_CANDIDATE_COUNT]
    candidates = order[contributions[order] > 0].tolist()
    indices_by_key: dict[str, int] = {}
    for index in candidates:
        if not _is_fragment(index, candidates, tokens, row_counts):
            key = " ".join(re.findall(r"\w+", tokens[index])) or tokens[index]
            indices_by_key.setdefault(key, index)
    return list(indices_by_key.values())[:MAX_TOKEN_COUNT]


def _is_fragment(
    index: int, candidates: Sequence[int], tokens: Sequence[str], row_counts: np.ndarray
) -> bool:
    """Return whether a token mostly occurs inside a longer candidate in an unspaced script."""
    return any(
        other_index != index
        and is_unspaced_script(tokens[other_index][-1])
        and tokens[index] in tokens[other_index]
        and row_counts[other_index] > FRAGMENT_ROW_FRACTION * row_counts[index]
        for other_index in candidates
    )


def _merge_stem_coefficients(effect: Effect) -> np.ndarray:
    """Return the coefficients, (token_count, output_count), with each stem's added to its unigrams.

    The stems themselves and START_TOKEN get 0.
    """
    tokens = effect.feature.tokens
    stem_indices = {
        token.removesuffix(STEM_SUFFIX): index
        for index, token in enumerate(tokens)
        if token.endswith(STEM_SUFFIX)
    }
    merged = effect.coefficients.copy()
    for stem_length in STEM_LENGTHS:
        indices = np.array([_find_stem_index(token, stem_length, stem_indices) for token in tokens])
        has_stem = indices >= 0
        merged[has_stem] += effect.coefficients[indices[has_stem]]
    start_indices = [index for index, token in enumerate(tokens) if token == START_TOKEN]
    merged[[*stem_indices.values(), *start_indices]] = 0
    return merged


def _find_stem_index(token: str, stem_length: int, stem_indices: Mapping[str, int]) -> int:
    """Return the vocabulary index of the token's stem of `stem_length` characters, or -1."""
    if len(token) >= stem_length and (token.isalnum() or is_alphabetic(token)):
        return stem_indices.get(token[:stem_length], -1)
    return -1
