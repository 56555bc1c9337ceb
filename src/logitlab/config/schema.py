"""The pydantic schema that validates each composed config.

The defaults, and a comment on each setting, are in conf/.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# The parent of conf/ and data/: bundled/ in a wheel, or the repository root in a checkout.
_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
RESOURCE_DIRECTORY = (
    _BUNDLED_DIRECTORY if _BUNDLED_DIRECTORY.is_dir() else Path(__file__).parents[3]
)

MAX_TRIAL_COUNT = 10_000  # per sweep
DEFAULT_THRESHOLD = 0.5  # the default of model.threshold

METRIC_NAMES = (
    "loss",
    "accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "f1",
    "roc_auc",
    "average_precision",
)


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _convert_mapping_to_items(value: Any) -> Any:
    return list(value.items()) if isinstance(value, Mapping) else value


def _convert_bool_to_string(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


Proportion = Annotated[float, Field(ge=0, lt=1, strict=True)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
PenaltyStrength = Annotated[float, Field(ge=0, strict=True)]
PenaltyPath = Annotated[tuple[PenaltyStrength, ...], Field(min_length=1, max_length=1000)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]
# The maximum number of interactions to search for, "auto", or the pairs of columns to use.
InteractionSpec = (
    Annotated[int, Field(ge=0, strict=True)] | Literal["auto"] | tuple[tuple[str, str], ...]
)
ColumnKindName = Literal["numeric", "categorical", "date", "time", "list", "text", "ignored"]
_Level = Annotated[str, BeforeValidator(_convert_bool_to_string)]

# Mappings from column names are stored as tuples of items, so that a config is hashable.
_AS_ITEMS = BeforeValidator(_convert_mapping_to_items)
MonotonicConstraints = Annotated[tuple[tuple[str, Literal["up", "down"]], ...], _AS_ITEMS]
ColumnTypes = Annotated[tuple[tuple[str, ColumnKindName], ...], _AS_ITEMS]
ReferenceLevels = Annotated[tuple[tuple[str, _Level], ...], _AS_ITEMS]


class ConfigSection(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class ReadOptions(ConfigSection):
    """The parsing options that a file may leave ambiguous. None selects the default behavior."""

    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dayfirst: bool | None = None

    @property
    def decimal_mark(self) -> str | None:
        return {"point": ".", "comma": ",", None: None}[self.decimal]


class DatasetSettings(ReadOptions):
    name: str
    path: str | None = None
    target: str | None = None
    features: NameList | None = None
    drop: NameList | None = None
    keep: NameList | None = None
    types: ColumnTypes | None = None
    categorical: NameList | None = None
    text: NameList | None = None
    missing: Annotated[NameList, Field(max_length=100)] | None = None
    id: str | None = None
    weight: str | None = None
    positive: str | None = None

    @property
    def display_name(self) -> str:
        """The dataset's name, or the stem of the user's file."""
        if self.name != "file" or self.path is None:
            return self.name
        return Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", self.path)).stem


class ModelSettings(ConfigSection):
    name: Literal["auto", "softmax", "logistic"]
    alpha: PenaltyStrength | Literal["auto"]
    alphas: PenaltyPath | None = None
    l1_ratio: Annotated[float, Field(ge=0, le=1, strict=True)]
    init: Literal["zeros", "normal", "glorot"]
    class_weight: Literal["balanced"] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["accuracy", "balanced_accuracy", "f1"]
    miss_cost: Annotated[float, Field(ge=1e-6, le=1e6, strict=True)] | None = None

    @model_validator(mode="after")
    def _validate_miss_cost(self) -> Self:
        if self.miss_cost and self.threshold != DEFAULT_THRESHOLD:
            raise ValueError("model.miss_cost sets the threshold. Remove model.threshold.")
        if self.miss_cost and self.class_weight:
            raise ValueError(
                "model.miss_cost needs calibrated probabilities, which model.class_weight would "
                "bias. Remove model.class_weight."
            )
        return self

    @property
    def initial_threshold(self) -> float:
        """The decision threshold before any tuning by cross-validation."""
        if self.miss_cost:
            # At probability p, the expected cost is 1 - p for a positive prediction and
            # p * miss_cost for a negative one. They are equal at this threshold.
            return 1 / (1 + self.miss_cost)
        return DEFAULT_THRESHOLD if isinstance(self.threshold, str) else self.threshold


class OptimizerSettings(ConfigSection):
    name: Literal["sgd", "adam", "newton"]
    lr: Annotated[float, Field(gt=0, strict=True)]
    steps: PositiveCount
    epochs: PositiveCount | None = None
    batch_size: PositiveCount | None = None
    log_every: PositiveCount

    def compute_schedule(self, row_count: int) -> tuple[int, int]:
        """Return the step count and the logging interval in steps for a fit on `row_count` rows."""
        if self.epochs is None:
            return self.steps, self.log_every
        steps_per_epoch = math.ceil(row_count / (self.batch_size or row_count))
        return self.epochs * steps_per_epoch, steps_per_epoch


class FeatureSettings(ConfigSection):
    scale: bool
    basis: Literal["linear", "spline"]
    pairs: InteractionSpec = 0
    codes: bool = False
    min_level_count: Annotated[int, Field(ge=1, lt=2**31, strict=True)] = 5
    monotone: MonotonicConstraints | None = None
    log: NameList | None = None
    reference: ReferenceLevels | None = None


class SplitSettings(ConfigSection):
    test: Proportion
    folds: Annotated[int, Field(ge=0, le=100, strict=True)]
    validation: Proportion
    seed: Seed
    group: Literal[False] | str | None = None
    time: str | None = None

    @model_validator(mode="after")
    def _validate_split(self) -> Self:
        if self.folds == 1:
            raise ValueError(
                "Cross-validation needs 2 or more folds. Set split.folds to 0, or to 2 or more."
            )
        if self.folds and self.validation:
            raise ValueError("split.validation replaces cross-validation. Add split.folds=0.")
        if self.test + self.validation >= 1:
            raise ValueError("split.test and split.validation leave no rows to train on.")
        return self


class SelectionSettings(ConfigSection):
    metric: str
    rule: Literal["best", "one_se"]
    prefer_linear: bool

    @model_validator(mode="after")
    def _validate_metric(self) -> Self:
        if self.metric_name in METRIC_NAMES:
            return self
        message = f"select.metric={self.metric} is not valid."
        if self.metric.startswith("test_"):
            message += " Test metrics are never used for model selection."
        valid_metrics = ", ".join(f"val_{name}" for name in METRIC_NAMES)
        raise ValueError(f"{message} Use {valid_metrics}.")

    @property
    def metric_name(self) -> str:
        return self.metric.removeprefix("val_")


class RegistrySettings(ConfigSection):
    name: str | None = None
    enabled: bool
    promote: Literal["auto", "always", "never"]

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        name = self.name
        if name is not None and (not name.strip(". ") or set(name) & set("/:@")):
            raise ValueError(f"registry.name={name} needs a name with no '/', ':' or '@' in it.")
        return self


class TrackingSettings(ConfigSection):
    experiment: Annotated[str, Field(min_length=1, max_length=256)]


class SweepSettings(ConfigSection):
    trials: Annotated[int, Field(ge=1, le=MAX_TRIAL_COUNT)] | None = None
    seed: Seed
    skip: tuple[tuple[str, ...], ...] | None = None
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    cluster: str | None = None


class SelectedHyperparameters(ConfigSection):
    """The hyperparameters that cross-validation selected, which a refit reuses.

    Attributes:
        pairs: For each interaction, its two axes as (column, cycle), and its prior variance.
        factor: The multiplier on all prior variances.
        texts: For each text column, its name and the regularization strength of its tokens.
    """

    pairs: tuple[tuple[tuple[str, str | None], tuple[str, str | None], float], ...] = ()
    factor: float = 1
    texts: tuple[tuple[str, float], ...] = ()


class FitSettings(ConfigSection):
    """The settings that the solver needs.

    Attributes:
        recipe: The hyperparameters to reuse in a refit, or None to select them.
    """

    model: ModelSettings
    optimizer: OptimizerSettings
    select: SelectionSettings
    scale: bool
    seed: Seed
    pairs: InteractionSpec
    learns_smoothness: bool
    recipe: SelectedHyperparameters | None = None

    @property
    def searches_interactions(self) -> bool:
        are_interactions_fixed = self.recipe is not None or isinstance(self.pairs, tuple)
        return bool(self.pairs) and not are_interactions_fixed


class Config(ConfigSection):
    """The complete, validated settings of one trial."""

    dataset: DatasetSettings
    model: ModelSettings
    optimizer: OptimizerSettings
    features: FeatureSettings
    split: SplitSettings
    seed: Seed
    refit: bool
    select: SelectionSettings
    registry: RegistrySettings
    tracking: TrackingSettings
    sweep: SweepSettings
    report: bool
    show_rows: bool

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        has_validation = bool(self.split.folds or self.split.validation)
        if self.model.alpha == "auto" and self.optimizer.name != "newton":
            raise ValueError("model.alpha=auto needs the Newton solver. Add optimizer=newton.")
        if self.model.alphas and self.model.alpha != "auto":
            raise ValueError("model.alphas lists the values to search. Add model.alpha=auto.")
        for key, value in ("alpha", self.model.alpha), ("threshold", self.model.threshold):
            is_tuned = isinstance(value, str)
            if is_tuned and not has_validation:
                raise ValueError(f"model.{key}={value} needs cross-validation. Set split.folds=5.")
        if self.select.rule == "one_se" and not has_validation:
            raise ValueError("select.rule=one_se needs cross-validation. Set split.folds=5.")
        return self

    @property
    def learns_smoothness(self) -> bool:
        """Whether each spline, categorical feature and interaction learns a separate penalty."""
        model = self.model
        has_automatic_ridge = model.alpha == "auto" and not model.alphas and not model.l1_ratio
        return has_automatic_ridge and self.features.basis == "spline"

    @property
    def searches_path(self) -> bool:
        """Whether one penalty for all terms is selected along a regularization path."""
        return self.model.alpha == "auto" and not self.learns_smoothness

    @property
    def fit_settings(self) -> FitSettings:
        return FitSettings(
            model=self.model,
            optimizer=self.optimizer,
            select=self.select,
            scale=self.features.scale,
            seed=self.seed,
            pairs=self.features.pairs,
            learns_smoothness=self.learns_smoothness,
        )

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every value by its dotted key, with a config group's option under its name."""
        group_keys = {f"{group}.name": group for group in ("dataset", "model", "optimizer")}
        return {
            group_keys.get(key, key): value
            for key, value in flatten_mapping(self.model_dump(mode="json"))
        }


@dataclass(frozen=True)
class Trial:
    """One config to train.

    Attributes:
        name: The overrides that distinguish it from the other trials, or else from the defaults.
    """

    name: str
    config: Config


@dataclass(frozen=True)
class TrainingRequest:
    """The trials of one command or API call. `sweep_name` is None for a single run."""

    trials: list[Trial]
    sweep_name: str | None


def flatten_mapping(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
