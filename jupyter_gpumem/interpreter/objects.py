"""Ask about an object through its type alone, so that none of its own code is run.

`isinstance` can run a `__class__` property, and `cls.__name__` a metaclass's `__getattribute__`.
"""

import gc
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

MISSING: Any = object()

_HAVE_GC = 1 << 14  # Py_TPFLAGS_HAVE_GC
_TYPE = vars(type)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Computed attributes of built-in types that only read a field. Others may do anything.
_SAFE_GETTERS = {
    *("__traceback__", "__context__", "__cause__", "args", "_result", "_exception"),
    *("__defaults__", "__kwdefaults__", "cell_contents", "__self__", "__class__"),
}


def is_a(value: object, *classes: type) -> bool:
    return issubclass(type(value), classes)


def class_name(cls: type) -> str:
    return str(_TYPE["__name__"].__get__(cls))


def qualified_name(cls: type) -> str:
    return str(_TYPE["__qualname__"].__get__(cls))


def ancestry(cls: type) -> tuple[type, ...]:
    return tuple(_TYPE["__mro__"].__get__(cls) or ())


def descends_from(value: object, package: str, name: str) -> bool:
    """Whether it is an instance of a library's class, without importing that library."""
    return any(
        class_name(cls) == name and package_of(cls) == package for cls in ancestry(type(value))
    )


def package_of(cls: type) -> str:
    return (module_name(cls) or "").partition(".")[0]


def has_references(cls: type) -> bool:
    """Whether the collector can see into this class's instances."""
    return bool(_TYPE["__flags__"].__get__(cls) & _HAVE_GC)


def module_name(cls: type) -> str | None:
    name = _TYPE["__dict__"].__get__(cls).get("__module__", "builtins")
    return name if type(name) is str else None


def is_importable(cls: type) -> bool:
    """Whether an imported module has this very class under its name, and so keeps it for good."""
    module = module_name(cls)
    if module is None or module == "__main__":
        return False
    found: Any = sys.modules.get(module)
    for name in qualified_name(cls).split("."):
        found = own_attributes(found).get(name)
    return found is cls


def class_attribute(cls: type, name: str) -> Any:
    """What a class or one of its bases defines under this name, or MISSING."""
    for base in ancestry(cls):
        found = _TYPE["__dict__"].__get__(base).get(name, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def is_hashed_by_identity(cls: type) -> bool:
    return cls is type or class_attribute(cls, "__hash__") is object.__hash__


def own_attributes(value: object) -> Any:
    """The object's `__dict__`, or an empty one."""
    if type(value) is types.ModuleType:
        return value.__dict__
    if is_a(value, type):
        return _TYPE["__dict__"].__get__(value)
    for cls in ancestry(type(value)):
        getter = _TYPE["__dict__"].__get__(cls).get("__dict__")
        if is_a(getter, *_FIELDS):
            found = getter.__get__(value)
            return found if type(found) is dict else {}
    return {}


def attributes(value: object) -> Iterator[tuple[str, object]]:
    """Attributes, slots and the fields of built-in types; never a property."""
    for name, attribute in list(own_attributes(value).items()):
        if type(name) is str:
            yield name, attribute
    for cls in ancestry(type(value)):
        for name, descriptor in list(own_attributes(cls).items()):
            if name != "__dict__" and (field := read_field(value, descriptor)) is not MISSING:
                yield name, field


def slots_of(value: object) -> dict[str, Any]:
    """The slots that are set, of the classes that declare `__slots__`."""
    found = {}
    for cls in ancestry(type(value)):
        if "__slots__" not in own_attributes(cls):
            continue
        for name, descriptor in own_attributes(cls).items():
            if type(descriptor) is types.MemberDescriptorType:
                found[name] = read_field(value, descriptor)
    return {name: field for name, field in found.items() if field is not MISSING}


def read_field(value: object, descriptor: Any) -> Any:
    """The value of a slot or a built-in field. MISSING if it is empty, or is neither."""
    is_slot = type(descriptor) is types.MemberDescriptorType
    is_getter = type(descriptor) is types.GetSetDescriptorType
    if not is_slot and not (is_getter and descriptor.__name__ in _SAFE_GETTERS):
        return MISSING
    try:
        return descriptor.__get__(value)
    except (AttributeError, ValueError, TypeError):
        return MISSING


def items_of(value: Any) -> list[Any]:
    """A dict's values, or a sequence's items."""
    return list(dict.values(value)) if is_a(value, dict) else sequence_items(value)


def sequence_items(value: object) -> list[Any]:
    """The items of a list, tuple or deque, past any subclass's overrides. Else none."""
    bases: tuple[Any, ...] = (list, tuple, deque)
    for base in bases:
        # One that C code is still filling has empty places, and iterating over those crashes.
        if is_a(value, base) and len(gc.get_referents(value)) >= base.__len__(value):
            return list(base.__iter__(value))
    return []
