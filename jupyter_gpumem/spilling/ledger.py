"""Keep track of the storages that may move, and of when each is used."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..units import KIB
from .memory import Memory

# A smaller storage is not worth a copy of its own.
SMALLEST = 64 * KIB


@dataclass(eq=False, slots=True)
class Entry:
    """One storage. The entry does not keep it alive."""

    storage: "weakref.ref[Any]"
    size: int
    memory: Memory
    is_out: bool
    last_use: int = 0
    last_operation: object = None
    # It went unused for this long after each kind of operation.
    rests: dict[object, int] = field(default_factory=dict)
    batch: object = None  # This is the batch that its size follows, if it follows one.

    def time_to_its_next_use(self, now: int) -> int:
        """Guess it from the last round of the loop, or else from how long it has been unused.

        Going by age alone would always move the very weights that a loop needs next.
        """
        expected = self.last_use + self.rests.get(self.last_operation, 0)
        if expected > now:
            return expected - now
        return now - self.last_use


class Ledger:
    """Time is counted in operations."""

    def __init__(
        self, memory_of: Callable[[Any], Memory | None], must_stay: Callable[[Any], bool]
    ) -> None:
        """`memory_of` gives None for a storage that is none of our business."""
        self.now = 0
        self.has_met_spilled = False  # An earlier cell may have left storages in CPU RAM.
        self._memory_of = memory_of
        self._must_stay = must_stay
        self._entries: dict[int, Entry] = {}  # The key is the storage's handle.

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def entries_of(self, values: Iterable[Any]) -> list[Entry]:
        """Return the entries of the tensors among an operation's arguments or results."""
        entries = []
        for value in values:
            if isinstance(value, torch.Tensor):
                try:
                    storage = value.untyped_storage()
                except RuntimeError:
                    continue  # A sparse tensor has no storage of its own.
                # This runs for every tensor of every operation, so it calls as little as it can.
                entry = self._entries.get(storage._cdata)
                if entry is None and storage.nbytes() >= SMALLEST:
                    entry = self.add(storage)
                if entry is not None:
                    entries.append(entry)
            elif type(value) is list or type(value) is tuple:
                entries += self.entries_of(value)
        return entries

    def add(self, storage: Any) -> Entry | None:
        memory = self._memory_of(storage)
        if memory is None:
            return None
        handle = storage._cdata
        entries = self._entries
        reference = weakref.ref(storage, lambda _: entries.pop(handle, None))
        entry = Entry(reference, storage.nbytes(), memory, memory.is_out(storage))
        entries[handle] = entry
        self.has_met_spilled |= entry.is_out
        return entry

    def note_use(self, entries: list[Entry], operation: object) -> None:
        now = self.now
        for entry in entries:
            if entry.last_use != now:
                entry.rests[entry.last_operation] = now - entry.last_use
            entry.last_use = now
            entry.last_operation = operation

    def movable_storage(self, entry: Entry) -> Any:
        """Return the entry's storage, or None if it is gone or has to stay where it is."""
        storage = entry.storage()
        if storage is None or self._must_stay(storage):
            return None
        return storage

    def coldest_first(self, memory: Memory) -> list[Entry]:
        """Return what is on this GPU, from the storage that will be needed last."""
        resident = []
        for entry in self.entries():
            if entry.memory is memory and not entry.is_out:
                resident.append(entry)
        resident.sort(key=lambda entry: entry.time_to_its_next_use(self.now), reverse=True)
        return resident

    def clear(self) -> None:
        self._entries.clear()
