"""Whole cards: their accounts, who is on them, and the ending of processes."""

import os
from collections.abc import Iterator, Sequence

from ..display.document import Bar, Block, Document, Part, Table, Text
from ..results.accounts import Account, DeviceAccount, Resident, Residents, label
from ..results.actions import Autoload, Killed, Picked
from ..results.fixes import Wording
from ..units import listed, size

_LONGEST_COMMAND = 80


def account(result: Account, wording: Wording) -> Document:
    blocks = [block for device in result.devices for block in card(device, wording)]
    blocks += [Text(f"Not shown: {note}.", "muted") for note in result.notes]
    used = "" if result.host_used is None else f"{size(result.host_used)} in this process, "
    return Document([*blocks, Text(f"Host RAM: {used}{size(result.host_available)} available")])


def card(device: DeviceAccount, wording: Wording) -> Iterator[Block]:
    yield Text(f"{device.label} · {device.name} · {size(device.total)}", "strong")
    cache = ""
    if device.cached and device.releasable is not None:
        pinned = device.cached - device.releasable
        cache = f"{size(device.releasable)} can be released, {size(pinned)} is pinned"
    own = [
        Part("allocated", "tensors", device.allocated),
        Part("cached", "PyTorch's cache", device.cached, cache),
        Part(
            "overhead", "this process's overhead", device.overhead, "the CUDA context and libraries"
        ),
    ]
    rest = [
        Part("other_processes", "other processes", device.other_processes),
        Part("driver", "the driver", device.driver),
    ]
    if device.unattributed:
        rest.append(Part("unattributed", "unattributed", device.unattributed))
    rest.append(Part("free", "free", device.free))
    yield Bar([*own, *rest] if any(part.bytes != 0 for part in own) else rest)
    if device.parked:
        waiting = (
            f"{size(device.parked)} is parked off this card, until {wording.mention('resume')}."
        )
        yield Text(waiting, indented=True)
    yield from (Text(f"{note}.", "muted", indented=True) for note in device.notes)


def _pids(pids: Sequence[int], most: int = 3) -> str:
    return listed([str(pid) for pid in pids], most)


def _who(each: Resident, everyone: Sequence[Resident]) -> str:
    if each.kind == "orphan":
        name = os.path.basename(each.notebook or each.name or "")
        return f"dead; kept by its children {_pids(each.kept_by)} ({name})"
    command = (each.command or "")[:_LONGEST_COMMAND]
    what = each.notebook or command or each.name or each.note or ""
    if each._is_the_desktops and what != each.note:
        return f"{what} ({each.note})"
    if each.started_by is None:
        return what
    notebooks = (p.notebook for p in everyone if p.local_pid == each.started_by and p.notebook)
    return f"↳ {what}, started by {next(notebooks, f'the kernel {each.started_by}')}"


def _under_their_kernels(everyone: Sequence[Resident]) -> list[Resident]:
    kernels = {(p.uuid, p.local_pid) for p in everyone if p.local_pid}
    ordered = []
    for each in (p for p in everyone if (p.uuid, p.started_by) not in kernels):
        started = [p for p in everyone if p.started_by and p.started_by == each.local_pid]
        ordered += [each, *(p for p in started if p.uuid == each.uuid)]
    return ordered


def processes(result: Residents, wording: Wording) -> Document:
    rows = [
        (
            str(p.nvml_index),
            str(p.pid),
            size(p.bytes),
            p.kind,
            p.user or "",
            _who(p, result.processes),
        )
        for p in _under_their_kernels(result.processes)
    ]
    titles = ("GPU", "PID", "Memory", "Kind", "User", "What")
    blocks: list[Block] = [Text(f"Not shown: {note}.", "muted") for note in result.notes]
    if rows:
        blocks.insert(
            0, Table(("number", "number", "number", "text", "text", "text"), rows, titles)
        )
    orphans = dict.fromkeys(each.pid for each in result.processes if each.kind == "orphan")
    blocks += [
        Text(f"{wording.mention('kill', pid)} ends what keeps that orphan.", "muted")
        for pid in orphans
    ]
    return Document(blocks or [Text("NVML lists no process on any card.")])


def killed(result: Killed, _: Wording) -> Document:
    ended = f"{_pids(result.ended, 8)} ({result.name})"
    if result.dry_run:
        return Document([Text(f"Would end {ended}, which holds {size(result.freed)}.")])
    if result.freed == 0:
        return Document([Text(f"Ended {ended}, but NVML still lists its memory.")])
    return Document([Text(f"Ended {ended}. The card got back {size(result.freed)}.")])


def picked(result: Picked, _: Wording) -> Document:
    if not result.applied:
        return Document([Text(result.value)])
    rows = [
        (f"cuda:{index}", label(card.nvml_index), card.name, f"{size(card.free)} free")
        for index, card in enumerate(result.devices)
    ]
    table = Table(("code", "text", "text", "number"), rows)
    return Document([Text(f"Set `CUDA_VISIBLE_DEVICES={result.value}`"), table])


def autoload(result: Autoload, _: Wording) -> Document:
    state = "on: new kernels of this environment load the extension" if result.enabled else "off"
    return Document([Text(f"Autoload is {state}.")])
