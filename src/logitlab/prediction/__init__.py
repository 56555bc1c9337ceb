"""Batch prediction and evaluation with a saved model."""
