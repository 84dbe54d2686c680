"""Search only as far as it takes to account for every block and every reference to one."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from ..probes import allocator, tensors
from ..probes.shell import Shell, Slot
from . import heap
from .blind_spots import may_hide_referrers
from .blocks import Blocks
from .graph import Graph
from .lots import Lots
from .notes import Notes
from .roots import Roots, Source, thread_locals
from .walk import OutOfTime, Walk

_GLANCE, _LONGER_LOOK = 512, 8192  # objects looked at in a row without finding GPU memory
_MOST_WORKSPACES = 256


@dataclass
class Survey:
    """Valid only inside `surveyed()`."""

    graph: Graph
    blocks: Blocks
    workspaces: set[int]
    unfound: set[int]  # the other blocks that no object was seen to use
    complete: bool  # false if time ran out


@contextlib.contextmanager
def surveyed(
    shell: Shell,
    blocks: Blocks,
    deadline: float = math.inf,
    likeness: Mapping[int, Hashable] | None = None,
) -> Iterator[Survey]:
    """The graph of all that holds these blocks. With `likeness`, some are merged into lots."""
    with tensors.undisturbed():
        roots = Roots(shell)
        notes = Notes(roots.fences)
        lots = None if likeness is None else Lots(notes, blocks.sizes, likeness)
        with contextlib.closing(Walk(notes, blocks.sizes, lots, deadline)) as walk:
            graph, complete = _search(walk, roots, blocks)
            graph.add_unnamed_roots()
            unfound = blocks.sizes.keys() - graph.blocks
            workspaces = blocks.workspaces(unfound)
            yield Survey(graph, blocks, workspaces, unfound - workspaces, complete)


def slots_holding_tensors(shell: Shell, names: list[str]) -> list[Slot]:
    """Where there is no map of blocks: the hidden slots that lead to GPU memory, or with
    `names`, to memory that those variables lead to as well."""
    with allocator.collector_paused(), tensors.undisturbed():
        roots = Roots(shell)
        with contextlib.closing(Walk(Notes(roots.fences), None, None, math.inf)) as walk:
            _start_near(walk, roots)
            walk.resume()
            graph = Graph(walk.notes)
            named = [r for r in graph.roots_from(Source.VARIABLE) if r.label in names]
            holding = (
                graph.roots_holding(graph.blocks_under(named)) if names else graph.roots.values()
            )
            return [root.slot for root in holding if root.slot]


def _search(walk: Walk, roots: Roots, blocks: Blocks) -> tuple[Graph, bool]:
    try:
        for _ in _widening(walk, roots):
            unfound = blocks.sizes.keys() - walk.notes.storage_at.keys()
            if len(unfound) < _MOST_WORKSPACES and unfound == blocks.workspaces(unfound):
                graph = Graph(walk.notes)
                if not graph.unseen and not graph.pinned:
                    return graph, True
                del graph  # or the next stage would find it in the heap
    except OutOfTime as error:
        error.__traceback__ = None  # its frames hold objects that were being looked at
        complete = False
    else:
        complete = True
    return Graph(walk.notes), complete


def _widening(walk: Walk, roots: Roots) -> Iterator[None]:
    """Walk in stages, cheapest first. The caller stops at any `yield` where all is explained.

    If it runs to its end, what is still unexplained has no Python object behind it.
    """
    _start_near(walk, roots)
    yield
    walk.resume(_LONGER_LOOK)
    yield
    heap.sweep_young(walk)
    for root, referents in thread_locals():
        walk.start(root, referents, _GLANCE)
    yield
    if walk.has_time_for_the_heap:
        has_asked_all = heap.climb(walk, roots)
        yield
        if has_asked_all and walk.has_time_for_the_heap and not may_hide_referrers(walk):
            return
    walk.resume()
    yield
    for root, referents in roots.far():
        walk.start(root, referents)
    walk.visit_library_classes()
    yield
    if not walk.has_time_for_the_heap:
        raise OutOfTime
    heap.sweep_everything(walk)


def _start_near(walk: Walk, roots: Roots) -> None:
    for root, referents in roots.near():
        walk.start(root, referents, _GLANCE)
