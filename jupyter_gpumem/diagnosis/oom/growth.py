"""Find the containers that grew while the cell ran. The heap shows them, whatever the code is."""

import ast
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

from ...holders.attribution import Share
from ...holders.members import MODULE_REGISTRIES
from ...holders.roots import Source
from ...interpreter.objects import is_a, items_of, own_attributes
from ...interpreter.source import SourceLine
from ...pytorch import tensors
from ...pytorch.stacks import Phase
from ...results.holders import GRAPH, MODEL_ROLES
from . import growth_remedies, messages, stores
from .evidence import Evidence
from .findings import Finding
from .growth_record import Growth, name_of

_MANY_ITEMS = 3
_MANY_MODELS = 2
_MOST_FIELDS = 8
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


def in_containers(evidence: Evidence) -> Iterator[Finding]:
    """A container has grown if many of its items have blocks that this cell allocated."""
    if evidence.step.reads_a_checkpoint or evidence.stack.has("from_pretrained"):
        return
    in_use = evidence.graph.blocks_of(evidence.in_the_model) | evidence.model_blocks.keys()
    spare = evidence.unclaimed.keys() - in_use - evidence.gone
    growths: list[Growth] = []
    for share in evidence.search.attribution.shares:
        if share.root.source is not Source.GARBAGE and not evidence.new.isdisjoint(share.blocks):
            growths += _Tree(evidence, share, spare).growths()
    small = []
    for growth in growths:
        if growth.bytes < evidence.least_to_report:
            small.append(growth)
    for growth in sorted(growths, key=lambda growth: -growth.bytes):
        # Training needs an RNN's outputs for all time steps, but not the losses of all batches.
        is_trained_on = growth.backward_passes and evidence.step.optimizers
        if is_trained_on and not _has_only_losses(growth):
            continue
        if growth.bytes >= evidence.least_to_report:
            yield _finding(growth, small)


def in_an_unfinished_list(evidence: Evidence) -> Iterator[Finding]:
    """The list that a comprehension was filling went with the error, and so did its blocks."""
    if evidence.step.phase not in (Phase.FORWARD, Phase.OTHER) or not evidence.stack.has_frames:
        return
    gone = evidence.gone & evidence.new & evidence.unclaimed.keys()
    gone -= evidence.model_blocks.keys()
    amount = evidence.size(gone)
    if len(gone) < _MANY_ITEMS or amount < evidence.capacity / 5:
        return
    place = next(filter(_builds_a_list, reversed(evidence.step.outer_places)), None)
    if place is None:
        return
    count = max(Counter(map(evidence.unclaimed.get, gone)).values())  # The items are of one size.
    proposal = growth_remedies.for_a_comprehension(evidence, place, amount, count)
    if proposal is None:
        return
    has_graphs = bool(evidence.needed[GRAPH])
    yield Finding(
        messages.comprehension(place, has_graphs, amount),
        [proposal],
        evidence.claim(gone),
        messages.RESULTS_LABEL,
        recurs=True,
        is_a_graph=has_graphs,
    )


def _builds_a_list(place: SourceLine) -> bool:
    for node in place.nodes:
        is_a_map = isinstance(node, ast.Call) and ast.unparse(node.func) == "map"
        if is_a_map or isinstance(node, _COMPREHENSIONS):
            return True
    return False


