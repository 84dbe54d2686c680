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
    """It owns its recorders, since spans can overlap, as the cells of two subshells do."""

    def __init__(self, source: str, count: int | None = None, cell_id: str | None = None) -> None:
        self.source, self.count, self.cell_id = source, count, cell_id
        self.thread = threading.get_ident()
        # ipykernel finds the cell that an output belongs to in a context variable.
        self.context = contextvars.copy_context()
        self.prints_json = False  # then nothing else may be shown
        self.peaks = None if allocator.must_not_read() else PeakRecorder()
        self.cache_calls, self.replication = CacheCalls(), Replication()
        self.failed_allocation: Failure | None = None  # It has not become an exception yet.
        self.failure: Failure | None = None  # This is the last one that did.
        self.failures = 0
        self.lengths: dict[str, int] = {}  # The lists that it mentions had these at its start.
        self.printed: deque[str] = deque(maxlen=_MOST_WRITES)  # This is its commands' output.
        self.at_the_end = contextlib.ExitStack()
        self.warnings: list[CellWarning] = []
        self.subject: Subject = "cell"
        self.home: tuple[str, str] | None = None  # of a block: the file and function that it is in
        self.report: Watched | None = None  # of a watched one, after its end
        self._host_before = host_memory.used()
        self.started = time.monotonic()

    @property
    def title(self) -> str:
        """The start of its first line of code, without its secrets."""
        for line in self.source[:2000].splitlines():
            line = line.strip()
            if line and not line.startswith("%%"):
                line = secrets.masked_line(line)
                return line if len(line) <= _LONGEST_TITLE else line[: _LONGEST_TITLE - 1] + "…"
        return ""

    def note_lengths(self, namespace: dict[str, Any]) -> None:
        """After a failure, `fix` can then take out what the span has added."""
        for name in set(_NAME.findall(self.source)):
            if type(value := namespace.get(name)) is list:
                self.lengths[name] = len(value)

    def note_exception(self, message: str) -> None:
        """Only the last out-of-memory error is kept: the code may have caught the others."""
        failure, self.failed_allocation = self.failed_allocation, None
        if failure is None:  # A library is raising the same error anew.
            return
        if self.failure:
            self.failure.close()
        failure.note_exception(message)
        self.failure = failure
        self.failures += 1

    def host_delta(self) -> int | None:
        now = host_memory.used()
        return now - self._host_before if now and self._host_before else None

    def devices(self, levels: list[Counters]) -> tuple[CellDevice, ...]:
        """What it has done to each card that it touched."""
        if self.peaks is None:
            return ()
        devices = []
        for index, now in enumerate(levels):
            before, peak = self.peaks.before_on(index), self.peaks.peak(index, now)
            # cudaMallocAsync counts no allocations, so there only the peak shows a spike.
            if now.without_peaks() != before.without_peaks() or (peak or 0) > before.allocated:
                deltas = now.allocated - before.allocated, now.reserved - before.reserved
                devices.append(CellDevice(index, *deltas, peak, now.allocated, now.reserved))
        return tuple(devices)
