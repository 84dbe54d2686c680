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
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..holders.roots import RootProvider
from ..interpreter.libraries import is_users_class
from ..interpreter.objects import (
    class_attribute,
    class_name,
    is_a,
    module_name,
    own_attributes,
    qualified_name,
    sequence_items,
    slots_of,
)
from ..pytorch import moved, runtime, tensors
from . import arrays, data, handles, plain_trees, subclasses, torch_reducers
from .module_places import Place, can_change
from .pickler import Reducer, Surroundings, ids_of_the_process
from .reducers import has_identity

Fingerprint = dict[
    str, int
]  # a checksum for each class and each `Class.attribute`, and one for all

_THE_REST = ""
_NO_IDENTITY = 2  # This version of `marshal` writes equal values alike.
_BASES_OF_SCALARS: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    bytes: zlib.crc32,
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


_Seen = dict[tuple[int, _Mode], tuple[int, Any]]  # Each value is there to keep its id in use.


class _Shape(NamedTuple):
    """One object, without what it refers to."""

    kind: object  # It is anything that `marshal` takes.
    items: Sequence[Any] = ()
    is_ordered: bool = True
    attributes: dict[str, Any] = {}  # noqa: RUF012
    pickled_as: Sequence[Any] = ()  # by a library


class Fingerprinter:
    """`checksum` reads a storage or a buffer. The objects at `places` go by those names."""

    def __init__(
        self,
        roots: RootProvider,
        checksum: Callable[[Any], int],
        places: Iterable[Place] = (),
        sticky_error: str | None = None,
    ) -> None:
        owned = {id(place.value()): place for place in places}
        self._known = Surroundings(ids_of_the_process(roots), owned, sticky_error=sticky_error)
        self._fences = self._known.ids.keys() | owned.keys()
        self._reducer = Reducer(io.BytesIO(), self._known)
        self._read_checksum = checksum
        self._checksums: dict[int, tuple[int, Any]] = {}
        self._storages_met: set[int] = set()
        self._torch = runtime.loaded()

    def fingerprint(self, value: Any) -> Fingerprint:
        return self._walk(value, _Mode.COMPARED, {})

    def summary(self, value: Any) -> tuple[Summary, set[int]]:
        """Also returns the keys of the storages in it, and the ids of its parts that can change."""
        seen: _Seen = {}
        self._storages_met = set()
        found = self._walk(value, _Mode.STRICT, seen)
        insides = {id(part) for _, part in seen.values() if can_change(part)} - {id(value)}
        storages = [self._checksums[key][1] for key in self._storages_met]
        on_gpus = sum(storage.is_cuda or bool(moved.entry_of(storage)) for storage in storages)
        digest = f"{_hash((sorted(found.items()), on_gpus)):08x}"
        return Summary(_full_name(type(value)), digest), insides | self._storages_met

    def _walk(self, root: Any, mode: _Mode, seen: _Seen) -> Fingerprint:
        references: defaultdict[str, set[int]] = defaultdict(set)
        pending: list[tuple[Any, _Mode, str, int]] = [(root, mode, _THE_REST, 0)]
        while pending:
            value, mode, label, source = pending.pop()
            if has_identity(value):
                mode = self._mode_of(value, mode)
                if (id(value), mode) not in seen:
                    seen[id(value), mode] = self._expand(value, mode, pending), value
                own = seen[id(value), mode][0]
            else:
                own = _hash(value)
            if mode:
                references[_THE_REST].add(hash((source, own)))
                references[label or _name(type(value))].add(own)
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
        try:
            shape = self._shape(value, mode)
        except MemoryError:
            raise
        except Exception:  # Only its class can be compared.
            shape = _Shape(_full_name(type(value)))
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
        if any(
            cls is plain for plain in (dict, list, tuple, set, frozenset, bytearray, str, bytes)
        ):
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
        elif not subclasses.is_pickled_plainly(cls):
            # The library sees to the values. It may know nothing of the attributes that were added.
            public = [name for name in attributes if not name.startswith("_")]
            attributes = {name: _full_name(type(attributes[name])) for name in public}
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
            if not torch_reducers.is_dense(tensor) or self._torch.nn.parameter.is_lazy(tensor):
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
        if array.dtype.names:  # The padding between its fields has no defined value.
            return _Shape(layout, [array[name] for name in array.dtype.names])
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
        self._storages_met.add(key)
        if key not in self._checksums:
            self._checksums[key] = self._read_checksum(source), source
        return self._checksums[key][0]


def difference(original: Fingerprint, copy: Fingerprint) -> str:
    """An attribute says more than a class, and one that is met later lies deeper."""
    labels = [label for label in reversed(original) if original[label] != copy.get(label)]
    attributes = [label for label in labels if "." in label]
    for attribute in attributes:
        if attribute not in copy:
            return f"without `{attribute}`"
    if attributes:
        return f"with another value of `{attributes[0]}`"
    if any(labels):
        return f"with a changed `{next(filter(None, labels))}` in it"
    return "with its items in other places"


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
    return [(place, item) for place, item in places if has_identity(item)]


def _scalars(items: Sequence[Any]) -> list[Any]:
    """An ellipsis stands for each of the other items."""
    return [... if has_identity(item) else item for item in items]


def _hash(plain: Any) -> int:
    return zlib.crc32(marshal.dumps(plain, _NO_IDENTITY))


def _name(cls: type) -> str:
    """A library may rename a class, as `torch.fx` does, and a cell's class loses its long name."""
    if is_users_class(cls):
        return class_name(cls)
    return qualified_name(cls).rpartition(".")[2]


def _full_name(code: Any) -> str:
    """Of a class or a function."""
    if is_a(code, type):
        return f"{module_name(code)}.{_name(code)}"
    return f"{code.__module__}.{code.__name__}"
