"""The second question: what grew while the cell ran? The heap tells, however it was stored."""

import ast
from collections import Counter, deque
from collections.abc import Iterator

from ...holders.attribution import Share
from ...holders.members import MODULE_REGISTRIES
from ...holders.removals import is_metric
from ...holders.roots import Source
from ...interpreter.objects import is_a, items_of, own_attributes
from ...pytorch import tensors
from ...results.holders import GRAPH, MODEL_ROLES
from ...units import counted, size
from . import hooks, growth_remedies as lightening, stores
from .findings import Finding, Proposal
from .growth_record import Grown, name_of
from .evidence import Scene

_MANY_ITEMS, _MOST_FIELDS = 3, 8
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


def in_containers(scene: Scene) -> Iterator[Finding]:
    """A container has grown if many of its items have blocks that this cell allocated."""
    if scene.step.phase == "checkpoint" or scene.stack.has("from_pretrained"):
        return
    in_use = scene.graph.blocks_of(scene.in_the_model) | scene.model_blocks.keys()
    spare = scene.unclaimed.keys() - in_use - scene.gone
    found: list[Grown] = []
    for share in scene.search.attribution.shares:
        if share.root.source is not Source.GARBAGE and not scene.new.isdisjoint(share.blocks):
            found += _Tree(scene, share, spare).containers()
    smaller = [grown for grown in found if grown.bytes < scene.least]
    for grown in sorted(found, key=lambda each: -each.bytes):
        # Training needs an RNN's outputs for all time steps, but not the losses of all batches.
        is_trained_on = grown.differentiations and scene.step.optimizers
        if grown.bytes >= scene.least and (not is_trained_on or _has_only_losses(grown)):
            yield _finding(grown, smaller)


def in_an_unfinished_list(scene: Scene) -> Iterator[Finding]:
    """The list that an expression was filling went with the error, and so did its blocks."""
    if scene.step.phase not in ("forward", "other") or not scene.stack.has_frames:
        return
    gone = (scene.gone & scene.new & scene.unclaimed.keys()) - scene.model_blocks.keys()
    amount = scene.size(gone)
    if len(gone) < _MANY_ITEMS or amount < scene.room / 5:
        return
    count = max(Counter(scene.unclaimed[address] for address in gone).values())
    for place in reversed(scene.step.outer_places):
        is_building = any(isinstance(node, _COMPREHENSIONS) for node in place.nodes)
        if is_building or any(ast.unparse(call.func) == "map" for call in place.calls()):
            if proposal := lightening.for_a_comprehension(scene, place, amount, count):
                has_graphs = bool(scene.needed[GRAPH])
                what = "every result with its autograd graph" if has_graphs else "every result"
                headline = f"the comprehension on {place} keeps {what} ({size(amount)})."
                claimed = scene.claim(gone)
                yield Finding(headline, [proposal], claimed, "results so far", True, (), has_graphs)
            return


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
            if self._is_a_collection(node) and (grown := self._if_it_has_grown(node)):
                yield grown
            else:
                pending += self._children.get(node, [])

    def _is_a_collection(self, node: int) -> bool:
        """An object's attributes, a model's layers and a batch's fields make none."""
        scene = self._scene
        value, parent = scene.snapshot.object(node), scene.parent_of(node)
        if not (is_a(value, list, deque, dict, set) or type(value) is tuple):
            return False
        if node not in self._children or node in scene.in_the_model:
            return False
        attributes = parent if type(parent) is dict else own_attributes(parent)
        if attributes is value or any(attributes.get(n) is value for n in MODULE_REGISTRIES):
            return False
        fields = items_of(value) if is_a(value, dict, tuple) else []
        if 0 < len(fields) < _MOST_FIELDS and all(map(stores.is_a_gpu_tensor, fields)):
            return len({tensors.reader().shape(field) for field in fields}) == 1
        return True

    def _if_it_has_grown(self, node: int) -> Grown | None:
        scene, items, blocks = self._scene, self._children[node], self._blocks_below(node)
        has_only_lists = all(is_a(scene.snapshot.object(item), list, deque) for item in items)
        is_a_table = has_only_lists and is_a(scene.snapshot.object(node), dict)
        if is_a_table and len(items) == 1 and "'" in name_of(scene, items[0]):
            return None  # The one list has a name of its own.
        lists = items if is_a_table else [node]
        count = max(len(self._children[each]) for each in lists)
        has_models = any(scene.role_of(address) in MODEL_ROLES for address in blocks)
        if count < (2 if has_models else _MANY_ITEMS) or scene.new.isdisjoint(blocks):
            return None
        return Grown(scene, node, lists, blocks, count)

    def _blocks_below(self, node: int) -> set[int]:
        blocks, pending = set(), [node]
        while pending:
            node = pending.pop()
            pending += self._children.get(node, ())
            if node in self._own:
                blocks.add(self._own[node])
        return blocks


def _has_only_losses(grown: Grown) -> bool:
    shape = tensors.reader().shape
    return all(stores.is_a_gpu_tensor(item) and not shape(item) for item in grown.items)


def _finding(grown: Grown, smaller: list[Grown]) -> Finding:
    scene, total, name = grown.scene, grown.bytes, name_of(grown.scene, grown.node)
    by_role: Counter[str] = Counter()
    for address in grown.blocks:
        by_role[scene.role_of(address)] += scene.size([address])
    is_a_graph = 2 * by_role[GRAPH] > total
    so_far = f"{grown.count:,} so far, {size(total)}"
    if is_a_graph:
        headline = f"{name} keeps the autograd graph of every step ({so_far})."
    elif 2 * sum(by_role[role] for role in MODEL_ROLES) > total:
        headline = f"{name} keeps every model that the loop has made ({so_far})."
    elif 4 * grown.visible_bytes < total:
        headline = f"{name} keeps small slices, and each holds its whole tensor ({so_far})."
    else:
        headline = f"{name} has grown to {size(total)} on the GPU ({counted(grown.count, 'item')})."
    proposals = [lightening.for_a_container(grown, smaller), *_lower_limit(grown)]
    proposals = list(_for_a_metric(grown)) or proposals
    if hooks.fill(grown):
        headline = f"a forward hook adds to {name} at every call of the model ({so_far})."
        proposals.insert(0 if hooks.are_forgotten(grown) else 1, hooks.removal(grown))
    label = f"graphs kept by {name}" if is_a_graph else f"kept by {name}"
    return Finding(
        headline, proposals, scene.claim(grown.blocks), label, True, is_a_graph=is_a_graph
    )


def _lower_limit(grown: Grown) -> Iterator[Proposal]:
    value = grown.scene.snapshot.object(grown.node)
    if type(value) is deque and value.maxlen and not grown.has_graphs:
        fitting = len(value) * 4 // 5
        text = f"Lower the deque's `maxlen` from {value.maxlen:,}. About {fitting:,} items fit."
        yield Proposal(grown.bytes // 5, text)


def _for_a_metric(grown: Grown) -> Iterator[Proposal]:
    scene = grown.scene
    _, chain = scene.search.attribution.chain_to(grown.node)
    for metric in [node for node in chain if is_metric(scene.snapshot.object(node))][-1:]:
        yield Proposal(grown.bytes, f"Make {name_of(scene, metric)} with `compute_on_cpu=True`.")
