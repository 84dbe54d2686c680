"""Let one tensor stand for many that nothing tells apart.

A long list's tensors are often bare, each with a block of its own and no other reference. They
live and die together, so the first stands for the lot, and its block is given the size of them all.
"""

from collections.abc import Hashable, Mapping
from itertools import compress, repeat
from operator import eq, is_, le, mul, not_
from typing import Any

from ..probes import tensors
from .counts import other_references
from .insides import lead_nowhere
from .notes import Notes

VIEWED_BLOCK = 64 * 2**10  # the smallest that is worth copying a view out of
_OUTSTANDING = 16  # times the usual size
_UNLIKE = object()


class Lots:
    def __init__(self, notes: Notes, sizes: dict[int, int], likeness: Mapping[int, Hashable]):
        """`likeness` is the same for blocks that may be merged, and lacks those that may not be.
        Merging changes `sizes`."""
        self._notes, self._reader = notes, tensors.reader()
        self._sizes, self._likeness = sizes, likeness
        self._merged: list[Any] = []  # kept alive, since their ids are fenced off
        notes.fences.add(id(self._merged))

    def clear(self) -> None:
        self._merged.clear()

    def thinned(self, siblings: list[Any]) -> list[Any]:
        """What one parent refers to, less the tensors that another of them now stands for."""
        reader, notes = self._reader, self._notes
        if not all(map(is_, map(type, siblings), repeat(reader.plain_tensor_type))):
            return siblings
        storages = reader.storages(siblings)
        if not lead_nowhere(siblings, storages) or not reader.are_plain(siblings):
            return siblings
        addresses = reader.addresses(storages)
        alike = self._alike(siblings, storages, addresses)
        if sum(alike) < 2:
            return siblings
        first = alike.index(True)
        notes.lots[id(siblings[first])] = sum(alike)
        alike[first] = False
        self._sizes[addresses[first]] += sum(map(self._sizes.pop, compress(addresses, alike)))
        self._merged += compress(siblings, alike)
        notes.fences.update(map(id, compress(siblings, alike)))
        return list(compress(siblings, map(not_, alike)))

    def _alike(self, siblings: list[Any], storages: list[Any], addresses: list[int]) -> list[bool]:
        reader = self._reader
        sizes = list(map(self._sizes.get, addresses, repeat(0)))
        likeness = list(map(self._likeness.get, addresses, repeat(_UNLIKE)))
        middle = len(siblings) // 2
        if likeness[middle] is _UNLIKE or not all(sizes):
            return [False] * len(siblings)
        checks = [
            map(eq, likeness, repeat(likeness[middle])),
            map(le, sizes, repeat(_OUTSTANDING * sorted(sizes)[middle])),  # else it earns a name
            map(eq, other_references(siblings), repeat(1)),  # only the parent refers to it
            map(eq, reader.storage_users(storages), repeat(1)),  # no other tensor has its storage
            map(eq, other_references(storages), repeat(reader.native_reference)),  # nor has Python
            map(reader.owns_memory, storages),
        ]
        if not reader.native_reference:  # then a use from C++ shows in no Python count
            checks.append(map(not_, map(reader.tensor_users, siblings)))
        if max(sizes) >= VIEWED_BLOCK:  # none may be a small view
            checks.append(map(le, sizes, map(mul, map(reader.visible_bytes, siblings), repeat(2))))
        return list(map(all, zip(*checks, strict=True)))
