"""Decide which tensors must stay where they are. Each rule maps such tensors to the reason."""

import sys
from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet

from ..interpreter.objects import MISSING, class_attribute, descends_from
from ..pytorch import detaching, guards, layouts, tensors
from .snapshot import HeapSnapshot

Reasons = dict[int, str]

# A report puts one of these reasons after the name of what stayed.
CUDA_GRAPH = "a live CUDA graph may read it at its present address"
IN_A_POOL = "it is in a private memory pool, and could not be put back there"
SHARED = "another library or process uses it by its address"
EXPORTED = "C++ code shares it, and may use it by its address"
UNREACHABLE = "only C or C++ code refers to it, such as an extension or an autograd node"
SPECIAL = "sparse, quantised and subclassed tensors cannot be moved in place"
NOT_DENSE = "before PyTorch 2.12.1, sparse or quantised tensors and bare storages cannot be parked"
BOUND_VIEW = "it is a view that cannot be detached from its base, for example after retain_grad()"
SAVED_VIEW = "it is a view that another autograd graph has saved"
TIED = "it shares its elements with a tensor that you did not name"
GRADIENT = "it is the gradient of a tensor that stays"
HOOKED = "on the CPU it would lose the hooks on its gradient, such as DistributedDataParallel's"
WITH_THE_REST = "it belongs with a tensor that stays"
BLOCK_STAYS = "something else uses the same memory, so a copy would only take more"

_LIBRARIES_THAT_TAKE_ADDRESSES = ("cupy", "numba.cuda", "warp", "pycuda")


def to_any_move(snapshot: HeapSnapshot) -> Reasons:
    """A block cannot move if other code may have its address."""
    graph = snapshot.graph
    exported = [node for node in snapshot.unseen.from_cpp if may_be_exported(snapshot, node)]
    by_block = dict.fromkeys(snapshot.unseen.blocks | graph.blocks_of(exported), EXPORTED)
    by_block |= dict.fromkeys(_shared_blocks(snapshot), SHARED)
    for segment in snapshot.blocks.segments:
        if segment.pool:
            by_block |= dict.fromkeys(segment.blocks, IN_A_POOL)
    by_block |= dict.fromkeys(snapshot.cuda_graph_blocks - snapshot.parked, CUDA_GRAPH)
    reasons = {}
    for address, reason in by_block.items():
        for node in graph.users.get(address, ()):
            reasons[node] = reason
    return reasons


def may_be_exported(snapshot: HeapSnapshot, node: int) -> bool:
    """Whether C++ code other than autograd or DDP uses the tensor. Those two follow a move."""
    if node not in snapshot.unseen.from_cpp:
        return False
    if not tensors.reader().requires_grad(snapshot.object(node)):
        return True
    if node in snapshot.index.tensors_with_graphs:
        return False
    parents = snapshot.index.native_parents.get(node, ())
    return snapshot.graph.autograd_nodes.isdisjoint(parents) and not _ddp_above(snapshot, [node])


def _ddp_above(snapshot: HeapSnapshot, nodes: Iterable[int]) -> list[int]:
    above = snapshot.above_in_python(nodes) & snapshot.modules
    name = "DistributedDataParallel"
    return [node for node in above if descends_from(snapshot.object(node), "torch", name)]


def _shared_blocks(snapshot: HeapSnapshot) -> Iterator[int]:
    index = snapshot.index
    graph = snapshot.graph
    one_user_of = {storage: node for node, storage in index.storage_of.items()}
    for storage, node in one_user_of.items():
        address = index.block_of[node]
        if address not in snapshot.parked and not guards.owns_its_block(snapshot.object(storage)):
            yield address
    # A consumer of `__cuda_array_interface__` keeps the tensor. CuPy hides that reference.
    if any(name in sys.modules for name in _LIBRARIES_THAT_TAKE_ADDRESSES):
        yield from graph.blocks_of(snapshot.unseen.from_python)
    arrays = snapshot.instances(_is_a_device_array)
    yield from graph.blocks_of(snapshot.below_in_python(arrays))


def _is_a_device_array(cls: type) -> bool:
    has_interface = class_attribute(cls, "__cuda_array_interface__") is not MISSING
    return has_interface and not issubclass(cls, tensors.reader().tensor_type)


