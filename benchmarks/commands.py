"""Time whole commands and their peers, in one temporary directory with an existing store.

    python benchmarks/commands.py [small] [files] [evaluation] [parsing] [scaling] [sweeps] [entry_points]

With no argument, every benchmark runs. A time is the median of three runs, or a single run for a
slow command. Memory is the peak resident set size. A ratio is the time relative to a baseline.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()
PEER_DIRECTORY = BENCHMARK_DIRECTORY / "peers"
REPOSITORY_ROOT = BENCHMARK_DIRECTORY.parent
ZOO_PATH = REPOSITORY_ROOT / "data/zoo.csv"
IRIS_PATH = REPOSITORY_ROOT / "data/iris.csv"

PYTHON = [sys.executable]
LOGITLAB = [*PYTHON, "-m", "logitlab"]
SKLEARN_PIPELINE = [*PYTHON, PEER_DIRECTORY / "pipeline.py"]
IMPORT_TENSORFLOW = [*PYTHON, "-c", "import tensorflow"]

READ_RUN_COUNT = 5
READ_TIMER_TEMPLATE = """
import time, pandas
from peers.known_format import read_formatted_csv
from logitlab.config.schema import DatasetSettings
from logitlab.data.table import read_table
start_time = time.perf_counter()
{statement}
print(time.perf_counter() - start_time)
"""
TENSORFLOW_PREDICT_CODE = """
import mlflow, numpy
mlflow.pyfunc.load_model("models:/eager/1").predict(numpy.ones((101, 16)))
"""
MEDIAN_FIT_SECONDS_CODE = """
import mlflow
runs = mlflow.search_runs(experiment_names=["logitlab"], max_results=9)
print(runs["metrics.fit_seconds"].median())
"""
CLASSIFIER_FIT_TEMPLATE = """
import logitlab, pandas
features = pandas.read_csv({path!r})
labels = features.pop("y")
logitlab.Classifier().fit(features, labels)
"""
GENERATOR_CALL_BY_SHAPE = {
    "tiny, 80 x 4": "make_numeric_table(80, 4, 3, seed=31)",
    "tall, 300,000 x 18": "make_mixed_table(300_000, seed=31)",
    "wide, 400 x 2,500": "make_numeric_table(400, 2500, 2, seed=31)",
    "6,000 x 15, 40 classes": "make_numeric_table(6000, 15, 40, seed=31)",
    "20,000 texts": "make_text_table(20_000, seed=31)",
}


class Measurement(NamedTuple):
    seconds: float
    megabytes: float


def run_command(command: list, expected_exit_code: int = 0) -> Measurement:
    """Run `command` once, and return its wall time and its peak memory."""
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        assert os.waitstatus_to_exitcode(wait_status) == expected_exit_code, log.read()
    return Measurement(seconds, usage.ru_maxrss / 1024)


def time_command(
    title: str,
    command: list,
    baseline: Measurement | None = None,
    expected_exit_code: int = 0,
    run_count: int = 3,
) -> Measurement:
    """Print and return the median measurement of `run_count` runs of `command`."""
    measurements = [run_command(command, expected_exit_code) for _ in range(run_count)]
    seconds = statistics.median(measurement.seconds for measurement in measurements)
    megabytes = statistics.median(measurement.megabytes for measurement in measurements)
    ratio = f"{seconds / baseline.seconds:6.2f}x" if baseline else ""
    print(f"{title:58}{seconds:7.2f} s{megabytes:7.0f} MB {ratio}", flush=True)
    return Measurement(seconds, megabytes)


def run_python(code: str) -> str:
    """Run `code` with `tables` and `polars` imported, and return its output.

    It runs in a subprocess, because this process's memory would count in later measurements.
    """
    preamble = f"import sys; sys.path.append({str(BENCHMARK_DIRECTORY)!r}); import tables, polars"
    command = [*PYTHON, "-c", f"{preamble}\n{code}"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_script(name: str, *arguments: str) -> None:
    """Run another benchmark script, which prints its own result."""
    command = [*PYTHON, BENCHMARK_DIRECTORY / name, *arguments]
    subprocess.run(command, check=True)


def write_table(path: str, generator_call: str) -> str:
    """Write the frame `tables.<generator_call>` as CSV, and return `path`."""
    run_python(f"polars.from_pandas(tables.{generator_call}).write_csv({path!r})")
    return path


def time_reading(title: str, path: str, pandas_statement: str) -> None:
    """Print the times of `pandas_statement` and of `read_table`, each in a new process."""

    def measure_seconds(statement: str) -> float:
        return float(run_python(READ_TIMER_TEMPLATE.format(statement=statement)))

    logitlab_statement = f"read_table(DatasetSettings(name='file', path={path!r}, target='y'))"
    pandas_seconds = []
    logitlab_seconds = []
    for _ in range(READ_RUN_COUNT):
        pandas_seconds.append(measure_seconds(pandas_statement))
        logitlab_seconds.append(measure_seconds(logitlab_statement))
    print(
        f"{title}: pandas {statistics.median(pandas_seconds):.2f} s, "
        f"reading and type inference {statistics.median(logitlab_seconds):.2f} s",
        flush=True,
    )


def benchmark_small_tables() -> None:
    """Time commands on the bundled tables, where startup dominates."""
    import_time = time_command("import tensorflow", IMPORT_TENSORFLOW)
    train = [*LOGITLAB, "train"]
    train_time = time_command("logitlab train", train, import_time)
    time_command("logitlab train report=false", [*train, "report=false"], import_time)
    time_command("logitlab train --help", [*train, "--help"], import_time)
    time_command("a config error", [*train, "optimizer.lr=-1"], import_time, expected_exit_code=2)
    eager_loop = [*PYTHON, PEER_DIRECTORY / "eager.py", ZOO_PATH]
    time_command("eager loop with MLflow, versus train", eager_loop, train_time, run_count=1)

    predict_time = time_command("logitlab predict", [*LOGITLAB, "predict", "zoo", ZOO_PATH])
    tensorflow_predict = [*PYTHON, "-c", TENSORFLOW_PREDICT_CODE]
    time_command("TensorFlow-flavor model, versus predict", tensorflow_predict, predict_time)

    tune_time = time_command("logitlab tune dataset=iris", [*LOGITLAB, "tune", "dataset=iris"])
    grid_search = [*PYTHON, PEER_DIRECTORY / "grid_search.py", IRIS_PATH]
    time_command("GridSearchCV with autolog, versus tune", grid_search, tune_time, run_count=1)


def benchmark_large_files() -> None:
    """Time reading and batch prediction on millions of rows."""
    training_path = write_table("sample.csv", "make_numeric_table(5000, 49, 2)")
    large_path = write_table("large.csv", "make_numeric_table(1_000_000, 49, 2)")
    time_reading("1,000,000 x 50", large_path, f"pandas.read_csv({large_path!r})")

    run_command([*LOGITLAB, "train", training_path, "dataset.target=y"])
    run_command([*SKLEARN_PIPELINE, "fit", training_path])
    predict = [*LOGITLAB, "predict", "sample-y", large_path, "-o", "out.csv"]
    predict_time = time_command("logitlab predict, 1,000,000 rows", predict)
    peer_predict = [*SKLEARN_PIPELINE, "predict", large_path, "out.csv"]
    time_command("pandas and a pipeline, versus predict", peer_predict, predict_time)

    write_table(large_path, "make_numeric_table(3_000_000, 49, 2)")
    time_command("logitlab predict, 3,000,000 rows", predict, run_count=1)


def benchmark_evaluation() -> None:
    """Time `evaluate` relative to `predict`, on a million rows."""
    for column_count, class_count in (49, 2), (19, 7), (8, 2):
        model_name = f"m{column_count}"
        generator_call = f"make_numeric_table(1_005_000, {column_count}, {class_count})"
        training_path = write_table("sample.csv", f"{generator_call}[:5000]")
        large_path = write_table("large.csv", f"{generator_call}[5000:]")
        overrides = ["dataset.target=y", f"registry.name={model_name}"]
        run_command([*LOGITLAB, "train", training_path, *overrides])

        title = f"predict, 1,000,000 x {column_count + 1}, {class_count} classes"
        predict = [*LOGITLAB, "predict", model_name, large_path, "-o", "out.csv"]
        predict_time = time_command(title, predict)
        evaluate = [*LOGITLAB, "evaluate", model_name, large_path]
        time_command("  evaluate, versus predict", evaluate, predict_time)
        options = ["--by", "x0", "-o", "out.html"]
        time_command("  with subgroups and a report", [*evaluate, *options], predict_time)


def benchmark_parsing() -> None:
    """Time commands on dates and amounts that are stored as formatted text."""
    for index, value_format in enumerate(["%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%S", "money"]):
        training_path = write_table(
            f"formatted{index}.csv", f"make_formatted_table(5000, {value_format!r})"
        )
        large_path = write_table(
            "large.csv", f"make_formatted_table(500_000, {value_format!r}, seed=1)"
        )
        pandas_statement = f"read_formatted_csv({large_path!r}, {value_format!r})"
        time_reading(f"500,000 x 2 of {value_format}", large_path, pandas_statement)
        time_command("  inspect", [*LOGITLAB, "inspect", large_path, "dataset.target=y"])

        run_command([*LOGITLAB, "train", training_path, "dataset.target=y"])
        run_command([*SKLEARN_PIPELINE, "fit", training_path, value_format])
        predict = [*LOGITLAB, "predict", f"formatted{index}-y", large_path, "-o", "out.csv"]
        predict_time = time_command("  predict", predict)
        peer_predict = [*SKLEARN_PIPELINE, "predict", large_path, "out.csv", value_format]
        time_command("  pandas and a pipeline, versus predict", peer_predict, predict_time)


def benchmark_scaling() -> None:
    """Time `tune` on tall tables, with linear terms only and with its defaults."""
    for row_count in (100_000, 1_000_000):
        path = write_table("tall.csv", f"make_numeric_table({row_count}, 54, 7, seed=21)")
        tune = [*LOGITLAB, "tune", path, "dataset.target=y"]
        title = f"tune features.basis=linear, {row_count:,} x 54, 7 classes"
        linear_time = time_command(title, [*tune, "features.basis=linear"], run_count=1)
        time_command("  tune, versus linear", tune, linear_time, run_count=1)


def format_sweep_values(count: int) -> str:
    """Return `count` evenly spaced values in [0.001, 0.101), separated by commas."""
    return ",".join(f"{0.001 + 0.1 * index / count:.5f}" for index in range(count))


def benchmark_sweeps() -> None:
    """Time sweeps of many small trials and of a few large ones."""
    sweep = [*LOGITLAB, "train", "-m"]
    single_time = time_command("1 zoo trial", [*LOGITLAB, "train"])
    learning_rates = format_sweep_values(100)
    small_sweep = [*sweep, f"optimizer.lr={learning_rates}"]
    sweep_time = time_command("100 zoo trials, versus 1", small_sweep, single_time)
    stock_sweep = [*PYTHON, PEER_DIRECTORY / "stock_sweep.py", "-m"]
    stock_sweep += [f"+path='{ZOO_PATH}'", f"+lr={learning_rates}"]
    time_command("stock Hydra multirun, versus 100", stock_sweep, sweep_time, run_count=1)
    large_sweep = [*sweep, f"optimizer.lr={format_sweep_values(1000)}"]
    time_command("1,000 zoo trials, versus 100", large_sweep, sweep_time, run_count=1)

    path = write_table("tall.csv", "make_numeric_table(500_000, 50, 2)")
    newton_sweep = [*sweep, path, "dataset.target=y", "optimizer=newton"]
    for trial_count in (1, 9):
        command = [*newton_sweep, f"model.alpha={format_sweep_values(trial_count)}"]
        time_command(f"{trial_count} newton trials on 500,000 x 50", command, run_count=1)
    print("  median fit_seconds:", run_python(MEDIAN_FIT_SECONDS_CODE), end="", flush=True)
    run_script("recorder_throughput.py")


def build_entry_point_commands(path: str, model_name: str, export_directory: str) -> dict:
    """Return commands by title, in an order in which `model_name` is registered before its use."""
    table_arguments = [path, "dataset.target=y"]
    mlflow_run = ["mlflow", "run", REPOSITORY_ROOT, "--env-manager", "local", "-P", f"file={path}"]
    return {
        "inspect": [*LOGITLAB, "inspect", *table_arguments],
        "train": [*LOGITLAB, "train", *table_arguments],
        "tune": [*LOGITLAB, "tune", *table_arguments, f"registry.name={model_name}"],
        "mlflow run -e main": [*mlflow_run, "-e", "main", "-P", "target=y"],
        "logitlab.train": [*PYTHON, "-c", f"import logitlab; logitlab.train({path!r}, 'y')"],
        "Classifier.fit": [*PYTHON, "-c", CLASSIFIER_FIT_TEMPLATE.format(path=path)],
        "predict": [*LOGITLAB, "predict", model_name, path, "-o", "out.csv"],
        "mlflow run -e predict": [*mlflow_run, "-e", "predict", "-P", f"model={model_name}"],
        "evaluate -o": [*LOGITLAB, "evaluate", model_name, path, "-o", "out.html"],
        "models": [*LOGITLAB, "models"],
        "export": [*LOGITLAB, "export", model_name, export_directory],
    }


def benchmark_entry_points() -> None:
    """Time the commands, the Python API, `mlflow run` and serving, on five table shapes."""
    time_command("import tensorflow", IMPORT_TENSORFLOW)
    for index, (shape, generator_call) in enumerate(GENERATOR_CALL_BY_SHAPE.items()):
        print(shape, flush=True)
        path = write_table("table.csv", generator_call)
        model_name = f"shape{index}"
        export_directory = f"exported{index}"
        commands = build_entry_point_commands(path, model_name, export_directory)
        if "texts" not in shape:  # text features cannot be exported to SQL or ONNX
            for suffix in (".sql", ".onnx"):
                commands[f"export {suffix}"] = [*LOGITLAB, "export", model_name, f"out{suffix}"]
        for title, command in commands.items():
            time_command(f"  {title}", command, run_count=1)
        run_script("serving_latency.py", export_directory, path)


BENCHMARKS = {
    "small": benchmark_small_tables,
    "files": benchmark_large_files,
    "evaluation": benchmark_evaluation,
    "parsing": benchmark_parsing,
    "scaling": benchmark_scaling,
    "sweeps": benchmark_sweeps,
    "entry_points": benchmark_entry_points,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole commands and their peers.")
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS))
    selected_names = parser.parse_args().names or BENCHMARKS

    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    with tempfile.TemporaryDirectory() as temp_directory:
        os.chdir(temp_directory)
        time_command("logitlab train, creating the store", [*LOGITLAB, "train"], run_count=1)
        for name, run_benchmark in BENCHMARKS.items():
            if name in selected_names:
                run_benchmark()


if __name__ == "__main__":
    main()
