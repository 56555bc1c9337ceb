"""Time a path of 10 alphas x 5 folds, with scoring, against scikit-learn, glum and glmnet.

    python benchmarks/solver.py [TABLE ...] [--file PATH TARGET]... [--chart PNG]

logitlab's time is `fit_seconds` in a new process, so it includes tracing and compiling. Peers get
the table already standardized and encoded. Each peer tries its tolerances from loose to tight, and
qualifies at the first whose objective is within 1e-5 of logitlab's. A peer is stopped once it is
slower than one that has qualified.
"""

# The peers read the problem from a directory of raw float64 files:
#
#     y, fold   each row's label and fold
#     alphas    the path
#     x         the terms without the intercept, (term_count, row_count)
#     i, j      if present, x holds the values of a sparse matrix, at these rows and columns
#
# A peer writes `result`: its seconds, its selected alpha, and its coefficients at that alpha. They
# are (output_count, 1 + term_count), with the intercept first.

import argparse
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tables
from scipy import sparse
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

if TYPE_CHECKING:  # only the timed process imports logitlab
    from logitlab.design.design import Design

PEER_DIRECTORY = Path(__file__).parent / "peers"
TABLES = {
    "tall-softmax": lambda: tables.make_numeric_table(200_000, 54, 7, seed=11),
    "tall-binary": lambda: tables.make_numeric_table(500_000, 100, 2, seed=11),
    "categories": lambda: tables.make_categorical_table(
        300_000, [2500, 1500, 700, 250, 50], seed=11
    ),
    "categories-softmax": lambda: tables.make_categorical_table(
        100_000, [600, 300, 90], 6, seed=11
    ),
    "wide": lambda: tables.make_numeric_table(500, 5000, 2, seed=11),
    "many-classes": lambda: tables.make_numeric_table(20_000, 50, 100, seed=11),
    "square": lambda: tables.make_numeric_table(20_000, 500, 10, seed=11),
}
L1_RATIOS = (0.0, 1.0)
ALPHA_COUNT = 10
PEER_TIMEOUT_SECONDS = 60  # until one peer has qualified
OBJECTIVE_TOLERANCE = 1e-5  # how far a qualifying peer's objective may be above logitlab's
PEER_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6)
GLMNET_TOLERANCES = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10)
NARROW_TERM_THRESHOLD = 1000  # with fewer terms, newton-cd-gram runs first on a binary problem


class PeerResult(NamedTuple):
    seconds: float
    alpha: float
    coefficients: np.ndarray


class Comparison(NamedTuple):
    title: str
    logitlab_seconds: float
    fastest_peer: str
    peer_seconds: float


def run_logitlab(
    path: str, target: str, l1_ratio: float, directory: Path
) -> tuple[float, dict[float, np.ndarray]]:
    """Time the path search, and write the problem to `directory` for the peers.

    Returns:
        The seconds, and the full fit's coefficients at each alpha.
    """
    from logitlab.config.compose import compose_command_line
    from logitlab.solver.trial import fit_trial
    from logitlab.training.plan import plan_trials

    gc.set_threshold(2_000_000)  # as the command does
    arguments = [
        path,
        f"dataset.target={target}",
        "split.test=0",
        "optimizer=newton",
        f"model.l1_ratio={l1_ratio}",
    ]
    (trial,) = plan_trials(compose_command_line(arguments).trials)[0].trials
    design = trial.data.design
    alphas = choose_alphas(design, l1_ratio)
    model_config = trial.config.model.model_copy(update={"alpha": "auto", "alphas": tuple(alphas)})
    config = trial.config.model_copy(update={"model": model_config})
    with threadpool_limits(1, "blas"):
        fit_result = fit_trial(design, 1, config.fit_settings, lambda step, metrics: None)

    write_problem(design, alphas, directory)
    return fit_result.metrics["fit_seconds"], solve_path(design, alphas, l1_ratio)


def choose_alphas(design: Design, l1_ratio: float) -> list[float]:
    if not l1_ratio:
        bounds = (1, 1e-5)
    elif design.term_count > len(design.labels):
        bounds = (0.2, 0.005)
    else:
        bounds = (0.1, 1e-5)
    return np.geomspace(*bounds, ALPHA_COUNT).tolist()


