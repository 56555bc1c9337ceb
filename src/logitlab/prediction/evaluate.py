"""Evaluate a saved model on a file, or compare two models on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from logitlab.analysis.assessment import Assessment
from logitlab.analysis.confidence_intervals import Estimate, estimate_metric_differences
from logitlab.analysis.subgroups import Subgroup, SubgroupAssignment, evaluate_subgroups
from logitlab.config.schema import ReadOptions
from logitlab.data.column_names import is_personal_id_name
from logitlab.errors import UserError
from logitlab.explain.sampling import WeightedSample
from logitlab.metadata import ModelMetadata
from logitlab.metrics import Predictions
from logitlab.monitoring.overlap import estimate_overlap
from logitlab.monitoring.stability import PredictionShift, StabilityIndex, compute_column_psis
from logitlab.prediction.evaluation_groups import (
    RowGroups,
    find_row_groups,
    list_id_columns,
    list_link_columns,
)
from logitlab.prediction.file_predictions import FilePredictions
from logitlab.prediction.predict import BatchPredictor
from logitlab.prediction.training_table import is_training_table
from logitlab.runtime.model import Model
from logitlab.runtime.normalization import find_columns, normalize_column_name

TARGET_KEY = "dataset.target"
WEIGHT_KEY = "dataset.weight"
GROUP_KEY = "split.group"
COLUMN_ROLE_KEYS = (TARGET_KEY, WEIGHT_KEY, GROUP_KEY)

# The other metrics are means over the classes, and are not comparable between class counts.
CLASS_INDEPENDENT_METRIC_NAMES = ("loss", "accuracy")


@dataclass(frozen=True)
class ModelEvaluation:
    """The results of one model on the file.

    Attributes:
        model: The model, with the positive class and the threshold that were evaluated.
        assessment: None if no row has a label that the model knows.
        subgroups: The subgroups of each `--by` column.
        shift: The change in the predicted probabilities since training.
        column_stability: The population stability index of each column.
        sample: A sample of the file's parsed rows.
        training_overlap: The estimated fraction of the rows that the model was trained on, or None
            if that is unknown.
    """

    name: str
    model: Model
    assessment: Assessment | None
    subgroups: dict[str, list[Subgroup]]
    shift: PredictionShift
    has_prediction_shift: bool
    column_stability: dict[str, StabilityIndex]
    sample: WeightedSample
    is_training_table: bool
    training_overlap: float | None
    notes: list[str]

    @property
    def has_drift(self) -> bool:
        """Whether the distribution of the predictions or of any column has shifted."""
        indices = filter(None, [self.shift.stability_index, *self.column_stability.values()])
        return self.has_prediction_shift or any(index.has_shifted for index in indices)


@dataclass(frozen=True)
class Evaluation:
    """The results of one or two models on a file.

    Attributes:
        digest: A short hash that distinguishes files.
        metric_differences: The second model's metrics minus the first's. Empty for one model.
        notes: The messages that are not specific to one of two models.
    """

    file_name: str
    row_count: int
    column_count: int
    digest: str
    model_evaluations: list[ModelEvaluation]
    metric_differences: dict[str, Estimate]
    notes: list[str]


def evaluate_models(
    models: Sequence[tuple[str, Model]],
    data: Path | pd.DataFrame,
    read_options: ReadOptions,
    roles: Mapping[str, str],
    subgroup_columns: Sequence[str],
) -> Evaluation:
    """Evaluate `models` on `data`, with the same labels, weights and groups for both.

    Args:
        models: One or two pairs of a display name and a model. The first is the reference: it
            determines the positive class and how subgroup columns are parsed.
        roles: The column of `data` for any of `COLUMN_ROLE_KEYS`. `split.group` may be "false",
            which makes all rows independent.
        subgroup_columns: The `--by` columns.
    """
    model_metadata = [ModelMetadata.from_model(model) for _, model in models]
    if TARGET_KEY not in roles:
        _require_same_target([model for _, model in models])
    _reject_id_subgroups(subgroup_columns, model_metadata)

    roles = dict(roles)
    has_independent_rows = roles.get(GROUP_KEY, "").lower() == "false"
    if has_independent_rows:
        del roles[GROUP_KEY]
    required_columns = [*roles.items(), *(("--by", name) for name in subgroup_columns)]
    for metadata in model_metadata:  # unlike an explicit weight column, this one is optional
        if WEIGHT_KEY in metadata.comparison_key:
            roles.setdefault(WEIGHT_KEY, metadata.comparison_key[WEIGHT_KEY])

    reference_model = models[0][1]
    index_names = list(map(str, data.index.names)) if isinstance(data, pd.DataFrame) else []
    id_columns = list_id_columns(reference_model, model_metadata, roles.get(GROUP_KEY), index_names)
    text_columns = _exclude_continuous_inputs([*id_columns, *subgroup_columns], reference_model)
    retained_columns = [*id_columns, *list_link_columns(model_metadata[0]), *subgroup_columns]
    create_predictor = partial(
        BatchPredictor, reference_model, data, read_options, text_columns, roles
    )
    reference_file = FilePredictions(create_predictor(), retained_columns, required_columns)
    files = [reference_file]
    for _, model in models[1:]:
        files.append(FilePredictions(BatchPredictor(model, data, read_options, (), roles)))

    groups = RowGroups(None, [])
    if reference_file.evaluation_mask.any() and not has_independent_rows:
        uses_links = GROUP_KEY not in roles
        groups = find_row_groups(reference_file, id_columns, uses_links, create_predictor)
    assignments = {
        name: reference_file.assign_subgroups(name, read_options, groups.group_ids)
        for name in subgroup_columns
    }

    evaluations = []
    for (name, model), file in zip(models, files, strict=True):
        is_training_data = is_training_table(model, data, read_options, roles, file.class_sizes)
        predictions = file.align_positive_class(reference_model)
        evaluations.append(
            _evaluate_model(
                name, file, predictions, groups.group_ids, assignments, is_training_data
            )
        )
    return _combine_evaluations(evaluations, files, reference_model, groups)


def _require_same_target(models: Sequence[Model]) -> None:
    if len({normalize_column_name(model.target) for model in models}) > 1:
        targets = " and ".join(repr(model.target) for model in models)
        raise UserError(
            f"The models predict different targets, {targets}. If these are equivalent, set "
            "dataset.target to the file's label column."
        )


def _reject_id_subgroups(
    subgroup_columns: Sequence[str], model_metadata: Sequence[ModelMetadata]
) -> None:
    """Raise UserError for a `--by` column of personal ids, which a report must not list."""
    entity_id_columns = [
        metadata.split_recipe["unit"]
        for metadata in model_metadata
        if metadata.split_recipe["unit"] and GROUP_KEY not in metadata.comparison_key
    ]
    for name in subgroup_columns:
        if is_personal_id_name(name) or find_columns([name], entity_id_columns):
            raise UserError(
                f"--by {name} would list personal ids. Choose a column that groups people."
            )


def _exclude_continuous_inputs(names: Sequence[str], model: Model) -> list[str]:
    continuous_names = [feature.name for feature in model.input_features if feature.is_continuous]
    return [name for name in names if not find_columns([name], continuous_names)]


def _evaluate_model(
    name: str,
    file: FilePredictions,
    predictions: Predictions,
    group_ids: np.ndarray | None,
    assignments: Mapping[str, SubgroupAssignment],
    is_training_data: bool,
) -> ModelEvaluation:
    """Evaluate `predictions`, which are those of `file` for the reference's positive class."""
    predictor = file.predictor
    model = predictor.model
    classes = list(model.classes)
    sample = predictor.sampler.sample

    assessment = None
    row_mask = file.evaluation_mask
    if row_mask.any():
        miss_cost = None
        if predictions.positive_index == model.positive_index:
            miss_cost = predictor.metadata.config["model"].get("miss_cost")
        assessment = Assessment(
            classes,
            predictions if row_mask.all() else predictions[row_mask],
            None if group_ids is None else group_ids[row_mask],
            miss_cost,
        )
    subgroups = {
        column: list(evaluate_subgroups(classes, predictions, group_ids, assignment))
        for column, assignment in assignments.items()
    }
    aligned_model = replace(
        model, positive_index=predictions.positive_index, threshold=predictions.threshold
    )
    return ModelEvaluation(
        name=name,
        model=aligned_model,
        assessment=assessment,
        subgroups=subgroups,
        shift=predictor.shift,
        has_prediction_shift=predictor.monitor.has_shifted,
        column_stability=compute_column_psis(model, sample),
        sample=sample,
        is_training_table=is_training_data,
        training_overlap=_estimate_training_overlap(file, is_training_data),
        notes=list(file.iter_notes()),
    )


