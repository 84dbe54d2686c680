"""Describe a value so that an equal one in another process gets the same description.

The user's objects are read attribute by attribute, past their own pickling, since that is what may
lose something. A library's object is taken apart as the library does it, and only the tensors and
the user's objects in it count: libraries drop caches and renumber things on purpose. Under an
object whose pickling the user wrote, everything counts.

A fingerprint is made from the set of all references, each described by the two objects at its ends.
So it does not depend on the order of a walk, and cycles and depth are no trouble.
"""

import enum
import functools
import io
import marshal
import pickle
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..interpreter.libraries import is_users_class
from ..interpreter.objects import (
    class_attribute,
    class_name,
    is_a,
    module_name,
    own_attributes,
    sequence_items,
    slots_of,
)
from ..pytorch import runtime, tensors
from . import arrays, data, handles, plain_trees, subclasses, torch_reducers
from .pickler import Reducer, Surroundings
from .reducers import SCALARS

Fingerprint = dict[str, int]  # a checksum for each `Class.attribute`, and one for all the rest

_THE_REST = ""
_NO_IDENTITY = 2  # This version of `marshal` writes equal values alike.
_BASES_OF_SCALARS: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    bytearray: zlib.crc32,
    int: int.__index__,
    float: float.__float__,
    complex: vars(complex)["__getnewargs__"],
}


class Summary(NamedTuple):
    """A whole fingerprint in one string, with the value's class."""

    kind: str
    digest: str


class _Mode(enum.IntEnum):
    TRUSTED = 0  # It is inside a library's object.
    COMPARED = 1
    STRICT = 2  # It is under an object whose pickling the user wrote.


class _Shape(NamedTuple):
    """One object, without what it refers to."""

    kind: object  # It is anything that `marshal` takes.
    items: Sequence[Any] = ()
    is_ordered: bool = True
    attributes: dict[str, Any] = {}  # noqa: RUF012
    pickled_as: Sequence[Any] = ()  # by a library


