"""Divide each GPU's memory into parts that sum to the GPU's size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.accounts import DeviceAccount
from .nvml import Card, Reading

_CHANGED = "Memory use changed while it was being read, so some figures are unknown"
_SPILLED = "PyTorch has reserved more than this GPU has. The rest is in CPU RAM, which is slow"
_NO_SIZES = "The driver does not report each process's memory here, as on Windows and WSL2"
_NO_PROCESSES = "The driver lists no processes here"
_NOT_LISTED = "The driver does not list this process by its pid, as in a container"


class Use(NamedTuple):
    """What PyTorch reports about one GPU. The state file stores these fields by name."""

    number: int  # This is CUDA's index, as in `cuda:0`.
    uuid: str | None
    name: str
    total: int
    allocated: int | None
    reserved: int | None
    has_context: bool | None


class _ProcessMemory(NamedTuple):
    """The bytes on one GPU that are outside PyTorch's allocator. None stands for unknown."""

    overhead: int | None  # This process uses these, mostly for its CUDA context.
    others: int | None
    why_unknown: str | None = None


def balance(
    reading: Reading, uses: Sequence[Use], own_pid: int | None
) -> tuple[DeviceAccount, ...]:
    """Make an account of each GPU that PyTorch or NVML knows, with PyTorch's first.

    `own_pid` is the pid under which NVML lists this process.
    """
    accounts = []
    seen_by_pytorch = []
    for use in uses:
        gpu = reading.card(use.uuid)
        seen_by_pytorch.append(gpu)
        accounts.append(_account(gpu, use, own_pid))
    for gpu in reading.cards:
        if gpu not in seen_by_pytorch:
            accounts.append(_account(gpu, None, own_pid))
    return tuple(accounts)


def _account(gpu: Card | None, use: Use | None, own_pid: int | None) -> DeviceAccount:
    processes = _process_memory(gpu, use, own_pid)
    account = _as_reported(gpu, use, processes)
    note = processes.why_unknown

    # The parts can exceed the total: NVML and the allocator are read a moment apart, and Windows
    # can overcommit a GPU. Give up the least reliable figures first, until the rest fit.
    if _exceeds_total(account):
        account = replace(account, overhead=None, other_processes=None)
        note = _CHANGED
    if _exceeds_total(account):
        account = replace(account, free=None, driver=None)
    if _exceeds_total(account):
        account = replace(account, total=None)
        note = _SPILLED

    notes = []
    if gpu and gpu.problem:
        notes.append(gpu.problem)
    if note:
        notes.append(note)
    return replace(account, unattributed=_remainder(account), notes=tuple(notes))


def _as_reported(gpu: Card | None, use: Use | None, processes: _ProcessMemory) -> DeviceAccount:
    """Put NVML's figures beside PyTorch's. Either of the two may not know this GPU."""
    described = gpu or use
    assert described is not None
    account = DeviceAccount(
        index=None,
        nvml_index=None,
        uuid=described.uuid,
        name=described.name,
        total=None,
        allocated=0,
        cached=0,
        overhead=processes.overhead,
        other_processes=processes.others,
        driver=None,
        unattributed=None,
        free=None,
    )
    if use:
        cached = None
        if use.allocated is not None and use.reserved is not None:
            cached = use.reserved - use.allocated
        account = replace(
            account, index=use.number, total=use.total, allocated=use.allocated, cached=cached
        )
    if gpu:
        account = replace(account, nvml_index=gpu.number, driver=gpu.driver, free=gpu.free)
        if gpu.total is not None:
            account = replace(account, total=gpu.total)
    return account


def _remainder(account: DeviceAccount) -> int | None:
    if account.total is None:
        return None
    parts = (
        account.allocated,
        account.cached,
        account.overhead,
        account.other_processes,
        account.driver,
        account.free,
    )
    return account.total - sum(part for part in parts if part is not None)


def _exceeds_total(account: DeviceAccount) -> bool:
    remainder = _remainder(account)
    return remainder is not None and remainder < 0


def _process_memory(gpu: Card | None, use: Use | None, own_pid: int | None) -> _ProcessMemory:
    may_have_context = use is not None and (use.has_context is not False or bool(use.reserved))
    # Without NVML's figure for this process, its overhead is known only if it has no context.
    overhead = None if may_have_context else 0
    if gpu is None or gpu.processes is None:
        return _ProcessMemory(overhead, None)

    if None in gpu.processes.values():
        if own_pid in gpu.processes:
            overhead = None
        return _ProcessMemory(overhead, None, _NO_SIZES)
    if not gpu.processes and gpu.used > 0 and gpu.driver is not None:
        return _ProcessMemory(overhead, None, _NO_PROCESSES)

    if own_pid is not None and own_pid in gpu.processes:
        own_bytes = gpu.processes[own_pid] or 0
        return _ProcessMemory(_overhead(own_bytes, use), gpu.listed_bytes - own_bytes)
    if may_have_context:
        return _ProcessMemory(None, None, _NOT_LISTED)
    return _ProcessMemory(0, gpu.listed_bytes)


def _overhead(own_bytes: int, use: Use | None) -> int | None:
    if use is None:
        return own_bytes
    if use.reserved is None or own_bytes < use.reserved:
        return None
    return own_bytes - use.reserved
