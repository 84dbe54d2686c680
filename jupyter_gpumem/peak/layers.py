"""Name the layers of the user's models. Repeated blocks share one name, such as `blocks.*.mlp`.

Use this module inside `undisturbed()`. It keeps no model alive.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ..interpreter.objects import class_name, is_a, own_attributes
from ..pytorch import tensors

Shape = tuple[int, ...]

# Each of these classes has the user's model under this attribute.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
}
_CONTAINERS = ("Sequential", "ModuleList")


@dataclass(eq=False)
class Layer:
    """One `nn.Module`. It is named after the largest model that it has been seen in."""

    module: weakref.ref[Any]
    tag: str  # The allocations that the layer makes are tagged with this.
    kind: str  # This is the name of its class.
    has_children: bool
    weight_shapes: tuple[Shape, ...]
    name: str = ""
    model: str = ""  # This is the name of the model's class.
    layers_in_model: int = 0

    def weights(self) -> list[Any]:
        """Return the module's own parameters and buffers, or none if it has been freed."""
        module = self.module()
        return _registered(module, "_parameters") + _registered(module, "_buffers")


class Layers:
    """All the layers that have been seen in one span."""

    def __init__(self) -> None:
        self.all: list[Layer] = []
        self._by_key: dict[int, Layer] = {}

    def find(self, module: Any) -> Layer | None:
        layer = self._by_key.get(_key(module))
        if layer is None or layer.module() is None:
            return None
        return layer

    def add_model(self, model: Any) -> list[Layer]:
        """Name the layers of this object if it is a model, and return those that are new."""
        if not is_a(model, tensors.reader().module_type):
            return []
        model = _unwrapped(model)
        if not _children(model) and not own_attributes(model).get("_parameters"):
            return []  # A loss or an activation by itself is not a model.
        named_modules = list(_named_modules(model, "", set()))
        new_layers = []
        for name, module in named_modules:
            layer = self.find(module)
            if layer is None:
                layer = self._add(module)
                new_layers.append(layer)
            if len(named_modules) > layer.layers_in_model:
                layer.name = name
                layer.model = class_name(type(model))
                layer.layers_in_model = len(named_modules)
        return new_layers

    def _add(self, module: Any) -> Layer:
        layer = Layer(
            module=weakref.ref(module),
            tag=f"layer {len(self.all)}",
            kind=class_name(type(module)),
            has_children=bool(_children(module)),
            weight_shapes=_weight_shapes(module),
        )
        self.all.append(layer)
        self._by_key[_key(module)] = layer
        return layer


def _key(module: Any) -> int:
    """Identify a module by its dict of hooks, which DataParallel's replicas share with it."""
    return id(object.__getattribute__(module, "__dict__").get("_forward_hooks"))


def _unwrapped(model: Any) -> Any:
    attribute = _WRAPPERS.get(class_name(type(model)))
    children = _children(model)
    if attribute in children:
        return _unwrapped(children[attribute])
    return model


def _children(module: Any) -> dict[str, Any]:
    children = own_attributes(module).get("_modules", {})
    return {name: child for name, child in list(children.items()) if child is not None}


def _registered(module: Any, registry: str) -> list[Any]:
    tensor_type = tensors.reader().tensor_type
    values = list(own_attributes(module).get(registry, {}).values())
    return [value for value in values if issubclass(type(value), tensor_type)]


def _weight_shapes(module: Any) -> tuple[Shape, ...]:
    return tuple(tensors.reader().shape(weight) for weight in _registered(module, "_parameters"))


def _named_modules(module: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Do as `named_modules()` does, but put `*` for the number of a repeated block."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    children = _children(module)
    repeated = _repeated_children(children)
    for key, child in children.items():
        step = "*" if key in repeated else key
        yield from _named_modules(child, f"{name}.{step}".lstrip("."), seen)


def _repeated_children(children: dict[str, Any]) -> set[str]:
    """Return the keys of the numbered children that are copies of one block."""
    designs = {}
    for key, child in children.items():
        if key.isdigit():
            designs[key] = _design(child)
    copies = Counter(designs.values())
    repeated = set()
    for key, design in designs.items():
        is_a_block = bool(_children(children[key]))
        fills_the_container = copies[design] == len(children)
        if copies[design] > 1 and (is_a_block or fills_the_container):
            repeated.add(key)
    return repeated


def _design(module: Any) -> Hashable:
    """Return a value that is equal for two copies of a block.

    A block with a class of its own is known by that class. A container or a single layer is known
    by its contents.
    """
    kind = class_name(type(module))
    children = _children(module)
    if children and kind not in _CONTAINERS:
        return kind
    return kind, _weight_shapes(module), tuple(_design(child) for child in children.values())
