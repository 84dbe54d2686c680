"""The user's subclasses of built-in types.

Pickle would call such a class with its base's arguments, fill it through its own overrides before
it has any attributes, and often drop the attributes. Here only the base's code runs.
"""

import contextlib
from typing import Any

from ..interpreter.libraries import is_users_class
from ..interpreter.objects import ancestry, is_a, module_name, own_attributes, slots_of
from . import archive, contents, rebuild
from .reducers import NEW, Reduction, padded, with_state

_PICKLING_METHODS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__"),
)
_MODULES_OF_BASES = ("builtins", "collections", "datetime", "decimal", "array", "numpy")


def classes_that_pickle(cls: type) -> list[type]:
    """Those of its classes that have a say in how it is pickled."""
    found = []
    for ancestor in ancestry(cls)[:-1]:
        if any(method in own_attributes(ancestor) for method in _PICKLING_METHODS):
            found.append(ancestor)
    return found


def pickles_itself(cls: type) -> bool:
    """Whether the user has written how it is pickled."""
    return any(map(is_users_class, classes_that_pickle(cls)))


def is_pickled_plainly(cls: type) -> bool:
    """Whether at most a built-in base has a say."""
    return all(map(_is_built_in, classes_that_pickle(cls)))


def reduction(value: Any) -> Reduction | None:
    cls = type(value)
    base = next(filter(_is_built_in, ancestry(cls)))
    if base is object or is_a(value, type) or not is_pickled_plainly(cls):
        return None
    make, arguments, state, *_ = padded(value.__reduce_ex__(archive.PROTOCOL))
    if make is cls:
        make, arguments = rebuild.instance, (cls, base, arguments, True)
    elif make is NEW:
        make, arguments = rebuild.instance, (cls, base, arguments[1:], False)
    if not hasattr(base, "__setstate__"):
        state = None
    attributes = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else None
    kept = base, state, contents.items(value), attributes, slots_of(value)
    return with_state((make, arguments), kept, rebuild.fill_instance)


def reduction_by_the_user(value: Any) -> Any:
    """A `__getstate__` that forgets to copy `__dict__` would damage the object that stays."""
    attributes = own_attributes(value)
    before = dict(attributes)
    found = value.__reduce_ex__(archive.PROTOCOL)
    if type(found) is not tuple or padded(found)[2] is not attributes:
        return found
    state = dict(attributes)
    attributes.update(before)
    for name in state.keys() - before.keys():
        with contextlib.suppress(KeyError):
            del attributes[name]
    return (*found[:2], state, *found[3:])


def _is_built_in(cls: type) -> bool:
    return module_name(cls) in _MODULES_OF_BASES
