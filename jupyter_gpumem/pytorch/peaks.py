"""An exact peak for each span, from the one peak counter that the user reads too.

The counter is reset when a span begins. What it showed is kept here, and folded back into every
statistic that the user asks for. No reset, theirs or another span's, costs a span its peak.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from . import allocator, runtime
from .allocator import Counters, Stats
from .patches import Patches, original


class PeakRecorder:
    """Each card's highest level since this was made."""

    def __init__(self) -> None:
        self.highest: dict[int, Counters] = {}  # with the peaks as of the last reset
        self.may_repeat: set[int] = set()  # the cards whose last lap may have an older lap's peak
        self._not_reset: set[int] = set()
        self.before = keeper.start(self)

    def before_on(self, index: int) -> Counters:
        """All zero if CUDA had not started."""
        return self.before[index] if index < len(self.before) else Counters()

    def peak(self, index: int, now: Counters) -> int | None:
        if keeper.is_installed:
            return max(now.peak, self.highest.get(index, now).peak)
        # Without our reset, the counter tells of this span only if it was level, or has risen.
        before = self.before_on(index)
        if before.peak == before.allocated or now.peak > before.peak:
            return now.peak
        return None

    def lap(self) -> list[Counters]:
        """The counters, with the peaks since the last lap. `peak` is of no use after this."""
        with keeper.lock:
            levels = keeper.restart()
            earlier, self.highest = self.highest, {}
            self.may_repeat, self._not_reset = self._not_reset, keeper.not_reset
        return [_with_peaks(level, earlier.get(index, level)) for index, level in enumerate(levels)]


def _with_peaks(level: Counters, other: Counters) -> Counters:
    reserved_peak = max(level.reserved_peak, other.reserved_peak)
    return level._replace(peak=max(level.peak, other.peak), reserved_peak=reserved_peak)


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
        self.not_reset: set[int] = set()  # the cards whose peaks the last restart had to leave
        self.lock = threading.RLock()  # a watched span's sampler resets the counter too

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
        """Returns the counters from before the recorder."""
        with self.lock:
            levels = self.restart(unless_busy=False)
            self._recorders = [each for each in self._recorders if each()] + [weakref.ref(recorder)]
        return levels

    def restart(self, unless_busy: bool = True) -> list[Counters]:
        """Bring each card's peaks down to its levels. Returns the counters from before that."""
        levels, self.not_reset = allocator.counters(), set()
        for index, level in enumerate(levels):
            if level.peak == level.allocated and level.reserved_peak == level.reserved:
                continue
            stats = allocator.raw_stats(index)
            levels[index] = now = allocator.counters_in(stats)
            # A spike between this reading and the reset would be lost. A recorded allocation needs
            # the GIL, which we have, so only one that was under way can still come.
            is_busy = unless_busy and now.allocations != level.allocations
            if is_busy or not self.is_installed:
                self.not_reset.add(index)
            else:
                self._reset_for_ourselves(index, stats)
        return levels

    def _reset_for_ourselves(self, index: int, stats: Stats) -> None:
        self._tell_recorders(index, allocator.counters_in(stats))
        _fold(stats, self._users.get(index, {}))
        self._users[index] = stats
        original(runtime.loaded()._C._cuda_resetPeakMemoryStats)(index)

    def _tell_recorders(self, index: int, level: Counters) -> None:
        for reference in self._recorders:
            if recorder := reference():
                recorder.highest[index] = _with_peaks(level, recorder.highest.get(index, level))

    def _read(self, read: Callable[[int], Stats], index: int) -> Stats:
        stats = read(index)
        _fold(stats, self._users.get(index, {}))
        return stats

    def _reset(self, reset: Callable[[int], None], index: int) -> None:
        with self.lock:
            levels = allocator.counters()
            reset(index)
            if 0 <= index < len(levels):
                self._tell_recorders(index, levels[index])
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
