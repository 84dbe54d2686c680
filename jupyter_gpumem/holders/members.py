"""One step of a path: an attribute, an item, a layer or a gradient.

A `Member` knows how it is written in a path, the code that reaches it, and how to remove it.
Nothing here runs the user's code. A member has code only if Python's own lookup rules show that the
code would give that very object. Call these functions inside `tensors.undisturbed()`.
"""

import dis
import keyword
import types
import unicodedata
from collections import deque
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ..interpreter.objects import (
    MISSING,
    ancestry,
    attributes,
    class_attribute,
    is_a,
    own_attributes,
    read_field,
    sequence_items,
)
from ..pytorch import runtime, tensors

MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
UNWRITABLE_KEY = "[…]"

_LONGEST_KEY_SHOWN = 40
_LONGEST_CODE = 1000
_MOST_NESTED_PROPERTIES = 4
_LONGEST_SIMPLE_GETTER = 128  # This is in bytes of bytecode.
_BUILT_IN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)

Namespace = dict[str, Any]  # Code is written to run among these globals.


class Slot(NamedTuple):
    """The place where a member is stored. A slot does not refer to the member itself."""

    container: Any  # This is a dict or a sequence. For a class or a field, it is the owner itself.
    key: Any
    is_attribute: bool = False
    field: Any = None  # This is the descriptor of a gradient, or of an entry in `__slots__`.

    @property
    def can_be_emptied(self) -> bool:
        """Whether built-in operations can empty the slot. Those cannot fail half way."""
        if self.field is not None:
            return self.key == "grad" or "__slots__" in own_attributes(self.field.__objclass__)
        return is_a(self.container, dict, list, deque, type)

    def empty(self) -> None:
        """Delete a dict's entry, or replace any other member with None or an empty container.

        An attribute stays defined because code may read it. A list's item keeps its place so that
        the later items keep their numbers.
        """
        if self.field is not None:
            self.field.__set__(self.container, None)
        elif is_a(self.container, type):
            blank = _blank_for(own_attributes(self.container)[self.key])
            type.__setattr__(self.container, self.key, blank)
        elif is_a(self.container, list):
            list.__setitem__(self.container, self.key, None)
        elif is_a(self.container, deque):
            deque.__setitem__(self.container, self.key, None)
        elif self.is_attribute:
            self.container[self.key] = _blank_for(self.container[self.key])
        elif not _has_built_in(self.container, "__delitem__"):
            # The outputs of transformers' models raise an error on `del`.
            dict.__setitem__(self.container, self.key, None)
        elif self.key in self.container:
            del self.container[self.key]


def _blank_for(value: object) -> object:
    for container_type in (list, dict, set, deque):
        if type(value) is container_type:
            return container_type()
    return None


class Member(NamedTuple):
    """One step down from `owner` to `value`."""

    owner: Any
    slot: Slot
    value: Any
    registry: str | None = None  # A module keeps this layer, parameter or buffer in that dict.
    # The path names this property, which may belong to an object above `owner`.
    property_name: str | None = None

    @property
    def word(self) -> str:
        """The step as a path shows it, such as `.weight` or `['best']`."""
        key = self.slot.key
        if self.property_name:
            return f".{self.property_name}"
        if self.registry and key.isdigit():
            return f"[{key}]"
        if self.slot.is_attribute:
            return f".{key}"
        written = _literal(key)
        if written is None or len(written) > _LONGEST_KEY_SHOWN:
            return UNWRITABLE_KEY
        return f"[{written}]"

    @property
    def is_item(self) -> bool:
        """Whether `[*]` stands for this member."""
        return not self.slot.is_attribute or self.registry == "_modules"

    @property
    def is_private(self) -> bool:
        """Whether the step is an attribute whose name starts with an underscore."""
        if self.property_name or not self.slot.is_attribute:
            return False
        return bool(self.slot.key.startswith("_"))

    def has_key(self, literal_key: object) -> bool:
        """Whether `[literal_key]` gives this member."""
        if self.slot.is_attribute:
            return self.registry is not None and self.slot.key == str(literal_key)
        return _literal(self.slot.key) == repr(literal_key)

    def code(self, owner_code: str | None, namespace: Namespace) -> str | None:
        """Return an expression for the value, or None if no expression is certain to give it."""
        if owner_code is None or len(owner_code) > _LONGEST_CODE:
            return None
        key = self.slot.key
        if self.property_name:
            return f"{owner_code}.{self.property_name}"
        if self.registry:
            return self._code_in_registry(owner_code, self.registry)
        if not self.slot.is_attribute:
            return _item_code(owner_code, self.owner, key, self.value)
        if _read_attribute(self.owner, key) is not self.value:
            return None
        if is_plain_name(key):
            return f"{owner_code}.{key}"
        if "getattr" in namespace:
            return None
        return f"getattr({owner_code}, {key!r})"

    def _code_in_registry(self, module_code: str, registry: str) -> str | None:
        """Prefer `net.head` or `net[0]` to `net._modules[...]`, if that gives the same layer."""
        name = self.slot.key
        if _read_attribute(self.owner, registry) is not self.slot.container:
            return None
        code = _item_code(f"{module_code}.{registry}", self.slot.container, name, self.value)
        if code is None:
            return None
        if is_plain_name(name) and _looks_in_registries(self.owner, name):
            return f"{module_code}.{name}"
        if registry == "_modules" and _is_layer_at_its_number(self.owner, name):
            return f"{module_code}[{name}]"
        return code

    def removal(self, owner_code: str | None, namespace: Namespace) -> str | None:
        """Return a statement that takes the value out of a dict, a Python module or a class."""
        code = self.code(owner_code, namespace)
        if code is None or self.registry or self.property_name:
            return None
        if not self.slot.is_attribute:
            if is_a(self.owner, dict) and _has_built_in(self.owner, "__delitem__"):
                return f"del {code}"
            return None

        # An attribute stays defined, because code may read it.
        name = self.slot.key
        if not is_a(self.owner, types.ModuleType, type):
            return None
        if not _has_built_in(self.owner, "__setattr__"):
            return None
        if _is_data_descriptor(class_attribute(type(self.owner), name)):
            return None
        if is_plain_name(name):
            return f"{code} = None"
        if "setattr" in namespace:
            return None
        return f"setattr({owner_code}, {name!r}, None)"