class _Tree:
    """The nodes of one root's share of the heap that lead to spare blocks."""

    def __init__(self, evidence: Evidence, share: Share, spare: set[int]) -> None:
        self._evidence = evidence
        self._top = share.nodes[0]
        self._block_of = {node: block for block, node in share.blocks.items() if block in spare}
        self._children: dict[int, list[int]] = {}
        parent_of = evidence.search.attribution.parent
        for node in reversed(share.nodes[1:]):
            if node in self._block_of or node in self._children:
                self._children.setdefault(parent_of[node], []).append(node)

    def growths(self) -> Iterator[Growth]:
        """Yield the outermost containers that have grown."""
        snapshot = self._evidence.snapshot
        pending = [self._top]
        while pending:
            node = pending.pop()
            if node in snapshot.index.tensors or snapshot.is_optimizer(node):
                continue
            growth = self._growth_of(node)
            if growth:
                yield growth
            else:
                pending += self._children.get(node, [])

    def _is_a_collection(self, node: int) -> bool:
        """An object's attributes, a model's layers and a batch's fields are not collections."""
        value = self._evidence.snapshot.object(node)
        if not (is_a(value, list, deque, dict, set) or type(value) is tuple):
            return False
        if node not in self._children or node in self._evidence.in_the_model:
            return False
        attributes = self._evidence.parent_of(node)
        if type(attributes) is not dict:
            attributes = own_attributes(attributes)
        if attributes is value or any(attributes.get(name) is value for name in MODULE_REGISTRIES):
            return False
        if not is_a(value, dict, tuple):
            return True
        fields = items_of(value)
        if 0 < len(fields) < _MOST_FIELDS and all(map(stores.is_a_gpu_tensor, fields)):
            return len(set(map(tensors.reader().shape, fields))) == 1
        return True

    def _growth_of(self, node: int) -> Growth | None:
        if not self._is_a_collection(node):
            return None
        evidence = self._evidence
        lists = [node]
        if self._is_a_dict_of_lists(node):
            lists = self._children[node]
            if len(lists) == 1 and "'" in name_of(evidence, lists[0]):
                return None  # The one list is reported under its own key.
        count = max(len(self._children[container]) for container in lists)
        blocks = self._blocks_below(node)
        has_models = not set(MODEL_ROLES).isdisjoint(map(evidence.role_of, blocks))
        has_many = count >= _MANY_ITEMS or (has_models and count >= _MANY_MODELS)
        if not has_many or evidence.new.isdisjoint(blocks):
            return None
        return Growth(evidence, node, lists, blocks, count)

    def _is_a_dict_of_lists(self, node: int) -> bool:
        object_of = self._evidence.snapshot.object
        if not is_a(object_of(node), dict):
            return False
        return all(is_a(object_of(child), list, deque) for child in self._children[node])

    def _blocks_below(self, node: int) -> set[int]:
        blocks = set()
        pending = [node]
        while pending:
            node = pending.pop()
            pending += self._children.get(node, ())
            if node in self._block_of:
                blocks.add(self._block_of[node])
        return blocks


def _has_only_losses(growth: Growth) -> bool:
    for item in growth.items:
        if not stores.is_a_gpu_tensor(item) or tensors.reader().shape(item):
            return False
    return True


def _finding(growth: Growth, small: list[Growth]) -> Finding:
    evidence = growth.evidence
    total = growth.bytes
    name = name_of(evidence, growth.node)
    by_role = evidence.bytes_by_role(growth.blocks)
    is_a_graph = by_role[GRAPH] > total / 2
    if growth_remedies.is_filled_by_hooks(growth):
        headline = messages.so_far(messages.FILLED_BY_A_HOOK, name, growth.count, total)
    elif is_a_graph:
        headline = messages.so_far(messages.KEEPS_GRAPHS, name, growth.count, total)
    elif sum(by_role[role] for role in MODEL_ROLES) > total / 2:
        headline = messages.so_far(messages.KEEPS_MODELS, name, growth.count, total)
    elif growth.visible_bytes < total / 4:
        headline = messages.so_far(messages.KEEPS_SLICES, name, growth.count, total)
    else:
        headline = messages.has_grown(name, growth.count, total)
    proposals = growth_remedies.for_a_container(growth, small)
    amount = evidence.claim(growth.blocks)
    label = messages.kept_by(name, is_a_graph)
    finding = Finding(headline, proposals, amount, label, recurs=True, is_a_graph=is_a_graph)
    return replace(finding, final_bytes=growth.size_at_the_end(amount), emptying=growth.emptying)
