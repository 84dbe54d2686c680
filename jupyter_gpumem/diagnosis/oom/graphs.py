"""Find an autograd graph that no backward pass needs."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...interpreter.objects import class_name, is_a, own_attributes
from ...interpreter.source import Source, SourceLine, called_name, identifier
from ...pytorch import tensors
from ...pytorch.stacks import Phase
from ..code import edits
from ..code.edits import Splice
from ..code.flow import ASKS_FOR_GRADIENTS, Site, calls_in, unpacked
from . import messages
from .evidence import Evidence
from .findings import Finding, Proposal
from .stack import running_statements
from .step import ids_of_trained_weights, tensors_in

_MAY_TRAIN = ASKS_FOR_GRADIENTS | {"fit", "train_step", "enable_grad", "set_grad_enabled"}


class _Graph(NamedTuple):
    name: str
    statement: Site  # This builds the graph.
    nodes: set[int]


def unneeded(evidence: Evidence) -> list[Finding]:
    """Report the first large graph that can be avoided."""
    for graph in _graphs(evidence):
        blocks = evidence.graph.blocks_of(graph.nodes) & evidence.new
        blocks -= evidence.model_blocks.keys()
        amount = evidence.size(blocks)
        if amount < max(evidence.least_to_report, (evidence.activations + evidence.requested) / 4):
            continue
        leaves = _leaves(evidence, graph.nodes)
        if not leaves or not all(map(evidence.snapshot.is_weight, leaves)):
            continue  # The code wants the gradient of an input.
        model = _model_in(evidence, graph.statement)
        splices = no_grad(evidence, graph.statement)
        notes = []
        if splices:
            proposal = Proposal(amount, messages.USE_NO_GRAD, splices)
            if _is_in_eval_mode(evidence):
                notes.append(messages.EVAL_IS_NOT_ENOUGH)
        elif _are_never_trained(evidence, leaves):
            proposal = _freezing(evidence, graph.statement, model, amount)
        else:
            continue
        name = f"`{model}`" if model else graph.name
        headline = messages.needless_graph(name, amount)
        if proposal.is_advice:
            headline = messages.untrained_layers(amount)
        label = messages.graph_label(name)
        claimed = evidence.claim(blocks)
        return [Finding(headline, [proposal], claimed, label, recurs=True, notes=notes)]
    return []


def no_grad(evidence: Evidence, statement: Site | None = None) -> list[Splice]:
    """Put a finished statement under `no_grad`, or else the outermost running one that can be."""
    step = evidence.step
    if step.phase in (Phase.BACKWARD, Phase.OPTIMIZER) or step.library_trains:
        return []
    if not evidence.failure.request.grad_enabled:
        return []
    is_in_a_loop = statement is None and any(place.loops for place in evidence.stack.places)
    is_inference = _is_in_eval_mode(evidence) or not step.optimizers or is_in_a_loop
    candidates = running_statements(step.outer_places)
    if statement and statement not in candidates:
        candidates = [statement]
    for source, node in candidates:
        line = source.with_the_rest_of_its_line(source.statement_of(node))
        if not (is_inference or _computes_a_score(evidence, node)):
            continue
        if _may_need_gradients(evidence, source, line, is_a_block=hasattr(node, "body")):
            continue
        splices = _under_no_grad(evidence, source, line)
        if splices:
            return splices
    return []


def _computes_a_score(evidence: Evidence, node: ast.AST) -> bool:
    """Code that ends in a number needs no graph, unless a hook keeps a part of that graph."""
    words = evidence.stack.flow.words_behind(node)
    return not words.isdisjoint(("item", "argmax")) and not evidence.step.forward_hooks


def _may_need_gradients(
    evidence: Evidence, source: Source, line: list[ast.stmt], is_a_block: bool
) -> bool:
    flow = evidence.stack.flow
    results = []
    for statement in line:
        words = flow.words_behind(statement)
        # In a simple statement, `step` is more likely the user's function than an optimizer's.
        if words & _MAY_TRAIN or (is_a_block and "step" in words):
            return True
        for call in calls_in(statement):
            results.append(Site(source, call))
    return bool(flow.backward_passes(results, library_trains=False))


def _under_no_grad(evidence: Evidence, source: Source, line: list[ast.stmt]) -> list[Splice]:
    if not source.file:
        torch = evidence.snapshot.code_for_torch
    elif "import torch\n" in source.text:
        torch = "torch"
    else:
        torch = "__import__('torch')"
    splices = edits.put_under(source, line[0], f"with {torch}.no_grad():")
    last = line[-1]
    # A notebook shows the value of a cell's last expression, but not from inside a `with`.
    if splices and _is_shown(evidence, source, last):
        name = "result"
        while name in evidence.stack.namespace:
            name += "_"
        splices.append(edits.insert(source, last.lineno, last.col_offset, f"{name} = "))
        splices += edits.add_after_block(source, [line[0], last], name)
    return splices


def _is_shown(evidence: Evidence, source: Source, statement: ast.stmt) -> bool:
    if source.file or statement is not source.tree.body[-1] or not isinstance(statement, ast.Expr):
        return False
    if source.text.rstrip().endswith(";") or "get_ipython()" in source.lines[statement.lineno - 1]:
        return False
    if not isinstance(statement.value, ast.Call):
        return True
    name = called_name(statement.value)
    if name == "print":
        return False
    functions = evidence.stack.flow.functions_named(name)
    for function in functions:
        if ast.Return in map(type, ast.walk(function)):
            return True
    return not functions


def _graphs(evidence: Evidence) -> Iterator[_Graph]:
    """Yield the running call's graph, and those of the variables that the running code assigns."""
    step = evidence.step
    if step.model_call and step.outer_places:
        place = step.outer_places[-1]
        name = f"the `{class_name(type(step.model_call.owner))}`"
        yield _Graph(name, Site(place.source, place.statement), evidence.in_the_model)
    for call in reversed(step.outer_calls):
        if call.place is None:
            continue
        variables = call.variables
        for assignment in _assignments(call.place):
            target = assignment.targets[0]
            values = map(variables.get, map(identifier, unpacked(target)))
            nodes = set(map(id, tensors_in(values))) & evidence.snapshot.index.tensors_with_graphs
            if nodes:
                statement = Site(call.place.source, assignment)
                yield _Graph(f"`{ast.unparse(target)}`", statement, evidence.graph.below(nodes))


