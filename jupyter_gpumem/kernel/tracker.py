"""Follow a kernel from cell to cell."""

import contextlib
import importlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from ..ledger import own_account
from ..ledger.history import Cell, CellDevice
from ..ledger.origins import BEFORE_TRACKING, Origins
from ..probes import allocator, cuda_driver, frames, lineage, nvml_thread, oom, peaks, processes
from ..probes.allocator import Counters
from ..probes.cache_calls import CacheCalls, CacheListener
from ..probes.nvml import Reading
from ..probes.parallel import ParallelListener, Replication
from ..probes.pytorch import ImportWatch
from ..probes.shell import Shell
from ..views import cells as cell_views
from . import alerts, output, panel, watch
from .errors import ErrorDesk
from .notices import Notices
from .publisher import Publisher
from .running import RunningCell
from .sampler import Sampler
from .settings import GpuMem

active: "Tracker | None" = None

_log = logging.getLogger("jupyter_gpumem")
_NVML_SECONDS = 0.04
_PUBLISH_WHILE_RUNNING = 0.5  # seconds


@contextlib.contextmanager
def _never_failing_the_cell() -> Iterator[None]:
    try:
        yield
    except Exception:
        if os.environ.get("JUPYTER_GPUMEM_DEBUG"):
            raise
        _log.debug("jupyter-gpumem has skipped a step", exc_info=True)


