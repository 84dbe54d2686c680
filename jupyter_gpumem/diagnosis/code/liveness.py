"""Which variables some code goes on to read, and which it replaces without a look.

In doubt a variable counts as read, so that no remedy takes away what the code needs.
"""

import ast
import enum
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...interpreter.source import Function, Source, called_name, spans

_RUN_STRINGS = ("run_cell_magic", "run_line_magic", "eval", "exec")
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class Access(enum.Enum):
    """What code does with a variable."""

    READ = enum.auto()
    ADD = enum.auto()  # adds to it or asks for its length: the items could be anywhere
    DELETE = enum.auto()


Mention = tuple[str, Access]
Expand = Callable[[Mention], Iterable[Mention]]  # with all that its value's code mentions in turn


class Liveness(NamedTuple):
    """The memory under a variable that is not read can be moved."""

    read: set[str]
    replaced: dict[str, int]  # each with the line that does it
    mentioned: set[str]  # These must stay, which includes all that are read.


def of_statements(statements: list[ast.stmt], failed_line: int, expand: Expand) -> Liveness:
    """For a run of these statements that gets at least as far as the line that failed."""
    scan = _Scan(failed_line, expand)
    scan.block(statements, set(), is_likely=True)
    return scan.found


def mentions(node: ast.AST) -> Iterator[Mention]:
    """All but assignments."""
    added_to: set[ast.AST] = set()
    for each in ast.walk(node):  # parents come first
        if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store):
            added_to.add(each.value)
        elif isinstance(each, ast.AugAssign):
            yield from (
                (n.id, Access.READ) for n in ast.walk(each.target) if isinstance(n, ast.Name)
            )
        elif isinstance(each, ast.Call) and called_name(each) in ("append", "extend"):
            added_to.update(ast.iter_child_nodes(each.func))
        elif isinstance(each, ast.Call) and called_name(each) == "len":
            added_to.update(each.args)
        elif isinstance(each, ast.Call) and called_name(each) in _RUN_STRINGS:
            code = ast.unparse(each).replace("\\n", " ")
            yield from ((name, Access.READ) for name in _IDENTIFIER.findall(code))
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Del):
            yield each.id, Access.DELETE
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load):
            yield each.id, Access.ADD if each in added_to else Access.READ


def names_read(node: ast.AST) -> set[str]:
    return {name for name, access in mentions(node) if access is Access.READ}


def names_assigned(node: ast.AST) -> Iterator[str]:
    """Not those of a comprehension, which has its own scope."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.AnnAssign) and node.value is None:
        return
    elif not isinstance(node, ast.comprehension | ast.NamedExpr):
        for child in ast.iter_child_nodes(node):
            yield from names_assigned(child)


def locals_of(function: Function) -> set[str]:
    nodes = list(ast.walk(function))
    found = {each.arg for each in nodes if isinstance(each, ast.arg)}.union(
        names_assigned(function)
    )
    return found - {name for each in nodes if isinstance(each, ast.Global) for name in each.names}


class _Scan:
    """It goes through statements in the order in which they run."""

    def __init__(self, failed_line: int, expand: Expand) -> None:
        self._failed_line, self._expand = failed_line, expand
        self.found = Liveness(set(), {}, set())

    def block(self, statements: list[ast.stmt], assigned: set[str], is_likely: bool) -> None:
        """`assigned` has the variables that are certain to have a new value by now."""
        for statement in statements:
            if isinstance(statement, Function):
                self._function(statement, assigned)
            elif bodies := list(_bodies(statement)):
                self._compound(statement, bodies, assigned, is_likely)
            else:
                self._parts(_timed(statement), assigned, is_likely)

    def _compound(
        self, statement: ast.stmt, bodies: list[list[ast.stmt]], assigned: set[str], is_likely: bool
    ) -> None:
        header = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, _BLOCKS)]
        is_a_loop = isinstance(statement, ast.For | ast.AsyncFor)
        after_the_header = set(assigned) if is_a_loop else assigned
        self._parts(header, after_the_header, is_likely)
        for body in bodies:
            inside = set(after_the_header)
            has_failed = any(spans(each, self._failed_line) for each in body)
            is_certain = has_failed or isinstance(statement, ast.With)
            is_a_class = isinstance(statement, ast.ClassDef)
            self.block(body, inside, is_likely and (is_certain or is_a_loop) and not is_a_class)
            if is_certain and not is_a_class:
                assigned |= inside

    def _function(self, function: Function, assigned: set[str]) -> None:
        """Once a function is defined, what it mentions counts where its own name is read."""
        if function.lineno > self._failed_line:
            own = locals_of(function)
            self._note([each for each in mentions(function) if each[0] not in own], assigned)

    def _parts(self, parts: Sequence[ast.AST], assigned: set[str], is_likely: bool) -> None:
        self._note([mention for part in parts for mention in mentions(part)], assigned)
        for name in (name for part in parts for name in names_assigned(part)):
            assigned.add(name)
            if is_likely and name not in self.found.mentioned:
                self.found.replaced.setdefault(name, max(map(_last_line, parts)))

    def _note(self, direct: list[Mention], assigned: set[str]) -> None:
        for name, access in (each for mention in direct for each in self._expand(mention)):
            if name not in assigned:
                self.found.replaced.pop(name, None)
                self.found.mentioned.add(name)
                self.found.read.update([name] if access is Access.READ else [])


def _timed(statement: ast.stmt) -> list[ast.stmt]:
    """The statement itself, or the one that it runs if it is a `%time`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and called_name(call) == "run_line_magic":
        words = [each.value for each in call.args if isinstance(each, ast.Constant)]
        inside = Source("", str(words[1])).tree.body if words[:1] == ["time"] and words[1:] else []
        if len(inside) == 1 and isinstance(inside[0], ast.Assign):
            return inside
    return [statement]


def _bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if body := getattr(statement, name, None):
            yield body
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def _last_line(node: ast.AST) -> int:
    return max((getattr(each, "end_lineno", 0) for each in ast.walk(node)), default=0)
