"""An exact peak for each cell, from the one peak counter that the user reads too.

The counter is reset when a cell starts. What it showed is kept here, and folded back into every
statistic that the user asks for. Their own resets, in turn, do not cost the cell its peak.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from . import allocator, pytorch
from .allocator import Counters
from .patches import Patches, original

Stats = dict[str, Any]


def _fold(stats: Stats, earlier: Stats) -> bool:
    """Raise each peak in `stats` to its value in `earlier`. True if any rose."""
    rose = False
    for key, value in earlier.items():
        if type(value) is dict and key in stats:
            if "peak" not in value:
                rose |= _fold(stats[key], value)
            elif value["peak"] > stats[key]["peak"]:
                stats[key]["peak"], rose = value["peak"], True
    return rose


class _PeakKeeper:
    def __init__(self) -> None:
        self._users: dict[int, Stats] = {}  # the user's peaks from before our resets
        self._cells: dict[int, int] = {}  # the cell's peak from before the user's resets
        self._patches = Patches(
            dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), self._read)
            | dict.fromkeys(
                ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), self._reset
            )
        )
        self._retiring = False

    def install(self) -> None:
        self._retiring = False
        native = pytorch.loaded()._C
        needed = ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats")
        if all(hasattr(native, name) for name in needed):
            self._patches.install()

    def retire(self) -> None:
        """Remove the patches as soon as the user's peaks read the same without them."""
        self._retiring = True
        if not any(_fold(allocator.raw_stats(i), kept) for i, kept in self._users.items()):
            self._patches.remove()
            self._users = {}

    def start_cell(self) -> list[Counters]:
        """Bring each card's peak down to its level, and return the counters."""
        self._cells.clear()
        return self._lower_peaks()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Callable[[], dict[int, int]]]:
        """Gives a function for the peaks since now, on the cards used since now."""
        was_idle = not self._patches.are_installed or self._retiring
        self.install()
        before = self._lower_peaks()
        for index, level in enumerate(before):
            self._cells[index] = max(level.peak, self._cells.get(index, 0))

        def read() -> dict[int, int]:
            pairs = enumerate(zip(before, allocator.counters(), strict=True))
            return {i: now.peak for i, (then, now) in pairs if now.peak > then.allocated}

        try:
            yield read
        finally:
            if was_idle:
                self.retire()

    def _lower_peaks(self) -> list[Counters]:
        every = allocator.all_stats()
        levels = list(map(allocator.counters_in, every))
        for index, (stats, level) in enumerate(zip(every, levels, strict=True)):
            if self._patches.are_installed and level.peak > level.allocated:
                _fold(stats, self._users.get(index, {}))
                self._users[index] = stats
                original(pytorch.loaded()._C._cuda_resetPeakMemoryStats)(index)
        return levels

    def cell_peak(self, index: int, before: Counters, now: Counters) -> int | None:
        if self._patches.are_installed:
            return max(now.peak, self._cells.get(index, 0))
        # Without our reset, the counter tells of this cell only if it was level, or has risen.
        return now.peak if before.peak == before.allocated or now.peak > before.peak else None

    def _read(self, read: Callable[[int], Stats], index: int) -> Stats:
        stats = read(index)
        if index in self._users:
            _fold(stats, self._users[index])
        return stats

    def _reset(self, reset: Callable[[int], None], index: int) -> None:
        levels = allocator.counters()
        reset(index)
        if 0 <= index < len(levels):
            self._cells[index] = max(levels[index].peak, self._cells.get(index, 0))
        self._users.pop(index, None)
        if self._retiring:
            self.retire()


# One for the process, like the counters themselves: the user's peaks outlive a reload.
keeper = _PeakKeeper()
