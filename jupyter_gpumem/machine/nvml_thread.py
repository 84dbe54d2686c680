"""Call NVML on a thread of its own, so that a hung driver costs only a timeout."""

import os
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from functools import partial
from typing import Any, NamedTuple, TypeVar

from . import nvml, own_threads
from .nvml import Reading

T = TypeVar("T")

# These timeouts are in seconds.
PATIENT = 3.0  # The user has asked for the figures.
BRIEF = 0.04  # The figures are for a footer or a warning, which must not delay the cell.

NO_ANSWER = Reading(problem="the NVIDIA driver did not answer in time")


class _Job(NamedTuple):
    query: Callable[[], Any]
    future: Future[Any]


_Jobs = queue.SimpleQueue[_Job | None]  # None tells the thread to end.


class _NvmlThread:
    def __init__(self) -> None:
        self._running_in: int | None = None  # This is a pid, since a fork inherits no threads.
        self._jobs: _Jobs = queue.SimpleQueue()
        self._busy_since: float | None = None

    def submit(self, query: Callable[[], T]) -> Future[T]:
        if self._running_in != os.getpid():
            self._start()
        future: Future[T] = Future()
        self._jobs.put(_Job(query, future))
        return future

    def ask(self, query: Callable[[], T], timeout: float) -> T | None:
        """Return the answer, or None after the timeout."""
        busy_since = self._busy_since
        if busy_since is not None and time.monotonic() - busy_since > timeout:
            return None  # An earlier query is already later than this one may be.
        future = self.submit(query)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            return None

    def stop(self) -> None:
        self._running_in = None
        self._jobs.put(None)

    def _start(self) -> None:
        self._jobs = queue.SimpleQueue()
        self._busy_since = None
        self._running_in = os.getpid()
        own_threads.start("gpumem-nvml", partial(self._serve, self._jobs))

    def _serve(self, jobs: _Jobs) -> None:
        while True:
            job = jobs.get()
            if job is None:
                return
            if job.future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                answer = job.query()
                self._busy_since = None
                job.future.set_result(answer)


_nvml_thread = _NvmlThread()


def read(timeout: float = PATIENT, with_processes: bool = True) -> Reading:
    reading = _nvml_thread.ask(partial(nvml.read, with_processes), timeout)
    if reading is None:
        return NO_ANSWER
    return reading


def read_later(callback: Callable[[Reading], None]) -> None:
    """Start a reading without waiting for it. The callback may run on NVML's thread."""
    future = _nvml_thread.submit(nvml.read)
    future.add_done_callback(lambda done: callback(done.result()))


def driver() -> nvml.Driver | None:
    return _nvml_thread.ask(nvml.driver, PATIENT)


def stop() -> None:
    """End the thread. The next query starts a new one."""
    _nvml_thread.stop()
