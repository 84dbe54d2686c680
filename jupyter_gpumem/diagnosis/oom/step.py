"""What the program was doing when it failed, and what that is known to need."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ...interpreter.objects import descends_from, is_a, own_attributes, sequence_items
from ...pytorch import calls, models, tensors
from ...pytorch.models import OptimizerUse
from ...pytorch.oom import Request
from ..code.source import Place, called_name
from . import meaning
from .meaning import Meaning
from .stack import Stack

Phase = Literal["checkpoint", "loading", "forward", "backward", "optimizer", "other"]

_HALF = {"half", "float16", "bfloat16"}
_CHECKPOINTING = {"checkpoint", "checkpoint_sequential", "gradient_checkpointing_enable"}
_TRAINS = ("fit", "train", "train_step", "train_epoch")
_DIFFERENTIATES = {"backward", "manual_backward", "autograd", "jacobian", "jacrev", "vjp"}


@dataclass(frozen=True)
class Step:
    """Names and numbers only."""

    phase: Phase = "other"
    place: Place | None = None  # the innermost line of the user's
    cell: Place | None = None
    meaning: Meaning | None = None  # of the size that was asked for
    batch_size: int | None = None
    sized_call: tuple[str, str] | None = None  # `step` and `n`, where the cell has `step(n)`
    weights: int = 0  # of its models, with those that are still to be put on the card
    weights_are_known: bool = True  # not for a model that is being built
    optimizer: OptimizerUse | None = None
    trains: bool = False
    copies_weights: bool = False  # with `load_state_dict`
    in_eval_mode: bool = False
    builds_a_graph: bool = False
    # What is in use already:
    half_weights: bool = False
    autocast: bool = False
    checkpointing: bool = False
    adapters: bool = False
    is_transformers_model: bool = False


def read(stack: Stack, request: Request) -> Step:
    """Use it inside `undisturbed()`."""
    reader, phase = tensors.reader(), _phase(stack)
    in_use = models_in_use(stack, phase)
    layers = [layer for model in in_use for _, layer in models.layers(model)]
    weights = [
        each for each in models.weights(in_use) if _is_here(each, phase, request.device, stack)
    ]
    halves = models.total_bytes(each for each in weights if reader.element_size(each) <= 2)
    uses = [models.optimizer_use(each, request.device) for each in optimizers(stack)]
    trains = phase in ("backward", "optimizer") or stack.has("training_step", "closure")
    batch_size = _batch_size(stack)
    is_loading = phase in ("loading", "checkpoint")
    has_a_loader = any(calls.loads_weights(call.frame) for call in stack.calls)
    # transformers first asks for all weights at once, and has not yet tied those that are one.
    asks_for_all = stack.has("caching_allocator_warmup")
    return Step(
        phase=phase,
        place=stack.place,
        cell=stack.cell,
        meaning=None if is_loading else meaning.of(request.size, stack, in_use),
        batch_size=batch_size,
        sized_call=_sized_call(stack, batch_size),
        weights=request.size if asks_for_all else models.total_bytes(weights),
        weights_are_known=phase != "loading" or has_a_loader,
        optimizer=max(uses, key=lambda each: each.trained, default=None),
        trains=trains or (request.grad_enabled and _will_differentiate(stack)),
        copies_weights="load_state_dict" in stack.words,
        in_eval_mode=bool(in_use) and own_attributes(in_use[0]).get("training") is False,
        builds_a_graph=request.grad_enabled or phase == "backward",
        half_weights=2 * halves > models.total_bytes(weights) or _converts_to_half(stack, phase),
        autocast=request.autocast or (phase == "backward" and "autocast" in stack.words),
        checkpointing=_uses_checkpointing(stack, layers),
        adapters=any(descends_from(each, "peft", "BaseTunerLayer") for each in layers),
        is_transformers_model=any(
            descends_from(x, "transformers", "PreTrainedModel") for x in layers
        ),
    )


def _phase(stack: Stack) -> Phase:
    """The innermost that applies: a framework's optimizer runs the whole step in a closure."""
    reader = tensors.reader()
    if stack.has("_engine_run_backward"):
        return "backward"
    if any(calls.runs_model(call.frame) for call in stack.calls):
        return "forward"
    loaders = {call.name for call in stack.calls if calls.loads_weights(call.frame)}
    if loaders and loaders <= {"load", "load_file"}:
        return "checkpoint"
    for call in reversed(stack.calls):
        owner = call.locals.get("self")
        if call.name in ("closure", "training_step") and not loaders:
            return "forward"
        if is_a(owner, reader.optimizer_type):
            return "optimizer"
        if call.name == "__init__" and is_a(owner, reader.module_type):
            return "loading"
    return "loading" if loaders else "other"


