"""The promotion rules: whether a candidate replaces the champion. docs/models.md lists them.

Each `_check_*` and `_compare_on_*` function is one rule. It returns None if it does not apply.
"""

from dataclasses import dataclass

import numpy as np

from logitlab.data.split import is_grouped, select_dependence
from logitlab.errors import UserError, format_list
from logitlab.metrics import (
    METRIC_TOLERANCE,
    Z_THRESHOLD,
    compute_mean_and_standard_error,
    compute_z_score,
    to_signed_metric,
)
from logitlab.monitoring.drift import detect_breaking_changes
from logitlab.promotion.comparison import MIN_COMPARISON_ROW_COUNT, Candidate, ChampionComparison
from logitlab.promotion.constraints import find_monotonic_violations
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns

# A candidate with a smaller fraction of the champion's distinct rows must be significantly better.
MIN_TRAINING_ROW_RATIO = 2 / 3
# The labels are suspect if both models keep at most this fraction of the champion's recorded
# relative improvement over the baseline, with a loss that is higher by this many standard errors.
MIN_RETAINED_IMPROVEMENT = 0.7
DEGRADATION_Z_THRESHOLD = 3
MAX_REPORTED_CAUSE_COUNT = 3  # keeps the reason short when many columns have changed


@dataclass(frozen=True)
class PromotionDecision:
    should_promote: bool
    reason: str


@dataclass(frozen=True)
class RegisteredVersion:
    """Version `number` of the registered model `name`, and the outcome of its promotion.

    Attributes:
        champion_version: The version that has the champion alias now.
        previous_champion_version: The version that had it before.
        reason: The explanation of the promotion decision, which may be empty.
    """

    name: str
    number: int
    champion_version: int | None
    previous_champion_version: int | None
    reason: str


def decide_promotion(
    candidate: Candidate, champion: Model, evaluated_champion: Model
) -> PromotionDecision:
    """Return the decision of the first rule that applies.

    `evaluated_champion` is the champion's fit that excluded its test rows.
    """
    comparison = ChampionComparison(candidate, champion, evaluated_champion)
    try:
        decision = (
            _check_target(comparison)
            or _check_validation(comparison)
            or _check_suspected_leaks(comparison)
            or _check_dependence(comparison)
            or _check_baseline(comparison)
            or _check_constraints(comparison)
            or _check_removed_features(comparison)
            or _check_data_drift(comparison)
            or _compare_on_same_data(comparison)
            or _compare_on_unseen_rows(comparison)
        )
    except UserError as error:
        return _reject(f"The champion cannot read this table. {error}")
    if not decision.should_promote and comparison.unused_columns:
        return _reject(
            f"{decision.reason} The champion uses columns that the new version left out: "
            f"{format_list(comparison.unused_columns)}."
        )
    return decision


def _promote(reason: str) -> PromotionDecision:
    return PromotionDecision(True, reason)


def _reject(reason: str) -> PromotionDecision:
    return PromotionDecision(False, reason)


def _check_target(comparison: ChampionComparison) -> PromotionDecision | None:
    """Reject if the champion's target is another column of the table."""
    table = comparison.table
    champion_target = comparison.champion.target
    if find_columns([champion_target], [table.target]) or champion_target not in table.frame:
        return None
    return _reject(f"The champion predicts another column, {champion_target!r}.")


def _check_validation(comparison: ChampionComparison) -> PromotionDecision | None:
    """Prefer the model with valid held-out metrics, if only one has them."""
    is_candidate_validated = _is_validated(comparison.candidate.metrics)
    if not _is_validated(comparison.champion_metadata.metrics):
        return _promote("The old champion was not validated.") if is_candidate_validated else None
    if not is_candidate_validated:
        return _reject("The new version was not validated.")
    if _is_champion_validated_on_duplicates(comparison):
        return _promote("The old champion was validated on duplicates of its training rows.")
    return None


def _is_validated(metrics: dict[str, float]) -> bool:
    return "val_loss" in metrics or "test_loss" in metrics