def members(owner: Any, among: Container[int] | None = None) -> Iterator[Member]:
    """Yield the members that can be typed in a path. `among` limits them to those nodes."""
    yield from _items(owner, among)
    for member in _attributes(owner):
        if among is None or id(member.value) in among:
            yield member


def _items(owner: Any, among: Container[int] | None) -> Iterator[Member]:
    """A container can have millions of items, so a `Member` is made only for those wanted."""
    entries: Any = enumerate(sequence_items(owner))
    if is_a(owner, dict):
        entries = list(dict.items(owner))
    for key, value in entries:
        if among is None or id(value) in among:
            yield Member(owner, Slot(owner, key), value)


def _attributes(owner: Any) -> Iterator[Member]:
    gradient = _gradient(owner)
    if gradient:
        yield gradient
    own = own_attributes(owner)
    is_module = is_a(owner, tensors.reader().module_type)
    for name, value in attributes(owner):
        if is_module and name in MODULE_REGISTRIES and is_a(own.get(name), dict):
            yield from registered_members(owner, name)
        elif name in own or not name.startswith("__"):
            yield attribute_member(owner, name, value)


def _gradient(owner: Any) -> Member | None:
    reader = tensors.reader()
    if not is_a(owner, reader.tensor_type):
        return None
    gradient = reader.grad(owner)
    if gradient is None:
        return None
    return Member(owner, Slot(owner, "grad", True, reader.tensor_type.grad), gradient)


def registered_members(module: Any, registry_name: str) -> Iterator[Member]:
    """Yield the layers, the parameters or the buffers of an `nn.Module`."""
    registry = own_attributes(module).get(registry_name)
    if not is_a(registry, dict):
        return
    for name, value in list(dict.items(registry)):
        if type(name) is str:
            yield Member(module, Slot(registry, name, True), value, registry_name)


def attribute_member(owner: Any, name: str, value: object) -> Member:
    own = own_attributes(owner)
    if name not in own:
        slot = Slot(owner, name, True, class_attribute(type(owner), name))
    elif is_a(owner, type):
        slot = Slot(owner, name, True)
    else:
        slot = Slot(own, name, True)
    return Member(owner, slot, value)


def member_holding(owner: Any, child: object) -> Member | None:
    """Find the step from an object to one that it refers to, even a step like `.__closure__`."""
    gradient = _gradient(owner)
    if gradient and gradient.value is child:
        return gradient
    for item in _items(owner, {id(child)}):
        return item
    for name, value in attributes(owner):
        if value is child or (type(value) is staticmethod and value.__func__ is child):
            return attribute_member(owner, name, child)
    return None


def public_properties(owner: object) -> Iterator[Member]:
    """Yield the members that the owner's public properties stand for."""
    for cls in ancestry(type(owner)):
        for name, descriptor in list(own_attributes(cls).items()):
            if type(descriptor) is not property or type(name) is not str or name.startswith("_"):
                continue
            member = property_member(owner, name)
            if member:
                yield member


def property_member(owner: object, name: str, depth: int = 0) -> Member | None:
    """Follow a property that only returns an attribute, as `return self._strategy.model` does.

    Libraries use such properties as the public names of what they store privately. The getter is
    not run: its bytecode shows which attributes it would read.
    """
    descriptor = class_attribute(type(owner), name)
    if type(descriptor) is not property or not is_plain_name(name):
        return None
    if depth >= _MOST_NESTED_PROPERTIES or not _has_built_in(owner, "__getattribute__"):
        return None
    member = None
    for attribute in _attributes_returned_by(descriptor.fget):
        member = _look_up(owner, attribute, depth + 1)
        if member is None:
            return None
        owner = member.value
    if member is None:
        return None
    return member._replace(property_name=name)


