"""The statements that the notebook has run, and what each has read and changed."""

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from ...interpreter.source import Function, Source, SourceLine, called_name, words_in
from . import liveness
from .liveness import Access, Mention, UserCode
from .notebook import Notebook

_TRAINING_CALLS = frozenset(("backward", "fit", "fit_one_cycle", "fine_tune", "train_step"))
# A second call of these methods adds to what the first one did.
_CUMULATIVE_CALLS = (
    *("append", "appendleft", "extend", "insert", "add", "put", "push", "update"),
    *("pop", "popleft", "popitem", "remove", "write", "writerow", "writerows", "writelines"),
)
# A second call of these leaves things as the first one did.
_REPEATABLE_CALLS = (
    *("to", "cuda", "cpu", "half", "float", "detach", "eval", "train", "zero_grad"),
    *("requires_grad_", "parameters", "named_parameters", "modules", "split", "items", "values"),
)
ANY_KEYWORD = "**"  # A statement with `**options` may use a setting that it does not name.


@dataclass(eq=False)
class Statement:
    """One statement at the top level of a cell."""

    cell: Source
    node: ast.stmt
    user_code: UserCode

    @property
    def is_a_definition(self) -> bool:
        return isinstance(self.node, Function | ast.ClassDef | ast.Import | ast.ImportFrom)

    @cached_property
    def assigns(self) -> set[str]:
        if isinstance(self.node, Function | ast.ClassDef):
            return {self.node.name}
        if isinstance(self.node, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.partition(".")[0] for alias in self.node.names}
        return liveness.names_assigned(self.node)

    @cached_property
    def reads(self) -> set[str]:
        """The variables that the statement reads, directly or through the user's functions."""
        direct = {mention.name for mention in liveness.mentions(self.node)}
        if isinstance(self.node, Function):
            direct -= liveness.locals_of(self.node)
        names = set()
        for name in direct:
            for mention in self.user_code.expand(Mention(name, Access.READ)):
                names.add(mention.name)
        return self.user_code.without_modules(names)

    @cached_property
    def words(self) -> set[str]:
        """The names and strings in the statement, and in the user's functions that it may call."""
        if self.is_a_definition:
            return set()
        words = words_in(self.node)
        if any(isinstance(node, ast.keyword) and not node.arg for node in self._running_nodes):
            words.add(ANY_KEYWORD)
        methods = self.user_code.functions_of(self.called_names)
        called = []
        for code in methods:
            if code.co_name == "__init__":
                called.append(code)
        not_called = self.user_code.functions_of(self.reads)
        while True:
            called += [code for code in not_called if code.co_name in words]
            if not called:
                return words
            not_called = [code for code in not_called if code not in called]
            for code in called:
                words.update(code.co_names)
                words.update(constant for constant in code.co_consts if type(constant) is str)
            called = []

    @cached_property
    def called_names(self) -> set[str]:
        return set(map(called_name, self._calls))

    @cached_property
    def trains(self) -> bool:
        if _TRAINING_CALLS & self.words:
            return True
        for call in self._calls:
            # `trainer.train()` trains, but `model.train()` only sets a mode.
            if called_name(call) == "train" and not self.user_code.is_a_model(_root_of(call)):
                return True
        return False

    @cached_property
    def adds_to(self) -> set[str]:
        """The variables whose new value builds on the old one, so that a second run differs."""
        names = set()
        for node in self._running_nodes:
            if isinstance(node, ast.AugAssign):
                names.add(_root_of(node.target))
            elif isinstance(node, ast.Call) and called_name(node) in _CUMULATIVE_CALLS:
                names.add(_root_of(node))
            elif isinstance(node, ast.Assign) and not _is_a_repeatable_call(node.value):
                names |= liveness.names_assigned(node) & liveness.names_read(node.value)
        names |= self._added_to_by_functions()
        old_values = liveness.of_statements([self.node], 0, self.user_code.expand).mentioned
        return self.user_code.without_modules(names & old_values)

    @cached_property
    def acts_on(self) -> set[str]:
        """The variables on which it calls a method or the user's function, for the effect alone."""
        names: set[str] = set()
        for node in self._running_nodes:
            if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
                continue
            call = node.value
            if _is_a_repeatable_call(call):
                continue
            if isinstance(call.func, ast.Attribute):
                names.add(_root_of(call))
            elif self.user_code.functions_of([called_name(call)]):
                names.update(map(_root_of, call.args))
        return self.user_code.without_modules(names & self.reads)

    @cached_property
    def changes(self) -> set[str]:
        """The variables that it may change in place, as `model.fc = …` or `model.eval()` does."""
        names = set()
        for node in self._running_nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                names.add(_root_of(node))
            # `for weight in model.parameters()` may change the model too.
            call = node.value if isinstance(node, ast.Expr) else getattr(node, "iter", None)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                names.add(_root_of(call))
        return self.user_code.without_modules(names) - {""}

    @cached_property
    def _running_nodes(self) -> list[ast.AST]:
        """The nodes that run with the statement. A lambda's body does not."""
        if self.is_a_definition:
            return []
        nodes = list(ast.walk(self.node))
        in_lambdas: set[ast.AST] = set()
        for node in nodes:
            if isinstance(node, ast.Lambda):
                in_lambdas.update(ast.walk(node))
        return [node for node in nodes if node not in in_lambdas]

    @property
    def _calls(self) -> list[ast.Call]:
        calls = []
        for node in self._running_nodes:
            if isinstance(node, ast.Call):
                calls.append(node)
        return calls

    def _added_to_by_functions(self) -> set[str]:
        names = set()
        for code in self.user_code.functions_of(self.reads):
            if code.co_name not in self.words or set(code.co_names).isdisjoint(_CUMULATIVE_CALLS):
                continue
            for name, access in self.user_code.mentioned_by([code]):
                if access is Access.ADD:
                    names.add(name)
        return names


