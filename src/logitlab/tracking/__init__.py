"""The MLflow store, its runs and its model registry. No other package writes to MLflow."""
