"""The blocks that some code can get at, through its variables and the functions behind them."""

import contextlib
import gc
import math
import sys
import threading
import weakref
from collections.abc import Container, Iterable, Iterator, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..interpreter import collector, frames, libraries, mentions
from ..interpreter.frame_locals import local_variables
from ..interpreter.mentions import Mentions
from ..interpreter.objects import is_a, module_name, own_attributes
from ..pytorch import tensors
from ..pytorch.moved import Moved, MovedBlocks
from .clock import Clock, OutOfTime
from .index import HeapIndex
from .kinds import Kinds
from .native_edges import NativeEdges
from .roots import Root, RootProvider, Source
from .walk import Walk

_SECONDS = 2.0
_WITH_CODE = (FunctionType, BuiltinFunctionType, FrameType, ModuleType, type)
_INDIRECT: tuple[type, ...] = (weakref.ref, ContextVar, *weakref.ProxyTypes)
# With these, code can get at a variable without naming it.
_REFLECTIVE_FUNCTIONS = {
    *("eval", "exec", "globals", "locals", "vars", "get_ipython", "get_objects", "get_referrers"),
    *("_getframe", "currentframe", "breakpoint", "set_trace", "dump_module", "dump_session"),
}
_REFLECTIVE_ATTRIBUTES = {
    *(_REFLECTIVE_FUNCTIONS - {"eval"}),  # That is also a method of every model.
    *("__globals__", "f_globals", "last_exc", "last_traceback", "last_value", "post_mortem"),
}


@dataclass
class Reached:
    """What a walk has met."""

    blocks: set[int] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)  # The code may call into these.
    is_in_doubt: bool = False  # The code may get at any variable, or time ran out.


