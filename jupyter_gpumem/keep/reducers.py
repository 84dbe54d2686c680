"""How to pickle what `pickle` and cloudpickle would refuse, or would change in silence."""

import contextlib
import copyreg
import enum
import functools
import io
import linecache
import marshal
import os
import pickle
import re
import sys
import types
import weakref
from typing import Any

from ..interpreter.objects import MISSING, class_attribute, descends_from, is_a, own_attributes
from . import archive, handles, rebuild

Reduction = tuple[Any, ...]

LONG = 4096  # A string of this length is worth sharing.
PICKLED_BY_NAME = (type, types.FunctionType)
# These are ids, since a class can refuse to be hashed.
SCALARS = frozenset(map(id, (int, float, complex, bool, str, bytes, type(None))))

_CACHED_FUNCTION = type(functools.cache(len))
_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_DEFAULT_PICKLING = {
    name: vars(object).get(name, MISSING)
    for name in ("__reduce_ex__", "__reduce__", "__getstate__")
}
NEW: Any = vars(copyreg)["__newobj__"]


def has_identity(value: Any) -> bool:
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value) >= LONG
    return id(cls) not in SCALARS


def of_python_object(value: Any, live_globals: dict[int, Any]) -> Reduction | None:
    """`live_globals` has the namespaces that a new process will have too, by their ids."""
    cls = type(value)
    if cls is types.FunctionType:
        return _function(value) if id(value.__globals__) in live_globals else None
    if cls is types.CodeType:
        return rebuild.code, (rebuild.BYTECODE, marshal.dumps(value), _source_of_cell(value))
    if cls is types.CellType:
        return _cell(value)
    if cls is _CACHED_FUNCTION and not is_importable(value):
        return rebuild.cached, (value.__wrapped__, value.cache_parameters())
    if cls is functools.cached_property:  # it has a lock before Python 3.12
        return cls, (value.func,), {"attrname": value.attrname}
    if cls is re.Match:
        return _match(value)
    if cls is weakref.ref:
        return rebuild.weak_reference, (value(),)
    if cls is weakref.ProxyType or cls is weakref.CallableProxyType:
        return rebuild.weak_proxy, (_behind(value),)
    if is_a(value, types.ModuleType) and (name := name_of_module(value)):
        return rebuild.imported, (name,)
    if any(cls is each for each in _FILES):
        if not value.closed:  # cloudpickle would make some a StringIO
            raise pickle.PicklingError("it is an open file, or has one")
        mode = "r" if cls is io.TextIOWrapper else "rb"
        return rebuild.closed_file, (getattr(value, "name", None), mode)
    if handles.is_mapped_file(value):
        raise pickle.PicklingError(f"it maps the file {value.filename}")
    return None


def of_instance(value: Any, assigned_attributes: set[str]) -> Reduction | None:
    """`assigned_attributes` has the names that the cells have set on any object."""
    cls = type(value)
    if found := _with_its_dict(value):
        return found
    if is_a(value, BaseException) and _has_its_own_arguments(cls):
        return NEW, (cls, *value.args), vars(value)
    if "pandas" in sys.modules and _shares_columns(value):
        found = with_state((NEW, (cls,)), value.__getstate__(), rebuild.set_pandas_state)
    attributes = own_attributes(value)
    added = {name: attributes[name] for name in sorted(assigned_attributes & attributes.keys())}
    if not added:
        return found
    # A library's own way of pickling knows nothing of what the user has added to its object.
    found = found or value.__reduce_ex__(archive.PROTOCOL)
    if isinstance(found, str):
        return None
    make, arguments, state, items, entries, setter = padded(found)
    return make, arguments, (setter, state, added), items, entries, rebuild.add_attributes


def padded(reduction: Any) -> Reduction:
    """With all six of its places."""
    return (*reduction, None, None, None, None)[:6]


def _match(found: Any) -> Reduction | None:
    """A loop over lines leaves one behind."""
    arguments = found.string, found.start(), found.endpos
    for method in (found.re.match, found.re.fullmatch):
        again = method(*arguments)
        if again and again.regs == found.regs:
            return method, arguments
    return None


def _behind(proxy: Any) -> Any:
    """Pickle would copy the object through its proxy. None if it has gone."""
    try:
        return proxy.__sizeof__.__self__
    except ReferenceError:
        return None


def _source_of_cell(code: types.CodeType) -> list[str] | None:
    """A cell's entry has no time of change, except in IPython 7. There it has no file."""
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) == 4 and (entry[1] is None or not os.path.exists(code.co_filename)):
        return entry[2]
    return None


def _has_its_own_arguments(cls: type) -> bool:
    """Pickle would call this exception's `__init__` with the message, whatever that takes."""
    is_default = class_attribute(cls, "__reduce__") is vars(BaseException)["__reduce__"]
    return is_default and type(class_attribute(cls, "__init__")) is types.FunctionType


def _shares_columns(value: Any) -> bool:
    """pandas copies such a column at the first write, but pickle drops its record of them."""
    if not hasattr(type(value), "_typ") or not descends_from(value, "pandas", "NDFrame"):
        return False
    records = [getattr(block, "refs", None) for block in getattr(value._mgr, "blocks", ())]
    return any(each.has_reference() for each in records if each is not None)


def _with_its_dict(value: Any) -> Reduction | None:
    """Pickle fills a new `__dict__`, so an alias of the old one would be cut off. And it first asks
    the empty object for `__setstate__`, which sends a wrapper's `__getattr__` into a loop."""
    cls = type(value)
    if not cls.__dictoffset__ or hasattr(cls, "__setstate__"):
        return None
    if any(class_attribute(cls, name) is not own for name, own in _DEFAULT_PICKLING.items()):
        return None
    make, arguments, state, *items = value.__reduce_ex__(archive.PROTOCOL)
    if is_a(state, tuple):  # it has slots too
        return None
    attributes = object.__getattribute__(value, "__dict__")
    return make, arguments, attributes, *items, rebuild.set_dict


def with_members(cls: type[enum.Enum], reduction: Reduction) -> Reduction:
    """cloudpickle gives an enum's members only their names and values."""
    *made, state, _, _, setter = reduction
    own = {
        name: {key: each for key, each in vars(member).items() if not key.endswith("_")}
        for name, member in cls.__members__.items()
    }
    return with_state(tuple(made), (setter, state, own), rebuild.set_enum_state)


def name_of_module(module: object) -> str | None:
    """None unless it is among the imported modules."""
    name = own_attributes(module).get("__name__")
    return name if type(name) is str and sys.modules.get(name) is module else None


def with_state(reduction: Reduction, state: object, setter: Any) -> Reduction:
    """The state is pickled after the object itself, so it may refer to that."""
    return (*reduction, state, None, None, setter)


def is_importable(value: Any) -> bool:
    """Whether a new process will find this function or class under its name."""
    found = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _function(function: types.FunctionType) -> Reduction | None:
    """cloudpickle would give it a frozen copy of its globals, and cells of its own."""
    if is_importable(function):
        return None
    made = rebuild.function, (function.__code__, function.__globals__, function.__closure__)
    fields = {}
    for name in _FUNCTION_FIELDS:
        # From Python 3.14 on, annotations are evaluated as they are read, and may name anything.
        with contextlib.suppress(NameError):
            fields[name] = getattr(function, name)
    return with_state(made, fields, rebuild.set_attributes)


def _cell(cell: types.CellType) -> Reduction:
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:
        contents = {}
    return with_state((rebuild.cell, ()), contents, rebuild.set_attributes)
