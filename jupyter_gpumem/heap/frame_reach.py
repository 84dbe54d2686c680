"""The memory that running or failed code can get at."""

import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..interpreter import frames
from ..interpreter.frame_locals import local_variables
from ..interpreter.objects import class_attribute
from .snapshot import HeapSnapshot


def blocks_in_reach(snapshot: HeapSnapshot, stack: Iterable[FrameType]) -> set[int]:
    """Through the frames' locals, and the globals that they or the user's functions mention."""
    nodes: set[int] = set()
    for frame in stack:
        local_values = list(local_variables(frame).values())
        nodes.update(map(id, local_values))
        if frames.is_users(frame):
            nodes.update(map(id, _mentioned(frame.f_code, frame.f_globals, local_values)))
    return snapshot.graph.blocks_under(nodes & snapshot.graph.parents.keys())


def threads_in_reach(snapshot: HeapSnapshot) -> list[str]:
    """The names of the other threads that are in the user's code, and can get at a block."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = []
    for ident, innermost in frames.of_other_threads().items():
        stack = list(frames.outwards(innermost))
        if any(map(frames.is_users, stack)) and blocks_in_reach(snapshot, stack):
            found.append(names.get(ident, str(ident)))
    return found


def _mentioned(code: CodeType, namespace: dict[str, Any], at_hand: list[Any]) -> Iterator[object]:
    """A name may also be that of a method, of one of the objects at hand."""
    codes, classes = [code], {id(type(each)): type(each) for each in at_hand}
    for each in codes:  # the list grows during the loop
        values = [namespace[name] for name in each.co_names if name in namespace]
        yield from values
        classes |= {id(type(value)): type(value) for value in values}
        values += [class_attribute(cls, n) for cls in classes.values() for n in each.co_names]
        inner = [constant for constant in each.co_consts if type(constant) is CodeType]
        inner += [
            v.__code__ for v in values if type(v) is FunctionType and v.__globals__ is namespace
        ]
        codes += [found for found in inner if found not in codes]
