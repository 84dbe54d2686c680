"""Statements that add to a value each time they run, and how to make each keep less."""

import ast
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ...interpreter.objects import is_a, items_of
from ...pytorch import tensors
from . import edits
from .source import Place, Source, called_name, is_method_call, last_name

_ADDING = ("append", "appendleft", "extend", "add", "update")
_OFF_THE_CARD = ("item", "numpy", "tolist")
_JOINS = ("cat", "concat", "concatenate", "vstack", "hstack")


class Store(NamedTuple):
    """`target.append(value)`, `target[key] = value`, `target += value` and the like."""

    place: Place
    kind: Literal["item", "items", "sum", "join", "carry"]
    target: ast.expr
    value: ast.expr

    @property
    def name(self) -> str:
        return last_name(self.target)

    @property
    def is_of_a_variable(self) -> bool:
        """Rather than of an attribute."""
        target = self.target
        while isinstance(target, ast.Subscript):
            target = target.value
        return isinstance(target, ast.Name)

    @property
    def is_in_a_lambda(self) -> bool:
        return any(isinstance(n, ast.Lambda) for n in self.place.nodes)

    @property
    def code(self) -> str:
        """`history['loss']`, but `table` for `table[key]`."""
        is_by_key = isinstance(self.target, ast.Subscript) and not self.has_a_fixed_key
        return ast.unparse(getattr(self.target, "value", self.target) if is_by_key else self.target)

    @property
    def has_a_fixed_key(self) -> bool:
        target = self.target
        return isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant)


def stores_in(source: Source) -> Iterator[Store]:
    """Those that can run many times: in a loop, or in a function."""
    for node in ast.walk(source.tree):
        if not isinstance(node, ast.Call | ast.Assign | ast.AugAssign):
            continue
        place = Place(source, node.lineno)
        store = _as_store(node, place)
        if store and is_method_call(store.value, *_OFF_THE_CARD):
            continue
        if store and store.name and (place.loops or place.function or store.is_in_a_lambda):
            yield store


def _as_store(node: ast.Call | ast.Assign | ast.AugAssign, place: Place) -> Store | None:
    if isinstance(node, ast.Call):
        if not (isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING and node.args):
            return None
        is_many = node.func.attr in ("extend", "update")
        target = node.func.value
        if is_method_call(target, "setdefault") and isinstance(target.func, ast.Attribute):
            target = ast.Subscript(target.func.value, target.args[0])
        return Store(place, "items" if is_many else "item", target, node.args[0])
    if isinstance(node, ast.AugAssign):
        return Store(place, "sum", node.target, node.value)
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Subscript):
        return Store(place, "item", target.value, value)
    if isinstance(value, ast.BinOp) and ast.unparse(value.left) == ast.unparse(target):
        return Store(place, "sum", target, value.right)
    for each in target.elts if isinstance(target, ast.Tuple) else [target]:
        if isinstance(value, ast.Call) and ast.unparse(each) in map(ast.unparse, _parts(value)):
            return Store(place, "join" if called_name(value) in _JOINS else "carry", each, value)
    return None


def _parts(call: ast.Call) -> list[ast.expr]:
    """Its arguments, and the items of those that are lists."""
    return [part for each in call.args for part in getattr(each, "elts", [each])]


def lighter(source: Source, node: ast.expr, sample: Any, graph_only: bool) -> str | None:
    """Code for the same value without its GPU memory, given one that the expression has given."""
    reader = tensors.reader()
    if is_a(sample, reader.tensor_type) and is_method_call(node, "cpu"):
        return edits.with_calls(source, node, ".detach()") if reader.requires_grad(sample) else None
    if is_a(sample, reader.tensor_type):
        return edits.with_calls(source, node, _calls(sample, graph_only))
    if is_a(sample, reader.module_type):
        return edits.with_calls(source, node, ".cpu()")
    if _is_plain(sample):
        return source.code_of(node)
    if isinstance(node, ast.Tuple | ast.List | ast.Dict):
        return _each_lighter(source, node, sample, graph_only)
    items = items_of(sample)
    if not items or not all(is_a(each, reader.tensor_type) for each in items):
        return None
    calls = max((_calls(each, graph_only) for each in items), key=len)
    if not is_a(sample, dict):
        inside = f"each{calls} for each in {edits.with_calls(source, node, '')}"
        # A generator that is the only argument has the call's own brackets.
        return f"({inside})" if isinstance(node, ast.GeneratorExp) else f"[{inside}]"
    return f"{{key: each{calls} for key, each in {edits.with_calls(source, node, '.items()')}}}"


def _each_lighter(
    source: Source, node: ast.Tuple | ast.List | ast.Dict, sample: Any, graph_only: bool
) -> str | None:
    nodes = node.values if isinstance(node, ast.Dict) else node.elts
    items = items_of(sample)
    has_a_star = any(isinstance(each, ast.Starred) for each in nodes)
    is_unpacked = has_a_star or None in getattr(node, "keys", ())
    if is_unpacked or len(items) != len(nodes):
        return None
    parts = []
    for position, (part, item) in enumerate(zip(nodes, items, strict=True)):
        code = lighter(source, part, item, graph_only)
        if code is None:
            return None
        key = node.keys[position] if isinstance(node, ast.Dict) else None
        parts.append(f"{source.code_of(key)}: {code}" if key else code)
    inside = ", ".join(parts)
    if isinstance(node, ast.Tuple):
        return f"({inside}{',' * (len(parts) == 1)})"
    return f"[{inside}]" if isinstance(node, ast.List) else f"{{{inside}}}"


def _calls(tensor: Any, graph_only: bool) -> str:
    detach = ".detach()" if tensors.reader().requires_grad(tensor) else ""
    return detach if graph_only else f"{detach}.cpu()"


def _is_plain(value: object) -> bool:
    return value is None or is_a(value, int, float, str)
