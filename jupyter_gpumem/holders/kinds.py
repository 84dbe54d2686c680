"""Sort objects by their type alone, so that no `__class__`, `__hash__` or `__eq__` is run."""

import enum
import sys
from collections import deque
from typing import Any

from ..probes.tensors import TensorReader

_HAS_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_OF_TYPE = vars(type)
COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)


class Kind(enum.Enum):
    LEAF = enum.auto()
    PLAIN = enum.auto()
    COLLECTION = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    NODE = enum.auto()  # of an autograd graph


class Kinds:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self.array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self.by_type: dict[int, Kind] = {}
        self._alive: dict[int, type] = {}  # so that no id is reused

    def of(self, value: object) -> Kind:
        return self.by_type.get(id(type(value))) or self.learn(type(value))

    def learn(self, cls: type) -> Kind:
        self._alive[id(cls)] = cls
        kind = self.by_type[id(cls)] = self._classify(cls)
        return kind

    def _classify(self, cls: type) -> Kind:
        if issubclass(cls, self._reader.tensor_type):
            return Kind.TENSOR
        if issubclass(cls, self._reader.storage_type):
            return Kind.STORAGE
        if self._reader.is_node_type(cls):
            return Kind.NODE
        if self.array_type and issubclass(cls, self.array_type):
            return Kind.ARRAY
        if issubclass(cls, type):
            return Kind.CLASS
        if issubclass(cls, COLLECTIONS):
            return Kind.COLLECTION
        return Kind.PLAIN if _OF_TYPE["__flags__"].__get__(cls) & _HAS_REFERENCES else Kind.LEAF

    def forget(self) -> None:
        self._alive.clear()


def is_a(value: object, *classes: type) -> bool:
    return issubclass(type(value), classes)


def collection_type(value: object) -> Any:
    """The built-in type whose methods read this collection without the subclass's overrides."""
    return next(base for base in COLLECTIONS if is_a(value, base))


def class_name(cls: type) -> str:
    return str(_OF_TYPE["__name__"].__get__(cls))


def class_attributes(cls: type) -> Any:
    return _OF_TYPE["__dict__"].__get__(cls)


def ancestry(cls: type) -> tuple[type, ...]:
    return tuple(_OF_TYPE["__mro__"].__get__(cls) or ())


def home_of(cls: type) -> str | None:
    """The imported module that keeps this class for good; None for a class of the notebook's."""
    module = class_attributes(cls).get("__module__", "builtins")
    if type(module) is not str or module == "__main__" or module not in sys.modules:
        return None
    return None if "<locals>" in _OF_TYPE["__qualname__"].__get__(cls) else module
