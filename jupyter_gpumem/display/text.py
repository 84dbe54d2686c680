"""Render a document as text, for a terminal or a notebook's plain output."""

from collections.abc import Iterator, Sequence

from ..units import round_size, size
from .document import Bar, Block, Chart, Code, Document, Entry, Table, Text, thinned

_BAR_WIDTH = 60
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
_WIDEST_ALIGNED = 64  # A longer cell sticks out, so that it does not widen every row.

_CHART_WIDTH = 64
_ROWS_PER_TICK = 2
_FRONT_FILLS = " ▁▂▃▄▅▆▇█"  # The index is the height, in eighths of a row.
_BACK_FILL = "░"
_LIMIT_FILL = "-"


def printable(text: str) -> str:
    """Spell out control characters, with which a name could redraw or reorder the screen."""
    if text.isprintable():
        return text
    characters = []
    for character in text:
        if character.isprintable():
            characters.append(character)
        else:
            characters.append(character.encode("unicode_escape").decode())
    return "".join(characters)


def render(document: Document) -> str:
    lines = []
    for block in document.blocks:
        for line in _lines(block):
            lines.append(line.rstrip())
    return "\n".join(lines)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Text):
        if block.spaced:
            yield ""
        indent = "  " if block.indented else ""
        yield indent + printable(block.text)
    elif isinstance(block, Code):
        for line in block.text.split("\n"):
            yield f"     {printable(line)}"
    elif isinstance(block, Entry):
        name = f"`{block.name}`: " if block.name else ""
        yield ""
        yield printable(f"{block.size}  {name}{block.description}  {block.origin}")
    elif isinstance(block, Table):
        yield from _table(block)
    elif isinstance(block, Bar):
        yield from _bar(block)
    else:
        yield from _chart(block)


def _table(table: Table) -> Iterator[str]:
    # wcwidth is slow to import, and many outputs have no table.
    from wcwidth import wcswidth

    rows = []
    for row in (table.titles, *table.rows):
        if row:
            rows.append([printable(cell) for cell in row])
    widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for cell, width, style in zip(row, widths, table.styles, strict=True):
            if width == 0:
                continue
            padding = " " * (min(width, _WIDEST_ALIGNED) - wcswidth(cell))
            if style == "number":
                cells.append(padding + cell)
            else:
                cells.append(cell + padding)
        yield "  " + "  ".join(cells)


def _bar(bar: Bar) -> Iterator[str]:
    total = bar.total()
    if total:
        drawn = ""
        bytes_so_far = 0
        for part in bar.parts:
            bytes_so_far += part.bytes or 0
            drawn = drawn.ljust(round(bytes_so_far / total * _BAR_WIDTH), _FILLS[part.key])
        yield f"  [{drawn}]"
    legend = [(_FILLS[part.key], size(part.bytes), part.label, part.note) for part in bar.parts]
    yield from _table(Table(("text", "number", "text", "text"), legend))


def _chart(chart: Chart) -> Iterator[str]:
    front = _columns(chart.front.values, chart.has_gaps)
    back = _columns(chart.back.values, chart.has_gaps)
    width = len(front)
    sizes = chart.size_ticks()
    bytes_per_row = sizes[1] / _ROWS_PER_TICK
    margin = max(len(round_size(tick)) for tick in sizes) + 2
    indent = " " * (margin + 2)

    yield _legend(chart)
    yield indent + _peak_mark(*chart.mark, width)
    for row in reversed(range((len(sizes) - 1) * _ROWS_PER_TICK)):
        floor = row * bytes_per_row
        has_the_limit = chart.limit and floor < chart.limit <= floor + bytes_per_row
        blank = _LIMIT_FILL if has_the_limit else " "
        drawn = ""
        for front_bytes, back_bytes in zip(front, back, strict=True):
            front_height = (front_bytes - floor) / bytes_per_row
            back_height = (back_bytes - floor) / bytes_per_row
            drawn += _chart_character(front_height, back_height, blank)
        tick, rows_above_tick = divmod(row + 1, _ROWS_PER_TICK)
        if rows_above_tick:
            yield f"{'':>{margin}} │{drawn}"
        else:
            yield f"{round_size(sizes[tick]):>{margin}} ┤{drawn}"
    yield f"{'0':>{margin}} └{'─' * width}"
    yield indent + _x_labels(chart.ticks, width)


def _legend(chart: Chart) -> str:
    entries = [chart.title, f"█ {chart.front.label}", f"{_BACK_FILL} {chart.back.label}"]
    if chart.limit:
        entries.append(f"{_LIMIT_FILL * 2} limit, {round_size(chart.limit)}")
    return "  " + "   ".join(entries)


def _columns(values: Sequence[int], has_gaps: bool) -> list[int]:
    """Thin or stretch the values to about the chart's width, one for each character."""
    characters_per_value = max(1, _CHART_WIDTH // len(values))
    columns = []
    for value in thinned(values, _CHART_WIDTH):
        columns += [value] * characters_per_value
        if has_gaps and characters_per_value > 1:
            columns[-1] = 0
    return columns


def _chart_character(front_height: float, back_height: float, blank: str) -> str:
    """The heights are measured in rows, from the bottom of the row that is being drawn."""
    if front_height > 0:
        eighths = max(1, min(8, round(front_height * 8)))
        return _FRONT_FILLS[eighths]
    if back_height > 0.25:
        return _BACK_FILL
    return blank


def _peak_mark(position: float, label: str, width: int) -> str:
    """The label goes to the left of the arrow if there is room for it."""
    column = min(width - 1, int(position * width))
    if column > len(label) + 1:
        return f"{label} ▼".rjust(column + 1)
    return " " * column + f"▼ {label}"


def _x_labels(ticks: Sequence[tuple[float, str]], width: int) -> str:
    """A label that would touch the previous one is left out."""
    line = ""
    for position, label in ticks:
        start = max(0, round(position * width - len(label) / 2))
        if not line or start > len(line):
            line = line.ljust(start) + label
    return line
