"""Refuse a move before it starts, if the host or a card would have no room for it."""

from pathlib import Path

from ..errors import GpumemError
from ..heap.plans import Plan
from ..pytorch import allocator, memory_map
from ..pytorch.card_names import card_name
from ..pytorch.memory_map import MemoryMap
from ..system import folders, host_memory
from ..units import listed, size

_HOST_MARGIN = 1.1  # the kernel's own work needs some too


def check_host(needed: int) -> None:
    if not needed:
        return
    room = host_memory.available()
    if needed * _HOST_MARGIN > room.bytes:
        raise GpumemError(
            f"That needs {size(needed)} of host RAM and a tenth to spare, and {size(room.bytes)} "
            f"is free {room.limit}. Nothing was changed."
        )


def place_to_park(needed: int, may_spill: bool) -> Path | None:
    """A folder, or None for RAM. Parked data stays long, so it leaves half of the RAM if it can."""
    room = host_memory.available()
    if needed <= room.bytes / 2:
        return None
    disks = {each: folders.free_space(each) for each in folders.for_spilling() if may_spill}
    for folder, free in disks.items():
        if needed * _HOST_MARGIN <= free:
            return folder
    if needed * _HOST_MARGIN <= room.bytes:
        return None
    rooms = [f"{size(room.bytes)} of RAM is free {room.limit}"]
    rooms += [f"{size(free)} in {folder}" for folder, free in disks.items()]
    hint = f" {folders.FOLDER} can name another folder." if may_spill else ""
    raise GpumemError(
        f"Parking needs {size(needed)} and a tenth to spare, but {listed(rooms)}. "
        f"Nothing was moved.{hint}"
    )


def check_cards(blocks: MemoryMap, plan: Plan) -> None:
    for device, needed in new_segments(blocks, plan).items():
        reserved = allocator.counters()[device].reserved
        staying = reserved - blocks.cache(plan.freed, device).releasable
        room = max(0, allocator.capacity(device) - staying)
        if needed > room:
            raise GpumemError(
                f"The copies need {size(needed)} on {card_name(device)}, and this process could "
                f"get only {size(room)} there. Nothing was changed."
            )


def new_segments(blocks: MemoryMap, plan: Plan) -> dict[int, int]:
    """About how much each card must give the allocator for the plan's new blocks."""
    homeless: dict[int, list[int]] = {}
    for segment in blocks.segments:
        stays = segment.page is None and not segment.releasable(plan.freed)
        for address in segment.blocks.keys() & plan.added.keys():
            was_small = segment.blocks[address] <= memory_map.SMALL_BLOCK
            for copy in plan.added[address]:
                # It fits where it was, unless it now belongs among the small blocks.
                if not stays or was_small != (copy <= memory_map.SMALL_BLOCK):
                    homeless.setdefault(segment.device, []).append(copy)
    return {device: memory_map.reserved_for(sizes) for device, sizes in homeless.items()}
