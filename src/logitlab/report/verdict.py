"""Describe a model's performance, a comparison of two models, and a feature's effect in sentences.

"Clearly" means that the 95% confidence interval (CI) excludes the value under comparison.
"""

from collections.abc import Mapping

from logitlab.analysis.assessment import Assessment
from logitlab.analysis.confidence_intervals import Estimate
from logitlab.explain.shape_functions import OddsContrast, ShapeFunction
from logitlab.report.formatting import format_percent, truncate_distinct_labels, truncate_text
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import DATE
from logitlab.runtime.model import Model

# The minimum ROC AUC for each grade of discrimination.
AUC_GRADES = ((0.9, "very good"), (0.8, "good"), (0.7, "fair"), (0, "weak"))
CHANCE_AUC = 0.5
MAX_MAJORITY_PRIOR = 0.8  # with a larger majority class, accuracy is uninformative

# Below this recall, the verdict suggests a threshold that flags about the top decile, provided
# that it exceeds this recall and flags under `MAX_SUGGESTED_FLAGGED_FRACTION` of the rows.
LOW_RECALL_THRESHOLD = 0.25
SUGGESTED_FLAGGED_FRACTION = 0.1
MAX_SUGGESTED_FLAGGED_FRACTION = 0.5

# Smaller deviations from 1 are not reported as miscalibration, even if they are significant.
OBSERVED_TO_EXPECTED_TOLERANCE = 0.05
CALIBRATION_SLOPE_TOLERANCE = 0.1
EQUAL_LOSS_TOLERANCE = 1e-9  # a smaller loss difference between two models is rounding error

MAX_DISPLAYED_ODDS_RATIO = 1000
MAX_VALUE_WIDTH = 60  # characters
MAX_FEATURE_NAME_WIDTH = 40  # characters
MIN_STANDALONE_LEVEL_LENGTH = 4  # a shorter level name is prefixed with its feature's name


def describe_performance(assessment: Assessment, row_description: str) -> list[str]:
    """Return the paragraphs of the verdict on a model, starting with the headline.

    `row_description` names the assessed rows, as in "test rows".
    """
    rows_phrase = f"the {assessment.row_count:,} {row_description}"
    auc = assessment.metrics.get("roc_auc")
    if not auc:
        only_class = assessment.classes[assessment.class_priors.argmax()]
        paragraphs = [
            _describe_accuracy(assessment, rows_phrase),
            f"All of them are {only_class}, so ROC AUC is undefined.",
        ]
    elif assessment.positive_class is not None:
        paragraphs = _describe_binary_performance(assessment, auc, rows_phrase)
    elif _is_accuracy_informative(assessment, auc):
        paragraphs = [
            _describe_accuracy(assessment, rows_phrase),
            _describe_majority_baseline(assessment),
        ]
    else:
        paragraphs = [
            _describe_discrimination(assessment, auc, rows_phrase),
            _describe_balanced_accuracy(assessment),
        ]
    return [*paragraphs, f"{_describe_log_loss(assessment)} {_describe_calibration(assessment)}"]


def _describe_binary_performance(
    assessment: Assessment, auc: Estimate, rows_phrase: str
) -> list[str]:
    paragraphs = [
        _describe_discrimination(assessment, auc, rows_phrase),
        _describe_operating_point(assessment) + _describe_alternative_threshold(assessment),
    ]
    if assessment.miss_cost:
        paragraphs.append(_describe_cost(assessment, assessment.miss_cost))
    if _is_accuracy_informative(assessment, auc):
        accuracy_sentence = _describe_accuracy(assessment, "these rows")
        paragraphs.append(f"{accuracy_sentence} {_describe_majority_baseline(assessment)}")
    return paragraphs


def _is_accuracy_informative(assessment: Assessment, auc: Estimate) -> bool:
    """Return whether the verdict should quote accuracy.

    It should not for imbalanced classes, for a custom threshold, or if ROC AUC clearly exceeds
    chance while accuracy does not clearly exceed its baseline.
    """
    return bool(
        assessment.class_priors.max() <= MAX_MAJORITY_PRIOR
        and assessment.predictions.threshold == 0.5
        and (assessment.accuracy_improvement.low > 0 or auc.low <= CHANCE_AUC)
    )


def _describe_accuracy(assessment: Assessment, rows_phrase: str) -> str:
    value, low, high = assessment.metrics["accuracy"]
    return f"Accuracy is {value:.1%} on {rows_phrase} (95% CI {low:.1%} to {high:.1%})."


