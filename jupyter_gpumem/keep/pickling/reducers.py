"""Reductions for the Python objects that pickle and cloudpickle would refuse, or silently change.

A reduction is the tuple that `__reduce__` returns. It has up to six items: a callable, its
arguments, the state, a list's items, a dict's entries, and a function that sets the state.
A function here returns None where the usual way of pickling is good enough.
"""

import contextlib
import copyreg
import enum
import functools
import io
import linecache
import marshal
import os
import re
import sys
import types
import weakref
from collections.abc import Container
from typing import Any

from ...interpreter.libraries import is_users_class
from ...interpreter.objects import (
    MISSING,
    ancestry,
    class_attribute,
    descends_from,
    is_a,
    module_name,
    own_attributes,
    slots_of,
)
from . import handles, rebuild, values
from .archive import PICKLE_PROTOCOL
from .losses import Unpicklable

Reduction = tuple[Any, ...]

NEW_OBJECT: Any = vars(copyreg)["__newobj__"]  # It calls `cls.__new__`, and not `__init__`.

_CACHED_FUNCTION = type(functools.cache(len))
_FUNCTION_FIELDS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)
_FILES = frozenset(
    map(id, (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom))
)
_SAVING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
_PICKLING_METHODS = (*_SAVING_METHODS, "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_DEFAULT_SAVING = {name: vars(object).get(name, MISSING) for name in _SAVING_METHODS}
_MODULES_OF_BUILT_INS = ("builtins", "collections", "datetime", "decimal", "array", "numpy")


def with_state(reduction: Reduction, state: object, setter: Any) -> Reduction:
    """Add a state to a callable and its arguments. The state may refer to the object itself."""
    return (*reduction, state, None, None, setter)


def _with_all_six_items(reduction: Any) -> Reduction:
    return (*reduction, None, None, None, None)[:6]


def of_python_object(value: Any, live_globals: Container[int]) -> Reduction | None:
    """Reduce a function, a module, a file or another of the interpreter's own objects.

    `live_globals` has the ids of the namespaces that a new process will have too.
    """
    cls = type(value)
    if cls is types.FunctionType:
        return _of_function(value, live_globals)
    if cls is types.CodeType:
        return rebuild.code, (rebuild.BYTECODE, marshal.dumps(value), _source_from_a_cell(value))
    if cls is types.CellType:
        return _of_closure_cell(value)
    if cls is _CACHED_FUNCTION and not values.is_importable(value):
        return rebuild.cached, (value.__wrapped__, value.cache_parameters())
    if cls is functools.cached_property:  # It has a lock before Python 3.12.
        return cls, (value.func,), {"attrname": value.attrname}
    if cls is re.Match:  # A loop over lines often leaves a match in a variable.
        return _of_match(value)
    if cls is weakref.ref:
        return rebuild.weak_reference, (value(),)
    if cls is weakref.ProxyType or cls is weakref.CallableProxyType:
        # Pickle would copy the object through its proxy.
        return rebuild.weak_proxy, (_referent_of_proxy(value),)
    if is_a(value, types.ModuleType):
        name = values.name_of_module(value)
        if name:
            return rebuild.imported, (name,)
    if id(cls) in _FILES:
        return _of_file(value)
    if handles.is_mapped_file(value):
        raise Unpicklable(f"it maps the file {value.filename} into memory")
    return None


def _of_function(function: types.FunctionType, live_globals: Container[int]) -> Reduction | None:
    """Keep the function's real globals and closure. cloudpickle would give it frozen copies."""
    if id(function.__globals__) not in live_globals or values.is_importable(function):
        return None
    arguments = (function.__code__, function.__globals__, function.__closure__)
    fields = {}
    for name in _FUNCTION_FIELDS:
        # From Python 3.14 on, annotations are evaluated as they are read, and may name anything.
        with contextlib.suppress(NameError):
            fields[name] = getattr(function, name)
    return with_state((rebuild.function, arguments), fields, rebuild.set_attributes)


def _source_from_a_cell(code: types.CodeType) -> list[str] | None:
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) != 4:
        return None
    _, time_of_change, lines, _ = entry
    # A cell's entry has no time of change. In IPython 7 it has one, but its file does not exist.
    if time_of_change is None or not os.path.exists(code.co_filename):
        return lines
    return None


def _of_closure_cell(cell: types.CellType) -> Reduction:
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:  # The cell is empty.
        contents = {}
    return with_state((rebuild.cell, ()), contents, rebuild.set_attributes)


def _of_match(match: Any) -> Reduction | None:
    """Find a call of the pattern that gives the same match again."""
    arguments = (match.string, match.start(), match.endpos)
    for method in (match.re.match, match.re.fullmatch):
        again = method(*arguments)
        if again and again.regs == match.regs:
            return method, arguments
    return None


def _referent_of_proxy(proxy: Any) -> Any:
    try:
        return proxy.__sizeof__.__self__
    except ReferenceError:
        return None


def _of_file(file: Any) -> Reduction:
    if not file.closed:  # Some open files would become a StringIO under cloudpickle.
        raise Unpicklable("it is or contains an open file")
    mode = "r" if type(file) is io.TextIOWrapper else "rb"
    return rebuild.closed_file, (getattr(file, "name", None), mode)


def with_enum_members(cls: type[enum.Enum], reduction: Reduction) -> Reduction:
    """Add the members' attributes. cloudpickle keeps only their names and values."""
    make, arguments, state, _, _, setter = reduction
    members = {}
    for name, member in cls.__members__.items():
        members[name] = {key: item for key, item in vars(member).items() if not key.endswith("_")}
    return with_state((make, arguments), (setter, state, members), rebuild.set_enum_state)


