"""Compare reference counts with the edges that a walk has seen.

If they agree for every node of the graph, then no edge is missing, however little was walked.
"""

import sys
from collections import Counter
from typing import NamedTuple

from ..pytorch import autograd, tensors
from .graph import ReferenceGraph
from .index import HeapIndex

_OUR_REFERENCES = 2  # One is in the index, and one is the argument of `getrefcount`.


class Unseen(NamedTuple):
    """The nodes and blocks that something outside the graph refers to."""

    from_python: set[int]  # These nodes have more Python references than parents.
    from_cpp: set[int]  # These tensors have more users in C++ than native parents.
    blocks: set[int]  # The storage of each of these has a user that is not a node.

    def __bool__(self) -> bool:
        return bool(self.from_python or self.from_cpp or self.blocks)


def unseen_references(index: HeapIndex, graph: ReferenceGraph) -> Unseen:
    reader, objects = tensors.reader(), index.objects
    unseen = Unseen(set(), set(), set())
    for node, parents in graph.parents.items():
        if node in graph.roots or node in index.uncounted:
            continue
        native_parents = len(index.native_parents.get(node, ()))
        expected = len(parents) - native_parents + _OUR_REFERENCES
        if node in index.tensors:
            users = reader.tensor_users(objects[node])
            if users:
                expected += reader.native_reference
            if users > native_parents:
                unseen.from_cpp.add(node)
        elif node in index.autograd_nodes and native_parents:
            expected += autograd.reader().native_reference(objects[node])
        elif index.storage_of.get(node) == node and reader.storage_users(objects[node]):
            expected += reader.native_reference
        if sys.getrefcount(objects[node]) > expected:
            unseen.from_python.add(node)
    unseen.blocks.update(_blocks_with_unseen_users(index))
    return unseen


def _blocks_with_unseen_users(index: HeapIndex) -> set[int]:
    reader, objects = tensors.reader(), index.objects
    nodes_on = Counter(index.storage_of.values())
    found = set()
    for node, storage in index.storage_of.items():
        if storage in index.block_of:  # The storage is a node, so its count has been checked.
            is_shared = reader.storage_users(objects[storage]) >= nodes_on[storage]
        else:
            is_shared = (
                reader.storage_users(objects[storage]) > nodes_on[storage]
                or sys.getrefcount(objects[storage]) > _OUR_REFERENCES + reader.native_reference
            )
        if is_shared:
            found.add(index.block_of[node])
    return found
