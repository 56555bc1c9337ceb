"""Find an unfinished run of the same command whose process has exited.

A command holds a file lock while it runs, which the operating system releases even after
`kill -9`. Other machines cannot see that file, so the command also writes a heartbeat to its run.
"""

import hashlib
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from mlflow.entities import Run

from logitlab.tracking.store import Store

COMMAND_KEY_TAG = "logitlab.command"
OWNER_TAG = "logitlab.owner"  # the token of the lease, which is also the name of its lock file
HEARTBEAT_TAG = "logitlab.heartbeat"  # a Unix time in seconds

HEARTBEAT_INTERVAL_SECONDS = 30
HEARTBEAT_TIMEOUT_SECONDS = 600  # a run with an older heartbeat and no lock file is abandoned
SEARCH_PAGE_SIZE = 500  # runs per request
SOURCE_DIRECTORY = Path(__file__).parent.parent


def compute_command_key(trial_keys: Sequence[str], is_sweep: bool, package_version: str) -> str:
    """Return a hash of the arguments and of logitlab's source code.

    The source is included because a saved fit is invalid under another layout of terms, and a
    checkout can change without a new `package_version`.
    """
    digest = hashlib.blake2b(f"{is_sweep} {package_version}".encode(), digest_size=12)
    for source_path in sorted(SOURCE_DIRECTORY.rglob("[!.]*.py")):
        digest.update(source_path.read_bytes())
    for trial_key in trial_keys:
        digest.update(trial_key.encode())
    return digest.hexdigest()


class RunLease:
    """A file lock that shows other commands on this machine that this command is still running."""

    def __init__(self, store: Store) -> None:
        self.token = uuid.uuid4().hex
        self.lock = FileLock(store.get_lock_path(self.token))
        self.lock.acquire()

    def build_tags(self, command_key: str) -> dict[str, str]:
        """Return the tags that `find_abandoned_run` reads from a root run."""
        return {
            COMMAND_KEY_TAG: command_key,
            OWNER_TAG: self.token,
            HEARTBEAT_TAG: str(int(time.time())),
        }

    def release(self, remove_lock_file: bool) -> None:
        """Release the lock.

        If the unlocked file remains, the next command can resume without a heartbeat timeout.
        """
        self.lock.release()
        lock_path = Path(self.lock.lock_file)
        if remove_lock_file:
            lock_path.unlink(missing_ok=True)
        else:
            lock_path.touch()


def search_runs(store: Store, experiment_id: str, filter_string: str) -> Iterator[Run]:
    """Yield the experiment's runs that match `filter_string`, newest first, across all pages."""
    page_token = None
    while True:
        page = store.client.search_runs(
            [experiment_id], filter_string, max_results=SEARCH_PAGE_SIZE, page_token=page_token
        )
        yield from page
        page_token = page.token
        if not page_token:
            return


def find_abandoned_run(store: Store, experiment_id: str, command_key: str) -> Run | None:
    """Return the latest incomplete run of `command_key` that no process is running.

    The lock file of the returned run is deleted.
    """
    for run in search_runs(store, experiment_id, f"tags.`{COMMAND_KEY_TAG}` = '{command_key}'"):
        lease_token = run.data.tags.get(OWNER_TAG, "")
        # The tag is used as a file name, so it must not contain a path.
        lock_path = store.get_lock_path(lease_token if lease_token.isalnum() else "none")
        if lock_path.exists():
            if not _is_locked(lock_path):
                lock_path.unlink(missing_ok=True)
                return run
        elif _has_heartbeat_expired(run) or run.info.status != "RUNNING":
            return run
    return None


def _is_locked(lock_path: Path) -> bool:
    try:
        with FileLock(lock_path, timeout=0):
            return False
    except Timeout:
        return True


def _has_heartbeat_expired(run: Run) -> bool:
    heartbeat_time = float(run.data.tags.get(HEARTBEAT_TAG, 0))
    return time.time() - heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS
