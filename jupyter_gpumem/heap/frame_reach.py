"""The memory that running or failed code can get at."""

import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..interpreter import frames
from ..interpreter.frame_locals import local_variables
from .snapshot import HeapSnapshot


def blocks_in_reach(snapshot: HeapSnapshot, stack: Iterable[FrameType]) -> set[int]:
    """Through the frames' locals, and the globals that they or the user's functions mention."""
    nodes: set[int] = set()
    for frame in stack:
        nodes.update(map(id, local_variables(frame).values()))
        if frames.is_users(frame):
            nodes.update(map(id, _mentioned(frame.f_code, frame.f_globals)))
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


def _mentioned(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    codes = [code]
    for each in codes:  # the list grows during the loop
        values = [namespace[name] for name in each.co_names if name in namespace]
        yield from values
        inner = [constant for constant in each.co_consts if type(constant) is CodeType]
        inner += [
            v.__code__ for v in values if type(v) is FunctionType and v.__globals__ is namespace
        ]
        codes += [found for found in inner if found not in codes]
