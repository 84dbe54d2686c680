"""The time that a search has."""

import math
import time
from collections.abc import Callable

Progress = Callable[[str], None]  # takes a line that says how far the work is

PROGRESS_EVERY = 1.0  # seconds
_REPORTING_PER_NODE = 2e-5  # seconds that each tensor or autograd node costs after the walk


class OutOfTime(Exception):
    """Ends a walk early. What it has found so far is still true."""


class Clock:
    """Stops a search at its limit, and shows that a long one is still going."""

    def __init__(self, seconds: float = math.inf, progress: Progress | None = None) -> None:
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._progress, self._next_progress = progress, self._started + PROGRESS_EVERY

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, looked_at: int, to_report: int) -> None:
        now = time.monotonic()
        if now + to_report * _REPORTING_PER_NODE >= self._deadline:
            raise OutOfTime
        if self._progress and now >= self._next_progress:
            self._next_progress = now + PROGRESS_EVERY
            self._progress(f"Searching the heap: {looked_at:,} objects so far…")
