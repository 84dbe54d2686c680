"""What the user's functions and classes refer to, from their compiled code."""

import dis
import functools
import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ...interpreter import libraries
from ...interpreter.objects import ancestry, is_a, own_attributes
from ...pytorch import tensors
from .liveness import Access, Mention, names_read
from .notebook import Notebook

_MOST_WRAPPERS = 4


class UserCode:
    """Keeps names only, and no reference to any value."""

    def __init__(self, namespace: dict[str, Any], notebook: Notebook) -> None:
        self._namespace, self._notebook = namespace, notebook
        self._by_name: dict[str, set[Mention]] = {}

    def expand(self, mention: Mention) -> set[Mention]:
        """With all that using this variable may lead to, through any number of functions."""
        if mention[0] in ("globals", "locals", "vars"):
            return {(name, Access.READ) for name in list(self._namespace)}
        found: set[Mention] = set()
        pending = [mention]
        while pending:
            name, access = pending.pop()
            if access is Access.ADD and not is_a(self._namespace.get(name), list, dict, deque):
                access = Access.READ  # as of a tensor, which must be on the right device
            if (name, access) not in found:
                found.add((name, access))
                pending += self._mentions_of(name) if access is Access.READ else ()
        return found

    def mentioned_by(self, codes: Iterable[types.CodeType]) -> set[Mention]:
        """The same for these functions."""
        direct = {each for code in codes for part in _with_nested(code) for each in self._own(part)}
        return {each for mention in direct for each in self.expand(mention)}

    def without_modules(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if not is_a(self._namespace.get(name), types.ModuleType)}

    def is_a_model(self, name: str) -> bool:
        return is_a(self._namespace.get(name), tensors.reader().module_type)

    def has_a_model(self, name: str) -> bool:
        """Whether the variable is a model, or a trainer that has one as an attribute."""
        value = self._namespace.get(name)
        inside = () if is_a(value, types.ModuleType, type) else own_attributes(value).values()
        return any(is_a(each, tensors.reader().module_type) for each in (value, *inside))

    def behind(self, names: Iterable[str]) -> list[types.CodeType]:
        """The functions and methods that these variables have."""
        return [code for name in names for code in _codes(self._namespace.get(name))]

    def _own(self, code: types.CodeType) -> set[Mention]:
        """The globals that one function mentions. Only its source tells what it does with each."""
        loads = [each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
        names = {each.argval for each in loads}
        place = self._notebook.end_of(code) if names else None
        function = place.function if place else None
        read = names_read(function) if function else names
        return {(name, Access.READ if name in read else Access.ADD) for name in names}

    def _mentions_of(self, name: str) -> set[Mention]:
        if name not in self._by_name:
            codes = _codes(self._namespace.get(name))
            self._by_name[name] = {each for code in codes for each in self._own(code)}
        return self._by_name[name]


def _codes(value: Any) -> Iterator[types.CodeType]:
    """The user's own code that calling this value, or a method of it, could run."""
    candidates = [value]
    if type(value) is types.MethodType:
        value = value.__self__
    for cls in ancestry(value if is_a(value, type) else type(value)):
        if own_attributes(cls).get("__module__") == "__main__":
            candidates += own_attributes(cls).values()
    for candidate in candidates:
        for function in _unwrapped(candidate):
            if not libraries.is_library_file(function.__code__.co_filename):
                yield from _with_nested(function.__code__)


def _unwrapped(value: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """The function, and those that it wraps. Any decorator has its function in a closure."""
    inside = [own_attributes(value).get("__wrapped__")]
    if type(value) is types.FunctionType:
        yield value
        inside += gc.get_referents(*(value.__closure__ or ()))
    elif type(value) is functools.partial:
        inside = [value.func]
    elif type(value) is property:
        inside = [value.fget]
    elif any(type(value) is each for each in (types.MethodType, staticmethod, classmethod)):
        inside = [value.__func__]
    for each in inside if depth < _MOST_WRAPPERS else ():
        if each is not None and each is not value:
            yield from _unwrapped(each, depth + 1)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested(constant)
