"""The allocator's map at one moment."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from ..errors import GpumemError
from ..probes import allocator, pytorch
from ..probes.allocator import Segment
from ..units import MIB


class Blocks:
    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.sizes = allocator.block_sizes(segments)  # by address; `Lots` may merge some
        cards = sorted({each["device"] for each in segments if each["allocated_size"]})
        self.on_card = {
            card: allocator.block_sizes(segments, card) if len(cards) > 1 else self.sizes
            for card in cards
        }

    def bytes_of(self, addresses: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, addresses))

    def workspaces(self, unfound: set[int]) -> set[int]:
        """Those of these blocks that have the exact size of a cuBLAS workspace."""
        if not unfound:
            return set()
        sizes = allocator.workspace_sizes()
        found = [
            (segment["device"], block["requested_size"], block["address"])
            for segment in self.segments
            for block in segment["blocks"]
            if block["address"] in unfound and block["requested_size"] in sizes
        ]
        # Tensors have round sizes too. There is one workspace for forward and one for backward.
        copies = Counter((card, size) for card, size, _ in found)
        return {address for card, size, address in found if size % MIB or copies[card, size] <= 2}


def obstacle() -> str | None:
    """Why there is no map, if there is none."""
    if pytorch.started() and allocator.backend() != "native":
        return f"PyTorch's {allocator.backend()} allocator gives no map of its blocks"
    return allocator.blind_spot()


@contextlib.contextmanager
def mapped() -> Iterator[Blocks]:
    with allocator.collector_paused():
        segments = allocator.segments()
        if segments is None:
            reason = obstacle() or "this allocator gives no map of its blocks"
            raise GpumemError(f"Cannot tell what holds the memory: {reason}.")
        try:
            yield Blocks(segments)
        finally:
            segments.clear()
