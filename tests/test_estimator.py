"""`Classifier`, the scikit-learn estimator."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from support import make_customers, make_interaction_data, run_process

import logitlab
from logitlab import Classifier
from logitlab.runtime.kinds import CATEGORICAL, NUMERIC

# Reduces tune's grid to one trial, without cross-validation.
FAST_SETTINGS = {
    "features.basis": "linear",
    "model.l1_ratio": 0,
    "model.alpha": 0.01,
    "split.folds": 0,
}
# With LOGITLAB_CHECKS=all, scikit-learn's estimator checks run on the default settings.
ESTIMATOR_CHECK_SETTINGS = None if os.environ.get("LOGITLAB_CHECKS") == "all" else FAST_SETTINGS
EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "duplicate rows count once"
}
UNTRACKED_FIT_SCRIPT = """
import sys
from sklearn.datasets import load_iris
import logitlab

X, y = load_iris(return_X_y=True)
print(logitlab.Classifier().fit(X, y).score(X, y))
assert "mlflow" not in sys.modules
assert "Classifier" in dir(logitlab)
"""


def split_target(frame):
    return frame.drop(columns="y"), frame.y


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dropped columns:logitlab.TrainingWarning")
@parametrize_with_checks(
    [Classifier(ESTIMATOR_CHECK_SETTINGS)],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
    xfail_strict=True,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_column_names_follow_scikit_learn_conventions():
    check_dataframe_column_names_consistency("Classifier", Classifier(FAST_SETTINGS))


@pytest.mark.slow
def test_an_unpickled_classifier_matches_tune(cli_runner):
    frame, _ = make_interaction_data(900)
    sample_weight = pd.Series(1 + frame.index % 3)
    # With a reversed index, aligning `sample_weight` by label would give a different model.
    X, y = split_target(frame.set_axis(frame.index[::-1]))
    classifier = pickle.loads(pickle.dumps(Classifier().fit(X, y, sample_weight=sample_weight)))
    settings = {"dataset.weight": "sample_weight", "report": False}
    tuned = logitlab.tune(frame.assign(sample_weight=sample_weight), "y", settings)

    test_frame, oracle_loss = make_interaction_data(3000, seed=1)
    X_test, y_test = split_target(test_frame)
    probabilities = classifier.predict_proba(X_test)
    np.testing.assert_allclose(probabilities, tuned.predict(X_test).iloc[:, 1:])
    assert log_loss(y_test, probabilities) < 1.1 * oracle_loss
    pd.testing.assert_frame_equal(classifier.explain(X_test, 1), tuned.explain(X_test, 1))
    assert "a:b" in classifier.explain(X_test)
    assert classifier.scores_["test_loss"] == pytest.approx(tuned.scores["test_loss"])


@pytest.mark.slow
def test_fit_writes_no_file_and_does_not_import_mlflow():
    result = run_process("-c", UNTRACKED_FIT_SCRIPT, command=[sys.executable])
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) > 0.95
    assert not list(Path().iterdir())


def make_customers_with_noise():
    """Return `X`, with missing values and an uninformative column `noise`, and `y`."""
    X, y = split_target(make_customers())
    X["noise"] = np.random.default_rng(5).normal(size=len(X))
    X.loc[::9, "age"] = np.nan
    return X, y


@pytest.mark.slow
def test_works_with_cross_validation_grid_search_and_permutation_importance():
    X, y = make_customers_with_noise()
    assert cross_val_score(Classifier(FAST_SETTINGS), X, y, cv=2, scoring="roc_auc").min() > 0.75

    grid = {"settings": [FAST_SETTINGS | {"dataset.features": ["noise"]}, FAST_SETTINGS]}
    search = GridSearchCV(Classifier(), grid, cv=2, scoring="neg_log_loss").fit(X, y)
    assert search.best_params_ == {"settings": FAST_SETTINGS}

    importances = permutation_importance(search.best_estimator_, X, y, random_state=0)
    ranked_columns = X.columns[importances.importances_mean.argsort()]
    assert (ranked_columns[0], ranked_columns[-1]) == ("noise", "age")


def test_works_in_a_pipeline():
    X, y = make_customers_with_noise()
    X = X[["age", "income"]]
    pipeline = make_pipeline(StandardScaler(), Classifier(FAST_SETTINGS)).fit(X, y)
    assert list(pipeline[-1].explain(X.to_numpy())) == ["(baseline)", "x0", "x1"]
    unscaled_classifier = Classifier(FAST_SETTINGS).fit(X, y)
    assert (pipeline.predict(X) == unscaled_classifier.predict(X)).mean() > 0.98


def test_concurrent_fits_do_not_share_settings():
    X, y = split_target(make_customers())

    def fit_without_column(name):
        return Classifier(FAST_SETTINGS | {"dataset.drop": [name]}).fit(X, y)

    with ThreadPoolExecutor(3) as pool:
        classifiers = pool.map(fit_without_column, X.columns)
        for name, classifier in zip(X.columns, classifiers, strict=True):
            assert list(classifier.explain(X)) == ["(baseline)", *X.columns.drop(name)]


@pytest.mark.parametrize("classes", [("b", "C", "10", "9"), (10, -1, 9, 2), (3.0, 1.0, 0.0, 2.0)])
def test_labels_keep_their_type_and_a_zero_weight_class_is_never_predicted(classes):
    X, default_labels = split_target(make_customers(class_count=4, noise_scale=0.2))
    X = X.rename(columns={"age": "Y", "income": "y'"})  # collide with generated target names
    class_indices = default_labels.str.removeprefix("k").astype(int)
    y = np.array(classes)[class_indices]
    zero_weight_class = classes[1]
    has_weight = y != zero_weight_class

    classifier = Classifier(FAST_SETTINGS).fit(X, y, sample_weight=has_weight)

    probabilities = classifier.predict_proba(X)
    predictions = classifier.predict(X)
    assert classifier.classes_.tolist() == sorted(classes)
    assert (predictions == classifier.classes_[probabilities.argmax(axis=1)]).all()
    assert not probabilities[:, sorted(classes).index(zero_weight_class)].any()
    assert (predictions == y)[has_weight].mean() > 0.7


def test_list_input_keeps_numeric_columns_and_predict_applies_the_threshold():
    X, y = split_target(make_customers())
    rows = X.to_numpy().tolist()
    classifier = Classifier(FAST_SETTINGS | {"model.miss_cost": 4}).fit(rows, y)
    kinds = [feature.kind for feature in classifier.model_.features]
    assert kinds == [NUMERIC, NUMERIC, CATEGORICAL]
    exceeds_threshold = classifier.predict_proba(rows)[:, 1] > 0.2  # 1 / (1 + miss_cost)
    assert ((classifier.predict(rows) == "yes") == exceeds_threshold).all()


def test_a_table_too_small_for_cross_validation_gets_the_fallback_model():
    classifier = Classifier().fit([[1.5], [8.0]], ["a", "b"])
    assert classifier.predict([[0], [8]]).tolist() == ["a", "b"]
    assert "too small for cross-validation" in " ".join(classifier.notes_)


@pytest.mark.parametrize("invalid_label", ["YES", "n/a"])
def test_labels_that_would_be_merged_or_parsed_as_missing_are_rejected(invalid_label):
    X, y = split_target(make_customers())
    with pytest.raises(logitlab.UserError, match=f"{invalid_label}.*merged"):
        Classifier(FAST_SETTINGS).fit(X, y.mask(y.index < 50, invalid_label))
