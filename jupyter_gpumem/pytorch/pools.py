"""Who owns each private pool. The allocator gives none of a pool back while its owner lives."""

import sys
from typing import Literal, NamedTuple

from ..interpreter import collector
from . import runtime
from .cuda_graphs import captures
from .memory_map import MemoryMap, PoolId

OwnerKind = Literal["compiled", "cuda_graph", "mem_pool"]


class Owners(NamedTuple):
    """Those of one pool."""

    kind: OwnerKind
    objects: list[int]  # their ids


def owners(blocks: MemoryMap) -> dict[PoolId, Owners]:
    """A pool that is not here has lost its owners, or has them in C++."""
    found: dict[PoolId, Owners] = {}
    if not blocks.pools:
        return found
    for pool, graph in captures.pools(blocks):
        found.setdefault(pool, Owners("cuda_graph", [])).objects.append(graph)
    for pool in _compilers_pools():
        found[pool] = Owners("compiled", [])
    if blocks.pools - found.keys():
        for each in collector.instances(runtime.loaded().cuda.MemPool):
            found.setdefault(each.id, Owners("mem_pool", [id(each)]))
    return found


def _compilers_pools() -> list[PoolId]:
    """`torch.compile` has one for each card, which all its graphs share."""
    local = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    managers = [
        each.tree_manager for each in getattr(local, "tree_manager_containers", {}).values()
    ]
    return [each.cuda_graphs_thread_pool for each in managers if each is not None]
