"""Why a tensor must stay where it is. Each function gives the reason for each such tensor."""

import sys
from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet

from ..interpreter.objects import MISSING, class_attribute, descends_from
from ..pytorch import detaching, guards, layouts, tensors
from .snapshot import HeapSnapshot

Reasons = dict[int, str]

CUDA_GRAPH = "a live CUDA graph may read it at its present address"
IN_A_POOL = "it is in a private pool, to which it could not return"
SHARED = "another library or process uses it by its address"
EXPORTED = "C++ code shares it, perhaps by its address"
UNREACHABLE = "only C or C++ code has it, such as an extension or an autograd node"
SPECIAL = "sparse, quantised and subclassed tensors cannot be moved in place"
NOT_DENSE = "before PyTorch 2.12.1, sparse or quantised tensors and bare storages cannot be parked"
BOUND_VIEW = "it is a view that cannot be parted from its base, as after retain_grad()"
SAVED_VIEW = "it is a view that another autograd graph has saved"
TIED = "it shares its elements with a tensor that is not under these names"
GRADIENT = "it is the gradient of a tensor that stays"
HOOKED = "on the CPU it would lose the hooks on its gradient, such as DistributedDataParallel's"
WITH_THE_REST = "it belongs with a tensor that stays"
BLOCK_STAYS = "something else keeps its block, so a copy would only add to the memory in use"

_TAKE_ADDRESSES = ("cupy", "numba.cuda", "warp", "pycuda")


def to_any_move(snapshot: HeapSnapshot) -> Reasons:
    """Every user of a block whose address other code may have."""
    graph = snapshot.graph
    exported = [node for node in snapshot.unseen.from_cpp if may_be_exported(snapshot, node)]
    by_block = dict.fromkeys(snapshot.unseen.blocks | graph.blocks_of(exported), EXPORTED)
    by_block |= dict.fromkeys(_shared_blocks(snapshot), SHARED)
    for segment in snapshot.blocks.segments:
        if segment.pool:
            by_block |= dict.fromkeys(segment.blocks, IN_A_POOL)
    by_block |= dict.fromkeys(snapshot.cuda_graph_blocks - snapshot.parked, CUDA_GRAPH)
    return {node: by_block[at] for at in by_block for node in graph.users.get(at, ())}


def may_be_exported(snapshot: HeapSnapshot, node: int) -> bool:
    """C++ code uses it, and neither autograd nor DDP explains that. Those two follow a move."""
    if node not in snapshot.unseen.from_cpp:
        return False
    if not tensors.reader().requires_grad(snapshot.object(node)):
        return True
    parents = snapshot.index.native_parents.get(node, ())
    if node in snapshot.index.tensors_with_graphs:
        return False
    return snapshot.graph.autograd_nodes.isdisjoint(parents) and not _ddp_above(snapshot, [node])


def _ddp_above(snapshot: HeapSnapshot, nodes: Iterable[int]) -> list[int]:
    above = filter(snapshot.is_module, snapshot.above_in_python(nodes))
    name = "DistributedDataParallel"
    return [node for node in above if descends_from(snapshot.object(node), "torch", name)]


def _shared_blocks(snapshot: HeapSnapshot) -> Iterator[int]:
    index, graph = snapshot.index, snapshot.graph
    for storage, node in {storage: node for node, storage in index.storage_of.items()}.items():
        address = index.block_of[node]
        if address not in snapshot.parked and not guards.owns_its_block(snapshot.object(storage)):
            yield address
    # A consumer of `__cuda_array_interface__` keeps the tensor, and CuPy's does so unseen.
    if any(name in sys.modules for name in _TAKE_ADDRESSES):
        yield from graph.blocks_of(snapshot.unseen.from_python)
    classes = {id(type(value)): type(value) for value in map(snapshot.object, graph.children)}
    consumers = {key for key, cls in classes.items() if _is_a_device_array(cls)}
    if consumers:
        arrays = [node for node in graph.children if id(type(snapshot.object(node))) in consumers]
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


def to_a_new_layout(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    """A subclass's attributes stay with it, as the scales of a 4-bit weight must."""
    index, reasons = snapshot.index, {}
    for node in moving & index.base_of.keys():
        if not detaching.can_detach(snapshot.detachment(node)):
            reasons[node] = BOUND_VIEW
    if index.special_tensors:
        special = snapshot.above_in_python(moving) & index.special_tensors
        reasons |= dict.fromkeys(snapshot.below_in_python(special) & moving, SPECIAL)
    return reasons


def hooked_weights(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    """A change of device gives a weight a new gradient accumulator, without the old one's hooks."""
    index, graph = snapshot.index, snapshot.graph
    weights = {node for node in moving if snapshot.is_weight(node)}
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
    index, reasons = snapshot.index, {}
    for node in changing & index.base_of.keys():
        users = set(index.native_parents.get(node, ())) - {index.gradient_of.get(node)}
        if not users <= dying or node in snapshot.unseen.from_cpp:
            reasons[node] = SAVED_VIEW
    return reasons


def to_a_round_trip(
    snapshot: HeapSnapshot, moving: AbstractSet[int], freed: AbstractSet[int]
) -> Reasons:
    return {node: BLOCK_STAYS for node in moving if snapshot.index.block_of[node] not in freed}


def to_another_device(
    snapshot: HeapSnapshot, moving: AbstractSet[int], dying: AbstractSet[int]
) -> Reasons:
    """What would be parted from a tensor that stays on the card."""
    index, graph, reasons = snapshot.index, snapshot.graph, {}
    for node in moving & index.gradient_of.keys():
        if index.gradient_of[node] not in moving and index.gradient_of[node] not in dying:
            reasons[node] = GRADIENT
    for address in graph.blocks_of(moving):
        users = graph.users[address]
        if len(users) == 1:
            continue
        staying = {
            n for n in users if n not in moving and n not in dying and _is_named(snapshot, n)
        }
        if not staying:
            continue
        here = [node for node in users if node in staying or node in moving]
        is_readable = staying.isdisjoint(index.special_tensors)
        for group in layouts.overlapping(snapshot.layouts(here)) if is_readable else [here]:
            if not staying.isdisjoint(group):
                # To ask for a view on another device is to ask for a copy, as `.cpu()` gives.
                tied = [n for n in group if n not in staying and n not in index.base_of]
                reasons.update(dict.fromkeys(tied, TIED))
    return reasons


def with_their_models(snapshot: HeapSnapshot, moving: AbstractSet[int], left: Reasons) -> Reasons:
    """A model on two devices cannot run. So if one of its tensors stays, all do. The same goes for
    an optimizer, and for a tensor with its gradient, its views or its inner tensors."""
    index = snapshot.index
    # A saved view is some step's activation, and a model runs without it.
    staying = [n for n, reason in left.items() if reason != SAVED_VIEW or n in index.gradient_of]
    wholes = [
        node
        for node in snapshot.above_in_python(staying)
        if node in index.tensors or snapshot.is_module(node) or snapshot.is_optimizer(node)
    ]
    parts = snapshot.below_in_python(wholes)
    parts.update(view for view, base in index.base_of.items() if base in left)
    return dict.fromkeys(parts & moving, WITH_THE_REST)


def _is_named(snapshot: HeapSnapshot, node: int) -> bool:
    """Whether the user can get at this tensor, unlike a graph's own or a view's base."""
    index = snapshot.index
    if node not in index.tensors:
        return False
    native_parents = len(index.native_parents.get(node, ()))
    return node in index.gradient_of or len(index.parents_of(node)) > native_parents
