"""Diagnostics of a table and a fit, each a message that gives the problem and its remedy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pandas as pd

from logitlab.analysis.joint_leakage import JointLeak
from logitlab.data.leakage import REASON_PERFECT_PREDICTOR, LeakageScreening
from logitlab.data.outliers import compute_outlier_profile
from logitlab.data.split import Split
from logitlab.data.table import Table
from logitlab.design.preprocessing import EncodingOptions
from logitlab.errors import format_list
from logitlab.metrics import Z_THRESHOLD
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC

COLLINEARITY_THRESHOLD = 0.95  # of the absolute Pearson correlation
MIN_COLLINEARITY_ROW_COUNT = 20  # fewer rows can be correlated by chance
# These two bound the cost. The columns with the highest univariate ROC AUC are examined.
MAX_COLLINEARITY_ROW_COUNT = 2000
MAX_COLLINEARITY_COLUMN_COUNT = 200

RARE_CLASS_THRESHOLD = 20  # rows; the metrics of a smaller class are mostly noise

# Cross-validation is unstable if the standard deviation over the folds exceeds the first. For the
# loss, which is unbounded, it must also exceed the second as a fraction of the mean.
MAX_FOLD_STD = 0.05
MAX_RELATIVE_FOLD_LOSS_STD = 0.25

# These bound the length of a message.
MAX_EXAMPLE_COUNT = 3  # row numbers, suspected leaks or failed trials
MAX_LISTED_COLUMN_COUNT = 5  # columns with their row numbers, or collinear pairs
MAX_LISTED_NAME_COUNT = 20  # integer-coded categories
MAX_FAILURE_REASON_LENGTH = 300  # characters


class FindingKind(Enum):
    """The `key` is stored in a run's tags and must not change. The `title` is only displayed."""

    LEAK = "a_leak", "Target leakage"
    SUSPICIOUS_COLUMN = "a_suspiciously_strong_column", "Suspected target leakage"
    JOINT_LEAK = "suspiciously_strong_columns", "Suspected joint target leakage"
    INTEGER_CATEGORIES = "numbers_read_as_codes", "Integer-coded categories"
    DUPLICATE_ROWS = "copies_of_rows", "Duplicate rows"
    SENTINEL_VALUES = "sentinel_values", "Sentinel values"
    OUTLIERS = "wild_values", "Outliers"
    COLLINEARITY = "collinear_columns", "Collinear columns"
    RARE_CLASSES = "rare_classes", "Rare classes"
    FAILED_TRIALS = "failed_trials", "Failed trials"
    OPPOSED_CONSTRAINT = "monotonic_constraint_opposed", "Monotonic constraint opposed"
    NO_BETTER_THAN_BASELINE = "no_better_than_the_class_rates", "No improvement over the baseline"
    UNSTABLE_FOLDS = "unstable_folds", "Unstable cross-validation"
    DROPPED_TEXT = "text_left_out", "Dropped text columns"
    NO_CONVERGENCE = "no_convergence", "No convergence"
    NO_REFIT_CONVERGENCE = "no_convergence_in_the_refit", "No convergence in the refit"
    CLASS_WEIGHTS = "class_weights", "Class weights"
    FAILED_REFIT = "the_refit_failed", "The refit failed"
    NO_FORWARD_VALIDATION = "no_forward_validation", "No forward validation"

    def __init__(self, key: str, title: str) -> None:
        self.key = key
        self.title = title


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    message: str

    @property
    def title(self) -> str:
        return self.kind.title

    @property
    def is_failure(self) -> bool:
        """Whether the model is not the one that was requested, so that the Python API warns."""
        return self.kind in (FindingKind.FAILED_TRIALS, FindingKind.FAILED_REFIT)

    def __str__(self) -> str:
        return f"{self.title}. {self.message}"


CLASS_WEIGHTS_FINDING = Finding(
    FindingKind.CLASS_WEIGHTS,
    "They bias the predicted probabilities away from the true class rates. For calibrated "
    "probabilities with higher recall, unset model.class_weight and set model.threshold.",
)


