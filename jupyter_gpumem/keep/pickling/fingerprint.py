"""Describe a value so that an equal value in another process gets the same description.

The user's objects are read attribute by attribute, bypassing their own pickling, since that is what
may lose something. A library's object is taken apart as the library does it, and only the tensors
and the user's objects in it count: libraries drop caches and renumber things on purpose. Under an
object whose pickling the user wrote, everything counts.

A fingerprint is made from the set of all references, each described by the two objects at its ends.
So it does not depend on the order of a walk, and cycles and depth are no trouble.

Files store the digests of modules' values. If a digest changes, a restore from an older file takes
those values for changed in the new kernel, and skips them.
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

from ...holders.roots import RootProvider
from ...interpreter.libraries import is_users_class
from ...interpreter.objects import (
    class_attribute,
    class_name,
    is_a,
    module_name,
    own_attributes,
    qualified_name,
    sequence_items,
    slots_of,
)
from ...pytorch import moved, runtime, tensors
from . import arrays, handles, raw_data, reducers, torch_reducers, values
from .pickler import Reducer, Surroundings, ids_of_the_process
from .values import Place, has_identity

# A fingerprint has a checksum for each class, for each `Class.attribute`, and for the whole value.
Fingerprint = dict[str, int]

_WHOLE_VALUE = ""
_MARSHAL_VERSION = 2  # This version writes equal values alike, whatever objects they share.
_BUILT_IN_DATA = frozenset(map(id, (dict, list, tuple, set, frozenset, bytearray, str, bytes)))
# Each function reads an instance of a subclass, without running the subclass's code.
_SCALAR_READERS: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    bytes: zlib.crc32,
    bytearray: zlib.crc32,
    int: int.__index__,
    float: float.__float__,
    complex: vars(complex)["__getnewargs__"],
}


class Summary(NamedTuple):
    """A value's class, and its whole fingerprint as one string."""

    class_name: str
    digest: str


class _Mode(enum.IntEnum):
    TRUSTED = 0  # The object is inside a library's object, and is not compared.
    COMPARED = 1
    STRICT = 2  # The object is under one whose pickling the user wrote.


# A walk makes these for every reference, and plain tuples are the fastest to make.
_Reference = tuple[Any, _Mode, str, int]  # It has an object, its mode, a label and a source's hash.
_Seen = dict[tuple[int, _Mode], tuple[int, Any]]  # Beside its hash, each object keeps its id taken.


class _Shape(NamedTuple):
    """One object, taken apart by one level."""

    kind: object  # This is anything that `marshal` takes.
    items: Sequence[Any] = ()
    is_ordered: bool = True
    attributes: dict[str, Any] = {}  # noqa: RUF012
    pickled_as: Sequence[Any] = ()  # This is a library's reduction of the object.


