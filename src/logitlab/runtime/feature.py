"""Encode the values of a column as the terms of a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple, SupportsInt

import numpy as np
import pandas as pd

from .column import Column
from .dates import CYCLE_PERIODS
from .normalization import (
    BOOLEAN_SPELLINGS,
    PLAIN_NUMBER_PATTERN,
    factorize_strings,
    normalize_level,
    normalize_text,
    split_options,
    to_clean_string,
)
from .parsing import MAX_FLOAT64_DIGIT_COUNT
from .tokenizer import (
    BagOfWords,
    TokenSpans,
    deduplicate_row_tokens,
    encode_code_points,
    hash_spans,
    iter_normalized_batches,
)

_MAX_EXACT_FLOAT32_INTEGER = 2**24  # a float32 of greater magnitude has no fractional part


class DataWarningKind(Enum):
    """A problem with input values. Its value is a message template that takes a `type_name`."""

    UNSEEN_LEVEL = "a level that was rare or unseen in training, given no effect or that of (other)"
    UNPARSABLE = "no readable {}, so it was imputed"
    OUTLIER_IMPUTED = "a {} far outside its training range, treated as a missing value"
    OUTLIER_CLIPPED = "a {} far outside its training range, clipped to near the end of that range"
    CONVENTION_CONFLICT = (
        "an ambiguous {}, parsed in the training format although other values use the other format"
    )


class DataWarning(NamedTuple):
    """A problem with some values of `column`. `type_name` is what they should be, such as date."""

    column: str
    type_name: str
    kind: DataWarningKind

    def __str__(self) -> str:
        return f"Column {self.column!r} has {self.kind.value.format(self.type_name)}"


DataWarningCounts = dict[DataWarning, int]  # the number of rows that each warning applies to


class NumericEncoding(NamedTuple):
    """The encoding of a continuous column. Arrays have shape `(row_count,)` unless stated.

    Attributes:
        term_values: Shape `(term_count, row_count)`: the trend, if any, and then the sine and
            cosine of each cycle. NaN for a missing value, a sentinel value or an imputed outlier.
        sentinel_indices: Each row's index in `Feature.sentinel_values`, or -1.
        is_out_of_bounds: Whether a value is outside `Feature.clip_bounds`. For a date, this is
            only set if the value was imputed.
        convention_conflict_count: The number of ambiguous values, if another value is valid only
            under the convention that the feature does not use, and otherwise 0.
        unclipped_values: The values before clipping and the logarithm, from which cycles are
            computed. They are NaN where `term_values` is.
    """

    term_values: np.ndarray
    sentinel_indices: np.ndarray
    is_out_of_bounds: np.ndarray
    convention_conflict_count: int
    unclipped_values: np.ndarray


@dataclass(frozen=True)
class Feature(Column):
    """A column, and the encoding of its values as terms.

    The terms depend on the kind:

    - A number has one linear term, or one term for each of `knots`.
    - A date has its day count, and a sine and a cosine for each of `cycles`.
    - A time of day has only the terms of its `cycles`.
    - Each of those is followed by an indicator for each of `sentinel_values`, and then by one for
      missing values if `has_missing_indicator`.
    - A categorical column has one term for each of `levels`, and one more if `has_pooled_level`.
    - A text has one term for each of `tokens`.
    - A list, such as Bus;Car, has none. Each of its options is a derived numeric feature, which is
      1 where the list contains the option.

    Attributes:
        cycles: Keys of `CYCLE_PERIODS`.
        levels: The categories, of which '' denotes a missing value. For a list, its options.
        has_pooled_level: Whether all values outside `levels` share a term, named (other).
        knots: The knots of a piecewise-linear spline, which is constant beyond the outer ones.
        sentinel_values: Numbers or strings that each have an effect of their own, such as -999.
        missing_sentinels: Numbers or strings that are treated as missing values.
        clip_bounds: The (min, max) to which values are clipped, except within a date's cycles.
        outlier_limits: The (min, max) outside which a value is treated as missing instead of being
            clipped. Since format 3, only a feature with `uses_log` has them.
        uses_log: Whether the term is the natural logarithm of the value. `knots` are then on the
            log scale, and `clip_bounds` are positive.
        interval_columns: The (start, end) date columns, if this feature is the days between them.
        has_pruned_levels: Whether levels with no effect were merged into the pooled level.
        normalizes_dotted_i: Whether levels and tokens treat Turkish ı and i as equal.
        separator: The delimiter between the options of a list.
        list_option: The (list column, separator, option), if this feature indicates an option.
    """

    cycles: Sequence[str] = ()
    has_missing_indicator: bool = False
    levels: Sequence[str] = ()
    has_pooled_level: bool = False
    knots: Sequence[float] = ()
    sentinel_values: Sequence[float | str] = ()
    missing_sentinels: Sequence[float | str] = ()
    clip_bounds: Sequence[float] = ()
    outlier_limits: Sequence[float] = ()
    tokens: Sequence[str] = ()
    uses_log: bool = False
    interval_columns: Sequence[str] = ()
    has_pruned_levels: bool = False
    normalizes_dotted_i: bool = True
    separator: str = ""
    list_option: Sequence[str] = ()

    @property
    def source_columns(self) -> Sequence[str]:
        """The columns that a derived feature is computed from. An input feature has none."""
        return self.interval_columns or self.list_option[:1]

    def encode(
        self, raw_values: pd.Series, warning_counts: DataWarningCounts
    ) -> np.ndarray | NumericEncoding | BagOfWords:
        """Encode `raw_values` according to the kind, and add any problems to `warning_counts`."""
        if self.kind.is_tokenized:
            return self.encode_text(raw_values)
        if self.kind.has_levels:
            level_codes = self.encode_levels(raw_values)
            if not self.has_pruned_levels:  # a pruned level is indistinguishable from an unseen one
                unseen_count = np.sum(level_codes == len(self.levels))
                self._add_warning(warning_counts, DataWarningKind.UNSEEN_LEVEL, unseen_count)
            return level_codes
        encoding = self.encode_numeric(raw_values)
        self._add_numeric_warnings(warning_counts, raw_values, encoding)
        return encoding

    def _add_numeric_warnings(
        self, warning_counts: DataWarningCounts, raw_values: pd.Series, encoding: NumericEncoding
    ) -> None:
        if conflict_count := encoding.convention_conflict_count:
            self._add_warning(warning_counts, DataWarningKind.CONVENTION_CONFLICT, conflict_count)
        is_missing = np.isnan(encoding.term_values[0])
        if is_missing.any():
            is_unexplained = is_missing & (encoding.sentinel_indices < 0)
            unparsable_count = len(self.select_unparsable(raw_values[is_unexplained]))
            self._add_warning(warning_counts, DataWarningKind.UNPARSABLE, unparsable_count)
        if encoding.is_out_of_bounds.any():
            imputed_count = (encoding.is_out_of_bounds & is_missing).sum()
            clipped_count = (encoding.is_out_of_bounds & ~is_missing).sum()
            self._add_warning(warning_counts, DataWarningKind.OUTLIER_IMPUTED, imputed_count)
            self._add_warning(warning_counts, DataWarningKind.OUTLIER_CLIPPED, clipped_count)

    def _add_warning(
        self, warning_counts: DataWarningCounts, kind: DataWarningKind, row_count: SupportsInt
    ) -> None:
        if row_count:
            warning = DataWarning(self.name, self.type_name, kind)
            warning_counts[warning] = warning_counts.get(warning, 0) + int(row_count)

    def to_typed_series(self, raw_values: pd.Series, values: np.ndarray) -> pd.Series:
        """Return a series that parses to `values` without any string parsing.

        `raw_values` is returned unchanged if it already has such a dtype, or if a sentinel value
        is a string, which only the raw text can match.
        """
        if raw_values.dtype.kind in self.kind.parsed_dtype_kinds:
            return raw_values
        sentinels = (*self.sentinel_values, *self.missing_sentinels)
        if any(isinstance(sentinel, str) for sentinel in sentinels):
            return raw_values
        typed_values = self.kind.to_parsed_dtype(values)
        series = pd.Series(typed_values, raw_values.index, name=raw_values.name, copy=False)
        return series.dt.tz_localize("UTC") if self.has_utc_offset else series

    def encode_numeric(self, raw_values: pd.Series) -> NumericEncoding:
        """Parse `raw_values`, mask sentinel values, clip outliers and compute the terms."""
        candidates = self.parse_candidates(raw_values)
        values = self.resolve_candidates(candidates, raw_values)
        other_convention = not self.uses_alternate_convention
        has_conflict = other_convention in candidates.convention_examples
        conflict_count = len(candidates.ambiguous_indices) if has_conflict else 0

        if sentinels := [*self.sentinel_values, *self.missing_sentinels]:
            sentinel_indices = _match_sentinels(raw_values, values, sentinels)
            values = np.where(sentinel_indices < 0, values, np.nan)
            sentinel_indices[sentinel_indices >= len(self.sentinel_values)] = -1
        else:
            sentinel_indices = np.full(len(values), -1, np.int16)

        trend = values
        if self.clip_bounds:
            lower_bound, upper_bound = self.clip_bounds
            is_out_of_bounds = (values < lower_bound) | (values > upper_bound)
            if is_out_of_bounds.any():
                lower_limit, upper_limit = self.outlier_limits or (-np.inf, np.inf)
                values = np.where((values < lower_limit) | (values > upper_limit), np.nan, values)
                trend = values.clip(lower_bound, upper_bound)
        else:
            is_out_of_bounds = np.zeros(len(values), bool)

        if self.kind.is_temporal:
            terms = self._compute_temporal_terms(trend, values)
            is_out_of_bounds &= np.isnan(values)
        else:
            terms = (np.log(trend) if self.uses_log else trend)[None]
        return NumericEncoding(terms, sentinel_indices, is_out_of_bounds, conflict_count, values)

    def _compute_temporal_terms(self, trend: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Stack `trend`, if the kind has one, and sin and cos of 2 pi days / period per cycle."""
        terms = [trend] if self.kind.has_trend else []
        for cycle in self.cycles:
            period = CYCLE_PERIODS[cycle]
            angles = 2 * np.pi * (days % period) / period
            terms += [np.sin(angles), np.cos(angles)]
        return np.array(terms)

    def select_unparsable(self, raw_values: pd.Series) -> pd.Series:
        """Return the `raw_values` that fail to parse and are neither missing nor sentinels."""
        raw_values = raw_values.dropna()
        values = self.parse_values(raw_values)
        sentinels = ["", *self.sentinel_values, *self.missing_sentinels]  # '' matches NA, ? etc.
        is_recognized = _match_sentinels(raw_values, values, sentinels) >= 0
        return raw_values[np.isnan(values) & ~is_recognized]

    def encode_levels(self, raw_values: pd.Series) -> np.ndarray:
        """Return each row's index in `levels`, or `len(levels)` for any other value."""
        text_indices, texts = factorize_strings(raw_values)
        codes_by_text, codes_by_key = self._level_lookups
        if raw_values.dtype.kind == "f":
            codes_by_text = self._float_level_lookup | codes_by_text
        other_code = len(self.levels)
        level_codes = [
            codes_by_text[text]
            if text in codes_by_text
            else codes_by_key.get(self._normalize_level(text), other_code)
            for text in texts
        ]
        return np.array(level_codes, np.int32)[text_indices]

    def _normalize_level(self, text: str) -> str:
        return normalize_level(text) if self.normalizes_dotted_i else normalize_text(text)

    @cached_property
    def _level_lookups(self) -> tuple[dict[str, int], dict[str, int]]:
        """The level codes by exact text, and by normalized key."""
        codes_by_text = {level: code for code, level in enumerate(self.levels)}
        return codes_by_text, self._build_normalized_lookup()

    def _build_normalized_lookup(self) -> dict[str, int]:
        """Map normalized keys to level codes. A key of several levels maps to `len(levels)`."""
        other_code = len(self.levels)
        codes_by_key: dict[str, int] = {}
        for code, level in enumerate(self.levels):
            key = self._normalize_level(level)
            if key or not level:  # a level such as the region NA must not match missing values
                codes_by_key[key] = other_code if key in codes_by_key else code

        for code, level in enumerate(self.levels):
            # With the levels 7 and 007, the value 7.0 matches the one without leading zeros.
            if PLAIN_NUMBER_PATTERN.fullmatch(level) and not re.match("0[0-9]", level):
                key = normalize_text(level)
                if codes_by_key[key] == other_code:
                    codes_by_key[key] = code
            if level.startswith("b'"):  # format 1 stored the repr of a bytes value
                codes_by_key.setdefault(normalize_text(level[2:-1]), code)

        non_missing_levels = [level for level in self.levels if level]
        if len(non_missing_levels) <= 2:
            for spellings in BOOLEAN_SPELLINGS:
                matching_codes = [codes_by_key[key] for key in spellings if key in codes_by_key]
                if len(matching_codes) == 1:
                    codes_by_key |= dict.fromkeys(spellings, matching_codes[0])
        return codes_by_key

    @cached_property
    def _float_level_lookup(self) -> dict[str, int]:
        """The level codes by the text that a level has after rounding to a float.

        A long integer loses its last digits as a float64, and a fraction changes as a float32.
        """
        codes_by_text: dict[str, int] = {}
        for code, level in enumerate(self.levels):
            if len(level) > MAX_FLOAT64_DIGIT_COUNT and level.isdecimal():
                text = to_clean_string(float(level))
                codes_by_text[text] = len(self.levels) if text in codes_by_text else code
            elif "." in level and PLAIN_NUMBER_PATTERN.fullmatch(level):
                for variant in list_float_variants(float(level))[1:]:
                    codes_by_text[to_clean_string(variant)] = code
        return codes_by_text

    def encode_text(self, raw_values: pd.Series) -> BagOfWords:
        """Return which of `tokens` each row contains. Other tokens are ignored."""
        batches = []
        row_offset = 0
        for texts in iter_normalized_batches(raw_values, self.normalizes_dotted_i):
            spans = TokenSpans.from_texts(texts)
            token_indices = self.token_hash_index.get_indexer(spans.hashes)
            is_known = token_indices >= 0
            row_indices = row_offset + spans.row_indices[is_known]
            batches.append(deduplicate_row_tokens(row_indices, token_indices[is_known]))
            row_offset += len(texts)
        row_batches, token_batches = zip(*batches, strict=True)
        return BagOfWords(
            np.concatenate(row_batches), np.concatenate(token_batches), len(raw_values)
        )

    @cached_property
    def token_hash_index(self) -> pd.Index:
        """The hashes of `tokens`, in order."""
        offsets = np.cumsum([0, *map(len, self.tokens)])
        code_points = encode_code_points("".join(self.tokens))
        index = pd.Index(hash_spans(code_points, offsets[:-1], offsets[1:]))
        # The first lookup builds the index's hash table. Do it here, so that threads cannot race.
        index.get_indexer(np.zeros(1, np.uint64))
        return index

    @property
    def unclipped_feature(self) -> "Feature":
        """A copy that neither clips values nor takes their logarithm."""
        return replace(self, clip_bounds=(), uses_log=False)

    @property
    def display_name(self) -> str:
        return f"log({self.name})" if self.uses_log else self.name

    @cached_property
    def level_names(self) -> list[str]:
        """The display name of each code that `encode_levels` can return."""
        return [*(level or "(missing)" for level in self.levels), "(other)"]

    @property
    def indicator_names(self) -> list[str]:
        """The display name of each of `sentinel_values`, and then that of a missing value."""
        names = [
            self.format_value(sentinel, MAX_FLOAT64_DIGIT_COUNT)
            for sentinel in self.sentinel_values
        ]
        return [*names, "(missing)"]

    @property
    def indicator_count(self) -> int:
        """The number of sentinel and missing-value indicators, which are the last terms."""
        return len(self.sentinel_values) + (1 if self.has_missing_indicator else 0)

    @property
    def term_names(self) -> list[str]:
        """The name of each term, in the order of the coefficients."""
        if self.kind.is_tokenized:
            return [f"{self.name} has {token}" for token in self.tokens]
        if self.kind.has_levels:
            level_names = self.level_names if self.has_pooled_level else self.level_names[:-1]
            return [f"{self.name}={level_name}" for level_name in level_names]
        indicator_names = self.indicator_names[: self.indicator_count]
        return self._list_value_terms() + [f"{self.name}={name}" for name in indicator_names]

    def _list_value_terms(self) -> list[str]:
        """Return the names of the terms of a continuous feature that precede its indicators."""
        if self.knots:
            return [f"{self.display_name} at {knot:.10g}" for knot in self.knots]
        names = []
        if self.kind.has_trend:
            names.append(self.kind.format_trend_term(self.name, self.display_name))
        for cycle in self.cycles:
            names += [f"{self.name} ({cycle} sin)", f"{self.name} ({cycle} cos)"]
        return names