class Fingerprinter:
    """`checksum` reads the data of a storage or a buffer."""

    def __init__(self, surroundings: Surroundings, checksum: Callable[[Any], int]) -> None:
        self._known = surroundings
        self._fences = surroundings.ids.keys() | surroundings.owned.keys()
        self._reducer = Reducer(io.BytesIO(), surroundings)
        self._read_checksum = checksum
        self._checksums: dict[int, tuple[int, Any]] = {}
        self._torch = runtime.loaded()

    def summary(self, value: Any) -> Summary:
        found = self._walk(value, _Mode.STRICT)
        return Summary(_full_name(type(value)), f"{_hash(sorted(found.items())):08x}")

    def fingerprint(self, value: Any) -> Fingerprint:
        return self._walk(value, _Mode.COMPARED)

    def _walk(self, root: Any, mode: _Mode) -> Fingerprint:
        references: defaultdict[str, set[int]] = defaultdict(set)
        seen: dict[tuple[int, _Mode], tuple[int, Any]] = {}  # The value keeps its id in use.
        pending: list[tuple[Any, _Mode, str, int]] = [(root, mode, _THE_REST, 0)]
        while pending:
            value, mode, label, source = pending.pop()
            if id(type(value)) in SCALARS:
                own = _hash(value)
            else:
                mode = self._mode_of(value, mode)
                if (id(value), mode) not in seen:
                    seen[id(value), mode] = self._expand(value, mode, pending), value
                own = seen[id(value), mode][0]
            if mode:
                references[_THE_REST].add(hash((source, own)))
                if label:
                    references[label].add(own)
        return {label: _hash(sorted(found)) for label, found in references.items()}

    def _mode_of(self, value: Any, above: _Mode) -> _Mode:
        cls = type(value)
        if cls is dict or cls is list or cls is tuple:
            return above
        if is_users_class(cls) and not is_a(value, type):
            return _Mode.STRICT if subclasses.pickles_itself(cls) else max(above, _Mode.COMPARED)
        if self._torch and is_a(value, self._torch.Tensor, self._torch.UntypedStorage):
            return max(above, _Mode.COMPARED)
        return above

    def _expand(self, value: Any, mode: _Mode, pending: list[Any]) -> int:
        """Adds what the value refers to, and returns the checksum of the value by itself."""
        shape = self._shape(value, mode)
        own, objects = self._hash_of_shape(shape)
        for place, item in objects:
            pending.append((item, mode, _THE_REST, hash((own, place))))
        for name, attribute in shape.attributes.items():
            label = f"{class_name(type(value))}.{name}"
            pending.append((attribute, mode, label, _hash((own, name))))
        if shape.pickled_as:
            is_strict = mode is _Mode.STRICT and not is_a(value, type, FunctionType)
            inside = _Mode.STRICT if is_strict else _Mode.TRUSTED
            pending.append((shape.pickled_as, inside, _THE_REST, own))
        return own

    def _hash_of_shape(self, shape: _Shape) -> tuple[int, list[tuple[int, Any]]]:
        """Also returns the items that it does not cover, with their places."""
        names = sorted(shape.attributes)
        own = _hash((shape.kind, names, _scalars([shape.attributes[name] for name in names])))
        if not shape.is_ordered:
            own = _hash((own, sorted(map(_hash, _scalars(shape.items)))))
            return own, [(0, item) for _, item in _objects_among(shape.items, 0)]
        objects = []
        for start, items, are_plain in plain_trees.slices(shape.items, self._fences):
            if are_plain:
                own = _hash((own, list(items)))
            else:
                own = _hash((own, _scalars(items)))
                objects += _objects_among(items, start)
        return own, objects

    def _shape(self, value: Any, mode: _Mode) -> _Shape:
        cls = type(value)
        if id(value) in self._known.owned:
            return _Shape(str(self._known.owned[id(value)]))
        if id(value) in self._known.ids:
            return _Shape(self._known.ids[id(value)])
        if any(cls is plain for plain in (dict, list, tuple, set, frozenset, bytearray)):
            return _contents(value)
        if is_a(value, ModuleType):
            return _Shape(str(own_attributes(value).get("__name__")))
        if is_a(value, type, FunctionType):
            return _Shape(_full_name(value), pickled_as=self._reduction(value))
        if is_users_class(cls):
            return self._shape_of_users_object(value, mode)
        return self._shape_of_data(value, mode) or self._shape_by_its_library(value)

    def _shape_of_users_object(self, value: Any, mode: _Mode) -> _Shape:
        cls = type(value)
        shape = self._shape_of_data(value, mode) or _contents(value)
        attributes = _attributes(value)
        if subclasses.pickles_itself(cls):
            attributes = {name: self._unless_a_handle(found) for name, found in attributes.items()}
        elif not subclasses.is_pickled_plainly(cls):  # Its private attributes are the library's.
            attributes = {name: found for name, found in attributes.items() if name[:1] != "_"}
            shape = shape._replace(pickled_as=self._reduction(value))
        return shape._replace(kind=(_full_name(cls), shape.kind), attributes=attributes)

    def _shape_of_data(self, value: Any, mode: _Mode) -> _Shape | None:
        if arrays.is_array(value):
            return self._shape_of_array(arrays.as_plain_array(value), mode)
        if type(value) is pickle.PickleBuffer:
            return _Shape(self._checksum(value) if mode else 0)
        if not self._torch:
            return None
        if is_a(value, self._torch.UntypedStorage):
            return _Shape(self._checksum(value))
        return self._shape_of_tensor(value) if is_a(value, self._torch.Tensor) else None

    def _shape_of_tensor(self, tensor: Any) -> _Shape | None:
        with tensors.undisturbed():
            if not torch_reducers.is_dense(tensor):
                return None
            _, (cls, storage, dtype, layout, flags), *state = torch_reducers.dense_reduction(tensor)
        kind = _full_name(cls), self._checksum(storage), str(dtype), layout, flags
        return _Shape(kind, state[:1])

    def _shape_of_array(self, array: Any, mode: _Mode) -> _Shape:
        layout = str(array.dtype), array.shape
        if array.dtype.hasobject:
            return _Shape(layout, array.ravel().tolist())
        if not mode:
            return _Shape(layout)
        return _Shape((layout, self._checksum(arrays.Buffer(array))))

    def _shape_by_its_library(self, value: Any) -> _Shape:
        return _Shape(_full_name(type(value)), pickled_as=self._reduction(value))

    def _reduction(self, value: Any) -> Sequence[Any]:
        try:
            found = self._reducer.reduction(value)
            if isinstance(found, str):
                return [found]
            return [list(part) if isinstance(part, Iterator) else part for part in found]
        except MemoryError:
            raise
        except Exception:  # Only its class can be compared.
            return ()

    def _unless_a_handle(self, value: Any) -> Any:
        """A `__getstate__` may rightly put None in place of a file or a lock."""
        if handles.is_one_handle(value) and not self._reduction(value):
            return None
        return value

    def _checksum(self, source: Any) -> int:
        if data.is_buffer(source):
            return self._read_checksum(source)
        key = data.key_of(source)
        if key not in self._checksums:
            self._checksums[key] = self._read_checksum(source), source
        return self._checksums[key][0]


