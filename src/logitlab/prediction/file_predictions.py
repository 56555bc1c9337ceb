"""Collect a model's predictions for a whole file in memory, as evaluation requires."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from logitlab.analysis.subgroups import MIN_LEVEL_ROW_COUNT, SubgroupAssignment, assign_subgroups
from logitlab.config.schema import ReadOptions
from logitlab.data.conventions import choose_convention, collect_proven_conventions
from logitlab.data.labels import match_classes
from logitlab.data.type_inference import infer_scalar_feature
from logitlab.errors import UserError, format_list, format_suggestion
from logitlab.metrics import Predictions
from logitlab.monitoring.overlap import hash_inputs
from logitlab.prediction.predict import BatchPredictor
from logitlab.runtime.feature import Feature
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

MAX_PROBABILITY_COUNT = 200_000_000  # rows x classes, all of which are kept in memory
MAX_LISTED_COLUMN_COUNT = 30  # in the error about an absent column
# The digest covers this many of the first rows and columns.
HEAD_ROW_COUNT = 100
DIGEST_COLUMN_COUNT = 100


class FilePredictions:
    """A model's predictions for every row of a file.

    Attributes:
        predictions: A row with no known label has the class count as its label.
        row_hashes: A hash of each row's inputs to `hashing_model`.
        head_frame: The first rows, unparsed.
        has_all_inputs: Whether the file also has the inputs that cannot change a prediction.
        resolved_columns: The file's name for each of the retained columns that it has.
    """

    def __init__(
        self,
        predictor: BatchPredictor,
        retained_columns: Sequence[str] = (),
        required_columns: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Run `predictor` to the end of its file.

        Args:
            retained_columns: The columns to keep for `get_column`, if the file has them.
            required_columns: Pairs of a setting and the column that it names, which must exist.
        """
        self.predictor = predictor
        prediction_chunks: list[Predictions] = []
        hash_chunks = []
        retained_chunks = []
        probability_count = 0
        for raw_frame, parsed_frame, predictions in predictor.predict_batches():
            if not prediction_chunks:
                self._inspect_header(raw_frame, retained_columns, required_columns)
            self._check_sample_weight(predictions.sample_weight, raw_frame.index)
            probability_count += predictions.log_probabilities.size
            if probability_count > MAX_PROBABILITY_COUNT:
                raise UserError(
                    f"The number of rows times classes exceeds the limit of "
                    f"{MAX_PROBABILITY_COUNT:,}. Evaluate a sample of the file."
                )
            prediction_chunks.append(predictions)
            hash_chunks.append(hash_inputs(self.hashing_model, parsed_frame))
            unique_columns = list(dict.fromkeys(self.resolved_columns.values()))
            retained_chunks.append(parsed_frame[unique_columns])

        self.row_hashes = np.concatenate(hash_chunks)
        self._retained_frame = pd.concat(retained_chunks, ignore_index=True)
        self._retain_index_levels(retained_columns)
        self.predictions = _concatenate_predictions(prediction_chunks)
        if not self.predictions.sample_weight.any():
            weight_column = predictor.label_reader.weight_column
            raise UserError(f"The weight {weight_column!r} is 0 in every row.")

    def _inspect_header(
        self,
        first_chunk: pd.DataFrame,
        retained_columns: Sequence[str],
        required_columns: Sequence[tuple[str, str]],
    ) -> None:
        """Set the attributes that depend on the file's columns, and check `required_columns`."""
        self.head_frame = first_chunk.head(HEAD_ROW_COUNT)
        self.resolved_columns = find_columns(retained_columns, first_chunk.columns)
        input_names = [feature.name for feature in self.predictor.full_model.input_features]
        present_inputs = find_columns(input_names, first_chunk.columns)
        self.has_all_inputs = len(present_inputs) == len(input_names)

        source = self.predictor.source
        header = [*first_chunk.columns, *source.index_columns]
        for setting, name in required_columns:
            if not find_columns([name], header):
                raise UserError(
                    f"{setting}: {source.path.name} has no column {name!r}."
                    f"{format_suggestion(name, header)} Its columns are: "
                    f"{format_list(header, MAX_LISTED_COLUMN_COUNT)}."
                )

    def _check_sample_weight(self, sample_weight: np.ndarray, line_numbers: pd.Index) -> None:
        is_invalid = ~(sample_weight >= 0)  # negative or NaN
        if is_invalid.any():
            raise UserError(
                f"The weight {self.predictor.label_reader.weight_column!r} needs a number of 0 or "
                f"more on line {line_numbers[is_invalid][0]}. Correct that value."
            )

    def _retain_index_levels(self, retained_columns: Sequence[str]) -> None:
        """Retain those of `retained_columns` that are levels of a DataFrame's index."""
        index_columns = self.predictor.source.index_columns
        for name, level_name in find_columns(retained_columns, index_columns).items():
            self.resolved_columns[name] = level_name
            self._retained_frame[level_name] = index_columns[level_name].array

    def get_column(self, name: str) -> pd.Series:
        """Return the values of a retained column. `name` is a key of `resolved_columns`."""
        return self._retained_frame[self.resolved_columns[name]]

    @property
    def hashing_model(self) -> Model:
        """The model whose inputs identify a row. Its unused columns count, if the file has them."""
        model = self.predictor.model
        full_model = self.predictor.full_model
        if not self.has_all_inputs or full_model.minimal_model is full_model:
            return model
        # The effects of `model` take precedence: they have the file's number and date conventions.
        effects = {effect.feature.name: effect for effect in [*full_model.effects, *model.effects]}
        return replace(model, effects=list(effects.values()))

    @property
    def class_count(self) -> int:
        return len(self.predictions.log_probabilities)

    @cached_property
    def evaluation_mask(self) -> np.ndarray:
        """Whether each row has a known label and a positive weight."""
        return (self.predictions.labels < self.class_count) & (self.predictions.sample_weight > 0)

    @property
    def class_sizes(self) -> list[int]:
        """The number of evaluated rows in each class."""
        labels = self.predictions.labels[self.evaluation_mask]
        return list(map(int, np.bincount(labels, minlength=self.class_count)))

    @property
    def digest(self) -> str:
        """A hash of the first rows and all labels, which tells one month's file from the next."""
        head_csv = self.head_frame.iloc[:, :DIGEST_COLUMN_COUNT].to_csv()
        content = head_csv.encode() + self.predictions.labels.tobytes()
        return hashlib.blake2b(content, digest_size=8).hexdigest()

    def assign_subgroups(
        self, name: str, read_options: ReadOptions, entity_ids: np.ndarray | None
    ) -> SubgroupAssignment:
        """Partition the rows by column `name`, parsed as the model does, or as training would."""
        raw_values = self.get_column(name)
        feature = self._find_input_feature(raw_values.name)
        if feature is None:
            feature = _infer_feature(raw_values, read_options)
        feature_settings = self.predictor.metadata.config["features"]
        min_entity_count = feature_settings.get("min_level_count", MIN_LEVEL_ROW_COUNT)
        return assign_subgroups(feature, raw_values, entity_ids, min_entity_count)

    def _find_input_feature(self, file_column: object) -> Feature | None:
        """Return the model's feature that reads `file_column`, if any."""
        features = self.predictor.model.input_features
        columns = find_columns([feature.name for feature in features], self.head_frame.columns)
        return next((feature for feature in features if columns[feature.name] == file_column), None)

    def find_group_ids(self, name: str, min_id_count: int) -> np.ndarray | None:
        """Return each row's group by the ids in column `name`. A row with no id is its own group.

        Return None if the column is absent, has fewer than `min_id_count` ids, or repeats none.
        """
        if name not in self.resolved_columns:
            return None
        raw_values = self.get_column(name)
        codes, unique_ids = pd.factorize(raw_values.mask(raw_values == ""))
        has_id = codes >= 0
        if not min_id_count <= len(unique_ids) < np.count_nonzero(has_id):
            return None
        return np.where(has_id, codes, len(unique_ids) + np.arange(len(codes)))

    def align_positive_class(self, reference_model: Model) -> Predictions:
        """Return `predictions` with the reference's positive class, if both have the same two."""
        predictions = self.predictions
        class_indices = match_classes(reference_model.classes, self.predictor.model.classes)
        if self.class_count != 2 or sorted(class_indices) != [0, 1]:
            return predictions
        positive_index = int(class_indices[reference_model.positive_index])
        if positive_index == predictions.positive_index:
            return predictions
        return replace(
            predictions, positive_index=positive_index, threshold=1 - predictions.threshold
        )

    def iter_notes(self) -> Iterator[str]:
        """Yield messages on how the rows were read and weighted, and which were skipped."""
        reader = self.predictor.label_reader
        if reader.is_weighted:
            yield f"Rows are weighted by {reader.weight_column}."
        elif reader.weight_column:
            yield (
                f"The file has no {reader.weight_column}, so its rows are not weighted as in "
                "training."
            )
        zero_weight_count = np.count_nonzero(self.predictions.sample_weight == 0)
        if zero_weight_count:
            yield f"Skipped rows with weight 0: {zero_weight_count:,}."

        unlabeled_count = np.count_nonzero(self.predictions.labels == self.class_count)
        missing_label_count = unlabeled_count - reader.unknown_label_counts.total()
        if not find_columns([reader.target_column], self.head_frame.columns):
            yield f"The file has no {reader.target_column}, so there are no metrics."
        elif missing_label_count:
            yield f"Rows with no label, not evaluated: {missing_label_count:,}."
        yield from self.predictor.notes
        yield from reader.iter_notes()


def _concatenate_predictions(chunks: Sequence[Predictions]) -> Predictions:
    return replace(
        chunks[0],
        log_probabilities=np.concatenate([chunk.log_probabilities for chunk in chunks], axis=1),
        labels=np.concatenate([chunk.labels for chunk in chunks]),
        sample_weight=np.concatenate([chunk.sample_weight for chunk in chunks]),
    )


def _infer_feature(raw_values: pd.Series, read_options: ReadOptions) -> Feature:
    """Infer the type, and the number or date convention, of a column that is not a model input."""
    feature = infer_scalar_feature(raw_values, (), False, read_options.decimal == "comma")
    if not feature.is_continuous:
        return feature
    candidates = feature.parse_candidates(raw_values)
    proven_conventions = collect_proven_conventions([(feature, candidates)])
    return choose_convention(feature, raw_values, candidates, proven_conventions, read_options)
