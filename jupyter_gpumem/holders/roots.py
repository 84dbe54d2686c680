"""List where references start: variables, hidden references, threads and imported modules."""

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

# A hidden reference can have one of these as its `blank`, in place of a value to store.
DELETE = object()  # Dropping the reference removes its key.
RENEW = object()  # Dropping the reference stores a new, empty object of the same type.


class Source(enum.IntEnum):
    """The kinds of root. Memory that several roots hold is attributed to the earliest kind."""

    VARIABLE = enum.auto()
    THREAD = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()
    NATIVE = enum.auto()  # A reference count shows a reference that no Python object explains.
    AUTOGRAD_CYCLE = enum.auto()
    GARBAGE = enum.auto()


class HiddenReference(NamedTuple):
    """The reference `mapping[key]`, which the interpreter or the shell keeps on its own."""

    label: str
    mapping: dict[Any, Any]
    key: Any
    blank: object = None  # This replaces the value when the reference is dropped.
    kind: Literal["output", "traceback", "script", "debugger"] = "output"
    owner: object = None  # The mapping is the `__dict__` of this object.

    @property
    def value(self) -> object:
        return self.mapping.get(self.key)

    @property
    def is_set(self) -> bool:
        return self.value is not None

    def drop(self) -> None:
        if self.blank is DELETE:
            self.mapping.pop(self.key, None)
        elif self.blank is RENEW:
            self.mapping[self.key] = type(self.mapping[self.key])()
        else:
            self.mapping[self.key] = self.blank


@dataclass(eq=False, slots=True)
class Root:
    """A node with no parents. A root stands for a name, and is not one of the user's objects."""

    source: Source
    label: str
    hidden: HiddenReference | None = None
    module: str | None = None  # A library root belongs to the module of this name.
    subject: Any = None  # A library root refers to the contents of this module, class or dict.

    @property
    def is_traceback(self) -> bool:
        return self.hidden is not None and self.hidden.kind == "traceback"

    @property
    def is_nameable(self) -> bool:
        """Whether the root is a variable whose name can be typed after a command."""
        return self.source is Source.VARIABLE and self.label.isidentifier()


class RootProvider:
    """Provides the roots of a plain script. A shell's subclass adds the shell's own."""

    shell_name = "Python"  # Reports name this as the owner of the machinery.
    calling_thread = "this thread"

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(sys.modules["__main__"])

    def variable_names(self) -> list[str]:
        return [name for name in list(self.namespace) if _is_variable_name(name)]

    def hidden_references(self) -> Iterator[HiddenReference]:
        yield last_result()
        yield from last_error()

    def machinery(self) -> dict[str, object]:
        """Return the objects that users' objects often refer to, and that lead to everything."""
        return {"sys.stdout": sys.stdout, "sys.stderr": sys.stderr}


def last_result() -> HiddenReference:
    return HiddenReference("_", vars(builtins), "_", DELETE)


def last_error() -> Iterator[HiddenReference]:
    """These names are deleted, not set to None, so that `%debug` reports no traceback."""
    for name in ("last_value", "last_traceback", "last_exc"):
        yield HiddenReference("last traceback", vars(sys), name, DELETE, "traceback")


def _is_variable_name(name: object) -> bool:
    if type(name) is not str:
        return False
    if not name.strip("_"):
        return True
    return not (name.startswith("__") and name.endswith("__"))


def common_fences(provider: RootProvider) -> set[int]:
    """Return the nodes that no walk enters: all globals, and the machinery.

    Without these fences, every function would seem to hold all that its module's globals hold.
    """
    fences = {id(provider.namespace)}
    for value in provider.machinery().values():
        fences.add(id(value))
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            fences.add(id(own_attributes(module)))
    return fences


class Start(NamedTuple):
    """A root, and the objects that it refers to."""

    root: Root
    referents: list[Any]


class Roots:
    """The roots at one moment. A walk enters a namespace only through that namespace's roots."""

    def __init__(self, provider: RootProvider) -> None:
        self._provider = provider
        self._names = provider.variable_names()
        self._machinery = provider.machinery()
        self.fences = common_fences(provider)

        self._hidden: list[HiddenReference] = []
        self._namespaces: dict[int, dict[Any, Any]] = {}  # Some entries of these dicts are roots.
        for reference in provider.hidden_references():
            if reference.is_set:
                self._hidden.append(reference)
                self._namespaces[id(reference.mapping)] = reference.mapping
                # Python 3.13.0 lists an instance's attributes as referents of the instance itself.
                self.fences.add(id(reference.owner))
        self._namespaces[id(provider.namespace)] = provider.namespace
        self.fences.update(self._namespaces)

        self._modules: dict[str, ModuleType] = {}
        for name, module in list(sys.modules.items()):
            if is_a(module, ModuleType):
                self._modules[name] = module
                self.fences.add(id(module))

    def variables(self) -> Iterator[Start]:
        """Yield the variables and the hidden references, which nearly always hold the memory."""
        for name in self._names:
            yield Start(Root(Source.VARIABLE, name), [self._provider.namespace.get(name)])
        for reference in self._hidden:
            yield Start(Root(Source.HIDDEN, reference.label, hidden=reference), [reference.value])

    def threads(self) -> Iterator[Start]:
        """Yield the local variables of every running function."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = {self._provider.calling_thread: sys._getframe(1)}
        for ident, innermost in frames.of_other_threads().items():
            label = f"thread {names.get(ident, ident)!r}"
            if label in stacks:
                label += f" ({ident})"
            stacks[label] = innermost
        for thread, innermost in stacks.items():
            for frame in frames.outwards(innermost):
                if frames.works_for_us(frame):
                    continue
                for name, value in local_variables(frame).items():
                    label = f"{thread} → {name} in {frame.f_code.co_name}()"
                    yield Start(Root(Source.THREAD, label), [value])

    def libraries(self) -> Iterator[Start]:
        """Yield the rest of each namespace, the globals of each module, and the machinery."""
        shell_name = self._provider.shell_name
        rooted = {(id(reference.mapping), reference.key) for reference in self._hidden}
        for name in self._names:
            rooted.add((id(self._provider.namespace), name))
        modules_by_globals: dict[int, tuple[str, Any]] = {}
        for name, module in self._modules.items():
            modules_by_globals[id(own_attributes(module))] = (name, module)

        for node, namespace in self._namespaces.items():
            name, subject = modules_by_globals.pop(node, (shell_name, namespace))
            rest = [value for key, value in list(namespace.items()) if (node, key) not in rooted]
            yield Start(Root(Source.LIBRARY, name, module=name, subject=subject), rest)
        for name, module in modules_by_globals.values():
            root = Root(Source.LIBRARY, name, module=name, subject=module)
            yield Start(root, list(own_attributes(module).values()))
        for label, value in self._machinery.items():
            root = Root(Source.LIBRARY, label, module=shell_name, subject=value)
            yield Start(root, gc.get_referents(value))
