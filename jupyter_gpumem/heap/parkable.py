"""Which blocks can leave the card while every tensor keeps its place, and why the others stay."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..interpreter.objects import MISSING, class_attribute
from ..pytorch import guards, tensors
from . import obstacles
from .attribution import Attribution
from .paths import without_internals
from .snapshot import HeapSnapshot

_IN_A_POOL = "it is in a private pool, to which it could not return"
_SHARED = "another library or process uses it by its address"
_NEEDS_THE_GUARD = "this PyTorch can move only plain, dense tensors that Python can see"
_UNREACHABLE = "only C or C++ code has it, such as an extension or an autograd node"
_USED_FROM_CPP = (
    "C++ code shares it: an export by its address, or the graph of an in-place change to a view"
)
_NO_OBJECT = "no Python object"
_TAKE_ADDRESSES = ("cupy", "numba.cuda", "warp", "pycuda")


class Staying(NamedTuple):
    """One block that cannot move."""

    path: str
    reason: str


def reasons_to_stay(snapshot: HeapSnapshot) -> dict[int, str]:
    """By block, for those that a Python object uses."""
    reasons = {} if guards.are_available() else dict.fromkeys(_unusual(snapshot), _NEEDS_THE_GUARD)
    reasons |= dict.fromkeys(_used_from_cpp(snapshot), _USED_FROM_CPP)
    reasons |= dict.fromkeys(_shared(snapshot), _SHARED)
    for segment in snapshot.blocks.segments:
        if segment.pool:
            reasons |= dict.fromkeys(segment.blocks, _IN_A_POOL)
    reasons |= dict.fromkeys(snapshot.cuda_graph_blocks, obstacles.CUDA_GRAPH)
    return {at: reason for at, reason in reasons.items() if at in snapshot.graph.users}


def staying(snapshot: HeapSnapshot, reasons: dict[int, str]) -> dict[int, Staying]:
    """Those blocks under their holders' names, and the blocks that no object uses."""
    found = dict.fromkeys(snapshot.unfound, Staying(_NO_OBJECT, _UNREACHABLE))
    for address in snapshot.unfound & snapshot.cuda_graph_blocks:
        found[address] = Staying(_NO_OBJECT, obstacles.CUDA_GRAPH)
    if reason := snapshot.why_workspaces_stay:
        found |= dict.fromkeys(snapshot.workspaces, Staying("cuBLAS workspaces", reason))
    if not reasons:
        return found
    attribution = Attribution(snapshot)
    found |= {address: Staying(_NO_OBJECT, reason) for address, reason in reasons.items()}
    for share in attribution.shares:
        here = [address for address in share.blocks if address in reasons]
        path = share.root.label or _NO_OBJECT
        if len(here) == 1 and share.root.label:
            path = without_internals(snapshot, attribution.paths_to(share.blocks[here[0]]))[-1].text
        found |= {address: Staying(path, reasons[address]) for address in here}
    return found


def storage_in(snapshot: HeapSnapshot, address: int) -> Any:
    return snapshot.object(snapshot.index.storage_of[snapshot.graph.users[address][0]])


def _unusual(snapshot: HeapSnapshot) -> Iterator[int]:
    index = snapshot.index
    for node, address in index.block_of.items():
        if node in index.special_tensors or node not in index.tensors:
            yield address


def _used_from_cpp(snapshot: HeapSnapshot) -> Iterator[int]:
    """An export through DLPack shows only in the use counts."""
    yield from snapshot.unseen.blocks
    for node in snapshot.unseen.from_cpp & snapshot.index.block_of.keys():
        if obstacles.may_be_exported(snapshot, node):
            yield snapshot.index.block_of[node]


def _shared(snapshot: HeapSnapshot) -> Iterator[int]:
    index, graph = snapshot.index, snapshot.graph
    for node in {storage: node for node, storage in index.storage_of.items()}.values():
        if not guards.owns_its_block(snapshot.object(index.storage_of[node])):
            yield index.block_of[node]
    # A consumer of `__cuda_array_interface__` keeps the tensor, and CuPy's does so unseen.
    if any(name in sys.modules for name in _TAKE_ADDRESSES):
        yield from graph.blocks_of(snapshot.unseen.from_python)
    classes = {id(type(each)): type(each) for each in map(snapshot.object, graph.children)}
    consumers = {key for key, cls in classes.items() if _is_a_device_array(cls)}
    if consumers:
        arrays = [node for node in graph.children if id(type(snapshot.object(node))) in consumers]
        yield from graph.blocks_of(snapshot.below_in_python(arrays))


def _is_a_device_array(cls: type) -> bool:
    has_interface = class_attribute(cls, "__cuda_array_interface__") is not MISSING
    return has_interface and not issubclass(cls, tensors.reader().tensor_type)
