"""Whether a value goes on to be differentiated, as far as the names in the code tell."""

import ast
from typing import NamedTuple

from .liveness import names_assigned
from .source import Place, called_name, last_name


class Flow(NamedTuple):
    """Where a value goes, within one function or cell."""

    backward: ast.Call | None = None
    is_returned: bool = False


def backward_calls(node: ast.AST) -> list[ast.Call]:
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call)]
    return [each for each in calls if called_name(each) in ("backward", "manual_backward", "grad")]


def of_name(place: Place, name: str) -> Flow:
    """Of a variable or an attribute, anywhere in the function or cell of this place."""
    return _follow(place, {name})


def of_result(place: Place) -> Flow:
    """Of whatever the call on this line returns."""
    here = [each for each in _simple_statements(place) if each.lineno <= place.line]
    here = [each for each in here if place.line <= (each.end_lineno or 0)]
    calls = [call for each in here for call in backward_calls(each)]
    flow = _follow(place, {name for each in here for name in names_assigned(each)})
    is_returned = flow.is_returned or any(isinstance(each, ast.Return) for each in here)
    return Flow(next(iter(calls), flow.backward), is_returned)


def _follow(place: Place, names: set[str]) -> Flow:
    is_returned = False
    for statement in _simple_statements(place):
        value = getattr(statement, "value", None)
        if value is None or names.isdisjoint(_words(value)):
            continue
        if calls := backward_calls(value):
            return Flow(calls[0], is_returned)
        is_returned |= isinstance(statement, ast.Return)
        names = names.union(names_assigned(statement))
    return Flow(None, is_returned)


def _simple_statements(place: Place) -> list[ast.stmt]:
    nodes = [node for each in place.body for node in ast.walk(each)]
    found = [each for each in nodes if isinstance(each, ast.stmt) and not hasattr(each, "body")]
    return sorted(found, key=lambda each: (each.lineno, each.col_offset))


def _words(node: ast.expr) -> set[str]:
    return {
        last_name(each) for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)
    }
