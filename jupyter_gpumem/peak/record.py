"""Record each GPU's blocks at its peak in a span, and its memory over time.

Reading PyTorch's memory history takes time for every event in it. So it is read only at the end,
and when a new peak would otherwise drop out of its ring. The peak counter tells when there is one.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ..errors import logging_our_faults
from ..interpreter import collector
from ..pytorch import allocator, memory_map
from ..pytorch.allocator import Counters
from ..pytorch.peaks import PeakRecorder
from . import history, replay
from .ownership import Ownership, OwnershipLog
from .replay import Level, LiveBlock, Moment, Replay

# A peak is read once it is this many events old. The rest of the ring allows for a late sampler.
_READ_AFTER = history.EVENTS // 3
# A new peak is read before the end only if it is this many times the peak that was last read.
_WORTH_READING = 1.01
_MOST_POINTS = 600


class Capture(NamedTuple):
    """A moment that has been read from the history."""

    moment: Moment
    allocated: int | None  # No counter has this for the moment of a failure.
    reaches_the_start: bool  # The history went back to the start of the span.
    ownership: Ownership | None  # This is None without `--layers`.


class Point(NamedTuple):
    """The highest levels from this time until the next point."""

    seconds: float
    allocated: int
    reserved: int

    def merged_with(self, later: "Point") -> "Point":
        allocated = max(self.allocated, later.allocated)
        reserved = max(self.reserved, later.reserved)
        return Point(self.seconds, allocated, reserved)


class SampledTimeline:
    """A timeline of bounded length that loses no spike. When it is full, its points are paired."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._samples_per_point = 1
        self._samples_in_last_point = 0

    def add(self, sample: Point) -> None:
        if self._samples_in_last_point:
            self.points[-1] = self.points[-1].merged_with(sample)
        else:
            self.points.append(sample)
        self._samples_in_last_point += 1
        if self._samples_in_last_point < self._samples_per_point:
            return
        self._samples_in_last_point = 0
        if len(self.points) == _MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [first.merged_with(second) for first, second in pairs]
            self._samples_per_point *= 2


@dataclass
class GpuRecord:
    """The record of one GPU. An event's number is the count of allocations and frees before it.

    Either `peak` has been read for the `highest` level, or that level was reached after the event
    `unread_since`. In that case it can be read for as long as the ring goes back so far.
    """

    first_event: int
    last_event: int  # This is the count at the last sample.
    highest: int = -1
    unread_since: int | None = None
    peak: Capture | None = None
    failure: Capture | None = None
    new_addresses: set[int] = field(default_factory=set)  # These live blocks are known to be new.
    sampled_timeline: SampledTimeline = field(default_factory=SampledTimeline)
    exact_timeline: list[Point] = field(default_factory=list)

    def timeline(self) -> list[Point]:
        """The exact timeline exists only if the history had all the events of the span."""
        if self.exact_timeline:
            return self.exact_timeline
        return self.sampled_timeline.points

    def must_be_read_now(self) -> bool:
        if self.unread_since is None or self.last_event - self.unread_since < _READ_AFTER:
            return False
        if self.peak is None or self.peak.allocated is None:
            return True
        return self.highest > self.peak.allocated * _WORTH_READING


