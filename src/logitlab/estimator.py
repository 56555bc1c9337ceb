"""`tune` as a scikit-learn estimator. See docs/python.md."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from logitlab.coefficients.table import COEFFICIENT_COLUMNS
from logitlab.config.compose import compose_api_call, flatten_settings
from logitlab.data.labels import match_classes
from logitlab.environment import apply_environment_defaults
from logitlab.errors import UserError, format_list
from logitlab.explain.contributions import explain_predictions
from logitlab.report.python_warnings import emit_training_warnings
from logitlab.report.training_summary import list_training_notes
from logitlab.runtime.frames import convert_to_pandas, is_dataframe
from logitlab.runtime.model import Label, Model
from logitlab.runtime.normalization import normalize_column_name, to_clean_string
from logitlab.training.best_model import BestModel
from logitlab.training.plan import InsufficientDataError
from logitlab.training.untracked import train_untracked_model
from logitlab.workflows.unpack import compute_coefficients, summarize_training

# A linear model with fixed ridge regularization, for a table too small for cross-validation.
FALLBACK_SETTINGS = {"optimizer": "newton", "model.alpha": 0.1, "split.test": 0, "split.folds": 0}


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier that selects the same model as `logitlab.tune`, without MLflow or any file.

    Args:
        settings: Config overrides with dotted or nested keys, as for `logitlab.tune`.

    Attributes:
        classes_: The sorted labels, with the dtype of `y`.
        model_: The fitted model.
        scores_: The final metrics by name, including `val_*` and `test_*`.
        coefficients_: The coefficient table. See docs/coefficients.md.
        notes_: The dropped columns and the findings.
    """

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.settings = settings

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select a model by cross-validation and fit it.

        A table that is too small for cross-validation gets a linear model with fixed
        regularization, and `notes_` says so.

        Args:
            X: Shape `(row_count, column_count)`. An unprocessed DataFrame, which may have text,
                dates and missing values, or a dense array, whose columns are named x0, x1, ...
            y: The labels, shape `(row_count,)`.
            sample_weight: Shape `(row_count,)`. An alternative to the setting `dataset.weight`.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: The input or `settings` is invalid, or `y` has labels that would be merged
                or parsed as missing, such as `yes` and `YES`.
            ArithmeticError: Every trial failed.

        Warns:
            TrainingWarning: As for `logitlab.train`.
        """
        if y is None:  # scikit-learn's estimator checks match this wording
            raise UserError("Classifier requires y to be passed, but the target y is None.")
        features = self._validate_input(X, reset=True)
        settings = flatten_settings(self.settings)
        labels = _convert_labels(y)
        check_consistent_length(features, labels, sample_weight)

        target = _make_unique_name(getattr(y, "name", None) or "y", features.columns)
        extra_columns = {target: labels}
        if sample_weight is not None:
            if settings.get("dataset.weight") is not None:
                raise UserError("Pass sample_weight or set dataset.weight, but not both.")
            sample_weight = column_or_1d(sample_weight, dtype=float)
            weight_column = _make_unique_name("sample_weight", [*features.columns, target])
            settings["dataset.weight"] = weight_column
            extra_columns[weight_column] = sample_weight

        frame = _append_columns(features, extra_columns)
        best_model, fallback_notes = _select_model(frame, target, settings)
        _check_labels_preserved(best_model.model, labels, sample_weight)

        coefficients = compute_coefficients(best_model)
        summary = summarize_training(best_model)
        self.classes_ = np.unique(labels)
        self.model_ = best_model.model
        self.scores_ = best_model.metrics | coefficients.metrics
        self.coefficients_ = coefficients.table[COEFFICIENT_COLUMNS]
        self.notes_ = list_training_notes(summary) + fallback_notes + coefficients.notes
        # The index in `model_.classes` of each of `classes_`. A class whose rows all have weight 0
        # is not in the model, and gets `len(model_.classes)`.
        class_names = list(map(to_clean_string, self.classes_))
        self._class_indices = match_classes(class_names, self.model_.classes)
        emit_training_warnings(summary.findings, summary.table)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the class probabilities of each row.

        Args:
            X: The columns that were passed to `fit`, in the same order.

        Returns:
            Shape `(row_count, class_count)`, in the order of `classes_`. A class whose training
            rows all had weight 0 has probability 0.
        """
        features = self._validate_input(X)
        probabilities = self.model_.predict(features).iloc[:, 1:].to_numpy(float)
        with_zero_column = np.pad(probabilities, [(0, 0), (0, 1)])
        return with_zero_column[:, self._class_indices]

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row.

        With two classes, this applies the model's decision threshold, so the result may differ
        from the argmax of `predict_proba`.

        Args:
            X: The columns that were passed to `fit`, in the same order.

        Returns:
            Values of `classes_`, shape `(row_count,)`.
        """
        features = self._validate_input(X)
        predictions = self.model_.predict(features).prediction
        model_class_indices = pd.Index(self.model_.classes).get_indexer(predictions)
        labels_in_model_order = self.classes_[np.argsort(self._class_indices, kind="stable")]
        return labels_in_model_order[model_class_indices]

    def explain(self, X: Any, reasons_for: Label | None = None) -> pd.DataFrame:
        """Decompose the logit of each row into additive feature contributions.

        Args:
            X: The columns that were passed to `fit`, in the same order.
            reasons_for: The class whose logit to explain. By default, each row's predicted class.

        Returns:
            A frame with the column `(baseline)`, and a column for each feature and each
            interaction, such as `age:sex`. Each row sums to the logit.
        """
        features = self._validate_input(X)
        return explain_predictions(self.model_, features, reasons_for)

    def _validate_input(self, X: Any, reset: bool = False) -> pd.DataFrame:
        """Return `X` as a frame with the training column names, assigned by position.

        `reset` records the column count and names, as in scikit-learn's `validate_data`.
        """
        if not reset:
            check_is_fitted(self)
        if is_dataframe(X):
            frame = validate_data(self, convert_to_pandas(X), reset=reset, skip_check_array=True)
        else:
            # Without dtype object, one string in a list would convert every number to a string.
            values = np.array(X, object) if isinstance(X, list) else X
            values = check_array(values, dtype=None, ensure_all_finite=False, estimator=self)
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = pd.DataFrame(values).infer_objects()
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        column_names = list(getattr(self, "feature_names_in_", default_names))
        return frame.set_axis(column_names, axis=1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


def _convert_labels(y: Any) -> np.ndarray:
    """Return `y` as a vector of the same dtype. `check_array` would convert Int64 to float."""
    if is_dataframe(y):
        y = np.column_stack([column.to_numpy() for _, column in convert_to_pandas(y).items()])
    elif isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        y = y if y.isna().any() else y.to_numpy()
    labels = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
    check_classification_targets(labels)
    return labels


def _make_unique_name(preferred_name: object, existing_names: Iterable[str]) -> str:
    """Append apostrophes to `preferred_name` until, normalized, it is none of `existing_names`."""
    normalized_names = set(map(normalize_column_name, existing_names))
    name = to_clean_string(preferred_name)
    while normalize_column_name(name) in normalized_names:
        name += "'"
    return name


def _append_columns(frame: pd.DataFrame, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return `frame` with `columns`. Its index is preserved, since it may hold entity IDs."""
    extended_frame = pd.concat([frame.reset_index(drop=True), pd.DataFrame(columns)], axis=1)
    extended_frame.index = frame.index
    return extended_frame


@apply_environment_defaults()
def _select_model(
    frame: pd.DataFrame, target: str, settings: dict[str, Any]
) -> tuple[BestModel, list[str]]:
    """Return the model that `tune` selects and no notes, or else the fallback model and a note."""
    try:
        request = compose_api_call(None, target, settings, "tune")
        return train_untracked_model(request.trials, frame), []
    except InsufficientDataError:
        request = compose_api_call(None, target, FALLBACK_SETTINGS | settings, None)
        note = "The table is too small for cross-validation, so the model has linear terms only."
        return train_untracked_model(request.trials, frame), [note]


def _check_labels_preserved(
    model: Model, labels: np.ndarray, sample_weight: np.ndarray | None
) -> None:
    """Raise UserError if `model` has fewer classes than there are labels with positive weight."""
    distinct_labels = np.unique(labels if sample_weight is None else labels[sample_weight > 0])
    if len(distinct_labels) > len(model.classes):
        raise UserError(
            f"y has the labels {format_list(distinct_labels)}, some of which would be merged into "
            "one class or parsed as missing values. Rename those labels."
        )
