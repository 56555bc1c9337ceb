"""Read labels and sample weights from the chunks of a file, and accumulate metrics over them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from logitlab.data.labels import match_classes
from logitlab.errors import format_list
from logitlab.metrics import Predictions
from logitlab.runtime.column import Column
from logitlab.runtime.kinds import NUMERIC
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import factorize_strings, find_columns, normalize_text

MAX_LISTED_LABEL_COUNT = 5  # unknown labels that a note quotes


class LabelReader:
    """Reads the target and the weight column, either of which may be absent from the file.

    Attributes:
        is_weighted: Whether the weight column has been found.
        unknown_label_counts: The number of rows with each label that is not one of `classes`.
        first_unknown_line: The line number of the first such row.
    """

    def __init__(
        self, model: Model, target_column: str, weight_column: str | None, decimal_mark: str | None
    ) -> None:
        """Set up the reader. `decimal_mark` is for the weights, and defaults to the model's."""
        self.classes = list(model.classes)
        self.target_column = target_column
        self.weight_column = weight_column
        model_marks = (feature.decimal for feature in model.features if feature.decimal)
        self._weight_parser = Column("", NUMERIC, decimal_mark or next(model_marks, "."))
        self.is_weighted = False
        self.unknown_label_counts: Counter[str] = Counter()
        self.first_unknown_line: int | None = None

    def read_labels(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's class index, or `len(classes)` if its label is missing or unknown."""
        class_count = len(self.classes)
        columns = find_columns([self.target_column], frame.columns)
        if not columns:
            return np.full(len(frame), class_count)
        codes, raw_labels = factorize_strings(frame[columns[self.target_column]])
        class_by_code = match_classes(raw_labels, self.classes)
        row_counts = np.bincount(codes)
        for code in np.flatnonzero(class_by_code == class_count):
            if not normalize_text(raw_labels[code]):  # missing rather than unknown
                continue
            self.unknown_label_counts[raw_labels[code]] += int(row_counts[code])
            if self.first_unknown_line is None:
                self.first_unknown_line = frame.index[codes == code][0]
        return class_by_code[codes]

    def read_sample_weight(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the unvalidated weights, with NaN where unparsable, or ones if there are none."""
        if self.weight_column:
            columns = find_columns([self.weight_column], frame.columns)
            if columns:
                self.is_weighted = True
                return self._weight_parser.parse_values(frame[columns[self.weight_column]])
        return np.ones(len(frame))

    def iter_notes(self, includes_raw_values: bool = False) -> Iterator[str]:
        """Yield a note if there were unknown labels, with either their values or a line number."""
        if not self.unknown_label_counts:
            return
        if includes_raw_values:
            examples = format_list(self.unknown_label_counts, MAX_LISTED_LABEL_COUNT)
        else:
            examples = f"the first on line {self.first_unknown_line}"
        yield (
            "Rows with a label that the model does not know, not evaluated: "
            f"{self.unknown_label_counts.total():,} ({examples})."
        )


class RunningMetrics:
    """The weighted log loss and accuracy of the labeled rows seen so far."""

    def __init__(self) -> None:
        self.row_count = 0
        self.total_weight = 0.0
        self.weighted_sums: dict[str, float] = {}

    def add_predictions(self, predictions: Predictions) -> None:
        is_labeled = predictions.labels < len(predictions.log_probabilities)
        evaluated_predictions = predictions[is_labeled & (predictions.sample_weight > 0)]
        chunk_weight = evaluated_predictions.sample_weight.sum()
        self.row_count += len(evaluated_predictions.labels)
        self.total_weight += chunk_weight
        for name, value in evaluated_predictions.compute_metrics(["loss", "accuracy"]).items():
            self.weighted_sums[name] = self.weighted_sums.get(name, 0.0) + value * chunk_weight

    def format_summary(self, label_reader: LabelReader) -> Iterator[str]:
        """Yield the metrics, if any row had a label, and then the notes of `label_reader`."""
        if self.row_count:
            metrics = ", ".join(
                f"{name} {weighted_sum / self.total_weight:.4f}"
                for name, weighted_sum in self.weighted_sums.items()
            )
            subject = f"the {self.row_count:,} labeled rows"
            if label_reader.is_weighted:
                subject += f", weighted by {label_reader.weight_column}"
            yield f"On {subject}: {metrics}."
        yield from label_reader.iter_notes(includes_raw_values=True)
