"""The metadata that a model stores about its training, as JSON in `Model.metadata`."""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from logitlab.runtime.model import Model
from logitlab.runtime.serialization import map_to_attributes, serialize_attributes

# Format 1 does not store its number of test rows, which is estimated as `row_count` over this.
_FORMAT_1_TRAIN_TEST_RATIO = 4


@dataclass(frozen=True)
class BaselineComparison:
    """A model's held-out loss, compared with a baseline that always predicts the class priors.

    Attributes:
        row_count: The number of held-out rows, from cross-validation and the test set together.
        improvement_z_score: The number of standard errors by which `loss` is below `baseline_loss`.
    """

    row_count: int
    loss: float
    baseline_loss: float
    improvement_z_score: float


@dataclass(frozen=True)
class ColumnProfile:
    """The statistics of one training column that drift detection uses.

    Attributes:
        anomaly_rates: The rate of missing values, and the rate of anomalous values.
        outlier_bounds: The (min, max) outside which a number is anomalous.
        median_absolute_deviation: A robust scale of the values. Format 1 has none.
    """

    anomaly_rates: list[float]
    outlier_bounds: list[float]
    median_absolute_deviation: float | None = None


@dataclass(frozen=True)
class DriftProfile:
    """The reference for drift detection: each column in a sample of `row_count` training rows."""

    row_count: int
    columns: dict[str, ColumnProfile]


@dataclass(frozen=True)
class Histogram:
    """A weighted histogram.

    Attributes:
        proportions: The fraction of the total sample weight in the bins below, between and above
            `edges`, followed by any additional bins.
    """

    edges: list[float]
    proportions: list[float]


@dataclass(frozen=True)
class PopulationProfile:
    """The reference for the population stability index, from a sample of the training rows.

    Attributes:
        probability_means: The mean predicted probability of each class.
        probability_stds: The standard deviation of each class's predicted probability.
        column_histograms: A histogram for each column that is not categorical.
    """

    effective_sample_size: float
    probability_means: list[float]
    probability_stds: list[float]
    prediction_histogram: Histogram
    column_histograms: dict[str, Histogram]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> PopulationProfile:
        histograms = {
            "score": _deserialize(Histogram, stored["score"]),
            "columns": _deserialize_values(Histogram, stored["columns"]),
        }
        return _deserialize(cls, stored | histograms)


@dataclass(frozen=True)
class CountSketch:
    """A count sketch of the training rows that occur once. See `monitoring/overlap.py`.

    Attributes:
        unique_row_fraction: The fraction of the training rows that occur once.
        chance_match_rate: The probability that a new row equals one of those rows by chance.
    """

    counters: list[int]
    unique_row_fraction: float
    chance_match_rate: float


@dataclass(frozen=True)
class InputFormat:
    """The format of one column in the training table, which an export must be able to parse.

    Attributes:
        spellings: The raw values or list options that differ from the name of their level.
        has_placeholders: Whether some numbers or dates were missing or could not be parsed.
        has_numeric_dates: Whether dates were written as numbers.
        unparsed_line_number: The first line whose value a database would parse differently.
    """

    spellings: Sequence[str] = ()
    has_placeholders: bool = False
    has_numeric_dates: bool = False
    unparsed_line_number: int | None = None


def load_input_formats(model: Model) -> dict[str, InputFormat]:
    """Return the formats that differ from the default. Models from before release 0.4 have none."""
    return _deserialize_values(InputFormat, model.metadata.get("inputs", {}))


