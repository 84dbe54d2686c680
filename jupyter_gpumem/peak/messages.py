"""The report of a watched cell, block or script. `tables.py` has its tables of the peak."""

from collections.abc import Iterator, Sequence

from ..display.document import Block, Chart, Document, Series, Table, Text, cell_name, round_step
from ..holders.messages import holder_table
from ..pytorch.card_names import card_name
from ..results.fixes import Wording
from ..results.watched import AtPeak, EmptyCacheCalls, Line, Place, Watched, WatchedDevice
from ..units import MIB, counted, duration, signed, size
from . import tables

_MOST_LINES = 15
_MOST_HOLDERS = 8
_CHART_COLUMNS = 300
_MOST_TIME_STEPS = 6
_NEAR_THE_LIMIT = 0.6  # The chart shows the limit once this share of it is reserved.

ANOTHER_PROFILER = (
    "Layers were not traced, because a profiler is running. Stop it, and run the code again."
)
ANOTHER_TRACER = (
    "Lines were not traced, because a debugger or a coverage tool is running. "
    "Stop it, and run the code again."
)
NO_LINES_WITH_THIS_ALLOCATOR = "Lines were not traced, because that needs PyTorch's own allocator."
CAUGHT_OUT_OF_MEMORY = (
    "The code caught an out-of-memory error and went on. The peak may belong to the attempt that "
    "it gave up, such as a larger batch."
)
HISTORY_LACKS_STACKS = (
    "Lines and some roles are unknown, because your own memory history records no stacks. "
    "Pass `context='all'` to `_record_memory_history()`, or turn it off."
)
NO_ACTIVATIONS_IN_THE_USERS_HISTORY = (
    "The layers' rows lack their activations, because your own memory history is on. "
    "To see them, first call `torch.cuda.memory._record_memory_history(None)`."
)
NO_ACTIVATIONS_IN_THIS_PYTORCH = (
    "The layers' rows lack their activations, because that needs PyTorch 2.10 or later."
)


def tracing_ended_early(subject: str) -> str:
    return f"{subject} may be incomplete, because an interrupt or another tool ended the tracing."


def only_the_height_is_known(reason: str) -> str:
    return f"This report cannot say what made the peak, or what is still on the GPU: {reason}."


def search_ran_out_of_time(wording: Wording) -> str:
    return (
        "The list of what is still on the GPU may be incomplete, because the search ran out of "
        f"time. {wording.mention('why')} has no time limit."
    )


def peak_is_not_in_the_history(index: int) -> str:
    return (
        f"The peak on {card_name(index)} is not in PyTorch's memory history, so its cause is "
        "unknown. If you record that history yourself, pass `enabled='all'` and a larger "
        "`max_entries`."
    )


def report(result: Watched, wording: Wording) -> Document:
    blocks: list[Block] = [Text(_title(result), "strong"), _overview(result.devices)]
    for device in result.devices:
        blocks += _device(device, result)
    blocks += _cache_calls(result.empty_cache)
    blocks += _left_behind(result, wording)
    if result.lines:
        blocks += _lines(result.lines, result.count)
    for note in result.notes:
        blocks.append(Text(note, "muted"))
    return Document(blocks)


def _title(result: Watched) -> str:
    name = f"The {result._subject}"
    if result._subject == "cell" and result.count is not None:
        name = cell_name(result.count)
    outcome = "" if result.ok else " and failed"
    title = f"{name} took {duration(result.seconds)}{outcome}."
    if result.host_delta is not None:
        title += f" CPU RAM changed by {signed(result.host_delta)}."
    return title


def _overview(devices: Sequence[WatchedDevice]) -> Block:
    if not devices:
        return Text("It did not allocate or free any GPU memory.")
    rows = []
    for device in devices:
        name = card_name(device.index)
        change = signed(device.after - device.before)
        rows.append((name, size(device.before), size(device.after), change, size(device.peak)))
    titles = ("", "Before", "After", "Change", "Peak")
    return Table(("text", "number", "number", "number", "number"), rows, titles)


def _device(device: WatchedDevice, result: Watched) -> Iterator[Block]:
    if device.at_peak:
        yield Text(_headline(device, device.at_peak), "strong")
        yield from _line_of_the_peak(device.at_peak, result.count)
    if len(device.timeline) > 2 and result.seconds:
        yield _chart(device, result.seconds)
    if device.at_peak:
        yield from tables.contents(device.at_peak, result.count)


