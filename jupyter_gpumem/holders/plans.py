"""What each command would do, and what that would free.

Fixes and actions share these plans, so a promise, a dry run and the real thing cannot disagree.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..pytorch import autograd, detaching, layouts, memory_map
from ..units import MIB
from . import obstacles
from .graph import Cuts
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import VIEWED_BLOCK
from .targets import Target, nodes_of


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

    def plan(self, verb: str, targets: list[Target]) -> Plan:
        if verb == "clean":
            return self._clean
        if verb == "park":
            return self._park()
        planners = {
            "free": self._free,
            "detach": self._detach,
            "offload": self._offload,
            "compact": self._compact,
        }
        return planners[verb](targets)

    def after_cuts(self, cuts: Cuts) -> Plan:
        """Some references are cut by other code, and then `clean` runs."""
        plan = self._with_outcome(Plan(cuts, self._hidden))
        if self._snapshot.why_workspaces_stay:
            return plan
        return replace(plan, freed=plan.freed | self._snapshot.workspaces)

    def cuts_of(self, targets: list[Target]) -> dict[int, Sequence[int]]:
        """Those that `free` makes."""
        going: dict[int, Counter[int]] = {}
        for target in targets:
            for parent, node in target.edges if target.slots or target.is_variable else ():
                going.setdefault(parent, Counter())[node] += 1
        children = self._graph.children
        return {n: list((Counter(children[n]) - gone).elements()) for n, gone in going.items()}

    def net_bytes(self, plan: Plan) -> int:
        added = sum(sum(sizes) for sizes in plan.added.values())
        return self._snapshot.blocks.bytes_of(plan.freed - self._snapshot.parked) - added

    def freed_if_nothing_unseen(self, plan: Plan) -> set[int]:
        """The blocks that the plan would free, were there no references from outside Python."""
        native = {id(root): () for root in self._graph.roots_from(Source.NATIVE)}
        dying = self._graph.dying_nodes({**_all_cuts(plan), **native})
        return self._graph.freed_blocks(dying | plan.moved | native.keys())

    @cached_property
    def _clean(self) -> Plan:
        return self.after_cuts({})

    def _free(self, targets: list[Target]) -> Plan:
        nodes = nodes_of([each for each in targets if not each.slots])
        same_objects = [r for r in self._graph.roots_above(nodes) if r.source is Source.HIDDEN]
        return self._with_needed_hidden(Plan(self.cuts_of(targets), same_objects))

    def _detach(self, targets: list[Target]) -> Plan:
        tensors = self._snapshot.tensors_under(nodes_of(targets)) & self._index.tensors_with_graphs
        bound = [n for n in tensors if not detaching.can_detach(self._snapshot.detachment(n))]
        left = dict.fromkeys(bound, obstacles.BOUND_VIEW)
        return self._around_obstacles(tensors, set(), left, lambda _: {})

    def _offload(self, targets: list[Target]) -> Plan:
        snapshot, tensors = self._snapshot, self._with_whole_models(targets)
        on_gpu = tensors & (self._index.block_of.keys() | self._index.special_tensors)

        def further(plan: Plan) -> obstacles.Reasons:
            reasons = obstacles.with_their_models(snapshot, plan.moved, plan.left)
            return reasons | obstacles.to_another_device(snapshot, plan.moved, plan.dying)

        left = obstacles.hooked_weights(snapshot, on_gpu) | self._unable_to_move(on_gpu)
        return self._around_obstacles(tensors, on_gpu, left, further)

    def _park(self) -> Plan:
        """Whole blocks move, and nothing is cut. Garbage is collected instead of being moved."""
        snapshot, graph = self._snapshot, self._graph
        garbage = graph.freed_blocks(graph.dying_nodes({}))
        moving = {node for node, at in self._index.block_of.items() if at not in garbage}
        more = obstacles.to_parking(snapshot, moving) | self._at_fixed_addresses
        left: obstacles.Reasons = {}
        while more:
            for node in more.keys() & moving:
                users = graph.users[graph.block_of[node]]
                left |= {user: more.get(user, more[node]) for user in users}
                moving.difference_update(users)
            # A parked model is whole without its gradients, which may lie in DDP's buckets.
            stuck = {node: left[node] for node in left.keys() - self._index.gradient_of.keys()}
            more = obstacles.with_their_models(snapshot, moving, stuck)
        return Plan(moved=moving, left=left, freed=garbage | graph.blocks_of(moving))

    @cached_property
    def _at_fixed_addresses(self) -> obstacles.Reasons:
        return obstacles.to_any_move(self._snapshot)

    def _unable_to_move(self, tensors: set[int]) -> obstacles.Reasons:
        fixed = self._at_fixed_addresses
        reasons = obstacles.to_a_new_layout(self._snapshot, tensors)
        return reasons | {node: fixed[node] for node in tensors & fixed.keys()}

    def _with_whole_models(self, targets: list[Target]) -> set[int]:
        """The tensors under these targets. A loose weight brings the rest of its model."""
        below = self._snapshot.below_in_python(nodes_of(targets))
        models = self._snapshot.models_of_loose_weights(below)
        return (below & self._index.tensors) | self._snapshot.tensors_under(models)

    def _compact(self, targets: list[Target]) -> Plan:
        snapshot, block_of = self._snapshot, self._index.block_of
        tensors = snapshot.tensors_under(nodes_of(targets))
        copies = self._worth_copying((tensors & block_of.keys()) - self._index.special_tensors)
        chosen = {node for node in tensors if block_of.get(node) in copies}

        def further(plan: Plan) -> obstacles.Reasons:
            return obstacles.to_a_round_trip(snapshot, plan.moved, plan.freed)

        plan = self._around_obstacles(tensors, chosen, self._unable_to_move(chosen), further)
        return replace(plan, added={at: copies[at] for at in self._graph.blocks_of(plan.moved)})

    def _worth_copying(self, tensors: set[int]) -> dict[int, list[int]]:
        """The blocks that are mostly unused or are stragglers, with the sizes of their copies."""
        blocks, found = self._snapshot.blocks, {}
        for address in self._graph.blocks_of(tensors) - self._snapshot.parked:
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
        if self._snapshot.autocast_may_cache:
            return False
        nodes = dying & self._graph.autograd_nodes
        return not any(autograd.reader().is_opaque(self._snapshot.object(node)) for node in nodes)

    @cached_property
    def _unfound_bytes(self) -> int:
        return self._snapshot.blocks.bytes_of(self._snapshot.unfound)


def _all_cuts(plan: Plan) -> Cuts:
    return {**plan.cuts, **{id(root): () for root in plan.hidden}}
