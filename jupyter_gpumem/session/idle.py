"""Park a kernel that its user has left, and resume it when they come back."""

import threading
import time
from collections import Counter
from collections.abc import Callable

from ..actions.park import Parker
from ..errors import GpumemError, InterruptedTooLate, logging_our_faults
from ..pytorch import allocator, moved, runtime
from ..results.diagnoses import Notice
from ..units import duration, size
from .session import Session

_LONGEST_WAIT = 3600.0  # seconds; a lock's timeout has a limit


class IdleParking:
    """The front end reports each execution. None runs while the kernel is being parked."""

    def __init__(self, session: Session, minutes: Callable[[], float]) -> None:
        self._session, self._minutes = session, minutes
        self._lock = threading.RLock()
        self._executions: Counter[int] = Counter()  # those that are running, by thread
        self._quiet_since = time.monotonic()
        self._allocations: int | None = None  # the allocator's count then, once it has been read
        self._is_done = False  # parked, with no use of the GPU since
        self._parked_after = 0.0  # seconds: the setting then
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
        self.resume()

    def begin(self, by_the_user: bool) -> None:
        """Waits for a parking that is under way. The user's return cuts that short."""
        if by_the_user:
            self._woken.set()
        with self._lock:
            if self._thread and not self._executions:
                self._note_other_work()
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

    def resume(self) -> None:
        """Bring back what was parked unasked, and say so."""
        with self._lock:
            entries = {at: entry for at, entry in moved.entries().items() if entry.by == "idle"}
            if not entries:
                return
            parked = f"This kernel was parked after {duration(self._parked_after)} idle"
            try:
                resumed = self._session.resumer.resume_among(entries)
                text = f"{parked}. Its {size(resumed.bytes)} is back on the GPU."
            except InterruptedTooLate:
                text = f"{parked}, and is back on the GPU."
            except (GpumemError, KeyboardInterrupt) as error:
                text = f"{parked}, and still is. {error} Each cell tries again."
            self._session.frontend.show(Notice(text))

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
        return not self._is_done and time.monotonic() - self._quiet_since >= self._minutes() * 60

    def _note_other_work(self) -> None:
        """A thread or a task may use the GPU between cells."""
        before, self._allocations = self._allocations, _allocations()
        if self._allocations != before:
            self._quiet_since, self._is_done = time.monotonic(), False

    def _park(self) -> None:
        session, frontend = self._session, self._session.frontend
        self._woken.clear()
        self._parked_after = self._minutes() * 60
        try:
            Parker(frontend.roots, session.origins, frontend.wording, woken=self._woken).park(False)
            self._is_done = True
        except (GpumemError, KeyboardInterrupt):  # it is tried again after another period
            self._quiet_since = time.monotonic()
        session.refresh()


def _allocations() -> int:
    return allocator.total(allocator.counters() if allocator.can_sample() else []).allocations
