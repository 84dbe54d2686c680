"""Make an action all or nothing."""

import contextlib
import threading
import traceback
from types import TracebackType
from typing import TypeVar

from ..errors import GpumemError, InterruptedTooLate, first_line
from ..holders.clock import Progress
from ..interpreter import interrupts
from ..pytorch import allocator
from .progress import Meter

Result = TypeVar("Result")

_COPY_ERRORS = (RuntimeError, MemoryError, OSError, EOFError)
_one_at_a_time = threading.RLock()  # A second resume would put stale bytes back.


class Transaction:
    """Before `commit`, an error or an interrupt runs `undo`. After it, an interrupt has to wait
    until the action has its result."""

    def __init__(
        self, verb: str, progress: Progress | None, stop: threading.Event | None = None
    ) -> None:
        """Setting `stop` has the effect of an interrupt."""
        self.undo = contextlib.ExitStack()
        self.progress = progress
        self._verb = verb
        self._stop = stop or threading.Event()
        self._held = contextlib.ExitStack()  # It has the lock, and then the interrupts.
        self._is_copying = self._is_committed = False
        self._result: object = None

    def __enter__(self) -> "Transaction":
        allocator.refuse_during_a_capture()
        with contextlib.ExitStack() as locked:
            locked.enter_context(_one_at_a_time)
            self._before = allocator.total(allocator.counters())
            self._held = locked.pop_all()
        return self

    def start_copying(self, doing: str, total: int) -> Meter:
        """From here on, an interrupt takes effect only between two pieces of the copy."""
        self._hold_interrupts()
        self._is_copying = True
        return Meter(doing, total, self.progress, self._stop)

    def commit(self) -> None:
        self._hold_interrupts()
        self._is_committed = True
        self.undo.pop_all()

    def finish(self, result: Result) -> Result:
        self._result = result
        return result

    def has_seen_allocations(self) -> bool:
        """A move allocates nothing on a GPU before its commit, so these are another thread's."""
        return allocator.total(allocator.counters()).allocations != self._before.allocations

    def freed(self) -> tuple[int, int]:
        """How far reserved and allocated memory have fallen."""
        now = allocator.total(allocator.counters())
        return self._before.reserved - now.reserved, self._before.allocated - now.allocated

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._held:
            if error is not None and not self._is_committed:
                self._roll_back(error)
        if error is None and self._is_committed and self._stop.is_set():
            message = f"{self._verb} had gone too far to stop, and is done."
            raise InterruptedTooLate(message, self._result)

    def _hold_interrupts(self) -> None:
        self._held.enter_context(interrupts.deferred(self._stop))

    def _roll_back(self, error: BaseException) -> None:
        self._hold_interrupts()
        # The frames of the stopped work still have its new storages.
        traceback.clear_frames(error.__traceback__)
        self.undo.close()
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt(f"{self._verb} has stopped, and has changed nothing.") from None
        if self._is_copying and isinstance(error, _COPY_ERRORS):
            raise GpumemError(
                f"The copy failed, and nothing changed: {first_line(error)}"
            ) from None
