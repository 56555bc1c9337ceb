"""The design matrix: feature preprocessing, and the term blocks that encode the features."""
