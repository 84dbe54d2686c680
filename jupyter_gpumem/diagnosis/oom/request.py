"""The fourth question: is one request out of all proportion?"""

import ast
import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

from ...interpreter.objects import descends_from, is_a, own_attributes
from ...interpreter.source import words_in
from ...pytorch import memory_map, models, tensors
from ...units import size
from ..code.liveness import names_assigned
from .findings import Finding, Proposal
from .evidence import Scene
from .step import tensors_in

Shape = tuple[int, ...]

_MOST_OPERANDS = 8
_UNNAMED = "a tensor"
_JOINS = {"cat", "concat", "vstack", "hstack"}
_IN_PARTS = "Loop over parts of {}, from `.split(n)`, and keep only what you need of each result."


class _Operand(NamedTuple):
    name: str
    shape: Shape
    element_size: int
    is_on_the_gpu: bool
    has_a_graph: bool = False

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_size


def out_of_proportion(scene: Scene) -> Iterator[Finding]:
    """A size that matches to the allocator's 2 MiB shows what the request was for."""
    if scene.requested < scene.room / 10 or not memory_map.has_own_segment(scene.requested):
        return
    if scene.step.phase not in ("forward", "other"):
        return
    operands = _operands(scene)
    for first, second in combinations(operands, 2):
        yield from _of_two(scene, first, second)
    if not scene.step.model_call:
        for operand in operands:
            yield from _of_one(scene, operand)


def longer_than_the_last(scene: Scene) -> tuple[Shape, Shape] | None:
    """This batch's usual activation, and the last one's. A spent graph still has its shapes."""
    if not scene.step.inputs:
        return None
    length, nodes = tensors.reader().shape(scene.step.inputs[0])[:1], scene.graph.autograd_nodes
    now, before = (
        _shapes(scene, nodes & scene.in_the_model),
        _shapes(scene, nodes - scene.in_the_model),
    )
    usual = [shape for shape, _ in now.most_common() if shape[:1] == length and len(shape) > 2]
    if not usual or usual[0] in before:
        return None
    smaller = [s for s in before if len(s) == len(usual[0]) and s[:1] == length]
    smaller = [s for s in smaller if all(a <= b for a, b in zip(s, usual[0], strict=True))]
    last = max(smaller, key=math.prod, default=None)
    return (usual[0], last) if last and math.prod(usual[0]) >= 2 * math.prod(last) else None


def what_it_was_for(scene: Scene) -> Iterator[str]:
    """A note on a large request that grows with the inputs' length, if a shape has its size."""
    if scene.requested < scene.room / 8:
        return
    layers = [call.owner for call in scene.step.inner_calls if call.name == "_call_impl"]
    width = own_attributes(layers[-1]).get("out_features") if layers else None
    takes_images = any(len(tensors.reader().shape(each)) == 4 for each in scene.step.inputs)
    for operand in (each for each in _operands(scene) if len(each.shape) > 1):
        logits = (*operand.shape[:-1], width) if type(width) is int else operand.shape
        scores = (*operand.shape[:-1], operand.shape[-2])
        if logits[-1] >= models.SMALLEST_VOCABULARY and _matches(scene, logits, operand):
            yield f"The request was for the logits, {list(logits)}."
            return
        if len(scores) > 2 and not takes_images and _matches(scene, scores, operand):
            yield (
                f"The request was for attention scores, {list(scores)}. They grow with the "
                "square of the inputs' length."
            )
            return


def _shapes(scene: Scene, nodes: set[int]) -> Counter[Shape]:
    values = map(scene.snapshot.object, list(nodes)[:5000])
    inputs = (each for value in values for each in getattr(value, "_input_metadata", ()))
    return Counter(tuple(each.shape) for each in inputs if not each.is_nested_tensor)


