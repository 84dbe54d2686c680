"""A thread that does a session's periodic work, and sleeps when there is none."""

import math
import threading
from collections.abc import Callable


class Sampler:
    """Calls `tick` after each `delay()` seconds. An infinite delay lasts until `reschedule`."""

    def __init__(self, tick: Callable[[], None], delay: Callable[[], float]) -> None:
        self._tick, self._delay = tick, delay
        self._waiting_for = math.inf
        self._wake = threading.Event()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="gpumem-sampler", daemon=True).start()

    def reschedule(self) -> None:
        if self._delay() < self._waiting_for:  # short cells in a row need not wake it
            self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._stopped:
            self._waiting_for = math.inf  # so that a change during `delay()` wakes it
            self._waiting_for = delay = self._delay()
            if self._wake.wait(None if delay == math.inf else delay):
                self._wake.clear()
            else:
                self._tick()
