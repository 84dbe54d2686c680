"""Which layer each block belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

from ..pytorch.models import SMALLEST_VOCABULARY
from ..results.holders import GRADIENTS, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ..results.watched import ACTIVATIONS, BACKWARD, OPTIMIZER_STEP, PeakLayer
from ..units import MIB
from .layer_names import Layer, Output
from .roles import Part

Group = tuple[str, str]  # a model's class, and a name in it


@dataclass
class _Row:
    layer: Layer
    bytes: int = 0
    weights: int = 0
    adopted: int = 0  # bytes that only their size ties to the layer
    output: Output | None = None  # at the peak, as a block's size shows


def by_layer(parts: list[Part], layers: list[Layer], card: int) -> tuple[PeakLayer, ...]:
    """Largest first."""
    owners, rows = _Owners(layers, card), dict[Group, _Row]()
    for part in parts:
        layer = owners.of(part)
        alike = owners.with_output_like(part) if part.role in (ACTIVATIONS, BACKWARD) else {}
        # A model's own code, after its last layer, is usually the loss.
        only = next(iter(alike.values()))[0] if len(alike) == 1 else None
        is_adopted = only and (layer is None or (only.is_last and not layer.is_leaf))
        if layer := only if is_adopted else layer:
            row = rows.setdefault(_group(layer), _Row(layer))
            row.bytes += part.bytes
            row.weights += part.bytes if part.role in MODEL_ROLES else 0
            row.adopted += part.bytes if is_adopted else 0
            row.output = alike[_group(layer)][1] if _group(layer) in alike else row.output
    counts = Counter(map(_group, layers))
    found = [_result(row, counts[group]) for group, row in rows.items()]
    return tuple(sorted(found, key=lambda each: -each.bytes))


def _group(layer: Layer) -> Group:
    return layer.model, layer.name


def _result(row: _Row, count: int) -> PeakLayer:
    layer, output = row.layer, row.output
    if output is None and len(layer.outputs) == 1:
        (output,) = layer.outputs.values()
    is_wide = bool(output and len(output.shape) == 3 and output.shape[-1] >= SMALLEST_VOCABULARY)
    return PeakLayer(
        layer.name,
        row.bytes,
        layer.model,
        layer.kind,
        count=count if "*" in layer.name else 1,
        weights=row.weights,
        output=output.shape if output else None,
        _gives_logits=layer.is_last and is_wide,
        _like_its_output=row.adopted,
    )


class _Owners:
    def __init__(self, layers: list[Layer], card: int) -> None:
        self._by_tag = {layer.tag: layer for layer in layers}
        self._by_address: dict[int, Layer] = {}
        self._trained: defaultdict[int, list[Layer]] = defaultdict(list)  # by a weight's size
        self._turns: dict[tuple[str, int], Iterator[Layer]] = {}
        self._by_output: defaultdict[int, dict[Group, tuple[Layer, Output]]] = defaultdict(dict)
        for layer in layers:
            for address, weight in layer.weights.items():
                if weight.card == card and address not in self._by_address:  # else it is tied
                    self._by_address[address] = layer
                    if weight.is_trained:
                        self._trained[weight.bytes].append(layer)
            for output in layer.outputs.values():
                for size in _sizes_like(output):
                    self._by_output[size][_group(layer)] = layer, output

    def of(self, part: Part) -> Layer | None:
        block = part.block
        if part.role == PARAMETERS:
            return self._by_address.get(block.address)
        if part.role in (GRADIENTS, OPTIMIZER_STATE, OPTIMIZER_STEP):
            # Only their size ties these to a weight. Weights of one size take turns.
            turns = cycle(self._trained[block.requested])
            return next(self._turns.setdefault((part.role, block.requested), turns), None)
        return self._by_tag.get(block.tag) if part.role == ACTIVATIONS else None

    def with_output_like(self, part: Part) -> dict[Group, tuple[Layer, Output]]:
        return self._by_output[part.block.requested] if part.bytes >= MIB else {}


def _sizes_like(output: Output) -> set[int]:
    """As it is or in float32. A language model's loss may drop one position of its logits."""
    counts = [output.elements]
    if len(output.shape) == 3 and output.shape[1]:
        counts.append(output.elements - output.elements // output.shape[1])
    return {count * size for count in counts for size in (output.element_size, 4)}
