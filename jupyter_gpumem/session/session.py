"""Begin and end spans, and keep the history and each block's origin up to date."""

import contextlib
import math
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import logging_our_faults
from ..holders.finder import HolderFinder
from ..interpreter.collector import first_use
from ..keep import files
from ..machine import nvml_thread, own_process
from ..machine.nvml import Reading
from ..move.mover import Mover
from ..pytorch import allocator, cuda_driver, cuda_graphs, oom, peaks, runtime, spilled
from ..pytorch.allocator import Counters
from ..pytorch.cache_calls import CacheCalls, CacheListener
from ..pytorch.parallel import ParallelListener, Replication
from ..results.cells import Cell, CellDevice
from ..tracking import own_account
from ..tracking.failure import Failure
from ..tracking.free_memory import FreeMemory
from ..tracking.notices import Notices
from ..tracking.origins import BEFORE_TRACKING, Origins
from ..tracking.sampler import Sampler
from ..tracking.span import Span
from ..warnings.warner import Warner
from .frontend import Detail, Frontend
from .live_figures import LiveFigures
from .reporter import Reporter

if TYPE_CHECKING:
    from ..diagnosis.diagnoser import Diagnoser
    from ..peak.report import WatchReport
    from ..peak.watch import Watch
    from ..results.actions import Waiting
    from ..results.diagnoses import Explanation

# These are in seconds. Reading the counters holds the GIL, so samples are far apart.
_BETWEEN_SAMPLES = 0.06
_BETWEEN_WATCHED_SAMPLES = 0.018
_TIME_TO_REPLY = 0.015


