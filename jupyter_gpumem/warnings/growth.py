"""Notice memory that grows while a cell runs, or with each run of the same cell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from ..interpreter import collector, frames
from ..machine import nvml_thread
from ..pytorch import allocator, calls, tensors
from ..pytorch.allocator import Counters
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..units import MIB
from . import messages
from .floors import Floor, FloorWatch, Trend

_LEAST_RUNS = 3  # The first run sets things up, so it takes two more to show a leak.
_LEAST_ADDED_BY_RERUNS = 32 * MIB
_MOST_RUNS_REMEMBERED = 32
_MOST_CELLS_REMEMBERED = 256


class _Threat(NamedTuple):
    """A rise that would fill a GPU."""

    device: int
    trend: Trend
    room: int


class _Weighing(NamedTuple):
    """How much was allocated at one moment, and how much of that was models' weights."""

    at: float
    allocated: int
    weights: int


class GrowthDetector:
    """Looks for growth during one span. The sampler's thread feeds it."""

    def __init__(self, thread: int, unit: str) -> None:
        self._thread = thread
        self._unit = unit
        self._watches: defaultdict[int, FloorWatch] = defaultdict(FloorWatch)
        self._weighings: dict[int, _Weighing] = {}
        self._quiet_until = 0.0
        self._pause_after_weighing = 0.5
        self._postponed: _Threat | None = None

    def add(self, at: float, levels: Sequence[Counters], cache_calls: int) -> Alert | None:
        postponed = self._postponed
        self._postponed = None
        threat = self._first_threat(at, levels) or postponed
        if threat is None or levels[threat.device].allocated < threat.trend.last.allocated:
            return None

        # One slow forward pass, or one `generate`, rises until it returns. A loop goes on to
        # another call, so a warning from inside a call is postponed until the next call.
        call = self._outermost_model_call()
        if call is None and postponed:
            # The call is over, and its rise will still show in the next few windows.
            self._quiet_until = max(self._quiet_until, at + postponed.trend.seconds / 3)
            return None
        if call is not None:
            is_the_same_call = frames.seen_before(call)  # This also marks the frame as seen.
            if is_the_same_call or postponed is None:
                self._postponed = threat
                return None
        return self._alert(threat, cache_calls)

    def _alert(self, threat: _Threat, cache_calls: int) -> Alert:
        notes = []
        if cache_calls:
            notes.append(messages.EMPTY_CACHE_CANNOT_HELP)
        notes.append(messages.how_to_see_what_grows(self._unit))
        headline = messages.growing(threat.device, threat.trend, threat.room)
        return Alert("growth", headline, notes=tuple(notes))

    def _first_threat(self, at: float, levels: Sequence[Counters]) -> _Threat | None:
        """Every GPU's watch needs the sample, so this does not stop at the first threat."""
        first = None
        for index, level in enumerate(levels):
            if level.reserved:
                threat = self._threat_on(index, at, level)
                first = first or threat
        return first

    def _threat_on(self, index: int, at: float, level: Counters) -> _Threat | None:
        sample = Floor(at, level.allocated, level.allocations, level.frees, level.turnover)
        trend = self._watches[index].add(sample)
        if trend is None or trend.only_loads or at < self._quiet_until:
            return None
        room = _room_on(index, level)
        if not trend.is_threat(room) or self._may_be_loading(index, trend, at):
            return None
        return _Threat(index, trend, room)

    def _stack(self) -> Iterator[FrameType]:
        return frames.outwards(frames.of_other_threads().get(self._thread))

    def _outermost_model_call(self) -> FrameType | None:
        outermost = None
        for frame in self._stack():
            if calls.runs_model(frame):
                outermost = frame
        return outermost

    def _may_be_loading(self, index: int, trend: Trend, now: float) -> bool:
        """Loading weights looks like a leak. It takes two weighings to tell them apart."""
        if trend.churns:
            return False
        if any(map(calls.loads_weights, self._stack())):
            return True
        earlier = self._weighings.get(index)
        if earlier and (trend.last.at <= earlier.at or trend.last.allocated <= earlier.allocated):
            return True  # The trend has not moved on since the last weighing.
        latest = _Weighing(now, trend.last.allocated, _size_of_all_weights())
        self._weighings[index] = latest
        if earlier is None:
            return True
        new_weights = latest.weights - earlier.weights
        new_memory = latest.allocated - earlier.allocated
        if new_weights < max(MIB, new_memory / 4):
            return False
        # Weighing takes time, so we do it less and less often.
        self._quiet_until = now + self._pause_after_weighing
        self._pause_after_weighing *= 2
        return True


def _size_of_all_weights() -> int:
    reader = tensors.reader()
    total = 0
    with tensors.undisturbed():
        for parameter in collector.instances(reader.parameter_type):
            if reader.gpu_storage(parameter) is not None:
                total += reader.visible_bytes(parameter)
    return total


def _room_on(index: int, level: Counters) -> int:
    """PyTorch could still allocate the GPU's free memory and its own cache."""
    device = allocator.devices()[index]
    card = nvml_thread.read(0.1, with_processes=False).card(device.uuid)
    free = device.total - level.reserved
    if card is not None and card.free is not None:
        free = card.free
    return max(0, free) + level.reserved - level.allocated


class _Run(NamedTuple):
    execution_count: int | None
    device: CellDevice


class Reruns:
    """Notices a cell that adds memory every time that it is run."""

    def __init__(self) -> None:
        # A key is the hash of a cell's source and a GPU's index. The latest key is last.
        self._runs: dict[tuple[int, int], list[_Run]] = {}

    def add(self, source: str, count: int | None, device: CellDevice) -> list[int | None]:
        """Record a run. If the cell leaks, return the execution counts of the runs that did."""
        key = (hash(source), device.index)
        runs = self._runs.pop(key, [])
        if device.allocated_delta < MIB:
            return []
        if runs and _was_freed_since(runs[-1].device, device):
            runs = []
        runs.append(_Run(count, device))
        del runs[:-_MOST_RUNS_REMEMBERED]
        self._runs[key] = runs
        if len(self._runs) > _MOST_CELLS_REMEMBERED:
            del self._runs[next(iter(self._runs))]

        added = sum(run.device.allocated_delta for run in runs[1:])
        if len(runs) < _LEAST_RUNS or added < _LEAST_ADDED_BY_RERUNS:
            return []
        return [run.execution_count for run in runs]


def _was_freed_since(last_run: CellDevice, this_run: CellDevice) -> bool:
    """Over half of what the last run added was gone before this run began."""
    return this_run.before < last_run.allocated - last_run.allocated_delta // 2
