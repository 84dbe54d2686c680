"""A span is a stretch of the user's work that is measured as one: a cell, a block or a script."""

import contextlib
import contextvars
import re
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ..machine import host_memory, secrets
from ..pytorch import allocator
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.parallel import Replication
from ..pytorch.peaks import PeakRecorder
from ..results.cells import CellDevice, CellWarning
from .failure import Failure

if TYPE_CHECKING:
    from ..results.watched import Subject, Watched

_LONGEST_TITLE = 36
_MOST_WRITES = 500
_NAME = re.compile(r"[^\W\d]\w*")


class Span:
    """The state of one span. Each has its own recorders, since cells of two subshells overlap."""

    def __init__(self, source: str, count: int | None = None, cell_id: str | None = None) -> None:
        self.source = source
        self.count = count
        self.cell_id = cell_id
        self.thread = threading.get_ident()
        # ipykernel finds the cell that an output belongs to in a context variable.
        self.context = contextvars.copy_context()
        self.prints_json = False  # If it does, nothing else may be shown.
        self.peaks: PeakRecorder | None = None
        if not allocator.must_not_read():
            self.peaks = PeakRecorder()
        self.cache_calls = CacheCalls()
        self.replication = Replication()
        self.failed_allocation: Failure | None = None  # It has not become an exception yet.
        self.failure: Failure | None = None  # This is the last one that did.
        self.failures = 0
        self.lengths: dict[str, int] = {}  # The lists that it mentions had these at its start.
        self.printed: deque[str] = deque(maxlen=_MOST_WRITES)  # This is its commands' output.
        self.at_the_end = contextlib.ExitStack()
        self.warnings: list[CellWarning] = []
        self.subject: Subject = "cell"
        self.home: tuple[str, str] | None = None  # A block is in this file and function.
        self.report: Watched | None = None  # A watched span has this after its end.
        self._host_before = host_memory.used()
        self.started = time.monotonic()

    @property
    def title(self) -> str:
        """The start of the span's first line of code, without any secrets."""
        for line in self.source[:2000].splitlines():
            line = line.strip()
            if line and not line.startswith("%%"):
                return _shortened(secrets.masked_line(line))
        return ""

    def note_lengths(self, namespace: dict[str, Any]) -> None:
        """Note how long each mentioned list is, so that `fix` can undo a failed span's appends."""
        for name in set(_NAME.findall(self.source)):
            value = namespace.get(name)
            if type(value) is list:
                self.lengths[name] = len(value)

    def note_exception(self, message: str) -> None:
        """Keep the latest out-of-memory error. The code must have caught any earlier ones."""
        failure = self.failed_allocation
        self.failed_allocation = None
        if failure is None:  # A library is raising the same error anew.
            return
        if self.failure:
            self.failure.close()
        failure.note_exception(message)
        self.failure = failure
        self.failures += 1

    def host_delta(self) -> int | None:
        """Return the change in this process's CPU RAM so far, or None if it is unknown."""
        now = host_memory.used()
        if not now or not self._host_before:
            return None
        return now - self._host_before

    def devices(self, levels: list[Counters]) -> tuple[CellDevice, ...]:
        """Return what the span has done to each GPU that it used."""
        if self.peaks is None:
            return ()
        devices = []
        for index, now in enumerate(levels):
            before = self.peaks.before_on(index)
            peak = self.peaks.peak(index, now)
            has_changed = now.without_peaks() != before.without_peaks()
            # cudaMallocAsync counts no allocations, so there only the peak shows a spike.
            has_spiked = peak is not None and peak > before.allocated
            if has_changed or has_spiked:
                device = CellDevice(
                    index=index,
                    allocated_delta=now.allocated - before.allocated,
                    reserved_delta=now.reserved - before.reserved,
                    peak=peak,
                    allocated=now.allocated,
                    reserved=now.reserved,
                )
                devices.append(device)
        return tuple(devices)


def _shortened(line: str) -> str:
    if len(line) <= _LONGEST_TITLE:
        return line
    return line[: _LONGEST_TITLE - 1] + "…"
