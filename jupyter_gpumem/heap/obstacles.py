"""Why a tensor must stay where it is. Each function gives the reason for each such tensor."""

from collections.abc import Set as AbstractSet

from ..pytorch import detaching, layouts, tensors
from .snapshot import HeapSnapshot

Reasons = dict[int, str]

CUDA_GRAPH = "a live CUDA graph may read it at its present address"
SPECIAL = "sparse, quantised and subclassed tensors cannot be moved in place"
EXPORTED = "code outside Python uses it, perhaps by its address"
BOUND_VIEW = "it is a view that cannot be parted from its base, as after retain_grad()"
SAVED_VIEW = "it is a view that another autograd graph has saved"
TIED = "it shares its elements with a tensor that is not under these names"
GRADIENT = "it is the gradient of a tensor that stays"
WITH_THE_REST = "it belongs with a tensor that stays"
IN_A_GRAPH = "an autograd graph or a hook on its gradient would lose track of it"
BLOCK_STAYS = "something else keeps its block, so a copy would only add to the memory in use"


def may_be_exported(snapshot: HeapSnapshot, node: int) -> bool:
    """DLPack refuses a tensor that requires grad, so that one's user is a graph, which follows."""
    is_used = node in snapshot.unseen.from_cpp
    return is_used and not tensors.reader().requires_grad(snapshot.object(node))


def to_any_move(snapshot: HeapSnapshot, moving: AbstractSet[int]) -> Reasons:
    index, reasons = snapshot.index, {}
    for node in moving & index.base_of.keys():
        if not detaching.can_detach(snapshot.detachment(node)):
            reasons[node] = BOUND_VIEW
    for node in moving & snapshot.unseen.from_cpp:
        if may_be_exported(snapshot, node):
            reasons[node] = EXPORTED
    for node in moving & index.special_tensors:
        reasons[node] = SPECIAL
    if snapshot.cuda_graph_blocks:
        for node in moving:
            if index.block_of.get(node) in snapshot.cuda_graph_blocks:
                reasons[node] = CUDA_GRAPH
    return reasons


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
    snapshot: HeapSnapshot,
    moving: AbstractSet[int],
    dying: AbstractSet[int],
    freed: AbstractSet[int],
) -> Reasons:
    index, reasons = snapshot.index, {}
    for node in moving:
        users = set(index.native_parents.get(node, ())) & index.autograd_nodes
        is_used = node in snapshot.unseen.from_cpp or not users <= dying
        if index.block_of[node] not in freed:
            reasons[node] = BLOCK_STAYS
        elif is_used and tensors.reader().requires_grad(index.objects[node]):
            reasons[node] = IN_A_GRAPH  # leaving its device resets its gradient accumulator
    return reasons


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
