"""Write Python code that reaches an object, and check each step of it.

A step gets code only if running that code would give the very object that the walk found, by
built-in means alone. The check follows Python's own lookup rules, and runs none of the user's code.
"""

import keyword
import sys
import types
import unicodedata
from collections import deque
from typing import Any

from ..interpreter.objects import (
    MISSING,
    class_attribute,
    is_a,
    own_attributes,
    qualified_name,
    read_field,
    sequence_items,
)
from ..pytorch import tensors
from .roots import Root, Source

_BUILT_IN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_LONGEST_CODE = 1000


class CodeWriter:
    """Each method takes the code for an object, and gives None where there is no sure way on."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace  # where the code will run

    def root(self, root: Root) -> str | None:
        if root.source is Source.VARIABLE:
            return root.label if _is_plain_name(root.label) else None
        if root.source is not Source.LIBRARY or not self._is_built_in("__import__"):
            return None
        owner: Any = sys.modules.get(root.module or "")
        code: str | None = f"__import__('sys').modules[{root.module!r}]"
        if is_a(root.subject, type):
            for name in qualified_name(root.subject).split("."):
                child = own_attributes(owner).get(name)
                code, owner = self.attribute(code, owner, name, child), child
        return code if owner is root.subject else None

    def attribute(self, code: str | None, owner: object, name: str, child: object) -> str | None:
        if code is None or len(code) > _LONGEST_CODE or _get_attribute(owner, name) is not child:
            return None
        if _is_plain_name(name):
            return f"{code}.{name}"
        return f"getattr({code}, {name!r})" if self._is_built_in("getattr") else None

    def item(self, code: str | None, owner: object, key: object, child: object) -> str | None:
        written = literal(key)
        if code is None or len(code) > _LONGEST_CODE or written is None:
            return None
        return f"{code}[{written}]" if _get_item(owner, key) is child else None

    def layer(self, code: str | None, module: object, name: object) -> str | None:
        """`net.head` for `net._modules['head']`, where `nn.Module`'s own lookup would give that."""
        if code is None or type(name) is not str or not _is_plain_name(name):
            return None
        cls, look_up = type(module), class_attribute(tensors.reader().module_type, "__getattr__")
        is_hidden = name in own_attributes(module) or class_attribute(cls, name) is not MISSING
        if is_hidden or class_attribute(cls, "__getattr__") is not look_up:
            return None
        return f"{code}.{name}"

    def call(self, code: str | None, owner: object, method: str) -> str | None:
        """A call to a built-in method that the object has not replaced."""
        is_replaced = method in own_attributes(owner) or not inherits(owner, "__getattribute__")
        if code is None or is_replaced or not inherits(owner, method):
            return None
        return f"{code}.{method}()"

    def item_removal(self, code_of_item: str | None, owner: object) -> str | None:
        return f"del {code_of_item}" if code_of_item and inherits(owner, "__delitem__") else None

    def attribute_removal(self, code: str | None, owner: object, name: str) -> str | None:
        """For a module's or a class's attribute. It stays defined, since code may read it."""
        if code is None or not is_a(owner, types.ModuleType, type):
            return None
        if not inherits(owner, "__setattr__") or _is_field(class_attribute(type(owner), name)):
            return None
        if _is_plain_name(name):
            return f"{code}.{name} = None"
        return f"setattr({code}, {name!r}, None)" if self._is_built_in("setattr") else None

    def _is_built_in(self, name: str) -> bool:
        return name not in self._namespace


def literal(key: Any, depth: int = 0) -> str | None:
    """The key as source code, if writing it runs none of the user's."""
    if any(type(key) is simple for simple in (str, bytes, bool, type(None))):
        return repr(key)
    if type(key) is int and key.bit_length() < 256:
        return repr(key)
    if type(key) is tuple and len(key) < 8 and depth < 3:
        return repr(key) if all(literal(part, depth + 1) for part in key) else None
    return None


def _is_plain_name(name: str) -> bool:
    """Python normalises the names in source code: it reads a micro sign as the Greek letter."""
    is_stable = unicodedata.normalize("NFKC", name) == name
    return name.isidentifier() and is_stable and not keyword.iskeyword(name)


def inherits(owner: object, method: str) -> bool:
    """Whether the object has this method from a built-in type."""
    return is_a(class_attribute(type(owner), method), *_BUILT_IN_METHODS)


def _is_field(descriptor: object) -> bool:
    """Whether it is a data descriptor, which comes before the instance's own attributes."""
    return class_attribute(type(descriptor), "__set__") is not MISSING


def _get_attribute(owner: Any, name: str) -> object:
    """What `getattr` would give, or MISSING if that would run any Python code."""
    if not inherits(owner, "__getattribute__"):
        return MISSING
    descriptor = class_attribute(type(owner), name)
    if _is_field(descriptor):
        return read_field(owner, descriptor)
    if not is_a(owner, type):
        return own_attributes(owner).get(name, MISSING)
    found = class_attribute(owner, name)
    if type(found) is staticmethod:
        return found.__func__
    binds = class_attribute(type(found), "__get__") is not MISSING
    # Read from the class, a function is itself; a classmethod or the user's descriptor is not.
    if binds and (not inherits(found, "__get__") or is_a(found, classmethod)):
        return MISSING
    return found


def _get_item(owner: Any, key: Any) -> object:
    if not inherits(owner, "__getitem__"):
        return MISSING
    if is_a(owner, dict):
        return dict.get(owner, key, MISSING)
    items = sequence_items(owner) if is_a(owner, list, tuple, deque) else []
    return items[key] if key < len(items) else MISSING
