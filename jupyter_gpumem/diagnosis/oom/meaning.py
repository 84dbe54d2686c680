"""What the size that was asked for is the size of, from the shapes in the failed frames."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import combinations, islice, zip_longest
from typing import Any, NamedTuple

from ...interpreter.objects import class_name, is_a, own_attributes, sequence_items
from ...pytorch import memory_map, models, tensors
from .stack import Stack

Shape = tuple[int, ...]

_MOST_TENSORS = 24
_DTYPES = {4: "float32", 2: "half-precision"}


class Meaning(NamedTuple):
    """A tensor that would have just that size."""

    what: str
    shape: Shape
    is_logits: bool = False

    def __str__(self) -> str:
        return f"{self.what} {list(self.shape)}"


def of(request: int, stack: Stack, in_use: list[Any]) -> Meaning | None:
    """None unless the size is large enough to tell, and matches to the allocator's rounding."""
    if not memory_map.has_own_segment(request):
        return None
    named = list(islice(_named_tensors(stack), _MOST_TENSORS))
    for found, element_size in _candidates(named, stack, in_use):
        if memory_map.reserved_for([math.prod(found.shape) * element_size]) == request:
            return found
    return None


def tensors_in(values: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    """With those in arguments' tuples and in a batch's dict."""
    for value in values:
        if is_a(value, tensors.reader().tensor_type):
            yield value
        elif depth:
            mapping = value if is_a(value, dict) else own_attributes(value).get("data")
            inside = dict.values(mapping) if is_a(mapping, dict) else sequence_items(value)
            yield from tensors_in(islice(inside, _MOST_TENSORS), depth - 1)


def _named_tensors(stack: Stack) -> Iterator[tuple[str, Any]]:
    """From the innermost frame. Only the user's own names mean anything to them."""
    seen = set()
    line = stack.place.text if stack.place else ""
    words = {found[0]: found.start() for found in re.finditer(r"\w+", line)}
    scopes = [(call.place is not None, call.locals) for call in reversed(stack.calls)]
    read = sorted(
        stack.at_the_failure.read, key=lambda name: (name not in words, words.get(name, 0))
    )
    scopes.append((True, {name: stack.namespace.get(name) for name in read}))
    for is_users, variables in scopes:
        for name, value in variables.items():
            for tensor in tensors_in([value], depth=1):
                if id(tensor) not in seen and not is_a(tensor, tensors.reader().parameter_type):
                    seen.add(id(tensor))
                    yield name if is_users and tensor is value else "", tensor


def _candidates(
    named: list[tuple[str, Any]], stack: Stack, in_use: list[Any]
) -> Iterator[tuple[Meaning, int]]:
    """The likeliest first, each with its bytes for one element."""
    reader = tensors.reader()
    shapes = [(name, reader.shape(each), reader.element_size(each)) for name, each in named]
    cards = _replicas(stack)
    shares = [(math.ceil(shape[0] / cards), *shape[1:]) for _, shape, _ in shapes if shape]
    yield from _logits(shares, in_use)
    running = stack.owners(reader.module_type)[-1:] if stack.has("_call_impl") else []
    for layer in running:
        yield from _output(layer, _name_of(layer, in_use), shapes[:1])
    for name, shape, element_size in shapes:
        if len(shape) == 4 and any("att" in call.name.lower() for call in stack.calls[-3:]):
            for size in (element_size, 4):
                yield Meaning("the attention scores", (*shape[:3], shape[2])), size
        if name:
            yield Meaning(f"`{name}`", shape), element_size
    for (a, first, element_size), (b, second, _) in combinations(shapes[:6], 2):
        if a and b and len(first) == len(second) == 2 and first[1] == second[1]:
            pairs = f"each pair of rows of `{a}` and `{b}`"
            yield Meaning(f"one number for {pairs}", (first[0], second[0])), element_size
            yield Meaning(f"one row for {pairs}", (first[0], *second)), element_size
        if a and b and (both := _broadcast(first, second)):
            yield Meaning(f"`{a}` broadcast against `{b}`", both), element_size


def _replicas(stack: Stack) -> int:
    """DataParallel raises a replica's error anew, from frames that have the whole batch."""
    for call in stack.calls:
        if call.name == "parallel_apply" and "modules" in call.locals:
            return len(sequence_items(call.locals["modules"])) or 1
    return 1


def _logits(shapes: list[Shape], in_use: list[Any]) -> Iterator[tuple[Meaning, int]]:
    """A language model's last layer gives a number for each token and each word that it knows."""
    widths = [_width(layer) for model in in_use[:1] for _, layer in models.layers(model)]
    vocabulary = max(widths, default=0)
    if vocabulary < models.SMALLEST_VOCABULARY or [n for n in widths if n][-1] != vocabulary:
        return
    leading = [shape[:2] for shape in shapes if len(shape) in (2, 3) and shape[1] != vocabulary]
    for element_size, dtype in _DTYPES.items():
        for shape in leading:
            yield Meaning(f"the {dtype} logits", (*shape, vocabulary), True), element_size


def _output(
    layer: Any, name: str, inputs: list[tuple[str, Shape, int]]
) -> Iterator[tuple[Meaning, int]]:
    what = f"the output of {name}"
    for _, shape, element_size in inputs:
        channels = own_attributes(layer).get("out_channels")
        if width := _width(layer):
            shape = (*shape[:-1], width)
        elif type(channels) is int and len(shape) > 2:
            shape = (shape[0], channels, *shape[2:])
        for size in (element_size, 2):  # autocast may halve it
            yield Meaning(what, shape), size


def _width(layer: Any) -> int:
    width = own_attributes(layer).get("out_features")
    return width if type(width) is int else 0


def _name_of(layer: Any, in_use: list[Any]) -> str:
    name = next((n for n, each in models.layers(in_use[0]) if each is layer), "")
    kind = class_name(type(layer))
    return f"layer `{name}` ({kind})" if name else f"the {kind}"


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(max(pair) for pair in reversed(pairs))
