"""Describe one root's share of the memory: where under it the bulk lies, and what it is."""

from collections import Counter, deque
from collections.abc import Collection
from functools import cached_property

from ..interpreter.objects import class_name, is_a
from ..pytorch import tensors
from ..results.holders import (
    GRADIENTS,
    GRAPH,
    MODEL_ROLES,
    OPTIMIZER_STATE,
    PARAMETERS,
    TENSORS,
    Content,
)
from ..units import KIB, counted, listed, size
from .attribution import Attribution, Share
from .contents import Contents, Group
from .cycles import makers_of_cycles
from .kinds import Kind
from .paths import RetentionPath, without_internals
from .roots import Source
from .snapshot import HeapSnapshot

VIEWED_BLOCK = 64 * KIB  # the smallest that is worth copying a view out of
_BULK, _WORTH_NAMING = 0.9, 0.15  # shares of the holder's bytes
_MOSTLY_A_MODEL = 0.75
_MOST_NARROW_PATHS = 6
_ROLE_NAMES = {
    PARAMETERS: "parameters",
    GRADIENTS: "gradients",
    OPTIMIZER_STATE: "optimizer state",
    GRAPH: "autograd graphs",
    TENSORS: "other tensors",
}


class HolderSummary:
    """Of some of a share's blocks, such as those on one card."""

    def __init__(
        self,
        snapshot: HeapSnapshot,
        attribution: Attribution,
        share: Share,
        blocks: Collection[int],
    ) -> None:
        self._snapshot, self._attribution, self._share = snapshot, attribution, share
        self.root = share.root
        self.role_of = {address: attribution.role[share.blocks[address]] for address in blocks}
        by_role: Counter[str] = Counter()
        for address, role in self.role_of.items():
            by_role[role] += snapshot.blocks.sizes[address]
        self.roles = dict(sorted(by_role.items(), key=lambda item: (-item[1], item[0])))
        self.bytes = by_role.total()
        self._focus: Group | None = None

    def focus(self, path: str, nodes: list[int]) -> None:
        """The user has asked about this path, so it is to be opened up."""
        self._focus = Group(path, nodes)

    @property
    def contents(self) -> tuple[Content, ...]:
        return self._contents.rows(self._focus) if self._focus else ()

    @cached_property
    def dispensable(self) -> set[int]:
        """The blocks that a fix must free. What lies about in a model can go without the model."""
        of_model = sum(self.roles.get(role, 0) for role in MODEL_ROLES)
        if 0 < of_model <= self.bytes * _MOSTLY_A_MODEL:
            return {address for address, role in self.role_of.items() if role not in MODEL_ROLES}
        return set(self.role_of)

    def narrow_paths(self, protected: Collection[int] = ()) -> dict[str, int]:
        """Paths, with their bytes, that have the dispensable blocks and lead to neither the root's
        others nor a `protected` one. Empty if the root itself is as narrow."""
        if not self.root.is_nameable:
            return {}
        if self._focus and self._focus.path != self.root.label:
            return {self._focus.path: self.bytes}
        staying = (self._share.blocks.keys() - self.dispensable).union(protected)
        users = self._snapshot.graph.users
        unwanted = self._snapshot.above_in_python(n for at in staying for n in users.get(at, ()))
        if id(self.root) not in unwanted:
            return {}
        top = Group(self.root.label, [self._snapshot.node_of(self.root)])
        wanted = self._sum_upwards(self.dispensable)
        groups = self._contents.cover(top, wanted, unwanted)
        least = wanted[id(self.root)] / 100
        found = {each.path: each.bytes(wanted) for each in groups if each.bytes(wanted) >= least}
        return found if len(found) <= _MOST_NARROW_PATHS else {}

    @property
    def _contents(self) -> Contents:
        return Contents(self._snapshot, self._attribution, self._bytes_below, self._weights_below)

    @property
    def path(self) -> str:
        return self._main.text if self._main else self.root.label

    @property
    def description(self) -> str:
        what = self._what()
        if self.root.source is Source.GARBAGE:
            makers = makers_of_cycles(self._snapshot, self._share.nodes[1:])
            return f"{listed(makers)}, {what}" if makers else what
        if len(self.dispensable) < len(self.role_of) and (strays := self.narrow_paths()):
            narrow = [f"{path} ({size(n)})" for path, n in strays.items()]
            return f"{what}; mostly {listed(narrow)}"
        parts = []
        for node, paths in self.paths_to_parts.items():
            if paths[-1].text != self.path:
                rest = paths[-1].text.removeprefix(self.path).lstrip(" →")
                parts.append(f"{rest} ({size(self._bytes_below[node])})")
        return f"{what}; mostly {listed(parts)}" if parts else what

    @cached_property
    def paths_to_parts(self) -> dict[int, list[RetentionPath]]:
        """The few nodes that are worth a name each, largest first, and the paths down to each."""
        if self.root.source is Source.GARBAGE:
            return {}
        parts, pending = [], [id(self.root)]
        while pending:
            node = pending.pop()
            branches = self._heavy_children(node)
            if sum(self._bytes_below[each] for each in branches) >= self._bytes_below[node] / 2:
                pending += branches
            elif node != id(self.root):
                parts.append(node)
        parts.sort(key=lambda node: -self._bytes_below[node])
        found = {}
        for node in parts:
            paths = self._attribution.paths_to(node)
            found[node] = without_internals(self._snapshot, paths)
        return found

    @cached_property
    def small_views(self) -> dict[int, int]:
        """The blocks of which the holder's tensors show under half, with the bytes shown."""
        index, sizes = self._snapshot.index, self._snapshot.blocks.sizes
        shown = {address: 0 for address in self.role_of if sizes[address] >= VIEWED_BLOCK}
        if not shown:
            return {}
        for node in self._share.nodes[1:]:
            address = index.block_of.get(node, 0)
            is_only_a_base = index.base_of.get(self._attribution.parent[node]) == node
            if address not in shown or is_only_a_base:
                continue
            if node in index.tensors and self._attribution.role[node] != GRAPH:
                shown[address] += tensors.reader().visible_bytes(index.objects[node])
            else:
                shown[address] += sizes[address]
        return {address: n for address, n in shown.items() if n < sizes[address] / 2}

    @cached_property
    def _bytes_below(self) -> dict[int, int]:
        return self._sum_upwards(self.role_of)

    @cached_property
    def _weights_below(self) -> dict[int, int]:
        roles = (PARAMETERS, GRADIENTS)
        return self._sum_upwards([at for at, role in self.role_of.items() if role in roles])

    def _sum_upwards(self, blocks: Collection[int]) -> dict[int, int]:
        totals = dict.fromkeys(self._share.nodes, 0)
        for address in blocks:
            totals[self._share.blocks[address]] = self._snapshot.blocks.sizes[address]
        for node in reversed(self._share.nodes[1:]):
            totals[self._attribution.parent[node]] += totals[node]
        return totals

    def _heavy_children(self, node: int) -> list[int]:
        """The children that are worth a name; none if the node is one thing to its user."""
        snapshot, graph = self._snapshot, self._snapshot.graph
        if node in graph.autograd_nodes or snapshot.is_optimizer(node):
            return []
        bulk = _BULK * self._bytes_below[node]
        if snapshot.is_module(node) and self._weights_below[node] >= bulk:
            return []
        is_a_collection = is_a(snapshot.object(node), list, tuple, set, deque)
        is_uniform = is_a_collection or node in snapshot.index.tensors
        least = self.bytes * (_BULK if is_uniform else _WORTH_NAMING)
        heavy = []
        for child in dict.fromkeys(graph.children.get(node, ())):
            if self._bytes_below.get(child, 0) < least or self._attribution.parent[child] != node:
                continue
            is_inside_a_graph = child in graph.autograd_nodes and node != id(self.root)
            if not is_inside_a_graph and snapshot.kind(child) is not Kind.LEAF:
                heavy.append(child)
        return heavy

    @cached_property
    def _main(self) -> RetentionPath | None:
        """The longest path that still has the bulk below it."""
        to_largest = next(iter(self.paths_to_parts.values()), [])
        bulky = [each for each in to_largest if self._bytes_below[each.node] >= _BULK * self.bytes]
        return without_internals(self._snapshot, bulky)[-1] if bulky else None

    def _what(self) -> str:
        node = self._main.node if self._main else id(self.root)
        if sum(self.roles.get(role, 0) for role in MODEL_ROLES) >= self.bytes / 2:
            return self._as_model(node)
        count = sum(role != GRAPH for role in self.role_of.values())
        viewed = self._snapshot.blocks.bytes_of(self.small_views)
        if viewed >= self.bytes / 4:
            views = "a view" if count == 1 else "views"
            shown = size(sum(self.small_views.values()))
            what = f"{views} of {shown} into {size(viewed)} of storage"
        elif count <= 1 and node in self._snapshot.index.tensors:
            what = tensors.reader().summary(self._snapshot.object(node))
        elif self._snapshot.kind(node) is Kind.STORAGE:
            what = "a storage"
        else:
            what = counted(count, "tensor") if count else "tensors"
        if self.roles.get(GRAPH, 0) >= self.bytes / 10:
            what += " with its autograd graph" if count == 1 else " with their autograd graphs"
        return what

    def _as_model(self, node: int) -> str:
        shown = {_ROLE_NAMES[role]: n for role, n in self.roles.items() if n >= self.bytes / 100}
        parts = ", ".join(
            f"{name} {size(n)}" if len(shown) > 1 else name for name, n in shown.items()
        )
        if self._snapshot.is_module(node) or self._snapshot.is_optimizer(node):
            return f"{class_name(type(self._snapshot.object(node)))}: {parts}"
        return parts
