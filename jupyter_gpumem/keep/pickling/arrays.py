"""Reductions for NumPy arrays that pickle would copy, expand, or cut off from shared memory."""

import bisect
import ctypes
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...interpreter.libraries import is_users_class
from ...interpreter.objects import is_a, items_of, own_attributes
from ...pytorch import runtime, tensors
from ...pytorch.transfers import PIECE
from ...units import KIB
from . import rebuild, values
from .losses import Unpicklable
from .reducers import Reduction

LARGE = 64 * KIB  # Data of this size gets its own member of the file, outside any pickle.


class Buffer:
    """An array's bytes. They are written in pieces, after the pickles that refer to them."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.nbytes: int = min(array.nbytes, _extent(array).size)

    def pieces(self) -> Iterator[memoryview]:
        if not _is_written_as_it_lies(self.array):
            yield from _in_row_order(self.array)
            return
        start, size = _extent(self.array)
        memory = memoryview((ctypes.c_ubyte * size).from_address(start)).cast("B")
        yield from in_pieces(memory)


class _Extent(NamedTuple):
    """The memory from an array's lowest byte to its highest."""

    start: int
    size: int


def in_pieces(memory: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(memory), PIECE):
        yield memory[start : start + PIECE]


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and is_a(value, sys.modules["numpy"].ndarray)


def as_plain_array(array: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(array, ndarray)


def reduction(array: Any) -> Reduction | None:
    """Return a reduction, or None if NumPy's own pickling is good enough."""
    plain = as_plain_array(array)
    if type(array) is not type(plain) or plain.dtype.hasobject:
        if _repeats_memory(plain):
            raise Unpicklable("it is a view that would grow to many times its size")
        return None
    if not array.nbytes:
        return None
    if array.nbytes < LARGE and array.dtype.isnative:
        return None
    if _is_written_as_it_lies(array):
        return _as_a_view(array, Buffer(array), _extent(array).start)
    return rebuild.array, (Buffer(array), 0, array.shape, None, array.dtype, array.flags.writeable)


def shared_views(variables: Iterable[Any]) -> dict[int, Reduction]:
    """Reduce each array that shares memory with another array or a tensor. The keys are ids."""
    if "numpy" not in sys.modules:
        return {}
    arrays, storages = _arrays_and_cpu_storages(variables)
    bases = [_base_array(array) for array in arrays]
    views_of_base = Counter(map(id, bases))
    storages.sort(key=lambda storage: storage.data_ptr())
    storage_starts = [storage.data_ptr() for storage in storages]
    views = {}
    for array, base in zip(arrays, bases, strict=True):
        if not _can_be_shared(base):
            continue
        start = _address(base)
        below = bisect.bisect(storage_starts, start) - 1
        if below >= 0 and start + base.nbytes <= storage_starts[below] + storages[below].nbytes():
            views[id(array)] = _as_a_view(array, storages[below], storage_starts[below])
        elif base is not array and views_of_base[id(base)] > 1:
            views[id(array)] = _as_a_view(array, base, start)
    return views


def _arrays_and_cpu_storages(variables: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Search containers and the user's objects.

    Libraries' objects are not entered: pandas counts its arrays' views, and must not get new ones.
    """
    ndarray = sys.modules["numpy"].ndarray
    torch = runtime.loaded()
    arrays = []
    storages = []
    seen = set()
    pending = list(variables)
    while pending:
        value = pending.pop()
        cls = type(value)
        if id(cls) in values.SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if is_a(value, list, tuple, dict, deque):
            for sliced in values.slices(items_of(value), fences=frozenset()):
                if not sliced.is_plain:
                    pending += sliced.items
        elif cls is ndarray:
            if value.size and not value.dtype.hasobject:
                arrays.append(value)
        elif torch and is_a(value, torch.Tensor):
            storage = _cpu_storage(value)
            if storage is not None:
                storages.append(storage)
        elif cls is SimpleNamespace or is_users_class(cls):
            pending.append(own_attributes(value))
    return arrays, storages


def _cpu_storage(tensor: Any) -> Any:
    reader = tensors.reader()
    with tensors.undisturbed():
        if reader.is_ordinary(tensor) and tensor.is_cpu:
            return reader.dense_storage(tensor)
    return None


def _as_a_view(array: Any, owner: Any, address_of_owner: int) -> Reduction:
    offset = _address(array) - address_of_owner
    arguments = (owner, offset, array.shape, array.strides, array.dtype, array.flags.writeable)
    return rebuild.array, arguments


def _base_array(array: Any) -> Any:
    """Return the array that owns this array's memory."""
    while True:
        # `as_strided` puts an object of its own between a view and its base.
        base = own_attributes(array.base).get("base", array.base)
        if type(base) is not type(array):
            return array
        array = base


def _can_be_shared(base: Any) -> bool:
    if not base.flags.forc or base.dtype.hasobject:
        return False
    # Two small views of a mapped file are no reason to copy all of it.
    return not is_a(base.base, sys.modules["numpy"].memmap)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _extent(array: Any) -> _Extent:
    start = _address(array)
    size = array.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        reach = (length - 1) * stride
        start += min(reach, 0)
        size += abs(reach)
    return _Extent(start, size)


def _repeats_memory(array: Any) -> bool:
    """Whether a large array shows the same bytes many times, as a broadcast or a window does."""
    return bool(array.nbytes >= LARGE and _extent(array).size < array.nbytes)


def _is_written_as_it_lies(array: Any) -> bool:
    """Whether the array's extent is no larger than a copy of its elements would be."""
    is_contiguous = bool(array.nbytes and array.flags.forc)
    return is_contiguous or _repeats_memory(array)


def _in_row_order(array: Any) -> Iterator[memoryview]:
    """Yield the elements in C order, and copy no more than a piece at a time."""
    if array.nbytes <= PIECE or array.ndim == 0:
        yield memoryview(array.tobytes())
    elif len(array) == 1:
        yield from _in_row_order(array[0, ...])
    else:
        middle = len(array) // 2
        yield from _in_row_order(array[:middle])
        yield from _in_row_order(array[middle:])
