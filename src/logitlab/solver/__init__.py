"""The objective and its optimizers.

This is the only package that imports TensorFlow. It does not depend on MLflow.
"""
