"""Find the blocks that some code can reach, through its variables and the functions it calls."""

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
from .index import HeapIndex, Kinds, NativeEdges
from .roots import Root, RootProvider, Source, Start, common_fences
from .walk import Walk

_SECONDS = 2.0
_WITH_CODE = (FunctionType, BuiltinFunctionType, FrameType, ModuleType, type)
_INDIRECT: tuple[type, ...] = (weakref.ref, ContextVar, *weakref.ProxyTypes)
# With these, code can reach a variable without naming it.
_REFLECTIVE_FUNCTIONS = {
    *("eval", "exec", "globals", "locals", "vars", "get_ipython", "get_objects", "get_referrers"),
    *("_getframe", "currentframe", "breakpoint", "set_trace", "dump_module", "dump_session"),
}
_REFLECTIVE_ATTRIBUTES = {
    *(_REFLECTIVE_FUNCTIONS - {"eval"}),  # Every model has a method named `eval`.
    *("__globals__", "f_globals", "last_exc", "last_traceback", "last_value", "post_mortem"),
}


@dataclass
class Reached:
    """What a walk has met."""

    blocks: set[int] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)  # The code may call into these.
    is_in_doubt: bool = False  # The code may reach any variable, or time ran out.


class Reach:
    """Walks from some values. It follows only those globals that the user's code mentions."""

    def __init__(
        self,
        provider: RootProvider,
        blocks: Container[int],
        moved: MovedBlocks | None,
        clock: Clock,
    ) -> None:
        self.reached = Reached()
        self._fences = common_fences(provider)
        self._index = HeapIndex(set(self._fences))
        native = NativeEdges(self._index, blocks, moved)
        self._walk = Walk(self._index, Kinds(self._index), native, clock)
        self._walk.resume(math.inf)
        self._pending: list[Any] = []
        self._looked_into = 0  # This counts the index's objects that have been examined.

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
            if value is not None and id(value) in self._fences:
                self.reached.is_in_doubt = True  # The shell or a namespace leads to everything.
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
            self._walk.start([Start(Root(Source.VARIABLE, ""), [values])])
            new = list(islice(self._index.objects.values(), self._looked_into, None))
            self._looked_into += len(new)
            for value in filter(_has_references_that_a_walk_omits, new):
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
        elif is_a(value, *weakref.ProxyTypes):  # A proxy's target cannot be read without using it.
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
        # PyTorch's functions use only their arguments.
        if str(name).partition(".")[0] != "torch":
            self._note_package(name)
        if type(name) is str and libraries.is_users_module(name):
            for key, value in list(attributes.items()):
                if key[:2] != "__":
                    self._pending.append(value)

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
    """Add the starting values inside the `with` block. Afterwards, `reached` has the answer."""
    with collector.paused(), tensors.undisturbed():
        moved_blocks = MovedBlocks(moved) if moved else None
        reach = Reach(provider, blocks, moved_blocks, Clock(seconds))
        try:
            yield reach
            reach.walk()
        except OutOfTime:
            reach.reached.is_in_doubt = True
        finally:
            reach.close()


def objects_behind(provider: RootProvider, function: object) -> list[Any]:
    """Return all that a call of the function can reach. In doubt, that includes every variable."""
    with exploring(provider, (), seconds=math.inf) as reach:
        reach.add_values([function])
        reach.walk()
        if reach.reached.is_in_doubt:
            reach.add_values(provider.namespace.values())
            reach.walk()
        return reach.objects


def threads_that_reach(provider: RootProvider, blocks: set[int]) -> list[str]:
    """Name the other threads that are running the user's code and can reach these blocks."""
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


def _has_references_that_a_walk_omits(value: object) -> bool:
    """A walk follows only strong references, and stops at globals."""
    return is_a(value, *_WITH_CODE, *_INDIRECT)
