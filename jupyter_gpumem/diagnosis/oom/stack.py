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
from ...interpreter.source import Source, SourceLine, identifier
from ...tracking.failure import Failure, Position, position_of
from ..code import liveness
from ..code.flow import Flow, Site, is_a_target
from ..code.liveness import Liveness, Mention, UserCode
from ..code.notebook import Notebook


class Call(NamedTuple):
    """One running call."""

    position: Position
    frame: FrameType | None  # The frames of an error that was caught have gone.
    place: SourceLine | None  # Only the user's own calls have a place.

    @property
    def name(self) -> str:
        name = self.position.code.co_name
        if name.startswith("<cell line:"):  # IPython 7 gives a cell's code this name.
            return "<module>"
        return name

    @property
    def package(self) -> str:
        return self.position.module.partition(".")[0]

    @property
    def locals(self) -> dict[str, Any]:
        """They are read anew each time, since a kept reference would upset the heap's counts."""
        if self.frame is None:
            return {}
        return local_variables(self.frame)

    @property
    def variables(self) -> dict[str, Any]:
        """These are the globals for a cell or a script, and the locals for a function."""
        if self.frame and self.name == "<module>":
            return self.frame.f_globals
        return self.locals

    @property
    def owner(self) -> Any:
        """The `self` of a method."""
        if self.frame is None:
            return None
        return first_argument(self.frame)


class Stack:
    """The running calls, with the outermost first."""

    def __init__(
        self,
        errors: Sequence[BaseException],
        failure: Failure,
        snapshot: HeapSnapshot,
        notebook: Notebook,
    ) -> None:
        self.namespace = snapshot.namespace
        self.notebook = notebook
        self.user_code = UserCode(self.namespace, notebook)
        self._callbacks = snapshot.callbacks()
        self.calls: list[Call] = []
        self.user_calls: list[tuple[Call, SourceLine]] = []
        self.places: list[SourceLine] = []
        for position, frame in _positions_and_frames(errors, failure):
            call = Call(position, frame, self._users_place(position))
            self.calls.append(call)
            if call.place:
                self.user_calls.append((call, call.place))
                self.places.append(call.place)

    def _users_place(self, position: Position) -> SourceLine | None:
        if libraries.is_library_file(position.code.co_filename):
            return None
        place = self.notebook.place(position.code, position.line)
        if place and place.statements:
            return place
        return None

    @property
    def has_frames(self) -> bool:
        return bool(self.calls and self.calls[-1].frame)

    @property
    def innermost_place(self) -> SourceLine | None:
        return self.places[-1] if self.places else None

    def calls_of(self, *functions: str) -> list[Call]:
        calls = []
        for call in self.calls:
            if call.name in functions:
                calls.append(call)
        return calls

    def has(self, *functions: str) -> bool:
        return bool(self.calls_of(*functions))

    def owners(self) -> list[Any]:
        return [call.owner for call in self.calls]

    @cached_property
    def cell(self) -> SourceLine | None:
        """The line of the running cell, or of the script."""
        for call, place in self.user_calls:
            if call.name == "<module>":
                return place
        return None

    @cached_property
    def running(self) -> list[Site]:
        return running_statements(self.places)

    def value_of(self, site: Site) -> Any:
        """Look up a variable, or an attribute or an item of one, without running any code."""
        source, node = site
        if isinstance(node, ast.Name):
            return self._value_of_variable(source, node)
        name = identifier(node)
        if not name or not isinstance(node, ast.Attribute | ast.Subscript):
            return MISSING
        owner = self.value_of(Site(source, node.value))
        if owner is MISSING:
            return MISSING
        for member in members(owner):
            if member.word == f".{name}" or member.has_key(name):
                return member.value
        return MISSING

    def _value_of_variable(self, source: Source, node: ast.Name) -> Any:
        function = self.flow.variable(source, node).scope
        fallback = MISSING
        if function is None:
            fallback = self.namespace.get(node.id, MISSING)
        for call, place in reversed(self.user_calls):
            if place.function is function:
                return call.variables.get(node.id, fallback)
        return fallback

    def values_in(self, source: Source, node: ast.AST) -> Iterator[tuple[str, Any]]:
        """Yield the code and value of each variable and attribute in a statement or its header."""
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.stmt) or is_a_target(part):
                continue
            value = self.value_of(Site(source, part))
            if value is not MISSING:
                yield ast.unparse(part), value
            yield from self.values_in(source, part)

    def places_of(self, code: CodeType) -> set[SourceLine]:
        places = set()
        for _, _, line in code.co_lines():
            place = line and self.notebook.place(code, line)
            if place:
                places.add(place)
        return places

    @cached_property
    def flow(self) -> Flow:
        """The flow of values through the cell, and all the user's functions that it may call."""
        bodies = [Site(place.source, place.function or place.source.tree) for place in self.places]
        for code in (*self.user_code.functions_of(self.on_a_rerun.read), *self._callbacks):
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
        """Find what the statements, the hooks and the running functions do with the variables."""
        uses = liveness.of_statements(statements, failed_line, self.user_code.expand)
        for mention in self._indirect_mentions:
            # A hook cannot need the old value of a variable that the cell has already reassigned.
            if uses.replaced.get(mention.name, failed_line + 1) > failed_line:
                liveness.note_use(uses, mention)
        return uses

    @cached_property
    def _indirect_mentions(self) -> set[Mention]:
        """The variables used by code that the cell may run without naming it."""
        codes = [call.position.code for call, _ in self.user_calls]
        mentions = self.user_code.mentioned_by([*self._callbacks, *codes])
        # Under `%run -i`, a script's own statements use the notebook's variables too.
        for call, place in self.user_calls[1:]:
            if call.name == "<module>" and call.variables is self.namespace:
                mentions.update(liveness.mentions(place.source.tree))
        return mentions


def running_statements(places: Sequence[SourceLine]) -> list[Site]:
    """List the statements that these lines are in, each before those inside it."""
    sites = []
    for place in places:
        for statement in place.statements_in_scope:
            sites.append(Site(place.source, statement))
    return sites


def local_values(calls: Sequence[Call]) -> list[Any]:
    values: list[Any] = []
    for call in calls:
        values += call.locals.values()
    return values


def _positions_and_frames(
    errors: Sequence[BaseException], failure: Failure
) -> list[tuple[Position, FrameType | None]]:
    """An error that was raised from another has the outer frames, and that one has the inner."""
    entries: list[tuple[FrameType, int]] = []
    for error in errors:
        entries += traceback.walk_tb(error.__traceback__)
    frames = list(dict(entries))
    recorded = {position.code for position in failure.positions}
    shared = recorded.intersection(frame.f_code for frame in frames)
    if entries and len(shared) < 2:
        return [(position_of(frame, line), frame) for frame, line in entries]
    # The failure's own lines are better, since they are from before any `finally` or `except` ran.
    return [(position, _take_frame(frames, position.code)) for position in failure.positions]


def _take_frame(frames: list[FrameType], code: CodeType) -> FrameType | None:
    for frame in frames:
        if frame.f_code is code:
            frames.remove(frame)
            return frame
    return None
