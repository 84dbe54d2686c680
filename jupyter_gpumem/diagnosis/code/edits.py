"""Changes to the user's code, in words that say which line and how."""

import ast

from .source import Place, Source

_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.GeneratorExp)


def replace(source: Source, node: ast.expr, code: str) -> str:
    """As a whole new line, where the expression is on one and the result is sound."""
    place, line = Place(source, node.lineno), source.lines[node.lineno - 1].encode()
    # The columns count bytes.
    changed = line[: node.col_offset].decode() + code + line[node.end_col_offset :].decode()
    lines = [*source.lines[: node.lineno - 1], changed, *source.lines[node.lineno :]]
    if node.end_lineno == node.lineno and Source("", "\n".join(lines)).tree.body:
        return f"Change {place} to `{changed.strip()}`"
    return f"From {place} on, write `{_on_one_line(code)}` in place of `{ast.unparse(node)}`"


def _on_one_line(code: str) -> str:
    return "; ".join(map(ast.unparse, Source("", f"({code})").tree.body)) or code


def put_before(place: Place, code: str) -> str:
    """Before the innermost statement there."""
    source, statements = place.source, place.statements
    while len(statements) > 1 and Place(source, statements[-1].lineno).text.startswith("elif"):
        statements.pop()
    return put_before_statement(source, statements[-1], code)


def put_before_statement(source: Source, statement: ast.stmt, code: str) -> str:
    place = Place(source, statement.lineno)
    if source.lines[statement.lineno - 1].encode()[: statement.col_offset].strip():
        start = ast.unparse(statement).partition("\n")[0]
        return f"On {place}, run `{code}` just before `{start}`, with a line for each"
    return f"Put `{code}` before {place}"


def with_calls(source: Source, node: ast.expr, calls: str) -> str:
    """`(a + b).cpu()`, or `f(x).cpu()`."""
    code = source.code_of(node)
    return code + calls if isinstance(node, _NEEDS_NO_BRACKETS) else f"({code}){calls}"


def with_keyword(source: Source, call: ast.Call, name: str, value: str) -> str:
    """The call with this keyword argument added, or changed."""
    arguments = [source.code_of(each) for each in call.args]
    for each in call.keywords:
        if each.arg != name:
            arguments.append(f"{each.arg + '=' if each.arg else '**'}{source.code_of(each.value)}")
    return f"{source.code_of(call.func)}({', '.join([*arguments, f'{name}={value}'])})"
