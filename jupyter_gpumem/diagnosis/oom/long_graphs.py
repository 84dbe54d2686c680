"""Find a graph that has been kept over many steps. It uses the same weights many times."""

import ast
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...interpreter.objects import is_a
from ...interpreter.source import Loop, Source, identifier, words_in
from ...pytorch import tensors
from ...results.holders import GRAPH
from ..code import edits
from ..code.edits import Splice
from ..code.flow import Site, is_a_target, unpacked
from . import messages, stores
from .evidence import Evidence
from .findings import Finding, Proposal
from .growth_record import Growth, name_of

_MANY_STEPS = 8
_MOST_CANDIDATES = 40


class _Update(NamedTuple):
    """A statement that makes a value from its own last one, such as `total += loss`."""

    source: Source
    statement: ast.stmt
    target: ast.expr


def find(evidence: Evidence) -> Iterator[Finding]:
    """Several tensors may lead to the graph. The one that is updated in each step keeps it."""
    updated = []
    long = []
    for candidate in _candidates(evidence):
        if _updates(candidate):
            updated.append(candidate)
        if candidate.count >= _MANY_STEPS and candidate.node not in evidence.in_the_model:
            long.append(candidate)
    growth = min(updated or long, key=_rank, default=None)
    if growth is None:
        return
    node = growth.node
    if type(evidence.parent_of(node)) is tuple:  # An LSTM's state is a pair with one name.
        node = evidence.search.attribution.parent[node]
    name = name_of(evidence, node)
    proposal = _proposal(growth, name)
    if proposal:
        headline = messages.long_graph(name, growth.bytes)
        amount = evidence.claim(growth.blocks)
        label = messages.kept_by(name, is_a_graph=True)
        finding = Finding(headline, [proposal], amount, label, recurs=True, is_a_graph=True)
        yield replace(finding, final_bytes=growth.size_at_the_end(amount))


def _candidates(evidence: Evidence) -> Iterator[Growth]:
    graph = evidence.graph
    uses = _uses_of_weights(evidence)
    above = graph.above(node for node, count in uses.items() if count > 1)
    nodes = sorted(evidence.snapshot.index.tensors_with_graphs & above)
    nodes = [node for node in nodes if evidence.search.attribution.role.get(node) != GRAPH]
    if len(nodes) > _MOST_CANDIDATES:
        nodes = [node for node in nodes if not is_a(evidence.parent_of(node), list, deque)]
    for node in nodes[:_MOST_CANDIDATES]:
        below = graph.below([node])
        blocks = graph.blocks_of(below) - evidence.model_blocks.keys()
        steps = statistics.median_high(uses[weight] for weight in below & uses.keys())
        if steps > 1 and evidence.size(blocks & evidence.new) >= evidence.least_to_report:
            yield Growth(evidence, node, [], blocks, steps)


def _uses_of_weights(evidence: Evidence) -> dict[int, int]:
    """Count the operations that use each weight, by the weight's own node in the graphs."""
    graph = evidence.graph
    uses = {}
    for node in graph.autograd_nodes:
        if _class_of(evidence, node) != "AccumulateGrad":
            continue
        operations = []
        for parent in graph.parents[node]:
            if parent in graph.autograd_nodes:
                operations.append(parent)
        if len(operations) == 1 and "ToCopy" in _class_of(evidence, operations[0]):
            operations = graph.parents[operations[0]]  # Autocast sends all uses through one cast.
        uses[node] = len(set(operations))
    return uses


def _class_of(evidence: Evidence, node: int) -> str:
    return type(evidence.snapshot.object(node)).__name__


def _rank(growth: Growth) -> tuple[bool, int]:
    """The running model's own variables come last, although their graph is a little larger."""
    is_the_models = growth.node in growth.evidence.in_the_model and growth.root.is_traceback
    return is_the_models, -growth.bytes


