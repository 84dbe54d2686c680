"""Search the heap for the storages that may move between the GPU and CPU RAM."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..holders import obstacles
from ..holders.roots import Source
from ..holders.snapshot import HeapSnapshot
from . import addresses


class Survey(NamedTuple):
    """The blocks of one snapshot, by whether they may move."""

    movable: dict[int, Any]  # This has each block's storage, by the block's address.
    fixed: dict[int, str]  # This has the reason why each of the other blocks stays.


def of(snapshot: HeapSnapshot) -> Survey:
    unfound = snapshot.blocks.sizes.keys() - snapshot.graph.users.keys()
    fixed = dict.fromkeys(unfound, obstacles.UNREACHABLE)
    for node, reason in obstacles.to_any_move(snapshot).items():
        fixed[snapshot.index.block_of[node]] = reason
    variables = list(snapshot.namespace.values())
    for address in addresses.blocks_pointed_at(variables, snapshot.blocks.sizes):
        fixed[address] = obstacles.SHARED

    movable = {}
    for address in _most_wanted_first(snapshot, snapshot.blocks.sizes.keys() - fixed.keys()):
        storage = snapshot.object(snapshot.index.storage_of[snapshot.graph.users[address][0]])
        if addresses.is_known_to_others(storage):
            fixed[address] = obstacles.SHARED
        else:
            movable[address] = storage
    return Survey(movable, fixed)


def _most_wanted_first(snapshot: HeapSnapshot, blocks: Iterable[int]) -> list[int]:
    """Weights come first. What no variable has, such as a traceback's tensors, comes last.

    Among equals, those that are on the GPU already come first.
    """
    graph = snapshot.graph
    in_variables = graph.blocks_under(map(id, graph.roots_from(Source.VARIABLE)))

    def rank(address: int) -> tuple[bool, bool, bool, int]:
        is_weight = any(map(snapshot.is_weight, graph.users[address]))
        return address not in in_variables, not is_weight, address in snapshot.spilled, address

    return sorted(blocks, key=rank)
