"""The cell that is running now: where it started from, and what the sampler has seen of it."""

import contextvars
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..diagnosis.alert import Alert
from ..ledger.history import CellDevice, CellWarning
from ..probes import peaks
from ..probes.allocator import Counters
from .watch import Options

if TYPE_CHECKING:
    from ..diagnosis.growing import GrowthDetector
    from ..ledger.lines import LineTracer
    from ..ledger.watched import Timeline


@dataclass
class RunningCell:
    source: str
    cell_id: str | None
    before: list[Counters]
    host_before: int | None
    started: float = field(default_factory=time.monotonic)
    thread: int = field(default_factory=threading.get_ident)
    # ipykernel finds the cell that an output belongs to in a context variable.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    lock: threading.Lock = field(default_factory=threading.Lock)
    finished: bool = False
    hushed: bool = False  # it has printed JSON, which nothing may follow
    warnings: list[CellWarning] = field(default_factory=list)
    detector: "GrowthDetector | None" = None
    growth: Alert | None = None
    watch: Options | None = None
    timeline: "Timeline | None" = None
    tracer: "LineTracer | None" = None
    notes: list[str] = field(default_factory=list)

    def touched(self, after: list[Counters]) -> tuple[CellDevice, ...]:
        devices = []
        for index, now in enumerate(after):
            before = self.before[index] if index < len(self.before) else Counters()
            peak = peaks.keeper.cell_peak(index, before, now)
            # cudaMallocAsync counts no allocations, so there only the peak shows a spike.
            if now._replace(peak=0) != before._replace(peak=0) or (peak or 0) > before.allocated:
                deltas = now.allocated - before.allocated, now.reserved - before.reserved
                devices.append(CellDevice(index, *deltas, peak, now.allocated, now.reserved))
        return tuple(devices)

    @property
    def title(self) -> str:
        lines = (line.strip() for line in self.source[:2000].splitlines())
        first = next((line for line in lines if line and not line.startswith("%%")), "")
        return first if len(first) <= 36 else first[:35] + "…"
