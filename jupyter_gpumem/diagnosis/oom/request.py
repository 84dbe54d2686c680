"""Work out which tensor the failed allocation was for, and whether it is out of all proportion."""

import ast
import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

from ...interpreter.objects import descends_from, is_a, own_attributes
from ...interpreter.source import words_in
from ...pytorch import memory_map, models, tensors
from ...pytorch.stacks import Phase
from ..code.liveness import names_assigned
from . import messages
from .evidence import Evidence
from .findings import Finding, Proposal, Spilling
from .step import tensors_in

Shape = tuple[int, ...]

_MOST_OPERANDS = 8
_MOST_NODES = 5000
_JOINS = {"cat", "concat", "vstack", "hstack"}


class _Operand(NamedTuple):
    """A tensor or an array that the failed operation may have been given."""

    name: str
    shape: Shape
    element_size: int
    is_on_the_gpu: bool = False
    has_a_graph: bool = False
    is_expanded: bool = False  # It is a view with more elements than its storage has.

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_size


def out_of_proportion(evidence: Evidence) -> Iterator[Finding]:
    """A size that matches to the allocator's 2 MiB shows what the request was for."""
    if evidence.requested < evidence.capacity / 10:
        return
    if not memory_map.has_own_segment(evidence.requested):
        return
    if evidence.step.phase not in (Phase.FORWARD, Phase.OTHER):
        return
    operands = _operands(evidence)
    # Beside an operand of its own size, the request is not out of proportion.
    real_operands = [operand for operand in operands if not operand.is_expanded]
    if all(operand.bytes < evidence.requested / 2 for operand in real_operands):
        for first, second in combinations(operands, 2):
            yield from _combination(evidence, first, second)
    if not evidence.step.model_call:
        for operand in operands:
            yield from _copy(evidence, operand)


def longer_than_the_last(evidence: Evidence) -> tuple[Shape, Shape] | None:
    """Return this batch's usual shape of activation and the last one's, if it is twice as large.

    The last batch's graph still has its shapes after its backward pass.
    """
    if not evidence.step.inputs:
        return None
    length = evidence.step.input_shape[:1]
    nodes = evidence.graph.autograd_nodes
    now = _shapes(evidence, nodes & evidence.in_the_model)
    before = _shapes(evidence, nodes - evidence.in_the_model)
    for usual, _ in now.most_common():
        if usual[:1] == length and len(usual) > 2:
            break
    else:
        return None
    if usual in before:
        return None
    last = max((shape for shape in before if _is_shorter(shape, usual)), key=math.prod, default=())
    if last and math.prod(usual) >= 2 * math.prod(last):
        return usual, last
    return None


def what_it_was_for(evidence: Evidence) -> list[str]:
    """Give a note if a large request was for logits or attention scores."""
    if evidence.requested < evidence.capacity / 8:
        return []
    width = _width_of_the_running_layer(evidence)
    takes_images = 4 in map(len, map(tensors.reader().shape, evidence.step.inputs))
    for operand in _operands(evidence):
        if len(operand.shape) < 2:
            continue
        logits = operand.shape
        if width is not None:
            logits = (*operand.shape[:-1], width)
        if logits[-1] >= models.SMALLEST_VOCABULARY and _matches(evidence, logits, operand):
            return [messages.for_logits(logits)]
        scores = (*operand.shape[:-1], operand.shape[-2])
        if len(scores) > 2 and not takes_images and _matches(evidence, scores, operand):
            return [messages.for_attention(scores)]
    return []


def _width_of_the_running_layer(evidence: Evidence) -> int | None:
    for call in reversed(evidence.step.inner_calls):
        if call.name == "_call_impl":
            width = own_attributes(call.owner).get("out_features")
            return width if type(width) is int else None
    return None


def _is_shorter(shape: Shape, other: Shape) -> bool:
    """Whether the shape has the same number of samples, and no larger dimension."""
    if len(shape) != len(other) or shape[0] != other[0]:
        return False
    return all(own <= others for own, others in zip(shape, other, strict=True))


def _shapes(evidence: Evidence, nodes: set[int]) -> Counter[Shape]:
    counts: Counter[Shape] = Counter()
    for operation in map(evidence.snapshot.object, list(nodes)[:_MOST_NODES]):
        for metadata in getattr(operation, "_input_metadata", ()):
            if not metadata.is_nested_tensor:
                counts[tuple(metadata.shape)] += 1
    return counts