def _assignments(place: SourceLine) -> Iterator[ast.Assign]:
    for node in ast.walk(place.function or place.source.tree):
        if isinstance(node, ast.Assign) and place.source.function_of(node) is place.function:
            yield node


def _leaves(evidence: Evidence, nodes: set[int]) -> set[int]:
    """Return the nodes of the tensors that would get gradients."""
    leaves = set()
    for value in map(evidence.snapshot.object, nodes & evidence.graph.autograd_nodes):
        if type(value).__name__ == "AccumulateGrad":
            leaves.add(id(value.variable))
    return leaves


def _are_never_trained(evidence: Evidence, leaves: set[int]) -> bool:
    """Only an optimizer for other weights shows that. Without one, the code may do its own step."""
    if not evidence.step.optimizers:
        return False
    if (ASKS_FOR_GRADIENTS - {"backward"}) & evidence.stack.flow.words:
        return False
    snapshot = evidence.snapshot
    on_the_heap = map(snapshot.object, filter(snapshot.is_optimizer, evidence.graph.children))
    return leaves.isdisjoint(ids_of_trained_weights([*on_the_heap, *evidence.step.optimizers]))


def _freezing(evidence: Evidence, statement: Site, model: str, saves: int) -> Proposal:
    by_hand = Proposal(saves, messages.FREEZE_BY_HAND)
    value = dict(evidence.stack.values_in(*statement)).get(model)
    if value is None or not isinstance(statement.node, ast.stmt):
        return by_hand
    trained = ids_of_trained_weights(evidence.step.optimizers)
    if not evidence.graph.below([id(value)]).isdisjoint(trained):
        return by_hand
    splices = edits.add_before(statement.source, statement.node, f"{model}.requires_grad_(False)")
    return Proposal(saves, messages.freeze(model), splices)


def _model_in(evidence: Evidence, statement: Site) -> str:
    """Return the code for the running model in a statement, or else for its first model."""
    running = evidence.step.model_call
    first = ""
    for code, value in evidence.stack.values_in(*statement):
        if not is_a(value, tensors.reader().module_type):
            continue
        if running and value is running.owner:
            return code
        first = first or code
    return first


def _is_in_eval_mode(evidence: Evidence) -> bool:
    models: list[Any] = evidence.step.models
    if evidence.step.model_call:
        models = [evidence.step.model_call.owner]
    return any(own_attributes(model).get("training") is False for model in models)
