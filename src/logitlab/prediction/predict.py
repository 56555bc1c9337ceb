"""Predict a file in chunks, so that memory does not grow with its size."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.config.schema import ReadOptions
from logitlab.data.conventions import ConventionChecker
from logitlab.errors import UserError
from logitlab.explain.contributions import compute_reason_codes, get_class_index
from logitlab.explain.sampling import ReservoirSampler
from logitlab.io.layout import DEFAULT_NAMES_NOTE, reject_duplicate_names
from logitlab.io.source import TableReader
from logitlab.metadata import ModelMetadata
from logitlab.metrics import Predictions
from logitlab.monitoring.drift import detect_column_drift
from logitlab.monitoring.stability import PredictionMonitor, PredictionShift
from logitlab.prediction.label_reader import LabelReader, RunningMetrics
from logitlab.runtime.feature import DataWarning, DataWarningCounts, DataWarningKind
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns, to_clean_string

MAX_DRIFT_MESSAGE_COUNT = 10  # further drift messages are only counted
PARSER_THREAD_COUNT = 2  # columns of a chunk that are parsed concurrently
# A column is rejected if it is unparsable in more than half of a chunk's rows and in more than
# this many, so that a few bad values cannot fail a tiny file.
MAX_TOLERATED_UNPARSABLE_COUNT = 4
MAX_PLACEHOLDER_COUNT = 5  # distinct unparsable values; more mean that the column's format differs


class PredictionBatch(NamedTuple):
    """One chunk of a file: as it is written, as it is parsed for the model, and its predictions."""

    raw_frame: pd.DataFrame
    parsed_frame: pd.DataFrame
    predictions: Predictions


class ExplanationOptions(NamedTuple):
    """The reason codes to add to the output.

    Attributes:
        reason_count: The number of reasons per row. 0 disables them.
        class_name: The class to give reasons for, or None to explain each row's predicted class.
    """

    reason_count: int = 0
    class_name: str | None = None


class BatchPredictor:
    """A single pass of a model over a file.

    `notes`, `shift` and `running_metrics` are complete only after the last chunk has been consumed.

    Attributes:
        full_model: The model as it was saved, including the inputs that cannot change a prediction.
        warning_counts: The number of rows with each data warning.
        monitor: Accumulates the distribution of the predicted probabilities.
        sampler: Keeps a sample of the parsed rows, for drift detection.
    """

    def __init__(
        self,
        model: Model,
        data: Path | pd.DataFrame,
        read_options: ReadOptions,
        passthrough_columns: Sequence[str],
        roles: Mapping[str, str] | None = None,
        includes_raw_values: bool = False,
    ) -> None:
        """Prepare to read `data`.

        Args:
            passthrough_columns: The columns to copy to the output. They are read as text.
            roles: Overrides of the model's `dataset.target` and `dataset.weight` columns.
            includes_raw_values: Whether notes may quote values. Notes that will be stored must give
                only line numbers.
        """
        self.full_model = model
        self.passthrough_columns = passthrough_columns
        self.includes_raw_values = includes_raw_values
        self._convention_checker = ConventionChecker(model.minimal_model, read_options)
        self.metadata = ModelMetadata.from_model(model)

        roles = {"dataset.target": model.target} | self.metadata.comparison_key | dict(roles or {})
        target_column = roles["dataset.target"]
        if isinstance(data, pd.DataFrame):
            self.source = self._create_table_reader(Path("table"), read_options, target_column)
            self._raw_frames = self.source.iter_dataframe_chunks(data)
        else:
            self.source = self._create_table_reader(data, read_options, target_column)
            self._raw_frames = self.source.iter_chunks()
        self.label_reader = LabelReader(
            model, target_column, roles.get("dataset.weight"), read_options.decimal_mark
        )

        self.warning_counts: Counter[DataWarning] = Counter()
        self.running_metrics = RunningMetrics()
        self.monitor = PredictionMonitor(model, self.metadata.population_profile)
        self.sampler = ReservoirSampler(model)

    def _create_table_reader(
        self, path: Path, read_options: ReadOptions, target_column: str
    ) -> TableReader:
        features = self.full_model.input_features
        discrete_columns = [feature.name for feature in features if not feature.is_continuous]
        text_columns = [*discrete_columns, target_column, *self.passthrough_columns]
        decimal_comma_by_column = {
            feature.name: feature.decimal == "," for feature in features if feature.is_continuous
        }
        expected_names = [] if self.metadata.is_headerless else self.full_model.training_columns
        return TableReader(
            path, read_options, list(expected_names), text_columns, decimal_comma_by_column
        )

    @property
    def model(self) -> Model:
        """The minimal model, with the number and date conventions of the file so far."""
        return self._convention_checker.model

    def read_frames(self) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield the raw and the parsed frame of each chunk."""
        for raw_frame in self._raw_frames:
            if not self.source.has_header:
                names = _get_positional_names(self.model, raw_frame.shape[1])
                raw_frame = raw_frame.set_axis(names, axis=1)
            yield raw_frame, self._parse_frame(raw_frame)

    def _parse_frame(self, raw_frame: pd.DataFrame) -> pd.DataFrame:
        """Parse the model's numbers and dates once, and add its derived columns.

        A column with unparsable values stays as strings, so that the model warns about them.
        """
        input_names = [feature.name for feature in self.model.input_features]
        input_columns = find_columns(input_names, raw_frame.columns)
        reject_duplicate_names(
            [*input_columns.values(), *self.passthrough_columns], self.source.duplicate_names
        )
        string_columns = {name for name, dtype in raw_frame.dtypes.items() if dtype.kind in "OU"}
        strings_by_name = {
            name: raw_frame[column]
            for name, column in input_columns.items()
            if column in string_columns
        }
        with ThreadPoolExecutor(PARSER_THREAD_COUNT) as executor:
            futures = {
                feature.name: executor.submit(
                    feature.parse_candidates, strings_by_name[feature.name]
                )
                for feature in self.model.features
                if feature.is_continuous and feature.name in strings_by_name
            }
        candidates_by_name = {name: future.result() for name, future in futures.items()}
        self._convention_checker.check_chunk(raw_frame, candidates_by_name)  # updates self.model

        parsed_frame = raw_frame.copy(deep=False)
        for feature in self.model.features:
            if feature.name not in candidates_by_name:
                continue
            raw_values = strings_by_name[feature.name]
            values = feature.resolve_candidates(candidates_by_name[feature.name], raw_values)
            is_missing = np.isnan(values)
            if not is_missing.any() or feature.select_unparsable(raw_values[is_missing]).empty:
                parsed_frame[raw_values.name] = feature.to_typed_series(raw_values, values)
        return self.model.add_derived_columns(parsed_frame)

    def predict_batches(self) -> Iterator[PredictionBatch]:
        """Yield the predictions for each chunk in file order, and update the drift statistics."""
        for raw_frame, parsed_frame in self.read_frames():
            log_probabilities = self._predict_log_probabilities(parsed_frame)
            sample_weight = self.label_reader.read_sample_weight(raw_frame)
            valid_weight = np.where(sample_weight > 0, sample_weight, 0)  # also replaces NaN
            self.monitor.add_probabilities(np.exp(log_probabilities), valid_weight)
            self.sampler.add_chunk(parsed_frame, valid_weight)
            predictions = Predictions(
                log_probabilities,
                self.label_reader.read_labels(raw_frame),
                sample_weight,
                self.model.positive_index,
                self.model.threshold,
            )
            yield PredictionBatch(raw_frame, parsed_frame, predictions)

    def _predict_log_probabilities(self, frame: pd.DataFrame) -> np.ndarray:
        """Predict one chunk, and raise UserError if a column is mostly unparsable."""
        warning_counts: DataWarningCounts = {}
        log_probabilities = self.model.predict_log_probabilities(frame, warning_counts)
        max_unparsable_count = max(MAX_TOLERATED_UNPARSABLE_COUNT, len(frame) / 2)
        for warning, row_count in warning_counts.items():
            if warning.kind is not DataWarningKind.UNPARSABLE or row_count <= max_unparsable_count:
                continue
            if not self._has_only_placeholders(frame, warning.column):
                raise UserError(
                    f"{self.source.path.name}: Column {warning.column!r} has no readable "
                    f"{warning.type_name} in most rows. Write its values as plain numbers, or as "
                    "dates such as 2024-02-13."
                )
        self.warning_counts.update(warning_counts)
        return log_probabilities

    def _has_only_placeholders(self, frame: pd.DataFrame, name: str) -> bool:
        """Return whether the unparsable values of column `name` look like missing-value markers.

        They do if there are few distinct ones, and the column had missing values in training.
        """
        (feature,) = (feature for feature in self.model.features if feature.name == name)
        if not feature.has_missing_indicator:
            return False
        raw_values = frame[find_columns([name], frame.columns)[name]]
        return bool(feature.select_unparsable(raw_values).nunique() <= MAX_PLACEHOLDER_COUNT)

    def iter_output_frames(
        self, explanation_options: ExplanationOptions, is_strict: bool
    ) -> Iterator[pd.DataFrame]:
        """Yield the passthrough columns, predictions and reason codes of each chunk.

        With `is_strict`, outliers or drift raise UserError after the last chunk.
        """
        reason_count, class_name = explanation_options
        class_index = None if class_name is None else get_class_index(self.model, class_name)
        for batch in self.predict_batches():
            output_frame = self.model.build_prediction_frame(
                batch.predictions.log_probabilities, batch.parsed_frame.index
            )
            self.running_metrics.add_predictions(batch.predictions)
            if reason_count:
                reason_frame = self._compute_reason_codes(batch, reason_count, class_index)
                output_frame = pd.concat([output_frame, reason_frame], axis=1)
            self._insert_passthrough_columns(output_frame, batch.raw_frame)
            yield output_frame
        if is_strict:
            self._reject_drift()

    def _compute_reason_codes(
        self, batch: PredictionBatch, reason_count: int, class_index: int | None
    ) -> pd.DataFrame:
        """Explain each row's predicted class, or list only what favors `class_index`."""
        if class_index is None:
            class_indices = batch.predictions.predicted_labels
        else:
            class_indices = np.full(len(batch.parsed_frame), class_index)
        return compute_reason_codes(
            self.model,
            batch.parsed_frame,
            batch.raw_frame,
            class_indices,
            reason_count,
            positive_only=class_index is not None,
        )

    def _insert_passthrough_columns(
        self, output_frame: pd.DataFrame, raw_frame: pd.DataFrame
    ) -> None:
        columns = find_columns(self.passthrough_columns, raw_frame.columns)
        for position, name in enumerate(self.passthrough_columns):
            if name not in columns or name in output_frame:
                raise UserError(
                    f"--keep {name} must name a column of {self.source.path.name} that is not "
                    "already in the output."
                )
            raw_values = raw_frame[columns[name]]
            if raw_values.dtype == object:  # such as a workbook's mix of numbers and strings
                raw_values = raw_values.map(to_clean_string, na_action="ignore").astype("str")
            output_frame.insert(position, name, raw_values)

    def _reject_drift(self) -> None:
        """Raise UserError if the file has outliers, column drift or a shift in the predictions."""
        outlier_messages = [
            self._format_warning(warning)
            for warning in self.warning_counts
            if warning.kind in (DataWarningKind.OUTLIER_CLIPPED, DataWarningKind.OUTLIER_IMPUTED)
        ]
        messages = [*outlier_messages, *self._drift_messages, *self.shift_messages]
        if messages:
            raise UserError(
                f"{self.source.path.name} has drifted from the training data. Correct the file, "
                "retrain, or remove --strict.\n" + "\n".join(messages)
            )

    def _format_warning(self, warning: DataWarning) -> str:
        return f"{warning} ({self.warning_counts[warning]:,} of the rows)."

    @cached_property
    def _drift_messages(self) -> list[str]:
        if not self.sampler.chunks:  # no row has a positive weight
            return []
        messages = list(
            detect_column_drift(
                self.metadata.drift_profile,
                self.model.features,
                self.sampler.sample.frame,
                self.includes_raw_values,
            )
        )
        omitted_count = len(messages) - MAX_DRIFT_MESSAGE_COUNT
        if omitted_count > 0:
            messages[MAX_DRIFT_MESSAGE_COUNT:] = [f"There are {omitted_count:,} more such changes."]
        return messages

    @cached_property
    def shift(self) -> PredictionShift:
        """The change in the predicted probabilities since training."""
        return self.monitor.compute_shift(self.model, self.sampler.sample)

    @property
    def shift_messages(self) -> list[str]:
        """One message if the predicted probabilities have shifted, and otherwise none."""
        return [self.shift.format_message(self.model)] if self.monitor.has_shifted else []

    @property
    def notes(self) -> list[str]:
        """Messages on how the file was read, its data warnings and its column drift."""
        # The reader's note on default column names does not apply: the model's names replace them.
        notes = [note for note in self.source.notes if note != DEFAULT_NAMES_NOTE]
        if not self.source.has_header and not self.metadata.is_headerless:
            notes.append("There is no header, so columns were taken in the training table's order.")
        notes += map(self._format_warning, self.warning_counts)
        return notes + self._drift_messages


def _get_positional_names(model: Model, column_count: int) -> list[str]:
    """Name the columns of a headerless file: the training columns, with or without the target."""
    all_names = list(model.training_columns)
    names_without_target = [name for name in all_names if name != model.target]
    for names in (all_names, names_without_target):
        if len(names) == column_count:
            return names
    raise UserError(
        f"The file has no header and {column_count} columns, but the training table had "
        f"{len(all_names)} with its target. Add a header, or give the same columns in order."
    )
