"""Log which layer each weight, gradient and tensor of optimizer state belongs to.

These tensors can move or be freed before a span ends: Lightning moves the model to the CPU, and
`zero_grad()` frees the gradients. So their addresses are logged while the code runs, and the log is
later matched against the blocks of the peak. The log refers to no tensor.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from ..interpreter.objects import is_a
from ..pytorch import runtime, tensors
from ..results.holders import GRADIENTS, OPTIMIZER_STATE, PARAMETERS
from . import history
from .layers import Layer, Shape
from .replay import LiveBlock

_Entry = TypeVar("_Entry")


class Sighting(NamedTuple):
    """The time at which a tensor was first seen at an address."""

    time: float
    address: int  # This is 0 if the tensor has left the GPU.
    bytes: int
    role: str
    layer: Layer | None


class Output(NamedTuple):
    """The start of the first call in which a layer returned a new shape."""

    time: float
    layer: Layer
    shape: Shape


class StateBlock(NamedTuple):
    """A block of optimizer state, with the `id` of the weight that it is for."""

    weight_id: int
    address: int
    bytes: int


def state_tensors(state: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each weight with each tensor of its state, if `state` is an optimizer's state.

    That is a dict which maps each weight to a dict of tensors and numbers. fastai's optimizers and
    many hand-written ones keep such a dict, although they are not a `torch.optim.Optimizer`.
    """
    if not is_a(state, dict):
        return
    tensor_type = tensors.reader().tensor_type
    for weight, entries in list(dict.items(state)):
        if not issubclass(type(weight), tensor_type) or not issubclass(type(entries), dict):
            return
        for value in list(dict.values(entries)):
            if issubclass(type(value), tensor_type):
                yield weight, value


class _Changes(Generic[_Entry]):
    """The latest entry under each key, and as many older entries as the memory history can need."""

    def __init__(self) -> None:
        self.latest: dict[Hashable, _Entry] = {}
        self._older: deque[_Entry] = deque(maxlen=history.EVENTS)

    def add(self, key: Hashable, entry: _Entry) -> None:
        if key in self.latest:
            self._older.append(self.latest[key])
        self.latest[key] = entry

    def entries(self) -> list[_Entry]:
        # In this order, an entry that another thread replaces meanwhile is not missed.
        return list(self.latest.values()) + list(self._older)


class OwnershipLog:
    """The layer tracer writes this log. Call the methods for weights inside `undisturbed()`."""

    def __init__(self, state_at_the_start: list[StateBlock]) -> None:
        self._sightings: _Changes[Sighting] = _Changes()
        self._outputs: _Changes[Output] = _Changes()
        self._layers_by_weight: dict[int, Layer] = {}
        self._layers_with_weights: dict[Layer, None] = {}  # This is an ordered set.
        # These blocks are logged once their weight's layer is known.
        self._unclaimed_state: defaultdict[int, list[StateBlock]] = defaultdict(list)
        for block in state_at_the_start:
            self._unclaimed_state[block.weight_id].append(block)

    def note_weights(self, layer: Layer) -> None:
        """Log where the layer's weights and their gradients are now."""
        for weight in layer.weights():
            if self._claim(weight, layer):
                self._note((id(weight), PARAMETERS), weight, PARAMETERS, layer)
                self._layers_with_weights[layer] = None
        self._note_gradients(layer)

    def note_all_gradients(self) -> None:
        for layer in list(self._layers_with_weights):
            self._note_gradients(layer)

    def _note_gradients(self, layer: Layer) -> None:
        if layer.module() is None:
            self._layers_with_weights.pop(layer, None)
        reader = tensors.reader()
        for weight in layer.weights():
            if self._claim(weight, layer):
                self._note((id(weight), GRADIENTS), reader.grad(weight), GRADIENTS, layer)

    def note_optimizer_state(self, state: Any) -> None:
        for number, (weight, tensor) in enumerate(state_tensors(state)):
            layer = self._layers_by_weight.get(id(weight))
            self._note((id(state), number), tensor, OPTIMIZER_STATE, layer)

    def note_output(self, layer: Layer, result: Any, called_at: float) -> None:
        if type(result) is tuple and result:
            result = result[0]
        reader = tensors.reader()
        if type(result) is not reader.plain_tensor_type:
            return
        # This runs after every layer, and is cheaper than `undisturbed()`.
        with runtime.loaded()._C.DisableTorchFunction():
            shape = reader.shape(result)
        latest = self._outputs.latest.get(layer)
        if latest is None or latest.shape != shape:
            self._outputs.add(layer, Output(called_at, layer, shape))

    def read(self) -> "Ownership":
        """Copy the log. The sampler's thread may call this."""
        return Ownership(self._sightings.entries(), self._outputs.entries())

    def _claim(self, weight: Any, layer: Layer) -> bool:
        """Return whether the weight counts for this layer. A tied one counts for its first."""
        owner = self._layers_by_weight.get(id(weight))
        if owner is layer:
            return True
        if owner is not None and any(tied is weight for tied in owner.weights()):
            return False
        self._layers_by_weight[id(weight)] = layer
        for block in self._unclaimed_state.pop(id(weight), ()):
            sighting = Sighting(0, block.address, block.bytes, OPTIMIZER_STATE, layer)
            self._sightings.add(block, sighting)
        return True

    def _note(self, key: Hashable, tensor: Any, role: str, layer: Layer | None) -> None:
        reader = tensors.reader()
        storage = None
        if tensor is not None:
            storage = reader.gpu_storage(tensor)
        address = 0
        size = 0
        if storage is not None:
            address = reader.address(storage)
            size = storage.nbytes()
        latest = self._sightings.latest.get(key)
        if latest and latest.address == address and latest.bytes == size and latest.layer is layer:
            return
        if address or latest:
            self._sightings.add(key, Sighting(time.time(), address, size, role, layer))


class Ownership:
    """A copy of the log, from the time at which a peak was read from the memory history."""

    def __init__(self, sightings: list[Sighting], outputs: list[Output]) -> None:
        self._outputs = outputs
        self._by_address: defaultdict[int, list[Sighting]] = defaultdict(list)
        for sighting in sightings:
            self._by_address[sighting.address].append(sighting)

    def last_sighting(self, block: LiveBlock) -> Sighting | None:
        """Return the last tensor that was seen in this block's place before the block was freed.

        That tensor may have been in an earlier block, so the caller checks its role.
        """
        last = None
        for sighting in self._by_address.get(block.address, ()):
            if sighting.time > block.freed_at or sighting.bytes != block.requested:
                continue
            if last is None or sighting.time > last.time:
                last = sighting
        return last

    def output_shapes(self, moment: float | None) -> dict[Layer, Shape]:
        """Return each layer's latest shape at the moment, or its first if it had not run yet."""
        if moment is None:
            moment = -math.inf
        shapes: dict[Layer, Shape] = {}
        for output in sorted(self._outputs, key=lambda output: output.time):
            if output.time <= moment or output.layer not in shapes:
                shapes[output.layer] = output.shape
        return shapes
