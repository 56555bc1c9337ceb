"""No stored or exported file contains an identifier, a raw value from a message or a rare level."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generators import draw_labels, make_independent_rows, make_panel
from support import NEWTON_SETTINGS, prepare_trial_data, refit_locally, save_csv, train_model

from logitlab.report.training_summary import describe_data
from logitlab.workflows.unpack import compute_coefficients

# Private values that are planted in the input, and searched for in the output.
MARKER = "zqxj"
CARD_NUMBER = "4929 1234-5678 9017"
OUTLIER = 73915

ENTITY_COUNT = 150
ROWS_PER_ENTITY = 8  # above features.min_level_count, so rarity must be counted in entities
ROW_COUNT = ENTITY_COUNT * ROWS_PER_ENTITY
TOWN_COUNT = 60


def make_marked_table(seed, has_text):
    """Return panel data with MARKER in each entity's name, which other columns repeat."""
    rng = np.random.default_rng(seed)
    frame = make_panel(ENTITY_COUNT, ROWS_PER_ENTITY, seed)
    entity_ids = pd.factorize(frame.wearer)[0]
    stems = rng.choice(list("abcdefgh"), (ENTITY_COUNT, 6))
    entity_names = np.array(["".join(stem) + MARKER for stem in stems])
    row_names = entity_names[entity_ids]

    frame["wearer"] = row_names
    frame["contact"] = np.where(entity_ids < 40, np.char.add(row_names, "@example.org"), "none")
    # Four entities share each marked doctor, and five or six share each ward.
    doctors = np.where(entity_ids < 60, entity_names[entity_ids // 4 * 4], "duty")
    wards = [f"ward {entity_id % 9}" for entity_id in entity_ids]
    frame["doctor"] = np.where(entity_ids < 100, doctors, wards)
    amounts = rng.normal(50, 10, ROW_COUNT).round(1)
    frame["amount"] = np.where(entity_ids == 7, OUTLIER, amounts).astype(object)
    frame.loc[[3, 4], "amount"] = CARD_NUMBER
    frame["shift"] = rng.choice(["day", "night"], ROW_COUNT)
    if has_text:
        adjectives = rng.choice(["late", "calm", "rude", "kind", "slow", "quick"], (ROW_COUNT, 5))
        has_mood = rng.random(ROW_COUNT) < 0.6
        moods = np.where(has_mood, np.where(frame.y, "upset", "happy"), "")
        frame["note"] = [
            f"{name} was {' '.join(words)} {mood}"
            for name, words, mood in zip(row_names, adjectives, moods, strict=True)
        ]
    return frame.assign(n=100)


def make_drifted_table(has_text):
    """Return a marked table with MARKER also in an unknown label and in unseen levels."""
    frame = make_marked_table(1, has_text)
    frame["y"] = frame.y.astype(object).mask(frame.index < 2, f"{MARKER} label")
    frame["doctor"] = frame.doctor.replace("duty", f"{MARKER} on duty")
    frame["shift"] = frame["shift"].replace("night", f"{MARKER} night")
    return frame


def find_private_values(path):
    content = path.read_bytes().lower()
    # OUTLIER's digits may occur inside a random ID or a coefficient, so they must be delimited.
    delimited_outliers = [f"{left}{OUTLIER}{right}" for left in " [(>," for right in " ])<,."]
    private_values = [MARKER, CARD_NUMBER, *delimited_outliers]
    return [value for value in private_values if value.encode() in content]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "overrides", "has_text"),
    [
        ("tune", [], False),
        ("train", ["optimizer=newton", "model.alpha=0"], False),
        ("train", ["optimizer=newton", "dataset.weight=n"], True),
    ],
)
def test_no_private_value_is_in_the_store_or_an_export(cli_runner, command, overrides, has_text):
    frame = make_marked_table(0, has_text)
    common_overrides = ["dataset.target=y", "registry.name=m"]
    cli_runner(command, save_csv(frame, "input/old.csv"), *overrides, *common_overrides)

    drifted_path = save_csv(make_drifted_table(has_text), "input/new.csv")
    cli_runner("evaluate", "m", drifted_path, "--by", "contact", "-o", "evaluation.html")

    # Retrain with a level replaced by names, so that the run stores a drift finding about them.
    recoded_shifts = frame["shift"].mask(frame["shift"] == "night", frame.wearer)
    recoded_path = save_csv(frame.assign(shift=recoded_shifts), "input/new.csv")
    result = cli_runner.train_model(
        recoded_path, *common_overrides, "report=true", "model.alpha=0.1"
    )
    assert "'night' is gone" in result.stdout

    cli_runner("export", "m/1", "exported")
    if not has_text:
        cli_runner("export", "m/1", "m.sql")
        cli_runner("export", "m/1", "m.onnx")

    paths = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "input"]
    file_names = {path.name for path in paths}
    assert {"mlflow.db", "model.json", "report.html", "coefficients.csv"} <= file_names
    assert b"ward 3" in Path("exported/artifacts/model.json").read_bytes()
    for path in paths:
        assert not find_private_values(path), path


