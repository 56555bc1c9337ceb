"""Generate seeded tables with dependent rows, or with a class rate that changes over time."""

import numpy as np
import pandas as pd

START_DATE = pd.Timestamp("2023-03-01")


def draw_labels(rng, logits):
    """Draw binary labels with the log odds `logits`."""
    return (np.asarray(logits) + rng.logistic(size=len(logits)) > 0).astype(int)


def make_independent_rows(row_count, seed, column_count=6, intercept=0.0):
    """Return normal columns `x0`, `x1`, ..., and a label `y` that depends on `x0` only."""
    rng = np.random.default_rng([seed, 1])
    frame = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(3)).add_prefix("x")
    return frame.assign(y=draw_labels(rng, intercept + 0.9 * frame.x0))


def make_panel(entity_count, rows_per_entity, seed, effect_scale=2.5):
    """Return panel data in which each `wearer` has three attributes and a hidden random effect.

    `rows_per_entity` is an integer, or an array with a row count for each entity.
    """
    rng = np.random.default_rng([seed, 2])
    entities = pd.DataFrame(
        {
            "wearer": [f"W{seed}-{index:05}" for index in range(entity_count)],
            "height": rng.integers(150, 200, entity_count),
            "salary": rng.lognormal(10, 0.5, entity_count).round(),
            "postal_zone": rng.integers(0, 90, entity_count),
            "effect": rng.normal(0, effect_scale, entity_count),
        }
    )
    panel = entities.loc[entities.index.repeat(rows_per_entity)].reset_index(drop=True)
    panel["activity"] = rng.normal(size=len(panel)).round(3)
    labels = draw_labels(rng, 1.5 * panel.activity + panel.effect)
    return panel.drop(columns="effect").assign(y=labels)


def stack_snapshots(frame, snapshot_count=5):
    """Repeat `frame` once a month, with the date in a `snapshot` column."""
    snapshots = [
        frame.assign(snapshot=f"2023-{month + 1:02}-28") for month in range(snapshot_count)
    ]
    return pd.concat(snapshots, ignore_index=True)


def add_jittered_rows(frame, seed, repeat_count=5, noise_scale=0.01):
    """Repeat `frame`, and add normal noise to the columns whose names start with `x`."""
    frame = pd.concat([frame] * repeat_count, ignore_index=True)
    columns = frame.columns[frame.columns.str.startswith("x")]
    frame[columns] += np.random.default_rng([seed, 3]).normal(0, noise_scale, frame[columns].shape)
    return frame


def make_dated_rows(daily_logits, row_count, seed):
    """Return rows whose log odds are `daily_logits` on the day `sold`, plus an effect of `x`."""
    rng = np.random.default_rng([seed, 4])
    days = rng.integers(0, len(daily_logits), row_count)
    frame = pd.DataFrame({"sold": START_DATE + pd.to_timedelta(days, "D")})
    frame["x"] = rng.normal(size=row_count).round(3)
    return frame.assign(y=draw_labels(rng, 0.6 * frame.x + daily_logits[days]))


def split_at_day(frame, day):
    """Return the rows `sold` in the first `day` days, and the later rows."""
    is_earlier = frame.sold < START_DATE + pd.Timedelta(days=day)
    return frame[is_earlier], frame[~is_earlier]


def make_appointments(row_count, seed, first_day=0, day_count=150):
    """Return rows whose label depends on the days between two dates, and on neither date alone."""
    rng = np.random.default_rng([seed, 5])
    booked = START_DATE + pd.to_timedelta(first_day + rng.integers(0, day_count, row_count), "D")
    wait_days = rng.integers(0, 50, row_count)
    frame = pd.DataFrame({"booked": booked, "due": booked + pd.to_timedelta(wait_days, "D")})
    frame["x"] = rng.normal(size=row_count).round(3)
    return frame.assign(y=draw_labels(rng, (wait_days - 25) / 8 + 0.5 * frame.x))
