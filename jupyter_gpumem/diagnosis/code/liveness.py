"""Which variables some code goes on to read, and which it replaces unread.

In doubt a variable counts as read, so that no remedy takes away what the code needs.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeGuard

from .source import Function, Place, called_name, spans

ADDING_METHODS = ("append", "appendleft", "extend", "add", "update")
_RUN_STRINGS = ("run_cell_magic", "run_line_magic", "eval", "exec")
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")

ReadsOf = Callable[[str], Iterable[str]]  # what the function or object of a name reads in its turn


class Liveness(NamedTuple):
    """A variable that is in neither is not used at all."""

    read: set[str]
    replaced: set[str]


class _Use(NamedTuple):
    name: str
    is_read: bool  # else it is assigned or deleted
    line: int  # the last of its statement, or of a compound statement's header
    statement: ast.stmt


def from_the_start(place: Place, reads_of: ReadsOf) -> Liveness:
    """For another run of the cell that failed at this place."""
    return _first_uses(_uses(place.body, place.line), reads_of)


def from_here(place: Place, reads_of: ReadsOf) -> Liveness:
    """For the rest of its cell or function, with the next rounds of the loops that it is in."""
    uses = list(_uses(place.body, place.line))
    # Which statement of the line failed is not known, so only the last is taken as still to run.
    last = place.statements[-1:]
    onward = [use for use in uses if use.line == place.line and use.is_read]
    onward += [use for use in uses if use.line > place.line or use.statement in last]
    found = _first_uses(onward, reads_of)
    for loop in place.loops:
        rest = [use for use in onward if spans(loop, use.line)]
        again = [use for use in uses if loop.lineno <= use.line < place.line]
        found.read.update(_first_uses(rest + again, reads_of).read)
    return Liveness(found.read, found.replaced - found.read)


def names_read(node: ast.AST) -> list[str]:
    """Adding to a container, or asking for its length, does not read what is in it."""
    unread: set[ast.AST] = set()
    found = []
    for each in ast.walk(node):  # parents come first
        if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store):
            unread.add(each.value)
        elif isinstance(each, ast.AugAssign):
            found += [n.id for n in ast.walk(each.target) if isinstance(n, ast.Name)]
        elif isinstance(each, ast.Expr) and is_adding_call(each.value, ("append", "extend")):
            unread.update(ast.iter_child_nodes(each.value.func))
        elif isinstance(each, ast.Call) and called_name(each) == "len":
            unread.update(each.args)
        elif isinstance(each, ast.Call) and called_name(each) in _RUN_STRINGS:
            found += _IDENTIFIER.findall(ast.unparse(each).replace("\\n", " "))
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load) and each not in unread:
            found.append(each.id)
    return found


def is_local(name: str, function: Function) -> bool:
    nodes = list(ast.walk(function))
    if any(isinstance(each, ast.Global) and name in each.names for each in nodes):
        return False
    is_argument = any(isinstance(each, ast.arg) and each.arg == name for each in nodes)
    return is_argument or name in _names_assigned(function)


def is_adding_call(node: ast.AST, methods: tuple[str, ...] = ADDING_METHODS) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call):
        return False
    return isinstance(node.func, ast.Attribute) and node.func.attr in methods


def _first_uses(uses: Iterable[_Use], reads_of: ReadsOf) -> Liveness:
    found = Liveness(set(), set())
    for use in uses:
        if use.is_read:
            found.read.update({use.name, *reads_of(use.name)} - found.replaced)
        elif use.name not in found.read:
            found.replaced.add(use.name)
    return found


def _uses(statements: list[ast.stmt], line: int, is_certain: bool = True) -> Iterator[_Use]:
    """In the order of running. An assignment counts only if it is certain to run."""
    for statement in statements:
        bodies = list(_bodies(statement))
        header: list[ast.AST] = [statement]
        if bodies:
            header = [n for n in ast.iter_child_nodes(statement) if not isinstance(n, _BLOCKS)]
        last = max(_last_line(each) for each in header) if header else statement.lineno
        for part in header:
            yield from (_Use(name, True, last, statement) for name in names_read(part))
        for part in header if is_certain else ():
            yield from (_Use(name, False, last, statement) for name in _names_assigned(part))
        if isinstance(statement, Function):
            # Once it is defined, what it reads counts where its name is read.
            unknown = names_read(statement) if statement.lineno > line else []
            reads = [name for name in unknown if not is_local(name, statement)]
            yield from (_Use(name, True, statement.lineno, statement) for name in reads)
            continue
        for body in bodies:
            is_sure_to_run = isinstance(statement, ast.With) or any(spans(s, line) for s in body)
            is_own_scope = isinstance(statement, ast.ClassDef)
            yield from _uses(body, line, is_certain and is_sure_to_run and not is_own_scope)


def _bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if body := getattr(statement, name, None):
            yield body
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def _last_line(node: ast.AST) -> int:
    return max((getattr(each, "end_lineno", 0) for each in ast.walk(node)), default=0)


def _names_assigned(node: ast.AST) -> Iterator[str]:
    """Not those of a comprehension, which has its own scope."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.AnnAssign) and node.value is None:
        return
    elif not isinstance(node, ast.comprehension | ast.NamedExpr):
        for child in ast.iter_child_nodes(node):
            yield from _names_assigned(child)
