"""Every entry point and input format gives the same probabilities, for one row or a batch."""

import json
import sys
from urllib.request import Request, urlopen

import mlflow
import numpy as np
import pandas as pd
import pytest
from support import FILE_WRITERS, find_free_port, make_text_data, run_server, save_csv

import logitlab

# Consecutive integers that float64 cannot all represent.
SHOP_IDS = [str(2**53 + offset) for offset in range(3)]
MINUTES_PER_DAY = 1440


def make_typed_frame(row_count, seed):
    """Return a frame with native types, so that no locale convention affects its values."""
    rng = np.random.default_rng(seed)
    start_date = pd.Timestamp("2022-01-01")
    frame = pd.DataFrame(
        {
            "amount": rng.integers(2, 40, row_count) * 500.0,
            "rate": rng.integers(1000, 4000, row_count) / 1000,
            "usage": rng.integers(0, 100, row_count) / 100,
            "day": start_date + pd.to_timedelta(rng.integers(0, 700, row_count), "D"),
            "clock": rng.integers(0, MINUTES_PER_DAY, row_count) / MINUTES_PER_DAY,
            "region": rng.choice(["NA", "EU", "None"], row_count),
            "zip": rng.choice(["07030", "02116", "94110"], row_count),
            "shop": rng.choice(SHOP_IDS, row_count),
            "member": rng.random(row_count) < 0.5,
        }
    )
    notes = make_text_data(row_count, seed, script="korean")[0].note + ', "as said"; 5'
    frame["note"] = notes.mask(rng.random(row_count) < 0.1)

    logits = frame.amount / 10_000 + frame.rate + frame.usage + frame.member - 4.5
    logits += 1.0 * (frame.region == "NA") + (frame.shop == SHOP_IDS[1]) - (frame.zip == "07030")
    latent_values = logits + rng.logistic(size=row_count)
    frame["y"] = pd.cut(latent_values, [-99, -1, 1, 99], labels=["a", "b", "c"]).astype(str)
    for name in ("rate", "day", "shop"):
        frame[name] = frame[name].mask(rng.random(row_count) < 0.1)
    return frame


def format_frame(frame, is_european):
    """Return `frame` with its typed values formatted as text, in European or US conventions."""
    separators = str.maketrans(".,", ",." if is_european else ".,")
    amounts = frame.amount.map("{:,.0f}".format)
    rates = frame.rate.map("{:.3f}".format, na_action="ignore").astype("str")
    times = pd.Timestamp(0) + pd.to_timedelta((frame.clock * MINUTES_PER_DAY).round(), "min")
    return frame.assign(
        amount=amounts.str.translate(separators),
        rate=rates.str.translate(separators),
        usage=frame.usage.map("{:.0%}".format),
        day=frame.day.dt.strftime("%d/%m/%y" if is_european else "%m/%d/%Y"),
        clock=times.dt.strftime("%H:%M" if is_european else "%I:%M %p"),
        member=frame.member.map({True: "TRUE", False: "FALSE"}),
    )


def post_request(port, content_type, body):
    url = f"http://127.0.0.1:{port}/invocations"
    with urlopen(Request(url, body.encode(), {"Content-Type": content_type})) as response:
        return pd.DataFrame(json.load(response)["predictions"])


def iter_http_predictions(port, frame):
    """Yield `(format name, predictions)` for each request format of MLflow's model server."""
    yield "CSV request", post_request(port, "text/csv", frame.to_csv(index=False))

    values = frame.astype(object).where(frame.notna(), None)
    shop_numbers = [None if shop_id is None else int(shop_id) for shop_id in values.shop]
    with_integer_ids = values.assign(shop=pd.Series(shop_numbers, values.index, object))
    payloads = {
        "dataframe_split": values.to_dict("split", index=False),
        "dataframe_records": with_integer_ids.to_dict("records"),
        "instances": values.to_dict("records"),
        "inputs": values.to_dict("list"),
    }
    for key, payload in payloads.items():
        yield key, post_request(port, "application/json", json.dumps({key: payload}))


def iter_cli_predictions(cli_runner, frame, rng):
    """Yield `(format name, predictions)` for each file format, and for a random CSV dialect."""
    for file_name, write_file in FILE_WRITERS.items():
        write_file(frame.reset_index(drop=True), file_name)
        yield file_name, cli_runner("predict", "m", file_name).stdout_frame

    dialect = {
        "sep": rng.choice([",", ";", "|", "\t"]),
        "quoting": int(rng.integers(2)),
        "lineterminator": rng.choice(["\n", "\r\n"]),
    }
    path = save_csv(frame[rng.permutation(frame.columns)], **dialect)
    yield str(dialect), cli_runner("predict", "m", path).stdout_frame


@pytest.mark.slow
@pytest.mark.parametrize("is_european", [False, True])
def test_formatted_input_matches_typed_input_at_every_entry_point(cli_runner, is_european):
    training_frame = format_frame(make_typed_frame(600, 0), is_european)
    # The only value that disambiguates the decimal separator.
    training_frame.loc[0, "amount"] = "1.234,5" if is_european else "1,234.5"
    overrides = [
        "dataset.target=y",
        "dataset.text=note",
        "registry.name=m",
        "split.folds=2",
        "features.basis=spline",
        "features.pairs=[[rate,region],[day,clock],[shop,member]]",
    ]
    if is_european:  # one case for each fitting engine
        overrides.append("model.alpha=auto")
    cli_runner.train_model(save_csv(training_frame, sep=";"), *overrides)
    model = logitlab.load("m")
    pyfunc_model = mlflow.pyfunc.load_model("models:/m/1")
    assert (len(model.features), len(model.interactions)) == (10, 3)

    def iter_predictions(frame, rng):
        yield "load", model.predict(frame)
        yield "pyfunc", pyfunc_model.predict(frame)
        yield from iter_http_predictions(port, frame)
        yield from iter_cli_predictions(cli_runner, frame, rng)

    port = find_free_port()
    model_uri = cli_runner.client.get_model_version_download_uri("m", "1")
    arguments = ["models", "serve", "-m", model_uri, "--env-manager", "local", "-p", port]
    with run_server(port, *arguments, command=[sys.executable, "-m", "mlflow"]):
        for seed in range(1, 4):
            rng = np.random.default_rng(seed)
            typed_frame = make_typed_frame(30, seed).drop(columns="y")
            formatted_frame = format_frame(typed_frame, is_european)
            expected = model.predict(typed_frame, {}).iloc[:, 1:]
            for row_slice in slice(None), slice(seed, seed + 1):
                for name, predictions in iter_predictions(formatted_frame[row_slice], rng):
                    np.testing.assert_allclose(
                        predictions.iloc[:, 1:], expected[row_slice], atol=1e-9, err_msg=name
                    )
