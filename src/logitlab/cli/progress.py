"""A sweep's progress on standard error: a bar on a terminal, and periodic lines elsewhere."""

import sys
import time
from typing import TYPE_CHECKING

from logitlab.cli.terminal import print_stderr
from logitlab.errors import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_SECONDS = 10  # between progress lines, when standard error is not a terminal
BAR_WIDTH = 24  # characters; the status takes the rest of the line


class SweepProgress:
    """Counts a sweep's trials, and estimates the remaining time.

    Attributes:
        completed_count: The trials that have finished or failed, including resumed ones.
        resumed_count: The trials that an earlier command completed. They take no time, so the
            estimate excludes them.
        start_time: The time of the first `update`.
    """

    def __init__(self, total_count: int) -> None:
        self.total_count = total_count
        self.completed_count = 0
        self.resumed_count = 0
        self.start_time: float | None = None
        self.last_print_time = time.monotonic()
        self.bar: Progress | None = None

    def record_trial(self, is_resumed: bool) -> None:
        self.completed_count += 1
        if is_resumed:
            self.resumed_count += 1

    def update(self, status: str) -> None:
        """Show the trial counts, `status` and the estimated remaining time."""
        now = time.monotonic()
        self.start_time = self.start_time or now
        line = f"{self.completed_count:,}/{self.total_count:,} trials, {status}"
        remaining_count = self.total_count - self.completed_count
        timed_count = self.completed_count - self.resumed_count
        if remaining_count > 0 and timed_count > 0:
            remaining_seconds = (now - self.start_time) * remaining_count / timed_count
            minutes, seconds = divmod(int(remaining_seconds), 60)
            line += f", {minutes}:{seconds:02} left"

        if sys.stderr.isatty():
            self.bar = self.bar or _start_bar(self.total_count)
            self.bar.update(
                self.bar.task_ids[0],
                completed=self.completed_count,
                description=escape_control_characters(line),
            )
        elif now - self.last_print_time > LOG_INTERVAL_SECONDS:
            print_stderr(line)
            self.last_print_time = now

    def clear(self) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None


def _start_bar(total_count: int) -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(BAR_WIDTH),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task("", total=total_count)
    bar.start()
    return bar
