"""Begin and end spans, and keep the history and each block's origin up to date."""

import contextlib
import math
import threading
import time
from collections import deque
from typing import Any, ClassVar

from ..diagnosis.diagnoser import Diagnoser
from ..errors import logging_our_faults
from ..holders.finder import HolderFinder
from ..keep import files, waiting
from ..machine import nvml_thread, own_process
from ..machine.nvml import Reading
from ..move.mover import Mover
from ..peak import report as watch_report
from ..peak.report import WatchReport
from ..peak.watch import Detail, Watch
from ..pytorch import allocator, cuda_driver, cuda_graphs, oom, peaks, runtime
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheListener
from ..pytorch.parallel import ParallelListener
from ..results.actions import Waiting
from ..results.cells import Cell, CellDevice
from ..tracking import own_account
from ..tracking.failure import Failure
from ..tracking.free_memory import FreeMemory
from ..tracking.notices import Notices
from ..tracking.origins import BEFORE_TRACKING, Origins
from ..tracking.sampler import Sampler
from ..tracking.span import Span
from ..units import MIB
from ..warnings.warner import Warner
from .frontend import Frontend
from .reporter import Reporter

# In seconds. Reading the counters holds the GIL, so samples are far apart.
_SAMPLE, _SAMPLE_WHEN_WATCHING = 0.06, 0.018
_TIME_TO_REPLY = 0.015
_BETWEEN_LIVE_UPDATES, _LONGEST_SILENCE = 0.9, 2.5
_VISIBLE_CHANGE = 32 * MIB  # about a pixel of the sidebar's bar


