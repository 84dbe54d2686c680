"""The second question: what grew while the cell ran? The heap tells, however it was stored."""

import ast
import statistics
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from ...heap.attribution import Share
from ...heap.members import MODULE_REGISTRIES
from ...heap.removals import is_metric
from ...heap.roots import Source
from ...interpreter.objects import is_a, items_of, own_attributes
from ...pytorch import tensors
from ...results.holders import GRAPH, MODEL_ROLES
from ...units import counted, size
from . import storing
from .findings import Finding, Proposal
from .scene import Scene
from .storing import Grown

_MANY_ITEMS, _MANY_STEPS = 3, 8
_MOST_CARRIERS = 40
_COLLECTIONS = (list, deque, dict, set, tuple)
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


def in_containers(scene: Scene) -> Iterator[Finding]:
    """A container has grown if many of its items have blocks that this cell allocated."""
    if scene.step.phase == "checkpoint" or scene.stack.has("from_pretrained"):
        return
    in_use = scene.graph.blocks_of(scene.in_the_model) | scene.model_blocks.keys()
    spare = scene.unclaimed.keys() - in_use - scene.gone
    found = []
    for share in scene.search.attribution.shares:
        if share.root.source is not Source.GARBAGE and not scene.new.isdisjoint(share.blocks):
            found += _Tree(scene, share, spare).containers()
    found.sort(key=lambda grown: -scene.size(grown.blocks))
    for grown in found:
        if scene.size(grown.blocks) < scene.least:
            continue
        if not storing.is_differentiated(scene, grown) or storing.has_only_losses(scene, grown):
            smaller = [each for each in found if scene.size(each.blocks) < scene.least]
            yield _of_a_container(scene, grown, smaller)


def in_long_graphs(scene: Scene) -> Iterator[Finding]:
    """A graph that uses the same weights many times has been kept over many steps."""
    graph, index = scene.graph, scene.snapshot.index
    uses = _uses_of_weights(scene)
    repeated = [node for node, count in uses.items() if count > 1]
    carriers = index.tensors_with_graphs.intersection(scene.graph.above(repeated))
    named = [node for node in carriers if scene.search.attribution.role.get(node) != GRAPH]
    if not named or len(named) > _MOST_CARRIERS:
        named = [n for n in named if not is_a(_parent(scene, n), list, deque)][:_MOST_CARRIERS]
    candidates = []
    for node in named:
        below = graph.below([node])
        blocks = graph.blocks_of(below) - scene.model_blocks.keys()
        steps = statistics.median_high(uses[leaf] for leaf in below & uses.keys())
        if steps > 1 and scene.size(blocks & scene.new) >= scene.least:
            is_of_a_pair = type(_parent(scene, node)) is tuple  # An LSTM's state is one.
            named_node = scene.search.attribution.parent[node] if is_of_a_pair else node
            candidates.append(Grown(node, [], blocks, steps, name_of(scene, named_node)))
    carried = [grown for grown in candidates if storing.carrying_statements(scene, grown)]
    lasting = [g for g in candidates if g.count >= _MANY_STEPS and g.node not in scene.in_the_model]
    for grown in sorted(carried or lasting, key=lambda each: _rank(scene, each))[:1]:
        if proposals := storing.for_a_long_graph(scene, grown):
            amount = scene.claim(grown.blocks)
            so_far = f"{grown.count:,} so far, {size(amount)}"
            headline = f"{grown.name} keeps the autograd graph of every step ({so_far})."
            yield Finding(headline, proposals, amount, f"graphs kept by {grown.name}", True)


def in_an_unfinished_list(scene: Scene) -> Iterator[Finding]:
    """The list that an expression was filling went with the error, and so did its blocks."""
    if scene.step.phase not in ("forward", "other") or scene.stack.calls[-1].frame is None:
        return
    gone = (scene.gone & scene.new & scene.unclaimed.keys()) - scene.model_blocks.keys()
    repeats = Counter(scene.unclaimed[address] for address in gone)
    outside = [place for call, place in scene.stack.users if call not in scene.step.inner_calls]
    if len(gone) < _MANY_ITEMS or scene.size(gone) < scene.room / 5:
        return
    for place in reversed(outside):
        lists = [node for node in place.nodes if isinstance(node, _COMPREHENSIONS)]
        if not lists and not any(ast.unparse(call.func) == "map" for call in place.calls()):
            continue
        count = repeats.most_common(1)[0][1]
        name = f"the list that {place} is building"
        proposals = storing.for_a_comprehension(scene, place, Grown(0, [], gone, count, name))
        if proposals:
            amount = scene.claim(gone)
            headline = f"{name} keeps all its results on the GPU ({size(amount)} so far)."
            yield Finding(headline, proposals, amount, "results so far", True)
        return


def name_of(scene: Scene, node: int) -> str:
    """In the user's own words, which leave out a library's private attributes."""
    paths = scene.search.attribution.paths_to(node)
    is_in_a_queue = paths[-1].attribute == "queue" and len(paths) > 1
    text = paths[-2 if is_in_a_queue else -1].text
    if text.startswith("last traceback") or "hook" in text:
        text = text.rpartition(" → ")[2]
    name, _, function = text.partition(" in ")
    function, _, rest = function.partition("()")
    name = f"{name}{rest}".partition("._")[0].partition(" … ")[0]
    return f"`{name}` in `{function}()`" if function else f"`{name}`"


