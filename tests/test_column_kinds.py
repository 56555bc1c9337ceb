"""Column kinds: their capabilities, their identity and their stored names."""

import copy
import json
import pickle
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from support import REPOSITORY_ROOT

from logitlab.config.schema import ColumnKindName
from logitlab.errors import UserError
from logitlab.runtime.column import Column
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import CATEGORICAL, DATE, KINDS_BY_NAME, LIST, NUMERIC, TEXT, TIME
from logitlab.runtime.serialization import load_model


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ("is_continuous", {NUMERIC, DATE, TIME}),
        ("is_temporal", {DATE, TIME}),
        ("has_trend", {NUMERIC, DATE}),
        ("has_levels", {CATEGORICAL}),
        ("has_options", {LIST}),
        ("is_tokenized", {TEXT}),
    ],
)
def test_capability_is_set_for_the_expected_kinds(capability, expected):
    assert {kind for kind in KINDS_BY_NAME.values() if getattr(kind, capability)} == expected


def test_kinds_format_as_their_config_values():
    config_values = set(get_args(ColumnKindName)) - {"ignored"}
    assert {f"{kind}" for kind in KINDS_BY_NAME.values()} == config_values


@pytest.mark.parametrize("kind", KINDS_BY_NAME.values(), ids=str)
def test_pickle_and_deepcopy_preserve_identity(kind):
    feature = Feature("x", kind)
    for clone in pickle.loads(pickle.dumps(feature)), copy.deepcopy(feature):
        assert clone.kind is kind
        assert clone == feature


@pytest.mark.parametrize(
    ("kind", "text"), [(NUMERIC, "1.5"), (DATE, "2024-02-13"), (TIME, "09:30")], ids=str
)
def test_formatting_inverts_parsing(kind, text):
    column = Column("x", kind)
    [value] = column.parse_values(pd.Series([text]))
    assert column.format_value(value) == text
    assert column.format_value(np.nan) == "nan"


def test_loading_an_unknown_kind_raises_user_error(tmp_path):
    stored = json.loads((REPOSITORY_ROOT / "tests/formats/1/artifacts/model.json").read_text())
    stored["effects"][0]["feature"]["kind"] = "image"
    path = tmp_path / "model.json"
    path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"kind.*'image'"):
        load_model(path)