def _is_champion_validated_on_duplicates(comparison: ChampionComparison) -> bool:
    """Return whether the champion is of format 1, whose split by row could separate duplicates.

    Only the champion's own training table can show that it had any.
    """
    metadata = comparison.champion_metadata
    if not metadata.is_format_1 or not len(comparison.table.duplicates.original_indices):
        return False
    if metadata.split_recipe["unit"] or "time" in metadata.split_recipe:
        return False
    return comparison.is_champion_training_table


def _check_suspected_leaks(comparison: ChampionComparison) -> PromotionDecision | None:
    """Reject if the candidate uses a suspected leak that the champion does not use."""
    model = comparison.candidate.model
    candidate_columns = {
        effect.feature.name for effect in model.effects if effect.coefficients.any()
    }
    for grid in model.grids:
        candidate_columns.update(grid.columns)
    champion_columns = {feature.name for feature in comparison.champion.features}
    champion_columns.update(comparison.resolved_columns.values())
    new_columns = candidate_columns - champion_columns
    new_leaks = [name for name in comparison.candidate.suspected_leaks if name in new_columns]
    if not new_leaks:
        return None
    return _reject(
        "The new version relies on a suspected leak that the champion does not use: "
        f"{format_list(new_leaks)}."
    )


def _check_dependence(comparison: ChampionComparison) -> PromotionDecision | None:
    """Promote if the champion's split ignored dependent rows, and too few groups are unseen.

    Its metrics are optimistic on every entity that it was trained on, so no fair comparison
    exists, and the candidate need only beat the baseline.
    """
    metadata = comparison.champion_metadata
    recipe = metadata.split_recipe
    dependence = select_dependence(comparison.table)
    held_out = comparison.candidate.baseline_comparison
    if not dependence or is_grouped(recipe) or "time" in recipe or not held_out:
        return None
    # The champion had repeated entities if it had more rows than this table has entities, and its
    # file was no larger than this one.
    champion_file_row_count = sum(metadata.class_sizes or [metadata.row_count])
    had_repeated_entities = (
        dependence.group_count < metadata.row_count
        and champion_file_row_count <= comparison.table.row_multiplicities.sum()
    )
    if not (had_repeated_entities or comparison.is_champion_training_table):
        return None
    if len(comparison.unseen_group_row_indices) >= MIN_COMPARISON_ROW_COUNT:
        return None
    if held_out.loss >= held_out.baseline_loss:
        return None
    reason = "The old champion was validated on rows that depend on its training rows."
    return _check_data_drift(comparison) or _promote(reason)


def _check_baseline(comparison: ChampionComparison) -> PromotionDecision | None:
    """Reject if only the champion is significantly better than the baseline."""
    candidate = comparison.candidate.baseline_comparison
    champion = comparison.champion_baseline_comparison
    if not candidate or not champion:
        return None
    if candidate.improvement_z_score <= Z_THRESHOLD < champion.improvement_z_score:
        hint = "" if comparison.has_same_data_and_split else " Check the labels."
        return _reject(
            f"The new version is no better than the baseline, and the champion was.{hint}"
        )
    return None


def _check_constraints(comparison: ChampionComparison) -> PromotionDecision | None:
    """Promote if the champion violates the candidate's monotonic constraints.

    A constraint is a requirement, so the candidate need only beat the baseline significantly.
    """
    directions = comparison.candidate.monotonic_directions
    if not directions or comparison.removed_classes or comparison.has_added_classes:
        return None
    champion_class_index = comparison.class_indices.tolist().index(comparison.table.positive_index)
    violations = find_monotonic_violations(comparison.champion, directions, champion_class_index)
    if not violations:
        return None
    held_out = comparison.candidate.baseline_comparison
    if not held_out or held_out.improvement_z_score <= Z_THRESHOLD:
        return None
    reason = f"The old champion is not monotonic in {format_list(violations)}, as is now required."
    return _check_data_drift(comparison) or _promote(reason)