def _will_differentiate(stack: Stack) -> bool:
    """The user's code says so, or a library's training loop is running it."""
    if not _DIFFERENTIATES.isdisjoint(stack.words):
        return True
    libraries = [call for call in stack.calls if not call.place and call.package != "torch"]
    return any(c.name in _TRAINS or "backward" in c.frame.f_code.co_names for c in libraries)


def models_in_use(stack: Stack, phase: Phase) -> list[Any]:
    """From the outermost that is running. In a backward pass none is, so the variables tell."""
    module = tensors.reader().module_type
    found = stack.owners(module)
    if phase == "loading":  # `from_pretrained` has it in a local
        found += [v for call in stack.calls for v in call.locals.values() if is_a(v, module)]
    else:
        found += [value for value in stack.live_values() if is_a(value, module)]
    return list({id(each): each for each in found}.values())


def _is_here(weight: Any, phase: Phase, device: int, stack: Stack) -> bool:
    card = tensors.reader().card(weight)
    return card == device or (card is None and (phase == "loading" or has_torn_down(stack)))


def has_torn_down(stack: Stack) -> bool:
    """Lightning moves the model and its optimizers to the CPU as an error passes through it."""
    return stack.has("_call_and_handle_interrupt")


def optimizers(stack: Stack) -> list[Any]:
    """Those in the code's own variables, and in the attributes of a trainer."""
    values = list(stack.live_values())
    for owner in stack.owners(object):
        own = own_attributes(owner)
        values += [own.get("optimizer"), *sequence_items(own.get("_optimizers"))]
    found = [models.unwrapped(v) for v in values if is_a(v, tensors.reader().optimizer_type)]
    return list({id(each): each for each in found}.values())


def _batch_size(stack: Stack) -> int | None:
    """The length of the first tensor that the model was given."""
    for call in stack.calls:
        variables = call.locals
        given = [variables.get("batch")] if call.package.endswith("lightning") else []
        if call.name == "_call_impl":
            given = [variables.get("args"), variables.get("kwargs")]
        for tensor in meaning.tensors_in(given):
            if len(shape := tensors.reader().shape(tensor)) > 1:
                return shape[0]
    return None


def _sized_call(stack: Stack, batch_size: int | None) -> tuple[str, str] | None:
    """A call in the cell of one of the user's functions, with just a batch size."""
    running = {call.name for call, _ in stack.users}
    for call in stack.cell.calls() if stack.cell else ():
        if called_name(call) in running and len(call.args) == 1 and not call.keywords:
            (argument,) = call.args
            value = argument.value if isinstance(argument, ast.Constant) else None
            if isinstance(argument, ast.Name):
                value = stack.namespace.get(argument.id)
            if type(value) is int and value > 1 and value == batch_size:
                return ast.unparse(call.func), ast.unparse(argument)
    return None


def _converts_to_half(stack: Stack, phase: Phase) -> bool:
    """`model.to("cuda", torch.half)` converts each weight only as it moves."""
    if phase != "loading" or stack.place is None:
        return False
    return not _HALF.isdisjoint(_attributes(stack.place))


def _attributes(place: Place) -> Iterator[str]:
    return (n.attr for n in place.nodes if isinstance(n, ast.Attribute))


def _uses_checkpointing(stack: Stack, layers: list[Any]) -> bool:
    modules = {call.frame.f_globals.get("__name__") for call in stack.calls}
    if "torch.utils.checkpoint" in modules or not _CHECKPOINTING.isdisjoint(stack.words):
        return True
    flags = ("gradient_checkpointing", "grad_checkpointing")  # of transformers, and of timm
    return any(own_attributes(layer).get(flag) is True for layer in layers for flag in flags)
