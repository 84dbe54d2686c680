"""What an action will do, as the result of its dry run."""

from collections.abc import Iterator, Sequence

from ..holders import obstacles
from ..holders.attribution import Attribution
from ..holders.paths import without_internals
from ..holders.plans import Plan, Planner
from ..holders.roots import Root, Source
from ..holders.snapshot import HeapSnapshot
from ..holders.targets import Target, nodes_of
from ..interpreter.objects import own_attributes
from ..pytorch import runtime
from ..results.actions import NO_OBJECT, Left, Reclaimed, StillHeld
from ..units import MIB, listed, size
from .changes import Changes

_MOST_OTHER_HOLDERS = 200


def without_a_map(changes: Changes, freed: int | None) -> Reclaimed:
    variables = changes.names if changes.verb == "free" else []
    return Reclaimed(
        changes.verb,
        dry_run=True,
        freed=freed,
        allocated_freed=freed,
        dropped=(*variables, *_hidden_labels(changes)),
        ends_debug=_ends_debug(changes),
        _variables=tuple(variables),
    )


def of_plan(
    snapshot: HeapSnapshot, planner: Planner, plan: Plan, named: list[Target], changes: Changes
) -> Reclaimed:
    variables, aliases = changes.names, []
    if changes.verb != "free":
        above = snapshot.above_in_python(plan.detached | plan.moved)
        variables = [each.label for each in named if not above.isdisjoint(each.nodes)]
        changed = {r.label for r in snapshot.graph.roots_from(Source.VARIABLE) if id(r) in above}
        aliases = sorted(changed - {each.root.label for each in named if each.root})
    dropped = [*variables, *aliases, *(x for x in _hidden_labels(changes) if x not in variables)]
    if snapshot.graph.garbage:
        dropped.append(snapshot.graph.garbage.label)
    tied = _tied_variables(snapshot, plan, named)
    freed = allocated_freed = None
    if plan.is_certain:
        allocated_freed = planner.net_bytes(plan)
    if plan.is_certain and not _may_release_a_pool(snapshot, changes.verb):
        released = snapshot.blocks.cache(plan.freed - snapshot.parked).releasable
        freed = released - sum(snapshot.blocks.new_segments(plan.added, plan.freed).values())
    return Reclaimed(
        changes.verb,
        dry_run=True,
        freed=freed,
        allocated_freed=allocated_freed,
        dropped=tuple(dropped),
        still_held_by=_still_held(snapshot, plan, named, is_free=changes.verb == "free"),
        ends_debug=_ends_debug(changes),
        left=left_by(snapshot, plan, named),
        _variables=tuple(variables),
        _aliases=tuple(aliases),
        _names_for_a_retry=(*changes.names, *tied) if tied else (),
        _stays_parked=not snapshot.parked.isdisjoint(snapshot.graph.blocks_of(plan.left)),
        _notes=tuple(_after_an_offload(snapshot, plan)) if changes.verb == "offload" else (),
    )


def _hidden_labels(changes: Changes) -> list[str]:
    return sorted({reference.label for reference in changes.hidden})


def _ends_debug(changes: Changes) -> bool:
    return any(reference.kind == "traceback" for reference in changes.hidden)


def _may_release_a_pool(snapshot: HeapSnapshot, verb: str) -> bool:
    """What goes with a pool's owner is not worked out."""
    for segment in snapshot.blocks.segments:
        if segment.pool and segment.unused:
            owners = snapshot.pool_owners.get(segment.pool)
            if owners is None or (verb == "free" and owners.objects):
                return True
    return False


def _after_an_offload(snapshot: HeapSnapshot, plan: Plan) -> Iterator[str]:
    """What will not work as it did."""
    graph, above = snapshot.graph, snapshot.above_in_python(plan.moved)
    optimizers = [node for node in above if snapshot.is_optimizer(node)]
    weights = {node for node in plan.moved if snapshot.is_weight(node)}
    state = graph.blocks_of(snapshot.below_in_python(optimizers) - plan.moved)
    if optimizers and not weights:
        yield "The optimizer cannot step until its state is back."
    elif state:
        holding = [root for root in graph.roots_holding(state) if root.is_nameable]
        names = listed(sorted(f"`{root.label}`" for root in holding))
        yield (
            f"{size(snapshot.blocks.bytes_of(state))} of an optimizer's tensors stays behind"
            f"{names and ', under '}{names}: "
            "it cannot step until the weights are back, or it is offloaded too."
        )
    models = [node for node in snapshot.above_in_python(weights) if snapshot.is_module(node)]
    if any(map(snapshot.is_weight, snapshot.below_in_python(models) - plan.moved)):
        yield "That leaves a model on two devices, so it cannot run until it is back."
    elif any(_keeps_a_device(snapshot.object(node)) for node in snapshot.above_in_python(weights)):
        yield "A library still takes the model to be on the GPU, and may send inputs there."
    bases = {base for view, base in snapshot.index.base_of.items() if view in plan.moved}
    if bases - plan.dying - plan.moved:
        yield "On the CPU, a view is a copy that no longer follows its base."


