"""Tune an iris classifier with GridSearchCV, and log and register it with MLflow's autolog."""

import sys

import mlflow
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

mlflow.sklearn.autolog(registered_model_name="grid")
iris = pd.read_csv(sys.argv[1])
training_features, test_features, training_labels, test_labels = train_test_split(
    iris.iloc[:, :4], iris["species"], test_size=0.2
)
parameter_grid = {"logisticregression__C": np.logspace(-3, 3, 20)}
with mlflow.start_run():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, parameter_grid, scoring="neg_log_loss")
    search.fit(training_features, training_labels)
    search.score(test_features, test_labels)