def _updates(growth: Growth) -> list[_Update]:
    inner_calls = growth.evidence.step.inner_calls
    in_the_model = set()
    for call in inner_calls:
        if call.place:
            in_the_model.add(call.place.function)
    updates = []
    for source, mention in growth.mentions:
        if isinstance(mention, ast.Name) and source.function_of(mention) in in_the_model:
            continue  # A local variable of the running model lasts for only one step.
        statement = source.statement_of(mention)
        targets: list[ast.expr] = []
        if isinstance(statement, ast.AugAssign):
            targets = [statement.target]
        elif isinstance(statement, ast.Assign) and identifier(mention) in words_in(statement.value):
            targets = unpacked(statement.targets[0])
        if isinstance(mention, ast.expr) and mention in targets:
            updates.append(_Update(source, statement, mention))
    return updates


def _proposal(growth: Growth, name: str) -> Proposal | None:
    """Return None if one backward pass needs all of the graph."""
    updates = _updates(growth)
    if growth.backward_passes and not updates:
        return None
    with_graphs = []
    for update in updates:
        if _takes_a_graph(growth, update):
            with_graphs.append(update)
    splices: list[Splice] = []
    for update in with_graphs or updates[:1]:
        block = None
        if growth.backward_passes:
            block = _block_with_a_backward_pass(growth, update)
            if block is None:
                return _advice(growth, name, update.statement)
        target = Site(update.source, update.target)
        if not stores.also_takes_numbers(growth.evidence, growth.node, target):
            splices += _detaching(growth, update, block)
    if not splices:
        splices = stores.with_calls(stores.stored_in(growth), ".detach()")
    return Proposal(growth.bytes, messages.detach(name), splices, growth.emptying)


def _takes_a_graph(growth: Growth, update: _Update) -> bool:
    """`total += loss` takes one, and `total /= count` does not."""
    own_code = ast.unparse(update.target)
    for code, value in growth.evidence.stack.values_in(update.source, update.statement):
        if code != own_code and growth.evidence.leads_to_the_gpu(value):
            return True
    return False


def _block_with_a_backward_pass(growth: Growth, update: _Update) -> list[ast.stmt] | None:
    """Return the updating loop's body, if it has backward passes that have retained the graph.

    Without `retain_graph`, the graph is still there because its backward pass is yet to come.
    """
    loop = update.source.parents[update.statement]
    if not isinstance(loop, Loop) or not _retains_graphs(growth.evidence):
        return None
    for source, node in growth.backward_passes:
        if source.statement_of(node) not in loop.body:
            return None
    assignments = 0
    for _, node in growth.mentions:
        if is_a_target(node) and loop in update.source.around(node):
            assignments += 1
    if assignments != 1:
        return None
    return loop.body


def _retains_graphs(evidence: Evidence) -> bool:
    return any(getattr(node, "arg", "") == "retain_graph" for _, node in evidence.stack.flow.sites)


def _advice(growth: Growth, name: str, statement: ast.stmt) -> Proposal | None:
    is_a_scalar = not tensors.reader().shape(growth.value)
    if is_a_scalar and ast.Add in map(type, ast.walk(statement)):
        return Proposal(growth.bytes, messages.BACKWARD_IN_THE_LOOP)
    if _retains_graphs(growth.evidence):
        return Proposal(growth.bytes, messages.drop_retain_graph(name))
    return None


def _detaching(growth: Growth, update: _Update, block: list[ast.stmt] | None) -> list[Splice]:
    """If a `block` is given, its backward pass needs the graph until the block ends."""
    source, statement, target = update
    if isinstance(statement, ast.AugAssign) and block is None and _takes_a_graph(growth, update):
        return edits.add_calls(source, statement.value, ".detach()")
    code = ast.unparse(target)
    parent = growth.evidence.parent_of(growth.node)
    is_one_tensor = id(growth.evidence.stack.value_of(Site(source, target))) == growth.node
    if is_one_tensor or not is_a(parent, tuple, list):
        detaching = f"{code} = {code}.detach()"
    elif type(parent) in (tuple, list) and all(map(stores.is_a_gpu_tensor, parent)):
        detaching = f"{code} = {type(parent).__name__}(each.detach() for each in {code})"
    else:
        return []
    if block is None:
        return edits.add_after(source, statement, detaching)
    return edits.add_after_block(source, block, detaching)
