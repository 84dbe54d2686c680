"""Each card's blocks at its highest level in a span, and its levels over time.

Reading the recorder takes time for every event. So it is read only at the end, and when a new peak
would otherwise leave its ring. The exact peak counter tells when there is one.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import logging_our_faults
from ..interpreter import collector
from ..pytorch import allocator, memory_map
from ..pytorch.allocator import Counters
from ..pytorch.peaks import PeakRecorder
from . import history, replay
from .replay import LiveBlock, Moment, Replay
from .timeline import Point, Timeline, from_events

_READ_AFTER = history.EVENTS // 3  # the rest is a margin for a sampler that is late
_WORTH_READING = 1.01  # a peak that is less above the one that we have is read only at the end


class Capture(NamedTuple):
    """A moment, and how much was allocated then."""

    moment: Moment
    level: int | None  # None at a failure, where no counter has it
    is_whole: bool  # the events went back to the start of the span


@dataclass
class Card:
    """Events are counted as allocations plus frees.

    Either `peak` has been read for the `highest` level, or that level was reached at some event
    after `unread_since`, and can be read for as long as the ring goes back so far.
    """

    first_event: int
    last_event: int  # at the last sample
    highest: int = -1
    unread_since: int | None = None
    peak: Capture | None = None
    failure: Capture | None = None
    made: set[int] = field(default_factory=set)  # the live blocks that are known to be new
    timeline: Timeline = field(default_factory=Timeline)
    exact_timeline: list[Point] | None = None


class PeakRecord:
    """`start` it once PyTorch is imported, `sample` it often, and `finish` it."""

    def __init__(self) -> None:
        self.began = self._began_monotonic = 0.0
        self.cards: dict[int, Card] = {}
        self.baseline: dict[int, LiveBlock] = {}  # the blocks from before the span
        self.lacks_stacks = False  # the user's own history has none
        self._laps = PeakRecorder()
        self._lock = threading.RLock()
        self._last_sample = 0.0
        self._is_on = self._has_older_events = False

    def begin(self) -> float:
        """Times count from now. Returns the monotonic time."""
        self.began, self._began_monotonic = time.time(), time.monotonic()
        return self._began_monotonic

    def start(self) -> None:
        if self._is_on:
            return
        if allocator.counters() and not memory_map.why_no_map():
            with collector.paused():
                self.baseline = replay.read_blocks_only()
        self._is_on = True
        self._has_older_events = history.recorder.join(self._read_now)

    def sample(self) -> None:
        """On the sampler's thread."""
        with self._lock:
            if self._is_on and allocator.can_sample():
                self._take_a_lap()
                if any(map(_is_due, self.cards.values())):
                    self._read(is_last=False)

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
                self._take_a_lap()
                self._read(is_last)

    def _take_a_lap(self) -> None:
        started, self._last_sample = self._last_sample, time.monotonic() - self._began_monotonic
        for index, lap in enumerate(self._laps.lap()):
            if index not in self.cards:
                first = _events(self._laps.before_on(index))
                self.cards[index] = Card(first, first)
            card = self.cards[index]
            card.timeline.add(Point(started, lap.peak, lap.reserved_peak))
            # A loop's peak comes again in each step, so it need not be read until the end.
            is_again = lap.peak == card.highest and index not in self._laps.may_repeat
            if lap.peak > card.highest or (is_again and card.unread_since is not None):
                card.highest, card.unread_since = lap.peak, card.last_event
            card.last_event = _events(lap)

    def _read(self, is_last: bool) -> None:
        with collector.paused():
            replays, levels = replay.read(), allocator.counters()
            for index, card in self.cards.items():
                if card.highest:
                    self._read_card(card, replays[index], _events(levels[index]), is_last)
            del replays  # before the collector goes on

    def _read_card(self, card: Card, events: Replay, count: int, is_last: bool) -> None:
        """The cell may go on as we read. `count` is from after that, and the lap from before."""
        if self._has_older_events:
            events.keep_last(count - card.first_event)
        oldest = card.last_event - len(events)
        is_whole = oldest <= card.first_event
        if len(events) and not history.recorder.is_ours:
            self.lacks_stacks |= not events.has_stacks
        if card.unread_since is not None and oldest <= card.unread_since:
            card.peak = Capture(events.highest(), card.highest, is_whole)
        card.unread_since = None
        if is_last:
            card.made = events.made_and_alive()
        if is_last and (failure := events.last_failure()):
            card.failure = Capture(failure, None, is_whole)
        if is_last and is_whole:
            card.exact_timeline = from_events(list(events.levels()), self.began, card.highest)


def _events(level: Counters) -> int:
    return level.allocations + level.frees


def _is_due(card: Card) -> bool:
    if card.unread_since is None or card.last_event - card.unread_since < _READ_AFTER:
        return False
    return card.peak is None or card.highest > (card.peak.level or 0) * _WORTH_READING
