"""A span is a stretch of the user's work that is measured as one: a cell, a block or a script."""

import contextvars
import threading
import time

from ..pytorch import allocator
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.parallel import Replication
from ..pytorch.peaks import PeakRecorder
from ..results.cells import CellDevice, CellWarning
from ..system import host_memory
from .failure import Failure
from .lines import LineTracer
from .timeline import Timeline

_LONGEST_TITLE = 36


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
        self.failure: Failure | None = None
        self.warnings: list[CellWarning] = []
        self.timeline: Timeline | None = None  # these three are for a watched span
        self.tracer: LineTracer | None = None
        self.notes: list[str] = []
        self._host_before = host_memory.used()
        self.started = time.monotonic()

    @property
    def title(self) -> str:
        """The start of its first line of code."""
        for line in self.source[:2000].splitlines():
            line = line.strip()
            if line and not line.startswith("%%"):
                return line if len(line) <= _LONGEST_TITLE else line[: _LONGEST_TITLE - 1] + "…"
        return ""

    def note_failure(self, failure: Failure) -> None:
        """Only the last counts: the code may have caught the others."""
        if self.failure:
            self.failure.close()
        self.failure = failure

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
            if now._replace(peak=0) != before._replace(peak=0) or (peak or 0) > before.allocated:
                deltas = now.allocated - before.allocated, now.reserved - before.reserved
                devices.append(CellDevice(index, *deltas, peak, now.allocated, now.reserved))
        return tuple(devices)

    def start_watching(self, lines_of: dict[str, object] | None) -> None:
        """Record a timeline, and trace the lines of the code that has these globals, if given."""
        self.timeline = Timeline()
        if lines_of is None:
            return
        if obstacle := LineTracer.obstacle():
            self.notes.append(f"Lines were not traced: {obstacle}.")
        else:
            self.tracer = LineTracer(lines_of, self.source)
            self.tracer.start()
