"""Attribute each block to one root: the one that a person would name."""

import types
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from ..pytorch import tensors
from ..results.holders import GRADIENTS, GRAPH, OPTIMIZER_STATE, PARAMETERS, TENSORS
from .members import members, public_properties
from .paths import RetentionPath, retention_paths
from .roots import Root, Source
from .snapshot import HeapSnapshot


@dataclass
class Share:
    """The nodes and blocks that are attributed to one root."""

    root: Root
    nodes: list[int]  # The root is first, and each parent comes before its children.
    blocks: dict[int, int] = field(default_factory=dict)  # This maps a block to a node using it.


class Attribution:
    """Lets the roots take turns. Each takes, breadth first, all that no earlier root has taken.

    The roots in `first` go before all the others.
    """

    def __init__(self, snapshot: HeapSnapshot, first: Sequence[Root] = ()) -> None:
        self._snapshot = snapshot
        self._graph = snapshot.graph
        self.parent: dict[int, int] = {}  # Each node was taken through this parent.
        self.role = dict.fromkeys(self._graph.roots, TENSORS)
        self._taken_blocks: set[int] = set()
        self._shares = {root: Share(root, [node]) for node, root in self._graph.roots.items()}
        self.shares = list(self._shares.values())

        for root in first:
            self._spread(self._shares[root], avoid=self._graph.autograd_nodes)
        variables = self._roots_in_order(Source.VARIABLE)
        self._claim_named_objects(variables)
        self._take_turns([*first, *self._models_first(variables)])
        for source in Source:
            if source is not Source.VARIABLE:
                self._take_turns(self._roots_in_order(source))

    def chain_to(self, node: int) -> tuple[Root, list[int]]:
        """Return the node's root, and the nodes from just below that root down to this node."""
        chain = []
        while node not in self._graph.roots:
            chain.append(node)
            node = self.parent[node]
        return self._graph.roots[node], chain[::-1]

    def paths_to(self, node: int) -> list[RetentionPath]:
        """Return the paths from the node's root down to the node, shortest first."""
        root, chain = self.chain_to(node)
        return retention_paths(self._snapshot, root, chain)

    def _roots_in_order(self, source: Source) -> list[Root]:
        return sorted(self._graph.roots_from(source), key=_plainest_first)

    def _claim_named_objects(self, variables: list[Root]) -> None:
        """A list or another object that has its own variable goes by that name."""
        snapshot = self._snapshot
        for root in variables:
            node = snapshot.node_of(root)
            if node in self.parent or node in snapshot.index.tensors or snapshot.is_module(node):
                continue
            self._take(self._shares[root], id(root), node)

    def _models_first(self, variables: list[Root]) -> list[Root]:
        """Put models first, so that they keep their weights, and single tensors last.

        A single tensor is often a loop's variable, which is also in the list that the loop filled.
        An object that holds memory only privately comes after those that have public paths to it.
        """
        models = []
        others = []
        single_tensors = []
        for root in variables:
            node = self._snapshot.node_of(root)
            if self._snapshot.is_module(node):
                models.append(root)
            elif node in self._snapshot.index.tensors:
                single_tensors.append(root)
            else:
                others.append(root)
        models.sort(key=self._count_nodes_below, reverse=True)
        others.sort(key=self._holds_only_privately)
        single_tensors.sort(key=self._visible_bytes, reverse=True)
        return models + others + single_tensors

    def _holds_only_privately(self, root: Root) -> bool:
        owner = self._snapshot.object(self._snapshot.node_of(root))
        has_private_member = False
        for member in members(owner, among=self._graph.parents):
            if not member.is_private:
                return False
            has_private_member = True
        if not has_private_member:
            return False
        public = [id(member.value) for member in public_properties(owner)]
        return self._graph.parents.keys().isdisjoint(public)

    def _count_nodes_below(self, root: Root) -> int:
        return len(self._graph.below([id(root)], avoid=self._graph.autograd_nodes))

    def _visible_bytes(self, root: Root) -> int:
        tensor = self._snapshot.object(self._snapshot.node_of(root))
        return tensors.reader().visible_bytes(tensor)

    def _take_turns(self, roots: Sequence[Root]) -> None:
        """All these roots take what they hold directly, before any takes what its graphs hold."""
        for root in roots:
            self._spread(self._shares[root], avoid=self._graph.autograd_nodes)
        if self._graph.autograd_nodes:
            for root in roots:
                self._spread(self._shares[root], avoid=())

    def _spread(self, share: Share, avoid: Container[int]) -> None:
        """Take all that the share's nodes lead to, breadth first.

        A bound method is a poor way to name its object, so bound methods are followed last.
        """
        objects = self._snapshot.index.objects
        children = self._graph.children
        pending = deque(share.nodes)
        methods: deque[tuple[int, int]] = deque()
        while pending or methods:
            if not pending:
                node, method = methods.popleft()
                if method not in self.parent:
                    self._take(share, node, method)
                    pending.append(method)
                continue
            node = pending.popleft()
            for child in children.get(node, ()):
                if child in self.parent or child in avoid:
                    continue
                if type(objects.get(child)) is types.MethodType:
                    methods.append((node, child))
                    continue
                self._take(share, node, child)
                if child in children:
                    pending.append(child)

    def _take(self, share: Share, parent: int, node: int) -> None:
        self.parent[node] = parent
        self.role[node] = self._role_of(node, self.role[parent])
        share.nodes.append(node)
        address = self._graph.block_of.get(node)
        if address is not None and address not in self._taken_blocks:
            self._taken_blocks.add(address)
            share.blocks[address] = node

    def _role_of(self, node: int, parents_role: str) -> str:
        snapshot = self._snapshot
        if parents_role == GRAPH or node in self._graph.autograd_nodes:
            return GRAPH
        if node in snapshot.index.gradient_of:
            return GRADIENTS
        if node in snapshot.weights:
            return PARAMETERS
        if node in snapshot.optimizers:
            return OPTIMIZER_STATE
        return parents_role


def _plainest_first(root: Root) -> tuple[bool, bool, str]:
    """Sort `Out[7]` before `_`, and `model` before `_model`."""
    is_numbered_output = root.hidden is not None and type(root.hidden.key) is int
    return not is_numbered_output, root.label.startswith("_"), root.label
