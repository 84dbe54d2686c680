"""The user's own code: the cell or file that a frame runs, and lines in it."""

import ast
import linecache
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

_LONGEST_PARSED = 200_000  # characters
_DEEPEST = 100  # levels of the tree, which `ast.unparse` goes down by recursion

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While


@dataclass(eq=False)
class Source:
    """A cell or a file."""

    name: str
    text: str
    typed: str = ""  # The editor shows this, with magics where `text` has Python.
    file: str | None = None

    @property
    def count(self) -> int | None:
        """The n of `In[n]`."""
        return int(self.name[3:-1]) if self.name.startswith("In[") and not self.file else None

    @cached_property
    def tree(self) -> ast.Module:
        """Empty if the text is not Python, as when a file has been edited since, or is too much."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self.text if len(self.text) <= _LONGEST_PARSED else "")
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])
        level: list[ast.AST] = [tree]
        for _ in range(_DEEPEST):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        return ast.Module([], []) if level else tree

    @cached_property
    def nodes_by_line(self) -> dict[int, list[ast.stmt | ast.expr]]:
        """The statements and expressions that have some of each line, from the outermost."""
        found: dict[int, list[ast.stmt | ast.expr]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.stmt | ast.expr):
                for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                    found.setdefault(line, []).append(node)
        return found

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain this one, from the innermost."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.around(node) if isinstance(outer, Function)), None)

    def rest_of_the_block(self, statement: ast.stmt) -> list[ast.stmt]:
        """From this statement on."""
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                return block[block.index(statement) :]
        return [statement]

    def with_the_rest_of_its_line(self, statement: ast.stmt) -> list[ast.stmt]:
        found = [statement]
        for following in self.rest_of_the_block(statement)[1:]:
            if following.lineno == found[-1].end_lineno:
                found.append(following)
        return found

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.around(node)) if isinstance(outer, ast.stmt))

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def code_of(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.text, node) or ast.unparse(node)


class Place(NamedTuple):
    """One line of the user's."""

    source: Source
    line: int

    def __str__(self) -> str:
        return f"{self.source.name}, line {self.line}"

    @property
    def statements(self) -> list[ast.stmt]:
        """Those that this line is in, from the outermost."""
        around = [n for n in self.nodes if isinstance(n, ast.stmt)]
        return sorted(around, key=lambda each: (each.lineno, each.col_offset))

    @property
    def statements_in_scope(self) -> list[ast.stmt]:
        """Those of them that are inside its own function."""
        statements, function = self.statements, self.function
        return (
            statements[statements.index(function) + 1 :] or statements if function else statements
        )

    @property
    def statement(self) -> ast.stmt:
        """Of several on one line, which one ran is not known, so this is the first."""
        innermost = self.statements[-1]
        siblings = (
            s for s in self.statements if self.source.parents[s] is self.source.parents[innermost]
        )
        return next(siblings)

    @property
    def function(self) -> Function | None:
        return next((n for n in reversed(self.statements) if isinstance(n, Function)), None)

    @property
    def body(self) -> list[ast.stmt]:
        """Of its function, or else of its cell."""
        return (self.function or self.source.tree).body

    @property
    def loops(self) -> list[Loop]:
        """Those of its own function or cell that it is in, from the outermost."""
        start = self.function.lineno if self.function else 0
        return [n for n in self.statements if isinstance(n, Loop) and n.lineno > start]

    @property
    def nodes(self) -> list[ast.stmt | ast.expr]:
        return self.source.nodes_by_line.get(self.line, [])

    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def called_name(call: ast.Call) -> str:
    """`cat`, for both `cat(…)` and `torch.cat(…)`."""
    return last_name(call.func)


def is_method_call(node: ast.AST, *methods: str) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call):
        return False
    return isinstance(node.func, ast.Attribute) and node.func.attr in methods


def last_name(node: ast.expr) -> str:
    """`losses`, for `self.losses` and for `losses['train']`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def identifier(node: ast.AST) -> str:
    """The word that a variable, an attribute or a key in quotes is written with, or else none."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return node.slice.value if isinstance(node.slice.value, str) else ""
    return last_name(node) if isinstance(node, ast.Name | ast.Attribute) else ""


def words_in(node: ast.AST) -> set[str]:
    return {identifier(part) for part in ast.walk(node)} - {""}


class Sources:
    """All the user's code that can be had. Each text is parsed once."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells = cells  # by their counts
        self._by_text: dict[str, Source] = {}

    def of_file(self, filename: str) -> Source | None:
        """IPython gives each cell a made-up file name, and puts its text in `linecache`."""
        text = "".join(linecache.getlines(filename))
        return self.of_text(text, filename) if text else None

    def of_text(self, text: str, filename: str = "") -> Source:
        key = text.rstrip()
        if key not in self._by_text:
            self._by_text[key] = Source(self._name(key, filename), text)
        return self._by_text[key]

    def _name(self, text: str, filename: str) -> str:
        for count in reversed(range(len(self._cells))):
            # Under a cell magic, the code is a string in the cell.
            if text == self._cells[count].rstrip() or _is_body_of(text, self._cells[count]):
                return f"In[{count}]"
        return os.path.basename(filename) if os.path.exists(filename) else "the cell"


def _is_body_of(text: str, cell: str) -> bool:
    return cell.startswith("get_ipython().run_cell_magic(") and repr(f"{text}\n") in cell
