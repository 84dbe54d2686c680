"""Find who owns each private pool. The allocator releases none of a pool while its owner lives."""

import sys
from typing import Literal, NamedTuple

from ..interpreter import collector
from . import runtime
from .cuda_graphs import captures
from .memory_map import MemoryMap, PoolId

OwnerKind = Literal["compiled", "cuda_graph", "mem_pool"]


class Owners(NamedTuple):
    """The owners of one pool."""

    kind: OwnerKind
    objects: list[int]  # These are the owners' ids.


def owners(blocks: MemoryMap) -> dict[PoolId, Owners]:
    """Return the owners by pool. A pool that is left out has no owners, or has them in C++."""
    by_pool: dict[PoolId, Owners] = {}
    if not blocks.pools:
        return by_pool
    for pool, graph_id in captures.pools(blocks):
        by_pool.setdefault(pool, Owners("cuda_graph", [])).objects.append(graph_id)
    for pool in _pools_of_the_compiler():
        by_pool[pool] = Owners("compiled", [])
    if blocks.pools - by_pool.keys():
        for mem_pool in collector.instances(runtime.loaded().cuda.MemPool):
            by_pool.setdefault(mem_pool.id, Owners("mem_pool", [id(mem_pool)]))
    return by_pool


def _pools_of_the_compiler() -> list[PoolId]:
    """Return the pools of `torch.compile`. All of its graphs on one GPU share one pool."""
    thread_local = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    pools = []
    for container in getattr(thread_local, "tree_manager_containers", {}).values():
        if container.tree_manager is not None:
            pools.append(container.tree_manager.cuda_graphs_thread_pool)
    return pools
