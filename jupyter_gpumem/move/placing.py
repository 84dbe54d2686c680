"""Is there room for a move? Take it, or say what is missing and who has it."""

import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import GpumemError
from ..holders.plans import Plan
from ..machine import folders, host_memory, nvml_thread
from ..pytorch import allocator, memory_map, oom, runtime, transfers
from ..pytorch.card_names import card_name
from ..pytorch.memory_map import MemoryMap
from ..results.accounts import Resident
from ..results.fixes import Wording
from ..tracking import own_account
from ..units import MIB, listed, size

Request = tuple[int, int]  # a card, and a storage's size

_LEAST_MISSING = 2 * MIB
_MARGIN = 1.1  # The kernel's own work needs some RAM too.


class NoRoom(GpumemError):
    """A card is too full."""


def check_ram(needed: int) -> None:
    if not needed:
        return
    room = host_memory.available()
    if needed * _MARGIN > room.bytes:
        raise GpumemError(
            f"That needs {size(needed)} of CPU RAM and a tenth to spare, and {size(room.bytes)} "
            f"is free {room.limit}. Nothing was changed."
        )


def place_to_park(needed: int, wording: Wording) -> Path | None:
    """A folder, or None for RAM. Parked data stays long, so it leaves half of the RAM if it can."""
    room = host_memory.available()
    if needed <= room.bytes / 2:
        return None
    disks = {folder: folders.free_space(folder) for folder in folders.for_spilling()}
    for folder, free in disks.items():
        if needed * _MARGIN <= free:
            return folder
    if needed * _MARGIN <= room.bytes:
        return None
    rooms = [f"{size(room.bytes)} of RAM is free {room.limit}"]
    rooms += [f"{size(free)} in {folder}" for folder, free in disks.items()]
    raise GpumemError(
        f"Parking needs {size(needed)} and a tenth to spare, but {listed(rooms)}. Nothing was "
        f"moved. {wording.mention('release', '--keep')} gives the GPU back with little RAM, and "
        f"keeps your variables on disk. For both, {folders.FOLDER} can name another folder."
    )


def check(requests: Sequence[Request]) -> None:
    """Refuse what cannot fit however it is packed, without taking any of the neighbours' room."""
    for card, sizes in _by_card(requests).items():
        allocated = runtime.loaded().cuda.memory_allocated(card) if allocator.counters() else 0
        if sum(map(memory_map.block_size, sizes)) > allocator.capacity(card) - allocated:
            raise _no_room_for(card, sizes)


def check_copies(blocks: MemoryMap, plan: Plan) -> None:
    """Refuse a plan whose new blocks would not fit once its old ones have gone."""
    for card, needed in blocks.new_segments(plan.added, plan.freed).items():
        held = allocator.counters()[card].reserved - blocks.cache(plan.freed, card).releasable
        if needed > allocator.capacity(card) - held:
            raise NoRoom(f"{_shortage(card, needed, held)} Nothing was changed.")


def allocate(requests: Sequence[Request]) -> list[Any]:
    """A storage for each request."""
    by_card = {card: iter(_allocate(card, sizes)) for card, sizes in _by_card(requests).items()}
    return [next(by_card[card]) for card, _ in requests]


def give_back() -> None:
    gc.collect()
    allocator.empty_cache()


@oom.expected()
def _allocate(card: int, sizes: list[int]) -> list[Any]:
    """Largest first, so that small blocks fill the gaps."""
    out_of_memory = runtime.loaded().cuda.OutOfMemoryError
    order = sorted(range(len(sizes)), key=lambda place: -sizes[place])
    # Separate segments waste up to half. One for all wastes nothing, but can be freed only whole.
    for in_one_segment in (0, memory_map.packed_size(sizes).large):
        with contextlib.suppress(out_of_memory):
            transfers.new_storage(in_one_segment, card)
            made = {place: transfers.new_storage(sizes[place], card) for place in order}
            return [made[place] for place in range(len(sizes))]
        allocator.empty_cache()
    raise _no_room_for(card, sizes)


def _by_card(requests: Sequence[Request]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for card, n in requests:
        found.setdefault(card, []).append(n)
    return found


def _no_room_for(card: int, sizes: list[int]) -> NoRoom:
    levels = allocator.counters()
    held = levels[card].reserved if levels else 0
    if not memory_map.why_no_map():
        held -= memory_map.read().cache(device=card).releasable
    return NoRoom(_shortage(card, sum(memory_map.packed_size(sizes)), held))


def _shortage(card: int, needed: int, held: int) -> str:
    room = max(0, allocator.capacity(card) - held)
    return (
        f"{card_name(card)} has room for {size(room)} of the {size(needed)} that is needed: "
        f"{size(max(needed - room, _LEAST_MISSING))} is missing. {who_has(card, held)}"
    )


def who_has(card: int, held: int = 0) -> str:
    others = own_account.neighbours(card, nvml_thread.read())
    users = [f"{_name(each)} has {size(each.bytes)}" for each in others]
    if held >= _LEAST_MISSING:
        users.insert(0, f"this kernel's other tensors have {size(held)}")
    if not users:
        return "NVML names no other process there."
    return f"There, {listed(users, 4)}."


def _name(process: Resident) -> str:
    what = [process.notebook or process.name, None if process.mine else process.user]
    if process.kind == "orphan":
        what.append("dead, but kept by its children")
    known = ", ".join(each for each in what if each)
    return f"process {process.pid}" + (f" ({known})" if known else "")
