"""Import and configure TensorFlow without its startup logs, and cache compiled functions."""

import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

from logitlab.environment import count_cores

MAX_TRACES = 32  # per function; each trace holds a graph of about 1 MB
# XLA never frees a compiled function, which takes about 4 MB. After MAX_XLA_TRACES, only work of
# LARGE_WORK_RATIO times the break-even size is compiled, because its table takes far more memory.
MAX_XLA_TRACES = 64
LARGE_WORK_RATIO = 100
STDERR_DESCRIPTOR = 2


@contextmanager
def _capture_native_stderr() -> Iterator[None]:
    """Capture what native code writes to stderr, and replay it only if the block raises."""
    sys.stderr.flush()
    original_descriptor = os.dup(STDERR_DESCRIPTOR)
    with tempfile.TemporaryFile() as capture_file:
        os.dup2(capture_file.fileno(), STDERR_DESCRIPTOR)
        try:
            yield
        except Exception:
            capture_file.seek(0)
            os.write(original_descriptor, capture_file.read())
            raise
        finally:
            os.dup2(original_descriptor, STDERR_DESCRIPTOR)
            os.close(original_descriptor)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # log only errors
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN's graph rewrites log spurious errors
# The import creates little garbage, so collections would only slow it down.
with _capture_native_stderr(), _disable_garbage_collection():
    import tensorflow as tf

    # The kernels are designed for CPUs, and the solver runs one per core in its own threads. These
    # calls raise RuntimeError if the host program has already initialized TensorFlow.
    with suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(count_cores())
    tf.constant(0)  # initializes the runtime while stderr is captured

# Retracing is intended: each new table shape is traced once.
tf.get_logger().addFilter(lambda record: "retracing" not in str(record.msg))

_function_cache: dict[tuple[Callable[..., Any], bool], Any] = {}
xla_trace_count = 0


def should_compile(work_ratio: float) -> bool:
    """Return whether to use XLA for work of `work_ratio` times the break-even size."""
    min_work_ratio = 1 if xla_trace_count < MAX_XLA_TRACES else LARGE_WORK_RATIO
    return work_ratio > min_work_ratio


def get_tf_function(function: Callable[..., Any], uses_xla: bool) -> Any:
    """Return the cached `tf.function` of `function`.

    It is replaced after MAX_TRACES input shapes, which frees their graphs.
    """
    tf_function = _function_cache.get((function, uses_xla))
    if tf_function is None or tf_function.experimental_get_tracing_count() >= MAX_TRACES:

        @wraps(function)
        def trace_function(*args: Any, **kwargs: Any) -> Any:
            global xla_trace_count
            if uses_xla:
                xla_trace_count += 1
            return function(*args, **kwargs)

        tf_function = tf.function(trace_function, autograph=False, jit_compile=uses_xla)
        _function_cache[function, uses_xla] = tf_function
    return tf_function


__all__ = ["get_tf_function", "should_compile", "tf"]