def _headline(device: WatchedDevice, at_peak: AtPeak) -> str:
    gpu = card_name(device.index)
    if at_peak._is_the_start:
        return f"{gpu} never rose above the {size(device.peak)} that it had at the start."
    headline = f"{gpu} peaked at {size(device.peak)} after {duration(at_peak.seconds)}"
    if at_peak._in_backward:
        return f"{headline}, in the backward pass."
    return f"{headline}."


def _line_of_the_peak(at_peak: AtPeak, watched_cell: int | None) -> Iterator[Text]:
    if at_peak.line:
        line = tables.where_with_code(at_peak, watched_cell)
        yield Text(f"The peak came on {line}.", indented=True)
    if at_peak.called_from:
        caller = tables.where_with_code(at_peak.called_from, watched_cell)
        yield Text(f"That was called from {caller}.", indented=True)


def _chart(device: WatchedDevice, seconds: float) -> Chart:
    allocated = _columns(device.timeline, seconds)
    reserved = _columns(device.reserved_timeline, seconds)
    limit = None
    if device.limit and max(reserved) >= device.limit * _NEAR_THE_LIMIT:
        limit = device.limit
    peak_time = 0.0
    if device.at_peak:
        peak_time = device.at_peak.seconds
    return Chart(
        card_name(device.index),
        back=Series("reserved", reserved),
        front=Series("allocated", allocated),
        ticks=_time_ticks(seconds),
        mark=(_nearest_peak(allocated, peak_time / seconds), f"peak {size(device.peak)}"),
        limit=limit,
    )


def _columns(timeline: Sequence[tuple[float, int]], seconds: float) -> list[int]:
    """Give each column the highest level in its time. A point lasts until the next one."""
    last_column = _CHART_COLUMNS - 1
    starts = [min(last_column, int(time / seconds * _CHART_COLUMNS)) for time, _ in timeline]
    ends = [*starts[1:], last_column]
    columns = [0] * _CHART_COLUMNS
    for (_, level), start, end in zip(timeline, starts, ends, strict=True):
        for column in range(start, max(start, end) + 1):
            columns[column] = max(columns[column], level)
    return columns


def _nearest_peak(columns: list[int], position: float) -> float:
    """Return the position of the tallest column. Of several, choose the nearest to `position`."""
    highest = max(columns)
    middles = []
    for column, level in enumerate(columns):
        if level == highest:
            middles.append((column + 0.5) / len(columns))
    return min(middles, key=lambda middle: abs(middle - position))


def _time_ticks(seconds: float) -> list[tuple[float, str]]:
    step = round_step(seconds, _MOST_TIME_STEPS)
    ticks = []
    for number in range(int(seconds / step) + 1):
        time = step * number
        if seconds < 1:
            ticks.append((time / seconds, f"{time * 1000:g} ms"))
        else:
            ticks.append((time / seconds, f"{time:g} s"))
    return ticks


def _cache_calls(calls: EmptyCacheCalls) -> Iterator[Text]:
    if calls.calls:
        yield Text(
            f"Your code made {counted(calls.calls, 'call')} to `empty_cache()`, "
            f"which freed {size(calls.freed)}."
        )
    if calls.by_libraries:
        made = counted(calls.by_libraries, "call")
        yield Text(f"Libraries made {made} to `empty_cache()`.", "muted")


def _left_behind(result: Watched, wording: Wording) -> Iterator[Block]:
    if result._subject == "script":  # A script's memory is freed when its process ends.
        return
    holders = [holder for holder in result.left_behind[:_MOST_HOLDERS] if holder.bytes >= MIB]
    if holders:
        yield Text(f"Allocated by this {result._subject} and still on the GPU", "strong")
        yield holder_table(holders, wording)


def _lines(lines: Sequence[Line], watched_cell: int | None) -> Iterator[Block]:
    rows = []
    for line in lines[:_MOST_LINES]:
        row = (
            tables.where(Place(line.cell, line.file, line.line, line.function), watched_cell),
            signed(line.peak),
            f"{line.hits:,}",
            size(line.allocated),
            signed(line.net),
            tables.shortened(line.source),
        )
        rows.append(row)
    titles = ("By line", "Peak", "Runs", "Allocated", "Net", "Source")
    yield Table(("text", "number", "number", "number", "number", "code"), rows, titles)
    notes = [
        "Peak: the most memory that one run of the line needed.",
        "Allocated: the total over all runs. Net: that total, less what the line freed.",
    ]
    if len(lines) > _MOST_LINES:
        notes.append(f"Add `--json` to see {counted(len(lines) - _MOST_LINES, 'more line')}.")
    for note in notes:
        yield Text(note, "muted", indented=True)
