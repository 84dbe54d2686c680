"""Get an exact peak for each span from PyTorch's one peak counter, which the user reads too.

The counter is reset when a span begins. What it showed is kept here, and folded back into every
statistic that the user asks for. Before any reset, the user's or ours, each open span is told the
peak so far.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from . import allocator, runtime, spilled
from .allocator import Counters, Stats
from .patches import Patches, original


class PeakRecorder:
    """Records each GPU's highest level, from the moment when the recorder is made."""

    def __init__(self) -> None:
        self.highest: dict[int, Counters] = {}  # These have the peaks up to the last reset.
        self.may_repeat: set[int] = set()  # On these GPUs, the last lap's peak may be older.
        self._not_reset: set[int] = set()  # The last lap could not reset these GPUs' peaks.
        self._episodes = spilled.episodes
        self.before = allocator.without_spilled(keeper.start(self))

    def before_on(self, index: int) -> Counters:
        """Return a GPU's counters at the start, which are all zero if CUDA had not started."""
        if index < len(self.before):
            return self.before[index]
        return Counters()

    def peak(self, index: int, now: Counters) -> int | None:
        """Return a GPU's peak of allocated bytes, or None if it cannot be known."""
        before = self.before_on(index)
        if spilled.episodes != self._episodes or now.spilled != before.spilled:
            return None  # PyTorch's peak does not say how much of it was in CPU RAM.
        if keeper.is_installed:
            return max(now.peak, self.highest.get(index, now).peak - now.spilled)
        # Without our reset, the counter has this span's peak only if no earlier peak hides it.
        if before.peak == before.allocated or now.peak > before.peak:
            return now.peak
        return None

    def peak_with_spilled(self, index: int) -> int:
        """Return the peak of a GPU's tensors, wherever they were."""
        now = allocator.counters_with_spilled()[index]
        return max(now.peak, self.highest.get(index, now).peak)

    def lap(self) -> list[Counters]:
        """Return the counters, with the peaks since the last lap. Do not call `peak` after this."""
        with keeper.lock:
            levels = keeper.restart()
            earlier = self.highest
            self.highest = {}
            self.may_repeat = self._not_reset
            self._not_reset = keeper.not_reset
        for index, level in enumerate(levels):
            levels[index] = _with_peaks(level, earlier.get(index, level))
        return allocator.without_spilled(levels)


def _with_peaks(level: Counters, other: Counters) -> Counters:
    """Return `level` with the higher of each pair of peaks."""
    reserved_peak = max(level.reserved_peak, other.reserved_peak)
    return level._replace(peak=max(level.peak, other.peak), reserved_peak=reserved_peak)


class _PeakKeeper:
    """Resets the peak counters for the recorders, and hides those resets from the user."""

    def __init__(self) -> None:
        self._user_peaks: dict[int, Stats] = {}  # These are from before our resets.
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
        self.not_reset: set[int] = set()  # The last restart had to leave these GPUs' peaks.
        self.lock = threading.RLock()  # A watched span's sampler resets the counters too.

    @property
    def is_installed(self) -> bool:
        return self._patches.are_installed

    def install(self) -> None:
        self._retiring = False
        native = runtime.loaded()._C
        if hasattr(native, "_cuda_memoryStats"):  # Leave the counters of other accelerators alone.
            self._patches.install(native)

    def retire(self) -> None:
        """Remove the patches as soon as the user's peaks read the same without them."""
        self._retiring = True
        for index, kept in self._user_peaks.items():
            if _fold(allocator.raw_stats(index), kept):
                return
        self._patches.remove()
        self._user_peaks = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Install the patches for a while, unless a session has installed them for good."""
        was_idle = not self.is_installed or self._retiring
        self.install()
        try:
            yield
        finally:
            if was_idle:
                self.retire()

    def start(self, recorder: PeakRecorder) -> list[Counters]:
        """Add a recorder, and return the counters from just before it starts."""
        with self.lock:
            levels = self.restart(unless_busy=False)
            alive = [reference for reference in self._recorders if reference()]
            self._recorders = [*alive, weakref.ref(recorder)]
        return levels

    def restart(self, unless_busy: bool = True) -> list[Counters]:
        """Bring each GPU's peaks down to its levels, and return the counters from before that."""
        levels = allocator.counters_with_spilled()
        self.not_reset = set()
        for index, level in enumerate(levels):
            if level.peak == level.allocated and level.reserved_peak == level.reserved:
                continue
            stats = allocator.raw_stats(index)
            now = allocator.counters_in(stats)
            levels[index] = now
            # A spike between this reading and the reset would be lost, so leave the peak if another
            # thread is allocating. While the history is on, each allocation needs the GIL, which
            # we hold. So only one that was already under way can still come.
            is_busy = unless_busy and now.allocations != level.allocations
            if is_busy or not self.is_installed:
                self.not_reset.add(index)
            else:
                self._reset_for_ourselves(index, stats)
        return levels

    @contextlib.contextmanager
    def uncounted(self, index: int) -> Iterator[None]:
        """Keep what we allocate for a moment out of every peak, the user's too."""
        with self.lock:
            self._reset_for_ourselves(index, allocator.raw_stats(index))
            try:
                yield
            finally:
                original(runtime.loaded()._C._cuda_resetPeakMemoryStats)(index)

    def _reset_for_ourselves(self, index: int, stats: Stats) -> None:
        self._tell_recorders(index, allocator.counters_in(stats))
        _fold(stats, self._user_peaks.get(index, {}))
        self._user_peaks[index] = stats
        original(runtime.loaded()._C._cuda_resetPeakMemoryStats)(index)

    def _tell_recorders(self, index: int, level: Counters) -> None:
        for reference in self._recorders:
            recorder = reference()
            if recorder:
                recorder.highest[index] = _with_peaks(level, recorder.highest.get(index, level))

    def _read(self, read: Callable[[int], Stats], index: int) -> Stats:
        stats = read(index)
        _fold(stats, self._user_peaks.get(index, {}))
        return stats

    def _reset(self, reset: Callable[[int], None], index: int) -> None:
        with self.lock:
            levels = allocator.counters_with_spilled()
            reset(index)
            if 0 <= index < len(levels):
                self._tell_recorders(index, levels[index])
            self._user_peaks.pop(index, None)
        if self._retiring:
            self.retire()


def _fold(stats: Stats, earlier: Stats) -> bool:
    """Raise each peak in `stats` to its value in `earlier`, and return whether any rose."""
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


# The process has one keeper, so that the user's peaks outlive a reload of the extension.
keeper = _PeakKeeper()