class PeakRecord:
    """Call `start` once PyTorch is imported, `sample` often, and `finish` at the end."""

    def __init__(self) -> None:
        self.began = 0.0  # This is in seconds since the epoch, as the history's times are.
        self.gpus: dict[int, GpuRecord] = {}
        self.blocks_before: dict[int, LiveBlock] = {}
        self.lacks_stacks = False  # The user's own history may record none.
        self.ownership_log: OwnershipLog | None = None
        self._began_monotonic = 0.0
        self._laps = PeakRecorder()
        self._lock = threading.RLock()
        self._last_sample = 0.0
        self._is_on = False
        self._has_older_events = False

    def begin(self) -> float:
        """Count times from now, and return the monotonic time."""
        self.began = time.time()
        self._began_monotonic = time.monotonic()
        return self._began_monotonic

    def start(self) -> None:
        if self._is_on:
            return
        if allocator.counters() and not memory_map.why_no_map():
            with collector.paused():
                self.blocks_before = replay.current_blocks()
        self._is_on = True
        self._has_older_events = history.recorder.join(self._read_now)

    def sample(self) -> None:
        """This runs on the sampler's thread."""
        with self._lock:
            if self._is_on and allocator.can_sample():
                self._read_the_counters()
                if any(gpu.must_be_read_now() for gpu in self.gpus.values()):
                    self._read_the_history(is_last=False)

    def finish(self, wants_a_report: bool) -> None:
        with self._lock:
            if not self._is_on:
                return
            try:
                if wants_a_report:
                    self._read_now(is_last=True)
            finally:
                self._is_on = False
                history.recorder.leave(self._read_now)

    def _read_now(self, is_last: bool = False) -> None:
        with self._lock, logging_our_faults():
            if self._is_on and allocator.can_sample() and not memory_map.why_no_map():
                self._read_the_counters()
                self._read_the_history(is_last)

    def _read_the_counters(self) -> None:
        lap_start = self._last_sample
        self._last_sample = time.monotonic() - self._began_monotonic
        for index, lap in enumerate(self._laps.lap()):
            if index not in self.gpus:
                first_event = _event_count(self._laps.before_on(index))
                self.gpus[index] = GpuRecord(first_event, first_event)
            gpu = self.gpus[index]
            gpu.sampled_timeline.add(Point(lap_start, lap.peak, lap.reserved_peak))
            # A loop reaches its peak again in each step, so the read can wait until the end.
            is_reached_again = lap.peak == gpu.highest and index not in self._laps.may_repeat
            if lap.peak > gpu.highest or (is_reached_again and gpu.unread_since is not None):
                gpu.highest = lap.peak
                gpu.unread_since = gpu.last_event
            gpu.last_event = _event_count(lap)

    def _read_the_history(self, is_last: bool) -> None:
        with collector.paused():
            replays = replay.read()
            # The watched code may run on meanwhile. The counters are read after the history, so
            # that no event of the span is dropped as an older one.
            counters = allocator.counters()
            ownership = None
            if self.ownership_log:
                ownership = self.ownership_log.read()
            for index, gpu in self.gpus.items():
                if not gpu.highest:
                    continue
                if self._has_older_events:
                    replays[index].keep_last(_event_count(counters[index]) - gpu.first_event)
                self._read_gpu(gpu, replays[index], ownership, is_last)
            # The replays have many objects, which must be freed before the collector resumes.
            del replays

    def _read_gpu(
        self, gpu: GpuRecord, events: Replay, ownership: Ownership | None, is_last: bool
    ) -> None:
        oldest_event = gpu.last_event - len(events)
        reaches_the_start = oldest_event <= gpu.first_event
        if len(events) and not history.recorder.is_ours and not events.has_stacks:
            self.lacks_stacks = True
        if gpu.unread_since is not None and oldest_event <= gpu.unread_since:
            gpu.peak = Capture(events.highest(), gpu.highest, reaches_the_start, ownership)
        gpu.unread_since = None
        if not is_last:
            return
        gpu.new_addresses = events.new_addresses()
        failure = events.last_failure()
        if failure:
            gpu.failure = Capture(failure, None, reaches_the_start, ownership)
        if reaches_the_start:
            gpu.exact_timeline = _exact_timeline(events.levels(), self.began, gpu.highest)


def _event_count(counters: Counters) -> int:
    return counters.allocations + counters.frees


def _exact_timeline(levels: Sequence[Level], began: float, peak: int) -> list[Point]:
    """Events lack some of the allocator's rounding, so the highest level is set to `peak`."""
    if not levels:
        return []
    if len(levels) > _MOST_POINTS:
        levels = _thinned(levels, began)
    highest = max(level.allocated for level in levels)
    # The final level comes from the live blocks, and so is exact already.
    highest_is_the_peak = highest != levels[-1].allocated
    points = []
    for level in levels:
        allocated = min(level.allocated, peak)
        if level.allocated == highest and highest_is_the_peak:
            allocated = peak
        points.append(Point(max(0, level.time - began), allocated, max(allocated, level.reserved)))
    return points


def _thinned(levels: Sequence[Level], began: float) -> list[Level]:
    """Divide the time into equal intervals, and keep the highest and the last level of each."""
    interval = max(levels[-1].time - began, 1e-6) / (_MOST_POINTS // 2)
    kept = []
    for _, group in groupby(levels, lambda level: (level.time - began) // interval):
        in_interval = list(group)
        highest = max(in_interval, key=lambda level: level.allocated)
        kept.append(highest)
        if highest != in_interval[-1]:
            kept.append(in_interval[-1])
    return kept
