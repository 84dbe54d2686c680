"""The frames of the error's traceback, and which values the failed code still had a use for."""

import ast
import traceback
from collections.abc import Iterator
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

from ...heap.snapshot import HeapSnapshot
from ...interpreter import frames
from ...interpreter.frame_locals import local_variables
from ...interpreter.objects import is_a
from ..code import liveness
from ..code.liveness import Access, Liveness, Mention
from ..code.source import Place, Source, Sources, called_name
from ..code.user_code import UserCode


class Call(NamedTuple):
    """One frame."""

    frame: FrameType
    place: Place | None  # if it is the user's, and its source can be had

    @property
    def name(self) -> str:
        name = self.frame.f_code.co_name
        return "<module>" if name.startswith("<cell line:") else name  # as older IPython has it

    @property
    def package(self) -> str:
        module = self.frame.f_globals.get("__name__")
        return module.partition(".")[0] if type(module) is str else ""

    @property
    def locals(self) -> dict[str, Any]:
        """Read anew each time: a reference that we kept would upset the heap's counts."""
        return local_variables(self.frame)


class Stack:
    """From the outermost frame."""

    def __init__(
        self, errors: list[BaseException], snapshot: HeapSnapshot, sources: Sources
    ) -> None:
        self.namespace, self.sources = snapshot.namespace, sources
        self.code = UserCode(self.namespace, sources)
        self._of_callbacks = self.code.mentioned_by(snapshot.callbacks())
        self.calls: list[Call] = []
        # An error that was raised from another has the outer frames, and that one the inner.
        for frame, line in (x for each in errors for x in traceback.walk_tb(each.__traceback__)):
            source = self._source_of(frame) if frames.is_users(frame) else None
            self.calls.append(Call(frame, Place(source, line) if source and line else None))
        self.users = [(call, call.place) for call in self.calls if call.place]

    def _source_of(self, frame: FrameType) -> Source | None:
        if source := self.sources.of_file(frame.f_code.co_filename):
            return source
        return self._timed_source() if frame.f_code.co_filename.startswith("<timed") else None

    def _timed_source(self) -> Source | None:
        """`%%time` compiles its last argument without a file."""
        outer = [call.place for call in self.calls if call.place]
        if not outer:
            # IPython 7 catches the error in the magic, so the traceback starts there.
            text = self.calls[-1].locals.get("cell") if self.calls else None
            return self.sources.of_text(text) if type(text) is str else None
        for call in outer[-1].calls():
            body = call.args[-1] if called_name(call) == "run_cell_magic" else None
            if isinstance(body, ast.Constant):
                return Source(outer[-1].source.name, str(body.value))
        return None

    @property
    def place(self) -> Place | None:
        """The innermost line of the user's."""
        return self.users[-1][1] if self.users else None

    @cached_property
    def cell(self) -> Place | None:
        """The line of the running cell."""
        places = [
            place
            for call, place in self.users
            if call.name == "<module>" and call.frame.f_globals is self.namespace
        ]
        return places[-1] if places else None

    def has(self, *functions: str) -> bool:
        return any(call.name in functions for call in self.calls)

    def owners(self, *classes: type) -> list[Any]:
        """The `self` of each method that is running, if it is of one of these classes."""
        return [each for call in self.calls if is_a(each := call.locals.get("self"), *classes)]

    @cached_property
    def on_a_rerun(self) -> Liveness:
        """The variables that the cell reads, and those that it replaces, when it is run again."""
        if self.cell is None:
            return _with(Liveness(set(), {}), self._of_outer_code | self._of_callbacks)
        found = liveness.from_the_start(self.cell, self.code.expand)
        # What the cell has assigned by now, no unnamed code has read in its earlier form.
        by_now = max((each.end_lineno or 0 for each in self.cell.statements[-1:]), default=0)
        done = {name for name, line in found.replaced.items() if line <= by_now}
        return _with(
            found, {m for m in self._of_outer_code | self._of_callbacks if m[0] not in done}
        )

    @cached_property
    def at_the_failure(self) -> Liveness:
        """The same for the rest of the run that failed."""
        found = Liveness(set(), {})
        if self.cell:
            found = liveness.from_here(self.cell, self.code.expand)
        callbacks = self._of_callbacks
        if not self.has("_call_impl", "_engine_run_backward"):  # else a hook may be next
            callbacks = {each for each in callbacks if each[0] not in self.on_a_rerun.replaced}
        return _with(found, self._of_outer_code | callbacks)

    @cached_property
    def _of_outer_code(self) -> set[Mention]:
        """What the running functions mention, and a cell that runs this one, as with `%run -i`."""
        cells = [place for call, place in self.users if call.name == "<module>"]
        if not cells or not all(place.statements for place in cells):
            return {(name, Access.READ) for name in self.namespace}  # there is no telling
        ours = [call for call in self.calls if call.frame.f_globals is self.namespace]
        found = self.code.mentioned_by(
            call.frame.f_code for call in ours if call.name != "<module>"
        )
        for call in ours:
            if call.name == "<module>" and call.place and call.place is not self.cell:
                others = [each for each in call.place.body if each not in call.place.statements]
                found.update(m for each in others for m in liveness.mentions(each))
        return found

    def in_function(self, call: Call) -> Liveness | None:
        """Of the locals of one of the user's functions."""
        function = call.place.function if call.place else None
        if call.place is None or function is None or function.name != call.name:
            return None
        return liveness.from_here(call.place, lambda mention: [mention])

    def live_values(self) -> Iterator[Any]:
        """The locals and variables that the failed code had a use for."""
        for call in self.calls:
            use = self.in_function(call)
            for name, value in call.locals.items():
                if use is None or name not in use.replaced:
                    yield value
            if call.name == "<module>" and call.frame.f_globals is not self.namespace:
                yield from list(call.frame.f_globals.values())
        yield from (self.namespace.get(name) for name in self.at_the_failure.read)

    @cached_property
    def words(self) -> set[str]:
        """The names and attributes in the failed code, which show what it uses already."""
        found = self.code.words_in(self.at_the_failure.read | self.on_a_rerun.read)
        for call, place in self.users:
            found.update(call.frame.f_code.co_names)
            for node in ast.walk(place.function or place.source.tree):
                if isinstance(node, ast.Name | ast.Attribute):
                    found.add(node.id if isinstance(node, ast.Name) else node.attr)
        return found


def _with(found: Liveness, more: set[Mention]) -> Liveness:
    read = found.read | {name for name, access in more if access is Access.READ}
    staying = {name for name, _ in more}
    return Liveness(read, {name: n for name, n in found.replaced.items() if name not in staying})
