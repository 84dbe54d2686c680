"""Read models and optimizers without calling their methods. Use this inside `undisturbed()`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..interpreter.objects import class_name, is_a, own_attributes, package_of, sequence_items
from . import tensors

SMALLEST_VOCABULARY = 5000  # A last layer that is this wide is taken to give logits.

# Each of these optimizers keeps this many tensors of each weight's size.
_STATES_PER_WEIGHT = {
    "Adadelta": 2,
    "Adagrad": 1,
    "Adam": 2,
    "Adamax": 2,
    "AdamW": 2,
    "NAdam": 2,
    "RAdam": 2,
    "RMSprop": 1,
}


class OptimizerUse(NamedTuple):
    """The bytes that an optimizer needs, once it has taken a step."""

    name: str
    trained: int  # The trained weights have this size, and so do their gradients.
    state: int
    temporary: int  # A `foreach` step needs these, since it works on all the weights at once.


def layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `model.named_modules()` would."""
    seen = set()
    pending = [("", model)]
    while pending:
        name, layer = pending.pop()
        if layer is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        yield name, layer
        children = list(own_attributes(layer).get("_modules", {}).items())
        for key, child in reversed(children):
            pending.append((f"{name}.{key}".lstrip("."), child))


def weights(models: Iterable[Any]) -> list[Any]:
    """Return the parameters and buffers of these models, each once."""
    by_id = {}
    for model in models:
        for _, layer in layers(model):
            for registry in ("_parameters", "_buffers"):
                for weight in _tensors_in(own_attributes(layer).get(registry, {})):
                    by_id[id(weight)] = weight
    return list(by_id.values())


def total_bytes(found: Iterable[Any]) -> int:
    return sum(tensors.reader().visible_bytes(tensor) for tensor in found)


def unwrapped(optimizer: Any) -> Any:
    """Return the user's optimizer from inside the wrappers of Accelerate and Lightning."""
    attributes = own_attributes(optimizer)
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    if is_a(inner, tensors.reader().optimizer_type):
        return unwrapped(inner)
    return optimizer


def optimized_weights(optimizer: Any) -> list[Any]:
    trained: list[Any] = []
    for group in sequence_items(own_attributes(optimizer).get("param_groups")):
        trained += group["params"]
    return trained


def state_tensors(optimizer: Any) -> list[Any]:
    state = []
    for of_one_weight in list(own_attributes(optimizer).get("state", {}).values()):
        if type(of_one_weight) is dict:
            state += _tensors_in(of_one_weight)
    return state


def _tensors_in(registry: Any) -> list[Any]:
    tensor_type = tensors.reader().tensor_type
    return [value for value in list(registry.values()) if is_a(value, tensor_type)]


def optimizer_use(optimizer: Any, device: int) -> OptimizerUse:
    """Estimate an optimizer's needs for its weights that are on this GPU, or not yet on any."""
    name = class_name(type(optimizer))
    is_from_pytorch = package_of(type(optimizer)) == "torch"
    trained = state = temporary = 0
    for group in sequence_items(own_attributes(optimizer).get("param_groups")):
        size = _trained_bytes(group["params"], device)
        trained += size
        if not is_from_pytorch:  # The state of any other optimizer is unknown.
            continue
        if name in _STATES_PER_WEIGHT:
            state += _STATES_PER_WEIGHT[name] * size
            if group.get("foreach") is not False and not group.get("fused"):
                temporary += size
        elif group.get("momentum"):
            state += size
    return OptimizerUse(name, trained, state, temporary)


def _trained_bytes(parameters: Iterable[Any], device: int) -> int:
    reader = tensors.reader()
    size = 0
    for parameter in parameters:
        if reader.card(parameter) in (None, device) and reader.requires_grad(parameter):
            size += reader.visible_bytes(parameter)
    return size
