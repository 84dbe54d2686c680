"""Follow a long copy: show how far it is, and stop it between two pieces."""

import threading
import time

from ..holders.clock import PROGRESS_EVERY, Progress
from ..units import size


class Meter:
    """Its `advance` goes to the functions of `transfers`."""

    def __init__(
        self,
        doing: str,
        total: int | None,
        progress: Progress | None,
        stop: threading.Event | None = None,
    ) -> None:
        self._doing, self._total, self._progress, self._stop = doing, total, progress, stop
        self._done = 0
        self._next_progress = time.monotonic() + PROGRESS_EVERY

    def advance(self, n: int) -> None:
        self._done += n
        if self._stop and self._stop.is_set():
            raise KeyboardInterrupt
        if self._is_due():
            of_all = f" of {size(max(self._total, self._done))}" if self._total else ""
            self.say(f"{self._doing}: {size(self._done)}{of_all}…")

    def say_now_and_then(self, line: str) -> None:
        if self._is_due():
            self.say(line)

    def _is_due(self) -> bool:
        if time.monotonic() < self._next_progress:
            return False
        self._next_progress = time.monotonic() + PROGRESS_EVERY
        return True

    def say(self, line: str) -> None:
        if self._progress:
            self._progress(line)
