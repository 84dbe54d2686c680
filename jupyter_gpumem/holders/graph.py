"""Model the part of the heap that leads to GPU memory, and what would die if references went."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet

from .index import HeapIndex
from .roots import Root, Source

# This maps each node that loses children to the children that it keeps.
Cuts = Mapping[int, Sequence[int]]
NO_CUTS: Cuts = {}


class ReferenceGraph:
    """The nodes that use a block, and all their ancestors. The graph holds ids, never objects."""

    def __init__(self, index: HeapIndex) -> None:
        self.block_of = dict(index.block_of)
        self.native_parents = index.native_parents
        self.users: dict[int, list[int]] = {}  # This maps a block to the nodes that use it.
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
        """Add a root that stands for a user of this block outside Python."""
        root = Root(Source.NATIVE, "")
        self.add_root(root, [])
        self.block_of[id(root)] = address
        self.users[address].append(id(root))

    def root_the_unreachable(self) -> None:
        """Add one root for garbage, and one for the cycles that the collector cannot free."""
        unreachable = self.parents.keys() - self.below(self.roots)
        uncollectable = self._uncollectable(unreachable, NO_CUTS)
        if uncollectable:
            self.add_root(Root(Source.AUTOGRAD_CYCLE, ""), uncollectable)
        garbage = unreachable - uncollectable
        if garbage:
            self.garbage = Root(Source.GARBAGE, "unreachable cycles")
            self.add_root(self.garbage, garbage)

    def below(
        self, start: Iterable[int], cuts: Cuts = NO_CUTS, avoid: Container[int] = ()
    ) -> set[int]:
        """Return these nodes and all that they lead to."""
        return _reachable(start, self.children, cuts, avoid)

    def above(self, start: Iterable[int]) -> set[int]:
        """Return these nodes and all that leads to them."""
        return _reachable(start, self.parents, NO_CUTS, ())

    def roots_from(self, source: Source) -> list[Root]:
        return [root for root in self.roots.values() if root.source is source]

    def variables_named(self, names: Container[str | None]) -> list[Root]:
        return [root for root in self.roots_from(Source.VARIABLE) if root.label in names]

    def roots_above(self, nodes: Iterable[int]) -> list[Root]:
        return [self.roots[node] for node in self.above(nodes) if node in self.roots]

    def roots_holding(self, blocks: Iterable[int]) -> list[Root]:
        return self.roots_above(self.users_of(blocks))

    def users_of(self, blocks: Iterable[int]) -> list[int]:
        nodes: list[int] = []
        for address in blocks:
            nodes += self.users.get(address, ())
        return nodes

    def blocks_of(self, nodes: Iterable[int]) -> set[int]:
        return {self.block_of[node] for node in nodes if node in self.block_of}

    def blocks_under(self, nodes: Iterable[int]) -> set[int]:
        return self.blocks_of(self.below(nodes))

    def on_cycles(self, unreachable: set[int]) -> set[int]:
        """Return those of the unreachable nodes that are on a cycle, or between two cycles."""
        remaining = self._left_by_reference_counting(unreachable, NO_CUTS)
        child_counts: Counter[int] = Counter()
        for node in remaining:
            child_counts.update(self.parents[node])
        leaves = [node for node in remaining if not child_counts[node]]
        while leaves:
            node = leaves.pop()
            remaining.remove(node)
            for parent in self.parents[node]:
                child_counts[parent] -= 1
                if not child_counts[parent] and parent in remaining:
                    leaves.append(parent)
        return remaining

    def dying_nodes(self, cuts: Cuts) -> set[int]:
        """Return the nodes that would be gone after these cuts and a garbage collection."""
        if self.garbage:
            cuts = {**cuts, id(self.garbage): ()}
        # Only what is below a cut can die.
        children_of_cuts: list[int] = []
        for node in cuts:
            children_of_cuts += self.children.get(node, ())
        at_risk = self.below(children_of_cuts)

        # Of that, whatever the rest of the graph still leads to survives.
        parents: set[int] = set()
        for node in at_risk:
            parents.update(self.parents[node])
        still_held: set[int] = set()
        for node in parents - at_risk:
            still_held |= at_risk.intersection(self._kept_children(node, cuts))
        dying = at_risk - self.below(still_held, cuts)

        if dying.isdisjoint(self.autograd_nodes):
            return dying
        return dying - self._uncollectable(dying, cuts)

    def freed_blocks(self, gone: AbstractSet[int]) -> set[int]:
        """Return the blocks whose users are all among the nodes that are `gone`."""
        users_gone = Counter([self.block_of[node] for node in gone if node in self.block_of])
        return {block for block, count in users_gone.items() if count == len(self.users[block])}

    def _kept_children(self, node: int, cuts: Cuts) -> Sequence[int]:
        if node in cuts:
            return cuts[node]
        return self.children.get(node, ())

    def _uncollectable(self, unreachable: set[int], cuts: Cuts) -> set[int]:
        """Return the unreachable nodes that would stay alive anyway.

        The collector cannot see a reference from C++, and assumes that its target is alive. This
        simulates reference counting and the collector in turn, until neither frees any more.
        """
        remaining = unreachable
        while True:
            remaining = self._left_by_reference_counting(remaining, cuts)
            held_from_cpp = []
            for node in remaining:
                for child in self._kept_children(node, cuts):
                    if child in remaining and node in self.native_parents.get(child, ()):
                        held_from_cpp.append(child)
            uncollected = self.below(held_from_cpp, cuts) & remaining
            if uncollected == remaining:
                return remaining
            remaining = uncollected

    def _left_by_reference_counting(self, unreachable: set[int], cuts: Cuts) -> set[int]:
        """Return those of the unreachable nodes that are on a cycle, or below one."""
        children: list[int] = []
        for node in unreachable:
            children += self._kept_children(node, cuts)
        references = Counter(children)
        remaining = set(unreachable)
        unreferenced = list(remaining.difference(children))
        while unreferenced:
            node = unreferenced.pop()
            remaining.remove(node)
            for child in self._kept_children(node, cuts):
                references[child] -= 1
                if not references[child] and child in remaining:
                    unreferenced.append(child)
        return remaining


def _reachable(start: Iterable[int], edges: Cuts, cuts: Cuts, avoid: Container[int]) -> set[int]:
    seen = set(start)
    pending = [node for node in seen if node in edges]
    while pending:
        node = pending.pop()
        neighbours = edges[node]
        if node in cuts:
            neighbours = cuts[node]
        for neighbour in neighbours:
            if neighbour not in seen and neighbour not in avoid:
                seen.add(neighbour)
                if neighbour in edges:
                    pending.append(neighbour)
    return seen
