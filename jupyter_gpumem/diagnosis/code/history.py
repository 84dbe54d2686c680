"""The statements that have run to their end, and what each has read and changed."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from ...interpreter.source import Function, Place, Source, called_name, words_in
from . import liveness
from .liveness import Access
from .notebook import Notebook
from .user_code import UserCode

_TRAINS = frozenset(("backward", "fit", "fit_one_cycle", "fine_tune", "train_step"))
# A second call of these methods adds to what the first one did.
_ADDS = (
    *("append", "appendleft", "extend", "insert", "add", "put", "push", "update"),
    *("pop", "popleft", "popitem", "remove", "write", "writerow", "writerows", "writelines"),
)
# A second call of these leaves things as the first one did.
_SETTLES = (
    *("to", "cuda", "cpu", "half", "float", "detach", "eval", "train", "zero_grad"),
    *("requires_grad_", "parameters", "named_parameters", "modules", "split", "items", "values"),
)


@dataclass(eq=False)
class Ran:
    """One statement at the top level of a cell."""

    cell: Source
    statement: ast.stmt
    code: UserCode

    @cached_property
    def assigns(self) -> set[str]:
        if isinstance(self.statement, Function | ast.ClassDef):
            return {self.statement.name}
        if isinstance(self.statement, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.partition(".")[0] for alias in self.statement.names}
        return set(liveness.names_assigned(self.statement))

    @cached_property
    def reads(self) -> set[str]:
        """With all that its functions read."""
        names = {name for name, _ in liveness.mentions(self.statement)}
        if isinstance(self.statement, Function):
            names -= liveness.locals_of(self.statement)
        found = {found for name in names for found, _ in self.code.expand((name, Access.READ))}
        return self.code.without_modules(found)

    @cached_property
    def words(self) -> set[str]:
        """With those of the functions that it may call."""
        if self.is_a_definition:
            return set()
        words = words_in(self.statement)
        if any(isinstance(node, ast.keyword) and not node.arg for node in self._nodes):
            words.add("**")
        waiting = self.code.behind(self.reads)
        called = [code for code in self.code.behind(self.calls) if code.co_name == "__init__"]
        while called := called + [code for code in waiting if code.co_name in words]:
            waiting = [code for code in waiting if code not in called]
            for code in called:
                words.update(code.co_names, (c for c in code.co_consts if type(c) is str))
            called = []
        return words

    @property
    def calls(self) -> set[str]:
        return {called_name(node) for node in self._nodes if isinstance(node, ast.Call)}

    @property
    def is_a_definition(self) -> bool:
        return isinstance(self.statement, Function | ast.ClassDef | ast.Import | ast.ImportFrom)

    @cached_property
    def trains(self) -> bool:
        """`model.train()` only sets a mode, and `trainer.train()` trains."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        receivers = [_root_of(call.func) for call in calls if called_name(call) == "train"]
        return bool(_TRAINS & self.words) or not all(map(self.code.is_a_model, receivers))

    @cached_property
    def adds_to(self) -> set[str]:
        """The variables whose new value builds on the old one, so that a second run differs."""
        targets: list[ast.expr] = [
            node.target for node in self._nodes if isinstance(node, ast.AugAssign)
        ]
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        targets += [call.func for call in calls if called_name(call) in _ADDS]
        names = {_root_of(target) for target in targets}
        for node in self._nodes:
            if isinstance(node, ast.Assign) and not _only_moves(node.value):
                names |= set(liveness.names_assigned(node)) & liveness.names_read(node.value)
        first_uses = liveness.of_statements([self.statement], 0, self.code.expand)
        for code in self.code.behind(self.reads):
            if code.co_name in self.words and not set(code.co_names).isdisjoint(_ADDS):
                names |= {n for n, access in self.code.mentioned_by([code]) if access is Access.ADD}
        return self.code.without_modules(names & first_uses.mentioned)

    @cached_property
    def acts_on(self) -> set[str]:
        """The variables that it calls, or hands to the user's function, for the effect alone."""
        names: set[str] = set()
        for node in self._nodes:
            call = node.value if isinstance(node, ast.Expr) else None
            if not isinstance(call, ast.Call) or called_name(call) in _SETTLES:
                continue
            if isinstance(call.func, ast.Attribute):
                names.add(_root_of(call.func))
            elif self.code.behind([called_name(call)]):
                names.update(_root_of(argument) for argument in call.args)
        return self.code.without_modules(names & self.reads)

    @cached_property
    def changes(self) -> set[str]:
        """The variables that it may change in place, as `model.fc = …` or `model.eval()` does."""
        return self.code.without_modules(map(_root_of, self._changed_parts())) - {""}

    @property
    def _nodes(self) -> list[ast.AST]:
        """Those that run with it, which a lambda's body does not."""
        nodes = [] if self.is_a_definition else list(ast.walk(self.statement))
        later = {part for node in nodes if isinstance(node, ast.Lambda) for part in ast.walk(node)}
        return [node for node in nodes if node not in later]

    def _changed_parts(self) -> Iterator[ast.expr]:
        for node in self._nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                yield node
            call = node.value if isinstance(node, ast.Expr) else getattr(node, "iter", None)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                yield call.func


