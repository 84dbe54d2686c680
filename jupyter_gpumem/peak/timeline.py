"""One card's levels over time, in bounded memory, with no spike lost."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from .replay import Level

_MOST_POINTS = 600


class Point(NamedTuple):
    """The highest levels from this time until the next point's."""

    seconds: float
    allocated: int
    reserved: int


class Timeline:
    """When it is full, each two points become the higher of them."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._samples_per_point = 1
        self._in_last_point = 0

    def add(self, point: Point) -> None:
        if self._in_last_point:
            self.points[-1] = _higher(self.points[-1], point)
        else:
            self.points.append(point)
        self._in_last_point = (self._in_last_point + 1) % self._samples_per_point
        if len(self.points) == _MOST_POINTS and not self._in_last_point:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [_higher(first, second) for first, second in pairs]
            self._samples_per_point *= 2


def _higher(first: Point, second: Point) -> Point:
    allocated = max(first.allocated, second.allocated)
    return Point(first.seconds, allocated, max(first.reserved, second.reserved))


def from_events(levels: Sequence[Level], began: float, peak: int) -> list[Point]:
    """Of many events, each stretch of time keeps its highest level and its last.

    Events lack some of the allocator's rounding, so the highest is set to the exact `peak`.
    """
    if not levels:
        return []
    kept = list(levels)
    if len(levels) > _MOST_POINTS:
        stretch = max(levels[-1].time - began, 1e-6) / (_MOST_POINTS // 2)
        kept = []
        for _, group in groupby(levels, lambda level: (level.time - began) // stretch):
            some = list(group)
            kept += dict.fromkeys([max(some, key=lambda level: level.allocated), some[-1]])
    highest = max(level.allocated for level in kept)
    is_the_peak = highest != kept[-1].allocated or highest > peak
    points = []
    for time, allocated, reserved in kept:
        exact = peak if allocated == highest and is_the_peak else min(allocated, peak)
        points.append(Point(max(0, time - began), exact, max(exact, reserved)))
    return points
