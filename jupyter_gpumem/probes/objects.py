"""Ask about an object through its type alone, so that none of its own code is run."""

import sys
from collections import deque
from typing import Any

COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_HAS_REFERENCES = 1 << 14  # Py_TPFLAGS_HAVE_GC
_OF_TYPE = vars(type)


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


def is_notebooks(cls: type) -> bool:
    module = class_attributes(cls).get("__module__")
    return type(module) is str and module == "__main__"


def can_refer(cls: type) -> bool:
    """Whether the collector can see into this class's instances."""
    return bool(_OF_TYPE["__flags__"].__get__(cls) & _HAS_REFERENCES)
