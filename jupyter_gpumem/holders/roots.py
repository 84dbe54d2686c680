"""Where references start: variables, IPython's hidden slots, threads and imported modules."""

import enum
import gc
import sys
import threading
from collections.abc import Container, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..probes import frames, shell
from ..probes.objects import is_a
from ..probes.shell import Shell, Slot

_module_attributes = vars(ModuleType)["__dict__"].__get__


class Source(enum.IntEnum):
    """In the order in which they are blamed for memory that several of them hold."""

    VARIABLE = enum.auto()
    THREAD = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()
    NATIVE = enum.auto()  # a reference that the counts show, but no Python object explains
    AUTOGRAD_CYCLE = enum.auto()
    GARBAGE = enum.auto()


@dataclass(eq=False, slots=True)
class Root:
    source: Source
    label: str
    code: str | None = None  # an expression that gives it
    slot: Slot | None = None
    module: str | None = None  # for a library root: whose it is
    subject: Any = None  # for a library root: the namespace, class or object itself


Start = tuple[Root, list[Any]]  # a root, and what it refers to


class Roots:
    """Each root is the only way into its namespace: other references to one are not followed."""

    def __init__(self, ipython: Shell) -> None:
        self._shell = ipython
        self._names = shell.variable_names(ipython)
        self._slots = shell.hidden_slots(ipython)
        modules = {n: m for n, m in list(sys.modules.items()) if is_a(m, ModuleType)}
        self._globals = {id(d): (n, d) for n, m in modules.items() if (d := _module_attributes(m))}
        self._shared = {id(slot.mapping): slot.mapping for slot in self._slots}
        self._shared[id(ipython.user_ns)] = ipython.user_ns
        self._unvisited = {
            key: ("IPython", each) for key, each in self._shared.items()
        } | self._globals
        self._machinery = {
            "get_ipython()": ipython,
            "get_ipython().events": ipython.events,
            "get_ipython().kernel": getattr(ipython, "kernel", None),
            "sys.stdout": sys.stdout,
            "sys.stderr": sys.stderr,
        }
        self.fences = {
            *map(id, modules.values()),
            *map(id, self._machinery.values()),
            *self._globals,
            *self._shared,
        }

    def near(self) -> Iterator[Start]:
        """The user's variables and IPython's slots, which hold the memory nearly every time."""
        for name in self._names:
            code = name if name.isidentifier() else None
            yield Root(Source.VARIABLE, name, code), [self._shell.user_ns.get(name)]
        for slot in self._slots:
            yield Root(Source.HIDDEN, slot.label, slot=slot), [slot.mapping.get(slot.key)]

    def far(self, only: Container[int] | None = None) -> Iterator[Start]:
        """Modules' globals and IPython's own insides, each only the first time."""
        taken = {(id(slot.mapping), slot.key) for slot in self._slots}
        taken |= {(id(self._shell.user_ns), name) for name in self._names}
        for key in [key for key in self._unvisited if only is None or key in only]:
            name, mapping = self._unvisited.pop(key)
            if key in self._shared:
                rest = [v for k, v in list(mapping.items()) if (key, k) not in taken]
                yield Root(Source.LIBRARY, name, module=name, subject=mapping), rest
            else:
                code = f"__import__('sys').modules[{name!r}]"
                root = Root(Source.LIBRARY, name, code, module=name, subject=mapping)
                yield root, list(mapping.values())
        for label in [k for k, v in self._machinery.items() if only is None or id(v) in only]:
            value = self._machinery.pop(label)
            root = Root(Source.LIBRARY, label, module="IPython", subject=value)
            yield root, gc.get_referents(value)


def thread_locals() -> Iterator[Start]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, innermost in frames.stacks().items():
        thread = "the running cell" if ident == threading.get_ident() else None
        thread = thread or f"thread {names.get(ident, ident)!r}"
        for frame in frames.outwards(innermost):
            if not frames.is_ours(frame):
                for name, value in frames.local_variables(frame).items():
                    label = f"{thread} → {name} in {frame.f_code.co_name}()"
                    yield Root(Source.THREAD, label), [value]