def write_problem(design: Design, alphas: list[float], directory: Path) -> None:
    dense_block, *categorical_blocks = design.blocks
    row_indices = np.arange(len(design.labels))
    scaling = design.compute_scaling(standardize=True)
    dense_terms = design.to_scaled_dense(scaling, 0, np.arange(dense_block.term_count), row_indices)
    fold_sizes = np.diff(design.partition_offsets)
    arrays = {
        "y": design.labels,
        "fold": np.repeat(np.arange(len(fold_sizes)), fold_sizes),
        "alphas": alphas,
        "x": dense_terms[1:],
    }
    if dense_block.is_continuous.sum() < design.term_count / 2:  # a sparse matrix suits the peers
        dense_entries = sparse.coo_matrix(dense_terms[1:].T)
        level_columns = []
        for block in categorical_blocks:
            first_column = block.term_slice.start - 1  # without the intercept
            level_columns += [codes + first_column for codes in block.codes]
        level_rows = np.tile(row_indices, len(level_columns))
        arrays["i"] = np.concatenate([dense_entries.row, level_rows])
        arrays["j"] = np.concatenate([dense_entries.col, *level_columns])
        arrays["x"] = np.concatenate([dense_entries.data, np.ones(len(level_rows))])
    for name, array in arrays.items():
        np.asarray(array, np.float64).tofile(directory / name)


def solve_path(design: Design, alphas: list[float], l1_ratio: float) -> dict[float, np.ndarray]:
    """Solve the path again, untimed, for the coefficients on the peers' terms at every alpha."""
    from logitlab.solver.newton import NewtonSolver
    from logitlab.solver.objective import Problem

    link = "sigmoid" if design.class_count == 2 else "softmax"
    problem = Problem(design, link, l1_ratio, should_standardize=True, is_balanced=False)
    coefficients_by_alpha = {}
    with ThreadPoolExecutor(2) as executor, threadpool_limits(1, "blas"):
        solver = NewtonSolver(problem, executor)
        for alpha in alphas:
            stored_coefficients = solver.solve_at_alpha(alpha, is_coarse=False).coefficients[0]
            coefficients_by_alpha[alpha] = standardize_coefficients(design, stored_coefficients)
    return coefficients_by_alpha


def standardize_coefficients(design: Design, stored_coefficients: np.ndarray) -> np.ndarray:
    intercept, effects = design.build_effects(stored_coefficients)
    coefficients = np.zeros(stored_coefficients.shape)
    for effect in effects:
        term_slice = design.feature_slices[effect.feature.name]
        scale = design.standardization.scale[term_slice]
        coefficients[:, term_slice] = effect.coefficients.T * scale
    coefficients[:, 0] = intercept
    return coefficients


def compute_objective(
    directory: Path, coefficients: np.ndarray, alpha: float, l1_ratio: float
) -> float:
    """Compute the elastic-net objective on all rows of the problem in `directory`."""
    labels = np.fromfile(directory / "y").astype(int)
    values = np.fromfile(directory / "x")
    if (directory / "i").exists():
        row_indices = np.fromfile(directory / "i").astype(int)
        column_indices = np.fromfile(directory / "j").astype(int)
        terms = sparse.csr_matrix((values, (row_indices, column_indices)))
    else:
        terms = values.reshape(-1, len(labels)).T

    coefficients = coefficients.reshape(-1, terms.shape[1] + 1)
    penalized = coefficients[:, 1:]
    logits = terms @ penalized.T + coefficients[:, 0]
    if len(coefficients) == 1:
        logits = np.c_[np.zeros_like(logits), logits]
    loss = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()
    penalty = l1_ratio * np.abs(penalized).sum() + (1 - l1_ratio) / 2 * (penalized**2).sum()
    return loss + alpha * penalty


def iter_peers(l1_ratio: float, is_binary: bool, is_narrow: bool) -> Iterator[str]:
    """Yield the applicable peers, the likely fastest first, so that slow ones are stopped early."""
    is_ridge = not l1_ratio
    is_gram_first = is_binary and is_narrow
    if is_gram_first:
        yield "newton-cd-gram"
    if is_ridge:
        yield from ("lbfgs", "newton-cg")
    if shutil.which("Rscript"):
        yield "glmnet"
    else:
        print("  glmnet skipped: R is not installed", flush=True)
    if not is_gram_first:
        yield "newton-cd-gram"
    yield "newton-cd"
    if is_binary:
        yield from ("glum", "liblinear")
    yield "saga"
    if is_ridge:
        yield from ("newton-cholesky", "sag")


def run_peer(
    peer: str, tolerance: float, l1_ratio: float, directory: Path, timeout: float
) -> PeerResult | None:
    """Run one peer's path search. Return None if it fails or exceeds `timeout` seconds."""
    if peer == "glmnet":
        script = ["Rscript", PEER_DIRECTORY / "glmnet.R"]
    else:
        script = [sys.executable, PEER_DIRECTORY / "path.py"]
    command = [str(argument) for argument in (*script, directory, l1_ratio, tolerance, peer)]
    result_path = directory / "result"
    result_path.unlink(missing_ok=True)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        process.stdout.readline()  # "ready", after its imports and its reading
        try:
            process.wait(timeout + 1)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            print(f"  {peer:16} tol {tolerance:.0e}  stopped after {timeout:.1f} s", flush=True)
            return None
    if process.returncode or not result_path.exists():
        print(f"  {peer:16} tol {tolerance:.0e}  failed", flush=True)
        return None
    values = np.fromfile(result_path)
    return PeerResult(seconds=values[0], alpha=values[1], coefficients=values[2:])


