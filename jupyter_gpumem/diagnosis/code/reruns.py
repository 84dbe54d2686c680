"""Find what must run again after an edit, and what the failed run has done that must be undone."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...interpreter.objects import MISSING, class_attribute, is_a, items_of
from ...interpreter.source import Function, Source, called_name, identifier, spans, words_in
from . import liveness
from .edits import Splice
from .flow import calls_in, unpacked
from .history import ANY_KEYWORD, History, Statement, assigned_by

_WHOLE_VALUE = ""  # This stands in place of a setting's key, where all of a variable has changed.
_QUICK_CALLS = (
    *("list", "dict", "set", "deque", "defaultdict", "Counter", "Queue"),
    *("SimpleNamespace", "OrderedDict", "to", "cuda", "zeros", "empty", "range"),
)


class CellRerun(NamedTuple):
    """The statements of one cell that are to run again."""

    cell: Source
    statements: list[ast.stmt]

    @property
    def left_out(self) -> list[ast.stmt]:
        others = []
        for statement in self.cell.tree.body:
            if statement not in self.statements:
                others.append(statement)
        return others


class Resets(NamedTuple):
    """How to undo what a failed loop has added to variables, which a rerun would add again."""

    statements: dict[str, str]  # Each variable has the code that resets it.
    impossible: list[str]  # These variables cannot be reset.


def after_edits(
    history: History, splices: Sequence[Splice], has_trained: bool
) -> list[CellRerun] | None:
    """List the cells to run, ending with the failed one.

    Return None if no rerun would give the user what they had.
    """
    providers = history.providers(history.used_by_rerun, with_training=True)
    outdated = _outdated(history, providers, splices)
    for statement in outdated:
        if _inputs_have_changed(history, outdated, statement):
            return None
    is_untrained = not has_trained and not any(statement.trains for statement in providers)
    required = [*outdated, *history.to_rerun]
    cells = [statement.cell for statement in outdated] + [history.failed_cell]
    reruns = []
    for cell in dict.fromkeys(cells):
        needed = []
        for statement in required:
            if statement.cell is cell:
                needed.append(statement.node)
        harmful = []
        for statement in history.statements:
            is_optional = statement.cell is cell and statement not in required
            if is_optional and not _is_safe_to_repeat(history, statement, is_untrained):
                harmful.append(statement.node)
        if _share_a_line(needed, harmful):
            return None
        reruns.append(CellRerun(cell, needed if harmful else cell.tree.body))
    return reruns


def _outdated(
    history: History, providers: list[Statement], splices: Sequence[Splice]
) -> list[Statement]:
    """Return the edited statements, and the providers that have used what those make."""
    changed: dict[str, str] = {}  # Each variable has the key of the setting that changed in it.
    outdated = []
    for statement in history.statements:
        splice = _first_splice_in(statement, splices)
        if splice:
            variables = statement.assigns or statement.changes
            changed |= dict.fromkeys(variables, _setting_at(splice))
            outdated.append(statement)
        elif statement in providers:
            change = _inherited_change(statement, changed)
            if change is not None:
                changed |= dict.fromkeys(statement.assigns, change)
                outdated.append(statement)

    # An edited hook must start with the empty container that the failed cell made for it.
    filled_by_hooks: set[str] = set()
    for statement in outdated:
        if statement in history.not_to_repeat:
            filled_by_hooks |= _appended_to_by_its_functions(statement)
    for statement in history.not_to_repeat:
        if statement.assigns & filled_by_hooks and statement not in outdated:
            outdated.append(statement)
    return sorted(outdated, key=history.statements.index)


def _first_splice_in(statement: Statement, splices: Sequence[Splice]) -> Splice | None:
    for splice in splices:
        if splice.source is statement.cell and spans(statement.node, splice.line):
            return splice
    return None


def _setting_at(splice: Splice) -> str:
    """Return the edited key of a dict or a class. Only code that mentions it needs to run again."""
    for node in splice.source.nodes_by_line.get(splice.line, ()):
        if node.lineno != splice.line or node.col_offset != splice.start:
            continue
        parent = splice.source.parents[node]
        if isinstance(parent, ast.Dict) and node in parent.values:
            key = parent.keys[parent.values.index(node)]
            return str(key.value) if isinstance(key, ast.Constant) else _WHOLE_VALUE
        if isinstance(splice.source.parents.get(parent), ast.ClassDef):
            target = next(ast.iter_child_nodes(parent))
            return identifier(target)
    return _WHOLE_VALUE


def _inherited_change(statement: Statement, changed: dict[str, str]) -> str | None:
    """Say what differs in the statement's results if it runs again, or None if nothing does."""
    if statement.is_a_definition:  # A function sees the new value when it is called.
        return None
    for name in sorted(statement.called_names & changed.keys()):
        if changed[name] != _WHOLE_VALUE:  # This makes an instance of a class of settings.
            return changed[name]
    if statement.trains:  # Only a new model is trained again.
        has_a_new_model = any(map(statement.user_code.has_a_model, statement.reads & set(changed)))
        return _WHOLE_VALUE if has_a_new_model else None
    for name in (statement.reads | statement.assigns) & changed.keys():
        key = changed[name]
        if key == _WHOLE_VALUE or key in statement.words or ANY_KEYWORD in statement.words:
            return _WHOLE_VALUE
    return None


