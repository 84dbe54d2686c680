"""Describe one root's share of the memory: where under it the bulk lies, and what it is."""

from collections import deque
from functools import cached_property
from itertools import compress

from ..probes.objects import class_name, home_of, is_a
from ..units import counted, listed, size
from . import steps
from .claims import GRADIENTS, GRAPH, MODEL_ROLES, PARAMETERS, TENSORS, Claim, Claims
from .kinds import Kind
from .lots import VIEWED_BLOCK
from .roots import Source
from .steps import Route
from .survey import Survey

_BULK, _WORTH_NAMING = 0.9, 0.15  # shares of the holder's bytes


class Portrait:
    def __init__(
        self, survey: Survey, claims: Claims, claim: Claim, blocks: dict[int, int]
    ) -> None:
        self._survey, self._graph, self._claims = survey, survey.graph, claims
        self._claim, self.root, self.blocks = claim, claim.root, blocks
        sizes = dict(
            zip(blocks.values(), map(survey.blocks.sizes.__getitem__, blocks), strict=True)
        )
        roles = list(map(claims.role.__getitem__, sizes))
        totals = {r: sum(compress(sizes.values(), map(r.__eq__, roles))) for r in set(roles)}
        self.roles = dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
        self.bytes = sum(totals.values())
        self._tensor_count = len(roles) - roles.count(GRAPH)
        for lot in self._graph.lots.keys() & sizes.keys():
            self._tensor_count += 0 if claims.role[lot] is GRAPH else self._graph.lots[lot] - 1
        self._weight = self._summed_upwards(sizes)
        self._weights_only: dict[int, int] = {}
        if PARAMETERS in totals or GRADIENTS in totals:
            of_models = (role in (PARAMETERS, GRADIENTS) for role in roles)
            self._weights_only = self._summed_upwards(dict(compress(sizes.items(), of_models)))

    def _summed_upwards(self, sizes: dict[int, int]) -> dict[int, int]:
        weight, via = dict.fromkeys(self._claim.nodes, 0) | sizes, self._claims.via
        for node in reversed(self._claim.nodes[1:]):
            weight[via[node]] += weight[node]
        return weight

    def _branches(self, node: int, share: float) -> list[int]:
        """The children of `node` that have `share` of the bytes; none if it is one thing."""
        graph, value = self._graph, self._graph.objects.get(node)
        is_model = is_a(value, graph.reader.module_type)
        if node in graph.autograd_nodes or is_a(value, graph.reader.optimizer_type):
            return []
        if is_model and self._weights_only.get(node, 0) >= _BULK * self._weight[node]:
            return []
        if is_a(value, list, tuple, set, deque) or graph.kind(node) is Kind.TENSOR:
            share = _BULK
        least, weight, via = share * self.bytes, self._weight.get, self._claims.via
        heavy = (child for child in graph.children.get(node, ()) if weight(child, 0) >= least)
        return [
            child
            for child in dict.fromkeys(heavy)
            if via[child] == node
            and (child not in graph.autograd_nodes or node == id(self.root))
            and child not in graph.lots
            and graph.kind(child) is not Kind.LEAF
        ]

    def _routes_to(self, node: int) -> list[Route]:
        chain = [node]
        while (parent := self._claims.via[chain[-1]]) != id(self.root):
            chain.append(parent)
        return self._without_detour(steps.routes(self._graph, self.root, chain[::-1]))

    def _without_detour(self, trail: list[Route]) -> list[Route]:
        while len(trail) > 1 and steps.is_detour(self._graph, trail[-1]):
            trail = trail[:-1]
        return trail

    @cached_property
    def _ends(self) -> list[int]:
        """The few things under the root that are worth a name each, largest first."""
        ends, pending = [], [id(self.root)]
        while pending:
            node = pending.pop()
            branches = self._branches(node, _WORTH_NAMING)
            if sum(map(self._weight.__getitem__, branches)) >= self._weight[node] / 2:
                pending += branches
            elif node != id(self.root):
                ends.append(node)
        return sorted(ends, key=lambda node: -self._weight[node])

    @cached_property
    def trails(self) -> list[list[Route]]:
        """The way to each of those things."""
        return [] if self.root.source is Source.GARBAGE else list(map(self._routes_to, self._ends))

    @cached_property
    def _main(self) -> Route | None:
        """The deepest point that still has the bulk below it."""
        trail = self.trails[0] if self.trails else []
        bulky = [r for r in trail if self._weight[r.node] >= _BULK * self.bytes]
        return self._without_detour(bulky)[-1] if bulky else None

    @property
    def path(self) -> str:
        return self._main.text if self._main else self.root.label

    @cached_property
    def small_views(self) -> dict[int, int]:
        """The blocks of which the holder's tensors show under half, with the bytes shown."""
        graph, role, sizes = self._graph, self._claims.role, self._survey.blocks.sizes
        shown = {address: 0 for address in self.blocks if sizes[address] >= VIEWED_BLOCK}
        for node in self._claim.nodes[1:] if shown else ():
            address = graph.block_of.get(node, 0)
            if address in shown and graph.base_of.get(self._claims.via[node]) != node:
                whole = graph.kind(node) is not Kind.TENSOR or role[node] is GRAPH
                visible = sizes[address] if whole else graph.visible_bytes(node)
                shown[address] += visible
        return {address: n for address, n in shown.items() if n < sizes[address] / 2}

    @property
    def description(self) -> str:
        what = self._what()
        if self.root.source is Source.GARBAGE:
            return ", ".join(filter(None, [self._cycle_classes(), what]))
        parts = [
            f"{trail[-1].text.removeprefix(self.path).lstrip(' →')} ({size(self._weight[end])})"
            for end, trail in zip(self._ends, self.trails, strict=True)
            if trail[-1].text != self.path
        ]
        return f"{what}; mostly {listed(parts)}" if parts else what

    def _what(self) -> str:
        graph = self._graph
        value = graph.objects.get(self._main.node) if self._main else None
        if sum(self.roles.get(role, 0) for role in MODEL_ROLES) >= self.bytes / 2:
            names = {TENSORS: "other tensors", GRAPH: "autograd graphs"}
            shown = {r: n for r, n in self.roles.items() if n >= self.bytes / 100}
            parts = [
                f"{names.get(role, role.replace('_', ' '))} {size(n) if len(shown) > 1 else ''}"
                for role, n in shown.items()
            ]
            is_named = is_a(value, graph.reader.module_type, graph.reader.optimizer_type)
            return (f"{class_name(type(value))}: " if is_named else "") + ", ".join(parts).strip()
        count = self._tensor_count
        viewed = self._survey.blocks.bytes_of(self.small_views)
        if viewed >= self.bytes / 4:
            what = (
                f"{'a view' if count == 1 else 'views'} of {size(sum(self.small_views.values()))}"
            )
            what += f" into {size(viewed)} of storage"
        elif count <= 1 and graph.kinds.of(value) is Kind.TENSOR:
            what = graph.reader.summary(value)
        elif graph.kinds.of(value) is Kind.STORAGE:
            what = "a storage"
        else:
            what = counted(count, "tensor") if count else "tensors"
        if self.roles.get(GRAPH, 0) >= self.bytes / 10:
            what += " with its autograd graph" if count == 1 else " with their autograd graphs"
        return what

    def _cycle_classes(self) -> str:
        classes = (type(self._graph.objects[node]) for node in self._claim.nodes[1:])
        names = (
            class_name(cls)
            for cls in classes
            if not home_of(cls) or issubclass(cls, self._graph.reader.optimizer_type)
        )
        return listed(list(dict.fromkeys(names)))