class Session:
    """It can search and act as soon as it is made. To track spans, `start` it."""

    current: ClassVar["Session | None"] = None  # The public functions use this one.

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.cells: deque[Cell] = deque()
        self.levels: list[Counters] = []  # A span's own thread last read these.
        self.changes = 0  # This counts how often the levels have changed.
        self.begun = 0  # This counts the spans that have begun.
        self.origins = Origins(lambda: frontend.roots.namespace, self._running_count)
        self.finder = HolderFinder(frontend.roots, self.origins, frontend.wording)
        self.mover = Mover(frontend.roots, self.origins, frontend.wording, frontend.show_progress)
        self.warner = Warner(frontend.roots, self.finder, frontend.wording)
        self.notices = Notices()
        self.is_tracking = False
        self._diagnoser: Diagnoser | None = None
        self._free_memory = FreeMemory()
        self._reporters: dict[Span, Reporter] = {}  # The oldest open span is first.
        self._sampler = Sampler(self._tick, self._seconds_to_next_tick)
        self._live_figures = LiveFigures()
        self._undo = contextlib.ExitStack()

    @property
    def diagnoser(self) -> "Diagnoser":
        if self._diagnoser is None:
            with first_use():
                from ..diagnosis.diagnoser import Diagnoser

            frontend = self.frontend
            self._diagnoser = Diagnoser(
                frontend.roots, frontend.typed_cells, self.finder, frontend.wording
            )
        return self._diagnoser

    @property
    def last_diagnosis(self) -> "Explanation | None":
        """The diagnosis of the last GPU error, unless the user's code caught that error."""
        if self._diagnoser is None or self._diagnoser.was_caught:
            return None
        return self._diagnoser.last

    def start(self) -> None:
        own_process.environment_at_start()
        self._undo.enter_context(own_process.marking_descendants())
        self._undo.callback(runtime.ImportWatch(self._attach).remove)
        self.is_tracking = True

    def stop(self) -> None:
        self.is_tracking = False
        for span in self.spans:
            self.abandon(span)
        self._undo.close()

    def greet(self) -> None:
        """Say what cannot be seen here, and whether kept variables are waiting."""
        with logging_our_faults():
            notice = self.notices.at_start()
            if notice:
                self.frontend.show(notice)
        with logging_our_faults():
            files.remove_spent()
            if files.everyones():
                waiting = self.waiting_files()
                if waiting.files:
                    self.frontend.show(waiting)

    def waiting_files(self) -> "Waiting":
        with first_use():
            from ..keep import waiting

        return waiting.for_this_notebook(self.frontend.identity)

    @property
    def spans(self) -> list[Span]:
        return list(self._reporters)

    @property
    def is_watching(self) -> bool:
        return bool(self._watches())

    def own_spans(self) -> list[Span]:
        """This thread's open spans, from the outermost."""
        return [span for span in self.spans if span.thread == threading.get_ident()]

    def span_here(self) -> Span | None:
        """This thread's innermost span. A thread that has none works for the oldest span."""
        own_spans = self.own_spans()
        if own_spans:
            return own_spans[-1]
        return next(iter(self.spans), None)

    def begin(self, source: str, count: int | None = None, cell_id: str | None = None) -> Span:
        span = Span(source, count, cell_id)
        self.begun += 1
        if span.peaks:
            # Memory that is new since the last span belongs to no cell, or to one that still runs.
            self._note_levels(span.peaks.before, self._running_count())
        self.origins.catch_up()
        self.origins.before_cell(source)
        if self.levels:
            span.note_lengths(self.frontend.roots.namespace)
        self._reporters[span] = Reporter(span, self.frontend, self.warner)
        self._sampler.reschedule()
        self.warner.deletions.before_cell(source)
        return span

    def watch(
        self, span: Span, detail: Detail, namespace: dict[str, Any] | None = None
    ) -> "Watch | None":
        """Record this span in detail, and report on it at its end."""
        reporter = self._reporters[span]
        if reporter.watch or allocator.must_not_read() or spilled.running:
            return None
        with first_use():
            from ..peak import report
            from ..peak.watch import Watch

        watch = reporter.watch = Watch()
        report.note_the_start(watch, self.finder, self.origins)
        span.started = watch.record.begin()
        self._sampler.reschedule()
        if namespace is None:
            namespace = self.frontend.roots.namespace
        watch.start(namespace, lines=detail.lines, layers=detail.layers)
        return watch

    def abandon(self, span: Span) -> None:
        """Close a span without a record."""
        self._reporters.pop(span).close(wants_a_report=False)

    def end(self, span: Span, ok: bool, error: BaseException | None = None) -> Cell:
        """Record the span, and show its diagnosis, footer, warnings and report."""
        seconds = time.monotonic() - span.started
        host_delta = span.host_delta()
        reporter = self._reporters.pop(span)
        reporter.close(wants_a_report=True)
        # An outer span keeps the record of an inner one, and diagnoses its error.
        is_outermost = not self.own_spans()
        devices: tuple[CellDevice, ...] = ()
        report = None
        try:
            if not allocator.must_not_read():
                self._give_back_spilled_ram()
                levels = allocator.counters()
                devices = span.devices(levels)
                self._note_levels(levels, span.count, span.source)
                report = self._watch_report(span, reporter.watch)
                if is_outermost:
                    with logging_our_faults():
                        self._diagnose(reporter, span, error, report)
                self._report(reporter, span, devices)
        finally:
            warnings = tuple(span.warnings)
            cell = Cell(
                span.count, ok, host_delta, devices, warnings, seconds, span.cell_id, span.title
            )
            if is_outermost:
                self._remember(cell)
            self._sampler.reschedule()
        if report:
            span.report = report.result(cell)
            self.frontend.show(span.report, as_json=span.prints_json)
        return cell

    def refresh(self) -> None:
        """Take note of what has changed outside any span."""
        if not self._reporters and not allocator.must_not_read():
            self._note_levels(allocator.counters(), None)
            self.origins.catch_up()

    def _give_back_spilled_ram(self) -> None:
        if spilled.pools and not allocator.capturing and not allocator.sticky_error():
            spilled.give_back_free_ram()

    def _remember(self, cell: Cell) -> None:
        self.cells.append(cell)
        while len(self.cells) > self.frontend.settings.history_length:
            self.cells.popleft()

    def _watch_report(self, span: Span, watch: "Watch | None") -> "WatchReport | None":
        if watch is None:
            return None
        from ..peak.report import WatchReport

        return WatchReport(span, watch, self.frontend.cells(), self.frontend.wording, self.finder)

    def _diagnose(
        self,
        reporter: Reporter,
        span: Span,
        error: BaseException | None,
        report: "WatchReport | None",
    ) -> None:
        failure = span.failure
        explanation = None
        if error is not None:
            at_the_failure = None
            if report and failure:
                at_the_failure = report.at_the_failure(failure.request.device)
            explanation = self.diagnoser.diagnose(error, span, at_the_failure)
        if explanation is None and span.printed:
            explanation = self.diagnoser.diagnose_a_command(span)

        if explanation:
            reporter.show_diagnosis(explanation)
        elif failure:
            self.diagnoser.diagnose_a_caught_error(span, failure)
            reporter.caught_errors = span.failures
        elif error is None and self._diagnoser:
            self._diagnoser.note_success(span)

    def _report(self, reporter: Reporter, span: Span, devices: tuple[CellDevice, ...]) -> None:
        reporter.show_footer(devices, lambda: self._free_memory.by_card(self.levels))
        if runtime.loaded() and not span.prints_json:
            notice = self.notices.news()
            if notice:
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

    def _cache_calls_here(self) -> CacheCalls | None:
        span = self.span_here()
        return span.cache_calls if span else None

    def _replication_here(self) -> Replication | None:
        span = self.span_here()
        return span.replication if span else None

    def _watches(self) -> list["Watch"]:
        reporters = list(self._reporters.values())
        return [reporter.watch for reporter in reporters if reporter.watch]

    def _attach(self) -> None:
        """PyTorch has been imported, just now or before the session started."""
        with logging_our_faults():
            self._listen_to_pytorch()
            self._sampler.start()
            self._undo.callback(self._sampler.stop)
            nvml_thread.read_later(self._note_first_reading)
            self._undo.callback(nvml_thread.stop)
            self._note_levels(allocator.counters(), BEFORE_TRACKING)
            self.origins.catch_up()
            for watch in self._watches():
                watch.record.start()

    def _listen_to_pytorch(self) -> None:
        native = runtime.loaded()._C
        listeners = (
            CacheListener(self._cache_calls_here),
            ParallelListener(self._replication_here),
            cuda_driver.start,
        )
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

    def _seconds_to_next_tick(self) -> float:
        if self.origins.is_behind:
            return _TIME_TO_REPLY
        if self._watches():
            return _BETWEEN_WATCHED_SAMPLES
        if self._reporters:
            return _BETWEEN_SAMPLES
        return math.inf

    def _tick(self) -> None:
        """This runs on the sampler's thread."""
        with logging_our_faults():
            self.origins.catch_up()
            if not self._reporters or not allocator.can_sample():
                return
            now = time.monotonic()
            levels = allocator.counters()
            for number, reporter in enumerate(list(self._reporters.values())):
                # Spans that overlap see the same rise. One warning of it is enough.
                reporter.add_sample(now, levels, may_warn=number == 0)
            if self._live_figures.need_an_update(now, allocator.total(levels)):
                self.frontend.note_change()
