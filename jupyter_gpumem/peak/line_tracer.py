"""Charge allocations to the user's source lines, by reading the counters between lines."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..interpreter import frames
from ..pytorch import allocator
from ..pytorch.allocator import Counters
from ..pytorch.peaks import PeakRecorder
from ..pytorch.stacks import Frame
from . import uncompiled

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


@dataclass(slots=True)
class LineTotals:
    """Over all the hits of one line, and all cards."""

    hits: int = 0
    allocated: int = 0
    net: int = 0
    peak: int = 0  # the most that one run of it rose above the level at its start


@dataclass(slots=True)
class _Call:
    line: Frame | None
    net: int = 0  # of that line, since the call was last on another


class LineTracer:
    """Traces the code that has these globals. Other code's work counts for the calling line."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.totals: dict[Frame, LineTotals] = {}
        self._calls: list[_Call] = []
        self._laps = PeakRecorder()
        self._last = allocator.total(self._laps.before)

    @staticmethod
    def obstacle() -> str | None:
        if sys.gettrace():
            return "a debugger or a coverage tool is tracing this thread"
        if allocator.devices() and not allocator.can_sample():
            return "this allocator's counters cannot be read between lines"
        return None

    def start(self) -> None:
        sys.settrace(self._on_call)

    def follow(self, frame: FrameType) -> None:
        """Trace a call that is already running."""
        self._calls.append(_Call(None))
        frame.f_trace = self._on_event

    def stop(self) -> bool:
        """False if it had been stopped already."""
        if was_on := sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in frames.outwards(sys._getframe()):
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        return was_on

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        if frame.f_globals is not self._namespace or frame.f_code.co_name in _COMPREHENSIONS:
            return None
        return self._on_event(frame, event, None)

    def _on_event(self, frame: FrameType, event: str, arg: object) -> Any:
        uncompiled.call(self._note, frame, event)
        return self._on_event

    def _note(self, frame: FrameType, event: str) -> None:
        self._charge()
        if event == "call":
            resumed = frame.f_lasti > 0  # a generator or coroutine goes on in mid-line
            self._calls.append(_Call(_line_of(frame) if resumed else None))
        elif event == "line" and self._calls:
            line = _line_of(frame)
            if line != self._calls[-1].line:
                self._calls[-1] = _Call(line)
            self._totals_of(line).hits += 1
        elif event == "return" and self._calls:
            self._calls.pop()

    def _totals_of(self, line: Frame) -> LineTotals:
        return self.totals.get(line) or self.totals.setdefault(line, LineTotals())

    def _charge(self) -> None:
        now = allocator.total(self._laps.lap()) if allocator.can_sample() else Counters()
        before, self._last = self._last, now
        call = self._calls[-1] if self._calls else None
        has_changed = (now.turnover, now.allocated) != (before.turnover, before.allocated)
        if call and call.line and has_changed:
            totals, taken = self._totals_of(call.line), max(0, now.turnover - before.turnover)
            totals.peak = max(totals.peak, call.net + min(taken, now.peak - before.allocated))
            totals.allocated += taken
            totals.net += now.allocated - before.allocated
            call.net += now.allocated - before.allocated


def _line_of(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