def _check_removed_features(comparison: ChampionComparison) -> PromotionDecision | None:
    """Compare losses with the champion's removed columns and classes taken out.

    The candidate matches the current table, so it wins unless it is worse by a standard error.
    """
    candidate = comparison.candidate
    if not (comparison.removed_columns or comparison.removed_classes):
        return None
    if comparison.has_replaced_classes or candidate.partition == "training":
        return None

    row_indices = comparison.comparison_indices
    if len(row_indices) >= min(MIN_COMPARISON_ROW_COUNT, len(candidate.row_indices)):
        candidate_predictions = candidate.predict_rows(row_indices)
        champion_penalty = 0.0
    else:
        # The champion may have been trained on these rows, so it is charged for its overfitting.
        row_indices = candidate.row_indices
        candidate_predictions = candidate.predictions
        champion_penalty = _compute_generalization_gap(comparison.champion_metadata.metrics)
    champion_predictions = comparison.predict_with_champion(row_indices)
    improvement, standard_error = compute_mean_and_standard_error(
        champion_predictions.row_losses + champion_penalty - candidate_predictions.row_losses,
        candidate_predictions.sample_weight,
        comparison.split.get_group_ids(row_indices),
    )
    should_promote = improvement > -standard_error

    candidate_loss = candidate_predictions.compute_metrics(["loss"])["loss"]
    champion_loss = champion_predictions.compute_metrics(["loss"])["loss"]
    class_names = [f"the class {label}" for label in comparison.removed_classes]
    removed_names = format_list([*comparison.removed_columns, *class_names])
    reason = (
        f"On {len(row_indices):,} {candidate.partition} rows, loss is {candidate_loss:.6g} for the "
        f"new version against {champion_loss:.6g} for the champion without {removed_names}"
    )
    if should_promote and candidate_loss > champion_loss:
        reason += ", which is not significantly lower"
    return PromotionDecision(should_promote, f"{reason}.")


def _compute_generalization_gap(metrics: dict[str, float]) -> float:
    """Return the held-out loss minus the training loss, or 0 if that is negative."""
    held_out_loss = metrics["val_loss" if "val_loss" in metrics else "test_loss"]
    return max(0.0, held_out_loss - metrics["loss"])


def _check_data_drift(comparison: ChampionComparison) -> PromotionDecision | None:
    """Reject if the table's classes, column scales, codings or labels look corrupted."""
    if comparison.has_same_data_and_split:
        return None
    champion = comparison.champion
    causes = []
    if comparison.has_replaced_classes:
        causes.append(f"The champion predicts other classes: {format_list(champion.classes)}.")
    causes.extend(detect_breaking_changes(champion, comparison.champion_table.frame))
    causes = causes or _detect_loss_degradation(comparison)
    if not causes:
        return None
    return _reject(f"The table looks broken. {' '.join(causes[:MAX_REPORTED_CAUSE_COUNT])}")


def _detect_loss_degradation(comparison: ChampionComparison) -> list[str]:
    """Return a message if both models do far worse on the table than the champion's record.

    The champion may have been trained on some of these rows, which can only lower its loss.
    """
    recorded = comparison.champion_baseline_comparison
    held_out = comparison.candidate.baseline_comparison
    if not recorded or not held_out:
        return []
    if recorded.improvement_z_score <= Z_THRESHOLD or comparison.has_added_classes:
        return []
    champion_loss, champion_baseline_loss = comparison.champion_sample_losses
    row_loss_std = np.std(comparison.candidate.predictions.row_losses)
    inverse_row_count = 1 / recorded.row_count + 1 / held_out.row_count
    max_loss = recorded.loss + DEGRADATION_Z_THRESHOLD * row_loss_std * np.sqrt(inverse_row_count)
    min_improvement = MIN_RETAINED_IMPROVEMENT * (1 - recorded.loss / recorded.baseline_loss)
    for loss, baseline_loss in (
        (champion_loss, champion_baseline_loss),
        (held_out.loss, held_out.baseline_loss),
    ):
        if loss < max_loss or 1 - loss / baseline_loss > min_improvement:
            return []
    return [
        f"Both models do far worse on it (loss {held_out.loss:.3g} and {champion_loss:.3g}) than "
        f"the champion's recorded loss of {recorded.loss:.3g}. Check the labels."
    ]