def of_instance(value: Any, assigned_attributes: set[str]) -> Any:
    """Reduce an ordinary object. Cells have assigned `assigned_attributes`, on any object."""
    cls = type(value)
    resource = handles.resource_of(value)
    if resource:
        raise Unpicklable(f"it refers to {resource}")
    if is_users_class(cls):
        if pickles_itself(cls):
            return _by_the_users_methods(value)
        reduction = _of_built_in_subclass(value)
        if reduction:
            return reduction
    reduction = _with_the_same_dict(value)
    if reduction:
        return reduction
    if is_a(value, BaseException) and _has_its_own_arguments(cls):
        return NEW_OBJECT, (cls, *value.args), vars(value)
    if "pandas" in sys.modules and _shares_columns(value):
        reduction = with_state((NEW_OBJECT, (cls,)), value.__getstate__(), rebuild.set_pandas_state)
    return _with_added_attributes(value, reduction, assigned_attributes)


def _by_the_users_methods(value: Any) -> Any:
    """Call the user's own pickling, and repair what it does to the live object.

    A `__getstate__` often deletes a key from `self.__dict__` without copying it first.
    """
    attributes = own_attributes(value)
    before = dict(attributes)
    reduction = value.__reduce_ex__(PICKLE_PROTOCOL)
    if type(reduction) is not tuple or _with_all_six_items(reduction)[2] is not attributes:
        return reduction
    state = dict(attributes)
    attributes.update(before)
    for name in state.keys() - before.keys():
        attributes.pop(name, None)
    return (*reduction[:2], state, *reduction[3:])


def _of_built_in_subclass(value: Any) -> Reduction | None:
    """Reduce the user's subclass of a built-in type, so that only the base's code runs.

    Pickle would call the subclass with the base's arguments, fill it through its own overrides
    before it has any attributes, and often drop the attributes.
    """
    cls = type(value)
    base = _built_in_base(cls)
    if base is object or is_a(value, type) or not is_pickled_plainly(cls):
        return None
    make, arguments, state, *_ = _with_all_six_items(value.__reduce_ex__(PICKLE_PROTOCOL))
    if make is cls:
        creation = (rebuild.instance, (cls, base, arguments, True))
    elif make is NEW_OBJECT:
        creation = (rebuild.instance, (cls, base, arguments[1:], False))
    else:
        creation = (make, arguments)
    if not hasattr(base, "__setstate__"):
        state = None
    attributes = None
    if cls.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
    contents = (base, state, values.container_items(value), attributes, slots_of(value))
    return with_state(creation, contents, rebuild.fill_instance)


def _with_the_same_dict(value: Any) -> Reduction | None:
    """Pickle the object's `__dict__` itself, if its class leaves pickling alone.

    Pickle would fill a new `__dict__`, which cuts off any alias of the old one. It would also ask
    the empty object for `__setstate__`, which sends a wrapper's `__getattr__` into a loop.
    """
    cls = type(value)
    if not cls.__dictoffset__ or hasattr(cls, "__setstate__"):
        return None
    for name, default in _DEFAULT_SAVING.items():
        if class_attribute(cls, name) is not default:
            return None
    make, arguments, state, *items = value.__reduce_ex__(PICKLE_PROTOCOL)
    if is_a(state, tuple):  # The object has slots too.
        return None
    attributes = object.__getattribute__(value, "__dict__")
    return make, arguments, attributes, *items, rebuild.set_dict


def _with_added_attributes(value: Any, reduction: Any, assigned: set[str]) -> Any:
    """Keep what the user has added to a library's object, which its own pickling would drop."""
    attributes = own_attributes(value)
    added = {name: attributes[name] for name in sorted(assigned & attributes.keys())}
    if not added:
        return reduction
    if reduction is None:
        reduction = value.__reduce_ex__(PICKLE_PROTOCOL)
    if isinstance(reduction, str):  # The object is pickled by its name.
        return None
    make, arguments, state, items, entries, setter = _with_all_six_items(reduction)
    return make, arguments, (setter, state, added), items, entries, rebuild.add_attributes


def _has_its_own_arguments(cls: type) -> bool:
    """Whether this exception has an `__init__` that pickle would wrongly call with the message."""
    is_default = class_attribute(cls, "__reduce__") is vars(BaseException)["__reduce__"]
    return is_default and type(class_attribute(cls, "__init__")) is types.FunctionType


def _shares_columns(value: Any) -> bool:
    """Whether this is a pandas object with a column that is to be copied at the first write.

    Pickle keeps such a column shared, but drops pandas' record that it must be copied.
    """
    if not hasattr(type(value), "_typ") or not descends_from(value, "pandas", "NDFrame"):
        return False
    for block in getattr(value._mgr, "blocks", ()):
        references = getattr(block, "refs", None)
        if references is not None and references.has_reference():
            return True
    return False


def classes_that_pickle(cls: type) -> list[type]:
    """Return the class and those of its bases, but for `object`, that define a pickling method."""
    classes = []
    for ancestor in ancestry(cls)[:-1]:
        if not own_attributes(ancestor).keys().isdisjoint(_PICKLING_METHODS):
            classes.append(ancestor)
    return classes


def pickles_itself(cls: type) -> bool:
    """Whether the user has written how this class is pickled."""
    return any(is_users_class(ancestor) for ancestor in classes_that_pickle(cls))


def is_pickled_plainly(cls: type) -> bool:
    """Whether no class but a built-in base defines how this class is pickled."""
    return all(_is_built_in(ancestor) for ancestor in classes_that_pickle(cls))


def _built_in_base(cls: type) -> type:
    for ancestor in ancestry(cls):
        if _is_built_in(ancestor):
            return ancestor
    return object


def _is_built_in(cls: type) -> bool:
    return module_name(cls) in _MODULES_OF_BUILT_INS
