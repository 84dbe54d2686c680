"""Find the names that a cell may use, after IPython has turned the cell's magics into calls."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from ...interpreter import mentions
from ...interpreter.mentions import Mentions
from ...interpreter.objects import is_a

Transform = Callable[[str], str]  # It turns a cell's text into Python.

_SHELL_CALLS = ("system", "getoutput")
_MAGIC_CALLS = ("run_line_magic", "run_cell_magic")
# These magics run their argument as Python.
_TAKE_CODE = {"capture", "gpuspill", "gpuwatch", "pinfo", "pinfo2", "time", "timeit"}
# These magics use a variable only where their line has `{name}` or `$name`.
_TAKE_TEXT = {
    *("bash", "cat", "cd", "conda", "cp", "env", "ls", "mkdir", "mv", "pip", "pwd", "rm", "sh"),
    *("set_env", "sx", "uv", "writefile", "html", "javascript", "js", "latex", "markdown", "svg"),
    *("autoreload", "config", "hist", "history", "load_ext", "matplotlib", "reload_ext", "reset"),
    *("reset_selective", "unload_ext", "who", "who_ls", "xdel"),
}
MOVES = ("free", "offload", "park", "resume")
_NAMESPACE_FUNCTIONS = {"globals", "locals", "vars"}
_EXPANDED = re.compile(r"\{.*\}|\$\w+")
_IN_A_QUERY = re.compile(r"@(\w+)")  # pandas looks these up among its caller's variables.
_WORD = re.compile(r"\w+")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Magic(NamedTuple):
    """A call of a magic. A shell command counts as a call of `%sx`."""

    name: str
    line: str
    cell: str = ""


def only_defines(statements: list[ast.stmt]) -> bool:
    """Whether the statements only import and define, so that none of their functions runs yet."""
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        if not isinstance(statement, _DEFINITIONS):
            return False
        if statement.decorator_list:  # A decorator may call its function, as `interact` does.
            return False
    return True


def may_move_tensors(statement: ast.stmt, namespace: dict[str, Any]) -> bool:
    """Whether it seems to be one of our commands, after which other tensors may be parked."""
    for node in ast.walk(statement):
        magic = _magic_of(node)
        if magic and magic.name == "gpumem" and magic.line.lstrip().startswith(MOVES):
            return True
        if isinstance(node, ast.Call) and _name_of(node.func) in MOVES:
            # A method such as `trainer.resume()` is not ours, but a module's function may be.
            owner = _name_of(getattr(node.func, "value", node))
            if owner not in namespace or is_a(namespace[owner], ModuleType):
                return True
    return False


def uses(statements: list[ast.stmt], transform: Transform) -> Mentions:
    """Return what the statements read, except for variables that they have reassigned by then."""
    found = Mentions()
    replaced: set[str] = set()
    with_functions = not only_defines(statements)
    for statement in statements:
        mentioned = _uses_of(statement, transform, with_functions)
        mentioned.variables -= replaced
        found.add(mentioned)
        if isinstance(statement, ast.Assign):
            replaced |= _names(statement.targets, ast.Store)
    return found


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    names = set()
    for node in nodes:
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, context):
                names.add(part.id)
    return names


def _uses_of(statement: ast.stmt, transform: Transform, with_functions: bool) -> Mentions:
    found = mentions.of_code(_compiled(statement), with_functions)
    if "query" in found.attributes or "eval" in found.attributes:
        found.variables.update(_IN_A_QUERY.findall(ast.unparse(statement)))
    if isinstance(statement, ast.For) and not statement.orelse:
        # The body sees only new values of the loop's variables.
        loop_variables = _names([statement.target], ast.Store)
        found.variables -= loop_variables - _names([statement.iter], ast.Load)
    for function in found.variables & _NAMESPACE_FUNCTIONS:
        if _only_asks_what_exists(statement, function):
            found.variables.remove(function)
    if "get_ipython" in found.variables:
        _replace_magics(found, statement, transform)
    return found


def _compiled(statement: ast.stmt) -> CodeType:
    if isinstance(statement, ast.Delete):
        parts: list[ast.stmt] = list(map(ast.Expr, _evaluated_by_del(statement)))
        module = ast.fix_missing_locations(ast.Module(parts, []))
    else:
        module = ast.Module([statement], [])
    code: CodeType = compile(
        module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
    )
    return code


def _only_asks_what_exists(statement: ast.stmt, function: str) -> bool:
    """Whether each use of the function is like `"model" in globals()`."""
    all_uses = 0
    membership_tests = 0
    for node in ast.walk(statement):
        if _name_of(node) == function:
            all_uses += 1
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            container = node.comparators[0]
            if isinstance(container, ast.Call) and _name_of(container.func) == function:
                membership_tests += 1
    return all_uses == membership_tests


def _evaluated_by_del(statement: ast.Delete) -> Iterator[ast.expr]:
    """Yield the keys and calls in a `del`. Deleting from a container does not use its tensors."""
    for target in statement.targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            if isinstance(target, ast.Subscript):
                # A slice cannot stand alone, so it is applied to an empty dict.
                yield ast.Subscript(ast.Dict([], []), target.slice, ast.Load())
            target = target.value
        for node in ast.walk(target):
            if isinstance(node, ast.Call):
                yield node


def _replace_magics(found: Mentions, statement: ast.stmt, transform: Transform) -> None:
    """Add what the statement's magics use.

    `get_ipython` leads to every variable, so it is removed if it is used only for known magics.
    """
    shell_uses = 0
    known_magics = []
    for node in ast.walk(statement):
        if _name_of(node) == "get_ipython":
            shell_uses += 1
        magic = _magic_of(node)
        if magic is None:
            continue
        mentioned = _uses_of_magic(magic, transform)
        if mentioned is not None:
            known_magics.append(mentioned)
    if shell_uses == len(known_magics):
        found.variables.remove("get_ipython")
    for mentioned in known_magics:
        found.add(mentioned)


def _uses_of_magic(magic: Magic, transform: Transform) -> Mentions | None:
    """Return None for a magic that is not known, or whose code cannot be parsed."""
    if magic.name == "gpumem":
        return Mentions()
    if magic.name in _TAKE_TEXT:
        expanded = " ".join(_EXPANDED.findall(magic.line))
        return Mentions(set(_WORD.findall(expanded)))
    if magic.name not in _TAKE_CODE:
        return None
    try:
        source = transform(magic.cell or magic.line)
        found = uses(ast.parse(source).body, transform)
    except SyntaxError:
        return None
    if magic.cell:  # The line of a cell magic such as `%%timeit` may have a setup statement.
        found.variables.update(_WORD.findall(magic.line))
    return found


def _magic_of(node: ast.AST) -> Magic | None:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return None
    shell = node.func.value
    if not isinstance(shell, ast.Call) or _name_of(shell.func) != "get_ipython":
        return None
    texts = []
    for argument in node.args:
        if not isinstance(argument, ast.Constant):
            return None
        texts.append(str(argument.value))
    if node.func.attr in _SHELL_CALLS and len(texts) == 1:
        return Magic("sx", texts[0])
    if node.func.attr in _MAGIC_CALLS and len(texts) in (2, 3):
        return Magic(*texts)
    return None


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return None
