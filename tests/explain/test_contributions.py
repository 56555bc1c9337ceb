"""Per-row contributions, and the reason codes of `logitlab predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from support import NEWTON_SETTINGS, NO_HOLDOUT_SETTINGS, make_customers, save_csv, train_model

import logitlab
from logitlab.explain.contributions import explain_predictions


@pytest.mark.parametrize("basis", ["linear", "spline"])
@pytest.mark.parametrize(
    ("model_name", "class_count"), [("logistic", 2), ("softmax", 2), ("softmax", 4)]
)
def test_contributions_sum_to_the_logit(model_name, class_count, basis):
    frame = make_customers(class_count=class_count)
    frame.loc[::7, "age"] = np.nan
    settings = {"model.name": model_name, "features.basis": basis}
    model = train_model(frame, NEWTON_SETTINGS | NO_HOLDOUT_SETTINGS | settings).model
    probabilities = model.predict(frame).iloc[:, 1:].to_numpy()
    if class_count == 2:
        expected = logit(probabilities.max(axis=1))
    else:
        expected = np.log(probabilities.max(axis=1)) - np.log(probabilities).mean(axis=1)
    contributions = explain_predictions(model, frame)
    np.testing.assert_allclose(contributions.sum(axis=1), expected, atol=1e-7)
    assert list(contributions) == ["(baseline)", "age", "income", "plan"]


def test_predict_lists_the_largest_contribution_first(cli_runner):
    cli_runner.train_model(save_csv(make_customers()), "dataset.target=y", "split.folds=0")
    rows = make_customers(2).assign(age=[100, 40], income=[25_000, 400_000])
    output = cli_runner(
        "predict", "table-y", save_csv(rows, "new.csv"), "--explain", "--reasons", "2"
    ).stdout_frame
    assert list(output)[3:] == [
        *("reason_1", "value_1", "contribution_1"),
        *("reason_2", "value_2", "contribution_2"),
    ]
    assert output.prediction.tolist() == ["yes", "no"]
    assert output.reason_1.tolist() == ["age", "income"]
    assert output.value_1.tolist() == [100, 400_000]
    assert (output.contribution_1 > output.contribution_2.abs()).all()


def test_reasons_for_a_class_are_positive_and_show_the_raw_values(cli_runner):
    frame = make_customers(600).replace({"plan": {"pro": "=pro"}})
    frame.loc[::5, "age"] = np.nan
    raw_frame = frame.assign(income=frame.income.map("${:,.2f}".format))
    cli_runner.train_model(
        *(save_csv(raw_frame), "dataset.target=y", "split.folds=0", "registry.name=m"),
        *("model.miss_cost=5", "features.pairs=[[age,plan]]"),
    )
    ranks = range(1, 5)
    result = cli_runner("predict", "m", "table.csv", "--reasons-for", "YES", "--reasons", "4")
    output = pd.read_csv(io.StringIO(result.stdout), dtype={f"value_{rank}": str for rank in ranks})

    contributions = explain_predictions(logitlab.load("m"), frame, "yes")
    np.testing.assert_allclose(contributions.sum(axis=1), logit(output.p_yes))
    descending = -np.sort(-contributions.iloc[:, 1:].to_numpy(), axis=1)
    np.testing.assert_allclose(
        output.filter(like="contribution"), np.where(descending > 0, descending, np.nan)
    )

    ages = frame.age.map("{:g}".format).replace("nan", "(missing)")
    values_by_reason = {
        "age": ages,
        "income": raw_frame.income,
        "plan": frame.plan.replace("=pro", "'=pro"),  # escaped, so that it is no formula
        "age:plan": ages + "; " + frame.plan,
    }
    for rank in ranks:
        reasons = output[f"reason_{rank}"]
        assert reasons.isna().tolist() == (descending[:, rank - 1] <= 0).tolist()
        expected = [values_by_reason[reason][index] for index, reason in reasons.dropna().items()]
        assert output[f"value_{rank}"].dropna().tolist() == expected

    cli_runner("predict", "m", "table.csv", "--reasons-for=no", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").contribution_1.min() > 0

    failure = cli_runner("predict", "m", "table.csv", "--reasons-for=maybe", expected_exit_code=2)
    assert failure.stdout == ""
    assert "maybe" in failure.stderr
    assert "no, yes" in failure.stderr
