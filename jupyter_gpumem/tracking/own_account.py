"""Read this process's account of each GPU, from PyTorch's counters and from NVML."""

import os
from dataclasses import replace

from ..interpreter.collector import first_use
from ..machine import host_memory, nvml_thread
from ..machine.account import Use, balance
from ..machine.nvml import Reading
from ..pytorch import allocator, memory_map, moved, runtime, spilled
from ..pytorch.allocator import Counters
from ..results.accounts import Account, DeviceAccount, Resident
from .own_entry import OwnEntry

_ATTEMPTS = 3

entry = OwnEntry()


def uses(levels: list[Counters] | None = None) -> list[Use]:
    """Describe PyTorch's use of each GPU, from these counters or else from the current ones."""
    if levels is None:
        levels = allocator.counters()
    by_gpu = []
    for index, device in enumerate(allocator.devices()):
        allocated = reserved = None
        if levels:
            allocated = levels[index].allocated
            reserved = levels[index].reserved
        has_context = allocator.has_context(index)
        by_gpu.append(
            Use(index, device.uuid, device.name, device.total, allocated, reserved, has_context)
        )
    return by_gpu


def devices(reading: Reading) -> tuple[DeviceAccount, ...]:
    own_uses = uses()
    own_pid = entry.identify(reading, own_uses)
    parked = moved.parked_by_card()
    accounts = []
    for account in balance(reading, own_uses, own_pid):
        if account.index is not None:
            in_ram = spilled.usage(account.index).allocated
            account = replace(account, parked=parked[account.index], spilled=in_ram)
        accounts.append(account)
    return tuple(accounts)


def devices_at_one_moment(timeout: float) -> tuple[DeviceAccount, ...] | None:
    """Return None if another thread kept changing what is reserved while NVML was read."""
    for _ in range(_ATTEMPTS):
        before = [level.reserved for level in allocator.counters()]
        accounts = devices(nvml_thread.read(timeout))
        after = [_reserved(account) for account in accounts[: len(before)]]
        if before == after:
            return accounts
    return None


def _reserved(account: DeviceAccount) -> int:
    return (account.allocated or 0) + (account.cached or 0)


def aliases(reading: Reading) -> dict[int, int]:
    """Map the pid under which NVML lists this process to its local pid, if the former is known."""
    own_uses = uses()
    if not own_uses:
        return {}
    listed_pid = entry.identify(reading, own_uses)
    if not listed_pid:
        return {}
    return {listed_pid: os.getpid()}


def neighbours(device: int, reading: Reading) -> list[Resident]:
    """Return the other processes on one of our GPUs, with the largest first."""
    with first_use():
        from ..machine import gpu_processes

    gpu = reading.card(allocator.devices()[device].uuid)
    if gpu is None:
        return []
    own_pids = aliases(reading)
    others = []
    for process in gpu_processes.identify(reading, own_pids).processes:
        if process.uuid == gpu.uuid and process.pid not in own_pids:
            others.append(process)
    return others


def read() -> Account:
    """Read the whole account, as `%gpumem` shows it."""
    reading = nvml_thread.read()
    blocks = None
    if not memory_map.why_no_map():
        blocks = memory_map.read()
    accounts = []
    for account in devices(reading):
        if not account.cached:  # The releasable part of the cache is 0 or unknown, like the cache.
            account = replace(account, releasable=account.cached)
        elif blocks:
            account = replace(account, releasable=blocks.cache(device=account.index).releasable)
        accounts.append(account)
    problems = (reading.problem, allocator.why_no_counters(), runtime.missing())
    return Account(
        pid=os.getpid(),
        devices=tuple(accounts),
        host_used=host_memory.used(),
        host_available=host_memory.available().bytes,
        notes=tuple(filter(None, problems)),
    )
