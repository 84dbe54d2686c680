"""Estimate how many iterations a loop has. The answer is infinite where that cannot be known."""

import ast
import math
from collections.abc import Callable
from typing import Any

from ...interpreter.objects import descends_from, is_a, own_attributes
from ...interpreter.source import Loop, Source, called_name
from ...pytorch import runtime
from .flow import Site

_KEEPS_THE_LENGTH = ("enumerate", "zip", "tqdm", "iter", "items", "values", "reversed", "list")
_MAKES_A_TENSOR = ("zeros", "ones", "empty", "rand", "randn")


class LoopLengths:
    """Evaluates the simple expressions in one cell or file, without running them."""

    def __init__(self, source: Source, value_of: Callable[[Site], Any]) -> None:
        self._source = source
        self._value_of = value_of

    def of_loop(self, loop: Loop) -> float:
        if isinstance(loop, ast.For):
            return self.of_iterable(loop.iter)
        return math.inf

    def of_iterable(self, node: ast.expr) -> float:
        if isinstance(node, ast.List | ast.Tuple):
            return len(node.elts)
        if isinstance(node, ast.Call):
            return self._of_call(node)
        return length(self._value(node))

    def _of_call(self, call: ast.Call) -> float:
        name = called_name(call)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        numbers = [self._number(argument) for argument in call.args]
        if name in ("range", "trange") and numbers:
            return _length_of_range(*numbers[:3])
        if name == "split" and receiver:
            folds = self._cross_validation_folds(receiver)
            if folds:
                return folds
            if numbers:
                return _as_a_count(self.of_iterable(receiver) / numbers[0])
        if name in _MAKES_A_TENSOR and numbers:
            return _as_a_count(numbers[0])
        if name in _KEEPS_THE_LENGTH and call.args:
            return self.of_iterable(call.args[0])
        if name in _KEEPS_THE_LENGTH and receiver:
            return self.of_iterable(receiver)
        return math.inf

    def _cross_validation_folds(self, splitter: ast.expr) -> float | None:
        if isinstance(splitter, ast.Call) and called_name(splitter).endswith("KFold"):
            if splitter.args:
                return _as_a_count(self._number(splitter.args[0]))
            for keyword in splitter.keywords:
                if keyword.arg == "n_splits":
                    return _as_a_count(self._number(keyword.value))
            return math.inf
        folds = own_attributes(self._value(splitter)).get("n_splits")
        return folds if type(folds) is int else None

    def _number(self, node: ast.expr) -> float:
        """Evaluate an integer expression. The result is not finite if it is unknown."""
        if isinstance(node, ast.BinOp):
            return _calculate(self._number(node.left), node.op, self._number(node.right))
        if isinstance(node, ast.Call) and called_name(node) == "len" and node.args:
            return self.of_iterable(node.args[0])
        if isinstance(node, ast.Subscript) and ast.unparse(node).endswith(".shape[0]"):
            return self.of_iterable(getattr(node.value, "value", node))
        value = node.value if isinstance(node, ast.Constant) else self._value(node)
        return value if type(value) is int else math.nan

    def _value(self, node: ast.expr) -> Any:
        return self._value_of(Site(self._source, node))


def length(value: Any) -> float:
    """A data loader asks its data set for its length, so this can run a `__len__` of the user's."""
    if descends_from(value, "tqdm", "tqdm"):
        return own_attributes(value).get("total") or math.inf
    has_a_length = (
        descends_from(value, "torch", "Tensor")
        or descends_from(value, "numpy", "ndarray")
        or is_a_loader(value)
        or is_a(value, list, tuple, dict, range)
    )
    if not has_a_length:
        return math.inf
    try:
        return len(value)
    except TypeError:
        return math.inf


def is_a_loader(value: Any) -> bool:
    return is_a(value, runtime.loaded().utils.data.DataLoader)


def _length_of_range(start: float, stop: float | None = None, step: float = 1) -> float:
    if stop is None:
        return _as_a_count(start)
    return _as_a_count((stop - start) / step)


def _calculate(left: float, operator: ast.operator, right: float) -> float:
    if isinstance(operator, ast.Add):
        return left + right
    if isinstance(operator, ast.Sub):
        return left - right
    if isinstance(operator, ast.Mult):
        return left * right
    if isinstance(operator, ast.FloorDiv) and right != 0:
        return left / right
    return math.nan


def _as_a_count(number: float) -> float:
    if math.isfinite(number) and number > 0:
        return math.ceil(number)
    return math.inf
