"""Notice DataParallel at work, by the two native calls that it makes at each step."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import logging_our_faults
from ..interpreter import frames
from . import models, tensors
from .patches import Patches


@dataclass
class Replication:
    """What DataParallel did in one span."""

    devices: tuple[int, ...] = ()
    weights: int = 0  # It copied this many bytes to each GPU.
    gathered: int = 0  # It collected this many bytes of output on the first GPU.
    by_a_trainer: bool = False  # The Trainer of transformers wraps the model without being asked.


class ParallelListener(Patches):
    """Notes each step in the record that `current` returns, unless that is None."""

    def __init__(self, current: Callable[[], Replication | None]) -> None:
        super().__init__({"_broadcast_coalesced": self._broadcast, "_gather": self._gather})
        self._current = current

    def _broadcast(self, broadcast: Callable[..., Any], weights: Any, gpus: Any, *rest: Any) -> Any:
        record = self._current()
        if record:
            with logging_our_faults():
                if not record.devices:
                    record.by_a_trainer = _is_inside_a_trainer()
                record.devices = tuple(gpus)
                record.weights = max(record.weights, _bytes_of(weights))
        return broadcast(weights, gpus, *rest)

    def _gather(self, gather: Callable[..., Any], outputs: Any, *rest: Any) -> Any:
        record = self._current()
        if record:
            with logging_our_faults():
                record.gathered = max(record.gathered, _bytes_of(outputs))
        return gather(outputs, *rest)


def _is_inside_a_trainer() -> bool:
    # Start at the caller, since a variable that held this very frame would make a cycle.
    for frame in frames.outwards(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "transformers.trainer":
            return True
    return False


def _bytes_of(copied: Any) -> int:
    with tensors.undisturbed():
        return models.total_bytes(copied)
