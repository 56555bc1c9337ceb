"""Parse a column of strings in vectorized form, by grouping its values by shape.

The *shape* of a string is its text with every digit replaced by 1: that of $2,345.60 is $1,111.11.
A column has few distinct shapes, so a regular expression is matched once per shape, and the digits
of all values with that shape are converted together. `digits` always denotes a uint8 array of
shape `(value_count, digit_count)` that holds those digits as the numbers 0 to 9.

Some strings have two interpretations, or *candidates*. The *primary* convention has a decimal
point, or the month before the day. The *alternate* convention has a decimal comma, or the day
before the month. A candidate is NaN if the string is invalid under its convention.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .normalization import normalize_unicode, to_clean_string

# The primary and the alternate candidates of the values with one shape, as arrays or scalars.
CandidatePair = tuple[Any, Any]
# Returns `digits`. It is lazy, so that nothing is extracted for a shape that matches no pattern.
DigitGetter = Callable[[], np.ndarray]

_MAX_WORD_COUNT = 50  # of 8 bytes each: a string over 400 bytes is not a number or a date
_CHUNK_ROW_COUNT = 2**16  # rows parsed at a time, so that their arrays stay in the CPU cache
_MAX_INT64_DIGIT_COUNT = 18  # any integer with this many digits fits in an int64
MAX_FLOAT64_DIGIT_COUNT = 15  # any integer with this many digits is exact as a float64
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio
_HASH_SHIFT = np.uint64(29)  # mixes the high bits of a hash into its low bits
_SHAPE_COUNT_HINT = 100  # the initial size of the hash table of shapes
_DIGITS_TO_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_NUMBER_TYPES = int | float | Decimal | np.number


def compute_shape(text: str) -> str:
    """Return `text`, normalized, with every digit replaced by 1."""
    encoded = normalize_unicode(to_clean_string(text)).encode(errors="replace")
    return encoded.translate(_DIGITS_TO_ONES).decode()


class _PackedStrings(NamedTuple):
    """NFKC strings in one UTF-8 buffer: string i is `data[start_offsets[i]:end_offsets[i]]`."""

    data: bytes | memoryview
    start_offsets: np.ndarray
    end_offsets: np.ndarray

    @classmethod
    def from_texts(cls, texts: list[str]) -> "_PackedStrings":
        joined = "\0".join(texts)
        if joined.count("\0") >= len(texts):  # some text contains the separator
            joined = "\0".join(text.replace("\0", "") for text in texts)
        data = unicodedata.normalize("NFKC", joined).encode(errors="replace") + b"\0"
        end_offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)[: len(texts)]
        start_offsets = np.append(0, end_offsets + 1)[:-1]
        return cls(data, start_offsets, end_offsets)

    @classmethod
    def from_arrow(cls, raw_values: pd.Series) -> "_PackedStrings | None":
        """Reuse the buffer of an Arrow-backed string column. Return None if it is not NFKC text."""
        if not isinstance(raw_values.array, pd.arrays.ArrowExtensionArray):
            return None
        chunked_array = raw_values.array.__arrow_array__()
        if str(chunked_array.type) != "large_string":
            return None
        array = chunked_array.fill_null("").combine_chunks()
        _, offset_buffer, data_buffer = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[array.offset :][: len(array) + 1]
        data = memoryview(data_buffer or b"")[offsets[0] : offsets[-1]]
        is_ascii = np.frombuffer(data, np.uint8).max(initial=0) < 128
        if is_ascii or unicodedata.is_normalized("NFKC", str(data, "utf-8")):
            return cls(data, offsets[:-1] - offsets[0], offsets[1:] - offsets[0])
        return None


def _iter_shapes(strings: _PackedStrings) -> Iterator[tuple[str, np.ndarray, DigitGetter]]:
    """Yield `(shape, row_indices, get_digits)` for each group of strings with the same bytes
    outside their digits. Empty strings and those over `_MAX_WORD_COUNT` words are skipped.

    Strings that span the same number of 8-byte words are gathered into one matrix, so that their
    shapes can be hashed a word at a time.
    """
    padding = np.zeros(8, np.uint8)  # lets the last string be read as whole words
    buffer = np.concatenate([np.frombuffer(strings.data, np.uint8), padding])
    lengths = strings.end_offsets - strings.start_offsets
    word_counts = np.minimum((lengths + 7) >> 3, _MAX_WORD_COUNT + 1)
    for word_count in np.flatnonzero(np.bincount(word_counts)).tolist():
        if not 1 <= word_count <= _MAX_WORD_COUNT:
            continue
        row_indices = np.flatnonzero(word_counts == word_count)
        row_lengths = lengths[row_indices]
        width = 8 * word_count
        # A view with one `width`-byte element at every offset. Indexing it copies whole strings.
        windows = np.ndarray(len(buffer) - width + 1, f"V{width}", buffer, strides=(1,))
        text_bytes = windows[strings.start_offsets[row_indices]].view(np.uint8).reshape(-1, width)
        # uint8 arithmetic wraps around, so only the digits give values below 10.
        digit_values = text_bytes - np.uint8(ord("0"))
        # Replace each digit by "1" without branching: the mask zeroes the offset of other bytes.
        shape_bytes = text_bytes - (digit_values - np.uint8(1)) * (digit_values < 10)
        for member_indices in _group_indices(_hash_shapes(shape_bytes, row_lengths)):
            first_index = member_indices[0]
            group_bytes = shape_bytes[first_index, : row_lengths[first_index]]
            shape = normalize_unicode(to_clean_string(group_bytes.tobytes()))
            get_digits = partial(_extract_digits, digit_values, member_indices, group_bytes)
            yield shape, row_indices[member_indices], get_digits


def _hash_shapes(shape_bytes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of `shape_bytes[i, :lengths[i]]` for each row i."""
    words = shape_bytes.view("<u8")
    # The shift discards the bytes of the last little-endian word that lie past the string's end.
    excess_bit_counts = 8 * (shape_bytes.shape[1] - lengths)
    hashes = words[:, -1] << excess_bit_counts.astype(np.uint64)
    for word in words.T[:-1]:
        hashes = (hashes ^ (hashes >> _HASH_SHIFT)) * _HASH_MULTIPLIER + word
    return hashes


