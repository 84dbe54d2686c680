"""Decide whether a rising floor deserves a warning, and word it."""

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from ..interpreter import collector, frames
from ..machine import nvml_thread
from ..pytorch import allocator, calls, tensors
from ..pytorch.allocator import Counters
from ..pytorch.card_names import card_name
from ..results.diagnoses import Alert
from ..units import MIB, duration, size
from .floors import Floor, FloorWatch, Trend


class _Threat(NamedTuple):
    card: int
    trend: Trend
    room: int


class _Suspicion(NamedTuple):
    at: float
    allocated: int
    parameters: int


class GrowthDetector:
    """Fed by the sampler's thread, for one span."""

    def __init__(self, thread: int, unit: str) -> None:
        self._thread, self._unit = thread, unit
        self._watches: dict[int, FloorWatch] = {}
        self._suspicions: dict[int, _Suspicion] = {}
        self._quiet_until = 0.0
        self._pause = 0.5
        self._waiting: _Threat | None = None

    def add(self, at: float, levels: Sequence[Counters], cache_calls: int) -> Alert | None:
        threats = [self._threat(i, at, level) for i, level in enumerate(levels) if level.reserved]
        waiting, self._waiting = self._waiting, None
        threat = next((each for each in threats if each), waiting)
        if threat is None or levels[threat.card].allocated < threat.trend.last.allocated:
            return None
        # One slow forward pass, or one `generate`, rises until it returns. A loop goes on to
        # another call, so a warning from inside a call waits for the next one.
        call = self._model_call()
        if call is None and waiting:
            # The call is over, and its rise will show in the next windows too.
            self._quiet_until = max(self._quiet_until, at + waiting.trend.seconds / 3)
            return None
        if call is not None and (frames.seen_before(call) or waiting is None):
            self._waiting = threat
            return None
        return _alert(*threat, cache_calls, self._unit)

    def _threat(self, index: int, at: float, level: Counters) -> _Threat | None:
        watch = self._watches.get(index) or self._watches.setdefault(index, FloorWatch())
        trend = watch.add(
            Floor(at, level.allocated, level.allocations, level.frees, level.turnover)
        )
        if trend is None or trend.only_loads or at < self._quiet_until:
            return None
        room = _room(index, level)
        is_threat = trend.is_threat(room) and not self._may_be_loading(index, trend, at)
        return _Threat(index, trend, room) if is_threat else None

    def _stack(self) -> Iterator[FrameType]:
        return frames.outwards(frames.of_other_threads().get(self._thread))

    def _model_call(self) -> FrameType | None:
        """The outermost call to a model that the cell is in."""
        in_models = [frame for frame in self._stack() if calls.runs_model(frame)]
        return in_models[-1] if in_models else None

    def _may_be_loading(self, index: int, trend: Trend, now: float) -> bool:
        """Weights being loaded rise like a leak. It takes two looks to rule them out."""
        if trend.churns:
            return False
        if any(calls.loads_weights(frame) for frame in self._stack()):
            return True
        earlier = self._suspicions.get(index)
        if earlier and (trend.last.at <= earlier.at or trend.last.allocated <= earlier.allocated):
            return True
        latest = self._suspicions[index] = _Suspicion(now, trend.last.allocated, _parameter_bytes())
        if earlier is None:
            return True
        new_weights = latest.parameters - earlier.parameters
        if new_weights < max(MIB, (latest.allocated - earlier.allocated) / 4):
            return False
        self._quiet_until, self._pause = now + self._pause, self._pause * 2  # each look costs time
        return True


def _parameter_bytes() -> int:
    """The size of all models' weights on GPUs."""
    reader = tensors.reader()
    with tensors.undisturbed():
        parameters = collector.instances(reader.parameter_type)
        return sum(reader.visible_bytes(p) for p in parameters if reader.gpu_storage(p) is not None)


def _room(index: int, level: Counters) -> int:
    """How much more PyTorch could allocate: what is free, and its own cache."""
    device = allocator.devices()[index]
    card = nvml_thread.read(0.1, with_processes=False).card(device.uuid)
    free = device.total - level.reserved if card is None or card.free is None else card.free
    return max(0, free) + level.reserved - level.allocated


def _alert(index: int, trend: Trend, room: int, cache_calls: int, unit: str) -> Alert:
    notes = [f"If that is not intended, interrupt the {unit}: its end names what grew."]
    if cache_calls:
        notes.insert(0, "empty_cache() cannot help: it gives back only what no tensor is using.")
    headline = (
        f"Memory on {card_name(index)} is growing by {size(trend.rate)}/s (+{size(trend.rise)} in "
        f"{duration(trend.seconds)}). At this rate the card is full in "
        f"{duration(room / trend.rate)}."
    )
    return Alert("growth", headline, notes=tuple(notes))
