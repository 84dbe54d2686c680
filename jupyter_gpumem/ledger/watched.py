"""The detailed record of one cell under `%%gpuwatch`."""

from dataclasses import dataclass

from ..holders.answer import Holder
from .history import CellWarning
from .lines import Line


@dataclass(frozen=True)
class WatchedDevice:
    index: int
    before: int
    after: int
    peak: int | None
    timeline: tuple[tuple[float, int], ...]  # seconds since the start, and bytes allocated


@dataclass(frozen=True)
class EmptyCacheCalls:
    calls: int
    freed: int
    by_libraries: int


@dataclass(frozen=True)
class Watched:
    count: int | None
    ok: bool
    seconds: float
    host_delta: int | None
    devices: tuple[WatchedDevice, ...]
    empty_cache: EmptyCacheCalls
    left_behind: tuple[Holder, ...]
    lines: tuple[Line, ...] | None
    warnings: tuple[CellWarning, ...]
    notes: tuple[str, ...]


class Timeline:
    """Samples of each card's level. When it is full, each two become the higher of them."""

    _MOST = 400

    def __init__(self) -> None:
        self.samples: list[tuple[float, list[int]]] = []
        self._stride, self._skipped = 1, 0

    def add(self, at: float, levels: list[int]) -> None:
        if self._skipped and self.samples:
            self.samples[-1] = _higher(self.samples[-1], (at, levels))
        else:
            self.samples.append((at, levels))
        self._skipped = (self._skipped + 1) % self._stride
        if len(self.samples) == self._MOST and not self._skipped:
            self.samples = list(map(_higher, self.samples[::2], self.samples[1::2]))
            self._stride *= 2


def _higher(a: tuple[float, list[int]], b: tuple[float, list[int]]) -> tuple[float, list[int]]:
    return a[0], [max(pair) for pair in zip(a[1], b[1], strict=False)] or b[1]