class Tracker:
    def __init__(self, shell: Shell, settings: GpuMem) -> None:
        self.shell, self.settings = shell, settings
        self.cells: deque[Cell] = deque()
        self.origins = Origins()
        self.alerts = alerts.Alerts(shell, settings, self.origins)
        self.errors = ErrorDesk(shell, self.origins)
        self.notices = Notices(shell)
        self.publisher = Publisher(shell, lambda: panel.gather(self))
        self.running: RunningCell | None = None
        self.cells_started = 0
        self.revision = 0  # rises whenever the holders may have changed
        self.panel_holders: dict[str, Any] | None = None
        self.on_change: Callable[[], None] | None = None
        self._cache, self._parallel = CacheListener(), ParallelListener()
        self._sampler = Sampler(self._sample)
        self._levels: list[Counters] = []  # as `origins` last saw them
        self._published = (0.0, self._levels)
        self._hooks = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}

    def start(self) -> None:
        self._outer_mark = os.environ.get(lineage.MARK)
        os.environ[lineage.MARK] = lineage.mark_of(psutil.Process())
        self._import_watch = ImportWatch(self._attach_to_pytorch)
        for event, hook in self._hooks.items():
            self.shell.events.register(event, hook)
        with _never_failing_the_cell():
            self.catch_up(BEFORE_TRACKING)
            self.publisher.start()
            self.notices.at_load()
            if frames.inside_cell():  # the rest of the loading cell counts too
                info = getattr(self.shell.displayhook.exec_result, "info", None)
                self._open(info, watchable=False)

    def stop(self) -> None:
        for event, hook in self._hooks.items():
            self.shell.events.unregister(event, hook)
        self._close()
        for part in (self._import_watch, self._cache, self._parallel, cuda_driver.start):
            part.remove()
        peaks.keeper.retire()
        oom.stop_listening(self.errors.observe)
        self._sampler.stop()
        self.publisher.stop()
        nvml_thread.stop()
        os.environ.pop(lineage.MARK, None)
        os.environ.update({lineage.MARK: self._outer_mark} if self._outer_mark else {})

    def hush(self) -> None:
        """Add nothing to the running cell's output."""
        if self.running:
            self.running.hushed = True

    def watch_from_here(self, options: watch.Options) -> None:
        from . import watch_report

        if self.running and not self.running.watch:
            watch_report.begin(self.running, options, self.shell)
            self._sampler.resume(Sampler.WATCHING)

    def catch_up(self, cell: int | None = None, levels: list[Counters] | None = None) -> None:
        """Charge new blocks to `cell`. Those of threads and callbacks between cells have none."""
        levels = allocator.counters() if levels is None else levels
        if [each._replace(peak=0) for each in levels] != self._levels:
            self.origins.update(cell)
            self.alerts.note_change(self._levels, levels)
            self._levels = [each._replace(peak=0) for each in levels]
            self.revision += 1
            self.publisher.publish()

    def _attach_to_pytorch(self) -> None:
        for part in (peaks.keeper, self._cache, self._parallel, cuda_driver.start):
            with _never_failing_the_cell():
                part.install()
        with _never_failing_the_cell():
            oom.listen(self.errors.observe)
        with _never_failing_the_cell():
            self._sampler.start()
            nvml_thread.read_later(self._first_reading)

    def _first_reading(self, reading: Reading) -> None:
        self.notices.hear(reading)
        own_account.entry.note_strangers(reading)
        # This thread is idle now. Importing here keeps the first warning within its time.
        with _never_failing_the_cell():
            for module in ("diagnosis.unfreed", "diagnosis.growing", "commands"):
                importlib.import_module(f"..{module}", __package__)

    def _before_cell(self, info: Any) -> None:
        with _never_failing_the_cell():
            if not frames.inside_cell():
                self._close()
                self._open(info)
            elif options := watch.options_of(info.raw_cell):  # as under %%capture
                self.watch_from_here(options)

    def _open(self, info: Any, watchable: bool = True) -> None:
        source, cell_id = getattr(info, "raw_cell", ""), getattr(info, "cell_id", None)
        before = peaks.keeper.start_cell()
        self.catch_up(None, before)
        self.origins.witness_before(source, self.shell.user_ns)
        self.errors.forget_failure()
        self._cache.calls, self._parallel.seen = CacheCalls(), Replication()
        self.cells_started += 1
        self.running = RunningCell(source, cell_id, before, processes.host_memory())
        self._sampler.resume(Sampler.USUAL)
        if watchable and (options := watch.options_of(source)):
            self.watch_from_here(options)

    def _close(self) -> RunningCell | None:
        cell, self.running = self.running, None
        self._sampler.pause()
        if cell:
            with cell.lock:
                cell.finished = True
            if cell.tracer:
                cell.tracer.stop()
        return cell

    def _sample(self) -> None:
        """On the sampler's thread."""
        cell = self.running
        with _never_failing_the_cell():
            if cell is None or not allocator.can_sample():
                return
            now, levels = time.monotonic(), allocator.counters()
            if cell.timeline:
                cell.timeline.add(now, [each.allocated for each in levels])
            if now - self._published[0] > _PUBLISH_WHILE_RUNNING:
                sizes = [Counters(each.allocated, each.reserved) for each in levels]
                if sizes != self._published[1]:
                    self.publisher.publish()
                self._published = now, sizes
            if cell.growth is None and now - cell.started > Sampler.USUAL:
                self._watch_growth(cell, now, levels)

    def _watch_growth(self, cell: RunningCell, now: float, levels: list[Counters]) -> None:
        from ..diagnosis.growing import GrowthDetector

        cell.detector = cell.detector or GrowthDetector(cell.thread)
        if alert := cell.detector.add(now, levels, self._cache.calls.count):
            with cell.lock:
                if not cell.finished:
                    cell.growth = alert
                    cell.context.run(self.alerts.raise_, cell, alert)
                    self.publisher.publish()

    def _after_cell(self, result: Any) -> None:
        # An interrupt that lands here was meant for the cell, which is already over.
        with contextlib.suppress(KeyboardInterrupt), _never_failing_the_cell():
            if not frames.inside_cell() and (cell := self._close()):
                self._account_for(cell, result)

    def _account_for(self, cell: RunningCell, result: Any) -> None:
        seconds, after, host = (
            time.monotonic() - cell.started,
            allocator.counters(),
            processes.host_memory(),
        )
        count = result.execution_count if result and result.info.store_history else None
        devices = cell.touched(after)
        try:
            self.catch_up(count, after)
            if devices:
                self.origins.witness(cell.source, self.shell.user_ns)
            elif self.panel_holders and self.origins.has_blocks:  # names may have moved
                self.revision += 1
                self.publisher.publish()
            self._report(cell, count, devices, result.error_in_exec if result else None)
        finally:
            record = Cell(
                count=count,
                ok=bool(result and result.success),
                host_delta=None
                if host is None or cell.host_before is None
                else host - cell.host_before,
                devices=devices,
                warnings=tuple(cell.warnings),
                seconds=seconds,
                cell_id=cell.cell_id,
                title=cell.title,
            )
            self.cells.append(record)
            while len(self.cells) > self.settings.history_length:
                self.cells.popleft()
        if cell.watch:
            self._report_watched(cell, record)
        if devices or cell.warnings:
            self.publisher.publish()
            if self.on_change:
                self.on_change()

    def _report(
        self,
        cell: RunningCell,
        count: int | None,
        devices: tuple[CellDevice, ...],
        error: BaseException | None,
    ) -> None:
        deadline = time.monotonic() + alerts.BUDGET
        calls, parallel = self._cache.calls, self._parallel.seen
        changed = [device for device in devices if device.changed]
        wants_footer = changed and self.settings.footers and not cell.hushed and not cell.watch
        wants_cards = bool((calls.count and not allocator.blind_spot()) or parallel.devices)
        reading = (
            nvml_thread.read(_NVML_SECONDS, wants_cards)
            if wants_footer or wants_cards
            else Reading()
        )
        if error is not None:
            with _never_failing_the_cell():
                self._report_error(cell, error)
        if wants_footer:
            cards = [reading.card(device.uuid) for device in allocator.devices()]
            free = {index: card.free for index, card in enumerate(cards) if card}
            output.show(self.shell, cell_views.footer(changed, free))
        if not cell.hushed:
            self.notices.say_any_news()
        if wants_cards:
            accounts = own_account.devices(reading)
            if calls.count and not allocator.blind_spot():
                self.alerts.on_empty_cache(cell, calls, accounts, deadline)
            if parallel.devices:
                self.alerts.on_data_parallel(cell, parallel, devices, accounts)
        self.alerts.on_growth(cell, count, devices, deadline)

    def _report_error(self, cell: RunningCell, error: BaseException) -> None:
        from ..views import findings

        found = self.errors.diagnose(error)
        if found and self.settings.warnings and not cell.hushed:
            output.show(self.shell, findings.explanation(found, brief=True))

    def _report_watched(self, cell: RunningCell, record: Cell) -> None:
        from . import watch_report

        watched = watch_report.finish(cell, record, self._cache.calls, self.shell, self.origins)
        if cell.watch and cell.watch.json:
            output.print_json(watched)
        else:
            output.show(self.shell, cell_views.watched(watched))