class Fingerprinter:
    """`checksum` reads a storage or a buffer. An object at one of `places` counts as its name."""

    def __init__(
        self,
        roots: RootProvider,
        checksum: Callable[[Any], int],
        places: Iterable[Place] = (),
        sticky_error: str | None = None,
    ) -> None:
        self._ids = ids_of_the_process(roots)
        self._owned = {id(place.value()): place for place in places}
        self._fences = self._ids.keys() | self._owned.keys()
        surroundings = Surroundings(self._ids, self._owned, sticky_error=sticky_error)
        self._reducer = Reducer(io.BytesIO(), surroundings)
        self._read_checksum = checksum
        self._checksums: dict[int, int] = {}
        self._storages: dict[int, Any] = {}  # The storages stay alive, so no key is used again.
        self._storages_met: set[int] = set()
        self._torch = runtime.loaded()

    def fingerprint(self, value: Any) -> Fingerprint:
        return self._walk(value, _Mode.COMPARED, {})

    def summary(self, value: Any) -> Summary:
        return self._summarize(value, {})

    def summary_and_contents(self, value: Any) -> tuple[Summary, set[int]]:
        """Also return the keys of the value's storages and the ids of the mutable objects in it."""
        seen: _Seen = {}
        summary = self._summarize(value, seen)
        mutable = {id(member) for _, member in seen.values() if values.can_change(member)}
        mutable.discard(id(value))
        return summary, mutable | self._storages_met

    def _summarize(self, value: Any, seen: _Seen) -> Summary:
        self._storages_met = set()
        fingerprint = self._walk(value, _Mode.STRICT, seen)
        storages_on_gpus = 0
        for key in self._storages_met:
            storage = self._storages[key]
            if storage.is_cuda or moved.entry_of(storage):
                storages_on_gpus += 1
        digest = _hash((sorted(fingerprint.items()), storages_on_gpus))
        return Summary(_full_name(type(value)), f"{digest:08x}")

    def _walk(self, root: Any, mode: _Mode, seen: _Seen) -> Fingerprint:
        hashes: defaultdict[str, set[int]] = defaultdict(set)
        pending: list[_Reference] = [(root, mode, "", 0)]
        while pending:
            value, mode, label, source_hash = pending.pop()
            if has_identity(value):
                mode = self._mode_of(value, mode)
                key = (id(value), mode)
                if key not in seen:
                    seen[key] = (self._expand(value, mode, pending), value)
                own_hash = seen[key][0]
            else:
                own_hash = _hash(value)
            if mode is not _Mode.TRUSTED:
                if not label:
                    label = _short_name(type(value))
                hashes[_WHOLE_VALUE].add(hash((source_hash, own_hash)))
                hashes[label].add(own_hash)
        return {label: _hash(sorted(hashes[label])) for label in hashes}

    def _mode_of(self, value: Any, inherited: _Mode) -> _Mode:
        cls = type(value)
        if cls is dict or cls is list or cls is tuple:
            return inherited
        if is_users_class(cls) and not is_a(value, type):
            if reducers.pickles_itself(cls):
                return _Mode.STRICT
            return max(inherited, _Mode.COMPARED)
        if self._torch and is_a(value, self._torch.Tensor, self._torch.UntypedStorage):
            return max(inherited, _Mode.COMPARED)
        return inherited

    def _expand(self, value: Any, mode: _Mode, pending: list[_Reference]) -> int:
        """Add the object's references to `pending`, and return the hash of the object itself."""
        try:
            shape = self._shape(value, mode)
        except MemoryError:
            raise
        except Exception:  # Only the object's class can be compared.
            shape = _Shape(_full_name(type(value)))
        own_hash, objects = self._hash_of_shape(shape)
        for position, item in objects:
            pending.append((item, mode, "", hash((own_hash, position))))
        for name, attribute in shape.attributes.items():
            label = f"{class_name(type(value))}.{name}"
            pending.append((attribute, mode, label, _hash((own_hash, name))))
        if shape.pickled_as:
            inner_mode = _Mode.TRUSTED
            if mode is _Mode.STRICT and not is_a(value, type, FunctionType):
                inner_mode = _Mode.STRICT
            pending.append((shape.pickled_as, inner_mode, "", own_hash))
        return own_hash

    def _hash_of_shape(self, shape: _Shape) -> tuple[int, list[tuple[int, Any]]]:
        """Hash the shape's scalars. Also return its other items, each with its position."""
        names = sorted(shape.attributes)
        attributes = [shape.attributes[name] for name in names]
        own_hash = _hash((shape.kind, names, _only_scalars(attributes)))
        if not shape.is_ordered:
            item_hashes = sorted(map(_hash, _only_scalars(shape.items)))
            objects = [(0, item) for item in shape.items if has_identity(item)]
            return _hash((own_hash, item_hashes)), objects
        objects = []
        for start, items, is_plain in values.slices(shape.items, self._fences):
            if is_plain:
                own_hash = _hash((own_hash, list(items)))
                continue
            own_hash = _hash((own_hash, _only_scalars(items)))
            for position, item in enumerate(items, start):
                if has_identity(item):
                    objects.append((position, item))
        return own_hash, objects

    def _shape(self, value: Any, mode: _Mode) -> _Shape:
        cls = type(value)
        if id(value) in self._owned:
            return _Shape(str(self._owned[id(value)]))
        if id(value) in self._ids:
            return _Shape(self._ids[id(value)])
        if id(cls) in _BUILT_IN_DATA:
            return _shape_of_built_in(value)
        if is_a(value, ModuleType):
            return _Shape(str(own_attributes(value).get("__name__")))
        if is_a(value, type, FunctionType):
            return _Shape(_full_name(value), pickled_as=self._reduction(value))
        if is_users_class(cls):
            return self._shape_of_users_object(value, mode)
        shape = self._shape_of_raw_data(value, mode)
        if shape is None:
            shape = _Shape(_full_name(cls), pickled_as=self._reduction(value))
        return shape

    def _shape_of_users_object(self, value: Any, mode: _Mode) -> _Shape:
        cls = type(value)
        shape = self._shape_of_raw_data(value, mode)
        if shape is None:
            shape = _shape_of_built_in(value)
        attributes = _data_attributes(value)
        if reducers.pickles_itself(cls):
            for name, attribute in attributes.items():
                # A `__getstate__` may rightly put None in place of a file or a lock.
                if handles.is_handle(attribute) and not self._reduction(attribute):
                    attributes[name] = None
        elif not reducers.is_pickled_plainly(cls):
            # A library's base class pickles the values, but may drop what the user has added.
            public = [name for name in attributes if not name.startswith("_")]
            attributes = {name: _full_name(type(attributes[name])) for name in public}
            shape = shape._replace(pickled_as=self._reduction(value))
        return shape._replace(kind=(_full_name(cls), shape.kind), attributes=attributes)

    def _shape_of_raw_data(self, value: Any, mode: _Mode) -> _Shape | None:
        if arrays.is_array(value):
            return self._shape_of_array(arrays.as_plain_array(value), mode)
        if type(value) is pickle.PickleBuffer:
            if mode is _Mode.TRUSTED:
                return _Shape(0)
            return _Shape(self._read_checksum(value))
        if self._torch and is_a(value, self._torch.UntypedStorage):
            return _Shape(self._checksum_of_storage(value))
        if self._torch and is_a(value, self._torch.Tensor):
            return self._shape_of_tensor(value)
        return None

    def _shape_of_tensor(self, tensor: Any) -> _Shape | None:
        with tensors.undisturbed():
            if not torch_reducers.is_dense(tensor) or self._torch.nn.parameter.is_lazy(tensor):
                return None
            _, arguments, *rest = torch_reducers.of_dense_tensor(tensor)
        cls, storage, dtype, layout, flags = arguments
        kind = (_full_name(cls), self._checksum_of_storage(storage), str(dtype), layout, flags)
        state_if_any = rest[:1]
        return _Shape(kind, state_if_any)

    def _shape_of_array(self, array: Any, mode: _Mode) -> _Shape:
        layout = (str(array.dtype), array.shape)
        if array.dtype.hasobject:
            return _Shape(layout, array.ravel().tolist())
        if mode is _Mode.TRUSTED:
            return _Shape(layout)
        if array.dtype.names:  # The padding between a record's fields has no defined value.
            return _Shape(layout, [array[name] for name in array.dtype.names])
        return _Shape((layout, self._read_checksum(arrays.Buffer(array))))

    def _reduction(self, value: Any) -> Sequence[Any]:
        """Return the items of the object's reduction, or nothing if it cannot be pickled."""
        try:
            reduction = self._reducer.reduction(value)
            if isinstance(reduction, str):
                return [reduction]
            items = []
            for item in reduction:
                if isinstance(item, Iterator):
                    items.append(list(item))
                else:
                    items.append(item)
            return items
        except MemoryError:
            raise
        except Exception:
            return ()

    def _checksum_of_storage(self, storage: Any) -> int:
        key = raw_data.key_of(storage)
        if key not in self._checksums:
            self._checksums[key] = self._read_checksum(storage)
            self._storages[key] = storage
        self._storages_met.add(key)
        return self._checksums[key]


