"""The last question: is the batch too large?"""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from ...interpreter.objects import own_attributes
from ...interpreter.source import words_in
from ...pytorch import models, tensors
from ...results.holders import GRAPH, OPTIMIZER_STATE, TENSORS
from ...units import size
from ..code import batch_size
from ..code.flow import Site
from . import request, library_settings as switches, weights
from .findings import Batch, Finding, Proposal
from .room import Room
from .evidence import Scene
from .step import tensors_in

_MOST_LENGTHS = 4
_CHECKPOINTS = re.compile(r"\bcheckpoint(_sequential)?\b|gradient_checkpointing")
_SMALLER_INPUTS = "Use smaller inputs: cut them short, scale them down, or work in tiles."


def too_large(scene: Scene, room: Room) -> Iterator[Finding]:
    working = scene.working + scene.requested
    if not scene.step.models or working < scene.room / 10:
        return
    if batch := describe(scene, room):
        yield _of_a_batch(scene, batch, working)
    elif scene.step.model_call or scene.trains or scene.needed[GRAPH] > working / 4:
        shape = _input_shape(scene)
        what = f"one input of {shape}" if shape else "one step"
        text = _SMALLER_INPUTS if shape else "Use a smaller batch, or smaller inputs."
        proposals = [Proposal(working // 2, text), *_lighter_steps(scene, working)]
        proposals.sort(key=lambda proposal: proposal.is_advice)
        headline = f"the activations of {what} do not fit (over {size(working)})."
        yield Finding(headline, proposals, notes=list(request.what_it_was_for(scene)))


def describe(scene: Scene, room: Room) -> Batch | None:
    """None if the step shows no batch of more than one sample."""
    stack, lengths = scene.stack, _lengths(scene)
    providers = room.history.providers(stack.on_a_rerun.mentioned, with_training=False)
    earlier = [Site(each.cell, each.statement) for each in providers]
    sites = list(dict.fromkeys([*stack.flow.sites, *Site.all_in(earlier)]))
    typed = batch_size.find(sites, stack.running, lengths, scene.trains)
    length = typed.length if typed else next(iter(lengths), 0)
    if length < 2 or not (typed or scene.step.model_call):
        return None
    direct = [Site(p.cell, p.statement) for p in providers if p.assigns & stack.on_a_rerun.read]
    nearby = [*stack.flow.sites, *Site.all_in(direct)]
    obstacle = batch_size.obstacle(nearby, stack.running, typed, scene.trains) if typed else ""
    outside_the_model = scene.unclaimed.keys() - scene.graph.blocks_of(scene.in_the_model)
    elsewhere = [at for at in outside_the_model - scene.gone if scene.role_of(at) == GRAPH]
    return Batch(
        length=length,
        typed=typed,
        estimate=_estimate(scene, length),
        trains=scene.trains,
        grad_enabled=scene.failure.request.grad_enabled,
        autocast=scene.failure.request.autocast,
        missing_state=_missing_state(scene) if scene.trains else 0,
        held_elsewhere=scene.size(elsewhere),
        obstacle=obstacle,
        calls_left=_calls_left(scene),
        accumulation=switches.accumulation(scene),
    )


def _of_a_batch(scene: Scene, batch: Batch, working: int) -> Finding:
    shape, notes = _input_shape(scene), list(request.what_it_was_for(scene))
    headline = f"the batch of {_named(scene, batch)} is too large"
    if shape[:1] == [batch.length] and len(shape) > 1:
        headline += f", for inputs of {shape[1:]}"
    proposals = [
        *switches.that_apply(scene, "all samples but one", working // 2),
        Proposal(working // 2, _smaller_batch(batch), batch=batch),
        *_lighter_steps(scene, working),
    ]
    proposals.sort(key=lambda proposal: proposal.is_advice)
    if shapes := request.longer_than_the_last(scene):
        headline = f"this batch, {shape}, is far longer than the last one, which ran"
        notes = [f"Its activations are {list(shapes[0])}. The last batch's were {list(shapes[1])}."]
    if shapes or notes:
        is_the_cure = shapes and not batch.typed
        proposals.insert(0 if is_the_cure else 1, Proposal(working // 2, _SMALLER_INPUTS))
    return Finding(f"{headline}.", proposals, notes=notes)


def _named(scene: Scene, batch: Batch) -> str:
    """With the place where its size was typed, or the variable that goes in whole."""
    if batch.typed:
        number = batch.typed.numbers[0]
        label = f"`{number.label}`, " if number.label.isidentifier() else ""
        return f"{number.value:,} ({label}{number.source.name}, line {number.node.lineno})"
    for place in scene.step.outer_places:
        for code, value in scene.stack.values_in(place.source, place.statement):
            if any(
                tensors.reader().shape(t)[:1] == (batch.length,) for t in tensors_in([value], 0)
            ):
                return f"{batch.length:,} (all of `{code}` at once)"
    return f"{batch.length:,}"


def _input_shape(scene: Scene) -> list[int]:
    return list(tensors.reader().shape(scene.step.inputs[0])) if scene.step.inputs else []


def _smaller_batch(batch: Batch) -> str:
    if batch.typed and batch.trains and batch.accumulation:
        return f"Use a smaller batch. `{batch.accumulation}` can make up for it."
    if batch.typed:
        return "Use a smaller batch."
    if batch.trains:
        return "Take it in parts, from a `DataLoader` or `jupyter_gpumem.micro_batches`."
    return "Run the model on parts, as in `torch.cat([model(part) for part in x.split(n)])`."


def _lighter_steps(scene: Scene, working: int) -> Iterator[Proposal]:
    """None that is in use already."""
    yield from switches.that_apply(scene, "activations", working // 2)
    words = " ".join([*scene.stack.flow.words, *(call.name for call in scene.stack.calls)])
    if scene.trains and not scene.step.library_trains and not _CHECKPOINTS.search(words):
        text = "Recompute activations in the backward pass, with `torch.utils.checkpoint`."
        yield Proposal(working // 2, text)
    has_autocast = scene.failure.request.autocast or "autocast" in words
    if not has_autocast and not weights.are_in_half_precision(scene):
        yield from list(switches.that_apply(scene, "precision", working // 3))[:1]


def _lengths(scene: Scene) -> list[int]:
    """What the batch's length may be, the likeliest first."""
    call = scene.step.model_call
    for images in call.locals.get("args", ())[:1] if call else ():
        if type(images) is list and len(images) > 1 and all(map(_is_an_image, images)):
            return [len(images)]  # A detection model takes a list of them.
    shapes = [shape for shape in map(tensors.reader().shape, scene.step.inputs) if len(shape) > 1]
    if not call or not shapes:
        return _common_lengths(scene)
    settings = (own_attributes(layer).get("batch_first") for _, layer in models.layers(call.owner))
    may_be_second = any(setting is False for setting in settings)
    return list(shapes[0][: 2 if may_be_second else 1])


def _is_an_image(value: object) -> bool:
    return any(len(tensors.reader().shape(tensor)) == 3 for tensor in tensors_in([value], 0))


def _common_lengths(scene: Scene) -> list[int]:
    """Outside the model, these are the first dimensions of the step's own tensors."""
    snapshot, roles = scene.snapshot, scene.search.attribution.role
    nodes = {node for node, address in scene.graph.block_of.items() if address in scene.new}
    nodes = {node for node in nodes if roles.get(node) in (GRAPH, TENSORS)}
    found = [*map(snapshot.object, sorted(nodes & snapshot.index.tensors))]
    found += tensors_in(scene.step.values)
    found = [each for each in found if scene.graph.block_of.get(id(each)) not in scene.model_blocks]
    counts = Counter(shape[0] for shape in map(tensors.reader().shape, found) if shape)
    return [length for length, _ in counts.most_common(_MOST_LENGTHS)]


def _missing_state(scene: Scene) -> int:
    states = [tensor for each in scene.step.optimizers for tensor in models.state_tensors(each)]
    present = models.total_bytes(each for each in states if tensors.reader().card(each) is not None)
    return max(0, max(scene.step.optimizer_use.state, scene.needed[OPTIMIZER_STATE]) - present)


def _estimate(scene: Scene, length: int) -> int:
    """A graph grows with each layer, so the share of the layers that have run tells its size."""
    step, progress = scene.step, 1.0
    if step.model_call and scene.trains:
        layers = [layer for _, layer in models.layers(step.model_call.owner)]
        running = {id(call.owner) for call in step.inner_calls}
        reached = max(number for number, layer in enumerate(layers) if id(layer) in running)
        progress = (reached + 1) / len(layers) if reached else 0.5
    spare = scene.room - scene.fixed_need + step.optimizer_use.temporary * scene.trains
    need = scene.working / progress + 3 * scene.requested
    return max(1, min(length // 2, int(length * spare / need)))


def _calls_left(scene: Scene) -> int:
    """A contrastive or a siamese step calls its model again before the backward pass."""
    if not (scene.step.outer_places and scene.trains and scene.step.model_call):
        return 1
    place, count = scene.step.outer_places[-1], 0
    for statement in place.source.rest_of_the_block(place.statement):
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        callees = [scene.stack.value_of(Site(place.source, call.func)) for call in calls]
        count += sum(callee is scene.step.model_call.owner for callee in callees)
        if "backward" in words_in(statement):
            break
    return max(1, count)
