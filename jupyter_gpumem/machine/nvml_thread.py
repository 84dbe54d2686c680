"""NVML behind a timeout, on a thread of its own."""

import os
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from functools import partial
from typing import Any, TypeVar

from . import nvml, own_threads
from .nvml import Reading

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]

PATIENT = 3.0  # seconds to wait when the user has asked for the figures
BRIEF = 0.04  # and when they have not
NO_ANSWER = Reading(problem="NVML does not answer in time")


class _NvmlThread:
    def __init__(self) -> None:
        self._pid = 0
        self._jobs: _Jobs = queue.SimpleQueue()
        self._busy_since: float | None = None

    def submit(self, query: Callable[[], T]) -> "Future[T]":
        if self._pid != os.getpid():  # the first use, or the first after a fork
            self._pid, self._jobs, self._busy_since = os.getpid(), queue.SimpleQueue(), None
            own_threads.start("gpumem-nvml", partial(self._serve, self._jobs))
        future: Future[T] = Future()
        self._jobs.put((query, future))
        return future

    def ask(self, query: Callable[[], T], timeout: float) -> T | None:
        """The answer, or None. No wait at all if an earlier query is already that late."""
        busy_since = self._busy_since
        if busy_since is not None and time.monotonic() - busy_since > timeout:
            return None
        future = self.submit(query)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            return None

    def stop(self) -> None:
        self._pid = 0
        self._jobs.put(None)

    def _serve(self, jobs: _Jobs) -> None:
        for query, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                answer = query()
                self._busy_since = None
                future.set_result(answer)


_thread = _NvmlThread()
stop = _thread.stop


def read(timeout: float = PATIENT, with_processes: bool = True) -> Reading:
    return _thread.ask(lambda: nvml.read(with_processes), timeout) or NO_ANSWER


def read_later(callback: Callable[[Reading], None]) -> None:
    _thread.submit(nvml.read).add_done_callback(lambda done: callback(done.result()))


def driver() -> nvml.Driver | None:
    return _thread.ask(nvml.driver, PATIENT)
