"""Limit the time that a search takes, and show its progress."""

import math
import time
from collections.abc import Callable

Progress = Callable[[str], None]  # This shows a line that says how far the work has come.

PROGRESS_EVERY = 1.0  # This is in seconds.
_SECONDS_TO_REPORT_A_NODE = 2e-5  # Each tensor or autograd node takes this long after the walk.


class OutOfTime(Exception):
    """Ends a walk early. What the walk has found so far is still true."""


class Clock:
    """Stops a search at its time limit, and shows that a long search is still going."""

    def __init__(self, seconds: float = math.inf, progress: Progress | None = None) -> None:
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._progress = progress
        self._next_progress = self._started + PROGRESS_EVERY

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, looked_at: int, to_report: int) -> None:
        """Raise OutOfTime if the remaining time is needed to report the nodes found so far."""
        now = time.monotonic()
        if now + to_report * _SECONDS_TO_REPORT_A_NODE >= self._deadline:
            raise OutOfTime
        if self._progress and now >= self._next_progress:
            self._next_progress = now + PROGRESS_EVERY
            self._progress(f"Searching for what holds GPU memory: {looked_at:,} objects so far…")
