"""Tokenize free text into hashed n-grams and stems.

A *unigram* is a run of letters and digits, or a single symbol: a punctuation mark, an emoji, or a
character of a script whose words have no spaces between them or have attached suffixes. The
*tokens* of a text are its unigrams, its bigrams, its short trigrams, and the stems (prefixes) of
its long unigrams. Every token is a substring of the text, so it is identified by a polynomial hash
of its code points, and no string is created for it.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from .normalization import MISSING_MARKERS, normalize_dotted_i, normalize_unicode, to_clean_string

MAX_TEXT_LENGTH = 20_000  # characters; the rest of a text is ignored
STEM_LENGTHS = (4, 6)  # prefix lengths; a word's inflected forms share these prefixes
STEM_SUFFIX = "…"  # distinguishes a stem from a unigram with the same letters
START_TOKEN = "^"  # the first unigram of every text that is not missing
_MAX_TRIGRAM_LENGTH = 4  # characters, so trigrams mostly arise in scripts without spaces
_MIN_MASKED_DIGIT_COUNT = 5  # such a run may be a phone or account number, so it becomes zeros
_BATCH_CHARACTER_COUNT = 2**18  # characters tokenized at a time
_HASH_BASE = 0x9E3779B97F4A7C15  # odd, and therefore invertible modulo 2^64
_INVERSE_HASH_BASE = pow(_HASH_BASE, -1, 2**64)
_UNSPACED_SCRIPT_PATTERN = re.compile(
    r"CJK|HIRAGANA|KATAKANA|IDEOGRAPHIC|HANGUL|THAI|LAO|KHMER|MYANMAR"
)
# Character classes. The order matters: classes from `_LETTER` upward form runs.
_SEPARATOR, _SYMBOL, _LETTER, _DIGIT = range(4)


def is_unspaced_script(character: str) -> bool:
    """Return whether `character` is of a script in which each character is a unigram."""
    return bool(_UNSPACED_SCRIPT_PATTERN.match(unicodedata.name(character, "")))


def is_alphabetic(token: str) -> bool:
    """Return whether `token` has only letters. Unlike `isalpha`, accept Indic vowel signs."""
    return token.isalpha() or all(unicodedata.category(character)[0] in "LM" for character in token)


def encode_code_points(text: str) -> np.ndarray:
    """Return the code points of `text` as a read-only uint32 array."""
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


@lru_cache(8)
def _compute_powers(base: int, max_exponent: int) -> np.ndarray:
    """Return base^0, ..., base^max_exponent modulo 2^64."""
    return np.cumprod(np.r_[np.uint64(1), np.full(max_exponent, base, np.uint64)])


def hash_spans(code_points: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the uint64 hash of `code_points[start:end]` for each of `starts` and `ends`.

    The hash of a span s is sum_i s[i] * base^i, modulo 2^64. It is computed from the prefix sums P
    of `code_points[j] * base^j`, as (P[end] - P[start]) * base^-start.
    """
    length = len(code_points)
    max_exponent = 1 << length.bit_length()  # a power of 2, so that cached powers are reused
    prefix_sums = np.zeros(length + 1, np.uint64)
    powers = _compute_powers(_HASH_BASE, max_exponent)
    np.cumsum(code_points * powers[:length], out=prefix_sums[1:])
    inverse_powers = _compute_powers(_INVERSE_HASH_BASE, max_exponent)
    return (prefix_sums[ends] - prefix_sums[starts]) * inverse_powers[starts]


def iter_normalized_batches(
    raw_values: pd.Series, normalizes_dotted_i: bool = True
) -> Iterator[list[str]]:
    """Yield the texts of `raw_values` in order, in batches of bounded total length.

    Each text is truncated, Unicode-normalized, case-folded and prefixed with `START_TOKEN`. A
    missing value becomes ''. An empty column yields one empty batch.
    """
    batch: list[str] = []
    character_count = 0
    for raw_value in raw_values.astype(object).to_numpy(na_value=""):
        text = raw_value if isinstance(raw_value, str) else to_clean_string(raw_value)
        text = normalize_unicode(text[:MAX_TEXT_LENGTH])
        text = text.strip()[:MAX_TEXT_LENGTH].casefold()  # normalization can lengthen a text
        if normalizes_dotted_i:
            text = normalize_dotted_i(text)
        text = "" if text in MISSING_MARKERS else START_TOKEN + text
        batch.append(text)
        character_count += 1 + len(text)
        if character_count > _BATCH_CHARACTER_COUNT:
            yield batch
            batch = []
            character_count = 0
    if batch or not len(raw_values):
        yield batch


@lru_cache(2**16)
def _classify_code_point(code_point: int) -> int:
    character = chr(code_point)
    category = unicodedata.category(character)
    if category[0] in "ZC" or unicodedata.name(character, "").startswith("VARIATION"):
        return _SEPARATOR
    if category[0] in "PS" or is_unspaced_script(character):
        return _SYMBOL
    return _DIGIT if category == "Nd" else _LETTER


def _classify_characters(code_points: np.ndarray) -> np.ndarray:
    """Return the class of each character. An apostrophe between two letters is a letter."""
    lookup_table = np.bincount(code_points)
    unique_code_points = np.flatnonzero(lookup_table)
    lookup_table[unique_code_points] = list(map(_classify_code_point, unique_code_points.tolist()))
    classes = lookup_table.astype(np.uint8)[code_points]
    apostrophes = np.flatnonzero(code_points == ord("'"))
    is_inside_word = (classes[apostrophes - 1] == _LETTER) & (classes[apostrophes + 1] == _LETTER)
    classes[apostrophes[is_inside_word]] = _LETTER
    return classes