def difference(original: Fingerprint, copy: Fingerprint) -> str:
    """Complete the sentence "It would come back …" with the most specific difference."""
    attributes = []
    classes = []
    for label in reversed(original):  # A label that the walk met later lies deeper in the value.
        if label == _WHOLE_VALUE or original[label] == copy.get(label):
            continue
        if "." in label:
            attributes.append(label)
        else:
            classes.append(label)
    for attribute in attributes:
        if attribute not in copy:
            return f"without `{attribute}`"
    if attributes:
        return f"with another value of `{attributes[0]}`"
    if classes:
        return f"with a changed `{classes[0]}` in it"
    return "with its items in other places"


def _shape_of_built_in(value: Any) -> _Shape:
    """Read what the object's built-in base holds, without running a subclass's overrides."""
    if is_a(value, dict):
        return _Shape("dict", [*dict.keys(value), *dict.values(value)])
    if is_a(value, list):
        return _Shape("list", sequence_items(value))
    if is_a(value, tuple):
        return _Shape("tuple", sequence_items(value))
    if is_a(value, deque):
        return _Shape(("deque", vars(deque)["maxlen"].__get__(value)), sequence_items(value))
    for base in (set, frozenset):
        if is_a(value, base):
            return _Shape(base.__name__, list(base.__iter__(value)), is_ordered=False)
    if is_a(value, BaseException):
        return _Shape("exception", vars(BaseException)["args"].__get__(value))
    for scalar, read in _SCALAR_READERS.items():
        if is_a(value, scalar):
            return _Shape(read(value))
    return _Shape(None)


def _data_attributes(value: Any) -> dict[str, Any]:
    """Return slots and attributes, but none that hides a method or a cached property."""
    attributes = slots_of(value)
    for name, attribute in list(own_attributes(value).items()):
        if type(name) is not str or name == "__orig_class__":
            continue
        hidden = class_attribute(type(value), name)
        if not is_a(hidden, FunctionType, functools.cached_property):
            attributes[name] = attribute
    return attributes


def _only_scalars(items: Sequence[Any]) -> list[Any]:
    """Put an ellipsis in place of each item that is not a scalar."""
    return [... if has_identity(item) else item for item in items]


def _hash(plain: Any) -> int:
    return zlib.crc32(marshal.dumps(plain, _MARSHAL_VERSION))


def _short_name(cls: type) -> str:
    """Return the name that the class will have in the other process too."""
    if is_users_class(cls):  # A class from a cell loses its qualified name.
        return class_name(cls)
    # A library may change a class's `__name__`, as `torch.fx` does.
    return qualified_name(cls).rpartition(".")[2]


def _full_name(definition: Any) -> str:
    """Return the module and the name of a class or a function."""
    if is_a(definition, type):
        return f"{module_name(definition)}.{_short_name(definition)}"
    return f"{definition.__module__}.{definition.__name__}"
