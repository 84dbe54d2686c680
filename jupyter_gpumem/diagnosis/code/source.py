"""The user's own code: the cell or file that a frame runs, and lines in it."""

import ast
import linecache
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

_LONGEST_PARSED = 200_000  # characters
_DEEPEST = 100  # levels of the tree, which `ast.unparse` goes down by recursion
_LONGEST_QUOTED = 100

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While


@dataclass(eq=False)
class Source:
    """A cell or a file."""

    name: str
    text: str

    @property
    def is_cell(self) -> bool:
        return not self.name.endswith(".py")

    @property
    def count(self) -> int | None:
        """The n of `In[n]`."""
        return int(self.name[3:-1]) if self.name.startswith("In[") and self.is_cell else None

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
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def code_of(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.text, node) or ast.unparse(node)


class Place(NamedTuple):
    """One line of the user's."""

    source: Source
    line: int

    def __str__(self) -> str:
        return f"line {self.line} of {self.source.name}"

    @property
    def text(self) -> str:
        return "".join(self.source.lines[self.line - 1 : self.line]).strip()

    @property
    def quoted(self) -> str:
        text = self.text.replace("`", "'")
        return f"`{text}`" if len(text) <= _LONGEST_QUOTED else f"`{text[:_LONGEST_QUOTED]}…`"

    @property
    def statements(self) -> list[ast.stmt]:
        """Those that this line is in, from the outermost."""
        around = [n for n in self.nodes if isinstance(n, ast.stmt)]
        return sorted(around, key=lambda each: (each.lineno, each.col_offset))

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

    def recent_cells(self, most: int) -> list[Source]:
        return [self.of_text(text) for text in reversed(self._cells[-most:]) if text]

    def _name(self, text: str, filename: str) -> str:
        for count in reversed(range(len(self._cells))):
            # Under a cell magic, the code is a string in the cell.
            if text == self._cells[count].rstrip() or _is_body_of(text, self._cells[count]):
                return f"In[{count}]"
        return os.path.basename(filename) if os.path.exists(filename) else "the cell"


def _is_body_of(text: str, cell: str) -> bool:
    return cell.startswith("get_ipython().run_cell_magic(") and repr(f"{text}\n") in cell
