"""A thread that calls back at intervals while a cell runs, and sleeps between cells."""

import threading
from collections.abc import Callable


class Sampler:
    """Reading the counters holds the GIL, so the intervals are long."""

    USUAL, WATCHING = 0.06, 0.018  # seconds

    def __init__(self, sample: Callable[[], None]) -> None:
        self._sample = sample
        self._interval: float | None = None
        self._waiting_for: float | None = None
        self._wake = threading.Event()
        self._stopped = False

    def start(self, first: Callable[[], None]) -> None:
        threading.Thread(None, self._run, "gpumem-sampler", [first], daemon=True).start()

    def resume(self, interval: float) -> None:
        self._interval = interval
        if self._waiting_for != interval:  # short cells in a row need not wake it
            self._wake.set()

    def pause(self) -> None:
        self._interval = None

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self, first: Callable[[], None]) -> None:
        first()
        while not self._stopped:
            self._waiting_for = None
            self._waiting_for = self._interval
            if self._wake.wait(self._waiting_for):
                self._wake.clear()
            elif self._interval is not None:
                self._sample()