class Reach:
    """A module's globals are entered only by the names that the user's code mentions."""

    def __init__(
        self,
        provider: RootProvider,
        blocks: Container[int],
        moved: MovedBlocks | None,
        clock: Clock,
    ) -> None:
        self.reached = Reached()
        self._fences = _fences(provider)
        self._index = HeapIndex(set(self._fences))
        native = NativeEdges(self._index, blocks, moved)
        self._walk = Walk(self._index, Kinds(self._index), native, clock)
        self._walk.resume(math.inf)
        self._pending: list[Any] = []
        self._looked_into = 0  # This many of the index's objects have been.

    def add_values(self, values: Iterable[Any]) -> None:
        self._pending += values

    def add_frame(self, frame: FrameType) -> None:
        self.add_values(local_variables(frame).values())
        self._add_function(frame.f_code, frame.f_globals)

    def add_mentions(
        self, mentioned: Mentions, namespace: dict[str, Any], but_not: Set[str] = frozenset()
    ) -> None:
        for name in mentioned.variables - but_not:
            value = namespace.get(name, own_attributes(sys.modules["builtins"]).get(name))
            # Such a value is the shell or a namespace, and leads to everything.
            self.reached.is_in_doubt |= value is not None and id(value) in self._fences
            self._pending.append(value)
        for name in mentioned.modules:
            if name not in sys.modules:
                self._note_package(name)
            self._pending.append(sys.modules.get(name))
        reads_modules = "modules" in mentioned.attributes and "sys" in mentioned.variables
        if reads_modules or not _REFLECTIVE_ATTRIBUTES.isdisjoint(mentioned.attributes):
            self.reached.is_in_doubt = True

    def walk(self) -> None:
        while self._pending:
            values, self._pending = self._pending, []
            self._walk.start([(Root(Source.VARIABLE, ""), [values])])
            new = list(islice(self._index.objects.values(), self._looked_into, None))
            self._looked_into += len(new)
            for value in filter(_leads_on_unseen, new):
                self._look_into(value)
        self.reached.blocks = set(self._index.block_of.values())

    @property
    def objects(self) -> list[Any]:
        return list(self._index.objects.values())

    def close(self) -> None:
        self._walk.close()
        self._index.objects.clear()
        self._pending.clear()

    def _look_into(self, value: Any) -> None:
        if type(value) is FunctionType:
            self._note_package(value.__module__)
            self._note_reflection(value.__name__, value.__code__)
            self._add_function(value.__code__, value.__globals__)
        elif type(value) is BuiltinFunctionType:
            self._note_reflection(value.__name__, None)
        elif type(value) is FrameType:
            self._add_function(value.f_code, value.f_globals)
        elif is_a(value, weakref.ref):
            self._pending.append(weakref.ref.__call__(value))
        elif type(value) is ContextVar:
            self._pending.append(value.get(None))
        elif is_a(value, *weakref.ProxyTypes):  # Only a use of it would tell what it stands for.
            self.reached.is_in_doubt = True
        elif is_a(value, ModuleType):
            self._add_module(own_attributes(value))
        else:
            self._note_package(module_name(value))
            if libraries.is_users_class(value):
                self.add_values(gc.get_referents(value))

    def _add_function(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if not libraries.is_library_file(code.co_filename):
            self.add_mentions(mentions.of_function(code), namespace)

    def _add_module(self, attributes: dict[str, Any]) -> None:
        name = attributes.get("__name__")
        if str(name).partition(".")[0] != "torch":  # Its functions work on their arguments alone.
            self._note_package(name)
        if type(name) is str and libraries.is_users_module(name):
            self.add_values(value for key, value in list(attributes.items()) if key[:2] != "__")

    def _note_package(self, module: object) -> None:
        if type(module) is str:
            self.reached.packages.add(module.partition(".")[0])

    def _note_reflection(self, name: str, code: CodeType | None) -> None:
        is_users = code is not None and not libraries.is_library_file(code.co_filename)
        if name in _REFLECTIVE_FUNCTIONS and not is_users:
            self.reached.is_in_doubt = True


@contextlib.contextmanager
def exploring(
    provider: RootProvider,
    blocks: Container[int],
    moved: dict[int, Moved] | None = None,
    seconds: float = _SECONDS,
) -> Iterator[Reach]:
    """Add starts inside the block. After it, `reached` has the answer."""
    with collector.paused(), tensors.undisturbed():
        reach = Reach(provider, blocks, MovedBlocks(moved) if moved else None, Clock(seconds))
        try:
            yield reach
            reach.walk()
        except OutOfTime:
            reach.reached.is_in_doubt = True
        finally:
            reach.close()


def objects_behind(provider: RootProvider, function: object) -> list[Any]:
    """All that a call of it can get at. In doubt, that includes every variable."""
    with exploring(provider, (), seconds=math.inf) as reach:
        reach.add_values([function])
        reach.walk()
        if reach.reached.is_in_doubt:
            reach.add_values(provider.namespace.values())
            reach.walk()
        return reach.objects


def threads_that_reach(provider: RootProvider, blocks: set[int]) -> list[str]:
    """The names of the other threads that are in the user's code, and can get at these blocks."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = []
    for ident, innermost in frames.of_other_threads().items():
        stack = list(frames.outwards(innermost))
        if not blocks or not any(map(frames.is_users, stack)):
            continue
        with exploring(provider, blocks) as reach:
            for frame in stack:
                reach.add_frame(frame)
        if reach.reached.blocks or reach.reached.is_in_doubt:
            found.append(names.get(ident, str(ident)))
    return found


def _fences(provider: RootProvider) -> set[int]:
    """The globals of every module, and the machinery that leads on to nearly everything."""
    modules = [entry for entry in list(sys.modules.values()) if issubclass(type(entry), ModuleType)]
    fences = {id(inside) for inside in gc.get_referents(*modules) if type(inside) is dict}
    fences.update(map(id, provider.machinery().values()))
    return fences | {id(provider.namespace)}


def _leads_on_unseen(value: object) -> bool:
    """A walk follows only strong references, and stops at globals."""
    return is_a(value, *_WITH_CODE, *_INDIRECT)
