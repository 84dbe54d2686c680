"""Notice DataParallel at work, by the two native calls that it makes at each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import pytorch, tensors
from .patches import Patch, patch_existing


@dataclass
class Replication:
    devices: tuple[int, ...] = ()
    weights: int = 0  # bytes copied to each card
    gathered: int = 0  # bytes of output collected on the first


class ParallelListener:
    def __init__(self) -> None:
        self.seen = Replication()
        self._patches: list[Patch] = []

    def install(self) -> None:
        arounds: dict[str, Callable[..., Any]] = {
            "_broadcast_coalesced": self._broadcast,
            "_gather": self._gather,
        }
        self._patches = patch_existing(pytorch.loaded()._C, arounds)

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()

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
