"""Tell memory that keeps rising from the ups and downs of a healthy loop.

A "floor" is the lowest sample in a window of time. A healthy loop returns to the same floor.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..units import MIB

_RISING_WINDOWS = 8  # This many floors must rise in a row.
_LEAST_RISE = 64 * MIB
_MOST_ALLOCATIONS_WHILE_LOADING = 50

# These are in seconds.
_SHORTEST_WINDOW = 0.18
_SHORTEST_TREND_TO_EXTRAPOLATE = 2.0
_SOON = 600


class Floor(NamedTuple):
    """The time and the allocator's counters at the lowest sample of one window."""

    at: float
    allocated: int
    allocations: int
    frees: int
    turnover: int


class Trend(NamedTuple):
    """A sustained rise of the floor."""

    first: Floor
    last: Floor

    @property
    def rise(self) -> int:
        return self.last.allocated - self.first.allocated

    @property
    def seconds(self) -> float:
        return self.last.at - self.first.at

    @property
    def rate(self) -> float:
        return self.rise / self.seconds

    @property
    def only_loads(self) -> bool:
        """Loading adds a few dozen blocks and frees none, whereas a loop frees its temporaries."""
        allocations = self.last.allocations - self.first.allocations
        return allocations < _MOST_ALLOCATIONS_WHILE_LOADING and self.last.frees == self.first.frees

    @property
    def churns(self) -> bool:
        """Far more was allocated than stayed. Loading never does that, even if it converts."""
        return self.last.turnover - self.first.turnover > 5 * self.rise

    def is_threat(self, room: int) -> bool:
        """It has taken a quarter of the free memory, or it will take the rest soon."""
        if self.rise >= (room + self.rise) / 4:
            return True
        if self.seconds < _SHORTEST_TREND_TO_EXTRAPOLATE or self.rise < room / 40:
            return False
        return room / self.rate <= _SOON


class _TimeScale:
    """The latest floors of the windows of one length."""

    def __init__(self) -> None:
        self._floors: deque[Floor] = deque()
        self._highest_earlier_floor = 0
        self._unpaired: Floor | None = None

    def add(self, floor: Floor) -> Trend | None:
        self._floors.append(floor)
        if len(self._floors) > _RISING_WINDOWS:
            oldest = self._floors.popleft()
            self._highest_earlier_floor = max(self._highest_earlier_floor, oldest.allocated)
        if len(self._floors) < _RISING_WINDOWS:
            return None
        heights = [recent.allocated for recent in self._floors]
        # A slow forward pass rises too, but only as far as the previous one did.
        if heights[1] <= self._highest_earlier_floor or not _rises_steadily(heights):
            return None
        return Trend(self._floors[0], floor)

    def pair_up(self, floor: Floor) -> Floor | None:
        """At every second call, return the floor of the last two windows together."""
        earlier = self._unpaired
        if earlier is None:
            self._unpaired = floor
            return None
        self._unpaired = None
        return min(earlier, floor, key=lambda candidate: candidate.allocated)


def _rises_steadily(heights: Sequence[int]) -> bool:
    rise = heights[-1] - heights[0]
    if rise < _LEAST_RISE:
        return False
    steps = [later - earlier for earlier, later in pairwise(heights)]
    mean_step = rise / len(steps)
    # One leap, as when a model is loaded, must not make a slight slope after it look steep.
    return min(steps) >= mean_step / 4 and max(steps) <= rise / 2


class FloorWatch:
    """Follows the floor at every time scale. Each scale's windows are twice as long as the last's.

    A window that is shorter than one step of the loop sees noise, and a longer one sees the floor.
    So we need not know how long a step takes, and we store only a few floors for each scale.
    """

    def __init__(self) -> None:
        self._scales: list[_TimeScale] = []
        self._window_start: float | None = None
        self._lowest: Floor | None = None

    def add(self, sample: Floor) -> Trend | None:
        """Take a sample. If it completes any sustained rises, return the longest."""
        if self._window_start is None:
            self._window_start = sample.at
        if self._lowest is None or sample.allocated < self._lowest.allocated:
            self._lowest = sample
        if sample.at - self._window_start < _SHORTEST_WINDOW:
            return None
        floor = self._lowest
        self._lowest = None
        self._window_start = sample.at
        return self._add_to_the_scales(floor)

    def _add_to_the_scales(self, floor: Floor | None) -> Trend | None:
        longest = None
        depth = 0
        while floor is not None:
            if depth == len(self._scales):
                self._scales.append(_TimeScale())
            scale = self._scales[depth]
            longest = scale.add(floor) or longest
            floor = scale.pair_up(floor)
            depth += 1
        return longest
