"""Changes to the user's code, in words that say which line and how."""

import ast

from .source import Place, Source

_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def replace(source: Source, node: ast.expr, code: str) -> str:
    place = Place(source, node.lineno)
    if node.end_lineno != node.lineno:
        return f"On {place} and the next, write `{' '.join(code.split())}`"
    line = source.lines[node.lineno - 1].encode()  # the columns count bytes
    changed = line[: node.col_offset].decode() + code + line[node.end_col_offset :].decode()
    return f"Change {place} to `{changed.strip()}`"


def put_before(place: Place, code: str) -> str:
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
