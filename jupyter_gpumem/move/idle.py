"""Park a kernel that has been idle for as long as `GpuMem.park_after_minutes` says."""

import asyncio
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sized
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Protocol

from ..errors import GpumemError, logging_our_faults
from ..interpreter import libraries
from ..interpreter.collector import first_use
from ..interpreter.objects import own_attributes
from ..pytorch import allocator, runtime
from .mover import Mover
from .waking import Waker

_LONGEST_WAIT_SECONDS = 3600.0  # A lock refuses a timeout that is too long.
_KERNEL_PACKAGES = ("anyio", "ipykernel", "IPython", "prompt_toolkit", "tornado", "zmq")
_MOST_WRAPPERS = 6


class Kernel(Protocol):
    """The parts of a session that idle parking needs."""

    mover: Mover

    @property
    def spans(self) -> Sized:
        """The cells and blocks that are running."""

    def refresh(self) -> None:
        """Take note of what has changed outside any cell."""


class IdleParking:
    """Watches for idleness on a thread of its own.

    The front end calls `begin` and `end` around each execution. A lock keeps an execution from
    starting while the kernel is being parked.
    """

    def __init__(
        self,
        session: Kernel,
        waker: Waker,
        minutes: Callable[[], float],
        note_parked: Callable[[], None],
    ) -> None:
        self._session = session
        self._waker = waker
        self._minutes = minutes
        self._note_parked = note_parked
        self._lock = threading.RLock()
        self._executions: Counter[int] = Counter()  # This counts the running ones by thread.
        self._is_user_executing = False
        self._quiet_since = time.monotonic()
        self._allocation_count: int | None = None
        self._has_parked = False  # This is reset by the next activity.
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._user_returned = threading.Event()
        self._setting_changed = threading.Event()
        self._thread: threading.Thread | None = None

    def reschedule(self) -> None:
        """The thread runs only while the setting is on."""
        if not self._minutes():
            self._thread = None
        elif self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gpumem-idle", daemon=True)
            self._thread.start()
        self._setting_changed.set()

    def stop(self) -> None:
        self._thread = None
        self._setting_changed.set()

    def begin(self, by_the_user: bool) -> None:
        """Wait for any parking that is under way. The user's own execution cancels it."""
        if by_the_user:
            self._user_returned.set()
        with self._lock:
            self._user_returned.clear()
            if self._thread and not self._executions:
                self._note_background_work()
            loop = asyncio._get_running_loop()
            if loop:
                self._loops.add(loop)
            self._executions[threading.get_ident()] += 1
            if by_the_user:
                self._is_user_executing = True

    def end(self) -> None:
        with self._lock:
            # Subtracting a Counter also removes the counts that reach zero.
            self._executions -= Counter([threading.get_ident()])
            if self._is_user_executing:
                self._note_activity()
            if not self._executions:
                self._is_user_executing = False
            # What a variable explorer allocates to print a tensor does not count as activity.
            self._allocation_count = None
            if self._thread:
                self._allocation_count = _count_allocations()

    def end_all(self) -> None:
        """Call this after an outermost cell, since a comm handler that raises never calls `end`."""
        with self._lock:
            if self._executions.pop(threading.get_ident(), 0):
                self.end()

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            if self._setting_changed.wait(self._seconds_until_next_look()):
                self._setting_changed.clear()
                continue
            with self._lock, logging_our_faults():
                if self._thread is threading.current_thread() and self._is_idle():
                    self._park()

    @property
    def _period(self) -> float:
        return self._minutes() * 60

    def _seconds_until_next_look(self) -> float:
        seconds = self._quiet_since + self._period - time.monotonic()
        if seconds <= 0:
            seconds = self._period
        return min(seconds, _LONGEST_WAIT_SECONDS)

    def _is_idle(self) -> bool:
        if self._executions or self._session.spans or not runtime.started():
            return False
        self._note_background_work()
        if any(map(_has_users_work, self._loops)):
            self._quiet_since = time.monotonic()
            return False
        if self._has_parked:
            return False
        return time.monotonic() - self._quiet_since >= self._period

    def _note_background_work(self) -> None:
        """A thread or a task may use the GPU between cells."""
        count = _count_allocations()
        if count != self._allocation_count:
            self._note_activity()
        self._allocation_count = count

    def _note_activity(self) -> None:
        self._quiet_since = time.monotonic()
        self._has_parked = False

    def _park(self) -> None:
        with first_use():
            from .park import park

        silent_mover = self._session.mover._replace(progress=None)
        try:
            result = park(silent_mover, dry_run=False, woken=self._user_returned)
        except (GpumemError, KeyboardInterrupt):
            self._quiet_since = time.monotonic()  # The next try comes after another full period.
        else:
            self._has_parked = True
            if result.bytes:
                self._waker.idle_seconds = self._period
                self._note_parked()
        self._session.refresh()


def _count_allocations() -> int:
    if not allocator.can_sample():
        return 0
    return allocator.total(allocator.counters()).allocations


def _has_users_work(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the loop has a timer that calls the user's code, or a task besides the kernel's."""
    for timer in list(own_attributes(loop).get("_scheduled", ())):
        if timer.cancelled():
            continue
        callables = [timer._callback, *(timer._args or ())]
        if _any_calls_users_code(callables, depth=1):
            return True
    return any(map(_is_users_task, asyncio.all_tasks(loop)))


def _is_users_task(task: "asyncio.Task[Any]") -> bool:
    """A library's task counts too, because a server or `asyncio.wait_for` runs the user's code."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    if frame is None:
        return False
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _KERNEL_PACKAGES


def _any_calls_users_code(callbacks: list[Any], depth: int) -> bool:
    if depth > _MOST_WRAPPERS:
        return False
    return any(_calls_users_code(callback, depth) for callback in callbacks)


def _calls_users_code(callback: Any, depth: int) -> bool:
    """Tornado wraps a callback in a partial, and a periodic callback in an object as well."""
    if type(callback) is FunctionType:
        return not libraries.is_library_file(callback.__code__.co_filename)
    if type(callback) is partial:
        return _any_calls_users_code([callback.func, *callback.args], depth + 1)
    if type(callback) is MethodType:
        wrapped = own_attributes(callback.__self__).get("callback")
        return _any_calls_users_code([callback.__func__, wrapped], depth + 1)
    return False