def difference(original: Fingerprint, copy: Fingerprint) -> str:
    """What became of an attribute that differs. Later ones lie deeper, and so say more."""
    for label in reversed(original):
        if label and label not in copy:
            return f"without `{label}`"
    for label in reversed(original):
        if label and original[label] != copy[label]:
            return f"with another value of `{label}`"
    return "with other values"


def _contents(value: Any) -> _Shape:
    """What its built-in base holds, past any overrides."""
    if is_a(value, dict):
        return _Shape("dict", [*dict.keys(value), *dict.values(value)])
    if is_a(value, list, tuple):
        return _Shape("list" if is_a(value, list) else "tuple", sequence_items(value))
    if is_a(value, deque):
        return _Shape(("deque", vars(deque)["maxlen"].__get__(value)), sequence_items(value))
    for base in (set, frozenset):
        if is_a(value, base):
            return _Shape(base.__name__, list(base.__iter__(value)), is_ordered=False)
    if is_a(value, BaseException):
        return _Shape("exception", vars(BaseException)["args"].__get__(value))
    for scalar, as_scalar in _BASES_OF_SCALARS.items():
        if is_a(value, scalar):
            return _Shape(as_scalar(value))
    return _Shape(None)


def _attributes(value: Any) -> dict[str, Any]:
    """Not those that stand in for something of the class's, as a cached property's value does."""
    attributes = slots_of(value)
    for name, attribute in list(own_attributes(value).items()):
        if type(name) is not str or name == "__orig_class__":
            continue
        hidden = class_attribute(type(value), name)
        if not is_a(hidden, FunctionType, functools.cached_property):
            attributes[name] = attribute
    return attributes


def _objects_among(items: Sequence[Any], start: int) -> list[tuple[int, Any]]:
    places = enumerate(items, start)
    return [(place, item) for place, item in places if id(type(item)) not in SCALARS]


def _scalars(items: Sequence[Any]) -> list[Any]:
    """An ellipsis stands for each of the other items."""
    return [item if id(type(item)) in SCALARS else ... for item in items]


def _hash(plain: Any) -> int:
    return zlib.crc32(marshal.dumps(plain, _NO_IDENTITY))


def _full_name(code: Any) -> str:
    """Of a class or a function."""
    if is_a(code, type):
        return f"{module_name(code)}.{class_name(code)}"
    return f"{code.__module__}.{code.__name__}"