def make_towns(seed):
    """Return a table in which "town N" has N rows, and only the largest two have an effect."""
    town_sizes = np.arange(TOWN_COUNT)
    towns = np.repeat(town_sizes, town_sizes)
    frame = make_independent_rows(len(towns), seed, 2)
    logits = np.select([towns == 59, towns == 58], [3.0, -3.0])
    labels = draw_labels(np.random.default_rng(seed), logits)
    return frame.assign(town=[f"town {town}" for town in towns], y=labels)


@pytest.mark.parametrize("min_count", [1, 5, 30])
def test_min_level_count_applies_to_levels_and_tokens(min_count):
    frame = make_towns(0)
    frame["note"] = [f"call from w{town.removeprefix('town ')}w about it" for town in frame.town]
    settings = {
        "split.test": 0.0,
        "split.group": False,
        "features.min_level_count": min_count,
        "dataset.text": ["note"],
    }
    data = prepare_trial_data(frame, settings)

    *_, town_feature, note_feature = data.design.features
    expected_sizes = list(range(min_count, TOWN_COUNT))
    reports_pooling = any("(other)" in line and "town" in line for line in describe_data(data))
    assert reports_pooling == (min_count > 1)
    assert set(town_feature.levels) == {f"town {size}" for size in expected_sizes}
    token_sizes = [size for size in range(TOWN_COUNT) if f"w{size}w" in note_feature.tokens]
    assert token_sizes == expected_sizes


def test_a_rare_level_of_a_low_cardinality_column_is_not_pooled():
    frame = make_independent_rows(300, 0).assign(grade=["rare", *["usual"] * 299])
    grade_feature = prepare_trial_data(frame, {"split.test": 0.0}).design.features[-1]
    assert grade_feature.levels == ["rare", "usual"]


def test_the_levels_of_a_frequency_table_are_not_pooled():
    frame = pd.DataFrame(
        {"state": np.repeat(np.arange(30), 2), "y": [0, 1] * 30, "n": range(10, 70)}
    )
    settings = {
        "dataset.weight": "n",
        "dataset.categorical": ["state"],
        "model.alpha": 0.0,
        "split.test": 0.0,
    }
    (state_feature,) = prepare_trial_data(frame, settings).design.features
    assert len(state_feature.levels) == 30


@pytest.mark.parametrize("has_pooled_effect", [False, True])
def test_levels_with_a_zero_coefficient_are_not_stored(has_pooled_effect):
    frame = make_towns(0)
    if has_pooled_effect:
        rare_towns = [f"t{index}" for index in range(200)]
        rare_rows = make_independent_rows(200, 1, 2).assign(town=rare_towns, y=1)
        frame = pd.concat([frame, rare_rows], ignore_index=True)
    lasso_settings = NEWTON_SETTINGS | {"model.l1_ratio": 1.0, "model.alpha": 0.006}
    best_model = refit_locally(train_model(frame, lasso_settings))

    town_effect = best_model.model.effects[-1]
    assert town_effect.coefficients[:-1].all()
    assert "town=town 30" not in set(compute_coefficients(best_model).table.term)

    data_warnings = {}
    predictions = best_model.model.predict(frame, data_warnings)
    unpruned_predictions = best_model.fitted_model.predict(frame, {})
    pd.testing.assert_frame_equal(predictions, unpruned_predictions, atol=1e-12)
    if not has_pooled_effect:
        assert town_effect.feature.levels == ["town 58", "town 59"]
        assert not data_warnings