def _appended_to_by_its_functions(statement: Statement) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(statement.node):
        if not isinstance(node, ast.Lambda | Function):
            continue
        for call in calls_in(node):
            if called_name(call) in ("append", "extend"):
                names |= words_in(call.func)
    return names


def _inputs_have_changed(history: History, outdated: list[Statement], statement: Statement) -> bool:
    """Whether a variable that the statement reads has been given another value since it ran."""
    if statement.is_a_definition:
        return False
    reassigned = set(statement.adds_to)
    for later in history.after(statement):
        if not later.is_a_definition:
            reassigned |= later.assigns & later.adds_to
            reassigned |= later.assigns - later.reads
    remade = assigned_by(outdated[: outdated.index(statement)])
    inputs = liveness.of_statements([statement.node], 0).mentioned - remade
    return not inputs.isdisjoint(reassigned)


def _is_safe_to_repeat(history: History, statement: Statement, is_untrained: bool) -> bool:
    """Whether running a statement again, along with its cell, changes nothing that matters."""
    if statement in history.not_to_repeat:
        return False
    in_later_cells = []
    for later in history.after(statement):
        if later.cell != statement.cell:
            in_later_cells.append(later)
    for later in in_later_cells:
        if statement.assigns & (later.assigns | later.changes):
            return isinstance(statement.node, ast.Import | ast.ImportFrom)
    if statement.is_a_definition or _assigns_a_constant(statement.node):
        return True
    if not is_untrained or statement.trains or statement.adds_to:
        return False
    made_by_its_cell = assigned_by(
        other for other in history.statements if other.cell is statement.cell
    )
    if statement.acts_on - made_by_its_cell:
        return False
    stateful = statement.assigns & history.stateful
    return all(not stateful & later.reads for later in in_later_cells)


def _assigns_a_constant(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return False
    not_constant = (ast.Call, ast.List, ast.Dict, ast.Set, ast.Name)
    return all(not isinstance(node, not_constant) for node in ast.walk(statement.value))


def _share_a_line(statements: Iterable[ast.stmt], others: Sequence[ast.stmt]) -> bool:
    for statement in statements:
        for other in others:
            if spans(statement, other.lineno) or spans(other, statement.lineno):
                return True
    return False


def resets(history: History, namespace: dict[str, Any], start_lengths: dict[str, int]) -> Resets:
    """A training loop gets no resets, because it goes on from the weights that it has reached."""
    result = Resets({}, [])
    failed = history.failed_statement
    if failed is None or failed.trains:
        return result
    iterators = {name for name in _names_looped_over(failed) if _is_iterator(namespace.get(name))}
    for name in sorted((failed.adds_to | iterators) & history.used_by_rerun):
        value = namespace.get(name, MISSING)
        if value is MISSING or (type(value) in (list, dict, set) and not value):
            continue
        assignment = _original_assignment(history, name, namespace)
        was_changed_first = any(name in statement.changes for statement in history.not_to_repeat)
        if assignment:
            result.statements[name] = assignment
        elif name in start_lengths and not was_changed_first:
            result.statements[name] = f"del {name}[{start_lengths[name] or ''}:]"
        else:
            result.impossible.append(name)
    return result


def training_logs(
    history: History, namespace: dict[str, Any], start_lengths: dict[str, int]
) -> list[str]:
    """Name the lists that a failed training loop has added to. They stay, as its weights do."""
    failed = history.failed_statement
    if failed is None or not failed.trains:
        return []
    logs = []
    for name in sorted(failed.adds_to & history.used_by_rerun & start_lengths.keys()):
        if len(items_of(namespace.get(name))) > start_lengths[name]:
            logs.append(name)
    return logs


def _names_looped_over(statement: Statement) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(statement.node):
        if isinstance(node, ast.For | ast.comprehension):
            names |= words_in(node.iter)
        elif isinstance(node, ast.Call) and called_name(node) == "next":
            names.update(map(identifier, node.args))
    return names


def _is_iterator(value: object) -> bool:
    return class_attribute(type(value), "__next__") is not MISSING


def _original_assignment(history: History, name: str, namespace: dict[str, Any]) -> str | None:
    """Return the code that made a variable, if that is quick and nothing has changed it since."""
    writer = None
    for statement in history.statements:
        if name in statement.assigns or name in statement.changes:
            writer = statement
    if writer is None or not isinstance(writer.node, ast.Assign) or name in writer.adds_to:
        return None
    for target, value in _assigned_pairs(writer.node):
        if not isinstance(target, ast.Name) or target.id != name:
            continue
        if _is_iterator(namespace[name]) or _is_quick(value, namespace):
            return f"{name} = {ast.unparse(value)}"
    return None


def _assigned_pairs(assignment: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    """Pair each target of `a, b = x, y` with its value."""
    target = assignment.targets[0]
    if isinstance(target, ast.Name):
        return [(target, assignment.value)]
    targets = unpacked(target)
    values = unpacked(assignment.value)
    if len(targets) != len(values):
        return []
    return list(zip(targets, values, strict=True))


def _is_quick(value: ast.expr, namespace: dict[str, Any]) -> bool:
    for name in map(called_name, calls_in(value)):
        if name not in _QUICK_CALLS and not is_a(namespace.get(name), type):
            return False
    return True
