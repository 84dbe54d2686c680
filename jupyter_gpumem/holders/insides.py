"""What the collector does not see: tensors' blocks, and references in PyTorch's and NumPy's C."""

import gc
from collections.abc import Container, Iterator, Sequence
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any

from ..probes import autograd, tensors
from .kinds import Kind
from .notes import NOBODY, Notes

References = tuple[int, Sequence[Any]]  # a parent, and more for the walk to take in below it


class Insides:
    def __init__(self, notes: Notes, blocks: Container[int] | None) -> None:
        self._notes, self._reader = notes, tensors.reader()
        self._blocks = blocks  # None where the allocator has no map: then any GPU address counts

    def of_other(self, key: int, kind: Kind) -> Iterator[References]:
        value = self._notes.objects[key]
        if kind is Kind.STORAGE:
            self._note_blocks([key], [value])
        elif kind is Kind.ARRAY:
            yield key, self._notes.kinds.held_by_array(value)
        elif kind is Kind.NODE:
            self._notes.autograd_nodes.add(key)
            native, hooked = autograd.reader().references(value)
            yield key, hooked
            yield from (self._owned(key, child) for child in native)

    def of_tensors(self, keys: list[int]) -> Iterator[References]:
        """Many at a time, since most have nothing inside but their storage."""
        notes, reader = self._notes, self._reader
        found = list(map(notes.objects.__getitem__, keys))
        storages = reader.storages(found)
        self._note_blocks(keys, storages)
        notes.tensors.update(keys)
        is_exact = map(is_, map(type, found), repeat(reader.plain_tensor_type))
        notes.plain_tensors.update(compress(keys, is_exact))
        are_plain = reader.are_plain(found)
        notes.movable.update(keys if are_plain else compress(keys, map(reader.is_plain, found)))
        if not lead_nowhere(found, storages):
            for key, tensor, storage in zip(keys, found, storages, strict=True):
                if storage is None:
                    self._note_sparse(key, tensor)
                yield from self._of_tensor(key, tensor)

    def _of_tensor(self, key: int, tensor: Any) -> Iterator[References]:
        notes, reader = self._notes, self._reader
        referents = gc.get_referents(tensor)
        if len(referents) != 1 or id(referents[0]) not in notes.fences:  # more than its class
            yield key, referents
        if (base := reader.base(tensor)) is not None:
            notes.base_of[key] = id(base)
            yield self._owned(key, base)
        grad_fn = reader.grad_fn(tensor)
        # The collector does see a custom function's node when the tensor is its only owner.
        if grad_fn is not None and not any(each is grad_fn for each in referents):
            yield self._owned(key, grad_fn)
        if (grad := reader.grad(tensor)) is not None:
            notes.gradients.add(id(grad))
            yield self._owned(key, grad)

    def _owned(self, owner: int, child: Any) -> References:
        self._notes.owners.setdefault(id(child), []).append(owner)
        return NOBODY, (child,)

    def _note_sparse(self, key: int, tensor: Any) -> None:
        """A node has one block, so each of its several storages gets a stand-in."""
        parts = self._reader.sparse_storages(tensor)
        stand_ins = {id(each): each for each in (object() for _ in parts)}
        self._notes.objects.update(stand_ins)
        self._notes.owners.update((each, [key]) for each in stand_ins)
        self._note_blocks(list(stand_ins), parts)

    def _note_blocks(self, keys: list[int], storages: list[Any]) -> None:
        if self._blocks is None:
            addresses = [0 if each is None else self._reader.address(each) for each in storages]
            on_gpu = list(map(bool, addresses))
        else:
            addresses = self._reader.addresses(storages)
            on_gpu = list(map(self._blocks.__contains__, addresses))
        if not all(on_gpu):
            keys, storages = list(compress(keys, on_gpu)), list(compress(storages, on_gpu))
            addresses = list(compress(addresses, on_gpu))
        self._notes.block_of.update(zip(keys, addresses, strict=True))
        self._notes.storage_at.update(zip(addresses, map(id, storages), strict=True))
        self._notes.objects.update(zip(map(id, storages), storages, strict=True))


def lead_nowhere(found: list[Any], storages: list[Any]) -> bool:
    """Whether these tensors refer only to their own storages and classes."""
    reader = tensors.reader()
    return (
        all(map(is_not, storages, repeat(None)))
        and reader.are_bare(found)
        and reader.exact_types.issuperset(map(id, gc.get_referents(*found)))
    )
