"""Read a labeled table and type its columns: the first stage of the pipeline."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from logitlab.config.schema import DatasetSettings, ReadOptions
from logitlab.data.column_settings import resolve_column_settings
from logitlab.data.column_summary import ColumnSummary
from logitlab.data.column_typing import list_inference_notes, parse_columns
from logitlab.data.conventions import with_convention
from logitlab.data.duplicates import DuplicateRows, find_original_indices
from logitlab.data.free_text import Corpus
from logitlab.data.labels import parse_labels, select_positive_index
from logitlab.data.type_inference import parse_sample_weight
from logitlab.errors import UserError
from logitlab.io.layout import reject_duplicate_names
from logitlab.io.source import RawTable, read_raw_table
from logitlab.runtime.column import Column
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, KINDS_BY_NAME, NUMERIC
from logitlab.runtime.model import Label
from logitlab.runtime.normalization import find_columns

# These refer to a column by position, so they need not occur in the header.
_POSITIONAL_NAME_REGEX = re.compile("first|last|c[0-9]+")


@dataclass(frozen=True)
class Dependence:
    """A grouping of the rows that belong to one entity.

    Attributes:
        kind: Whether a group's rows share an id, have equal attributes, or are near duplicates.
        columns: The id column, or the columns on which rows are compared.
        group_hashes: Equal for the rows of a group, and 0 for a row in none. Shape `(row_count,)`.
        radius: The distance within which rows are near duplicates.
    """

    kind: Literal["id", "attributes", "near duplicates"]
    columns: tuple[str, ...]
    group_hashes: np.ndarray
    radius: float | None = None

    @cached_property
    def group_ids(self) -> np.ndarray:
        return assign_group_ids(self.group_hashes)

    @property
    def group_count(self) -> int:
        return int(self.group_ids.max()) + 1


def assign_group_ids(hashes: np.ndarray) -> np.ndarray:
    """Number the distinct `hashes` from 0. Each row with a hash of 0 is a separate group."""
    singleton_codes = -1 - np.arange(len(hashes))
    codes = np.where(hashes == 0, singleton_codes, pd.factorize(hashes)[0])
    return pd.factorize(codes)[0]


@dataclass(frozen=True)
class Table:
    """The labeled rows of a file, without duplicate rows and rows of weight 0.

    Attributes:
        frame: The parsed values, indexed by data row number, counted from 1.
        raw_frame: The same rows and columns before parsing.
        labels: Each row's index into `classes`, shape `(row_count,)`.
        columns: The summary of each column except the target, and of each derived feature.
        roles: The column for `dataset.id`, `dataset.weight`, `split.group` and `split.time`.
        force_included: The columns that are exempt from automatic exclusion.
        duplicates: The file's duplicate rows, which are not rows of the table.
        source_frame: Every row of the file before parsing, including the dropped rows.
        index_columns: The non-unique levels of a DataFrame's index. They are never features, but
            may be entity ids.
    """

    name: str
    frame: pd.DataFrame
    raw_frame: pd.DataFrame
    target: str
    classes: list[Label]
    labels: np.ndarray
    positive_index: int
    sample_weight: np.ndarray
    columns: dict[str, ColumnSummary]
    roles: dict[str, str]
    notes: list[str]
    has_header: bool
    force_included: Sequence[str]
    duplicates: DuplicateRows
    source_frame: pd.DataFrame
    index_columns: dict[str, pd.Series]
    dependence: Dependence | None = None
    corpus_cache: dict[tuple[str, int], Corpus] = field(default_factory=dict)

    def get_corpus(self, name: str, min_count: int) -> Corpus:
        """Return the corpus of text column `name`. It is cached, so that all designs share it."""
        if (name, min_count) not in self.corpus_cache:
            self.corpus_cache[name, min_count] = Corpus.from_texts(self.frame[name], min_count)
        return self.corpus_cache[name, min_count]

    def get_feature(self, name: str) -> Feature:
        """Return the feature of a column, or a categorical one for a level of the index."""
        return self.columns[name].feature if name in self.columns else Feature(name, CATEGORICAL)

    def get_column_values(self, name: str) -> pd.Series:
        return self.frame[name] if name in self.columns else self.index_columns[name]

    def get_raw_values(self, name: str) -> pd.Series:
        return self.raw_frame[name] if name in self.columns else self.index_columns[name]

    @property
    def input_columns(self) -> dict[str, ColumnSummary]:
        """The file's columns, without the derived features."""
        return {
            name: column
            for name, column in self.columns.items()
            if not column.feature.source_columns
        }

    @property
    def features(self) -> list[Feature]:
        """The features of the columns that are not excluded."""
        return [column.feature for column in self.columns.values() if not column.exclusion_reason]

    @property
    def class_counts(self) -> dict[str, int]:
        """The row count of each class, including duplicate rows."""
        counts = np.bincount(self.labels, self.row_multiplicities).astype(int)
        return dict(zip(map(str, self.classes), counts.tolist(), strict=True))

    @property
    def row_multiplicities(self) -> np.ndarray:
        """For each row, 1 plus the number of its duplicates."""
        return 1 + np.bincount(self.duplicates.original_indices, minlength=len(self.labels))

    def exclude_columns(self, names: Iterable[str], reason: str) -> Table:
        excluded = {name: replace(self.columns[name], exclusion_reason=reason) for name in names}
        return replace(self, columns=self.columns | excluded)

    def parse_with_features(self, features: Sequence[Feature]) -> Table:
        """Return the table reparsed with another model's `features`, in this file's conventions."""
        column_names = find_columns([feature.name for feature in features], self.columns)
        frame = self.frame.copy(deep=False)
        columns = dict(self.columns)
        for feature in features:
            if feature.name not in column_names:
                continue
            name = column_names[feature.name]
            inferred = columns[name].feature
            if _get_parse_options(feature) == _get_parse_options(inferred):
                continue
            if feature.kind == inferred.kind and inferred.uses_alternate_convention is not None:
                feature = with_convention(feature, inferred.uses_alternate_convention)
            values = self.raw_frame[name]
            if feature.is_continuous:
                values = feature.to_typed_series(values, feature.parse_values(values))
            frame[name] = values
            columns[name] = replace(columns[name], feature=replace(feature, name=name))
        return replace(self, frame=frame, columns=columns)


