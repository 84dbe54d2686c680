"""Tell a floor of allocated memory that keeps rising from the ups and downs of a healthy loop."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..results.cells import CellDevice
from ..units import MIB

WINDOWS = 8  # minima that must rise in a row
_FINEST_WINDOW = 0.18  # seconds
_LEAST_RISE = 64 * MIB
_HORIZON = 600  # seconds
_LEAST_SPAN_TO_EXTRAPOLATE = 2.0  # seconds


class Floor(NamedTuple):
    """The lowest sample of one window."""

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
        """A few dozen blocks added and none freed is loading: a loop frees temporaries."""
        allocations = self.last.allocations - self.first.allocations
        return allocations < 50 and self.last.frees == self.first.frees

    @property
    def churns(self) -> bool:
        """Far more was allocated than stayed, which no loading does, even with conversions."""
        return self.last.turnover - self.first.turnover > 5 * self.rise

    def is_threat(self, room: int) -> bool:
        """Whether it has taken a quarter of the free memory, or will take the rest soon."""
        if self.rise >= (room + self.rise) / 4:
            return True
        long_enough = self.seconds >= _LEAST_SPAN_TO_EXTRAPOLATE and self.rise >= room / 40
        return long_enough and room / self.rate <= _HORIZON


class FloorWatch:
    """Windowed minima at every time scale: each level's windows are twice the last one's.

    A window shorter than one step of the loop sees noise, and a longer one sees the floor. So no
    step time needs to be known, and memory grows only with the logarithm of the cell's time.
    """

    def __init__(self) -> None:
        self._levels: list[deque[Floor]] = []
        self._unpaired: list[Floor | None] = []
        self._highest: list[int] = []  # each level's highest floor that has left its deque
        self._lowest: Floor | None = None
        self._opened: float | None = None

    def add(self, sample: Floor) -> Trend | None:
        """Take a sample. If it ends a sustained rise, return the longest one."""
        self._opened = sample.at if self._opened is None else self._opened
        if self._lowest is None or sample.allocated < self._lowest.allocated:
            self._lowest = sample
        if sample.at - self._opened < _FINEST_WINDOW:
            return None
        floor, self._lowest, self._opened = self._lowest, None, sample.at
        trend, level = None, 0
        while True:
            trend = self._push(level, floor) or trend
            partner = self._unpaired[level]
            self._unpaired[level] = None if partner else floor
            if partner is None:
                return trend
            floor, level = min(partner, floor, key=lambda each: each.allocated), level + 1

    def _push(self, level: int, floor: Floor) -> Trend | None:
        if level == len(self._levels):
            self._levels.append(deque())
            self._unpaired.append(None)
            self._highest.append(0)
        floors = self._levels[level]
        floors.append(floor)
        if len(floors) > WINDOWS:
            self._highest[level] = max(self._highest[level], floors.popleft().allocated)
        heights = [each.allocated for each in floors]
        # A slow forward pass rises too, but only to where the last one went.
        new_ground = len(floors) == WINDOWS and heights[1] > self._highest[level]
        return Trend(floors[0], floor) if new_ground and _rises_steadily(heights) else None


def _rises_steadily(heights: Sequence[int]) -> bool:
    rise = heights[-1] - heights[0]
    steps = [b - a for a, b in pairwise(heights)]
    # One leap, as when a model is loaded, must not make a slight slope after it look steep.
    return rise >= _LEAST_RISE and min(steps) >= rise / len(steps) / 4 and max(steps) <= rise / 2


class Reruns:
    """Notices a cell that adds memory every time it is run."""

    RUNS = 3  # the first run sets things up, so it takes two more to show a habit

    def __init__(self) -> None:
        self._runs: dict[tuple[int, int], list[tuple[int | None, CellDevice]]] = {}

    def add(self, source: str, count: int | None, device: CellDevice) -> list[int | None]:
        """Record a run. Returns the counts of the runs in a row that have all added memory."""
        key = (hash(source), device.index)
        runs = self._runs.pop(key, [])
        if device.allocated_delta < MIB:
            return []
        if runs and device.before < runs[-1][1].allocated - runs[-1][1].allocated_delta // 2:
            runs = []  # what the last run added has been freed since
        runs = self._runs[key] = [*runs[-31:], (count, device)]
        if len(self._runs) > 256:
            del self._runs[next(iter(self._runs))]
        added = sum(each.allocated_delta for _, each in runs[1:])
        is_habit = len(runs) >= self.RUNS and added >= _LEAST_RISE / 2
        return [each for each, _ in runs] if is_habit else []
