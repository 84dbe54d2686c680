"""Start and end the spill of a cell that begins with `%%gpuspill`.

The hooks remove that line. IPython then runs the cell as usual, so its result, its top-level
`await` and its error status are unchanged.
"""

import contextlib
import re
import threading
from typing import TYPE_CHECKING, Any

from ...errors import GpumemError, first_line
from ...interpreter import interrupts
from ...interpreter.collector import first_use
from ...tracking.span import Span
from ..parsing import HelpWanted, Parser
from .frontend import ShellFrontend
from .wake_hook import NotRun

if TYPE_CHECKING:
    from ...session.spill_block import SpillBlock

_FIRST_LINE = re.compile(r"\s*%%gpuspill(?:[ \t]+([^\n]*))?\r?(?:\n|$)")


def wants_json(line: str) -> bool:
    """Parse the flags of `%%gpuspill`."""
    parser = Parser("%%gpuspill", "Run a cell that needs more than the GPU has", {})
    without_comment = line.partition("#")[0]
    return bool(parser.read(without_comment.split())["json"])


def flags_of(source: str) -> str | None:
    """Return the cell's flags, or None unless it starts with a valid `%%gpuspill` line."""
    match = _FIRST_LINE.match(source)
    if match is None:
        return None
    flags = match[1] or ""
    try:
        wants_json(flags)
    except (GpumemError, HelpWanted):
        return None  # The magic itself will say what is wrong.
    return flags


class SpillHook:
    """It is one of the shell's AST transformers from a `%%gpuspill` line until that cell starts.

    Only a transformer can keep a cell from starting. It comes after the one that resumes parked
    tensors, so those are back by then.
    """

    def __init__(self, frontend: ShellFrontend) -> None:
        self._frontend = frontend
        self._waiting: Span | None = None
        self._running: tuple[Span, SpillBlock] | None = None

    def before_cell(self, span: Span, flags: str) -> None:
        span.prints_json |= wants_json(flags)
        self._stop_waiting()
        self._waiting = span
        self._frontend.shell.ast_transformers.append(self)

    def visit(self, tree: Any) -> Any:
        span = self._waiting
        if span is None or span.thread != threading.get_ident():
            return tree
        self._stop_waiting()
        if self._running and self._running[0] is span:
            return tree
        with first_use():
            from ...session.spill_block import SpillBlock

        block = SpillBlock(self._frontend.session, span.prints_json)
        try:
            self._running = span, block.__enter__()
            return tree
        except Exception as error:  # IPython would drop a transformer that raised this.
            problem = first_line(error)
        except KeyboardInterrupt:
            problem = "It was interrupted."
        raise NotRun(f"This cell was not run. {problem}")

    def after_cell(self, span: Span, error: BaseException | None) -> None:
        if self._waiting is span:
            self._stop_waiting()
        if self._running and self._running[0] is span:
            with interrupts.deferred():
                _, block = self._running
                self._running = None
                block.__exit__(None, error, None)

    def remove(self) -> None:
        self._stop_waiting()
        if self._running:
            self.after_cell(self._running[0], None)

    def _stop_waiting(self) -> None:
        self._waiting = None
        with contextlib.suppress(ValueError):
            self._frontend.shell.ast_transformers.remove(self)
