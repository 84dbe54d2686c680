"""What the user's functions and classes refer to, from their compiled code."""

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ...interpreter import frames
from ...interpreter.objects import ancestry, is_a, own_attributes
from .liveness import names_read
from .source import Place, Sources

_MOST_WRAPPERS = 8


class UserCode:
    """Keeps names only, and no reference to any value."""

    def __init__(self, namespace: dict[str, Any], sources: Sources) -> None:
        self._namespace, self._sources = namespace, sources
        self._reads: dict[str, set[str]] = {}

    def reads_of(self, name: str) -> set[str]:
        """The variables that using this one may read, through any number of functions."""
        if name in ("globals", "locals", "vars"):
            return set(self._namespace)
        found: set[str] = set()
        pending = [name]
        while pending:
            for each in self._direct_reads(pending.pop()) - found:
                found.add(each)
                pending.append(each)
        return found

    def reads_of_code(self, codes: Iterable[types.CodeType]) -> set[str]:
        """The same for these functions."""
        found = set()
        for code in (nested for each in codes for nested in _with_nested(each)):
            for name in self._globals_read(code):
                found |= {name, *self.reads_of(name)}
        return found

    def words_in(self, names: set[str]) -> set[str]:
        """All the names and attributes that the code behind these variables mentions."""
        codes = [code for name in names for code in _codes(self._namespace.get(name))]
        return {word for code in codes for word in code.co_names}

    def _globals_read(self, code: types.CodeType) -> set[str]:
        loaded = {
            each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"
        }
        source = self._sources.of_file(code.co_filename)
        line = max(line or 0 for _, _, line in code.co_lines())
        function = Place(source, line).function if source and loaded else None
        return loaded.intersection(names_read(function)) if function else loaded

    def _direct_reads(self, name: str) -> set[str]:
        if name not in self._reads:
            codes = _codes(self._namespace.get(name))
            self._reads[name] = {each for code in codes for each in self._globals_read(code)}
        return self._reads[name]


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
            if not frames.is_library_file(function.__code__.co_filename):
                yield from _with_nested(function.__code__)


def _unwrapped(value: Any) -> Iterator[types.FunctionType]:
    for _ in range(_MOST_WRAPPERS):
        if type(value) is types.FunctionType:
            yield value
        if type(value) is functools.partial:
            value = value.func
        elif type(value) is property:
            value = value.fget
        elif any(type(value) is each for each in (types.MethodType, staticmethod, classmethod)):
            value = value.__func__
        elif (value := own_attributes(value).get("__wrapped__")) is None:
            return


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested(constant)
