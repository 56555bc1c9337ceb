"""Generate seeded synthetic tables. The target column is always `y`."""

import numpy as np
import pandas as pd


def make_numeric_table(
    row_count: int, column_count: int, class_count: int, seed: int = 0
) -> pd.DataFrame:
    """Generate columns that correlate through latent factors. A third (3 to 30) are informative."""
    rng = np.random.default_rng(seed)
    factor_count = max(2, min(column_count // 10, 20))
    features = rng.standard_normal((row_count, column_count), np.float32)
    factors = rng.standard_normal((row_count, factor_count), np.float32)
    loadings = 1.5 * rng.standard_normal((factor_count, column_count), np.float32)
    features += factors @ (loadings / factor_count**0.5)

    informative_count = min(max(3, column_count // 3), 30)
    informative_indices = rng.choice(column_count, informative_count, replace=False)
    coefficients = rng.normal(size=(informative_count, class_count))
    logits = features[:, informative_indices] @ coefficients / informative_count**0.5
    return pd.DataFrame(features.round(4)).add_prefix("x").assign(y=_draw_labels(rng, logits))


def make_categorical_table(
    row_count: int, level_counts: list[int], class_count: int = 2, seed: int = 0
) -> pd.DataFrame:
    """Generate five numeric columns, and a Zipf-distributed category for each of `level_counts`."""
    rng = np.random.default_rng(seed)
    frame = make_numeric_table(row_count, 5, class_count, seed).drop(columns="y")
    logits = frame.to_numpy() @ rng.normal(0, 0.2, (5, class_count))
    for column_index, level_count in enumerate(level_counts):
        codes = rng.choice(level_count, row_count, p=_compute_zipf_probabilities(level_count, 30))
        logits += rng.normal(0, 0.4, (level_count, class_count))[codes]
        frame[f"c{column_index}"] = _make_levels(level_count)[codes]
    return frame.assign(y=_draw_labels(rng, logits))


def make_mixed_table(row_count: int, class_count: int = 2, seed: int = 0) -> pd.DataFrame:
    """Generate 12 numeric and 6 categorical columns.

    The table has nonlinear effects, interactions and missing values. The coefficients do not depend
    on `seed`.
    """
    rng = np.random.default_rng(seed)
    frame = make_numeric_table(row_count, 12, class_count, seed).drop(columns="y")
    features = frame.to_numpy().T / 2
    for column_index, level_count in enumerate([2, 3, 4, 6, 12, 30]):
        frame[f"c{column_index}"] = rng.choice(_make_levels(level_count), row_count)
    terms = np.c_[
        features[0],
        np.sin(2 * features[1]),
        np.abs(features[2]),
        features[3] * features[4],
        features[5] * (frame.c1 == "v0"),
        frame.c3 == "v1",
    ]
    coefficients = np.random.default_rng(0).normal(size=(6, class_count))
    labels = _draw_labels(rng, terms @ coefficients)
    is_missing = rng.random(row_count) < 0.05
    return frame.assign(x0=frame.x0.mask(is_missing), y=labels)


def make_text_table(row_count: int, seed: int = 0) -> pd.DataFrame:
    """Generate a number, and a text of 25 words from a Zipf-distributed vocabulary of 8,000."""
    rng = np.random.default_rng(seed)
    letters = rng.choice(list("abcdefghilmnoprstu"), (8000, 6))
    vocabulary = np.array(list(map("".join, letters)))
    probabilities = _compute_zipf_probabilities(len(vocabulary), 10)
    word_indices = rng.choice(len(vocabulary), (row_count, 25), p=probabilities)
    amounts = rng.normal(size=row_count).round(3)
    coefficients = rng.normal(0, 0.4, len(vocabulary))
    logits = amounts + coefficients[word_indices].sum(axis=1)
    labels = (logits - logits.mean() + rng.logistic(size=row_count) > 0).astype(int)
    notes = list(map(" ".join, vocabulary[word_indices]))
    return pd.DataFrame({"amount": amounts, "note": notes, "y": labels})


def make_formatted_table(row_count: int, value_format: str, seed: int = 0) -> pd.DataFrame:
    """Generate two string columns, `a` and `b`.

    They hold amounts such as $1,234.56 if `value_format` is "money", and otherwise timestamps in
    that strftime format.
    """
    rng = np.random.default_rng(seed)
    fractions = rng.random((2, row_count))
    if value_format == "money":
        first, second = (
            pd.Series(amounts).map("${:,.2f}".format) for amounts in 50_000 * fractions
        )
    else:
        seconds = (fractions * 1.5e8).ravel().round()
        timestamps = pd.Timestamp("2020-01-01") + pd.to_timedelta(seconds, "s")
        first, second = np.split(timestamps.strftime(value_format).to_numpy(), 2)
    labels = (rng.random(row_count) < fractions[0]).astype(int)
    return pd.DataFrame({"a": first, "b": second, "y": labels})


def _draw_labels(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    """Sample from softmax(`logits`), shape `(row_count, class_count)`, by the Gumbel-max method."""
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def _compute_zipf_probabilities(count: int, offset: int) -> np.ndarray:
    """Return `count` probabilities that are proportional to 1 / (rank + `offset`)."""
    frequencies = 1 / (np.arange(count) + offset)
    return frequencies / frequencies.sum()


def _make_levels(level_count: int) -> np.ndarray:
    return np.array([f"v{code}" for code in range(level_count)])
