"""A fitted additive model, from raw rows to predicted probabilities.

Logits have shape `(output_count, row_count)`, and log probabilities `(class_count, row_count)`.
`output_count` is 1 for the sigmoid link, and otherwise `class_count`. A `warning_counts` argument
is updated in place with the problems that are detected in the rows.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd

from .effects import Effect, LinearEffectBatch
from .errors import UserError
from .feature import DataWarningCounts, Feature, compute_indicators, compute_interval
from .frames import convert_to_pandas
from .grids import Axis, Grid, InterpolationIndex, interpolate_grid
from .kinds import LIST
from .normalization import find_columns

Label = bool | int | float | str

_MAX_LISTED_COLUMN_COUNT = 10  # missing columns that one error message names


def make_example_value(feature: Feature, mean: float) -> Any:
    """Return a plausible raw value without copying a training row.

    It is the first level, the rounded `mean` of the first term, or noon for a time of day.
    """
    if not feature.is_continuous:
        return next(iter(feature.levels), "other")
    if feature.kind.is_temporal:
        days = mean if feature.kind.has_trend else 0.5
        utc_suffix = "T00:00:00Z" if feature.has_utc_offset else ""
        return feature.format_value(days) + utc_suffix
    value = np.exp(mean) if feature.uses_log else mean
    return float(f"{value:.3g}")


def compute_log_probabilities(logits: np.ndarray, link: str) -> np.ndarray:
    """Apply `link` to `logits`. The result stays finite where a probability would underflow to 0.

    With z the logits of a row, the log probabilities are log_softmax(z) for "softmax",
    log_softmax([0, z]) for "sigmoid", and log_softmax(log_sigmoid(z)) for "one-vs-rest".
    """
    if link == "sigmoid":
        logits = np.concatenate([np.zeros_like(logits), logits])
    elif link == "one-vs-rest":
        logits = -np.logaddexp(0, -logits)
    shifted_logits = logits - logits.max(axis=0)
    return shifted_logits - np.log(np.exp(shifted_logits).sum(axis=0))


def select_class_indices(
    log_probabilities: np.ndarray, positive_index: int, threshold: float
) -> np.ndarray:
    """Return the index of the predicted class of each row.

    With two classes, it is `positive_index` where that class's probability exceeds `threshold`.
    With more, it is the most probable class.
    """
    if len(log_probabilities) > 2:
        return log_probabilities.argmax(axis=0)
    is_positive = np.exp(log_probabilities[positive_index]) > threshold
    return np.where(is_positive, positive_index, 1 - positive_index)


@dataclass(frozen=True)
class Model:
    """A fitted model, whose logits are the sum of `intercept`, `effects` and `grids`.

    Attributes:
        link: "sigmoid", "softmax" or "one-vs-rest".
        positive_index: The index in `classes` of the positive class of a binary model.
        threshold: The probability above which a binary model predicts its positive class.
        training_columns: The header of the training table.
        intercept: Shape `(output_count,)`.
        effects: One for each feature.
        metadata: Information for users and for the promotion rules. The logits do not depend on it.
    """

    target: str
    classes: Sequence[Label]
    link: str
    positive_index: int
    threshold: float
    training_columns: Sequence[str]
    intercept: np.ndarray
    effects: Sequence[Effect]
    grids: Sequence[Grid] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def features(self) -> list[Feature]:
        return [effect.feature for effect in self.effects]

    @cached_property
    def input_features(self) -> list[Feature]:
        """The features that are input columns: all but the derived ones, and each list column."""
        input_features = [feature for feature in self.features if not feature.source_columns]
        options_by_list: dict[tuple[str, str], list[str]] = {}
        for feature in self.features:
            if feature.list_option:
                list_name, separator, option = feature.list_option
                options_by_list.setdefault((list_name, separator), []).append(option)
        for (list_name, separator), options in options_by_list.items():
            input_features.append(Feature(list_name, LIST, levels=options, separator=separator))
        if options_by_list:
            input_features.sort(key=lambda feature: self.training_columns.index(feature.name))
        return input_features

    @cached_property
    def minimal_model(self) -> "Model":
        """The model without the columns that cannot change a prediction, and so are not required.

        At least one column remains, because the row count of a request comes from its columns.
        """
        used_names = {effect.feature.name for effect in self.effects if effect.coefficients.any()}
        for grid in self.grids:
            used_names.update(grid.columns)
        if not used_names:
            used_names = {feature.name for feature in self.features[:1]}
        used_features = [feature for feature in self.features if feature.name in used_names]
        for feature in used_features:
            used_names.update(feature.source_columns)
        effects = [effect for effect in self.effects if effect.feature.name in used_names]
        return self if len(effects) == len(self.effects) else replace(self, effects=effects)

    def add_derived_columns(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with a column for each date interval and each list option."""
        derived_features = [feature for feature in self.features if feature.source_columns]
        if not derived_features:
            return rows
        resolved_columns = self._resolve_columns(rows)
        inputs_by_name = {feature.name: feature for feature in self.input_features}

        derived_values = {}
        for feature in derived_features:
            if feature.interval_columns:
                start_name, end_name = feature.interval_columns
                derived_values[feature.name] = compute_interval(
                    inputs_by_name[start_name],
                    inputs_by_name[end_name],
                    rows[resolved_columns[start_name]],
                    rows[resolved_columns[end_name]],
                )
        for source in self.input_features:
            if source.kind.has_options:
                option_names = [
                    feature.name
                    for feature in derived_features
                    if feature.list_option and feature.list_option[0] == source.name
                ]
                raw_values = rows[resolved_columns[source.name]]
                indicators = compute_indicators(raw_values, source.separator, source.levels)
                derived_values.update(zip(option_names, indicators, strict=True))

        other_columns = rows.drop(columns=list(derived_values), errors="ignore")
        return pd.concat([other_columns, pd.DataFrame(derived_values, rows.index)], axis=1)

    @cached_property
    def effect_groups(self) -> dict[tuple[str, ...], list[Effect | Grid]]:
        """The effects and grids, grouped by their columns: main effects, and then interactions."""
        groups: dict[tuple[str, ...], list[Effect | Grid]]
        groups = {(effect.feature.name,): [effect] for effect in self.effects}
        for grid in self.grids:
            groups.setdefault(grid.columns, []).append(grid)
        return groups

    @cached_property
    def effect_group_names(self) -> dict[tuple[str, ...], str]:
        """A unique name for each of `effect_groups`: the column name, or a:b for an interaction."""
        names: dict[tuple[str, ...], str] = {}
        used_names = set()
        for columns in self.effect_groups:
            name = ":".join(columns)
            while name in used_names:
                name += " (interaction)"
            used_names.add(name)
            names[columns] = name
        return names

    @property
    def interactions(self) -> list[tuple[str, ...]]:
        """The two columns of each interaction."""
        return [columns for columns in self.effect_groups if len(columns) > 1]

    def make_example_row(self) -> dict[str, Any]:
        """Return a synthetic raw value for each input column."""
        means = {effect.feature.name: effect.term_means[0] for effect in self.effects}
        return {
            feature.name: make_example_value(feature, means.get(feature.name, 0))
            for feature in self.input_features
        }

    def _resolve_columns(self, rows: pd.DataFrame) -> dict[str, Any]:
        """Map each feature name to its column label in `rows`. A derived feature keeps its name.

        Raises:
            UserError: If an input column is missing or occurs more than once.
        """
        input_names = [feature.name for feature in self.input_features]
        resolved_columns = find_columns(input_names, rows.columns.tolist())
        missing_names = [repr(name) for name in input_names if name not in resolved_columns]
        if missing_names:
            listed_names = ", ".join(missing_names[:_MAX_LISTED_COLUMN_COUNT])
            raise UserError(f"The model needs the column {listed_names}. Add it.")
        duplicates = set(rows.columns[rows.columns.duplicated()]) & set(resolved_columns.values())
        if duplicates:
            raise UserError(f"Two columns are both named {min(duplicates)!r}. Rename one of them.")
        for feature in self.features:
            if feature.source_columns:
                resolved_columns[feature.name] = feature.name
        return resolved_columns

    def iter_contributions(
        self, rows: pd.DataFrame, warning_counts: DataWarningCounts
    ) -> Iterator[np.ndarray]:
        """Yield the contribution to the logits of each of `effect_groups`, in order."""
        extended_rows = self.add_derived_columns(rows)
        resolved_columns = self._resolve_columns(rows)
        return self._iter_group_logits(
            self.effect_groups, extended_rows, resolved_columns, warning_counts
        )

    def _iter_group_logits(
        self,
        group_keys: Iterable[tuple[str, ...]],
        rows: pd.DataFrame,
        resolved_columns: dict[str, Any],
        warning_counts: DataWarningCounts,
    ) -> Iterator[np.ndarray]:
        """Yield the contribution of the `effect_groups` under `group_keys`.

        Each column is encoded once, for its effect, which also locates the rows on all axes of that
        column. `group_keys` must therefore list a grid's columns before the grid's own group.
        """
        axes_by_column: dict[str, set[Axis]] = {}
        for grid in self.grids:
            for axis in grid.axes:
                axes_by_column.setdefault(axis.column, set()).add(axis)
        indices_by_axis: dict[Axis, InterpolationIndex] = {}

        def compute_contribution(component: Effect | Grid) -> np.ndarray:
            if isinstance(component, Grid):
                indices = [indices_by_axis[axis] for axis in component.axes]
                return interpolate_grid(component.node_values, *indices)
            feature = component.feature
            encoded = feature.encode(rows[resolved_columns[feature.name]], warning_counts)
            for axis in axes_by_column.get(feature.name, ()):
                indices_by_axis[axis] = axis.locate_rows(encoded)
            return component.compute_logits(encoded)

        for key in group_keys:
            yield reduce(np.add, map(compute_contribution, self.effect_groups[key]))

    @cached_property
    def _linear_batch(self) -> LinearEffectBatch:
        """The batchable effects. A column of a grid is excluded, as the grid needs its encoding."""
        grid_columns = {column for grid in self.grids for column in grid.columns}
        effects = [effect for effect in self.effects if effect.feature.name not in grid_columns]
        return LinearEffectBatch.from_effects(effects)

    def compute_logits(self, rows: pd.DataFrame, warning_counts: DataWarningCounts) -> np.ndarray:
        """Return the logits of `rows`, which need only the columns of `minimal_model`."""
        if self.minimal_model is not self:
            return self.minimal_model.compute_logits(rows, warning_counts)
        rows = self.add_derived_columns(rows)
        resolved_columns = self._resolve_columns(rows)
        logits = np.repeat(self.intercept[:, None], len(rows), axis=1)
        batched_names = self._linear_batch.accumulate_logits(logits, rows, resolved_columns)
        group_keys = [key for key in self.effect_groups if key[0] not in batched_names]
        contributions = self._iter_group_logits(group_keys, rows, resolved_columns, warning_counts)
        for contribution in contributions:
            logits += contribution
        return logits

    def predict_log_probabilities(
        self, rows: pd.DataFrame, warning_counts: DataWarningCounts
    ) -> np.ndarray:
        return compute_log_probabilities(self.compute_logits(rows, warning_counts), self.link)

    def predict(self, rows: pd.DataFrame, notices: DataWarningCounts | None = None) -> pd.DataFrame:
        """Return the columns `prediction` and `p_<label>`, with the index of `rows`.

        Args:
            rows: A pandas, Polars or Arrow table of raw values.
            notices: A dict that collects the data warnings. If it is None, they are logged.
        """
        rows = convert_to_pandas(rows)
        warning_counts: DataWarningCounts = {} if notices is None else notices
        log_probabilities = self.predict_log_probabilities(rows, warning_counts)
        if notices is None:
            for warning, row_count in warning_counts.items():
                logging.getLogger("logitlab").warning("%s (%d of the rows).", warning, row_count)
        return self.build_prediction_frame(log_probabilities, rows.index)

    def select_class_indices(self, log_probabilities: np.ndarray) -> np.ndarray:
        """Return the index of the predicted class of each row, at this model's threshold."""
        return select_class_indices(log_probabilities, self.positive_index, self.threshold)

    def build_prediction_frame(
        self, log_probabilities: np.ndarray, index: pd.Index
    ) -> pd.DataFrame:
        """Return the output of `predict` for `log_probabilities`."""
        column_names = [f"p_{label}" for label in self.classes]
        frame = pd.DataFrame(np.exp(log_probabilities).T, index=index, columns=column_names)
        class_indices = self.select_class_indices(log_probabilities)
        frame.insert(0, "prediction", pd.Series(self.classes).array.take(class_indices))
        return frame