@dataclass(frozen=True)
class ModelMetadata:
    """Everything that a model stores about its training.

    Attributes:
        suspected_leaks: The columns that looked like target leakage.
        comparison_key: The digest of the data, the columns that have a role, and the split
            settings. The metrics of two models are directly comparable only if this is equal.
        split_recipe: The information that locates the model's test rows in another table.
        row_count: The number of distinct rows that the model was trained on.
        population_profile: Absent in format 1, and optional in format 2.
        class_sizes: The number of rows of each class in the file. Absent in format 1, and optional
            in format 2.
        row_sketch: Absent before format 3.
    """

    table_name: str
    metrics: dict[str, float]
    baseline_comparison: BaselineComparison | None
    suspected_leaks: list[str]
    comparison_key: dict[str, Any]
    split_recipe: dict[str, Any]
    is_headerless: bool
    config: dict[str, Any]
    row_count: int
    drift_profile: DriftProfile
    population_profile: PopulationProfile | None
    class_sizes: list[int] | None
    row_sketch: CountSketch | None
    input_formats: dict[str, InputFormat]
    is_format_1: bool = False

    @classmethod
    def from_model(cls, model: Model) -> ModelMetadata:
        """Deserialize `model.metadata`, in any format.

        Format 1 has no table name, baseline comparison or suspected leaks, and its only row count
        is that of the drift profile. Its comparison key includes the positive class, which is
        dropped because it does not affect whether metrics are comparable.
        """
        stored = model.metadata
        stored_profile = stored["profile"]
        column_profiles = _deserialize_values(ColumnProfile, stored_profile["columns"])
        comparison_key = {key: value for key, value in stored["terms"].items() if key != "positive"}
        comparison = stored.get("evidence")
        population = stored.get("population")
        sketch = stored.get("sketch")
        return cls(
            table_name=stored.get("table", ""),
            metrics=stored["scores"],
            baseline_comparison=_deserialize(BaselineComparison, comparison)
            if comparison
            else None,
            suspected_leaks=stored.get("suspects", []),
            comparison_key=comparison_key,
            split_recipe=stored["recipe"],
            is_headerless=stored["headerless"],
            config=stored["config"],
            row_count=stored.get("rows", stored_profile["rows"]),
            drift_profile=DriftProfile(stored_profile["rows"], column_profiles),
            population_profile=PopulationProfile.from_json(population) if population else None,
            class_sizes=stored.get("class_sizes"),
            row_sketch=_deserialize(CountSketch, sketch) if sketch else None,
            input_formats=load_input_formats(model),
            is_format_1="evidence" not in stored,
        )

    def as_json(self) -> dict[str, Any]:
        return dict(_serialize(self))

    @property
    def config_yaml(self) -> str:
        import yaml  # imported lazily, because `predict` does not otherwise need it

        return yaml.safe_dump(self.config, allow_unicode=True, sort_keys=False)

    def get_baseline_comparison(self, class_priors: np.ndarray) -> BaselineComparison | None:
        """Return `baseline_comparison`, or for format 1 an estimate from the stored metrics.

        The estimate uses the ROC AUC of cross-validation, or else of the test set. For random
        predictions on n rows, of which a fraction p is in the majority class, ROC AUC has mean 1/2
        and variance 1 / (12 n p (1 - p)). The baseline loss is the entropy of `class_priors`.
        """
        if not self.is_format_1:
            return self.baseline_comparison
        if "val_roc_auc" in self.metrics:
            partition = "val"
            row_count = self.row_count
        elif "test_roc_auc" in self.metrics:
            partition = "test"
            row_count = max(1, self.row_count // _FORMAT_1_TRAIN_TEST_RATIO)
        else:
            return None
        majority_rate = class_priors.max()
        inverse_variance = 12 * row_count * majority_rate * (1 - majority_rate)
        z_score = (self.metrics[f"{partition}_roc_auc"] - 0.5) * np.sqrt(inverse_variance)
        loss = self.metrics[f"{partition}_loss"]
        baseline_loss = float(-class_priors @ np.log(class_priors))
        return BaselineComparison(row_count, loss, baseline_loss, float(z_score))


# For each class, a map from stored key to attribute name. The stored keys never change.
_STORED_KEYS: dict[type, dict[str, str]] = {
    BaselineComparison: {
        "rows": "row_count",
        "loss": "loss",
        "baseline": "baseline_loss",
        "lead_z": "improvement_z_score",
    },
    ColumnProfile: {
        "shares": "anomaly_rates",
        "fences": "outlier_bounds",
        "spread": "median_absolute_deviation",
    },
    DriftProfile: {"rows": "row_count", "columns": "columns"},
    Histogram: {"edges": "edges", "shares": "proportions"},
    PopulationProfile: {
        "rows": "effective_sample_size",
        "means": "probability_means",
        "spreads": "probability_stds",
        "score": "prediction_histogram",
        "columns": "column_histograms",
    },
    CountSketch: {
        "counters": "counters",
        "training_rate": "unique_row_fraction",
        "chance_rate": "chance_match_rate",
    },
    InputFormat: {
        "spellings": "spellings",
        "has_placeholders": "has_placeholders",
        "has_numbers": "has_numeric_dates",
        "unparsed_line": "unparsed_line_number",
    },
    ModelMetadata: {
        "table": "table_name",
        "scores": "metrics",
        "evidence": "baseline_comparison",
        "suspects": "suspected_leaks",
        "terms": "comparison_key",
        "recipe": "split_recipe",
        "headerless": "is_headerless",
        "config": "config",
        "rows": "row_count",
        "profile": "drift_profile",
        "population": "population_profile",
        "class_sizes": "class_sizes",
        "sketch": "row_sketch",
        "inputs": "input_formats",
    },
}


def _serialize(value: Any) -> Any:
    if is_dataclass(value):
        value = serialize_attributes(value, _STORED_KEYS[type(value)])
    if isinstance(value, dict):
        return {key: _serialize(item) for key, item in value.items()}
    return value


def _deserialize[T](cls: type[T], stored: dict[str, Any]) -> T:
    return cls(**map_to_attributes(stored, _STORED_KEYS[cls]))


def _deserialize_values[T](cls: type[T], stored_by_name: dict[str, Any]) -> dict[str, T]:
    return {name: _deserialize(cls, stored) for name, stored in stored_by_name.items()}
