"""Search only as far as it takes to account for every block and every reference to one."""

import contextlib
import gc
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..errors import GpumemError
from ..probes import allocator, pytorch, tensors
from ..probes.allocator import Segment
from ..probes.shell import Shell, Slot
from ..units import MIB
from . import heap
from .graph import Graph
from .roots import Roots, Source, thread_locals
from .walk import OutOfTime, Walk

_GLANCE, _LONGER_LOOK = 512, 8192  # objects looked at in a row without finding GPU memory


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
            _start_near(walk, roots)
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
        if not walk.has_time_for_the_heap:
            raise OutOfTime
        heap.sweep_everything(walk)
    except OutOfTime as error:
        error.__traceback__ = None  # its frames hold objects that were being looked at
        complete = False
    else:
        complete = True
    return Graph(walk), complete


def _widening(walk: Walk, roots: Roots) -> Iterator[None]:
    """Walk in stages, cheapest first, and pause after each."""
    _start_near(walk, roots)
    yield
    walk.resume(_LONGER_LOOK)
    yield
    heap.sweep_young(walk)
    for root, referents in thread_locals():
        walk.start(root, referents, _GLANCE)
    yield
    if walk.has_time_for_the_heap:
        heap.climb(walk, roots)
        yield
    walk.resume()
    yield
    for root, referents in roots.namespaces():
        walk.start(root, referents)
    for root, value in roots.machinery():
        walk.start(root, gc.get_referents(value))
    walk.visit_library_classes()
    yield


def _start_near(walk: Walk, roots: Roots) -> None:
    for root, referents in roots.near():
        walk.start(root, referents, _GLANCE)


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