def collect_table_findings(
    screening: LeakageScreening, split: Split, encoding: EncodingOptions
) -> list[Finding]:
    """Return the findings that need no fitted model."""
    table = screening.table
    return [
        *_report_dropped_leaks(table),
        *_report_suspected_leaks(screening),
        *_report_integer_categories(table),
        *_report_duplicate_rows(table, encoding),
        *_report_extreme_values(table, encoding),
        *_report_collinearity(screening, split),
        *_report_rare_classes(table),
    ]


def _report_dropped_leaks(table: Table) -> list[Finding]:
    names = [
        name
        for name, column in table.columns.items()
        if column.exclusion_reason == REASON_PERFECT_PREDICTOR
    ]
    if not names:
        return []
    message = (
        f"Dropped, because it alone predicts the target perfectly: {format_list(names)}. If it is "
        "known before the outcome, add it to dataset.keep."
    )
    return [Finding(FindingKind.LEAK, message)]


def _report_suspected_leaks(screening: LeakageScreening) -> list[Finding]:
    reasons = screening.suspected_leaks
    if not reasons:
        return []
    descriptions = [f"{name} {reason}" for name, reason in reasons.items()]
    has_interval = any(screening.table.get_feature(name).interval_columns for name in reasons)
    interval_hint = " (for an interval, one of its dates)" if has_interval else ""
    message = (
        f"{format_list(descriptions, MAX_EXAMPLE_COUNT)}. If it is only known after the outcome, "
        f"the metrics are optimistic: remove it with dataset.drop{interval_hint}."
    )
    return [Finding(FindingKind.SUSPICIOUS_COLUMN, message)]


def report_joint_leak(leak: JointLeak, leaked_class: object) -> Finding:
    """Describe `leak`. `leaked_class` is the name of the class at `leak.class_index`."""
    has_several_columns = len(leak.columns) > 1
    predicate = "together identify" if has_several_columns else "alone identifies"
    pronoun = "any of them" if has_several_columns else "it"
    message = (
        f"{format_list(leak.columns)} {predicate} the class {leaked_class} almost perfectly (ROC "
        f"AUC {leak.roc_auc:.3f}), and the other columns do not. If {pronoun} is only known after "
        "the outcome, the metrics are optimistic: remove it with dataset.drop."
    )
    return Finding(FindingKind.JOINT_LEAK, message)


def _report_integer_categories(table: Table) -> list[Finding]:
    names = [
        name
        for name, column in table.columns.items()
        if column.is_integer_category and not column.exclusion_reason
    ]
    if not names:
        return []
    message = (
        "Treated as categorical, which is clearly better than a spline in cross-validation: "
        f"{format_list(names, MAX_LISTED_NAME_COUNT)}. To keep one numeric, set its type in "
        "dataset.types; features.codes=false keeps them all numeric."
    )
    return [Finding(FindingKind.INTEGER_CATEGORIES, message)]


def _report_duplicate_rows(table: Table, encoding: EncodingOptions) -> list[Finding]:
    duplicates = table.duplicates
    duplicate_count = len(duplicates.row_numbers)
    if not duplicate_count:
        return []
    total_count = duplicate_count + len(table.labels)
    original_row_number = table.frame.index[duplicates.original_indices[0]]
    treatment = "This fit counts them all" if encoding.counts_duplicates else "Each row counts once"
    message = (
        f"{duplicate_count:,} of the {total_count:,} rows are duplicates (data row "
        f"{duplicates.row_numbers[0]} repeats row {original_row_number}). {treatment}, and a "
        "duplicate is never held out from its original. If they are separate cases, give each an "
        "id and set dataset.id."
    )
    return [Finding(FindingKind.DUPLICATE_ROWS, message)]


def _report_extreme_values(table: Table, encoding: EncodingOptions) -> list[Finding]:
    outlier_locations = []
    sentinel_locations = []
    for feature in table.features:
        if not feature.kind.has_trend:
            continue
        is_outlier, is_sentinel = _mask_extreme_values(feature, table.frame[feature.name], encoding)
        if is_outlier.any():
            outlier_locations.append(_format_location(feature, table.frame.index[is_outlier]))
        if is_sentinel.any():
            sentinel_locations.append(_format_location(feature, table.frame.index[is_sentinel]))
    return [
        *_report_outliers(outlier_locations, encoding),
        *_report_sentinel_values(sentinel_locations, encoding),
    ]