def _attributes_returned_by(getter: object) -> list[str]:
    """Return `["a", "b"]` if the function's whole body is `return self.a.b`, and else nothing."""
    if type(getter) is not types.FunctionType:
        return []
    code = getter.__code__
    if code.co_argcount != 1 or len(code.co_code) > _LONGEST_SIMPLE_GETTER:
        return []
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP")]
    first = steps[0]
    loads_self = first.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and first.arg == 0
    if not loads_self or steps[-1].opname != "RETURN_VALUE":
        return []
    names = []
    for step in steps[1:-1]:
        if step.opname != "LOAD_ATTR":
            return []
        names.append(step.argval)
    return names


def _look_up(owner: object, name: str, depth: int) -> Member | None:
    """Return the member that reading an instance's attribute would give, if that is certain."""
    if type(class_attribute(type(owner), name)) is property:
        return property_member(owner, name, depth)
    value = _read_attribute(owner, name)
    if value is not MISSING:
        if is_a(owner, type):  # The value may be inherited, and then it has no slot in this class.
            return None
        return attribute_member(owner, name, value)
    if _looks_in_registries(owner, name):
        for registry in MODULE_REGISTRIES:
            for member in registered_members(owner, registry):
                if member.slot.key == name:
                    return member
    return None


def method_call(owner_code: str | None, owner: object, method: str) -> str | None:
    """Return a call to a built-in method, or None if the object has replaced that method."""
    if owner_code is None or method in own_attributes(owner):
        return None
    if not _has_built_in(owner, "__getattribute__") or not _has_built_in(owner, method):
        return None
    return f"{owner_code}.{method}()"


def is_plain_name(name: str) -> bool:
    """Whether the name can be written in source code as it is."""
    # Python normalises names in source code, so that a micro sign becomes the Greek letter.
    is_normalised = unicodedata.normalize("NFKC", name) == name
    return name.isidentifier() and is_normalised and not keyword.iskeyword(name)


def _literal(key: Any, depth: int = 0) -> str | None:
    """Write a key as source code. Return None if that could run the user's `__repr__`."""
    if key is None or type(key) is str or type(key) is bytes or type(key) is bool:
        return repr(key)
    if type(key) is int and key.bit_length() < 256:
        return repr(key)
    if type(key) is not tuple or len(key) >= 8 or depth >= 3:
        return None
    for element in key:
        if _literal(element, depth + 1) is None:
            return None
    return repr(key)


def _item_code(owner_code: str, owner: Any, key: Any, value: object) -> str | None:
    written = _literal(key)
    if written is None or _read_item(owner, key) is not value:
        return None
    return f"{owner_code}[{written}]"


def _has_built_in(owner: object, method: str) -> bool:
    """Whether the object gets this method from a built-in type."""
    return is_a(class_attribute(type(owner), method), *_BUILT_IN_METHODS)


def _is_data_descriptor(descriptor: object) -> bool:
    """A data descriptor takes precedence over the instance's own attribute of the same name."""
    return class_attribute(type(descriptor), "__set__") is not MISSING


def _looks_in_registries(owner: object, name: str) -> bool:
    """Whether reading this attribute would reach the standard `nn.Module.__getattr__`."""
    cls = type(owner)
    if name in own_attributes(owner) or class_attribute(cls, name) is not MISSING:
        return False
    standard = class_attribute(tensors.reader().module_type, "__getattr__")
    has_standard_fallback = class_attribute(cls, "__getattr__") is standard
    return has_standard_fallback and _has_built_in(owner, "__getattribute__")


def _is_layer_at_its_number(module: object, name: str) -> bool:
    """Whether `module[n]` gives the layer that is named `str(n)`."""
    nn = runtime.loaded().nn
    getter = class_attribute(type(module), "__getitem__")
    if getter is not nn.Sequential.__getitem__ and getter is not nn.ModuleList.__getitem__:
        return False
    names = list(own_attributes(module)["_modules"])
    return name == str(names.index(name))


def _read_attribute(owner: Any, name: str) -> object:
    """Return what `getattr` would, or MISSING if `getattr` would run any Python code."""
    if not _has_built_in(owner, "__getattribute__"):
        return MISSING
    descriptor = class_attribute(type(owner), name)
    if _is_data_descriptor(descriptor):
        return read_field(owner, descriptor)
    if not is_a(owner, type):
        return own_attributes(owner).get(name, MISSING)

    value = class_attribute(owner, name)
    if type(value) is staticmethod:
        return value.__func__
    if class_attribute(type(value), "__get__") is MISSING:
        return value
    # Reading a function from its class gives the function. Other descriptors give something else.
    if _has_built_in(value, "__get__") and not is_a(value, classmethod):
        return value
    return MISSING


def _read_item(owner: Any, key: Any) -> object:
    """Return what `owner[key]` would, or MISSING if that would run any Python code."""
    if not _has_built_in(owner, "__getitem__"):
        return MISSING
    if is_a(owner, dict):
        return dict.get(owner, key, MISSING)
    items = sequence_items(owner)
    if key < len(items):
        return items[key]
    return MISSING
