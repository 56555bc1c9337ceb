"""Measure how far the distributions of the columns and the predictions have shifted from training.

The population stability index (PSI) is the sum over bins of (q - p) log(q / p), where p and q are
the weighted proportions of the reference (training) rows and of the current rows. Predictions are
binned by the training deciles of the positive class's probability, or with more than two classes
by the predicted class.

`probabilities` have shape (class_count, row_count), and sample sizes are effective sample sizes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from logitlab.errors import format_list
from logitlab.explain.contributions import iter_contributions
from logitlab.explain.sampling import WeightedSample
from logitlab.metadata import Histogram, ModelMetadata, PopulationProfile
from logitlab.metrics import compute_effective_sample_size
from logitlab.monitoring.drift import FALSE_ALARM_RATE, HIGH_CARDINALITY_THRESHOLD
from logitlab.runtime.effects import Effect
from logitlab.runtime.feature import Feature
from logitlab.runtime.model import Model

# The conventional PSI thresholds.
MODERATE_PSI_THRESHOLD = 0.1
MAJOR_PSI_THRESHOLD = 0.25

BIN_COUNT = 10
PROPORTION_DECIMAL_COUNT = 6  # of a stored histogram
MIN_BIN_PROPORTION = 1e-4  # bounds the log ratio of an empty bin, however large the samples
MIN_LEVEL_PROPORTION = 0.005  # rarer levels of a high-cardinality column share one bin

# The change in a class's mean probability, in training standard deviations, that is a shift.
MIN_MEAN_SHIFT_WITH_MAJOR_PSI = 0.1
MIN_MEAN_SHIFT = 0.5  # with any PSI
MIN_MEAN_SHIFT_Z_SCORE = 5  # which MIN_MEAN_SHIFT requires too
MEAN_SHIFT_TOLERANCE = 1e-6  # for rounding errors, if the probabilities are constant

# A message names the columns that cause more than this fraction of a shift.
MIN_CONTRIBUTOR_FRACTION = 0.1
MAX_CONTRIBUTOR_COUNT = 3


class StabilityIndex(NamedTuple):
    """A `psi`, and the `critical_value` that sampling noise exceeds at most at FALSE_ALARM_RATE."""

    psi: float
    critical_value: float

    @property
    def has_shifted(self) -> bool:
        return self.psi > max(MODERATE_PSI_THRESHOLD, self.critical_value)

    @property
    def has_major_shift(self) -> bool:
        return self.psi > max(MAJOR_PSI_THRESHOLD, self.critical_value)

    @property
    def interpretation(self) -> str:
        if self.has_major_shift:
            return "major shift"
        if self.has_shifted:
            return "moderate shift"
        return "stable" if self.psi <= MODERATE_PSI_THRESHOLD else "within chance"


def compute_psi(
    reference: np.ndarray, reference_size: float, current: np.ndarray, current_size: float
) -> StabilityIndex:
    """Compute the PSI between two histograms. An empty bin counts as half a row.

    Without a shift, PSI / (1 / reference_size + 1 / current_size) is asymptotically chi-squared.
    The critical value uses the Laurent-Massart bound on its tail with k degrees of freedom:
    P(X > k + 2 sqrt(k t) + 2 t) <= exp(-t).

    Args:
        reference: The training proportions, of shape (bin_count,).
        reference_size: The sample size of `reference`.
        current: The current proportions, of shape (bin_count,).
        current_size: The sample size of `current`.
    """
    min_proportion = max(MIN_BIN_PROPORTION, 0.5 / min(reference_size, current_size))
    reference = np.maximum(reference, min_proportion)
    current = np.maximum(current, min_proportion)
    psi = float((current - reference) @ np.log(current / reference))

    occupied_bin_count = int(np.count_nonzero(np.maximum(reference, current) > min_proportion))
    dof = max(1, occupied_bin_count - 1)
    tail_exponent = -math.log(FALSE_ALARM_RATE)
    chi_squared_bound = dof + 2 * math.sqrt(dof * tail_exponent) + 2 * tail_exponent
    return StabilityIndex(psi, chi_squared_bound * (1 / reference_size + 1 / current_size))


def compute_quantile_edges(
    values: np.ndarray, sample_weight: np.ndarray, bin_count: int
) -> np.ndarray:
    """Return the inner edges of at most `bin_count` bins of about equal weight, ignoring NaN.

    Each edge is the midpoint of two adjacent distinct `values`.
    """
    is_present = ~np.isnan(values)
    unique_values, value_codes = np.unique(values[is_present], return_inverse=True)
    if len(unique_values) < 2:
        return np.empty(0)
    cumulative_weights = np.cumsum(np.bincount(value_codes, sample_weight[is_present]))
    quantile_weights = np.arange(1, bin_count) / bin_count * cumulative_weights[-1]
    ranks = np.interp(quantile_weights, cumulative_weights[:-1], np.arange(len(unique_values) - 1))
    lower_indices = np.unique(np.rint(ranks)).astype(int)
    return unique_values[lower_indices] / 2 + unique_values[lower_indices + 1] / 2


def build_reference_population(model: Model, sample: WeightedSample) -> PopulationProfile:
    """Summarize the predictions and the non-categorical columns of a training `sample`.

    The proportions of categorical levels are already stored, as the effects' `term_means`.
    """
    sample = sample.select_model_columns(model)
    sample_weight = sample.sample_weight
    probabilities = np.exp(model.predict_log_probabilities(sample.frame, {}))
    class_count = len(probabilities)
    edges = np.empty(0)
    if class_count == 2:
        positive_probabilities = probabilities[model.positive_index]
        edges = compute_quantile_edges(positive_probabilities, sample_weight, BIN_COUNT)
    bin_indices = _bin_predictions(model, probabilities, edges)
    proportions = _compute_proportions(bin_indices, sample_weight, max(len(edges) + 1, class_count))

    means = np.average(probabilities, axis=1, weights=sample_weight)
    variances = np.average((probabilities - means[:, None]) ** 2, axis=1, weights=sample_weight)
    return PopulationProfile(
        effective_sample_size=compute_effective_sample_size(sample_weight),
        probability_means=means.tolist(),
        probability_stds=np.sqrt(variances).tolist(),
        prediction_histogram=_to_histogram(edges, proportions),
        column_histograms={
            feature.name: _build_column_histogram(feature, sample)
            for feature in model.features
            if not feature.kind.has_levels
        },
    )


def compute_column_psis(model: Model, sample: WeightedSample) -> dict[str, StabilityIndex]:
    """Return each feature's PSI between training and `sample`, by decreasing PSI.

    For a model without a population profile, only categorical features have one.
    """
    metadata = ModelMetadata.from_model(model)
    population = metadata.population_profile
    sample_size = compute_effective_sample_size(sample.sample_weight)
    sample = sample.select_model_columns(model)
    psis = {}
    for effect, feature in zip(model.effects, model.features, strict=True):
        if feature.kind.has_levels:
            psis[feature.name] = _compute_categorical_psi(effect, metadata.row_count, sample)
        elif population:
            reference = population.column_histograms[feature.name]
            current = _build_column_histogram(feature, sample, np.array(reference.edges))
            psis[feature.name] = compute_psi(
                np.array(reference.proportions),
                population.effective_sample_size,
                np.array(current.proportions),
                sample_size,
            )
    return dict(sorted(psis.items(), key=lambda item: -item[1].psi))


def _compute_proportions(
    bin_indices: np.ndarray, sample_weight: np.ndarray, bin_count: int
) -> np.ndarray:
    return np.bincount(bin_indices, sample_weight, bin_count) / sample_weight.sum()


def _to_histogram(edges: np.ndarray, proportions: np.ndarray) -> Histogram:
    return Histogram(edges.tolist(), proportions.round(PROPORTION_DECIMAL_COUNT).tolist())


def _bin_predictions(model: Model, probabilities: np.ndarray, edges: np.ndarray) -> np.ndarray:
    if len(probabilities) == 2:
        return np.searchsorted(edges, probabilities[model.positive_index])
    return probabilities.argmax(axis=0)


def _encode_values(feature: Feature, raw_values: pd.Series) -> tuple[np.ndarray, np.ndarray | int]:
    """Return each row's numeric value, and its index among the sentinel values or -1.

    The value of a text is its number of distinct tokens in the vocabulary.
    """
    if feature.kind.is_tokenized:
        bag = feature.encode_text(raw_values)
        token_counts = np.bincount(bag.row_indices, minlength=len(raw_values))
        return token_counts.astype(float), -1
    encoding = feature.encode_numeric(raw_values)
    return encoding.unclipped_values, encoding.sentinel_indices


def _build_column_histogram(
    feature: Feature, sample: WeightedSample, edges: np.ndarray | None = None
) -> Histogram:
    """Build the histogram of a non-categorical column, by default with its deciles as `edges`.

    The value bins are followed by one for missing values, and one for each sentinel value.
    """
    values, sentinel_indices = _encode_values(feature, sample.frame[feature.name])
    if edges is None:
        edges = compute_quantile_edges(values, sample.sample_weight, BIN_COUNT)
    # Sentinel values are NaN too. A missing value has the sentinel index -1.
    first_sentinel_bin = len(edges) + 2
    bin_indices = np.where(
        np.isnan(values), first_sentinel_bin + sentinel_indices, np.searchsorted(edges, values)
    )
    bin_count = first_sentinel_bin + len(feature.sentinel_values)
    return _to_histogram(edges, _compute_proportions(bin_indices, sample.sample_weight, bin_count))


def _compute_categorical_psi(
    effect: Effect, training_row_count: int, sample: WeightedSample
) -> StabilityIndex:
    """Compute the PSI over a feature's levels, with one more bin for rare and unseen levels."""
    feature = effect.feature
    reference = effect.term_means[: len(feature.levels)]
    level_count = len(reference)
    level_codes = feature.encode_levels(sample.frame[feature.name])
    current = _compute_proportions(level_codes, sample.sample_weight, level_count + 1)[:-1]
    if level_count > HIGH_CARDINALITY_THRESHOLD:
        is_frequent = reference >= MIN_LEVEL_PROPORTION
        reference = reference[is_frequent]
        current = current[is_frequent]
    reference = np.append(reference, 1 - reference.sum())
    current = np.append(current, 1 - current.sum())
    sample_size = compute_effective_sample_size(sample.sample_weight)
    return compute_psi(reference, training_row_count, current, sample_size)


