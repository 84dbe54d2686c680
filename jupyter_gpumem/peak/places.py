"""Find the user's own lines in a recorded stack."""

import ast
import os
import re
import sys
from typing import NamedTuple

from ..interpreter import libraries
from ..interpreter.source import Function, Source, Sources, is_method_call
from ..pytorch import stacks
from ..pytorch.stacks import Frame, Stack
from ..results.watched import Place
from ..tracking.span import Span
from .replay import LiveBlock

# A compiler wrote the files with these names, or they came with a downloaded model.
_GENERATED = re.compile(r"torchinductor_|transformers_modules|<eval_with_key>")
# Launchers such as `pytest` and `gpumem` are in this folder.
_LAUNCHERS = os.path.dirname(sys.executable)
# After a graph break, `torch.compile` runs the rest of a function under such a name.
_RESUMED_FUNCTION = re.compile(r"^torch_dynamo_resume_in_(.*?)_at_\d+$")
_CELL_MAGICS = re.compile(r"\A(\s*%%.*\n)+")


class Site(NamedTuple):
    """The user's innermost line in a stack, and their outermost line if that is another."""

    place: Place = Place()
    called_from: Place | None = None
    is_earlier: bool = False  # The code ran before the span.


class _File(NamedTuple):
    """What a frame's file name stands for: a cell, a file on disk, or neither."""

    source: Source | None
    cell: int | None = None
    path: str | None = None


class Places:
    """Turns the frames of one span into places."""

    def __init__(self, span: Span, sources: Sources) -> None:
        self._span = span
        self._sources = sources
        self._files: dict[str, _File] = {}
        self._sites: dict[tuple[Stack, Stack], Site] = {}

    def of_frame(self, frame: Frame) -> Place:
        file = self._file(frame.file)
        text = ""
        if file.source and 0 < frame.line <= len(file.source.lines):
            text = file.source.lines[frame.line - 1].strip()
        name = _RESUMED_FUNCTION.sub(r"\1", frame.function)
        function = None if name.startswith("<") else name
        return Place(file.cell, file.path, frame.line, function, text)

    def of_block(self, block: LiveBlock) -> Site:
        key = (block.stack, block.stack_before_backward)
        if key not in self._sites:
            self._sites[key] = self._find_site(block)
        return self._sites[key]

    def _find_site(self, block: LiveBlock) -> Site:
        places = self._users_places(block.stack)
        if stacks.is_on_autograds_thread(block.stack):
            places += self._call_to_backward(block.stack_before_backward)
        if not places:
            return Site()
        if places[-1] == places[0]:
            return Site(places[0])
        return Site(places[0], called_from=places[-1])

    def _file(self, name: str) -> _File:
        if name not in self._files:
            self._files[name] = self._read(name)
        return self._files[name]

    def _read(self, name: str) -> _File:
        source = self._sources.of_file(name)
        if source and source.count is not None:
            return _File(source, cell=source.count)
        if name.startswith("<timed"):
            # `%%time` compiles the rest of the cell under a name that has no text.
            source = Source("", _CELL_MAGICS.sub("", self._span.source))
            return _File(source, cell=self._span.count)
        if os.path.isfile(name):
            return _File(source, path=os.path.abspath(name))
        return _File(source)

    def _users_frames(self, stack: Stack) -> list[Frame]:
        return [frame for frame in self._inside_the_span(stack) if _is_users(frame.file)]

    def _inside_the_span(self, stack: Stack) -> Stack:
        """Drop the frames that called the watched block or cell."""
        outermost_first = list(reversed(list(enumerate(stack))))
        for depth, frame in outermost_first:
            if (frame.file, frame.function) == self._span.home:
                return stack[: depth + 1]
        for depth, frame in outermost_first:
            if frame.function == "run_code" and libraries.is_library_file(frame.file):
                return stack[:depth]
        return stack

    def _users_places(self, stack: Stack) -> list[Place]:
        """Return the user's lines in the stack, innermost first."""
        places = []
        for frame in self._users_frames(stack):
            place = self.of_frame(frame)
            if not place.source.startswith("get_ipython().run_cell_magic("):
                places.append(place)
        # Generated code, such as a dataclass's `__init__`, has no text.
        places_with_text = [place for place in places if place.source]
        if places_with_text:
            return places_with_text
        return places

    def _call_to_backward(self, stack_before: Stack) -> list[Place]:
        """Find the line that started a backward pass, from the last allocation before the pass.

        `backward()` begins by allocating the first gradient, so that stack usually has the line.
        If the gradient was passed in, the line is known only if there is one such call nearby.
        """
        if stack_before and stacks.starts_a_backward_pass(stack_before[0]):
            return self._users_places(stack_before)
        frames = self._users_frames(stack_before)
        for depth, frame in enumerate(frames):
            lines = self._lines_that_call_backward(frame)
            if frame.line in lines:
                call = frame
            elif len(lines) == 1:
                call = frame._replace(line=lines.pop())
            else:
                continue
            return [self.of_frame(caller) for caller in (call, *frames[depth + 1 :])]
        return []

    def _lines_that_call_backward(self, frame: Frame) -> set[int]:
        """Only the frame's own function or cell is searched."""
        source = self._file(frame.file).source
        if source is None:
            return set()
        function = _function_around(source, frame.line)
        lines = set()
        for node in ast.walk(source.tree):
            if not is_method_call(node, "backward", "grad"):
                continue
            if _function_around(source, node.lineno) is function:
                lines.add(node.lineno)
        return lines


def _function_around(source: Source, line: int) -> Function | None:
    for node in reversed(source.nodes_by_line.get(line, [])):
        if isinstance(node, Function):
            return node
    return None


def _is_users(file: str) -> bool:
    if os.path.dirname(file) == _LAUNCHERS or _GENERATED.search(file):
        return False
    return not libraries.is_library_file(file)
