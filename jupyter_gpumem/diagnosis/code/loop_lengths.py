"""How many rounds a loop will have. It is infinite where that cannot be known."""

import ast
import math
from collections.abc import Callable
from typing import Any

from ...interpreter.objects import descends_from, is_a, own_attributes
from ...interpreter.source import Loop, Source, called_name
from ...pytorch import runtime
from .flow import Site

ValueOf = Callable[[Site], Any]

_PASS_THROUGH = ("enumerate", "zip", "tqdm", "iter", "items", "values", "reversed", "list")


def of_a_loop(value_of: ValueOf, source: Source, loop: Loop) -> float:
    return of(value_of, source, loop.iter) if isinstance(loop, ast.For) else math.inf


def of(value_of: ValueOf, source: Source, node: ast.expr) -> float:
    """`node` is what the loop goes through."""
    if isinstance(node, ast.List | ast.Tuple):
        return len(node.elts)
    if not isinstance(node, ast.Call):
        return length(value_of(Site(source, node)))
    name = called_name(node)
    receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    numbers = [_number(value_of, source, argument) for argument in node.args]
    if name in ("range", "trange") and numbers:
        start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        return _known((stop - start) / step)
    if name == "split" and receiver and (folds := _folds(value_of, source, receiver[0])):
        return folds
    if name == "split" and receiver and numbers:
        return _known(of(value_of, source, receiver[0]) / numbers[0])
    if name in ("zeros", "ones", "empty", "rand", "randn") and numbers:
        return _known(numbers[0])
    if name in _PASS_THROUGH and (node.args or receiver):
        return of(value_of, source, (node.args or receiver)[0])
    return math.inf


def _folds(value_of: ValueOf, source: Source, splitter: ast.expr) -> float | None:
    """Those of a cross-validation."""
    if isinstance(splitter, ast.Call) and called_name(splitter).endswith("KFold"):
        given = [*splitter.args, *(k.value for k in splitter.keywords if k.arg == "n_splits")]
        return _known(_number(value_of, source, given[0])) if given else math.inf
    folds = own_attributes(value_of(Site(source, splitter))).get("n_splits")
    return folds if type(folds) is int else None


def _known(count: float) -> float:
    return math.ceil(count) if math.isfinite(count) and count > 0 else math.inf


def _number(value_of: ValueOf, source: Source, node: ast.expr) -> float:
    if isinstance(node, ast.BinOp):
        left, right = (_number(value_of, source, side) for side in (node.left, node.right))
        results = {ast.Add: left + right, ast.Sub: left - right, ast.Mult: left * right}
        results[ast.FloorDiv] = left / (right or math.nan)
        return results.get(type(node.op), math.nan)
    if isinstance(node, ast.Call) and called_name(node) == "len" and node.args:
        return of(value_of, source, node.args[0])
    if isinstance(node, ast.Subscript) and ast.unparse(node).endswith(".shape[0]"):
        return of(value_of, source, getattr(node.value, "value", node))
    value = node.value if isinstance(node, ast.Constant) else value_of(Site(source, node))
    return value if type(value) is int else math.nan


def length(value: Any) -> float:
    """A data loader asks its data set, so this can run a `__len__` of the user's."""
    if descends_from(value, "tqdm", "tqdm"):
        return own_attributes(value).get("total") or math.inf
    is_an_array = descends_from(value, "torch", "Tensor") or descends_from(
        value, "numpy", "ndarray"
    )
    if is_an_array or is_a_loader(value) or is_a(value, list, tuple, dict, range):
        try:
            return len(value)
        except TypeError:
            pass
    return math.inf


def is_a_loader(value: Any) -> bool:
    return is_a(value, runtime.loaded().utils.data.DataLoader)