def _describe_majority_baseline(assessment: Assessment) -> str:
    improvement = assessment.accuracy_improvement
    if improvement.low > 0:
        comparison = "clearly better"
    elif improvement.value > 0:
        comparison = "not clearly better"
    else:
        comparison = "no better"
    majority_class = assessment.classes[assessment.class_priors.argmax()]
    return (
        f"That is {comparison} than the majority-class baseline of "
        f"{assessment.class_priors.max():.1%} (always predicting {majority_class})."
    )


def _describe_balanced_accuracy(assessment: Assessment) -> str:
    value = format_percent(assessment.metrics["balanced_accuracy"].value)
    chance_value = format_percent(1 / (assessment.class_priors > 0).sum())
    return f"Balanced accuracy (mean recall) is {value}, against {chance_value} by chance."


def _describe_discrimination(assessment: Assessment, auc: Estimate, rows_phrase: str) -> str:
    if auc.high < CHANCE_AUC:
        grade = "worse than chance"
    elif auc.low <= CHANCE_AUC:
        grade = "not clearly better than chance"
    else:
        grade = next(name for min_auc, name in AUC_GRADES if auc.value >= min_auc)
    positive_class = assessment.positive_class
    metric_title = "mean ROC AUC" if positive_class is None else f"ROC AUC for {positive_class}"
    return (
        f"Discrimination on {rows_phrase} is {grade}: the {metric_title} is {auc.value:.3f} "
        f"(95% CI {auc.low:.3f} to {auc.high:.3f}; chance is {CHANCE_AUC})."
    )


def _get_base_rate(assessment: Assessment) -> float:
    return float(assessment.class_priors[assessment.predictions.positive_index])


def _describe_operating_point(assessment: Assessment) -> str:
    point = assessment.model_operating_point
    label = assessment.positive_class
    opening = f"At the decision threshold of {assessment.predictions.threshold:.3g}, the model"
    if point is None:
        return f"{opening} flags no rows as {label}."
    return (
        f"{opening} flags {format_percent(point.flagged_fraction)} of the rows as {label}, with "
        f"recall {format_percent(point.recall)} and precision {format_percent(point.precision)} "
        f"(base rate {format_percent(_get_base_rate(assessment))})."
    )


def _describe_alternative_threshold(assessment: Assessment) -> str:
    """Return a sentence to append that suggests a threshold, if the model's has low recall."""
    model_point = assessment.model_operating_point
    model_recall = model_point.recall if model_point else 0
    point = min(
        assessment.operating_points,
        key=lambda point: abs(point.flagged_fraction - SUGGESTED_FLAGGED_FRACTION),
    )
    improves_recall = model_recall < LOW_RECALL_THRESHOLD < point.recall
    if not (improves_recall and point.flagged_fraction < MAX_SUGGESTED_FLAGGED_FRACTION):
        return ""
    return (
        f" A threshold of {point.threshold:.3g} would flag "
        f"{format_percent(point.flagged_fraction)}, with recall {format_percent(point.recall)}."
    )


def _describe_cost(assessment: Assessment, miss_cost: float) -> str:
    base_rate = _get_base_rate(assessment)
    point = assessment.model_operating_point
    cost_per_row = assessment.compute_expected_cost(point) if point else miss_cost * base_rate
    return (
        f"With a false negative costing {miss_cost:g} and a false positive 1, the cost is "
        f"{100 * cost_per_row:.3g} per 100 rows. Flagging all rows costs "
        f"{100 * (1 - base_rate):.3g}, and flagging none {100 * miss_cost * base_rate:.3g}."
    )


def _describe_log_loss(assessment: Assessment) -> str:
    value, low, high = assessment.metrics["loss"]
    return (
        f"Log loss is {value:.3f} (95% CI {low:.3f} to {high:.3f}), against "
        f"{assessment.baseline_loss:.3f} for the class-prior baseline; lower is better."
    )


def _describe_calibration(assessment: Assessment) -> str:
    """Compare the mean probability with the observed rate, and report a miscalibrated slope."""
    metrics = assessment.metrics
    if assessment.positive_class is None:
        event = "probability of the predicted class"
    else:
        event = f"predicted probability of {assessment.positive_class}"
    description = (
        f"The mean {event} is {metrics['expected'].value:.1%}, and the observed rate is "
        f"{metrics['observed'].value:.1%}"
    )
    ratio = metrics.get("observed_to_expected")
    if ratio and _is_miscalibrated(ratio, OBSERVED_TO_EXPECTED_TOLERANCE):
        description += f": the probabilities are too {'low' if ratio.low > 1 else 'high'}"
    description += "."
    slope = metrics.get("calibration_slope")
    if slope and _is_miscalibrated(slope, CALIBRATION_SLOPE_TOLERANCE):
        diagnosis = "underconfident" if slope.low > 1 else "overconfident"
        description += (
            f" The model is {diagnosis}: its calibration slope is {slope.value:.2f} (ideal is 1)."
        )
    return description


