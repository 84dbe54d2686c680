"""An object's members as a path names them: its attributes, items, layers and gradient."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..interpreter.objects import attributes, class_attribute, is_a, own_attributes, sequence_items
from ..pytorch import tensors
from .expressions import inherits, literal

MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
LONGEST_KEY_SHOWN = 40
_CONTAINERS = (list, dict, set, deque)


class Slot(NamedTuple):
    """Where a member is kept. It does not refer to the member itself."""

    container: Any  # a dict or a sequence; or the owner, if that is a class or there is a field
    key: Any
    is_attribute: bool = False
    field: Any = None  # the descriptor of a slot or a gradient

    @property
    def can_be_emptied(self) -> bool:
        """By built-in means, which cannot fail half way."""
        if self.field is not None:
            return self.key == "grad" or "__slots__" in own_attributes(self.field.__objclass__)
        return is_a(self.container, dict, list, deque, type)

    def empty(self) -> None:
        """Only a dict's entry goes. Code may read an attribute, and later items keep their
        numbers, so those stay, as None or as an empty container."""
        if self.field is not None:
            self.field.__set__(self.container, None)
        elif is_a(self.container, type):
            blank = _blank_for(own_attributes(self.container)[self.key])
            type.__setattr__(self.container, self.key, blank)
        elif not is_a(self.container, dict):
            base: Any = list if is_a(self.container, list) else deque
            base.__setitem__(self.container, self.key, None)
        elif self.is_attribute:
            self.container[self.key] = _blank_for(self.container[self.key])
        elif not inherits(self.container, "__delitem__"):  # as transformers' outputs refuse it
            dict.__setitem__(self.container, self.key, None)
        elif self.key in self.container:
            del self.container[self.key]


def _blank_for(value: object) -> object:
    return type(value)() if any(type(value) is each for each in _CONTAINERS) else None


class Member(NamedTuple):
    """One step down from an object."""

    slot: Slot
    value: Any
    registry: str | None = None  # of a module's layer, parameter or buffer

    @property
    def is_item(self) -> bool:
        """Whether `[*]` stands for it."""
        return not self.slot.is_attribute or self.registry == "_modules"

    def has_key(self, key: object) -> bool:
        """Whether `[key]` gives it. The key is a literal."""
        if self.slot.is_attribute:
            return self.registry is not None and self.slot.key == str(key)
        return literal(self.slot.key) == repr(key)

    @property
    def word(self) -> str:
        key = self.slot.key
        if self.slot.is_attribute:
            return f"[{key}]" if self.registry and key.isdigit() else f".{key}"
        written = literal(key)
        return f"[{written}]" if written and len(written) <= LONGEST_KEY_SHOWN else "[…]"


def members(owner: Any) -> Iterator[Member]:
    """None of the owner's code is run. Use it inside `undisturbed()`."""
    reader = tensors.reader()
    if is_a(owner, dict):
        for key, value in list(dict.items(owner)):
            yield Member(Slot(owner, key), value)
    for position, value in enumerate(sequence_items(owner)):
        yield Member(Slot(owner, position), value)
    if is_a(owner, reader.tensor_type) and (gradient := reader.grad(owner)) is not None:
        yield Member(Slot(owner, "grad", True, reader.tensor_type.grad), gradient)
    own, is_module = own_attributes(owner), is_a(owner, reader.module_type)
    for name, value in attributes(owner):
        if is_module and name in MODULE_REGISTRIES and is_a(own.get(name), dict):
            for key, registered in list(own[name].items()):
                yield Member(Slot(value, key, True), registered, name)
        elif name in own:
            yield Member(Slot(owner if is_a(owner, type) else own, name, True), value)
        elif not name.startswith("__"):
            yield Member(Slot(owner, name, True, class_attribute(type(owner), name)), value)