def _keeps_a_device(value: object) -> bool:
    device = runtime.loaded().device
    return any(type(attribute) is device for attribute in own_attributes(value).values())


def _tied_variables(snapshot: HeapSnapshot, plan: Plan, named: list[Target]) -> tuple[str, ...]:
    """Those that an offload must name too, since they share elements with what it was given."""
    graph = snapshot.graph
    tied = [node for node, reason in plan.left.items() if reason == obstacles.TIED]
    users = {node for address in graph.blocks_of(tied) for node in graph.users[address]}
    above = snapshot.above_in_python(users - snapshot.below_in_python(nodes_of(named)))
    return tuple(sorted(r.label for r in graph.roots.values() if r.is_nameable and id(r) in above))


def causes_first(left: list[Left]) -> tuple[Left, ...]:
    return tuple(sorted(left, key=lambda place: place.reason == obstacles.WITH_THE_REST))


def _roots_of(named: Sequence[Target]) -> list[Root]:
    return list(dict.fromkeys(each.root for each in named if each.root))


def left_by(snapshot: HeapSnapshot, plan: Plan, named: Sequence[Target] = ()) -> tuple[Left, ...]:
    """One entry for each name and reason. No block is counted twice."""
    if not plan.left:
        return ()
    attribution, graph = Attribution(snapshot, first=_roots_of(named)), snapshot.graph
    groups: dict[tuple[Root, str], list[int]] = {}
    for share in attribution.shares:
        for node in share.nodes:
            if node in plan.left:
                groups.setdefault((share.root, plan.left[node]), []).append(node)
    found = []
    counted: set[int] = set()
    for (root, reason), nodes in groups.items():
        path = root.label or NO_OBJECT
        if len(nodes) == 1 and root.label:
            paths = attribution.paths_to(nodes[0])
            path = without_internals(snapshot, paths)[-1].text
        blocks = graph.blocks_of(nodes) or graph.blocks_of(graph.below(nodes))
        if blocks - counted:
            found.append(Left(path, snapshot.blocks.bytes_of(blocks - counted), reason))
        counted |= blocks
    return causes_first(found)


def _let_go_by_free(snapshot: HeapSnapshot, plan: Plan, named: list[Target]) -> set[int]:
    """The tensors that the user expects to go. Those of a model that has a variable of its own
    are not among them, unless a model is named or nothing else goes."""
    graph, nodes = snapshot.graph, nodes_of(named)
    variables = [snapshot.node_of(root) for root in graph.roots_from(Source.VARIABLE)]
    live = [node for node in variables if snapshot.is_module(node) and node not in nodes]
    if not plan.freed or any(map(snapshot.is_module, nodes)):
        live = []
    return snapshot.tensors_under(nodes) - snapshot.tensors_under(live)


def _still_held(
    snapshot: HeapSnapshot, plan: Plan, named: list[Target], is_free: bool
) -> tuple[StillHeld, ...]:
    """Who else keeps the memory that the names were to let go of."""
    graph, blocks = snapshot.graph, snapshot.blocks
    under_names = graph.blocks_under(nodes_of(named))
    kept = under_names - plan.freed - snapshot.parked
    # A graph leads to weights too, which nobody expects to go with it.
    outside_graphs = graph.blocks_of(graph.below(graph.roots, avoid=graph.autograd_nodes))
    let_go = _let_go_by_free(snapshot, plan, named) if is_free else plan.moved | plan.left.keys()
    kept -= outside_graphs - graph.blocks_of(let_go)
    gone = {*(each.root for each in named if each.is_variable), *plan.hidden, graph.garbage}
    held: dict[str, int] = {}
    for root in graph.roots_holding(kept)[:_MOST_OTHER_HOLDERS]:
        if root not in gone:
            label = root.label or "something that Python cannot see"
            # A tensor that has moved no longer holds its old block.
            staying = graph.below([id(root)], plan.cuts) - plan.moved
            held[label] = max(held.get(label, 0), blocks.bytes_of(graph.blocks_of(staying) & kept))
    least = min(MIB, blocks.bytes_of(under_names) // 10)
    ranked = sorted(held.items(), key=lambda item: (-item[1], item[0]))
    return tuple(StillHeld(path, n) for path, n in ranked if n > least)