def _is_miscalibrated(estimate: Estimate, tolerance: float) -> bool:
    """Return whether `estimate` is further than `tolerance` from 1, and its CI excludes 1."""
    if abs(estimate.value - 1) <= tolerance:
        return False
    return estimate.low > 1 or estimate.high < 1


def describe_comparison(
    first_name: str, second_name: str, differences: Mapping[str, Estimate]
) -> list[str]:
    """Say which model is better. `differences` are the second's metrics minus the first's."""
    loss = differences["loss"]
    if max(map(abs, loss)) < EQUAL_LOSS_TOLERANCE:
        return [f"{first_name} and {second_name} give these rows the same probabilities."]

    if loss.high < 0 or loss.low > 0:
        better_name = second_name if loss.high < 0 else first_name
        worse_name = first_name if loss.high < 0 else second_name
        low, high = sorted([abs(loss.low), abs(loss.high)])
        headline = f"{better_name} is clearly better than {worse_name}."
        detail = (
            f"Its log loss is lower by {abs(loss.value):.3g} (95% CI {low:.3g} to {high:.3g}), "
            "on the same rows."
        )
    else:
        better_name = None
        headline = "Neither model is clearly better."
        detail = (
            f"The log loss of {second_name} minus that of {first_name} is {loss.value:+.3g}, and "
            f"its 95% CI, {loss.low:+.3g} to {loss.high:+.3g}, includes zero."
        )

    auc = differences.get("roc_auc")
    if auc and (auc.low > 0 or auc.high < 0):
        higher_auc_name = second_name if auc.low > 0 else first_name
        if higher_auc_name == better_name:
            detail += f" Its ROC AUC is also higher, by {abs(auc.value):.3g}."
        else:
            detail += f" But the ROC AUC of {higher_auc_name} is higher by {abs(auc.value):.3g}."
    elif auc and better_name:
        detail += " Neither has a clearly higher ROC AUC."
    return [headline, detail]


def describe_effect(model: Model, shape: ShapeFunction) -> str:
    """State a feature's odds ratio, as in "Month-to-month has 3.8 times the odds of Two year."

    Return "" if `shape` has no contrast.
    """
    contrast = shape.contrast
    if not contrast:
        return ""
    class_names = list(map(str, model.classes))
    ratio = _format_odds_ratio(contrast.odds_ratio)
    class_phrase = _describe_contrast_classes(contrast, class_names)
    values = truncate_distinct_labels(
        [contrast.higher_odds_value, contrast.lower_odds_value], MAX_VALUE_WIDTH
    )
    if shape.feature.is_continuous:
        higher, lower = (_describe_continuous_value(shape.feature, value) for value in values)
        odds = f"the odds of {class_phrase}" if class_phrase else "the odds"
        return f"{higher[0].upper()}{higher[1:]}, {odds} are {ratio} times those {lower}."

    if any(_is_ambiguous_level(value, class_names) for value in values):
        feature_name = truncate_text(shape.feature.name, MAX_FEATURE_NAME_WIDTH)
        values = [f"{feature_name}={value}" for value in values]
    higher, lower = values
    opening = f"For {class_phrase}, " if class_phrase else ""
    return f"{opening}{higher} has {ratio} times the odds of {lower}."


def _format_odds_ratio(ratio: float) -> str:
    if ratio > MAX_DISPLAYED_ODDS_RATIO:
        return f"over {MAX_DISPLAYED_ODDS_RATIO:,}"
    if ratio < 1.2:
        return f"{ratio:.2f}"
    return f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}"


def _describe_contrast_classes(contrast: OddsContrast, class_names: list[str]) -> str:
    """Name the classes whose odds `contrast` compares, or return "" for a binary model."""
    if len(class_names) <= 2:
        return ""
    reference_index = contrast.reference_class_index
    reference_name = "the rest" if reference_index is None else class_names[reference_index]
    return f"{class_names[contrast.class_index]} versus {reference_name}"


def _describe_continuous_value(feature: Feature, value: str) -> str:
    if value == "(missing)":
        return "where it is missing"
    return f"on {value}" if feature.kind is DATE else f"at {value}"


def _is_ambiguous_level(level: str, class_names: list[str]) -> bool:
    """Return whether `level` needs its feature's name to be understood."""
    return level in class_names or level.isdigit() or len(level) < MIN_STANDALONE_LEVEL_LENGTH