def _operands(evidence: Evidence) -> list[_Operand]:
    """List those of the user's innermost statement, and then those of the innermost call."""
    operands: list[_Operand] = []
    seen = set()
    place = evidence.stack.innermost_place
    if place:
        for code, value in evidence.stack.values_in(place.source, place.statement):
            name = f"`{code}`"
            if _is_data(value):  # A tensor counts each time, since `x - x.T` is a pair.
                if not operands:  # Only the first is not listed again without its name.
                    seen.add(id(value))
                operands.append(_operand(name, value))
            elif descends_from(value, "numpy", "ndarray") and id(value) not in seen:
                seen.add(id(value))
                operands.append(_Operand(name, value.shape, value.itemsize))
    for value in tensors_in(evidence.stack.calls[-1].locals.values(), depth=0):
        if _is_data(value) and id(value) not in seen:
            seen.add(id(value))
            operands.append(_operand(messages.UNNAMED_TENSOR, value))
    return operands[:_MOST_OPERANDS]


def _is_data(value: object) -> bool:
    reader = tensors.reader()
    return is_a(value, reader.tensor_type) and not is_a(value, reader.parameter_type)


def _operand(name: str, tensor: Any) -> _Operand:
    reader = tensors.reader()
    operand = _Operand(
        name,
        reader.shape(tensor),
        reader.element_size(tensor),
        is_on_the_gpu=reader.card(tensor) is not None,
        has_a_graph=reader.requires_grad(tensor),
    )
    storage = reader.dense_storage(tensor)
    return operand._replace(is_expanded=storage is not None and storage.nbytes() < operand.bytes)


def _combination(evidence: Evidence, first: _Operand, second: _Operand) -> Iterator[Finding]:
    """Check whether the request was for a result that is far larger than its two operands."""
    requested = evidence.requested
    if requested < 4 * max(first.bytes, second.bytes) or not first.shape or not second.shape:
        return
    in_parts = Proposal(requested // 2, messages.loop_over_parts(first.name))
    broadcast = _broadcast(first.shape, second.shape)
    if broadcast and _matches(evidence, broadcast, first):
        headline = messages.broadcast(first, second, broadcast, requested)
        proposals = [Proposal(requested, messages.MATCH_THE_SHAPES), in_parts]
        yield Finding(headline, proposals, spilling=Spilling.IS_NO_ANSWER)
    if evidence.step.model_call:
        return
    rows = first.shape[:-1] or first.shape
    columns = second.shape[-2:-1] or second.shape
    pairs = (*rows, *columns)
    if _matches(evidence, pairs, first):
        yield Finding(messages.all_pairs(first, second, pairs, requested), [in_parts])
    differences = (*pairs, first.shape[-1])
    if _matches(evidence, differences, first):
        headline = messages.all_pairs_broadcast(first, second, differences, requested)
        yield Finding(headline, [in_parts])


def _copy(evidence: Evidence, operand: _Operand) -> Iterator[Finding]:
    """Check whether the request was for a copy of a whole data set."""
    requested = evidence.requested
    place = evidence.stack.innermost_place
    if place and _joins_to_itself(place.statement, operand):
        headline = messages.joins_to_itself(operand)
        yield Finding(headline, [Proposal(requested, messages.JOIN_AFTER_THE_LOOP)])
    elif not _matches(evidence, operand.shape, operand) or _is_of_one_batch(evidence, operand):
        return
    elif operand.is_on_the_gpu:
        headline = messages.second_copy(operand, requested)
        yield Finding(headline, [Proposal(requested, messages.COPY_ONE_BATCH)])
    elif requested > evidence.capacity / 3:
        headline = messages.moved_at_once(operand, requested)
        yield Finding(headline, [Proposal(requested, messages.MOVE_ONE_BATCH)])


def _is_of_one_batch(evidence: Evidence, operand: _Operand) -> bool:
    """A whole data set has a name, has no graph, and is not made anew in the innermost loop."""
    if not evidence.step.models:
        return False
    if operand.name == messages.UNNAMED_TENSOR or operand.has_a_graph:
        return True
    return operand.name.strip("`") in names_assigned(*evidence.step.outer_loops[-1:])


def _joins_to_itself(statement: ast.stmt, operand: _Operand) -> bool:
    if not isinstance(statement, ast.Assign) or not words_in(statement.value) & _JOINS:
        return False
    return f"`{ast.unparse(statement.targets[0])}`" == operand.name


def _matches(evidence: Evidence, shape: Shape, operand: _Operand) -> bool:
    """Whether the request fits this shape, in the operand's data type or in float32."""
    for element_size in (operand.element_size, 4):
        if memory_map.reserved_for([math.prod(shape) * element_size]) == evidence.requested:
            return True
    return False


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    lengths = []
    for pair in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if pair[0] != pair[1] and 1 not in pair:
            return None
        lengths.append(max(pair))
    return tuple(reversed(lengths))
