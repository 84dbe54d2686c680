"""What each block was for.

A search of the heap tells that for a block that is there as the span begins or ends. For the
others it follows from the phase that allocated the block, and from how long it lived.
"""

from collections import Counter
from dataclasses import dataclass

from ..holders.search import Search
from ..pytorch import memory_map, runtime, stacks
from ..pytorch.stacks import Phase
from ..results.holders import GRADIENTS, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ..results.watched import (
    ACTIVATIONS,
    BACKWARD,
    EARLIER,
    OPTIMIZER_STEP,
    OTHER,
    UNKNOWN,
    WORKSPACES,
)
from ..units import MIB
from .record import Capture
from .replay import Lifetime, LiveBlock
from .watch import Watch

Roles = dict[int, tuple[str, int]]  # by a block's address: its role and its size


@dataclass(slots=True)
class Part:
    """A block with its role."""

    block: LiveBlock
    bytes: int
    role: str
    is_earlier: bool


def in_the_heap(search: Search) -> Roles:
    snapshot, found = search.snapshot, {}
    for share in search.attribution.shares:
        for address, node in share.blocks.items():
            if (role := search.attribution.role[node]) in MODEL_ROLES:
                found[address] = role
    for node in snapshot.index.block_of.keys() & search.attribution.role.keys():
        if snapshot.is_weight(node):  # a graph or a plain alias may have been met first
            found[snapshot.index.block_of[node]] = PARAMETERS
    found |= dict.fromkeys(snapshot.workspaces, WORKSPACES)
    return {address: (role, snapshot.blocks.sizes[address]) for address, role in found.items()}


def parts_of(capture: Capture, watch: Watch, at_the_end: Roles) -> list[Part]:
    parts = [_part(block, capture, watch, at_the_end) for block in capture.moment.blocks]
    _find_gradients(parts)
    if capture.level is not None:
        _share_the_rounding(parts, capture.level)
    return parts


def _part(block: LiveBlock, capture: Capture, watch: Watch, at_the_end: Roles) -> Part:
    before = None if block.is_recorded else watch.record.baseline.get(block.address)
    is_the_same = before and (capture.is_whole or before.stack == block.stack)
    if before and is_the_same and before.requested == block.requested:
        block.size = before.size
        role, _ = watch.roles_before.get(block.address, (EARLIER, 0))
        return Part(block, block.size or 0, role, is_earlier=True)
    size = block.size or memory_map.block_size(block.requested)
    role, size_at_the_end = at_the_end.get(block.address, ("", 0))
    if not (block.is_still_alive and size == size_at_the_end):
        role = UNKNOWN if watch.record.lacks_stacks else _by_phase(block)
    return Part(block, size, role, is_earlier=False)


def is_cudnns_search(block: LiveBlock) -> bool:
    """Under `cudnn.benchmark`, each new shape takes one large block to try algorithms in."""
    is_in_a_pass = block.phase in (Phase.FORWARD, Phase.BACKWARD)
    return block.is_scratch and is_in_a_pass and runtime.loaded().backends.cudnn.benchmark


def _by_phase(block: LiveBlock) -> str:
    if block.requested % MIB and block.requested in memory_map.workspace_sizes():
        return WORKSPACES  # Lightning frees them as it ends
    if is_cudnns_search(block):
        return WORKSPACES
    if block.phase is Phase.LOADING:
        return PARAMETERS
    if block.phase is Phase.BACKWARD:
        return BACKWARD
    if block.phase is Phase.OPTIMIZER:
        is_state = stacks.makes_optimizer_state(block.stack)
        if is_state is None:
            is_state = block.lifetime is Lifetime.LONGER
        return OPTIMIZER_STATE if is_state else OPTIMIZER_STEP
    return ACTIVATIONS if block.phase is Phase.FORWARD or block.ends_in_backward else OTHER


def _find_gradients(parts: list[Part]) -> None:
    """A gradient lasts through its pass, and has the size of a weight that has none yet."""
    weights = Counter(each.block.requested for each in parts if each.role == PARAMETERS)
    wanted = weights - Counter(each.block.requested for each in parts if each.role == GRADIENTS)
    made = [p for p in parts if p.role == BACKWARD and p.block.lifetime > Lifetime.SHORT]
    for part in sorted(made, key=lambda each: -each.block.lifetime):
        is_of_a_plain_tensor = not weights and part.block.lifetime is Lifetime.LONGER
        if wanted[part.block.requested] > 0 or is_of_a_plain_tensor:
            part.role = GRADIENTS
            wanted[part.block.requested] -= 1


def _share_the_rounding(parts: list[Part], level: int) -> None:
    """The allocator adds a rest of up to 1 MiB to a large block, and no event says to which."""
    missing = level - sum(each.bytes for each in parts)
    large = [p for p in parts if p.block.size is None and p.bytes > memory_map.SMALL_BLOCK]
    uneven = [each for each in large if each.bytes % (2 * MIB)]
    takers = uneven if missing <= len(uneven) * MIB else large
    if 0 < missing <= len(takers) * MIB:
        for number, part in enumerate(takers):
            part.bytes += (missing + number) // len(takers)
