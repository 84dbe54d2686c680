"""Make a command all or nothing, whatever errors, interrupts and other threads do."""

import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

from ..errors import GpumemError, InterruptedTooLate
from ..holders import snapshot as snapshots
from ..holders.clock import Clock, Progress
from ..holders.snapshot import HeapSnapshot
from ..interpreter import interrupts
from ..pytorch import allocator
from ..pytorch.moved import Moved
from . import messages
from .mover import Mover
from .progress import Meter

Result = TypeVar("Result")

_COPY_ERRORS = (RuntimeError, MemoryError, OSError, EOFError)
_SECONDS_TO_SEE_A_THREAD = 0.2

# If two threads resumed at once, the slower one would put stale bytes back.
_one_at_a_time = threading.RLock()


class Transaction:
    """One run of a command, as a context manager.

    Before `commit`, an error or an interrupt runs the callbacks in `undo`. After it, an interrupt
    waits until the command has its result.
    """

    def __init__(
        self, verb: str, progress: Progress | None, stop: threading.Event | None = None
    ) -> None:
        """Setting `stop` has the same effect as an interrupt."""
        self.undo = contextlib.ExitStack()
        self._progress = progress
        self._verb = verb
        self._stop = stop or threading.Event()
        self._held = contextlib.ExitStack()  # This holds the lock, and later defers interrupts.
        self._is_copying = False
        self._is_committed = False
        self._result: object = None

    def __enter__(self) -> "Transaction":
        allocator.refuse_during_a_capture()
        with contextlib.ExitStack() as locked:
            locked.enter_context(_one_at_a_time)
            self._before = allocator.total(allocator.counters())
            self._held = locked.pop_all()
        return self

    def start_copying(self, activity: str, total: int) -> Meter:
        """From here on, an interrupt takes effect only between two pieces of the copy."""
        self._defer_interrupts()
        self._is_copying = True
        return Meter(activity, total, self._progress, self._stop)

    def commit(self) -> None:
        self._defer_interrupts()
        self._is_committed = True
        self.undo.pop_all()

    def finish(self, result: Result) -> Result:
        """Remember the result, so that it can still be shown after a late interrupt."""
        self._result = result
        return result

    def has_seen_allocations(self) -> bool:
        """A move allocates nothing on a GPU before its commit, so these are another thread's."""
        return allocator.total(allocator.counters()).allocations != self._before.allocations

    def freed(self) -> tuple[int, int]:
        """Return how far reserved memory and allocated memory have fallen."""
        now = allocator.total(allocator.counters())
        return self._before.reserved - now.reserved, self._before.allocated - now.allocated

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._held:
            if error is not None and not self._is_committed:
                self._roll_back(error)
        if error is None and self._is_committed and self._stop.is_set():
            raise InterruptedTooLate(messages.too_late_to_stop(self._verb), self._result)

    def _defer_interrupts(self) -> None:
        self._held.enter_context(interrupts.deferred(self._stop))

    def _roll_back(self, error: BaseException) -> None:
        self._defer_interrupts()
        # The frames of the stopped work still refer to the storages that it made.
        traceback.clear_frames(error.__traceback__)
        self.undo.close()
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt(messages.stopped(self._verb)) from None
        if self._is_copying and isinstance(error, _COPY_ERRORS):
            raise GpumemError(messages.copy_failed(error)) from None


@contextlib.contextmanager
def complete_search(
    mover: Mover, parked: dict[int, Moved] | None = None, with_spilled: bool = False
) -> Iterator[HeapSnapshot]:
    """Search the heap. A move could miss a tensor after a partial search, so that is refused."""
    clock = Clock(progress=mover.progress)
    with snapshots.take(mover.roots, clock, parked=parked, with_spilled=with_spilled) as snapshot:
        if not snapshot.complete:
            raise GpumemError(messages.THREAD_IN_BACKWARD)
        yield snapshot


def give_threads_time() -> None:
    """Wait long enough for a busy thread to allocate, or to launch the work that it has begun."""
    time.sleep(_SECONDS_TO_SEE_A_THREAD)
