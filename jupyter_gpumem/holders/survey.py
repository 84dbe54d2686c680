"""Search only as far as it takes to account for every block and every reference to one."""

import contextlib
import gc
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

from ..errors import GpumemError
from ..probes import allocator, pytorch, tensors
from ..probes.allocator import Segment
from ..probes.shell import Shell, Slot
from ..units import MIB
from .graph import Graph
from .roots import Roots, Source
from .walk import OutOfTime, Walk

_GLANCE, _LONGER_LOOK = 512, 8192  # objects looked at in a row without finding GPU memory
_MOST_YOUNG_OBJECTS = 50_000
_MOST_REFERRER_SEARCHES = 16


@dataclass
class Survey:
    """Valid only inside `surveyed()`."""

    graph: Graph
    segments: list[Segment]
    sizes: dict[int, int]  # of every allocated block, by address
    blocks_on: dict[int, dict[int, int]]  # the same, by card
    workspaces: set[int]
    unfound: set[int]  # the other blocks that no object was seen to use
    complete: bool  # false if time ran out

    def bytes_of(self, blocks: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, blocks))


def obstacle() -> str | None:
    """Why holders cannot be looked for, if they cannot."""
    if pytorch.started() and allocator.backend() != "native":
        return f"PyTorch's {allocator.backend()} allocator gives no map of its blocks"
    return allocator.blind_spot()


@contextlib.contextmanager
def surveyed(shell: Shell, seconds: float = math.inf) -> Iterator[Survey]:
    """The graph of all that holds GPU memory. CUDA must have started."""
    deadline = time.monotonic() + seconds
    with allocator.collector_paused(), tensors.undisturbed():
        segments = allocator.segments()
        if segments is None:
            reason = obstacle() or "this allocator gives no map of its blocks"
            raise GpumemError(f"Cannot tell what holds the memory: {reason}.")
        blocks_on = allocator.live_blocks(segments)
        sizes = {address: n for blocks in blocks_on.values() for address, n in blocks.items()}
        roots = Roots(shell)
        walk = Walk(tensors.reader(), sizes, roots.fences, deadline)
        try:
            graph, complete = _search(walk, roots, segments, sizes)
            graph.add_unnamed_roots()
            unfound = sizes.keys() - graph.blocks
            workspaces = _workspaces(segments, unfound)
            yield Survey(
                graph, segments, sizes, blocks_on, workspaces, unfound - workspaces, complete
            )
        finally:
            walk.close()
            segments.clear()


def slots_holding_tensors(shell: Shell, names: list[str]) -> list[Slot]:
    """Where there is no map of blocks: the hidden slots that lead to GPU memory, or with
    `names`, to memory that those variables lead to as well."""
    with allocator.collector_paused(), tensors.undisturbed():
        roots = Roots(shell)
        walk = Walk(tensors.reader(), None, roots.fences, math.inf)
        try:
            _start_all(walk, roots, near=True)
            walk.resume()
            graph = Graph(walk)
            named = [r for r in graph.roots_from(Source.VARIABLE) if r.label in names]
            holding = (
                graph.roots_holding(graph.blocks_under(named)) if names else graph.roots.values()
            )
            return [root.slot for root in holding if root.slot]
        finally:
            walk.close()


def _search(
    walk: Walk, roots: Roots, segments: list[Segment], sizes: dict[int, int]
) -> tuple[Graph, bool]:
    try:
        for _ in _widening(walk, roots):
            unfound = sizes.keys() - walk.storage_at.keys()
            if len(unfound) < 256 and unfound == _workspaces(segments, unfound):
                graph = Graph(walk)
                if not graph.unseen and not graph.pinned:
                    return graph, True
                del graph  # or the next stage would find it in the heap
        _whole_heap(walk)
    except OutOfTime as error:
        error.__traceback__ = None  # its frames hold objects that were being looked at
        complete = False
    else:
        complete = True
    return Graph(walk), complete


def _widening(walk: Walk, roots: Roots) -> Iterator[None]:
    """Walk in stages, cheapest first, and pause after each."""
    _start_all(walk, roots, near=True)
    yield
    walk.resume(_LONGER_LOOK)
    yield
    # A cycle that waits for the collector is usually young.
    young = _tracked_objects(0, 1)
    if len(young) < _MOST_YOUNG_OBJECTS:
        walk.sweep(young, _LONGER_LOOK)
    young.clear()
    yield
    _start_all(walk, roots, near=False)
    walk.visit_library_classes()
    yield
    walk.resume()
    yield


def _start_all(walk: Walk, roots: Roots, near: bool) -> None:
    for root, referents in roots.near() if near else roots.far():
        walk.start(root, referents, _GLANCE if near else None)
    for root, value in () if near else roots.machinery():
        walk.start(root, gc.get_referents(value))


def _whole_heap(walk: Walk) -> None:
    walk.sweep(_tracked_objects(None))
    walk.visit_library_classes()
    # The arguments of a callback that C code keeps are in a tuple, which the sweep has left out.
    unseen = Graph(walk).unseen
    if 0 < len(unseen) <= _MOST_REFERRER_SEARCHES:
        referrers = gc.get_referrers(*map(walk.objects.__getitem__, unseen))
        walk.sweep([each for each in referrers if type(each) is tuple])


def _tracked_objects(*generations: int | None) -> list[Any]:
    """What the collector tracks, but no tuples: a second reference to one that another thread is
    still filling makes that thread fail. All of it runs in C, so no thread can come between."""
    found: list[Any] = []
    fill: Iterator[Any] = filter(None, map(found.extend, map(gc.get_objects, generations)))
    no_tuples = compress(found, map(is_not, map(type, found), repeat(tuple)))
    return list(chain(fill, no_tuples, iter(found.clear, None)))


def _workspaces(segments: list[Segment], unfound: set[int]) -> set[int]:
    """The blocks that no object holds and that have the exact size of a cuBLAS workspace."""
    if not unfound:
        return set()
    sizes = allocator.workspace_sizes()
    found = [
        (segment["device"], block["requested_size"], block["address"])
        for segment in segments
        for block in segment["blocks"]
        if block["address"] in unfound and block["requested_size"] in sizes
    ]
    # Tensors have round sizes too. There is one workspace for forward and one for backward.
    copies = Counter((device, size) for device, size, _ in found)
    return {address for device, size, address in found if size % MIB or copies[device, size] <= 2}
