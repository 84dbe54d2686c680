"""What a cell's statements may use. IPython has turned its magics into calls by now."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ...interpreter import mentions
from ...interpreter.mentions import Mentions
from ...interpreter.objects import is_a

Transform = Callable[[str], str]  # It turns a cell's text into Python.

_SHELL_CALLS = ("system", "getoutput")
_MAGIC_CALLS = ("run_line_magic", "run_cell_magic")
_TAKE_CODE = {"capture", "gpuwatch", "pinfo", "pinfo2", "time", "timeit"}
_TAKE_TEXT = {
    *("bash", "cat", "cd", "conda", "cp", "env", "ls", "mkdir", "mv", "pip", "pwd", "rm", "sh"),
    *("set_env", "sx", "uv", "writefile", "html", "javascript", "js", "latex", "markdown", "svg"),
    *("autoreload", "config", "hist", "history", "load_ext", "matplotlib", "reload_ext", "reset"),
    *("reset_selective", "unload_ext", "who", "who_ls", "xdel"),
}
MOVES = ("free", "offload", "park", "resume")
_EXPANDED = re.compile(r"\{.*\}|\$\w+")
_IN_A_QUERY = re.compile(r"@(\w+)")  # pandas looks these up among its caller's variables.
_WORD = re.compile(r"\w+")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Magic(NamedTuple):
    """A magic or, with the name `sx`, a shell command."""

    name: str
    line: str
    cell: str = ""


def only_defines(statements: list[ast.stmt]) -> bool:
    """A decorator may call its function at once, as `interact` does."""
    for statement in statements:
        is_plain_definition = isinstance(statement, _DEFINITIONS) and not statement.decorator_list
        if not is_plain_definition and not isinstance(statement, ast.Import | ast.ImportFrom):
            return False
    return True


def may_move_tensors(statement: ast.stmt, namespace: dict[str, Any]) -> bool:
    """Whether it seems to be one of our commands, after which other tensors may be parked."""
    for node in ast.walk(statement):
        magic = _magic_of(node)
        if magic and magic.name == "gpumem" and magic.line.lstrip().startswith(MOVES):
            return True
        if isinstance(node, ast.Call) and _name_of(node.func) in MOVES:
            owner = _name_of(getattr(node.func, "value", node))
            if owner not in namespace or is_a(namespace[owner], ModuleType):
                return True
    return False


def uses(statements: list[ast.stmt], transform: Transform) -> Mentions:
    """The old value of a variable is not used once a statement has replaced it."""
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
    inside = [part for node in nodes for part in ast.walk(node)]
    return {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _uses_of(statement: ast.stmt, transform: Transform, with_functions: bool) -> Mentions:
    if isinstance(statement, ast.Delete):
        parts: list[ast.stmt] = [ast.Expr(part) for part in _evaluated_by_del(statement)]
        module = ast.fix_missing_locations(ast.Module(parts, []))
    else:
        module = ast.Module([statement], [])
    code = compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = mentions.of_code(code, with_functions)
    if "query" in found.attributes or "eval" in found.attributes:
        found.variables.update(_IN_A_QUERY.findall(ast.unparse(statement)))
    if isinstance(statement, ast.For) and not statement.orelse:
        found.variables -= _names([statement.target], ast.Store) - _names(
            [statement.iter], ast.Load
        )
    for function in found.variables & {"globals", "locals", "vars"}:
        if _only_asks_what_exists(statement, function):
            found.variables.remove(function)
    if "get_ipython" in found.variables:
        _replace_magics(found, statement, transform)
    return found


def _only_asks_what_exists(statement: ast.stmt, function: str) -> bool:
    """Whether each use of the function is like `"model" in globals()`."""
    uses = questions = 0
    for node in ast.walk(statement):
        uses += _name_of(node) == function
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            questions += _name_of(getattr(node.comparators[0], "func", node)) == function
    return uses == questions


def _evaluated_by_del(statement: ast.Delete) -> Iterator[ast.expr]:
    """Going through a container to delete from it does not touch its tensors."""
    for target in statement.targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            if isinstance(target, ast.Subscript):
                yield ast.Subscript(ast.Dict([], []), target.slice, ast.Load())
            target = target.value
        if not isinstance(target, ast.Name):
            yield from (node for node in ast.walk(target) if isinstance(node, ast.Call))


def _replace_magics(found: Mentions, statement: ast.stmt, transform: Transform) -> None:
    """`get_ipython` stays, and so leaves all in doubt, unless each use of it is a known magic."""
    nodes = list(ast.walk(statement))
    magics = [magic for magic in map(_magic_of, nodes) if magic]
    shells = [node for node in nodes if _name_of(node) == "get_ipython"]
    inside = [_uses_of_magic(magic, transform) for magic in magics]
    if len(shells) == len(magics) and None not in inside:
        found.variables.remove("get_ipython")
    for mentioned in filter(None, inside):
        found.add(mentioned)


def _uses_of_magic(magic: Magic, transform: Transform) -> Mentions | None:
    """None where that is not known."""
    if magic.name == "gpumem":
        return Mentions()
    if magic.name in _TAKE_TEXT:
        return Mentions(set(_WORD.findall(" ".join(_EXPANDED.findall(magic.line)))))
    if magic.name not in _TAKE_CODE:
        return None
    try:
        found = uses(ast.parse(transform(magic.cell or magic.line)).body, transform)
    except SyntaxError:
        return None
    if magic.cell:  # Its line has options, and may have a statement that sets things up.
        found.variables.update(_WORD.findall(magic.line))
    return found


def _magic_of(node: ast.AST) -> Magic | None:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return None
    shell = node.func.value
    if not isinstance(shell, ast.Call) or _name_of(shell.func) != "get_ipython":
        return None
    texts = [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
    if node.func.attr in _SHELL_CALLS and len(texts) == len(node.args) == 1:
        return Magic("sx", texts[0])
    if node.func.attr in _MAGIC_CALLS and len(texts) == len(node.args) and len(texts) in (2, 3):
        return Magic(*texts)
    return None


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None
