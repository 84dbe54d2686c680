"""Get room on the cards for many storages at once, or say what is missing and who has it."""

import contextlib
import gc
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import GpumemError
from ..pytorch import allocator, memory_map, runtime, transfers
from ..pytorch.card_names import card_name
from ..results.accounts import Resident
from ..system import nvml_thread
from ..tracking import own_account
from ..units import MIB, listed, size

Request = tuple[int, int]  # a card, and a storage's size

_LEAST_MISSING = 2 * MIB


class NoRoom(GpumemError):
    """A card is too full."""


def check(requests: Sequence[Request]) -> None:
    """Refuse what cannot fit however it is packed, without taking any of the neighbours' room."""
    for card, sizes in _by_card(requests).items():
        allocated = runtime.loaded().cuda.memory_allocated(card) if allocator.counters() else 0
        if sum(map(memory_map.block_size, sizes)) > allocator.capacity(card) - allocated:
            raise NoRoom(_shortage(card, sizes))


@contextlib.contextmanager
def new_storages(requests: Sequence[Request]) -> Iterator[list[Any]]:
    """One for each request. After a failure, here or in the block, the cards get them back."""
    storages: list[Any] = [None] * len(requests)
    try:
        for card, sizes in _by_card(requests).items():
            places = [place for place, request in enumerate(requests) if request[0] == card]
            for place, storage in zip(places, _allocate(card, sizes), strict=True):
                storages[place] = storage
            del storage
        yield storages
    except BaseException as error:
        storages.clear()
        give_back(error)
        raise


def give_back(error: BaseException | None = None) -> None:
    """The frames of the work that an error has stopped still have the new storages."""
    if error is not None:
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    allocator.empty_cache()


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
    raise NoRoom(_shortage(card, sizes))


def _by_card(requests: Sequence[Request]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for card, n in requests:
        found.setdefault(card, []).append(n)
    return found


def _shortage(card: int, sizes: list[int]) -> str:
    needed, levels = sum(memory_map.packed_size(sizes)), allocator.counters()
    held = levels[card].reserved if levels else 0
    if not memory_map.why_no_map():
        held -= memory_map.read().cache(device=card).releasable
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
