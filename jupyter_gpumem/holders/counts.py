"""Compare reference counts with the references that a walk has noted."""

import sys
from collections.abc import Iterable, Mapping
from itertools import compress, filterfalse
from operator import gt
from typing import Any

from ..probes import autograd, tensors
from .kinds import Kind
from .notes import NOBODY, Notes


def other_references(values: Iterable[Any]) -> list[int]:
    """Each value's reference count, less one for the container that it comes from."""
    ours = next(map(sys.getrefcount, [object()]))
    return [count - ours for count in map(sys.getrefcount, values)]


def block_users(notes: Notes) -> dict[int, int]:
    """`block_of`, less the storage objects that merely came with a tensor."""
    idle = {
        key
        for key in notes.block_of.keys() & notes.storage_at.values()
        if notes.parent.get(key) == NOBODY
        and key not in notes.more_parents
        and _native_users(notes, key)
    }
    return {k: a for k, a in notes.block_of.items() if k not in idle} if idle else notes.block_of


def with_unseen_references(
    notes: Notes, parents: dict[int, list[int]]
) -> tuple[set[int], set[int]]:
    """The nodes with more Python references than parents; and the tensors with more C++ users."""
    reader = tensors.reader()
    keys = list(filterfalse(notes.uncounted.union(notes.roots).__contains__, parents))
    edges = map(len, map(parents.__getitem__, keys))
    doubtful = set(compress(keys, map(gt, _references(notes, keys), edges)))
    doubtful.update(filter(notes.owners.__contains__, keys))
    in_python, in_cpp = set(), set()
    for key, references in zip(doubtful, _references(notes, doubtful), strict=True):
        owners, users = len(notes.owners.get(key, ())), _native_users(notes, key)
        expected = len(parents[key]) - owners + notes.skimmed[key] + (key in notes.kinds.learnt)
        if owners and key in notes.autograd_nodes:
            expected += autograd.reader().native_reference(notes.objects[key])
        elif users:
            expected += reader.native_reference
        if references > expected:
            in_python.add(key)
        if users > owners and key in notes.tensors:
            in_cpp.add(key)
    if not reader.native_reference:  # then a use from C++ shows in no Python count
        unowned = notes.tensors.intersection(notes.block_of).difference(notes.owners)
        in_cpp.update(key for key in unowned if _native_users(notes, key))
    return in_python, in_cpp


def blocks_with_unseen_users(
    notes: Notes, block_of: dict[int, int], seen: Mapping[int, int]
) -> set[int]:
    """`seen` is how many nodes use each block."""
    reader, keys = tensors.reader(), list(notes.storage_at.values())
    counts, native = _references(notes, keys), reader.native_reference
    users = reader.storage_users(map(notes.objects.__getitem__, keys))
    if sum(users) == len(block_of) and max(counts, default=0) <= native:
        return set()
    found = set()
    for (address, key), references, n in zip(notes.storage_at.items(), counts, users, strict=True):
        is_node = key in block_of  # then it is among the `seen`, and its references are checked
        if n > seen[address] - is_node or (references > native and not is_node):
            found.add(address)
    return found


def _references(notes: Notes, keys: Iterable[int]) -> list[int]:
    return other_references(map(notes.objects.__getitem__, keys))


def _native_users(notes: Notes, key: int) -> int:
    reader, value = tensors.reader(), notes.objects[key]
    kind = notes.kinds.of(value)
    if kind is Kind.TENSOR:
        return reader.tensor_users(value)
    return reader.storage_users([value])[0] if kind is Kind.STORAGE else 0
