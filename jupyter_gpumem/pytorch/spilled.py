"""The pools of CPU RAM that hold spilled tensors.

PyTorch counts these pools as GPU memory, so every figure of ours has them taken out.
"""

from typing import Any, NamedTuple, Protocol

from . import runtime
from .raw_map import raw_segments

pools: set[tuple[int, int]] = set()  # A spilled tensor may be in these.
running: "Spill | None" = None
episodes = 0  # Tensors have gone to CPU RAM or come back on this many occasions.


class Spill(Protocol):
    """What other features need of the spill that is under way."""

    def new_storage(self, index: int, size: int) -> Any:
        """Allocate on this GPU if it has room, and otherwise in CPU RAM."""


class Usage(NamedTuple):
    """The bytes in one GPU's pools."""

    allocated: int = 0
    reserved: int = 0


def note_an_episode() -> None:
    global episodes
    episodes += 1


def has(segment: dict[str, Any]) -> bool:
    return segment.get("segment_pool_id") in pools


def left_out_of(segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the segments that really are on a GPU."""
    return [segment for segment in segments if not has(segment)]


def segments() -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for pool in list(pools):
        found += filter(has, raw_segments(pool))
    return found


def usage(index: int) -> Usage:
    allocated = 0
    reserved = 0
    for segment in segments():
        if segment["device"] == index:
            allocated += segment["allocated_size"]
            reserved += segment["total_size"]
    return Usage(allocated, reserved)


def total_bytes() -> int:
    return sum(segment["allocated_size"] for segment in segments())


def pinned_bytes() -> int:
    return sum(segment["total_size"] for segment in segments())


def give_back_free_ram() -> None:
    """Free the RAM of spilled tensors that have gone. PyTorch would keep it in its cache."""
    if running or not pools:
        return
    empty = [segment for segment in segments() if not segment["active_size"]]
    if empty:
        cuda = runtime.loaded().cuda
        with cuda.device(empty[0]["device"]):
            cuda.synchronize()
            runtime.loaded()._C._cuda_emptyCache()
    pools.intersection_update(segment["segment_pool_id"] for segment in segments())
