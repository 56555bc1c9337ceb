"""Type and parse all columns of a table.

There are two passes, because a column whose own values are ambiguous takes its decimal mark or
date order from the other columns. The first infers each column's kind, and the second applies the
conventions and the user's settings.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.config.schema import DatasetSettings
from logitlab.data.column_settings import ColumnSettings
from logitlab.data.column_summary import OVERRIDABLE_REASONS, ColumnSummary, summarize_column
from logitlab.data.conventions import (
    ConventionsByKind,
    choose_convention,
    collect_proven_conventions,
    record_utc_offset,
)
from logitlab.data.type_inference import (
    build_declared_feature,
    describe_inferred_kind,
    infer_feature,
    parse_sentinel_values,
)
from logitlab.errors import UserError, format_list
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, NUMERIC, ColumnKind
from logitlab.runtime.parsing import ParseCandidates

PARALLEL_ROW_THRESHOLD = 50_000  # a table with more rows is typed in two threads


class _InferredColumn(NamedTuple):
    """A column after the first pass. It has `candidates` if its strings are continuous values."""

    name: str
    raw_values: pd.Series
    feature: Feature
    candidates: ParseCandidates | None


def parse_columns(
    raw_frame: pd.DataFrame,
    settings: ColumnSettings,
    dataset: DatasetSettings,
    has_decimal_point: bool,
) -> tuple[dict[str, ColumnSummary], pd.DataFrame]:
    """Type every column of `raw_frame` except the target.

    Args:
        has_decimal_point: Whether numbers that the file reader parsed prove a decimal point.

    Returns:
        Each column's summary, and the frame with its continuous columns converted to numbers or
        timestamps, so that no string is parsed twice.
    """
    raw_columns = {name: values for name, values in raw_frame.items() if name != settings.target}
    parser = _ColumnParser(settings, dataset)
    with ThreadPoolExecutor(2) as pool:
        map_columns = pool.map if len(raw_frame) > PARALLEL_ROW_THRESHOLD else map
        columns = list(map_columns(parser.infer_column, raw_columns, raw_columns.values()))
        file_conventions = collect_proven_conventions(
            (column.feature, column.candidates) for column in columns if column.candidates
        )
        if has_decimal_point:
            file_conventions[NUMERIC].add(False)
        results = list(map_columns(partial(parser.parse_column, file_conventions), columns))

    summaries = {}
    converted_columns = {}
    for column, (summary, values) in zip(columns, results, strict=True):
        summaries[column.name] = summary
        if values is not column.raw_values:
            converted_columns[column.name] = values
    if not converted_columns:
        return summaries, raw_frame
    all_columns = dict(raw_frame.items()) | converted_columns
    return summaries, pd.DataFrame(all_columns, raw_frame.index, copy=False)


def list_inference_notes(
    raw_frame: pd.DataFrame, columns: dict[str, ColumnSummary], settings: ColumnSettings
) -> list[str]:
    """Return a note for each type of surprising inference, with the setting that overrides it."""
    names_by_inference: dict[tuple[str, ColumnKind], list[str]] = {}
    for name, column in columns.items():
        if column.exclusion_reason or name in settings.kinds:
            continue
        if inference := describe_inferred_kind(column.feature, raw_frame[name]):
            names_by_inference.setdefault(inference, []).append(name)
    return [
        f"{description}: {format_list(names)}. "
        f"To override that: 'dataset.types={{{names[0]}: {apparent_kind}}}'."
        for (description, apparent_kind), names in names_by_inference.items()
    ]


@dataclass(frozen=True)
class _ColumnParser:
    """The two passes over one column. They share no mutable state, so they may run in threads."""

    settings: ColumnSettings
    dataset: DatasetSettings

    def infer_column(self, name: str, raw_values: pd.Series) -> _InferredColumn:
        sentinels = self.dataset.missing or ()
        if name in self.settings.kinds:
            feature = build_declared_feature(raw_values, self.settings.kinds[name], sentinels)
        else:
            is_quantity = self._has_role(name, "dataset.weight", "split.time")
            has_decimal_comma = self.dataset.decimal == "comma"
            feature = infer_feature(raw_values, sentinels, is_quantity, has_decimal_comma)
        # Only strings can prove a convention, so other dtypes are not converted until needed.
        needs_parsing = feature.is_continuous and raw_values.dtype.kind in "OU"
        candidates = feature.parse_candidates(raw_values) if needs_parsing else None
        return _InferredColumn(name, raw_values, feature, candidates)

    def parse_column(
        self, file_conventions: ConventionsByKind, column: _InferredColumn
    ) -> tuple[ColumnSummary, pd.Series]:
        """Return the summary and the values, which are `column.raw_values` unless converted."""
        name, raw_values, feature, candidates = column
        if not feature.is_continuous:
            return self._summarize(name, raw_values, feature, None), raw_values

        if candidates is None:
            candidates = feature.parse_candidates(raw_values)
        try:
            feature, values = self._resolve_values(column, candidates, file_conventions)
        except UserError:
            if name not in self.settings.exclusion_reasons or name in self.settings.roles.values():
                raise
            # An ambiguous format is not an error in a column that the user excluded.
            return self._summarize(name, raw_values, Feature(name, CATEGORICAL), None), raw_values

        if self.dataset.missing:
            sentinels = parse_sentinel_values(feature, self.dataset.missing)
            feature = replace(feature, missing_sentinels=sentinels)
        summary = self._summarize(name, raw_values, feature, candidates)
        if self._has_role(name, "dataset.id", "split.group"):  # keys keep their spelling
            return summary, raw_values
        return summary, feature.to_typed_series(raw_values, values)

    def _resolve_values(
        self,
        column: _InferredColumn,
        candidates: ParseCandidates,
        file_conventions: ConventionsByKind,
    ) -> tuple[Feature, np.ndarray]:
        """Return the feature with its convention and UTC offset flag, and its parsed values."""
        raw_values = column.raw_values
        feature = choose_convention(
            column.feature, raw_values, candidates, file_conventions, self.dataset
        )
        values = feature.resolve_candidates(candidates, raw_values)
        return record_utc_offset(feature, raw_values, candidates), values

    def _summarize(
        self, name: str, raw_values: pd.Series, feature: Feature, candidates: ParseCandidates | None
    ) -> ColumnSummary:
        """Summarize the column, and let the settings override its automatic exclusion."""
        summary = summarize_column(raw_values, feature, candidates)
        if reason := self.settings.exclusion_reasons.get(name):
            return replace(summary, exclusion_reason=reason, notes=(), is_excluded_by_user=True)
        is_declared = name in self.settings.declared_columns
        is_overridden = is_declared and summary.exclusion_reason in OVERRIDABLE_REASONS
        if is_overridden or name in self.settings.force_included:
            summary = replace(summary, exclusion_reason=None)
        return replace(summary, is_declared=is_declared)

    def _has_role(self, name: str, *keys: str) -> bool:
        return any(self.settings.roles.get(key) == name for key in keys)
