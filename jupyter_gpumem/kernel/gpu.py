"""The GPU's side of each cell: before it, while it runs, and after it."""

import importlib
import time
from typing import TYPE_CHECKING, Any

from ..ledger import own_account
from ..ledger.history import Cell, CellDevice
from ..ledger.origins import BEFORE_TRACKING, Origins
from ..probes import allocator, cuda_driver, nvml_thread, oom, peaks
from ..probes.allocator import Counters
from ..probes.cache_calls import CacheCalls, CacheListener
from ..probes.nvml import Reading
from ..probes.parallel import ParallelListener, Replication
from ..units import MIB
from ..views import cells as cell_views
from ..views import findings
from . import alerts, output
from .errors import ErrorDesk
from .free_memory import FreeMemory
from .guard import never_failing_the_cell
from .running import RunningCell
from .sampler import Sampler
from .watch import Options

if TYPE_CHECKING:
    from .tracker import Tracker

_PUBLISH_WHILE_RUNNING = 0.9  # seconds
_VISIBLE = 32 * MIB  # about a pixel of the sidebar's bar


class GpuTracker:
    def __init__(self, tracker: "Tracker") -> None:
        self._tracker, self._shell, self._settings = tracker, tracker.shell, tracker.settings
        self.origins = Origins()
        self.alerts = alerts.Alerts(self._shell, self._settings, self.origins)
        self.errors = ErrorDesk(self._shell, self.origins)
        self.revision = 0  # rises whenever the holders may have changed
        self.panel_holders: dict[str, Any] | None = None
        self._cache, self._parallel = CacheListener(), ParallelListener()
        self._free = FreeMemory()
        self._sampler = Sampler(self._sample)
        self._levels: list[Counters] = []  # as `origins` last saw them
        self._published = (0.0, Counters())

    def attach(self) -> None:
        """PyTorch has been imported, just now or before the extension was loaded."""
        for part in (peaks.keeper, self._cache, self._parallel, cuda_driver.start):
            with never_failing_the_cell():
                part.install()
        self._sampler.start(first=_preload)
        self._sampler.resume(Sampler.USUAL)
        nvml_thread.read_later(self._first_reading)
        self.catch_up(BEFORE_TRACKING)
        oom.listen(self.errors.observe)

    def stop(self) -> None:
        for part in (self._cache, self._parallel, cuda_driver.start):
            part.remove()
        oom.stop_listening(self.errors.observe)
        self._sampler.stop()
        nvml_thread.stop()
        peaks.keeper.retire()

    def _first_reading(self, reading: Reading) -> None:
        self._tracker.notices.hear(reading)
        own_account.entry.note_strangers(reading)

    def catch_up(
        self, cell: int | None = None, levels: list[Counters] | None = None, source: str = ""
    ) -> None:
        """Charge new blocks to `cell`. Those of threads and callbacks between cells have none."""
        levels = [each._replace(peak=0) for each in levels or allocator.counters()]
        if levels != self._levels:
            self.origins.update(cell, self._levels, levels, source, self._shell.user_ns)
            self.alerts.note_change(self._levels, levels)
            self._levels = levels
            self._note_revision()

    def _note_revision(self) -> None:
        self.revision += 1
        self._tracker.publisher.publish()

    def open(self, cell: RunningCell) -> None:
        cell.before = peaks.keeper.start_cell()
        self.catch_up(None, cell.before)
        self.origins.witness_before(cell.source, self._shell.user_ns)
        self.errors.forget_failure()
        self._cache.calls, self._parallel.seen = CacheCalls(), Replication()
        self._sampler.resume(Sampler.USUAL)

    def watch(self, options: Options) -> None:
        from . import watch_report

        cell = self._tracker.running
        if cell and not cell.watch:
            self._sampler.resume(Sampler.WATCHING)
            watch_report.begin(cell, options, self._shell)

    def _sample(self) -> None:
        """On the sampler's thread."""
        cell = self._tracker.running
        with never_failing_the_cell():
            if cell is None or not allocator.can_sample():
                return
            now, levels = time.monotonic(), allocator.counters()
            if cell.timeline:
                cell.timeline.add(now, [each.allocated for each in levels])
            if now - self._published[0] > _PUBLISH_WHILE_RUNNING:
                self._publish_if_moved(now, allocator.total(levels))
            if cell.growth is None and now - cell.started > Sampler.USUAL:
                self.alerts.on_sample(cell, now, levels, self._cache.calls.count)
                if cell.growth:
                    self._tracker.publisher.publish()

    def _publish_if_moved(self, now: float, total: Counters) -> None:
        """Writing the state file costs more than sampling, and a loop's level never rests."""
        shown = self._published[1]
        if total.reserved != shown.reserved or abs(total.allocated - shown.allocated) > _VISIBLE:
            self._tracker.publisher.publish()
            shown = total
        self._published = now, shown

    def measure(self, cell: RunningCell, count: int | None) -> tuple[CellDevice, ...]:
        """What the cell that has just ended did to each card that it touched."""
        self._sampler.pause()
        after, devices = allocator.counters(), []
        for index, now in enumerate(after):
            before = cell.before[index] if index < len(cell.before) else Counters()
            peak = peaks.keeper.cell_peak(index, before, now)
            # cudaMallocAsync counts no allocations, so there only the peak shows a spike.
            if now._replace(peak=0) != before._replace(peak=0) or (peak or 0) > before.allocated:
                deltas = now.allocated - before.allocated, now.reserved - before.reserved
                devices.append(CellDevice(index, *deltas, peak, now.allocated, now.reserved))
        with never_failing_the_cell():
            self.catch_up(count, after, cell.source)
            if not devices and self.panel_holders and self.origins.has_blocks:  # names may move
                self._note_revision()
        return tuple(devices)

    def report(
        self,
        cell: RunningCell,
        count: int | None,
        devices: tuple[CellDevice, ...],
        error: BaseException | None,
    ) -> None:
        """Under the cell: an error's diagnosis, the footer, and any warnings."""
        changed = [device for device in devices if device.changed]
        wants_footer = changed and self._settings.footers and not cell.hushed and not cell.watch
        calls, parallel = self._cache.calls, self._parallel.seen
        has_calls = calls.count and not allocator.blind_spot()
        reading = nvml_thread.read(nvml_thread.BRIEF) if has_calls or parallel.devices else None
        with never_failing_the_cell():
            found = None if error is None else self.errors.diagnose(error)
            if found and self._settings.warnings and not cell.hushed:
                output.show(self._shell, findings.explanation(found, brief=True))
        if wants_footer:
            free = self._free.by_card(self._levels, reading)
            output.show(self._shell, cell_views.footer(changed, free))
        if not cell.hushed:
            self._tracker.notices.say_any_news(allocator.blind_spot())
        deadline = time.monotonic() + alerts.BUDGET
        accounts = own_account.devices(reading) if reading else ()
        if has_calls:
            self.alerts.on_empty_cache(cell, calls, accounts, deadline)
        if parallel.devices:
            self.alerts.on_data_parallel(cell, parallel, devices, accounts)
        self.alerts.on_growth(cell, count, devices, deadline)

    def report_watched(self, cell: RunningCell, record: Cell) -> None:
        from . import watch_report

        watched = watch_report.finish(cell, record, self._cache.calls, self._shell, self.origins)
        if cell.watch and cell.watch.json:
            output.print_json(watched)
        else:
            output.show(self._shell, cell_views.watched(watched))


def _preload() -> None:
    """Off the cell's thread, so that the first warning stays within its time."""
    with never_failing_the_cell():
        for module in ("diagnosis.unfreed", "diagnosis.growing", "commands"):
            importlib.import_module(f"..{module}", __package__)
