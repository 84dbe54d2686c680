"""Notice DataParallel at work, by the two native calls that it makes at each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import tensors
from .patches import Patches


@dataclass
class Replication:
    devices: tuple[int, ...] = ()
    weights: int = 0  # bytes copied to each card
    gathered: int = 0  # bytes of output collected on the first


class ParallelListener(Patches):
    def __init__(self) -> None:
        super().__init__({"_broadcast_coalesced": self._broadcast, "_gather": self._gather})
        self.seen = Replication()

    def _broadcast(self, broadcast: Callable[..., Any], copied: Any, cards: Any, *rest: Any) -> Any:
        self.seen.devices = tuple(cards)
        self.seen.weights = max(self.seen.weights, _bytes(copied))
        return broadcast(copied, cards, *rest)

    def _gather(self, gather: Callable[..., Any], parts: Any, *rest: Any) -> Any:
        self.seen.gathered = max(self.seen.gathered, _bytes(parts))
        return gather(parts, *rest)


def _bytes(many: Any) -> int:
    with tensors.undisturbed():
        return sum(map(tensors.reader().visible_bytes, many))
