"""Which variables some code goes on to read, and which it replaces without a look.

In doubt a variable counts as read, so that no remedy takes away what the code needs.
"""

import ast
import enum
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .source import Function, Place, Source, called_name, spans

_RUN_STRINGS = ("run_cell_magic", "run_line_magic", "eval", "exec")
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class Access(enum.Enum):
    """What code does with a variable."""

    READ = enum.auto()
    ADD = enum.auto()  # adds to it or asks for its length: the items could be anywhere
    DELETE = enum.auto()
    ASSIGN = enum.auto()


Mention = tuple[str, Access]
Expand = Callable[[Mention], Iterable[Mention]]  # with all that its value's code mentions in turn


class Liveness(NamedTuple):
    """The memory under a variable that is in neither can be moved, but the variable must stay."""

    read: set[str]
    replaced: dict[str, int]  # each with the line that does it


class _Use(NamedTuple):
    mention: Mention
    line: int  # the last of its statement, or of a compound statement's header
    statement: ast.stmt


def from_the_start(place: Place, expand: Expand) -> Liveness:
    """For another run of the cell that failed at this place."""
    return _first_uses(_uses(place.body, place.line), expand)


def from_here(place: Place, expand: Expand) -> Liveness:
    """For the rest of its cell or function, with the next rounds of the loops that it is in."""
    uses = list(_uses(place.body, place.line))
    # Which statement of the line failed is not known, so only the last is taken as still to run.
    last = place.statements[-1:]
    onward = [use for use in uses if use.line == place.line and use.mention[1] is Access.READ]
    onward += [use for use in uses if use.line > place.line or use.statement in last]
    read, replaced = _first_uses(onward, expand)
    for loop in place.loops:
        rest = [use for use in onward if spans(loop, use.line)]
        again = [use for use in uses if loop.lineno <= use.line < place.line]
        read |= _first_uses(rest + again, expand).read
    return Liveness(read, {name: line for name, line in replaced.items() if name not in read})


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


def _first_uses(uses: Iterable[_Use], expand: Expand) -> Liveness:
    found, must_stay = Liveness(set(), {}), set()
    for use in uses:
        name, access = use.mention
        if access is Access.ASSIGN:
            if name not in must_stay:
                found.replaced.setdefault(name, use.line)
            continue
        for name, access in expand(use.mention):
            if name not in found.replaced:
                must_stay.add(name)
                if access is Access.READ:
                    found.read.add(name)
    return found


def _uses(statements: list[ast.stmt], line: int, is_certain: bool = True) -> Iterator[_Use]:
    """In the order of running. An assignment counts only if it is certain to run."""
    for statement in statements:
        bodies = list(_bodies(statement))
        has_failed = any(spans(each, line) for body in bodies for each in body)
        header: list[ast.AST] = [*_timed(statement)]
        if bodies:
            header = [n for n in ast.iter_child_nodes(statement) if not isinstance(n, _BLOCKS)]
        last = max(map(_last_line, header), default=0) if bodies else statement.end_lineno
        last = last or statement.lineno
        for part in header:
            yield from (_Use(each, last, statement) for each in mentions(part))
        may_not_run = isinstance(statement, ast.For | ast.AsyncFor) and not has_failed
        for part in header if is_certain and not may_not_run else ():
            yield from (
                _Use((name, Access.ASSIGN), last, statement) for name in names_assigned(part)
            )
        if isinstance(statement, Function):
            yield from _uses_of_a_later_function(statement, line)
            continue
        for body in bodies:
            is_sure_to_run = isinstance(statement, ast.With) or any(spans(s, line) for s in body)
            is_own_scope = isinstance(statement, ast.ClassDef)
            yield from _uses(body, line, is_certain and is_sure_to_run and not is_own_scope)


def _uses_of_a_later_function(function: Function, line: int) -> Iterator[_Use]:
    """Once a function is defined, what it mentions counts where its own name is read."""
    if function.lineno > line:
        own = locals_of(function)
        for mention in mentions(function):
            if mention[0] not in own:
                yield _Use(mention, function.lineno, function)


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
