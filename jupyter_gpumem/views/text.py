"""A document as text for a terminal."""

import unicodedata
from collections.abc import Iterator

from ..units import size
from .document import Bar, Block, Document, Plot, Table, Text, thinned

_WIDTH = 60
_LEVELS = " ▁▂▃▄▅▆▇█"
_FILLS = {
    "allocated": "█",
    "cached": "▓",
    "overhead": "▒",
    "other_processes": "░",
    "driver": "#",
    "unattributed": "?",
    "free": "·",
}
_WIDEST_ALIGNED = 64


def printable(text: str) -> str:
    """Spell out control characters, with which a name could redraw or reorder the screen."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def render(document: Document) -> str:
    return "\n".join(line.rstrip() for block in document.blocks for line in _lines(block))


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Text):
        yield "  " * block.indented + printable(block.text)
    elif isinstance(block, Table):
        yield from _table(block)
    elif isinstance(block, Bar):
        yield from _bar(block)
    else:
        yield from _plot(block)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _table(table: Table) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in (table.titles, *table.rows) if row]
    columns = (map(_width, column) for column in zip(*rows, strict=True))
    widths = [min(_WIDEST_ALIGNED, max(column)) for column in columns]
    for row in rows:
        cells = []
        for cell, width, style in zip(row, widths, table.styles, strict=True):
            padding = " " * (width - _width(cell))
            cells += [padding + cell if style == "number" else cell + padding] if width else []
        yield "  " + "  ".join(cells)


def _bar(bar: Bar) -> Iterator[str]:
    total = sum(part.bytes or 0 for part in bar.parts)
    drawn, so_far = "", 0
    for part in bar.parts if total else ():
        so_far += part.bytes or 0
        drawn = drawn.ljust(round(so_far / total * _WIDTH), _FILLS[part.key])
    if drawn:
        yield f"  [{drawn}]"
    rows = [(_FILLS[p.key], size(p.bytes), p.label, p.note) for p in bar.parts]
    yield from _table(Table(("text", "number", "text", "text"), rows))


def _plot(plot: Plot) -> Iterator[str]:
    top = max(plot.peaks) or 1
    rows = {"peak ": plot.peaks, "level": plot.levels}
    for label, values in rows.items() if plot.peaks != plot.levels else [("level", plot.levels)]:
        steps = (-(-value * 8 // top) for value in thinned(values, _WIDTH))
        yield f"  {label} |{''.join(_LEVELS[step] for step in steps)}|"
    yield f"  {printable(plot.caption)}"
