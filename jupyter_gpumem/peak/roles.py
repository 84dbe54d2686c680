"""Decide what each block of a moment was for.

A search of the heap gives the role of a block that exists when the span begins or ends. The role of
any other block follows from the phase that allocated it, and from how long it lived.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..holders.search import Search
from ..holders.snapshot import HeapSnapshot
from ..pytorch import memory_map, runtime, stacks, tensors
from ..pytorch.stacks import Phase, Stack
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
from .ownership import StateBlock, state_tensors
from .record import Capture, PeakRecord
from .replay import Lifetime, LiveBlock


@dataclass
class HeapRoles:
    """The roles that one search of the heap found, and the sizes of those blocks, by address."""

    roles: dict[int, str] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    optimizer_state: list[StateBlock] = field(default_factory=list)


@dataclass(slots=True)
class BlockUse:
    """A block with its role."""

    block: LiveBlock
    bytes: int
    role: str
    is_earlier: bool  # The block was allocated before the span.


def in_the_heap(search: Search) -> HeapRoles:
    snapshot = search.snapshot
    attribution = search.attribution
    roles = {}
    for share in attribution.shares:
        for address, node in share.blocks.items():
            if attribution.role[node] in MODEL_ROLES:
                roles[address] = attribution.role[node]
    weights = []
    for node in snapshot.index.block_of.keys() & attribution.role.keys():
        # The attribution may have reached a weight's block through a graph or an alias first.
        if snapshot.is_weight(node):
            weights.append(node)
            roles[snapshot.index.block_of[node]] = PARAMETERS
    optimizer_state = _optimizer_state_in_the_heap(snapshot, weights)
    for block in optimizer_state:
        roles.setdefault(block.address, OPTIMIZER_STATE)
    for address in snapshot.workspaces:
        roles[address] = WORKSPACES
    sizes = {address: snapshot.blocks.sizes[address] for address in roles}
    return HeapRoles(roles, sizes, optimizer_state)


def _optimizer_state_in_the_heap(snapshot: HeapSnapshot, weights: list[int]) -> list[StateBlock]:
    """An optimizer's state has the weights as its keys, so it is among their parents."""
    parents: set[int] = set()
    for node in weights:
        parents.update(snapshot.graph.parents[node])
    blocks = []
    for parent in parents:
        for weight, tensor in state_tensors(snapshot.object(parent)):
            address = snapshot.index.block_of.get(id(tensor))
            storage = tensors.reader().gpu_storage(tensor)
            if address is not None and storage is not None:
                blocks.append(StateBlock(id(weight), address, storage.nbytes()))
    return blocks


def assign(
    capture: Capture, record: PeakRecord, at_the_start: HeapRoles, at_the_end: HeapRoles
) -> list[BlockUse]:
    """Give each block of the moment its role and its size."""
    uses = []
    for block in capture.moment.blocks:
        before = record.blocks_before.get(block.address)
        if before and _is_the_same_block(block, before, capture):
            block.size = before.size
            role = at_the_start.roles.get(block.address, EARLIER)
            uses.append(BlockUse(block, _size(block), role, is_earlier=True))
            continue
        if block.is_still_alive and at_the_end.sizes.get(block.address) == _size(block):
            role = at_the_end.roles[block.address]
        elif record.lacks_stacks:
            role = UNKNOWN
        else:
            role = _role_by_phase(block)
        uses.append(BlockUse(block, _size(block), role, is_earlier=False))
    _find_gradients(uses)
    _find_optimizer_state(uses)
    if capture.allocated is not None:
        _share_the_rounding(uses, capture.allocated)
    return uses


def _size(block: LiveBlock) -> int:
    if block.size is None:
        return memory_map.block_size(block.requested)
    return block.size


def _is_the_same_block(block: LiveBlock, before: LiveBlock, capture: Capture) -> bool:
    """`before` is the block that had this address when the span began."""
    if block.is_recorded or block.requested != before.requested:
        return False
    # If the history does not reach the start, a new block's allocation may have dropped out of it.
    return capture.reaches_the_start or block.stack == before.stack


def is_cudnns_search(block: LiveBlock) -> bool:
    """Under `cudnn.benchmark`, each new shape takes one large block to try algorithms in."""
    is_in_a_pass = block.phase in (Phase.FORWARD, Phase.BACKWARD)
    return block.is_scratch and is_in_a_pass and runtime.loaded().backends.cudnn.benchmark


def _role_by_phase(block: LiveBlock) -> str:
    # Lightning frees cuBLAS's workspaces as it ends. A size that is not round gives them away.
    if block.requested % MIB and block.requested in memory_map.workspace_sizes():
        return WORKSPACES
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
    if block.phase is Phase.FORWARD or block.is_freed_in_backward:
        return ACTIVATIONS
    return OTHER


def _find_gradients(uses: list[BlockUse]) -> None:
    """Tell gradients from the backward pass's temporaries.

    A gradient lasts through its pass, and has the size of a weight that has no gradient yet.
    """
    has_weights = False
    missing_gradients: Counter[int] = Counter()  # This counts them by their size.
    candidates = []
    for use in uses:
        if use.role == PARAMETERS:
            has_weights = True
            missing_gradients[use.block.requested] += 1
        elif use.role == GRADIENTS:
            missing_gradients[use.block.requested] -= 1
        elif use.role == BACKWARD and use.block.lifetime > Lifetime.SHORT:
            candidates.append(use)
    for use in sorted(candidates, key=lambda use: -use.block.lifetime):
        is_of_a_plain_tensor = not has_weights and use.block.lifetime is Lifetime.LONGER
        if missing_gradients[use.block.requested] > 0 or is_of_a_plain_tensor:
            use.role = GRADIENTS
            missing_gradients[use.block.requested] -= 1


def _find_optimizer_state(uses: list[BlockUse]) -> None:
    """Find the state of an optimizer that is not PyTorch's, if it is gone by the end of the span.

    One line under a `step()` allocates such state in the sizes of the weights, and it outlives the
    step. Blocks that all have one size may match a weight by chance, so they do not count.
    """
    weight_sizes = {use.block.requested for use in uses if use.role == PARAMETERS}
    by_stack: defaultdict[Stack, list[BlockUse]] = defaultdict(list)
    for use in uses:
        if use.role == OTHER and use.block.outlives_its_step:
            by_stack[use.block.stack].append(use)
    for stack, candidates in by_stack.items():
        sizes = {use.block.requested for use in candidates}
        is_like_the_weights = len(sizes) > 1 and sizes <= weight_sizes
        if is_like_the_weights and any(frame.function == "step" for frame in stack):
            for use in candidates:
                use.role = OPTIMIZER_STATE


def _share_the_rounding(uses: list[BlockUse], allocated: int) -> None:
    """Spread the bytes that the events do not explain over the blocks that may have them.

    The allocator rounds a large block up by as much as 1 MiB, and no event says which it rounded.
    The likeliest are those that are not a multiple of 2 MiB.
    """
    missing = allocated - sum(use.bytes for use in uses)
    large = [use for use in uses if use.block.size is None and use.bytes > memory_map.SMALL_BLOCK]
    rounded = [use for use in large if use.bytes % (2 * MIB)]
    if missing > len(rounded) * MIB:
        rounded = large
    if 0 < missing <= len(rounded) * MIB:
        for number, use in enumerate(rounded):
            # Adding `number` spreads the remainder, so that the shares sum to `missing`.
            use.bytes += (missing + number) // len(rounded)
