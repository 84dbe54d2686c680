"""A thread that does a session's periodic work, and sleeps when there is none."""

import math
import threading
from collections.abc import Callable
from functools import partial

from ..machine import own_threads


class Sampler:
    """Calls `tick` after each `delay()` seconds. An infinite delay lasts until `reschedule`."""

    def __init__(self, tick: Callable[[], None], delay: Callable[[], float]) -> None:
        self._tick, self._delay = tick, delay
        self._waiting_for = math.inf
        self._wake = threading.Event()

    def start(self) -> None:
        self._wake = threading.Event()  # that of an earlier thread is its own
        own_threads.start("gpumem-sampler", partial(self._run, self._wake))

    def reschedule(self) -> None:
        if self._delay() < self._waiting_for:  # short cells in a row need not wake it
            self._wake.set()

    def stop(self) -> None:
        wake, self._wake = self._wake, threading.Event()
        wake.set()

    def _run(self, wake: threading.Event) -> None:
        while self._wake is wake:
            self._waiting_for = math.inf  # so that a change during `delay()` wakes it
            self._waiting_for = delay = self._delay()
            if wake.wait(None if delay == math.inf else delay):
                wake.clear()
            else:
                self._tick()
