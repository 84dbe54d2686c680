"""NumPy arrays that share their memory with other variables. Pickle would copy each.

Only variables are looked at: pandas counts its arrays' views, and must not be given new ones.
"""

import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

from ..interpreter.objects import is_a
from ..pytorch import moved, runtime, tensors
from . import rebuild
from .reducers import Reduction


def views_among(values: Collection[Any]) -> dict[int, Reduction]:
    """By each array's id."""
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    arrays = {id(each): each for each in values if type(each) is array_type and _is_raw(each)}
    roots = {key: _root(each) for key, each in arrays.items()}
    sharers = Counter(map(id, roots.values()))
    storages = _host_storages(values) if arrays else []
    found = {}
    for key, each in arrays.items():
        root, owner, start = roots[key], None, 0
        if not (root.flags.forc and _is_raw(root)):
            continue
        if root is not each and sharers[id(root)] > 1:
            owner, start = root, _address(root)
        for storage in storages:
            if 0 <= _address(root) - storage.data_ptr() <= storage.nbytes() - root.nbytes:
                owner, start = storage, storage.data_ptr()
        if owner is not None:
            layout = _address(each) - start, each.shape, each.strides, each.dtype
            found[key] = rebuild.array, (owner, *layout, each.flags.writeable)
    return found


def _is_raw(array: Any) -> bool:
    """Whether pickle leaves its bytes as they are."""
    return bool(array.size and array.dtype.isnative and not array.dtype.hasobject)


def _root(array: Any) -> Any:
    while type(array.base) is type(array):
        array = array.base
    return array


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _host_storages(values: Collection[Any]) -> list[Any]:
    if not runtime.loaded():
        return []
    reader, found = tensors.reader(), []
    with tensors.undisturbed():
        for value in values:
            if is_a(value, reader.tensor_type) and reader.is_ordinary(value) and value.is_cpu:
                storage = reader.dense_storage(value)
                if storage is not None and storage._cdata not in moved.parked():
                    found.append(storage)
    return found
