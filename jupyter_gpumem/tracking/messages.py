"""The footer of one cell, and the history of all."""

import math
from collections.abc import Iterator, Sequence

from ..display.document import Block, Chart, Document, Series, Table, Text, cell_name
from ..pytorch import allocator
from ..pytorch.card_names import card_name
from ..results.cells import Cell, CellDevice, Footer, History
from ..results.diagnoses import Notice
from ..results.fixes import Wording
from ..units import counted, signed, size

_MOST_ROWS = 40
_MOST_LABELS = 10


def footer(result: Footer, wording: Wording) -> Document:
    lines = [_footer_line(each, result) for each in result.devices]
    if result.caught_errors:
        errors = counted(result.caught_errors, "out-of-memory error")
        lines.append(f"The code caught {errors}. {wording.mention('explain')} has the cause.")
    return Document([Text(line, "muted") for line in lines])


def _footer_line(device: CellDevice, footer: Footer) -> str:
    free = footer.free.get(device.index)
    change = f"{signed(device.allocated_delta)} → {size(device.allocated)}"
    parts = [
        f"{card_name(device.index)}  {change} in tensors",
        f"peak {size(device.peak)}",
        "free unknown" if free is None else f"{size(free)} free",
    ]
    if not device.allocated_delta and device.reserved_delta:
        parts.insert(1, f"cache {signed(device.reserved_delta)}")
    if (spilled := device.reserved - allocator.devices()[device.index].total) > 0:
        parts.append(f"over {size(spilled)} has spilled into host RAM, which is slow")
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
        blocks.append(_chart(cells, index))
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
        yield (name, card_name(d.index).removeprefix("GPU "), *figures, *rest)
        name, rest = "", ("", "", "")
    if not cell.devices:
        yield (name, *[""] * 5, *rest)


def _chart(cells: Sequence[Cell], index: int) -> Chart:
    """A cell that left the card alone has the level of the one before it."""
    by_cell = [next((d for d in cell.devices if d.index == index), None) for cell in cells]
    level = next(device.before for device in by_cell if device)
    levels, peaks = [], []
    for device in by_cell:
        peak = None
        if device:
            level, peak = device.allocated, device.peak
        levels.append(level)
        peaks.append(peak or level)
    highest, step = peaks.index(max(peaks)), math.ceil(len(cells) / _MOST_LABELS)
    labelled = sorted(range(len(cells) - 1, -1, -step))
    where = cell_name(cells[highest].count)
    return Chart(
        card_name(index),
        back=Series("peak in the cell", peaks),
        front=Series("after the cell", levels),
        ticks=[((n + 0.5) / len(cells), cell_name(cells[n].count)) for n in labelled],
        mark=((highest + 0.5) / len(cells), f"{size(peaks[highest])} {where and 'in '}{where}"),
        has_gaps=True,
    )


def notice(result: Notice, _: Wording) -> Document:
    return Document([Text(f"gpumem: {result.text}", "muted")])
