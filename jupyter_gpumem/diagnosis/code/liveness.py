"""Find which variables some code reads, and which it overwrites without reading them first.

In doubt a variable counts as read, so that no remedy takes away what the code needs.
"""

import ast
import enum
import functools
import gc
import inspect
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...interpreter import libraries
from ...interpreter.mentions import of_code
from ...interpreter.objects import ancestry, is_a, own_attributes
from ...interpreter.source import Function, Source, called_name, spans
from ...pytorch import tensors
from .notebook import Notebook

_CALLS_THAT_RUN_A_STRING = ("run_cell_magic", "run_line_magic", "eval", "exec")
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_MOST_WRAPPERS = 4


class Access(enum.Enum):
    """What code does with a variable."""

    READ = enum.auto()
    ADD = enum.auto()  # The code appends or takes the length, so the items may be on any device.
    DELETE = enum.auto()


class Mention(NamedTuple):
    name: str
    access: Access


class Liveness(NamedTuple):
    """What some statements do with the values that the variables have now."""

    read: set[str]  # The tensors of these variables must stay on the GPU.
    replaced: dict[str, int]  # Each of these is overwritten unread, on this line.
    mentioned: set[str]  # These must not be deleted. They include all that are read.

    def replaced_before(self, line: int) -> set[str]:
        return {name for name, replaced_at in self.replaced.items() if replaced_at < line}


# This adds to a mention all that the functions behind that variable mention in turn.
Expand = Callable[[Mention], Iterable[Mention]]


def of_statements(
    statements: list[ast.stmt], failed_line: int, expand: Expand | None = None
) -> Liveness:
    """Describe a run of these statements that gets at least as far as the line that failed."""
    scan = _Scan(failed_line, expand)
    scan.block(statements, set(), is_likely=True)
    return scan.liveness


def mentions(code: ast.AST) -> Iterator[Mention]:
    """Yield each use of a variable, other than a plain assignment."""
    added_to: set[ast.AST] = set()
    for node in ast.walk(code):  # A parent comes before its children.
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            added_to.add(node.value)
        elif isinstance(node, ast.AugAssign):
            for part in ast.walk(node.target):
                if isinstance(part, ast.Name):
                    yield Mention(part.id, Access.READ)
        elif isinstance(node, ast.Call) and called_name(node) in ("append", "extend"):
            added_to.update(ast.iter_child_nodes(node.func))
        elif isinstance(node, ast.Call) and called_name(node) == "len":
            added_to.update(node.args)
        elif isinstance(node, ast.Call) and called_name(node) in _CALLS_THAT_RUN_A_STRING:
            for name in _IDENTIFIER.findall(ast.unparse(node).replace("\\n", " ")):
                yield Mention(name, Access.READ)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
            yield Mention(node.id, Access.DELETE)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield Mention(node.id, Access.ADD if node in added_to else Access.READ)


def names_read(node: ast.AST) -> set[str]:
    names = set()
    for name, access in mentions(node):
        if access is Access.READ:
            names.add(name)
    return names


def names_assigned(*nodes: ast.AST) -> set[str]:
    """A comprehension has its own scope, so its variables are left out."""
    names = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        is_only_declared = isinstance(node, ast.AnnAssign) and node.value is None
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not is_only_declared and not isinstance(node, ast.comprehension | ast.NamedExpr):
            pending.extend(ast.iter_child_nodes(node))
    return names


def locals_of(function: Function) -> set[str]:
    names = names_assigned(function)
    declared_global: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Global):
            declared_global.update(node.names)
    return names - declared_global


