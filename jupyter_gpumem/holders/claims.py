"""Give each block to one root: the one that a person would name."""

from dataclasses import dataclass, field

from ..probes.objects import is_a
from .graph import Graph, reach
from .kinds import Kind
from .roots import Root, Source

PARAMETERS, GRADIENTS, OPTIMIZER_STATE = "parameters", "gradients", "optimizer_state"
GRAPH, TENSORS = "graph", "tensors"
MODEL_ROLES = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)


@dataclass
class Claim:
    """A root's tree of shortest paths, and the blocks on it."""

    root: Root
    nodes: list[int] = field(default_factory=list)  # parents before their children
    blocks: dict[int, int] = field(default_factory=dict)  # the node that has each address


class Claims:
    def __init__(self, graph: Graph, first: Root | None = None) -> None:
        self._graph = graph
        self.via: dict[int, int] = {}
        self.role: dict[int, str] = {}
        self._taken: set[int] = set()
        self._with_own_role = graph.parents.keys() - graph.plain_tensors | graph.gradients
        self._by_root = {key: Claim(root, [key]) for key, root in graph.roots.items()}
        self.role.update(dict.fromkeys(graph.roots, TENSORS))
        if first is not None and id(first) in graph.roots:
            self._spread_all([first])
        self._claim_for_variables(graph.roots_from(Source.VARIABLE))
        for source in list(Source)[1:]:
            self._spread_all(sorted(graph.roots_from(source), key=_plainest_first))
        self.all = [claim for claim in self._by_root.values() if claim.blocks]

    def _claim_for_variables(self, roots: list[Root]) -> None:
        """Models keep their weights, named objects keep themselves, and containers come before
        the loose tensors that a loop left behind."""
        graph = self._graph
        value = {root: graph.children[id(root)][0] for root in roots}
        roots.sort(key=_plainest_first)
        models = [r for r in roots if is_a(graph.objects[value[r]], graph.reader.module_type)]
        loose = [r for r in roots if graph.kind(value[r]) is Kind.TENSOR]
        others = sorted(set(roots) - set(models) - set(loose), key=_plainest_first)
        models.sort(key=lambda r: -len(reach([value[r]], graph.children, graph.autograd_nodes)))
        loose.sort(key=lambda r: -graph.reader.visible_bytes(graph.objects[value[r]]))
        for root in others:
            if value[root] not in self.via:
                self._add(self._by_root[id(root)], id(root), [value[root]])
        self._spread_all([*models, *others, *loose])

    def _spread_all(self, roots: list[Root]) -> None:
        """What is held directly counts before what is held through an autograd graph."""
        nodes = self._graph.autograd_nodes
        for root in roots:
            self._spread(self._by_root[id(root)], avoid=nodes)
        for root in roots if nodes else ():
            self._spread(self._by_root[id(root)], avoid=set())

    def _spread(self, claim: Claim, avoid: set[int]) -> None:
        children, via = self._graph.children, self.via
        for parent in filter(children.__contains__, claim.nodes):  # it grows as we go
            fresh = [child for child in children[parent] if child not in via and child not in avoid]
            self._add(claim, parent, fresh)

    def _add(self, claim: Claim, parent: int, children: list[int]) -> None:
        graph, inherited = self._graph, self.role[parent]
        adopted = dict.fromkeys(children, parent)
        self.via.update(adopted)
        claim.nodes += adopted
        self.role.update(dict.fromkeys(adopted, inherited))
        for child in adopted.keys() & self._with_own_role if inherited is not GRAPH else ():
            self.role[child] = self._own_role(child) or inherited
        block_of, taken = graph.block_of, self._taken
        for child in filter(block_of.__contains__, adopted):
            if (address := block_of[child]) not in taken:
                taken.add(address)
                claim.blocks[address] = child

    def _own_role(self, key: int) -> str | None:
        graph, cls = self._graph, type(self._graph.objects[key])
        if key in graph.autograd_nodes:
            return GRAPH
        if key in graph.gradients:
            return GRADIENTS
        if type.__subclasscheck__(graph.reader.parameter_type, cls):
            return PARAMETERS
        return OPTIMIZER_STATE if issubclass(cls, graph.reader.optimizer_type) else None


def _plainest_first(root: Root) -> tuple[bool, bool, str]:
    is_history = root.slot is not None and type(root.slot.key) is int
    return not is_history, root.label.startswith("_"), root.label
