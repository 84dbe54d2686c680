"""Keep track of captured CUDA graphs, and of the blocks that they may use.

A replay uses the raw addresses of its capture, so freeing or moving such a block corrupts data.
"""

import weakref
from collections.abc import Callable
from typing import Any

from ..errors import logging_our_faults
from ..interpreter import collector
from . import allocator, memory_map, runtime
from .memory_map import MemoryMap, PoolId
from .patches import Patches


class _Captures:
    """PyTorch does not say which blocks a graph uses, so any that was live at capture counts."""

    def __init__(self) -> None:
        self._patches = Patches({"capture_begin": self._begin, "capture_end": self._end})
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        # These blocks were live at the end of some capture. The keys are their addresses.
        self._captured_sizes: dict[int, int] = {}
        self._has_seen_all = False  # No graph was captured while the patches were off.

    def install(self) -> None:
        self._patches.install(runtime.loaded().cuda.CUDAGraph)
        self._has_seen_all = not runtime.started()

    def remove(self) -> None:
        self._patches.remove()
        self._has_seen_all = False

    def blocks_in_use(self, blocks: MemoryMap) -> set[int]:
        """Return the blocks that a live graph may read or write."""
        self._catch_up(blocks)
        if allocator.capturing:
            return set(blocks.sizes)
        if not self._any_is_live():
            return set()
        in_use = set()
        for address, size in blocks.sizes.items():
            if self._captured_sizes.get(address) == size:
                in_use.add(address)
        for segment in blocks.segments:
            if segment.pool:  # A compiled model's outputs are placed anew at each replay.
                in_use.update(segment.blocks)
        return in_use

    def any_may_replay(self) -> bool:
        self._catch_up(memory_map.read())
        return bool(allocator.capturing) or self._any_is_live()

    def pools(self, blocks: MemoryMap) -> list[tuple[PoolId, int]]:
        """Return the pool and the `id` of each live graph."""
        self._catch_up(blocks)
        pools = []
        for graph in self._graphs:
            pool = _pool_of(graph)
            if pool:
                pools.append((pool, id(graph)))
        return pools

    def _catch_up(self, blocks: MemoryMap) -> None:
        """Find the graphs whose capture was not seen."""
        if self._has_seen_all:
            return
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
            self._captured_sizes = {}
        self._captured_sizes.update(blocks.sizes)
        self._graphs.add(graph)

    def _any_is_live(self) -> bool:
        return any(map(_pool_of, self._graphs))


def _pool_of(graph: Any) -> PoolId | None:
    try:
        pool: PoolId = runtime.loaded()._C._CUDAGraph.pool(graph)
    except RuntimeError:  # The graph is new, or has been reset.
        return None
    return pool


captures = _Captures()