def _group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the ascending indices of each distinct key, in order of first appearance."""
    if (keys == keys[0]).all():
        return [np.arange(len(keys))]
    codes, unique_keys = pd.factorize(keys, size_hint=_SHAPE_COUNT_HINT)
    order = np.argsort(codes.astype(np.min_scalar_type(len(unique_keys))), kind="stable")
    return np.split(order, np.bincount(codes).cumsum()[:-1])


def _extract_digits(
    digit_values: np.ndarray, row_indices: np.ndarray, shape_bytes: np.ndarray
) -> np.ndarray:
    """Return `digit_values` at `row_indices`, in the columns where `shape_bytes` has a digit."""
    if len(row_indices) != len(digit_values):
        digit_values = digit_values.take(row_indices, axis=0)
    return digit_values.T[np.flatnonzero(shape_bytes == ord("1"))].T


class DigitFields:
    """The `digits` of the values with one shape, addressed by the named groups of its `match`."""

    def __init__(self, match: re.Match[str], digits: np.ndarray) -> None:
        self.match = match
        self.digits = digits

    def get_text(self, group: str) -> str:
        """Return the substring of the shape in `group`, or '' if there is no such group."""
        return self.match.groupdict().get(group) or ""

    def get_digits(self, group: str) -> np.ndarray:
        """Return the columns of `digits` that lie within `group`."""
        start = self.match.string.count("1", 0, self.match.start(group))
        return self.digits[:, start : start + self.get_text(group).count("1")]

    def parse_integer(self, group: str, default: int = 0) -> np.ndarray:
        """Return the integer in `group` for each value, or `default` if the group is absent."""
        if not self.get_text(group):
            return np.full(len(self.digits), default)
        integers = np.zeros(len(self.digits), np.int64)
        for digit in self.get_digits(group).T[:_MAX_INT64_DIGIT_COUNT]:
            integers = integers * 10 + digit
        return integers

    def parse_decimal(self, group: str, decimal_places: int, exponent: Any = 0) -> np.ndarray:
        """Return the integer in `group` times 10^(exponent - decimal_places), for each value.

        The result is rounded once, as by `float`. `exponent` is a scalar or has one entry a value.
        """
        if self.get_text(group).count("1") <= MAX_FLOAT64_DIGIT_COUNT and not np.any(exponent):
            return self.parse_integer(group) / 10.0**decimal_places  # both operands are exact
        ascii_digits = np.ascontiguousarray(self.get_digits(group) + ord("0"))
        mantissas = ascii_digits.view(f"S{ascii_digits.shape[1]}")[:, 0]
        suffixes = np.strings.add(b"e", np.asarray(exponent - decimal_places).astype("S"))
        return np.strings.add(mantissas, suffixes).astype(float)


@dataclass(frozen=True)
class ParseCandidates:
    """The values of a column under both conventions, each of shape `(row_count,)`.

    Attributes:
        indices_by_shape: The indices of the rows that were parsed from strings. It is empty if no
            row was, and the two arrays are then equal.
    """

    primary_values: np.ndarray
    alternate_values: np.ndarray
    indices_by_shape: dict[str, np.ndarray]

    @classmethod
    def from_values(cls, values: np.ndarray) -> "ParseCandidates":
        """Wrap `values` that depend on no convention. Infinities become NaN."""
        is_infinite = np.isinf(values)
        if is_infinite.any():
            values = np.where(is_infinite, np.nan, values)
        return cls(values, values, {})

    def select_values(self, uses_alternate: bool | None) -> np.ndarray:
        """Return the values under one convention, falling back to the other where they are NaN."""
        preferred = self.alternate_values if uses_alternate else self.primary_values
        if not self.indices_by_shape:
            return preferred
        fallback = self.primary_values if uses_alternate else self.alternate_values
        return np.where(np.isnan(preferred), fallback, preferred)

    @cached_property
    def ambiguous_indices(self) -> np.ndarray:
        """The indices of the rows whose two candidates are valid and differ."""
        return np.flatnonzero(np.abs(self.primary_values - self.alternate_values) > 0)

    @property
    def ambiguous_comma_indices(self) -> np.ndarray:
        """The `ambiguous_indices` of numbers with a comma (1,234) and not a point (1.234)."""
        indices = self.ambiguous_indices
        has_comma = np.abs(self.alternate_values[indices]) < np.abs(self.primary_values[indices])
        return indices[has_comma]

    @cached_property
    def convention_examples(self) -> dict[bool, int]:
        """The index of the first row that is valid only under the primary convention (key False),
        and only under the alternate one (key True). A key is absent if there is no such row.
        """
        if not self.indices_by_shape:
            return {}
        is_primary_invalid = np.isnan(self.primary_values)
        is_alternate_invalid = np.isnan(self.alternate_values)
        masks = {
            False: is_alternate_invalid & ~is_primary_invalid,
            True: is_primary_invalid & ~is_alternate_invalid,
        }
        return {convention: int(mask.argmax()) for convention, mask in masks.items() if mask.any()}


def parse_raw_values(
    raw_values: pd.Series,
    parse_shape: Callable[[str, DigitGetter], CandidatePair | None],
    convert_numbers: Callable[[np.ndarray], np.ndarray],
) -> ParseCandidates:
    """Parse a column of strings, numbers or both.

    Args:
        raw_values: The column. A value of a numeric type never depends on a convention.
        parse_shape: Returns the candidates of the strings with one shape, or None if it is invalid.
        convert_numbers: Converts the values of a numeric type, given as a float64 array.
    """
    if pd.api.types.is_numeric_dtype(raw_values.dtype):
        numbers = raw_values.to_numpy(np.float64, na_value=np.nan)
        return ParseCandidates.from_values(convert_numbers(numbers))

    row_count = len(raw_values)
    candidates = np.full((2, row_count), np.nan)
    index_chunks: dict[str, list[np.ndarray]] = {}
    for start in range(0, row_count, _CHUNK_ROW_COUNT):
        stop = start + _CHUNK_ROW_COUNT
        chunk = raw_values.iloc[start:stop] if row_count > _CHUNK_ROW_COUNT else raw_values
        chunk_candidates = candidates[:, start:stop]
        strings = _PackedStrings.from_arrow(chunk)
        if strings is None:
            objects = chunk.astype(object).to_numpy(na_value="")
            if pd.api.types.infer_dtype(objects) == "string":
                texts = objects.tolist()
            else:
                is_number = np.array([isinstance(value, _NUMBER_TYPES) for value in objects], bool)
                chunk_candidates[:, is_number] = convert_numbers(objects[is_number].astype(float))
                texts = [to_clean_string(value) for value in np.where(is_number, "", objects)]
            strings = _PackedStrings.from_texts(texts)
        for shape, row_indices, get_digits in _iter_shapes(strings):
            if pair := parse_shape(shape, get_digits):
                chunk_candidates[0][row_indices], chunk_candidates[1][row_indices] = pair
                index_chunks.setdefault(shape, []).append(start + row_indices)

    candidates[np.isinf(candidates)] = np.nan
    indices_by_shape = {shape: np.concatenate(chunks) for shape, chunks in index_chunks.items()}
    return ParseCandidates(candidates[0], candidates[1], indices_by_shape)
