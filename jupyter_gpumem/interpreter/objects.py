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
_TYPE = vars(type)  # These descriptors read a class without going through its metaclass.
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# These computed attributes of built-in types only read a field. Any other may run code.
_SAFE_GETTERS = {
    "__cause__",
    "__class__",
    "__context__",
    "__defaults__",
    "__kwdefaults__",
    "__self__",
    "__traceback__",
    "_exception",
    "_result",
    "args",
    "cell_contents",
}


def is_a(value: object, *classes: type) -> bool:
    return issubclass(type(value), classes)


def class_name(cls: type) -> str:
    return str(_TYPE["__name__"].__get__(cls))


def qualified_name(cls: type) -> str:
    return str(_TYPE["__qualname__"].__get__(cls))


def ancestry(cls: type) -> tuple[type, ...]:
    """Return the class's MRO, which is empty while the class is still being made."""
    return tuple(_TYPE["__mro__"].__get__(cls) or ())


def descends_from(value: object, package: str, name: str) -> bool:
    """Whether a value is an instance of a library's class. The library is not imported."""
    for cls in ancestry(type(value)):
        if class_name(cls) == name and package_of(cls) == package:
            return True
    return False


def package_of(cls: type) -> str:
    module = module_name(cls)
    if module is None:
        return ""
    return module.partition(".")[0]


def has_references(cls: type) -> bool:
    """Whether the collector can see into this class's instances."""
    return bool(_TYPE["__flags__"].__get__(cls) & _HAVE_GC)


def module_name(cls: type) -> str | None:
    name = _TYPE["__dict__"].__get__(cls).get("__module__", "builtins")
    if type(name) is str:
        return name
    return None


def is_importable(cls: type) -> bool:
    """Whether an imported module has this very class under its name, and so keeps it for good."""
    module = module_name(cls)
    if module is None or module == "__main__":
        return False
    member: Any = sys.modules.get(module)
    for name in qualified_name(cls).split("."):
        member = own_attributes(member).get(name)
    return member is cls


def class_attribute(cls: type, name: str) -> Any:
    """Return what a class or one of its bases defines under this name, or MISSING."""
    for base in ancestry(cls):
        attribute = _TYPE["__dict__"].__get__(base).get(name, MISSING)
        if attribute is not MISSING:
            return attribute
    return MISSING


def is_hashed_by_identity(cls: type) -> bool:
    return cls is type or class_attribute(cls, "__hash__") is object.__hash__


def own_attributes(value: object) -> Any:
    """Return the object's `__dict__`, or an empty dict if it has none."""
    if type(value) is types.ModuleType:
        return value.__dict__
    if is_a(value, type):
        return _TYPE["__dict__"].__get__(value)
    for cls in ancestry(type(value)):
        getter = _TYPE["__dict__"].__get__(cls).get("__dict__")
        if is_a(getter, *_FIELDS):
            namespace = getter.__get__(value)
            if type(namespace) is dict:
                return namespace
            return {}
    return {}


def attributes(value: object) -> Iterator[tuple[str, object]]:
    """Yield attributes, slots and the fields of built-in types. No property is run."""
    for name, attribute in list(own_attributes(value).items()):
        if type(name) is str:
            yield name, attribute
    for cls in ancestry(type(value)):
        for name, descriptor in list(own_attributes(cls).items()):
            if name == "__dict__":
                continue
            field = read_field(value, descriptor)
            if field is not MISSING:
                yield name, field


def slots_of(value: object) -> dict[str, Any]:
    """Return the values of the `__slots__` that are set."""
    slots = {}
    for cls in ancestry(type(value)):
        if "__slots__" not in own_attributes(cls):
            continue
        for name, descriptor in own_attributes(cls).items():
            if type(descriptor) is types.MemberDescriptorType:
                slots[name] = read_field(value, descriptor)
    return {name: field for name, field in slots.items() if field is not MISSING}


def read_field(value: object, descriptor: Any) -> Any:
    """Read a slot or a built-in field. An empty one, or any other descriptor, gives MISSING."""
    is_slot = type(descriptor) is types.MemberDescriptorType
    is_getter = type(descriptor) is types.GetSetDescriptorType
    if not is_slot and not (is_getter and descriptor.__name__ in _SAFE_GETTERS):
        return MISSING
    try:
        return descriptor.__get__(value)
    except (AttributeError, ValueError, TypeError):
        return MISSING


def items_of(value: Any) -> list[Any]:
    """Return a dict's values, or a sequence's items."""
    if is_a(value, dict):
        return list(dict.values(value))
    return sequence_items(value)


def sequence_items(value: object) -> list[Any]:
    """Return the items of a list, tuple or deque, ignoring any overrides in a subclass."""
    bases: tuple[Any, ...] = (list, tuple, deque)
    for base in bases:
        # A sequence that C code is still filling has empty places, and iterating over it crashes.
        if is_a(value, base) and len(gc.get_referents(value)) >= base.__len__(value):
            return list(base.__iter__(value))
    return []
