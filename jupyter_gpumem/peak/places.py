"""Find the user's own lines in a recorded stack."""

import ast
import os
import re
import sys
from typing import NamedTuple

from ..interpreter import libraries
from ..interpreter.source import Place as SourceLine
from ..interpreter.source import Source, Sources, is_method_call
from ..pytorch import stacks
from ..pytorch.stacks import Frame, Stack
from ..results.watched import Place
from ..tracking.span import Span
from .replay import LiveBlock

# Code that a compiler wrote, or that came with a model.
_GENERATED = re.compile(r"torchinductor_|transformers_modules|<eval_with_key>")
_PROGRAMS = os.path.dirname(sys.executable)


class Site(NamedTuple):
    """The innermost line of the user's, and the watched code's own line if that is another."""

    place: Place = Place()
    called_from: Place | None = None
    is_earlier: bool = False  # than the span


def _runs_a_cell(frame: Frame) -> bool:
    return frame.function == "run_code" and libraries.is_library_file(frame.file)


def _is_users(file: str) -> bool:
    is_a_launcher = os.path.dirname(file) == _PROGRAMS  # such as `pytest` or `gpumem`
    return not (libraries.is_library_file(file) or is_a_launcher or _GENERATED.search(file))


class Places:
    """For one span."""

    def __init__(self, span: Span, sources: Sources) -> None:
        self._span, self._sources = span, sources
        self._files: dict[str, Source | None] = {}
        self._sites: dict[tuple[Stack, Stack], Site] = {}

    def of_frame(self, frame: Frame) -> Place:
        source = self._source(frame.file)
        text = "".join(source.lines[frame.line - 1 : frame.line]).strip() if source else ""
        name = re.sub(r"^torch_dynamo_resume_in_(.*?)_at_\d+$", r"\1", frame.function)
        function = None if name.startswith("<") else name
        if source and source.count is not None:
            return Place(source.count, None, frame.line, function, text)
        if frame.file.startswith("<timed"):
            return Place(self._span.count, None, frame.line, function, text)
        file = os.path.abspath(frame.file) if os.path.isfile(frame.file) else None
        return Place(None, file, frame.line, function, text)

    def of_block(self, block: LiveBlock) -> Site:
        key = block.stack, block.started_by
        if key not in self._sites:
            own = self._own_lines(block.stack)
            if stacks.is_on_autograds_thread(block.stack):
                own += self._call_to_backward(block.started_by)
            caller = own[-1] if own and own[-1] != own[0] else None
            self._sites[key] = Site(own[0], caller) if own else Site()
        return self._sites[key]

    def _source(self, file: str) -> Source | None:
        """`%%time` compiles its code under a name that has no text."""
        if file not in self._files:
            found = self._sources.of_file(file)
            if found is None and file.startswith("<timed"):
                found = Source("", re.sub(r"\A(\s*%%.*\n)+", "", self._span.source))
            self._files[file] = found
        return self._files[file]

    def _own_frames(self, stack: Stack) -> list[Frame]:
        """What called the watched code is no part of it."""
        homes = [n + 1 for n, f in enumerate(stack) if (f.file, f.function) == self._span.home]
        ends = homes or [n for n, frame in enumerate(stack) if _runs_a_cell(frame)]
        return [frame for frame in stack[: max(ends, default=None)] if _is_users(frame.file)]

    def _own_lines(self, stack: Stack) -> list[Place]:
        """Innermost first. Generated code, such as a dataclass's `__init__`, has no text."""
        places = [self.of_frame(frame) for frame in self._own_frames(stack)]
        places = [p for p in places if not p.source.startswith("get_ipython().run_cell_magic(")]
        return [each for each in places if each.source] or places

    def _call_to_backward(self, before: Stack) -> list[Place]:
        """Autograd's thread has no stack. But a pass begins by allocating its first gradient,
        unless it is given one. Then the call is known only if there is just one nearby."""
        if before and stacks.starts_a_backward_pass(before[0]):
            return self._own_lines(before)
        own = self._own_frames(before)
        for depth, frame in enumerate(own):
            calls = self._backward_calls_beside(frame)
            if len(calls) == 1 or frame.line in calls:
                call = frame if frame.line in calls else frame._replace(line=calls.pop())
                return [self.of_frame(each) for each in (call, *own[depth + 1 :])]
        return []

    def _backward_calls_beside(self, frame: Frame) -> set[int]:
        """Their lines, in the frame's own function or cell."""
        if (source := self._source(frame.file)) is None:
            return set()
        function = SourceLine(source, frame.line).function
        calls = (node for node in ast.walk(source.tree) if is_method_call(node, "backward", "grad"))
        return {n.lineno for n in calls if SourceLine(source, n.lineno).function is function}