def _compare_on_same_data(comparison: ChampionComparison) -> PromotionDecision | None:
    """Compare the recorded held-out metrics, if the data and the split are unchanged."""
    if not comparison.has_same_data_and_split:
        return None
    candidate_metrics = comparison.candidate.metrics
    champion_metrics = comparison.champion_metadata.metrics
    name = comparison.metric_name
    for metric in (f"val_{name}", "val_loss", f"test_{name}", "test_loss"):
        if metric in candidate_metrics and metric in champion_metrics:
            return _compare_metric(
                comparison, metric, candidate_metrics, champion_metrics, "the same data and split"
            )
    if comparison.has_different_decision_rule and comparison.has_same_probabilities():
        return _promote(
            "It has the champion's probabilities, and another threshold or positive class."
        )
    return _reject("Neither was validated, and training metrics are not compared.")


def _compare_on_unseen_rows(comparison: ChampionComparison) -> PromotionDecision:
    """Compare the models on the test rows that neither was trained on."""
    row_indices = comparison.comparison_indices
    row_count = len(row_indices)
    has_groups = comparison.split.group_ids is not None
    hint = "" if has_groups else " If old rows were edited, set dataset.id."
    if row_count < MIN_COMPARISON_ROW_COUNT:
        return _reject(
            f"The data or the split changed, and only {row_count} test rows are new to both; "
            f"a fair comparison needs {MIN_COMPARISON_ROW_COUNT}.{hint}"
        )
    candidate_predictions = comparison.candidate.predict_rows(row_indices)
    champion_predictions = comparison.predict_with_champion(row_indices)
    candidate_metrics = candidate_predictions.compute_metrics()
    champion_metrics = champion_predictions.compute_metrics()
    metric = comparison.metric_name if comparison.metric_name in candidate_metrics else "loss"
    data_description = f"{row_count:,} test rows new to both"
    decision = _compare_metric(
        comparison, metric, candidate_metrics, champion_metrics, data_description
    )
    if not decision.should_promote:
        return _reject(decision.reason + hint)

    improvement_z_score = compute_z_score(
        champion_predictions.row_losses - candidate_predictions.row_losses,
        candidate_predictions.sample_weight,
        comparison.split.get_group_ids(row_indices),
    )
    candidate_row_count = comparison.candidate.training_row_count
    champion_row_count = comparison.champion_metadata.row_count
    has_far_fewer_rows = candidate_row_count < MIN_TRAINING_ROW_RATIO * champion_row_count
    if has_far_fewer_rows and improvement_z_score <= Z_THRESHOLD:
        return _reject(
            f"{decision.reason} That improvement is not significant, and it was trained on "
            f"{candidate_row_count:,} distinct rows against {champion_row_count:,}."
        )
    return decision


def _compare_metric(
    comparison: ChampionComparison,
    metric: str,
    candidate_metrics: dict[str, float],
    champion_metrics: dict[str, float],
    data_description: str,
) -> PromotionDecision:
    """Promote if the candidate's `metric` is better, or tied with a different decision rule."""
    candidate_value = candidate_metrics[metric]
    champion_value = champion_metrics[metric]
    metric_name = metric.removeprefix("val_").removeprefix("test_")
    improvement = to_signed_metric(metric_name, candidate_value - champion_value)
    reason = (
        f"On {data_description}, {metric} is {candidate_value:.6g} for the new version against "
        f"{champion_value:.6g}."
    )
    if abs(improvement) <= METRIC_TOLERANCE and comparison.has_different_decision_rule:
        return _promote(f"{reason} It has another threshold or positive class.")
    return PromotionDecision(improvement > METRIC_TOLERANCE, reason)
