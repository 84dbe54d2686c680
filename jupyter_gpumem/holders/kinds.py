"""Sort objects by their type alone, so that no `__class__`, `__hash__` or `__eq__` is run."""

import enum
import sys
from typing import Any

from ..interpreter.objects import has_references, is_importable, module_name
from ..pytorch import autograd, tensors
from .index import HeapIndex


class Kind(enum.IntEnum):
    """How a walk treats an object."""

    LEAF = enum.auto()  # refers to nothing, like a number or a string
    CONTAINER = enum.auto()  # the collector shows all that it refers to
    CLASS = enum.auto()
    ARRAY = enum.auto()  # NumPy's
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    AUTOGRAD_NODE = enum.auto()


class Kinds:
    """Classifies each type once."""

    def __init__(self, index: HeapIndex) -> None:
        self._index = index
        self._array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._by_id: dict[int, Kind] = {}
        # Faster, and for libraries' classes only: a reference from here would upset the counts.
        self.by_class: dict[type, Kind] = {}

    def of(self, value: object) -> Kind:
        return self._by_id.get(id(type(value))) or self.of_class(type(value))

    def of_class(self, cls: type) -> Kind:
        if id(cls) not in self._by_id:
            self._index.objects[id(cls)] = cls
            self._by_id[id(cls)] = self._classify(cls)
            if type(cls) is type and (module_name(cls) == "builtins" or is_importable(cls)):
                self.by_class[cls] = self._by_id[id(cls)]
        return self._by_id[id(cls)]

    def _classify(self, cls: type) -> Kind:
        if issubclass(cls, tensors.reader().tensor_type):
            return Kind.TENSOR
        if issubclass(cls, tensors.reader().storage_type):
            return Kind.STORAGE
        if autograd.reader().is_node_type(cls):
            return Kind.AUTOGRAD_NODE
        if self._array_type and issubclass(cls, self._array_type):
            return Kind.ARRAY
        if issubclass(cls, type):
            return Kind.CLASS
        return Kind.CONTAINER if has_references(cls) else Kind.LEAF

    def is_numeric_array(self, value: Any) -> bool:
        return type(value) is self._array_type and not value.dtype.hasobject

    def held_by_array(self, value: Any) -> list[Any]:
        """The collector cannot see into NumPy's arrays of objects."""
        array = self._array_type
        dtype = array.dtype.__get__(value)
        if not dtype.hasobject:
            return []
        if (base := array.base.__get__(value)) is not None:
            return [base]
        if dtype.names:
            return [array.tolist(value)]
        return list(array.flat.__get__(value))