def _get_parse_options(feature: Feature) -> tuple[object, ...]:
    """Return the fields of `feature` for which a difference requires reparsing."""
    return (
        feature.kind,
        feature.scales_percent,
        feature.allows_censored,
        feature.century_start,
        feature.yearfirst,
        feature.has_utc_offset,
        feature.epoch_scale,
    )


def read_table(
    dataset: DatasetSettings,
    group_column: str | Literal[False] | None = None,
    time_column: str | None = None,
    file_reader: Callable[..., RawTable] = read_raw_table,
) -> Table:
    """Read and type the table at `dataset.path`.

    Args:
        group_column: The value of `split.group`.
        time_column: The value of `split.time`.
        file_reader: A substitute for `read_raw_table`, such as a cached one.
    """
    if dataset.path is None:
        raise UserError("dataset=file needs a table: logitlab train FILE dataset.target=COLUMN.")
    optional_roles = {
        "dataset.id": dataset.id,
        "dataset.weight": dataset.weight,
        "split.group": group_column or None,
        "split.time": time_column,
    }
    roles = {key: name for key, name in optional_roles.items() if name is not None}
    string_columns = _collect_string_columns(dataset, roles.get("split.group"))
    expected_names = frozenset(
        name for name in string_columns if not _POSITIONAL_NAME_REGEX.fullmatch(name)
    )
    read_options = ReadOptions(**{key: getattr(dataset, key) for key in ReadOptions.model_fields})
    path = Path(dataset.path).expanduser()
    raw_table = file_reader(path, read_options, expected_names, string_columns)
    return _build_table(raw_table, dataset, roles)


def _collect_string_columns(dataset: DatasetSettings, group_column: str | None) -> frozenset[str]:
    """Return the columns whose spelling matters, which the reader must not convert to numbers."""
    discrete_kinds = {name for name, kind in KINDS_BY_NAME.items() if not kind.is_continuous}
    names = [
        dataset.target,
        dataset.id,
        group_column,
        *(dataset.categorical or ()),
        *(dataset.text or ()),
        *(name for name, kind in dataset.types or () if kind in discrete_kinds),
    ]
    return frozenset(name for name in names if name is not None)


