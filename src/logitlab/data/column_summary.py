"""Summarize a typed column, and decide whether its values alone exclude it from the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.data.factorization import FactorizedColumn
from logitlab.data.free_text import (
    REASON_EMPTY_VOCABULARY,
    Corpus,
    is_high_cardinality,
    is_nonempty_text,
)
from logitlab.data.identifiers import (
    MAX_SHORT_COLUMN_LENGTH,
    REASON_IDENTIFIER,
    REASON_ROW_COUNTER,
    classify_numeric_identifier,
    is_row_counter,
)
from logitlab.data.raw_values import find_censored_indices
from logitlab.errors import format_list
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.numbers import DURATION_UNIT, MINUTE_SECOND_UNIT
from logitlab.runtime.parsing import ParseCandidates
from logitlab.runtime.tokenizer import is_alphabetic

REASON_EMPTY = "empty"
REASON_CONSTANT = "constant"
# The exclusions that a declaration in dataset.types overrides.
OVERRIDABLE_REASONS = (REASON_IDENTIFIER, REASON_ROW_COUNTER, REASON_EMPTY_VOCABULARY)
# A column with more texts than this is assumed to have a vocabulary, and is not tokenized here.
_MAX_CHECKED_TEXT_COUNT = 500


@dataclass(frozen=True)
class ColumnSummary:
    """The type and status of one column.

    Attributes:
        feature: How the column is parsed.
        exclusion_reason: Why the column is not in the model, or None if it is.
        detail: A description that may be stored, and so quotes no value.
        notes: Messages for the user about the column's values.
        is_identifier: Whether the values identify rows, and so rarely repeat.
        is_row_counter: Whether the column is an identifier that a new export of the data may
            renumber. The split's row hash skips it.
        is_integer_category: Whether the column was numeric until cross-validation showed its
            values to be categories.
        is_declared: Whether `dataset.types` sets its kind.
        is_excluded_by_user: Whether `exclusion_reason` comes from a setting.
        examples: Some values or their range. Only `inspect` prints them.
    """

    feature: Feature
    exclusion_reason: str | None
    detail: str
    notes: Sequence[str] = ()
    is_identifier: bool = False
    is_row_counter: bool = False
    is_integer_category: bool = False
    is_declared: bool = False
    is_excluded_by_user: bool = False
    examples: str = ""

    @property
    def kind(self) -> str:
        """The kind's name for output, as in `dataset.types`. `feature.kind` is the `ColumnKind`."""
        return "ignored" if self.exclusion_reason else self.feature.kind.name


def summarize_column(
    raw_values: pd.Series, feature: Feature, candidates: ParseCandidates | None
) -> ColumnSummary:
    """Summarize `raw_values`. `candidates` are their parses, or None unless they are continuous."""
    if feature.kind.is_tokenized:
        return _summarize_text(raw_values, feature)
    if feature.kind.has_options:
        return _summarize_list(feature)
    if candidates is None:
        return _summarize_categorical(raw_values, feature)
    return _summarize_continuous(raw_values, feature, candidates)


def _summarize_text(raw_values: pd.Series, feature: Feature) -> ColumnSummary:
    texts = raw_values[is_nonempty_text(raw_values)]
    if texts.empty:
        return ColumnSummary(feature, REASON_EMPTY, "")
    detail = _append_missing_count(
        f"{texts.nunique():,} distinct texts", len(raw_values) - len(texts)
    )
    if len(texts) > _MAX_CHECKED_TEXT_COUNT or _has_frequent_word(texts):
        return ColumnSummary(feature, None, detail)
    return ColumnSummary(feature, REASON_EMPTY_VOCABULARY, detail, is_identifier=True)


def _has_frequent_word(texts: pd.Series) -> bool:
    vocabulary = Corpus.from_texts(texts).vocabulary
    return any(token.isalnum() or is_alphabetic(token) for token in vocabulary)


def _summarize_list(feature: Feature) -> ColumnSummary:
    if feature.separator == "[":
        return ColumnSummary(feature, None, "options in brackets")
    return ColumnSummary(feature, None, f"options separated by {feature.separator!r}")


def _summarize_categorical(raw_values: pd.Series, feature: Feature) -> ColumnSummary:
    column = FactorizedColumn.from_series(raw_values)
    is_nonempty = [bool(text) for text in column.unique_values]
    nonempty_row_count = int(column.value_counts[is_nonempty].sum())
    if is_high_cardinality(is_nonempty.count(True), nonempty_row_count):
        detail = f"{len(column.unique_values):,} distinct values"
        return ColumnSummary(feature, REASON_IDENTIFIER, detail, is_identifier=True)

    column = column.merge_spelling_variants()
    levels = [text for text in column.unique_values if text]
    if not levels:
        return ColumnSummary(feature, REASON_EMPTY, "")
    missing_count = int((column.codes == len(levels)).sum())  # the missing level sorts last
    detail = _append_missing_count(f"{len(levels):,} levels", missing_count)
    reason = REASON_CONSTANT if len(column.unique_values) < 2 else None
    return ColumnSummary(feature, reason, detail, examples=format_list(levels, 4))


def _summarize_continuous(
    raw_values: pd.Series, feature: Feature, candidates: ParseCandidates
) -> ColumnSummary:
    values = candidates.select_values(feature.uses_alternate_convention)
    is_missing = np.isnan(values)
    missing_count = int(np.count_nonzero(is_missing))
    if missing_count == len(values):
        return ColumnSummary(feature, REASON_EMPTY, "")
    notes = _list_parsing_notes(raw_values, feature, candidates, is_missing)

    reason = None
    is_sequence = False
    if feature.kind is NUMERIC and not feature.unit:
        reason = classify_numeric_identifier(feature.name, values)
        is_sequence = is_row_counter(values)
    if is_sequence and not reason and len(values) > MAX_SHORT_COLUMN_LENGTH:
        notes.append(
            f"Column {feature.name!r} increments by one. If it is a row counter, set it to "
            "ignored in dataset.types."
        )
    is_identifier = is_sequence or reason is not None

    minimum = np.fmin.reduce(values)
    maximum = np.fmax.reduce(values)
    if minimum == maximum and not missing_count:
        reason = REASON_CONSTANT
    unit = " seconds" if feature.unit in (DURATION_UNIT, MINUTE_SECOND_UNIT) else ""
    return ColumnSummary(
        feature,
        reason,
        f"{missing_count:,} missing" if missing_count else "",
        notes,
        is_identifier=is_identifier,
        is_row_counter=is_identifier,
        examples=f"{feature.format_value(minimum)} to {feature.format_value(maximum)}{unit}",
    )


def _list_parsing_notes(
    raw_values: pd.Series, feature: Feature, candidates: ParseCandidates, is_missing: np.ndarray
) -> list[str]:
    """Return the notes on unparsable and censored values."""
    notes = []
    if is_missing.any():
        unparsable = feature.select_unparsable(raw_values[is_missing])
        if len(unparsable):
            notes.append(
                f"Column {feature.name!r}: values that are not {feature.type_name}s count as "
                f"missing ({len(unparsable):,}, the first on line {unparsable.index[0]}). If they "
                "are categories, make the column categorical with dataset.types."
            )
    censored_indices = find_censored_indices(candidates)
    if len(censored_indices):
        notes.append(
            f"Column {feature.name!r}: censored values are replaced by their limit "
            f"({len(censored_indices):,}, the first on line "
            f"{raw_values.index[censored_indices[0]]})."
        )
    return notes


def _append_missing_count(detail: str, missing_count: int) -> str:
    return f"{detail}; {missing_count:,} missing" if missing_count else detail
