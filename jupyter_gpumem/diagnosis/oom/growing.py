"""Find the objects that were being added to while the cell ran."""

import ast
from collections import deque
from dataclasses import dataclass
from typing import Any

from ...heap.holders import Search
from ...heap.removals import is_metric
from ...interpreter.objects import is_a, own_attributes
from ...pytorch import tensors
from ..code import stores
from ..code.gradient_flow import backward_calls
from ..code.liveness import locals_of, names_read
from ..code.source import Function
from ..code.stores import Store
from .stack import Stack

_RECENT_CELLS = 100
_MOST_PER_NAME = 50


@dataclass(frozen=True)
class Growing:
    """An object that is added to, by a statement of the user's or else by a library."""

    node: int
    store: Store | None = None
    label: str = ""
    change: str = ""


def find_growing(stack: Stack, search: Search) -> list[Growing]:
    """Each object once, with the likeliest statement: the failed code's, or the newest cell's."""
    snapshot, attributes = search.snapshot, _attributes_by_name(search)
    found: dict[int, Growing] = {}
    running = [place.source for _, place in reversed(stack.users)]
    for source in dict.fromkeys([*running, *stack.sources.recent_cells(_RECENT_CELLS)]):
        for store in stores.stores_in(source):
            values = _variable(store, stack)
            if not store.is_of_a_variable:
                values = [snapshot.object(n) for n in attributes.get(store.name, ())]
            for owner in values[:_MOST_PER_NAME] if _may_have_run(store, stack) else ():
                value = _subscripted(owner, store.target)
                if id(value) in snapshot.graph.parents and _can_pile_up(store, value, stack):
                    found.setdefault(id(value), Growing(id(value), store))
    for node in snapshot.graph.children:
        if is_metric(snapshot.object(node)):
            found[node] = Growing(node)
    return list(found.values())


def _attributes_by_name(search: Search) -> dict[str, list[int]]:
    """Those of any object that lead to GPU memory."""
    snapshot, graph = search.snapshot, search.snapshot.graph
    found: dict[str, list[int]] = {}
    for node in graph.children.keys() - snapshot.index.tensors - graph.autograd_nodes:
        for name, value in list(own_attributes(snapshot.object(node)).items()):
            if id(value) in graph.parents and type(name) is str:
                found.setdefault(name, []).append(id(value))
    return found


def _variable(store: Store, stack: Stack) -> list[Any]:
    """The local or global that the statement adds to, if it is to be had."""
    function = store.place.function
    for call, place in reversed(stack.users):
        if function and place.source is store.place.source and store.name in call.locals:
            around = [each for each in store.place.statements if isinstance(each, Function)]
            if place.function in around:
                return [call.locals[store.name]]
    if function and store.name in locals_of(function):
        return []
    scopes = [c.frame.f_globals for c, place in stack.users if place.source is store.place.source]
    return [(scopes or [stack.namespace])[0].get(store.name)]


def _may_have_run(store: Store, stack: Stack) -> bool:
    """In this cell. Any function may have been called, as a hook is."""
    for _, place in stack.users:
        if place.source is store.place.source and place.function is store.place.function:
            last = place.loops[0].end_lineno if place.loops else place.line
            return store.place.line <= (last or 0) or store.is_in_a_lambda
    return store.kind != "carry" and bool(store.place.function or store.is_in_a_lambda)


def _subscripted(value: Any, target: ast.expr) -> Any:
    """For `history['loss']`, that entry. With any other key, the whole stands for it."""
    if not isinstance(target, ast.Subscript) or not isinstance(target.slice, ast.Constant):
        return value
    return dict.get(value, target.slice.value) if is_a(value, dict) else value


def _can_pile_up(store: Store, value: Any, stack: Stack) -> bool:
    function = store.place.function
    if function and function.name == "forward" and isinstance(store.target, ast.Name):
        return False  # a model's own working
    if store.kind == "carry":  # a state that goes from one backward pass to the next
        return any(map(backward_calls, store.place.loops))
    if is_a(value, tensors.reader().tensor_type):
        return store.kind in ("sum", "join")
    if stack.cell and stack.has("_call_impl", "_engine_run_backward"):
        statements = stack.cell.statements
        is_filled_here = any(store.place.source is place.source for _, place in stack.users)
        is_input = statements and store.is_of_a_variable and store.name in names_read(statements[0])
        if is_input and not (is_filled_here and store.place.line >= statements[0].lineno):
            return False
    return store.kind != "join" and is_a(value, list, dict, set, deque)
