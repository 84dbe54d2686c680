"""Captured CUDA graphs. A replay uses the raw addresses of its capture, whoever has them now."""

import weakref
from collections.abc import Callable
from typing import Any

from ..errors import logging_our_faults
from ..interpreter import collector
from . import allocator, memory_map, runtime
from .memory_map import MemoryMap, PoolId
from .patches import Patches


class _Captures:
    """Which blocks a graph uses cannot be seen, so it counts as using all that it could have."""

    def __init__(self) -> None:
        self._patches = Patches({"capture_begin": self._begin, "capture_end": self._end})
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._blocks: dict[int, int] = {}  # those that were live at the end of some capture
        self._has_seen_all = False

    def install(self) -> None:
        self._patches.install(runtime.loaded().cuda.CUDAGraph)
        self._has_seen_all = not runtime.started()

    def remove(self) -> None:
        self._patches.remove()
        self._has_seen_all = False

    def blocks_in_use(self, blocks: MemoryMap) -> set[int]:
        """The blocks that a live graph may read or write."""
        self._catch_up(blocks)
        if allocator.capturing:
            return set(blocks.sizes)
        if not self._any_is_live():
            return set()
        found = {at for at, size in blocks.sizes.items() if self._blocks.get(at) == size}
        for segment in blocks.segments:
            if segment.pool:  # a compiled model's outputs are placed anew at each replay
                found.update(segment.blocks)
        return found

    def pools(self, blocks: MemoryMap) -> list[tuple[PoolId, int]]:
        """The pool and the `id` of each live graph."""
        self._catch_up(blocks)
        return [(pool, id(graph)) for graph in self._graphs if (pool := _pool_of(graph))]

    def _catch_up(self, blocks: MemoryMap) -> None:
        """Find the graphs whose capture was not seen."""
        if not self._has_seen_all:
            for graph in collector.instances(runtime.loaded().cuda.CUDAGraph):
                if graph not in self._graphs and _pool_of(graph):
                    self._note(graph, blocks)
            self._has_seen_all = self._patches.are_installed

    def _begin(self, begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        allocator.capturing.add(graph)
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            allocator.capturing.discard(graph)
            raise

    def _end(self, end: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            allocator.capturing.discard(graph)
        with logging_our_faults():
            if not memory_map.why_no_map():
                self._note(graph, memory_map.read())

    def _note(self, graph: Any, blocks: MemoryMap) -> None:
        if not self._any_is_live():
            self._blocks = {}
        self._blocks.update(blocks.sizes)
        self._graphs.add(graph)

    def _any_is_live(self) -> bool:
        return any(_pool_of(graph) for graph in self._graphs)


def _pool_of(graph: Any) -> PoolId | None:
    try:
        pool: PoolId = runtime.loaded()._C._CUDAGraph.pool(graph)
    except RuntimeError:  # it is new, or has been reset
        return None
    return pool


captures = _Captures()
