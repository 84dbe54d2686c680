"""Park a kernel that its user has left."""

import asyncio
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sized
from typing import Protocol

from ..errors import GpumemError, logging_our_faults
from ..interpreter.collector import first_use
from ..pytorch import allocator, runtime
from . import event_loops
from .mover import Mover
from .waking import Waker

_LONGEST_WAIT = 3600.0  # seconds; a lock's timeout has a limit


class Kernel(Protocol):
    """The parts of a session that idle parking needs."""

    mover: Mover

    @property
    def spans(self) -> Sized:
        """The cells and blocks that are running."""

    def refresh(self) -> None:
        """Take note of what has changed outside any cell."""


class IdleParking:
    """The front end reports each execution. None runs while the kernel is being parked."""

    def __init__(self, session: Kernel, waker: Waker, minutes: Callable[[], float]) -> None:
        self._session, self._waker, self._minutes = session, waker, minutes
        self._lock = threading.RLock()
        self._executions: Counter[int] = Counter()  # those that are running, by thread
        self._quiet_since = time.monotonic()
        self._allocations: int | None = None  # the allocator's count then, once it has been read
        self._is_done = False  # parked, with no use of the GPU since
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()  # of cells
        self._is_users = False  # one of the running executions is
        self._woken, self._changed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def reschedule(self) -> None:
        """The thread runs only while the setting is on."""
        if not self._minutes():
            self._thread = None
        elif self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gpumem-idle", daemon=True)
            self._thread.start()
        self._changed.set()

    def stop(self) -> None:
        self._thread = None
        self._changed.set()

    def begin(self, by_the_user: bool) -> None:
        """Waits for a parking that is under way. The user's return cuts that short."""
        if by_the_user:
            self._woken.set()
        with self._lock:
            self._woken.clear()
            if self._thread and not self._executions:
                self._note_other_work()
            if loop := asyncio._get_running_loop():
                self._loops.add(loop)
            self._executions[threading.get_ident()] += 1
            self._is_users |= by_the_user

    def end(self) -> None:
        with self._lock:
            self._executions -= Counter([threading.get_ident()])
            if self._is_users:
                self._quiet_since, self._is_done = time.monotonic(), False
            self._is_users &= bool(self._executions)
            # What a variable explorer allocates, to print a tensor, is not work.
            self._allocations = _allocations() if self._thread else None

    def end_all(self) -> None:
        """After an outermost cell. A comm's handler that raises never reports its end."""
        with self._lock:
            if self._executions.pop(threading.get_ident(), 0):
                self.end()

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            period = self._minutes() * 60
            due = self._quiet_since + period - time.monotonic()
            if self._changed.wait(min(due if due > 0 else period, _LONGEST_WAIT)):
                self._changed.clear()
                continue
            with self._lock, logging_our_faults():
                if self._thread is threading.current_thread() and self._is_idle():
                    self._park()

    def _is_idle(self) -> bool:
        if self._executions or self._session.spans or not runtime.started():
            return False
        self._note_other_work()
        if any(map(event_loops.has_users_work, self._loops)):
            self._quiet_since = time.monotonic()
            return False
        return not self._is_done and time.monotonic() - self._quiet_since >= self._minutes() * 60

    def _note_other_work(self) -> None:
        """A thread or a task may use the GPU between cells."""
        before, self._allocations = self._allocations, _allocations()
        if self._allocations != before:
            self._quiet_since, self._is_done = time.monotonic(), False

    def _park(self) -> None:
        with first_use():
            from .park import park

        try:
            if park(self._session.mover._replace(progress=None), False, self._woken).bytes:
                self._waker.idle_seconds = self._minutes() * 60
            self._is_done = True
        except (GpumemError, KeyboardInterrupt):  # it is tried again after another period
            self._quiet_since = time.monotonic()
        self._session.refresh()


def _allocations() -> int:
    return allocator.total(allocator.counters() if allocator.can_sample() else []).allocations
