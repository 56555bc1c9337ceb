"""Train the zoo classifier in a conventional eager loop, and log and register it with MLflow."""

import sys

import mlflow
import pandas as pd
import tensorflow as tf

LEARNING_RATE = 0.01
STEP_COUNT = 3000
LOG_INTERVAL = 300

zoo = pd.read_csv(sys.argv[1])
features = zoo.iloc[:, 1:-1].to_numpy("float32")
labels, classes = pd.factorize(zoo["type"], sort=True)
model = tf.keras.Sequential(
    [tf.keras.Input(features.shape[1:]), tf.keras.layers.Dense(len(classes))]
)
optimizer = tf.keras.optimizers.Adam(LEARNING_RATE)
with mlflow.start_run():
    mlflow.log_params({"lr": LEARNING_RATE, "steps": STEP_COUNT})
    for step in range(STEP_COUNT + 1):
        with tf.GradientTape() as tape:
            logits = model(features)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        if step % LOG_INTERVAL == 0:
            accuracy = (logits.numpy().argmax(axis=1) == labels).mean()
            mlflow.log_metrics({"loss": float(loss), "accuracy": accuracy}, step)
    mlflow.tensorflow.log_model(model, name="model", registered_model_name="eager")