def _estimate_training_overlap(file: FilePredictions, is_training_data: bool) -> float | None:
    """Return the fraction of the file's rows that the model was trained on, or None if unknown."""
    metadata = file.predictor.metadata
    config = metadata.config
    if is_training_data and config.get("refit") and not config["split"]["validation"]:
        return 1.0
    overlap = None
    if file.has_all_inputs and metadata.row_sketch:
        overlap = estimate_overlap(metadata.row_sketch, file.row_hashes)
    if is_training_data and not overlap:
        return min(1.0, metadata.row_count / len(file.row_hashes))
    return overlap


def _combine_evaluations(
    evaluations: Sequence[ModelEvaluation],
    files: Sequence[FilePredictions],
    reference_model: Model,
    groups: RowGroups,
) -> Evaluation:
    """Add the paired differences, and move the notes that all models share to the `Evaluation`."""
    shared_notes = [note for note in evaluations[0].notes if note in evaluations[-1].notes]
    model_evaluations = []
    for evaluation in evaluations:
        specific_notes = [note for note in evaluation.notes if note not in shared_notes]
        model_evaluations.append(replace(evaluation, notes=specific_notes))

    differences: dict[str, Estimate] = {}
    difference_notes: list[str] = []
    if len(files) > 1:
        differences, difference_notes = _compare_models(files, reference_model, groups.group_ids)
    reference_file = files[0]
    return Evaluation(
        file_name=reference_file.predictor.source.path.name,
        row_count=len(reference_file.predictions.labels),
        column_count=reference_file.head_frame.shape[1],
        digest=reference_file.digest,
        model_evaluations=model_evaluations,
        metric_differences=differences,
        notes=[*shared_notes, *groups.notes, *difference_notes],
    )


def _compare_models(
    files: Sequence[FilePredictions], reference_model: Model, group_ids: np.ndarray | None
) -> tuple[dict[str, Estimate], list[str]]:
    """Return the paired differences on the rows whose label both models know, and any notes."""
    first_file, second_file = files
    row_mask = first_file.evaluation_mask & second_file.evaluation_mask
    if not row_mask.any():
        return {}, []
    notes = []
    if (first_file.evaluation_mask != second_file.evaluation_mask).any():
        notes.append(
            f"The difference is on the {row_mask.sum():,} rows whose class both models know."
        )
    first = first_file.predictions[row_mask]
    second = second_file.align_positive_class(reference_model)[row_mask]
    differences = estimate_metric_differences(
        first, second, None if group_ids is None else group_ids[row_mask]
    )
    if len(first.log_probabilities) != len(second.log_probabilities):
        differences = {name: differences[name] for name in CLASS_INDEPENDENT_METRIC_NAMES}
    return differences, notes
