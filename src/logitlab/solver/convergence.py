"""The messages for a fit that diverged or did not converge."""

from logitlab.config.schema import FitSettings
from logitlab.solver.objective import FinalState
from logitlab.solver.result import DivergenceError


def build_divergence_error(symptom: str, step: int, settings: FitSettings) -> DivergenceError:
    """Build the error for a diverged fit. `symptom` completes the clause "the loss ..."."""
    remedy = "Lower optimizer.lr"
    if not settings.scale:
        remedy += " or set features.scale=true"
    return DivergenceError(f"Diverged: the loss {symptom} by step {step:,}. {remedy}.")


def build_convergence_notes(state: FinalState, settings: FitSettings) -> list[str]:
    """Return a note with the cause and remedy if `state` has not converged, or else no notes."""
    if state.is_separable:
        return [
            "Some rows are perfectly separable, so without regularization there is no optimum: "
            "some coefficients would grow without bound. Set model.alpha above 0."
        ]
    if state.has_converged:
        return []
    violation = f"{state.kkt_violation:.2g}"
    if settings.learns_smoothness:  # `kkt_violation` then holds the optimality gap
        return [f"Did not converge: the loss is about {violation} above the optimum."]

    if settings.optimizer.name == "newton":
        remedy = "A larger model.alpha makes the optimum easier to reach."
    elif settings.model.alpha:
        remedy = "optimizer=newton finds the optimum exactly."
    else:
        remedy = (
            "More steps lower the loss. Without regularization it decreases indefinitely if a "
            "class is separable; model.alpha above 0 gives it an optimum."
        )
    return [f"Did not converge (largest gradient {violation}). {remedy}"]


def build_search_budget_note(last_alpha: float) -> str:
    """Return the note for a regularization path that ran out of passes at its best point."""
    return (
        f"The search for model.alpha spent its budget at {last_alpha:.3g}, while the loss was "
        "still decreasing. To continue, list smaller values in model.alphas."
    )
