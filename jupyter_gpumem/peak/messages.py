"""The report of a watched cell, block or script."""

from collections.abc import Iterator, Sequence

from ..display.document import Block, Chart, Document, Series, Table, Text, cell_name, round_step
from ..holders.messages import holder_table
from ..pytorch.card_names import card_name
from ..results.fixes import Wording
from ..results.watched import EmptyCacheCalls, Line, Place, Watched, WatchedDevice
from ..units import MIB, counted, duration, signed, size
from . import tables

_MOST_LINES, _MOST_HOLDERS = 15, 8
_COLUMNS = 300
_NEAR = 0.6  # of the limit, from which the chart shows it


def report(result: Watched, wording: Wording) -> Document:
    name = cell_name(result.count) if result._subject == "cell" else ""
    outcome = "" if result.ok else ", failed"
    title = f"{name or f'The {result._subject}'} took {duration(result.seconds)}{outcome}"
    blocks: list[Block] = [Text(f"{title}; RAM {signed(result.host_delta)}", "strong")]
    rows = [
        (
            card_name(d.index),
            size(d.before),
            size(d.after),
            signed(d.after - d.before),
            size(d.peak),
        )
        for d in result.devices
    ]
    titles = ("", "Before", "After", "Change", "Peak")
    blocks.append(
        Table(("text", *("number",) * 4), rows, titles) if rows else Text("It left the GPU alone.")
    )
    for device in result.devices:
        blocks += _device(device, result)
    blocks += _cache_calls(result.empty_cache)
    left = [each for each in result.left_behind[:_MOST_HOLDERS] if each.bytes >= MIB]
    if left and result._subject != "script":  # a script's goes with its process
        blocks += [Text("Left behind", "strong"), holder_table(left, wording)]
    if result.lines:
        blocks += _lines(result.lines, result.count)
    return Document([*blocks, *(Text(note, "muted") for note in result.notes)])


def _cache_calls(calls: EmptyCacheCalls) -> Iterator[Text]:
    if calls.calls:
        yield Text(
            f"empty_cache(): {counted(calls.calls, 'call')}, which freed {size(calls.freed)}."
        )
    if calls.by_libraries:
        yield Text(
            f"Libraries made {counted(calls.by_libraries, 'call')} to empty_cache().", "muted"
        )


def _device(device: WatchedDevice, result: Watched) -> Iterator[Block]:
    found = device.at_peak
    if found:
        yield Text(tables.headline(found, device, result.count), "strong")
    if len(device.timeline) > 2 and result.seconds:
        yield _chart(device, result.seconds)
    if found:
        yield from tables.contents(found, "the peak", result.count)


def _chart(device: WatchedDevice, seconds: float) -> Chart:
    allocated = _columns(device.timeline, seconds)
    reserved = _columns(device.reserved_timeline, seconds)
    step = round_step(seconds, 6)
    times = [step * n for n in range(int(seconds / step) + 1)]
    unit, scale = ("ms", 1000) if seconds < 1 else ("s", 1)
    tallest = [n for n, level in enumerate(allocated) if level == max(allocated)]
    at = device.at_peak.seconds / seconds * _COLUMNS if device.at_peak else 0
    column = min(tallest, key=lambda n: abs(n + 0.5 - at))
    is_near = device.limit and max(reserved) >= device.limit * _NEAR
    return Chart(
        card_name(device.index),
        back=Series("reserved", reserved),
        front=Series("allocated", allocated),
        ticks=[(time / seconds, f"{time * scale:g} {unit}") for time in times],
        mark=((column + 0.5) / _COLUMNS, f"peak {size(device.peak)}"),
        limit=device.limit if is_near else None,
    )


def _columns(timeline: Sequence[tuple[float, int]], seconds: float) -> list[int]:
    """Each has the highest level in its stretch of time. A point lasts until the next."""
    columns = [0] * _COLUMNS
    starts = [min(_COLUMNS - 1, int(time / seconds * _COLUMNS)) for time, _ in timeline]
    for (_, level), start, end in zip(timeline, starts, [*starts[1:], _COLUMNS - 1], strict=True):
        for column in range(start, max(start, end) + 1):
            columns[column] = max(columns[column], level)
    return columns


def _lines(lines: Sequence[Line], count: int | None) -> Iterator[Block]:
    rows = [
        (
            tables.where(Place(n.cell, n.file, n.line, n.function), count),
            signed(n.peak),
            f"{n.hits:,}",
            size(n.allocated),
            signed(n.net),
            tables.shortened(n.source),
        )
        for n in lines[:_MOST_LINES]
    ]
    titles = ("By line", "Own peak", "Hits", "Allocated", "Net", "Source")
    yield Table(("text", *("number",) * 4, "code"), rows, titles)
    yield Text(
        "Own peak is the most that one hit added at once. Allocated and Net are sums over all "
        "hits: all that it asked for, and that less what it freed.",
        "muted",
        indented=True,
    )
    if (more := len(lines) - _MOST_LINES) > 0:
        yield Text(f"{counted(more, 'line')} left out; `--json` has all.", "muted", indented=True)
