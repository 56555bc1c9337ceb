"""Apply the promotion rules to a registered version, and move the champion alias if it wins."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from logitlab.promotion.rules import PromotionDecision, RegisteredVersion
from logitlab.runtime.model import Model
from logitlab.tracking import registry
from logitlab.tracking.locate import load_evaluated_model, load_model_directory
from logitlab.tracking.references import format_promote_command
from logitlab.tracking.store import Store

# Takes the champion's registered model and its evaluated model, which excluded the test rows.
PromotionRules = Callable[[Model, Model], PromotionDecision]


def apply_promotion_rules(
    store: Store, model_name: str, version_number: int, promote_mode: str, rules: PromotionRules
) -> RegisteredVersion:
    """Decide whether version `version_number` becomes the champion, and set the alias if so.

    `promote_mode` is the value of `registry.promote`. `always` and `never` override `rules`.
    """
    with store.create_lock():
        while True:
            previous_number = _get_champion_number(store, model_name)
            if previous_number == version_number:  # promoted by a command that was interrupted
                decision = PromotionDecision(True, "")
                break
            if promote_mode != "auto":
                reason = f"registry.promote is {promote_mode}."
                decision = PromotionDecision(promote_mode == "always", reason)
            elif previous_number is None:
                decision = PromotionDecision(True, "")
            else:
                decision = _compare_with_champion(store, model_name, previous_number, rules)
            # The lock is local, so decide again if another machine has moved the alias.
            if _get_champion_number(store, model_name) == previous_number:
                break
        if decision.should_promote and previous_number != version_number:
            registry.set_champion(
                store, model_name, version_number, previous_number, is_manual=False
            )
    return RegisteredVersion(
        name=model_name,
        number=version_number,
        champion_version=version_number if decision.should_promote else previous_number,
        previous_champion_version=previous_number,
        reason=decision.reason,
    )


def _get_champion_number(store: Store, model_name: str) -> int | None:
    return registry.get_champion_number(registry.find_registered_model(store, model_name))


def _compare_with_champion(
    store: Store, model_name: str, champion_number: int, rules: PromotionRules
) -> PromotionDecision:
    """Load the champion and apply `rules`, unless it is manually promoted or cannot be loaded."""
    version = store.client.get_model_version(model_name, str(champion_number))
    if registry.is_manually_promoted(version):
        command = format_promote_command(model_name, registry.AUTO_PROMOTION)
        return PromotionDecision(
            False, f"It was promoted by hand; `{command}` re-enables the promotion rules."
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        try:
            if registry.is_model_file_missing(store, version):
                return PromotionDecision(True, "The old champion's files are gone.")
            model_directory = registry.download_version(store, version, Path(temp_directory))
            champion = load_model_directory(model_directory)
            evaluated_champion = load_evaluated_model(model_directory)
        except ValueError as error:
            return PromotionDecision(False, f"The champion cannot be compared. {error}")
    return rules(champion, evaluated_champion)