class _Tree:
    """One root's share of the heap, with the spare blocks below each node."""

    def __init__(self, scene: Scene, share: Share, spare: set[int]) -> None:
        self._scene, self._top = scene, share.nodes[0]
        self._own = {node: at for at, node in share.blocks.items() if at in spare}
        self._children: dict[int, list[int]] = {}
        for node in reversed(share.nodes[1:]):
            if node in self._own or node in self._children:
                self._children.setdefault(scene.search.attribution.parent[node], []).append(node)

    def containers(self) -> Iterator[Grown]:
        snapshot, pending = self._scene.snapshot, [self._top]
        while pending:
            node = pending.pop()
            if node in snapshot.index.tensors or snapshot.is_optimizer(node):
                continue
            children = self._children.get(node, [])
            if grown := self._as_a_container(node, children):
                yield grown
            else:
                pending += children

    def _as_a_container(self, node: int, items: list[int]) -> Grown | None:
        scene = self._scene
        if not items or not self._is_a_collection(node) or node in scene.in_the_model:
            return None
        blocks = self._blocks_below(node)
        has_models = any(scene.role_of(address) in MODEL_ROLES for address in blocks)
        lists = [item for item in items if is_a(scene.snapshot.object(item), list, deque)]
        is_a_table = is_a(scene.snapshot.object(node), dict) and lists == items
        count = max(len(self._children[each]) for each in lists) if is_a_table else len(items)
        is_many = count >= _MANY_ITEMS or (has_models and count > 1)
        if not is_many or scene.new.isdisjoint(blocks):
            return None
        if is_a_table and len(lists) == 1 and "'" in name_of(scene, lists[0]):
            return None  # The one list has a name of its own.
        return Grown(node, lists if is_a_table else [node], blocks, count, name_of(scene, node))

    def _is_a_collection(self, node: int) -> bool:
        """An object's attributes, a model's layers and a call's arguments make none."""
        scene, value = self._scene, self._scene.snapshot.object(node)
        if not is_a(value, *_COLLECTIONS) or (is_a(value, tuple) and type(value) is not tuple):
            return False
        parent = _parent(scene, node)
        attributes = parent if type(parent) is dict else own_attributes(parent)
        is_a_registry = any(attributes.get(name) is value for name in MODULE_REGISTRIES)
        is_a_batch = is_a(value, dict, tuple) and len(value) < _MANY_STEPS
        if is_a_batch and all(id(item) in scene.snapshot.index.tensors for item in items_of(value)):
            return len({tensors.reader().shape(item) for item in items_of(value)}) == 1
        return own_attributes(parent) is not value and not is_a_registry

    def _blocks_below(self, node: int) -> set[int]:
        blocks, pending = set(), [node]
        while pending:
            node = pending.pop()
            pending += self._children.get(node, ())
            if node in self._own:
                blocks.add(self._own[node])
        return blocks


def _of_a_container(scene: Scene, grown: Grown, smaller: list[Grown]) -> Finding:
    in_graphs = {at for at in grown.blocks if scene.role_of(at) == GRAPH}
    weights = {at for at in grown.blocks if scene.role_of(at) in MODEL_ROLES}
    total, name = scene.size(grown.blocks), grown.name
    so_far = f"{grown.count:,} so far, {size(total)}"
    shown = storing.visible_bytes(scene, grown)
    if 2 * scene.size(in_graphs) > total:
        headline = f"{name} keeps the autograd graph of every step ({so_far})."
    elif 2 * scene.size(weights) > total:
        headline = f"{name} keeps the models of earlier rounds ({so_far})."
    elif 4 * shown < total:
        headline = f"{name} keeps small slices, and each holds its whole tensor ({so_far})."
    else:
        headline = f"{name} has grown to {size(total)} on the GPU ({counted(grown.count, 'item')})."
    proposals = [*_of_the_container_itself(scene, grown, total)]
    proposals += storing.for_a_container(scene, grown, smaller)
    proposals.sort(key=lambda proposal: proposal.is_advice)
    label = f"graphs kept by {name}" if 2 * scene.size(in_graphs) > total else f"kept by {name}"
    return Finding(headline, proposals, scene.claim(grown.blocks), label, True)


def _of_the_container_itself(scene: Scene, grown: Grown, total: int) -> Iterator[Proposal]:
    value = scene.snapshot.object(grown.node)
    if type(value) is deque and value.maxlen:
        fitting = int(len(value) * 0.8)
        text = f"Its `maxlen` is {value.maxlen:,}, and about {fitting:,} items fit. Lower it."
        yield Proposal(total // 5, text)
    _, chain = scene.search.attribution.chain_to(grown.node)
    for metric in [node for node in chain if is_metric(scene.snapshot.object(node))][-1:]:
        yield Proposal(total, f"Make {name_of(scene, metric)} with `compute_on_cpu=True`.")


def _rank(scene: Scene, grown: Grown) -> tuple[bool, int]:
    """The running model's own variables have all that the carried one has, and a little more."""
    return grown.node in scene.in_the_model and " in `" in grown.name, -scene.size(grown.blocks)


def _uses_of_weights(scene: Scene) -> dict[int, int]:
    """By each weight's node in the graphs. Under autocast, all uses go through one cast."""
    graph, found = scene.graph, {}
    for node in graph.autograd_nodes:
        if type(scene.snapshot.object(node)).__name__ == "AccumulateGrad":
            users = [each for each in graph.parents[node] if each in graph.autograd_nodes]
            if len(users) == 1 and "ToCopy" in type(scene.snapshot.object(users[0])).__name__:
                users = graph.parents[users[0]]
            found[node] = len(set(users))
    return found


def _parent(scene: Scene, node: int) -> Any:
    return scene.snapshot.object(scene.search.attribution.parent.get(node, 0))
