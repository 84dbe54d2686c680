"""The third question: is a graph being kept that nothing needs?"""

import ast
from collections.abc import Iterator
from typing import Any

from ...interpreter.objects import class_name, is_a, own_attributes
from ...interpreter.source import Function, Place, Source, called_name, identifier
from ...pytorch import tensors
from ...units import size
from ..code import edits
from ..code.edits import Splice
from ..code.flow import ASKS_FOR_GRADIENTS, Site, unpacked
from .findings import Finding, Proposal
from .evidence import Scene
from .step import tensors_in, trained_by

_MAY_TRAIN = ASKS_FOR_GRADIENTS | {"fit", "step", "train_step", "enable_grad", "set_grad_enabled"}


def unneeded(scene: Scene) -> Iterator[Finding]:
    for name, statement, nodes in _graphs(scene):
        blocks = scene.graph.blocks_of(nodes) & scene.new - scene.model_blocks.keys()
        if scene.size(blocks) < max(scene.least, (scene.working + scene.requested) / 4):
            continue
        leaves = _leaves(scene, nodes)
        if not leaves or not all(map(scene.snapshot.is_weight, map(id, leaves))):
            continue  # The code wants the gradient of an input.
        model = _model_in(scene, statement)
        if splices := no_grad(scene, statement):
            proposal = Proposal(scene.size(blocks), "Run it under `torch.no_grad()`.", splices)
        elif _are_never_trained(scene, leaves):
            proposal = _freezing(scene, statement, model, scene.size(blocks))
        else:
            continue
        what = f"`{model}`" if model else name
        headline = f"{what} builds an autograd graph that nothing needs ({size(proposal.saves)})."
        if proposal.is_advice:
            headline = f"layers that no optimizer trains build a graph ({size(proposal.saves)})."
        is_misleading = splices and _is_in_eval_mode(scene)
        note = "It is in eval mode, but only `torch.no_grad()` stops the graph."
        notes = [note] if is_misleading else []
        amount = scene.claim(blocks)
        yield Finding(headline, [proposal], amount, f"the graph of {what}", True, notes)
        return


def no_grad(scene: Scene, statement: Site | None = None) -> list[Splice]:
    """For the outermost running statement that needs no gradients, or for a finished one."""
    step, flow = scene.step, scene.stack.flow
    has_gone_round = any(place.loops for _, place in scene.stack.users) and statement is None
    is_for_inference = _is_in_eval_mode(scene) or not step.optimizers or has_gone_round
    if step.phase in ("backward", "optimizer") or not scene.failure.request.grad_enabled:
        return []
    if step.library_trains:
        return []
    running = [Site(p.source, node) for p in step.outer_places for node in p.statements_in_scope]
    for source, node in [statement] if statement and statement not in running else running:
        line = source.with_the_rest_of_its_line(source.statement_of(node))
        vetoes = _MAY_TRAIN if hasattr(node, "body") else _MAY_TRAIN - {"step"}
        if any(vetoes & flow.words_behind(each) for each in line):
            continue
        is_a_score = not flow.words_behind(node).isdisjoint(("item", "argmax"))
        if not is_for_inference and (not is_a_score or step.forward_hooks):
            continue
        parts = Site.all_in(Site(source, each) for each in line)
        results = [site for site in parts if isinstance(site.node, ast.Call)]
        if not flow.differentiations(results, False) and (splices := _wrapped(scene, source, line)):
            return splices
    return []


def _wrapped(scene: Scene, source: Source, line: list[ast.stmt]) -> list[Splice]:
    torch = scene.snapshot.code_for_torch
    if source.file:
        torch = "torch" if "import torch\n" in source.text else "__import__('torch')"
    splices, last = edits.put_under(source, line[0], f"with {torch}.no_grad():") or [], line[-1]
    if splices and _is_shown(scene, source, last):
        name = "result"
        while name in scene.stack.namespace:
            name += "_"
        splices.append(Splice(source, last.lineno, last.col_offset, last.col_offset, f"{name} = "))
        splices += edits.add_after_block(source, [line[0], last], name)
    return splices


