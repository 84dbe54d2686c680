"""Do a session's periodic work on a thread, which sleeps when there is none."""

import math
import threading
from collections.abc import Callable
from functools import partial

from ..machine import own_threads


class Sampler:
    """Calls `tick` after each `delay()` seconds. An infinite delay lasts until `reschedule`."""

    def __init__(self, tick: Callable[[], None], delay: Callable[[], float]) -> None:
        self._tick = tick
        self._delay = delay
        self._waiting_for = math.inf
        # Each thread has an event of its own, and runs for as long as that is the current one.
        self._wake = threading.Event()

    def start(self) -> None:
        self._wake = threading.Event()
        own_threads.start("gpumem-sampler", partial(self._run, self._wake))

    def reschedule(self) -> None:
        """Wake the thread only if it would sleep too long, so that short cells stay cheap."""
        if self._delay() < self._waiting_for:
            self._wake.set()

    def stop(self) -> None:
        wake = self._wake
        self._wake = threading.Event()
        wake.set()

    def _run(self, wake: threading.Event) -> None:
        while self._wake is wake:
            self._waiting_for = math.inf  # A `reschedule` during `delay()` must not be missed.
            delay = self._delay()
            self._waiting_for = delay
            timeout = None if delay == math.inf else delay
            if wake.wait(timeout):
                wake.clear()
            else:
                self._tick()
