"""What must run again after an edit, without undoing anything else that the notebook has done."""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...interpreter.source import Function, Source, called_name, identifier, spans, words_in
from . import liveness
from .edits import Splice
from .history import History, Ran


class Part(NamedTuple):
    """The statements of one cell that are to run."""

    cell: Source
    statements: list[ast.stmt]

    @property
    def left_out(self) -> list[ast.stmt]:
        return [statement for statement in self.cell.tree.body if statement not in self.statements]


def after(history: History, splices: Iterable[Splice], has_trained: bool) -> list[Part] | None:
    """In order, ending with the failed cell. None if no rerun would give what the user had."""
    providers = history.providers(history.uses.mentioned, with_training=True)
    outdated = _outdated(history, providers, list(splices))
    if not all(_would_read_the_same(history, outdated, each) for each in outdated):
        return None
    is_fresh = not has_trained and not any(each.trains for each in providers)
    chosen = [*outdated, *history.rest]
    parts = []
    for cell in dict.fromkeys([*(each.cell for each in outdated), history.running]):
        others = [each for each in history.statements if each.cell is cell and each not in chosen]
        harmful = [each for each in others if not _can_repeat(history, each, is_fresh)]
        kept = [each.statement for each in chosen if each.cell is cell]
        if _share_a_line(kept, [each.statement for each in harmful]):
            return None
        parts.append(Part(cell, kept if harmful else cell.tree.body))
    return parts


def _outdated(history: History, providers: list[Ran], splices: list[Splice]) -> list[Ran]:
    """The edited statements, and the providers that have used what those make."""
    changed: dict[str, str] = {}  # Each variable has the key under which it changed, if any.
    found = []
    for each in history.statements:
        own = [s for s in splices if s.source is each.cell and spans(each.statement, s.line)]
        if own:
            changed |= dict.fromkeys(each.assigns or each.changes, _key_at(own[0]))
        elif each in providers and (classes := each.calls & {n for n in changed if changed[n]}):
            changed |= dict.fromkeys(each.assigns, changed[min(classes)])  # It is an instance.
        elif each in providers and _is_affected(each, changed):
            changed |= dict.fromkeys(each.assigns, "")
        else:
            continue
        found.append(each)
    # An edited hook starts with the empty container that the failed cell made for it.
    filled = set().union(*(_added_to_by(each) for each in found if each in history.done))
    found += [each for each in history.done if each.assigns & filled and each not in found]
    return sorted(found, key=history.statements.index)


def _added_to_by(each: Ran) -> set[str]:
    """By the functions that it defines."""
    functions = [n for n in ast.walk(each.statement) if isinstance(n, ast.Lambda | Function)]
    calls = [n for function in functions for n in ast.walk(function) if isinstance(n, ast.Call)]
    appends = [call.func for call in calls if called_name(call) in ("append", "extend")]
    return {name for receiver in appends for name in words_in(receiver)}


def _is_affected(each: Ran, changed: dict[str, str]) -> bool:
    """A function sees the new value when it is called. Only a new model is trained again."""
    if each.is_a_definition:
        return False
    if each.trains:
        return any(map(each.code.has_a_model, each.reads & changed.keys()))
    keys = [changed[name] for name in (each.reads | each.assigns) & changed.keys()]
    return any(not key or not {key, "**"}.isdisjoint(each.words) for key in keys)


def _would_read_the_same(history: History, outdated: list[Ran], each: Ran) -> bool:
    """Not if a variable that it reads has been given another value since."""
    if each.is_a_definition:
        return True
    made_again = set().union(*(earlier.assigns for earlier in outdated[: outdated.index(each)]))
    later = [other for other in history.after(each) if not other.is_a_definition]
    reassigned = each.adds_to.union(*(other.assigns & other.adds_to for other in later))
    reassigned = reassigned.union(*(other.assigns - other.reads for other in later))
    first_uses = liveness.of_statements([each.statement], 0, lambda mention: [mention])
    return (first_uses.mentioned - made_again).isdisjoint(reassigned)


def _can_repeat(history: History, each: Ran, is_fresh: bool) -> bool:
    """Whether running it again along with its cell changes nothing that matters."""
    if each in history.done:
        return False
    later = [other for other in history.after(each) if other.cell is not each.cell]
    if any(each.assigns & (other.assigns | other.changes) for other in later):
        return isinstance(each.statement, ast.Import | ast.ImportFrom)
    if each.is_a_definition or _is_a_constant(each.statement):
        return True
    stateful = each.assigns & history.stateful
    is_built_on = any(stateful & other.reads for other in later)
    own = set().union(*(other.assigns for other in history.statements if other.cell is each.cell))
    has_effects = each.trains or each.adds_to or each.acts_on - own
    return is_fresh and not has_effects and not is_built_on


def _is_a_constant(statement: ast.stmt) -> bool:
    made = (ast.Call, ast.List, ast.Dict, ast.Set, ast.Name)
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    return value is not None and not any(isinstance(node, made) for node in ast.walk(value))


def _share_a_line(some: Sequence[ast.stmt], others: Sequence[ast.stmt]) -> bool:
    return any(spans(a, b.lineno) or spans(b, a.lineno) for a in some for b in others)


def _key_at(splice: Splice) -> str:
    """A setting in a dict or a class matters only to the code that mentions that setting."""
    for node in splice.source.nodes_by_line.get(splice.line, ()):
        if (node.lineno, node.col_offset) != (splice.line, splice.start):
            continue
        parent = splice.source.parents[node]
        if isinstance(parent, ast.Dict) and node in parent.values:
            key = parent.keys[parent.values.index(node)]
            return str(key.value) if isinstance(key, ast.Constant) else ""
        if isinstance(splice.source.parents.get(parent), ast.ClassDef):
            return identifier(next(ast.iter_child_nodes(parent)))
    return ""