def _is_shown(scene: Scene, source: Source, statement: ast.stmt) -> bool:
    """A notebook shows the value of a cell's last expression, but not from inside a `with`."""
    if source.file or statement is not source.tree.body[-1] or not isinstance(statement, ast.Expr):
        return False
    if source.text.rstrip().endswith(";") or "get_ipython()" in source.lines[statement.lineno - 1]:
        return False
    name = called_name(statement.value) if isinstance(statement.value, ast.Call) else ""
    functions = [n for _, n in scene.stack.flow.sites if isinstance(n, Function) and n.name == name]
    returns = [n for each in functions for n in ast.walk(each) if isinstance(n, ast.Return)]
    return name != "print" and (bool(returns) or not functions)


def _graphs(scene: Scene) -> Iterator[tuple[str, Site | None, set[int]]]:
    """That of the running call, and those of the variables that the running code has assigned."""
    step, stack = scene.step, scene.stack
    outside = [(call, call.place) for call in step.outer_calls if call.place]
    if step.model_call and outside:
        name = f"the `{class_name(type(step.model_call.owner))}`"
        yield name, Site(outside[-1][1].source, outside[-1][1].statement), scene.in_the_model
    for call, place in reversed(outside):
        variables = stack.variables(call)
        for node in _assignments(place):
            values = [variables.get(identifier(each)) for each in unpacked(node.targets[0])]
            nodes = set(map(id, tensors_in(values))) & scene.snapshot.index.tensors_with_graphs
            if nodes:
                name = f"`{ast.unparse(node.targets[0])}`"
                yield name, Site(place.source, node), scene.graph.below(nodes)


def _assignments(place: Place) -> list[ast.Assign]:
    scope = place.function or place.source.tree
    found = [node for node in ast.walk(scope) if isinstance(node, ast.Assign)]
    return [node for node in found if place.source.function_of(node) is place.function]


def _leaves(scene: Scene, nodes: set[int]) -> list[Any]:
    """The tensors that would get gradients."""
    values = map(scene.snapshot.object, nodes & scene.graph.autograd_nodes)
    return [value.variable for value in values if type(value).__name__ == "AccumulateGrad"]


def _are_never_trained(scene: Scene, leaves: list[Any]) -> bool:
    """Only an optimizer for other weights shows that. Without one, the code may do its own step."""
    every = map(scene.snapshot.object, filter(scene.snapshot.is_optimizer, scene.graph.children))
    trained = {
        id(weight) for each in (*every, *scene.step.optimizers) for weight in trained_by(each)
    }
    asks_itself = not (ASKS_FOR_GRADIENTS - {"backward"}).isdisjoint(scene.stack.flow.words)
    return bool(scene.step.optimizers) and trained.isdisjoint(map(id, leaves)) and not asks_itself


def _freezing(scene: Scene, statement: Site | None, model: str, saves: int) -> Proposal:
    trained = {id(weight) for each in scene.step.optimizers for weight in trained_by(each)}
    value = dict(scene.stack.values_in(*statement)).get(model) if statement else None
    is_partly_trained = value is None or not trained.isdisjoint(scene.graph.below([id(value)]))
    if statement and isinstance(statement.node, ast.stmt) and not is_partly_trained:
        code = f"{model}.requires_grad_(False)"
        splices = edits.add_before(statement.source, statement.node, code) or ()
        return Proposal(saves, f"Freeze `{model}`, which is in no optimizer.", splices)
    text = "Their `requires_grad` is still `True`. Freeze them, with `requires_grad_(False)`."
    return Proposal(saves, text)


def _model_in(scene: Scene, statement: Site | None) -> str:
    """The code for the model that a statement calls."""
    values = list(scene.stack.values_in(*statement)) if statement else []
    found = [pair for pair in values if is_a(pair[1], tensors.reader().module_type)]
    running = scene.step.model_call.owner if scene.step.model_call else None
    found.sort(key=lambda pair: pair[1] is not running)
    return found[0][0] if found else ""


def _is_in_eval_mode(scene: Scene) -> bool:
    models = [scene.step.model_call.owner] if scene.step.model_call else scene.step.models
    return any(own_attributes(model).get("training") is False for model in models)
