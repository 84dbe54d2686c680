"""What one span shows: its warnings, its footer, a diagnosis, and the report of a watched one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..diagnosis.warnings import imbalance
from ..diagnosis.warnings.growth import GrowthDetector
from ..diagnosis.warnings.warner import Warner
from ..heap.holders import HolderFinder
from ..pytorch import allocator, memory_map, moved
from ..pytorch.allocator import Counters
from ..results.cells import (
    Cell,
    CellDevice,
    CellWarning,
    EmptyCacheCalls,
    Footer,
    Watched,
    WatchedDevice,
)
from ..results.diagnoses import Alert, Brief, Explanation
from ..results.holders import Holder
from ..system import nvml_thread
from ..tracking import own_account
from ..tracking.span import Span
from .frontend import Frontend


class Reporter:
    """Every warning is recorded in the span, whether or not it is shown."""

    def __init__(self, span: Span, frontend: Frontend, warner: Warner) -> None:
        self._span, self._frontend, self._warner = span, frontend, warner
        self._detector = GrowthDetector(span.thread)
        self._growth: Alert | None = None  # given while the span ran
        self._lock = threading.Lock()  # so that the sampler does not warn after the end
        self._is_open = True

    @property
    def _may_warn(self) -> bool:
        return self._frontend.settings.warnings and not self._span.prints_json

    def close(self) -> None:
        if self._span.tracer:
            self._span.tracer.stop()
        if self._span.failure:
            self._span.failure.close()
        with self._lock:
            self._is_open = False

    def add_sample(self, at: float, levels: Sequence[Counters], may_warn: bool) -> None:
        """On the sampler's thread."""
        span = self._span
        if span.timeline:
            span.timeline.add(at, [level.allocated for level in levels])
        if self._growth or not may_warn:
            return
        if alert := self._detector.add(at, levels, span.cache_calls.count):
            with self._lock:
                if self._is_open:
                    self._growth = alert
                    span.context.run(self._give, alert)
                    self._frontend.note_change()

    def show_diagnosis(self, explanation: Explanation) -> None:
        if self._may_warn:
            self._frontend.show(Brief(explanation))

    def show_footer(
        self, devices: Sequence[CellDevice], free: Callable[[], dict[int, int | None]]
    ) -> None:
        changed = tuple(device for device in devices if device.changed)
        is_wanted = self._frontend.settings.footers and not self._span.prints_json
        if changed and is_wanted and not self._span.timeline:
            self._frontend.show(Footer(changed, free(), moved.parked_by_card()))

    def warn_at_the_end(self, devices: Sequence[CellDevice]) -> None:
        span, warner = self._span, self._warner
        has_calls = span.cache_calls.count and not allocator.why_no_counters()
        about_the_cache = None
        if has_calls or span.replication.devices:
            cards = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
            if has_calls:
                about_the_cache = warner.after_empty_cache(span.cache_calls, cards, self._may_warn)
                if not self._give(about_the_cache):
                    about_the_cache = None
            if span.replication.devices:
                self._give(
                    imbalance.diagnose(span.replication, devices, cards, self._frontend.wording)
                )
        may_show = self._may_warn and not self._growth
        about_reruns = warner.after_run(span.source, span.count, devices, may_show)
        if self._growth:
            self._name_what_grew(self._growth, about_the_cache)
        else:
            self._give(about_reruns)

    def _give(self, alert: Alert | None) -> bool:
        """True if it was shown."""
        if alert is None:
            return False
        shown = self._may_warn and self._warner.is_news(alert)
        self._warner.note_given(alert, shown)
        self._span.warnings.append(CellWarning(alert.kind, self._frontend.as_text(alert), shown))
        if shown:
            self._frontend.show(alert)
        return shown

    def _name_what_grew(self, growth: Alert, shown_above: Alert | None) -> None:
        span, recorded = self._span, self._span.warnings[0]
        if not recorded.shown:
            return
        sequel = replace(growth, headline="What grew:", notes=())
        # The warning about empty_cache() may have done the search, and said it all.
        first = shown_above.holders[:1] if shown_above else ()
        is_said = any(isinstance(each, Holder) and each.origin == span.count for each in first)
        if is_said:
            sequel = replace(sequel, holders=first)
        else:
            sequel = self._warner.with_holders(sequel, [span.count])
        if not sequel.holders and not sequel.notes:
            sequel = replace(sequel, headline="What grew was freed by the end of the cell.")
            self._warner.current = None
        message = f"{recorded.message}\n{self._frontend.as_text(sequel)}"
        span.warnings[0] = replace(recorded, message=message)
        if self._may_warn and not is_said:
            self._frontend.show(sequel)

    def show_watched(self, cell: Cell, finder: HolderFinder) -> None:
        span, calls = self._span, self._span.cache_calls
        left_behind: tuple[Holder, ...] = ()
        if reason := memory_map.why_no_map():
            span.notes.append(f"What it left behind is unknown: {reason}.")
        elif cell.devices:
            found = finder.find_among(lambda _, origin: origin == cell.count)
            left_behind = found.holders
            if not found.complete:
                span.notes.append(f"{self._frontend.wording.mention('why')} searches further.")
        watched = Watched(
            count=cell.count,
            ok=cell.ok,
            seconds=cell.seconds,
            host_delta=cell.host_delta,
            devices=tuple(self._watched_device(device, cell.seconds) for device in cell.devices),
            empty_cache=EmptyCacheCalls(calls.count, calls.freed, calls.by_libraries),
            left_behind=left_behind,
            lines=span.tracer.lines() if span.tracer else None,
            warnings=cell.warnings,
            notes=tuple(span.notes),
        )
        self._frontend.show(watched, as_json=span.prints_json)

    def _watched_device(self, device: CellDevice, seconds: float) -> WatchedDevice:
        points = [(0.0, device.before)]
        for at, levels in self._span.timeline.points if self._span.timeline else ():
            points.append((round(at - self._span.started, 3), levels[device.index]))
        points.append((round(seconds, 3), device.allocated))
        return WatchedDevice(
            device.index, device.before, device.allocated, device.peak, tuple(points)
        )
