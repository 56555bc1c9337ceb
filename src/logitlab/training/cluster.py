"""Run trials on a Dask cluster. Workers receive arrays and settings, and need no file or store."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from logitlab.errors import ServiceError, UserError
from logitlab.training.executor import (
    POLL_INTERVAL_SECONDS,
    Executor,
    StepReached,
    TrialEnded,
    TrialEvent,
    TrialFailure,
    TrialStarted,
    execute_locally,
    try_fit_trial,
)
from logitlab.training.plan import PreparedTrial

CONNECT_TIMEOUT_SECONDS = 10  # for a reply from the scheduler
WORKER_TIMEOUT_SECONDS = 60  # for a worker to appear, or to deliver a finished result
THREAD_COUNT_CACHE_SECONDS = 1  # between requests for the cluster's thread count
MAX_ATTEMPT_COUNT = 3  # submissions of one trial before it counts as failed
MAX_TRIALS_PER_THREAD = 2  # submitted at once: one that runs and one that is queued


@contextmanager
def open_executor(address: str | None) -> Iterator[Executor]:
    """Yield an executor for the Dask scheduler at `address`, or the local one if it is unset."""
    if not address:
        yield execute_locally
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise UserError(
            "sweep.cluster needs Dask. In the checkout: uv sync --inexact --extra cluster, or "
            'pip install ".[cluster]"'
        ) from error
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"No Dask scheduler answers at {address}. Check sweep.cluster.") from error
    with client:
        yield _DaskExecutor(client, address).execute_trials


class _DaskExecutor:
    """Submits trials to a Dask client.

    Attributes:
        design_futures: The future of each design that has been broadcast to the workers.
        thread_count: The number of worker threads at `last_poll_time`.
    """

    def __init__(self, client: Any, address: str) -> None:
        self.client = client
        self.address = address
        self.design_futures: dict[object, Any] = {}
        self.thread_count = 0
        self.last_poll_time = 0.0
        self.last_worker_seen_time = time.monotonic()

    def execute_trials(self, trials: Sequence[PreparedTrial]) -> Iterator[TrialEvent]:
        """Run `trials` and yield their events. A trial's steps are yielded only when it ends.

        Dask reschedules the trials of a lost worker. A trial whose design was lost is resubmitted.
        """
        pending_trials = deque(trials)
        running_trials: dict[Any, PreparedTrial] = {}  # by future
        attempt_counts = Counter[int]()  # by trial number
        while pending_trials or running_trials:
            capacity = MAX_TRIALS_PER_THREAD * self._poll_thread_count()
            while pending_trials and len(running_trials) < capacity:
                trial = pending_trials.popleft()
                if not attempt_counts[trial.number]:
                    yield TrialStarted(trial)
                attempt_counts[trial.number] += 1
                running_trials[self._submit_trial(trial)] = trial
            self._wait_for_futures(list(running_trials))
            yield None

            completed_futures = [future for future in running_trials if future.done()]
            for future in completed_futures:
                trial = running_trials.pop(future)
                try:
                    result = future.result(timeout=WORKER_TIMEOUT_SECONDS)
                except Exception as error:
                    if attempt_counts[trial.number] < MAX_ATTEMPT_COUNT:
                        pending_trials.appendleft(trial)
                        self.last_poll_time = 0  # the thread count may have changed
                        continue
                    reason = f"Lost on the cluster {MAX_ATTEMPT_COUNT} times: {error}"
                    result = TrialFailure(reason, is_permanent=False)
                if not isinstance(result, TrialFailure):
                    for step, metrics in result.history:
                        yield StepReached(trial, step, metrics)
                yield TrialEnded(trial, result)

    def _wait_for_futures(self, futures: list[Any]) -> None:
        """Wait until one of `futures` completes, for at most POLL_INTERVAL_SECONDS."""
        from distributed import wait

        if not futures:
            time.sleep(POLL_INTERVAL_SECONDS)
            return
        try:
            with self.client.as_current():  # `wait` takes no client, and this is not the default
                wait(futures, POLL_INTERVAL_SECONDS, "FIRST_COMPLETED")
        except TimeoutError:
            pass
        except Exception:  # a lost trial or scheduler, which `execute_trials` detects itself
            time.sleep(POLL_INTERVAL_SECONDS)

    def _poll_thread_count(self) -> int:
        """Return the number of worker threads, which is how many trials can run at once.

        Raise ServiceError if the scheduler is unreachable, or has had no worker for too long.
        """
        now = time.monotonic()
        if now - self.last_poll_time > THREAD_COUNT_CACHE_SECONDS:
            try:
                threads_by_worker = self.client.sync(
                    self.client.scheduler.ncores, callback_timeout=CONNECT_TIMEOUT_SECONDS
                )
            except Exception as error:
                raise ServiceError(
                    f"The connection to the Dask scheduler at {self.address} was lost."
                ) from error
            self.thread_count = sum(threads_by_worker.values())
            self.last_poll_time = now
        if self.thread_count:
            self.last_worker_seen_time = now
        elif now - self.last_worker_seen_time > WORKER_TIMEOUT_SECONDS:
            raise ServiceError(
                f"The cluster at {self.address} has had no worker for {WORKER_TIMEOUT_SECONDS} s."
            )
        return self.thread_count

    def _submit_trial(self, trial: PreparedTrial) -> Any:
        """Return the future of `trial`, after broadcasting its design if the workers lack it."""
        design = trial.data.design
        design_future = self.design_futures.get(design)
        if design_future is None or design_future.status != "finished":
            (design_future,) = self.client.scatter([design], broadcast=True, hash=False)
            self.design_futures[design] = design_future
        positive_index = trial.data.table.positive_index
        thread_count = 1
        return self.client.submit(
            try_fit_trial,
            design_future,
            positive_index,
            trial.fit_settings,
            thread_count,
            pure=False,
        )
