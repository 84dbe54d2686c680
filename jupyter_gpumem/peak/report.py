"""Build the result of a watched span from its recorders."""

import contextlib
from collections.abc import Iterator, Sequence

from ..holders.finder import HolderFinder
from ..interpreter.source import Sources
from ..pytorch import allocator, memory_map
from ..results.cells import Cell, CellDevice
from ..results.fixes import Wording
from ..results.holders import Holder
from ..results.watched import UNKNOWN, AtPeak, EmptyCacheCalls, Line, Watched, WatchedDevice
from ..tracking.origins import Origins
from ..tracking.span import Span
from . import history, messages, roles, summary
from .places import Places
from .record import Capture, Point
from .roles import HeapRoles
from .watch import Watch

_SEARCH_SECONDS_AT_THE_START = 0.5
# A moment stands for the peak only if it has this share of the peak's bytes.
_NEAR_ENOUGH = 0.98
# If a larger share of the peak is unexplained, the events that were read are not the peak's.
_MOST_UNKNOWN = 0.25


def note_the_start(watch: Watch, finder: HolderFinder, origins: Origins) -> None:
    """Find the role and the cell of each existing block, since it may be gone by the end."""
    if allocator.total(allocator.counters()).allocated and not memory_map.why_no_map():
        with finder.automatic_search(_SEARCH_SECONDS_AT_THE_START) as search:
            watch.roles_before = roles.in_the_heap(search)
            watch.cells_before = origins.of(search.snapshot.blocks.sizes)


class WatchReport:
    """Searches the heap when it is made. Make it after the span's recorders have stopped."""

    def __init__(
        self, span: Span, watch: Watch, cells: Sequence[str], wording: Wording, finder: HolderFinder
    ) -> None:
        self._span = span
        self._watch = watch
        self._record = watch.record
        self._places = Places(span, Sources(cells))
        self._roles_at_the_end = HeapRoles()
        self._left_behind: tuple[Holder, ...] = ()
        self._notes = list(watch.notes)
        why_no_map = memory_map.why_no_map()
        if why_no_map:
            self._notes.append(messages.only_the_height_is_known(why_no_map))
        elif any(gpu.last_event != gpu.first_event for gpu in self._record.gpus.values()):
            self._search_the_heap(finder, wording)

    def at_the_failure(self, index: int) -> AtPeak | None:
        gpu = self._record.gpus.get(index)
        if gpu is None or gpu.failure is None:
            return None
        return self._summarise(gpu.failure)

    def result(self, cell: Cell) -> Watched:
        devices = tuple(self._device(device, cell.seconds) for device in cell.devices)
        notes = [*self._notes, *self._notes_on_what_is_missing(devices)]
        if cell.ok and self._span.failure:
            notes.append(messages.CAUGHT_OUT_OF_MEMORY)
        calls = self._span.cache_calls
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
            notes=tuple(notes),
            _subject=self._span.subject,
        )

    def _search_the_heap(self, finder: HolderFinder, wording: Wording) -> None:
        with finder.automatic_search() as search:
            self._roles_at_the_end = roles.in_the_heap(search)
            new_holders = search.holders(self._is_new)
        self._left_behind = new_holders.holders
        if not new_holders.complete and self._span.subject != "script":
            self._notes.append(messages.search_ran_out_of_time(wording))

    def _is_new(self, address: int, origin: int | None) -> bool:
        if self._span.subject == "cell":
            return origin == self._span.count
        if address not in self._record.blocks_before:
            return True
        return any(address in gpu.new_addresses for gpu in self._record.gpus.values())

    def _summarise(self, capture: Capture) -> AtPeak:
        return summary.summarise(capture, self._watch, self._places, self._roles_at_the_end)

    def _device(self, device: CellDevice, seconds: float) -> WatchedDevice:
        points = [Point(0.0, device.before, device.reserved - device.reserved_delta)]
        if device.index in self._record.gpus:
            points += self._record.gpus[device.index].timeline()
        points.append(Point(seconds, device.allocated, device.reserved))
        allocated = []
        reserved = []
        for point in points:
            time = round(min(point.seconds, seconds), 6)
            allocated.append((time, point.allocated))
            reserved.append((time, point.reserved))
        return WatchedDevice(
            index=device.index,
            before=device.before,
            after=device.allocated,
            peak=device.peak,
            timeline=tuple(allocated),
            reserved_timeline=tuple(reserved),
            limit=_limit(device),
            at_peak=self._at_the_peak(device),
        )

    def _at_the_peak(self, device: CellDevice) -> AtPeak | None:
        gpu = self._record.gpus.get(device.index)
        if gpu is None or gpu.peak is None or not device.peak:
            return None
        if (gpu.peak.allocated or 0) < device.peak * _NEAR_ENOUGH:
            return None
        at_peak = self._summarise(gpu.peak._replace(allocated=device.peak))
        if at_peak.roles[UNKNOWN] > device.peak * _MOST_UNKNOWN and not self._record.lacks_stacks:
            return None
        return at_peak

    def _lines(self) -> tuple[Line, ...] | None:
        if self._watch.lines is None:
            return None
        lines = []
        for frame, totals in self._watch.lines.totals.items():
            if not totals.allocated and not totals.net:
                continue
            place = self._places.of_frame(frame)
            line = Line(
                line=frame.line,
                function=place.function,
                source=place.source,
                hits=totals.hits,
                allocated=totals.allocated,
                net=totals.net,
                peak=totals.peak,
                cell=place.cell,
                file=place.file,
            )
            lines.append(line)
        return tuple(sorted(lines, key=lambda line: (-line.peak, -line.net, -line.allocated)))

    def _notes_on_what_is_missing(self, devices: tuple[WatchedDevice, ...]) -> Iterator[str]:
        if memory_map.why_no_map():
            if self._watch.lines:
                yield messages.NO_LINES_WITH_THIS_ALLOCATOR
            return
        for device in devices:
            if device.peak and not device.at_peak:
                yield messages.peak_is_not_in_the_history(device.index)
        if self._record.lacks_stacks:
            yield messages.HISTORY_LACKS_STACKS
        if self._watch.layers and self._watch.layers.could_not_tag:
            if history.can_tag():
                yield messages.NO_ACTIVATIONS_IN_THE_USERS_HISTORY
            else:
                yield messages.NO_ACTIVATIONS_IN_THIS_PYTORCH


def _limit(device: CellDevice) -> int | None:
    if allocator.has_context(device.index) and not allocator.capturing:
        # The call fails after an error that has broken the CUDA context.
        with contextlib.suppress(RuntimeError):
            return allocator.capacity(device.index)
    return None
