"""Which layer each block belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import cycle

from ...results.holders import GRADIENTS, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ...results.watched import ACTIVATIONS, BACKWARD, OPTIMIZER_STEP, PeakLayer
from ...tracking.layer_names import Layer
from ...units import MIB
from .roles import Part

Group = tuple[str, str]  # a model's class, and a name in it

_SMALLEST_VOCABULARY = 5000
_SHIFTED = 0.9  # a language model's loss may drop one position of its logits


def by_layer(parts: list[Part], layers: list[Layer], card: int) -> tuple[PeakLayer, ...]:
    """Largest first."""
    owners = _Owners(layers, card)
    totals: Counter[Group] = Counter()
    weights: Counter[Group] = Counter()
    adopted: Counter[Group] = Counter()
    for part in parts:
        layer = owners.of(part)
        alike = owners.with_output_like(part) if part.role in (ACTIVATIONS, BACKWARD) else None
        # A model's own code, after its last layer, is usually the loss.
        if alike and (layer is None or (alike.is_last and not layer.is_leaf)):
            layer = alike
            adopted[_group(layer)] += part.bytes
        if layer:
            totals[_group(layer)] += part.bytes
            weights[_group(layer)] += part.bytes if part.role in MODEL_ROLES else 0
    members = defaultdict(list)
    for layer in layers:
        members[_group(layer)].append(layer)
    return tuple(_row(members[g], n, weights[g], adopted[g]) for g, n in totals.most_common())


def _group(layer: Layer) -> Group:
    return layer.model, layer.name


def _row(members: list[Layer], size: int, weights: int, adopted: int) -> PeakLayer:
    first = members[0]
    outputs = [each.output for each in members if each.output]
    shape = max(outputs, key=lambda each: each.elements).shape if outputs else None
    is_wide = bool(shape and shape[-1] >= _SMALLEST_VOCABULARY)
    return PeakLayer(
        first.name,
        size,
        first.model,
        first.kind,
        count=len(members) if "*" in first.name else 1,
        weights=weights,
        output=shape,
        _gives_logits=first.is_last and is_wide and len(shape or ()) == 3,
        _like_its_output=adopted,
    )


class _Owners:
    def __init__(self, layers: list[Layer], card: int) -> None:
        self._by_tag = {layer.tag: layer for layer in layers}
        self._by_address: dict[int, Layer] = {}
        self._trained: defaultdict[int, list[Layer]] = defaultdict(list)  # by a weight's size
        self._turns: dict[tuple[str, int], Iterator[Layer]] = {}
        self._with_outputs = [layer for layer in layers if layer.output]
        for layer in layers:
            for address, weight in layer.weights.items():
                if weight.card == card and address not in self._by_address:  # else it is tied
                    self._by_address[address] = layer
                    if weight.is_trained:
                        self._trained[weight.bytes].append(layer)

    def of(self, part: Part) -> Layer | None:
        block = part.block
        if part.role == PARAMETERS:
            return self._by_address.get(block.address)
        if part.role in (GRADIENTS, OPTIMIZER_STATE, OPTIMIZER_STEP):
            # Only their size ties these to a weight. Weights of one size take turns.
            turns = cycle(self._trained[block.requested])
            return next(self._turns.setdefault((part.role, block.requested), turns), None)
        return self._by_tag.get(block.tag) if part.role == ACTIVATIONS else None

    def with_output_like(self, part: Part) -> Layer | None:
        """The one layer whose output has this size, as it is or in float32."""
        size, found = part.block.requested, {}
        for layer in self._with_outputs if size >= MIB else ():
            if output := layer.output:
                sizes = (output.elements * n for n in (output.element_size, 4))
                if any(each * _SHIFTED <= size <= each for each in sizes):
                    found[_group(layer)] = layer
        return next(iter(found.values())) if len(found) == 1 else None
