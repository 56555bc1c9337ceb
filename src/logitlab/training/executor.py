"""Run trials in worker threads, and yield their events to the launching thread.

Only the launching thread writes to the store.
"""

import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from logitlab.config.schema import FitSettings
from logitlab.design.design import Design
from logitlab.environment import count_cores, make_reference_counted
from logitlab.solver.result import DivergenceError, FitResult
from logitlab.training.plan import PreparedTrial

POLL_INTERVAL_SECONDS = 0.5  # the longest that an executor blocks without yielding
LARGE_DESIGN_THRESHOLD = 2_000_000  # dense values above which one trial keeps all cores busy
# Fewer trials per worker finish unevenly, so each of them may then use every core.
MIN_TRIALS_PER_WORKER = 4
MAX_UNCONSUMED_PER_WORKER = 2  # bounds the memory of results that the caller has yet to consume


@dataclass(frozen=True)
class TrialFailure:
    """Why a trial failed.

    Attributes:
        is_permanent: Whether the trial's own settings caused it, so that a retry would fail too.
        traceback: Set if the failure was an unexpected exception.
    """

    reason: str
    is_permanent: bool
    traceback: str | None = None


@dataclass(frozen=True)
class TrialStarted:
    trial: PreparedTrial


@dataclass(frozen=True)
class StepReached:
    trial: PreparedTrial
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class TrialEnded:
    trial: PreparedTrial
    result: FitResult | TrialFailure


# None is a heartbeat, which lets the caller do periodic work while it waits.
TrialEvent = TrialStarted | StepReached | TrialEnded | None
Executor = Callable[[Sequence[PreparedTrial]], Iterator[TrialEvent]]


def try_fit_trial(
    design: Design,
    positive_index: int,
    settings: FitSettings,
    thread_count: int,
    on_step: Callable[[int, dict[str, float]], None] = lambda step, metrics: None,
) -> FitResult | TrialFailure:
    """Fit one trial, locally or on a cluster worker. Return an exception as a TrialFailure."""
    try:
        from logitlab.solver.trial import fit_trial

        return fit_trial(design, positive_index, settings, on_step, thread_count)
    except DivergenceError as error:
        return TrialFailure(str(error), is_permanent=True)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        return TrialFailure(reason, is_permanent=False, traceback=traceback.format_exc())


@make_reference_counted
def _limit_blas_threads() -> Any:
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def _choose_parallelism(trials: Sequence[PreparedTrial]) -> tuple[int, int]:
    """Return the number of concurrent trials, and the number of threads that each may use."""
    core_count = count_cores()
    has_large_design = any(
        trial.data.design.dense_block_values.size > LARGE_DESIGN_THRESHOLD for trial in trials
    )
    default_worker_count = 1 if has_large_design else core_count
    worker_count = min(len(trials), trials[0].config.sweep.workers or default_worker_count)
    if len(trials) < MIN_TRIALS_PER_WORKER * worker_count or worker_count < core_count:
        return worker_count, core_count
    return worker_count, 1


def execute_locally(trials: Sequence[PreparedTrial]) -> Iterator[TrialEvent]:
    """Run `trials` in threads, and yield their events.

    The threads share the design and the compiled functions, and TensorFlow releases the GIL.
    An exception in a worker thread, outside `try_fit_trial`, is raised in the calling thread.
    """
    # Import TensorFlow in this thread, so that Ctrl-C can interrupt the import.
    import logitlab.solver.trial  # noqa: F401

    worker_count, thread_count = _choose_parallelism(trials)
    pending_trials = iter(trials)
    events: queue.SimpleQueue[TrialEvent | BaseException] = queue.SimpleQueue()
    result_slots = threading.Semaphore(MAX_UNCONSUMED_PER_WORKER * worker_count)
    stop_requested = threading.Event()

    def run_trial(trial: PreparedTrial) -> None:
        def on_step(step: int, metrics: dict[str, float]) -> None:
            if stop_requested.is_set():
                raise InterruptedError
            events.put(StepReached(trial, step, metrics))

        events.put(TrialStarted(trial))
        data = trial.data
        result = try_fit_trial(
            data.design, data.table.positive_index, trial.fit_settings, thread_count, on_step
        )
        events.put(TrialEnded(trial, result))

    def run_worker() -> None:
        try:
            while result_slots.acquire() and not stop_requested.is_set():
                trial = next(pending_trials, None)
                if trial is None:
                    return
                run_trial(trial)
        except BaseException as error:
            events.put(error)

    with _limit_blas_threads():
        try:
            for _ in range(worker_count):
                threading.Thread(target=run_worker, daemon=True).start()
            remaining_count = len(trials)
            while remaining_count:
                try:
                    event = events.get(timeout=POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    event = None
                if isinstance(event, BaseException):
                    raise event
                yield event
                if isinstance(event, TrialEnded):
                    remaining_count -= 1
                    result_slots.release()
        finally:
            stop_requested.set()
            result_slots.release(worker_count)  # unblock the workers, so that they exit
