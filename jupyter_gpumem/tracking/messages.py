"""Word the footer of a cell, and the history of all cells."""

import math
from collections.abc import Sequence
from typing import TypeVar

from ..display.document import Block, Chart, Document, Series, Style, Table, Text, cell_name
from ..pytorch import allocator
from ..pytorch.card_names import card_name
from ..results.cells import Cell, CellDevice, Footer, History
from ..results.diagnoses import Notice
from ..results.fixes import Wording
from ..units import counted, signed, size

_MOST_CELLS = 40
_MOST_TICKS = 10

_TITLES = ("Cell", "GPU", "Change", "Tensors", "Peak", "Reserved", "CPU RAM", "Source")
_STYLES: Sequence[Style] = ("text", *("number",) * 6, "excerpt")
_NO_FIGURES: tuple[str, ...] = ("",) * 5

_Item = TypeVar("_Item")


def notice(result: Notice, _: Wording) -> Document:
    return Document([Text(f"gpumem: {result.text}", "muted")])


def footer(result: Footer, wording: Wording) -> Document:
    lines = [_footer_line(device, result) for device in result.devices]
    if result.caught_errors:
        errors = counted(result.caught_errors, "out-of-memory error")
        lines.append(f"The code caught {errors}. Run {wording.mention('explain')} to see why.")
    return Document([Text(line, "muted") for line in lines])


def _footer_line(device: CellDevice, footer: Footer) -> str:
    change = f"{signed(device.allocated_delta)} → {size(device.allocated)}"
    parts = [f"{card_name(device.index)}  {change} in tensors"]
    if device.reserved_delta and not device.allocated_delta:
        parts.append(f"cache {signed(device.reserved_delta)}")
    if device.peak is not None:
        parts.append(f"peak {size(device.peak)}")

    free = footer.free.get(device.index)
    if free is None:
        parts.append("free unknown")
    else:
        parts.append(f"{size(free)} free")

    # On Windows the driver itself lets PyTorch have more than the GPU does.
    excess = device.reserved - allocator.devices()[device.index].total
    if excess > 0:
        parts.append(f"over {size(excess)} has spilled into CPU RAM, which is slow")
    spilled = footer.spilled.get(device.index)
    if spilled:
        parts.append(f"{size(spilled)} spilled")
    parked = footer.parked.get(device.index)
    if parked:
        parts.append(f"{size(parked)} parked")
    return " · ".join(parts)


def history(result: History, _: Wording) -> Document:
    cells = result.cells
    if not cells:
        return Document([Text("No cell has finished since the extension was loaded.")])
    gpus: set[int] = set()
    for cell in cells:
        gpus.update(device.index for device in cell.devices)
    blocks: list[Block] = [_table(cells[-_MOST_CELLS:], names_the_gpu=len(gpus) > 1)]
    if len(cells) > _MOST_CELLS:
        text = f"These are the last {_MOST_CELLS} of {len(cells):,} cells. Add `--json` for all."
        blocks.append(Text(text, "muted"))
    for index in sorted(gpus):
        blocks.append(_chart(cells, index))
    return Document(blocks)


def _table(cells: Sequence[Cell], names_the_gpu: bool) -> Table:
    """With only one GPU, the title of the chart names it."""
    rows: list[Sequence[str]] = []
    for cell in cells:
        rows += _rows(cell)
    if names_the_gpu:
        return Table(_STYLES, rows, _TITLES)
    rows = [_without_the_gpu(row) for row in rows]
    return Table(_without_the_gpu(_STYLES), rows, _without_the_gpu(_TITLES))


def _without_the_gpu(row: Sequence[_Item]) -> Sequence[_Item]:
    return [row[0], *row[2:]]


def _rows(cell: Cell) -> list[Sequence[str]]:
    """Make a row for each GPU that the cell used. Only the first row describes the cell itself."""
    figures = [_figures(device) for device in cell.devices]
    if not figures:
        figures = [_NO_FIGURES]
    first, *others = figures
    rows: list[Sequence[str]] = [
        (cell_name(cell.count), *first, signed(cell.host_delta), cell.title)
    ]
    for other in others:
        rows.append(("", *other, "", ""))
    remarks = _remarks(cell)
    if remarks:  # A column of their own would leave no room for the source on a narrow page.
        rows.append(("", *_NO_FIGURES, "", f"# {remarks}"))
    return rows


def _figures(device: CellDevice) -> tuple[str, ...]:
    return (
        card_name(device.index).removeprefix("GPU "),
        signed(device.allocated_delta),
        size(device.allocated),
        size(device.peak),
        signed(device.reserved_delta),
    )


def _remarks(cell: Cell) -> str:
    remarks = []
    if not cell.ok:
        remarks.append("failed")
    for warning in cell.warnings:
        remarks.append(f"{warning.kind} warning")
    return ", ".join(remarks)


def _chart(cells: Sequence[Cell], index: int) -> Chart:
    levels, peaks = _levels_and_peaks(cells, index)

    def middle_of(bar: int) -> float:
        return (bar + 0.5) / len(cells)

    # The ticks are counted back from the last cell, so that it always has one.
    step = math.ceil(len(cells) / _MOST_TICKS)
    ticks = []
    for bar in reversed(range(len(cells) - 1, -1, -step)):
        ticks.append((middle_of(bar), cell_name(cells[bar].count)))

    highest = peaks.index(max(peaks))
    label = size(peaks[highest])
    name = cell_name(cells[highest].count)
    if name:
        label += f" in {name}"
    return Chart(
        card_name(index),
        back=Series("peak in the cell", peaks),
        front=Series("after the cell", levels),
        ticks=ticks,
        mark=(middle_of(highest), label),
        has_gaps=True,
    )


def _levels_and_peaks(cells: Sequence[Cell], index: int) -> tuple[list[int], list[int]]:
    """Return each cell's figures on one GPU. A cell that did not use it keeps the last level."""
    changes = [_change_on(cell, index) for cell in cells]
    level = next(filter(None, changes)).before
    levels = []
    peaks = []
    for change in changes:
        peak = None
        if change:
            level = change.allocated
            peak = change.peak
        levels.append(level)
        peaks.append(peak or level)
    return levels, peaks


def _change_on(cell: Cell, index: int) -> CellDevice | None:
    for device in cell.devices:
        if device.index == index:
            return device
    return None