def to_parking(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    """Where a guard cannot be lifted, each user of a block must be able to take a new storage."""
    if guards.can_be_lifted():
        return {}
    index = snapshot.index
    reasons = dict.fromkeys(moving - index.tensors, NOT_DENSE)
    for node in moving & index.special_tensors:
        if snapshot.object(node).is_quantized or snapshot.object(node).is_nested:
            reasons[node] = NOT_DENSE
    return reasons


def bound_views(snapshot: HeapSnapshot, nodes: Iterable[int]) -> Reasons:
    """PyTorch does not let some views be detached in place."""
    reasons = {}
    for node in nodes:
        if not detaching.can_detach(snapshot.detachment(node)):
            reasons[node] = BOUND_VIEW
    return reasons


def to_a_new_layout(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    """A subclass's attributes stay with it, as the scales of a 4-bit weight must."""
    index = snapshot.index
    reasons = bound_views(snapshot, moving & index.base_of.keys())
    if index.special_tensors:
        special = snapshot.above_in_python(moving) & index.special_tensors
        reasons |= dict.fromkeys(snapshot.below_in_python(special) & moving, SPECIAL)
    return reasons


def hooked_weights(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    """A change of device gives a weight a new gradient accumulator, without the old one's hooks."""
    index = snapshot.index
    graph = snapshot.graph
    weights = snapshot.weights.intersection(moving)
    hooked = snapshot.below_in_python(_ddp_above(snapshot, weights)) & weights
    for node in weights:
        in_graphs = graph.autograd_nodes.intersection(index.native_parents.get(node, ()))
        for parent in in_graphs:
            is_accumulator = type(snapshot.object(parent)).__name__ == "AccumulateGrad"
            if is_accumulator and not graph.autograd_nodes.issuperset(graph.parents[parent]):
                hooked.add(node)
    return dict.fromkeys(hooked, HOOKED)


def saved_views(
    snapshot: HeapSnapshot, changing: AbstractSet[int], dying: AbstractSet[int]
) -> Reasons:
    """A view can leave its base only if nothing in C++ will still use it."""
    index = snapshot.index
    reasons = {}
    for node in changing & index.base_of.keys():
        users = set(index.native_parents.get(node, ())) - {index.gradient_of.get(node)}
        if not users <= dying or node in snapshot.unseen.from_cpp:
            reasons[node] = SAVED_VIEW
    return reasons


def to_a_round_trip(
    snapshot: HeapSnapshot, moving: AbstractSet[int], freed: AbstractSet[int]
) -> Reasons:
    """A copy is pointless unless the old block is freed."""
    return {node: BLOCK_STAYS for node in moving if snapshot.index.block_of[node] not in freed}


def to_another_device(
    snapshot: HeapSnapshot, moving: AbstractSet[int], dying: AbstractSet[int]
) -> Reasons:
    """A tensor cannot go to the CPU without the tensors that it is tied to."""
    reasons = {}
    for gradient, owner in snapshot.index.gradient_of.items():
        if gradient in moving and owner not in moving and owner not in dying:
            reasons[gradient] = GRADIENT
    for address in snapshot.graph.blocks_of(moving):
        users = snapshot.graph.users[address]
        if len(users) > 1:
            reasons |= dict.fromkeys(_tied_users(snapshot, users, moving, dying), TIED)
    return reasons


def _tied_users(
    snapshot: HeapSnapshot, users: list[int], moving: AbstractSet[int], dying: AbstractSet[int]
) -> set[int]:
    """Return the moving users of one block that share elements with a user that stays."""
    staying = set()
    for node in users:
        if node not in moving and node not in dying and _is_named(snapshot, node):
            staying.add(node)
    if not staying:
        return set()

    involved = [node for node in users if node in staying or node in moving]
    groups = [involved]  # The layout of a special tensor is unknown, so it may overlap any other.
    if staying.isdisjoint(snapshot.index.special_tensors):
        groups = layouts.overlapping(snapshot.layouts(involved))
    tied = set()
    for group in groups:
        if not staying.isdisjoint(group):
            # A view may move anyway. It becomes a copy, as it would with `.cpu()`.
            tied.update([node for node in group if node not in snapshot.index.base_of])
    return tied - staying


def with_their_models(snapshot: HeapSnapshot, moving: AbstractSet[int], left: Reasons) -> Reasons:
    """A model on two devices cannot run, so all its tensors stay if one does.

    The same is true of an optimizer, and of a tensor with its gradient, views and inner tensors.
    """
    if not left:
        return {}
    index = snapshot.index
    staying = []
    for node, reason in left.items():
        # A saved view is an activation of some step, and the model runs without it.
        if reason != SAVED_VIEW or node in index.gradient_of:
            staying.append(node)
    above = snapshot.above_in_python(staying)
    wholes = above & (index.tensors | snapshot.modules | snapshot.optimizers)
    parts = snapshot.below_in_python(wholes)
    parts.update(view for view, base in index.base_of.items() if base in left)
    return dict.fromkeys(parts & moving, WITH_THE_REST)


def _is_named(snapshot: HeapSnapshot, node: int) -> bool:
    """Whether Python code can reach this tensor. It cannot if only a graph or a view holds it."""
    index = snapshot.index
    if node not in index.tensors:
        return False
    native_parents = len(index.native_parents.get(node, ()))
    return node in index.gradient_of or len(index.parents_of(node)) > native_parents