def _mask_long_numbers(code_points: np.ndarray, classes: np.ndarray) -> None:
    """Overwrite every run of at least `_MIN_MASKED_DIGIT_COUNT` digits with zeros, in place."""
    digit_offsets = np.flatnonzero(classes == _DIGIT)
    lag = _MIN_MASKED_DIGIT_COUNT - 1
    is_window_start = digit_offsets[lag:] - digit_offsets[:-lag] == lag
    window_starts = digit_offsets[:-lag][is_window_start]
    code_points[window_starts[:, None] + np.arange(_MIN_MASKED_DIGIT_COUNT)] = ord("0")


def _find_unigrams(texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Concatenate `texts` and locate their unigrams.

    Returns:
        `(code_points, starts, ends, row_indices)`, of which the last three have one entry per
        unigram. In `code_points`, long numbers are masked, and the separators between two unigrams
        are collapsed to one space, so that the hash of an n-gram does not depend on them.
    """
    # With a space at both ends, every other character has two neighbors.
    code_points = encode_code_points(" ".join(["", *texts, ""])).copy()
    classes = _classify_characters(code_points)
    _mask_long_numbers(code_points, classes)

    is_boundary = np.minimum(classes[:-1], classes[1:]) < _LETTER  # between characters i and i + 1
    starts = np.flatnonzero((classes[1:] != _SEPARATOR) & is_boundary) + 1
    ends = np.flatnonzero((classes[:-1] != _SEPARATOR) & is_boundary) + 1
    text_offsets = np.cumsum([1, *(1 + len(text) for text in texts)])
    unigram_counts = np.diff(np.searchsorted(starts, text_offsets))
    row_indices = np.repeat(np.arange(len(texts)), unigram_counts)

    code_points[ends[classes[ends] == _SEPARATOR]] = ord(" ")
    repeated_separators = np.flatnonzero(np.maximum(classes[:-1], classes[1:]) == _SEPARATOR) + 1
    if len(repeated_separators):
        shifts = np.searchsorted(repeated_separators, starts)
        code_points = np.delete(code_points, repeated_separators)
        starts -= shifts
        ends -= shifts
    return code_points, starts, ends, row_indices


class TokenSpans(NamedTuple):
    """The tokens of a batch of texts, in the order unigrams, bigrams, trigrams, stems.

    Token i is `code_points[start_offsets[i]:end_offsets[i]]`.

    Attributes:
        row_indices: For each token, the index of its text in the batch.
        first_unigram_indices: For each token, the index of the unigram at which it starts.
        ngram_count: The number of tokens that precede the stems.
    """

    code_points: np.ndarray
    start_offsets: np.ndarray
    end_offsets: np.ndarray
    row_indices: np.ndarray
    first_unigram_indices: np.ndarray
    ngram_count: int

    @classmethod
    def from_texts(cls, texts: list[str]) -> "TokenSpans":
        """Tokenize one batch from `iter_normalized_batches`."""
        code_points, starts, ends, row_indices = _find_unigrams(texts)
        bigram_indices = np.flatnonzero(row_indices[1:] == row_indices[:-1])
        is_short_trigram = ends[2:] - starts[:-2] <= _MAX_TRIGRAM_LENGTH
        trigram_indices = np.flatnonzero((row_indices[2:] == row_indices[:-2]) & is_short_trigram)
        ngram_count = len(starts) + len(bigram_indices) + len(trigram_indices)

        index_blocks = [np.arange(len(starts)), bigram_indices, trigram_indices]
        end_blocks = [ends, ends[bigram_indices + 1], ends[trigram_indices + 2]]
        for stem_length in STEM_LENGTHS:
            stem_indices = np.flatnonzero(ends - starts >= stem_length)
            index_blocks.append(stem_indices)
            end_blocks.append(starts[stem_indices] + stem_length)

        first_unigram_indices = np.concatenate(index_blocks)
        return cls(
            code_points,
            starts[first_unigram_indices],
            np.concatenate(end_blocks),
            row_indices[first_unigram_indices],
            first_unigram_indices,
            ngram_count,
        )

    @property
    def hashes(self) -> np.ndarray:
        """The hash of each token as a model stores it, which for a stem includes `STEM_SUFFIX`."""
        hashes = hash_spans(self.code_points, self.start_offsets, self.end_offsets)
        stems = slice(self.ngram_count, None)
        stem_lengths = self.end_offsets[stems] - self.start_offsets[stems]
        powers = _compute_powers(_HASH_BASE, max(STEM_LENGTHS))
        hashes[stems] += np.uint64(ord(STEM_SUFFIX)) * powers[stem_lengths]
        return hashes

    @property
    def joined_text(self) -> str:
        """`code_points` as a string, to which the offsets also apply."""
        return self.code_points.tobytes().decode("utf-32-le")


class BagOfWords(NamedTuple):
    """A binary `(row_count, vocabulary_size)` matrix in coordinate format, with no duplicates."""

    row_indices: np.ndarray
    token_indices: np.ndarray
    row_count: int


def compute_l2_scale(token_counts: np.ndarray) -> np.ndarray:
    """Return 1 / sqrt(token_counts), which scales binary rows to unit L2 norm, or 1 for 0."""
    return 1 / np.sqrt(np.maximum(token_counts, 1))


def deduplicate_row_tokens(
    row_indices: np.ndarray, token_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct (row, token) pairs as two int32 arrays, sorted by row and then token.

    `row_indices` must be int64, because each pair is packed into one integer.
    """
    packed_pairs = np.sort(row_indices << 32 | token_indices)
    packed_pairs = packed_pairs[np.diff(packed_pairs, prepend=-1) != 0]
    return (packed_pairs >> 32).astype(np.int32), packed_pairs.astype(np.int32)
