"""Read models and optimizers without calling their methods. Use it inside `undisturbed()`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..interpreter.objects import class_name, is_a, own_attributes, package_of, sequence_items
from . import tensors

SMALLEST_VOCABULARY = 5000  # a last layer this wide is taken to give logits

# How many tensors of each weight's size an optimizer keeps.
_STATES = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2}
_STATES |= {"RMSprop": 1, "Adagrad": 1}


class OptimizerUse(NamedTuple):
    """What an optimizer needs, once it has taken a step."""

    name: str
    trained: int  # the bytes of its weights, and so of their gradients
    state: int
    temporary: int  # of the `foreach` step, which works on all the weights at once


def layers(model: Any) -> Iterator[tuple[str, Any]]:
    """As `named_modules()`."""
    seen, pending = set(), [("", model)]
    while pending:
        name, layer = pending.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            yield name, layer
            inside = list(own_attributes(layer).get("_modules", {}).items())
            pending += [(f"{name}.{key}".lstrip("."), each) for key, each in reversed(inside)]


def weights(models: Iterable[Any]) -> list[Any]:
    """Parameters and buffers, each once."""
    found = {}
    for model in models:
        for _, layer in layers(model):
            for registry in ("_parameters", "_buffers"):
                for each in list(own_attributes(layer).get(registry, {}).values()):
                    if is_a(each, tensors.reader().tensor_type):
                        found[id(each)] = each
    return list(found.values())


def total_bytes(found: Iterable[Any]) -> int:
    return sum(tensors.reader().visible_bytes(each) for each in found)


def unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning each put an optimizer of their own around the user's."""
    own = own_attributes(optimizer)
    inner = own.get("optimizer", own.get("_optimizer"))
    return unwrapped(inner) if is_a(inner, tensors.reader().optimizer_type) else optimizer


def state_tensors(optimizer: Any) -> list[Any]:
    states = list(own_attributes(optimizer).get("state", {}).values())
    values = [each for state in states if type(state) is dict for each in state.values()]
    return [each for each in values if is_a(each, tensors.reader().tensor_type)]


def optimizer_use(optimizer: Any, device: int) -> OptimizerUse:
    """For its weights on this card, or on none."""
    reader, name = tensors.reader(), class_name(type(optimizer))
    is_pytorchs = package_of(type(optimizer)) == "torch"
    trained = state = temporary = 0
    for group in sequence_items(own_attributes(optimizer).get("param_groups")):
        here = [each for each in group["params"] if reader.card(each) in (None, device)]
        size = total_bytes(each for each in here if reader.requires_grad(each))
        states = _STATES.get(name, int(bool(group.get("momentum")))) if is_pytorchs else 0
        trained, state = trained + size, state + states * size
        if is_pytorchs and name in _STATES and group.get("foreach") is not False:
            temporary += 0 if group.get("fused") else size
    return OptimizerUse(name, trained, state, temporary)
