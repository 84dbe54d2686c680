"""Find room for a move in CPU RAM, on a disk or on a GPU, or say why there is none."""

import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import GpumemError
from ..holders.plans import Plan
from ..machine import folders, host_memory, nvml_thread
from ..pytorch import allocator, memory_map, oom, runtime, spilled, transfers
from ..pytorch.memory_map import MemoryMap
from ..results.fixes import Wording
from ..tracking import own_account
from . import messages

Request = tuple[int, int]  # A request gives the index of a GPU and the size of a storage.

_MARGIN = 1.1  # The kernel's own work needs some RAM too.


class NoRoom(GpumemError):
    """A GPU has too little free memory."""


def check_ram(needed: int) -> None:
    if not needed:
        return
    room = host_memory.available()
    if needed * _MARGIN > room.bytes:
        raise GpumemError(messages.too_little_ram(needed, room))


def place_to_park(needed: int, wording: Wording) -> Path | None:
    """Return a folder, or None for CPU RAM.

    Parked data may stay for hours, so it takes over half of the free RAM only as a last resort.
    """
    room = host_memory.available()
    if needed <= room.bytes / 2:
        return None
    disks = {}
    for folder in folders.for_spilling():
        disks[folder] = folders.free_space(folder)
        if needed * _MARGIN <= disks[folder]:
            return folder
    if needed * _MARGIN <= room.bytes:
        return None
    raise GpumemError(messages.nowhere_to_park(needed, room, disks, wording))


def check(requests: Sequence[Request]) -> None:
    """Refuse what cannot fit however it is packed. Other processes lose no room to this check."""
    if spilled.running:
        return
    for card, sizes in _sizes_by_card(requests).items():
        levels = allocator.counters()
        allocated = levels[card].allocated if levels else 0
        needed = sum(map(memory_map.block_size, sizes))
        if needed > allocator.capacity(card) - allocated:
            raise _no_room_for(card, sizes)


def check_copies(blocks: MemoryMap, plan: Plan) -> None:
    """Refuse a plan whose new blocks would not fit once its old ones have gone."""
    for card, needed in blocks.new_segments(plan.added, plan.freed).items():
        held = allocator.counters()[card].reserved - blocks.cache(plan.freed, card).releasable
        if needed > allocator.capacity(card) - held:
            raise NoRoom(messages.no_room_to_compact(_shortage(card, needed, held)))


def allocate(requests: Sequence[Request]) -> list[Any]:
    """Return an empty storage for each request, in the same order."""
    if spilled.running:
        return [spilled.running.new_storage(card, size) for card, size in requests]
    storages = {}
    for card, sizes in _sizes_by_card(requests).items():
        storages[card] = iter(_allocate_on(card, sizes))
    return [next(storages[card]) for card, _ in requests]


def give_back() -> None:
    """Release the GPU memory that an abandoned attempt has left behind."""
    gc.collect()
    allocator.empty_cache()


def who_has(card: int, held: int = 0) -> str:
    """Name the users of a GPU in a sentence. This kernel's own tensors take `held` bytes."""
    return messages.users_of_a_gpu(held, own_account.neighbours(card, nvml_thread.read()))


@oom.expected()
def _allocate_on(card: int, sizes: list[int]) -> list[Any]:
    out_of_memory = runtime.loaded().cuda.OutOfMemoryError
    with contextlib.suppress(out_of_memory):
        return _allocate_largest_first(card, sizes)
    allocator.empty_cache()
    # Separate segments can waste half of their size. One segment for all wastes nothing, but it is
    # the second choice because it can be released only as a whole.
    with contextlib.suppress(out_of_memory):
        # This storage is dropped at once, and leaves its segment in PyTorch's cache.
        transfers.new_storage(memory_map.packed_size(sizes).large, card)
        return _allocate_largest_first(card, sizes)
    allocator.empty_cache()
    raise _no_room_for(card, sizes)


def _allocate_largest_first(card: int, sizes: list[int]) -> list[Any]:
    """In this order, the small blocks fill the gaps that the large ones leave."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    # If one allocation fails, no variable in the traceback keeps the earlier ones.
    storages = {position: transfers.new_storage(sizes[position], card) for position in order}
    return [storages[position] for position in range(len(sizes))]


def _sizes_by_card(requests: Sequence[Request]) -> dict[int, list[int]]:
    sizes: dict[int, list[int]] = {}
    for card, size in requests:
        sizes.setdefault(card, []).append(size)
    return sizes


def _no_room_for(card: int, sizes: list[int]) -> NoRoom:
    held = 0
    counters = allocator.counters()
    if counters:
        held = counters[card].reserved
    if not memory_map.why_no_map():
        held -= memory_map.read().cache(device=card).releasable
    return _shortage(card, sum(memory_map.packed_size(sizes)), held)


def _shortage(card: int, needed: int, held: int) -> NoRoom:
    room = max(0, allocator.capacity(card) - held)
    return NoRoom(f"{messages.too_little_gpu_memory(card, needed, room)} {who_has(card, held)}")
