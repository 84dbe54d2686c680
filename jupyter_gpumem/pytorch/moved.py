"""The record of the storages that `park` and `offload` have moved off the GPUs.

The record belongs to the process, so it outlasts `%unload_ext`. An entry goes with its storage.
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
    """One moved storage. A parked one is guarded and has a copy. An offloaded one is in CPU RAM."""

    card: int
    bytes: int
    copy: Any = None  # It is a storage in RAM, or an extent of a spill file.
    keeps_its_storage: bool = False  # The data returns into the same storage.
    tensors: frozenset[int] | None = None  # If set, only the tensors with these handles return.
    names: tuple[str, ...] = ()  # These were given to `offload`.
    origin: int | None = None  # This cell made its block.
    libraries: Collection[str] = ()  # These packages held it when it was parked.
    storage: "weakref.ref[Any]" = field(init=False)

    @property
    def is_parked(self) -> bool:
        return self.copy is not None


_entries: dict[int, Moved] = {}  # The keys are the handles of the storages.
_additions = 0


def additions() -> int:
    """Return a number that changes whenever something more is moved."""
    return _additions


def add(storage: Any, entry: Moved) -> None:
    global _additions
    _additions += 1
    handle = storage._cdata
    entry.storage = weakref.ref(storage, lambda _: remove(handle))
    _entries[handle] = entry


def remove(handle: int) -> None:
    entry = _entries.pop(handle, None)
    if entry:
        entry.copy = None  # This frees the copy even if something still refers to the entry.


def entries() -> dict[int, Moved]:
    """Return a copy, because the record changes whenever a storage is freed."""
    return _entries.copy()


def parked() -> dict[int, Moved]:
    return {handle: entry for handle, entry in entries().items() if entry.copy is not None}


def has_parked() -> bool:
    return any(entry.is_parked for entry in entries().values())


def parked_bytes() -> int:
    return sum(entry.bytes for entry in list(_entries.values()) if entry.copy is not None)


def parked_by_card() -> Counter[int]:
    totals: Counter[int] = Counter()
    for entry in parked().values():
        totals[entry.card] += entry.bytes
    return totals


def entry_of(storage: Any) -> Moved | None:
    return _entries.get(storage._cdata)


class MovedBlocks:
    """Presents moved storages to a heap search as blocks, with their handles as addresses."""

    def __init__(self, entries: dict[int, Moved]) -> None:
        self._reader = tensors.reader()
        self.entries = entries

    def segments(self) -> list[Segment]:
        segments = []
        for handle, entry in self.entries.items():
            segments.append(Segment(entry.card, handle, entry.bytes, {handle: entry.bytes}))
        return segments

    def gpu_storage(self, tensor: Any) -> Any:
        return self._reader.dense_storage(tensor)

    def address(self, storage: Any) -> int:
        handle = int(self._reader.handle(storage))
        if handle in self.entries:
            return handle
        return self._reader.address(storage)
