"""Factorize a column of strings, and merge the spelling variants of each level."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.runtime.normalization import (
    BOOLEAN_SPELLINGS,
    factorize_strings,
    normalize_level,
    to_clean_string,
)

# The sets of one-letter levels that are abbreviations, and so are case-insensitive.
_ONE_LETTER_ABBREVIATIONS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
_REGION_CODES = frozenset({"EMEA", "APAC", "LATAM"})
_CANONICAL_BOOLEANS = {
    spelling: spellings[0] for spellings in BOOLEAN_SPELLINGS for spelling in spellings
}


@dataclass(frozen=True)
class FactorizedColumn:
    """A column in which row i has the cleaned string `unique_values[codes[i]]`."""

    codes: np.ndarray
    unique_values: list[str]

    @classmethod
    def from_series(cls, raw_values: pd.Series) -> FactorizedColumn:
        return cls(*factorize_strings(raw_values))

    @property
    def value_counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.unique_values))

    def merge_spelling_variants(self) -> FactorizedColumn:
        """Return the column with one value per level: its most frequent spelling.

        The levels are in natural sort order. Missing values become '', which sorts last.
        """
        keys = _compute_level_keys(self.unique_values)
        spellings = self._select_spellings(keys)
        sorted_keys = sorted(spellings, key=_compute_natural_sort_key)
        code_by_key = {key: code for code, key in enumerate(sorted_keys)}
        new_codes = np.array([code_by_key[key] for key in keys], np.int32)
        return FactorizedColumn(new_codes[self.codes], [spellings[key] for key in sorted_keys])

    def _select_spellings(self, keys: list[str]) -> dict[str, str]:
        """Return the most frequent spelling for each of `keys`. Ties are broken by sort order."""
        row_counts: Counter[tuple[str, str]] = Counter()
        value_counts = self.value_counts.tolist()
        for key, text, row_count in zip(keys, self.unique_values, value_counts, strict=True):
            row_counts[key, text if key else ""] += row_count
        spellings: dict[str, str] = {}
        for key, text in sorted(row_counts, key=lambda pair: (-row_counts[pair], pair)):
            spellings.setdefault(key, text)
        return spellings


def get_category_order(raw_values: pd.Series) -> list[str]:
    """Return the used categories of an ordered pandas Categorical, or [] for any other dtype."""
    if raw_values.dtype != "category" or not raw_values.cat.ordered:
        return []
    categories = raw_values.cat.remove_unused_categories().cat.categories
    return list(map(to_clean_string, categories))


def _compute_natural_sort_key(key: str) -> tuple[int, float, str, str]:
    """Order numbers by value, then other strings case-insensitively, then the missing level."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key):
        return 0, float(key), "", key
    return 1 if key else 2, 0, key.casefold(), key


def _compute_level_keys(texts: Sequence[str]) -> list[str]:
    """Return a key for each of `texts`. Equal keys are one level, and '' is the missing level."""
    keys = [normalize_level(text) for text in texts]
    levels = set(keys) - {""}
    if levels <= _CANONICAL_BOOLEANS.keys() and not levels <= {"0", "1"}:
        return [_CANONICAL_BOOLEANS.get(key, key) for key in keys]

    # In the cases below, normalization would merge or lose levels, so some texts are their own key.
    pairs = zip(keys, texts, strict=True)
    if _is_case_sensitive(levels):
        return [text if key.isalpha() else key for key, text in pairs]
    if "NA" in texts and any(map(_is_region_code, texts)):  # NA is a region, not a missing value
        return [text if text == "NA" else key for key, text in pairs]
    if any(re.fullmatch(r"0[0-9]+", text) for text in texts):  # 007 and 7 are different codes
        return [text if re.fullmatch("[0-9]+", text) else key for key, text in pairs]
    return keys


def _is_case_sensitive(levels: set[str]) -> bool:
    """Return whether `levels` are one-letter codes (a, A) or genotypes (Aa, aa)."""
    return (
        all(re.fullmatch(r"(.)\1?", level) for level in levels)
        and any(map(str.isalpha, levels))
        and levels not in _ONE_LETTER_ABBREVIATIONS
    )


def _is_region_code(text: str) -> bool:
    is_two_capitals = len(text) == 2 and text.isalpha() and text.isupper()
    return text in _REGION_CODES or (is_two_capitals and text not in ("NA", "NO", "OK"))
