"""End-to-end tests of the commands on a table with a text column."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import make_text_data, save_csv

from logitlab.io import typed_formats


def test_text_is_tuned_reported_and_explained_without_storing_rare_tokens(cli_runner):
    frame, _, keywords = make_text_data(800, token_effect=2.5)
    positive_keywords = keywords[1]
    # Predictive tokens that need escaping: "<b" in HTML, and "=x" in CSV for spreadsheets.
    has_unsafe_tokens = np.random.default_rng(0).random(800) < 0.1 + 0.7 * frame.y
    frame["note"] += np.where(has_unsafe_tokens, " <b =x", "")
    frame.loc[:3, "note"] += " zqxjkvsecret"  # a rare token
    table_path = save_csv(frame[["note", "y"]])

    inspection = json.loads(cli_runner("inspect", table_path, "dataset.target=y", "--json").stdout)
    assert inspection["columns"] == {"note": "text"}

    result = cli_runner("tune", table_path, "dataset.target=y", "registry.name=m")
    assert "top tokens" in result.stdout
    (report_path,) = Path("mlruns").rglob("report.html")
    report_html = report_path.read_text(encoding="utf-8")
    assert sum(f"<bdi>{keyword}</bdi>" in report_html for keyword in positive_keywords) >= 4
    assert "&lt;b" in report_html
    assert "<bdi><" not in report_html

    stored_paths = [path for path in Path().rglob("*") if path.is_file() and path != table_path]
    stored_bytes = b"".join(path.read_bytes() for path in stored_paths)
    assert positive_keywords[0].encode() in stored_bytes
    assert b"zqxjkv" not in stored_bytes

    input_path = save_csv(pd.DataFrame({"note": ["so =x", "so"], "n": 1}))
    cli_runner("predict", "m", input_path, "--explain", "-o", "out.csv")
    with Path("out.csv").open(encoding="utf-8") as output_file:
        first_row = next(csv.DictReader(output_file))
    assert first_row["words_1"].startswith("'=x")


@pytest.mark.slow
def test_a_text_model_is_promoted_and_another_language_is_reported_as_drift(cli_runner):
    overrides = ["dataset.target=y", "registry.name=m", "model.alpha=auto", "split.folds=2"]
    frame = make_text_data(1200, token_effect=2.5)[0]
    cli_runner.train_model(save_csv(frame[:600]), *overrides, "dataset.drop=note")
    result = cli_runner.train_model(save_csv(frame), *overrides)
    assert "new to both" in result.stdout
    assert cli_runner.get_champion_number("m") == 2

    latin_path = save_csv(make_text_data(300, 1)[0], "latin.csv")
    assert "has changed" not in cli_runner("predict", "m", latin_path).stderr
    korean_path = save_csv(make_text_data(300, script="korean")[0], "korean.csv")
    drift_warning = cli_runner("predict", "m", korean_path).stderr
    assert "'note'" in drift_warning
    assert "no word" in drift_warning

    mostly_missing_text = frame.assign(note=frame.note[:30])
    cli_runner.train_model(save_csv(mostly_missing_text), *overrides)
    assert cli_runner.get_champion_number("m") == 2


def test_long_texts_are_read_from_parquet_in_small_chunks(tmp_path):
    path = tmp_path / "long.parquet"
    long_notes = make_text_data(3000)[0].note.str.repeat(400)
    long_notes.to_frame().to_parquet(path)
    with path.open("rb") as stream:
        row_counts = [len(chunk) for chunk in typed_formats.iter_parquet_frames(stream, False)]
    assert sum(row_counts) == 3000
    assert max(row_counts) < 1500
