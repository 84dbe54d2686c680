"""Read this process's own account."""

import os
from dataclasses import replace

from ..machine import gpu_processes, host_memory, nvml_thread
from ..machine.account import Use, balance
from ..machine.nvml import Reading
from ..pytorch import allocator, memory_map, moved, runtime
from ..pytorch.allocator import Counters
from ..results.accounts import Account, DeviceAccount, Resident
from .own_entry import OwnEntry

_ATTEMPTS = 3

entry = OwnEntry()


def uses(levels: list[Counters] | None = None) -> list[Use]:
    """From these counters, or from those of this moment."""
    if levels is None:
        levels = allocator.counters()
    found = []
    for index, device in enumerate(allocator.devices()):
        allocated = reserved = None
        if levels:
            allocated, reserved = levels[index].allocated, levels[index].reserved
        found.append(Use(index, *device, allocated, reserved, allocator.has_context(index)))
    return found


def devices(reading: Reading) -> tuple[DeviceAccount, ...]:
    ours = uses()
    accounts, parked = balance(reading, ours, entry.identify(reading, ours)), moved.parked_by_card()
    return tuple(
        each if each.index is None else replace(each, parked=parked[each.index])
        for each in accounts
    )


def devices_at_one_moment(timeout: float) -> tuple[DeviceAccount, ...] | None:
    """None if another thread kept changing what is reserved while NVML was read."""
    for _ in range(_ATTEMPTS):
        before = [level.reserved for level in allocator.counters()]
        found = devices(nvml_thread.read(timeout))
        if before == [(each.allocated or 0) + (each.cached or 0) for each in found[: len(before)]]:
            return found
    return None


def aliases(reading: Reading) -> dict[int, int]:
    """This process's pid, under the one that NVML lists it by."""
    ours = uses()
    listed = entry.identify(reading, ours) if ours else None
    return {listed: os.getpid()} if listed else {}


def neighbours(device: int, reading: Reading) -> list[Resident]:
    """The other processes on one of our cards, largest first."""
    card, ours = reading.card(allocator.devices()[device].uuid), aliases(reading)
    everyone = gpu_processes.identify(reading, ours).processes
    return [each for each in everyone if card and each.uuid == card.uuid and each.pid not in ours]


def read() -> Account:
    reading = nvml_thread.read()
    blocks = None if memory_map.why_no_map() else memory_map.read()
    accounts = []
    for account in devices(reading):
        if not account.cached:
            account = replace(account, releasable=account.cached)
        elif blocks:
            account = replace(account, releasable=blocks.cache(device=account.index).releasable)
        accounts.append(account)
    notes = (reading.problem, allocator.why_no_counters(), runtime.missing())
    return Account(
        pid=os.getpid(),
        devices=tuple(accounts),
        host_used=host_memory.used(),
        host_available=host_memory.available().bytes,
        notes=tuple(note for note in notes if note),
    )
