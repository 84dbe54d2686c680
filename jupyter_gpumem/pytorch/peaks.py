"""An exact peak for each span, from the one peak counter that the user reads too.

The counter is reset when a span begins. What it showed is kept here, and folded back into every
statistic that the user asks for. No reset, theirs or another span's, costs a span its peak.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from . import allocator, runtime
from .allocator import Counters, Stats
from .patches import Patches, original


class PeakRecorder:
    """Each card's highest level since this was made."""

    def __init__(self) -> None:
        self.highest: dict[int, int] = {}  # as of the last reset of the counter
        self.before = keeper.start(self)

    def before_on(self, index: int) -> Counters:
        """All zero if CUDA had not started."""
        return self.before[index] if index < len(self.before) else Counters()

    def peak(self, index: int, now: Counters) -> int | None:
        if keeper.is_installed:
            return max(now.peak, self.highest.get(index, 0))
        # Without our reset, the counter tells of this span only if it was level, or has risen.
        before = self.before_on(index)
        if before.peak == before.allocated or now.peak > before.peak:
            return now.peak
        return None


class _PeakKeeper:
    def __init__(self) -> None:
        self._users: dict[int, Stats] = {}  # the user's peaks from before our resets
        self._recorders: list[weakref.ref[PeakRecorder]] = []
        self._patches = Patches(
            {
                "_cuda_memoryStats": self._read,
                "_accelerator_getDeviceStats": self._read,
                "_cuda_resetPeakMemoryStats": self._reset,
                "_accelerator_resetPeakStats": self._reset,
            }
        )
        self._retiring = False

    @property
    def is_installed(self) -> bool:
        return self._patches.are_installed

    def install(self) -> None:
        self._retiring = False
        native = runtime.loaded()._C
        if hasattr(native, "_cuda_memoryStats") and hasattr(native, "_cuda_resetPeakMemoryStats"):
            self._patches.install(native)

    def retire(self) -> None:
        """Remove the patches as soon as the user's peaks read the same without them."""
        self._retiring = True
        if not any(_fold(allocator.raw_stats(i), kept) for i, kept in self._users.items()):
            self._patches.remove()
            self._users = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        was_idle = not self.is_installed or self._retiring
        self.install()
        try:
            yield
        finally:
            if was_idle:
                self.retire()

    def start(self, recorder: PeakRecorder) -> list[Counters]:
        """Bring each card's peak down to its level. Returns the counters from before that."""
        levels = allocator.counters()
        for index, level in enumerate(levels):
            if self.is_installed and level.peak > level.allocated:
                stats = allocator.raw_stats(index)
                self._tell_recorders(index, allocator.counters_in(stats).peak)
                _fold(stats, self._users.get(index, {}))
                self._users[index] = stats
                original(runtime.loaded()._C._cuda_resetPeakMemoryStats)(index)
        self._recorders = [each for each in self._recorders if each()] + [weakref.ref(recorder)]
        return levels

    def _tell_recorders(self, index: int, peak: int) -> None:
        for reference in self._recorders:
            if recorder := reference():
                recorder.highest[index] = max(peak, recorder.highest.get(index, 0))

    def _read(self, read: Callable[[int], Stats], index: int) -> Stats:
        stats = read(index)
        _fold(stats, self._users.get(index, {}))
        return stats

    def _reset(self, reset: Callable[[int], None], index: int) -> None:
        levels = allocator.counters()
        reset(index)
        if 0 <= index < len(levels):
            self._tell_recorders(index, levels[index].peak)
        self._users.pop(index, None)
        if self._retiring:
            self.retire()


def _fold(stats: Stats, earlier: Stats) -> bool:
    """Raise each peak in `stats` to its value in `earlier`. True if any rose."""
    rose = False
    for key, value in earlier.items():
        if type(value) is not dict or key not in stats:
            continue
        if "peak" not in value:
            rose |= _fold(stats[key], value)
        elif value["peak"] > stats[key]["peak"]:
            stats[key]["peak"] = value["peak"]
            rose = True
    return rose


# One for the process, like the counters themselves: the user's peaks outlive a reload.
keeper = _PeakKeeper()
