"""Format the best model's coefficients for the report and the terminal."""

from collections.abc import Iterable

import numpy as np

from logitlab.coefficients.table import SEPARATION_NOTE, CoefficientSummary
from logitlab.explain.importance import FeatureImportance
from logitlab.report.formatting import format_number
from logitlab.report.tables import TextTable

MAX_TERMS_PER_EFFECT = 30  # so that one large category cannot fill the table
MIN_DISPLAYED_P_VALUE = 1e-4  # a smaller p-value is shown as "<0.0001"
INTERVAL_DIGIT_COUNTS = range(3, 9)  # the significant digits that an interval may have


def _format_interval(low: float, high: float) -> str:
    """Format an interval with enough digits to distinguish its bounds, or "" if it is NaN.

    The interval of an odds ratio near 1 needs more than the default digits.
    """
    if np.isnan(low):
        return ""
    digit_count = INTERVAL_DIGIT_COUNTS[0]
    for candidate in INTERVAL_DIGIT_COUNTS:
        if format_number(low, candidate - 1) != format_number(high, candidate - 1):
            digit_count = candidate
            break
    return f"{format_number(low, digit_count)} to {format_number(high, digit_count)}"


def _format_intervals(lows: Iterable[float], highs: Iterable[float]) -> list[str]:
    return list(map(_format_interval, lows, highs, strict=True))


def _format_p_value(p_value: float) -> str:
    if p_value < MIN_DISPLAYED_P_VALUE:
        return f"<{MIN_DISPLAYED_P_VALUE:g}"
    return format_number(p_value, 2)


def build_coefficient_table(
    coefficients: CoefficientSummary, importance: FeatureImportance, max_row_count: int
) -> TextTable:
    """Tabulate the coefficients of the most frequent classes, in order of feature importance.

    Effects with zero importance come last. Table columns that would be empty are omitted.
    """
    model = importance.model
    classes = [model.classes[index] for index in importance.class_indices]
    effect_keys = list(dict.fromkeys([*importance.effect_keys, *model.effect_groups]))
    terms = coefficients.select_top_terms(effect_keys, classes, MAX_TERMS_PER_EFFECT)
    terms = terms.head(max_row_count)

    has_odds_ratio = terms["rank"] > 0  # the intercept has rank 0
    intervals = _format_intervals(terms.odds_ratio_low, terms.odds_ratio_high)
    intervals_or_blanks = np.where(has_odds_ratio, intervals, "")
    is_separated = terms.note == SEPARATION_NOTE
    columns = {
        "term": terms.term,
        "class": terms["class"].map(str),
        "coefficient": terms.coefficient.map(format_number),
        "range over folds": _format_intervals(terms.fold_min, terms.fold_max),
        "standard error": [format_number(error, 3) for error in terms.std_error],
        "p-value": list(map(_format_p_value, terms.p_value)),
        "odds ratio": terms.odds_ratio.where(has_odds_ratio).map(format_number),
        "odds ratio 95% CI": np.where(is_separated, "separated", intervals_or_blanks),
    }
    if terms.std_error.notna().any():  # the range would be mistaken for a confidence interval
        del columns["range over folds"]
    columns = {title: fields for title, fields in columns.items() if any(fields)}
    rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
    return TextTable(list(columns), rows)
