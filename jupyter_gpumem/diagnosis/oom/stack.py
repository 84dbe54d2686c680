"""The calls that were running at the failure, and the user's code behind them."""

import ast
import traceback
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...holders.members import members
from ...holders.snapshot import HeapSnapshot
from ...interpreter import libraries
from ...interpreter.frame_locals import first_argument, local_variables
from ...interpreter.objects import MISSING
from ...interpreter.source import Place, Source, identifier
from ...tracking.failure import Failure, Position, position_of
from ..code import liveness
from ..code.flow import Flow, Site
from ..code.liveness import Access, Liveness, Mention
from ..code.notebook import Notebook
from ..code.user_code import UserCode


class Call(NamedTuple):
    """One call. That of an error which was caught has no frame any more."""

    position: Position
    frame: FrameType | None
    place: Place | None  # Only the user's own calls have one.

    @property
    def name(self) -> str:
        name = self.position.code.co_name
        return "<module>" if name.startswith("<cell line:") else name  # IPython 7 names it so.

    @property
    def package(self) -> str:
        return self.position.module.partition(".")[0]

    @property
    def locals(self) -> dict[str, Any]:
        """They are read anew each time, since a kept reference would upset the heap's counts."""
        return local_variables(self.frame) if self.frame else {}

    @property
    def owner(self) -> Any:
        """The `self` of a method."""
        return first_argument(self.frame) if self.frame else None


class Stack:
    """From the outermost call."""

    def __init__(
        self,
        errors: Sequence[BaseException],
        failure: Failure,
        snapshot: HeapSnapshot,
        notebook: Notebook,
    ) -> None:
        self.namespace, self.notebook = snapshot.namespace, notebook
        self.code = UserCode(self.namespace, notebook)
        self._callbacks = snapshot.callbacks()
        self.calls = [self._call(*pair) for pair in _frames_or_positions(errors, failure)]
        self.users = [(call, call.place) for call in self.calls if call.place]

    def _call(self, position: Position, frame: FrameType | None) -> Call:
        is_users = not libraries.is_library_file(position.code.co_filename)
        place = self.notebook.place(position.code, position.line) if is_users else None
        return Call(position, frame, place if place and place.statements else None)

    @property
    def has_frames(self) -> bool:
        return bool(self.calls and self.calls[-1].frame)

    def has(self, *functions: str) -> bool:
        return any(call.name in functions for call in self.calls)

    @cached_property
    def cell(self) -> Place | None:
        """The line of the running cell, or of the script."""
        places = [place for call, place in self.users if call.name == "<module>"]
        return places[0] if places else None

    @cached_property
    def running(self) -> list[Site]:
        """The user's statements that were running, each before those inside it."""
        return [Site(p.source, node) for _, p in self.users for node in p.statements_in_scope]

    def variables(self, call: Call) -> dict[str, Any]:
        return call.frame.f_globals if call.frame and call.name == "<module>" else call.locals

    def value_of(self, site: Site) -> Any:
        """What a variable, or an attribute or an item of one, is now. It runs no code."""
        source, node = site
        if isinstance(node, ast.Name):
            function, _ = self.flow.variable(source, node)
            calls = [call for call, place in self.users if place.function is function]
            scope = self.variables(calls[-1]) if calls else {}
            return scope.get(node.id, MISSING if function else self.namespace.get(node.id, MISSING))
        if isinstance(node, ast.Attribute | ast.Subscript) and identifier(node):
            owner = self.value_of(Site(source, node.value))
            for member in () if owner is MISSING else members(owner):
                if member.word == f".{identifier(node)}" or member.has_key(identifier(node)):
                    return member.value
        return MISSING

    def values_in(self, source: Source, node: ast.AST) -> Iterator[tuple[str, Any]]:
        """With their code, for the variables and attributes in a statement or its header."""
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.stmt) or type(getattr(part, "ctx", None)) is ast.Store:
                continue
            if (value := self.value_of(Site(source, part))) is not MISSING:
                yield ast.unparse(part), value
            yield from self.values_in(source, part)

    def lines_of(self, code: CodeType) -> set[tuple[Source, int]]:
        places = (self.notebook.place(code, line) for _, _, line in code.co_lines() if line)
        return {place for place in places if place}

    @cached_property
    def flow(self) -> Flow:
        """Over the cell, and all the user's functions that it may call."""
        bodies = [Site(p.source, p.function or p.source.tree) for _, p in self.users]
        for code in (*self.code.behind(self.on_a_rerun.read), *self._callbacks):
            place = self.notebook.end_of(code)
            if place and place.statements:
                bodies.append(Site(place.source, place.function or place.statements[-1]))
        return Flow(dict.fromkeys(bodies))

    @cached_property
    def on_a_rerun(self) -> Liveness:
        """What the cell does with the variables when it is run again."""
        if self.cell is None:
            return Liveness(set(self.namespace), {}, set(self.namespace))
        return self.liveness(self.cell.source.tree.body, self.cell.line)

    def liveness(self, statements: list[ast.stmt], failed_line: int) -> Liveness:
        """Of the notebook's variables, for which hooks and the running functions count too."""
        found = liveness.of_statements(statements, failed_line, self.code.expand)
        for name, access in self._of_unnamed_code:
            # A hook cannot need the old value of a variable that the cell has already reassigned.
            if found.replaced.get(name, failed_line + 1) > failed_line:
                found.replaced.pop(name, None)
                found.mentioned.add(name)
                found.read.update([name] if access is Access.READ else [])
        return found

    @cached_property
    def _of_unnamed_code(self) -> set[Mention]:
        """Under `%run -i`, a script's own statements use the notebook's variables too."""
        codes: list[CodeType] = [call.position.code for call, _ in self.users]
        found = self.code.mentioned_by([*self._callbacks, *codes])
        for call, place in self.users[1:]:
            if call.name == "<module>" and self.variables(call) is self.namespace:
                found.update(liveness.mentions(place.source.tree))
        return found


def _frames_or_positions(
    errors: Sequence[BaseException], failure: Failure
) -> list[tuple[Position, FrameType | None]]:
    """An error that was raised from another has the outer frames, and that one has the inner."""
    walked = [pair for error in errors for pair in traceback.walk_tb(error.__traceback__)]
    frame_of = {frame.f_code: frame for frame, _ in walked}
    codes = [position.code for position in failure.positions]
    if len(set(codes) & frame_of.keys()) < 2 and walked:
        return [(position_of(frame, line), frame) for frame, line in walked]
    # The failure's own lines are those from before any `finally` or `except` ran.
    waiting = list(dict.fromkeys(frame for frame, _ in walked))
    found: list[tuple[Position, FrameType | None]] = []
    for position in failure.positions:
        frame = next((each for each in waiting if each.f_code is position.code), None)
        waiting = [each for each in waiting if each is not frame]
        found.append((position, frame))
    return found
