"""Notice DataParallel at work, by the two native calls that it makes at each step."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..interpreter import frames
from . import tensors
from .patches import Patches


@dataclass
class Replication:
    """What DataParallel did in one span."""

    devices: tuple[int, ...] = ()
    weights: int = 0  # bytes copied to each card
    gathered: int = 0  # bytes of output collected on the first
    by_a_trainer: bool = False  # transformers' Trainer, which wraps the model itself


class ParallelListener(Patches):
    """Notes each step in the record that `current` gives, if it gives one."""

    def __init__(self, current: Callable[[], Replication | None]) -> None:
        super().__init__({"_broadcast_coalesced": self._broadcast, "_gather": self._gather})
        self._current = current

    def _broadcast(self, broadcast: Callable[..., Any], copied: Any, cards: Any, *rest: Any) -> Any:
        if seen := self._current():
            if not seen.devices:
                modules = (f.f_globals.get("__name__") for f in frames.outwards(sys._getframe()))
                seen.by_a_trainer = "transformers.trainer" in modules
            seen.devices = tuple(cards)
            seen.weights = max(seen.weights, _bytes(copied))
        return broadcast(copied, cards, *rest)

    def _gather(self, gather: Callable[..., Any], parts: Any, *rest: Any) -> Any:
        if seen := self._current():
            seen.gathered = max(seen.gathered, _bytes(parts))
        return gather(parts, *rest)


def _bytes(many: Any) -> int:
    with tensors.undisturbed():
        return sum(tensors.reader().visible_bytes(tensor) for tensor in many)
