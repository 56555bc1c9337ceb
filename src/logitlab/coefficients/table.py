"""Build the coefficient table in the data's original units, with Wald intervals where valid.

Unless stated otherwise, `coefficients` is (fit_count, class_count, term_count): the saved model's,
then each fold's, for the reported classes and the terms of `NamedTerms`. `is_reported` is the mask
of the terms that the table lists. Functions append their messages for the user to `notes`.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from logitlab.analysis.confidence_intervals import Z_CRITICAL_95
from logitlab.coefficients import inference
from logitlab.coefficients.named_terms import NamedTerms, build_named_terms
from logitlab.config.schema import Config
from logitlab.data.column_names import is_entity_id_name
from logitlab.data.factorization import get_category_order
from logitlab.data.labels import match_classes
from logitlab.data.table import Table
from logitlab.design.design import Design
from logitlab.errors import format_list
from logitlab.runtime.model import Label, Model
from logitlab.solver.result import FitResult

COEFFICIENT_COLUMNS = [
    "class",
    "term",
    "coefficient",
    "std_error",
    "ci_low",
    "ci_high",
    "p_value",
    "odds_ratio",
    "odds_ratio_low",
    "odds_ratio_high",
    "fold_min",
    "fold_max",
    "note",
]
# Values of the column `note`.
SEPARATION_NOTE = "separated: the best value is infinite"
FREQUENCY_WEIGHTS_NOTE = "the weights are taken as counts of rows"

MAX_MEAN_GROUP_SIZE = 1.5  # in rows; larger detected groups invalidate the intervals
# The fit has converged if the Newton step is within this fraction of each standard error.
CONVERGENCE_TOLERANCE = 1e-3
MAX_LISTED_ALIAS_COUNT = 40  # in a note


@dataclass(frozen=True)
class CoefficientInputs:
    """The results of training that the coefficient table is computed from.

    Attributes:
        model: The saved model.
        fitted_model: The same fit in the terms of `design`.
        zero_level_masks: The levels that pruning may remove, by feature name.
        fold_design: The design on which the folds of `fit_result` were fitted.
        alpha: The selected regularization strength.
    """

    model: Model
    fitted_model: Model
    design: Design
    zero_level_masks: Mapping[str, np.ndarray]
    fold_design: Design
    fit_result: FitResult
    alpha: float
    table: Table
    config: Config


@dataclass(frozen=True)
class CoefficientSummary:
    """The coefficient table with its notes.

    Attributes:
        table: One row per class and term. It has COEFFICIENT_COLUMNS, `importance` (the standard
            deviation of the term's logit over the rows) and `effect_key` (as in `NamedTerms`).
        notes: Sentences that explain the table.
        metrics: The saved model's `log_likelihood` and `aic`, if it is a maximum-likelihood fit.
    """

    table: pd.DataFrame
    notes: list[str]
    metrics: dict[str, float]

    def select_top_terms(
        self, effect_keys: Sequence[tuple[str, ...]], classes: Sequence[Label], max_count: int
    ) -> pd.DataFrame:
        """Select the intercept and each effect's `max_count` most important terms, for `classes`.

        The rows are sorted by the added column `rank`: 0 for the intercept, and then from 1 in the
        order of `effect_keys`.
        """
        ranks = {key: rank for rank, key in enumerate([(), *effect_keys])}
        table = self.table[self.table["class"].isin(classes)]
        table = table.assign(rank=list(map(ranks.get, table.effect_key))).dropna(subset="rank")
        term_ranks = table.groupby("rank").importance.rank(method="first", ascending=False)
        return table[term_ranks <= max_count].sort_values("rank", kind="stable")


class _StandardErrors(NamedTuple):
    """The result of Wald inference. Both arrays are (class_count, term_count)."""

    standard_errors: np.ndarray
    is_separated: np.ndarray
    log_likelihood: float


def summarize_coefficients(inputs: CoefficientInputs) -> CoefficientSummary:
    """Build the coefficient table, relative to the reference class and the reference levels."""
    model = inputs.model
    zero_level_masks = inputs.zero_level_masks if inputs.alpha else {}
    terms = build_named_terms(
        inputs.fitted_model, inputs.design, inputs.fold_design, inputs.fit_result, zero_level_masks
    )
    notes = _describe_terms(terms)
    coefficients, class_indices = _subtract_reference_class(inputs, terms.coefficients, notes)
    is_reported = _subtract_reference_levels(inputs, terms, coefficients, notes)
    errors = _run_inference(inputs, terms, coefficients, is_reported, class_indices, notes)

    metrics = {}
    row_notes = np.full(coefficients.shape[1:], "", object)
    if isinstance(errors, str):
        standard_errors = np.full(coefficients.shape[1:], np.nan)
        notes.append(f"There are no confidence intervals: {errors}.")
        row_notes[:, 0] = f"no intervals: {errors}"
    else:
        standard_errors = errors.standard_errors
        if model.link != "one-vs-rest":  # its fits share no likelihood
            coefficient_count = int(is_reported.sum()) * len(class_indices)
            metrics = _summarize_likelihood(
                inputs.design, errors.log_likelihood, coefficient_count, notes
            )
        notes += _describe_interval_caveats(inputs.table, terms, errors.is_separated)
        if _has_frequency_weights(inputs.table):
            row_notes[:, 0] = FREQUENCY_WEIGHTS_NOTE
        row_notes[errors.is_separated] = SEPARATION_NOTE

    # Move the intercept from the terms' means to their zeros.
    coefficients[..., 0] -= np.nan_to_num(coefficients) @ terms.center
    statistics = _compute_statistics(terms, coefficients, standard_errors, row_notes)
    columns = {
        "class": pd.Series(model.classes).array.take(np.repeat(class_indices, is_reported.sum())),
        "term": np.tile(terms.names[is_reported], len(class_indices)),
        **{name: values[:, is_reported].ravel() for name, values in statistics.items()},
        "effect_key": list(itertools.compress(terms.effect_keys, is_reported)) * len(class_indices),
    }
    return CoefficientSummary(pd.DataFrame(columns), notes, metrics)


def _compute_statistics(
    terms: NamedTerms, coefficients: np.ndarray, standard_errors: np.ndarray, row_notes: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute the table's columns from `coefficient` on, each (class_count, term_count)."""
    estimates = coefficients[0]
    has_folds = len(coefficients) > 1
    fold_estimates = coefficients[1:] if has_folds else np.full_like(coefficients, np.nan)
    ci_low = estimates - Z_CRITICAL_95 * standard_errors
    ci_high = estimates + Z_CRITICAL_95 * standard_errors
    with np.errstate(over="ignore"):
        odds_ratios = np.exp([estimates, ci_low, ci_high])
    for text_slice in terms.text_slices:  # a token's odds ratio depends on the length of its text
        odds_ratios[..., text_slice] = np.nan
    return {
        "coefficient": estimates,
        "std_error": standard_errors,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "p_value": 2 * ndtr(-np.abs(estimates / standard_errors)),
        "odds_ratio": odds_ratios[0],
        "odds_ratio_low": odds_ratios[1],
        "odds_ratio_high": odds_ratios[2],
        "fold_min": fold_estimates.min(axis=0),
        "fold_max": fold_estimates.max(axis=0),
        "note": row_notes,
        "importance": np.abs(estimates) * terms.std,
    }


def _describe_terms(terms: NamedTerms) -> list[str]:
    notes = []
    if terms.omitted_grid_count:
        notes.append(
            f"{terms.omitted_grid_count:,} of the interactions have too many grid values to list "
            "here."
        )
    if terms.text_slices:
        notes.append(
            "A token adds its coefficient divided by the square root of its text's token count."
        )
    return notes


# Reference class and reference levels


def _get_reference_levels(config: Config) -> dict[str, str]:
    return dict(config.features.reference or ())


def _select_reference_class(inputs: CoefficientInputs) -> int | None:
    """Return the index of the reference class, or None for a regularized multiclass fit."""
    model = inputs.model
    target = inputs.table.target
    reference_levels = _get_reference_levels(inputs.config)
    if target in reference_levels:
        return match_classes([reference_levels[target]], model.classes)[0]
    if len(model.classes) == 2:
        return 1 - model.positive_index
    if inputs.alpha:
        return None
    category_order = get_category_order(inputs.table.raw_frame[target])
    ordered_indices = match_classes(category_order, model.classes)
    return ordered_indices[0] if len(ordered_indices) else 0


def _subtract_reference_class(
    inputs: CoefficientInputs, output_coefficients: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Convert `NamedTerms.coefficients` to log odds against the reference class, if there is one.

    Returns:
        The `coefficients` of the reported classes, and the indices of those classes.
    """
    model = inputs.model
    class_indices = np.arange(len(model.classes))
    if model.link == "one-vs-rest":
        return output_coefficients, class_indices
    reference_index = _select_reference_class(inputs)
    if reference_index is None:
        notes.append(
            "There is no reference class: to compare two classes, divide their odds ratios."
        )
        return output_coefficients, class_indices
    class_indices = np.delete(class_indices, reference_index)
    if model.link == "sigmoid":  # its output is the log odds of class 1
        sign = 1 if reference_index == 0 else -1
        return output_coefficients * sign, class_indices
    notes.append(f"The reference class is {model.classes[reference_index]}.")
    reference_coefficients = output_coefficients[:, [reference_index]]
    return output_coefficients[:, class_indices] - reference_coefficients, class_indices


def _subtract_reference_levels(
    inputs: CoefficientInputs, terms: NamedTerms, coefficients: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Move each reference level's coefficient into the intercept in place. Return `is_reported`.

    The reference is a feature's first level. A regularized fit has one only if it is configured.
    """
    reference_levels = _get_reference_levels(inputs.config)
    is_reported = terms.is_used.copy()
    for name, level_slice in terms.level_slices.items():
        if name in reference_levels or not inputs.alpha:
            reference_index = level_slice.start
            coefficients[..., 0] += coefficients[..., reference_index]
            coefficients[..., level_slice] -= coefficients[..., [reference_index]]
            is_reported[reference_index] = False
    reference_names = terms.names[terms.is_used & ~is_reported]
    if len(reference_names):
        notes.append(f"The reference levels are {format_list(reference_names)}.")
    return is_reported


# Wald inference


def _run_inference(
    inputs: CoefficientInputs,
    terms: NamedTerms,
    coefficients: np.ndarray,
    is_reported: np.ndarray,
    class_indices: np.ndarray,
    notes: list[str],
) -> _StandardErrors | str:
    """Return the standard errors, or the reason why there are none.

    An unregularized linear fit has its aliased terms dropped in either case, which updates
    `coefficients` and `is_reported` in place.
    """
    not_converged = "the fit did not converge"
    reason = _find_violated_assumption(inputs)
    has_node_values = terms.design_indices.min() < 0
    if inputs.alpha or terms.text_slices or has_node_values:
        return reason or not_converged
    if is_reported.sum() * len(class_indices) > inference.MAX_COEFFICIENT_COUNT:
        return reason or f"there are more than {inference.MAX_COEFFICIENT_COUNT:,} coefficients"
    gram = _drop_aliased_terms(terms, coefficients, is_reported, notes)
    if reason:
        return reason
    errors = _compute_standard_errors(
        inputs.model.link, terms, coefficients[0], is_reported, gram, class_indices
    )
    return errors or not_converged


def _find_violated_assumption(inputs: CoefficientInputs) -> str | None:
    """Return the first reason why Wald intervals would be invalid, or None."""
    model = inputs.model
    config = inputs.config
    if any(feature.tokens for feature in model.features):
        return "the scaling of tokens depends on the labels"
    if inputs.alpha:
        return "regularization biases the coefficients; use model.alpha=0 optimizer=newton"
    if any(feature.knots for feature in model.features):
        return "splines have no single coefficient"
    if config.features.monotone:
        return "a monotonic constraint bounds the coefficients"
    if model.interactions and not isinstance(config.features.pairs, tuple):
        return "the interactions were selected using the labels; list them in features.pairs"
    if config.model.class_weight:
        return "class weights change the likelihood"
    if (inputs.table.sample_weight % 1).any():
        return "fractional weights are not frequency weights"
    if _has_dependent_rows(inputs.table):
        return "the rows of a group are not independent"
    return None


def _has_dependent_rows(table: Table) -> bool:
    if "split.group" in table.roles or _has_detected_groups(table):
        return True
    id_column = table.roles.get("dataset.id")
    return bool(id_column and table.frame[id_column].duplicated().any())


def _has_detected_groups(table: Table) -> bool:
    """Return whether the detected dependence between rows invalidates the intervals.

    An id that the user keeps as a feature is a fixed effect, which accounts for its rows. A few
    detected links, such as the families on the Titanic, leave a published fit its intervals.
    """
    dependence = table.dependence
    if dependence is None:
        return False
    if dependence.kind == "id" and dependence.columns[0] in table.force_included:
        return False
    mean_group_size = len(table.labels) / dependence.group_count
    return mean_group_size > MAX_MEAN_GROUP_SIZE or is_entity_id_name(dependence.columns[0])


def _has_frequency_weights(table: Table) -> bool:
    return table.sample_weight.max() > 1


def _sort_by_design_index(terms: NamedTerms, is_reported: np.ndarray) -> np.ndarray:
    """Return the indices of the reported terms, in the order that they have in the design."""
    term_indices = np.flatnonzero(is_reported)
    return term_indices[np.argsort(terms.design_indices[term_indices])]


def _drop_aliased_terms(
    terms: NamedTerms, coefficients: np.ndarray, is_reported: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Drop each term that is a linear combination of earlier terms in the table.

    Its coefficient moves to those terms. `coefficients` and `is_reported` are updated in place.

    Returns:
        The Gram matrix of the remaining standardized terms, in the design's order.
    """
    term_indices = _sort_by_design_index(terms, is_reported)
    gram = inference.compute_gram_matrix(terms.design, terms.design_indices[term_indices])
    is_independent = inference.find_independent_terms(gram, np.argsort(term_indices))
    independent_gram = gram[np.ix_(is_independent, is_independent)]
    if is_independent.all():
        return independent_gram

    independent_indices = term_indices[is_independent]
    aliased_indices = term_indices[~is_independent]
    standardized = coefficients[..., term_indices] * terms.scale[term_indices]
    # Column j expresses term j as a combination of the independent terms.
    combinations = np.linalg.solve(independent_gram, gram[is_independent])
    reduced = standardized @ combinations.T
    coefficients[..., independent_indices] = reduced / terms.scale[independent_indices]
    coefficients[..., aliased_indices] = 0
    is_reported[aliased_indices] = False
    aliased_names = format_list(terms.names[np.sort(aliased_indices)], MAX_LISTED_ALIAS_COUNT)
    notes.append(f"Dropped as exactly collinear with other terms: {aliased_names}.")
    return independent_gram


def _compute_standard_errors(
    link: str,
    terms: NamedTerms,
    estimates: np.ndarray,
    is_reported: np.ndarray,
    gram: np.ndarray,
    class_indices: np.ndarray,
) -> _StandardErrors | None:
    """Compute the standard errors of the saved model's `estimates`, (class_count, term_count).

    `gram` comes from `_drop_aliased_terms`. Return None if the fit did not converge.
    """
    term_indices = _sort_by_design_index(terms, is_reported)
    scale = terms.scale[term_indices]
    standardized = estimates[:, term_indices] * scale
    estimate = inference.estimate_covariance(
        terms.design, terms.design_indices[term_indices], standardized, link, class_indices
    )
    # This linear map moves the intercept from the terms' means to their zeros.
    uncenter = np.eye(len(term_indices))
    uncenter[0] -= terms.center[term_indices] / scale

    def compute_uncentered_errors(covariance: np.ndarray) -> np.ndarray:
        """Compute sqrt(diag(uncenter covariance uncenter'))."""
        return np.sqrt(np.abs((uncenter @ covariance * uncenter).sum(axis=-1)))

    errors = compute_uncentered_errors(estimate.covariance)
    least_squares_errors = compute_uncentered_errors(np.linalg.inv(gram))
    is_separated = inference.detect_separation(errors, least_squares_errors, estimate.newton_step)
    is_unconverged = np.abs(estimate.newton_step @ uncenter.T) > CONVERGENCE_TOLERANCE * errors
    if is_unconverged[~is_separated].any():
        return None

    result = _StandardErrors(
        standard_errors=np.full(estimates.shape, np.nan),
        is_separated=np.zeros(estimates.shape, bool),
        log_likelihood=estimate.log_likelihood,
    )
    result.standard_errors[:, term_indices] = np.where(is_separated, np.nan, errors / scale)
    result.is_separated[:, term_indices] = is_separated
    return result


def _summarize_likelihood(
    design: Design, log_likelihood: float, coefficient_count: int, notes: list[str]
) -> dict[str, float]:
    """Return the metrics `log_likelihood` and `aic`, and report them in a note."""
    deviance = -2 * log_likelihood
    aic = deviance + 2 * coefficient_count
    weighted_row_count = design.sample_weight[: design.training_row_count].sum()
    notes.append(
        f"On {weighted_row_count:,.0f} rows, with {coefficient_count:,} coefficients: "
        f"log-likelihood {log_likelihood:.4f}, deviance {deviance:.2f}, AIC {aic:.2f}."
    )
    return {"log_likelihood": log_likelihood, "aic": aic}


def _describe_interval_caveats(
    table: Table, terms: NamedTerms, is_separated: np.ndarray
) -> list[str]:
    notes = []
    separated_names = terms.names[is_separated.any(axis=0)]
    if len(separated_names):
        notes.append(
            f"No confidence interval for {format_list(separated_names)}: separation makes the "
            "maximum-likelihood estimate infinite."
        )
    if table.dependence:
        notes.append("The confidence intervals assume independent rows, but some are linked.")
    if _has_frequency_weights(table):
        notes.append(
            "The weights are treated as frequency weights (counts of rows). If they are survey or "
            "importance weights, the standard errors, intervals and p-values can be far too small."
        )
    return notes
