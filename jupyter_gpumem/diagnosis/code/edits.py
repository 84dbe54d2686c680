"""The few kinds of change to the user's code. Each gives None where it cannot be made safely."""

import ast
from collections.abc import Container, Iterable
from typing import NamedTuple

from ...interpreter.source import Source
from ...results.diagnoses import Edit

_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class Splice(NamedTuple):
    """Text that takes the place of a part of one line. The columns count bytes, as `ast`'s do."""

    source: Source
    line: int
    start: int
    end: int
    text: str


def replace(source: Source, node: ast.expr, text: str) -> list[Splice]:
    """The expression is on one line."""
    return [Splice(source, node.lineno, node.col_offset, node.end_col_offset or 0, text)]


def add_calls(source: Source, node: ast.expr, calls: str) -> list[Splice]:
    """`(a + b).cpu()`, or `f(x).cpu()`."""
    line, column = node.end_lineno or 0, node.end_col_offset or 0
    if isinstance(node, _NEEDS_NO_BRACKETS):
        return [Splice(source, line, column, column, calls)]
    opening = Splice(source, node.lineno, node.col_offset, node.col_offset, "(")
    return [opening, Splice(source, line, column, column, f"){calls}")]


def add_before(source: Source, statement: ast.stmt, code: str) -> list[Splice] | None:
    start = _text_before(source, statement)
    if source.lines[statement.lineno - 1].lstrip().startswith("elif"):
        return None
    if not start.strip():
        return [Splice(source, statement.lineno, 0, 0, f"{start}{code}\n")]
    if code.startswith(("%", "for ")):  # These need a line of their own.
        return None
    column = statement.col_offset
    return [Splice(source, statement.lineno, column, column, f"{code}; ")]


def add_after(source: Source, statement: ast.stmt, code: str) -> list[Splice]:
    start, line = _text_before(source, statement), statement.end_lineno or 0
    if start.strip() or _shares_its_last_line(source, statement):
        column = statement.end_col_offset or 0
        return [Splice(source, line, column, column, f"; {code}")]
    column = len(source.lines[line - 1].encode())
    return [Splice(source, line, column, column, f"\n{start}{code}")]


def add_after_block(source: Source, block: list[ast.stmt], code: str) -> list[Splice]:
    if _text_before(source, block[0]).strip():
        return add_after(source, block[-1], code)
    line = block[-1].end_lineno or 0
    column = len(source.lines[line - 1].encode())
    return [Splice(source, line, column, column, f"\n{_text_before(source, block[0])}{code}")]


def put_under(source: Source, statement: ast.stmt, header: str) -> list[Splice] | None:
    """Indent a statement, with the rest of its line. The lines inside a string stay as they are."""
    splices = add_before(source, statement, header)
    if not splices or _text_before(source, statement).strip():
        return None
    parts = [
        part for each in source.with_the_rest_of_its_line(statement) for part in ast.walk(each)
    ]
    strings = [part for part in parts if isinstance(part, ast.Constant | ast.JoinedStr)]
    inside = {line for n in strings for line in range(n.lineno + 1, (n.end_lineno or 0) + 1)}
    indent = "\t" if "\n\t" in source.text else "    "
    for line in range(statement.lineno, max(getattr(part, "end_lineno", 0) for part in parts) + 1):
        is_indented = line not in inside and source.lines[line - 1].strip()
        splices.append(Splice(source, line, 0, 0, indent if is_indented else ""))
    return splices


def as_edits(splices: Iterable[Splice]) -> list[Edit] | None:
    """Changes to neighbouring lines make one edit. None if the result would not be Python."""
    by_source: dict[Source, list[Splice]] = {}
    for splice in dict.fromkeys(splices):
        by_source.setdefault(splice.source, []).append(splice)
    edits: list[Edit] = []
    for source, own in by_source.items():
        typed = source.typed.split("\n")
        if not _is_sound(source, typed, own):
            return None
        changed, lines = _spliced(typed, own), {splice.line for splice in own}
        for first in sorted(line for line in lines if line - 1 not in lines):
            end = next(line for line in range(first, len(typed) + 2) if line not in lines)
            old, new = ("\n".join(text[first - 1 : end - 1]) for text in (typed, changed))
            edits.append(Edit(source.count, source.file, first, old, new))
    return edits


def edited(typed: str, edits: Iterable[Edit], left_out: Container[int]) -> str:
    numbered = enumerate(typed.split("\n"), start=1)
    lines = [None if number in left_out else line for number, line in numbered]
    for edit in sorted(edits, key=lambda edit: -edit.line):
        lines[edit.line - 1 : edit.line + edit.old.count("\n")] = [edit.new]
    return "\n".join(line for line in lines if line is not None)


def lines_of(statements: Iterable[ast.stmt]) -> set[int]:
    """With those of their decorators."""
    found: set[int] = set()
    for statement in statements:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        found.update(range(first, (statement.end_lineno or 0) + 1))
    return found


def has_the_same_lines(source: Source) -> bool:
    """A magic that goes on over several lines becomes one line of Python."""
    return source.text.rstrip().count("\n") == source.typed.rstrip().count("\n")


def _is_sound(source: Source, typed: list[str], splices: list[Splice]) -> bool:
    """A magic's line differs from the Python that it stands for, so only its start can change."""
    if not has_the_same_lines(source):
        return False
    for splice in splices:
        as_typed, as_python = typed[splice.line - 1], source.lines[splice.line - 1]
        if as_typed != as_python and (splice.end or "get_ipython()" not in as_python):
            return False
    in_python = [splice for splice in splices if not splice.text.lstrip().startswith("%")]
    return bool(Source("", "\n".join(_spliced(source.lines, in_python))).tree.body)


def _spliced(lines: list[str], splices: list[Splice]) -> list[str]:
    lines = list(lines)
    for splice in sorted(splices, key=lambda splice: splice.start)[::-1]:
        line = lines[splice.line - 1].encode()
        before, after = line[: splice.start].decode(), line[splice.end :].decode()
        lines[splice.line - 1] = before + splice.text + after
    return lines


def _text_before(source: Source, statement: ast.stmt) -> str:
    return source.lines[statement.lineno - 1].encode()[: statement.col_offset].decode()


def _shares_its_last_line(source: Source, statement: ast.stmt) -> bool:
    rest = source.lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :]
    return bool(rest.partition(b"#")[0].strip(b"; \t\r"))
