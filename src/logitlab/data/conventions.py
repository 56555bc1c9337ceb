"""Resolve the decimal mark and date order of ambiguous values, such as 1,234 and 01/02/2024.

A convention is a bool: False is a decimal point or month first, and True, the alternate convention,
is a decimal comma or day first. None means undetermined. A value that is valid under only one
convention proves it. Training decides once per column, and the model stores the result.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from logitlab.config.schema import ReadOptions
from logitlab.errors import UserError, format_list
from logitlab.runtime.dates import detect_offsets
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE, NUMERIC, TIME, ColumnKind
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns
from logitlab.runtime.parsing import ParseCandidates

# For each column kind, the conventions that some value in the file proves.
ConventionsByKind = dict[ColumnKind, set[bool]]
# The command-line override that selects each convention.
_OVERRIDES_BY_KIND = {
    NUMERIC: {False: "dataset.decimal=point", True: "dataset.decimal=comma"},
    DATE: {False: "dataset.dayfirst=false", True: "dataset.dayfirst=true"},
}


def record_utc_offset(
    feature: Feature, raw_values: pd.Series, candidates: ParseCandidates
) -> Feature:
    """Set `has_utc_offset` on a date with times of day, if all or none of them have an offset."""
    if feature.kind is not DATE:
        return feature
    has_time_of_day = (candidates.select_values(None) % 1 > 0).any()
    if not has_time_of_day:
        return feature
    return replace(feature, has_utc_offset=_get_unanimous(detect_offsets(raw_values, candidates)))


def with_convention(feature: Feature, convention: bool | None) -> Feature:
    if feature.kind is DATE:
        return replace(feature, dayfirst=convention)
    if feature.kind is not NUMERIC:
        return feature
    if convention is None:
        return replace(feature, decimal=None)
    return replace(feature, decimal="," if convention else ".")


def collect_proven_conventions(
    columns: Iterable[tuple[Feature, ParseCandidates]],
) -> ConventionsByKind:
    conventions: ConventionsByKind = {NUMERIC: set(), DATE: set(), TIME: set()}
    for feature, candidates in columns:
        conventions[feature.kind].update(candidates.convention_examples)
    return conventions


def choose_convention(
    feature: Feature,
    raw_values: pd.Series,
    candidates: ParseCandidates,
    file_conventions: ConventionsByKind,
    read_options: ReadOptions,
) -> Feature:
    """Set the convention from `read_options`, else from the column, else from the whole file.

    Raises:
        UserError: If a date column proves both conventions.
    """
    examples = candidates.convention_examples
    if len(examples) > 1 and feature.kind is DATE:
        raise UserError(
            f"Column {feature.name!r} mixes day-first and month-first dates: "
            f"{format_list(raw_values.iloc[sorted(examples.values())])}. "
            "Use one date format, such as 2024-02-13."
        )
    configured = _get_configured_convention(feature, read_options)
    if configured is not None:
        return with_convention(feature, configured)
    proven = _get_unanimous(examples or file_conventions[feature.kind])
    if not proven and feature.kind is NUMERIC and _has_only_plain_numbers(candidates):
        # Numbers such as -12.5 are no evidence of the thousands separator.
        return with_convention(feature, None)
    return with_convention(feature, proven)


class ConventionChecker:
    """Check a file, chunk by chunk, against the conventions that a model was trained with.

    Attributes:
        model: The model, with any convention that the options or the file have determined.
        configured_conventions: What the read options set for each numeric or date feature.
        unambiguous_examples: For each such feature, a value that proves each convention.
        ambiguous_examples: The first value of a feature that is valid under both conventions.
    """

    def __init__(self, model: Model, read_options: ReadOptions) -> None:
        self.configured_conventions = {
            feature.name: _get_configured_convention(feature, read_options)
            for feature in model.features
            if feature.kind in _OVERRIDES_BY_KIND
        }
        self.model = _apply_conventions(model, self.configured_conventions)
        self.unambiguous_examples: dict[str, dict[bool, str]] = {
            name: {} for name in self.configured_conventions
        }
        self.ambiguous_examples: dict[str, str] = {}

    def check_chunk(
        self, frame: pd.DataFrame, candidates_by_name: Mapping[str, ParseCandidates]
    ) -> None:
        """Record the evidence in `frame`, and update `model`.

        The file determines a convention only where the model has none.

        Raises:
            UserError: If a column has ambiguous values and the file contradicts the model.
        """
        column_names = find_columns(candidates_by_name, frame.columns)

        def format_example(name: str, index: int) -> str:
            return f"{frame[column_names[name]].iloc[index]} on line {frame.index[index]}"

        for name in candidates_by_name.keys() & self.unambiguous_examples.keys():
            for convention, index in candidates_by_name[name].convention_examples.items():
                self.unambiguous_examples[name].setdefault(convention, format_example(name, index))

        features = self._list_unconfigured_features()
        new_conventions = {}
        for feature in features:
            name = feature.name
            candidates = candidates_by_name.get(name)
            if candidates is not None and len(candidates.ambiguous_indices):
                proven = _get_unanimous(self._collect_evidence(feature, features))
                if self._can_adopt_convention(feature, candidates, proven):
                    new_conventions[name] = proven
                    continue
                example = format_example(name, candidates.ambiguous_indices[0])
                self.ambiguous_examples.setdefault(name, example)
            if name in self.ambiguous_examples:
                self._reject_convention_conflict(feature, self._collect_evidence(feature, features))
        self.model = _apply_conventions(self.model, new_conventions)

    def _list_unconfigured_features(self) -> list[Feature]:
        """Return the numeric and date features whose convention the read options do not set."""
        return [
            feature
            for feature in self.model.features
            if feature.name in self.configured_conventions
            and self.configured_conventions[feature.name] is None
        ]

    def _can_adopt_convention(
        self, feature: Feature, candidates: ParseCandidates, proven: bool | None
    ) -> bool:
        """Return whether the file's convention, `proven`, may be assigned to `feature`.

        Without a convention, 1.234 is parsed with a decimal point, while 1,234 and 01/02/2024 are
        errors. The alternate convention is adopted only if it changes no such default parse.
        """
        if feature.uses_alternate_convention is not None:
            return False
        if proven is False:
            return True
        ambiguous_count = len(candidates.ambiguous_indices)
        has_no_default = (
            feature.kind is DATE or len(candidates.ambiguous_comma_indices) == ambiguous_count
        )
        return has_no_default and feature.name not in self.ambiguous_examples

    def _collect_evidence(self, feature: Feature, features: list[Feature]) -> dict[bool, str]:
        """Return an example for each convention that the column of `feature` proves.

        If it proves none, use those of `features` that had the same kind and convention in
        training, provided that they agree.
        """
        if column_examples := self.unambiguous_examples[feature.name]:
            return column_examples
        trained = feature.uses_alternate_convention
        evidence = {}
        for other in features:
            is_comparable = trained is None or trained == bool(other.uses_alternate_convention)
            if other.kind == feature.kind and is_comparable:
                for convention, example in self.unambiguous_examples[other.name].items():
                    evidence[convention] = f"{example}, in {other.name!r},"
        return evidence if len(evidence) == 1 else {}

    def _reject_convention_conflict(self, feature: Feature, evidence: dict[bool, str]) -> None:
        trained = bool(feature.uses_alternate_convention)
        opposite = not trained
        if opposite in evidence:
            overrides = _OVERRIDES_BY_KIND[feature.kind]
            raise UserError(
                f"Column {feature.name!r} holds {self.ambiguous_examples[feature.name]}, which is "
                f"ambiguous, and {evidence[opposite]} is not in the training format. Set "
                f"{overrides[opposite]} for that value's format, or {overrides[trained]} for the "
                "training format."
            )


def _get_configured_convention(feature: Feature, read_options: ReadOptions) -> bool | None:
    return feature.kind.select_convention(read_options.decimal_mark, read_options.dayfirst)


def _get_unanimous(flags: Iterable[bool]) -> bool | None:
    """Return the value that all `flags` have, or None if they are empty or disagree."""
    distinct_flags = set(flags)
    return distinct_flags.pop() if len(distinct_flags) == 1 else None


def _has_only_plain_numbers(candidates: ParseCandidates) -> bool:
    return not any(shape.strip("-1.e") for shape in candidates.indices_by_shape)


def _apply_conventions(model: Model, conventions: Mapping[str, bool | None]) -> Model:
    """Return `model` with the `conventions`, by feature name, that are not None."""
    effects = []
    for effect in model.effects:
        convention = conventions.get(effect.feature.name)
        if convention is None:
            effects.append(effect)
        else:
            effects.append(replace(effect, feature=with_convention(effect.feature, convention)))
    return replace(model, effects=effects)
