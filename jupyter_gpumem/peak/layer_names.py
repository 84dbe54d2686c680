"""Each layer's name in its largest model, with repeated blocks under one name.

Use it inside `undisturbed()`. It keeps no module alive.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..interpreter.objects import class_name, is_a, own_attributes
from ..pytorch import runtime, tensors

_MOST_OUTPUTS = 64
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
}


class Weight(NamedTuple):
    """A parameter or a buffer on a card."""

    card: int
    bytes: int
    is_trained: bool


class Output(NamedTuple):
    """A tensor that a layer returned."""

    shape: tuple[int, ...]
    elements: int
    element_size: int


@dataclass(eq=False)
class Layer:
    """One module."""

    tag: str
    kind: str  # its class
    is_leaf: bool
    model: str = ""  # the class of the module that its name is from
    name: str = ""
    model_size: int = 0  # in layers
    is_last: bool = False
    outputs: dict[int, Output] = field(default_factory=dict)  # the largest, by their elements
    weights: dict[int, Weight] = field(default_factory=dict)  # by address

    def note_output(self, result: Any) -> None:
        reader = tensors.reader()
        tensor = result[0] if type(result) is tuple and result else result
        if type(tensor) is reader.plain_tensor_type:
            with runtime.loaded()._C.DisableTorchFunction():  # cheaper than `undisturbed`
                elements = tensor.numel()
                if elements not in self.outputs:
                    shape = reader.shape(tensor)
                    self.outputs[elements] = Output(shape, elements, tensor.element_size())
                if len(self.outputs) > _MOST_OUTPUTS:
                    del self.outputs[min(self.outputs)]


class LayerNames:
    """A module is known by its dict of hooks, which DataParallel's replicas share with it."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._known: dict[int, tuple[weakref.ref[Any], Layer]] = {}

    def of(self, module: Any) -> Layer | None:
        reference, layer = self._known.get(_key(module), (None, None))
        return layer if reference and reference() is not None else None

    def learn(self, model: Any) -> None:
        """A loss or an activation that is no part of a model is no layer."""
        if not is_a(model, tensors.reader().module_type):
            return
        while (inner := _WRAPPERS.get(class_name(type(model)))) in _children(model):
            model = _children(model)[inner or ""]
        if not _children(model) and not own_attributes(model).get("_parameters"):
            return
        named = list(_grouped_names(model, "", set()))
        for name, module in named:
            layer = self.of(module) or self._add(module)
            if len(named) > layer.model_size:
                layer.model, layer.name = class_name(type(model)), name
                layer.model_size, layer.is_last = len(named), module is named[-1][1]

    def finish(self) -> None:
        """Weights may have moved since they were first seen."""
        for reference, layer in self._known.values():
            with tensors.undisturbed():
                layer.weights |= _weights(reference())
        self._known.clear()

    def _add(self, module: Any) -> Layer:
        layer = Layer(f"layer {len(self.layers)}", class_name(type(module)), not _children(module))
        layer.weights = _weights(module)
        self.layers.append(layer)
        self._known[_key(module)] = weakref.ref(module), layer
        return layer


def _key(module: Any) -> int:
    return id(object.__getattribute__(module, "__dict__").get("_forward_hooks"))


def _children(module: Any) -> dict[str, Any]:
    children = own_attributes(module).get("_modules", {})
    return {name: child for name, child in list(children.items()) if child is not None}


def _weights(module: Any) -> dict[int, Weight]:
    reader, own, found = tensors.reader(), own_attributes(module), {}
    for tensor in (*own.get("_parameters", {}).values(), *own.get("_buffers", {}).values()):
        storage = reader.gpu_storage(tensor) if is_a(tensor, reader.tensor_type) else None
        if storage is not None and (address := reader.address(storage)):
            size, is_trained = reader.visible_bytes(tensor), reader.requires_grad(tensor)
            found[address] = Weight(storage.device.index, size, is_trained)
    return found


def _grouped_names(module: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """As `named_modules()`, with `*` for the number of a repeated block."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    children = _children(module)
    designs = {key: _design(child) for key, child in children.items() if key.isdigit()}
    for key, child in children.items():
        alike = sum(each == designs[key] for each in designs.values()) if key in designs else 0
        is_repeated = alike > 1 and (bool(_children(child)) or alike == len(children))
        yield from _grouped_names(child, f"{name}.{'*' if is_repeated else key}".lstrip("."), seen)


def _design(module: Any) -> object:
    """Equal for two of the same block. A plain container or layer is known by its shapes."""
    kind, children = class_name(type(module)), _children(module)
    if children and kind not in ("Sequential", "ModuleList"):
        return kind
    weights = own_attributes(module).get("_parameters", {}).values()
    shapes = [tensors.reader().shape(each) for each in weights if each is not None]
    return kind, shapes, [_design(child) for child in children.values()]