@dataclass(frozen=True)
class PredictionShift:
    """The change in one class's mean predicted probability since training.

    Attributes:
        class_index: The positive class, or with more classes the one that changed most.
        current_mean: Its mean probability on the current rows.
        training_mean: The same on the training rows, or None without a population profile.
        stability_index: The PSI of the predictions, or None without a population profile.
        contribution_shifts: The change in the class's mean logit that is due to each column and
            interaction, by decreasing magnitude.
    """

    class_index: int
    current_mean: float
    training_mean: float | None
    stability_index: StabilityIndex | None
    contribution_shifts: dict[str, float]

    @property
    def top_contributors(self) -> list[str]:
        """The columns and interactions with the largest shifts in the direction of the total."""
        total_shift = sum(self.contribution_shifts.values())
        names = [
            name
            for name, shift in self.contribution_shifts.items()
            if shift * total_shift > MIN_CONTRIBUTOR_FRACTION * total_shift**2
        ]
        return names[:MAX_CONTRIBUTOR_COUNT]

    def format_message(self, model: Model) -> str:
        assert self.stability_index, "a shift requires a population profile"
        message = (
            "The predictions have shifted: the mean probability of "
            f"{model.classes[self.class_index]} is {self.current_mean:.3g}, against "
            f"{self.training_mean:.3g} in training (PSI {self.stability_index.psi:.2f})."
        )
        if self.top_contributors:
            message += f" It was moved most by {format_list(self.top_contributors)}."
        return message