def _operands(scene: Scene) -> list[_Operand]:
    """Those of the user's innermost statement, and then those of the innermost call."""
    named: list[tuple[str, Any]] = []
    for _, place in scene.stack.users[-1:]:
        values = scene.stack.values_in(place.source, place.statement)
        named += [(f"`{code}`", value) for code, value in values]
    named += [(_UNNAMED, each) for each in tensors_in(scene.stack.calls[-1].locals.values(), 0)]
    reader = tensors.reader()
    found: dict[tuple[int, int], _Operand] = {}
    for name, value in named:
        if is_a(value, reader.tensor_type) and not is_a(value, reader.parameter_type):
            is_on_the_gpu = reader.card(value) is not None
            layout = reader.shape(value), reader.element_size(value)
            operand = _Operand(name, *layout, is_on_the_gpu, reader.requires_grad(value))
            found.setdefault((id(value), len(found) * (name != _UNNAMED)), operand)
        elif descends_from(value, "numpy", "ndarray"):
            found[id(value), 0] = _Operand(name, value.shape, value.itemsize, False)
    return list(found.values())[:_MOST_OPERANDS]


def _of_two(scene: Scene, first: _Operand, second: _Operand) -> Iterator[Finding]:
    if scene.requested < 4 * max(first.bytes, second.bytes) or not (first.shape and second.shape):
        return
    both = _broadcast(first.shape, second.shape)
    if both and _matches(scene, both, first):
        headline = f"{first} and {second} broadcast to {list(both)} ({size(scene.requested)})."
        text = "If the broadcast is a mistake, give both the same shape, as with `.squeeze(-1)`."
        saves = scene.requested
        yield Finding(
            headline, [Proposal(saves, text), Proposal(saves // 2, _IN_PARTS.format(first.name))]
        )
    rows, columns = first.shape[:-1] or first.shape, second.shape[-2:-1] or second.shape
    for shape in ((*rows, *columns), (*rows, *columns, first.shape[-1])):
        if _matches(scene, shape, first) and not scene.step.model_call:
            what = f"{list(shape)} ({size(scene.requested)})"
            headline = f"all pairs of rows of {first} and {second} broadcast to {what}."
            if len(shape) == len(rows) + 1:
                headline = f"all pairs of rows of {first} and {second} make one tensor of {what}."
            yield Finding(headline, [Proposal(scene.requested // 2, _IN_PARTS.format(first.name))])


def _of_one(scene: Scene, operand: _Operand) -> Iterator[Finding]:
    statement = scene.stack.users[-1][1].statement if scene.stack.users else None
    if statement and _joins_to_itself(statement, operand):
        text = "Append each part's `.detach().cpu()` to a list, and join them after the loop."
        headline = f"{operand} grows in the loop, and joining needs a second copy of it."
        yield Finding(headline, [Proposal(scene.requested, text)])
    elif not _matches(scene, operand.shape, operand) or _follows_the_batch(scene, operand):
        return
    elif operand.is_on_the_gpu:
        text = "Take one batch of it at a time. To shuffle, index it with parts of a permutation."
        headline = f"one line makes a second copy of {operand} ({size(scene.requested)})."
        yield Finding(headline, [Proposal(scene.requested, text)])
    elif scene.requested > scene.room / 3:
        text = "Leave it in CPU RAM, and move one batch at a time."
        headline = f"all of {operand} goes to the GPU at once ({size(scene.requested)})."
        yield Finding(headline, [Proposal(scene.requested, text)])


def _follows_the_batch(scene: Scene, operand: _Operand) -> bool:
    """A data set has a name, has no graph, and is not made anew in the loop."""
    loops = [loop for place in scene.step.outer_places for loop in place.loops[-1:]][-1:]
    assigned = {f"`{name}`" for loop in loops for name in names_assigned(loop)}
    is_of_one_step = operand.name in assigned or operand.name == _UNNAMED
    return bool(scene.step.models) and (is_of_one_step or operand.has_a_graph)


def _joins_to_itself(statement: ast.stmt, operand: _Operand) -> bool:
    if not isinstance(statement, ast.Assign) or not words_in(statement.value) & _JOINS:
        return False
    return f"`{ast.unparse(statement.targets[0])}`" == operand.name


def _matches(scene: Scene, shape: Shape, operand: _Operand) -> bool:
    """The result may have been converted to float32."""
    sizes = (math.prod(shape) * element_size for element_size in (operand.element_size, 4))
    return any(memory_map.reserved_for([each]) == scene.requested for each in sizes)


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(max(pair) for pair in reversed(pairs))