class History:
    """`stateful` has the variables with models, optimizers or GPU memory.

    The failed cell may have finished statements that must not run twice, such as its training. It
    then counts as history up to the last of those, and only the `rest` is to run again.
    """

    def __init__(
        self, notebook: Notebook, code: UserCode, failed: Place | None, stateful: Collection[str]
    ) -> None:
        self.running, self.stateful = notebook.running, set(stateful)
        self._notebook, self._code = notebook, code
        line = failed.line if failed and failed.source is self.running else 0
        own = [Ran(self.running, statement, code) for statement in self.running.tree.body]
        self.failing = [each for each in own if each.statement.lineno <= line][-1:]
        finished = [each for each in own if (each.statement.end_lineno or 0) < line]
        self.done = finished[: self._count_unrepeatable(finished)]
        self.rest = own[len(self.done) :]
        self.uses = liveness.of_statements([r.statement for r in self.rest], line, code.expand)

    @cached_property
    def statements(self) -> list[Ran]:
        """Oldest first. Of a cell that has run several times, only the last run counts."""
        cells = {cell.text: cell for cell in reversed(list(self._notebook.earlier_cells()))}
        in_order = sorted(cells.values(), key=lambda cell: cell.count or 0)
        earlier = [Ran(cell, node, self._code) for cell in in_order for node in cell.tree.body]
        return earlier + self.done

    def providers(self, needed: set[str], with_training: bool) -> list[Ran]:
        """The statements that have made or changed these variables, and what they are made of."""
        needed, found = self._code.without_modules(needed), []
        for each in reversed(self.statements):
            writes = each.assigns | each.changes
            if each.trains and not each.assigns & self.stateful & needed and not with_training:
                continue
            if each.trains:
                writes |= each.reads & self.stateful
            if writes & needed:
                found.append(each)
                if not hasattr(each.statement, "orelse"):  # A branch or a loop may assign nothing.
                    needed -= each.assigns
                needed |= each.reads
        return found[::-1]

    def after(self, statement: Ran) -> list[Ran]:
        return self.statements[self.statements.index(statement) + 1 :]

    def _count_unrepeatable(self, finished: list[Ran]) -> int:
        count = 0
        assigned: set[str] = set()
        for number, each in enumerate(finished, start=1):
            trained = each.reads & self.stateful if each.trains else set()
            models = {name for name in trained if self._code.has_a_model(name)}
            assigned_later = set().union(*(later.assigns for later in finished[number:]))
            is_outdated = (
                not each.is_a_definition and (each.reads & assigned_later) - assigned - each.assigns
            )
            if is_outdated:  # It has read a value that a later statement has replaced.
                count = max(count, len(finished))
            elif (each.adds_to | each.acts_on | models) - assigned:
                count = max(count, number)
            assigned |= each.assigns - each.adds_to
        while 0 < count < len(finished) and _share_a_line(*finished[count - 1 : count + 1]):
            count += 1
        return count


def _share_a_line(first: Ran, second: Ran) -> bool:
    return first.statement.end_lineno == second.statement.lineno


def _only_moves(value: ast.expr) -> bool:
    """`model = model.to(device)` does the same however often it runs."""
    return isinstance(value, ast.Call) and called_name(value) in _SETTLES


def _root_of(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
