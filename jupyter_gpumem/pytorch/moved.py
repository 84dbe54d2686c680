"""The record of all that `park` and `offload` have moved off the cards, so that it can return.

It belongs to the process, and outlasts an unload. An entry goes when its storage does.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from . import tensors
from .memory_map import MemoryMap, Segment

Mover = Literal["park", "idle", "offload"]


@dataclass(eq=False)
class Moved:
    """A guarded storage with a copy of its data; or a host storage that tensors were pointed at."""

    card: int
    bytes: int
    by: Mover
    copy: Any = None  # of a guarded storage: a host storage, or an extent of a spill file
    tensors: frozenset[int] | None = None  # of a host storage: those that moved, if not all
    names: tuple[str, ...] = ()  # as they were given to `offload`
    origin: int | None = None  # the cell of its block
    storage: "weakref.ref[Any]" = field(init=False)

    @property
    def is_parked(self) -> bool:
        return self.by != "offload"


_entries: dict[int, Moved] = {}  # by the handle of the storage


def add(storage: Any, entry: Moved) -> None:
    handle = storage._cdata
    entry.storage = weakref.ref(storage, lambda _: remove(handle))
    _entries[handle] = entry


def remove(handle: int) -> None:
    if entry := _entries.pop(handle, None):
        entry.copy = None  # whoever may still refer to the entry


def entries() -> dict[int, Moved]:
    return _entries.copy()


def parked() -> dict[int, Moved]:
    return {handle: entry for handle, entry in entries().items() if entry.is_parked}


def parked_bytes() -> int:
    return sum(entry.bytes for entry in parked().values())


def parked_by_card() -> Counter[int]:
    found: Counter[int] = Counter()
    for entry in parked().values():
        found[entry.card] += entry.bytes
    return found


def entry_of(storage: Any) -> Moved | None:
    return _entries.get(storage._cdata)


class MovedBlocks:
    """Lets a search take these storages for blocks, each with its handle for an address."""

    def __init__(self, some: dict[int, Moved]) -> None:
        self._reader = tensors.reader()
        self.map = MemoryMap(
            [Segment(each.card, at, each.bytes, {at: each.bytes}) for at, each in some.items()]
        )

    def gpu_storage(self, tensor: Any) -> Any:
        return self._reader.dense_storage(tensor)

    def address(self, storage: Any) -> int:
        return int(self._reader.handle(storage))
