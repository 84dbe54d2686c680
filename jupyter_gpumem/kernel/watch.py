"""`%%gpuwatch`. Its line is taken out of the cell, and the tracker's hooks do the watching, so
the cell's result, `await` and error status are IPython's own."""

import re
from typing import NamedTuple

from ..errors import GpumemError

_FIRST_LINE = re.compile(r"\s*%%gpuwatch(?:[ \t]+([^\n]*))?\r?(?:\n|$)")


class Options(NamedTuple):
    lines: bool
    json: bool


def read_options(line: str) -> Options:
    from ..commands import Parser

    flags = {"--lines": {"action": "store_true"}}
    parser = Parser("%%gpuwatch", "Report this cell's GPU memory in detail", flags)
    return Options(**parser.read(line.partition("#")[0].split()))


def options_of(source: str) -> Options | None:
    """None unless the cell starts with a well-formed `%%gpuwatch` line."""
    found = _FIRST_LINE.match(source)
    if found is None:
        return None
    from ..commands import HelpWanted

    try:
        return read_options(found[1] or "")
    except (GpumemError, HelpWanted):
        return None  # the magic itself will say what is wrong


def strip_magic(lines: list[str]) -> list[str]:
    if not lines or options_of(lines[0]) is None:
        return lines
    start = next((i for i, line in enumerate(lines) if i and line.strip()), len(lines))
    return lines[start:] or ["\n"]
