"""Expand a sweep into the configs of its trials, by grid search or quasi-random search.

Composition is slow, so Hydra composes once per combination of config group options. The other
swept values are assigned to that config in place.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from logitlab.config.schema import MAX_TRIAL_COUNT, SweepSettings
from logitlab.config.validation import validate_section
from logitlab.errors import UserError

# Points that map to the same discrete values are discarded, so more are drawn than are needed.
MAX_DRAWS_PER_TRIAL = 20


def expand_sweep(
    config_loader: ConfigLoader, base_config: DictConfig, arguments: list[str]
) -> Iterator[tuple[DictConfig, list[str]]]:
    """Yield the config and the overrides of each trial.

    A yielded config is mutated for later trials, so the caller must copy what it needs.

    Args:
        config_loader: Hydra's config loader.
        base_config: The config that Hydra composed without the swept overrides.
        arguments: The overrides of the sweep. The last one for each key applies.
    """
    parser = OverridesParser.create(config_loader=config_loader)
    overrides_by_key = {
        override.key_or_group: override for override in parser.parse_overrides(arguments)
    }
    overrides = list(overrides_by_key.values())
    swept_keys = {override.key_or_group for override in overrides if override.is_sweep_override()}
    settings = _get_sweep_settings(base_config, swept_keys)
    # An entry of sweep.skip applies only if its last key is swept.
    skipped_combinations = [
        set(combination)
        for combination in settings.skip or ()
        if combination and combination[-1].partition("=")[0] in swept_keys
    ]
    config_groups = base_config.hydra.runtime.choices.keys() | set(config_loader.list_groups(""))
    swept_value_keys = swept_keys - config_groups
    # Hydra merges a dict into the composed value, so each dict choice needs its own composition.
    is_assignable = [
        override.key_or_group in swept_value_keys and not _has_dict_choice(override)
        for override in overrides
    ]

    config_cache: dict[tuple[str, ...], DictConfig] = {}
    override_cache: dict[str, Override] = {}
    for combination in _generate_combinations(overrides, settings):
        if any(skipped <= set(combination) for skipped in skipped_combinations):
            continue
        assignments = list(itertools.compress(combination, is_assignable))
        cache_key = tuple(argument for argument in combination if argument not in assignments)
        if cache_key not in config_cache:
            config_cache[cache_key] = config_loader.load_sweep_config(
                base_config, list(combination)
            )
        config = config_cache[cache_key]
        for assignment in assignments:
            if assignment not in override_cache:
                override_cache[assignment] = parser.parse_override(assignment)
            override = override_cache[assignment]
            OmegaConf.update(config, override.key_or_group, override.value())
        yield config, list(combination)


def _get_sweep_settings(base_config: DictConfig, swept_keys: set[str]) -> SweepSettings:
    """Return the validated sweep section. Neither it nor the tracking section may be swept."""
    for key in swept_keys:
        if key.startswith(("sweep.", "tracking.")):
            raise UserError(f"{key} applies to the whole sweep, so it takes one value.")
    values = OmegaConf.to_container(base_config.get("sweep", OmegaConf.create()), resolve=True)
    return validate_section(SweepSettings, values, "sweep.")


def _has_dict_choice(override: Override) -> bool:
    if not override.is_choice_sweep():
        return False
    return any(isinstance(value, dict) for value in override.sweep_iterator())


def _generate_combinations(
    overrides: list[Override], settings: SweepSettings
) -> Iterable[tuple[str, ...]]:
    """Return each trial's KEY=VALUE arguments: the grid, or `settings.trials` points of it."""
    grid_size = math.prod(map(_count_values, overrides))
    if settings.trials is not None and grid_size > settings.trials:
        return _sample_combinations(overrides, settings.trials, settings.seed)
    if grid_size == math.inf:
        raise UserError(
            "interval(...) is continuous, so the sweep requires sweep.trials. "
            "Add sweep.trials=40 to sample 40 points."
        )
    if not 0 < grid_size <= MAX_TRIAL_COUNT:
        raise UserError(
            f"This sweep has {grid_size:,} trials. It needs from 1 to {MAX_TRIAL_COUNT:,}; "
            "sweep.trials=100 samples 100 of them."
        )
    return itertools.product(*map(_list_choices, overrides))


def _sample_combinations(
    overrides: list[Override], trial_count: int, seed: int
) -> list[tuple[str, ...]]:
    """Return up to `trial_count` distinct combinations from a scrambled Halton sequence."""
    from scipy.stats import qmc

    swept_indices = [
        index for index, override in enumerate(overrides) if override.is_sweep_override()
    ]
    points = qmc.Halton(len(swept_indices), rng=seed).random(MAX_DRAWS_PER_TRIAL * trial_count)
    combinations: dict[tuple[str, ...], None] = {}  # an ordered set
    for point in points:
        quantiles = dict(zip(swept_indices, point.tolist(), strict=True))
        combination = tuple(
            _select_choice(override, quantiles.get(index, 0))
            for index, override in enumerate(overrides)
        )
        combinations[combination] = None
        if len(combinations) == trial_count:
            break
    return list(combinations)


def _count_values(override: Override) -> float:
    """Return the number of values that `override` takes, which is infinite for an interval."""
    if override.is_interval_sweep():
        return math.inf
    if override.is_range_sweep():
        sweep: Any = override.value()
        if not sweep.step:
            raise UserError(f"{override.input_line} has a step of zero.")
        return max(0, math.ceil((sweep.stop - sweep.start) / sweep.step))
    return len(_list_choices(override))


def _list_choices(override: Override) -> list[str]:
    """Return a KEY=VALUE argument for each value of a discrete `override`."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def _select_choice(override: Override, quantile: float) -> str:
    """Return the KEY=VALUE argument at `quantile`, in [0, 1), of the values of `override`."""
    if override.is_range_sweep():
        sweep: Any = override.value()
        value = sweep.start + sweep.step * int(quantile * _count_values(override))
    elif override.is_interval_sweep():
        value = _interpolate_interval(override, quantile)
    else:
        choices = _list_choices(override)
        return choices[int(quantile * len(choices))]
    formatted_value = str(value) if isinstance(value, int) else f"{value:.5g}"
    return f"{override.get_key_element()}={formatted_value}"


def _interpolate_interval(override: Override, quantile: float) -> float:
    """Return the `quantile` of a uniform distribution, or a log-uniform one with the tag log.

    An interval of integers includes its upper bound.
    """
    interval: Any = override.value()
    is_integer = isinstance(interval.start, int)
    low = interval.start
    high = interval.end + 1 if is_integer else interval.end
    value: float
    if "log" in interval.tags:
        if min(low, high) <= 0:
            raise UserError(f"{override.input_line} needs positive bounds for a log scale.")
        value = low * (high / low) ** quantile
    else:
        value = low + quantile * (high - low)
    return math.floor(value) if is_integer else value
