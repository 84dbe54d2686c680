"""The cells that have run, as Python whose lines have the numbers that the editor shows."""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Container, Iterator, Sequence
from types import CodeType

from ...interpreter.source import Function, Place, Source

_MOST_CELLS = 400
# These magics run the rest of the cell as Python.
HEADER = re.compile(r"(?:[ \t]*(?:%%(?:time|capture|prun|gpuwatch)\b.*)?\n)*")


class Notebook:
    """Each cell is parsed once, and only if it is needed."""

    def __init__(
        self, typed: Sequence[str], count: int | None, running: str, failed: Container[int | None]
    ) -> None:
        """The running cell has no count if it is kept out of the history."""
        self._failed = failed
        self._earlier = list(enumerate(typed[:count]))[-_MOST_CELLS:]
        self._cells: dict[int, Source] = {}
        self._files: dict[str, Source | None] = {}
        self.running = _cell("the cell" if count is None else f"In[{count}]", running)

    def cells(self) -> Iterator[Source]:
        """From the running one backwards."""
        yield self.running
        for count, typed in reversed(self._earlier):
            if count not in self._cells:
                self._cells[count] = _cell(f"In[{count}]", typed)
            yield self._cells[count]

    def earlier_cells(self) -> Iterator[Source]:
        """Backwards, and without those that ran out of memory too."""
        return (c for c in self.cells() if c is not self.running and c.count not in self._failed)

    def place(self, code: CodeType, line: int) -> Place | None:
        """Python numbers a cell's lines from the first that is neither blank nor a cell magic."""
        name = code.co_filename
        if name.startswith("<timed"):
            source = self._timed_cell(code)
        elif name in self._files:
            source = self._files[name]
        else:
            source = self._files[name] = self._read(name)
        return Place(source, line + _header_lines(source)) if source else None

    def end_of(self, code: CodeType) -> Place | None:
        return self.place(code, max(line or 0 for _, _, line in code.co_lines()))

    def _read(self, name: str) -> Source | None:
        """IPython gives each cell a made-up file name, and puts its text in `linecache`."""
        text = "".join(linecache.getlines(name))
        if not text.strip():
            return None
        if os.path.isfile(name) and "ipykernel_" not in name:
            return Source(os.path.basename(name), text, text, os.path.abspath(name))
        return next((cell for cell in self.cells() if cell.text.strip() == text.strip()), None)

    def _timed_cell(self, code: CodeType) -> Source | None:
        """`%%time` compiles its cell under a name that has no text."""
        for cell in self.cells():
            if not cell.typed.lstrip().startswith("%%time"):
                continue
            if code.co_name.startswith("<"):
                return cell if cell is self.running else None
            around = Place(cell, code.co_firstlineno + _header_lines(cell) + 1).statements
            if any(isinstance(node, Function) and node.name == code.co_name for node in around):
                return cell
        return None


def _cell(name: str, typed: str) -> Source:
    """Only IPython has cells, so it has been imported wherever there is one."""
    transformers = sys.modules.get("IPython.core.inputtransformer2")
    header = HEADER.findall(typed)[0]
    python = typed.removeprefix(header)
    if transformers:
        with contextlib.suppress(SyntaxError, RuntimeError):
            python = transformers.TransformerManager().transform_cell(python)
    return Source(name, "\n" * header.count("\n") + python, typed)


def _header_lines(source: Source) -> int:
    return 0 if source.file else len(source.text) - len(source.text.lstrip("\n"))
