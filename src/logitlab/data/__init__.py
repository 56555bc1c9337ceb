"""Type inference, label encoding, duplicate and leakage screening, and the data split."""