class History:
    """All that has run before the failure.

    The failed cell may have finished statements that must not run twice, such as its training. That
    cell then counts as history up to the last of those, and only the rest of it is run again.
    """

    def __init__(
        self,
        notebook: Notebook,
        user_code: UserCode,
        failed_at: SourceLine | None,
        stateful: Collection[str],
    ) -> None:
        self.failed_cell = notebook.running
        self.stateful = set(stateful)  # These variables have models, optimizers or GPU memory.
        self._notebook = notebook
        self._user_code = user_code
        failed_line = 0
        if failed_at and failed_at.source is self.failed_cell:
            failed_line = failed_at.line

        self.failed_statement: Statement | None = None
        statements = self._statements_of(self.failed_cell)
        finished = []
        for statement in statements:
            if statement.node.lineno <= failed_line:
                self.failed_statement = statement
            if (statement.node.end_lineno or 0) < failed_line:
                finished.append(statement)
        count = self._count_not_to_repeat(finished)
        self.not_to_repeat = statements[:count]
        self.to_rerun = statements[count:]
        nodes = [statement.node for statement in self.to_rerun]
        self.used_by_rerun = liveness.of_statements(nodes, failed_line, user_code.expand).mentioned

    @cached_property
    def statements(self) -> list[Statement]:
        """The oldest is first. Of a cell that has run several times, only the last run counts."""
        last_runs: dict[str, Source] = {}
        for cell in self._notebook.earlier_cells():
            last_runs.setdefault(cell.text, cell)
        statements = []
        for cell in reversed(last_runs.values()):
            statements += self._statements_of(cell)
        return statements + self.not_to_repeat

    def providers(self, variables: set[str], with_training: bool) -> list[Statement]:
        """Return the statements that made or changed these variables, or their ingredients."""
        needed = self._user_code.without_modules(variables)
        providers = []
        for statement in reversed(self.statements):
            written = statement.assigns | statement.changes
            if statement.trains:
                makes_needed_state = statement.assigns & self.stateful & needed
                if not with_training and not makes_needed_state:
                    continue
                written |= statement.reads & self.stateful
            if not written & needed:
                continue
            providers.append(statement)
            if not hasattr(statement.node, "orelse"):  # A branch or a loop may assign nothing.
                needed -= statement.assigns
            needed |= statement.reads
        return providers[::-1]

    def after(self, statement: Statement) -> list[Statement]:
        return self.statements[self.statements.index(statement) + 1 :]

    def _statements_of(self, cell: Source) -> list[Statement]:
        return [Statement(cell, node, self._user_code) for node in cell.tree.body]

    def _count_not_to_repeat(self, finished: list[Statement]) -> int:
        """Count the failed cell's statements up to the last one that must not run twice."""
        count = 0
        remade: set[str] = set()  # A rerun from the top would have made these afresh by now.
        for number, statement in enumerate(finished, start=1):
            replaced_since = assigned_by(finished[number:]) - remade - statement.assigns
            if not statement.is_a_definition and statement.reads & replaced_since:
                return len(finished)
            if self._lasting_effects(statement) - remade:
                count = number
            remade |= statement.assigns - statement.adds_to
        # A cell is cut between lines, so the rest of the last line is left out too.
        while 0 < count < len(finished):
            if finished[count - 1].node.end_lineno != finished[count].node.lineno:
                break
            count += 1
        return count

    def _lasting_effects(self, statement: Statement) -> set[str]:
        """Return the variables that a second run of the statement would change further."""
        names = statement.adds_to | statement.acts_on
        if statement.trains:
            names.update(filter(self._user_code.has_a_model, statement.reads & self.stateful))
        return names


def assigned_by(statements: Iterable[Statement]) -> set[str]:
    names: set[str] = set()
    for statement in statements:
        names |= statement.assigns
    return names


def _is_a_repeatable_call(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and called_name(value) in _REPEATABLE_CALLS


def _root_of(node: ast.AST) -> str:
    """Return `model` for `model.layers[0].reset()`, or an empty string if no name starts it."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