class _Scan:
    """Goes through statements in the order in which they run.

    In each method, `assigned` has the variables that are certain to have a new value by now, and
    `is_likely` says whether the code can be expected to run at all.
    """

    def __init__(self, failed_line: int, expand: Expand | None) -> None:
        self._failed_line = failed_line
        self._expand = expand
        self.liveness = Liveness(set(), {}, set())

    def block(self, statements: list[ast.stmt], assigned: set[str], is_likely: bool) -> None:
        for statement in statements:
            if isinstance(statement, Function):
                self._function(statement, assigned)
            elif _bodies(statement):
                self._compound(statement, assigned, is_likely)
            else:
                self._simple([_without_time_magic(statement)], assigned, is_likely)

    def _compound(self, statement: ast.stmt, assigned: set[str], is_likely: bool) -> None:
        header = []
        for part in ast.iter_child_nodes(statement):
            if not isinstance(part, _BLOCKS):
                header.append(part)
        is_a_loop = isinstance(statement, ast.For | ast.AsyncFor)
        # A loop over nothing does not assign its variable.
        after_the_header = set(assigned) if is_a_loop else assigned
        self._simple(header, after_the_header, is_likely)
        for body in _bodies(statement):
            inside = set(after_the_header)
            if isinstance(statement, ast.ClassDef):
                self.block(body, inside, is_likely=False)
            elif isinstance(statement, ast.With) or self._has_the_failed_line(body):
                self.block(body, inside, is_likely)
                assigned |= inside
            else:
                self.block(body, inside, is_likely and is_a_loop)

    def _has_the_failed_line(self, body: list[ast.stmt]) -> bool:
        return any(spans(statement, self._failed_line) for statement in body)

    def _function(self, function: Function, assigned: set[str]) -> None:
        """A function that has been defined already counts where its name is read, and not here."""
        if function.lineno <= self._failed_line:
            return
        local_names = locals_of(function)
        for mention in mentions(function):
            if mention.name not in local_names:
                self._note(mention, assigned)

    def _simple(self, parts: Sequence[ast.AST], assigned: set[str], is_likely: bool) -> None:
        for part in parts:
            for mention in mentions(part):
                self._note(mention, assigned)
        for name in names_assigned(*parts):
            assigned.add(name)
            if is_likely and name not in self.liveness.mentioned:
                self.liveness.replaced.setdefault(name, max(map(last_line, parts)))

    def _note(self, direct: Mention, assigned: set[str]) -> None:
        for mention in self._expand(direct) if self._expand else [direct]:
            if mention.name not in assigned:
                note_use(self.liveness, mention)


def note_use(liveness: Liveness, mention: Mention) -> None:
    """Record that the variable's present value is used."""
    liveness.replaced.pop(mention.name, None)
    liveness.mentioned.add(mention.name)
    if mention.access is Access.READ:
        liveness.read.add(mention.name)


def last_line(node: ast.AST) -> int:
    return max(getattr(part, "end_lineno", 0) for part in ast.walk(node))


def _without_time_magic(statement: ast.stmt) -> ast.stmt:
    """Turn `%time x = f()` into `x = f()`, and return any other statement as it is."""
    if not isinstance(statement, ast.Expr):
        return statement
    call = statement.value
    if not isinstance(call, ast.Call) or called_name(call) != "run_line_magic":
        return statement
    arguments = []
    for node in call.args:
        if isinstance(node, ast.Constant):
            arguments.append(node.value)
    if len(arguments) < 2 or arguments[0] != "time":
        return statement
    timed = Source("", str(arguments[1])).tree.body
    if len(timed) == 1 and isinstance(timed[0], ast.Assign):
        return timed[0]
    return statement


def _bodies(statement: ast.stmt) -> list[list[ast.stmt]]:
    bodies = []
    for name in ("body", "orelse", "finalbody"):
        if getattr(statement, name, None):
            bodies.append(getattr(statement, name))
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        bodies.append(clause.body)
    return bodies