class PredictionMonitor:
    """Accumulates a model's predictions batch by batch, and compares them with those in training.

    Attributes:
        reference_population: The training profile, or None if the model has none.
        probability_sums: Each class's weighted sum of probabilities. These sum to the total weight.
        squared_probability_sums: Each class's weighted sum of squared probabilities.
        bin_weights: The total weight in each bin of the reference prediction histogram.
    """

    def __init__(self, model: Model, reference_population: PopulationProfile | None) -> None:
        self.model = model
        self.reference_population = reference_population
        self.probability_sums = np.zeros(len(model.classes))
        self.squared_probability_sums = np.zeros(len(model.classes))
        self.squared_weight_sum = 0.0
        bin_count = 0
        if reference_population:
            bin_count = len(reference_population.prediction_histogram.proportions)
        self.bin_weights = np.zeros(bin_count)

    def add_probabilities(self, probabilities: np.ndarray, sample_weight: np.ndarray) -> None:
        """Add a batch of `probabilities`, of shape (class_count, row_count)."""
        self.probability_sums += probabilities @ sample_weight
        self.squared_probability_sums += probabilities**2 @ sample_weight
        self.squared_weight_sum += sample_weight @ sample_weight
        if self.reference_population:
            edges = np.array(self.reference_population.prediction_histogram.edges)
            bin_indices = _bin_predictions(self.model, probabilities, edges)
            self.bin_weights += np.bincount(bin_indices, sample_weight, len(self.bin_weights))

    @property
    def has_shifted(self) -> bool:
        """Whether the mean probability of any class has shifted since training.

        A major PSI is not sufficient, since an overfitted model is more confident on its training
        rows than on any others. Nor is it necessary: the mean probability of a rare class can
        double within the top decile.
        """
        reference = self.reference_population
        stability_index = self._stability_index
        if reference is None or stability_index is None:
            return False
        reference_stds = np.array(reference.probability_stds)
        if stability_index.has_major_shift:
            thresholds = MIN_MEAN_SHIFT_WITH_MAJOR_PSI * reference_stds
        else:
            variances = np.maximum(self._probability_variances, reference_stds**2)
            inverse_size = 1 / self._effective_sample_size + 1 / reference.effective_sample_size
            standard_errors = np.sqrt(variances * inverse_size)
            thresholds = np.maximum(
                MIN_MEAN_SHIFT * reference_stds, MIN_MEAN_SHIFT_Z_SCORE * standard_errors
            )
        mean_shifts = np.abs(self._mean_probabilities - reference.probability_means)
        return bool((mean_shifts > thresholds + MEAN_SHIFT_TOLERANCE).any())

    def compute_shift(self, model: Model, sample: WeightedSample) -> PredictionShift:
        """Attribute the change in the predictions to columns and interactions.

        Args:
            model: The model, with the parsing conventions that it adopted for the current file.
            sample: A sample of the rows of that file.
        """
        # Contributions are centered on their training means, so their means are the shifts.
        contribution_sums = [
            contributions @ sample.sample_weight
            for contributions in iter_contributions(model, sample.frame)
        ]
        logit_shifts = np.array(contribution_sums) / sample.sample_weight.sum()

        reference = self.reference_population
        if reference:
            class_shifts = self._mean_probabilities - reference.probability_means
        else:
            class_shifts = logit_shifts.sum(axis=0)
        is_binary = len(class_shifts) == 2
        class_index = model.positive_index if is_binary else int(np.abs(class_shifts).argmax())

        names = list(model.effect_group_names.values())
        effect_shifts = logit_shifts[:, class_index]
        order = np.argsort(-np.abs(effect_shifts), kind="stable")
        return PredictionShift(
            class_index=class_index,
            current_mean=float(self._mean_probabilities[class_index]),
            training_mean=reference.probability_means[class_index] if reference else None,
            stability_index=self._stability_index,
            contribution_shifts={names[index]: float(effect_shifts[index]) for index in order},
        )

    @property
    def _mean_probabilities(self) -> np.ndarray:
        return self.probability_sums / self.probability_sums.sum()

    @property
    def _probability_variances(self) -> np.ndarray:
        mean_squares = self.squared_probability_sums / self.probability_sums.sum()
        return mean_squares - self._mean_probabilities**2

    @property
    def _effective_sample_size(self) -> float:
        return float(self.probability_sums.sum() ** 2 / self.squared_weight_sum)

    @property
    def _stability_index(self) -> StabilityIndex | None:
        reference = self.reference_population
        if reference is None or not self.squared_weight_sum:
            return None
        return compute_psi(
            np.array(reference.prediction_histogram.proportions),
            reference.effective_sample_size,
            self.bin_weights / self.bin_weights.sum(),
            self._effective_sample_size,
        )
