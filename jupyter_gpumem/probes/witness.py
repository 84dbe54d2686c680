"""Find a few storages under a value, and tell later whether each still exists."""

import gc
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from . import pytorch, tensors
from .objects import collection_type, is_a, is_notebooks

_MOST_STEPS = 96
_FIRST, _LAST = 16, 8  # the items looked at in a collection


class Witness:
    """Watches one storage without keeping its memory.

    A Python weak reference would not do: it makes `torch.utils.swap_tensors` refuse the tensor.
    """

    __slots__ = ("_free", "_handle", "_is_expired", "name", "nbytes")

    def __init__(self, storage: Any) -> None:
        cls = pytorch.loaded().UntypedStorage
        self._free, self._is_expired = cls._free_weak_ref, cls._expired
        self._handle = cls._weak_ref(storage)
        self.nbytes: int = cls.nbytes(storage)
        self.name: str | None = None  # the first variable that it was found under

    @staticmethod
    def available() -> bool:
        needed = ("_weak_ref", "_free_weak_ref", "_expired", "_new_with_weak_ptr")
        return all(hasattr(pytorch.loaded().UntypedStorage, name) for name in needed)

    def address(self) -> int:
        storage = pytorch.loaded().UntypedStorage._new_with_weak_ptr(self._handle)
        return 0 if storage is None else tensors.reader().address(storage)

    def expired(self) -> bool:
        return bool(self._is_expired(self._handle))

    def __del__(self) -> None:
        self._free(self._handle)


def some_tensors(value: object) -> Iterator[Any]:
    """The tensors nearest to hand in a tensor, a model or a container, at a small fixed cost."""
    reader = tensors.reader()
    pending = deque([value])
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        item = pending.popleft()
        if is_a(item, reader.tensor_type):
            yield item
        elif is_a(item, list, tuple, deque, dict):
            pending.extendleft(_both_ends(item))
        elif is_a(item, reader.module_type):
            for attributes in gc.get_referents(item):
                if type(attributes) is dict and "_parameters" in attributes:
                    pending.extendleft((attributes.get("_modules"), attributes["_parameters"]))
        elif is_notebooks(type(item)) and not is_a(item, type, set, frozenset):
            pending.extend(gc.get_referents(item))


def _both_ends(collection: Any) -> list[Any]:
    """The first items, and the last, which is where a cell appends."""
    base = collection_type(collection)
    items = dict.values(collection) if base is dict else collection
    base = type(items) if base is dict else base
    try:
        found = list(islice(base.__iter__(items), _FIRST))
        if base is not tuple and base.__len__(items) > _FIRST:
            found += islice(base.__reversed__(items), _LAST)
        return found
    except RuntimeError:  # another thread has changed it
        return []
