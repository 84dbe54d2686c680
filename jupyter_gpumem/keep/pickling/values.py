"""Basic questions about a Python value: what it is, where it can be found, and what it holds."""

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence, Set
from itertools import compress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...interpreter.objects import MISSING, class_attribute, is_a, own_attributes
from ...pytorch import runtime

# Sets of classes hold their ids, because a class can refuse to be hashed.
SCALARS = frozenset(map(id, (int, float, complex, bool, str, bytes, type(None))))
_TEXTS = frozenset(map(id, (str, bytes)))
_PLAIN_CONTAINERS = frozenset(map(id, (dict, list, tuple)))
_PLAIN = SCALARS | _PLAIN_CONTAINERS

_REFILLABLE: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)

_LONG_TEXT = 4096  # A string of this length is written once, however many objects refer to it.
_ITEMS_IN_A_SLICE = 1024
_FEWEST_ITEMS_FOR_BULK = 16
_DEEPEST_PLAIN_DATA = 8
_MOST_CHILDREN_PER_ITEM = 64  # This bounds the work on a container that many records share.


class Place(NamedTuple):
    """Where a module has an object: a global, or an attribute of one of its classes."""

    module: str
    name: str  # This may have dots.

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def value(self) -> Any:
        """Return the object or MISSING, without importing or running any of the module's code."""
        value = sys.modules.get(self.module, MISSING)
        for name in self.name.split("."):
            value = own_attributes(value).get(name, MISSING)
        return value


def has_identity(value: Any) -> bool:
    """Whether two references to this value must still lead to one object after a restore."""
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value) >= _LONG_TEXT
    return id(cls) not in SCALARS


def can_change(value: Any) -> bool:
    """Whether the value is mutable data, so that a copy could not take its place."""
    cls = type(value)
    if is_a(value, type, ModuleType):
        return False
    if cls is FunctionType and is_importable(value):
        return False
    torch = runtime.loaded()
    if torch and is_a(value, torch.Tensor):
        return True
    # An object that is hashed by its value is taken to be immutable.
    hash_method = class_attribute(cls, "__hash__")
    return hash_method is None or hash_method is object.__hash__


def is_importable(definition: Any) -> bool:
    """Whether a new process will find this function or class under its name."""
    if definition.__module__ == "__main__":
        return False
    target = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        target = getattr(target, name, None)
    return target is definition


def is_imported(value: object, origin: tuple[str, ...]) -> bool:
    """Whether the value is the very module, or the very object in a module, that `origin` names."""
    if not origin:
        return False
    if len(origin) == 1:
        return value is sys.modules.get(origin[0], MISSING)
    return value is Place(*origin).value()


def name_of_module(module: object) -> str | None:
    """Return the module's name, or None unless `sys.modules` has it under that name."""
    name = own_attributes(module).get("__name__")
    if type(name) is str and sys.modules.get(name) is module:
        return name
    return None


def imported_modules() -> Iterator[tuple[str, ModuleType]]:
    """Yield each real module in `sys.modules` under its own name, and under no alias."""
    for name, module in list(sys.modules.items()):
        if is_a(module, ModuleType) and name_of_module(module) == name:
            yield name, module


def is_container(value: Any) -> bool:
    return is_a(value, *_REFILLABLE)


def container_items(value: Any) -> list[Any]:
    """Return a container's items, or a dict's pairs, without running a subclass's overrides."""
    base = _container_base(value)
    if base is None:
        return []
    if is_a(value, dict):
        return list(base.items(value))
    return list(base.__iter__(value))


def refill(value: Any, items: list[Any]) -> None:
    """Replace a container's items, without running a subclass's overrides."""
    base = _container_base(value)
    if base is None:
        return
    base.clear(value)
    if is_a(value, dict):
        for key, item in items:
            base.__setitem__(value, key, item)
    elif base is set:
        base.update(value, items)
    else:
        base.extend(value, items)


def _container_base(value: Any) -> Any:
    for base in _REFILLABLE:
        if is_a(value, base):
            return base
    return None


class Slice(NamedTuple):
    """Some neighbouring items of a container."""

    start: int
    items: Sequence[Any]
    is_plain: bool  # If so, they hold only numbers and short text, in dicts, lists and tuples.


def slices(items: Sequence[Any], fences: Set[int]) -> Iterator[Slice]:
    """Cut the items into slices, so that the caller can treat each plain slice in bulk.

    A container whose id is among `fences` is never plain.
    """
    is_worth_trying = len(items) >= _FEWEST_ITEMS_FOR_BULK
    for start in range(0, len(items), _ITEMS_IN_A_SLICE):
        sliced = items[start : start + _ITEMS_IN_A_SLICE]
        yield Slice(start, sliced, is_worth_trying and _are_plain(sliced, fences))


def _are_plain(level: Sequence[Any], fences: Set[int]) -> bool:
    # `map` and `compress` run no Python code for each item, and there may be millions.
    most_children = _MOST_CHILDREN_PER_ITEM * len(level)
    for _ in range(_DEEPEST_PLAIN_DATA):
        classes = list(map(id, map(type, level)))
        if not _PLAIN.issuperset(classes):
            return False
        texts = compress(level, map(_TEXTS.__contains__, classes))
        if max(map(len, texts), default=0) >= _LONG_TEXT:
            return False
        containers = list(compress(level, map(_PLAIN_CONTAINERS.__contains__, classes)))
        if not containers:
            return True
        if not fences.isdisjoint(map(id, containers)):
            return False
        if sum(map(len, containers)) > most_children:
            return False
        level = gc.get_referents(*containers)
    return False
