"""The last question: is the batch too large, or do the weights leave no room for any?"""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from ...interpreter.objects import own_attributes
from ...pytorch import models, tensors
from ...results.holders import GRAPH, OPTIMIZER_STATE, TENSORS
from ...units import size
from ..code import batch_size
from ..code.flow import Site
from ..code.source import words_in
from . import request, switches
from .findings import Batch, Finding, Proposal
from .room import Room
from .scene import INPUTS, Scene
from .step import tensors_in

_USABLE = 0.95  # The allocator's rounding and the libraries' workspaces take the rest.
_MOST_OF_THE_WEIGHTS = 0.7
_MOST_LENGTHS = 4
_CHECKPOINTS = re.compile(r"\bcheckpoint(_sequential)?\b|gradient_checkpointing")


def weights_do_not_fit(scene: Scene) -> Iterator[Finding]:
    phase, use = scene.step.phase, scene.step.optimizer_use
    is_the_optimizers = phase == "optimizer" and scene.working - use.temporary < scene.room / 10
    if phase == "checkpoint":
        text = 'Read it with `map_location="cpu"`. `load_state_dict` copies from CPU RAM.'
        headline = "the file's tensors are read straight onto the GPU, beside the model."
        yield Finding(headline, [Proposal(scene.working + scene.requested, text)])
    elif phase == "loading":
        proposals = [*_half_precision(scene), *switches.that_apply(scene, "weights", scene.weights)]
        proposals.sort(key=lambda proposal: "offload" not in proposal.text)
        text = "Use a smaller or a quantised model, or spread it over several GPUs."
        proposals.append(Proposal(scene.weights // 2, text))
        need = size(scene.weights)
        need = need if scene.fixed_need > scene.room else f"over {need}"
        yield _of_the_weights(scene, f"the weights do not fit ({need})", proposals)
    elif scene.trains and (scene.fixed_need > scene.room or is_the_optimizers):
        what = f"the weights, their gradients and {use.name}'s state"
        what = what if use.state else "the weights and their gradients"
        need = size(scene.fixed_need - scene.needed[INPUTS])
        yield _of_the_weights(scene, f"{what} do not fit ({need})", [*_cheaper_training(scene)])


def _of_the_weights(scene: Scene, words: str, proposals: list[Proposal]) -> Finding:
    headline = f"{words}, so no batch size will help."
    if layer := _largest_layer(scene):
        name, share = layer
        headline = f"one layer, `{name}`, has {share:.0%} of the weights, and {headline}"
        text = f"Make `{name}` smaller. If it follows a flatten, pool before that."
        proposals.insert(0, Proposal(int(scene.fixed_need * share), text))
    if scene.needed[INPUTS] > scene.room / 4:
        amount = size(scene.needed[INPUTS])
        note = f"They share the GPU with {amount} of other tensors that this cell uses."
        return Finding(headline, proposals, notes=[note])
    return Finding(headline, proposals)


def too_large(scene: Scene, room: Room) -> Iterator[Finding]:
    working = scene.working + scene.requested
    if not scene.step.models or working < scene.room / 10:
        return
    batch, others = describe(scene, room), list(_lighter_steps(scene, working))
    shape = list(tensors.reader().shape(scene.step.inputs[0])) if scene.step.inputs else None
    notes = list(request.what_it_was_for(scene))
    if batch is None:
        if scene.step.model_call or scene.needed[GRAPH] > working / 4 or scene.trains:
            what = f"one input of {shape}" if shape else "one step"
            text = "Use smaller inputs." if shape else "Use a smaller batch, or smaller inputs."
            proposals = sorted([Proposal(working // 2, text), *others], key=_is_advice)
            headline = f"the activations of {what} do not fit (over {size(working)})."
            yield Finding(headline, proposals, notes=notes)
        return
    where, value = "", batch.length
    if batch.typed:
        number = batch.typed.numbers[0]
        label = f"`{number.label}`, " if number.label.isidentifier() else ""
        where, value = f" ({label}{number.source.name}, line {number.node.lineno})", number.value
    headline = f"the batch of {value:,}{where} is too large."
    proposals = [Proposal(working // 2, _smaller_batch(batch), batch=batch), *others]
    if scene.stack.has("decode"):  # Decoding in parts gives the same images.
        proposals.sort(key=lambda proposal: not proposal.splices)
    if shapes := request.longer_than_the_last(scene):
        headline = f"this batch, {shape}, is far longer than the last one, which ran."
        notes = [f"Its activations are {list(shapes[0])}. The last batch's were {list(shapes[1])}."]
        cutting = Proposal(working // 2, "Cut long inputs short, as with `max_length`.")
        proposals.insert(1 if batch.typed else 0, cutting)
    yield Finding(headline, proposals, notes=notes)


def _smaller_batch(batch: Batch) -> str:
    if batch.typed and batch.trains and batch.accumulation:
        return f"Use a smaller batch. `{batch.accumulation}` can make up for it."
    if batch.typed:
        return "Use a smaller batch."
    if batch.trains:
        return "Take it in parts, from a `DataLoader` or `jupyter_gpumem.micro_batches`."
    return "Run the model on parts of it, from `torch.split`, and join the results."


def _lighter_steps(scene: Scene, working: int) -> Iterator[Proposal]:
    """None that is in use already."""
    yield from switches.that_apply(scene, "activations", working // 2)
    words = " ".join([*scene.stack.flow.words, *(call.name for call in scene.stack.calls)])
    if scene.trains and not scene.step.library_trains and not _CHECKPOINTS.search(words):
        text = "Recompute activations in the backward pass, with `torch.utils.checkpoint`."
        yield Proposal(working // 2, text)
    if not (scene.failure.request.autocast or "autocast" in words or _is_half(scene)):
        yield from list(switches.that_apply(scene, "precision", working // 3))[:1]


def describe(scene: Scene, room: Room) -> Batch | None:
    """None if the step shows no batch of more than one sample."""
    stack, lengths = scene.stack, _lengths(scene)
    earlier = [Site(each.cell, each.statement) for each in room.reruns.providers]
    sites = list(dict.fromkeys([*stack.flow.sites, *Site.all_in(earlier)]))
    typed = batch_size.find(sites, stack.running, lengths, scene.trains)
    length = typed.length if typed else next(iter(lengths), 0)
    if length < 2 or not (typed or scene.step.model_call):
        return None
    use = scene.step.optimizer_use
    in_the_model = scene.graph.blocks_of(scene.in_the_model)
    elsewhere = [at for at in scene.unclaimed.keys() - in_the_model if scene.role_of(at) == GRAPH]
    states = (each for o in scene.step.optimizers for each in models.state_tensors(o))
    present = models.total_bytes(each for each in states if tensors.reader().card(each) is not None)
    state = max(use.state, scene.needed[OPTIMIZER_STATE])
    return Batch(
        length=length,
        typed=typed,
        estimate=_estimate(scene, length),
        trains=scene.trains,
        grad_enabled=scene.failure.request.grad_enabled,
        autocast=scene.failure.request.autocast,
        missing_state=max(0, state - present) if scene.trains else 0,
        held_elsewhere=scene.size(set(elsewhere) - scene.gone),
        is_in_a_shape=bool(typed and batch_size.is_also_in_a_shape(sites, typed)),
        calls_left=_calls_left(scene),
        accumulation=switches.accumulation(scene),
    )


def _is_advice(proposal: Proposal) -> bool:
    return proposal.is_advice


def _lengths(scene: Scene) -> list[int]:
    """What the batch's length may be, the likeliest first. An RNN may have it second."""
    reader, snapshot = tensors.reader(), scene.snapshot
    arguments = scene.step.model_call.locals.get("args", ()) if scene.step.model_call else ()
    if arguments and type(arguments[0]) is list and len(arguments[0]) > 1:
        return [len(arguments[0])]
    shapes = [shape for each in scene.step.inputs if len(shape := reader.shape(each)) > 1]
    if shapes:
        return list(dict.fromkeys([shapes[0][0], *shapes[0][1:-1][:1], *shapes[0][1:2]]))
    nodes = [node for node, at in scene.graph.block_of.items() if at in scene.new]
    nodes = [n for n in nodes if scene.search.attribution.role.get(n) in (GRAPH, TENSORS)]
    found = [*map(snapshot.object, snapshot.index.tensors.intersection(nodes))]
    found += [each for each in tensors_in(scene.step.values) if not snapshot.is_weight(id(each))]
    weights = scene.model_blocks
    found = [each for each in found if scene.graph.block_of.get(id(each)) not in weights]
    counts = Counter(shape[0] for each in found if (shape := reader.shape(each)))
    return [length for length, _ in counts.most_common(_MOST_LENGTHS)]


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
    return min(length // 2, int(length * spare / need))


def _calls_left(scene: Scene) -> int:
    """A contrastive or a siamese step calls its model again before the backward pass."""
    outside = scene.step.outer_places
    if not (outside and scene.trains and scene.step.model_call):
        return 1
    place, count = outside[-1], 0
    block = ast.iter_child_nodes(place.source.parents[place.statement])
    for statement in (
        node for node in block if getattr(node, "lineno", 0) >= place.statement.lineno
    ):
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        callees = [scene.stack.value_of(Site(place.source, call.func)) for call in calls]
        count += sum(callee is scene.step.model_call.owner for callee in callees)
        if "backward" in words_in(statement):
            break
    return max(1, count)


def _largest_layer(scene: Scene) -> tuple[str, float] | None:
    """With its share of the weights, if that is most of them."""
    layers = [pair for model in scene.step.models for pair in models.layers(model) if pair[0]]
    for name, layer in layers:
        own = own_attributes(layer).get("_parameters", {}).values()
        share = models.total_bytes(each for each in own if each is not None) / max(1, scene.weights)
        if share > _MOST_OF_THE_WEIGHTS and len(layers) > 1:
            return name, share
    return None


def _is_half(scene: Scene) -> bool:
    return any(tensors.reader().element_size(weight) <= 2 for weight in scene.step.weights[:1])


def _half_precision(scene: Scene) -> Iterator[Proposal]:
    half = scene.weights // 2
    if not _is_half(scene) and scene.fixed_need - half * _USABLE <= scene.room:
        how = "Call `.half()` before you move the model"
        if scene.stack.has("from_pretrained"):
            how = "Give `from_pretrained` `dtype=torch.float16`"
        yield Proposal(half, f"{how}. In half precision, the weights take half as much.")


def _cheaper_training(scene: Scene) -> Iterator[Proposal]:
    use, need, usable = scene.step.optimizer_use, scene.fixed_need, scene.room * _USABLE
    if use.temporary and need - use.temporary <= usable:
        yield from switches.that_apply(scene, "temporaries", use.temporary)
    if use.state and need - use.temporary - use.state <= usable:
        yield from list(switches.that_apply(scene, "state", use.state + use.temporary))[:1]
    text = "Train fewer weights: freeze layers with `requires_grad_(False)`, or use LoRA adapters."
    yield Proposal(need - scene.weights, text)
