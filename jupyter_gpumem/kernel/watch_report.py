"""Start and finish the extra work for a cell under `%%gpuwatch`."""

from ..holders import blocks
from ..holders.answer import Holder
from ..holders.report import find_holders_of
from ..ledger.history import Cell, CellDevice
from ..ledger.lines import LineTracer
from ..ledger.origins import Origins
from ..ledger.watched import EmptyCacheCalls, Timeline, Watched, WatchedDevice
from ..probes.cache_calls import CacheCalls
from ..probes.shell import Shell
from .running import RunningCell
from .watch import Options

_SEARCH_SECONDS = 2.0


def begin(cell: RunningCell, options: Options, shell: Shell) -> None:
    cell.watch, cell.timeline = options, Timeline()
    cell.hushed |= options.json
    if options.lines and (obstacle := LineTracer.obstacle()):
        cell.notes.append(f"Lines were not traced: {obstacle}.")
    elif options.lines:
        cell.tracer = LineTracer(shell.user_ns)
        cell.tracer.start()


def finish(
    cell: RunningCell, record: Cell, calls: CacheCalls, shell: Shell, origins: Origins
) -> Watched:
    left: tuple[Holder, ...] = ()
    if obstacle := blocks.obstacle():
        cell.notes.append(f"What it left behind is unknown: {obstacle}.")
    elif record.devices:
        (found,) = find_holders_of(shell, origins, _SEARCH_SECONDS, lambda _, c: c == record.count)
        left = found.holders
        cell.notes += [] if found.complete else ["`%gpumem why` searches further."]
    return Watched(
        count=record.count,
        ok=record.ok,
        seconds=record.seconds,
        host_delta=record.host_delta,
        devices=tuple(_device(cell, record, device) for device in record.devices),
        empty_cache=EmptyCacheCalls(calls.count, calls.freed, calls.by_libraries),
        left_behind=left,
        lines=cell.tracer.stop() if cell.tracer else None,
        warnings=record.warnings,
        notes=tuple(cell.notes),
    )


def _device(cell: RunningCell, record: Cell, device: CellDevice) -> WatchedDevice:
    samples = cell.timeline.samples if cell.timeline else []
    during = (
        (round(at - cell.started, 3), levels[device.index]) for at, levels in samples if levels
    )
    timeline = ((0.0, device.before), *during, (round(record.seconds, 3), device.allocated))
    return WatchedDevice(device.index, device.before, device.allocated, device.peak, timeline)
