"""Show how far a long copy has come, and stop it between two pieces."""

import threading
import time

from ..holders.clock import PROGRESS_EVERY, Progress
from ..units import size


class Meter:
    """Counts copied bytes. Pass its `advance` method to the functions of `transfers`."""

    def __init__(
        self,
        activity: str,
        total: int | None,
        progress: Progress | None,
        stop: threading.Event | None = None,
    ) -> None:
        self._activity = activity
        self._total = total
        self._progress = progress
        self._stop = stop
        self._done = 0
        self._next_report = time.monotonic() + PROGRESS_EVERY

    def advance(self, piece_size: int) -> None:
        self._done += piece_size
        if self._stop and self._stop.is_set():
            raise KeyboardInterrupt
        if not self._is_due():
            return
        amount = size(self._done)
        if self._total:
            amount += f" of {size(max(self._total, self._done))}"
        self.say(f"{self._activity}: {amount}…")

    def say_now_and_then(self, line: str) -> None:
        if self._is_due():
            self.say(line)

    def say(self, line: str) -> None:
        if self._progress:
            self._progress(line)

    def _is_due(self) -> bool:
        if time.monotonic() < self._next_report:
            return False
        self._next_report = time.monotonic() + PROGRESS_EVERY
        return True
