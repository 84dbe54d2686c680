"""Work out what each command would do, and what that would free.

Fixes and actions share these plans, so a promise, a dry run and the real thing cannot disagree.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..pytorch import autograd, layouts, memory_map
from ..units import MIB
from . import obstacles
from .graph import Cuts
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import VIEWED_BLOCK
from .targets import Target, nodes_of


@dataclass(frozen=True)
class Plan:
    """What a command would change, and what would come of that."""

    cuts: Cuts = field(default_factory=dict)
    hidden: Sequence[Root] = ()  # These hidden references are dropped.
    detached: set[int] = field(default_factory=set)  # These tensors lose their graphs and bases.
    moved: set[int] = field(default_factory=set)  # These tensors get new storage.
    # This maps each old block to the sizes of the copies that replace it.
    added: dict[int, list[int]] = field(default_factory=dict)
    left: obstacles.Reasons = field(default_factory=dict)  # These tensors stay as they are.

    # The remaining fields are the outcome.
    dying: set[int] = field(default_factory=set)
    freed: set[int] = field(default_factory=set)
    is_certain: bool = True


class Planner:
    """Makes plans on one snapshot."""

    def __init__(self, snapshot: HeapSnapshot) -> None:
        self._snapshot = snapshot
        self._graph = snapshot.graph
        self._index = snapshot.index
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
        """Plan for other code to cut these references, and for `clean` to run afterwards."""
        plan = self._with_outcome(Plan(cuts, self._hidden))
        if self._snapshot.why_workspaces_stay:
            return plan
        return replace(plan, freed=plan.freed | self._snapshot.workspaces)

    def cuts_of(self, targets: list[Target]) -> dict[int, Sequence[int]]:
        """Return the cuts that `free` makes."""
        removed: dict[int, Counter[int]] = {}
        for target in targets:
            if target.slots or target.is_variable:
                for parent, node in target.edges:
                    removed.setdefault(parent, Counter())[node] += 1
        cuts: dict[int, Sequence[int]] = {}
        for parent, children in removed.items():
            kept = Counter(self._graph.children[parent]) - children
            cuts[parent] = list(kept.elements())
        return cuts

    def net_bytes(self, plan: Plan) -> int:
        added = sum(map(sum, plan.added.values()))
        return self._snapshot.blocks.bytes_of(plan.freed - self._snapshot.off_the_gpus) - added

    def freed_if_nothing_unseen(self, plan: Plan) -> set[int]:
        """Return the blocks that the plan would free if nothing outside Python referred to them."""
        native = _cuts_below(self._graph.roots_from(Source.NATIVE))
        dying = self._graph.dying_nodes({**_all_cuts(plan), **native})
        return self._graph.freed_blocks(dying | plan.moved | native.keys())

    @cached_property
    def _clean(self) -> Plan:
        return self.after_cuts({})

    def _free(self, targets: list[Target]) -> Plan:
        nodes = nodes_of([target for target in targets if not target.slots])
        hidden = _hidden_among(self._graph.roots_above(nodes))
        return self._with_needed_hidden(Plan(self.cuts_of(targets), hidden))

    def _detach(self, targets: list[Target]) -> Plan:
        tensors = self._snapshot.tensors_under(nodes_of(targets)) & self._index.tensors_with_graphs
        left = obstacles.bound_views(self._snapshot, tensors)
        return self._around_obstacles(tensors, set(), left, lambda _: {})

    def _offload(self, targets: list[Target]) -> Plan:
        snapshot = self._snapshot
        tensors = self._with_whole_models(targets)
        on_gpu = tensors & (self._index.block_of.keys() | self._index.special_tensors)

        def more_obstacles(plan: Plan) -> obstacles.Reasons:
            reasons = obstacles.with_their_models(snapshot, plan.moved, plan.left)
            return reasons | obstacles.to_another_device(snapshot, plan.moved, plan.dying)

        left = obstacles.hooked_weights(snapshot, on_gpu) | self._unable_to_move(on_gpu)
        return self._around_obstacles(tensors, on_gpu, left, more_obstacles)

    def _park(self) -> Plan:
        """Whole blocks move, and nothing is cut. Garbage is collected instead of being moved."""
        snapshot = self._snapshot
        graph = self._graph
        garbage = graph.freed_blocks(graph.dying_nodes({}))
        moving = self._index.block_of.keys() - graph.users_of(garbage)
        more = obstacles.to_parking(snapshot, moving) | self._at_fixed_addresses
        left: obstacles.Reasons = {}
        while more:
            for node in more.keys() & moving:
                users = graph.users[graph.block_of[node]]
                for user in users:
                    left[user] = more.get(user, more[node])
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
        """Return the tensors under these targets. A loose weight brings the rest of its model."""
        below = self._snapshot.below_in_python(nodes_of(targets))
        models = self._snapshot.models_of_loose_weights(below)
        return (below & self._index.tensors) | self._snapshot.tensors_under(models)

    def _compact(self, targets: list[Target]) -> Plan:
        snapshot = self._snapshot
        block_of = self._index.block_of
        tensors = snapshot.tensors_under(nodes_of(targets))
        copies = self._worth_copying((tensors & block_of.keys()) - self._index.special_tensors)
        chosen = {node for node in tensors if block_of.get(node) in copies}

        def more_obstacles(plan: Plan) -> obstacles.Reasons:
            return obstacles.to_a_round_trip(snapshot, plan.moved, plan.freed)

        plan = self._around_obstacles(tensors, chosen, self._unable_to_move(chosen), more_obstacles)
        added = {address: copies[address] for address in self._graph.blocks_of(plan.moved)}
        return replace(plan, added=added)

    def _worth_copying(self, tensors: set[int]) -> dict[int, list[int]]:
        """Return the blocks that are mostly unused or keep a segment, with their copies' sizes."""
        blocks = self._snapshot.blocks
        copies_of = {}
        for address in self._graph.blocks_of(tensors) - self._snapshot.off_the_gpus:
            size = blocks.sizes[address]
            is_straggler = address in blocks.stragglers
            if not is_straggler and size < VIEWED_BLOCK:
                continue
            users = self._snapshot.layouts(tensors.intersection(self._graph.users[address]))
            groups = layouts.copy_groups(users, size)
            copies = [memory_map.block_size(requested) for _, requested in groups]
            if is_straggler or sum(copies) < size / 2:
                copies_of[address] = copies
        return copies_of

    def _around_obstacles(
        self,
        tensors: set[int],
        moving: set[int],
        left: obstacles.Reasons,
        more_obstacles: Callable[[Plan], obstacles.Reasons],
    ) -> Plan:
        """A tensor that stays can make others stay too, so plan again until no more do."""
        while True:
            plan = self._changing(tensors, moving, left)
            more = more_obstacles(plan)
            more |= obstacles.saved_views(self._snapshot, plan.detached, plan.dying)
            if not more:
                return plan
            left = left | more

    def _changing(self, tensors: set[int], moving: set[int], left: obstacles.Reasons) -> Plan:
        """Detach these tensors and move some of them, except for those that are `left`."""
        index = self._index
        graph = self._graph
        moved = moving - left.keys()
        detached = (tensors & index.tensors_with_graphs) | (moved & index.base_of.keys())
        detached -= left.keys()
        detached -= obstacles.bound_views(self._snapshot, detached).keys()
        cuts: dict[int, list[int]] = {}
        for node in detached & graph.children.keys():
            cuts[node] = []
            for child in graph.children[node]:
                if child != index.base_of.get(node) and child not in graph.autograd_nodes:
                    cuts[node].append(child)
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
        needed = _hidden_among(holding)
        return self._with_outcome(replace(plan, hidden=[*plan.hidden, *needed]))

    def _with_outcome(self, plan: Plan) -> Plan:
        if any(root.is_traceback for root in plan.hidden):
            # `%debug` expects either all the references to the traceback, or none.
            tracebacks = [root for root in self._hidden if root.is_traceback]
            plan = replace(plan, hidden=[*plan.hidden, *tracebacks])
        dying = self._graph.dying_nodes(_all_cuts(plan))
        freed = self._graph.freed_blocks(dying | plan.moved)
        return replace(plan, dying=dying, freed=freed, is_certain=self._is_certain(dying))

    def _is_certain(self, dying: set[int]) -> bool:
        """The outcome is uncertain if a dying node may own blocks that the search did not find."""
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


def _hidden_among(roots: list[Root]) -> list[Root]:
    return [root for root in roots if root.source is Source.HIDDEN]


def _cuts_below(roots: Sequence[Root]) -> Cuts:
    return dict.fromkeys(map(id, roots), ())


def _all_cuts(plan: Plan) -> Cuts:
    return {**plan.cuts, **_cuts_below(plan.hidden)}
