"""Find the tokens of each row's text that contribute most to its logit."""

import numpy as np
import pandas as pd

from logitlab.runtime.feature import Feature
from logitlab.runtime.tokenizer import START_TOKEN, TokenSpans, iter_normalized_batches

TOKEN_SEPARATOR = " | "
MAX_TOKEN_COUNT = 3  # listed per row
MAX_CANDIDATE_COUNT = 2 * MAX_TOKEN_COUNT  # per row, before overlapping tokens are merged
MIN_RELATIVE_CONTRIBUTION = 0.1  # a listed token exceeds this fraction of its row's largest

_Span = tuple[int, int]  # start and end offsets in `TokenSpans.joined_text`


def format_contributing_tokens(
    feature: Feature,
    raw_values: pd.Series,
    coefficients: np.ndarray,
    class_indices: np.ndarray,
    signs: np.ndarray,
) -> list[str]:
    """Format each row's tokens with the largest contributions in the direction of its sign.

    Args:
        feature: A text feature.
        raw_values: (row_count,). Its texts.
        coefficients: (class_count, token_count).
        class_indices: (row_count,). The class to explain in each row.
        signs: (row_count,). 1 for the tokens that raise the logit, or -1 for those that lower it.

    Returns:
        For each row, up to MAX_TOKEN_COUNT tokens, joined by TOKEN_SEPARATOR.
    """
    formatted_rows: list[str] = []
    for texts in iter_normalized_batches(raw_values, feature.normalizes_dotted_i):
        batch = slice(len(formatted_rows), len(formatted_rows) + len(texts))
        tokens = TokenSpans.from_texts(texts)
        contributions = _compute_token_contributions(
            feature, tokens, coefficients, class_indices[batch], signs[batch]
        )
        joined_text = tokens.joined_text
        for spans in _select_top_spans(tokens, contributions, len(texts)):
            names = [
                joined_text[start:end].removeprefix(START_TOKEN)
                for start, end in spans[:MAX_TOKEN_COUNT]
            ]
            formatted_rows.append(TOKEN_SEPARATOR.join(names))
    return formatted_rows


def _compute_token_contributions(
    feature: Feature,
    tokens: TokenSpans,
    coefficients: np.ndarray,
    class_indices: np.ndarray,
    signs: np.ndarray,
) -> np.ndarray:
    """Compute the coefficient of each occurrence in `tokens`, times its row's sign.

    Only a token's first occurrence in a row counts. A stem's coefficient is added to the unigram
    that it comes from, and a bare START_TOKEN gets 0.
    """
    term_indices = feature.token_hash_index.get_indexer(tokens.hashes)
    occurrences = np.flatnonzero(term_indices >= 0)
    row_term_keys = tokens.row_indices[occurrences] << 32 | term_indices[occurrences]
    occurrences = occurrences[~pd.Series(row_term_keys).duplicated()]

    row_indices = tokens.row_indices[occurrences]
    is_stem = occurrences >= tokens.ngram_count
    target_indices = np.where(is_stem, tokens.first_unigram_indices[occurrences], occurrences)
    row_coefficients = coefficients[class_indices[row_indices], term_indices[occurrences]]
    contributions = np.bincount(
        target_indices, row_coefficients * signs[row_indices], len(term_indices)
    )
    is_single_character = tokens.end_offsets - tokens.start_offsets == 1
    is_text_start = tokens.code_points[tokens.start_offsets] == ord(START_TOKEN)
    contributions[is_single_character & is_text_start] = 0
    return contributions


def _select_top_spans(
    tokens: TokenSpans, contributions: np.ndarray, row_count: int
) -> list[list[_Span]]:
    """Return each row's spans with large positive `contributions`, the largest first."""
    order = np.flatnonzero(contributions > 0)
    order = order[np.lexsort((-contributions[order], tokens.row_indices[order]))]
    sorted_row_indices = tokens.row_indices[order]
    row_starts = np.searchsorted(sorted_row_indices, sorted_row_indices)
    ranks = np.arange(len(order)) - row_starts
    is_large = contributions[order] > MIN_RELATIVE_CONTRIBUTION * contributions[order[row_starts]]
    selected = order[(ranks < MAX_CANDIDATE_COUNT) & is_large]

    spans_by_row: list[list[_Span]] = [[] for _ in range(row_count)]
    for row_index, start, end in zip(
        tokens.row_indices[selected].tolist(),
        tokens.start_offsets[selected].tolist(),
        tokens.end_offsets[selected].tolist(),
        strict=True,
    ):
        _merge_span(spans_by_row[row_index], start, end)
    return spans_by_row


def _merge_span(spans: list[_Span], start: int, end: int) -> None:
    """Append a span to `spans` in place, or merge it with the spans that it overlaps.

    Overlapping tokens, such as `not` and `not good`, become one span at the index of the first.
    """
    overlap_indices = [
        index
        for index, (other_start, other_end) in enumerate(spans)
        if start < other_end and other_start < end
    ]
    for index in reversed(overlap_indices):
        other_start, other_end = spans.pop(index)
        start = min(start, other_start)
        end = max(end, other_end)
    spans.insert(overlap_indices[0] if overlap_indices else len(spans), (start, end))
