"""Let one tensor stand for many that nothing tells apart.

The tensors in a long list, or in its small dicts and tuples, are often bare, each with a block of
its own and no other reference. They live and die together, so the first stands for the lot, and
its block is given the size of them all.
"""

import gc
from collections.abc import Hashable, Mapping
from itertools import compress, repeat
from operator import eq, is_, le, mul, not_
from typing import Any

from ..probes import tensors
from ..units import KIB
from .counts import other_references
from .insides import lead_nowhere
from .kinds import Kind
from .notes import Notes

VIEWED_BLOCK = 64 * KIB  # the smallest that is worth copying a view out of
_OUTSTANDING = 16  # times the usual size
_UNLIKE = object()
_CONTAINERS = {id(dict), id(list), id(tuple)}
_DEPTH = 3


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
        if all(map(is_, map(type, siblings), repeat(self._reader.plain_tensor_type))):
            return self._merge(siblings, at_least=2) or siblings
        found = self._unpacked(siblings)
        # The containers are left out, so no tensor may remain that needs a path through them.
        return self._merge(found, at_least=max(2, len(found))) or siblings

    def _unpacked(self, containers: list[Any]) -> list[Any]:
        """Their tensors, if nothing else refers to them and they have only plain values besides."""
        kinds, tensor = self._notes.kinds, id(self._reader.plain_tensor_type)
        found: list[Any] = []
        if not _CONTAINERS.issuperset(map(id, map(type, containers))):
            return []
        for _ in range(_DEPTH):
            if set(other_references(containers)) != {1}:
                return []
            containers = gc.get_referents(*containers)
            type_ids = list(map(id, map(type, containers)))
            others = kinds.among(containers, type_ids).items()
            if any(k is not Kind.LEAF for t, k in others if t != tensor and t not in _CONTAINERS):
                return []
            found += compress(containers, map(tensor.__eq__, type_ids))
            containers = list(compress(containers, map(_CONTAINERS.__contains__, type_ids)))
            if not containers:
                return found
        return []

    def _merge(self, found: list[Any], at_least: int) -> list[Any]:
        """The tensors that are left; none if too few were alike."""
        reader, notes = self._reader, self._notes
        storages = reader.storages(found)
        if not found or not lead_nowhere(found, storages) or not reader.are_plain(found):
            return []
        addresses = reader.addresses(storages)
        alike = self._alike(found, storages, addresses)
        if sum(alike) < at_least:
            return []
        first = alike.index(True)
        notes.lots[id(found[first])] = sum(alike)
        alike[first] = False
        self._sizes[addresses[first]] += sum(map(self._sizes.pop, compress(addresses, alike)))
        self._merged += compress(found, alike)
        notes.fences.update(map(id, compress(found, alike)))
        return list(compress(found, map(not_, alike)))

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
