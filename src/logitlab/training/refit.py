"""Refit the best trial's hyperparameters with the test rows, and attach the model's metadata."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from logitlab.analysis import findings
from logitlab.analysis.findings import Finding, FindingKind
from logitlab.config.schema import Config
from logitlab.data.input_formats import record_input_formats
from logitlab.data.split import Split
from logitlab.design.builder import build_design
from logitlab.metadata import ModelMetadata
from logitlab.monitoring.drift import build_drift_profile
from logitlab.monitoring.overlap import build_sketch, hash_inputs
from logitlab.monitoring.stability import build_reference_population
from logitlab.training.best_model import BestModel, TrainingFit
from logitlab.training.executor import Executor, TrialEnded, TrialFailure
from logitlab.training.forward_validation import FitFunction, run_forward_validation


def refit_best_model(
    best_model: BestModel, execute: Executor, on_event: Callable[[], None]
) -> BestModel:
    """Return `best_model` with its forward validation, and with the model to register.

    The metrics remain those of the evaluated model. `on_event` is called after every event of
    `execute`, heartbeats included, so that the caller can flush its runs during a long fit.
    """
    data = best_model.trial.data
    fit_split = partial(_fit_split, best_model, execute, on_event)
    best_model = run_forward_validation(best_model, data.table, data.split, fit_split)
    if best_model.trial.config.refit:
        best_model = _refit_with_test_rows(best_model, fit_split)
    metadata = _build_metadata(best_model)
    return replace(best_model, model=replace(best_model.model, metadata=metadata.as_json()))


def _fit_split(
    best_model: BestModel, execute: Executor, on_event: Callable[[], None], split: Split
) -> TrainingFit | TrialFailure:
    """Fit the hyperparameters of `best_model` to the training rows of another `split`."""
    trial_data = best_model.trial.data
    table = trial_data.table.exclude_columns(
        best_model.final_fit.unused_text_columns, "its tokens add too little"
    )
    design = build_design(table, split, trial_data.encoding)
    data = replace(trial_data, table=table, split=split, design=design)
    trial = replace(
        best_model.trial,
        config=_build_refit_config(best_model),
        data=data,
        selected_hyperparameters=best_model.fit_result.selected_hyperparameters,
    )
    for event in execute([trial]):
        on_event()
        if isinstance(event, TrialEnded):
            result = event.result
    if isinstance(result, TrialFailure):
        return result
    return TrainingFit(data, result, best_model.final_fit.is_balanced)


def _build_refit_config(best_model: BestModel) -> Config:
    """Return the best trial's config, with the `alpha` and threshold that validation selected."""
    config = best_model.trial.config
    overrides: dict[str, float | None] = {
        "threshold": best_model.model.threshold,
        "miss_cost": None,
    }
    if not config.learns_smoothness:
        overrides |= {"alpha": best_model.alpha, "alphas": None}
    return config.model_copy(update={"model": config.model.model_copy(update=overrides)})


def _refit_with_test_rows(best_model: BestModel, fit_split: FitFunction) -> BestModel:
    """Return `best_model` with the refit as its final fit, or with a finding if that fails."""
    split = best_model.trial.data.split
    refit_split = split.build_refit_split()
    if len(refit_split.non_test_indices) == split.training_row_count:  # no row to add
        return best_model
    refit = fit_split(refit_split)
    if isinstance(refit, TrialFailure):
        message = f"{refit.reason} So the model is the evaluated one, fitted without the test rows."
        finding = Finding(FindingKind.FAILED_REFIT, message)
        return replace(best_model, findings=[*best_model.findings, finding])
    # Nonconvergence is reported once: for the evaluated fit if it has notes, or else for the refit.
    convergence_notes = () if best_model.fit_result.notes else refit.fit_result.notes
    refit_findings = findings.report_nonconvergence(convergence_notes, is_refit=True)
    return replace(
        best_model,
        final_fit=refit,
        model=refit.build_model(),
        findings=[*best_model.findings, *refit_findings],
    )


def _build_metadata(best_model: BestModel) -> ModelMetadata:
    config = best_model.trial.config
    table = best_model.trial.data.table
    split = best_model.trial.data.split
    model = best_model.model
    training_indices = best_model.final_fit.training_indices
    split_settings = config.split.model_dump(exclude={"group", "time"})
    return ModelMetadata(
        table_name=table.name,
        metrics=best_model.metrics,
        baseline_comparison=best_model.baseline_comparison,
        suspected_leaks=list(best_model.suspected_leaks),
        comparison_key={"digest": split.table_digest, **table.roles, **split_settings},
        split_recipe=split.recipe,
        is_headerless=not table.has_header,
        config=config.model_dump(mode="json", exclude={"sweep"}),
        row_count=len(training_indices),
        drift_profile=build_drift_profile(model.features, table.frame, training_indices),
        population_profile=build_reference_population(
            model, best_model.final_fit.sample_training_rows(model)
        ),
        class_sizes=list(table.class_counts.values()),
        row_sketch=build_sketch(hash_inputs(model, table.frame)[training_indices]),
        input_formats=record_input_formats(model.minimal_model.input_features, table.source_frame),
    )