class Session:
    """It can search and act as soon as it is made. To track spans, `start` it."""

    current: ClassVar["Session | None"] = None  # the one that the public functions use

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.cells: deque[Cell] = deque()
        self.levels: list[Counters] = []  # as last read by a span's own thread
        self.begun = 0  # how many spans have
        self.kept_files: list[str] = []  # this notebook's that are waiting, newest first
        self.changes = 0  # how often those have moved
        self.origins = Origins(lambda: frontend.roots.namespace, self._running_count)
        self.finder = HolderFinder(frontend.roots, self.origins, frontend.wording)
        self.mover = Mover(frontend.roots, self.origins, frontend.wording, frontend.show_progress)
        self.diagnoser = Diagnoser(
            frontend.roots, frontend.typed_cells, self.finder, frontend.wording
        )
        self.warner = Warner(frontend.roots, self.finder, frontend.wording)
        self.notices = Notices()
        self.is_tracking = False
        self._free_memory = FreeMemory()
        self._open: dict[Span, Reporter] = {}  # oldest first
        self._sampler = Sampler(self._tick, self._next_tick)
        self._last_live_update = (0.0, 0.0, Counters())
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        own_process.environment_at_start()
        self._undo.enter_context(own_process.marking_descendants())
        self._undo.callback(runtime.ImportWatch(self._attach).remove)
        self.is_tracking = True

    def greet(self) -> None:
        """Say what cannot be seen here, and whether kept variables are waiting."""
        with logging_our_faults():
            if notice := self.notices.at_start():
                self.frontend.show(notice)
        with logging_our_faults():
            files.remove_spent()
            found = self.look_for_kept_files()
            if found.files:
                self.frontend.show(found)

    def look_for_kept_files(self) -> Waiting:
        found = waiting.for_this_notebook(self.frontend.identity)
        self.kept_files = [file.path for file in found.files]
        return found

    def stop(self) -> None:
        self.is_tracking = False
        for span in self.spans:
            self.abandon(span)
        self._undo.close()

    @property
    def spans(self) -> list[Span]:
        return list(self._open)

    def own_spans(self) -> list[Span]:
        """This thread's, outermost first."""
        return [span for span in self.spans if span.thread == threading.get_ident()]

    def span_here(self) -> Span | None:
        """This thread's innermost span. A thread with none works for the oldest."""
        return next(iter(self.own_spans()[-1:] or self.spans), None)

    def begin(self, source: str, count: int | None = None, cell_id: str | None = None) -> Span:
        span = Span(source, count, cell_id)
        self.begun += 1
        if span.peaks:  # what is new since the last span is no cell's, or that of one still running
            self._note_levels(span.peaks.before, self._running_count())
        self.origins.catch_up()
        self.origins.before_cell(source)
        if self.levels:
            span.note_lengths(self.frontend.roots.namespace)
        self._open[span] = Reporter(span, self.frontend, self.warner)
        self._sampler.reschedule()
        self.warner.deletions.before_cell(source)
        return span

    def watch(self, span: Span, detail: Detail, namespace: dict[str, Any] | None = None) -> None:
        """Record this span in detail, and report on it at its end."""
        if span.watch or allocator.must_not_read():
            return
        span.watch = watch = Watch()
        watch_report.note_the_start(watch, self.finder, self.origins)
        span.started = watch.record.begin()
        self._sampler.reschedule()
        watch.start(detail, self.frontend.roots.namespace if namespace is None else namespace)

    def abandon(self, span: Span) -> None:
        """Close a span without a record."""
        self._close(span, wants_a_report=False)

    def _close(self, span: Span, wants_a_report: bool) -> Reporter:
        try:
            reporter = self._open.pop(span)
            reporter.close()
            span.at_the_end.close()
        finally:
            if span.watch:
                span.watch.stop(wants_a_report)
        return reporter

    def end(self, span: Span, ok: bool, error: BaseException | None = None) -> Cell:
        """Record the span, and show its diagnosis, footer, warnings and report."""
        seconds, host_delta = time.monotonic() - span.started, span.host_delta()
        reporter = self._close(span, wants_a_report=True)
        is_nested = bool(self.own_spans())  # then the outer one keeps the record, and diagnoses
        devices: tuple[CellDevice, ...] = ()
        report = None
        try:
            if not allocator.must_not_read():
                levels = allocator.counters()
                devices = span.devices(levels)
                self._note_levels(levels, span.count, span.source)
                if span.watch:
                    report = WatchReport(span, span.watch, self.frontend, self.finder)
                if not is_nested:
                    self._diagnose(reporter, span, error, report)
                self._report(reporter, span, devices)
        finally:
            warnings = tuple(span.warnings)
            cell = Cell(
                span.count, ok, host_delta, devices, warnings, seconds, span.cell_id, span.title
            )
            if not is_nested:
                self.cells.append(cell)
            while len(self.cells) > self.frontend.settings.history_length:
                self.cells.popleft()
            self._sampler.reschedule()
        if report:
            span.report = report.result(cell)
            self.frontend.show(span.report, as_json=span.prints_json)
        return cell

    def refresh(self) -> None:
        """Take note of what has changed outside any span."""
        if not self._open and not allocator.must_not_read():
            self._note_levels(allocator.counters(), None)
            self.origins.catch_up()

    def _diagnose(
        self,
        reporter: Reporter,
        span: Span,
        error: BaseException | None,
        report: WatchReport | None,
    ) -> None:
        with logging_our_faults():
            failure = span.failure
            record = report.at_the_failure(failure.request.device) if report and failure else None
            found = None if error is None else self.diagnoser.diagnose(error, span, record)
            if found := found or self.diagnoser.diagnose_a_command(span):
                reporter.show_diagnosis(found)
            elif failure:
                self.diagnoser.diagnose_a_caught_error(span, failure)
                reporter.caught_errors = span.failures
            elif error is None:
                self.diagnoser.note_success(span)

    def _report(self, reporter: Reporter, span: Span, devices: tuple[CellDevice, ...]) -> None:
        reporter.show_footer(devices, lambda: self._free_memory.by_card(self.levels))
        if runtime.loaded() and not span.prints_json and (notice := self.notices.news()):
            self.frontend.show(notice)
        reporter.warn_at_the_end(devices)

    def _note_levels(self, levels: list[Counters], cell: int | None, source: str = "") -> None:
        self.origins.charge(cell, levels, source)
        levels = [level.without_peaks() for level in levels]
        if levels != self.levels:
            self.warner.note_change(self.levels, levels)
            self.levels = levels
            self.changes += 1
            self.frontend.note_change()

    def _running_count(self) -> int | None:
        span = self.span_here()
        return span.count if span else None

    def _attach(self) -> None:
        """PyTorch has been imported, just now or before the session started."""
        native = runtime.loaded()._C
        listeners = (
            CacheListener(lambda: span.cache_calls if (span := self.span_here()) else None),
            ParallelListener(lambda: span.replication if (span := self.span_here()) else None),
            cuda_driver.start,
        )
        with logging_our_faults():
            for listener in listeners:
                listener.install(native)
                self._undo.callback(listener.remove)
            peaks.keeper.install()
            self._undo.callback(peaks.keeper.retire)
            cuda_graphs.captures.install()
            self._undo.callback(cuda_graphs.captures.remove)
            oom.listen(self._note_failure)
            self._undo.callback(oom.stop_listening, self._note_failure)
            self._undo.callback(oom.listen_for_exceptions(self._note_exception).remove)
            self._sampler.start()
            self._undo.callback(self._sampler.stop)
            nvml_thread.read_later(self._note_first_reading)
            self._undo.callback(nvml_thread.stop)
            self._note_levels(allocator.counters(), BEFORE_TRACKING)
            self.origins.catch_up()
            for span in self.spans:
                if span.watch:
                    span.watch.record.start()

    def _note_first_reading(self, reading: Reading) -> None:
        self.notices.note(reading)
        own_account.entry.note_strangers(reading)

    def _note_failure(self, request: oom.Request, sizes: dict[int, int]) -> None:
        """Autograd's threads serve every span, so a failure on one of those may be any span's."""
        for span in self.own_spans() or self.spans:
            earlier = self.origins.on_record(sizes)
            span.failed_allocation = Failure(request, sizes, earlier, span.thread)

    def _note_exception(self, message: str) -> None:
        for span in self.spans:
            span.note_exception(message)

    def _next_tick(self) -> float:
        if self.origins.is_behind:
            return _TIME_TO_REPLY
        if any(span.watch for span in self.spans):
            return _SAMPLE_WHEN_WATCHING
        return _SAMPLE if self._open else math.inf

    def _tick(self) -> None:
        """On the sampler's thread."""
        with logging_our_faults():
            self.origins.catch_up()
            if not self._open or not allocator.can_sample():
                return
            now, levels = time.monotonic(), allocator.counters()
            for number, reporter in enumerate(list(self._open.values())):
                # Spans that overlap see the same rise. One warning of it is enough.
                reporter.add_sample(now, levels, may_warn=number == 0)
            self._update_live_figures(now, allocator.total(levels))

    def _update_live_figures(self, now: float, total: Counters) -> None:
        """An update costs more than a sample, and a loop's level never rests."""
        looked, updated, shown = self._last_live_update
        if now - looked < _BETWEEN_LIVE_UPDATES:
            return
        has_moved = abs(total.allocated - shown.allocated) > _VISIBLE_CHANGE
        if has_moved or total.reserved != shown.reserved or now - updated > _LONGEST_SILENCE:
            self.frontend.note_change()
            updated, shown = now, total
        self._last_live_update = now, updated, shown
