"""Charge allocations to the source lines of cells, by reading the counters between lines."""

import linecache
import sys
from itertools import dropwhile
from types import FrameType
from typing import Any

from ..pytorch import allocator
from ..results.cells import Line

_Place = tuple[str, int, str]  # file, line, function


class LineTracer:
    """Traces the code that was typed into cells. A library's work counts for the calling line."""

    def __init__(self, namespace: dict[str, Any], source: str) -> None:
        self._body = list(
            dropwhile(lambda line: line.strip()[:2] in ("", "%%"), source.split("\n"))
        )
        self._namespace = namespace
        self._totals: dict[_Place, list[int]] = {}  # hits, bytes allocated and net bytes
        self._stack: list[_Place | None] = []
        self._last = _read()

    @staticmethod
    def obstacle() -> str | None:
        if sys.gettrace():
            return "a debugger or a coverage tool is tracing this thread"
        if allocator.devices() and not allocator.can_sample():
            return "this allocator's counters cannot be read between lines"
        return None

    def start(self) -> None:
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def lines(self) -> tuple[Line, ...]:
        found = []
        for (file, number, function), (hits, allocated, net) in self._totals.items():
            if allocated or net:
                text = linecache.getline(file, number) or self._line_of_body(number)
                name = None if function == "<cell>" else function
                found.append(Line(number, name, text.strip(), hits, allocated, net))
        return tuple(sorted(found, key=lambda each: (-each.net, -each.allocated)))

    def _line_of_body(self, number: int) -> str:
        """For code that has no file, as when `%%time` has compiled it."""
        return self._body[number - 1] if 0 < number <= len(self._body) else ""

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        if frame.f_globals is not self._namespace:
            return None
        self._charge()
        resumed = frame.f_lasti > 0  # a generator or coroutine goes on in mid-line
        self._stack.append(_place(frame) if resumed else None)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, arg: object) -> Any:
        self._charge()
        if event == "line" and self._stack:
            place = self._stack[-1] = _place(frame)
            self._totals.setdefault(place, [0, 0, 0])[0] += 1
        elif event == "return" and self._stack:
            self._stack.pop()
        return self._on_event

    def _charge(self) -> None:
        before, self._last = self._last, _read()
        if self._stack and self._stack[-1] and self._last != before:
            totals = self._totals.setdefault(self._stack[-1], [0, 0, 0])
            totals[1] += max(0, self._last[0] - before[0])
            totals[2] += self._last[1] - before[1]


def _place(frame: FrameType) -> _Place:
    name = frame.f_code.co_name
    return frame.f_code.co_filename, frame.f_lineno, "<cell>" if name[0] == "<" else name


def _read() -> tuple[int, int]:
    """Bytes ever allocated and bytes allocated now, over all cards."""
    total = allocator.total(allocator.counters() if allocator.can_sample() else [])
    return total.turnover, total.allocated
