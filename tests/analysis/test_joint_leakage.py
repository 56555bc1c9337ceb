import numpy as np
import pandas as pd
import pytest
from generators import START_DATE, draw_labels, make_appointments, make_independent_rows
from support import NEWTON_SETTINGS, SPLINE_SETTINGS, make_correlated_data, save_csv, train_model

from logitlab.analysis.findings import FindingKind

SUSPECTED_LEAK_KINDS = (FindingKind.SUSPICIOUS_COLUMN, FindingKind.JOINT_LEAK)

# Each of these functions returns a table and the names of its leaking columns.


def make_failure_flags(seed):
    """Set one of three flags in each positive row, and none in the others."""
    frame = make_independent_rows(1500, seed, intercept=-2.5)
    causes = np.random.default_rng(seed).integers(0, 3, 1500)
    flags = {
        name: frame.y.where(causes == index, 0)
        for index, name in enumerate(["heat", "power", "wear"])
    }
    return frame.assign(**flags), set(flags)


def make_one_leaked_class(seed):
    """Add a third class, and a column that marks exactly its rows."""
    frame = make_independent_rows(900, seed)
    is_funded = np.random.default_rng(seed).random(900) < 0.3
    return frame.assign(badge=is_funded, y=frame.y.mask(is_funded, 2)), {"badge"}


def make_closing_dates(seed):
    """Close each positive row before it is due, and any other on its due date."""
    frame = make_appointments(900, seed).drop(columns="booked")
    early_days = np.random.default_rng(seed).integers(1, 60, 900) * frame.y
    closing_dates = frame.due - pd.to_timedelta(early_days, "D")
    return frame.assign(closed=closing_dates), {"days from closed to due"}


def make_leaking_difference(seed):
    """Add two amounts that are weak predictors alone, and whose effects nearly cancel."""
    frame = make_independent_rows(900, seed)
    rng = np.random.default_rng(seed)
    frame["billed"] = rng.normal(500, 100, 900).round(2)
    frame["paid"] = frame.billed - frame.y * rng.uniform(20, 60, 900).round(2)
    return frame, {"billed", "paid"}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [NEWTON_SETTINGS, SPLINE_SETTINGS])
@pytest.mark.parametrize(
    "make_table",
    [make_failure_flags, make_one_leaked_class, make_closing_dates, make_leaking_difference],
)
def test_leaking_columns_are_reported(make_table, settings):
    for seed in range(2):
        frame, leaking_columns = make_table(seed)
        best_model = train_model(frame, settings)
        assert set(best_model.suspected_leaks) == leaking_columns
        (message,) = (
            finding.message
            for finding in best_model.findings
            if finding.kind in SUSPECTED_LEAK_KINDS
        )
        assert all(name in message for name in leaking_columns)


def test_easy_tables_have_no_suspected_leaks():
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    cluster_points = rng.normal(size=(900, 8)) + 3 * labels[:, None]
    clustered_frame = pd.DataFrame(cluster_points).add_prefix("x").assign(y=labels)
    strong_signal_frame = make_independent_rows(900, 0)
    strong_signal_frame["y"] = draw_labels(rng, 4 * strong_signal_frame.eval("x0 + x1"))
    dated_frame = make_correlated_data(900, 30, 2, signal_scale=30).assign(day=START_DATE)
    for frame in clustered_frame, strong_signal_frame, dated_frame:
        assert not train_model(frame, NEWTON_SETTINGS).suspected_leaks


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_table", [make_failure_flags, make_one_leaked_class, make_closing_dates]
)
def test_version_with_leaking_columns_is_not_promoted(cli_runner, make_table):
    frame, leaking_columns = make_table(0)
    path = save_csv(frame)
    dropped_columns = "closed" if "closed" in frame else ",".join(leaking_columns)
    cli_runner.train_model(path, "dataset.target=y", f"dataset.drop=[{dropped_columns}]")
    output = cli_runner.train_model(path, "dataset.target=y").stdout
    assert cli_runner.get_champion_number("table-y") == 1
    promotion_output = output.partition("Registered")[2]
    assert all(name in promotion_output for name in leaking_columns)