class UserCode:
    """Finds the globals that the user's functions and classes use. It caches only names."""

    def __init__(self, namespace: dict[str, Any], notebook: Notebook) -> None:
        self._namespace = namespace
        self._notebook = notebook
        self._mentions_by_variable: dict[str, set[Mention]] = {}

    def expand(self, start: Mention) -> set[Mention]:
        """Return all that using this variable may lead to, through any number of functions."""
        if start.name in ("globals", "locals", "vars"):
            return {Mention(name, Access.READ) for name in list(self._namespace)}
        reached: set[Mention] = set()
        pending = [start]
        while pending:
            name, access = pending.pop()
            if access is Access.ADD and not is_a(self._namespace.get(name), list, dict, deque):
                access = Access.READ  # A tensor that is written to must be on the right device.
            mention = Mention(name, access)
            if mention in reached:
                continue
            reached.add(mention)
            if access is Access.READ:
                pending += self._mentions_behind(name)
        return reached

    def mentioned_by(self, functions: Iterable[types.CodeType]) -> set[Mention]:
        """Return all that calling these functions may lead to."""
        direct: set[Mention] = set()
        for function in functions:
            for code in _with_nested_code(function):
                direct |= self._globals_of(code)
        reached: set[Mention] = set()
        for mention in direct:
            reached |= self.expand(mention)
        return reached

    def functions_of(self, names: Iterable[str]) -> list[types.CodeType]:
        """Return the code of the user's functions and methods that these variables have."""
        functions: list[types.CodeType] = []
        for name in names:
            functions += _users_code_in(self._namespace.get(name))
        return functions

    def without_modules(self, names: Iterable[str]) -> set[str]:
        variables = set()
        for name in names:
            if not is_a(self._namespace.get(name), types.ModuleType):
                variables.add(name)
        return variables

    def is_a_model(self, name: str) -> bool:
        return is_a(self._namespace.get(name), tensors.reader().module_type)

    def has_a_model(self, name: str) -> bool:
        """Whether the variable is a model, or has a model as an attribute, as a trainer does."""
        if self.is_a_model(name):
            return True
        value = self._namespace.get(name)
        if is_a(value, types.ModuleType, type):
            return False
        module_type = tensors.reader().module_type
        return any(is_a(attribute, module_type) for attribute in own_attributes(value).values())

    def _globals_of(self, code: types.CodeType) -> set[Mention]:
        """The bytecode names the globals, but only the source tells what is done with each."""
        if not code.co_flags & inspect.CO_OPTIMIZED:  # This is a cell's or a class's own body.
            return set()
        names = of_code(code, with_functions=False).variables
        if not names:
            return set()
        read = names
        place = self._notebook.end_of(code)
        if place and place.function:
            read = names_read(place.function)
        return {Mention(name, Access.READ if name in read else Access.ADD) for name in names}

    def _mentions_behind(self, name: str) -> set[Mention]:
        if name not in self._mentions_by_variable:
            mentioned: set[Mention] = set()
            for code in self.functions_of([name]):
                mentioned |= self._globals_of(code)
            self._mentions_by_variable[name] = mentioned
        return self._mentions_by_variable[name]


def _users_code_in(value: Any) -> Iterator[types.CodeType]:
    """Yield the user's own code that calling this value, or one of its methods, could run."""
    candidates = [value]
    if type(value) is types.MethodType:
        value = value.__self__
    for cls in ancestry(value if is_a(value, type) else type(value)):
        if own_attributes(cls).get("__module__") == "__main__":
            candidates += own_attributes(cls).values()
    for candidate in candidates:
        for function in _unwrapped(candidate):
            if not libraries.is_library_file(function.__code__.co_filename):
                yield from _with_nested_code(function.__code__)


def _unwrapped(value: Any, depth: int = 0) -> Iterator[types.FunctionType]:
    """Yield a function and those that it wraps. A decorator has its function in a closure."""
    kind = type(value)
    wrapped = [own_attributes(value).get("__wrapped__")]
    if kind is types.FunctionType:
        yield value
        wrapped += gc.get_referents(*(value.__closure__ or ()))
    elif kind is functools.partial:
        wrapped = [value.func]
    elif kind is property:
        wrapped = [value.fget]
    elif kind is types.MethodType or kind is staticmethod or kind is classmethod:
        wrapped = [value.__func__]
    if depth >= _MOST_WRAPPERS:
        return
    for inner in wrapped:
        if inner is not None and inner is not value:
            yield from _unwrapped(inner, depth + 1)


def _with_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested_code(constant)
