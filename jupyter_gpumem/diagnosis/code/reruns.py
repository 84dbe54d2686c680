"""Which earlier cells the failed one rests on, and which of those an edit makes out of date."""

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from . import liveness
from .edits import Splice
from .liveness import Access
from .notebook import Notebook
from .source import Function, Source, identifier, spans, words_in
from .user_code import UserCode

_TRAINS = frozenset(("backward", "fit", "train", "fit_one_cycle", "fine_tune", "load_state_dict"))


class Provider(NamedTuple):
    """A statement of an earlier cell that has made or changed what the failed cell needs."""

    cell: Source
    statement: ast.stmt
    writes: set[str]
    reads: set[str]


class Reruns:
    """`stateful` has the variables with models, optimizers or GPU memory, which cannot be swapped
    for new ones unless all that was made from them is made again too."""

    def __init__(
        self, notebook: Notebook, code: UserCode, needed: set[str], stateful: Collection[str]
    ) -> None:
        self._notebook, self._code = notebook, code
        self._needed, self._stateful = needed, stateful

    @cached_property
    def providers(self) -> list[Provider]:
        return self._find_providers(_TRAINS)

    @cached_property
    def providers_of_data(self) -> list[Provider]:
        """Without those that only trained a model, whose batches are not this cell's."""
        return self._find_providers(frozenset())

    def _find_providers(self, training_words: frozenset[str]) -> list[Provider]:
        """In the order in which they ran."""
        needed, found, seen = self._code.without_modules(self._needed), [], set()
        for cell in self._notebook.earlier_cells():
            if cell.text in seen:
                continue
            seen.add(cell.text)
            for statement in reversed(cell.tree.body):
                assigned, reads = assigned_by(statement), self._read_by(statement)
                writes = set(assigned)
                if training_words or not hasattr(statement, "body"):
                    writes.update(_changed_in_place(statement))
                if not training_words.isdisjoint(self._words_behind(statement, reads)):
                    writes |= reads.intersection(self._stateful)
                if writes & needed:
                    found.append(Provider(cell, statement, writes & needed, reads))
                    if not hasattr(statement, "orelse"):  # A branch or a loop may assign nothing.
                        needed -= assigned
                    needed |= reads
        return found[::-1]

    def after(self, splices: Iterable[Splice]) -> list[Source]:
        """The cells to run, in order, which end with the one that failed."""
        running = self._notebook.running
        edited = [splice for splice in splices if splice.source is not running]
        cells = {splice.source for splice in edited if not splice.source.file}
        changed = {name: _key_at(splice) for splice in edited for name in _assigned_at(splice)}
        while more := self._outdated(cells, changed) - cells:
            cells |= more
        return [*sorted(cells, key=lambda cell: cell.count or 0), running]

    def _outdated(self, cells: set[Source], edited: dict[str, str]) -> set[Source]:
        """`edited` has each changed variable, with the key under which it changed, if any."""
        found, changed = set(), dict(edited)
        remade: set[str] = set()
        for cell in reversed(list(self._notebook.earlier_cells())):
            for provider in (each for each in self.providers if each.cell is cell):
                words = self._words_behind(provider.statement, provider.reads) | {""}
                keys = [changed[name] for name in provider.reads & changed.keys()]
                is_affected = any(key in words or "**" in words for key in keys)
                if is_affected and not isinstance(provider.statement, Function | ast.ClassDef):
                    changed |= dict.fromkeys(assigned_by(provider.statement), "")
                    if provider.writes - (provider.reads & set(self._stateful)) - remade:
                        found.add(cell)
                if provider.writes & remade:
                    found.add(cell)
            if cell in cells:
                assigned = set().union(*map(assigned_by, cell.tree.body))
                remade |= assigned - _imported(cell)
                changed |= dict.fromkeys(assigned.intersection(self._stateful), "")
        return found

    def _read_by(self, statement: ast.stmt) -> set[str]:
        names = liveness.names_read(statement)
        if isinstance(statement, Function):
            names -= liveness.locals_of(statement)
        found = {found for name in names for found, _ in self._code.expand((name, Access.READ))}
        return self._code.without_modules(found)

    def _words_behind(self, statement: ast.stmt, reads: set[str]) -> set[str]:
        if isinstance(statement, Function | ast.ClassDef):
            return set()
        words = words_in(statement)
        if any(isinstance(node, ast.keyword) and not node.arg for node in ast.walk(statement)):
            words.add("**")
        for code in self._code.behind(reads):
            words.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        return words


def assigned_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, Function | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return set(liveness.names_assigned(statement))


def _imported(cell: Source) -> set[str]:
    imports = [node for node in cell.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    return set().union(*map(assigned_by, imports))


def _changed_in_place(statement: ast.stmt) -> Iterator[str]:
    """As by `model.fc = …` or `model.eval()`."""
    for node in () if isinstance(statement, Function | ast.ClassDef) else ast.walk(statement):
        target: ast.AST | None = None
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = node.value.func if isinstance(node.value.func, ast.Attribute) else None
        elif isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
            target = node.iter.func  # It may go through a model's layers, and change them.
            target = target if isinstance(target, ast.Attribute) else None
        while isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
            target = target.func if isinstance(target, ast.Call) else target.value
        if isinstance(target, ast.Name):
            yield target.id


def _assigned_at(splice: Splice) -> set[str]:
    statements = [node for node in splice.source.tree.body if spans(node, splice.line)]
    return {name for node in statements for name in (*assigned_by(node), *_changed_in_place(node))}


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
