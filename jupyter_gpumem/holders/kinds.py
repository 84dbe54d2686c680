"""Sort objects by their type alone, so that no `__class__`, `__hash__` or `__eq__` is run."""

import enum
import sys
from typing import Any

from ..probes import autograd
from ..probes.objects import COLLECTIONS, can_refer
from ..probes.tensors import TensorReader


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
        self.learnt: dict[int, type] = {}  # so that no id is reused

    def of(self, value: object) -> Kind:
        return self.by_type.get(id(type(value))) or self.learn(type(value))

    def learn(self, cls: type) -> Kind:
        self.learnt[id(cls)] = cls
        kind = self.by_type[id(cls)] = self._classify(cls)
        return kind

    def _classify(self, cls: type) -> Kind:
        if issubclass(cls, self._reader.tensor_type):
            return Kind.TENSOR
        if issubclass(cls, self._reader.storage_type):
            return Kind.STORAGE
        if autograd.reader().is_node_type(cls):
            return Kind.NODE
        if self.array_type and issubclass(cls, self.array_type):
            return Kind.ARRAY
        if issubclass(cls, type):
            return Kind.CLASS
        if issubclass(cls, COLLECTIONS):
            return Kind.COLLECTION
        return Kind.PLAIN if can_refer(cls) else Kind.LEAF

    def among(self, values: list[Any], type_ids: list[int]) -> dict[int, Kind]:
        """The kind of each type that is present, given the id of each value's type."""
        present = set(type_ids)
        for unknown in present - self.by_type.keys():
            self.learn(type(values[type_ids.index(unknown)]))
        return {each: self.by_type[each] for each in present}

    def held_by_array(self, value: Any) -> list[Any]:
        """The collector cannot see into NumPy's arrays of objects."""
        array = self.array_type
        dtype = array.dtype.__get__(value)
        if not dtype.hasobject:
            return []
        if (base := array.base.__get__(value)) is not None:
            return [base]
        return [array.tolist(value)] if dtype.names else list(array.flat.__get__(value))
