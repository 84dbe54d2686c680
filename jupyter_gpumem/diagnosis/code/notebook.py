"""The cells that have run, as Python whose lines have the numbers that the editor shows."""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Container, Iterator, Sequence
from types import CodeType

from ...interpreter.source import Function, Source, SourceLine

_MOST_CELLS = 400
_HEADER = re.compile(r"(?:[ \t]*(?:%%(?:time|capture|prun|gpuwatch|gpuspill)\b.*)?\n)*")


class Notebook:
    """Finds the cell or file behind compiled code. Each cell is parsed once, when it is needed."""

    def __init__(
        self,
        typed_cells: Sequence[str],
        running_count: int | None,
        running_text: str,
        failed_counts: Container[int | None],
    ) -> None:
        """The running cell has no count if IPython keeps it out of the history."""
        self._failed_counts = failed_counts
        self._typed_earlier = list(enumerate(typed_cells[:running_count]))[-_MOST_CELLS:]
        self._cells: dict[int, Source] = {}
        self._files: dict[str, Source | None] = {}
        name = "the cell" if running_count is None else f"In[{running_count}]"
        self.running = _as_python(name, running_text)

    def earlier_cells(self) -> Iterator[Source]:
        """Yield the earlier cells from the newest, except those that ran out of memory."""
        for cell in self._newest_first():
            if cell is not self.running and cell.count not in self._failed_counts:
                yield cell

    def place(self, code: CodeType, line: int) -> SourceLine | None:
        """Translate a line of compiled code into the line that the editor shows."""
        source = self._source_of(code)
        if source is None:
            return None
        return SourceLine(source, line + _header_length(source))

    def end_of(self, code: CodeType) -> SourceLine | None:
        last_line = max(line or 0 for _, _, line in code.co_lines())
        return self.place(code, last_line)

    def _newest_first(self) -> Iterator[Source]:
        yield self.running
        for count, typed in reversed(self._typed_earlier):
            if count not in self._cells:
                self._cells[count] = _as_python(f"In[{count}]", typed)
            yield self._cells[count]

    def _source_of(self, code: CodeType) -> Source | None:
        filename = code.co_filename
        if filename.startswith("<timed"):
            return self._timed_cell(code)
        if filename not in self._files:
            self._files[filename] = self._read(filename)
        return self._files[filename]

    def _read(self, filename: str) -> Source | None:
        """IPython gives each cell a made-up file name, and puts its text in `linecache`."""
        text = "".join(linecache.getlines(filename))
        if not text.strip():
            return None
        if os.path.isfile(filename) and "ipykernel_" not in filename:
            return Source(os.path.basename(filename), text, text, os.path.abspath(filename))
        for cell in self._newest_first():
            if cell.text.strip() == text.strip():
                return cell
        return None

    def _timed_cell(self, code: CodeType) -> Source | None:
        """`%%time` compiles its cell under a name that has no text, so the cell is searched for."""
        for cell in self._newest_first():
            if not cell.typed.lstrip().startswith("%%time"):
                continue
            if code.co_name.startswith("<"):
                return cell if cell is self.running else None
            first_line_of_body = code.co_firstlineno + _header_length(cell) + 1
            for statement in SourceLine(cell, first_line_of_body).statements:
                if isinstance(statement, Function) and statement.name == code.co_name:
                    return cell
        return None


def split_header(typed: str) -> tuple[str, str]:
    """Split off a cell's leading blank lines, and the magics that run its body as Python."""
    header: str = _HEADER.findall(typed)[0]
    return header, typed.removeprefix(header)


def _as_python(name: str, typed: str) -> Source:
    header, body = split_header(typed)
    # Only IPython has cells, so this module is loaded wherever there are magics to translate.
    transformers = sys.modules.get("IPython.core.inputtransformer2")
    if transformers:
        with contextlib.suppress(SyntaxError, RuntimeError):
            body = transformers.TransformerManager().transform_cell(body)
    return Source(name, "\n" * header.count("\n") + body, typed)


def _header_length(source: Source) -> int:
    """Python numbers a cell's lines from the first that is neither blank nor a cell magic."""
    if source.file:
        return 0
    return len(source.text) - len(source.text.lstrip("\n"))
