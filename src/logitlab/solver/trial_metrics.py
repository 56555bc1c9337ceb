"""The training metrics, validation metrics and model selection statistics of a solver state."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from logitlab.config.schema import FitSettings
from logitlab.metrics import Predictions, compute_z_score, to_signed_metric
from logitlab.solver.convergence import build_divergence_error
from logitlab.solver.objective import FinalState, Problem, SolverState
from logitlab.solver.result import FoldPredictor, GridsByFit

LEARNING_CURVE_METRICS = ("loss", "accuracy")


def compute_validation_metrics(
    out_of_fold: Predictions, metric_names: Iterable[str]
) -> dict[str, float]:
    """Compute the metrics `metric_names` under their logged names, which start with `val_`."""
    metrics = out_of_fold.compute_metrics(metric_names)
    return {f"val_{name}": value for name, value in metrics.items()}


class TrialEvaluator:
    """Evaluates the solver states of one problem.

    `out_of_fold` is always a state's out-of-fold predictions, or None without validation rows.
    """

    def __init__(
        self, problem: Problem, positive_index: int, settings: FitSettings, executor: Executor
    ) -> None:
        self.problem = problem
        self.settings = settings
        self.executor = executor
        self.predictor = FoldPredictor(problem.design, problem.link, positive_index)

    def compute_metrics(
        self, state: SolverState, metric_names: Iterable[str]
    ) -> tuple[dict[str, float], Predictions | None]:
        """Compute the validation metrics `metric_names`, and the training loss and accuracy.

        If `model.threshold` names a metric, all of them use the threshold that maximizes it.

        Returns:
            The metrics, and `out_of_fold` with the threshold that they use.

        Raises:
            DivergenceError: A metric is not finite.
        """
        coefficients = state.coefficients
        grids = state.grids if isinstance(state, FinalState) else ()
        model = self.settings.model
        threshold = model.initial_threshold
        out_of_fold = None
        if isinstance(model.threshold, str):
            out_of_fold = self.predictor.predict_out_of_fold(coefficients, threshold, grids)
            if out_of_fold:
                threshold = out_of_fold.find_best_threshold(model.threshold)
                out_of_fold = replace(out_of_fold, threshold=threshold)

        # Expensive training metrics are computed concurrently with the validation metrics.
        training_future = None
        if self.problem.is_large or grids:
            training_future = self.executor.submit(
                self._compute_training_metrics, coefficients, threshold, grids
            )
        if out_of_fold is None:
            out_of_fold = self.predictor.predict_out_of_fold(coefficients, threshold, grids)
        # Validation metrics come first: MLflow's comparison page opens on the first logged metric.
        metrics = compute_validation_metrics(out_of_fold, metric_names) if out_of_fold else {}
        if training_future:
            metrics |= training_future.result()
        else:
            metrics |= self._compute_training_metrics(coefficients, threshold, grids)

        if not np.isfinite(list(metrics.values())).all():
            raise build_divergence_error("became infinite or NaN", state.step, self.settings)
        return metrics, out_of_fold

    def _compute_training_metrics(
        self, coefficients: np.ndarray, threshold: float, grids: GridsByFit
    ) -> dict[str, float]:
        with np.errstate(all="ignore"):  # a worker thread has its own error state
            predictions = self.predictor.predict_training_rows(coefficients, threshold, grids)
            return predictions.compute_metrics(LEARNING_CURVE_METRICS)

    def compute_fold_metric_values(self, out_of_fold: Predictions | None) -> list[float]:
        """Compute the selection metric on each fold that defines it."""
        if out_of_fold is None:
            return []
        return self.predictor.compute_metric_by_fold(out_of_fold, self.settings.select.metric_name)

    def compute_one_se_limit(
        self, metrics: dict[str, float], out_of_fold: Predictions | None
    ) -> float | None:
        """Return the selection metric, made worse by its standard error over the folds.

        Return None unless `select.rule` is `one_se` and `metrics` has the selection metric.
        """
        select = self.settings.select
        value = metrics.get(f"val_{select.metric_name}")
        if select.rule != "one_se" or value is None:
            return None
        fold_values = self.compute_fold_metric_values(out_of_fold)
        standard_error = 0.0
        if len(fold_values) > 1:
            standard_error = float(np.std(fold_values, ddof=1) / np.sqrt(len(fold_values)))
        return value - to_signed_metric(select.metric_name, standard_error)

    def compute_loss_improvement(
        self, out_of_fold: Predictions | None
    ) -> tuple[float | None, float | None]:
        """Return the baseline's validation loss minus the model's, and its z-score."""
        if out_of_fold is None:
            return None, None
        baseline_losses, model_losses = self.predictor.compare_with_baseline(
            out_of_fold, self.problem.is_balanced
        )
        improvements = baseline_losses - model_losses
        sample_weight = out_of_fold.sample_weight
        group_ids = self.problem.design.get_group_ids(self.predictor.validation_slice)
        z_score = compute_z_score(improvements, sample_weight, group_ids)
        return float(np.average(improvements, weights=sample_weight)), z_score
