"""The footer of one cell, the history of all, and the report of a watched one."""

from collections.abc import Iterator, Sequence

from ..results.cells import Cell, CellDevice, Footer, History, Line, Watched
from ..results.fixes import Wording
from ..units import counted, duration, signed, size
from .document import Block, Document, Plot, Table, Text, cell_name
from .holders import holder_table

_MOST_ROWS = 40
_MOST_LINES = 15


def footer(result: Footer, _: Wording) -> Document:
    lines = [_footer_line(each, result) for each in result.devices]
    return Document([Text(line, "muted") for line in lines])


def _footer_line(device: CellDevice, footer: Footer) -> str:
    free = footer.free.get(device.index)
    change = f"{signed(device.allocated_delta)} → {size(device.allocated)}"
    parts = [
        f"GPU {device.index}  {change} in tensors",
        f"peak {size(device.peak)}",
        "free unknown" if free is None else f"{size(free)} free",
    ]
    if not device.allocated_delta and device.reserved_delta:
        parts.insert(1, f"cache {signed(device.reserved_delta)}")
    if parked := footer.parked.get(device.index):
        parts.append(f"{size(parked)} parked")
    return " · ".join(parts)


def history(result: History, _: Wording) -> Document:
    cells = result.cells
    if not cells:
        return Document([Text("No cell has finished since the extension was loaded.")])
    rows = [row for cell in cells[-_MOST_ROWS:] for row in _rows(cell)]
    titles = ("Cell", "GPU", "Change", "Tensors", "Peak", "Reserved", "RAM", "Source", "")
    blocks: list[Block] = [Table(("text", *("number",) * 6, "code", "text"), rows, titles)]
    if len(cells) > _MOST_ROWS:
        blocks.append(Text(f"The last {_MOST_ROWS} of {len(cells):,}; `--json` has all.", "muted"))
    for index in sorted({device.index for cell in cells for device in cell.devices}):
        blocks.append(_plot(cells, index))
    return Document(blocks)


def _rows(cell: Cell) -> Iterator[Sequence[str]]:
    marks = [f"{each.kind} warning" for each in cell.warnings]
    if not cell.ok:
        marks.insert(0, "failed")
    rest = (signed(cell.host_delta), cell.title, ", ".join(marks))
    name = cell_name(cell.count)
    for d in cell.devices:
        figures = (
            signed(d.allocated_delta),
            size(d.allocated),
            size(d.peak),
            signed(d.reserved_delta),
        )
        yield (name, str(d.index), *figures, *rest)
        name, rest = "", ("", "", "")
    if not cell.devices:
        yield (name, *[""] * 5, *rest)


def _plot(cells: Sequence[Cell], index: int) -> Plot:
    by_cell = [next((d for d in cell.devices if d.index == index), None) for cell in cells]
    level = next(device.before for device in by_cell if device)
    levels, peaks = [], []
    for device in by_cell:
        peak = None
        if device:
            level, peak = device.allocated, device.peak
        levels.append(level)
        peaks.append(peak or level)
    span = f"{cell_name(cells[0].count)} to {cell_name(cells[-1].count)}"
    return Plot(levels, peaks, f"GPU {index}, {span}: level and peak, up to {size(max(peaks))}")


def watched(result: Watched, wording: Wording) -> Document:
    outcome = "" if result.ok else ", failed"
    title = f"{cell_name(result.count)} took {duration(result.seconds)}{outcome}".strip()
    blocks: list[Block] = [Text(f"{title}; RAM {signed(result.host_delta)}", "strong")]
    rows = [
        (f"GPU {d.index}", size(d.before), size(d.after), signed(d.after - d.before), size(d.peak))
        for d in result.devices
    ]
    titles = ("", "Before", "After", "Change", "Peak")
    blocks.append(
        Table(("text", *("number",) * 4), rows, titles) if rows else Text("It left the GPU alone.")
    )
    for device in result.devices:
        levels = [allocated for _, allocated in device.timeline]
        caption = f"GPU {device.index} over time, sampled: up to {size(max(levels))}"
        blocks.append(Plot(levels, levels, caption))
    calls = result.empty_cache
    by_libraries = f", and {calls.by_libraries:,} by libraries" if calls.by_libraries else ""
    if calls.calls or calls.by_libraries:
        freed = f"{counted(calls.calls, 'call')}, which freed {size(calls.freed)}"
        blocks.append(Text(f"empty_cache(): {freed}{by_libraries}."))
    if result.left_behind:
        blocks += [Text("Left behind", "strong"), holder_table(result.left_behind[:8], wording)]
    if result.lines:
        blocks.append(_line_table(result.lines[:_MOST_LINES]))
    return Document([*blocks, *(Text(note, "muted") for note in result.notes)])


def _line_table(lines: Sequence[Line]) -> Table:
    rows = [
        (
            f"line {n.line}",
            f"{n.function}()" if n.function else "",
            f"{n.hits:,}",
            size(n.allocated),
            signed(n.net),
            n.source[:70],
        )
        for n in lines
    ]
    titles = ("By line", "", "Hits", "Allocated", "Net", "Source")
    return Table(("text", "text", "number", "number", "number", "code"), rows, titles)
