"""Contributions, feature importance and shape functions of a fitted model."""
