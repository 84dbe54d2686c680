"""Raise a cell's warnings: record each, and show it unless its cause was the last one shown."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ..diagnosis.alert import Alert
from ..holders.answer import Holder
from ..ledger.account import DeviceAccount
from ..ledger.growth import Reruns
from ..ledger.history import CellDevice, CellWarning
from ..ledger.origins import Origins
from ..probes import allocator
from ..probes.allocator import Counters
from ..probes.cache_calls import CacheCalls
from ..probes.parallel import Replication
from ..probes.shell import Shell
from ..units import MIB, size
from ..views import holders, text
from . import output
from .running import RunningCell
from .settings import GpuMem

BUDGET = 0.2  # seconds, for all of a cell's searches together
_RELIEF = 64 * MIB


class Alerts:
    def __init__(self, shell: Shell, settings: GpuMem, origins: Origins) -> None:
        self._shell, self._settings, self._origins = shell, settings, origins
        self._reruns = Reruns()
        self._last_shown: dict[str, tuple[object, ...]] = {}
        self.current: Alert | None = None

    def note_change(self, before: Sequence[Counters], after: Sequence[Counters]) -> None:
        """Once memory has come back, the last warning is out of date, and may be given anew."""
        for old, new in zip(before, after, strict=False):
            if max(old.allocated - new.allocated, old.reserved - new.reserved) >= _RELIEF:
                self._last_shown.pop("empty_cache", None)
                self.current = None

    def raise_(self, cell: RunningCell, alert: Alert) -> None:
        is_new = not alert.cause or self._last_shown.get(alert.kind) != alert.cause
        shown = is_new and self._settings.warnings and not cell.hushed
        document = holders.alert(alert)
        cell.warnings.append(CellWarning(alert.kind, text.render(document), shown))
        self.current = alert
        if shown:
            self._last_shown[alert.kind] = alert.cause
            output.show(self._shell, document)

    def on_sample(
        self, cell: RunningCell, at: float, levels: Sequence[Counters], cache_calls: int
    ) -> None:
        """On the sampler's thread."""
        from ..diagnosis.growing import GrowthDetector

        cell.detector = cell.detector or GrowthDetector(cell.thread)
        if alert := cell.detector.add(at, levels, cache_calls):
            with cell.lock:
                if not cell.finished:
                    cell.growth = alert
                    cell.context.run(self.raise_, cell, alert)

    def on_empty_cache(
        self, cell: RunningCell, calls: CacheCalls, cards: Sequence[DeviceAccount], deadline: float
    ) -> None:
        from ..diagnosis import unfreed

        if alert := unfreed.diagnose(calls, cards, self._shell, self._origins, deadline):
            self.raise_(cell, alert)

    def on_data_parallel(
        self,
        cell: RunningCell,
        seen: Replication,
        devices: Sequence[CellDevice],
        cards: Sequence[DeviceAccount],
    ) -> None:
        from ..diagnosis import imbalance

        if alert := imbalance.diagnose(seen, devices, cards):
            self.raise_(cell, alert)

    def on_growth(
        self, cell: RunningCell, count: int | None, devices: Sequence[CellDevice], deadline: float
    ) -> None:
        """Name what grew in a cell that was warned of, or warn of one that adds at every run."""
        runs = [(self._reruns.add(cell.source, count, device), device) for device in devices]
        if cell.growth:
            self._name_what_grew(cell, cell.growth, count, deadline)
            return
        for counts, device in runs:
            if counts:
                headline = (
                    f"Memory on GPU {device.index} is growing with each run of this cell: "
                    f"+{size(device.allocated_delta)} again, {len(counts)} runs in a row."
                )
                alert = Alert("growth", headline, ("reruns", hash(cell.source)))
                self.raise_(cell, self._with_holders(alert, counts, deadline))
                return

    def _name_what_grew(
        self, cell: RunningCell, alert: Alert, count: int | None, deadline: float
    ) -> None:
        named = replace(alert, headline="What grew:", notes=())
        # An empty_cache() warning just above may have done the search, and said it all.
        above = self.current.holders[:1] if self.current and cell.warnings[-1].shown else ()
        is_said = any(isinstance(each, Holder) and each.origin == count for each in above)
        if is_said:
            named = replace(named, holders=above)
        else:
            named = self._with_holders(named, [count], deadline)
        if not named.holders and not named.notes:
            named = replace(named, headline="What grew was freed by the end of the cell.")
            self.current = None
        document = holders.alert(named)
        first = cell.warnings[0]
        cell.warnings[0] = replace(first, message=f"{first.message}\n{text.render(document)}")
        if first.shown and not cell.hushed and not is_said:
            output.show(self._shell, document)

    def _with_holders(self, alert: Alert, counts: Sequence[int | None], deadline: float) -> Alert:
        from ..holders.report import find_holders_of

        seconds = deadline - time.monotonic()
        if allocator.backend() == "native" and seconds > 0:
            (found,) = find_holders_of(
                self._shell, self._origins, seconds, lambda _, c: c in counts
            )
            total = sum(each.bytes for each in found.holders)
            large = tuple(h for h in found.holders[:3] if h.bytes >= max(MIB, total / 10))
            if large or (found.complete and found.unexplained < _RELIEF):
                partial = () if found.complete else ("At least that: `%gpumem why` has the rest.",)
                return replace(alert, holders=large, notes=partial)
        return replace(alert, notes=("`%gpumem why` lists what holds it.",))
