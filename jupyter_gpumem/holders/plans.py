"""What each command would do, and what that would free. Fixes and actions share these plans,
so a promise, a dry run and the real thing cannot disagree."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from ..ledger import cache
from ..probes import autograd
from ..units import MIB
from .graph import Cuts, reach
from .lots import VIEWED_BLOCK
from .roots import Root, Source
from .survey import Survey

_BLOCK = 512  # the allocator rounds every request up to this


@dataclass
class Plan:
    cuts: Cuts = field(default_factory=dict)
    hidden: list[Root] = field(default_factory=list)  # slots to drop
    detached: list[int] = field(default_factory=list)  # tensors that lose their graphs
    moved: list[int] = field(default_factory=list)  # tensors that get new storage
    trimmed: set[int] = field(default_factory=set)  # blocks of which only the views are copied
    added: list[int] = field(default_factory=list)  # the sizes of new blocks
    freed: set[int] = field(default_factory=set)
    certain: bool = True


class Planner:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._graph = survey, survey.graph
        self._hidden = self._graph.roots_from(Source.HIDDEN)
        self._errors = {r for r in self._hidden if r.slot and r.slot.sort == "traceback"}
        self._clean: Plan | None = None
        self._has_mystery = survey.blocks.bytes_of(survey.unfound) > 2 * MIB

    def net_bytes(self, plan: Plan) -> int:
        return self._survey.blocks.bytes_of(plan.freed) - sum(plan.added)

    def clean(self) -> Plan:
        self._clean = self._clean or self.cut({})
        return self._clean

    def cut(self, cuts: Cuts) -> Plan:
        """Some references are cut by other code, and then `clean` runs."""
        return self._settle(Plan(cuts, hidden=self._hidden))

    def free(self, roots: Sequence[Root]) -> Plan:
        values = [key for root in roots for key in self._graph.children[id(root)]]
        above = self._graph.roots_above(values) if self._hidden else []
        same_object = [root for root in above if root.source is Source.HIDDEN]
        return self._with_hidden(Plan({id(root): () for root in roots}, hidden=same_object))

    def detach(self, roots: Sequence[Root]) -> Plan:
        return self._with_hidden(self._detaching(self._tensors_under(roots), []))

    def offload(self, roots: Sequence[Root]) -> Plan:
        tensors = self._tensors_under(roots)
        return self._with_hidden(self._detaching(tensors, self._movable(tensors)))

    def compact(self, roots: Sequence[Root]) -> Plan:
        graph, sizes = self._graph, self._survey.blocks.sizes
        tensors = self._tensors_under(roots)
        shown: dict[int, dict[int, int]] = defaultdict(dict)
        for key in self._movable(tensors):
            shown[graph.block_of[key]][key] = graph.visible_bytes(key)
        trimmed = {
            address
            for address, views in shown.items()
            if sizes[address] >= VIEWED_BLOCK and sum(views.values()) < sizes[address] / 2
        }
        chosen = trimmed | (
            shown.keys() & cache.pinning_blocks(self._survey.blocks.segments).keys()
        )
        # Copying out of a block that something else keeps would only add to the memory in use.
        for _ in range(2):
            moved = [key for address in chosen for key in shown[address]]
            plan = self._with_hidden(self._detaching(tensors, moved))
            if chosen <= plan.freed:
                break
            chosen &= plan.freed
        plan.trimmed = trimmed & chosen
        plan.added = [sizes[address] for address in chosen - trimmed]
        plan.added += [-(-n // _BLOCK) * _BLOCK for a in plan.trimmed for n in shown[a].values()]
        return plan

    def for_command(self, command: str) -> Callable[[Sequence[Root]], Plan]:
        planners = (self.free, self.detach, self.offload, self.compact)
        return next(each for each in planners if each.__name__ == command)

    def if_nothing_unseen(self, plan: Plan) -> set[int]:
        """The blocks that the plan frees unless references that Python cannot see remain."""
        native = {id(root): () for root in self._graph.roots_from(Source.NATIVE)}
        dying = self._graph.dying_nodes({**self._all_cuts(plan), **native})
        return self._graph.freed_blocks(dying | set(plan.moved))

    def _tensors_under(self, roots: Sequence[Root]) -> set[int]:
        """The tensors that the user can get at from these roots: not a graph's, nor a base."""
        graph = self._graph
        edges = graph.children
        if graph.base_of:
            views = graph.base_of.keys() & edges.keys()
            edges = edges | {v: [c for c in edges[v] if c != graph.base_of[v]] for v in views}
        return reach(map(id, roots), edges, graph.autograd_nodes) & graph.tensors

    def _movable(self, tensors: set[int]) -> list[int]:
        graph = self._graph
        movable = tensors & graph.movable
        views = movable.intersection(graph.base_of)
        movable -= {key for key in views if not autograd.can_drop_graph(graph.objects[key])}
        return list(filter(graph.block_of.__contains__, movable))

    def _detaching(self, tensors: set[int], moved: list[int]) -> Plan:
        graph = self._graph
        nodes, plan = graph.autograd_nodes, Plan(moved=moved)
        moving = graph.base_of.keys() & moved if graph.base_of else ()
        for key in tensors.intersection(graph.children):
            base = graph.base_of.get(key)
            has_graph = not nodes.isdisjoint(
                [*graph.children[key], *graph.children.get(base or 0, ())]
            )
            wanted = has_graph or key in moving
            if wanted and autograd.can_drop_graph(graph.objects[key]):
                plan.detached.append(key)
                plan.cuts[key] = [c for c in graph.children[key] if c not in nodes and c != base]
        return plan

    def _with_hidden(self, plan: Plan) -> Plan:
        """Add the hidden references that would otherwise keep what the plan lets go."""
        plan = self._settle(plan)
        if self._hidden:
            with_all = self._settle(Plan(plan.cuts, self._hidden, moved=plan.moved))
            if kept := with_all.freed - plan.freed - self.clean().freed:
                holding = self._graph.roots_holding(kept)
                needed = (root for root in holding if root.source is Source.HIDDEN)
                plan.hidden = list(dict.fromkeys([*plan.hidden, *needed]))
                plan = self._settle(plan)
        return plan

    def _all_cuts(self, plan: Plan) -> Cuts:
        return plan.cuts | {id(root): () for root in plan.hidden}

    def _settle(self, plan: Plan) -> Plan:
        graph = self._graph
        if not self._errors.isdisjoint(plan.hidden):  # IPython expects all of these or none
            plan.hidden = list({*plan.hidden, *self._errors})
        dying = graph.dying_nodes(self._all_cuts(plan))
        # A view that a surviving graph has saved cannot be moved.
        saved_views = graph.base_of.keys() & graph.owners.keys()
        stuck = {key for key in saved_views - dying if not dying.issuperset(graph.owners[key])}
        gone = dying.union(filterfalse(stuck.__contains__, plan.moved))
        plan.freed = graph.freed_blocks(gone)
        plan.freed -= graph.pinned
        opaque = (
            autograd.reader().is_opaque(graph.objects[k]) for k in dying & graph.autograd_nodes
        )
        plan.certain = self._survey.complete and not (self._has_mystery and any(opaque))
        return plan
