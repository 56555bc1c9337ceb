"""Convert a `BestModel` to the inputs of the promotion, coefficients and report packages."""

from functools import partial

from logitlab.coefficients.table import (
    CoefficientInputs,
    CoefficientSummary,
    summarize_coefficients,
)
from logitlab.promotion.comparison import Candidate
from logitlab.promotion.verify import verify_saved_model
from logitlab.report import training_summary
from logitlab.report.training_summary import TrainingSummary
from logitlab.runtime.model import Model
from logitlab.training.best_model import BestModel, TrainingFit, predict_rows
from logitlab.training.pruning import find_zero_levels


def verify_against_fit(model: Model, fit: TrainingFit) -> None:
    """Raise ServiceError unless `model`, saved and loaded, predicts as `fit` does."""
    verify_saved_model(
        model,
        fit.data.table,
        fit.training_indices,
        fit.data.design,
        fit.fit_result.coefficients[0],
        fit.grids,
    )


def build_candidate(best_model: BestModel) -> Candidate:
    """Return the input of the promotion rules. `best_model` must come from `refit_best_model`."""
    data = best_model.trial.data
    config = best_model.trial.config
    return Candidate(
        model=best_model.model,
        table=data.table,
        split=data.split,
        training_row_count=len(best_model.final_fit.training_indices),
        metrics=best_model.metrics,
        baseline_comparison=best_model.baseline_comparison,
        suspected_leaks=best_model.suspected_leaks,
        partition=best_model.partition,
        row_indices=best_model.row_indices,
        predictions=best_model.predictions,
        predict_rows=partial(predict_rows, best_model.evaluated_model, data.table),
        selection_metric=config.select.metric_name,
        monotonic_directions=dict(config.features.monotone or ()),
    )


def compute_coefficients(best_model: BestModel) -> CoefficientSummary:
    """Return the coefficient table of the model to register."""
    trial = best_model.trial
    fitted_model = best_model.fitted_model
    inputs = CoefficientInputs(
        model=best_model.model,
        fitted_model=fitted_model,
        design=best_model.final_fit.data.design,
        zero_level_masks={
            effect.feature.name: find_zero_levels(fitted_model, effect)
            for effect in fitted_model.effects
        },
        fold_design=trial.data.design,
        fit_result=best_model.fit_result,
        alpha=best_model.alpha,
        table=trial.data.table,
        config=trial.config,
    )
    return summarize_coefficients(inputs)


def summarize_training(best_model: BestModel) -> TrainingSummary:
    """Return the summary that the terminal, the run's page, the report and the Python API show."""
    data = best_model.trial.data
    refit_row_count = len(best_model.final_fit.training_indices) if best_model.is_refitted else None
    return TrainingSummary(
        model=best_model.model,
        config=best_model.trial.config,
        table=data.table,
        fit_result=best_model.fit_result,
        alpha=best_model.alpha,
        metrics=best_model.metrics,
        partition=best_model.partition,
        predictions=best_model.predictions,
        findings=best_model.findings,
        data_lines=training_summary.describe_data(data),
        forward_lines=training_summary.describe_forward_validation(
            best_model.forward_validation, best_model.partition, best_model.predictions
        ),
        refit_lines=training_summary.describe_refit(data.split.training_row_count, refit_row_count),
    )
