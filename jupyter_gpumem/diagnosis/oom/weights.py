"""What does not shrink with the batch: the weights, their training, and data kept on the GPU."""

from collections.abc import Iterator

from ...interpreter.objects import own_attributes
from ...pytorch import models, tensors
from ...results.holders import GRAPH, MODEL_ROLES
from ...units import size
from . import library_settings as switches
from .findings import Finding, Proposal
from .growth_record import name_of
from .evidence import INPUTS, Scene

_USABLE = 0.95  # The allocator's rounding and the libraries' workspaces take the rest.
_MOST_OF_THE_WEIGHTS = 0.7


def data_on_the_gpu(scene: Scene) -> Iterator[Finding]:
    """A variable that the cell reads has most of the GPU, and the step only takes parts of it."""
    given = tensors.reader().visible_bytes
    if not scene.step.models or scene.step.phase in ("loading", "checkpoint"):
        return
    if any(given(each) > scene.room / 4 for each in scene.step.inputs):
        return
    for share in scene.search.attribution.shares:
        blocks = [at for at in share.blocks if scene.role_of(at) not in (*MODEL_ROLES, GRAPH)]
        if share.root.is_nameable and (amount := scene.size(blocks)) > scene.room * 0.6:
            name, left = name_of(scene, share.nodes[1]), size(scene.room - amount)
            headline = f"{name} takes {size(amount)}, and leaves only {left} for the rest."
            text = f"Keep {name} in CPU RAM, and move one batch at a time to the GPU."
            yield Finding(headline, [Proposal(amount, text)])


def do_not_fit(scene: Scene) -> Iterator[Finding]:
    phase, use = scene.step.phase, scene.step.optimizer_use
    is_the_optimizers = phase == "optimizer" and scene.working - use.temporary < scene.room / 10
    if phase == "checkpoint":
        text = 'Read it with `map_location="cpu"`. `load_state_dict` copies from CPU RAM.'
        headline = "the file's tensors are read straight onto the GPU, beside the model."
        yield Finding(headline, [Proposal(scene.working + scene.requested, text)])
    elif phase == "loading":
        need = size(scene.weights)
        need = need if scene.fixed_need > scene.room else f"over {need}"
        yield _finding(scene, f"the weights do not fit ({need})", [*_smaller_weights(scene)])
    elif scene.trains and (scene.fixed_need > scene.room or is_the_optimizers):
        what = f"the weights, their gradients and {use.name}'s state"
        what = what if use.state else "the weights and their gradients"
        need = size(scene.fixed_need - scene.needed[INPUTS])
        yield _finding(scene, f"{what} do not fit ({need})", [*_cheaper_training(scene)])


def are_in_half_precision(scene: Scene) -> bool:
    return any(tensors.reader().element_size(weight) <= 2 for weight in scene.step.weights[:1])


def _finding(scene: Scene, words: str, proposals: list[Proposal]) -> Finding:
    headline, notes = f"{words}, so no batch size will help.", []
    if layer := _largest_layer(scene):
        name, share = layer
        notes.append(headline.capitalize()[0] + headline[1:])
        percent = "over 99%" if share > 0.99 else f"{share:.0%}"
        headline = f"one layer, `{name}`, has {percent} of the weights."
        text = f"Make `{name}` smaller. If it follows a flatten, pool before that."
        proposals = [*proposals, Proposal(int(scene.fixed_need * share), text)]
        proposals.sort(key=lambda proposal: (proposal.is_advice, proposal.text != text))
    if scene.needed[INPUTS] > scene.room / 4:
        amount = size(scene.needed[INPUTS])
        notes.append(f"They share the GPU with {amount} of other tensors that this cell uses.")
    return Finding(headline, proposals, notes=notes)


def _largest_layer(scene: Scene) -> tuple[str, float] | None:
    """With its share of the weights, if that is most of them."""
    layers = [pair for model in scene.step.models for pair in models.layers(model) if pair[0]]
    for name, layer in layers:
        own = own_attributes(layer).get("_parameters", {}).values()
        share = models.total_bytes(each for each in own if each is not None) / max(1, scene.weights)
        if share > _MOST_OF_THE_WEIGHTS and len(layers) > 1:
            return name, share
    return None


def _smaller_weights(scene: Scene) -> Iterator[Proposal]:
    half = scene.weights // 2
    yield from switches.that_apply(scene, "resident weights", scene.weights)
    if not are_in_half_precision(scene) and scene.fixed_need - half * _USABLE <= scene.room:
        how = "Call `.half()` before you move the model"
        if scene.stack.has("from_pretrained"):
            how = "Give `from_pretrained` `dtype=torch.float16`"
        yield Proposal(half, f"{how}. In half precision, the weights take half as much.")
    yield from switches.that_apply(scene, "weights", half)
    yield Proposal(half, "Use a smaller or a quantised model, or spread it over several GPUs.")


def _cheaper_training(scene: Scene) -> Iterator[Proposal]:
    use, need, usable = scene.step.optimizer_use, scene.fixed_need, scene.room * _USABLE
    if use.temporary and need - use.temporary <= usable:
        yield from switches.that_apply(scene, "temporaries", use.temporary)
    if use.state and need - use.temporary - use.state <= usable:
        yield from list(switches.that_apply(scene, "state", use.state + use.temporary))[:1]
    text = "Train fewer weights: freeze layers with `requires_grad_(False)`, or use LoRA adapters."
    yield Proposal(need - scene.weights, text)
