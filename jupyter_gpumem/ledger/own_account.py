"""Read this process's own account."""

import os
from dataclasses import replace

import psutil

from ..probes import allocator, nvml_thread, own_process, pytorch
from ..probes.nvml import Reading
from . import cache
from .account import Account, DeviceAccount, Use, balance
from .own_entry import OwnEntry

entry = OwnEntry()


def uses() -> list[Use]:
    levels = allocator.counters()
    return [
        Use(
            index,
            device.uuid,
            device.name,
            device.total,
            levels[index].allocated if levels else None,
            levels[index].reserved if levels else None,
            allocator.has_context(index),
        )
        for index, device in enumerate(allocator.devices())
    ]


def devices(reading: Reading) -> tuple[DeviceAccount, ...]:
    ours = uses()
    return balance(reading, ours, entry.identify(reading, ours))


def read() -> Account:
    reading = nvml_thread.read()
    with allocator.collector_paused():
        releasable = _releasable()
    return Account(
        pid=os.getpid(),
        devices=tuple(
            replace(each, releasable=releasable.get(each.index) if each.cached else each.cached)
            for each in devices(reading)
        ),
        host_used=own_process.host_memory(),
        host_available=psutil.virtual_memory().available,
        notes=tuple(filter(None, [reading.problem, allocator.blind_spot(), pytorch.missing()])),
    )


def _releasable() -> dict[int | None, int]:
    found: dict[int | None, int] = {}
    for segment in allocator.segments() or ():
        device = segment["device"]
        found[device] = found.get(device, 0) + cache.split([segment]).releasable
    return found
