"""Make small changes to the user's code. A change that cannot be made safely has no splices."""

import ast
from collections.abc import Container, Iterable
from typing import NamedTuple

from ...interpreter.source import Source
from ...results.diagnoses import Edit
from .liveness import last_line

_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
_NEEDS_ITS_OWN_LINE = ("%", "for ")


class Splice(NamedTuple):
    """Text that replaces a part of one line. The columns count bytes, as those of `ast` do."""

    source: Source
    line: int
    start: int
    end: int
    text: str


def insert(source: Source, line: int, column: int, text: str) -> Splice:
    return Splice(source, line, column, column, text)


def replace(source: Source, node: ast.expr, text: str) -> Splice:
    """Replace an expression that is on one line."""
    return Splice(source, node.lineno, node.col_offset, node.end_col_offset or 0, text)


def add_calls(source: Source, node: ast.expr, calls: str) -> list[Splice]:
    """Turn `f(x)` into `f(x).cpu()`, or `a + b` into `(a + b).cpu()`."""
    if isinstance(node, _NEEDS_NO_BRACKETS):
        return [_insert_after(source, node, calls)]
    opening = insert(source, node.lineno, node.col_offset, "(")
    return [opening, _insert_after(source, node, f"){calls}")]


def add_before(source: Source, statement: ast.stmt, code: str) -> list[Splice]:
    if source.lines[statement.lineno - 1].lstrip().startswith("elif"):
        return []
    if _starts_its_line(source, statement):
        indent = _text_before(source, statement)
        return [insert(source, statement.lineno, 0, f"{indent}{code}\n")]
    if code.startswith(_NEEDS_ITS_OWN_LINE):
        return []
    return [insert(source, statement.lineno, statement.col_offset, f"{code}; ")]


def add_after(source: Source, statement: ast.stmt, code: str) -> list[Splice]:
    if _starts_its_line(source, statement) and _ends_its_line(source, statement):
        return add_after_block(source, [statement], code)
    return [_insert_after(source, statement, f"; {code}")]


def add_after_block(source: Source, block: list[ast.stmt], code: str) -> list[Splice]:
    """Add a statement after the block's last one, with the indentation of its first."""
    if not _starts_its_line(source, block[0]):
        return add_after(source, block[-1], code)
    line = block[-1].end_lineno or 0
    end_of_line = len(source.lines[line - 1].encode())
    indent = _text_before(source, block[0])
    return [insert(source, line, end_of_line, f"\n{indent}{code}")]


def put_under(source: Source, statement: ast.stmt, header: str) -> list[Splice]:
    """Indent a statement and the rest of its line under a header, such as `with …:`."""
    splices = add_before(source, statement, header)
    if not splices or not _starts_its_line(source, statement):
        return []
    statements = source.with_the_rest_of_its_line(statement)
    in_strings = _lines_inside_strings(statements)
    indent = "\t" if "\n\t" in source.text else "    "
    for line in range(statement.lineno, last_line(statements[-1]) + 1):
        if line in in_strings or not source.lines[line - 1].strip():
            splices.append(insert(source, line, 0, ""))  # This keeps the lines in one edit.
        else:
            splices.append(insert(source, line, 0, indent))
    return splices


def as_edits(splices: Iterable[Splice]) -> list[Edit] | None:
    """Make one edit of each run of changed lines. Return None if the result is not Python."""
    by_source: dict[Source, list[Splice]] = {}
    for splice in dict.fromkeys(splices):
        by_source.setdefault(splice.source, []).append(splice)
    edits = []
    for source, own_splices in by_source.items():
        old_lines = source.typed.split("\n")
        if not _is_sound(source, old_lines, own_splices):
            return None
        new_lines = _spliced(old_lines, own_splices)
        for first, last in _runs({splice.line for splice in own_splices}):
            old = "\n".join(old_lines[first - 1 : last])
            new = "\n".join(new_lines[first - 1 : last])
            edits.append(Edit(source.count, source.file, first, old, new))
    return edits


def edited(typed: str, edits: Iterable[Edit], left_out: Container[int]) -> str:
    """Return a cell's text with the edits made, and without the lines that are left out."""
    lines: list[str | None] = []
    for number, line in enumerate(typed.split("\n"), start=1):
        lines.append(None if number in left_out else line)
    for edit in sorted(edits, key=lambda edit: -edit.line):
        lines[edit.line - 1 : edit.line + edit.old.count("\n")] = [edit.new]
    return "\n".join(line for line in lines if line is not None)


def change_a_cell(edits: Iterable[Edit]) -> bool:
    return any(edit.file is None for edit in edits)


def lines_of(statements: Iterable[ast.stmt]) -> set[int]:
    """Return the line numbers of these statements, and of their decorators."""
    lines: set[int] = set()
    for statement in statements:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        lines.update(range(first, (statement.end_lineno or 0) + 1))
    return lines


def has_the_same_lines(source: Source) -> bool:
    """This is false if a magic goes on over several lines, which become one line of Python."""
    return source.text.rstrip().count("\n") == source.typed.rstrip().count("\n")


def _runs(lines: set[int]) -> list[tuple[int, int]]:
    """Return the first and the last of each run of consecutive numbers."""
    firsts = sorted(line for line in lines if line - 1 not in lines)
    lasts = sorted(line for line in lines if line + 1 not in lines)
    return list(zip(firsts, lasts, strict=True))


def _lines_inside_strings(statements: list[ast.stmt]) -> set[int]:
    lines: set[int] = set()
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Constant | ast.JoinedStr):
                lines.update(range(node.lineno + 1, (node.end_lineno or 0) + 1))
    return lines


def _is_sound(source: Source, typed_lines: list[str], splices: list[Splice]) -> bool:
    if not has_the_same_lines(source):
        return False
    for splice in splices:
        as_python = source.lines[splice.line - 1]
        if typed_lines[splice.line - 1] == as_python:
            continue
        # A magic's columns differ from those of its Python, so only the line's start can change.
        if splice.end > 0 or "get_ipython()" not in as_python:
            return False
    without_magics = []
    for splice in splices:
        if not splice.text.lstrip().startswith("%"):
            without_magics.append(splice)
    result = Source("", "\n".join(_spliced(source.lines, without_magics)))
    return bool(result.tree.body)


def _spliced(lines: list[str], splices: list[Splice]) -> list[str]:
    lines = list(lines)
    # Working from the right keeps the other columns valid, and equal ones in their given order.
    from_the_left = sorted(splices, key=lambda splice: splice.start)
    for splice in reversed(from_the_left):
        line = lines[splice.line - 1].encode()
        before = line[: splice.start].decode()
        after = line[splice.end :].decode()
        lines[splice.line - 1] = before + splice.text + after
    return lines


def _insert_after(source: Source, node: ast.expr | ast.stmt, text: str) -> Splice:
    return insert(source, node.end_lineno or 0, node.end_col_offset or 0, text)


def _text_before(source: Source, statement: ast.stmt) -> str:
    return source.lines[statement.lineno - 1].encode()[: statement.col_offset].decode()


def _starts_its_line(source: Source, statement: ast.stmt) -> bool:
    return not _text_before(source, statement).strip()


def _ends_its_line(source: Source, statement: ast.stmt) -> bool:
    rest = source.lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :]
    return not rest.partition(b"#")[0].strip(b"; \t\r")
