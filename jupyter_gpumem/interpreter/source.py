"""Find and parse the user's own code: the cell or file that a frame runs, and its lines."""

import ast
import linecache
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

_MOST_CHARACTERS = 200_000
_MOST_TREE_LEVELS = 100  # `ast.unparse` goes down the tree by recursion.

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
        """The execution count of a cell, or None for a file."""
        if self.file or not self.name.startswith("In["):
            return None
        return int(self.name.removeprefix("In[").removesuffix("]"))

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree. It is empty if the text is too large, or is no longer valid Python."""
        if len(self.text) > _MOST_CHARACTERS:
            return ast.Module([], [])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])
        if _is_too_deep(tree):
            return ast.Module([], [])
        return tree

    @cached_property
    def nodes_by_line(self) -> dict[int, list[ast.stmt | ast.expr]]:
        """The statements and expressions that cover each line, from the outermost."""
        by_line: dict[int, list[ast.stmt | ast.expr]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.stmt | ast.expr):
                for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                    by_line.setdefault(line, []).append(node)
        return by_line

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        parents = {}
        for node in ast.walk(self.tree):
            for child in ast.iter_child_nodes(node):
                parents[child] = node
        return parents

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that contain this node, from the innermost."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        for outer in self.around(node):
            if isinstance(outer, Function):
                return outer
        return None

    def rest_of_the_block(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return this statement and those that follow it in the same block."""
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                return block[block.index(statement) :]
        return [statement]

    def with_the_rest_of_its_line(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return this statement and those that follow it after semicolons."""
        statements = [statement]
        for following in self.rest_of_the_block(statement)[1:]:
            if following.lineno == statements[-1].end_lineno:
                statements.append(following)
        return statements

    def statement_of(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(_MOST_TREE_LEVELS):
        children: list[ast.AST] = []
        for node in level:
            children += ast.iter_child_nodes(node)
        level = children
    return bool(level)


class SourceLine(NamedTuple):
    """One line of the user's code."""

    source: Source
    line: int

    def __str__(self) -> str:
        return f"{self.source.name}, line {self.line}"

    @property
    def statements(self) -> list[ast.stmt]:
        """The statements that cover this line, from the outermost."""
        statements = [node for node in self.nodes if isinstance(node, ast.stmt)]
        return sorted(statements, key=lambda statement: (statement.lineno, statement.col_offset))

    @property
    def statements_in_scope(self) -> list[ast.stmt]:
        """The statements that cover this line and are inside the line's own function."""
        statements = self.statements
        function = self.function
        if function is None or function is statements[-1]:
            return statements
        return statements[statements.index(function) + 1 :]

    @property
    def statement(self) -> ast.stmt:
        """The innermost statement. If semicolons join several, any may have run: take the first."""
        statements = self.statements
        parents = self.source.parents
        block = parents[statements[-1]]
        siblings = [statement for statement in statements if parents[statement] is block]
        return siblings[0]

    @property
    def function(self) -> Function | None:
        for statement in reversed(self.statements):
            if isinstance(statement, Function):
                return statement
        return None

    @property
    def body(self) -> list[ast.stmt]:
        """The body of this line's function, or of its cell if it is in no function."""
        function = self.function
        if function is None:
            return self.source.tree.body
        return function.body

    @property
    def loops(self) -> list[Loop]:
        """The loops around this line within its own function or cell, from the outermost."""
        function = self.function
        start = function.lineno if function else 0
        return [node for node in self.statements if isinstance(node, Loop) and node.lineno > start]

    @property
    def nodes(self) -> list[ast.stmt | ast.expr]:
        return self.source.nodes_by_line.get(self.line, [])

    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def called_name(call: ast.Call) -> str:
    """Return `cat` for both `cat(…)` and `torch.cat(…)`."""
    return last_name(call.func)


def is_method_call(node: ast.AST, *methods: str) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call):
        return False
    return isinstance(node.func, ast.Attribute) and node.func.attr in methods


def last_name(node: ast.expr) -> str:
    """Return `losses` for `self.losses` and for `losses['train']`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Name):
        return node.id
    return ""


def identifier(node: ast.AST) -> str:
    """Return `loss` for `loss`, `self.loss` and `batch['loss']`. Other nodes have no name."""
    if isinstance(node, ast.Name | ast.Attribute):
        return last_name(node)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        key = node.slice.value
        if isinstance(key, str):
            return key
    return ""


def words_in(node: ast.AST) -> set[str]:
    return {identifier(part) for part in ast.walk(node)} - {""}


class Sources:
    """Finds the user's cells and files, and parses each text only once."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells = cells  # A cell's index is its execution count.
        self._by_text: dict[str, Source] = {}

    def of_file(self, filename: str) -> Source | None:
        """Find a file or a cell. IPython puts each cell in `linecache` under a made-up name."""
        text = "".join(linecache.getlines(filename))
        if not text:
            return None
        key = text.rstrip()
        if key not in self._by_text:
            self._by_text[key] = Source(self._name(key, filename), text)
        return self._by_text[key]

    def _name(self, text: str, filename: str) -> str:
        for count in reversed(range(len(self._cells))):
            cell = self._cells[count]
            if text == cell.rstrip() or _is_body_of_magic(text, cell):
                return f"In[{count}]"
        if os.path.exists(filename):
            return os.path.basename(filename)
        return "the cell"


def _is_body_of_magic(text: str, cell: str) -> bool:
    """Whether the text is the code under a cell magic, which IPython turns into a string."""
    return cell.startswith("get_ipython().run_cell_magic(") and repr(f"{text}\n") in cell