def compute_interval(
    start_column: Column, end_column: Column, raw_starts: pd.Series, raw_ends: pd.Series
) -> np.ndarray:
    """Return the days from `raw_starts` to `raw_ends`, or NaN where either date is missing."""
    return end_column.parse_values(raw_ends) - start_column.parse_values(raw_starts)


def compute_indicators(raw_values: pd.Series, separator: str, options: Sequence[str]) -> np.ndarray:
    """Multi-hot encode a list column, matching `options` by `normalize_level`.

    Returns:
        An int8 array of shape `(option_count, row_count)`.
    """
    text_indices, texts = factorize_strings(raw_values)
    indices_by_key = {normalize_level(option): index for index, option in enumerate(options)}
    find_index = lru_cache(None)(lambda option: indices_by_key.get(normalize_level(option), -1))
    # The extra last row, at index -1, absorbs unknown options.
    indicators = np.zeros((len(options) + 1, len(texts)), np.int8)
    for text_index, text in enumerate(texts):
        for option in split_options(text, separator):
            indicators[find_index(option), text_index] = 1
    return indicators[:-1, text_indices]


def list_float_variants(value: float) -> list[float]:
    """Return `value`, followed by any other float64 that denotes the same float32.

    For example, 9.9 is read as 9.899999619 from a Stata file, and as 9.9 from a CSV file. A model
    that was trained on one must match the other.
    """
    if float(value).is_integer() or abs(value) > _MAX_EXACT_FLOAT32_INTEGER:
        return [value]
    float32_value = np.float32(value)
    widened = float(float32_value)
    shortest_decimal = float(str(float32_value))
    if value not in (widened, shortest_decimal):
        return [value]
    return list(dict.fromkeys([value, widened, shortest_decimal]))


def _match_sentinels(
    raw_values: pd.Series, values: np.ndarray, sentinels: Sequence[float | str]
) -> np.ndarray:
    """Return each row's index in `sentinels`, or -1.

    A numeric sentinel is compared with the parsed `values`. A string sentinel is compared with
    `raw_values`, and only where `values` is NaN.
    """
    sentinel_indices = np.full(len(values), -1, np.int16)
    indices_by_key = {
        normalize_text(sentinel): index
        for index, sentinel in enumerate(sentinels)
        if isinstance(sentinel, str)
    }
    if indices_by_key:
        is_unparsed = np.isnan(values)
        if is_unparsed.any():
            text_indices, texts = factorize_strings(raw_values[is_unparsed])
            matched_indices = [indices_by_key.get(normalize_text(text), -1) for text in texts]
            sentinel_indices[is_unparsed] = np.array(matched_indices)[text_indices]
    for index, sentinel in enumerate(sentinels):
        if not isinstance(sentinel, str):
            sentinel_indices[np.isin(values, list_float_variants(sentinel))] = index
    return sentinel_indices
