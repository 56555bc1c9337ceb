"""Run a zoo trial under Hydra's default multirun: a full fit and five folds, with Adam.

The training loop is a `tf.function`, and metrics are logged with MLflow's fluent API.
"""

import argparse
from functools import cache
from typing import NamedTuple

import hydra
import mlflow
import numpy as np
import pandas as pd
import tensorflow as tf
from omegaconf import DictConfig
from sklearn.model_selection import KFold, train_test_split

STEP_COUNT = 3000
LOG_INTERVAL = 300
FOLD_COUNT = 5
RIDGE_ALPHA = 0.001
# Keras's defaults for Adam.
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-7


class Fit(NamedTuple):
    """The rows of one fit. Features include the intercept's column, and labels are one-hot."""

    training_features: np.ndarray
    training_labels: np.ndarray
    validation_features: np.ndarray
    validation_labels: np.ndarray


class AdamState(NamedTuple):
    """Three tensors of shape `(term_count, class_count)`."""

    coefficients: tf.Tensor
    first_moment: tf.Tensor
    second_moment: tf.Tensor


@tf.function(reduce_retracing=True)
def run_adam_steps(
    state: AdamState,
    features: tf.Tensor,
    labels: tf.Tensor,
    learning_rate: tf.Tensor,
    last_step: tf.Tensor,
) -> AdamState:
    """Run the LOG_INTERVAL steps after `last_step`, on the ridge-penalized mean log loss."""
    coefficients, first_moment, second_moment = state
    for step in tf.range(last_step + 1, last_step + (LOG_INTERVAL + 1)):
        residuals = tf.nn.softmax(features @ coefficients) - labels
        loss_gradient = tf.matmul(features, residuals, transpose_a=True) / tf.reduce_sum(labels)
        gradient = loss_gradient + RIDGE_ALPHA * coefficients
        first_moment += (1 - BETA_1) * (gradient - first_moment)
        second_moment += (1 - BETA_2) * (gradient**2 - second_moment)
        step_size = learning_rate * tf.sqrt(1 - BETA_2**step) / (1 - BETA_1**step)
        coefficients -= step_size * first_moment / (tf.sqrt(second_moment) + EPSILON)
    return AdamState(coefficients, first_moment, second_moment)


@cache
def prepare_fits(path: str) -> list[Fit]:
    """Return the full fit, which is validated on its own training rows, and then the folds."""
    zoo, _ = train_test_split(pd.read_csv(path), test_size=0.2, random_state=0)
    features = zoo.iloc[:, 1:-1].to_numpy(float)
    labels = pd.get_dummies(zoo["type"]).to_numpy("float32")
    all_indices = np.arange(len(zoo))
    splits = [(all_indices, all_indices), *KFold(FOLD_COUNT).split(features)]
    fits = []
    for training_indices, validation_indices in splits:
        training_features = features[training_indices]
        standardized = (features - training_features.mean(axis=0)) / training_features.std(axis=0)
        design = np.c_[np.ones(len(zoo)), standardized].astype("float32")
        fits.append(
            Fit(
                design[training_indices],
                labels[training_indices],
                design[validation_indices],
                labels[validation_indices],
            )
        )
    return fits


def compute_loss_and_accuracy(fit: Fit, state: AdamState) -> tuple[float, float]:
    log_probabilities = tf.nn.log_softmax(fit.validation_features @ state.coefficients).numpy()
    loss = -(log_probabilities * fit.validation_labels).sum(axis=1).mean()
    accuracy = (log_probabilities.argmax(axis=1) == fit.validation_labels.argmax(axis=1)).mean()
    return float(loss), float(accuracy)


def compute_metrics(fits: list[Fit], states: list[AdamState]) -> dict[str, float]:
    (loss, accuracy), *fold_metrics = map(compute_loss_and_accuracy, fits, states, strict=True)
    val_loss, val_accuracy = np.mean(fold_metrics, axis=0).tolist()
    return {"loss": loss, "accuracy": accuracy, "val_loss": val_loss, "val_accuracy": val_accuracy}


@hydra.main(version_base="1.3")
def run_trial(config: DictConfig) -> None:
    fits = prepare_fits(config.path)
    zeros = tf.zeros((fits[0].training_features.shape[1], fits[0].training_labels.shape[1]))
    states = [AdamState(zeros, zeros, zeros)] * len(fits)
    learning_rate = tf.constant(config.lr)
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        mlflow.log_metrics(compute_metrics(fits, states), 0)
        for step in range(0, STEP_COUNT, LOG_INTERVAL):
            last_step = tf.constant(float(step))
            for index, fit in enumerate(fits):
                states[index] = run_adam_steps(
                    states[index],
                    fit.training_features,
                    fit.training_labels,
                    learning_rate,
                    last_step,
                )
            mlflow.log_metrics(compute_metrics(fits, states), step + LOG_INTERVAL)


if __name__ == "__main__":
    # Since Python 3.14, argparse rejects one of Hydra's help texts, which is not a string.
    argparse.ArgumentParser._check_help = lambda *_: None
    run_trial()
