"""Listen to what a cell's shell commands print, since an error there raises nothing here."""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

from ...pytorch import runtime
from ...pytorch.patches import Patch
from ...tracking.span import Span

_RUNS_A_COMMAND = re.compile(r"^\s*(!|%%(bash|sh|script)\b)", re.MULTILINE)
_LONGEST_WRITE = 20_000


def listen(span: Span) -> None:
    """Record the output until the span ends, if this kernel could be in a command's way."""
    if not runtime.started() or not _RUNS_A_COMMAND.search(span.source):
        return

    def write(original: Callable[[str], Any], text: str) -> Any:
        if type(text) is str:
            span.printed.append(text[-_LONGEST_WRITE:])
        return original(text)

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):  # A terminal's stream takes no patch.
            span.at_the_end.callback(Patch(stream, "write", write).remove)
