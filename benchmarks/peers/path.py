"""Time one scikit-learn or glum path search, in a separate process.

    python benchmarks/peers/path.py DIRECTORY L1_RATIO TOLERANCE PEER

`benchmarks/solver.py` runs this, and describes the files in DIRECTORY.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

JOB_COUNT = 2


def read_terms(directory: Path, row_count: int) -> np.ndarray | sparse.csr_matrix:
    """Read the terms as a float32 matrix, (row_count, term_count)."""
    values = np.fromfile(directory / "x")
    if not (directory / "i").exists():
        return np.ascontiguousarray(values.reshape(-1, row_count).T, np.float32)
    row_indices = np.fromfile(directory / "i").astype(np.int32)
    column_indices = np.fromfile(directory / "j").astype(np.int32)
    return sparse.csr_matrix((values.astype(np.float32), (row_indices, column_indices)))


def main(directory: Path, l1_ratio: float, tolerance: float, peer: str) -> None:
    labels = np.fromfile(directory / "y")
    fold_indices = np.fromfile(directory / "fold")
    alphas = np.fromfile(directory / "alphas")
    row_count = len(labels)
    terms = read_terms(directory, row_count)
    if peer == "glum":
        from glum import GeneralizedLinearRegressorCV
    else:  # start the workers, and let them import scikit-learn, before the timer starts
        Parallel(JOB_COUNT)(delayed(LogisticRegressionCV)() for _ in range(8))
    print("ready", flush=True)

    start_time = time.perf_counter()
    folds = PredefinedSplit(fold_indices)
    if peer == "glum":
        model = GeneralizedLinearRegressorCV(
            family="binomial",
            l1_ratio=l1_ratio,
            alphas=alphas,
            cv=folds,
            gradient_tol=tolerance,
            n_jobs=JOB_COUNT,
        ).fit(terms, labels.astype(np.float32))
        alpha = model.alpha_
    else:
        model = LogisticRegressionCV(
            alphas=alphas * row_count,  # its loss is a sum over the rows, not a mean
            l1_ratios=[l1_ratio],
            cv=folds,
            solver=peer,
            scoring="neg_log_loss",
            tol=tolerance,
            max_iter=10_000,
            n_jobs=JOB_COUNT,
            use_legacy_attributes=False,
        ).fit(terms, labels)
        alpha = model.alpha_ / row_count
    seconds = time.perf_counter() - start_time

    coefficients = np.c_[np.atleast_1d(model.intercept_), np.atleast_2d(model.coef_)]
    np.r_[seconds, alpha, coefficients.ravel()].astype(float).tofile(directory / "result")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
