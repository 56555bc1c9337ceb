"""The coefficient table, with standard errors, confidence intervals and p-values."""
