"""A graph that uses the same weights many times has been kept over many steps."""

import ast
import statistics
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ...interpreter.objects import is_a
from ...interpreter.source import Loop, Source, identifier, words_in
from ...pytorch import tensors
from ...results.holders import GRAPH
from ...units import size
from ..code import edits
from ..code.edits import Splice
from ..code.flow import Site, unpacked
from . import stores
from .findings import Finding, Proposal
from .growth_record import Grown, name_of
from .growth_remedies import BACKWARD_IN_THE_LOOP
from .evidence import Scene

_MANY_STEPS, _MOST_CARRIERS = 8, 40


class _Carry(NamedTuple):
    """A statement that makes a value from its own last one."""

    source: Source
    statement: ast.stmt
    target: ast.expr


def find(scene: Scene) -> Iterator[Finding]:
    """Several tensors may lead to the graph. The one that is carried from step to step keeps it."""
    candidates = list(_candidates(scene))
    carried = [grown for grown in candidates if _carries(grown)]
    long = [each for each in candidates if each.count >= _MANY_STEPS]
    long = [each for each in long if each.node not in scene.in_the_model]
    grown = min(carried or long, key=_rank, default=None)
    if grown is None:
        return
    is_of_a_pair = type(scene.parent_of(grown.node)) is tuple  # An LSTM's state is one.
    name = name_of(
        scene, scene.search.attribution.parent[grown.node] if is_of_a_pair else grown.node
    )
    if proposal := _proposal(grown, name):
        headline = f"{name} keeps the autograd graph of every step ({size(grown.bytes)} so far)."
        label = f"graphs kept by {name}"
        yield Finding(headline, [proposal], scene.claim(grown.blocks), label, True, is_a_graph=True)


def _candidates(scene: Scene) -> Iterator[Grown]:
    graph, uses = scene.graph, _uses_of_weights(scene)
    above = graph.above(node for node, count in uses.items() if count > 1)
    nodes = sorted(scene.snapshot.index.tensors_with_graphs & above)
    nodes = [node for node in nodes if scene.search.attribution.role.get(node) != GRAPH]
    if len(nodes) > _MOST_CARRIERS:
        nodes = [node for node in nodes if not is_a(scene.parent_of(node), list, deque)]
    for node in nodes[:_MOST_CARRIERS]:
        below = graph.below([node])
        blocks = graph.blocks_of(below) - scene.model_blocks.keys()
        steps = statistics.median_high(uses[weight] for weight in below & uses.keys())
        if steps > 1 and scene.size(blocks & scene.new) >= scene.least:
            yield Grown(scene, node, [], blocks, steps)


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


def _rank(grown: Grown) -> tuple[bool, int]:
    """The running model's own variables have all that the carried one has, and a little more."""
    return grown.node in grown.scene.in_the_model and grown.root.is_traceback, -grown.bytes


def _carries(grown: Grown) -> list[_Carry]:
    """A local variable of the running model lasts for only one step, so it is in none."""
    in_the_model = {call.place.function for call in grown.scene.step.inner_calls if call.place}
    found = []
    for source, target in grown.mentions:
        statement = source.statement_of(target)
        if isinstance(target, ast.Name) and source.function_of(target) in in_the_model:
            continue
        if isinstance(statement, ast.AugAssign) and statement.target is target:
            found.append(_Carry(source, statement, statement.target))
        elif isinstance(statement, ast.Assign) and identifier(target) in words_in(statement.value):
            targets = [each for each in unpacked(statement.targets[0]) if each is target]
            found += [_Carry(source, statement, each) for each in targets]
    return found


def _proposal(grown: Grown, name: str) -> Proposal | None:
    """There is none if one backward pass needs all of the graph."""
    carries, backward = _carries(grown), grown.differentiations
    if backward and not carries:
        return None
    splices: list[Splice] = []
    for carry in [each for each in carries if _takes_a_graph(grown, each)] or carries[:1]:
        block = _block_with_a_backward_pass(grown, carry) if backward else None
        if backward and block is None:
            return _in_words(grown, name, carry.statement)
        if not stores.also_takes_numbers(grown.scene, grown.node, Site(carry.source, carry.target)):
            splices += _detaching(grown, carry, block)
    splices = splices or stores.with_calls(stores.stored_in(grown), ".detach()")
    text = f"Detach {name}, so that it does not keep the graphs of earlier steps."
    return Proposal(grown.bytes, text, splices, grown.emptying)


def _takes_a_graph(grown: Grown, carry: _Carry) -> bool:
    """`total += loss` does, and `total /= count` does not."""
    scene = grown.scene
    own_code = ast.unparse(carry.target)
    used = scene.stack.values_in(carry.source, carry.statement)
    return any(id(each) in scene.graph.parents for code, each in used if code != own_code)


def _block_with_a_backward_pass(grown: Grown, carry: _Carry) -> list[ast.stmt] | None:
    """The carrying loop's body, if each round ends with a backward pass that has kept the graph.

    Without `retain_graph`, the graph is still there because its backward pass is yet to come.
    """
    loop = carry.source.parents[carry.statement]
    if not isinstance(loop, Loop) or not _retains_graphs(grown.scene):
        return None
    passes = [source.statement_of(node) for source, node in grown.differentiations]
    assignments = [
        node for _, node in grown.mentions if type(getattr(node, "ctx", None)) is ast.Store
    ]
    in_the_loop = [node for node in assignments if loop in carry.source.around(node)]
    is_plain = all(each in loop.body for each in passes) and len(in_the_loop) == 1
    return loop.body if is_plain else None


def _retains_graphs(scene: Scene) -> bool:
    return any(getattr(node, "arg", "") == "retain_graph" for _, node in scene.stack.flow.sites)


def _in_words(grown: Grown, name: str, statement: ast.stmt) -> Proposal | None:
    is_a_number = not tensors.reader().shape(grown.scene.snapshot.object(grown.node))
    if is_a_number and any(isinstance(node, ast.Add) for node in ast.walk(statement)):
        return Proposal(grown.bytes, BACKWARD_IN_THE_LOOP)
    if _retains_graphs(grown.scene):
        text = f"Detach {name} at the start of each step, and drop `retain_graph`."
        return Proposal(grown.bytes, text)
    return None


def _detaching(grown: Grown, carry: _Carry, block: list[ast.stmt] | None) -> list[Splice]:
    """If a `block` is given, its backward pass needs the graph until the block ends."""
    source, statement, target = carry
    if isinstance(statement, ast.AugAssign) and block is None and _takes_a_graph(grown, carry):
        return edits.add_calls(source, statement.value, ".detach()")
    code, parent = ast.unparse(target), grown.scene.parent_of(grown.node)
    is_one_tensor = id(grown.scene.stack.value_of(Site(source, target))) == grown.node
    if is_one_tensor or not is_a(parent, tuple, list):
        detaching = f"{code} = {code}.detach()"
    elif type(parent) in (tuple, list) and all(map(stores.is_a_gpu_tensor, parent)):
        detaching = f"{code} = {type(parent).__name__}(each.detach() for each in {code})"
    else:
        return []
    if block is None:
        return edits.add_after(source, statement, detaching)
    return edits.add_after_block(source, block, detaching)
