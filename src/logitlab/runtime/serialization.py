"""Read and write model.json.

Each `_*_KEYS` table maps a stored key to the attribute that holds it. The keys never change, even
if the attributes are renamed. A key that an older file lacks leaves its attribute at the default.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .effects import Effect, create_effect
from .errors import UserError
from .feature import Feature
from .grids import Axis, Grid
from .kinds import KINDS_BY_NAME, ColumnKind
from .model import Model

FORMAT_VERSION = 3
MODEL_FILE = "model.json"
# Saved with a refitted model: the fit that excluded the test rows.
EVALUATED_MODEL_FILE = "scored.json"

_FEATURE_KEYS = {
    "name": "name",
    "kind": "kind",
    "decimal": "decimal",
    "unit": "unit",
    "dayfirst": "dayfirst",
    "percent": "scales_percent",
    "censored": "allows_censored",
    "century": "century_start",
    "yearfirst": "yearfirst",
    "has_offset": "has_utc_offset",
    "epoch_scale": "epoch_scale",
    "cycles": "cycles",
    "flagged": "has_missing_indicator",
    "levels": "levels",
    "pooled": "has_pooled_level",
    "knots": "knots",
    "special": "sentinel_values",
    "blanks": "missing_sentinels",
    "bounds": "clip_bounds",
    "limits": "outlier_limits",
    "words": "tokens",
    "log": "uses_log",
    "interval": "interval_columns",
    "pruned": "has_pruned_levels",
    "folds_i": "normalizes_dotted_i",
    "separator": "separator",
    "option": "list_option",
}
_EFFECT_KEYS = {"feature": "feature", "weights": "coefficients", "means": "term_means"}
_AXIS_KEYS = {
    "column": "column",
    "knots": "knots",
    "codes": "sentinel_count",
    "cycle": "cycle",
    "straight": "is_linear",
    "levels": "level_codes",
}
_GRID_KEYS = {"axes": "axes", "heights": "node_values", "average": "mean_logits"}
_MODEL_KEYS = {
    "target": "target",
    "classes": "classes",
    "link": "link",
    "positive": "positive_index",
    "threshold": "threshold",
    "columns": "training_columns",
    "intercept": "intercept",
    "effects": "effects",
    "grids": "grids",
    "about": "metadata",
}
_KEYS_BY_TYPE = {Feature: _FEATURE_KEYS, Effect: _EFFECT_KEYS, Axis: _AXIS_KEYS, Grid: _GRID_KEYS}


def serialize_attributes(value: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `value` under their stored `keys`."""
    return {key: getattr(value, attribute) for key, attribute in keys.items()}


def map_to_attributes(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of `stored` under their attribute names.

    Raises:
        UserError: If `stored` has a key outside `keys`, as ignoring it could change predictions.
    """
    if unknown_keys := stored.keys() - keys.keys():
        raise UserError(
            f"This model has an unknown key ({min(unknown_keys)!r}). Upgrade logitlab to read it."
        )
    return {keys[key]: value for key, value in stored.items()}


def to_serializable(value: Any) -> Any:
    """Convert a model component or a NumPy value, as the `default` hook of `json.dumps`."""
    for component_type, keys in _KEYS_BY_TYPE.items():
        if isinstance(value, component_type):
            return serialize_attributes(value, keys)
    return value.name if isinstance(value, ColumnKind) else value.tolist()


def save_model(model: Model, path: Path) -> None:
    stored = {"format": FORMAT_VERSION, **serialize_attributes(model, _MODEL_KEYS)}
    path.write_text(json.dumps(stored, default=to_serializable), encoding="utf-8")


def load_model(path: Path) -> Model:
    """Load the model at `path`. Raise UserError if it is damaged or requires a later release."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = stored.pop("format")
        if version > FORMAT_VERSION:
            raise UserError(f"This model has format {version}. Upgrade logitlab to read it.")
        stored["intercept"] = np.array(stored["intercept"])
        stored["effects"] = [_deserialize_effect(effect) for effect in stored["effects"]]
        stored["grids"] = [_deserialize_grid(grid) for grid in stored.get("grids", ())]
        return Model(**map_to_attributes(stored, _MODEL_KEYS))
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or train again.") from error


def _deserialize_kind(name: str) -> ColumnKind:
    if name not in KINDS_BY_NAME:
        raise UserError(
            f"This model has an unknown column kind ({name!r}). Upgrade logitlab to read it."
        )
    return KINDS_BY_NAME[name]


def _deserialize_feature(stored: dict[str, Any]) -> Feature:
    # Releases before 0.4 stored no `folds_i`, and did not normalize the dotted i.
    fields = {"folds_i": False} | stored
    fields["kind"] = _deserialize_kind(stored["kind"])
    return Feature(**map_to_attributes(fields, _FEATURE_KEYS))


def _deserialize_effect(stored: dict[str, Any]) -> Effect:
    fields = stored | {
        "feature": _deserialize_feature(stored["feature"]),
        "weights": np.array(stored["weights"]),
        "means": np.array(stored["means"]),
    }
    return create_effect(**map_to_attributes(fields, _EFFECT_KEYS))


def deserialize_axis(stored: dict[str, Any]) -> Axis:
    """Return the `Axis` for `stored`, with its lists as tuples so that it is hashable."""
    fields = stored | {"knots": tuple(stored["knots"]), "levels": tuple(stored["levels"])}
    return Axis(**map_to_attributes(fields, _AXIS_KEYS))


def _deserialize_grid(stored: dict[str, Any]) -> Grid:
    fields = stored | {
        "heights": np.array(stored["heights"]),
        "average": np.array(stored["average"]),
        "axes": [deserialize_axis(axis) for axis in stored["axes"]],
    }
    return Grid(**map_to_attributes(fields, _GRID_KEYS))
