"""Drift detection names the columns that have changed, and raises no false alarm."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prepare_trial_data

from logitlab.explain.sampling import ReservoirSampler
from logitlab.monitoring.drift import SAMPLE_ROW_COUNT, build_drift_profile, detect_column_drift


def make_accounts(row_count, seed):
    """Return skewed, sparse, heavy-tailed, categorical and date columns."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"months": rng.integers(0, 72, row_count).astype(float)})
    frame["income"] = rng.lognormal(10, 1, row_count)
    frame["claims"] = rng.exponential(500, row_count) * (rng.random(row_count) < 0.02)
    frame["score"] = np.where(rng.random(row_count) < 0.3, np.nan, rng.standard_t(2, row_count))
    frame["line"] = rng.choice(["DSL", "Fiber", "NA", "EU", None], row_count)
    frame["town"] = [f"t{code}" for code in rng.zipf(2, row_count)]
    days = rng.integers(0, 900, row_count)
    frame["joined"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    return frame.assign(y=np.resize([0, 1], row_count))


def list_drift_messages(training_frame, *chunks):
    """Return the messages for a file that is read as `chunks`."""
    data = prepare_trial_data(training_frame)
    features = data.design.features
    profile = build_drift_profile(features, data.table.frame, np.arange(len(training_frame)))
    sampler = ReservoirSampler(SimpleNamespace(features=features, effects=features))
    for chunk in chunks:
        sampler.add_chunk(chunk, np.ones(len(chunk)))
    sample = sampler.sample.frame
    return list(detect_column_drift(profile, features, sample, should_quote_values=True))


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([100, 3000]), st.sampled_from([1, 10, 300, 6000]))
def test_rows_from_the_training_distribution_show_no_drift(seed, training_count, new_count):
    training_frame = make_accounts(training_count, [seed, 0])
    assert list_drift_messages(training_frame, make_accounts(new_count, [seed, 1])) == []


@pytest.mark.parametrize(
    ("column", "transform", "expected_text"),
    [
        ("months", lambda values: values * 30, "out of range"),
        ("income", lambda values: values / 1000, "out of range"),
        ("joined", lambda values: values + pd.Timedelta(days=3000), "outside 2018-"),
        ("line", lambda values: values.replace("Fiber", "Fibre"), "'Fibre'"),
        ("line", lambda values: values.where(values == "DSL"), "missing"),
        (
            "months",
            lambda values: values.where(values.index % 5 > 0),
            "20% of its values are missing, against 0%",
        ),
        ("score", lambda values: values.where(values.index % 5 == 0), "missing"),
    ],
)
def test_only_the_changed_column_is_reported(column, transform, expected_text):
    new_frame = make_accounts(500, 1)
    new_frame[column] = transform(new_frame[column])
    (message,) = list_drift_messages(make_accounts(1000, 0), new_frame)
    assert repr(column) in message
    assert expected_text in message


def test_chunks_are_sampled_in_proportion_to_their_row_counts():
    large_chunk = make_accounts(4 * SAMPLE_ROW_COUNT, 1)
    small_chunk = make_accounts(SAMPLE_ROW_COUNT, 2).assign(months=np.nan)
    (message,) = list_drift_messages(make_accounts(1000, 0), large_chunk, small_chunk)
    assert "20% of its values are missing" in message
