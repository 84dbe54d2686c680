"""What each command would do, and what that would free.

Fixes and actions share these plans, so a promise, a dry run and the real thing cannot disagree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..interpreter.objects import is_a
from ..pytorch import autograd, detaching, layouts, memory_map
from ..pytorch.tensors import reader
from ..units import MIB
from . import obstacles
from .graph import Cuts
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import VIEWED_BLOCK


@dataclass(frozen=True)
class Plan:
    """What a command would change and, from `dying` on, what would come of it."""

    cuts: Cuts = field(default_factory=dict)
    hidden: Sequence[Root] = ()  # the hidden references to drop
    detached: set[int] = field(default_factory=set)  # tensors that lose their graphs and bases
    moved: set[int] = field(default_factory=set)  # tensors that get new storage
    added: dict[int, list[int]] = field(default_factory=dict)  # new blocks' sizes, by old block
    left: obstacles.Reasons = field(default_factory=dict)  # tensors that are left as they are
    dying: set[int] = field(default_factory=set)
    freed: set[int] = field(default_factory=set)
    is_certain: bool = True


class Planner:
    """Makes plans on one snapshot."""

    def __init__(self, snapshot: HeapSnapshot) -> None:
        self._snapshot, self._graph, self._index = snapshot, snapshot.graph, snapshot.index
        self._hidden = self._graph.roots_from(Source.HIDDEN)

    def plan(self, verb: str, roots: Sequence[Root]) -> Plan:
        if verb == "clean":
            return self._clean
        planners = {
            "free": self._free,
            "detach": self._detach,
            "offload": self._offload,
            "compact": self._compact,
        }
        return planners[verb](roots)

    def after_cuts(self, cuts: Cuts) -> Plan:
        """Some references are cut by other code, and then `clean` runs."""
        return self._with_outcome(Plan(cuts, self._hidden))

    def net_bytes(self, plan: Plan) -> int:
        added = sum(sum(sizes) for sizes in plan.added.values())
        return self._snapshot.blocks.bytes_of(plan.freed) - added

    def freed_if_nothing_unseen(self, plan: Plan) -> set[int]:
        """The blocks that the plan would free, were there no references from outside Python."""
        native = {id(root): () for root in self._graph.roots_from(Source.NATIVE)}
        dying = self._graph.dying_nodes({**_all_cuts(plan), **native})
        return self._graph.freed_blocks(dying | plan.moved | native.keys())

    @cached_property
    def _clean(self) -> Plan:
        return self.after_cuts({})

    def _free(self, roots: Sequence[Root]) -> Plan:
        above = self._graph.roots_above(self._snapshot.node_of(root) for root in roots)
        same_objects = [root for root in above if root.source is Source.HIDDEN]
        return self._with_needed_hidden(Plan({id(root): () for root in roots}, same_objects))

    def _detach(self, roots: Sequence[Root]) -> Plan:
        tensors = self._snapshot.tensors_under(roots) & self._index.tensors_with_graphs
        bound = [n for n in tensors if not detaching.can_detach(self._snapshot.detachment(n))]
        left = dict.fromkeys(bound, obstacles.BOUND_VIEW)
        return self._around_obstacles(tensors, set(), left, lambda _: {})

    def _offload(self, roots: Sequence[Root]) -> Plan:
        snapshot, tensors = self._snapshot, self._with_whole_models(roots)
        on_gpu = tensors & (self._index.block_of.keys() | self._index.special_tensors)

        def further(plan: Plan) -> obstacles.Reasons:
            reasons = obstacles.with_their_models(snapshot, plan.moved, plan.left)
            return reasons | obstacles.to_another_device(snapshot, plan.moved, plan.dying)

        left = obstacles.to_any_move(snapshot, on_gpu)
        return self._around_obstacles(tensors, on_gpu, left, further)

    def _with_whole_models(self, roots: Sequence[Root]) -> set[int]:
        """The tensors under these roots. A weight that is there without its module, as under an
        optimizer, brings the rest of its model."""
        snapshot, parameter = self._snapshot, reader().parameter_type
        below = snapshot.below_in_python(id(root) for root in roots)
        tensors = below & self._index.tensors
        in_modules = snapshot.below_in_python(n for n in below - tensors if snapshot.is_module(n))
        loose = [n for n in tensors - in_modules if is_a(self._index.objects[n], parameter)]
        models = [node for node in snapshot.above_in_python(loose) if snapshot.is_module(node)]
        return tensors | (snapshot.below_in_python(models) & self._index.tensors)

    def _compact(self, roots: Sequence[Root]) -> Plan:
        snapshot, block_of = self._snapshot, self._index.block_of
        tensors = snapshot.tensors_under(roots)
        copies = self._worth_copying((tensors & block_of.keys()) - self._index.special_tensors)
        chosen = {node for node in tensors if block_of.get(node) in copies}

        def further(plan: Plan) -> obstacles.Reasons:
            return obstacles.to_a_round_trip(snapshot, plan.moved, plan.dying, plan.freed)

        left = obstacles.to_any_move(snapshot, chosen)
        plan = self._around_obstacles(tensors, chosen, left, further)
        return replace(plan, added={at: copies[at] for at in self._graph.blocks_of(plan.moved)})

    def _worth_copying(self, tensors: set[int]) -> dict[int, list[int]]:
        """The blocks that are mostly unused or are stragglers, with the sizes of their copies."""
        blocks, found = self._snapshot.blocks, {}
        for address in self._graph.blocks_of(tensors):
            size, is_straggler = blocks.sizes[address], address in blocks.stragglers
            if not is_straggler and size < VIEWED_BLOCK:
                continue
            users = self._snapshot.layouts(tensors.intersection(self._graph.users[address]))
            copies = [memory_map.block_size(n) for _, n in layouts.copy_groups(users, size)]
            if is_straggler or sum(copies) < size / 2:
                found[address] = copies
        return found

    def _around_obstacles(
        self,
        tensors: set[int],
        moving: set[int],
        left: obstacles.Reasons,
        further: Callable[[Plan], obstacles.Reasons],
    ) -> Plan:
        """Each tensor that is left can make others stay too, so plan again until none does."""
        while True:
            plan = self._changing(tensors, moving, left)
            more = further(plan) | obstacles.saved_views(self._snapshot, plan.detached, plan.dying)
            if not more:
                return plan
            left = left | more

    def _changing(self, tensors: set[int], moving: set[int], left: obstacles.Reasons) -> Plan:
        """Detach these tensors and move some of them, except for those that are `left`."""
        index, graph = self._index, self._graph
        moved = moving - left.keys()
        wanted = (tensors & index.tensors_with_graphs) | (moved & index.base_of.keys())
        detached = {
            n for n in wanted - left.keys() if detaching.can_detach(self._snapshot.detachment(n))
        }
        cuts = {}
        for node in detached & graph.children.keys():
            base = index.base_of.get(node)
            children = graph.children[node]
            cuts[node] = [n for n in children if n != base and n not in graph.autograd_nodes]
        return self._with_needed_hidden(Plan(cuts, detached=detached, moved=moved, left=left))

    def _with_needed_hidden(self, plan: Plan) -> Plan:
        """Add the hidden references that would otherwise keep what the plan lets go."""
        plan = self._with_outcome(plan)
        if not self._hidden:
            return plan
        without_any = self._with_outcome(replace(plan, hidden=self._hidden))
        kept_by_hidden = without_any.freed - plan.freed - self._clean.freed
        if not kept_by_hidden:
            return plan
        holding = self._graph.roots_holding(kept_by_hidden)
        needed = [root for root in holding if root.source is Source.HIDDEN]
        return self._with_outcome(replace(plan, hidden=[*plan.hidden, *needed]))

    def _with_outcome(self, plan: Plan) -> Plan:
        if any(root.is_traceback for root in plan.hidden):  # `%debug` expects all of them or none
            tracebacks = [root for root in self._hidden if root.is_traceback]
            plan = replace(plan, hidden=[*plan.hidden, *tracebacks])
        dying = self._graph.dying_nodes(_all_cuts(plan))
        freed = self._graph.freed_blocks(dying | plan.moved)
        return replace(plan, dying=dying, freed=freed, is_certain=self._is_certain(dying))

    def _is_certain(self, dying: set[int]) -> bool:
        """Not if some blocks are unfound, and a dying node may be hiding them."""
        if not self._snapshot.complete:
            return False
        if self._unfound_bytes <= 2 * MIB:
            return True
        nodes = dying & self._graph.autograd_nodes
        return not any(autograd.reader().is_opaque(self._snapshot.object(node)) for node in nodes)

    @cached_property
    def _unfound_bytes(self) -> int:
        return self._snapshot.blocks.bytes_of(self._snapshot.unfound)


def _all_cuts(plan: Plan) -> Cuts:
    return {**plan.cuts, **{id(root): () for root in plan.hidden}}
