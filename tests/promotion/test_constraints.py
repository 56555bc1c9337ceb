import numpy as np
import pandas as pd
import pytest
from support import NEWTON_SETTINGS, SPLINE_SETTINGS, make_interaction_data, train_model

from logitlab.promotion.constraints import find_monotonic_violations

INTERACTION = {"features.pairs": [["a", "b"]]}


def is_increasing_by_brute_force(model, frame, column_name):
    """Return whether `p_1` of 300 rows never decreases over 60 values of one column."""
    values = np.linspace(frame[column_name].min(), frame[column_name].max(), 60)
    rows = pd.concat([frame[:300].assign(**{column_name: value}) for value in values])
    probabilities = model.predict(rows, {}).p_1.to_numpy().reshape(len(values), -1)
    return bool(np.diff(probabilities, axis=0).min() > -1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        NEWTON_SETTINGS,
        NEWTON_SETTINGS | {"model.name": "softmax"},
        NEWTON_SETTINGS | INTERACTION,
        SPLINE_SETTINGS,
        SPLINE_SETTINGS | INTERACTION | {"features.monotone": {"a": "up", "c": "up"}},
    ],
)
def test_monotonic_violations_match_a_brute_force_search(settings):
    frame, _ = make_interaction_data(1500)
    model = train_model(frame, settings).model
    expected = [name for name in "abc" if not is_increasing_by_brute_force(model, frame, name)]
    assert find_monotonic_violations(model, dict.fromkeys("abc", "up"), 1) == expected
    assert find_monotonic_violations(model, dict.fromkeys("abc", "down"), 0) == expected
    assert find_monotonic_violations(model, {"a": "down", "absent": "up"}, 1) == ["a"]
