"""The first line of `%%gpuwatch`. The hooks take it out of the cell and do the watching, so the
cell's result, `await` and error status are IPython's own."""

import re
from typing import NamedTuple

from ...errors import GpumemError
from ...session.commands import flags
from ..parsing import HelpWanted, Parser

_FIRST_LINE = re.compile(r"\s*%%gpuwatch(?:[ \t]+([^\n]*))?\r?(?:\n|$)")


class Options(NamedTuple):
    """Its flags."""

    lines: bool
    layers: bool
    json: bool


def read_options(line: str) -> Options:
    summary = "Report this cell's GPU memory in detail"
    parser = Parser("%%gpuwatch", summary, flags("--lines", "--layers"))
    return Options(**parser.read(line.partition("#")[0].split()))


def options_of(source: str) -> Options | None:
    """None unless the cell starts with a well-formed `%%gpuwatch` line."""
    found = _FIRST_LINE.match(source)
    if found is None:
        return None
    try:
        return read_options(found[1] or "")
    except (GpumemError, HelpWanted):
        return None  # The magic itself will say what is wrong.