def measure_peer(
    peer: str,
    l1_ratio: float,
    directory: Path,
    coefficients_by_alpha: dict[float, np.ndarray],
    timeout: float,
) -> float | None:
    """Return the seconds of `peer` at its loosest qualifying tolerance, or None if it has none."""
    alphas = np.array(list(coefficients_by_alpha))
    for tolerance in GLMNET_TOLERANCES if peer == "glmnet" else PEER_TOLERANCES:
        result = run_peer(peer, tolerance, l1_ratio, directory, timeout)
        if result is None:
            return None
        alpha = alphas[np.abs(np.log(alphas / result.alpha)).argmin()]
        peer_objective = compute_objective(directory, result.coefficients, alpha, l1_ratio)
        objective = compute_objective(directory, coefficients_by_alpha[alpha], alpha, l1_ratio)
        print(
            f"  {peer:16} tol {tolerance:.0e} {result.seconds:6.2f} s   at alpha {alpha:.1e}: "
            f"objective {peer_objective:.8f}, ours {objective:.8f}",
            flush=True,
        )
        if peer_objective <= objective + OBJECTIVE_TOLERANCE:
            return result.seconds
    return None


def compare_solvers(table_name: str, path: str, target: str, l1_ratio: float) -> Comparison:
    title = f"{table_name}, {'lasso' if l1_ratio else 'ridge'}"
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            future = executor.submit(run_logitlab, path, target, l1_ratio, directory)
            seconds, coefficients_by_alpha = future.result()
        print(f"{title}\n  logitlab {seconds:24.2f} s", flush=True)

        fastest_peer = "(timeout; no peer qualified)"
        fastest_seconds = PEER_TIMEOUT_SECONDS
        output_count, term_count = next(iter(coefficients_by_alpha.values())).shape
        is_narrow = term_count < NARROW_TERM_THRESHOLD
        for peer in iter_peers(l1_ratio, is_binary=output_count == 1, is_narrow=is_narrow):
            peer_seconds = measure_peer(
                peer, l1_ratio, directory, coefficients_by_alpha, timeout=fastest_seconds
            )
            if peer_seconds is not None and peer_seconds < fastest_seconds:
                fastest_peer = peer
                fastest_seconds = peer_seconds
    print(f"  => {fastest_seconds / seconds:.1f}x against {fastest_peer}", flush=True)
    return Comparison(title, seconds, fastest_peer, fastest_seconds)


def save_chart(comparisons: list[Comparison], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 0.42 * len(comparisons) + 1), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(comparisons))
    titles, logitlab_seconds, peers, peer_seconds = zip(*comparisons, strict=True)

    logitlab_bars = axes.barh(positions - 0.2, logitlab_seconds, 0.4, label="logitlab")
    axes.bar_label(logitlab_bars, fmt=" %.1f", size=8)
    peer_bars = axes.barh(positions + 0.2, peer_seconds, 0.4, color="0.7", label="fastest peer")
    labels = [f" {seconds:.1f} {peer}" for peer, seconds in zip(peers, peer_seconds, strict=True)]
    axes.bar_label(peer_bars, labels, size=8)
    axes.set(
        yticks=positions,
        yticklabels=titles,
        xlabel=f"seconds for {ALPHA_COUNT} penalties x 5 folds",
        xlim=(0, 1.45 * max(peer_seconds)),
    )
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--file", nargs=2, action="append", default=[], metavar=("PATH", "TARGET"))
    parser.add_argument("--chart", metavar="PNG")
    arguments = parser.parse_args()
    table_names = arguments.tables
    if not table_names and not arguments.file:
        table_names = list(TABLES)

    comparisons = []
    with tempfile.TemporaryDirectory() as temp_directory:
        path = f"{temp_directory}/table.parquet"
        for table_name in table_names:
            TABLES[table_name]().to_parquet(path)
            for l1_ratio in L1_RATIOS:
                comparisons.append(compare_solvers(table_name, path, "y", l1_ratio))
    for path, target in arguments.file:
        for l1_ratio in L1_RATIOS:
            comparisons.append(compare_solvers(Path(path).stem, path, target, l1_ratio))
    if arguments.chart:
        save_chart(comparisons, arguments.chart)


if __name__ == "__main__":
    main()
