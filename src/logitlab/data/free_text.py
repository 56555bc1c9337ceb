"""Distinguish free text from names, ids and categories, and build its document-term matrix."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, get_index_dtype

from logitlab.data.column_names import is_name_column
from logitlab.runtime.tokenizer import (
    STEM_SUFFIX,
    TokenSpans,
    deduplicate_row_tokens,
    is_unspaced_script,
    iter_normalized_batches,
)

REASON_EMPTY_VOCABULARY = "text with no frequent token"
DEFAULT_MIN_DOCUMENT_COUNT = 5  # the rows that a token must occur in to enter the vocabulary
MAX_TOKEN_LENGTH = 40  # in characters; a longer token is a key or a URL

# Words are counted in the first MAX_SAMPLED_LENGTH characters of at most MAX_SAMPLE_SIZE values.
MAX_SAMPLE_SIZE = 300
MAX_SAMPLED_LENGTH = 200
# The mean word count above which values are text: if they rarely repeat, and if they do repeat.
PHRASE_WORD_THRESHOLD = 2.5
SENTENCE_WORD_THRESHOLD = 5
# Up to this number of distinct sentences, or this many per row, they are levels of a category.
MAX_SENTENCE_LEVEL_COUNT = 50
MAX_SENTENCE_LEVELS_PER_ROW = 0.05
# Values also count as rarely repeating if over this fraction of the rows have a unique value.
SINGLETON_FRACTION_THRESHOLD = 0.25
# The most frequent values of a text column may be blanks or placeholders, such as "no comment".
PLACEHOLDER_COUNT = 3
MAX_LOW_CARDINALITY = 20  # distinct values; more may be ids or text
MIN_ALL_UNIQUE_ROW_COUNT = 5  # fewer rows can all differ by chance
MAX_LOWERCASE_FRACTION = 0.1  # of the words in a column of proper names


def is_high_cardinality(distinct_count: int, row_count: int) -> bool:
    """Return whether `row_count` rows have too many distinct values to be a category."""
    if distinct_count == row_count and row_count >= MIN_ALL_UNIQUE_ROW_COUNT:
        return True
    return distinct_count > max(MAX_LOW_CARDINALITY, row_count / 2)


def is_free_text(raw_values: pd.Series) -> bool:
    """Return whether `raw_values` are phrases that rarely repeat, or many distinct sentences."""
    if raw_values.dtype.kind not in "OU":
        return False
    value_counts = raw_values.value_counts()
    value_counts = value_counts[value_counts > 0]
    if len(value_counts) > MAX_LOW_CARDINALITY and value_counts.iloc[0] > 1:
        value_counts = value_counts.iloc[PLACEHOLDER_COUNT:]
    distinct_count = len(value_counts)
    row_count = value_counts.sum()
    singleton_count = (value_counts == 1).sum()

    singleton_threshold = max(MAX_SENTENCE_LEVEL_COUNT, SINGLETON_FRACTION_THRESHOLD * row_count)
    if is_high_cardinality(distinct_count, row_count) or singleton_count > singleton_threshold:
        word_threshold = PHRASE_WORD_THRESHOLD
    elif distinct_count > max(MAX_SENTENCE_LEVEL_COUNT, MAX_SENTENCE_LEVELS_PER_ROW * row_count):
        word_threshold = SENTENCE_WORD_THRESHOLD
    else:
        return False
    sample = value_counts.index[:: 1 + distinct_count // MAX_SAMPLE_SIZE]
    mean_word_count = np.mean([count_words(str(text)) for text in sample])
    return bool(mean_word_count > word_threshold)


def contains_proper_names(raw_values: pd.Series) -> bool:
    """Return whether a column with a name such as `surname` has almost no lowercase words."""
    if not is_name_column(str(raw_values.name)):
        return False
    non_missing = raw_values.dropna()
    sample = non_missing.iloc[:: 1 + len(non_missing) // MAX_SAMPLE_SIZE]
    text = " ".join(str(raw_value)[:MAX_SAMPLED_LENGTH] for raw_value in sample)
    lowercase_count = sum(word[0].islower() for word in re.findall(r"\w+", text))
    return lowercase_count < MAX_LOWERCASE_FRACTION * len(text.split())


def count_words(text: str) -> float:
    """Count the words in the first `MAX_SAMPLED_LENGTH` characters of `text`.

    Two characters of an unspaced script, such as Chinese, count as one word.
    """
    text = text[:MAX_SAMPLED_LENGTH]
    unspaced_characters = "" if text.isascii() else "".join(filter(is_unspaced_script, text))
    spaced_text = text.translate(dict.fromkeys(map(ord, unspaced_characters), " "))
    return len(unspaced_characters) / 2 + sum(map(_is_word, spaced_text.split()))


def _is_word(substring: str) -> bool:
    """Return whether `substring` has a letter, and neither a digit nor an @."""
    return bool(re.search(r"[^\W\d_]", substring) and not re.search(r"[\d@]", substring))


def is_nonempty_text(raw_values: pd.Series) -> np.ndarray:
    """Return a mask of the `raw_values` that are not empty after normalization."""
    batches = iter_normalized_batches(raw_values)
    return np.array([bool(text) for texts in batches for text in texts], bool)


@dataclass(frozen=True)
class Corpus:
    """A binary document-term matrix.

    Attributes:
        has_token: Whether each row contains each token, shape `(row_count, token_count)`.
        vocabulary: The tokens, shape `(token_count,)`.
    """

    has_token: csr_array
    vocabulary: np.ndarray

    @classmethod
    def from_texts(
        cls, raw_values: pd.Series, min_count: int = DEFAULT_MIN_DOCUMENT_COUNT
    ) -> Corpus:
        """Tokenize `raw_values`, and keep the tokens that occur in at least `min_count` rows."""
        with ThreadPoolExecutor(2) as pool:
            batches = iter_normalized_batches(raw_values)
            chunks = list(pool.map(_TokenizedChunk.from_texts, batches, buffersize=4))
        vocabulary, vocabulary_indices_by_chunk = _build_vocabulary(chunks, min_count)

        column_indices_by_chunk = []
        row_lengths_by_chunk = []
        for chunk, vocabulary_indices in zip(chunks, vocabulary_indices_by_chunk, strict=True):
            column_indices = vocabulary_indices[chunk.token_indices]
            is_in_vocabulary = column_indices >= 0
            column_indices_by_chunk.append(column_indices[is_in_vocabulary])
            row_lengths_by_chunk.append(
                np.bincount(chunk.row_indices[is_in_vocabulary], minlength=chunk.row_count)
            )
        indices = np.concatenate(column_indices_by_chunk)
        indptr = np.cumsum(np.concatenate([[0], *row_lengths_by_chunk]))
        indptr = indptr.astype(get_index_dtype(maxval=len(indices)))
        shape = len(raw_values), len(vocabulary)
        has_token = csr_array((np.ones(len(indices), bool), indices, indptr), shape)
        return cls(has_token, np.array(vocabulary, object))


def _build_vocabulary(
    chunks: list[_TokenizedChunk], min_count: int
) -> tuple[list[str], list[np.ndarray]]:
    """Select the tokens that occur in at least `min_count` rows of all `chunks`.

    Returns:
        The vocabulary, and for each chunk the vocabulary index of each of its `token_hashes`,
        or -1 for a token that is not in the vocabulary.
    """
    token_ids, unique_hashes = pd.factorize(
        np.concatenate([chunk.token_hashes for chunk in chunks])
    )
    document_counts = np.bincount(
        token_ids, np.concatenate([chunk.document_counts for chunk in chunks])
    )
    chunk_ends = np.cumsum([len(chunk.token_hashes) for chunk in chunks])
    token_ids_by_chunk = np.split(token_ids, chunk_ends[:-1])

    vocabulary: list[str] = []
    vocabulary_indices = np.full(len(unique_hashes), -1, np.int32)  # by token id
    for chunk, chunk_token_ids in zip(chunks, token_ids_by_chunk, strict=True):
        is_frequent = document_counts[chunk_token_ids] >= min_count
        new_indices = np.flatnonzero(is_frequent & (vocabulary_indices[chunk_token_ids] < 0))
        new_token_ids = chunk_token_ids[new_indices]
        vocabulary_indices[new_token_ids] = len(vocabulary) + np.arange(len(new_token_ids))
        vocabulary += chunk.get_tokens(new_indices)
    return vocabulary, [vocabulary_indices[ids] for ids in token_ids_by_chunk]


@dataclass(frozen=True)
class _TokenizedChunk:
    """The tokens of a batch of rows. `token_count` is the number of distinct tokens in the batch.

    Attributes:
        text: The rows' joined text.
        row_indices: The row of each distinct (row, token) pair, shape `(pair_count,)`.
        token_indices: The token of each pair, as an index into `token_hashes`.
        token_hashes: The hash of each token, shape `(token_count,)`.
        document_counts: The number of rows that contain each token, or 0 if it is too long.
        token_spans: The start and end in `text` of one occurrence of each token, and whether it
            is a stem, shape `(token_count, 3)`.
    """

    text: str
    row_count: int
    row_indices: np.ndarray
    token_indices: np.ndarray
    token_hashes: np.ndarray
    document_counts: np.ndarray
    token_spans: np.ndarray

    @classmethod
    def from_texts(cls, texts: list[str]) -> _TokenizedChunk:
        occurrences = TokenSpans.from_texts(texts)
        token_ids, token_hashes = pd.factorize(occurrences.hashes)
        occurrence_indices = np.zeros(len(token_hashes), int)  # one occurrence of each token
        occurrence_indices[token_ids] = np.arange(len(token_ids))
        starts = occurrences.start_offsets[occurrence_indices]
        ends = occurrences.end_offsets[occurrence_indices]
        is_stem = occurrence_indices >= occurrences.ngram_count

        row_indices, token_indices = deduplicate_row_tokens(occurrences.row_indices, token_ids)
        document_counts = np.bincount(token_indices, minlength=len(token_hashes)).astype(np.int32)
        document_counts[ends - starts > MAX_TOKEN_LENGTH] = 0
        return cls(
            text=occurrences.joined_text,
            row_count=len(texts),
            row_indices=row_indices,
            token_indices=token_indices,
            token_hashes=token_hashes,
            document_counts=document_counts,
            token_spans=np.c_[starts, ends, is_stem].astype(np.int32),
        )

    def get_tokens(self, token_indices: np.ndarray) -> list[str]:
        return [
            self.text[start:end] + (STEM_SUFFIX if is_stem else "")
            for start, end, is_stem in self.token_spans[token_indices].tolist()
        ]
