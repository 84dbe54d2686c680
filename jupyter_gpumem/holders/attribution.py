"""Give each block to one root: the one that a person would name."""

import types
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from ..pytorch import tensors
from ..results.holders import GRADIENTS, GRAPH, OPTIMIZER_STATE, PARAMETERS, TENSORS
from .paths import RetentionPath, retention_paths
from .roots import Root, Source
from .snapshot import HeapSnapshot


@dataclass
class Share:
    """The nodes and blocks that are attributed to one root."""

    root: Root
    nodes: list[int]  # parents before their children, starting with the root
    blocks: dict[int, int] = field(default_factory=dict)  # each with the node that uses it


class Attribution:
    """Roots take turns. Each takes, breadth first, all that no earlier one has taken."""

    def __init__(self, snapshot: HeapSnapshot, first: Sequence[Root] = ()) -> None:
        self._snapshot, self._graph = snapshot, snapshot.graph
        self.parent: dict[int, int] = {}  # through which each node was taken
        self.role = dict.fromkeys(self._graph.roots, TENSORS)
        self._taken_blocks: set[int] = set()
        self._shares = {root: Share(root, [node]) for node, root in self._graph.roots.items()}
        for root in first:
            self._spread(self._shares[root], avoid=self._graph.autograd_nodes)
        self._take_turns([*first, *self._variables_in_order()])
        for source in Source:
            if source is not Source.VARIABLE:
                self._take_turns(sorted(self._graph.roots_from(source), key=_plainest_first))
        self.shares = list(self._shares.values())

    def chain_to(self, node: int) -> tuple[Root, list[int]]:
        """The node's root, and the nodes from below that root down to this one."""
        chain = []
        while node not in self._graph.roots:
            chain.append(node)
            node = self.parent[node]
        return self._graph.roots[node], chain[::-1]

    def paths_to(self, node: int) -> list[RetentionPath]:
        """From the node's root, shortest first."""
        return retention_paths(self._snapshot, *self.chain_to(node))

    def _variables_in_order(self) -> list[Root]:
        """Models keep their weights, so they go first. Loose tensors go last: one is often a
        loop's variable, which is also in the list that the loop filled."""
        snapshot, graph = self._snapshot, self._graph
        models, others, loose = [], [], []
        for root in sorted(graph.roots_from(Source.VARIABLE), key=_plainest_first):
            node = snapshot.node_of(root)
            if snapshot.is_module(node):
                models.append(root)
            elif node in snapshot.index.tensors:
                loose.append(root)
            else:
                others.append(root)
                if node not in self.parent:  # an object with a name of its own goes by that name
                    self._take(self._shares[root], id(root), node)

        def nodes_below(root: Root) -> int:
            return len(graph.below([id(root)], avoid=graph.autograd_nodes))

        def visible_bytes(root: Root) -> int:
            return tensors.reader().visible_bytes(snapshot.object(snapshot.node_of(root)))

        models.sort(key=nodes_below, reverse=True)
        loose.sort(key=visible_bytes, reverse=True)
        return models + others + loose

    def _take_turns(self, roots: Sequence[Root]) -> None:
        """What is held directly counts before what is held through an autograd graph."""
        for root in roots:
            self._spread(self._shares[root], avoid=self._graph.autograd_nodes)
        if self._graph.autograd_nodes:
            for root in roots:
                self._spread(self._shares[root], avoid=())

    def _spread(self, share: Share, avoid: Container[int]) -> None:
        """A bound method is a poor way to name its object, so those are followed last."""
        objects, position = self._snapshot.index.objects, 0
        methods: deque[tuple[int, int]] = deque()
        while position < len(share.nodes) or methods:
            if position == len(share.nodes):
                node, child = methods.popleft()
                if child not in self.parent:
                    self._take(share, node, child)
                continue
            node, position = share.nodes[position], position + 1
            for child in self._graph.children.get(node, ()):
                if child in self.parent or child in avoid:
                    continue
                if type(objects.get(child)) is types.MethodType:
                    methods.append((node, child))
                else:
                    self._take(share, node, child)

    def _take(self, share: Share, parent: int, node: int) -> None:
        self.parent[node] = parent
        self.role[node] = self._role_of(node, self.role[parent])
        share.nodes.append(node)
        address = self._graph.block_of.get(node)
        if address is not None and address not in self._taken_blocks:
            self._taken_blocks.add(address)
            share.blocks[address] = node

    def _role_of(self, node: int, inherited: str) -> str:
        index = self._snapshot.index
        if inherited == GRAPH or node in self._graph.autograd_nodes:
            return GRAPH
        if node in index.gradient_of:
            return GRADIENTS
        if node in index.tensors:
            return PARAMETERS if self._snapshot.is_weight(node) else inherited
        return OPTIMIZER_STATE if self._snapshot.is_optimizer(node) else inherited


def _plainest_first(root: Root) -> tuple[bool, bool, str]:
    """`Out[7]` before `_`, and `model` before `_model`."""
    is_numbered_output = root.hidden is not None and type(root.hidden.key) is int
    return not is_numbered_output, root.label.startswith("_"), root.label
