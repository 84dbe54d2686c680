"""Predict what a command will do. The prediction is the result of its dry run."""

from collections.abc import Iterable, Sequence

from ..holders import obstacles
from ..holders.attribution import Attribution
from ..holders.paths import without_internals
from ..holders.plans import Plan, Planner
from ..holders.roots import Root, Source
from ..holders.snapshot import HeapSnapshot
from ..holders.targets import Target, nodes_of, other_values
from ..interpreter.objects import own_attributes
from ..pytorch import runtime
from ..results.actions import NO_OBJECT, Left, Reclaimed, StillHeld
from ..units import MIB
from . import messages
from .changes import Changes, has_a_traceback

_MOST_OTHER_HOLDERS = 200


def without_a_map(changes: Changes, freed: int | None) -> Reclaimed:
    """Predict `clean` or `free` where the allocator's blocks cannot be listed."""
    variables = []
    if changes.verb == "free":
        variables = changes.names
    hidden = _hidden_labels(changes)
    return Reclaimed(
        changes.verb,
        dry_run=True,
        freed=freed,
        allocated_freed=freed,
        dropped=(*variables, *hidden),
        ends_debug=has_a_traceback(changes.hidden),
        _variables=tuple(variables),
        _hidden=tuple(hidden),
    )


def _hidden_labels(changes: Changes) -> list[str]:
    return sorted({reference.label for reference in changes.hidden})


