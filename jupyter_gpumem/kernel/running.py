"""The cell that is running now: where it started from, and what the sampler has seen of it."""

from __future__ import annotations

import contextvars
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..diagnosis.alert import Alert
    from ..diagnosis.growing import GrowthDetector
    from ..ledger.history import CellWarning
    from ..ledger.lines import LineTracer
    from ..ledger.watched import Timeline
    from ..probes.allocator import Counters
    from .watch import Options


class RunningCell:
    def __init__(self, source: str, cell_id: str | None, host_before: int | None) -> None:
        self.source, self.cell_id, self.host_before = source, cell_id, host_before
        self.started, self.thread = time.monotonic(), threading.get_ident()
        # ipykernel finds the cell that an output belongs to in a context variable.
        self.context = contextvars.copy_context()
        self.lock = threading.Lock()  # held by the sampler while it warns
        self.finished = False
        self.hushed = False  # it prints JSON, which nothing may follow
        self.before: list[Counters] = []
        self.warnings: list[CellWarning] = []
        self.detector: GrowthDetector | None = None
        self.growth: Alert | None = None
        self.watch: Options | None = None
        self.timeline: Timeline | None = None
        self.tracer: LineTracer | None = None
        self.notes: list[str] = []

    def finish(self) -> None:
        with self.lock:
            self.finished = True
        if self.tracer:
            self.tracer.stop()

    @property
    def title(self) -> str:
        lines = (line.strip() for line in self.source[:2000].splitlines())
        first = next((line for line in lines if line and not line.startswith("%%")), "")
        return first if len(first) <= 36 else first[:35] + "…"
