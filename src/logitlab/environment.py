"""Process-wide state: the CPU core count, and settings that apply for the duration of a call."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

# A variable that the user has set takes precedence over its default.
ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    # Retry an unreachable server for about 30 seconds, instead of MLflow's four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
# Besides the defaults, a call sets server credentials and TensorFlow's startup options, and
# consumes MLFLOW_RUN_ID. Other variables that a library sets on import are not restored, because
# the library stays imported.
_RESTORED_PREFIXES = ("MLFLOW_", "_MLFLOW_", "TF_")


@cache
def count_cores() -> int:
    """Return the number of cores that the process may use, within any container's CPU quota."""
    import joblib

    return int(joblib.cpu_count())


def make_reference_counted(
    apply_state: Callable[[], AbstractContextManager[object]],
) -> Callable[[], Any]:
    """Wrap the context manager `apply_state` so that calls from several threads may overlap.

    The first call to enter applies the process-wide state, and the last call to exit restores it.
    """
    lock = threading.Lock()
    exit_stack = ExitStack()
    active_call_count = 0

    @contextmanager
    def enter_shared_context() -> Iterator[None]:
        nonlocal active_call_count
        with lock:
            if active_call_count == 0:
                exit_stack.enter_context(apply_state())
            active_call_count += 1
        try:
            yield
        finally:
            with lock:
                active_call_count -= 1
                if active_call_count == 0:
                    exit_stack.close()

    return enter_shared_context


@make_reference_counted
@contextmanager
def apply_environment_defaults() -> Iterator[None]:
    """Apply `ENVIRONMENT_DEFAULTS`. On exit, restore the environment and MLflow's log level."""
    original_variables = _get_restored_variables()
    logger = logging.getLogger("mlflow")
    original_level = logger.level
    was_mlflow_imported = "mlflow" in sys.modules
    # MLflow reads MLFLOW_LOGGING_LEVEL only on import, so the level is also set directly.
    should_set_level = "MLFLOW_LOGGING_LEVEL" not in original_variables
    if should_set_level:
        logger.setLevel(ENVIRONMENT_DEFAULTS["MLFLOW_LOGGING_LEVEL"])
    os.environ.update(ENVIRONMENT_DEFAULTS | original_variables)
    try:
        yield
    finally:
        for name in _get_restored_variables().keys() - original_variables.keys():
            del os.environ[name]
        os.environ.update(original_variables)
        if should_set_level:
            # If the call imported MLflow, leave the level that the import sets by default: INFO.
            is_newly_imported = "mlflow" in sys.modules and not was_mlflow_imported
            logger.setLevel(logging.INFO if is_newly_imported else original_level)


def _get_restored_variables() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if name.startswith(_RESTORED_PREFIXES)
    }
