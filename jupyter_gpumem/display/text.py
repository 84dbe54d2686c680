"""A document as text for a terminal."""

from collections.abc import Iterator

from ..units import size
from . import text_chart
from .document import Bar, Block, Code, Document, Table, Text

_WIDTH = 60
_FILLS = {
    "allocated": "█",
    "cached": "▓",
    "overhead": "▒",
    "other_processes": "░",
    "driver": "#",
    "unattributed": "?",
    "free": "·",
    "parameters": "█",
    "gradients": "▓",
    "optimizer_state": "▒",
    "activations": "░",
    "backward": "<",
    "optimizer_step": "+",
    "workspaces": "#",
    "earlier": "=",
    "other": "o",
    "unknown": "?",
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
        yield from [""] * block.spaced
        yield ("  " if block.indented else "") + printable(block.text)
    elif isinstance(block, Code):
        yield from (f"     {printable(line)}" for line in block.text.split("\n"))
    elif isinstance(block, Table):
        yield from _table(block)
    elif isinstance(block, Bar):
        yield from _bar(block)
    else:
        yield from text_chart.lines(block)


def _table(table: Table) -> Iterator[str]:
    from wcwidth import wcswidth  # its tables are slow to import

    rows = [[printable(cell) for cell in row] for row in (table.titles, *table.rows) if row]
    widths = [max(wcswidth(cell) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for cell, width, style in zip(row, widths, table.styles, strict=True):
            padding = " " * (min(width, _WIDEST_ALIGNED) - wcswidth(cell))
            if width:
                cells.append(padding + cell if style == "number" else cell + padding)
        yield "  " + "  ".join(cells)


def _bar(bar: Bar) -> Iterator[str]:
    total = sum(part.bytes or 0 for part in bar.parts)
    if total:
        drawn, so_far = "", 0
        for part in bar.parts:
            so_far += part.bytes or 0
            drawn = drawn.ljust(round(so_far / total * _WIDTH), _FILLS[part.key])
        yield f"  [{drawn}]"
    rows = [(_FILLS[p.key], size(p.bytes), p.label, p.note) for p in bar.parts]
    yield from _table(Table(("text", "number", "text", "text"), rows))