def _build_table(raw_table: RawTable, dataset: DatasetSettings, roles: dict[str, str]) -> Table:
    settings = resolve_column_settings(raw_table, dataset, roles)
    weight_column = settings.roles.get("dataset.weight")
    notes = list(raw_table.notes)
    raw_frame = raw_table.frame
    row_indices = np.arange(len(raw_frame))  # of the remaining rows, in `raw_table.frame`

    if weight_column:
        has_zero_weight = _find_zero_weight_rows(raw_frame, weight_column, settings.target)
        if has_zero_weight.any():
            notes.append(f"Dropped rows with weight 0: {has_zero_weight.sum():,}.")
            raw_frame = raw_frame[~has_zero_weight]
            row_indices = row_indices[~has_zero_weight]

    encoded_labels = parse_labels(raw_frame[settings.target], settings.target in settings.kinds)
    has_label = encoded_labels.codes >= 0
    if not has_label.all():
        notes.append(f"Dropped rows with no label: {(~has_label).sum():,}.")
        raw_frame = raw_frame[has_label]
        row_indices = row_indices[has_label]
    labels = encoded_labels.codes[has_label].astype(np.int32)

    columns, frame = parse_columns(raw_frame, settings, dataset, raw_table.has_decimal_point)
    duplicates = DuplicateRows(np.empty(0, int), np.empty(0, int))
    original_indices = _find_originals(frame, labels, columns, settings.roles)
    if original_indices is not None:
        is_original = original_indices == np.arange(len(original_indices))
        new_indices = np.cumsum(is_original) - 1
        duplicates = DuplicateRows(
            row_numbers=row_indices[~is_original] + 1,
            original_indices=new_indices[original_indices[~is_original]],
        )
        raw_frame = raw_frame[is_original]
        row_indices = row_indices[is_original]
        labels = labels[is_original]
        # Infer the types again, because an id that was duplicated with its row looks categorical.
        columns, frame = parse_columns(raw_frame, settings, dataset, raw_table.has_decimal_point)

    feature_names = [name for name, column in columns.items() if not column.exclusion_reason]
    used_names = {*feature_names, settings.target, *settings.roles.values()}
    reject_duplicate_names(used_names, raw_table.duplicate_names)
    if weight_column:
        weight_feature = columns[weight_column].feature
        sample_weight = parse_sample_weight(raw_frame[weight_column], weight_feature)
    else:
        sample_weight = np.ones(len(raw_frame))
    class_sizes = np.bincount(labels, sample_weight)
    positive_index = select_positive_index(dataset.positive, encoded_labels.classes, class_sizes)
    notes += list_inference_notes(raw_frame, columns, settings)
    for column in columns.values():
        notes += column.notes

    return Table(
        name=raw_table.name,
        frame=frame.set_axis(row_indices + 1),
        raw_frame=raw_frame.set_axis(row_indices + 1),
        target=settings.target,
        classes=encoded_labels.classes,
        labels=labels,
        positive_index=positive_index,
        sample_weight=sample_weight,
        columns=columns,
        roles=settings.roles,
        notes=notes,
        has_header=raw_table.has_header,
        force_included=settings.force_included,
        duplicates=duplicates,
        source_frame=raw_table.frame,
        index_columns={
            name: values.iloc[row_indices] for name, values in raw_table.index_columns.items()
        },
    )


def _find_zero_weight_rows(raw_frame: pd.DataFrame, weight_column: str, target: str) -> np.ndarray:
    """Return a mask of the rows of weight 0. Raise UserError if they leave under two classes."""
    candidates = Column(weight_column, NUMERIC).parse_candidates(raw_frame[weight_column])
    has_zero_weight: np.ndarray = candidates.select_values(None) == 0
    if has_zero_weight.any() and raw_frame[target][~has_zero_weight].nunique() < 2:
        raise UserError(
            f"dataset.weight={weight_column} gives a weight of zero to every class, or to all but "
            "one."
        )
    return has_zero_weight


def _find_originals(
    frame: pd.DataFrame,
    labels: np.ndarray,
    columns: dict[str, ColumnSummary],
    roles: dict[str, str],
) -> np.ndarray | None:
    """Return the index of each row's original, or None if there are no duplicate rows.

    Duplicates often get new ids, so a unique id column is not compared. It only selects the
    original among equal rows.
    """
    compared_features = []
    id_features = []
    for name, column in columns.items():
        has_role = name in roles.values()
        if column.is_identifier and not has_role and frame[name].dropna().is_unique:
            id_features.append(column.feature)
        else:
            compared_features.append(column.feature)
    return find_original_indices(frame, labels, compared_features, id_features)
