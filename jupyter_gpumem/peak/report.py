"""Put the report of a watched span together."""

import contextlib
from collections.abc import Iterator, Sequence

from ..holders.finder import HolderFinder
from ..interpreter.source import Sources
from ..pytorch import allocator, memory_map
from ..pytorch.card_names import card_name
from ..results.cells import Cell, CellDevice
from ..results.fixes import Wording
from ..results.holders import Holder
from ..results.watched import UNKNOWN, AtPeak, EmptyCacheCalls, Line, Watched, WatchedDevice
from ..tracking.origins import Origins
from ..tracking.span import Span
from . import history, roles, summary
from .places import Places
from .record import Capture, Card
from .timeline import Point
from .watch import Watch

_SECONDS_AT_THE_START = 0.5
_MOST_UNKNOWN = 0.25
_NEAR_ENOUGH = 0.98  # of the peak, for a moment to stand for it


def note_the_start(watch: Watch, finder: HolderFinder, origins: Origins) -> None:
    """What the blocks are for that are there now. They may be gone by the end."""
    if allocator.total(allocator.counters()).allocated and not memory_map.why_no_map():
        with finder.automatic_search(_SECONDS_AT_THE_START) as search:
            watch.roles_before = roles.in_the_heap(search)
            watch.cells_before = origins.of(search.snapshot.blocks.sizes)


class WatchReport:
    """Made after the span's recorders have stopped."""

    def __init__(
        self, span: Span, watch: Watch, cells: Sequence[str], wording: Wording, finder: HolderFinder
    ) -> None:
        self._span, self._watch = span, watch
        self._places = Places(span, Sources(cells))
        self._roles: roles.Roles = {}
        self._left_behind: tuple[Holder, ...] = ()
        self._notes, self._lacks_stacks = list(watch.notes), watch.record.lacks_stacks
        if reason := memory_map.why_no_map():
            self._notes.append(
                f"What made the peak, when it came and what was left behind are unknown: {reason}."
            )
        elif any(card.last_event != card.first_event for card in watch.record.cards.values()):
            with finder.automatic_search() as search:
                self._roles = roles.in_the_heap(search)
                found = search.holders(self._is_new)
            self._left_behind = found.holders
            if not found.complete and span.subject != "script":
                self._notes.append(f"{wording.mention('why')} searches further.")

    def _is_new(self, address: int, origin: int | None) -> bool:
        if self._span.subject == "cell":
            return origin == self._span.count
        record = self._watch.record
        is_remade = any(address in card.made for card in record.cards.values())
        return is_remade or address not in record.baseline

    def at_the_failure(self, index: int) -> AtPeak | None:
        card = self._watch.record.cards.get(index)
        return self._summary(card.failure, index) if card and card.failure else None

    def result(self, cell: Cell) -> Watched:
        span, calls = self._span, self._span.cache_calls
        devices = tuple(self._device(device, cell.seconds) for device in cell.devices)
        return Watched(
            count=cell.count,
            ok=cell.ok,
            seconds=cell.seconds,
            host_delta=cell.host_delta,
            devices=devices,
            empty_cache=EmptyCacheCalls(calls.count, calls.freed, calls.by_libraries),
            left_behind=self._left_behind,
            lines=self._lines(),
            warnings=cell.warnings,
            notes=(*self._notes, *self._what_was_not_seen(devices), *self._failures(cell)),
            _subject=span.subject,
        )

    def _summary(self, capture: Capture, index: int) -> AtPeak:
        return summary.summarise(capture, index, self._watch, self._places, self._roles)

    def _device(self, device: CellDevice, seconds: float) -> WatchedDevice:
        card = self._watch.record.cards.get(device.index, Card(0, 0))
        at_peak = None
        if card.peak and device.peak and (card.peak.level or 0) >= device.peak * _NEAR_ENOUGH:
            at_peak = self._summary(card.peak._replace(level=device.peak), device.index)
            if at_peak.roles[UNKNOWN] > device.peak * _MOST_UNKNOWN and not self._lacks_stacks:
                at_peak = None  # these events are not those of the peak
        points = [
            Point(0.0, device.before, device.reserved - device.reserved_delta),
            *(card.exact_timeline or card.timeline.points),
            Point(seconds, device.allocated, device.reserved),
        ]
        times = [round(min(point.seconds, seconds), 6) for point in points]
        return WatchedDevice(
            device.index,
            device.before,
            device.allocated,
            device.peak,
            timeline=tuple(zip(times, (point.allocated for point in points), strict=True)),
            reserved_timeline=tuple(zip(times, (point.reserved for point in points), strict=True)),
            limit=_limit(device),
            at_peak=at_peak,
        )

    def _lines(self) -> tuple[Line, ...] | None:
        if self._watch.lines is None:
            return None
        found = []
        for frame, totals in self._watch.lines.totals.items():
            if totals.allocated or totals.net:
                at = self._places.of_frame(frame)
                figures = totals.hits, totals.allocated, totals.net, totals.peak
                found.append(Line(frame.line, at.function, at.source, *figures, at.cell, at.file))
        return tuple(sorted(found, key=lambda each: (-each.peak, -each.net, -each.allocated)))

    def _failures(self, cell: Cell) -> Iterator[str]:
        if cell.ok and self._span.failure:
            yield (
                "An allocation ran out of memory, and the code went on. The peak may be that of "
                "an attempt that it gave up, such as a larger batch."
            )

    def _what_was_not_seen(self, devices: tuple[WatchedDevice, ...]) -> Iterator[str]:
        if memory_map.why_no_map():
            if self._watch.lines:
                yield "Lines were not traced under this allocator."
            return
        for device in devices:
            if device.peak and not device.at_peak:
                yield (
                    f"What made the peak on {card_name(device.index)} is unknown: it is not "
                    "in PyTorch's memory history. One of your own needs `enabled='all'`, and "
                    "enough `max_entries`."
                )
        if self._lacks_stacks:
            yield "Lines and some roles are unknown: your own memory history records no stacks."
        if self._watch.layers and self._watch.layers.could_not_tag:
            reason = "your own memory history is on" if history.can_tag() else "PyTorch is too old"
            yield f"The layers lack most of their activations: {reason}."


def _limit(device: CellDevice) -> int | None:
    if allocator.has_context(device.index) and not allocator.capturing:
        with contextlib.suppress(RuntimeError):  # as after a sticky error
            return allocator.capacity(device.index)
    return None
