"""Parse raw columns, encode them as features and compute predictions.

Training encodes its rows with this package, and each saved model contains a copy of it under
another name. Its imports are therefore relative, prediction requires only NumPy and pandas, and it
runs on Python 3.11. The prediction for a row never depends on the other rows.
"""
