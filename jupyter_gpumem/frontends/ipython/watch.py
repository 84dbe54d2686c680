"""Parse the `%%gpuwatch` line of a cell.

The hooks remove that line and watch the cell themselves. IPython then runs the cell as usual, so
its result, its top-level `await` and its error status are unchanged.
"""

import re
from typing import NamedTuple

from ...errors import GpumemError
from ...session.commands import flags
from ..parsing import HelpWanted, Parser

_FIRST_LINE = re.compile(r"\s*%%gpuwatch(?:[ \t]+([^\n]*))?\r?(?:\n|$)")


class Options(NamedTuple):
    """The flags of `%%gpuwatch`."""

    lines: bool
    layers: bool
    json: bool


def read_options(line: str) -> Options:
    summary = "Report this cell's GPU memory in detail"
    parser = Parser("%%gpuwatch", summary, flags("--lines", "--layers"))
    without_comment = line.partition("#")[0]
    return Options(**parser.read(without_comment.split()))


def options_of(source: str) -> Options | None:
    """Return the cell's flags, or None unless it starts with a valid `%%gpuwatch` line."""
    match = _FIRST_LINE.match(source)
    if match is None:
        return None
    try:
        return read_options(match[1] or "")
    except (GpumemError, HelpWanted):
        return None  # The magic itself will say what is wrong.
