"""Detect target leakage through a few columns together, using the fitted model.

A class is separated if its rows are ranked almost perfectly, or if nearly all of them are ranked
above every other row. A leak requires this on held-out rows for the whole model, and on training
rows for the sum of a few of its effects. In an easy table the remaining effects would do as well,
and then nothing is reported.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from logitlab.metrics import Predictions, ThresholdCurve
from logitlab.runtime.model import Model, compute_log_probabilities

# Smaller tables and classes can be separable by chance, or are textbook data sets.
MIN_TRAINING_ROW_COUNT = 200
MIN_CLASS_ROW_COUNT = 25  # held-out rows, both in the class and outside it

# A class is separated if it reaches this ROC AUC, or if one threshold meets the next three limits.
MIN_SEPARATION_AUC = 0.999
MIN_SEPARATION_RECALL = 0.9
MIN_SEPARATION_PRECISION = 0.98
MAX_FALSE_POSITIVE_RATE = 0.01

MAX_REMAINING_AUC = 0.95  # if the other columns exceed this, the table is merely easy

# A leak may have up to a third of the model's columns. That limit is clipped to this range.
COLUMN_LIMIT_DIVISOR = 3
COLUMN_LIMIT_RANGE = (4, 6)

# These bound the cost of the search.
MAX_SAMPLE_ROW_COUNT = 1000  # from the class, and again from the other classes
MAX_EFFECT_COUNT = 20
MAX_CLASS_COUNT = 5

# Centered contributions to the logits, of shape (output_count, row_count), by the effect's columns.
type Contributions = dict[tuple[str, ...], np.ndarray]


@dataclass(frozen=True)
class JointLeak:
    """`columns` whose effects alone separate the class at `class_index`, with this `roc_auc`."""

    columns: list[str]
    class_index: int
    roc_auc: float


def find_joint_leak(
    model: Model,
    held_out_predictions: Predictions,
    frame: pd.DataFrame,
    labels: np.ndarray,
    training_indices: np.ndarray,
) -> JointLeak | None:
    """Return the first leak that is found, examining the smallest class first.

    `model` was fitted on the rows of `frame` and `labels` at `training_indices`.
    """
    if len(training_indices) < MIN_TRAINING_ROW_COUNT:
        return None
    separated_classes = _list_separated_classes(held_out_predictions, len(model.classes))
    for class_index in separated_classes[:MAX_CLASS_COUNT]:
        row_indices, sample_weight = _sample_stratified(labels, training_indices, class_index)
        leak = _find_class_leak(
            model, frame.iloc[row_indices], labels[row_indices], sample_weight, class_index
        )
        if leak is not None:
            return leak
    return None


def _list_separated_classes(predictions: Predictions, class_count: int) -> list[int]:
    """Return the separated classes, smallest first. Of two, only the minority class is tested."""
    class_sizes = np.bincount(predictions.labels, minlength=class_count)
    candidates = np.argsort(class_sizes, kind="stable").tolist()
    if len(class_sizes) == 2:
        candidates = candidates[:1]
    max_class_size = class_sizes.sum() - MIN_CLASS_ROW_COUNT
    return [
        class_index
        for class_index in candidates
        if MIN_CLASS_ROW_COUNT <= class_sizes[class_index] <= max_class_size
        and _is_separated(predictions.compute_threshold_curve(class_index))
    ]


def _is_separated(curve: ThresholdCurve) -> bool:
    is_precise = curve.precision >= MIN_SEPARATION_PRECISION
    is_specific = curve.false_positive_rate <= MAX_FALSE_POSITIVE_RATE
    max_recall = curve.recall[is_precise & is_specific].max(initial=0)
    return bool(curve.roc_auc >= MIN_SEPARATION_AUC or max_recall >= MIN_SEPARATION_RECALL)


def _sample_stratified(
    labels: np.ndarray, row_indices: np.ndarray, class_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Take evenly spaced `row_indices` from one class and from the rest.

    Returns:
        The sampled indices, and sample weights that restore the size of each stratum.
    """
    is_in_class = labels[row_indices] == class_index
    strata = [row_indices[is_in_class], row_indices[~is_in_class]]
    samples = [stratum[:: 1 + len(stratum) // MAX_SAMPLE_ROW_COUNT] for stratum in strata]
    sample_sizes = [len(sample) for sample in samples]
    stratum_weights = np.divide([len(stratum) for stratum in strata], sample_sizes)
    return np.concatenate(samples), np.repeat(stratum_weights, sample_sizes)


def _find_class_leak(
    model: Model,
    sample: pd.DataFrame,
    labels: np.ndarray,
    sample_weight: np.ndarray,
    class_index: int,
) -> JointLeak | None:
    """Return a few columns that separate the class in `sample`, if the other columns do not."""
    logits = model.compute_logits(sample, {})
    mean_logits = np.average(logits, axis=1, weights=sample_weight)[:, None]

    def compute_curve(centered_logits: np.ndarray) -> ThresholdCurve:
        log_probabilities = compute_log_probabilities(mean_logits + centered_logits, model.link)
        predictions = Predictions(log_probabilities, labels, sample_weight, class_index, 0.5)
        return predictions.compute_threshold_curve(class_index)

    strongest_effects = _select_strongest_effects(model, sample, sample_weight)
    leaking_effects = _select_sufficient_effects(strongest_effects, compute_curve)
    columns = list(dict.fromkeys(name for key in reversed(leaking_effects) for name in key))
    column_limit = np.clip(len(model.effects) // COLUMN_LIMIT_DIVISOR, *COLUMN_LIMIT_RANGE)
    if not 0 < len(columns) <= min(column_limit, len(model.effects) - 1):
        return None

    remaining_logits = np.zeros_like(logits)
    contributions = model.iter_contributions(sample, {})
    for key, contribution in zip(model.effect_groups, contributions, strict=True):
        if set(key).isdisjoint(columns):
            remaining_logits = remaining_logits + contribution
    if compute_curve(_center_logits(remaining_logits, sample_weight)).roc_auc > MAX_REMAINING_AUC:
        return None
    leak_curve = compute_curve(np.sum(list(leaking_effects.values()), axis=0))
    return JointLeak(columns, class_index, leak_curve.roc_auc)


def _center_logits(logits: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
    return logits - np.average(logits, axis=1, weights=sample_weight)[:, None]


def _select_strongest_effects(
    model: Model, sample: pd.DataFrame, sample_weight: np.ndarray
) -> Contributions:
    """Return up to `MAX_EFFECT_COUNT` effects with the largest deviation, weakest first."""
    effects: Contributions = {}

    def compute_strength(key: tuple[str, ...]) -> float:
        return float(effects[key].std(axis=1).max())

    contributions = model.iter_contributions(sample, {})
    for key, contribution in zip(model.effect_groups, contributions, strict=True):
        effects[key] = _center_logits(contribution, sample_weight)
        if len(effects) > MAX_EFFECT_COUNT:
            del effects[min(effects, key=compute_strength)]
    return {key: effects[key] for key in sorted(effects, key=compute_strength)}


def _select_sufficient_effects(
    effects: Contributions, compute_curve: Callable[[np.ndarray], ThresholdCurve]
) -> Contributions:
    """Return a minimal subset of `effects` that separates the class, or {} if all together do not.

    This is backward elimination in the order of `effects`. Forward selection would miss effects
    that cancel, as a date and its year do.
    """
    selected = dict(effects)
    if not _is_separated(compute_curve(np.sum(list(selected.values()), axis=0))):
        return {}
    for candidate in effects:
        others = [contribution for key, contribution in selected.items() if key != candidate]
        if others and _is_separated(compute_curve(np.sum(others, axis=0))):
            del selected[candidate]
    return selected
