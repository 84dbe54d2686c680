"""NumPy arrays that pickle would copy, expand or cut off from the memory that they share."""

import bisect
import ctypes
import pickle
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from ..interpreter.libraries import is_users_class
from ..interpreter.objects import is_a, items_of, own_attributes
from ..pytorch import runtime, tensors
from ..pytorch.transfers import PIECE
from . import plain_trees, rebuild
from .reducers import SCALARS, Reduction

LARGE = 64 * 1024  # From this many bytes on, data is a member of the file and no part of a pickle.


class Buffer:
    """An array's bytes. They are written in pieces, after the pickles that refer to them."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.nbytes: int = min(array.nbytes, _extent(array)[1])

    def pieces(self) -> Iterator[memoryview]:
        if not _is_dense(self.array):
            yield from _in_row_order(self.array)
            return
        start, size = _extent(self.array)
        memory = memoryview((ctypes.c_ubyte * size).from_address(start)).cast("B")
        for offset in range(0, size, PIECE):
            yield memory[offset : offset + PIECE]


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and is_a(value, sys.modules["numpy"].ndarray)


def as_plain_array(array: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(array, ndarray)


def reduction(array: Any) -> Reduction | None:
    """None where NumPy's own way is as good."""
    plain = as_plain_array(array)
    if type(array) is not type(plain) or plain.dtype.hasobject:
        if _repeats_memory(plain):
            raise pickle.PicklingError("it is a view that would grow to many times its size")
        return None
    if not array.nbytes or (array.nbytes < LARGE and array.dtype.isnative):
        return None
    if _is_dense(array):
        return _view(array, Buffer(array), _extent(array)[0])
    layout = 0, array.shape, None, array.dtype, array.flags.writeable
    return rebuild.array, (Buffer(array), *layout)


def shared_views(values: Iterable[Any]) -> dict[int, Reduction]:
    """By its id, each array that shares its memory with another array or with a tensor."""
    if "numpy" not in sys.modules:
        return {}
    arrays, storages = _held_by_the_user(values)
    roots = [_root(array) for array in arrays]
    sharers = Counter(map(id, roots))
    storages.sort(key=lambda storage: storage.data_ptr())
    starts = [storage.data_ptr() for storage in storages]
    views = {}
    for array, root in zip(arrays, roots, strict=True):
        if not root.flags.forc or root.dtype.hasobject or _is_on_disk(root):
            continue
        start = _address(root)
        place = bisect.bisect(starts, start) - 1
        if place >= 0 and start + root.nbytes <= starts[place] + storages[place].nbytes():
            views[id(array)] = _view(array, storages[place], starts[place])
        elif root is not array and sharers[id(root)] > 1:
            views[id(array)] = _view(array, root, start)
    return views


def _held_by_the_user(values: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Arrays and CPU storages. Libraries' objects are not entered: pandas counts its arrays'
    views, and must not be given new ones."""
    ndarray, torch = sys.modules["numpy"].ndarray, runtime.loaded()
    arrays, storages = [], []
    seen = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        cls = type(value)
        if id(cls) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if is_a(value, list, tuple, dict, deque):
            for _, items, are_plain in plain_trees.slices(items_of(value), frozenset()):
                if not are_plain:
                    pending += items
        elif cls is ndarray:
            if value.size and not value.dtype.hasobject:
                arrays.append(value)
        elif torch and is_a(value, torch.Tensor):
            storages += _cpu_storages(value)
        elif cls is SimpleNamespace or is_users_class(cls):
            pending.append(own_attributes(value))
    return arrays, storages


def _cpu_storages(tensor: Any) -> list[Any]:
    reader = tensors.reader()
    with tensors.undisturbed():
        if not reader.is_ordinary(tensor) or not tensor.is_cpu:
            return []
        storage = reader.dense_storage(tensor)
    return [] if storage is None else [storage]


def _view(array: Any, owner: Any, start: int) -> Reduction:
    layout = _address(array) - start, array.shape, array.strides, array.dtype
    return rebuild.array, (owner, *layout, array.flags.writeable)


def _root(array: Any) -> Any:
    """The array that has its memory. `as_strided` puts an object of its own in between."""
    while True:
        base = own_attributes(array.base).get("base", array.base)
        if type(base) is not type(array):
            return array
        array = base


def _is_on_disk(root: Any) -> bool:
    """Two small views of a mapped file are no reason to copy all of it."""
    return is_a(root.base, sys.modules["numpy"].memmap)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _extent(array: Any) -> tuple[int, int]:
    """The address of its lowest byte, and the distance from there to past its highest."""
    start, size = _address(array), array.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        reach = (length - 1) * stride
        start += min(reach, 0)
        size += abs(reach)
    return start, size


def _repeats_memory(array: Any) -> bool:
    """As a broadcast or a sliding window does."""
    return bool(array.nbytes >= LARGE and _extent(array)[1] < array.nbytes)


def _is_dense(array: Any) -> bool:
    """Whether its stretch of memory, as it lies, is the shortest way to write it."""
    return bool(array.nbytes and array.flags.forc) or _repeats_memory(array)


def _in_row_order(array: Any) -> Iterator[memoryview]:
    if array.nbytes <= PIECE or array.ndim == 0:
        yield memoryview(array.tobytes())
    elif len(array) == 1:
        yield from _in_row_order(array[0, ...])
    else:
        middle = len(array) // 2
        yield from _in_row_order(array[:middle])
        yield from _in_row_order(array[middle:])
