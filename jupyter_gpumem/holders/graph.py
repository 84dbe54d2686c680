"""The part of the heap that leads to GPU memory, and what would die if references were cut."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from types import MappingProxyType

from .index import HeapIndex
from .roots import Root, Source

Cuts = Mapping[int, Sequence[int]]  # for some nodes, the children that each would keep
NO_CUTS: Cuts = MappingProxyType({})


class ReferenceGraph:
    """The nodes that use a block, and all their ancestors. It has no objects, only their ids."""

    def __init__(self, index: HeapIndex) -> None:
        self.block_of, self.native_parents = dict(index.block_of), index.native_parents
        self.users: dict[int, list[int]] = {}  # of each block
        for node, address in self.block_of.items():
            self.users.setdefault(address, []).append(node)
        self.parents: dict[int, list[int]] = {}
        self.children: dict[int, list[int]] = {}
        pending = list(self.block_of)
        while pending:
            node = pending.pop()
            if node in self.parents:
                continue
            self.parents[node] = index.parents_of(node)
            for parent in self.parents[node]:
                if parent not in self.children:
                    self.children[parent] = []
                    pending.append(parent)
                self.children[parent].append(node)
        self.roots = {node: root for node, root in index.roots.items() if node in self.parents}
        self.autograd_nodes = index.autograd_nodes & self.parents.keys()
        self.garbage: Root | None = None

    def add_root(self, root: Root, children: Iterable[int]) -> None:
        self.roots[id(root)] = root
        self.parents[id(root)] = []
        self.children[id(root)] = list(children)
        for child in self.children[id(root)]:
            self.parents[child].append(id(root))

    def add_unseen_user(self, address: int) -> None:
        """Something outside Python uses this block. A root stands for it."""
        root = Root(Source.NATIVE, "")
        self.add_root(root, [])
        self.block_of[id(root)] = address
        self.users[address].append(id(root))

    def root_the_unreachable(self) -> None:
        """Give a root to whatever has none: it is garbage, or a cycle that cannot be collected."""
        unreachable = self.parents.keys() - self.below(self.roots)
        stuck = self._uncollectable(unreachable, NO_CUTS)
        if stuck:
            self.add_root(Root(Source.AUTOGRAD_CYCLE, ""), stuck)
        if unreachable - stuck:
            self.garbage = Root(Source.GARBAGE, "unreachable cycles")
            self.add_root(self.garbage, unreachable - stuck)

    def below(
        self, start: Iterable[int], cuts: Cuts = NO_CUTS, avoid: Container[int] = ()
    ) -> set[int]:
        """These nodes and all that they lead to."""
        return _reach(start, self.children, cuts, avoid)

    def above(self, start: Iterable[int]) -> set[int]:
        """These nodes and all that leads to them."""
        return _reach(start, self.parents, NO_CUTS, ())

    def roots_from(self, source: Source) -> list[Root]:
        return [root for root in self.roots.values() if root.source is source]

    def variables_named(self, names: Container[str | None]) -> list[Root]:
        return [root for root in self.roots_from(Source.VARIABLE) if root.label in names]

    def roots_above(self, nodes: Iterable[int]) -> list[Root]:
        return [self.roots[node] for node in self.above(nodes) if node in self.roots]

    def roots_holding(self, blocks: Iterable[int]) -> list[Root]:
        return self.roots_above(node for address in blocks for node in self.users[address])

    def blocks_of(self, nodes: Iterable[int]) -> set[int]:
        return {self.block_of[node] for node in nodes if node in self.block_of}

    def blocks_under(self, nodes: Iterable[int]) -> set[int]:
        return self.blocks_of(self.below(nodes))

    def on_cycles(self, nodes: set[int]) -> set[int]:
        """Those of these unreachable nodes that are on a cycle, or between two."""
        left = self._after_reference_counting(nodes, NO_CUTS)
        children = {node: sum(n in left for n in self.children.get(node, ())) for node in left}
        leaves = [node for node, count in children.items() if not count]
        while leaves:
            node = leaves.pop()
            left.remove(node)
            for parent in self.parents[node]:
                if parent in children:
                    children[parent] -= 1
                    if not children[parent]:
                        leaves.append(parent)
        return left

    def dying_nodes(self, cuts: Cuts) -> set[int]:
        """What would be gone after these cuts and a collection."""
        if self.garbage:
            cuts = {**cuts, id(self.garbage): ()}
        # Only what is below a cut can die. Of that, whatever the rest still leads to lives on.
        at_risk = self.below(child for node in cuts for child in self.children.get(node, ()))
        outside = {parent for node in at_risk for parent in self.parents[node]} - at_risk
        held = [child for node in outside for child in self._kept(node, cuts) if child in at_risk]
        dying = at_risk - self.below(held, cuts)
        if dying.isdisjoint(self.autograd_nodes):
            return dying
        return dying - self._uncollectable(dying, cuts)

    def freed_blocks(self, gone: AbstractSet[int]) -> set[int]:
        """The blocks of which every user is among the nodes that are `gone`."""
        users_gone = Counter(self.block_of[node] for node in gone if node in self.block_of)
        return {address for address, n in users_gone.items() if n == len(self.users[address])}

    def _kept(self, node: int, cuts: Cuts) -> Sequence[int]:
        return cuts[node] if node in cuts else self.children.get(node, ())

    def _uncollectable(self, unreachable: Collection[int], cuts: Cuts) -> set[int]:
        """The unreachable nodes that stay all the same.

        The collector cannot see a reference from C++, and takes its target to be alive. So this
        plays reference counting and the collector in turn, until neither frees any more.
        """
        left = set(unreachable)
        while True:
            left = self._after_reference_counting(left, cuts)
            native_targets = [
                child
                for node in left
                for child in self._kept(node, cuts)
                if child in left and node in self.native_parents.get(child, ())
            ]
            uncollected = self.below(native_targets, cuts) & left
            if uncollected == left:
                return left
            left = uncollected

    def _after_reference_counting(self, nodes: set[int], cuts: Cuts) -> set[int]:
        """Those of these unreachable nodes that are on a cycle, or below one."""
        references = Counter(child for node in nodes for child in self._kept(node, cuts))
        left = set(nodes)
        unreferenced = [node for node in nodes if not references[node]]
        while unreferenced:
            node = unreferenced.pop()
            left.remove(node)
            for child in self._kept(node, cuts):
                references[child] -= 1
                if not references[child] and child in left:
                    unreferenced.append(child)
        return left


def _reach(start: Iterable[int], edges: Cuts, cuts: Cuts, avoid: Container[int]) -> set[int]:
    seen = set(start)
    pending = [node for node in seen if node in edges]
    while pending:
        node = pending.pop()
        for other in cuts[node] if node in cuts else edges[node]:
            if other not in seen and other not in avoid:
                seen.add(other)
                if other in edges:
                    pending.append(other)
    return seen
