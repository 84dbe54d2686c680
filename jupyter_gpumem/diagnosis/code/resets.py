"""Undo what a failed loop has added to earlier cells' variables, which a rerun would add again."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...interpreter.objects import MISSING, class_attribute, is_a, items_of
from ...interpreter.source import called_name, identifier
from .flow import unpacked
from .history import History, Ran


class Resets(NamedTuple):
    """A statement for each variable that can be put back, and the names of the others."""

    statements: dict[str, str]
    spoiled: list[str]


def find(history: History, namespace: dict[str, Any], lengths: dict[str, int]) -> Resets:
    """`lengths` are those of the lists as the cell began. Training goes on from where it was."""
    found = Resets({}, [])
    for failing in (each for each in history.failing if not each.trains):
        iterators = {name for name in _looped_over(failing) if _is_an_iterator(namespace.get(name))}
        for name in sorted((failing.adds_to | iterators) & history.uses.mentioned):
            value = namespace.get(name, MISSING)
            if value is MISSING or (type(value) in (list, dict, set) and not value):
                continue
            if statement := _as_it_was_made(history, name, namespace):
                found.statements[name] = statement
            elif name in lengths and not any(name in each.changes for each in history.done):
                found.statements[name] = f"del {name}[{lengths[name] or ''}:]"
            else:
                found.spoiled.append(name)
    return found


def logs_of_training(
    history: History, namespace: dict[str, Any], lengths: dict[str, int]
) -> list[str]:
    """The lists that a failed training loop has added to. They stay, since its weights do."""
    names = {name for each in history.failing if each.trains for name in each.adds_to}
    names &= history.uses.mentioned & lengths.keys()
    return sorted(name for name in names if len(items_of(namespace.get(name))) > lengths[name])


def _looped_over(failing: Ran) -> Iterator[str]:
    for node in ast.walk(failing.statement):
        if isinstance(node, ast.For | ast.comprehension):
            yield from map(identifier, ast.walk(node.iter))
        elif isinstance(node, ast.Call) and called_name(node) == "next":
            yield from map(identifier, node.args)


def _is_an_iterator(value: object) -> bool:
    return class_attribute(type(value), "__next__") is not MISSING


def _as_it_was_made(history: History, name: str, namespace: dict[str, Any]) -> str | None:
    """The assignment that gave it its value, if that is quick and nothing has changed it since."""
    writers = [each for each in history.statements if name in each.assigns | each.changes]
    statement = writers[-1].statement if writers else None
    if not isinstance(statement, ast.Assign) or name in writers[-1].adds_to:
        return None
    targets, values = unpacked(statement.targets[0]), unpacked(statement.value)
    if isinstance(statement.targets[0], ast.Name):
        values = [statement.value]
    for target, value in zip(targets, values, strict=False) if len(targets) == len(values) else ():
        calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        is_quick = _is_an_iterator(namespace[name]) or all(_is_quick(c, namespace) for c in calls)
        if isinstance(target, ast.Name) and target.id == name and is_quick:
            return f"{name} = {ast.unparse(value)}"
    return None


def _is_quick(call: ast.Call, namespace: dict[str, Any]) -> bool:
    name = called_name(call)
    makes_an_empty = name in ("list", "dict", "set", "deque", "defaultdict", "Counter", "Queue")
    is_a_class = is_a(namespace.get(name), type) or name in ("SimpleNamespace", "OrderedDict")
    return makes_an_empty or is_a_class or name in ("to", "cuda", "zeros", "empty", "range")
