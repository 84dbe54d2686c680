"""The record of all that `park` and `offload` have moved off the cards, so that it can return.

It belongs to the process, and outlasts an unload. An entry goes when its storage does.
"""

import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from . import tensors
from .memory_map import Segment


@dataclass(eq=False)
class Moved:
    """A parked storage is guarded, and has a copy. An offloaded one is itself in RAM."""

    card: int
    bytes: int
    copy: Any = None  # It is a storage in RAM, or an extent of a spill file.
    keeps_its_storage: bool = False  # The data returns into the same storage.
    tensors: frozenset[int] | None = None  # Only these return, of an offloaded storage's tensors.
    names: tuple[str, ...] = ()  # These were given to `offload`.
    origin: int | None = None  # This cell made its block.
    libraries: Collection[str] = ()  # These packages held it as it was parked.
    storage: "weakref.ref[Any]" = field(init=False)

    @property
    def is_parked(self) -> bool:
        return self.copy is not None


_entries: dict[int, Moved] = {}  # by the handle of the storage
_additions = 0


def additions() -> int:
    """A number that changes whenever something more is moved."""
    return _additions


def add(storage: Any, entry: Moved) -> None:
    global _additions
    _additions += 1
    handle = storage._cdata
    entry.storage = weakref.ref(storage, lambda _: remove(handle))
    _entries[handle] = entry


def remove(handle: int) -> None:
    if entry := _entries.pop(handle, None):
        entry.copy = None  # whoever may still refer to the entry


def entries() -> dict[int, Moved]:
    return _entries.copy()


def parked() -> dict[int, Moved]:
    return {handle: entry for handle, entry in entries().items() if entry.copy is not None}


def has_parked() -> bool:
    return any(entry.is_parked for entry in entries().values())


def parked_bytes() -> int:
    return sum([entry.bytes for entry in list(_entries.values()) if entry.copy is not None])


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
        self._reader, self.entries = tensors.reader(), some

    def segments(self) -> list[Segment]:
        return [Segment(e.card, at, e.bytes, {at: e.bytes}) for at, e in self.entries.items()]

    def gpu_storage(self, tensor: Any) -> Any:
        return self._reader.dense_storage(tensor)

    def address(self, storage: Any) -> int:
        handle = int(self._reader.handle(storage))
        return handle if handle in self.entries else self._reader.address(storage)
