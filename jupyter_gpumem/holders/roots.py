"""Where references start: variables, hidden references, threads and imported modules."""

import builtins
import enum
import gc
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, NamedTuple

from ..interpreter import frames
from ..interpreter.frame_locals import local_variables
from ..interpreter.objects import is_a, own_attributes

DELETE = object()  # blanks for a hidden reference: remove its key,
RENEW = object()  # or put a new, empty object of its type there


class Source(enum.IntEnum):
    """The kinds of root, in the order in which they are blamed for memory that several hold."""

    VARIABLE = enum.auto()
    THREAD = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()
    NATIVE = enum.auto()  # a reference that the counts show, but no Python object explains
    AUTOGRAD_CYCLE = enum.auto()
    GARBAGE = enum.auto()


class HiddenReference(NamedTuple):
    """`mapping[key]`, which the interpreter or the shell keeps without the user's asking."""

    label: str
    mapping: dict[Any, Any]
    key: Any
    blank: object = None  # what takes its place when it is dropped
    kind: Literal["output", "traceback", "script", "debugger"] = "output"
    owner: object = None  # the object whose `__dict__` the mapping is

    @property
    def is_set(self) -> bool:
        return self.mapping.get(self.key) is not None

    def drop(self) -> None:
        if self.blank is DELETE:
            self.mapping.pop(self.key, None)
        elif self.blank is RENEW:
            self.mapping[self.key] = type(self.mapping[self.key])()
        else:
            self.mapping[self.key] = self.blank


@dataclass(eq=False, slots=True)
class Root:
    """A node with no parents. It is no object of the user's, but stands for a name."""

    source: Source
    label: str
    hidden: HiddenReference | None = None
    module: str | None = None  # of a library root: whose it is,
    subject: Any = None  # and the module, class, dict or other object whose contents it has

    @property
    def is_traceback(self) -> bool:
        return self.hidden is not None and self.hidden.kind == "traceback"

    @property
    def is_nameable(self) -> bool:
        """Whether it is a variable that can be typed after a command."""
        return self.source is Source.VARIABLE and self.label.isidentifier()


class RootProvider:
    """The roots of a plain script. A shell overrides this to add its own."""

    host = "Python"  # who keeps the hidden references and the machinery
    calling_thread = "this thread"

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(sys.modules["__main__"])

    def variable_names(self) -> list[str]:
        names = [name for name in list(self.namespace) if type(name) is str]
        return [name for name in names if not _is_dunder(name)]

    def hidden_references(self) -> Iterator[HiddenReference]:
        yield HiddenReference("_", vars(builtins), "_", DELETE)
        for name in ("last_value", "last_traceback", "last_exc"):
            yield HiddenReference("last traceback", vars(sys), name, DELETE, "traceback")

    def machinery(self) -> dict[str, object]:
        """Objects that the user's own often refer to, and that lead on to nearly everything."""
        return {"sys.stdout": sys.stdout, "sys.stderr": sys.stderr}


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__") and bool(name.strip("_"))


Start = tuple[Root, list[Any]]  # a root, and what it refers to


class Roots:
    """The roots at one moment.

    A namespace is entered only through its own roots. Otherwise every function would hold all
    that its module's globals hold. `fences` has the nodes at which a walk therefore stops.
    """

    def __init__(self, provider: RootProvider) -> None:
        self._provider = provider
        self._names = provider.variable_names()
        self._hidden = [each for each in provider.hidden_references() if each.is_set]
        self._machinery = provider.machinery()
        self._modules = {n: m for n, m in list(sys.modules.items()) if is_a(m, ModuleType)}
        # The dicts in which some entries are roots of their own.
        self._namespaces = {id(each.mapping): each.mapping for each in self._hidden}
        self._namespaces[id(provider.namespace)] = provider.namespace
        self.fences = {id(value) for value in self._machinery.values()} | self._namespaces.keys()
        # Python 3.13.0 shows an instance's attributes as its own referents, past its `__dict__`.
        self.fences.update(id(each.owner) for each in self._hidden)
        for module in self._modules.values():
            self.fences.update((id(module), id(own_attributes(module))))

    def variables(self) -> Iterator[Start]:
        """With the hidden references. Between them, these hold the memory nearly every time."""
        for name in self._names:
            yield Root(Source.VARIABLE, name), [self._provider.namespace.get(name)]
        for each in self._hidden:
            yield Root(Source.HIDDEN, each.label, hidden=each), [each.mapping.get(each.key)]

    def threads(self) -> Iterator[Start]:
        """The local variables of every function that is running."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = {self._provider.calling_thread: sys._getframe(1)}
        for ident, innermost in frames.of_other_threads().items():
            label = f"thread {names.get(ident, ident)!r}"
            stacks[f"{label} ({ident})" if label in stacks else label] = innermost
        for thread, top in stacks.items():
            for frame in frames.outwards(top):
                if frames.works_for_us(frame):
                    continue
                for name, value in local_variables(frame).items():
                    label = f"{thread} → {name} in {frame.f_code.co_name}()"
                    yield Root(Source.THREAD, label), [value]

    def libraries(self) -> Iterator[Start]:
        """Modules' globals, the machinery, and whatever else is in the namespaces."""
        host = self._provider.host
        taken = {(id(each.mapping), each.key) for each in self._hidden}
        taken |= {(id(self._provider.namespace), name) for name in self._names}
        modules = {id(own_attributes(m)): (name, m) for name, m in self._modules.items()}
        for node, namespace in self._namespaces.items():
            name, subject = modules.pop(node, (host, namespace))
            rest = [value for key, value in list(namespace.items()) if (node, key) not in taken]
            yield Root(Source.LIBRARY, name, module=name, subject=subject), rest
        for name, module in modules.values():
            root = Root(Source.LIBRARY, name, module=name, subject=module)
            yield root, list(own_attributes(module).values())
        for label, value in self._machinery.items():
            yield Root(Source.LIBRARY, label, module=host, subject=value), gc.get_referents(value)