class Forecast:
    """What will come of one plan. It refers to the snapshot, so it must not outlive the search."""

    def __init__(
        self, snapshot: HeapSnapshot, plan: Plan, named: list[Target], changes: Changes
    ) -> None:
        self._snapshot = snapshot
        self._graph = snapshot.graph
        self._plan = plan
        self._named = named
        self._changes = changes
        self._verb = changes.verb

    def result(self, planner: Planner) -> Reclaimed:
        variables, aliases = self._changed_variables()
        hidden = [label for label in _hidden_labels(self._changes) if label not in variables]
        if self._graph.garbage:
            hidden.append(self._graph.garbage.label)
        allocated_freed = None
        if self._plan.is_certain:
            allocated_freed = planner.net_bytes(self._plan)
        blocks_left = self._graph.blocks_of(self._plan.left)
        return Reclaimed(
            self._verb,
            dry_run=True,
            freed=self._reserved_freed(),
            allocated_freed=allocated_freed,
            dropped=(*variables, *aliases, *hidden),
            still_held_by=self._still_held(),
            ends_debug=has_a_traceback(self._changes.hidden),
            left=left_by(self._snapshot, self._plan, self._named),
            _variables=tuple(variables),
            _aliases=tuple(aliases),
            _hidden=tuple(hidden),
            _other_values=tuple(self._other_values()),
            _names_for_a_retry=self._names_for_a_retry(),
            _stays_parked=not self._snapshot.parked.isdisjoint(blocks_left),
            _notes=self._notes(),
        )

    def _changed_variables(self) -> tuple[list[str], list[str]]:
        """Return the given names that change, and the other variables that show the change."""
        if self._verb == "free":
            return self._changes.names, []
        changing = self._snapshot.above_in_python(self._plan.detached | self._plan.moved)
        names = []
        for target in self._named:
            if not changing.isdisjoint(target.nodes):
                names.append(target.label)
        aliases = set()
        for root in self._graph.roots_from(Source.VARIABLE):
            if id(root) in changing:
                aliases.add(root.label)
        for root in _roots_of(self._named):
            aliases.discard(root.label)
        return names, sorted(aliases)

    def _other_values(self) -> list[str]:
        """An object that something else still refers to keeps its values, so it is left out."""
        if self._verb != "free":
            return []
        dying = []
        for target in self._named:
            # The members of a traceback are the interpreter's own, and mean nothing to the user.
            if target.root and target.root.is_traceback and not target.slots:
                continue
            if not self._plan.dying.isdisjoint(target.nodes):
                dying.append(target)
        return other_values(self._snapshot, dying)

    def _reserved_freed(self) -> int | None:
        plan = self._plan
        if not plan.is_certain or self._may_release_a_pool():
            return None
        blocks = self._snapshot.blocks
        released = blocks.cache(plan.freed - self._snapshot.off_the_gpus).releasable
        taken = sum(blocks.new_segments(plan.added, plan.freed).values())
        return released - taken

    def _may_release_a_pool(self) -> bool:
        """A plan does not work out whether the owner of a private pool goes."""
        for segment in self._snapshot.blocks.segments:
            if not segment.pool or not segment.unused:
                continue
            owners = self._snapshot.pool_owners.get(segment.pool)
            if owners is None:
                return True
            if self._verb == "free" and owners.objects:
                return True
        return False

    def _names_for_a_retry(self) -> tuple[str, ...]:
        """If tensors stay because other variables share their elements, add those variables."""
        tied = [node for node, reason in self._plan.left.items() if reason == obstacles.TIED]
        sharers: set[int] = set()
        for address in self._graph.blocks_of(tied):
            sharers.update(self._graph.users[address])
        sharers -= self._snapshot.below_in_python(nodes_of(self._named))
        above = self._snapshot.above_in_python(sharers)
        more_names = _names_of(root for root in self._graph.roots.values() if id(root) in above)
        if not more_names:
            return ()
        return (*self._changes.names, *more_names)

    def _notes(self) -> tuple[str, ...]:
        """Say what will no longer work after an offload."""
        if self._verb != "offload":
            return ()
        weights = set(filter(self._snapshot.is_weight, self._plan.moved))
        notes = [self._optimizer_note(weights), self._model_note(weights), self._view_note()]
        return tuple(filter(None, notes))

    def _optimizer_note(self, moved_weights: set[int]) -> str | None:
        snapshot = self._snapshot
        moved = self._plan.moved
        optimizers = list(filter(snapshot.is_optimizer, snapshot.above_in_python(moved)))
        if optimizers and not moved_weights:
            return messages.OPTIMIZER_OFFLOADED
        staying = self._graph.blocks_of(snapshot.below_in_python(optimizers) - moved)
        if not staying:
            return None
        variables = _names_of(self._graph.roots_holding(staying))
        return messages.optimizer_left_behind(snapshot.blocks.bytes_of(staying), variables)

    def _model_note(self, moved_weights: set[int]) -> str | None:
        snapshot = self._snapshot
        owners = snapshot.above_in_python(moved_weights)
        models = list(filter(snapshot.is_module, owners))
        staying = snapshot.below_in_python(models) - self._plan.moved
        if any(map(snapshot.is_weight, staying)):
            return messages.MODEL_SPLIT
        for node in owners:
            if _has_a_device_attribute(snapshot.object(node)):
                return messages.DEVICE_REMEMBERED
        return None

    def _view_note(self) -> str | None:
        plan = self._plan
        for view, base in self._snapshot.index.base_of.items():
            base_stays = base not in plan.dying and base not in plan.moved
            if view in plan.moved and base_stays:
                return messages.VIEW_COPIED
        return None

    def _still_held(self) -> tuple[StillHeld, ...]:
        """Find what else keeps the memory that the command was meant to free."""
        graph = self._graph
        blocks = self._snapshot.blocks
        under_names = graph.blocks_under(nodes_of(self._named))
        kept = self._unexpectedly_kept(under_names)
        gone = {*self._plan.hidden, graph.garbage}
        for target in self._named:
            if target.is_variable:
                gone.add(target.root)

        held: dict[str, int] = {}
        for root in graph.roots_holding(kept)[:_MOST_OTHER_HOLDERS]:
            if root in gone:
                continue
            # A tensor that has moved no longer holds its old block.
            staying = graph.below([id(root)], self._plan.cuts) - self._plan.moved
            size = blocks.bytes_of(graph.blocks_of(staying) & kept)
            label = root.label or "something that Python cannot see"
            held[label] = max(held.get(label, 0), size)

        negligible = min(MIB, blocks.bytes_of(under_names) // 10)
        holders = [StillHeld(label, size) for label, size in held.items() if size > negligible]
        return tuple(sorted(holders, key=lambda holder: (-holder.bytes, holder.path)))

    def _unexpectedly_kept(self, under_names: set[int]) -> set[int]:
        graph = self._graph
        kept = under_names - self._plan.freed - self._snapshot.off_the_gpus
        # An autograd graph also leads to the weights, which nobody expects to go with it.
        outside_graphs = graph.blocks_of(graph.below(graph.roots, avoid=graph.autograd_nodes))
        expected_to_stay = outside_graphs - graph.blocks_of(self._expected_to_go())
        return kept - expected_to_stay

    def _expected_to_go(self) -> set[int]:
        """Return the tensors whose memory the user expects the command to free."""
        if self._verb != "free":
            return self._plan.moved | self._plan.left.keys()
        snapshot = self._snapshot
        nodes = nodes_of(self._named)
        expected = snapshot.tensors_under(nodes)
        names_a_model = any(map(snapshot.is_module, nodes))
        if names_a_model or not self._plan.freed:
            return expected
        # Someone who frees an optimizer does not expect the model in another variable to go too.
        variables = map(snapshot.node_of, self._graph.roots_from(Source.VARIABLE))
        return expected - snapshot.tensors_under(list(filter(snapshot.is_module, variables)))


def left_by(snapshot: HeapSnapshot, plan: Plan, named: Sequence[Target] = ()) -> tuple[Left, ...]:
    """List what a plan leaves, with one entry for each holder and reason."""
    if not plan.left:
        return ()
    graph = snapshot.graph
    attribution = Attribution(snapshot, first=_roots_of(named))
    groups: dict[tuple[Root, str], list[int]] = {}
    for share in attribution.shares:
        for node in share.nodes:
            if node in plan.left:
                groups.setdefault((share.root, plan.left[node]), []).append(node)

    left = []
    counted: set[int] = set()
    for (root, reason), nodes in groups.items():
        path = root.label or NO_OBJECT
        if len(nodes) == 1 and root.label:
            path = without_internals(snapshot, attribution.paths_to(nodes[0]))[-1].text
        # A sparse tensor or a subclass has no block of its own, but its inner tensors do.
        blocks = graph.blocks_of(nodes) or graph.blocks_of(graph.below(nodes))
        uncounted = blocks - counted
        if uncounted:
            left.append(Left(path, snapshot.blocks.bytes_of(uncounted), reason))
        counted |= blocks
    return causes_first(left)


def causes_first(left: list[Left]) -> tuple[Left, ...]:
    """Put last the tensors that stay only because another one does."""
    return tuple(sorted(left, key=lambda place: place.reason == obstacles.WITH_THE_REST))


def _roots_of(named: Sequence[Target]) -> list[Root]:
    return list(dict.fromkeys(target.root for target in named if target.root))


def _names_of(roots: Iterable[Root]) -> list[str]:
    return sorted(root.label for root in roots if root.is_nameable)


def _has_a_device_attribute(value: object) -> bool:
    device_type = runtime.loaded().device
    return any(type(attribute) is device_type for attribute in own_attributes(value).values())
