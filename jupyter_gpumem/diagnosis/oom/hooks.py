"""A hook stays on its model when the cell that registered it is changed and run again."""

import types
from typing import NamedTuple

from ...heap.holders import Search
from ...interpreter.objects import own_attributes
from ...pytorch import models, tensors
from ..code.source import Place
from .stack import Stack


class Hooks(NamedTuple):
    """Forward hooks of the running model."""

    removal: str | None  # a statement, if there is one that takes these and no others


def hooks_from(place: Place, stack: Stack, search: Search) -> Hooks | None:
    """Those that have this line in their code."""
    for model in stack.owners(tensors.reader().module_type)[:1]:
        registries = [
            own_attributes(each).get("_forward_hooks", {}) for _, each in models.layers(model)
        ]
        are_ours = [_has(hook, place, stack) for each in registries for hook in each.values()]
        if not any(are_ours):
            return None
        if not all(are_ours) or id(model) not in search.attribution.parent:
            return Hooks(None)
        code = search.attribution.paths_to(id(model))[-1].code
        return Hooks(code and f"{code}.apply(lambda layer: layer._forward_hooks.clear());")
    return None


def _has(hook: object, place: Place, stack: Stack) -> bool:
    function = hook.__func__ if type(hook) is types.MethodType else hook
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    is_in_source = stack.sources.of_file(code.co_filename) is place.source
    return is_in_source and any(line == place.line for _, _, line in code.co_lines())