def _mask_extreme_values(
    feature: Feature, raw_values: pd.Series, encoding: EncodingOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return row masks of the outliers and of the sentinel values in one column."""
    values = encoding.apply_log_transform(feature).encode_numeric(raw_values).term_values[0]
    profile = compute_outlier_profile(values)
    is_outlier = profile.is_outlier(values)
    sentinel_values = profile.sentinel_candidates if feature.kind is NUMERIC else []
    is_sentinel = (values[:, None] == sentinel_values).any(axis=1)
    if is_outlier.sum() > len(values) / 2:  # only a sentinel value can fill most rows
        is_mode = values == np.median(values[is_outlier])
        return is_outlier & ~is_mode, is_sentinel | is_mode
    return is_outlier, is_sentinel


def _format_location(feature: Feature, row_numbers: pd.Index) -> str:
    """Give row numbers and no values, because findings are stored with the run."""
    noun = "data rows" if len(row_numbers) > 1 else "data row"
    return f"{feature.name} ({noun} {format_list(row_numbers, MAX_EXAMPLE_COUNT)})"


def _report_outliers(locations: list[str], encoding: EncodingOptions) -> list[Finding]:
    if not locations:
        return []
    listing = "; ".join(locations[:MAX_LISTED_COLUMN_COUNT])
    omitted_count = len(locations) - MAX_LISTED_COLUMN_COUNT
    if omitted_count > 0:
        listing += f"; and {omitted_count:,} more columns"
    if encoding.handles_outliers:
        treatment = (
            "One that many rows share is treated as a sentinel value, with its own effect. Any "
            "other is clipped."
        )
    else:
        treatment = (
            "Without regularization they are not clipped, and can dominate the fit. Correct them, "
            "or add them to dataset.missing."
        )
    message = f"Some values lie far from all others in {listing}. {treatment}"
    return [Finding(FindingKind.OUTLIERS, message)]


def _report_sentinel_values(locations: list[str], encoding: EncodingOptions) -> list[Finding]:
    if not locations:
        return []
    if encoding.handles_outliers:
        treatment = (
            "If enough entities share it, it gets its own effect, except under features.monotone."
        )
    else:
        treatment = (
            "Without regularization it is treated as an ordinary number. If it marks a missing "
            "value, add it to dataset.missing."
        )
    message = (
        "A repeated value lies apart from all others, like a missing-value marker, in "
        f"{format_list(locations, MAX_LISTED_COLUMN_COUNT)}. {treatment}"
    )
    return [Finding(FindingKind.SENTINEL_VALUES, message)]


def _report_collinearity(screening: LeakageScreening, split: Split) -> list[Finding]:
    stride = 1 + len(split.non_test_indices) // MAX_COLLINEARITY_ROW_COUNT
    row_indices = split.non_test_indices[::stride]
    features = [feature for feature in screening.table.features if feature.kind is NUMERIC]
    features.sort(key=lambda feature: -screening.univariate_aucs[feature.name])
    features = features[:MAX_COLLINEARITY_COLUMN_COUNT]
    if len(features) < 2 or len(row_indices) < MIN_COLLINEARITY_ROW_COUNT:
        return []

    correlations = _compute_correlations(features, screening.table.frame, row_indices)
    is_collinear = np.triu(np.abs(correlations) > COLLINEARITY_THRESHOLD, 1)
    pairs = []
    for first, second in np.argwhere(is_collinear):
        suffix = " (negatively)" if correlations[first, second] < 0 else ""
        pairs.append(f"{features[first].name} and {features[second].name}{suffix}")
    if not pairs:
        return []
    message = (
        f"These are correlated beyond ±{COLLINEARITY_THRESHOLD}: "
        f"{format_list(pairs, MAX_LISTED_COLUMN_COUNT)}. Predictions are unaffected, but the "
        "individual coefficients are unreliable. Remove one of each pair with dataset.drop."
    )
    return [Finding(FindingKind.COLLINEARITY, message)]


def _compute_correlations(
    features: list[Feature], frame: pd.DataFrame, row_indices: np.ndarray
) -> np.ndarray:
    """Return the Pearson correlations, with outliers and missing values imputed by the mean."""
    values = np.array(
        [
            feature.encode_numeric(frame[feature.name].iloc[row_indices]).term_values[0]
            for feature in features
        ]
    )
    with np.errstate(all="ignore"):
        for column_values in values:
            is_outlier = compute_outlier_profile(column_values).is_outlier(column_values)
            column_values[is_outlier] = np.nan
        means = np.nansum(values, axis=1) / np.isfinite(values).sum(axis=1)
        return np.corrcoef(np.nan_to_num(values - means[:, None]))


def _report_rare_classes(table: Table) -> list[Finding]:
    class_sizes = np.bincount(table.labels, np.maximum(table.sample_weight, 1)).astype(int)
    rare_classes = [
        f"{name} ({size})"
        for name, size in zip(table.classes, class_sizes, strict=True)
        if size < RARE_CLASS_THRESHOLD
    ]
    if not rare_classes:
        return []
    message = (
        f"These have fewer than {RARE_CLASS_THRESHOLD} rows, so their metrics are mostly noise: "
        f"{format_list(rare_classes)}. Collect more rows, or merge them into a broader class."
    )
    return [Finding(FindingKind.RARE_CLASSES, message)]


def report_failed_trials(failures: Mapping[str, str], trial_count: int) -> list[Finding]:
    """Report `failures`, which maps the name of each failed trial to its reason."""
    if not failures:
        return []
    examples = [
        f"{name}: {reason[:MAX_FAILURE_REASON_LENGTH].rstrip('.')}."
        for name, reason in list(failures.items())[:MAX_EXAMPLE_COUNT]
    ]
    message = (
        f"{len(failures):,} of the {trial_count:,} trials failed, so the model is the best of the "
        f"others. {' '.join(examples)}"
    )
    return [Finding(FindingKind.FAILED_TRIALS, message)]


def report_opposed_constraints(
    directions: Mapping[str, str], positive_class: object
) -> list[Finding]:
    """Report `directions`, the entries of features.monotone that the data oppose."""
    if not directions:
        return []
    constraints = format_list(f"{name}: {direction}" for name, direction in directions.items())
    message = (
        f"In the data, the probability of the positive class, {positive_class}, moves against "
        f"features.monotone ({constraints}), so the constraint flattens the effect. Reverse the "
        "direction, or set dataset.positive to the other class."
    )
    return [Finding(FindingKind.OPPOSED_CONSTRAINT, message)]


def report_no_improvement(
    loss: float, baseline_loss: float, improvement_z_score: float
) -> list[Finding]:
    """Report a model whose `loss` on all held-out rows is not significantly below the baseline."""
    is_within_noise = improvement_z_score <= Z_THRESHOLD
    if not is_within_noise:
        return []
    message = (
        f"The held-out log loss is {loss:.3f}, which is not significantly lower than "
        f"{baseline_loss:.3f} for predicting the class priors. Do not rely on this model. Check "
        "the labels, or add more rows or better features."
    )
    return [Finding(FindingKind.NO_BETTER_THAN_BASELINE, message)]


def report_unstable_folds(fold_values: Sequence[float], metric_name: str) -> list[Finding]:
    """Report a large spread in `fold_values`, the selection metric of each fold."""
    if len(fold_values) < 2:
        return []
    max_std = MAX_FOLD_STD
    if metric_name == "loss":
        max_std = max(max_std, MAX_RELATIVE_FOLD_LOSS_STD * float(np.mean(fold_values)))
    if np.std(fold_values) <= max_std:
        return []
    message = (
        f"The {metric_name} ranges from {min(fold_values):.3g} to {max(fold_values):.3g} across "
        "the folds, so small differences between trials are noise. Add more rows, or use "
        "select.rule=one_se."
    )
    return [Finding(FindingKind.UNSTABLE_FOLDS, message)]


def report_unused_text_columns(names: Sequence[str]) -> list[Finding]:
    if not names:
        return []
    message = (
        "In cross-validation, the tokens of these add too little to the other columns: "
        f"{format_list(names)}. The model does not use them. To keep one, set it to text in "
        "dataset.types."
    )
    return [Finding(FindingKind.DROPPED_TEXT, message)]


def report_nonconvergence(notes: Sequence[str], is_refit: bool = False) -> list[Finding]:
    """Wrap each of the solver's `notes` in a finding."""
    kind = FindingKind.NO_REFIT_CONVERGENCE if is_refit else FindingKind.NO_CONVERGENCE
    return [Finding(kind, note) for note in notes]
